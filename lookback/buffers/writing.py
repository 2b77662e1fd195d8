"""Putting items into a store: `Columns` while they share a layout, else `Objects`.

Each function leaves the items of the store that it is given as they were, so the caller can still back out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from lookback.arguments import shown
from lookback.buffers.indexing import Positions
from lookback.items.layout import own_item, split_batch, split_item
from lookback.items.spaces import Space
from lookback.items.structure import Mismatch, flatten
from lookback.items.values import copy_value
from lookback.storage.arrays import Columns
from lookback.storage.objects import Objects

Store: TypeAlias = "Columns | Objects"


class Field(NamedTuple):
    """What a write must know of its buffer. A finalized one refuses an item that does not fit."""

    name: str
    space: Space | None
    finalized: bool


def is_unset(store: Store) -> bool:
    """Whether no item has given the store a layout yet."""
    return type(store) is Objects and not store.size and not store.are_infos


def is_batch(data: Any) -> bool:
    """Whether this is one structure of arrays, as opposed to a list of items."""
    return isinstance(data, (dict, tuple, Mapping)) or hasattr(data, "shape")


def appended(store: Store, item: Any, field: Field) -> Store:
    if isinstance(store, Columns):
        store = store.with_room(1)
        if store.layout.write(store.arrays, store.size, item):
            return Columns(store.layout, store.arrays, store.size + 1, store.shared)
        try:
            return store.extended(store.layout.split_item(item, field.name), 1)
        except Mismatch:
            if field.finalized:
                raise
            store = Objects(store.items(), store.size)
    elif store.are_infos:
        return store.extended([copy_value(item, True)])
    elif not store.size:
        layout, rows = split_item(item, field.space, field.name)
        return Columns.empty(layout.as_arrays if field.finalized else layout).extended(rows, 1)
    return store.extended([own_item(item, field.space, field.name)])


def extended(store: Store, data: Any, field: Field) -> Store:
    """The store with a list of items, or a batch, at its end."""
    if is_batch(data) and not (isinstance(store, Objects) and store.are_infos):
        return joined(store, from_batch(data, field), field, exact=False)
    if not isinstance(data, Iterable) or isinstance(data, (str, bytes, Mapping)):
        raise TypeError(f"{field.name}: expected a list of items or a structure of arrays, found {shown(data)}")
    result = store
    for index, item in enumerate(list(data)):
        if result is not store and result.layout.write(result.arrays, result.size, item):
            result.size += 1
            continue
        try:
            result = appended(result, item, field)
        except Mismatch as error:
            raise Mismatch(f"{error}, in item {index}") from None
    return result


def from_batch(batch: Any, field: Field) -> Columns:
    """Columns that view the caller's arrays, and so must be copied to be kept."""
    layout, arrays = split_batch(batch, field.space, field.name)
    if not arrays:
        raise ValueError(f"{field.name}: expected a list of items or a structure of arrays, found {shown(batch)}")
    return Columns(layout, arrays, len(arrays[0]), shared=True)


def joined(store: Store, other: Store, field: Field, exact: bool) -> Store:
    """The store with the items of another at its end. With `exact`, a leaf widens rather than round a float."""
    if isinstance(other, Columns) and is_unset(store):
        store = other.part(0, other.size)
        return finalized(store, field) if field.finalized else store
    if not other.size:
        return store
    if isinstance(store, Columns) and isinstance(other, Columns):
        try:
            return store.extended(_aligned(other, store, field), other.size, exact)
        except Mismatch:
            if field.finalized:
                raise
    elif isinstance(store, Objects) and isinstance(other, Objects) and store.are_infos:
        return store.extended(other.rows())
    return extended(store, other.items(), field)


def overwrite(store: Store, positions: Positions, data: Any, field: Field) -> Callable[[], Store]:
    """Check a write of many items. The function returned makes it, cannot fail, and gives the store to use."""
    new = extended(store.part(0, 0), data, field)
    if new.size != len(positions):
        raise IndexError(f"{field.name}: expected {len(positions)} items, one for each index, found {new.size}")
    if not new.size:
        return lambda: store
    if isinstance(store, Columns) and isinstance(new, Columns):
        leaves = _aligned(new, store, field)
        return partial(_put, store.writable(leaves, exact=True), positions, leaves)
    target = store if isinstance(store, Objects) else Objects(store.items(), store.size)
    return partial(_put, target, positions, new.items())


def finalized(store: Store, field: Field) -> Store:
    """The store as a finalized buffer holds it. An item that does not fit the others is a `Mismatch`."""
    if isinstance(store, Columns):
        return Columns(store.layout.as_arrays, store.arrays, store.size, store.shared)
    return store if store.are_infos else extended(Objects([], 0), store.rows(), field._replace(finalized=True))


def _put(store: Store, positions: Positions, values: list[Any]) -> Store:
    store.put(positions, values)
    return store


def _aligned(other: Columns, store: Columns, field: Field) -> list[Any]:
    """The leaves of `other` in the order of those of `store`."""
    leaves = other.rows()
    if other.layout is store.layout:
        return leaves
    leaves = flatten(store.layout.structure, other.layout.build(leaves), field.name)
    if any(isinstance(leaf, (dict, tuple)) for leaf in leaves):
        raise Mismatch(f"{field.name}: expected items like {store.layout}, found {other.layout}")
    return store.layout.check_shapes(leaves, field.name)
