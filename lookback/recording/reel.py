"""One field of a vector env over time: a row per step, and a lane per env."""

from __future__ import annotations

from typing import Any

import numpy as np

from lookback.batches.keys import blanks, gather
from lookback.buffers import reading
from lookback.buffers.buffer import InfiniteLookbackBuffer, assemble
from lookback.buffers.indexing import check_padding
from lookback.buffers.writing import Field
from lookback.items.layout import Layout, layout_before_items, split_batch
from lookback.items.spaces import Space
from lookback.items.values import Array
from lookback.storage.arrays import Columns


class Reel:
    """A whole vector step is one item of `columns`, so storing it is one write per leaf."""

    def __init__(self, name: str, space: Space | None, num_envs: int) -> None:
        self.field = Field(name, space, True)
        self.num_envs = num_envs
        self.has_layout = False  # Until the first row, the layout is a guess that only shapes empty windows.
        self.columns = Columns.empty(layout_before_items(space).batched(num_envs))

    @property
    def layout(self) -> Layout:
        """That of one env's item."""
        return self.columns.layout.unbatched

    def staged(self, batch: Any) -> Columns:
        """The columns with one more row; `commit` makes them this reel's."""
        columns = self.columns
        if columns.size and columns.layout.write(columns.arrays, columns.size, batch):
            return Columns(columns.layout, columns.arrays, columns.size + 1)
        if self.has_layout:
            leaves = self.layout.split_batch(batch, self.field.name)
        else:
            layout, leaves = split_batch(batch, self.field.space, self.field.name)
            columns = Columns.empty(layout.batched(self.num_envs))
        if leaves and len(leaves[0]) != self.num_envs:
            raise ValueError(f"{self.field.name}: expected {self.num_envs} rows, one per env, found {len(leaves[0])}")
        return columns.extended([leaf[None] for leaf in leaves], 1)

    def commit(self, columns: Columns) -> None:
        self.columns, self.has_layout = columns, True

    def lane(self, env: int, start: int, stop: int, lookback: int) -> InfiniteLookbackBuffer:
        """A copy of some rows of one env."""
        arrays, layout = self.columns.arrays, self.columns.layout
        lanes = [arrays[0][start:stop, env].copy()] if layout.is_array else [a[start:stop, env].copy() for a in arrays]
        return assemble(Columns(layout.unbatched, lanes, stop - start), lookback, self.field)

    def window(self, k: int, real: Array, repeat: bool, one_hot: bool) -> Any:
        """The last `k` rows, env first. `real` counts the rows of each env that belong to its running episode."""
        layout, size, count = self.layout, self.columns.size, self.num_envs
        check_padding(k - 1, layout.item_bytes * count)
        ages, real = np.arange(k - 1, -1, -1), real[:, None]
        blank = blanks(np.broadcast_to(real == 0, (count, k)) if repeat else ages >= real)
        rows = (size - 1 - np.minimum(ages, real - 1)) * count + np.arange(count)[:, None]
        flat = [array[:size].reshape(size * count, *array.shape[2:]) for array in self.columns.arrays]
        if not size:
            flat = layout.allocate(1)
        if not one_hot:
            return gather(layout, flat, rows, blank)
        is_real = np.ones((count, k), bool)
        if blank is not None:
            is_real[blank] = False
        encoded = reading.one_hot_leaves(layout, Columns(layout, flat, 0).take(rows[is_real]), self.field)
        leaves = [np.zeros((count, k, *leaf.shape[1:]), leaf.dtype) for leaf in encoded]
        for leaf, values in zip(leaves, encoded, strict=True):
            leaf[is_real] = values
        return layout.build(leaves)


def last_row(columns: Columns) -> Any:
    """The newest vector step, as views."""
    return columns.layout.build([array[columns.size - 1] for array in columns.arrays])
