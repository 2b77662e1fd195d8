"""`InfiniteLookbackBuffer`, which applies the index rules to a store, and `BufferChange`, a checked write to it."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from lookback.arguments import flag, integer, shown
from lookback.buffers import rllib
from lookback.buffers.arithmetic import Elementwise, is_array, shifted
from lookback.buffers.entries import Entries
from lookback.buffers.indices import Indices, resolve
from lookback.buffers.store import (
    BufferStore,
    FieldSpec,
    appended,
    as_finalized,
    extended,
    holds_infos,
    is_batch,
    is_unset,
    joined,
    plan_overwrite,
    read_many,
    read_one,
)
from lookback.commits import commit
from lookback.items import spaces
from lookback.items.columns import finite_rows
from lookback.items.descriptions import brief, cell
from lookback.items.layout import Layout, layout_before_items, layout_of_arrays, layout_of_item
from lookback.items.spaces import Space
from lookback.items.structure import Path, flatten, leaves_of, structure_of, with_opaque
from lookback.items.values import Array, copy_value, equal, object_array
from lookback.states import Stateful
from lookback.storage.arrays import ArrayStore
from lookback.storage.objects import ObjectList
from lookback.text import printable
from lookback.views import Row, Table, shown_positions

_EDGE_ITEMS = 3  # Of each end, in a repr.


class InfiniteLookbackBuffer(Elementwise, Stateful):
    """An append-only sequence whose first items are lookback: history that lies before index 0.

    With a number or an array it computes as the array of its items does. As in RLlib, `==` between two buffers is one
    boolean, `+` with a buffer or a list joins them, and `+` with a number gives a buffer.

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

    __slots__ = ("_lookback", "_spec", "_store")

    _lookback: int
    _store: BufferStore
    _spec: FieldSpec

    def __init__(self, data: Any = None, lookback: int = 0, space: Space | None = None) -> None:
        self._spec = FieldSpec("item", spaces.check_space(space), is_batch(data))
        self._store = ObjectList([], 0)
        if data is not None:
            self.extend(data)
        self.lookback = lookback

    @property
    def data(self) -> Any:
        """All items, lookback included, read-only: a list, or one structure of arrays once finalized."""
        return read_many(self._store, range(self._store.size), self._spec, None, False, False)

    @property
    def lookback(self) -> int:
        """The number of items before index 0. Setting more than there are items makes all of them lookback."""
        return self._lookback

    @lookback.setter
    def lookback(self, lookback: int) -> None:
        self._lookback = min(integer(lookback, "lookback"), self._store.size)

    @property
    def space(self) -> Space | None:
        """The items' space, or None."""
        return self._spec.space

    @space.setter
    def space(self, space: Space | None) -> None:
        self._spec = self._spec._replace(space=spaces.check_space(space))

    @property
    def finalized(self) -> bool:
        """Whether a read of many items gives arrays, and not a list."""
        return self._spec.finalized

    @property
    def shape(self) -> Any:
        """The shape of all items but the lookback, with time first. It is nested as the items are."""
        layout = self._layout()
        return layout.build([(len(self), *leaf.shape) for leaf in layout.leaves])

    @property
    def dtype(self) -> Any:
        """The dtype of the items. It is nested as the items are."""
        layout = self._layout()
        return layout.build(layout.dtypes)

    def len_incl_lookback(self) -> int:
        """The number of items, those of the lookback included."""
        return self._store.size

    def append(self, item: Any) -> None:
        """Add a copy of one item."""
        store = self._store
        if store.stage(item):
            store.size += 1
        else:
            self._store = self._store_with(item)

    def extend(self, items: Any) -> None:
        """Add a list of items, or one structure of arrays with time first."""
        if isinstance(items, InfiniteLookbackBuffer):
            theirs = items._items_from(0)
            example = theirs.item(0) if theirs.size and isinstance(theirs, ArrayStore) else None
            self._store = joined(self._store, theirs, self._spec, example)
        else:
            self._store = extended(self._store, items, self._spec)

    def concat(self, other: InfiniteLookbackBuffer) -> None:
        """Add the items of another buffer, without its lookback."""
        self.extend(other)

    def pop(self, index: int = -1) -> Any:
        """Remove the item at this index and return it. An index in the lookback is an `IndexError`."""
        position = resolve(integer(index, "index", None), self._store.size, self._lookback, False, False)
        if not isinstance(position, int) or position < self._lookback:
            raise IndexError(
                f"index {index} lies in the lookback, and only the {len(self)} items after it can be popped"
            )
        item = self._store.item(position)
        store, close_gap = self._store.plan_removal(position)
        commit(close_gap, BufferChange(self, store).write)
        return item

    def finalize(self) -> None:
        """Make reads of many items give arrays. An item that does not fit the others is a `ValueError`."""
        commit(self._plan_finalize().write)

    def get(
        self,
        indices: Indices = None,
        *,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        one_hot_discrete: bool = False,
        copy: bool = True,
    ) -> Any:
        """Read one item for an integer, many for a slice, integers or a mask, and all but the lookback for None.

        Args:
            neg_index_as_lookback: Count negative indices back from index 0, not from the end.
            fill: What to give where there is no item: a value for every leaf, or a whole item.
            one_hot_discrete: Turn Discrete and MultiDiscrete leaves into float32 vectors.
            copy: With False, give read-only views where that saves a copy.
        """
        return self._read(indices, neg_index_as_lookback, fill, one_hot_discrete, copy)

    def set(self, new_data: Any, *, at_indices: Indices = None, neg_index_as_lookback: bool = False) -> None:
        """Overwrite the items that `get` gives for these indices: one item for an integer, else as many as it gives."""
        commit(self._plan_set(new_data, at_indices, neg_index_as_lookback).write)

    def fork(self) -> InfiniteLookbackBuffer:
        """An independent copy of the buffer. The two share memory until one of them changes an item."""
        return self._fork_with_attributes()

    def __len__(self) -> int:
        return self._store.size - self._lookback

    def __iter__(self) -> Iterator[Any]:
        position = self._lookback
        while position < self._store.size:
            yield self._store.item(position)
            position += 1

    def __getitem__(self, indices: Indices | tuple[Any, ...]) -> Any:
        if isinstance(indices, tuple):
            return Entries(self._store, self._lookback, self._spec, indices).read()
        return self._read(indices, False, None, False, True)

    def __setitem__(self, indices: Indices | tuple[Any, ...], new_data: Any) -> None:
        if not isinstance(indices, tuple):
            return self.set(new_data, at_indices=indices)
        overwrite = Entries(self._store, self._lookback, self._spec, indices).plan_set(new_data)
        commit(BufferChange(self, *overwrite).write)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("NumPy gets a copy of a buffer's items; for a view, call get(copy=False)")
        layout = self._layout()
        if not (layout.is_array and isinstance(self._store, ArrayStore)):
            return np.array(list(self), dtype)
        return np.array(self._store.view(slice(self._lookback, self._store.size))[0], dtype)

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, InfiniteLookbackBuffer):
            return self._equals(other)
        a, b = self._store, other._store
        if (a.size, self._lookback, self.finalized) != (b.size, other._lookback, other.finalized):
            return False
        if self.space is not other.space and self.space != other.space:
            return False
        if isinstance(a, ArrayStore) and isinstance(b, ArrayStore) and a.size:
            return equal(a.layout.build(a.leaves()), b.layout.build(b.leaves()))
        return equal(a.items(), b.items())

    def __ne__(self, other: object) -> Any:
        return not self == other if isinstance(other, InfiniteLookbackBuffer) else self._differs(other)

    def __radd__(self, other: Any) -> Any:
        if _is_array_to_add(other):
            return self._plus_reflected(other)
        return self + other if isinstance(other, numbers.Number) else NotImplemented

    def __iadd__(self, other: Any) -> Any:
        return self._plus_in_place(other) if _is_array_to_add(other) else self + other

    def __add__(self, other: Any) -> Any:
        if _is_array_to_add(other):
            return self._plus(other)
        result = self.fork()
        if not isinstance(other, numbers.Number):
            result.extend(other)
        elif self._store.size:
            store = as_finalized(self._store, self._spec)
            if not isinstance(store, ArrayStore):
                raise TypeError(f"expected numbers to add {other} to, found infos")
            sums = store.layout.build([shifted(leaf, other) for leaf in store.leaves()])
            result._store = extended(self._store.part(0, 0), sums, self._spec)
        return result

    def __repr__(self) -> str:
        phase = "finalized" if self.finalized else "list"
        edges = (
            range(len(self)) if len(self) <= 2 * _EDGE_ITEMS else [*range(_EDGE_ITEMS), None, *range(-_EDGE_ITEMS, 0)]
        )
        items = ", ".join("..." if index is None else brief(self[index]) for index in edges)
        facts = f"len={len(self)}, lookback={self._lookback}, {phase}, {self._summary()}"
        return printable(f"InfiniteLookbackBuffer([{items}], {facts})")

    @classmethod
    def _from_store(cls, store: BufferStore, lookback: int, spec: FieldSpec) -> InfiniteLookbackBuffer:
        """A buffer around a store that nobody else holds, with no checks."""
        buffer = cls.__new__(cls)
        buffer._store = store
        buffer._lookback = lookback
        buffer._spec = spec
        return buffer

    def _part(self, start: int, stop: int, lookback: int) -> InfiniteLookbackBuffer:
        """A buffer with a copy of the items at these positions, of which so many are lookback."""
        part = InfiniteLookbackBuffer.__new__(InfiniteLookbackBuffer)
        part._store = self._store.part(start, stop)
        part._lookback = lookback
        part._spec = self._spec
        return part

    def _items_from(self, index: int) -> BufferStore:
        """A copy of the items from this index on, to be joined to another store."""
        store = self._store
        return store.part(min(self._lookback + index, store.size), store.size)

    def _read(self, indices: Any, from_lookback: bool, fill: Any, one_hot: bool, copy: bool) -> Any:
        """`get` with positional arguments, which make a quicker call."""
        store = self._store
        positions = resolve(indices, store.size, self._lookback, from_lookback, fill is not None)
        if not isinstance(positions, int):
            return read_many(store, positions, self._spec, fill, one_hot, copy)
        if copy and not one_hot and 0 <= positions < store.size:
            return store.item(positions)
        return read_one(store, positions, self._spec, fill, one_hot, copy)

    def _store_with(self, item: Any) -> BufferStore:
        """Check an item, and give a store that ends with it. The buffer does not change."""
        return appended(self._store, item, self._spec)

    def _plan_set(self, new_data: Any, indices: Any, from_lookback: bool) -> BufferChange:
        """Check the arguments of `set`."""
        try:
            positions = resolve(indices, self._store.size, self._lookback, from_lookback, False)
        except IndexError as error:
            without_hint = str(error).partition(";")[0]
            raise IndexError(f"{self._spec.name}: {without_hint}") from None
        if isinstance(positions, int):
            positions = range(positions, positions + 1)
            new_data = [new_data]
        return BufferChange(self, *plan_overwrite(self._store, positions, new_data, self._spec))

    def _plan_join(
        self, other: InfiniteLookbackBuffer, drop: int = 0, skip: int = 0, take_space: bool = False
    ) -> BufferChange:
        """Check the items of another buffer, less the first `skip`, to follow this one's, less the last `drop`.

        With `take_space`, a buffer that has no space takes the other's.
        """
        store = self._store.part(0, self._store.size - drop) if drop else self._store
        store = joined(store, other._items_from(skip), self._spec)
        if take_space and self.space is None:
            return BufferChange(self, store, spec=self._spec._replace(space=other.space))
        return BufferChange(self, store)

    def _plan_finalize(self) -> BufferChange:
        """Check that all items fit one layout. Infos stay a list."""
        store = as_finalized(self._store, self._spec)
        spec = FieldSpec(self._spec.name, self._spec.space, not holds_infos(store))
        return BufferChange(self, store, spec=spec)

    def _no_items(self) -> ArrayStore:
        """An empty store in the layout that the items have once finalized, as far as that is known."""
        layout = self._store.layout if isinstance(self._store, ArrayStore) else layout_before_items(self.space)
        return ArrayStore.zeros(layout.as_arrays, 0)

    def _summary(self) -> str:
        """The kind of the buffer's items, in a few words."""
        store = self._store
        if isinstance(store, ArrayStore):
            return str(store.layout)
        if store.are_infos:
            return "infos"
        return "mixed items" if store.size else "no items"

    def _operand(self) -> Array:
        items = np.asarray(self)
        if items.dtype.kind == "O" and self._layout().paths != [()]:
            raise TypeError(
                f"expected a buffer of numbers to compute with, found items like {self._layout()}; "
                "choose a leaf first, as in buffer[:, key]"
            )
        return items

    def _set_all(self, items: Any) -> None:
        self.set(items)

    def _layout(self) -> Layout:
        """The layout of the items. Infos, and items that differ in structure, count as objects."""
        if isinstance(self._store, ArrayStore):
            return self._store.layout
        return layout_before_items(self.space) if is_unset(self._store) else layout_of_item(None)

    def _repr_html_(self) -> str:
        return self._view(everything=False).html([repr(self)])

    def _view(self, everything: bool) -> Table:
        """A table with a row for each item or, without `everything`, for those at the edges."""
        table, lookback = Table(["index", "item"], []), self._lookback
        for position in shown_positions(lookback, self._store.size, everything, self._not_finite().values()):
            if position is None:
                table.add_gap()
            else:
                table.rows.append(Row([str(position - lookback), self._cell_at(position)], position < lookback))
        return table

    def _not_finite(self) -> dict[Path, int]:
        """For each leaf that has a NaN or an infinity after the lookback, the position of the first."""
        store = self._store
        if isinstance(store, ArrayStore):
            leaves = dict(zip(store.layout.paths, store.leaves(), strict=True))
        else:
            leaves = {(): object_array(store.entries())}
        finite = {path: finite_rows([leaf[self._lookback :]]) for path, leaf in leaves.items()}
        return {path: self._lookback + int(rows.argmin()) for path, rows in finite.items() if not rows.all()}

    def _cell_at(self, position: int) -> str:
        """The item at this position as a table shows it. Past the end, the cell is empty."""
        return cell(self._store.item(position)) if position < self._store.size else ""

    @classmethod
    def _from_rllib(cls, state: Mapping[str, Any]) -> Stateful | None:
        if "length" in state or not {"data", "lookback", "finalized", "space"} <= state.keys():
            return None
        return rllib.converted(
            lambda: InfiniteLookbackBuffer(state["data"], state["lookback"], rllib.space_from(state["space"]))
        )

    def _fork(self, share: bool) -> InfiniteLookbackBuffer:
        store = self._store.fork() if share else self._store.part(0, self._store.size)
        return self._from_store(store, self._lookback, self._spec)

    def _state(self, copy: bool) -> dict[str, Any]:
        store = self._store
        state = {
            "length": store.size,
            "lookback": self._lookback,
            "finalized": self.finalized,
            "space": spaces.to_plain(self.space) if copy else self.space,
        }
        if isinstance(store, ObjectList):
            return {**state, "data": store.items() if copy else store.entries(), "infos": store.are_infos}
        leaves = copy_value(store.leaves()) if copy else store.fork().leaves()
        return {**state, "data": store.layout.build(leaves), "builtins": [leaf.builtin for leaf in store.layout.leaves]}

    def _restore(self, state: Mapping[str, Any], copy: bool) -> None:
        self._spec = FieldSpec("item", spaces.from_plain(state["space"]), flag(state["finalized"], "finalized"))
        size = integer(state["length"], "length")
        self._lookback = integer(state["lookback"], "lookback")
        is_list = isinstance(state["data"], list)
        self._store = _restored_list(state, copy) if is_list else _restored_arrays(state, self.space, size, copy)
        if self._lookback > size or self._store.size != size:
            raise ValueError(f"data: expected {size} items with {self._lookback} of lookback, found {self._store.size}")
        if is_list and self.finalized:
            self.finalize()


class BufferChange(NamedTuple):
    """A checked change to a buffer, which nobody sees until `write`.

    Attributes:
        store: The store that the buffer will have.
        rows, values: Items to put into that store first, as in an `Overwrite`.
        spec: The buffer's new spec, if they change.
    """

    buffer: InfiniteLookbackBuffer
    store: BufferStore
    rows: Any = None
    values: Any = None
    spec: FieldSpec | None = None

    def write(self) -> None:
        """Make the change. Safe to repeat after an interrupt."""
        if self.rows is not None:
            self.store.put(self.rows, self.values)
        self.buffer._store = self.store
        if self.spec is not None:
            self.buffer._spec = self.spec


def _restored_list(state: Mapping[str, Any], copy: bool) -> ObjectList:
    """The store of a state whose data is a list of items."""
    are_infos = flag(state["infos"], "infos")
    items = [copy_value(item, are_infos) for item in state["data"]] if copy else state["data"]
    return ObjectList(items, len(items), are_infos)


def _restored_arrays(state: Mapping[str, Any], space: Space | None, size: int, copy: bool) -> ArrayStore:
    """The store of a state whose data is a structure of arrays."""
    data = state["data"]
    structure = structure_of(data, None)
    arrays = flatten(structure, data, "data")
    if not all(isinstance(a, np.ndarray) and a.ndim and a.dtype.kind in "biufcO" for a in arrays):
        raise ValueError(f"data: expected a list, or arrays with time first; found {shown(data)}")
    if any(len(array) != size for array in arrays):
        raise ValueError(f"data: expected {size} items, found {[len(array) for array in arrays]}")
    if any(array.dtype.kind == "O" for array in arrays):
        is_varying = (spaces.varies(spaces.space_at(space, path)) for path, _ in leaves_of(structure))
        structure = with_opaque(structure, is_varying)
    layout = layout_of_arrays(structure, arrays)
    if any(state["builtins"]):
        layout = layout.with_builtins(state["builtins"])
    return ArrayStore(layout, copy_value(arrays) if copy else arrays, size, shared=not copy)


def _is_array_to_add(value: Any) -> bool:
    """Whether `+` with this value is elementwise. With a buffer or a number it does what RLlib's does."""
    return is_array(value) and not isinstance(value, (InfiniteLookbackBuffer, numbers.Number))
