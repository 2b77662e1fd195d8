"""Building the store of a field of packed episodes from a value for each step."""

from __future__ import annotations

from typing import Any

from lookback.episodes.fields import field_name, fitted_column, space_of_column
from lookback.items.values import Array
from lookback.packed.flat.values import store_from
from lookback.packed.steps import PackedSteps
from lookback.storage.arrays import ArrayStore
from lookback.storage.store import Store


def column_from(steps: PackedSteps, key: str, column: Any) -> Store:
    """The store of the reward or an extra, with a copy of a user's column."""
    old = steps.columns[key].layout if key in steps.columns else None
    given = store_from(column, space_of_column(column, old), field_name(key))
    given = fitted_column(key, given, len(steps.stored), old)
    return with_values(steps, key, given.part(0, given.size), steps.own_rows())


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
