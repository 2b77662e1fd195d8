"""Reading the rows of a table's episodes, from the front to the back, as packed steps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from lookback.episodes.fields import as_scalars
from lookback.items.dtypes import DType
from lookback.items.layout import layout_of_item
from lookback.items.structure import Path
from lookback.items.values import Array
from lookback.packed.flat.boundaries import Boundaries
from lookback.packed.flat.readers import Reader, rows_per_block
from lookback.packed.steps import Chunks, PackedSteps, ranges
from lookback.storage.arrays import ArrayStore
from lookback.storage.derived import Picked
from lookback.storage.store import Store


class FieldRows(NamedTuple):
    """The reader of a field, and for each episode the row that its first step has there."""

    reader: Reader
    firsts: Array


class TableRows:
    """The steps of one table.

    Args:
        known: The readers of its known columns.
        fields: All that steps have but observations.
        obs_dtypes: By their paths, the dtypes that hold the observations of all tables.
    """

    def __init__(
        self,
        known: Mapping[str, Reader],
        fields: dict[Any, FieldRows],
        found: Boundaries,
        obs_dtypes: Mapping[Path, DType],
    ) -> None:
        self._obs, self._next_obs = known["obs"], known.get("next_obs")
        self._fields = fields
        self._found = found
        self._layout = self._obs.layout.as_arrays.with_dtypes([obs_dtypes[path] for path in self._obs.layout.paths])

    def blocks(self, is_whole: bool) -> Iterator[tuple[PackedSteps, Array]]:
        """Chunks, and the number of the episode of each. Unless `is_whole`, they come a few megabytes at a time."""
        lengths = self._found.chunks.lengths
        most = max(int(lengths.sum()), 1) if is_whole else rows_per_block(self._row_bytes())
        counts = -(-lengths // most)
        episodes, offsets = np.arange(len(lengths)).repeat(counts), ranges(np.zeros_like(counts), counts, most)
        sizes = np.minimum(lengths[episodes] - offsets, most)
        stops, start = sizes.cumsum(), 0
        while start < len(sizes):
            own = slice(start, int(stops.searchsorted(stops[start] - sizes[start] + most, "right")))
            yield self._steps(episodes[own], offsets[own], sizes[own]), episodes[own]
            start = own.stop

    def _row_bytes(self) -> int:
        """The bytes of one step in memory. Frames that stay video are not decoded, and so do not count."""
        first = self._obs.read(0, 1)
        leaves = enumerate(first.layout.leaves)
        own = sum(leaf.nbytes for index, leaf in leaves if first.video_of(index, np.zeros(0, np.int64)) is None)
        return own + sum(field.reader.layout.item_bytes for field in self._fields.values())

    def _steps(self, episodes: Array, offsets: Array, sizes: Array) -> PackedSteps:
        found, whole = self._found, self._found.chunks.chosen(episodes)
        is_end = offsets + sizes == whole.lengths
        chunks = Chunks(sizes, whole.lookbacks, whole.t_started + offsets, *[flags & is_end for flags in whole.flags])
        firsts = found.obs_firsts[episodes] + offsets
        lasts = np.where(is_end, found.obs_lasts[episodes], firsts + sizes)
        obs = self._in_common_dtypes(self._obs.read(int(firsts[0]), int(lasts[-1]) + 1))
        last_obs: Store = Picked(obs, lasts - firsts[0])
        if self._next_obs is not None and len(ended := np.flatnonzero(is_end & found.has_next_obs[episodes])):
            given = _picked(self._next_obs, lasts[ended])
            last_obs = ArrayStore.taken(last_obs, np.arange(len(lasts)))
            last_obs.put(ended, obs.layout.aligned(given.layout, given.take(np.arange(len(ended))), "next_obs"))
        columns: dict[Any, Store] = {"obs": Picked(obs, ranges(firsts - firsts[0], sizes))}
        for key, (reader, own_firsts) in self._fields.items():
            columns[key] = _picked(reader, ranges(own_firsts[episodes] + offsets, sizes))
        if "reward" in self._fields:
            reward = as_scalars(ArrayStore.taken(columns["reward"], np.arange(sizes.sum())))
        else:
            reward = ArrayStore.zeros(layout_of_item(0.0).as_arrays, int(sizes.sum()))
        core = {"obs": columns["obs"], "action": columns["action"], "reward": reward}
        return PackedSteps(core | columns | core, last_obs, chunks)

    def _in_common_dtypes(self, store: Store) -> Store:
        if store.layout.dtypes == self._layout.dtypes:
            return store
        return ArrayStore(self._layout, self._layout.concatenated([store.view(slice(store.size))]), store.size)


def _picked(reader: Reader, rows: Array) -> Store:
    """These ascending rows of a column."""
    return Picked(reader.read(int(rows[0]), int(rows[-1]) + 1), rows - rows[0])
