"""`Lockstep`: the fast path of the commonest call into a replay buffer, one that moves all envs."""

from __future__ import annotations

from array import array
from typing import Any

import numpy as np

from lookback.batches.source import LOST, START
from lookback.commits import Write
from lookback.items import dtypes
from lookback.items.steps import FLAGS, Schema
from lookback.items.values import Array
from lookback.recording.progress import Advance, Progress, advanced, going_on
from lookback.replay.ring import Ring
from lookback.replay.writer import Writer
from lookback.storage.arrays import ArrayStore
from lookback.storage.fields import FieldStores

_MOST_STARTS = 32  # For more episodes that start in one call, the arrays of the general way are quicker than a loop.
_ZERO = np.zeros((), np.int64)


class Lockstep:
    """Copies one call of all envs from a rollout with no links into a ring, as `StepAppend` would, in half the time.

    It is bound to the arrays of both, and leaves rare calls to the general way, such as one that wraps around the ring.
    A property test holds that the two ways leave the same ring.

    Attributes:
        staged, stored: The fields of the rollout and of the ring, whose arrays it is bound to.
        checks_decision: Whether some actions or extras might not fit the ring.
    """

    def __init__(self, ring: Ring, writer: Writer, staged: FieldStores, schema: Schema, later: tuple[Any, ...]) -> None:
        self.staged, self.stored = staged, ring.fields
        self._ring, self._writer, self._num_envs = ring, writer, len(writer.last)
        sources = {name: store.view(slice(None)) for name, store in staged.stores.items()}
        casts = ring.fields.casts_of(schema) or []
        self.checks_decision = any(cast.name not in ("obs", "next_obs", "reward", *later) for cast in casts)
        self._casts_obs = any(cast.name == "obs" for cast in casts)
        # An `obs` was checked when it was the `next_obs` of the step before, unless it is an episode's first.
        self._casts = [
            (sources["obs" if cast.name == "next_obs" else cast.name][cast.position], cast.dtype, cast.exact)
            for cast in casts
            if cast.name != "obs"
        ]
        pairs = {name: list(map(_as_pair, ring.stores[name].view(slice(None)), own)) for name, own in sources.items()}
        self._observations = pairs.pop("obs")
        self._flags = [pairs.pop(name)[0] for name in FLAGS]
        self._others = [pair for own in pairs.values() for pair in own]
        self._terminated, self._truncated, self._rewards = (
            sources[name][0] for name in ("terminated", "truncated", "reward")
        )
        self._newest: tuple[Any, int, Any] = None, 0, None  # The ids that the last plan left, their lap and slots.

    @staticmethod
    def can_serve(ring: Ring, schema: Schema) -> bool:
        """Whether the ring has taken steps of this schema as they are, into plain arrays."""
        is_plain = all(type(store) is ArrayStore and not store.layout.has_objects for store in ring.stores.values())
        return is_plain and ring.fields.casts_of(schema) is not None

    def advance(self, row: int, progress: Progress, resets_in_step: bool) -> Advance:
        """What the call does whose rows start here."""
        rows = slice(row, row + self._num_envs)
        if self._num_envs == 1 and not (self._terminated[row] or self._truncated[row] or progress.is_waiting[0]):
            return going_on(progress, self._rewards[rows])
        return advanced(progress, self._terminated[rows] | self._truncated[rows], self._rewards[rows], resets_in_step)

    def plan(self, row: int, t: Array, advance: Advance, last_obs: list[Array] | None) -> Write | None:
        """The write of that call, or None if it is a rare one.

        Args:
            t: The steps of each env's episode before it.
            last_obs: The last observations of the episodes that end, if they are not in its rows.
        """
        for values, dtype, exact in self._casts:
            if not dtypes.holds(dtype, values[row : row + self._num_envs], exact):
                return None
        if self._num_envs == 1 and not advance.has_resets and advance.returns is None:
            return self._plan_one(row, t.item()) or self._plan_many(row, t, advance, None)
        return None if last_obs is not None and self._casts_obs else self._plan_many(row, t, advance, last_obs)

    def _plan_one(self, row: int, t: int) -> Write | None:
        """The write of one step that follows a stored one, and evicts no last one. Integers are twice as quick."""
        ring, writer, links = self._ring, self._writer, self._ring.next
        id_, capacity, before = ring.count, ring.capacity, writer.last.item()
        slot, prev, episode = id_ % capacity, before % capacity, writer.episodes.item()
        orphan = links.item(slot) if id_ >= capacity else LOST
        if before < 0 or before <= id_ - capacity or orphan >= capacity:
            return None
        last_row, last = links.item(prev), np.array([id_])

        def write() -> None:
            if ring.saves:
                ring.set_aside_steps(slice(slot, slot + 1), np.array([last_row]))
            ring.prev[orphan] = LOST  # The entry at the index LOST has that value anyway.
            ring.prev[slot], links[prev], links[slot] = prev, slot, last_row
            ring.t[slot], ring.episodes[slot] = t, episode
            for stored, values in self._observations:
                stored[slot], stored[last_row] = values[row - 1], values[row]
            for stored, values in self._others:
                stored[slot] = values[row]
            if ring.priorities is not None:
                ring.priorities.renew(slice(slot, slot + 1))
            ring.count, writer.last = id_ + 1, last

        return write

    def _plan_many(self, row: int, t: Array, advance: Advance, last_obs: list[Array] | None) -> Write | None:
        ring, writer, num_envs = self._ring, self._writer, self._num_envs
        before, episodes, ends = writer.last, writer.episodes, advance.ends
        rows: Any = slice(row, row + num_envs)
        previous_rows: Any = slice(row - num_envs, row)
        envs = advance.lengths.nonzero()[0] if advance.has_resets else None  # Those for which the call is a step.
        if envs is not None:
            rows, previous_rows, before, t = envs + row, envs + (row - num_envs), before[envs], t[envs]
        first_id, count, capacity, links = ring.count, len(t), ring.capacity, ring.next
        slot = first_id % capacity
        if not count or slot + count > capacity:
            return None
        where, slots = slice(slot, slot + count), np.arange(slot, slot + count)

        free = None  # The ring's free rows from `free_from` on become these.
        orphans = links[where].copy() if first_id >= capacity else None
        if orphans is not None and orphans.item(orphans.argmax()) >= capacity:
            freed = (orphans >= capacity).nonzero()[0]
            free, orphans[freed] = array("q", orphans[freed].tolist()), LOST

        known, known_lap, prev = self._newest
        lap, starts = first_id - slot, []  # The id that went into slot 0 last, and the steps that start an episode.
        if before is not known or lap != known_lap:
            prev = before - lap
            starts = (prev < _ZERO).nonzero()[0].tolist()
        free_from = len(ring.free) - len(starts)
        if starts:
            if len(starts) > _MOST_STARTS or free_from < 0 or self._casts_obs:
                return None
            episodes, free = episodes.copy(), ring.free[free_from:] + (free or array("q"))
            for place in starts:
                if before[place] != START:  # The step before it is lost, or lies before the wrap.
                    return None
                prev[place], episodes[place if envs is None else envs[place]] = START, first_id + place
        last_rows = links[prev]
        for place in reversed(starts):
            last_rows[place] = free.pop()  # type: ignore[union-attr]

        last = np.arange(first_id, first_id + count)
        if envs is not None:
            last, ids = writer.last.copy(), last
            last[envs] = ids
        if len(ends):
            last[ends] = START
        elif envs is None:
            self._newest = last, lap, slots

        def write() -> None:
            if ring.saves:
                ring.set_aside_steps(where, last_rows)
            if orphans is not None:
                ring.prev[orphans] = LOST
            ring.prev[where], links[prev], links[where] = prev, slots, last_rows
            ring.t[where], ring.episodes[where] = t, episodes if envs is None else episodes[envs]
            for stored, values in self._observations:
                stored[where] = values[previous_rows] if envs is None else values.take(previous_rows, 0)
                stored[last_rows] = values[rows] if envs is None else values.take(rows, 0)
            # Only a step with a row for its last observation can have a flag.
            for stored, values in self._others if free is None and not len(ends) else self._others + self._flags:
                stored[where] = values[rows] if envs is None else values.take(rows, 0)
            if last_obs is not None:
                ring.stores["obs"].put(last_rows[ends], last_obs)
            if free is not None:
                links[START] = START  # The steps that start episodes have just written there.
                ring.free[free_from:] = free
                if ring.unknown is not None:
                    ring.unknown.put(where, [np.zeros((), bool)])
            if ring.priorities is not None:
                ring.priorities.renew(where)
            ring.count, writer.last, writer.episodes = first_id + count, last, episodes

        return write


def _as_pair(stored: Array, values: Array) -> tuple[Array, Array]:
    """Two arrays to copy rows between. If they are alike, each row becomes one item, which NumPy moves faster."""
    is_plain = stored.dtype == values.dtype and stored.flags.c_contiguous and values.flags.c_contiguous
    if not is_plain or stored.ndim == 1 or not stored[:1].size:
        return stored, values
    row = np.dtype((np.void, stored[:1].nbytes))
    return stored.reshape(-1).view(row), values.reshape(-1).view(row)
