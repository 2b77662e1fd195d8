"""Building the store of a field of packed episodes from a value for each step."""

from __future__ import annotations

from typing import Any

import numpy as np

from lookback.episodes.fields import field_name
from lookback.items.spaces import Ragged
from lookback.items.steps import check_extra_names
from lookback.items.values import Array, as_numbers
from lookback.packed.flat.values import as_scalars, store_from
from lookback.packed.steps import PackedSteps
from lookback.storage.arrays import ArrayStore
from lookback.storage.store import Store


def column_from(steps: PackedSteps, key: str, column: Any) -> Store:
    """The store of the reward or an extra, with a copy of a user's column."""
    if key in ("obs", "action", "next_obs"):
        raise ValueError(f"expected the reward or an extra to set, found {key!r}; change that in each batch instead")
    if key != "reward":
        check_extra_names([key])
    name, old = field_name(key), steps.columns.get(key)
    is_ragged = old.layout.is_ragged if old is not None else _has_several_lengths(column)
    given = store_from(column, Ragged() if is_ragged else None, name)
    if given.size != len(steps.stored):
        raise ValueError(f"{name}: expected {len(steps.stored)} rows, one for each step, found {given.size}")
    if key == "reward" and not given.layout.is_array:
        raise TypeError(f"{name}: expected numbers, found {given.layout}")
    if old is not None and old.layout.is_array and not old.layout.is_vector:
        given = as_scalars(given)
    return with_values(steps, key, given.part(0, given.size), steps.own_rows())


def _has_several_lengths(column: Any) -> bool:
    """Whether a column has an array for each step, and their first lengths differ."""
    if not isinstance(column, list) and not (isinstance(column, np.ndarray) and column.dtype.hasobject):
        return False
    shapes = {getattr(as_numbers(item), "shape", ()) for item in column}
    return len(shapes) > 1 and () not in shapes


def with_values(steps: PackedSteps, key: Any, values: ArrayStore, rows: Array) -> Store:
    """The store of a field with these values, which it may keep, at these rows. A new field is zero elsewhere."""
    old = steps.columns.get(key)
    if old is None or not old.size:
        if values.size == steps.size:
            return values
        old = ArrayStore.zeros(values.layout, steps.size)
    if not values.size:
        return old
    leaves = old.layout.aligned(values.layout, values.leaves(), field_name(key))
    result = ArrayStore(old.layout, old.view(slice(old.size)), old.size, shared=True).writable(leaves)
    result.put(rows, leaves)
    return result
