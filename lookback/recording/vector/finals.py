"""The last observations that a vector env leaves in its info in same-step mode, and whether they are the true ones."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from lookback.buffers.writing import Traits, extended
from lookback.items.layout import Layout
from lookback.items.precision import rounded
from lookback.items.spaces import Space
from lookback.items.steps import Steps
from lookback.items.structure import flatten, structure_of
from lookback.items.values import Array, as_numbers, equal
from lookback.recording.vector.gathering import Gathering
from lookback.storage.arrays import ArrayStore

_SUSPECT_ENDS = 8  # If each of an env's first so many ends looks overwritten, that is no chance.


def final_observations(info: Mapping[str, Any], envs: Array, layout: Layout, space: Space) -> Steps:
    """Copies of the last observations of these envs, after a same-step reset."""
    if "final_obs" not in info:
        raise ValueError(f"expected 'final_obs' in the info when an episode ends in same-step mode, found {list(info)}")
    final, traits = info["final_obs"], Traits("final_obs", space, True)
    store: Any = ArrayStore.zeros(layout, 0)
    if _is_by_env(final):
        store = extended(store, [final[env] for env in envs], traits)
    else:  # As in ale-py.
        leaves = [leaf[envs] for leaf in layout.split_batch(final, traits.name, space)]
        store = store.extended(rounded(layout, leaves, final, space, is_batch=True), len(envs))
    return Steps((("obs", store.layout),), {"obs": store.part(0, len(envs)).leaves()})


def check_wrapped_too(env: Any, gathering: Gathering, info: Mapping[str, Any], envs: Array, first: Any) -> None:
    """Refuse last observations that a wrapper has passed on untouched, though it has changed the `first` ones."""
    inner = env.unwrapped
    if env is inner or not gathering.finals:
        return
    untouched = [
        index for index in envs.tolist() if _is_untouched(info["final_obs"][index], gathering.finals.get(index))
    ]
    own = inner._observations if isinstance(inner, SyncVectorEnv) else inner.observations
    if untouched and not equal(_rows_of(first, untouched), _rows_of(own, untouched)):
        raise ValueError(
            f"env {untouched[0]}: a wrapper around {type(inner).__name__} changes the observations, but not the "
            "final_obs in the info; wrap the single envs in its place, or use next-step autoreset"
        )


class OverwriteCheck:
    """Finds an env that reuses its array, so that its reset has overwritten the last observation.

    That observation then equals the next first one. But it may do so by chance, so this looks for proof.
    """

    def __init__(self) -> None:
        self._suspect_ends: int | None = 0  # None once an end has shown a difference.
        self._reused: list[bool] | None = None  # For each leaf, what a trial of an async env's own envs has shown.

    def check(
        self,
        vector_env: Any,
        given: Any,
        returned: Any,
        envs: Array,
        final: Steps,
        before: list[Array],
        first: list[Array],
    ) -> None:
        """Raise a `ValueError` if the last observations of these envs are lost.

        Args:
            given, returned: The `final_obs` in the info, and the observations that came with it.
            before, first: The leaves of these envs' observations before the last, and of their new first ones.
        """
        layout, lasts = final.form[0][1], final.leaves["obs"]
        if layout.has_objects or not lasts:
            return
        is_first = np.array(list(map(_same_rows, lasts, first)))
        # A leaf that never changes, such as a goal, may be shared harmlessly.
        is_suspect = is_first & (~np.array(list(map(_same_rows, lasts, before))) | is_first.all(0))
        for place, env in enumerate(envs.tolist()):
            if not is_first[:, place].all():
                self._suspect_ends = None
            if is_suspect[:, place].any() and self._is_proven(
                vector_env, given, returned, env, layout, is_suspect[:, place]
            ):
                raise ValueError(
                    f"env {env}: final_obs is the next episode's first observation, because the env reuses its array, "
                    "and the true last one is lost; make the env return a copy, or use next-step autoreset"
                )

    def _is_proven(self, vector_env: Any, given: Any, returned: Any, env: int, layout: Layout, suspects: Array) -> bool:
        if isinstance(vector_env, AsyncVectorEnv):
            if self._reused is None:
                self._reused = _reused_leaves(vector_env.env_fns[env], layout)
            return bool((suspects & self._reused).any())
        if (suspects & _shared_leaves(layout, given[env] if _is_by_env(given) else given, returned)).any():
            return True
        if self._suspect_ends is not None and any(leaf.dtype.kind == "f" and leaf.shape for leaf in layout.leaves):
            self._suspect_ends += 1
        return (self._suspect_ends or 0) >= _SUSPECT_ENDS


def _is_by_env(final: Any) -> bool:
    """Whether `final_obs` has an object for each env, and is no batch."""
    return isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object)


def _is_untouched(found: Any, gathered: tuple[Any, Any] | None) -> bool:
    """A wrapper that sees to an observation puts another object in its place, unless that is a number."""
    return gathered is not None and found is gathered[0] and not np.isscalar(found) and equal(found, gathered[1])


def _rows_of(batch: Any, rows: list[int]) -> list[Any]:
    """Some rows of each leaf of a batch that is an array."""
    arrays = map(as_numbers, flatten(structure_of(batch, None), batch, ""))
    return [array[rows] for array in arrays if array is not None and array.ndim]


def _same_rows(a: Array, b: Array) -> Array:
    return np.asarray((a == b).reshape(len(a), -1).all(1))


def _reused_leaves(make: Any, layout: Layout) -> list[bool]:
    """Which leaves of a step's observation a reset writes to. The workers are out of reach, so it tries another env."""
    with closing(make()) as env:
        env.reset(seed=0)
        last = env.step(env.action_space.sample())[0]
        return _shared_leaves(layout, last, env.reset()[0])


def _shared_leaves(layout: Layout, first: Any, second: Any) -> list[bool]:
    """Which leaves two observations, or batches of them, have in the same memory."""
    try:
        pairs = zip(flatten(layout.structure, first, ""), flatten(layout.structure, second, ""), strict=True)
    except ValueError:  # A wrapper has changed the structure.
        return [_share_memory(first, second)] * len(layout.leaves)
    is_one_dict = first is second and isinstance(first, dict)
    return [is_one_dict or _share_memory(a, b) for a, b in pairs]


def _share_memory(first: Any, second: Any) -> bool:
    if np.isscalar(first):
        return False
    arrays = as_numbers(first), as_numbers(second)
    return first is second or (arrays[0] is not None and arrays[1] is not None and np.may_share_memory(*arrays))
