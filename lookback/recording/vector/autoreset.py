"""How a vector env resets itself, and where it leaves the last observations of its episodes."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import closing
from functools import cache, partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from lookback.buffers.writing import Field, extended
from lookback.items.layout import Layout
from lookback.items.structure import flatten
from lookback.items.values import Array
from lookback.recording.settings import mode_of
from lookback.storage.arrays import Columns


def autoreset_mode(env: VectorEnv[Any, Any, Any], given: AutoresetMode | None) -> AutoresetMode:
    own = getattr(env.unwrapped, "autoreset_mode", None)
    if own is not None and given is not None and mode_of(own) is not given:
        raise ValueError(f"autoreset_mode: the env says {mode_of(own).value}, found {given.value}")
    # Instances share `metadata` in Gymnasium 1.1 to 1.3, so it may hold the mode of another env.
    mode = own or given or env.metadata.get("autoreset_mode")
    if mode is None:
        raise ValueError(f"{type(env.unwrapped).__name__} does not say how it resets; pass autoreset_mode= to record")
    return mode_of(mode)


def resets_again(env: Any, mode: AutoresetMode) -> bool:
    """Whether an env that has ended and is then reset by hand still spends its next step on a reset.

    The workers of an `AsyncVectorEnv` without shared memory do so in Gymnasium 1.1 to 1.4.
    """
    env = env.unwrapped
    is_suspect = mode is AutoresetMode.NEXT_STEP and isinstance(env, AsyncVectorEnv) and not env.shared_memory
    return is_suspect and _workers_reset_again(getattr(env, "context", None))


@cache
def _workers_reset_again(context: str | None) -> bool:
    """Tried out, not read from a version number, so that it stays right when Gymnasium changes."""
    make = partial(gymnasium.make, "CartPole-v1", max_episode_steps=1)
    with closing(AsyncVectorEnv([make], shared_memory=False, context=context)) as probe:
        for _ in range(2):
            probe.reset(seed=0)
            truncated: Array = probe.step(np.zeros(1, int))[3]
    return not truncated[0]


def final_observations(info: Mapping[str, Any], envs: Array, layout: Layout, field: Field) -> Columns:
    """The last observations of these envs, after a same-step reset."""
    if "final_obs" not in info:
        raise ValueError(f"expected 'final_obs' in the info when an episode ends in same-step mode, found {list(info)}")
    final, blank = info["final_obs"], Columns.empty(layout)
    if isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object):
        return extended(blank, [final[env] for env in envs], field)  # type: ignore[return-value]
    return blank.extended([leaf[envs] for leaf in layout.split_batch(final, field.name)], len(envs))  # As in ale-py.


def warn_if_overwritten(env: Any, info: Mapping[str, Any], envs: Array, final: Columns, rows: Columns) -> bool:
    """Gymnasium does not copy `final_obs`, so the reset may have rewritten it. `rows` end with the new first ones."""
    lasts, unwrapped = final.rows(), env.unwrapped
    if final.layout.has_objects or not lasts:
        return False
    same = [_same_rows(last, array[rows.size - 1, envs]) for last, array in zip(lasts, rows.arrays, strict=True)]
    for index in np.flatnonzero(np.any(same, 0)):
        given, is_all = info["final_obs"][envs[index]], all(leaf[index] for leaf in same)
        if hasattr(unwrapped, "_env_obs"):  # In one process it is certain: the two are the same memory.
            first = unwrapped._env_obs[envs[index]]
            moved = [not np.array_equal(a[index], b[rows.size - 2, envs[index]]) for a, b in zip(lasts, rows.arrays)]  # noqa: B905
            shows = (given is first and isinstance(given, (dict, list))) or _shares(
                final.layout, given, first, moved, is_all
            )
        else:
            shows = is_all and any(leaf.ndim > 1 for leaf in lasts)
        if shows:
            warnings.warn(
                f"env {envs[index]}: final_obs equals the next episode's first observation, so the env seems to reuse "
                "its array, and the true last one is lost. Make it return a copy, or use next-step autoreset.",
                stacklevel=5,
            )
            return True
    return False


def _same_rows(a: Array, b: Array) -> Array:
    return np.asarray((a == b).reshape(len(a), -1).all(1))


def _shares(layout: Layout, final: Any, first: Any, moved: list[bool], is_all: bool) -> bool:
    """A leaf that never changes, such as a goal, may be shared harmlessly."""
    try:
        pairs = zip(flatten(layout.structure, final, ""), flatten(layout.structure, first, ""), moved, strict=True)
    except ValueError:
        return False  # A wrapper has changed the structure.
    return any(isinstance(a, np.ndarray) and np.may_share_memory(a, b) and (m or is_all) for a, b, m in pairs)
