"""Adding checked steps to a ring: all links, evictions and tails are worked out first, and then written."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from functools import partial

import numpy as np

from lookback.batches.source import LOST, START
from lookback.commits import Write, nothing
from lookback.items.steps import Leaves
from lookback.items.values import Array
from lookback.replay.ring import Ring
from lookback.storage.fields import FieldStores
from lookback.storage.store import Rows

_GROWTH = 3  # The tails grow through capacity / 3 ** k, so old and new together stay under 1.2 times the whole.


class Newest:
    """Where one write has put a step of each env. If all those envs go on, the next write has nothing to look up."""

    __slots__ = ("first_id", "slots", "tails", "where")

    def __init__(self, first_id: int, slots: Array, where: Rows, tails: Array) -> None:
        self.first_id = first_id
        self.slots = slots
        self.where = where  # The same slots, as a slice if they are one.
        self.tails = tails


class Append:
    """The plan of one write. Making it changes nothing; `write` carries it out.

    Args:
        fields, leaves: From `Ring.fitted`. `leaves["next_obs"]` has a row for each of `ends`.
        before: For each step, the id of the step before it, or START or LOST.
        t, episodes: What the ring keeps of each step under these names.
        ends: Which of the steps no other one here follows. None means all, as in one step of each env.
        newest: Where the steps of `before` lie, if that is known.
    """

    # What the write sets: `prev` of the new slots, `next` of the `_earlier` ones to `_later`, and `next` of the `_ends`
    # to the `_tails`. The `_orphans` lose the step before them. The free tails from `_free_from` on become `_free`.
    _prev: Array
    _earlier: Rows
    _later: Array
    _ends: Rows
    _tails: Array

    def __init__(
        self,
        ring: Ring,
        fields: FieldStores,
        leaves: Leaves,
        before: Array,
        t: Array,
        episodes: Array,
        ends: Array | None = None,
        newest: Newest | None = None,
    ) -> None:
        capacity = ring.capacity
        count = len(t)
        self._stop = stop = ring.count + count
        self.ids = np.arange(ring.count, stop)
        if count > capacity:
            leaves, ends = _last_steps(leaves, ends, count - capacity)
            before, t, episodes = (column[-capacity:] for column in (before, t, episodes))
            count = capacity
        if ring.compress:
            prepared = fields.stores["obs"].prepared
            leaves = leaves | {name: prepared(leaves[name]) for name in ("obs", "next_obs") if name in leaves}
        self._ring = ring
        self._fields = fields
        self._leaves = leaves
        self._t = t
        self._episodes = episodes
        self._next = ring.next
        self._free_from = len(ring.free)
        self._free = array("q")
        start = (stop - count) % capacity
        self._slots = np.arange(start, start + count) if stop > capacity else self.ids
        self._where: Rows = slice(start, start + count)
        if start + count > capacity:
            self._where = self._slots = self._slots % capacity
        oldest = stop - capacity if stop > capacity else 0
        self._orphans = self._evict(oldest) if oldest and ring.count else None
        if newest is not None and newest.first_id >= oldest:
            if count == len(newest.tails):
                self._link(newest.slots, newest.where, self._slots, self._where, newest.tails)
            else:
                self._link_on(newest)
        elif ends is None:
            self._link_each(before, oldest)
        else:
            self._link_runs(before, oldest, ends)

    def write(self) -> None:
        ring, where = self._ring, self._where
        ring.fields = self._fields
        ring.next = self._next
        if self._orphans is not None:
            ring.prev[self._orphans] = LOST
        ring.prev[where] = self._prev
        ring.next[self._earlier] = self._later
        ring.next[self._ends] = self._tails
        ring.t[where] = self._t
        ring.episodes[where] = self._episodes
        stores = self._fields.stores
        for name, leaves in self._leaves.items():
            if name in stores:
                stores[name].put(where, leaves)
        stores["obs"].put(self._tails, self._leaves["next_obs"])
        if self._free or self._free_from != len(ring.free):
            ring.free[self._free_from :] = self._free
        if ring.priorities is not None:
            ring.priorities.renew(where)
        ring.count = self._stop

    def prepare_observations(self, first: int, read: Callable[[], list[Array]], count: int) -> Write:
        """A write for after `write`, if that was given no `obs`: those of so many steps from the `first` on.

        It holds them only in compressed form, or else not at all until the write reads them.
        """
        skipped = len(self.ids) - len(self._t)
        start, stop = max(first - skipped, 0), max(first + count - skipped, 0)
        slots: Rows = self._slots[start:stop]
        if isinstance(self._where, slice):
            slots = slice(self._where.start + start, self._where.start + stop)
        store = self._fields.stores["obs"]

        def kept() -> list[Array]:
            return [leaf[count - (stop - start) :] for leaf in read()]

        if start == stop:
            return nothing
        if self._ring.compress:
            return partial(store.put, slots, store.prepared(kept()))
        return lambda: store.put(slots, kept())

    def newest(self, envs: int) -> Newest:
        """For the next write, if the last steps of this one are of each env in turn, and none has ended."""
        if len(self._slots) == envs:
            return Newest(self._stop - envs, self._slots, self._where, self._tails)
        return Newest(self._stop - envs, self._slots[-envs:], self._slots[-envs:], self._tails[-envs:])

    def _evict(self, oldest: int) -> Array:
        """Free the tails of the steps before this id, and give the slots that lose the step before them."""
        ring = self._ring
        evicted = self._where if ring.count >= ring.capacity else slice(min(oldest, ring.count))
        after = ring.next[evicted].copy()
        if after.item(after.argmax()) < ring.capacity:
            return after
        is_tail = after >= ring.capacity
        self._free.frombytes(after[is_tail].tobytes())
        return after[~is_tail]

    def _link(self, prev: Array, earlier: Rows, later: Array, ends: Rows, tails: Array) -> None:
        self._prev = prev
        self._earlier = earlier
        self._later = later
        self._ends = ends
        self._tails = tails

    def _link_on(self, newest: Newest) -> None:
        """Every env goes on in each of several calls, and keeps its tail."""
        slots, envs = self._slots, len(newest.tails)
        prev = np.concatenate([newest.slots, slots[:-envs]])
        self._link(prev, prev, slots, slots[-envs:], newest.tails)

    def _link_each(self, before: Array, oldest: int) -> None:
        """A step that goes on from a stored one takes over its tail."""
        prev = before % self._ring.capacity
        tails = self._next[prev]
        is_linked = before >= oldest
        alone = (~is_linked).nonzero()[0]
        if not len(alone):
            return self._link(prev, prev, self._slots, self._where, tails)
        earlier = prev[is_linked]
        tails[alone] = self._take_tails(len(alone))
        prev[alone] = np.where(before[alone] == START, START, LOST)
        self._link(prev, earlier, self._slots[is_linked], self._where, tails)

    def _link_runs(self, before: Array, oldest: int, ends: Array) -> None:
        ring = self._ring
        slots_before = before % ring.capacity
        is_linked = before >= oldest
        self._free.frombytes(ring.next[slots_before[is_linked & (before < ring.count)]].tobytes())
        prev = np.where(is_linked, slots_before, np.where(before == START, START, LOST))
        tails = self._take_tails(len(ends))
        self._link(prev, slots_before[is_linked], self._slots[is_linked], self._slots[ends], tails)

    def _take_tails(self, count: int) -> Array:
        free = self._ring.free
        self._free_from = max(len(free) - count, 0)
        self._free[:0] = free[self._free_from :]
        if len(self._free) < count:
            self._grow_tails(count - len(self._free))
        left = len(self._free) - count
        taken = np.array(self._free[left:], np.int64)
        del self._free[left:]
        return taken

    def _grow_tails(self, more: int) -> None:
        ring = self._ring
        tails = ring.capacity
        while tails // _GROWTH >= ring.tails + more:
            tails //= _GROWTH
        rows, old_rows = ring.capacity + tails, ring.capacity + ring.tails
        if (obs := self._fields.stores["obs"]).size < rows:
            self._fields = self._fields.replaced({"obs": ring.obs_with_rows(obs, rows)})
        self._next = ring.next_with(tails)
        self._free[:0] = array("q", range(rows - 1, old_rows - 1, -1))


def _last_steps(leaves: Leaves, ends: Array | None, dropped: int) -> tuple[Leaves, Array | None]:
    """Without the first steps, which the later ones would evict."""
    kept = {name: [leaf[dropped:] for leaf in arrays] for name, arrays in leaves.items()}
    if ends is None:
        return kept, None
    kept["next_obs"] = [leaf[ends >= dropped] for leaf in leaves["next_obs"]]
    return kept, ends[ends >= dropped] - dropped
