"""How a vector env resets itself, and where it leaves the last observations of its episodes."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from functools import cache, partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from lookback.arguments import warn
from lookback.buffers.writing import Traits, extended
from lookback.forking.layers import layers_of
from lookback.items.layout import Layout
from lookback.items.precision import rounded
from lookback.items.spaces import Space
from lookback.items.steps import Steps
from lookback.items.structure import flatten
from lookback.items.values import Array
from lookback.recording.settings import mode_of
from lookback.storage.arrays import ArrayStore


def autoreset_mode(env: VectorEnv[Any, Any, Any], given: AutoresetMode | None) -> AutoresetMode:
    """How the env resets itself. It is never guessed."""
    declared = _declared_mode(env)
    if given is None and declared is None:
        raise ValueError(f"{type(env.unwrapped).__name__} does not say how it resets; pass autoreset_mode= to record")
    is_certain = isinstance(env, (SyncVectorEnv, AsyncVectorEnv))
    if given is not None and is_certain and mode_of(declared) is not given:
        warn(f"autoreset_mode: recording as {given.value}, though the env says {mode_of(declared).value}")
    return given or mode_of(declared)


def _declared_mode(env: Any) -> Any:
    """Instances share `metadata` in Gymnasium 1.1 to 1.3, so it counts only where nothing better is known."""
    if isinstance(env, VectorWrapper):
        own = env.metadata.get("autoreset_mode")
        return own if own not in (None, env.env.metadata.get("autoreset_mode")) else _declared_mode(env.env)
    is_inherited = env.metadata is VectorEnv.metadata  # ale-py writes its mode there.
    return getattr(env, "autoreset_mode", None) or (None if is_inherited else env.metadata.get("autoreset_mode"))


def has_taken_mask(env: Any, options: dict[str, Any]) -> bool:
    """Whether it is certain that a reset with these options left the other envs alone."""
    return isinstance(env.unwrapped, (SyncVectorEnv, AsyncVectorEnv)) and "reset_mask" not in options


def keys_of_statistics(env: Any) -> tuple[str, ...]:
    """The entries that wrappers put beside `final_info`, though they describe the episode that has ended."""
    statistics = gymnasium.wrappers.vector.RecordEpisodeStatistics
    wrappers = [layer for layer in layers_of(env) if isinstance(layer, statistics)]
    return tuple(key for wrapper in wrappers for key in (wrapper._stats_key, f"_{wrapper._stats_key}"))


def is_ale(env: Any) -> bool:
    return any(cls.__name__ == "AtariVectorEnv" for cls in type(env.unwrapped).__mro__)


def frames_at_start(info: Mapping[str, Any]) -> Array:
    """For each of ale-py's envs, the frames before its game began. With `life_loss_info`, that outlasts an episode."""
    return np.subtract(info["frame_number"], info["episode_frame_number"])  # type: ignore[no-any-return]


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
        leaves = [leaf[envs] for leaf in layout.split_batch(final, traits.name, space)]
        store = store.extended(rounded(layout, leaves, final, space, is_batch=True), len(envs))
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
