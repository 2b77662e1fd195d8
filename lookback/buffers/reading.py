"""Reading positions from a store, with fill and one-hot."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lookback.buffers.indexing import Places, Positions, check_padding, split_padding
from lookback.buffers.writing import Field, Store, is_unset
from lookback.items import dtypes, spaces
from lookback.items.layout import Layout, layout_before_items, split_item
from lookback.items.structure import flatten, is_branch, place
from lookback.items.values import Array, as_numbers, copy_value, object_array
from lookback.storage.arrays import Columns
from lookback.storage.objects import Objects

_NUMBERS = (int, float)


def read(store: Store, positions: Positions, field: Field, fill: Any, one_hot: bool, copy: bool) -> Any:
    """The items at these positions: a structure of arrays if the field is finalized, else a list."""
    if type(fill) in _NUMBERS and not fill and field.finalized and not one_hot and type(positions) is range:
        start, stop = positions.start, positions.stop
        if start < 0 <= stop <= store.size and positions.step == 1 and type(store) is Columns:
            return _window(store, -start, stop)
    if isinstance(store, Objects) and not is_unset(store):
        return _read_objects(store, positions, field, fill, one_hot)
    layout, leaves, count = read_leaves(store, positions, field, fill, one_hot, copy)
    return layout.build(leaves) if field.finalized else layout.items(leaves, count)


def _window(store: Columns, padding: int, count: int) -> Any:
    """The first items after some zeros: what an actor reads on every step near the start of an episode."""
    layout, leaves = store.layout, []
    check_padding(padding, layout.item_bytes)
    for array, (dtype, shape, _) in zip(store.arrays, layout.leaves):  # noqa: B905
        leaf = np.zeros((padding + count, *shape), dtype)
        leaf[padding:] = copy_value(array[:count]) if layout.has_objects else array[:count]
        leaves.append(leaf)
    return layout.build(leaves)


def read_one(store: Store, position: int, field: Field, fill: Any, one_hot: bool, copy: bool) -> Any:
    return read(store, range(position, position + 1), field._replace(finalized=False), fill, one_hot, copy)[0]


def read_leaves(
    store: Store, positions: Positions, field: Field, fill: Any, one_hot: bool, copy: bool
) -> tuple[Layout, list[Array], int]:
    """The layout, the leaves and the number of the items at these positions."""
    if not isinstance(store, Columns):
        store = Columns.empty(layout_before_items(field.space, fill))
    if fill is None:
        total = len(positions)
    else:
        positions, places, total = split_padding(positions, store.size)
    padded = total > len(positions)
    leaves = store.take(positions, copy and not padded)
    if one_hot:
        leaves = one_hot_leaves(store.layout, leaves, field)
    if padded:
        check_padding(total - len(positions), sum([a.itemsize * math.prod(a.shape[1:]) for a in leaves]))
        leaves = _padded(store.layout, leaves, places, total, fill, field, one_hot)
    return store.layout, leaves, total


def one_hot_leaves(layout: Layout, leaves: list[Array], field: Field) -> list[Array]:
    """Leaves with time first, those of a discrete space one-hot."""
    return [_one_hot(leaf, path, field) for leaf, path in zip(leaves, layout.paths, strict=True)]


def _one_hot(leaf: Array, path: tuple[Any, ...], field: Field) -> Array:
    space = spaces.space_at(field.space, path)
    if space is None:
        found = "no space" if field.space is None else f"no such leaf in {field.space}"
        raise ValueError(f"{place(field.name, path)}: one_hot_discrete needs a space, found {found}")
    return spaces.one_hot(space, leaf, place(field.name, path))


def _padded(
    layout: Layout, leaves: list[Array], places: Places, total: int, fill: Any, field: Field, one_hot: bool
) -> list[Array]:
    if type(fill) in _NUMBERS and not fill:  # Every dtype holds it.
        results = [np.zeros((total, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
    else:
        name = f"fill for {field.name}"
        fills = flatten(layout.structure, fill, name) if is_branch(fill) else [fill] * len(leaves)
        results = []
        for leaf, value, path, opaque, stored in zip(
            leaves, fills, layout.paths, layout.opaque, layout.leaves, strict=True
        ):
            numbers = None if opaque else _fill_numbers(value)
            if one_hot and numbers is not None and numbers.ndim and numbers.shape == stored.shape:
                numbers = _one_hot(numbers[None], path, field)[0]
            results.append(_filled(leaf, total, value, numbers, place(name, path)))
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


def _read_objects(store: Objects, positions: Positions, field: Field, fill: Any, one_hot: bool) -> list[Any]:
    """Items that share no layout are read one by one, and the first lends its shape to the padding."""

    def alone(position: int, row: int) -> Any:
        layout, rows = split_item(store.arrays[position], field.space, field.name)
        return read_one(Columns(layout, rows, 1), row, field, fill, one_hot, True)

    inside, _, total = split_padding(positions, store.size)
    padding = fill
    if total > len(inside) and not store.are_infos:
        padding = alone(0, -1)
        check_padding(total - len(inside), sum(row.nbytes for row in split_item(padding, None, "fill")[1]))
    return [
        copy_value(padding, True) if not 0 <= p < store.size else alone(p, 0) if one_hot else store.item(p)
        for p in positions
    ]
