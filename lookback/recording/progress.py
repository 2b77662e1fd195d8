"""What follows from the flags and rewards of some calls: which were steps, which episodes they ended, and the stats."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lookback.items.values import Array

MOST_EPISODES = 1_000_000  # `stats` keeps only the newest so many.
_LOOSE_ENTRIES = 256
_MERGED_EPISODES = 1 << 14
_ONE = np.ones((), np.int64)  # NumPy adds it in half the time that it takes for a Python integer.
_NO_ROWS = np.zeros(0, np.int64)


class Progress:
    """Where some envs stand, with an entry for each env in every array.

    Attributes:
        t: The steps so far in the env's episode.
        returns: The sum of their rewards.
        is_waiting: Whether the episode has ended, and the env has yet to be reset.
    """

    __slots__ = ("is_waiting", "returns", "t")

    def __init__(self, t: Array, returns: Array, is_waiting: Array) -> None:
        self.t = t
        self.returns = returns
        self.is_waiting = is_waiting

    def __reduce__(self) -> tuple[object, ...]:
        return _own_progress, (self.t, self.returns, self.is_waiting)

    @staticmethod
    def at_start(num_envs: int, reward_shape: tuple[int, ...] = ()) -> Progress:
        return Progress(np.zeros(num_envs, np.int64), np.zeros((num_envs, *reward_shape)), np.zeros(num_envs, bool))

    def of(self, envs: Array) -> Progress:
        """A copy of some envs' entries."""
        return Progress(self.t[envs], self.returns[envs], self.is_waiting[envs])

    def put(self, envs: Array, other: Progress) -> None:
        self.t[envs], self.returns[envs], self.is_waiting[envs] = other.t, other.returns, other.is_waiting

    def running_t(self) -> Array:
        """`t`, but 0 for the envs that have no running episode."""
        return np.where(self.is_waiting, 0, self.t)


def _own_progress(t: Array, returns: Array, is_waiting: Array) -> Progress:
    """Unpickled arrays may be read-only views of someone else's memory."""
    return Progress(t.copy(), returns.copy(), is_waiting.copy())


class Advance:
    """What some calls did. They have a row for each call and env, by call and then by env.

    Attributes:
        progress: Where the envs stand after them.
        lengths: For each row, the steps of its episode up to this one; 0 if the call was a reset.
        has_resets: Whether there may be such rows.
        ends: The rows that ended an episode.
        returns: The returns of those episodes; None if there are none.
    """

    __slots__ = ("ends", "has_resets", "lengths", "progress", "returns")

    def __init__(
        self, progress: Progress, lengths: Array, has_resets: bool, ends: Array, returns: Array | None
    ) -> None:
        self.progress = progress
        self.lengths = lengths
        self.has_resets = has_resets
        self.ends = ends
        self.returns = returns


def advanced(progress: Progress, is_done: Array, rewards: Array, resets_in_step: bool) -> Advance:
    """What the calls with these rows do. Unless `resets_in_step`, an env's call after an end is a reset.

    It takes over `is_done`, in which it clears the flags of resets.
    """
    if len(is_done) == len(progress.t):
        advance = _by_one_call(progress, is_done, rewards)
    else:
        shape = -1, len(progress.t)
        advance = _by_many_calls(
            progress, is_done.reshape(shape), rewards.reshape(*shape, *rewards.shape[1:]), resets_in_step
        )
    if resets_in_step and advance.returns is not None:
        after = advance.progress
        t, returns = after.t.copy(), after.returns
        t[after.is_waiting] = returns[after.is_waiting] = 0
        advance.progress = Progress(t, returns, np.zeros(len(t), bool))
    return advance


def going_on(progress: Progress, rewards: Array) -> Advance:
    """What one call does in which no env is waiting, and none ends its episode."""
    t = progress.t + _ONE
    return Advance(Progress(t, progress.returns + rewards, progress.is_waiting), t, False, _NO_ROWS, None)


def _by_one_call(progress: Progress, is_done: Array, rewards: Array) -> Advance:
    t = progress.t + _ONE
    returns = progress.returns + rewards
    resets = progress.is_waiting.nonzero()[0]
    if len(resets):  # For these envs the call was a reset, whatever its flags say.
        t[resets] = returns[resets] = is_done[resets] = 0
    ends = is_done.nonzero()[0]
    return Advance(Progress(t, returns, is_done), t, len(resets) > 0, ends, returns[ends] if len(ends) else None)


def _by_many_calls(progress: Progress, is_done: Array, rewards: Array, resets_in_step: bool) -> Advance:
    """The same as `_by_one_call` for each call in turn, to the last bit. Here the arrays have an axis for the calls."""
    calls, envs = is_done.shape
    follows_end = np.concatenate([progress.is_waiting[None], is_done[:-1]])
    if not resets_in_step and np.count_nonzero(is_done & follows_end):
        _ignore_flags_of_resets(is_done, follows_end)

    # Each env's rows in turn, after a place for what it had before: then an episode is one stretch of places.
    is_first = np.ones((envs, calls + 1), bool)
    is_first[:, 1:] = follows_end.T
    firsts = is_first.ravel().nonzero()[0]
    sizes = np.concatenate([firsts[1:], [is_first.size]]) - firsts
    is_old = firsts % (calls + 1) == 0
    first_lengths = np.full(len(firsts), int(resets_in_step))
    first_lengths[is_old] = progress.t
    lengths = (np.arange(is_first.size) - (firsts - first_lengths).repeat(sizes)).reshape(is_first.shape)

    paid = np.empty((envs, calls + 1, *rewards.shape[2:]))
    paid[:, 0], paid[:, 1:] = progress.returns, rewards.swapaxes(0, 1)
    paid = paid.reshape(is_first.size, -1)
    if not resets_in_step:
        paid[firsts[~is_old]] = 0
    episodes = np.arange(len(firsts)).repeat(sizes)
    totals = np.array([np.bincount(episodes, column) for column in paid.T]).T.reshape(-1, *rewards.shape[2:])
    episodes = episodes.reshape(is_first.shape)

    ends = is_done.ravel().nonzero()[0]
    after = Progress(lengths[:, -1].copy(), totals[episodes[:, -1]], is_done[-1].copy())
    returns = totals[episodes[ends % envs, ends // envs + 1]] if len(ends) else None
    return Advance(after, lengths[:, 1:].T.ravel(), not resets_in_step, ends, returns)


def _ignore_flags_of_resets(is_done: Array, follows_end: Array) -> None:
    for call in range(len(is_done)):
        is_done[call] &= ~follows_end[call]
        follows_end[call + 1 : call + 2] = is_done[call]


class Stats(NamedTuple):
    """The returns, lengths and envs of the episodes that ended, until someone asks for them.

    Entries are merged as they gather, so a run that never asks pays 24 bytes for each episode that is kept.

    Attributes:
        merged, loose: The entries, oldest first. Each has the three columns of some episodes.
        loose_episodes: How many episodes the loose entries have.
    """

    merged: tuple[tuple[Array, ...], ...] = ()
    loose: tuple[tuple[Array, ...], ...] = ()
    loose_episodes: int = 0

    def with_episodes(self, returns: Array, lengths: Array, envs: Array) -> Stats:
        loose, loose_episodes = (*self.loose, (returns, lengths, envs)), self.loose_episodes + len(lengths)
        if len(loose) <= _LOOSE_ENTRIES and loose_episodes < _MERGED_EPISODES:
            return Stats(self.merged, loose, loose_episodes)
        kept = [*self.merged, _merged(loose)]
        count = sum(len(entry[1]) for entry in kept)
        while count - len(kept[0][1]) >= MOST_EPISODES:
            count -= len(kept.pop(0)[1])
        return Stats(tuple(kept))

    def without_last_of(self, envs: Array) -> Stats:
        """The stats less the newest entry of each of these envs that has one."""
        left, entries = set(envs.tolist()), [*self.merged, *self.loose]
        for place in reversed(range(len(entries))):
            if not left:
                break
            newest = {env: row for row, env in enumerate(entries[place][2].tolist()) if env in left}
            entries[place] = tuple(np.delete(column, list(newest.values()), 0) for column in entries[place])
            left -= newest.keys()
        loose = tuple(entries[len(self.merged) :])
        return Stats(tuple(entries[: len(self.merged)]), loose, sum(len(entry[1]) for entry in loose))

    def columns(self, reward_shape: tuple[int, ...]) -> dict[str, Array]:
        none = np.zeros((0, *reward_shape)), np.zeros(0, np.int64), np.zeros(0, np.int64)
        newest = [column[-MOST_EPISODES:] for column in _merged((none, *self.merged, *self.loose))]
        return dict(zip(("return", "length", "env_index"), newest, strict=True))


def _merged(entries: tuple[tuple[Array, ...], ...]) -> tuple[Array, ...]:
    return entries[0] if len(entries) == 1 else tuple(map(np.concatenate, zip(*entries, strict=True)))
