"""`Entries`: what a tuple in brackets names, as in `buffer[-1, 0]`. It indexes time and then the item, as in NumPy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from lookback.arguments import shown
from lookback.buffers.indices import resolve
from lookback.buffers.store import BufferStore, FieldSpec, Overwrite, plan_overwrite, read_many
from lookback.items import dtypes
from lookback.items.precision import rounded_leaf
from lookback.items.spaces import space_at
from lookback.items.structure import Path, is_branch
from lookback.items.trees import map_together
from lookback.items.values import numbers_in, object_array, own_objects
from lookback.storage.arrays import ArrayStore


class Entries:
    """The entries of a buffer that a tuple names. The tuple has time, then keys, and then a leaf's own axes."""

    def __init__(self, store: BufferStore, lookback: int, spec: FieldSpec, index: tuple[Any, ...]) -> None:
        if not index or index[0] is Ellipsis:
            index = (slice(None), *index)
        if index[0] is None:
            raise TypeError(f"expected an index of time first, found {shown(index)}; add an axis to np.asarray(buffer)")
        self._store = store
        self._spec = spec
        self._index = index
        positions = resolve(index[0], store.size, lookback, False, False)
        self._time: Any  # The index of time, among the items at `_positions`.
        if isinstance(positions, int):
            self._positions, self._time = np.array([positions]), 0
        elif isinstance(positions, range):
            self._positions, self._time = np.arange(positions.start, positions.stop, positions.step), slice(None)
        else:
            self._positions, self._time = np.unique(positions, return_inverse=True)

    def read(self) -> Any:
        """A copy of the entries."""
        items = self._items()
        if items is None or (items.layout.has_objects and items.layout.paths == [()]):
            return self._of_objects()
        part, _, axes = self._descended(items.layout.build(items.leaves()))
        return _at(part, (self._time, *axes), self._index)

    def plan_set(self, value: Any) -> Overwrite:
        """Check a value for the entries, and give the whole items that then hold it. A leaf widens if it must."""
        items, numbers = self._items(), numbers_in(value)
        leaf, path, axes = (None, (), ()) if items is None else self._descended(items.layout.build(items.leaves()))
        if items is None or not isinstance(leaf, np.ndarray) or leaf.dtype.kind == "O" or numbers is None:
            raise TypeError(f"expected numbers to set within an array, found {shown(value)}; set whole items instead")
        numbers = rounded_leaf(numbers, leaf.dtype, value, space_at(self._spec.space, path))
        changed = leaf.astype(dtypes.after_write(leaf, numbers))
        _at(changed, (self._time, *axes), self._index)  # It refuses a bad index in our words.
        changed[(self._time, *axes)] = numbers
        leaves = items.leaves()
        leaves[items.layout.paths.index(path)] = changed
        spec = self._spec._replace(space=None)  # What may be rounded has been.
        return plan_overwrite(self._store, self._positions, items.layout.build(leaves), spec)

    def _items(self) -> ArrayStore | None:
        """A copy of the items that the index of time names, or None if the buffer's items share no layout."""
        if not isinstance(self._store, ArrayStore):
            return None
        leaves = own_objects(self._store.take(self._positions))
        return ArrayStore(self._store.layout, leaves, len(self._positions))

    def _descended(self, part: Any) -> tuple[Any, Path, tuple[Any, ...]]:
        """The part of some items that the keys lead to, those keys, and what is left of the index."""
        path, rest = [], list(self._index[1:])
        while rest and is_branch(part):
            key = rest.pop(0)
            keys = list(part) if isinstance(part, Mapping) else list(range(-len(part), len(part)))
            if isinstance(key, (slice, list, np.ndarray)) or key not in keys:
                raise IndexError(
                    f"expected one of the items' keys, {keys}, after the index of time; found {shown(key)}"
                )
            path.append(key if isinstance(part, Mapping) else key % len(part))
            part = part[key]
        return part, tuple(path), tuple(rest)

    def _of_objects(self) -> Any:
        """Read the entries of infos, or of items that vary in length, one item at a time."""
        found = []
        for item in read_many(self._store, self._positions, self._spec._replace(finalized=False), None, False, True):
            part, _, axes = self._descended(item)
            found.append(_at(part, axes, self._index) if axes else part)
        chosen = object_array(found)[self._time]
        return chosen if isinstance(self._time, int) else chosen.tolist()


def _at(part: Any, axes: tuple[Any, ...], index: tuple[Any, ...]) -> Any:
    """The entries at `axes` of an array, or of each array in a structure. `index` is the user's, for the error."""
    if is_branch(part):
        return map_together(lambda leaves: _at(leaves[0], axes, index), [part])
    try:
        return np.asarray(part)[axes]
    except IndexError as error:
        raise IndexError(
            f"{shown(index)} indexes time and then the item ({error}); for several items, use a list"
        ) from None
