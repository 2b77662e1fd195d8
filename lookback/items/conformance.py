"""Giving a value its space's structure: `(0.0, 0.5)` in a Box is one array, and `[0, 5]` in a Tuple is a tuple.

Only what has the shape of its space is changed, whatever the bounds. Anything else stays as it came.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from lookback.items import dtypes
from lookback.items.ragged import has_first_axis, ragged_item
from lookback.items.spaces import Ragged, Space, blank, varies
from lookback.items.values import as_numbers, object_array


def conformed(value: Any, space: Space | None, is_batch: bool = False, name: str = "item") -> Any:
    """An item, or a batch with its rows first, in the structure of the space. `name` is what an error calls it."""
    if isinstance(space, Ragged) and value is not None:  # None is its blank item.
        if is_batch and has_first_axis(value):
            return object_array(ragged_item(item, name) for item in value)
        return ragged_item(value, name)
    if isinstance(space, spaces.Sequence) and space.stack and space.feature_space.shape is not None:
        if is_batch and has_first_axis(value):
            return object_array(_stacked(item, space.feature_space) for item in value)
        return _stacked(value, space.feature_space)
    if space is None or varies(space):
        return value
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping):
            return value
        return {key: conformed(entry, space.spaces.get(key), is_batch, name) for key, entry in value.items()}
    if isinstance(space, spaces.Tuple):
        return _as_tuple(value, space, is_batch, name)
    if isinstance(value, tuple) and _has_shape(array := as_numbers(list(value)), space, is_batch):
        return array
    return value


def _stacked(item: Any, feature: Space) -> Any:
    """An item of a Sequence with `stack=True` as an array, if it is a list or a tuple of the sequence's features."""
    if not isinstance(item, (list, tuple)):
        return item
    if not item:
        return blank(feature)[None][:0]
    array: Any = as_numbers(list(item))
    if not _has_shape(array, feature, True):
        return item
    dtype = np.dtype(feature.dtype)
    return array.astype(dtype) if dtype.kind == "f" and dtypes.holds(dtype, array) else array


def _as_tuple(value: Any, space: spaces.Tuple, is_batch: bool, name: str) -> Any:
    entries = value if isinstance(value, tuple) else _entries_of(value, is_batch)
    if entries is None or len(entries) != len(space.spaces):
        return value
    parts = [conformed(entry, part, is_batch, name) for entry, part in zip(entries, space.spaces, strict=True)]
    if hasattr(value, "_fields"):
        return type(value)(*parts)
    return tuple(parts) if isinstance(value, tuple) or _fits(tuple(parts), space, is_batch) else value


def _entries_of(value: Any, is_batch: bool) -> list[Any] | None:
    """What a list or an array would hold as a tuple. In a batch, the tuple's axis is the second."""
    if not isinstance(value, list):
        numbers = as_numbers(value)
        value = value if numbers is None else numbers
        if getattr(value, "ndim", 0) <= is_batch:
            return None
        return list(value.swapaxes(0, 1) if is_batch else value)
    if not is_batch:
        return value
    rows = [row if isinstance(row, tuple) else _entries_of(row, False) for row in value]
    if any(row is None or len(row) != len(rows[0] or ()) for row in rows):
        return None
    return [list(column) for column in zip(*rows, strict=True)]


def _fits(value: Any, space: Space, is_batch: bool) -> bool:
    """Whether a value has the structure and the shapes of the space."""
    if isinstance(space, spaces.Dict):
        has_keys = isinstance(value, Mapping) and value.keys() == space.spaces.keys()
        return has_keys and all(_fits(value[key], part, is_batch) for key, part in space.spaces.items())
    if isinstance(space, spaces.Tuple):
        has_length = isinstance(value, tuple) and len(value) == len(space.spaces)
        return has_length and all(_fits(entry, part, is_batch) for entry, part in zip(value, space.spaces, strict=True))
    return varies(space) or space.shape is None or _has_shape(as_numbers(value), space, is_batch)


def _has_shape(array: Any, space: Space, is_batch: bool) -> bool:
    return array is not None and array.ndim >= is_batch and array.shape[int(is_batch) :] == space.shape
