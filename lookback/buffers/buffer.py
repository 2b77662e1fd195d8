"""`InfiniteLookbackBuffer`: the index rules over a store."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from lookback.arguments import flag, integer, shown
from lookback.buffers import reading, writing
from lookback.buffers.indexing import resolve
from lookback.buffers.writing import Field, Store
from lookback.display.tables import Row, Table, cell, shown_positions
from lookback.items import spaces
from lookback.items.layout import layout_of_arrays
from lookback.items.spaces import Space
from lookback.items.structure import flatten, structure_of
from lookback.items.values import Array, as_numbers, copy_value, equal
from lookback.states import Stateful
from lookback.storage.arrays import Columns
from lookback.storage.objects import Objects


class InfiniteLookbackBuffer(Stateful):
    """An append-only sequence whose first items are lookback: history that lies before index 0.

    Args:
        data: A list of items, or one structure of arrays with time first, which makes the buffer finalized.
        lookback: How many of those items are lookback.
        space: The items' Gymnasium space. It serves fill and one-hot; items are not checked against it.

    >>> buffer = InfiniteLookbackBuffer([10, 11, 12, 13, 14], lookback=2)
    >>> len(buffer), buffer[0], buffer[-4:]
    (3, 12, [11, 12, 13, 14])
    >>> buffer.finalize()
    >>> buffer.get(slice(-3, 1), neg_index_as_lookback=True, fill=0)
    array([ 0, 10, 11, 12])
    """

    __slots__ = ("_field", "_lookback", "_store")
    __array_ufunc__ = None

    _field: Field
    _lookback: int
    _store: Store

    def __init__(self, data: Any = None, lookback: int = 0, space: Space | None = None) -> None:
        self._field = Field("item", spaces.check_space(space), writing.is_batch(data))
        self._store = Objects([], 0)
        if data is not None:
            self.extend(data)
        self.lookback = lookback

    @property
    def data(self) -> Any:
        """All items, lookback included, read-only: a list, or one structure of arrays once finalized."""
        return reading.read(self._store, range(self._store.size), self._field, None, False, False)

    @property
    def lookback(self) -> int:
        """How many items lie before index 0. A larger number than there are items is cut to that."""
        return self._lookback

    @lookback.setter
    def lookback(self, lookback: int) -> None:
        self._lookback = min(integer(lookback, "lookback"), self._store.size)

    @property
    def space(self) -> Space | None:
        """The items' space, or None."""
        return self._field.space

    @space.setter
    def space(self, space: Space | None) -> None:
        self._field = self._field._replace(space=spaces.check_space(space))

    @property
    def finalized(self) -> bool:
        """Whether a read of many items gives arrays, and not a list."""
        return self._field.finalized

    def len_incl_lookback(self) -> int:
        """The number of items, those of the lookback included."""
        return self._store.size

    def append(self, item: Any) -> None:
        """Add a copy of one item."""
        store = self._store
        if store.layout.write(store.arrays, store.size, item):
            store.size += 1
        else:
            self._store = writing.appended(store, item, self._field)

    def extend(self, items: Any) -> None:
        """Add a list of items, or one structure of arrays with time first."""
        if isinstance(items, InfiniteLookbackBuffer):
            self._store = writing.joined(self._store, items._from(0), self._field, exact=False)
        else:
            self._store = writing.extended(self._store, items, self._field)

    def concat(self, other: InfiniteLookbackBuffer) -> None:
        """Add the items of another buffer, without its lookback."""
        self.extend(other)

    def pop(self, index: int = -1) -> Any:
        """Remove the item at this index and return it. One of the lookback is an `IndexError`."""
        position = resolve(integer(index, "index", None), self._store.size, self._lookback, False, False)
        if not isinstance(position, int) or position < self._lookback:
            raise IndexError(
                f"index {index} lies in the lookback, and only the {len(self)} items after it can be popped"
            )
        item = self._store.item(position)
        self._store = self._store.without(position)
        return item

    def finalize(self) -> None:
        """Make reads of many items give arrays. An item that does not fit the others is a `ValueError`."""
        self._store, self._field = self._as_finalized()

    def get(
        self,
        indices: Any = None,
        *,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        one_hot_discrete: bool = False,
        copy: bool = True,
    ) -> Any:
        """One item for an integer; many for a slice, a list or an array of integers; all but the lookback for None.

        Args:
            neg_index_as_lookback: Count negative indices back from index 0, not from the end.
            fill: What to give where there is no item: a value for every leaf, or a whole item.
            one_hot_discrete: Turn Discrete and MultiDiscrete leaves into float32 vectors.
            copy: With False, give read-only views where that saves a copy.
        """
        return self._read(indices, neg_index_as_lookback, fill, one_hot_discrete, copy)

    def set(self, new_data: Any, *, at_indices: Any = None, neg_index_as_lookback: bool = False) -> None:
        """Overwrite the items that `get` gives for these indices: one item for an integer, else as many as it gives."""
        self._prepare_set(new_data, at_indices, neg_index_as_lookback)()

    def fork(self) -> InfiniteLookbackBuffer:
        """An independent equal. The two share memory until one of them changes an item."""
        return assemble(self._store.fork(), self._lookback, self._field, type(self))

    def __len__(self) -> int:
        return self._store.size - self._lookback

    def __iter__(self) -> Iterator[Any]:
        position = self._lookback
        while position < self._store.size:
            yield self._store.item(position)
            position += 1

    def __getitem__(self, indices: Any) -> Any:
        return self._read(indices, False, None, False, True)

    def __setitem__(self, indices: Any, new_data: Any) -> None:
        self.set(new_data, at_indices=indices)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, InfiniteLookbackBuffer):
            return NotImplemented
        a, b = self._store, other._store
        if (a.size, self._lookback, self.finalized) != (b.size, other._lookback, other.finalized):
            return False
        if self.space is not other.space and self.space != other.space:
            return False
        if isinstance(a, Columns) and isinstance(b, Columns) and a.size:
            return equal(a.layout.build(a.rows()), b.layout.build(b.rows()))
        return equal(a.items(), b.items())

    def __add__(self, other: Any) -> InfiniteLookbackBuffer:
        result = self.fork()
        if not isinstance(other, numbers.Number):
            result.extend(other)
        elif self._store.size:
            store = writing.finalized(self._store, self._field)
            if not isinstance(store, Columns):
                raise TypeError(f"expected numbers to add {other} to, found infos")
            sums = store.layout.build([_plus(leaf, other) for leaf in store.rows()])
            result._store = writing.extended(self._store.part(0, 0), sums, self._field)
        return result

    def __repr__(self) -> str:
        phase = "finalized" if self.finalized else "list"
        return f"InfiniteLookbackBuffer(len={len(self)}, lookback={self._lookback}, {phase}, {self._summary()})"

    def _table(self, everything: bool) -> Table:
        store, lookback = self._store, self._lookback
        rows = [
            Row(["...", ""]) if p is None else Row([str(p - lookback), cell(store.item(p))], p < lookback)
            for p in shown_positions(lookback, store.size, everything)
        ]
        return Table(["index", "item"], rows)

    def _repr_html_(self) -> str:
        return self._table(False).html(repr(self))

    def _summary(self) -> str:
        if isinstance(self._store, Columns):
            return str(self._store.layout)
        return "infos" if self._store.are_infos else "mixed items" if self._store.size else "no items"

    def _read(self, indices: Any, from_lookback: bool, fill: Any, one_hot: bool, copy: bool) -> Any:
        store = self._store
        positions = resolve(indices, store.size, self._lookback, from_lookback, fill is not None)
        if not isinstance(positions, int):
            return reading.read(store, positions, self._field, fill, one_hot, copy)
        if copy and not one_hot and 0 <= positions < store.size:
            return store.layout.read(store.arrays, positions)
        return reading.read_one(store, positions, self._field, fill, one_hot, copy)

    def _appended(self, item: Any) -> tuple[InfiniteLookbackBuffer, Store]:
        """This buffer, still unchanged, and the store that it would have after `append`."""
        return self, writing.appended(self._store, item, self._field)

    def _from(self, index: int) -> Store:
        """The items from this index on, to be joined to another store."""
        return self._store.part(min(self._lookback + index, self._store.size), self._store.size)

    def _as_finalized(self) -> tuple[Store, Field]:
        store = writing.finalized(self._store, self._field)
        return store, self._field._replace(finalized=isinstance(store, Columns) or not store.are_infos)

    def _prepare_set(self, new_data: Any, indices: Any, from_lookback: bool) -> Callable[[], None]:
        """Check a write. The function returned makes it, and cannot fail."""
        try:
            positions = resolve(indices, self._store.size, self._lookback, from_lookback, False)
        except IndexError as error:
            raise IndexError(f"{self._field.name}: {str(error).partition(';')[0]}") from None
        if isinstance(positions, int):
            positions, new_data = range(positions, positions + 1), [new_data]
        write = writing.overwrite(self._store, positions, new_data, self._field)
        return lambda: setattr(self, "_store", write())

    def _state(self, copy: bool) -> dict[str, Any]:
        store = self._store
        state = {
            "length": store.size,
            "lookback": self._lookback,
            "finalized": self.finalized,
            "space": spaces.to_plain(self.space) if copy else self.space,
        }
        if isinstance(store, Objects):
            return {**state, "data": store.items() if copy else store.rows(), "infos": store.are_infos}
        leaves = store.take(range(store.size)) if copy else store.fork().arrays
        return {**state, "data": store.layout.build(leaves), "builtins": [leaf.builtin for leaf in store.layout.leaves]}

    def _restore(self, state: Mapping[str, Any], copy: bool) -> None:
        self._field = Field("item", spaces.from_plain(state["space"]), flag(state["finalized"], "finalized"))
        data, size = state["data"], integer(state["length"], "length")
        if isinstance(data, list):
            are_infos = flag(state["infos"], "infos")
            self._store = Objects(
                [copy_value(item, are_infos) for item in data] if copy else data, len(data), are_infos
            )
            lengths = [len(data)]
            if self.finalized:
                self.finalize()
        else:
            structure = structure_of(data, self.space)
            arrays = flatten(structure, data, "data")
            if not all(isinstance(a, np.ndarray) and a.ndim and a.dtype.kind in "biufcO" for a in arrays):
                raise ValueError(f"data: expected a list, or arrays with time first; found {shown(data)}")
            layout = layout_of_arrays(structure, arrays)
            layout = layout.with_builtins(state["builtins"]) if any(state["builtins"]) else layout
            self._store = Columns(layout, list(map(copy_value, arrays)) if copy else arrays, size, shared=not copy)
            lengths = [len(array) for array in arrays]
        self._lookback = integer(state["lookback"], "lookback")
        if self._lookback > size or any(length != size for length in lengths):
            raise ValueError(f"data: expected {size} items with {self._lookback} of lookback, found {lengths}")


def assemble(
    store: Store, lookback: int, field: Field, cls: type[InfiniteLookbackBuffer] = InfiniteLookbackBuffer
) -> InfiniteLookbackBuffer:
    """A buffer around a store that nobody else holds, with no checks."""
    buffer = cls.__new__(cls)
    buffer._store, buffer._lookback, buffer._field = store, lookback, field
    return buffer


def _plus(leaf: Array, number: Any) -> Array:
    if leaf.dtype.kind in "biu" and isinstance(number, numbers.Integral):
        exact = as_numbers((leaf.astype(object) + int(number)).tolist())  # NumPy would wrap around.
        return leaf if exact is None else exact
    return np.asarray(leaf.astype(np.promote_types(leaf.dtype, np.float64)) + number)
