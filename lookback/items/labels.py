"""Labels: the entries of episodes' `custom_data`, as columns with a row per episode."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lookback.arguments import check_row_order, shown
from lookback.items.accessors import BUILTIN_TYPES
from lookback.items.values import Array, as_numbers, copy_value, numbers_in, object_array

LABELS = "labels"  # The key under which batches and tables have labels.


def column_of(values: list[Any]) -> Array:
    """The column of one label, from each episode's value or None. It holds objects unless all are numbers alike."""
    is_numeric = all(isinstance(value, (int, float, complex, np.generic, np.ndarray, list)) for value in values)
    numbers = as_numbers(values) if is_numeric else None
    return object_array(values) if numbers is None else numbers


def values_in(column: Any, count: int, name: str, each: str) -> list[Any]:
    """A copy of one value for each of so many episodes, from a column. One number or string serves all.

    Args:
        each: What there must be a row for, as an error calls it.
    """
    check_row_order(column, name)
    is_listed = isinstance(column, (list, tuple))
    numbers = None if is_listed else numbers_in(column)
    if isinstance(column, str) or column is None or (numbers is not None and not numbers.ndim):
        return [own_value(column)] * count
    if isinstance(column, Mapping) or not hasattr(column, "__len__"):
        raise TypeError(f"{name}: expected a number, a string or a row for each {each}; found {shown(column)}")
    if len(column) != count:
        raise ValueError(f"{name}: expected {count} rows, one for each {each}, found {len(column)}")
    return list(map(own_value, column if numbers is None else numbers))


def own_value(value: Any) -> Any:
    """A copy of a label. A single number or text becomes Python's own, unless that would change its precision."""
    value = copy_value(value)
    if isinstance(value, (np.ndarray, np.generic)) and not value.ndim:
        return value.item() if value.dtype in BUILTIN_TYPES or value.dtype.kind in "UO" else np.asarray(value)[()]
    return value


def label_names(custom_data: Sequence[Mapping[Any, Any]]) -> list[Any]:
    """The labels that any of these episodes has, in the order in which they first occur."""
    return list({name: None for own in custom_data for name in own})


def table_columns(custom_data: Sequence[Mapping[Any, Any]]) -> dict[str, Array]:
    """The labels of these episodes that are numbers or text, as columns of a table."""
    table = {}
    for name in label_names(custom_data):
        values = [own.get(name) for own in custom_data]
        if all(map(fits_a_cell, values)):
            table[f"{LABELS}.{name}"] = column_of(values)
    return table


def fits_a_cell(value: Any) -> bool:
    """Whether a value is a number, a text or None, so that a flat table can hold it."""
    return value is None or isinstance(value, (int, float, str, np.number, np.bool_))
