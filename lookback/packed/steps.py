"""The steps of many episodes end to end, as a source for the reader."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lookback.batches.source import END, LOST, START
from lookback.items.layout import layout_of_item
from lookback.items.values import Array
from lookback.storage.arrays import ArrayStore
from lookback.storage.store import Store

FLAG = layout_of_item(np.False_)


class Chunks(NamedTuple):
    """Episodes or chunks of them, with an entry for each in every array."""

    lengths: Array
    lookbacks: Array
    t_started: Array
    terminated: Array
    truncated: Array


class PackedSteps:
    """Each chunk takes a row for each step of its lookback, and then for each of its own.

    `stores["obs"]` goes on after those `size` rows with the last observation of each chunk.

    Attributes:
        starts: The row of each chunk's index 0.
        stops: The row after each chunk's last step.
    """

    def __init__(self, stores: dict[Any, Store], chunks: Chunks) -> None:
        self.chunks = chunks
        self.stops = np.cumsum(chunks.lookbacks + chunks.lengths)
        self.starts = self.stops - chunks.lengths
        self.size = int(self.stops[-1]) if len(self.stops) else 0
        self.stores = stores
        if "terminated" not in stores:
            self.stores = stores | {name: self._flags(getattr(chunks, name)) for name in ("terminated", "truncated")}

    @property
    def longest(self) -> int:
        return int((self.chunks.lookbacks + self.chunks.lengths).max(initial=0))

    def own_rows(self) -> Array:
        """The rows of all steps but those of lookback."""
        if not self.chunks.lookbacks.any():
            return np.arange(self.size)
        return ranges(self.starts, self.chunks.lengths)

    def chunk_of(self, rows: Array) -> Array:
        """The number of the chunk that each step lies in."""
        return self.stops.searchsorted(rows, "right")

    def after(self, rows: Array) -> Array:
        chunk = self.chunk_of(rows)
        later = rows + 1
        later = np.where(later == self.stops.take(chunk, mode="clip"), self.size + chunk, later) if len(rows) else rows
        return np.where((rows >= 0) & (rows < self.size), later, END)

    def around(self, rows: Array, offsets: Sequence[int]) -> Array:
        chunk = self.chunk_of(rows)[:, None]
        wanted = rows[:, None] + np.asarray(offsets)
        if offsets[-1] > 0:
            beyond = wanted - self.stops[chunk]
            wanted = np.where(beyond < 0, wanted, np.where(beyond == 0, self.size + chunk, END))
        if offsets[0] < 0:
            lookbacks = self.chunks.lookbacks[chunk]
            missing = np.where(lookbacks >= self.chunks.t_started[chunk], START, LOST)
            earliest = self.starts[chunk] - lookbacks - rows[:, None]
            wanted = np.where(np.asarray(offsets) < earliest, missing, wanted)
        return wanted  # type: ignore[no-any-return]

    def nearest(self, rows: Array, offset: int) -> Array:
        chunk = self.chunk_of(rows)
        return np.clip(rows + offset, self.starts[chunk] - self.chunks.lookbacks[chunk], self.stops[chunk] - 1)  # type: ignore[no-any-return]

    def _flags(self, by_chunk: Array) -> ArrayStore:
        flags = np.zeros(self.size, bool)
        flags[self.stops[by_chunk & (self.chunks.lengths > 0)] - 1] = True
        return ArrayStore(FLAG, [flags], self.size)


def ranges(starts: Array, counts: Array, step: int = 1) -> Array:
    """For each start that many numbers from it on, all end to end.

    >>> ranges(np.array([10, 50]), np.array([3, 2])).tolist()
    [10, 11, 12, 50, 51]
    """
    ends = np.cumsum(counts)
    total = int(ends[-1]) if len(ends) else 0
    return np.repeat(starts - (ends - counts) * step, counts) + np.arange(0, total * step, step)  # type: ignore[no-any-return]
