"""The infos of vector envs, which come as a dict of arrays with a mask `_key` beside each `key`."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from lookback.episodes.fields import NO_INFO
from lookback.items.accessors import BUILTIN_TYPES

FINAL_KEYS = ("final_obs", "_final_obs", "final_info", "_final_info")


class VectorInfo:
    """One step's infos, packed or as a list, which nobody else may change. They are taken apart only when needed."""

    __slots__ = ("_by_env", "_count", "_packed")

    def __init__(self, packed: Any, num_envs: int) -> None:
        self._packed = packed
        self._count = num_envs
        self._by_env: list[Any] | None = self._packed if isinstance(packed, list) else None

    def of(self, env: int) -> Any:
        """One env's info, as an episode stores it."""
        if self._by_env is None:
            self._by_env = _unpacked(self._packed, self._count)
            self._packed = None
        info = self._by_env[env]
        return NO_INFO if type(info) is dict and not info else info

    def __deepcopy__(self, memo: dict[int, Any]) -> VectorInfo:
        return self  # Its values never change, and may be a simulator's handles.


def packed(info: Any) -> Mapping[str, Any]:
    """Infos in the usual form, if a wrapper such as `DictInfoToList` has made a list of them."""
    if not isinstance(info, list):
        return info  # type: ignore[no-any-return]
    result: dict[str, Any] = {}
    for key in {key: None for one in info for key in one}:
        result[f"_{key}"] = np.array([key in one for one in info])
        present = next(one[key] for one in info if key in one)
        values = [one.get(key, {} if isinstance(present, dict) else present) for one in info]
        nested = isinstance(present, dict) and key != "final_obs"
        result[key] = packed(values) if nested else values
    return result


def without(info: Any, keys: Container[Any]) -> Any:
    """Infos, packed or as a list, less these entries."""
    if isinstance(info, list):
        return [without(one, keys) for one in info]
    return {key: value for key, value in info.items() if key not in keys}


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
