"""Where the episodes in flat columns end, and how."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from lookback.batches.columns import blocks_of
from lookback.items.values import Array, equal
from lookback.packed.flat.values import as_scalars
from lookback.storage.arrays import ArrayStore


def flags_of(stores: Mapping[str, ArrayStore], names: Mapping[str, str]) -> tuple[Array, Array]:
    """Whether each row terminated, and whether it was truncated."""
    terminated, truncated = (_flags(stores, names, name) for name in ("terminated", "truncated"))
    if "done" not in stores:
        return terminated, truncated
    done = _flags(stores, names, "done")
    if len(at_odds := np.flatnonzero((terminated | truncated) & ~done)):
        ours = "terminated" if terminated[at_odds[0]] else "truncated"
        raise ValueError(
            f"{names[ours]!r} says that an episode ends in row {at_odds[0]}, and {names['done']!r} that it does not; "
            f"say which to leave out, with names={{{ours!r}: None}} or names={{'done': None}}"
        )
    if "terminated" not in stores:
        terminated = ~truncated
    return done & terminated, done & (truncated | ~terminated)


def ends_of(stores: Mapping[str, ArrayStore], names: Mapping[str, str], has_flag: Array) -> Array:
    """The last row of each episode."""
    is_end = has_flag.copy()
    is_end[-1:] = True
    is_end[:-1] |= _flags(stores, names, "first")[1:]
    if "t" in stores:
        t = times_of(stores["t"], names["t"])
        is_end[:-1] |= t[1:] <= t[:-1]
    if "episode" in stores:
        _mark_differences(is_end, stores["episode"].leaves(), stores["episode"])
    if "next_obs" in stores:
        obs, next_obs = stores["obs"], stores["next_obs"]
        _mark_differences(is_end, obs.layout.aligned(next_obs.layout, next_obs.leaves(), names["next_obs"]), obs)
    return is_end.nonzero()[0]


def times_of(store: ArrayStore, name: str) -> Array:
    t = _numbers(store, name, "whole numbers")
    is_right = t >= 0 if t.dtype.kind != "f" else (t >= 0) & (t == np.floor(t)) & np.isfinite(t)
    if not is_right.all():
        raise ValueError(
            f"{name}: expected each step's number within its episode, found {t[is_right.argmin()]} in row "
            f"{is_right.argmin()}; if it means something else, pass names={{'t': None}}"
        )
    return t.astype(np.int64, copy=False)


def _flags(stores: Mapping[str, ArrayStore], names: Mapping[str, str], name: str) -> Array:
    if name not in stores:
        return np.zeros(stores["obs"].size, bool)
    values = _numbers(stores[name], names[name], "flags")
    flags = values.astype(bool, copy=False)
    if flags is not values and len(odd := np.flatnonzero(flags != values)):
        raise ValueError(f"{names[name]}: expected flags, 0 or 1, found {values[odd[0]]} in row {odd[0]}")
    return flags


def _numbers(store: ArrayStore, name: str, what: str) -> Array:
    store = as_scalars(store)
    if not store.layout.is_array or store.layout.is_vector:
        found = f"values such as {store.item(0)!r}" if store.layout.has_objects else store.layout
        raise ValueError(f"{name}: expected {what}, one in each row, found {found}")
    return store.leaves()[0]


def _mark_differences(is_end: Array, leaves: list[Array], store: ArrayStore) -> None:
    """Mark each row whose leaves are not those of the store's next row. NaN equals NaN."""
    for part in blocks_of(range(store.size - 1), store.layout.leaves):
        for leaf, later in zip(leaves, store.view(slice(part.start + 1, part.stop + 1)), strict=True):
            is_end[part.start + _differing_rows(leaf[part.start : part.stop], later)] = True


def _differing_rows(first: Array, second: Array) -> Array:
    if "O" in (first.dtype.kind, second.dtype.kind):
        return np.flatnonzero([not equal(a, b) for a, b in zip(first, second, strict=True)])
    if first.dtype.kind == second.dtype.kind == "f" and first.dtype != second.dtype:  # One was saved less precisely.
        coarse = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
        with np.errstate(over="ignore"):
            first, second = first.astype(coarse, copy=False), second.astype(coarse, copy=False)
    flat, other = first.reshape(-1), second.reshape(-1)
    places = (flat != other).nonzero()[0]
    places = places[(flat[places] == flat[places]) | (other[places] == other[places])]
    return places // max(first[0].size, 1)  # type: ignore[no-any-return]
