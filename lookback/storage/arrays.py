"""Growable arrays, one per leaf: where items of one layout are stored, in both phases."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lookback.buffers.indexing import Positions, as_subscript
from lookback.items import dtypes
from lookback.items.layout import Layout
from lookback.items.values import Array, own_objects

_FIRST_ROWS = 32
_SMALL_BYTES = 1 << 16


class Columns:
    """The first `size` rows of `arrays` are items; the rest are spare.

    Nobody sees a spare row, so a write can fail there. The methods that add items write to spare rows and return new
    `Columns`: a change to several fields takes effect only when all have succeeded.

    With `shared`, someone else reads these arrays too, and they are copied before an item is changed.
    """

    __slots__ = ("arrays", "layout", "shared", "size")

    def __init__(self, layout: Layout, arrays: list[Array], size: int, shared: bool = False) -> None:
        self.layout = layout
        self.arrays = arrays
        self.size = size
        self.shared = shared

    @staticmethod
    def empty(layout: Layout) -> Columns:
        return Columns(layout, layout.allocate(0), 0)

    def item(self, position: int) -> Any:
        return self.layout.read(self.arrays, position)

    def items(self) -> list[Any]:
        read, arrays = self.layout.read, self.arrays
        return [read(arrays, position) for position in range(self.size)]

    def rows(self) -> list[Array]:
        """The items, as views for use within the package."""
        size = self.size
        return [array[:size] for array in self.arrays]

    def take(self, positions: Positions, copy: bool = True) -> list[Array]:
        """The leaves at these positions: the caller's own or, without `copy`, perhaps read-only views."""
        where = as_subscript(positions)
        if not isinstance(where, slice):
            leaves = [array.take(where, 0) for array in self.arrays]
        elif copy:
            leaves = [array[where].copy() for array in self.arrays]
        else:
            leaves = [array[where] for array in self.arrays]
            for leaf in leaves:
                leaf.flags.writeable = False
        return own_objects(leaves) if self.layout.has_objects else leaves

    def part(self, start: int, stop: int) -> Columns:
        """A copy of some items. Stored objects are never changed or handed out, so they need no copy."""
        arrays = self.arrays
        if len(arrays) == 1:
            return Columns(self.layout, [arrays[0][start:stop].copy()], stop - start)
        return Columns(self.layout, [array[start:stop].copy() for array in arrays], stop - start)

    def fork(self) -> Columns:
        """An equal, in constant time. It has no spare rows, so only this one appends in place."""
        self.shared = True
        return Columns(self.layout, self.rows(), self.size, True)

    def extended(self, leaves: Sequence[Array], count: int, exact: bool = False) -> Columns:
        """These items and `count` more. With `exact`, a leaf widens rather than round a float."""
        start, stop = self.size, self.size + count
        result = self._fitted(leaves, exact).with_room(count)
        if count:
            for array, leaf in zip(result.arrays, leaves, strict=True):
                array[start:stop] = leaf
        return Columns(result.layout, result.arrays, stop, result.shared)

    def with_room(self, count: int) -> Columns:
        """An equal with that many spare rows. Small arrays grow fourfold: for them a move costs more than memory."""
        size = self.size
        if not self.arrays or size + count <= len(self.arrays[0]):
            return self
        small = _SMALL_BYTES // max(self.layout.item_bytes, 1)
        return self._moved(self.layout, max(size + count, 2 * size, min(max(4 * size, _FIRST_ROWS), small)))

    def writable(self, leaves: Sequence[Array], exact: bool) -> Columns:
        """An equal that `put` can write these leaves to."""
        result = self._fitted(leaves, exact)
        return result._moved(result.layout, result.size) if result.shared else result

    def put(self, positions: Positions, leaves: Sequence[Array]) -> None:
        where = as_subscript(positions)
        for array, leaf in zip(self.arrays, leaves, strict=True):
            array[where] = leaf

    def without(self, position: int) -> Columns:
        result = self._moved(self.layout, self.size) if self.shared else self
        for array in result.arrays:
            array[position : self.size - 1] = array[position + 1 : self.size]
        result.size -= 1
        return result

    def keep_last(self, count: int) -> None:
        """Drop all items before these, and keep their room. The arrays must not be shared."""
        for array in self.arrays:
            array[:count] = array[self.size - count : self.size]
        self.size = count

    def _fitted(self, leaves: Sequence[Array], exact: bool) -> Columns:
        old = [array.dtype for array in self.arrays]
        if old == [leaf.dtype for leaf in leaves]:
            return self
        new = [dtypes.after_write(rows, leaf, exact) for rows, leaf in zip(self.rows(), leaves, strict=True)]
        return self if new == old else self._moved(self.layout.with_dtypes(new), self.size)

    def _moved(self, layout: Layout, capacity: int) -> Columns:
        arrays = [np.empty((capacity, *leaf.shape), leaf.dtype) for leaf in layout.leaves]
        for new, old in zip(arrays, self.arrays, strict=True):
            new[: self.size] = old[: self.size]
        return Columns(layout, arrays, self.size)
