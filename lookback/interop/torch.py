"""Batches as torch tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import tree

from lookback.arguments import optional_module
from lookback.items.values import NUMERIC_KINDS

__all__ = ["to_torch"]


def to_torch(batch: Any, device: Any = None) -> Any:
    """The same structure with a tensor for each numeric array. On the CPU the two share memory.

    Text and other objects stay as they are. An array that torch cannot share, being read-only or reversed, is copied.
    """
    torch = optional_module("torch")

    def convert(value: Any) -> Any:
        if isinstance(value, Mapping):  # dm-tree sorts keys, which fails if they are of several types.
            return {key: to_torch(entry, device) for key, entry in value.items()}
        if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in NUMERIC_KINDS:
            is_shareable = value.flags.writeable and all(stride >= 0 for stride in value.strides)
            value = torch.from_numpy(value if is_shareable and value.ndim else np.array(value))
        elif not isinstance(value, torch.Tensor):
            return None
        return value if device is None else value.to(device)

    return tree.traverse(convert, batch)
