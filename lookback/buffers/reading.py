"""Reading positions from what a buffer holds, with fill and one-hot."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lookback.buffers.indexing import Places, Positions, as_rows, split_padding
from lookback.buffers.writing import BufferStore, Traits, is_unset
from lookback.items import dtypes, spaces
from lookback.items.layout import Layout, layout_before_items, layout_of_item, split_item
from lookback.items.padding import check_padding
from lookback.items.structure import Path, flatten, is_branch, place
from lookback.items.values import Array, as_numbers, copy_value, object_array, own_objects
from lookback.storage.arrays import ArrayStore
from lookback.storage.objects import ObjectList

_NUMBERS = (int, float)


def read(store: BufferStore, positions: Positions, traits: Traits, fill: Any, one_hot: bool, copy: bool) -> Any:
    """The items at these positions: a structure of arrays if the buffer is finalized, else a list."""
    if type(fill) in _NUMBERS and not fill and traits.finalized and not one_hot and type(positions) is range:
        start, stop = positions.start, positions.stop
        if start < 0 <= stop <= store.size and positions.step == 1 and type(store) is ArrayStore:
            return _after_zeros(store, -start, stop)
    if isinstance(store, ObjectList):
        if not is_unset(store):
            return _read_objects(store, positions, traits, fill, one_hot)
        store = ArrayStore.zeros(layout_before_items(traits.space, fill), 0)
    if fill is None:
        total = len(positions)
    else:
        positions, places, total = split_padding(positions, store.size)
    is_padded = total > len(positions)
    layout = store.layout
    leaves = _taken(store, positions, copy and not is_padded)
    if one_hot:
        leaves = one_hot_leaves(layout, leaves, traits)
    if is_padded:
        check_padding(total - len(positions), sum([a.itemsize * math.prod(a.shape[1:]) for a in leaves]))
        leaves = _padded(layout, leaves, places, total, fill, traits, one_hot)
    return layout.build(leaves) if traits.finalized else layout.items(leaves, total)


def read_one(store: BufferStore, position: int, traits: Traits, fill: Any, one_hot: bool, copy: bool) -> Any:
    """The item at one position."""
    return read(store, range(position, position + 1), traits._replace(finalized=False), fill, one_hot, copy)[0]


def one_hot_leaves(layout: Layout, leaves: list[Array], traits: Traits) -> list[Array]:
    """Leaves with time first, those of a discrete space one-hot."""
    return [_one_hot(leaf, path, traits) for leaf, path in zip(leaves, layout.paths, strict=True)]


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


def _one_hot(leaf: Array, path: Path, traits: Traits) -> Array:
    space = spaces.space_at(traits.space, path)
    if space is None:
        found = "no space" if traits.space is None else f"no such leaf in {traits.space}"
        raise ValueError(f"{place(traits.name, path)}: one_hot_discrete needs a space, found {found}")
    return spaces.one_hot(space, leaf, place(traits.name, path))


def _padded(
    layout: Layout, leaves: list[Array], places: Places, total: int, fill: Any, traits: Traits, one_hot: bool
) -> list[Array]:
    """Leaves of `total` rows, with these at `places` and the fill elsewhere."""
    if type(fill) in _NUMBERS and not fill:  # Every dtype holds it.
        results = [np.zeros((total, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
    else:
        name = f"fill for {traits.name}"
        fill = layout.conformed(fill, traits.space)
        fills = flatten(layout.structure, fill, name) if is_branch(fill) else [fill] * len(leaves)
        results = []
        for index, path in enumerate(layout.paths):
            numbers = None if layout.opaque[index] else _fill_numbers(fills[index])
            if one_hot and numbers is not None and numbers.ndim and numbers.shape == layout.leaves[index].shape:
                numbers = _one_hot(numbers[None], path, traits)[0]
            results.append(_filled(leaves[index], total, fills[index], numbers, place(name, path)))
    for result, leaf in zip(results, leaves, strict=True):
        result[places] = leaf
    return results


def _fill_numbers(value: Any) -> Array | None:
    # In its smallest type, -1 widens uint8 frames to int16 and not to int64.
    return np.asarray(value, np.min_scalar_type(value)) if type(value) is int else as_numbers(value)


def _filled(leaf: Array, total: int, value: Any, numbers: Array | None, where: str) -> Array:
    shape = (total, *leaf.shape[1:])
    if numbers is None:
        return object_array(copy_value(value) for _ in range(math.prod(shape))).reshape(shape)
    if numbers.ndim and numbers.shape != shape[1:]:
        raise ValueError(f"{where}: expected a single value or shape {shape[1:]}, found {numbers.shape}")
    return np.full(shape, numbers, dtypes.beside(leaf, numbers))


def _read_objects(store: ObjectList, positions: Positions, traits: Traits, fill: Any, one_hot: bool) -> list[Any]:
    """Items that share no layout are read one by one, and the first lends its shape to the padding."""

    def read_alone(position: int, row: int) -> Any:
        """Row 0 is the item, as if it were a buffer's only one, and row -1 the padding before it."""
        layout, leaves = split_item(store.item(position), traits.space, traits.name)
        return read_one(ArrayStore(layout, leaves, 1), row, traits, fill, one_hot, True)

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
