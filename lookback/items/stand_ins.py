"""Stand-ins for arrays in a state, so that large data goes to a file and back with no copy in between."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Stacked:
    """Arrays that stand for their concatenation."""

    def __init__(self, parts: list[NDArray[Any]]) -> None:
        self.parts = parts
        self.dtype = parts[0].dtype
        self.ndim = parts[0].ndim
        self.shape = (sum(map(len, parts)), *parts[0].shape[1:])
        self.size = sum(part.size for part in parts)

    def __len__(self) -> int:
        return self.shape[0]


class Streamed(ABC):
    """An array whose bytes come in pieces, once, while it is saved."""

    def __init__(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self.dtype, self.shape, self.ndim, self.size = dtype, shape, len(shape), math.prod(shape)

    @abstractmethod
    def pieces(self) -> Iterator[Any]:
        """Each is valid until the next is asked for."""

    def __len__(self) -> int:
        return self.shape[0]


class Unread(ABC):
    """An array that is still in its file. It can be read once, and after those that came before it."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @abstractmethod
    def read_into(self, target: NDArray[Any]) -> None:
        """Fill a contiguous array of this shape and dtype."""

    @abstractmethod
    def read(self) -> NDArray[Any]:
        """An array that nobody else holds. It may be mapped from the file."""

    def __len__(self) -> int:
        return self.shape[0]


def as_read(values: Any) -> Any:
    """An array, whether or not it was still in its file."""
    return values.read() if isinstance(values, Unread) else values
