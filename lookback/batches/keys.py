"""The keys of a batch: which a source has, and the values of one at some rows."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from lookback.arguments import shown
from lookback.batches.source import Source
from lookback.batches.windows import padded
from lookback.items.columns import FACTS
from lookback.items.values import Array, as_numbers
from lookback.storage.store import Blanks

_FLOAT32 = np.dtype(np.float32)


def key_list(keys: Any, name: str) -> tuple[Any, ...]:
    """An argument that lists keys."""
    is_list = isinstance(keys, Iterable) and not isinstance(keys, (str, bytes, Mapping))
    listed = tuple(keys) if is_list else ()
    if not is_list or not all(isinstance(key, Hashable) for key in listed):
        raise TypeError(f"{name}: expected a list of field names, such as ['cost'], found {shown(keys)}")
    return listed


def check_keys(
    source: Source, keys: Iterable[Any], further: tuple[str, ...], name: str, error: type[Exception] = ValueError
) -> None:
    """Refuse a key that is no field or fact of the source, and none of these further ones."""
    for key in keys:
        if key not in source.stores and key not in FACTS and key not in further:
            known = list(dict.fromkeys([*source.stores, *[own for own in further if own == "next_obs"], *FACTS]))
            raise error(f"{name}: expected any of {known}, found {key!r}")


def data_keys(source: Source, keys: Iterable[Any]) -> list[Any]:
    """Those of these keys that are read from the source. The others come whether they are listed or not."""
    return [key for key in keys if key in source.stores or key in FACTS or key == "next_obs"]


def values_at(source: Source, key: Any, rows: Array, blanks: Blanks = None) -> Any:
    """A field or a fact as a batch has it, with padding at `blanks`."""
    store = source.stores.get(key)
    if store is not None:
        values = store.gather(rows) if blanks is None else padded(store, rows, blanks)
        return as_rewards(values) if key == "reward" else values
    values = source.fact(key, rows)
    if blanks is not None:
        values.put(blanks, -1 if key == "step_id" else 0)
    return values


def as_rewards(values: Any) -> Array:
    """Stored rewards as a batch has them."""
    is_array = type(values) is np.ndarray
    if is_array and values.dtype is _FLOAT32:
        return values  # type: ignore[no-any-return]
    numbers = values if is_array and not values.size else as_numbers(values)
    if numbers is None:
        raise TypeError(f"rewards: expected numbers, found {shown(values)}")
    return np.asarray(numbers, _FLOAT32)
