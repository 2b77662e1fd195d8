"""The store of a buffer: an `ArrayStore` while its items share a layout, and an `ObjectList` if they do not.

The first half puts items in. Each function there leaves the items that it is given as they were, and returns the store
to use from now on, so the caller can still back out. The second half reads items, with fill and one-hot.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lookback.arguments import shown
from lookback.buffers.indices import Places, Positions, as_rows, split_padding
from lookback.items import dtypes, spaces
from lookback.items.layout import (
    Layout,
    layout_before_items,
    layout_of_item,
    layout_of_plain,
    layout_of_space,
    own_item,
    split_batch,
    split_item,
)
from lookback.items.precision import rounded
from lookback.items.spaces import Space
from lookback.items.structure import Path, flatten, is_branch, place, structure_of
from lookback.items.values import Array, as_numbers, copy_value, object_array, own_objects
from lookback.memory import check_padding
from lookback.storage.arrays import ArrayStore
from lookback.storage.objects import ObjectList

BufferStore: TypeAlias = "ArrayStore | ObjectList"

_NO_ROWS = np.zeros(0)
_NUMBERS = (int, float)


class FieldSpec(NamedTuple):
    """What reads and writes must know about a buffer, beside its items.

    Attributes:
        name: What errors call the buffer, such as "rewards".
        space: The items' Gymnasium space, if it is known.
        finalized: Whether reads of many items give arrays. A finalized buffer refuses an item that does not fit.
    """

    name: str
    space: Space | None
    finalized: bool

    @property
    def is_numeric(self) -> bool:
        """Whether the items must be numbers, as rewards must."""
        return self.name == "rewards"


class Overwrite(NamedTuple):
    """Checked items that are to take the place of others: `store.put(rows, values)` cannot fail.

    Attributes:
        store: The store to use from now on. It may be the old one, or a wider copy.
        rows: Where the items go, or None if there are none.
    """

    store: BufferStore
    rows: Any = None
    values: Any = None


def is_unset(store: BufferStore) -> bool:
    """Whether no item has given the store a layout yet."""
    return type(store) is ObjectList and not store.size and not store.are_infos


def holds_infos(store: BufferStore) -> bool:
    """Whether the store is the list of an episode's infos."""
    return isinstance(store, ObjectList) and store.are_infos


def is_batch(data: Any) -> bool:
    """Whether data is one structure of arrays, as opposed to a list of items."""
    return isinstance(data, (dict, tuple, Mapping)) or hasattr(data, "shape")


# Putting items in.


def appended(store: BufferStore, item: Any, spec: FieldSpec) -> BufferStore:
    """The store with one more item."""
    if is_unset(store) and (plain := layout_of_plain(item, spec.space)) is not None:
        first = ArrayStore(plain.as_arrays if spec.finalized else plain, [_NO_ROWS], 0).with_room(1)
        if first.stage(item):
            return first.resized(1)
    elif isinstance(store, ArrayStore):
        store = store.with_room(1)
        if store.stage(item):
            return store.resized(store.size + 1)
    _check_numeric(item, spec)
    if isinstance(store, ArrayStore):
        try:
            rows = store.layout.split_item(item, spec.name, spec.space)
            return store.extended(rounded(store.layout, rows, item, spec.space, is_batch=False), 1)
        except ValueError:
            if spec.finalized:
                raise
            store = ObjectList(store.items(), store.size)
    elif store.are_infos:
        return store.extended([copy_value(item, keep_objects=True)])
    elif not store.size:
        layout, rows = split_item(item, spec.space, spec.name)
        return ArrayStore.zeros(layout.as_arrays if spec.finalized else layout, 0).extended(rows, 1)
    return store.extended([own_item(item, spec.space, spec.name)])


def extended(store: BufferStore, data: Any, spec: FieldSpec) -> BufferStore:
    """The store with a list of items, or a batch, at its end."""
    if is_batch(data) and not holds_infos(store):
        return joined(store, _viewing(data, store, spec), spec, data)
    if not isinstance(data, Iterable) or isinstance(data, (str, bytes, Mapping)):
        raise TypeError(f"{spec.name}: expected a list of items or a structure of arrays, found {shown(data)}")
    result = store
    for index, item in enumerate(list(data)):
        if result is not store and result.stage(item):
            result.size += 1
            continue
        try:
            result = appended(result, item, spec)
        except ValueError as error:
            raise ValueError(f"{error}, in item {index}") from None
    return result


def joined(store: BufferStore, other: BufferStore, spec: FieldSpec, given: Any = None) -> BufferStore:
    """The store with the items of another at its end. No float is rounded, unless they are a batch that was `given`."""
    if isinstance(other, ArrayStore) and other.layout.has_objects:
        _check_numeric(other.layout.build(other.leaves()), spec)
    if isinstance(other, ArrayStore) and is_unset(store):
        store = other.part(0, other.size)
        return as_finalized(store, spec) if spec.finalized else store
    if not other.size:
        return store
    if isinstance(store, ArrayStore) and isinstance(other, ArrayStore):
        try:
            leaves = store.layout.aligned(other.layout, other.leaves(), spec.name)
            if given is not None:
                leaves = rounded(store.layout, leaves, given, spec.space, is_batch=True)
            return store.extended(leaves, other.size)
        except ValueError:
            if spec.finalized:
                raise
    elif isinstance(store, ObjectList) and isinstance(other, ObjectList) and store.are_infos:
        return store.extended(other.entries())
    return extended(store, other.items(), spec)


def plan_overwrite(store: BufferStore, positions: Positions, data: Any, spec: FieldSpec) -> Overwrite:
    """Check the items that are to go to these positions."""
    new = extended(store.part(0, 0), data, spec)
    if new.size != len(positions):
        raise IndexError(f"{spec.name}: expected {len(positions)} items, one for each index, found {new.size}")
    if not new.size:
        return Overwrite(store)
    if isinstance(store, ArrayStore) and isinstance(new, ArrayStore):
        leaves = store.layout.aligned(new.layout, new.leaves(), spec.name)
        return Overwrite(store.writable(leaves), as_rows(positions), leaves)
    objects = store if isinstance(store, ObjectList) else ObjectList(store.items(), store.size)
    return Overwrite(objects, positions, new.items())


def as_finalized(store: BufferStore, spec: FieldSpec) -> BufferStore:
    """The store as a finalized buffer holds it. An item that does not fit the others is a `ValueError`."""
    if isinstance(store, ArrayStore):
        return store.resized(store.size, store.layout.as_arrays)
    if store.are_infos:
        return store
    return extended(ObjectList([], 0), store.entries(), spec._replace(finalized=True))


def _check_numeric(value: Any, spec: FieldSpec) -> None:
    """Refuse a reward that is not made of numbers."""
    if spec.is_numeric:
        for leaf in flatten(structure_of(value, None), value, spec.name):
            if as_numbers(leaf) is None and np.size(leaf):
                raise TypeError(f"{spec.name}: expected numbers, found {shown(leaf)}")


def _viewing(batch: Any, store: BufferStore, spec: FieldSpec) -> ArrayStore:
    """A store on the caller's arrays, which must be copied to be kept."""
    keeps_own_structure = isinstance(store, ArrayStore) and not _follows_space(store, spec)
    layout, arrays = split_batch(batch, None if keeps_own_structure else spec.space, spec.name)
    if not arrays:
        raise ValueError(f"{spec.name}: expected a list of items or a structure of arrays, found {shown(batch)}")
    return ArrayStore(layout, arrays, len(arrays[0]), shared=True)


def _follows_space(store: ArrayStore, spec: FieldSpec) -> bool:
    """Whether the items have their space's structure. Those from before it was known, or from 0.1, may not."""
    if spec.space is None or any(store.layout.opaque):
        return True
    return set(store.layout.paths) == set(layout_of_space(spec.space).paths)


# Reading items.


def read_many(store: BufferStore, positions: Positions, spec: FieldSpec, fill: Any, one_hot: bool, copy: bool) -> Any:
    """The items at these positions: a structure of arrays if the buffer is finalized, else a list."""
    if type(fill) in _NUMBERS and not fill and spec.finalized and not one_hot and type(positions) is range:
        start, stop = positions.start, positions.stop
        if start < 0 <= stop <= store.size and positions.step == 1 and type(store) is ArrayStore:
            return _after_zeros(store, -start, stop)
    if isinstance(store, ObjectList):
        if not is_unset(store):
            return _read_objects(store, positions, spec, fill, one_hot)
        store = ArrayStore.zeros(layout_before_items(spec.space, fill), 0)
    if fill is None:
        total = len(positions)
    else:
        positions, places, total = split_padding(positions, store.size)
    is_padded = total > len(positions)
    layout = store.layout
    leaves = _taken(store, positions, copy and not is_padded)
    if one_hot:
        leaves = one_hot_leaves(layout, leaves, spec)
    if is_padded:
        check_padding(total - len(positions), sum([a.itemsize * math.prod(a.shape[1:]) for a in leaves]))
        leaves = _padded(layout, leaves, places, total, fill, spec, one_hot)
    return layout.build(leaves) if spec.finalized else layout.items(leaves, total)


def read_one(store: BufferStore, position: int, spec: FieldSpec, fill: Any, one_hot: bool, copy: bool) -> Any:
    """The item at one position."""
    return read_many(store, range(position, position + 1), spec._replace(finalized=False), fill, one_hot, copy)[0]


def one_hot_leaves(layout: Layout, leaves: list[Array], spec: FieldSpec) -> list[Array]:
    """These leaves, which have time first, with each leaf of a discrete space made one-hot."""
    return [_one_hot(leaf, path, spec) for leaf, path in zip(leaves, layout.paths, strict=True)]


def _after_zeros(store: ArrayStore, padding: int, count: int) -> Any:
    """The fast path for a fill of zero before the first items, which an actor reads near the start of each episode."""
    layout = store.layout
    check_padding(padding, layout.item_bytes)
    leaves = []
    for items in store.view(slice(count)):
        leaf = np.zeros((padding + count,) + items.shape[1:], items.dtype)  # noqa: RUF005
        leaf[padding:] = items
        leaves.append(leaf)
    return layout.build(own_objects(leaves) if layout.has_objects else leaves)


def _taken(store: ArrayStore, positions: Positions, copy: bool) -> list[Array]:
    """The leaves at positions that all hold an item: the caller's own or, without `copy`, perhaps read-only views."""
    rows = as_rows(positions)
    if not isinstance(rows, slice):
        leaves = store.take(rows)
    elif copy:
        leaves = [leaf.copy() for leaf in store.view(rows)]
    else:
        leaves = store.view(rows)
        for leaf in leaves:
            leaf.flags.writeable = False
    return own_objects(leaves) if store.layout.has_objects else leaves


def _one_hot(leaf: Array, path: Path, spec: FieldSpec) -> Array:
    space = spaces.space_at(spec.space, path)
    if space is None:
        found = "no space" if spec.space is None else f"no such leaf in {spec.space}"
        raise ValueError(f"{place(spec.name, path)}: one_hot_discrete needs a space, found {found}")
    return spaces.one_hot(space, leaf, place(spec.name, path))


def _padded(
    layout: Layout, leaves: list[Array], places: Places, total: int, fill: Any, spec: FieldSpec, one_hot: bool
) -> list[Array]:
    """Leaves of `total` rows, with these at `places` and the fill elsewhere."""
    if type(fill) in _NUMBERS and not fill:  # Every dtype holds it.
        results = [np.zeros((total, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
    else:
        name = f"fill for {spec.name}"
        fill = layout.conformed(fill, spec.space, name=name)
        fills = flatten(layout.structure, fill, name) if is_branch(fill) else [fill] * len(leaves)
        results = []
        for index, path in enumerate(layout.paths):
            numbers = None if layout.opaque[index] else _fill_numbers(fills[index])
            if one_hot and numbers is not None and numbers.ndim and numbers.shape == layout.leaves[index].shape:
                numbers = _one_hot(numbers[None], path, spec)[0]
            results.append(_filled(leaves[index], total, fills[index], numbers, place(name, path)))
    for result, leaf in zip(results, leaves, strict=True):
        result[places] = leaf
    return results


def _fill_numbers(value: Any) -> Array | None:
    # In its smallest type, -1 widens uint8 frames to int16 and not to int64.
    return np.asarray(value, np.min_scalar_type(value)) if type(value) is int else as_numbers(value)


def _filled(leaf: Array, total: int, value: Any, numbers: Array | None, where: str) -> Array:
    """A leaf of `total` rows that all hold the fill, in a dtype that holds the items too."""
    shape = (total, *leaf.shape[1:])
    if numbers is None:
        return object_array(copy_value(value) for _ in range(math.prod(shape))).reshape(shape)
    if numbers.ndim and numbers.shape != shape[1:]:
        raise ValueError(f"{where}: expected a single value or shape {shape[1:]}, found {numbers.shape}")
    return np.full(shape, numbers, dtypes.beside(leaf, numbers))


def _read_objects(store: ObjectList, positions: Positions, spec: FieldSpec, fill: Any, one_hot: bool) -> list[Any]:
    """Read items that share no layout, one by one. The first item lends its shape to the padding."""

    def read_alone(position: int, row: int) -> Any:
        """Row 0 is the item, as if it were a buffer's only one, and row -1 the padding before it."""
        layout, leaves = split_item(store.item(position), spec.space, spec.name)
        return read_one(ArrayStore(layout, leaves, 1), row, spec, fill, one_hot, True)

    def at(position: int) -> Any:
        if not 0 <= position < store.size:
            return copy_value(padding, keep_objects=True)
        return read_alone(position, 0) if one_hot else store.item(position)

    inside, _, total = split_padding(positions, store.size)
    padding = fill
    if total > len(inside) and not store.are_infos:
        padding = read_alone(0, -1)
        check_padding(total - len(inside), layout_of_item(padding).item_bytes)
    return [at(position) for position in positions]
