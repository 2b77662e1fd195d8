"""Adding checked steps to a ring: all links, evictions and last observations are worked out first, and then written.

There are two ways to link steps. `StepAppend` takes one step of each of some envs, and `PackedAppend` many steps that
may follow each other.
"""

from __future__ import annotations

from array import array

import numpy as np

from lookback.batches.source import LOST, START
from lookback.items.steps import Leaves
from lookback.items.values import Array
from lookback.replay.ring import Ring
from lookback.storage.arrays import ArrayStore
from lookback.storage.derived import FLAG
from lookback.storage.fields import FieldStores
from lookback.storage.store import Rows

# The rows for last observations grow through capacity / 3 ** k, so old and new together stay under 1.2 times the whole.
_GROWTH = 3


class Append:
    """The plan of one write to a ring. Making it changes nothing; `write` carries it out. A subclass links the steps.

    Args:
        fields, leaves: From `Ring.fitted`. `leaves["next_obs"]` has a row for each step that no other one here follows.
        t, episodes: What the ring keeps of each step under these names.

    Attributes:
        ids: Those that the steps get.
        skipped: How many of the first steps are not written, because the later ones would evict them.
    """

    # What a subclass works out. The write sets `prev` of the new slots to `_prev`, `next` of the `_earlier` slots to
    # `_later`, and `next` of the `_ends` to the `_last_rows`, which get the last observations.
    _prev: Array
    _earlier: Rows
    _later: Array
    _ends: Rows
    _last_rows: Array

    def __init__(self, ring: Ring, fields: FieldStores, leaves: Leaves, t: Array, episodes: Array) -> None:
        capacity, count = ring.capacity, len(t)
        self._stop = stop = ring.count + count
        self.ids = np.arange(ring.count, stop)
        self.skipped = skipped = count - capacity if count > capacity else 0
        if skipped:
            leaves, t, episodes, count = self._without_skipped(leaves), t[skipped:], episodes[skipped:], capacity
        if ring.compress:
            prepared = fields.stores["obs"].prepared
            leaves = leaves | {name: prepared(leaves[name]) for name in ("obs", "next_obs") if name in leaves}
        self._ring = ring
        self._fields = fields
        self._leaves = leaves
        self._t = t
        self._episodes = episodes
        self._next = ring.next
        self._free_from = len(ring.free)  # The ring's free rows from here on become `_free`.
        self._free = array("q")
        self._unknown = ring.unknown
        self._unknown_slots: Array | None = None
        self._masses: Array | None = None

        start = (stop - count) % capacity
        self._slots = np.arange(start, start + count) if stop > capacity else self.ids
        self._where: Rows = slice(start, start + count)  # The same slots, as a slice if they are one.
        if start + count > capacity:
            self._where = self._slots = self._slots % capacity
        self._oldest = stop - capacity if stop > capacity else 0
        self._orphans = self._evict() if self._oldest and ring.count else None

    def mark_unknown(self, steps: Array) -> None:
        """Say which of the steps terminated at an unknown observation."""
        if len(steps := steps[steps >= self.skipped]):
            self._unknown = self._unknown or ArrayStore.zeros(FLAG, self._ring.capacity)
            self._unknown_slots = self._slots[steps - self.skipped]

    def set_masses(self, masses: Array) -> None:
        """Give each step its priority to the power alpha, in place of the highest so far."""
        self._masses = masses[self.skipped :]

    def write(self) -> None:
        ring, where = self._ring, self._where
        ring.fields = self._fields
        if ring.saves:
            ring.set_aside_steps(where, self._last_rows)
        ring.next = self._next
        if self._orphans is not None:
            ring.prev[self._orphans] = LOST
        ring.prev[where] = self._prev
        ring.next[self._earlier] = self._later
        ring.next[self._ends] = self._last_rows
        ring.t[where] = self._t
        ring.episodes[where] = self._episodes
        stores = self._fields.stores
        for name, leaves in self._leaves.items():
            if name in stores:
                stores[name].put(where, leaves)
        stores["obs"].put(self._last_rows, self._leaves["next_obs"])
        if self._free or self._free_from != len(ring.free):
            ring.free[self._free_from :] = self._free
        if self._unknown is not None:
            ring.unknown = self._unknown
            self._unknown.put(where, [np.zeros((), bool)])
            if self._unknown_slots is not None:
                self._unknown.put(self._unknown_slots, [np.ones((), bool)])
        if ring.priorities is not None:
            ring.priorities.renew(where, self._masses)
        ring.count = self._stop

    def slots_of(self, steps: slice) -> Rows:
        """Where some of the steps that are not skipped go."""
        start, stop = steps.start - self.skipped, steps.stop - self.skipped
        if isinstance(self._where, slice):
            return slice(self._where.start + start, self._where.start + stop)
        return self._slots[start:stop]

    def _without_skipped(self, leaves: Leaves) -> Leaves:
        return {name: [leaf[self.skipped :] for leaf in arrays] for name, arrays in leaves.items()}

    def _evict(self) -> Array:
        """Free the last observations of the steps that are evicted, and give the slots that lose the step before."""
        ring = self._ring
        evicted = self._where if ring.count >= ring.capacity else slice(min(self._oldest, ring.count))
        after = ring.next[evicted].copy()
        if after.item(after.argmax()) < ring.capacity:
            return after
        is_last = after >= ring.capacity
        self._free.frombytes(after[is_last].tobytes())
        return after[~is_last]

    def _take_last_rows(self, count: int) -> Array:
        """Free rows for that many last observations."""
        free = self._ring.free
        self._free_from = max(len(free) - count, 0)
        self._free[:0] = free[self._free_from :]
        if len(self._free) < count:
            self._grow_last_rows(count - len(self._free))
        left = len(self._free) - count
        taken = np.array(self._free[left:], np.int64)
        del self._free[left:]
        return taken

    def _grow_last_rows(self, more: int) -> None:
        ring = self._ring
        count = ring.capacity
        while count // _GROWTH >= ring.last_rows + more:
            count //= _GROWTH
        rows, old_rows = ring.capacity + count, ring.capacity + ring.last_rows
        if (obs := self._fields.stores["obs"]).size < rows:
            self._fields = self._fields.replaced({"obs": ring.obs_with_rows(obs, rows)})
        self._next = ring.next_with(count)
        self._free[:0] = array("q", range(rows - 1, old_rows - 1, -1))


class StepAppend(Append):
    """One step of each of some envs. A step that goes on from a stored one takes over its row of a last observation.

    Args:
        before: For each step, the id of the stored step before it, or START or LOST.
        episodes: The numbers of their episodes. A step that follows no other starts a new one instead.

    Attributes:
        episodes: Those numbers, with the new ones.
    """

    def __init__(
        self, ring: Ring, fields: FieldStores, leaves: Leaves, before: Array, t: Array, episodes: Array
    ) -> None:
        least = before.item(before.argmin())
        if least < 0:
            episodes = np.where(before < 0, np.arange(ring.count, ring.count + len(t)), episodes)
        Append.__init__(self, ring, fields, leaves, t, episodes)
        self.episodes = episodes
        if self.skipped:
            before = before[self.skipped :]
        self._prev = self._earlier = prev = before % ring.capacity
        self._later, self._ends, self._last_rows = self._slots, self._where, ring.next[prev]
        if least < self._oldest:
            is_linked = before >= self._oldest
            alone = (~is_linked).nonzero()[0]
            self._earlier, self._later = prev[is_linked], self._slots[is_linked]
            self._last_rows[alone] = self._take_last_rows(len(alone))
            prev[alone] = np.where(before[alone] == START, START, LOST)


class PackedAppend(Append):
    """Many steps, each of which may follow a stored one or an earlier one of these.

    Args:
        before: For each step, the id of the step before it, or START or LOST.
        ends: Which of the steps no other one here follows.
    """

    def __init__(
        self, ring: Ring, fields: FieldStores, leaves: Leaves, before: Array, t: Array, episodes: Array, ends: Array
    ) -> None:
        self._end_places = ends
        Append.__init__(self, ring, fields, leaves, t, episodes)
        before, ends = before[self.skipped :], ends[ends >= self.skipped] - self.skipped
        slots_before = before % ring.capacity
        is_linked = before >= self._oldest
        self._free.frombytes(ring.next[slots_before[is_linked & (before < ring.count)]].tobytes())
        self._prev = np.where(is_linked, slots_before, np.where(before == START, START, LOST))
        self._earlier, self._later = slots_before[is_linked], self._slots[is_linked]
        self._ends, self._last_rows = self._slots[ends], self._take_last_rows(len(ends))

    def _without_skipped(self, leaves: Leaves) -> Leaves:
        is_kept = self._end_places >= self.skipped
        return super()._without_skipped(leaves) | {"next_obs": [leaf[is_kept] for leaf in leaves["next_obs"]]}
