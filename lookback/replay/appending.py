"""Adding checked steps to a ring: all links, evictions and tails are worked out first, and then written."""

from __future__ import annotations

from array import array
from typing import NamedTuple

import numpy as np

from lookback.batches.source import END, LOST, START
from lookback.items.steps import Leaves
from lookback.items.values import Array
from lookback.replay.ring import NO_ROWS, Ring
from lookback.storage.fields import FieldStores
from lookback.storage.joined import JoinedStore
from lookback.storage.store import Rows

_GROWTH = 3  # The tails grow through capacity / 3 ** k, so old and new together stay under 1.2 times the whole.


class Links(NamedTuple):
    """How new steps are linked in."""

    prev: Array  # Of each new step.
    earlier: Array  # The slots that now lead to a new step,
    later: Array  # and those steps' slots.
    ends: Rows  # The slots of the new steps that no other follows,
    tails: Array  # and their tails.


class Append:
    """The plan of one write. Making it changes nothing; `write` carries it out.

    Args:
        fields, leaves: From `Ring.fitted`. `leaves["next_obs"]` has a row for each of `ends`.
        before: For each step, the id of the step before it, or START or LOST.
        ends: Which of the steps no other one here follows. None means all, as in one step of each env.
    """

    __slots__ = (
        "_fields",
        "_free",
        "_free_from",
        "_leaves",
        "_links",
        "_next",
        "_orphans",
        "_ring",
        "_slots",
        "_t",
        "stop",
    )

    def __init__(
        self, ring: Ring, fields: FieldStores, leaves: Leaves, before: Array, t: Array, ends: Array | None = None
    ) -> None:
        capacity = ring.capacity
        self._ring = ring
        self._fields = fields
        self._next = ring.next
        self._free_from = len(ring.free)  # The ring's free tails from here on are replaced by `_free`.
        self._free: list[int] = []
        self.stop = ring.count + len(t)
        if len(t) > capacity:
            leaves, ends = _newest(leaves, ends, len(t) - capacity)
            before = before[-capacity:]
            t = t[-capacity:]
        self._leaves = leaves
        self._t = t
        start = (self.stop - len(t)) % capacity
        slots = np.arange(start, start + len(t))
        self._slots: Rows = slice(start, start + len(t))
        if start + len(t) > capacity:
            self._slots = slots = slots % capacity
        oldest = max(self.stop - capacity, 0)
        self._orphans = self._evict(oldest) if oldest and ring.count else None
        if ends is None:
            self._links = self._link_each(slots, before, oldest)
        else:
            self._links = self._link_runs(slots, before, oldest, ends)

    def write(self) -> None:
        ring, slots, links = self._ring, self._slots, self._links
        ring.fields = self._fields
        ring.next = self._next
        if self._orphans is not None:
            ring.prev[self._orphans] = LOST
        ring.prev[slots] = links.prev
        ring.next[links.earlier] = links.later
        ring.next[links.ends] = links.tails
        ring.t[slots] = self._t
        stores = self._fields.stores
        for name, leaves in self._leaves.items():
            if name != "next_obs":
                stores[name].put(slots, leaves)
        obs: JoinedStore = stores["obs"]  # type: ignore[assignment]
        obs.second.put(links.tails - ring.capacity, self._leaves["next_obs"])
        if self._free or self._free_from != len(ring.free):
            ring.free[self._free_from :] = array("q", self._free)
        if ring.priorities is not None:
            ring.priorities.renew(slots)
        ring.count = self.stop

    def _evict(self, oldest: int) -> Array:
        """Free the tails of the steps before this id, and give the slots that lose the step before them."""
        ring = self._ring
        evicted = self._slots
        if ring.count < ring.capacity:
            evicted = slice(min(oldest, ring.count))
        after = ring.next[evicted].copy()
        if after.item(after.argmax()) < ring.capacity:
            return after
        is_tail = after >= ring.capacity
        self._free += after[is_tail].tolist()
        return after[~is_tail]

    def _link_each(self, slots: Array, before: Array, oldest: int) -> Links:
        """A step that goes on from a stored one takes over its tail."""
        prev = before % self._ring.capacity
        tails = self._next[prev]
        if before.item(before.argmin()) >= oldest:
            return Links(prev, prev, slots, self._slots, tails)
        is_linked = before >= oldest
        alone = (~is_linked).nonzero()[0]
        earlier = prev[is_linked]
        tails[alone] = self._take_tails(len(alone))
        prev[alone] = np.where(before[alone] == START, START, LOST)
        return Links(prev, earlier, slots[is_linked], self._slots, tails)

    def _link_runs(self, slots: Array, before: Array, oldest: int, ends: Array) -> Links:
        ring = self._ring
        prev = before % ring.capacity
        is_linked = before >= oldest
        earlier = prev[is_linked]
        self._free += ring.next[prev[is_linked & (before < ring.count)]].tolist()
        prev = np.where(is_linked, prev, np.where(before == START, START, LOST))
        return Links(prev, earlier, slots[is_linked], slots[ends], np.array(self._take_tails(len(ends)), np.int64))

    def _take_tails(self, count: int) -> list[int]:
        free = self._ring.free
        self._free_from = max(len(free) - count, 0)
        self._free[:0] = free[self._free_from :]
        if len(self._free) < count:
            self._grow_tails(count - len(self._free))
        left = len(self._free) - count
        taken = self._free[left:]
        del self._free[left:]
        return taken

    def _grow_tails(self, more: int) -> None:
        ring = self._ring
        tails = ring.capacity
        while tails // _GROWTH >= ring.tails + more:
            tails //= _GROWTH
        rows, old_rows = ring.capacity + tails, ring.capacity + ring.tails
        self._fields = self._fields.replaced({"obs": self._fields.stores["obs"].grown(rows)})
        self._next = np.concatenate([ring.next[:old_rows], np.full(rows - old_rows, END), NO_ROWS])
        self._free[:0] = range(rows - 1, old_rows - 1, -1)


def _newest(leaves: Leaves, ends: Array | None, dropped: int) -> tuple[Leaves, Array | None]:
    """Without the first steps, which the later ones would evict."""
    kept = {name: [leaf[dropped:] for leaf in arrays] for name, arrays in leaves.items()}
    if ends is None:
        return kept, None
    kept["next_obs"] = [leaf[ends >= dropped] for leaf in leaves["next_obs"]]
    return kept, ends[ends >= dropped] - dropped
