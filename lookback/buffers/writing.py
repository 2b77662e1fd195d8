"""Putting items into what a buffer holds: an `ArrayStore` while they share a layout, else an `ObjectList`.

Each function leaves the items that it is given as they were, so the caller can still back out.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lookback.arguments import shown
from lookback.buffers.indexing import Positions, as_rows
from lookback.items.layout import layout_of_plain, layout_of_space, own_item, split_batch, split_item
from lookback.items.precision import rounded
from lookback.items.spaces import Space
from lookback.items.structure import flatten, structure_of
from lookback.items.values import as_numbers, copy_value
from lookback.storage.arrays import ArrayStore
from lookback.storage.objects import ObjectList

BufferStore: TypeAlias = "ArrayStore | ObjectList"

_NO_ROWS = np.zeros(0)


class Traits(NamedTuple):
    """What a read or write must know of its buffer. A finalized one refuses an item that does not fit."""

    name: str
    space: Space | None
    finalized: bool

    @property
    def is_numeric(self) -> bool:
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
    return type(store) is ObjectList and store.are_infos


def is_batch(data: Any) -> bool:
    """Whether this is one structure of arrays, as opposed to a list of items."""
    return isinstance(data, (dict, tuple, Mapping)) or hasattr(data, "shape")


def appended(store: BufferStore, item: Any, traits: Traits) -> BufferStore:
    """The store with one more item."""
    if is_unset(store) and (plain := layout_of_plain(item, traits.space)) is not None:
        first = ArrayStore(plain.as_arrays if traits.finalized else plain, [_NO_ROWS], 0).with_room(1)
        if first.stage(item):
            return first.resized(1)
    elif isinstance(store, ArrayStore):
        store = store.with_room(1)
        if store.stage(item):
            return store.resized(store.size + 1)
    _check_numeric(item, traits)
    if isinstance(store, ArrayStore):
        try:
            rows = store.layout.split_item(item, traits.name, traits.space)
            return store.extended(rounded(store.layout, rows, item, traits.space, is_batch=False), 1)
        except ValueError:
            if traits.finalized:
                raise
            store = ObjectList(store.items(), store.size)
    elif store.are_infos:
        return store.extended([copy_value(item, keep_objects=True)])
    elif not store.size:
        layout, rows = split_item(item, traits.space, traits.name)
        return ArrayStore.zeros(layout.as_arrays if traits.finalized else layout, 0).extended(rows, 1)
    return store.extended([own_item(item, traits.space, traits.name)])


def extended(store: BufferStore, data: Any, traits: Traits) -> BufferStore:
    """The store with a list of items, or a batch, at its end."""
    if is_batch(data) and not holds_infos(store):
        return joined(store, _viewing(data, store, traits), traits, data)
    if not isinstance(data, Iterable) or isinstance(data, (str, bytes, Mapping)):
        raise TypeError(f"{traits.name}: expected a list of items or a structure of arrays, found {shown(data)}")
    result = store
    for index, item in enumerate(list(data)):
        if result is not store and result.stage(item):
            result.size += 1
            continue
        try:
            result = appended(result, item, traits)
        except ValueError as error:
            raise ValueError(f"{error}, in item {index}") from None
    return result


def joined(store: BufferStore, other: BufferStore, traits: Traits, given: Any = None) -> BufferStore:
    """The store with the items of another at its end. No float is rounded, unless they are a batch that was `given`."""
    if isinstance(other, ArrayStore) and other.layout.has_objects:
        _check_numeric(other.layout.build(other.leaves()), traits)
    if isinstance(other, ArrayStore) and is_unset(store):
        store = other.part(0, other.size)
        return finalized(store, traits) if traits.finalized else store
    if not other.size:
        return store
    if isinstance(store, ArrayStore) and isinstance(other, ArrayStore):
        try:
            leaves = store.layout.aligned(other.layout, other.leaves(), traits.name)
            if given is not None:
                leaves = rounded(store.layout, leaves, given, traits.space, is_batch=True)
            return store.extended(leaves, other.size)
        except ValueError:
            if traits.finalized:
                raise
    elif isinstance(store, ObjectList) and isinstance(other, ObjectList) and store.are_infos:
        return store.extended(other.entries())
    return extended(store, other.items(), traits)


def plan_overwrite(store: BufferStore, positions: Positions, data: Any, traits: Traits) -> Overwrite:
    """Check the items that are to go to these positions."""
    new = extended(store.part(0, 0), data, traits)
    if new.size != len(positions):
        raise IndexError(f"{traits.name}: expected {len(positions)} items, one for each index, found {new.size}")
    if not new.size:
        return Overwrite(store)
    if isinstance(store, ArrayStore) and isinstance(new, ArrayStore):
        leaves = store.layout.aligned(new.layout, new.leaves(), traits.name)
        return Overwrite(store.writable(leaves), as_rows(positions), leaves)
    objects = store if isinstance(store, ObjectList) else ObjectList(store.items(), store.size)
    return Overwrite(objects, positions, new.items())


def finalized(store: BufferStore, traits: Traits) -> BufferStore:
    """The store as a finalized buffer holds it. An item that does not fit the others is a `ValueError`."""
    if isinstance(store, ArrayStore):
        return store.resized(store.size, store.layout.as_arrays)
    if store.are_infos:
        return store
    return extended(ObjectList([], 0), store.entries(), traits._replace(finalized=True))


def _check_numeric(value: Any, traits: Traits) -> None:
    if traits.is_numeric:
        for leaf in flatten(structure_of(value, None), value, traits.name):
            if as_numbers(leaf) is None and np.size(leaf):
                raise TypeError(f"{traits.name}: expected numbers, found {shown(leaf)}")


def _viewing(batch: Any, store: BufferStore, traits: Traits) -> ArrayStore:
    """A store on the caller's arrays, which must be copied to be kept."""
    keeps_own_structure = isinstance(store, ArrayStore) and not _follows_space(store, traits)
    layout, arrays = split_batch(batch, None if keeps_own_structure else traits.space, traits.name)
    if not arrays:
        raise ValueError(f"{traits.name}: expected a list of items or a structure of arrays, found {shown(batch)}")
    return ArrayStore(layout, arrays, len(arrays[0]), shared=True)


def _follows_space(store: ArrayStore, traits: Traits) -> bool:
    """Data that was stored before the space was known, or by release 0.1, may have another structure."""
    if traits.space is None or any(store.layout.opaque):
        return True
    return set(store.layout.paths) == set(layout_of_space(traits.space).paths)
