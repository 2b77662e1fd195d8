"""The store in memory: an array per leaf, which can grow."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from lookback.commits import Write
from lookback.items import accessors
from lookback.items.layout import Layout
from lookback.items.ragged import bytes_in
from lookback.items.structure import branch
from lookback.items.values import Array
from lookback.storage.objects import ObjectList
from lookback.storage.store import Blanks, Rows, Store

_FIRST_ROWS = 32
_SECOND_ROWS = 256
_SMALL_BYTES = 1 << 17


class ArrayStore(Store):
    """The first `size` rows of the arrays are items; any more are spare.

    Nobody sees a spare row, so a write can fail there. The methods that add items write to spare rows and return a new
    store, which takes effect when its owner commits it.

    With `shared`, someone else reads these arrays too, and `writable` copies them before an item is changed.
    """

    __slots__ = ("_arrays", "_shared")

    def __init__(self, layout: Layout, arrays: list[Array], size: int, shared: bool = False) -> None:
        self.layout = layout
        self.size = size
        self._arrays = arrays
        self._shared = shared

    @staticmethod
    def zeros(layout: Layout, size: int) -> ArrayStore:
        return ArrayStore(layout, layout.allocate(size), size)

    @staticmethod
    def taken(store: Store, rows: Array) -> ArrayStore:
        """A copy of some rows of any store."""
        return ArrayStore(store.layout, store.take(rows), len(rows))

    def take(self, rows: Array) -> list[Array]:
        # Clipping is also faster than the check of bounds that it replaces.
        return [array.take(rows, 0, None, "clip") for array in self._arrays]

    def take_leaf(self, index: int, rows: Array) -> Array:
        return self._arrays[index].take(rows, 0, None, "clip")

    def view(self, rows: slice) -> list[Array]:
        arrays = self._arrays
        return [arrays[0][rows]] if len(arrays) == 1 else [array[rows] for array in arrays]

    def put(self, rows: Rows, leaves: Sequence[Array]) -> None:
        arrays = self._arrays
        if len(arrays) == 1:
            arrays[0][rows] = leaves[0]
            return
        for array, leaf in zip(arrays, leaves, strict=True):
            array[rows] = leaf

    def grown(self, size: int) -> ArrayStore:
        result = ArrayStore.zeros(self.layout, size)
        result.put(slice(self.size), self.leaves())
        return result

    def cast(self, layout: Layout) -> ArrayStore:
        arrays = [leaf.astype(dtype, copy=False) for leaf, dtype in zip(self.leaves(), layout.dtypes, strict=True)]
        return ArrayStore(layout, arrays, self.size, self._shared)

    @property
    def nbytes(self) -> int:
        pairs = zip(self._arrays, self.layout.opaque, strict=True)
        return sum(bytes_in(array) if is_opaque else array.nbytes for array, is_opaque in pairs)

    def gather(self, rows: Array, blanks: Blanks = None) -> Any:
        if blanks is None and self.layout.is_array:
            return self._arrays[0].take(rows, 0, None, "clip")
        return super().gather(rows, blanks)

    # What follows serves buffers, which hold either this or an `ObjectList`.

    def leaves(self) -> list[Array]:
        """A `view` of all items."""
        return self.view(slice(self.size))

    def item(self, position: int) -> Any:
        """A copy of one item."""
        return self.layout.read(self._arrays, position)

    def newest(self) -> Any:
        """A copy of the last item, which must exist."""
        if self.layout.is_vector:
            return self._arrays[0][self.size - 1].copy()
        return self.item(self.size - 1)

    def items(self) -> list[Any]:
        """Copies of all items."""
        return [self.item(position) for position in range(self.size)]

    def part(self, start: int, stop: int) -> ArrayStore:
        """A copy of some items."""
        arrays = self._arrays
        if len(arrays) == 1:
            return ArrayStore(self.layout, [arrays[0][start:stop].copy()], stop - start)
        return ArrayStore(self.layout, [array[start:stop].copy() for array in arrays], stop - start)

    def fork(self) -> ArrayStore:
        """An equal, in constant time. It has no spare rows, so only this one appends in place."""
        self._shared = True
        return ArrayStore(self.layout, self.leaves(), self.size, True)

    def resized(self, size: int, layout: Layout | None = None) -> ArrayStore:
        """The same arrays with that many rows in use; in another layout, if that only reads them in another way."""
        return ArrayStore(layout or self.layout, self._arrays, size, self._shared)

    def stage(self, item: Any) -> bool | None:
        """Write an item to the first spare row, if there is one and the item needs no conversion."""
        return self.layout.write(self._arrays, self.size, item)

    def extended(self, leaves: Sequence[Array], count: int) -> ArrayStore:
        """These items and `count` more. A leaf widens rather than change a value."""
        result = self._widened(leaves).with_room(count)
        if count:
            result.put(slice(self.size, self.size + count), leaves)
        return result.resized(self.size + count)

    @property
    def spare(self) -> int:
        return len(self._arrays[0]) - self.size if self._arrays else 0

    def with_room(self, count: int) -> ArrayStore:
        """An equal with that many spare rows. Small arrays grow faster: for them a move costs more than memory."""
        size = self.size
        if not self._arrays or size + count <= len(self._arrays[0]):
            return self
        small_rows = _SMALL_BYTES // max(self.layout.item_bytes, 1)
        ample = max(4 * size, _FIRST_ROWS if size < _FIRST_ROWS else _SECOND_ROWS)
        return self._moved(self.layout, max(size + count, 2 * size, min(ample, small_rows)))

    def writable(self, leaves: Sequence[Array]) -> ArrayStore:
        """An equal that `put` can write these leaves to, with no rounding."""
        result = self._widened(leaves)
        return result._moved(result.layout, result.size) if result._shared else result

    def plan_removal(self, position: int) -> tuple[ArrayStore, Write]:
        """The store without one item, and the write that closes the gap in it."""
        later = self.part(position + 1, self.size).leaves()
        result = self.writable(later).resized(self.size - 1)
        return result, partial(result.put, slice(position, result.size), later)

    def _widened(self, leaves: Sequence[Array]) -> ArrayStore:
        layout = self.layout_for(leaves)
        return self if layout is self.layout else self._moved(layout, self.size)

    def _moved(self, layout: Layout, capacity: int) -> ArrayStore:
        arrays = [np.empty((capacity, *leaf.shape), leaf.dtype) for leaf in layout.leaves]
        result = ArrayStore(layout, arrays, self.size)
        if self.size:
            result.put(slice(self.size), self.leaves())
        return result


def rows_of_each(stores: Sequence[Any], rows: Sequence[int]) -> list[Array] | None:
    """Leaves with one row of each store, even a spare one; None unless the stores are alike, and hold numbers."""
    layout = getattr(stores[0], "layout", None)
    for store in stores:
        if type(store) is not ArrayStore or store.layout is not layout:
            return None
    if layout is None or layout.has_objects:
        return None
    return [
        np.array([store._arrays[leaf][row] for store, row in zip(stores, rows)], dtype)  # noqa: B905
        for leaf, dtype in enumerate(layout.dtypes)
    ]


def joint_stager(stores: Sequence[ArrayStore], objects: ObjectList) -> Callable[..., bool | None] | None:
    """`stage(*stores, objects, *items)`: what `stage` does for each, in one call, if given these very stores."""
    pairs = [pair for store in stores for pair in zip(store._arrays, store.layout.leaves, strict=True)]
    if not all(array.flags.carray for array, _ in pairs):
        return None
    targets = [array.reshape(-1).data if accessors.is_flat(leaf) else _fastest_target(array) for array, leaf in pairs]
    spare = min([store.spare for store in stores if store._arrays], default=0)
    return _joint_writer(*[store.layout for store in stores])(*stores, objects, *targets, objects.with_spares(spare))


@lru_cache(maxsize=256)
def _joint_writer(*layouts: Layout) -> Callable[..., Callable[..., bool | None]]:
    return accessors.joint_writer([(layout.structure, layout.leaves) for layout in layouts])


def row_writer(
    stores: Sequence[ArrayStore], named: Mapping[Any, ArrayStore], has_rows: bool
) -> Callable[..., bool | None]:
    """`write(where, rows, *values, dict of named values)`: True if the values needed no conversion, and are stored.

    With `has_rows`, each value has that many rows, and `where` is a slice. Else each is one item, and `where` its row.
    """
    layouts = tuple([store.layout for store in stores])
    bind = _row_writer(layouts, tuple([(name, store.layout) for name, store in named.items()]), has_rows)
    arrays = [array for store in (*stores, *named.values()) for array in store._arrays]
    if not has_rows:
        return bind(*map(_fastest_target, arrays))
    leaves = [leaf for store in (*stores, *named.values()) for leaf in store.layout.leaves]
    return bind(*[own.data if accessors.is_number(leaf) else own for own, leaf in zip(arrays, leaves, strict=True)])


@lru_cache(maxsize=256)
def _row_writer(
    layouts: tuple[Layout, ...], named: tuple[tuple[Any, Layout], ...], has_rows: bool
) -> Callable[..., Callable[..., bool | None]]:
    structure = branch(dict, {name: layout.structure for name, layout in named})
    leaves = tuple(leaf for _, layout in named for leaf in layout.leaves)
    return accessors.row_writer(
        [*((layout.structure, layout.leaves) for layout in layouts), (structure, leaves)], has_rows
    )


def _fastest_target(array: Array) -> Any:
    """A memoryview takes a number in half the time that its array does."""
    return array.data if array.ndim == 1 and array.dtype.char in "ldf" and array.flags.behaved else array
