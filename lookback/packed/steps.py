"""The steps of many episodes end to end, as a source for the reader."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from lookback.batches.draws import uniform
from lookback.batches.source import END, LOST, START
from lookback.items.steps import FLAGS
from lookback.items.values import Array
from lookback.storage.derived import Marks
from lookback.storage.joined import JoinedStore
from lookback.storage.store import Store


class Chunks(NamedTuple):
    """The lengths, start times and end flags of episodes or chunks, with an entry for each in every array."""

    lengths: Array
    lookbacks: Array
    t_started: Array
    terminated: Array
    truncated: Array
    last_obs_unknown: Array

    @property
    def flags(self) -> tuple[Array, Array, Array]:
        return self.terminated, self.truncated, self.last_obs_unknown

    def without_successor(self, terminated_too: bool = False) -> Array:
        """Which chunks have a last step that leads to an unknown observation."""
        is_unknown = self.last_obs_unknown & (self.lengths > 0)
        return is_unknown if terminated_too else is_unknown & ~self.terminated

    def last_rows(self, stops: Array) -> dict[str, Array]:
        """By kind of end, the last rows of the chunks that end so. The chunks stop at these rows."""
        has_steps = self.lengths > 0
        kinds = {name: getattr(self, name) & has_steps for name in FLAGS}
        kinds |= {"unknown": self.without_successor(), "unknown, terminated too": self.without_successor(True)}
        return {name: stops[mask] - 1 for name, mask in kinds.items()}

    def chosen(self, indices: Array) -> Chunks:
        return Chunks(*[column[indices] for column in self])


class Numbering(NamedTuple):
    """The `episode` number of each chunk, and the `step_id` of its first step."""

    episodes: Array
    first_ids: Array


class PackedSteps:
    """The steps of many chunks. Each takes a row of the `columns` for each step of its lookback, then of its own.

    Nothing changes it or its stores, so they may be shared.

    Args:
        last_obs: A row for each chunk, if there is a column `obs`. `stores["obs"]` has them after the `size` steps.
        numbering: For chunks that were picked out of more.

    Attributes:
        starts: The row of each chunk's index 0.
        stops: The row after each chunk's last step.
    """

    def __init__(
        self, columns: dict[Any, Store], last_obs: Store | None, chunks: Chunks, numbering: Numbering | None = None
    ) -> None:
        self.columns = columns
        self.last_obs = last_obs
        self.chunks = chunks
        self.stops = (chunks.lookbacks + chunks.lengths).cumsum()
        self.starts = self.stops - chunks.lengths
        self.size = self.border = int(self.stops[-1]) if len(self.stops) else 0
        self.stored = range(int(chunks.lengths.sum()))
        self.has_lookback = len(self.stored) < self.size
        self._numbering = numbering

    def with_columns(self, columns: Mapping[Any, Store]) -> PackedSteps:
        """The same steps with these columns too."""
        result = copy.copy(self)
        result.columns = {**self.columns, **columns}
        if "stores" in vars(self):
            result.stores = {**self.stores, **columns}
        return result

    @cached_property
    def stores(self) -> dict[Any, Store]:
        stores = dict(self.columns)
        if self.last_obs is not None:
            stores["obs"] = JoinedStore(stores["obs"], self.last_obs)
        for name in FLAGS:
            stores[name] = Marks(self.last_rows[name], self.size)
        return stores

    @cached_property
    def last_rows(self) -> dict[str, Array]:
        return self.chunks.last_rows(self.stops)

    @cached_property
    def longest(self) -> int:
        return int((self.chunks.lookbacks + self.chunks.lengths).max(initial=0))

    @cached_property
    def id_stops(self) -> Array:
        """For each chunk, the number of steps up to its end. Lookback does not count."""
        return self.chunks.lengths.cumsum() if self.has_lookback else self.stops

    def unknown_ends(self, terminated_too: bool) -> Store | None:
        return self._unknown_ends[terminated_too]

    @cached_property
    def _unknown_ends(self) -> list[Store | None]:
        both = self.last_rows["unknown"], self.last_rows["unknown, terminated too"]
        return [Marks(rows, self.size) if len(rows) else None for rows in both]

    def episode_index(self) -> PackedEpisodeIndex:
        return self._episode_index

    @cached_property
    def _episode_index(self) -> PackedEpisodeIndex:
        return PackedEpisodeIndex(self.starts, self.chunks.lengths)

    def own_rows(self) -> Array:
        """The rows of all steps but those of lookback."""
        return ranges(self.starts, self.chunks.lengths) if self.has_lookback else np.arange(self.size)

    def own_leaves(self, key: Any) -> list[Array]:
        """A column less its lookback, to read and not to change."""
        store = self.columns[key]
        return store.take(self.own_rows()) if self.has_lookback else store.view(slice(self.size))

    def first_observation(self, chunk: int) -> Any:
        """A copy of the observation at a chunk's index 0."""
        return self._observation(self.starts[chunk]) if self.chunks.lengths[chunk] else self.last_observation(chunk)

    def last_observation(self, chunk: int) -> Any:
        return self._observation(self.size + chunk)

    def _observation(self, row: int) -> Any:
        store = self.stores["obs"]
        return store.layout.read(store.take(np.array([row])), 0)

    def rows_of(self, ids: Array) -> Array:
        if not self.has_lookback:
            return ids
        chunk = self.id_stops.searchsorted(ids, "right")
        return ids + (self.stops[chunk] - self.id_stops[chunk])  # type: ignore[no-any-return]

    def fact(self, name: str, rows: Array) -> Array:
        numbering = self._numbering
        if name == "step_id" and numbering is None and not self.has_lookback:
            return rows.copy()
        chunk = np.minimum(self.chunk_of(rows), len(self.stops) - 1)
        if name == "episode":
            return chunk if numbering is None else numbering.episodes[chunk]
        index = rows - self.starts[chunk]
        if name == "t":
            return self.chunks.t_started[chunk] + index  # type: ignore[no-any-return]
        first = self.id_stops[chunk] - self.chunks.lengths[chunk] if numbering is None else numbering.first_ids[chunk]
        return np.where(index < 0, -1, first + index)

    def draw(self, generator: Generator, count: int) -> Array:
        return self.rows_of(uniform(generator, count, len(self.stored)))

    def masses_of(self, rows: Array) -> None:
        return None

    def chunk_of(self, rows: Array) -> Array:
        """The number of the chunk that each step lies in."""
        return self.stops.searchsorted(rows, "right")

    def after(self, rows: Array) -> Array:
        chunk = self.chunk_of(rows)
        later = rows + 1
        later = np.where(later == self.stops.take(chunk, mode="clip"), self.size + chunk, later) if len(rows) else rows
        return np.where((rows >= 0) & (rows < self.size), later, END)

    def around(self, rows: Array, offsets: Sequence[int]) -> Array:
        chunk, steps = self.chunk_of(rows), np.asarray(offsets)
        wanted: Array = rows[:, None] + steps
        stops = self.stops[chunk]
        if offsets[-1] > 0 and len(near := (wanted[:, -1] >= stops).nonzero()[0]):
            beyond = wanted[near] - stops[near, None]
            wanted[near] = np.where(beyond < 0, wanted[near], np.where(beyond, END, self.size + chunk[near, None]))
        if offsets[0] < 0:
            lookbacks = self.chunks.lookbacks[chunk]
            earliest = self.starts[chunk] - lookbacks - rows
            if len(near := (earliest > offsets[0]).nonzero()[0]):
                missing = np.where(lookbacks[near] >= self.chunks.t_started[chunk[near]], START, LOST)
                wanted[near] = np.where(steps < earliest[near, None], missing[:, None], wanted[near])
        return wanted

    def nearest(self, rows: Array, offset: int) -> Array:
        chunk = self.chunk_of(rows)
        return np.clip(rows + offset, self.starts[chunk] - self.chunks.lookbacks[chunk], self.stops[chunk] - 1)  # type: ignore[no-any-return]


def ranges(starts: Array, counts: Array, step: int = 1) -> Array:
    """`counts[i]` numbers from each `starts[i]` on, `step` apart, all end to end.

    >>> ranges(np.array([10, 50]), np.array([3, 2])).tolist()
    [10, 11, 12, 50, 51]
    """
    ends = np.cumsum(counts)
    total = int(ends[-1]) if len(ends) else 0
    return np.repeat(starts - (ends - counts) * step, counts) + np.arange(0, total * step, step)  # type: ignore[no-any-return]


def union(*parts: Array) -> Array:
    """The rows of all parts, each once and in order.

    `np.union1d` hashes since NumPy 2.3, which for a million rows takes about a hundred times as long as sorting.

    >>> union(np.array([7, 2, 7]), np.array([5, 2])).tolist()
    [2, 5, 7]
    """
    rows = np.sort(np.concatenate(parts))
    is_new = np.ones(len(rows), bool)
    is_new[1:] = rows[1:] != rows[:-1]
    return rows[is_new]


def without(rows: Array, *others: Array) -> Array:
    """The rows that are in none of the others, each once and in order.

    >>> without(np.array([7, 2, 7, 5, 3]), np.array([5, 5]), np.array([3, 9])).tolist()
    [2, 7]
    """
    return np.setdiff1d(union(rows), union(*others), assume_unique=True)


class PackedEpisodeIndex:
    """An `EpisodeIndex` whose segments are the chunks that have steps, less their lookback."""

    def __init__(self, starts: Array, lengths: Array) -> None:
        self._starts = starts[lengths > 0]
        self._lengths = lengths[lengths > 0]

    def places(self, rows: Array) -> tuple[Array, Array]:
        segments = self._starts.searchsorted(rows, "right") - 1
        return segments, rows - self._starts[segments]

    def lengths(self, segments: Array) -> Array:
        return self._lengths[segments]

    def rows_at(self, segments: Array, indices: Array) -> Array:
        return self._starts[segments] + indices

    def neighbours(self, segments: Array, direction: int) -> Array:
        return (segments + direction) % len(self._starts)  # type: ignore[no-any-return]
