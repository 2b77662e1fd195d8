"""Batches as torch tensors."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any, overload

import numpy as np

from lookback.arguments import optional_module
from lookback.items.trees import map_leaves
from lookback.items.values import FOREIGN, NUMERIC_KINDS, from_tensor

__all__ = ["to_torch"]

_USUAL_DTYPES = frozenset(map(np.dtype, ("?", "u1", "i4", "i8", "f4", "f8")))


@overload
def to_torch(batch: Mapping[Any, Any], device: Any = None) -> dict[Any, Any]: ...
@overload
def to_torch(batch: Any, device: Any = None) -> Any: ...
def to_torch(batch: Any, device: Any = None) -> Any:
    """The same structure with a tensor for each numeric array. On the CPU the two share memory.

    Text and other objects stay as they are. An array that torch cannot share, such as a read-only, reversed or
    big-endian one, is copied. Apple's GPUs have no float64, so on the device "mps" that becomes float32.
    """
    torch = sys.modules.get("torch") or optional_module("torch")
    from_numpy = torch.from_numpy
    is_mps = device is not None and torch.device(device).type == "mps"
    narrower = {torch.float64: torch.float32, torch.complex128: torch.complex64} if is_mps else {}

    def convert(value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype in _USUAL_DTYPES and value.flags.carray:
            value = from_numpy(value)
        elif isinstance(value, (np.ndarray, np.generic)):
            array = from_tensor(value) if value.dtype.isbuiltin == FOREIGN else value
            value = _tensor_of(array, torch) if array is not None and array.dtype.kind in NUMERIC_KINDS else value
        elif type(value) is dict:  # Nearly every batch is one, and dm-tree would take longer than the tensors do.
            return dict(zip(value, map(convert, value.values())))  # noqa: B905
        elif isinstance(value, (Mapping, list, tuple)):
            return map_leaves(convert, value)
        if device is None or not isinstance(value, torch.Tensor):
            return value
        return (value.to(narrower[value.dtype]) if value.dtype in narrower else value).to(device)

    return convert(batch)


def _tensor_of(array: Any, torch: Any) -> Any:
    dtype = np.dtype(f"{array.dtype.kind}{array.dtype.itemsize}")  # In native byte order, and by its usual name.
    if dtype in (np.dtype(np.longdouble), np.dtype(np.clongdouble)):  # torch has none so long.
        dtype = np.dtype(np.complex128 if dtype.kind == "c" else np.float64)
    has_whole_strides = all(stride >= 0 and stride % dtype.itemsize == 0 for stride in array.strides)
    is_shareable = array.ndim and array.flags.behaved and has_whole_strides and array.dtype is dtype
    return torch.from_numpy(np.asarray(array) if is_shareable else np.array(array).astype(dtype).view(dtype))
