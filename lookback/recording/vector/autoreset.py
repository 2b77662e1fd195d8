"""How a vector env resets itself, and where it leaves the last observations of its episodes."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from functools import cache, partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from lookback.arguments import warn
from lookback.buffers.writing import Traits, extended
from lookback.items.layout import Layout
from lookback.items.spaces import Space
from lookback.items.steps import Steps
from lookback.items.structure import flatten
from lookback.items.values import Array
from lookback.recording.settings import mode_of
from lookback.storage.arrays import ArrayStore


def autoreset_mode(env: VectorEnv[Any, Any, Any], given: AutoresetMode | None) -> AutoresetMode:
    """How the env resets itself. It is never guessed."""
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


def final_observations(info: Mapping[str, Any], envs: Array, layout: Layout, space: Space) -> Steps:
    """Copies of the last observations of these envs, after a same-step reset."""
    if "final_obs" not in info:
        raise ValueError(f"expected 'final_obs' in the info when an episode ends in same-step mode, found {list(info)}")
    final, traits = info["final_obs"], Traits("final_obs", space, True)
    store: Any = ArrayStore.zeros(layout, 0)
    if isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object):
        store = extended(store, [final[env] for env in envs], traits)
    else:  # As in ale-py.
        store = store.extended([leaf[envs] for leaf in layout.split_batch(final, traits.name, space)], len(envs))
    return Steps((("obs", store.layout),), {"obs": store.part(0, len(envs)).leaves()})


def warn_if_overwritten(
    env: Any, info: Mapping[str, Any], envs: Array, final: Steps, before: list[Array], first: list[Array]
) -> bool:
    """Gymnasium does not copy `final_obs`, so the reset may have rewritten it.

    Args:
        before, first: The leaves of these envs' observations before the last, and of their new first ones.
    """
    layout, lasts = final.form[0][1], final.leaves["obs"]
    if layout.has_objects or not lasts:
        return False
    same = list(map(_same_rows, lasts, first))
    in_process = getattr(env.unwrapped, "_env_obs", None)  # There it is certain: the two are the same memory.
    for index in np.flatnonzero(np.any(same, 0)):
        is_all_same = all(leaf[index] for leaf in same)
        if in_process is None:
            shows = is_all_same and any(leaf.ndim > 1 for leaf in lasts)
        else:
            given, newest = info["final_obs"][envs[index]], in_process[envs[index]]
            moved = [not np.array_equal(a[index], b[index]) for a, b in zip(lasts, before, strict=True)]
            is_same_object = given is newest and isinstance(given, (dict, list))
            shows = is_same_object or _shares(layout, given, newest, moved, is_all_same)
        if shows:
            warn(
                f"env {envs[index]}: final_obs equals the next episode's first observation, so the env seems to reuse "
                "its array, and the true last one is lost. Make it return a copy, or use next-step autoreset."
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
