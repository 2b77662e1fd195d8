"""Copying arrays and tensors so that what shared memory before shares it after."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Collection
from itertools import pairwise
from typing import Any

import numpy as np

from lookback.forking.mujoco import Simulations, is_whole, may_be_view
from lookback.items.values import Array


class Memory:
    """Copies the arrays, tensors and simulations of one fork, outside its pickle stream."""

    def __init__(self) -> None:
        self._memo: dict[int, Any] = {}  # As `copy.deepcopy` keeps it.
        self._known: dict[int, Any] = {}  # The originals that were asked for here.
        self.simulations = Simulations()
        self._blocks: list[Array] = []
        self._tensors: list[Any] = []

    def pair(self, original: Any, twin: Any) -> None:
        """Register `twin` as the copy of `original`, so that views of the original follow."""
        if is_whole(original):
            self.simulations.pair(original, twin)
        elif isinstance(original, np.ndarray) and isinstance(twin, np.ndarray) and original.flags.owndata:
            self._once(original, lambda _: twin)

    def deep(self, value: Any) -> Any:
        """Copy an object that has a `__deepcopy__` of its own."""
        self._known[id(value)] = value
        torch = sys.modules.get("torch")
        if torch is not None and torch.is_tensor(value) and value.is_cpu and not value.is_sparse:
            self._tensors.append(value)
        return copy.deepcopy(value, self._memo)

    def array(self, array: Array) -> Array:
        self._known[id(array)] = array
        base = array.base
        while _is_array(base) and _is_array(getattr(base, "base", None)):
            base = getattr(base, "base", None)
        if isinstance(base, np.ndarray) and base.flags.forc and base.dtype.kind != "O" and array.size:
            offset = array.ctypes.data - base.ctypes.data
            return np.ndarray(array.shape, array.dtype, self.array(base).ravel("K").data, offset, array.strides)
        if id(array) not in self._memo:
            self._blocks.append(array)
        return self._once(array, lambda original: original.copy("K"))  # type: ignore[no-any-return]

    def followed(self, view: Any) -> Any:
        """The copy of what may be a view of MuJoCo's memory. All models and data must have been met by now."""
        twin = self.simulations.followed(view)
        if twin is not None:
            return twin
        return self.array(view) if isinstance(view, np.ndarray) else self.deep(view)

    def check(self, pickled: Callable[[], Collection[Any]]) -> None:
        """Refuse a fork in which something shared was copied twice. `pickled` gives the objects in the stream."""
        if self.simulations:
            within_members = [value for value in self._memo.get(id(self._memo), ()) if id(value) not in self._known]
            if any(map(may_be_view, within_members)) or any(
                self.simulations.holds(t.data_ptr()) for t in self._tensors
            ):
                raise TypeError("a tensor, or a member with its own __deepcopy__, keeps a view of MuJoCo's memory")
        if id(self._memo) in self._memo:
            for value in pickled():
                is_harmless = id(value) in self._known or isinstance(value, (tuple, frozenset, np.dtype, np.generic))
                if id(value) in self._memo and not is_harmless:
                    raise TypeError(f"a member with its own __deepcopy__ shares a {type(value).__name__} with the rest")
        if self._tensors or not all(block.flags.owndata for block in self._blocks):
            spans = [(block.ctypes.data, block.nbytes) for block in self._blocks if block.nbytes and block.flags.forc]
            spans += {(s.data_ptr(), s.nbytes()) for s in (t.untyped_storage() for t in self._tensors) if s.nbytes()}
            if any(start + size > following for (start, size), (following, _) in pairwise(sorted(spans))):
                raise TypeError("two of its arrays or tensors share memory in a way that a copy cannot follow")

    def _once(self, value: Any, make: Callable[[Any], Any]) -> Any:
        if id(value) not in self._memo:
            self._known[id(value)] = value
            self._memo[id(value)] = make(value)
        return self._memo[id(value)]


def _is_array(value: Any) -> bool:
    """Whether a value is an array, or the stand-in through which a strided view reaches its array."""
    return isinstance(value, np.ndarray) or type(value).__name__ == "DummyArray"
