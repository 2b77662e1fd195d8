"""The newest steps, each linked to the steps before and after it in its episode.

The step with id i lies in slot i mod capacity. Observations have further rows, the tails: each holds the last
observation of one run of linked steps. So the next observation of any step is the row that `next` names.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from lookback.arguments import flag, integer
from lookback.buffers.indexing import integer_array
from lookback.items.layout import layout_of_arrays, split_item
from lookback.items.structure import flatten, structure_of, with_opaque
from lookback.items.values import Array, copy_value
from lookback.replay.priorities import Priorities
from lookback.replay.tables import CORE, Draft, Table, Tables, new_table

START = -1  # The step before: there is none.
LOST = -2  # The step before: it was evicted, or never added.


class Ring:
    """Tails link to themselves in `next`, as START and LOST do in `prev`, so a walk along links needs no test."""

    def __init__(self, capacity: int, alpha: float, tails: int | None = None) -> None:
        self.capacity = capacity
        self.count = 0  # Steps ever added, and so the next id.
        tails = min(capacity, 16 + capacity // 256) if tails is None else tails
        self.free = list(range(capacity + tails - 1, capacity - 1, -1))
        self.next = np.zeros(capacity + tails, np.int64)
        self.next[capacity:] = self.free[::-1]
        self.prev = np.zeros(capacity + 2, np.int64)
        self.prev[[START, LOST]] = START, LOST
        self.ids = np.zeros(capacity, np.int64)
        self.t = np.zeros(capacity, np.int64)
        # Of the last write, if each of its steps ended a run: their ids as bytes, slots, subscript and tails.
        self._newest: tuple[bytes, Array, slice | Array, Array] | None = None
        self.priorities = Priorities(capacity, alpha) if alpha else None
        flags = split_item(np.False_, None, "flag")[0]
        self.tables: Tables = {name: new_table(name, flags, capacity, True) for name in ("terminated", "truncated")}

    @property
    def size(self) -> int:
        return min(self.count, self.capacity)

    @property
    def oldest(self) -> int:
        return max(self.count - self.capacity, 0)

    def draft(self) -> Draft:
        return Draft(self.tables, self.count > 0, self.capacity, len(self.next))

    def append(
        self,
        tables: Tables,
        values: dict[Any, list[Array]],
        lasts: list[Array],
        before: Array,
        t: Array,
        ends: Array | None,
    ) -> Array:
        """Store checked steps, and give their ids.

        Args:
            lasts: The next observations of the steps in `ends`, which no other step here follows; None means all.
            before: The id of the step before each, which is among these or the last of its run; or START or LOST.
        """
        self.tables, capacity, ids = tables, self.capacity, np.arange(self.count, self.count + len(t))
        if (extra := len(t) - capacity) > 0:
            ends = np.arange(len(t)) if ends is None else ends
            values = {name: [leaf[extra:] for leaf in leaves] for name, leaves in values.items()}
            lasts, ends = [leaf[ends >= extra] for leaf in lasts], ends[ends >= extra] - extra
            self._evict(np.arange(self.size))
            before, t, self.count = before[extra:], t[extra:], self.count + extra
        start, stop = self.count % capacity, self.count % capacity + len(t)
        slots = np.arange(start, stop)
        where: slice | Array = slice(start, stop)
        if stop > capacity:
            where = slots = slots % capacity
        tails = self._link(slots, where, before, ends, evict=extra <= 0)
        self.t[where], self.ids[where] = t, ids if extra <= 0 else ids[extra:]
        for name, leaves in values.items():
            for index, array in enumerate(tables[name].arrays):
                array[where] = leaves[index]
        for index, array in enumerate(tables["obs"].arrays):
            array[tails] = lasts[index]
        self.count += len(t)
        self._newest = (ids.tobytes(), slots, where, tails) if ends is None and 2 * len(t) <= capacity else None
        if self.priorities is not None:
            self.priorities.fill(start, min(stop, capacity), self.priorities.highest)
            if stop > capacity:
                self.priorities.fill(0, stop - capacity, self.priorities.highest)
        return ids

    def _link(self, slots: Array, where: slice | Array, before: Array, ends: Array | None, evict: bool) -> Array:
        """Link new steps, evict those in their slots, and give the tails of the new ends."""
        first, capacity = self.count, self.capacity
        tails: Array | None
        oldest = max(first + len(slots) - capacity, 0)
        if ends is None and self._newest is not None and before.tobytes() == self._newest[0]:
            _, prev, earlier, tails = self._newest  # The usual vector step: each env goes on, and keeps its tail.
            self.next[earlier] = slots
        else:
            prev, linked = before % capacity, before >= oldest
            stored = linked & (before < first)
            self.free += self.next[prev[stored]].tolist()
            self.next[prev[stored]] = slots[stored]
            prev, tails = np.where(linked, prev, np.where(before == START, START, LOST)), None
        if evict and oldest:
            self._evict(where if first >= capacity else slots[capacity - first :])
        if tails is None:
            self.next[prev[linked]] = slots[linked]
            tails = self._new_tails(len(slots if ends is None else ends))
        self.next[where if ends is None else slots[ends]] = tails
        self.prev[where] = prev
        return tails

    def _evict(self, where: slice | Array) -> None:
        after = self.next[where]
        if len(after) and after.item(after.argmax()) >= self.capacity:
            self.free += after[after >= self.capacity].tolist()
            after = after[after < self.capacity]
        self.prev[after] = LOST

    def _new_tails(self, count: int) -> Array:
        if count > len(self.free):
            rows = len(self.next)
            grown = rows + max(count - len(self.free), min((rows - self.capacity) // 2, 2 * self.capacity - rows))
            self.tables["obs"].grow(grown)
            self.next = np.concatenate([self.next, np.arange(rows, grown)])
            self.free[:0] = range(grown - 1, rows - 1, -1)
        tails = np.array(self.free[len(self.free) - count :], np.int64)
        del self.free[len(self.free) - count :]
        return tails

    def around(self, slots: Array, back: int, ahead: int) -> Array:
        """For each slot, a row of what lies from `back` links before it to `ahead` links after it.

        Before the start of a run that is START or LOST, and after its end its tail.
        """
        rows = np.empty((len(slots), back + 1 + ahead), np.int64)
        rows[:, back] = earlier = later = slots
        for column in range(back - 1, -1, -1):
            rows[:, column] = earlier = self.prev[earlier]
        for column in range(back + 1, back + 1 + ahead):
            rows[:, column] = later = self.next[later]
        return rows

    def mark(self, slots: Array | int, terminated: bool, truncated: bool) -> None:
        self.tables["terminated"].arrays[0][slots] |= terminated
        self.tables["truncated"].arrays[0][slots] |= truncated

    @property
    def nbytes(self) -> int:
        arrays = [self.next, self.prev, self.ids, self.t, *(self.priorities.levels if self.priorities else ())]
        return sum(array.nbytes for array in arrays + [a for table in self.tables.values() for a in table.arrays])

    def state(self) -> dict[str, Any]:
        """Views of the rows in use. The observations of a full ring stay in one piece, so that a load can keep them."""
        size, capacity, fields = self.size, self.capacity, {}
        for name, table in self.tables.items():
            is_whole = name == "obs" and size == capacity
            fields[name] = {
                "fixed": table.fixed,
                "opaque": list(table.layout.opaque),
                "data": table.layout.build([a if is_whole else a[:size] for a in table.arrays]),
            }
            if name == "obs" and not is_whole:
                fields[name]["tails"] = table.layout.build([array[capacity:] for array in table.arrays])
        masses = None if self.priorities is None else self.priorities.masses[:size]
        return {
            "count": self.count,
            "next": self.next[:size],
            "prev": self.prev[:size],
            "t": self.t[:size],
            "free": np.array(self.free, np.int64),
            "fields": fields,
            "masses": masses,
            "highest_mass": None if self.priorities is None else self.priorities.highest,
        }

    @classmethod
    def restored(cls, capacity: int, alpha: float, state: Mapping[str, Any], copy: bool) -> Ring:
        after, before, t, free = (integer_array(state[name], name) for name in ("next", "prev", "t", "free"))
        count, in_use = integer(state["count"], "count"), after[after >= capacity]
        tails = np.sort(np.concatenate([in_use, free])) - capacity
        size, inner = min(count, capacity), np.flatnonzero(after < capacity)
        is_sound = len(after) == len(before) == len(t) == size and np.array_equal(tails, np.arange(len(tails)))
        if not (is_sound and ((after[inner] >= 0) & (after[inner] < size)).all() and (before >= LOST).all()):
            raise ValueError(f"expected links for {size} steps, found {len(after)} or some that lead nowhere")
        ring = cls(capacity, alpha, len(tails))
        ring.count, ring.free = count, free.tolist()
        ring.next[:size], ring.prev[:size], ring.t[:size] = after, before, t
        ids = np.arange(ring.oldest, count)
        ring.ids[ids % capacity] = ids
        is_mutual = np.array_equal(before[after[inner]], inner) and np.count_nonzero(before >= 0) == len(inner)
        if not (is_mutual and (ring.ids[after[inner]] > ring.ids[inner]).all()):
            raise ValueError("expected each step to link to a newer one that links back, found one that does not")
        ring.tables = {name: ring._table(name, part, copy) for name, part in state["fields"].items()}
        for name in CORE if count else CORE[3:]:
            if name not in ring.tables:
                raise KeyError(name)
        if ring.priorities is not None:
            if size:
                ring.priorities.fill(0, size, state["masses"])
            ring.priorities.highest = float(state["highest_mass"])
        return ring

    def _table(self, name: Any, state: Mapping[str, Any], copy: bool) -> Table:
        structure = with_opaque(structure_of(state["data"], None), iter(state["opaque"]))
        arrays, rows = flatten(structure, state["data"], str(name)), len(self.next) if name == "obs" else self.capacity
        layout = layout_of_arrays(structure, arrays)
        if any(len(array) != (rows if self.size == self.capacity else self.size) for array in arrays):
            raise ValueError(f"{name}: expected rows for {self.size} steps, found {[len(array) for array in arrays]}")
        if self.size == self.capacity:
            arrays = [copy_value(array) if copy or not array.flags.writeable else array for array in arrays]
            return Table(name, layout, arrays, flag(state["fixed"], "fixed"))
        table = new_table(name, layout, rows, flag(state["fixed"], "fixed"))
        parts = [(slice(self.size), arrays)]
        if name == "obs":
            parts.append((slice(self.capacity, None), flatten(structure, state["tails"], name)))
        for where, leaves in parts:
            for array, leaf in zip(table.arrays, leaves, strict=True):
                array[where] = copy_value(leaf) if layout.has_objects else leaf
        return table
