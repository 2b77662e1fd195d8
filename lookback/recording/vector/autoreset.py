"""How a vector env resets itself."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from functools import cache, partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from lookback.items.values import Array
from lookback.recording.settings import Settings, mode_of


def autoreset_mode(env: Any, settings: Settings, may_be_inferred: bool) -> AutoresetMode | None:
    """How the env resets itself. It is never guessed.

    Args:
        may_be_inferred: Whether it is a kind of env that never resets on the next step unless it says so. The result
            is then None if nothing is said, and each end shows whether the env has reset itself.
    """
    given, declared = settings.autoreset_mode, _declared_mode(env)
    if given is None and declared is None:
        if not settings.final_obs:
            return AutoresetMode.SAME_STEP
        if may_be_inferred:
            return None
        raise ValueError(f"{type(env.unwrapped).__name__} does not say how it resets; pass autoreset_mode= to record")
    is_certain = type(env) in (SyncVectorEnv, AsyncVectorEnv)
    if given is not None and is_certain and mode_of(declared) is not given:
        raise ValueError(
            f"autoreset_mode: expected {mode_of(declared).value}, which is how this {type(env).__name__} resets, found "
            f"{given.value}; leave it out, or give it to the env"
        )
    settings.check_mode(mode := given or mode_of(declared))
    return mode


def _declared_mode(env: Any) -> Any:
    """The mode that an env declares. Instances share `metadata` in Gymnasium 1.1 to 1.3, so that comes last."""
    if isinstance(env, VectorWrapper):
        own = env.metadata.get("autoreset_mode")
        return own if own not in (None, env.env.metadata.get("autoreset_mode")) else _declared_mode(env.env)
    metadata = getattr(env, "metadata", None) or {}
    # ale-py writes its mode into the first of these, and Gymnasium's vector envs write theirs into the second.
    is_inherited = metadata is VectorEnv.metadata or metadata is gymnasium.Env.metadata
    return getattr(env, "autoreset_mode", None) or (None if is_inherited else metadata.get("autoreset_mode"))


def has_taken_mask(env: Any, options: dict[str, Any] | None) -> bool:
    """Whether it is certain that a reset with a `reset_mask` among these options left the other envs alone."""
    is_gymnasiums = isinstance(getattr(env, "unwrapped", env), (SyncVectorEnv, AsyncVectorEnv))
    return is_gymnasiums and "reset_mask" not in (options or {})


def is_envpool(env: Any) -> bool:
    return any(cls.__name__ == "EnvPoolMixin" for cls in type(getattr(env, "unwrapped", env)).__mro__)


def is_ale(env: Any) -> bool:
    return any(cls.__name__ == "AtariVectorEnv" for cls in type(env.unwrapped).__mro__)


def frames_at_start(info: Mapping[str, Any]) -> Array:
    """For each of ale-py's envs, the frames before its game began. With `life_loss_info`, that outlasts an episode."""
    return np.subtract(info["frame_number"], info["episode_frame_number"])  # type: ignore[no-any-return]


def resets_again(env: Any, mode: AutoresetMode | None) -> bool:
    """Whether an env that has ended and is then reset by hand still spends its next step on a reset.

    The workers of an `AsyncVectorEnv` without shared memory do so in Gymnasium 1.1 to 1.4.
    """
    env = getattr(env, "unwrapped", env)
    is_suspect = mode is AutoresetMode.NEXT_STEP and isinstance(env, AsyncVectorEnv) and not env.shared_memory
    return is_suspect and _workers_reset_again(getattr(env, "context", None))


@cache
def _workers_reset_again(context: str | None) -> bool:
    """Whether this Gymnasium's workers reset again. It is tried out, so that it stays right when Gymnasium changes."""
    make = partial(gymnasium.make, "CartPole-v1", max_episode_steps=1)
    with closing(AsyncVectorEnv([make], shared_memory=False, context=context)) as probe:
        for _ in range(2):
            probe.reset(seed=0)
            truncated: Array = probe.step(np.zeros(1, int))[3]
    return not truncated[0]
