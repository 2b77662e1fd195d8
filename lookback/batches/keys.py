"""The keys of a batch: which a source has, and the values of one at some rows."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from lookback.arguments import shown
from lookback.batches.source import Source
from lookback.batches.windows import padded
from lookback.items.columns import FACTS, column_keys, completions
from lookback.items.labels import LABELS
from lookback.items.layout import Layout
from lookback.items.paths import Part, is_path, part_named, paths_near, starts_with_key
from lookback.items.steps import field_of
from lookback.items.structure import Path
from lookback.items.values import Array, as_numbers
from lookback.storage.derived import part_of
from lookback.storage.store import Blanks, Store
from lookback.text import printable

_FLOAT32 = np.dtype(np.float32)


def key_list(keys: Any, name: str) -> tuple[Any, ...]:
    """An argument that lists keys."""
    is_list = isinstance(keys, Iterable) and not isinstance(keys, (str, bytes, Mapping))
    listed = tuple(keys) if is_list else ()
    if not is_list or not all(isinstance(key, Hashable) for key in listed):
        raise TypeError(f"{name}: expected a list of field names, such as ['cost'], found {shown(keys)}")
    return listed


def store_at(source: Source, key: Any) -> Store | None:
    """The store that a key is read from, if it is no fact."""
    return source.stores.get(field_of(key))


def part_in(source: Source, name: Any) -> Part:
    """What a key or a path stands for in this source."""
    return part_named(name, partial(layout_in, source)) if is_path(name) else Part(name)


def store_named(source: Source, name: Any) -> Store | None:
    """The store of just what a key or a path stands for, if it is no fact."""
    key, path = part_in(source, name)
    store = store_at(source, key)
    return None if store is None else part_of(store, path)


def check_keys(
    source: Source, keys: Iterable[Any], further: tuple[str, ...], name: str, error: type[Exception] = ValueError
) -> None:
    """Refuse a key that is no field, part of one or fact of the source, and none of these further ones."""
    for given in keys:
        key = given if given in source.stores else part_in(source, given).key
        if key not in source.stores and key not in FACTS and key not in further:
            known = list(dict.fromkeys([*source.stores, *[own for own in further if own == "next_obs"], *FACTS]))
            if key != "next_obs":
                known = paths_near(given, partial(layout_in, source)) or known
            hint = "; a replay buffer keeps no labels" if is_label(given) and LABELS not in source.stores else ""
            if is_label(given) and LABELS in source.stores and not source.stores[LABELS].layout.leaves:
                known, hint = [], "; these episodes have no labels"
            paths = completions(column_keys(source.stores), partial(layout_in, source))
            for path in [path for path in paths if path.endswith(f".{given}")][:1]:
                hint = f"; for a part of a field, write its path, as in {path!r}"
            raise error(printable(f"{name}: expected any of {known}, found {given!r}{hint}"))


def data_keys(source: Source, keys: Iterable[Any]) -> list[Any]:
    """The keys in a batch of those of these names that are read from the source. The others come in any case."""
    found = [name if name in source.stores else part_in(source, name).key for name in keys]
    return [key for key in found if key in source.stores or key in FACTS or key == "next_obs"]


def is_label(name: Any) -> bool:
    """Whether a name asks for labels, unless a field has it."""
    return starts_with_key(name, LABELS)


def parted(source: Source, names: Iterable[Any], others: Iterable[Any] = ()) -> dict[Any, tuple[Path, ...]]:
    """By key, the paths of all these names, for the keys of which they or the `others` name a part."""
    parts = [part_in(source, name) for name in names]
    keys = {part.key for part in (*parts, *(part_in(source, name) for name in others)) if part.path}
    return {key: tuple(part.path for part in parts if part.key == key) for key, _ in parts if key in keys}


def layout_in(source: Source, key: Any) -> Layout | None:
    """The layout of the field that a key is read from, if the source has one."""
    store = store_at(source, key)
    return None if store is None else store.layout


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
