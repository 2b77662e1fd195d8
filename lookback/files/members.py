"""The arrays of a member of an archive, in the three ways that a reader wants them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np

from lookback.errors import CorruptFileError
from lookback.files.archive import OpenMember
from lookback.items.stand_ins import Unread
from lookback.items.values import Array

Shapes = list[tuple[int, ...]]


def shaped(flat: Array, shapes: Shapes) -> list[Array]:
    """Views of one flat array, one after the other."""
    return [flat[start : start + size].reshape(shape) for start, size, shape in _places(len(flat), shapes)]


def blank_arrays(member: OpenMember, shapes: Shapes) -> list[Array]:
    """Arrays of these shapes that take no memory, for a check that looks at no values."""
    return shaped(np.broadcast_to(np.zeros(1, member.dtype), member.size), shapes)


def unread_arrays(member: OpenMember, shapes: Shapes) -> list[Any]:
    """Arrays that their owner reads straight to where it wants them."""
    return [_Part(member, start, shape) for start, _, shape in _places(member.size, shapes)]


class _Part(Unread):
    """One array within an open member, which is read only when its owner asks for it."""

    def __init__(self, member: OpenMember, start: int, shape: tuple[int, ...]) -> None:
        self.dtype = member.dtype
        self.shape = shape
        self._member = member
        self._start = start

    def read_into(self, target: Array) -> None:
        self._member.read_into(self._start, target)

    def read(self) -> Array:
        return self._member.read(self._start, math.prod(self.shape)).reshape(self.shape)


def _places(total: int, shapes: Shapes) -> Iterator[tuple[int, int, tuple[int, ...]]]:
    sizes = list(map(math.prod, shapes))
    if sum(sizes) != total:
        raise CorruptFileError(f"expected arrays of {total:,} values in all, found shapes for {sum(sizes):,}")
    return zip(accumulate(sizes, initial=0), sizes, shapes, strict=False)
