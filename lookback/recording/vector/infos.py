"""The infos of vector envs, which come as a dict of arrays with a mask `_key` beside each `key`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from lookback.episodes.fields import NO_INFO
from lookback.items.accessors import BUILTIN_TYPES
from lookback.items.values import Array, as_numbers, copy_value
from lookback.recording.settings import entry_of

FINAL_KEYS = ("final_obs", "_final_obs", "final_info", "_final_info")


class VectorInfo:
    """A copy of one step's infos, taken apart by env only when an episode is made of it."""

    __slots__ = ("_by_env", "_count", "_packed")

    def __init__(self, packed: Any, num_envs: int) -> None:
        self._packed, self._count = copy_value(packed, True), num_envs
        self._by_env: list[Any] | None = self._packed if isinstance(packed, list) else None

    def of(self, env: int) -> Any:
        if self._by_env is None:
            self._by_env, self._packed = _unpacked(self._packed, self._count), None
        return self._by_env[env] or NO_INFO

    def __deepcopy__(self, memo: dict[int, Any]) -> VectorInfo:
        return self  # Its values never change, and may be a simulator's handles.


def packed(info: Any, num_envs: int) -> Mapping[str, Any]:
    """Infos in the usual form, if a wrapper such as `DictInfoToList` has made a list of them."""
    if not isinstance(info, list):
        return info  # type: ignore[no-any-return]
    result: dict[str, Any] = {}
    for key in {key: None for one in info for key in one}:
        mask = result[f"_{key}"] = np.array([key in one for one in info])
        present = next(one[key] for one in info if key in one)
        values = [one.get(key, {} if isinstance(present, dict) else present) for one in info]
        nested = isinstance(present, dict) and key != "final_obs"
        result[key] = packed(values, len(mask)) if nested else values
    return result


def without_finals(info: Any) -> Any:
    if isinstance(info, list):
        return [without_finals(one) for one in info]
    return {key: value for key, value in info.items() if key not in FINAL_KEYS}


def _unpacked(info: Mapping[Any, Any], count: int) -> list[dict[Any, Any]]:
    by_env: list[dict[Any, Any]] = [{} for _ in range(count)]
    for key, values in info.items():
        if isinstance(key, str) and key[:1] == "_" and key[1:] in info and _is_mask(values):
            continue
        if isinstance(values, dict):
            values = _unpacked(values, count)
        elif isinstance(values, np.ndarray) and values.shape[:1] == (count,):
            if values.ndim > 1:
                values = [row.copy() for row in values]  # A view would keep every env's values alive.
            elif values.dtype in BUILTIN_TYPES:
                values = values.tolist()
        elif not (isinstance(values, (list, tuple)) and len(values) == count):
            values = [values] * count
        mask = info.get(f"_{key}")
        for env in np.flatnonzero(mask).tolist() if _is_mask(mask) else range(count):  # type: ignore[arg-type]
            by_env[env][key] = values[env]
    return by_env


def _is_mask(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == bool


def field_values(info: Mapping[str, Any], name: str, needed: Array) -> Any:
    """The entry `name` with a row per env. The envs in `needed` must have given it."""
    values, mask = entry_of(info, name), info.get(f"_{name}")
    if mask is not None and (missing := np.flatnonzero(needed & ~np.asarray(mask))).size:
        raise ValueError(f"info_fields: expected {name!r} in the info of every step, found none in env {missing[0]}")
    if isinstance(values, dict):
        return {key: field_values(values, key, needed) for key in values if not (key[:1] == "_" and key[1:] in values)}
    if isinstance(values, np.ndarray) and values.dtype == object:  # Gymnasium packs lists and np.bool_ as objects.
        present = values[needed.argmax()]
        values = [value if is_needed else present for value, is_needed in zip(values, needed, strict=True)]
    numbers = as_numbers(values)
    return values if numbers is None else numbers


def merged(mask: Array, chosen: Any, others: Any) -> Any:
    """The rows of `chosen` where the mask is true, and of `others` elsewhere."""
    if isinstance(chosen, dict):
        return {key: merged(mask, chosen[key], others[key]) for key in chosen}
    if isinstance(chosen, np.ndarray) and isinstance(others, np.ndarray) and chosen.shape == others.shape:
        return np.where(mask.reshape(-1, *[1] * (chosen.ndim - 1)), chosen, others)
    return [a if take else b for take, a, b in zip(mask, chosen, others, strict=True)]
