"""Copying MuJoCo's models and data, and the views of them that an env or a wrapper keeps."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from lookback.items.values import Array

# Parts of a model that can also stand alone. MuJoCo hands out the same object for a model's own each time.
_PARTS = ("MjOption", "MjVisual", "MjStatistic", "Global", "Headlight", "Map", "Quality", "Rgba", "Scale")


def is_mujoco(value: Any) -> bool:
    return type(value).__module__.startswith("mujoco")


def is_whole(value: Any) -> bool:
    return is_mujoco(value) and type(value).__name__ in ("MjModel", "MjData")


def may_be_view(value: Any) -> bool:
    """Whether this may be memory of a model or its data. Since MuJoCo 4 an array does not say whose it is."""
    if not isinstance(value, np.ndarray):
        is_for_pictures = type(value).__name__.startswith(("Mjv", "Mjr"))
        return type(value).__module__ == "mujoco._structs" and not is_whole(value) and not is_for_pictures
    while isinstance(value, np.ndarray):
        value = value.base
    return is_mujoco(value) or (type(value).__name__ == "PyCapsule" and "mujoco" in sys.modules)


class Simulations:
    """The models and data that one fork has met, each with its copy.

    Attributes:
        has_others: Whether there are some that were not copied but made anew, and whose views cannot follow.
    """

    def __init__(self) -> None:
        self.has_others = False
        self._pairs: dict[int, tuple[Any, Any]] = {}

    def __bool__(self) -> bool:
        return self.has_others or bool(self._pairs)

    def pair(self, original: Any, twin: Any) -> Any:
        self._pairs[id(original)] = original, twin
        return twin

    def copied(self, value: Any) -> Any:
        if id(value) in self._pairs:
            return self._pairs[id(value)][1]
        if type(value).__name__ == "MjModel":
            return self.pair(value, copy.copy(value))
        mujoco, model = sys.modules["mujoco"], self.copied(value.model)
        data = mujoco.MjData(model)
        mujoco.mj_copyData(data, model, value)
        return self.pair(value, data)

    def followed(self, view: Any) -> Any:
        """The copy's counterpart of a view; None if it views no model or data, and so is copied as usual."""
        for original, twin in self._pairs.values():
            for part, twin_part in _parts(original, twin):
                if part is view:
                    return twin_part
                if isinstance(view, np.ndarray) and isinstance(part, np.ndarray) and np.may_share_memory(view, part):
                    offset = view.ctypes.data - part.ctypes.data
                    return np.ndarray(view.shape, view.dtype, twin_part.reshape(-1).data, offset, view.strides)
        stands_alone = type(view).__name__ in _PARTS and not self.has_others
        if self and not stands_alone:
            raise TypeError("it keeps a view of MuJoCo's memory that a copy cannot follow")
        return None

    def holds(self, address: int) -> bool:
        """Whether the address lies within a model or data."""
        arrays = (part for pair in self._pairs.values() for part, _ in _parts(*pair) if isinstance(part, np.ndarray))
        return any(0 <= address - array.ctypes.data < array.nbytes for array in arrays)


def _parts(original: Any, twin: Any) -> Iterator[tuple[Array | Any, Any]]:
    """The arrays and structures of a model or data, each with its twin. Those that move with each step are left out."""
    for name in dir(type(original)):
        if not isinstance(getattr(type(original), name), property) or name.startswith("_"):
            continue
        part = getattr(original, name)
        if is_whole(part) or not may_be_view(part) or part is not getattr(original, name):
            continue
        yield part, getattr(twin, name)
        if type(part).__name__ in _PARTS:
            yield from _parts(part, getattr(twin, name))
