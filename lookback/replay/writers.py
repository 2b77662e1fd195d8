"""Adding one step per env at a time, each to the episode that its env is in."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from lookback.arguments import shown
from lookback.batches.source import LOST, START
from lookback.commits import Write, nothing
from lookback.items.spaces import Space
from lookback.items.steps import Leaves, StepCheck
from lookback.items.values import Array, as_numbers, equal
from lookback.memory import check_memory
from lookback.replay.appending import Append, Newest
from lookback.replay.mistakes import Suspicions
from lookback.replay.ring import Ring
from lookback.storage.arrays import ArrayStore
from lookback.storage.fields import FieldStores
from lookback.storage.store import Rows

_BYTES_PER_ENV = 32
_ALL = slice(None)


class Writer:
    """Where each env of one writer stands. `add_step` has one, and so has each recorder.

    Attributes:
        last: The id of each env's newest step; START after an end.
        t: The steps so far in each env's episode.
        episodes: The number of each env's episode, if it has one.
    """

    def __init__(self, envs: int) -> None:
        check_memory(envs * _BYTES_PER_ENV, f"num_envs={envs:,}")
        self.last = np.full(envs, START)
        self.t = np.zeros(envs, np.int64)
        self.episodes = np.zeros(envs, np.int64)
        self._ones = np.ones(envs, np.int64)  # Adding an array is twice as fast as adding a number.
        self._newest: Newest | None = None

    def prepare(
        self, ring: Ring, fields: FieldStores, leaves: Leaves, envs: Array | None, starts: Array | None = None
    ) -> Write:
        """Add a step of each of `envs`, or of all for None. Those in the mask `starts` begin an episode."""
        before = self.last if envs is None else self.last[envs]
        t = self.t if envs is None else self.t[envs]
        if starts is not None:
            before = np.where(starts, START, before)
            t = np.where(starts, 0, t)
        newest = self._newest if before is self.last else None
        episodes = self.episodes if envs is None else self.episodes[envs]
        if newest is None:
            episodes = np.where(before < 0, np.arange(ring.count, ring.count + len(t)), episodes)
        append = Append(ring, fields, leaves, before, t, episodes, None, newest)
        last = append.ids
        t = t + (self._ones if envs is None else 1)
        newest = None
        terminated, truncated = leaves["terminated"][0], leaves["truncated"][0]
        if (terminated.tobytes() + truncated.tobytes()).strip(b"\0"):  # A tenth of what NumPy's `any` costs.
            ended = np.logical_or(terminated, truncated)
            last = _updated(last, ended, START)
            t[ended] = 0
        elif envs is None:
            newest = append.newest(len(t))
        if envs is not None:
            last = _updated(self.last, envs, last)
            t = _updated(self.t, envs, t)
            episodes = _updated(self.episodes, envs, episodes)
        return partial(self._write, append.write, last, t, episodes, newest)

    def prepare_calls(self, ring: Ring, fields: FieldStores, leaves: Leaves, lengths: Array) -> Write:
        """What `prepare` does for each of several calls in turn.

        Args:
            leaves: A row for each step, by call and then by env.
            lengths: For each call and env, the steps of the episode up to this one; 0 where there is no step.
        """
        is_end = np.logical_or(leaves["terminated"][0], leaves["truncated"][0])
        if self._goes_on_throughout(ring, is_end, lengths):
            return self._prepare_going_on(ring, fields, leaves, lengths)
        is_step = lengths > 0
        ids = is_step.cumsum().reshape(lengths.shape) + (ring.count - 1)
        before = np.where(lengths > 1, np.concatenate([self.last[None], ids[:-1]]), START)
        episodes = np.maximum.accumulate(np.where(before < 0, ids, self.episodes), 0)  # Later ones have greater ids.
        goes_on = is_step[-1].copy()
        newest = ids[-1, goes_on] - ring.count
        goes_on[goes_on] = ~is_end[newest]
        is_end[newest] = True
        ends = is_end.nonzero()[0]
        leaves = leaves | {"next_obs": [leaf.take(ends, 0) for leaf in leaves["next_obs"]]}
        append = Append(ring, fields, leaves, before[is_step], lengths[is_step] - 1, episodes[is_step], ends)
        last, t = np.where(goes_on, ids[-1], START), np.where(goes_on, lengths[-1], 0)
        all_go_on = np.count_nonzero(goes_on) == len(t) <= ring.capacity
        return partial(self._write, append.write, last, t, episodes[-1], append.newest(len(t)) if all_go_on else None)

    def _goes_on_throughout(self, ring: Ring, is_end: Array, lengths: Array) -> bool:
        """Whether no episode starts or ends in these calls, and they leave the steps before them stored."""
        newest, count = self._newest, lengths.size
        is_linked = newest is not None and newest.first_id >= ring.count + count - ring.capacity
        return is_linked and len(is_end) == count and not np.count_nonzero(is_end)

    def _prepare_going_on(self, ring: Ring, fields: FieldStores, leaves: Leaves, lengths: Array) -> Write:
        """The fast path of `prepare_calls`."""
        calls, envs = lengths.shape
        leaves = leaves | {"next_obs": [leaf[-envs:] for leaf in leaves["next_obs"]]}
        episodes = self.episodes[None].repeat(calls, 0).ravel()
        append = Append(ring, fields, leaves, self.last, lengths.ravel() - 1, episodes, None, self._newest)
        return partial(self._write, append.write, append.ids[-envs:], lengths[-1], self.episodes, append.newest(envs))

    def _write(self, write_ring: Write, last: Array, t: Array, episodes: Array, newest: Newest | None) -> None:
        write_ring()
        self.last = last
        self.t = t
        self.episodes = episodes
        self._newest = newest

    def prepare_truncation(self, ring: Ring, envs: Array) -> Write:
        """End these envs' episodes at their newest steps."""
        ids = self.last[envs]
        slots = ids[ids >= ring.oldest] % ring.capacity
        flags = [np.ones(len(slots), bool)]
        mark = partial(ring.stores["truncated"].put, slots, flags)
        return partial(
            self._write, mark, _updated(self.last, envs, START), _updated(self.t, envs, 0), self.episodes, None
        )

    def lose_links(self, envs: Array | bool = True) -> None:
        """The running episodes of the envs in this mask go on without the steps that `last` names."""
        self._newest = None
        self.episodes = np.where(envs, 0, self.episodes)
        self.last = np.where(envs & (self.last != START), LOST, self.last)


class StepWriter(Writer):
    """The writer of `add_step`, which is not told where episodes start.

    Attributes:
        expected: Each env's last `next_obs`, as stored. An episode goes on if the next `obs` is the same.
        suspicions: What suggests a mistake in the loop; None for a caller who is known to make none.
    """

    def __init__(self, num_envs: int | None, spaces: Mapping[str, Space | None]) -> None:
        super().__init__(num_envs or 1)
        self.num_envs = num_envs
        self.expected: ArrayStore | None = None
        self._check = StepCheck(num_envs, {**spaces, "next_obs": spaces["obs"]})
        self.suspicions: Suspicions | None = Suspicions.at_start(len(self.t))

    def prepare_step(self, ring: Ring, values: dict[Any, Any], mask: Any, first: Any) -> Write:
        """Add the fields as the user gave them."""
        envs = None if mask is None else self._flags(mask, "mask").nonzero()[0]
        try:
            steps = self._check.checked(values, ring.fields)
            fields, leaves = ring.fitted(steps if envs is None else steps.chosen(envs))
        except ValueError as error:
            raise self._with_hint(error, values["terminated"]) from None
        if envs is not None and not len(envs):
            return nothing
        rows = _ALL if envs is None else envs
        layout = fields.stores["obs"].layout
        expected, starts = self.expected, None
        if expected is None:
            expected = ArrayStore.zeros(layout, len(self.t))
        else:
            expected = expected if expected.layout is layout else expected.cast(layout)
            starts = _differs(leaves["obs"], expected.view(_ALL) if envs is None else expected.take(envs))
        suspicions = self.suspicions
        if suspicions is not None and suspicions.resets is not None and (mask is not None or first is not None):
            suspicions = suspicions._replace(resets=None)
        if first is not None:
            starts = self._announced(first, starts, rows)
        elif suspicions is not None and self.expected is not None and self._may_matter(suspicions, starts):
            suspicions = suspicions.after_call(self.last[rows] == START, starts, leaves["reward"][0])
        append = self.prepare(ring, fields, leaves, envs, starts)
        return partial(self._write_step, append, expected, rows, leaves["next_obs"], suspicions)

    def _write_step(
        self, append: Write, expected: ArrayStore, rows: Rows, next_obs: list[Array], suspicions: Suspicions | None
    ) -> None:
        append()
        expected.put(rows, next_obs)
        self.expected = expected
        self.suspicions = suspicions

    def _with_hint(self, error: ValueError, terminated: Any) -> ValueError:
        has_env_axis = getattr(terminated, "ndim", 0) > 0
        if self.num_envs is None and has_env_axis:
            return ValueError(f"{error}; for steps of several envs, make the buffer with num_envs=")
        return error

    def _may_matter(self, suspicions: Suspicions, differs: Array | None) -> bool:
        """Whether a step could change the suspicions. It cannot if every env simply goes on."""
        may_follow_end = self._newest is None and suspicions.resets is not None
        return may_follow_end or differs is not None or suspicions.restarts > 0

    def _announced(self, first: Any, differs: Array | None, rows: Rows) -> Array:
        """The steps that start an episode, if the others do go on from their envs' last steps."""
        starts: Array = self._flags(first, "first")[rows]
        cannot_go_on = self.last[rows] == START
        if differs is not None:
            cannot_go_on |= differs
        broken = cannot_go_on & ~starts
        if np.count_nonzero(broken):
            env = int(np.arange(len(self.t))[rows][broken.argmax()])
            why = "it has no running episode" if self.last[env] == START else "obs is not its previous next_obs"
            raise ValueError(f"first: expected True for env {env}, because {why}; found False")
        return starts

    def _flags(self, value: Any, name: str) -> Array:
        flags = as_numbers(value)
        if flags is None or flags.dtype != bool or flags.shape not in ((), self.t.shape):
            raise ValueError(f"{name}: expected a boolean for each of {len(self.t)} envs, found {shown(value)}")
        return flags if flags.ndim else np.full(len(self.t), flags)


def _updated(values: Array, envs: Array, new: Array | int) -> Array:
    result = values.copy()
    result[envs] = new
    return result


def _differs(obs: list[Array], expected: list[Array]) -> Array | None:
    """Whose `obs` is not its previous `next_obs`, byte for byte; None if nobody's.

    A loop may pass on as `obs` what it has cast for its policy, so two floats are compared in the coarser dtype.
    """
    differs = None
    for index, old in enumerate(expected):
        new = obs[index]
        if new.dtype is not old.dtype:
            is_coarser = new.dtype.kind == old.dtype.kind == "f" and new.itemsize < old.itemsize
            with np.errstate(over="ignore"):
                new, old = (new, old.astype(new.dtype)) if is_coarser else (new.astype(old.dtype), old)
        if old.dtype.hasobject:
            is_other = np.array([not equal(a, b) for a, b in zip(new, old, strict=True)])
        elif (new_bytes := new.tobytes()) == (old_bytes := old.tobytes()):
            continue
        else:
            row = np.dtype((np.void, len(new_bytes) // len(new)))
            is_other = np.frombuffer(new_bytes, row) != np.frombuffer(old_bytes, row)
        differs = is_other if differs is None else differs | is_other
    return differs
