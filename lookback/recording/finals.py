"""The last observations that envs hand over in same-step mode, and whether they are the true ones."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple, cast

import numpy as np

from lookback.buffers.store import FieldSpec, extended
from lookback.items.layout import Layout
from lookback.items.precision import rounded
from lookback.items.spaces import Space
from lookback.items.structure import flatten
from lookback.items.values import Array, as_numbers
from lookback.storage.arrays import ArrayStore

_SUSPECT_ENDS = 8  # If each of an env's first so many ends looks overwritten, that is no chance.


class Finals(NamedTuple):
    """The ends of the episodes whose envs have reset themselves within a call.

    Attributes:
        last_obs: The leaves of their last observations, in the order of their rows; none with `final_obs=False`.
        info_id: The first id of the call's `final_info` in the `InfoLog`.
    """

    last_obs: list[Array]
    info_id: int


def final_observations(
    given: Any, ended: Array, rows: int, layout: Layout, space: Space | None
) -> tuple[Layout, list[Array]]:
    """Copies of some of the last observations in `final_obs`, which has so many rows, and their layout.

    That is the given layout, or a wider one.
    """
    if not _is_by_env(given):
        leaves = layout.split_batch(given, "final_obs", space)
        for leaf in leaves:
            _check_count(len(leaf), rows)
        leaves = rounded(layout, [leaf.take(ended, 0) for leaf in leaves], given, space, is_batch=True)
        if [leaf.dtype for leaf in leaves] == layout.dtypes:
            return layout, leaves
        store = ArrayStore(layout, layout.allocate(len(ended)), 0).extended(leaves, len(ended))
        return store.layout, store.leaves()
    if len(given) != rows:
        _check_count(len(given), rows)
    places, leaves, write = ended.tolist(), layout.allocate(len(ended)), layout.write
    for place, row in enumerate(places):
        if not write(leaves, place, given[row]):
            break
    else:
        return layout, leaves
    items = [given[row] for row in places]
    for row, item in zip(places, items, strict=True):
        if item is None:
            raise ValueError(f"final_obs: expected one in row {row}, which has ended; found None")
    store = cast(ArrayStore, extended(ArrayStore.zeros(layout, 0), items, FieldSpec("final_obs", space, True)))
    return store.layout, store.leaves()


class OverwriteCheck:
    """Finds an env that reuses its array, so that its reset has overwritten the last observation.

    That observation then equals the next first one. But it may do so by chance, so this looks for proof.

    Args:
        makers: For envs in other processes, what makes each. One is then made here, and tried out.

    Attributes:
        is_cleared: Whether each leaf has shown that it is not overwritten, so that no further check is needed.
    """

    def __init__(self, makers: Sequence[Callable[[], Any]] | None = None) -> None:
        self._makers = makers
        self._reused: dict[int, list[bool]] = {}  # By env, for each leaf, what its trial has shown.
        self._suspect_ends: int | None = 0  # None once an end has shown a difference.
        self._has_differed: Any = False  # For each leaf.
        self.is_cleared = False

    def __deepcopy__(self, memo: dict[int, Any]) -> OverwriteCheck:
        return copy.copy(self)  # The makers need not be copyable, and what their trials show holds for a copy too.

    def check(
        self,
        layout: Layout,
        envs: Array,
        before: list[Array],
        last: list[Array],
        first: list[Array],
        given: Any,
        returned: Any,
    ) -> None:
        """Raise a `ValueError` if the last observations of these envs are lost.

        Args:
            before, last, first: The leaves of their last two observations, and of their new first ones.
            given, returned: The `final_obs` in the info, and the observations that came with it.
        """
        if layout.has_objects or not last:
            self.is_cleared = True
            return
        is_first = np.array(list(map(_same_rows, last, first)))
        # A leaf that never changes, such as a goal, may be shared harmlessly.
        is_suspect = is_first & (~np.array(list(map(_same_rows, last, before))) | is_first.all(0))
        for place, env in enumerate(envs.tolist()):
            if not is_first[:, place].all():
                self._suspect_ends = None
            if is_suspect[:, place].any() and self._is_proven(given, returned, env, layout, is_suspect[:, place]):
                raise ValueError(
                    f"env {env}: final_obs is the next episode's first observation, because the env reuses its array, "
                    "and the true last one is lost; make the env return a copy, use next-step autoreset, or pass "
                    "final_obs=False"
                )
        self._has_differed = self._has_differed | ~is_first.all(1)
        self.is_cleared = self._makers is None and bool(self._has_differed.all())  # Made envs may each be different.

    def _is_proven(self, given: Any, returned: Any, env: int, layout: Layout, suspects: Array) -> bool:
        if self._makers is not None:
            if env not in self._reused:
                self._reused[env] = _reused_leaves(self._makers[env], layout)
            return bool((suspects & self._reused[env]).any())
        if (suspects & _shared_leaves(layout, given[env] if _is_by_env(given) else given, returned)).any():
            return True
        if self._suspect_ends is not None and any(leaf.dtype.kind == "f" and leaf.shape for leaf in layout.leaves):
            self._suspect_ends += 1
        return (self._suspect_ends or 0) >= _SUSPECT_ENDS


def _check_count(found: int, rows: int) -> None:
    if found != rows:
        raise ValueError(f"final_obs: expected {rows} rows, one per env, found {found}")


def _is_by_env(final: Any) -> bool:
    """Whether `final_obs` has an object for each env, and is no batch."""
    return final.dtype.hasobject if isinstance(final, np.ndarray) else isinstance(final, list)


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
