"""From the flags and rewards of some calls: which were steps, and which episodes they ended."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lookback.items.values import Array

NO_ENVS = np.zeros(0, np.intp)
_MANY_ENVS = 256


class Progress(NamedTuple):
    """Where each env stands."""

    t: Array  # The steps so far in its episode.
    returns: Array
    waiting: Array  # The envs whose episode has ended, and which have yet to be reset.

    def is_running(self) -> Array:
        mask = np.ones(len(self.t), bool)
        mask[self.waiting] = False
        return mask


class Advance(NamedTuple):
    """What some calls did. The arrays after `lengths` have an entry for each episode that ended, by call and env."""

    progress: Progress
    lengths: Array  # For each call and env, the steps of the episode up to this one; 0 if the call was a reset.
    calls: Array
    envs: Array
    returns: Array


def advanced(progress: Progress, is_done: Array, rewards: Array, resets_in_step: bool) -> Advance:
    """`is_done` and `rewards` have a row per call. Unless `resets_in_step`, the call after an end is a reset."""
    if progress.returns.shape != rewards.shape[1:]:  # The first rewards may show that there are several objectives.
        progress = progress._replace(returns=np.zeros(rewards.shape[1:]))
    advance = (_by_one_call if len(is_done) == 1 else _by_many_calls)(progress, is_done, rewards, resets_in_step)
    t, returns, ended = advance.progress
    if not resets_in_step or not len(ended):
        return advance
    t = t.copy()
    t[ended] = returns[ended] = 0
    return advance._replace(progress=Progress(t, returns, NO_ENVS))


def count_steps(progress: Progress, is_done: Array) -> int | None:
    """The steps in some calls of next-step mode, whose flags lie end to end; None if a reset has a flag."""
    envs, waiting = len(progress.t), progress.waiting
    ends = is_done[:-envs].nonzero()[0]
    resets = np.concatenate([waiting, ends + envs]) if len(ends) else waiting
    if not len(is_done) or (len(resets) and np.count_nonzero(is_done[resets])):
        return None
    return len(is_done) - len(resets)


def _by_one_call(progress: Progress, is_done: Array, rewards: Array, resets_in_step: bool) -> Advance:
    t = progress.t + 1
    returns = progress.returns + rewards[0]
    if len(progress.waiting):  # For these envs the call was a reset, whatever its flags say.
        t[progress.waiting] = returns[progress.waiting] = is_done[0, progress.waiting] = 0
    calls, envs = is_done.nonzero()
    return Advance(Progress(t, returns, envs), t[None], calls, envs, returns[envs])


def _by_many_calls(progress: Progress, is_done: Array, rewards: Array, resets_in_step: bool) -> Advance:
    """The same as `_by_one_call` for each call in turn, to the last bit."""
    if not len(progress.waiting) and not np.count_nonzero(is_done):
        return _going_on(progress, rewards)
    envs = len(progress.t)
    follows_end = np.zeros(is_done.shape, bool)
    follows_end[0, progress.waiting] = True
    follows_end[1:] = is_done[:-1]
    if not resets_in_step and np.count_nonzero(is_done & follows_end):
        _ignore_flags_of_resets(is_done, follows_end)
    is_step = np.ones(is_done.shape, bool) if resets_in_step else ~follows_end

    steps = _down_the_calls(np.add, is_step) + progress.t  # If no episode had ended.
    earlier = _down_the_calls(np.maximum, (steps - is_step) * follows_end)
    lengths = steps - earlier

    episodes = _down_the_calls(np.add, follows_end) * envs + np.arange(
        envs
    )  # A number for each; the first are `progress`'s.
    paid = np.concatenate([progress.returns[None], rewards])
    paid[1:][~is_step] = 0
    totals = _sums(np.concatenate([np.arange(envs), episodes.ravel()]), paid.reshape(-1, *paid.shape[2:]))

    ends = is_done.ravel().nonzero()[0]
    after = Progress(lengths[-1], totals[episodes[-1]], is_done[-1].nonzero()[0])
    return Advance(after, lengths, *np.divmod(ends, envs), totals[episodes.take(ends)])


def _down_the_calls(function: np.ufunc, counts: Array) -> Array:
    """`function.accumulate`, as integers. NumPy goes env by env, which for many takes ten times as long."""
    if counts.shape[1] < _MANY_ENVS:
        return function.accumulate(counts, 0, np.int64)
    result = counts.astype(np.int64)
    for before, row in pairwise(result):
        function(before, row, out=row)
    return result


def _going_on(progress: Progress, rewards: Array) -> Advance:
    lengths = np.arange(1, len(rewards) + 1)[:, None] + progress.t
    returns = np.concatenate([progress.returns[None], rewards]).cumsum(0)[-1]
    return Advance(Progress(lengths[-1], returns, NO_ENVS), lengths, NO_ENVS, NO_ENVS, returns[:0])


def _ignore_flags_of_resets(is_done: Array, follows_end: Array) -> None:
    for call in range(len(is_done)):
        is_done[call] &= ~follows_end[call]
        follows_end[call + 1 : call + 2] = is_done[call]


def _sums(groups: Array, values: Array) -> Array:
    """The sum of each group's rows, added in their order."""
    if values.ndim == 1:
        return np.bincount(groups, values)
    columns = [np.bincount(groups, column) for column in values.reshape(len(values), -1).T]
    return np.stack(columns, 1).reshape(-1, *values.shape[1:])
