"""Keeping each env's info whole while Gymnasium's `SyncVectorEnv` or `AsyncVectorEnv` gathers them into one.

Gymnasium casts every env's value to the type of the first env's, so 0 and 0.5 would arrive as 0 and 0. And in same-step
mode it resets an env without copying its last observation, which that env may then overwrite. Both happen before a
wrapper sees anything, so for the time of one call the recorder stands in for the method that gathers.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, TypeVar

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from lookback.items import dtypes
from lookback.items.accessors import BUILTIN_TYPES
from lookback.items.values import as_numbers, copy_value

T = TypeVar("T")

_METHOD = "_add_info"


class Gathering:
    """The stand-in for one vector env.

    Attributes:
        finals: By env, the last observation that the newest call left in the info, and a copy that nobody else has.
    """

    def __init__(self) -> None:
        self.finals: dict[int, tuple[Any, Any]] = {}

    @staticmethod
    def of(env: Any) -> Gathering | None:
        """None for a vector env that gathers its infos in some other way."""
        return Gathering() if isinstance(env.unwrapped, (SyncVectorEnv, AsyncVectorEnv)) else None

    def during(self, env: Any, call: Callable[..., T], *args: Any) -> T:
        """Make a call that steps or resets this unwrapped env."""
        attributes = vars(env)
        self.finals = {}
        if _METHOD in attributes:  # A recorder around this one is already at it.
            return call(*args)
        try:
            attributes[_METHOD] = partial(self._add_info, env)
            result = call(*args)
            del attributes[_METHOD]
            return result
        except BaseException:  # An interrupt could come before the first line of a `finally`.
            attributes.pop(_METHOD, None)
            raise

    def _add_info(self, env: Any, gathered: dict[str, Any], info: dict[str, Any], index: int) -> dict[str, Any]:
        """Add the info of one env to those that have been gathered. Gymnasium calls it for each dict within, too."""
        if not info:
            return gathered
        if "final_obs" in info:
            last, spare = (copy_value(info["final_obs"], keep_objects=True) for _ in range(2))
            self.finals[index] = last, spare
            info = {**info, "final_obs": last, "final_info": _with_own_lists(info.get("final_info", {}))}
        for key, value in info.items() if gathered else ():
            array = gathered.get(key)
            if type(array) is np.ndarray and type(value) is not BUILTIN_TYPES.get(array.dtype):
                gathered[key] = _holding(array, value)
        return type(env)._add_info(env, gathered, info, index)  # type: ignore[no-any-return]


def _with_own_lists(info: dict[str, Any]) -> dict[str, Any]:
    """Gymnasium copies the arrays in an info as it gathers them, but not the lists, which a reset may empty."""
    dicts = {key: _with_own_lists(value) for key, value in info.items() if isinstance(value, dict)}
    return {**info, **dicts, **{key: copy(value) for key, value in info.items() if isinstance(value, list)}}


def _holding(array: Any, value: Any) -> Any:
    """The array of one entry, widened if its dtype would change this value."""
    if array.dtype.kind == "O" or getattr(value, "dtype", None) is array.dtype:
        return array
    numbers = as_numbers(value)
    if numbers is None or dtypes.holds(array.dtype, numbers, exact=True):
        return array
    return array.astype(dtypes.beside(array, numbers, exact=True))
