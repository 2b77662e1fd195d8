"""Keeping each env's info whole while Gymnasium's `SyncVectorEnv` or `AsyncVectorEnv` gathers them into one.

Gymnasium casts every env's value to the type of the first env's, so 0 and 0.5 would arrive as 0 and 0. And in same-step
mode it resets an env without copying its last observation, which that env may then overwrite. Both happen before a
wrapper sees anything, so for the time of one call the recorder stands in for the method that gathers.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import closing
from copy import copy
from functools import partial
from typing import Any, TypeVar

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from lookback.forking.incidental import ADD_INFO
from lookback.items import dtypes
from lookback.items.accessors import BUILTIN_TYPES
from lookback.items.structure import flatten, structure_of
from lookback.items.values import as_numbers, copy_value, equal

T = TypeVar("T")

_TRIAL_STEPS = 20


class Gatherer:
    """The stand-in for one vector env.

    Args:
        checks_infos: Whether to look for envs whose resets overwrite their last infos.

    Attributes:
        finals: By env, the last observation that the newest call left in the info, and a copy that nobody else has.
    """

    def __init__(self, checks_infos: bool) -> None:
        self.finals: dict[int, tuple[Any, Any]] = {}
        self._checks_infos = checks_infos
        self._suspects: list[int] = []  # The envs whose last info in the newest call looks like their next first one.
        self._reuses_info: dict[int, bool] = {}  # By env, what its trial has shown.

    @staticmethod
    def of(env: Any, uses_infos: bool) -> Gatherer | None:
        """The gatherer for a vector env; None if that gathers its infos in some other way."""
        if not isinstance(env.unwrapped, (SyncVectorEnv, AsyncVectorEnv)):
            return None
        return Gatherer(uses_infos and isinstance(env.unwrapped, AsyncVectorEnv))

    def check_finals(self, env: Any, first: Any, info: Mapping[str, Any]) -> None:
        """Refuse the ends in the newest call of this env, if its `info` does not have the true ones.

        Args:
            first: The observations that came with the info.
        """
        inner = env.unwrapped
        for index in self._suspects:
            if index not in self._reuses_info:
                self._reuses_info[index] = _reset_changes_info(inner.env_fns[index])
            if self._reuses_info[index]:
                raise ValueError(
                    f"env {index}: final_info is the next episode's first info, because the env reuses its info, and "
                    "the true last one is lost; make the env return a copy, or use next-step autoreset"
                )
        if env is inner or "final_obs" not in info:
            return
        untouched = [index for index, own in self.finals.items() if _is_untouched(info["final_obs"][index], own)]
        own = inner._observations if isinstance(inner, SyncVectorEnv) else inner.observations
        if untouched and not equal(_rows_of(first, untouched), _rows_of(own, untouched)):
            raise ValueError(
                f"env {untouched[0]}: a wrapper around {type(inner).__name__} changes the observations, but not the "
                "final_obs in the info; wrap the single envs in its place, or use next-step autoreset"
            )

    def during(self, env: Any, call: Callable[..., T], *args: Any) -> T:
        """Make a call that steps or resets this unwrapped env."""
        attributes = vars(env)
        self.finals, self._suspects = {}, []
        if ADD_INFO in attributes:  # A recorder around this one is already at it.
            return call(*args)
        try:
            attributes[ADD_INFO] = partial(self._add_info, env)
            result = call(*args)
            del attributes[ADD_INFO]
            return result
        except BaseException:  # An interrupt could come before the first line of a `finally`.
            attributes.pop(ADD_INFO, None)
            raise

    def _add_info(self, env: Any, gathered: dict[str, Any], info: dict[str, Any], index: int) -> dict[str, Any]:
        """Add the info of one env to those that have been gathered. Gymnasium calls it for each dict within, too."""
        if not info:
            return gathered
        if "final_obs" in info:
            last, spare = (copy_value(info["final_obs"], keep_objects=True) for _ in range(2))
            self.finals[index] = last, spare
            if self._checks_infos and _has_same_entry(info.get("final_info", {}), info):
                self._suspects.append(index)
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


def _is_untouched(found: Any, gathered: tuple[Any, Any]) -> bool:
    """Whether no wrapper has seen to a last observation. One that has puts another object in its place."""
    return found is gathered[0] and not np.isscalar(found) and equal(found, gathered[1])


def _rows_of(batch: Any, rows: list[int]) -> list[Any]:
    """Some rows of each leaf of a batch that is an array."""
    arrays = map(as_numbers, flatten(structure_of(batch, None), batch, ""))
    return [array[rows] for array in arrays if array is not None and array.ndim]


def _has_same_entry(last: Mapping[Any, Any], first: Mapping[Any, Any]) -> bool:
    """Whether an env's last info looks like its next first one, in whole or in an entry that a reset could change."""
    shared = [key for key in last if key in first]
    is_same = bool(shared) and all(equal(last[key], first[key]) for key in shared)
    return is_same or any(last[key] is first[key] and not np.isscalar(last[key]) for key in shared)


def _reset_changes_info(make: Callable[[], Any]) -> bool:
    """Whether a reset writes to the info of the step before it. The workers are out of reach, so it tries a new env."""
    with closing(make()) as env:
        env.reset(seed=0)
        for _ in range(_TRIAL_STEPS):
            _, _, terminated, truncated, info = env.step(env.action_space.sample())
            if terminated or truncated:
                break
        before = copy_value(info, keep_objects=True)
        env.reset()
        return not equal(copy_value(info, keep_objects=True), before)
