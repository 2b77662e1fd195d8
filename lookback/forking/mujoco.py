"""Copying and saving MuJoCo's models and data, and following the views of them that an env or a wrapper keeps."""

from __future__ import annotations

import copy
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lookback.errors import ForkError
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


def serialized_model(value: Any) -> bytes:
    """The bytes of a model, or of the model of some data."""
    return getattr(value, "model", value).__getstate__()  # type: ignore[no-any-return]


def state_of(value: Any, first: bytes) -> dict[str, Any]:
    """A model or its data as plain data. `first` is that model as it was made.

    Positions and velocities would not be enough: envs read forces and contacts that the last step left behind.
    """
    mujoco, own = sys.modules["mujoco"], value.__getstate__()
    if type(value).__name__ == "MjData":
        own = own[mujoco.mj_sizeModel(value.model) :]  # Its bytes start with those of its model.
    changes = None if own == first else zlib.compress(own, 1)
    return {"version": mujoco.__version__, "model": zlib.crc32(first), "changes": changes}


def restore(value: Any, state: Mapping[str, Any], first: bytes) -> None:
    """In place, so that views follow."""
    mujoco = sys.modules["mujoco"]
    if state["version"] != mujoco.__version__:
        raise ForkError(f"expected MuJoCo {state['version']}, as in the saved run; found {mujoco.__version__}")
    if state["model"] != zlib.crc32(first):
        raise ForkError("the MuJoCo model is not that of the saved run. Make the env as that run did")
    own = first if state["changes"] is None else zlib.decompress(state["changes"])
    saved = value.__new__(type(value))
    if type(value).__name__ == "MjData":
        saved.__setstate__(value.__getstate__()[: mujoco.mj_sizeModel(value.model)] + own)
        mujoco.mj_copyData(value, value.model, saved)
    elif own != serialized_model(value):
        saved.__setstate__(own)
        _copy_model(saved, value)
        if serialized_model(value) != own:
            raise ForkError("the saved run changed its MuJoCo model in a way that cannot be repeated")


def _copy_model(source: Any, target: Any) -> None:
    for name in dir(type(target)):
        member = getattr(type(target), name)
        if not isinstance(member, property) or name.startswith("_"):
            continue
        part = getattr(target, name)
        if isinstance(part, np.ndarray) and part.flags.writeable:
            part[...] = getattr(source, name)
        elif type(part).__name__ in _PARTS:
            _copy_model(getattr(source, name), part)
        elif isinstance(part, (int, float)) and member.fset is not None:
            setattr(target, name, getattr(source, name))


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
