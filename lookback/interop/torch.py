"""Batches as torch tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from lookback.arguments import optional_module
from lookback.items.trees import map_leaves
from lookback.items.values import NUMERIC_KINDS

__all__ = ["to_torch"]

_USUAL_DTYPES = frozenset(map(np.dtype, ("?", "u1", "i4", "i8", "f4", "f8")))


def to_torch(batch: Any, device: Any = None) -> Any:
    """The same structure with a tensor for each numeric array. On the CPU the two share memory.

    Text and other objects stay as they are. An array that torch cannot share, such as a read-only, reversed or
    big-endian one, is copied.
    """
    torch = optional_module("torch")

    def convert(value: Any) -> Any:
        if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in NUMERIC_KINDS:
            value = _tensor_of(value, torch)
        return value.to(device) if device is not None and isinstance(value, torch.Tensor) else value

    return map_leaves(convert, batch)


def _tensor_of(array: Any, torch: Any) -> Any:
    if type(array) is np.ndarray and array.flags.carray and array.dtype in _USUAL_DTYPES:
        return torch.from_numpy(array)
    dtype = np.dtype(f"{array.dtype.kind}{array.dtype.itemsize}")  # In native byte order, and by its usual name.
    if dtype in (np.dtype(np.longdouble), np.dtype(np.clongdouble)):  # torch has none so long.
        dtype = np.dtype(np.complex128 if dtype.kind == "c" else np.float64)
    has_whole_strides = all(stride >= 0 and stride % dtype.itemsize == 0 for stride in array.strides)
    is_shareable = array.ndim and array.flags.behaved and has_whole_strides and array.dtype is dtype
    return torch.from_numpy(np.asarray(array) if is_shareable else np.array(array).astype(dtype).view(dtype))
