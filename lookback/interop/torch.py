"""Batches as torch tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from lookback.arguments import optional_module
from lookback.items.trees import map_leaves
from lookback.items.values import NUMERIC_KINDS

__all__ = ["to_torch"]


def to_torch(batch: Any, device: Any = None) -> Any:
    """The same structure with a tensor for each numeric array. On the CPU the two share memory.

    Text and other objects stay as they are. An array that torch cannot share, being read-only or reversed, is copied.
    """
    torch = optional_module("torch")

    def convert(value: Any) -> Any:
        if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in NUMERIC_KINDS:
            is_shareable = value.flags.writeable and all(stride >= 0 for stride in value.strides)
            value = torch.from_numpy(value if is_shareable and value.ndim else np.array(value))
        return value.to(device) if device is not None and isinstance(value, torch.Tensor) else value

    return map_leaves(convert, batch)
