"""One column, in whatever form its library has, as a store."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from lookback.buffers.store import FieldSpec, extended
from lookback.items.layout import layout_before_items, split_batch
from lookback.items.spaces import Space, subspace, varies
from lookback.items.structure import is_branch
from lookback.items.values import NUMERIC_KINDS, as_numbers, check_depth, object_array
from lookback.storage.arrays import ArrayStore
from lookback.storage.objects import ObjectList
from lookback.text import printable

_IMAGE_KEYS = {"bytes", "path"}  # Hugging Face keeps an image as a dict of these.


class CellError(ValueError):
    """One value of a column is wrong. The message has `{row}` where its place is to be named."""

    def __init__(self, template: str, row: int) -> None:
        super().__init__(template, row)
        self.template = template
        self.row = row

    def __str__(self) -> str:
        return self.at(f"row {self.row}")

    def at(self, place: str) -> str:
        before, _, after = self.template.rpartition("{row}")
        return printable(before + place + after)


@contextmanager
def rows_from(start: int) -> Iterator[None]:
    """Within it a block is read that starts at this row of its column. A `CellError` then names the column's row."""
    try:
        yield
    except CellError as error:
        raise CellError(error.template, error.row + start) from error.__cause__


def quoted(cell: Any) -> str:
    """A cell as an error shows it."""
    return reprlib.repr(cell.item() if isinstance(cell, np.generic) else cell)


def missing(name: str, row: int) -> CellError:
    return CellError(f"{name}: expected a value in each row, found none in {{row}}", row)


def store_from(column: Any, space: Space | None, name: str) -> ArrayStore:
    """The rows of a column, which may be nested. The store may share the column's memory."""
    layout, leaves = split_batch(_as_batch(column, space, name), space, name)
    if not leaves:
        raise NoValues(f"{name}: expected a column with a value for each step, found nothing in it")
    return ArrayStore(layout, leaves, len(leaves[0]), shared=True)


class NoValues(ValueError):
    """A column has nothing in it, as when each row is an empty dict."""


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
    if isinstance(values, dict):
        return {key: nested(key, part) for key, part in values.items()}
    if isinstance(values, np.ndarray) and values.dtype.kind in "SUT" and values.ndim == 1:
        return object_array(values.tolist())
    is_listed = isinstance(values, (list, tuple, range)) or (
        isinstance(values, np.ndarray) and values.dtype.kind == "O"
    )
    return _from_items(list(values), space, name) if is_listed else values


def _read(column: Any, name: str) -> Any:
    """An array or a list from a column of pyarrow, pandas, polars or h5py."""
    if hasattr(column, "null_count") and hasattr(column, "to_pylist"):
        return _from_arrow(column, name)
    if hasattr(column, "isna") and not isinstance(column.dtype, np.dtype):  # Of pandas, with a mask of what is missing.
        return column.astype(object).where(~column.isna(), None).to_numpy()
    if hasattr(column, "has_nulls") and column.has_nulls():  # Of polars.
        return column.to_list()
    if hasattr(column, "to_numpy"):
        return np.asarray(column.to_numpy())
    if hasattr(column, "asstr"):
        is_text = (column.dtype.metadata or {}).get("vlen") in (str, bytes)
        return (column.asstr() if is_text else column)[()]
    return column


def _from_arrow(column: Any, name: str, depth: int = 0) -> Any:
    check_depth(depth)
    array = column.combine_chunks() if hasattr(column, "combine_chunks") else column
    if array.null_count or hasattr(array, "dictionary"):
        return array.to_pylist()
    if hasattr(array, "to_numpy_ndarray"):
        return array.to_numpy_ndarray()
    array = getattr(array, "storage", array)
    if hasattr(array, "field"):
        parts = dict(zip([field.name for field in array.type], array.flatten(), strict=True))
        if parts.keys() == _IMAGE_KEYS:
            return _from_arrow(parts["bytes"], name, depth + 1)
        return {key: _from_arrow(part, name, depth + 1) for key, part in parts.items()}
    if hasattr(array, "value_lengths"):
        sizes, flat = array.value_lengths().to_numpy(), _from_arrow(array.flatten(), name, depth + 1)
        if not isinstance(flat, np.ndarray) or flat.dtype.kind not in NUMERIC_KINDS:
            return array.to_pylist()
        if len(sizes) and (sizes == sizes[0]).all():
            return flat.reshape(len(array), sizes[0], *flat.shape[1:])
        return object_array(np.split(flat, sizes.cumsum())[:-1])
    return array.to_numpy(zero_copy_only=False)


def _from_items(items: list[Any], space: Space | None, name: str, depth: int = 0) -> Any:
    """The batch of a list of items."""
    check_depth(depth)
    if not items:
        layout = layout_before_items(space)
        return layout.build(layout.allocate(0))
    if isinstance(items[0], dict) and items[0].keys() == _IMAGE_KEYS:
        items = [item and item["bytes"] for item in items]
    if not varies(space) and all(item is None or isinstance(item, (str, bytes)) for item in items):
        return object_array(items)
    if not varies(space) and not is_branch(items[0]):
        numbers = as_numbers(items)
        if numbers is not None:
            return numbers
        if isinstance(items[0], np.ndarray) and items[0].dtype.kind == "O":  # Lists within lists, from pandas.
            rows = [_from_items(list(item), None, name, depth + 1) for item in items]
            return _from_items(rows, space, name) if not any(map(_holds_objects, rows)) else np.array(items, object)
    for row, item in enumerate(items):
        if not varies(space) and (item is None or (type(item) is list and any(entry is None for entry in item))):
            raise missing(name, row)
    store: Any = extended(ObjectList([], 0), items, FieldSpec(name, space, True))
    return store.layout.build(store.leaves())


def _holds_objects(batch: Any) -> bool:
    return not isinstance(batch, np.ndarray) or batch.dtype.kind == "O"
