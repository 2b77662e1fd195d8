"""Resets of only some envs: how a caller asks for one, and whether the env has really left the others alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from lookback.arguments import shown
from lookback.items.values import Array, as_numbers

_COUNTERS = ("episode_length_buf", "elapsed_steps")  # Of Isaac Lab and mjlab, and of ManiSkill.


class Request(NamedTuple):
    """The envs that a call of `reset` names.

    Attributes:
        name: The argument or option that names them; None if it is a reset of all.
    """

    mask: Array
    name: str | None

    @staticmethod
    def of(num_envs: int, options: Mapping[str, Any] | None, env_ids: Any) -> Request:
        """Read it before the env does, since Gymnasium pops `reset_mask` from the options."""
        given = {name: (options or {}).get(name) for name in ("reset_mask", "env_idx")} | {"env_ids": env_ids}
        named = [name for name, value in given.items() if value is not None]
        if len(named) > 1:
            raise ValueError(f"expected one way to name the envs to reset, found {' and '.join(named)}")
        if not named:
            return Request(np.ones(num_envs, bool), None)
        return Request(_mask_of(given[named[0]], named[0], num_envs), named[0])

    def is_taken_by(self, env: Any, steps_before: Array | None) -> bool | None:
        """Whether the env, which has just been reset, has left the other envs alone. None if it does not tell.

        Args:
            steps_before: What `steps_in` gave before the reset.
        """
        if isinstance(env.unwrapped, (SyncVectorEnv, AsyncVectorEnv)) and self.name != "reset_mask":
            return False
        if steps_before is not None and (steps := steps_in(env)) is not None:
            return not (~self.mask & (steps == 0) & (steps_before > 0)).any()
        return True if self.name == "env_ids" else None  # An env that takes that argument knows what it means.


def steps_in(env: Any) -> Array | None:
    """The steps so far in each env's episode, if the simulator counts them itself."""
    for name in _COUNTERS:
        steps = as_numbers(getattr(getattr(env, "unwrapped", env), name, None))
        if steps is not None and steps.shape == (env.num_envs,):
            return steps.copy()
    return None


def _mask_of(given: Any, name: str, num_envs: int) -> Array:
    named = np.arange(num_envs)[given] if isinstance(given, slice) else as_numbers(given)
    if name == "reset_mask" or (named is not None and named.dtype == bool):
        if named is None or named.shape != (num_envs,):
            raise ValueError(f"{name}: expected {num_envs} booleans, one per env, found {shown(given)}")
        return named.astype(bool)
    if named is None or named.ndim > 1 or (named.size and named.dtype.kind not in "iu"):
        raise TypeError(f"{name}: expected indices of envs, found {shown(given)}")
    indices = named.astype(np.int64).ravel()
    if len(outside := indices[(indices < -num_envs) | (indices >= num_envs)]):
        raise IndexError(f"{name}: expected indices from 0 to {num_envs - 1}, found {outside[0]}")
    mask = np.zeros(num_envs, bool)
    mask[indices] = True
    return mask
