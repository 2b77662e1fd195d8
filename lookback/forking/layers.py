"""The wrappers and envs within an env."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from gymnasium.vector import SyncVectorEnv


def layers_of(env: Any) -> Iterator[Any]:
    """The env and all that it wraps, outermost first, with the envs of a vector env that runs in this process."""
    yield env
    for inner in inner_envs(env):
        yield from layers_of(inner)


def inner_envs(env: Any) -> list[Any]:
    if isinstance(env, SyncVectorEnv):
        return list(env.envs)
    attributes = getattr(env, "__dict__", {})
    inner = attributes.get("env", attributes.get("aec_env"))  # PettingZoo's conversion has the second name.
    return [inner] if hasattr(inner, "reset") and hasattr(inner, "unwrapped") else []


def innermost_envs(env: Any) -> list[Any]:
    return [layer for layer in layers_of(env.unwrapped) if not inner_envs(layer)]
