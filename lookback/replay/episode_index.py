"""The segments of a ring, with the slots of each side by side, so that any step of a segment is one look away.

Only some reads need it. So writes know nothing of it: a read brings it up to date, at a cost in proportion to the steps
that have come since.
"""

from __future__ import annotations

from collections.abc import Sized
from typing import Protocol

import numpy as np

from lookback.items.values import Array
from lookback.packed.steps import ranges

_SPARE = 1024


class LinkedSlots(Protocol):
    """What the index reads of the ring that owns it. `Ring` describes these."""

    capacity: int
    count: int
    prev: Array
    t: Array

    @property
    def free(self) -> Sized: ...
    @property
    def last_rows(self) -> int: ...
    @property
    def oldest(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def stored(self) -> range: ...
    def rows_of(self, ids: Array) -> Array: ...
    def ids_of(self, slots: Array, /) -> Array: ...


class RingEpisodeIndex:
    """An `EpisodeIndex`. Segments are numbered in the order in which it met them.

    The slot of a segment's step at time t is `pool[origin + t]`. A segment that outgrows its stretch of the pool
    moves to one twice as long. Nothing is reused: when the pool or the numbers run out, the ring makes a new index.
    """

    def __init__(self, ring: LinkedSlots) -> None:
        self._ring = ring
        self._stored = range(ring.oldest, ring.oldest)  # The ids that it knows.
        self._segment_of = np.zeros(ring.capacity, np.int64)  # For each slot.
        self._pool = np.zeros(4 * ring.size + _SPARE, np.int64)
        self._used = 0
        most_segments = 2 * (ring.last_rows - len(ring.free)) + _SPARE
        self._count = 0
        # For each segment: the id of its first step; the times of its oldest stored step, after its newest, and
        # after the last that it has room for.
        self._first_ids, self._starts, self._stops, self._limits, self._origins = np.zeros((5, most_segments), np.int64)
        self._whole_from = 0  # The segments from this one on have lost no step.
        self._cut = np.zeros(0, np.int64)  # The earlier ones that still have some, by their oldest stored steps.

    @property
    def nbytes(self) -> int:
        return self._segment_of.nbytes + self._pool.nbytes + 5 * self._starts.nbytes

    def catch_up(self) -> bool:
        """False if there is no room. It is then of no use any more, as it is after an interrupt."""
        ring, known = self._ring, self._stored
        if known.stop == ring.count:
            return True
        if ring.oldest > known.start:
            evicted = np.arange(known.start, min(ring.oldest, known.stop))
            np.add.at(self._starts, self._segment_of[ring.rows_of(evicted)], 1)
        self._stored = ring.stored
        return self._add(np.arange(max(known.stop, ring.oldest), ring.count))

    def places(self, rows: Array) -> tuple[Array, Array]:
        segments = self._segment_of[rows]
        return segments, self._ring.t[rows] - self._starts[segments]

    def lengths(self, segments: Array) -> Array:
        return self._stops[segments] - self._starts[segments]

    def rows_at(self, segments: Array, indices: Array | int) -> Array:
        return self._pool[self._origins[segments] + self._starts[segments] + indices]

    def neighbours(self, segments: Array, direction: int) -> Array:
        """The nearer of the neighbour among the whole segments, and that among those that eviction has cut."""
        cut = self._cut_segments()
        own, whole_ids = self._oldest_ids(segments), self._first_ids[self._whole_from : self._count]
        candidates = []
        if len(whole_ids):
            candidates.append(self._whole_from + _beside(whole_ids, own, direction))
        if len(cut):
            candidates.append(cut[_beside(self._oldest_ids(cut), own, direction)])
        if len(candidates) == 1:
            return candidates[0]
        distances = [(direction * (self._oldest_ids(found) - own) - 1) % self._ring.capacity for found in candidates]
        return np.where(distances[0] < distances[1], *candidates)

    def _oldest_ids(self, segments: Array) -> Array:
        return self._ring.ids_of(self.rows_at(segments, 0))

    def _cut_segments(self) -> Array:
        whole_from = int(self._first_ids[: self._count].searchsorted(self._stored.start))
        cut = np.concatenate([self._cut, np.arange(self._whole_from, whole_from)])
        cut = cut[self.lengths(cut) > 0]
        cut = cut[self._oldest_ids(cut).argsort()]
        self._cut, self._whole_from = cut, whole_from  # One statement that calls nothing, and so its own commit.
        return cut

    def _add(self, ids: Array) -> bool:
        ring = self._ring
        slots = ring.rows_of(ids)
        prev, t = ring.prev[slots], ring.t[slots]
        segments = self._segment_of.take(prev, mode="clip")  # Right for the steps that follow known ones.
        if len(heads := (prev < 0).nonzero()[0]):
            new = slice(self._count, self._count + len(heads))
            if new.stop > len(self._starts):
                return False
            segments[heads] = np.arange(new.start, new.stop)
            self._first_ids[new] = ids[heads]
            self._starts[new] = self._limits[new] = t[heads]
            self._count = new.stop
        segments = segments[earliest_linked(np.where(prev < 0, -1, ring.ids_of(prev) - ids[0]))]
        self._segment_of[slots] = segments
        np.maximum.at(self._stops, segments, t + 1)
        outgrown = segments[t >= self._limits[segments]]
        if len(outgrown) and not self._move(np.unique(outgrown)):
            return False
        self._pool[self._origins[segments] + t] = slots
        return True

    def _move(self, segments: Array) -> bool:
        starts, lengths = self._starts[segments], self.lengths(segments)
        held = self._limits[segments] - starts
        sizes = np.where(held > 0, 2 * lengths, lengths)  # A segment that comes whole needs no room to spare.
        stops = self._used + sizes.cumsum()
        if stops[-1] > len(self._pool):
            return False
        self._pool[ranges(stops - sizes, held)] = self._pool[ranges(self._origins[segments] + starts, held)]
        self._origins[segments] = stops - sizes - starts
        self._limits[segments] = starts + sizes
        self._used = int(stops[-1])
        return True


def earliest_linked(before: Array) -> Array:
    """For each of some steps, the earliest among them that it follows. `before` is negative where that is itself."""
    earliest = np.where(before < 0, np.arange(len(before)), before)
    while not np.array_equal(further := earliest[earliest], earliest):
        earliest = further
    return earliest


def _beside(ascending: Array, values: Array, direction: int) -> Array:
    """The place of the next greater or smaller entry, as if they stood in a circle."""
    places = ascending.searchsorted(values, "right") if direction > 0 else ascending.searchsorted(values) - 1
    return places % len(ascending)
