"""Ragged items: arrays whose first length varies from step to step. A leaf holds each as one object."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from lookback.arguments import shown
from lookback.items import dtypes
from lookback.items.dtypes import DType
from lookback.items.spaces import Ragged
from lookback.items.values import Array, numbers_in, object_array

_DECLARED_BY_SPACES = ("obs", "next_obs", "final_obs", "observations", "action", "actions")
_NEVER_RAGGED = ("reward", "rewards", "terminated", "truncated")


def ragged_spaces(names: Any) -> dict[Any, Any]:
    """The spaces of the extras that the argument `ragged` lists."""
    if isinstance(names, (str, bytes, Mapping)) or not isinstance(names, Iterable):
        raise TypeError(f"ragged: expected a list of the names of extras, such as ['logp'], found {shown(names)}")
    spaces = {name: Ragged() for name in names}
    for name in spaces.keys() & {*_DECLARED_BY_SPACES, *_NEVER_RAGGED}:
        raise ValueError(f"ragged: expected the names of extras, found {name!r}{how_to_declare(name)}")
    return spaces


def has_first_axis(value: Any) -> bool:
    """Whether a value is a list, a tuple, or an array or tensor with an axis."""
    return isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0


def ragged_item(value: Any, name: str) -> Array:
    """One step's value as an array, which may share its memory."""
    numbers = numbers_in(value)
    if numbers is None or not numbers.ndim:
        raise ValueError(f"{name}: expected an array of numbers of any length for each step, found {shown(value)}")
    return numbers


def how_to_declare(name: Any) -> str:
    """The end of an error message for a field whose first length has changed."""
    if name in (*_NEVER_RAGGED, "item"):  # The last is what errors call a buffer outside of an episode.
        return ""
    if name in _DECLARED_BY_SPACES:
        return " (if that length varies, give it a Sequence space with stack=True)"
    return " (if that length varies, list the extra in ragged=[...], or give add_field the shape (None,))"


def is_padding(entry: Any) -> bool:
    """Whether an entry of a leaf of objects stands where there is no step."""
    return type(entry) is int and not entry


class RaggedSpec(NamedTuple):
    """What `add_field` has declared of a ragged field: the dtype of its items, and their shape after the first axis."""

    dtype: DType
    shape: tuple[int, ...]

    def leaf(self, rows: Iterable[Any], name: str) -> Array:
        """Copies of these items, as declared."""
        return object_array(self._item(row, name) for row in rows)

    def _item(self, value: Any, name: str) -> Array:
        array = np.zeros(0) if is_padding(value) else ragged_item(value, name)
        if not array.size and array.ndim == 1:
            return np.zeros((0, *self.shape), self.dtype)
        if array.shape[1:] != self.shape:
            raise ValueError(f"{name}: expected shape {(None, *self.shape)}, found {array.shape}")
        if not dtypes.holds(self.dtype, array):
            found = dtypes.first_not_held(self.dtype, array)
            raise ValueError(f"{name}: expected a value that {self.dtype} holds, found {found}")
        return array.astype(self.dtype)


def bytes_in(item: Any) -> int:
    """The memory that an object within a leaf takes."""
    if isinstance(item, np.ndarray):
        return item.nbytes + (sum(map(bytes_in, item.flat)) if item.dtype.hasobject else 0)
    if isinstance(item, (dict, list, tuple)):
        return sum(map(bytes_in, item.values() if isinstance(item, dict) else item))
    return 0 if item is None or is_padding(item) else sys.getsizeof(item)
