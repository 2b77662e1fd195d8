"""`Grid`: where the steps of some episodes lie in arrays with a row for each time and a column for each env."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from lookback.items.trees import map_leaves
from lookback.items.values import Array
from lookback.memory import check_memory
from lookback.packed.choice import Chosen
from lookback.packed.steps import ranges

_BYTES_PER_CELL = 2  # For `first` and `valid`, which every batch has.


class Grid(NamedTuple):
    """The cells of `unroll`. Each env's chunks lie one below the other, in their order.

    Attributes:
        cells: For each step, its place in the grid, counted row by row.
        first: For each cell, whether its step does not go on from the one above it.
    """

    cells: Array
    first: Array

    @staticmethod
    def of(chosen: Chosen) -> Grid:
        chunks, envs = chosen.steps.chunks.chosen(chosen.chunks), chosen.env_indices()
        width = int(envs.max(initial=-1)) + 1  # An env whose only chunk has no steps still has a column.
        envs = envs[chosen.has_steps]
        order = np.argsort(envs, kind="stable")
        lengths, is_top = chunks.lengths[order], np.diff(envs[order], prepend=-1) > 0
        before = lengths.cumsum() - lengths
        tops = np.empty_like(before)  # The row of each chunk's first step.
        tops[order] = before - np.maximum.accumulate(np.where(is_top, before, 0))
        height = int((tops + chunks.lengths).max(initial=0))
        check_memory(height * width * _BYTES_PER_CELL, f"a batch of {height:,} rows for {width:,} envs")

        is_first = chunks.t_started == 0
        if len(later := np.flatnonzero(~is_top & ~is_first[order])):  # It starts in mid-episode, below another chunk.
            own, above, ids = order[later], order[later - 1], chosen.seams().ids
            is_other = [ids[a] != ids[b] for a, b in zip(chosen.chunks[own], chosen.chunks[above], strict=True)]
            is_first[own] = is_other | (chunks.t_started[own] != (chunks.t_started + chunks.lengths)[above])
        first = np.zeros((height, width), bool)
        first[tops[is_first], envs[is_first]] = True
        return Grid(ranges(tops * width + envs, chunks.lengths, max(width, 1)), first)

    @property
    def size(self) -> int:
        return self.first.size

    def laid_out(self, values: Any, fill: int) -> Any:
        """Values with a row per step, in their cells. The other cells have `fill`."""

        def leaf_in_cells(leaf: Array) -> Array:
            result = np.full((self.size, *leaf.shape[1:]), fill, leaf.dtype)
            result[self.cells] = leaf
            return result.reshape(*self.first.shape, *leaf.shape[1:])

        return map_leaves(leaf_in_cells, values)
