"""Batches as torch tensors."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any, overload

import numpy as np

from lookback.arguments import optional_module
from lookback.items.trees import map_leaves
from lookback.items.values import NUMERIC_KINDS

__all__ = ["to_torch"]

_USUAL_DTYPES = frozenset(map(np.dtype, ("?", "u1", "i4", "i8", "f4", "f8")))


@overload
def to_torch(batch: Mapping[Any, Any], device: Any = None) -> dict[Any, Any]: ...
@overload
def to_torch(batch: Any, device: Any = None) -> Any: ...
def to_torch(batch: Any, device: Any = None) -> Any:
    """The same structure with a tensor for each numeric array. On the CPU the two share memory.

    Text and other objects stay as they are. An array that torch cannot share, such as a read-only, reversed or
    big-endian one, is copied.
    """
    torch = sys.modules.get("torch") or optional_module("torch")
    from_numpy = torch.from_numpy

    def convert(value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype in _USUAL_DTYPES and value.flags.carray:
            value = from_numpy(value)
        elif isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in NUMERIC_KINDS:
            value = _tensor_of(value, torch)
        elif type(value) is dict:  # Nearly every batch is one, and dm-tree would take longer than the tensors do.
            return dict(zip(value, map(convert, value.values())))  # noqa: B905
        elif isinstance(value, (Mapping, list, tuple)):
            return map_leaves(convert, value)
        return value.to(device) if device is not None and isinstance(value, torch.Tensor) else value

    return convert(batch)


def _tensor_of(array: Any, torch: Any) -> Any:
    dtype = np.dtype(f"{array.dtype.kind}{array.dtype.itemsize}")  # In native byte order, and by its usual name.
    if dtype in (np.dtype(np.longdouble), np.dtype(np.clongdouble)):  # torch has none so long.
        dtype = np.dtype(np.complex128 if dtype.kind == "c" else np.float64)
    has_whole_strides = all(stride >= 0 and stride % dtype.itemsize == 0 for stride in array.strides)
    is_shareable = array.ndim and array.flags.behaved and has_whole_strides and array.dtype is dtype
    return torch.from_numpy(np.asarray(array) if is_shareable else np.array(array).astype(dtype).view(dtype))
