"""One key over all the steps of a source, whole or a block at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lookback.batches.keys import check_keys, part_in, store_named
from lookback.batches.source import Source
from lookback.items.accessors import Leaf
from lookback.items.layout import Layout, layout_of_item
from lookback.items.values import Array

_BLOCK_NUMBERS = 1 << 19
_FACT = layout_of_item(np.int64(0))


class Column:
    """A field or a part of one, a fact or `next_obs`, in its stored precision."""

    def __init__(self, source: Source, key: Any) -> None:
        check_keys(source, [key], ("next_obs",), "key", KeyError)
        self._source = source
        self._key = part_in(source, key).key
        self._store = store_named(source, key)
        self.layout: Layout = _FACT if self._store is None else self._store.layout

    def at(self, rows: Array) -> list[Array]:
        """Its leaves at these steps."""
        if self._store is None:
            return [self._source.fact(self._key, rows)]
        return self._store.take(self._rows_in_store(rows))

    def blocks_of_leaf(self, index: int) -> Iterator[Array]:
        """The values of one leaf at all steps, a few megabytes at a time. No other leaf is read."""
        for rows in self._blocks_of_rows(self.layout.leaves[index : index + 1]):
            if self._store is None:
                yield self._source.fact(self._key, rows)
            else:
                yield self._store.take_leaf(index, self._rows_in_store(rows))

    def leaves(self) -> list[Array]:
        """Its leaves at all steps, oldest first."""
        stored = self._source.stored
        return self.at(self._source.rows_of(np.arange(stored.start, stored.stop)))

    def blocks(self) -> Iterator[tuple[Array, list[Array]]]:
        """The rows and the leaves of all steps, a few megabytes at a time."""
        for rows in self._blocks_of_rows(self.layout.leaves):
            yield rows, self.at(rows)

    def _blocks_of_rows(self, leaves: Sequence[Leaf]) -> Iterator[Array]:
        for part in blocks_of(self._source.stored, leaves):
            yield self._source.rows_of(np.arange(part.start, part.stop))

    def _rows_in_store(self, rows: Array) -> Array:
        return self._source.after(rows) if self._key == "next_obs" else rows


def blocks_of(numbers: range, leaves: Sequence[Leaf]) -> Iterator[range]:
    """Parts of a range, each for as many items with these leaves as make a few megabytes."""
    size = max(_BLOCK_NUMBERS // max(sum(math.prod(leaf.shape) for leaf in leaves), 4), 1)
    return (numbers[start : start + size] for start in range(0, len(numbers), size))
