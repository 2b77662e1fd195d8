"""One column, in whatever form its library has, as a store."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from lookback.buffers.store import FieldSpec, extended
from lookback.items.layout import layout_before_items, split_batch
from lookback.items.spaces import Space, subspace, varies
from lookback.items.structure import is_branch
from lookback.items.values import NUMERIC_KINDS, as_numbers, check_depth
from lookback.storage.arrays import ArrayStore
from lookback.storage.objects import ObjectList


def store_from(column: Any, space: Space | None, name: str) -> ArrayStore:
    """The rows of a column, which may be nested. The store may share the column's memory."""
    layout, leaves = split_batch(_as_batch(column, space, name), space, name)
    if not leaves:
        raise ValueError(f"{name}: expected a column with a value for each step, found nothing in it")
    return ArrayStore(layout, leaves, len(leaves[0]), shared=True)


def as_scalars(store: ArrayStore) -> ArrayStore:
    """A column of shape (N, 1) as one of shape (N,). Any other stays as it is."""
    if store.layout.is_array and store.layout.leaves[0].shape == (1,):
        return store_from(store.leaves()[0][:, 0], None, "")
    return store


def _as_batch(column: Any, space: Space | None, name: str, depth: int = 0) -> Any:
    """A structure of arrays. Dicts, tuples and HDF5 groups nest, and so do rows that are dicts or tuples."""

    def nested(key: Any, part: Any) -> Any:
        check_depth(depth + 1)
        return _as_batch(part, subspace(space, key), f"{name}[{key!r}]", depth + 1)

    if isinstance(column, Mapping):
        return {key: nested(key, part) for key, part in column.items()}
    if isinstance(column, tuple) and all(hasattr(part, "__len__") and not isinstance(part, str) for part in column):
        parts = [nested(place, part) for place, part in enumerate(column)]
        return type(column)(*parts) if hasattr(column, "_fields") else tuple(parts)
    values = _read(column, name)
    if isinstance(values, np.ndarray) and values.dtype.kind == "S" and values.ndim == 1:
        return np.char.decode(values)
    is_listed = isinstance(values, (list, tuple, range)) or (
        isinstance(values, np.ndarray) and values.dtype.kind == "O"
    )
    return _from_items(list(values), space, name) if is_listed else values


def _read(column: Any, name: str) -> Any:
    """An array or a list from a column of pyarrow, pandas, polars or h5py."""
    if hasattr(column, "null_count") and hasattr(column, "to_pylist"):
        return _from_arrow(column, name)
    if hasattr(column, "to_numpy"):
        return np.asarray(column.to_numpy())
    if hasattr(column, "asstr"):
        is_text = (column.dtype.metadata or {}).get("vlen") in (str, bytes)
        return (column.asstr() if is_text else column)[()]
    return column


def _from_arrow(column: Any, name: str, depth: int = 0) -> Any:
    check_depth(depth)
    array = column.combine_chunks() if hasattr(column, "combine_chunks") else column
    if array.null_count:
        raise ValueError(f"{name}: expected a value in each row, found {array.null_count} that are missing")
    if hasattr(array, "to_numpy_ndarray"):
        return array.to_numpy_ndarray()
    if hasattr(array, "field"):
        parts = zip(array.type, array.flatten(), strict=True)
        return {field.name: _from_arrow(part, name, depth + 1) for field, part in parts}
    if hasattr(array, "value_lengths") and len(sizes := array.value_lengths().unique()) == 1:
        flat = _from_arrow(array.flatten(), name, depth + 1)
        if isinstance(flat, np.ndarray) and flat.dtype.kind in NUMERIC_KINDS:
            return flat.reshape(len(array), sizes[0].as_py(), *flat.shape[1:])
    return array.to_numpy(zero_copy_only=False)


def _from_items(items: list[Any], space: Space | None, name: str, depth: int = 0) -> Any:
    """The batch of a list of items."""
    check_depth(depth)
    if not items:
        layout = layout_before_items(space)
        return layout.build(layout.allocate(0))
    if not varies(space) and not is_branch(items[0]):
        numbers = as_numbers(items)
        if numbers is not None:
            return numbers
        if isinstance(items[0], np.ndarray) and items[0].dtype.kind == "O":  # Lists within lists, from pandas.
            rows = [_from_items(list(item), None, name, depth + 1) for item in items]
            return _from_items(rows, space, name) if not any(map(_holds_objects, rows)) else np.array(items, object)
    for row, item in enumerate(items):
        if item is None and not varies(space):
            raise ValueError(f"{name}: expected a value in each row, found none in row {row}")
    store: Any = extended(ObjectList([], 0), items, FieldSpec(name, space, True))
    return store.layout.build(store.leaves())


def _holds_objects(batch: Any) -> bool:
    return not isinstance(batch, np.ndarray) or batch.dtype.kind == "O"
