"""Which dtype holds which values: the rule that no value changes silently."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from lookback.items.values import Array

DType: TypeAlias = "np.dtype[Any]"

OBJECT: DType = np.dtype(object)
_RANK = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3, "O": 4}
_FLOAT64: DType = np.dtype(np.float64)
_WIDEST: tuple[DType, ...] = (np.dtype(np.int64), np.dtype(np.uint64), _FLOAT64, np.dtype(np.complex128))
_SAFE_SQUARES = 4e9  # Even float16 holds the root of this.


def holds(dtype: DType, values: Array, exact: bool = False) -> bool:
    """Whether `dtype` keeps these values. A float may round to a narrower float, unless `exact`, but not overflow."""
    if values.dtype is _FLOAT64 and dtype.kind == "f" and not exact and np.vdot(values, values) < _SAFE_SQUARES:
        return True  # The usual case, by the cheapest test of a whole array.
    source, target = values.dtype.kind, dtype.kind
    if values.dtype == dtype or target == "O" or source == "b" or not values.size:
        return True
    if source == "O" or (source == "c" and target != "c"):
        return False
    if target in "biu":
        low, high = (0, 1) if target == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        # Python compares integers with floats exactly; NumPy does not.
        inside = low <= values.min().item() and values.max().item() <= high
        return bool(inside and (source != "f" or (values == np.floor(values)).all()))
    with np.errstate(over="ignore"):
        cast = values.astype(dtype)
    if source in "iu":
        return holds(values.dtype, cast.real) and bool((cast.real.astype(values.dtype) == values).all())
    if exact:
        return bool(np.array_equal(cast, values, equal_nan=True))
    return bool(np.count_nonzero(np.isinf(cast)) == np.count_nonzero(np.isinf(values)))


def first_not_held(dtype: DType, values: Array, exact: bool = False) -> Any:
    """A value that `holds` objects to, for a message."""
    flat = values.reshape(-1)
    while len(flat) > 1:
        half = flat[: len(flat) // 2]
        flat = flat[len(half) :] if holds(dtype, half, exact) else half
    return repr(flat[0]) if isinstance(flat[0], str) else flat[0]


def stays(dtype: DType, values: Array) -> bool:
    """Whether a leaf keeps this dtype when `values` are written to it."""
    return not _is_higher_kind(values, dtype) and holds(dtype, values, exact=True)


def after_write(stored: Array, values: Array) -> DType:
    """The dtype of a leaf that holds `stored` once `values` are written to it. No value is rounded."""
    if _is_higher_kind(values, stored.dtype):
        return _first_that_holds(values.dtype, stored, values)  # The first float sets the precision.
    return beside(stored, values, exact=True)


def beside(stored: Array, values: Array, exact: bool = False) -> DType:
    """The dtype of `stored` if it holds `values`, else the next one that holds both."""
    if holds(stored.dtype, values, exact):
        return stored.dtype
    return _first_that_holds(np.promote_types(stored.dtype, values.dtype), stored, values)


def _is_higher_kind(values: Array, dtype: DType) -> bool:
    return _RANK[values.dtype.kind] > _RANK[dtype.kind] and values.size > 0


def _first_that_holds(preferred: DType, stored: Array, values: Array) -> DType:
    rank = max(_RANK[stored.dtype.kind], _RANK[values.dtype.kind])
    for dtype in (preferred, *_WIDEST):
        if _RANK[dtype.kind] == rank and holds(dtype, values, True) and holds(dtype, stored, True):
            return dtype
    return OBJECT
