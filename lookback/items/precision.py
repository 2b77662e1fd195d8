"""Which floats may be rounded on their way into a leaf that is narrower than they are.

A store never rounds: it widens a leaf rather than change a value. So whatever takes a user's values calls `rounded`
first, with this outcome:

- If the leaf's space is of floats, the value keeps as much precision as the space has, and no more is asked of it.
- Else an array, a NumPy number or a tensor keeps its own precision.
- Else it is a Python float, which has no precision of its own choosing, and it takes the leaf's.

A value that would overflow is never rounded.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.spaces import MultiBinary

from lookback.items import dtypes
from lookback.items.dtypes import DType
from lookback.items.layout import Layout
from lookback.items.spaces import Space, space_at
from lookback.items.structure import flatten
from lookback.items.values import Array


def rounded(stored: Layout, leaves: list[Array], given: Any, space: Space | None, is_batch: bool) -> list[Array]:
    """The leaves of the item or batch `given`, as a store with this layout is to take them."""
    if not any(map(_is_wider, leaves, stored.dtypes)):
        return leaves
    parts = flatten(stored.structure, stored.conformed(given, space, is_batch), "")
    by_leaf = zip(leaves, stored.dtypes, parts, stored.paths, strict=True)
    return [rounded_leaf(values, dtype, part, space_at(space, path)) for values, dtype, part, path in by_leaf]


def rounded_leaf(values: Array, dtype: DType, given: Any, space: Space | None) -> Array:
    """One leaf as a store of this dtype is to take it. `values` are the numbers in what was `given`."""
    if not _is_wider(values, dtype):
        return values
    precision = _precision_of(space)
    if precision is not None:
        dtype = np.promote_types(dtype, precision)
    elif not _is_pythons(given):
        return values
    return values.astype(dtype) if _is_wider(values, dtype) and dtypes.holds(dtype, values) else values


def may_round(stored: Layout, leaves: list[Array], space: Space | None) -> bool:
    """Whether `rounded` could change leaves of these dtypes, for this layout or for one that the space has."""
    precisions = [_precision_of(space_at(space, path)) for path in stored.paths]
    return any(map(_is_wider, leaves, stored.dtypes)) or any(map(_is_wider, leaves, precisions))


def widened_to_space(layout: Layout, space: Space | None) -> Layout:
    """The layout with each leaf of floats at least as precise as its part of the space."""
    widened = []
    for dtype, path in zip(layout.dtypes, layout.paths, strict=True):
        precision = _precision_of(space_at(space, path))
        widened.append(np.promote_types(dtype, precision) if dtype.kind == "f" and precision is not None else dtype)
    return layout.with_dtypes(widened)


def as_wide_as_space(layout: Layout, space: Space | None) -> Layout:
    """The layout in which each leaf of numbers holds whatever its part of the space may give."""
    widened = []
    for dtype, path in zip(layout.dtypes, layout.paths, strict=True):
        part = space_at(space, path)
        own = None if part is None or isinstance(part, MultiBinary) else part.dtype  # Any number holds 0 and 1.
        if own is None or own.kind not in "iuf" or dtype.kind not in "biuf":
            widened.append(dtype)
        else:
            widened.append(own if own.kind == "f" and dtype.kind != "f" else np.promote_types(dtype, own))
    return layout.with_dtypes(widened)


def _is_wider(values: Array, dtype: DType | None) -> bool:
    """Whether these are floats with more digits than a float of that dtype has."""
    if dtype is None or values.dtype is dtype or dtype.kind not in "fc" or values.dtype.kind not in ("f", dtype.kind):
        return False
    return np.promote_types(values.dtype, dtype) != dtype


def _precision_of(space: Space | None) -> DType | None:
    dtype = None if space is None else space.dtype
    return dtype if dtype is not None and dtype.kind == "f" else None


def _is_pythons(value: Any) -> bool:
    """Whether this is a Python number, or lists of nothing else."""
    if isinstance(value, (list, tuple)):
        return all(map(_is_pythons, value))
    return isinstance(value, (int, float, complex)) and not isinstance(value, np.generic)
