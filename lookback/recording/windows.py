"""The last values of a field, for an actor: the reader's padded window, ending with the newest value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lookback.batches.source import START
from lookback.batches.windows import check_reach, repeating_first, window
from lookback.buffers.reading import one_hot_leaves
from lookback.buffers.writing import Traits
from lookback.items.layout import layout_before_items
from lookback.items.values import Array, own_objects
from lookback.storage.arrays import ArrayStore
from lookback.storage.store import Store


class WindowShape(NamedTuple):
    """The checked arguments of `window`."""

    k: int
    repeat: bool
    one_hot: bool


class Recent(NamedTuple):
    """A `Timeline` that only looks back from each env's newest row."""

    counts: Array  # How many rows of each env belong to its running episode.
    stride: int  # How far apart an env's rows lie.

    def around(self, rows: Array, offsets: Sequence[int]) -> Array:
        steps = np.asarray(offsets)
        return np.where(steps > -self.counts[:, None], rows[:, None] + steps * self.stride, START)

    def nearest(self, rows: Array, offset: int) -> Array:
        return np.where(self.counts > 0, rows + np.maximum(offset, 1 - self.counts) * self.stride, START)


def last_values(
    store: Store | None, newest: Array, recent: Recent, shape: WindowShape, traits: Traits, env_axis: bool
) -> Any:
    """A window for each of the `newest` rows or, with no `env_axis`, just the first's. The store may not exist yet."""
    if store is None or not store.size:
        store = ArrayStore.zeros(layout_before_items(traits.space) if store is None else store.layout, 1)
    if not env_axis and not shape.one_hot and recent.counts[0] >= shape.k:  # One env, and nothing to pad.
        return store.gather(np.arange(newest.item() + 1 - shape.k, newest.item() + 1))
    check_reach(store.layout, len(newest), shape.k, recent.counts.item(recent.counts.argmax()))
    rows = recent.around(newest, np.arange(1 - shape.k, 1))  # type: ignore[arg-type]
    if shape.repeat:
        rows = repeating_first(recent, newest, rows, shape.k - 1)
    if not env_axis:
        rows = rows[0]
    return _one_hot_window(store, rows, traits) if shape.one_hot else window(store, rows)


def _one_hot_window(store: Store, rows: Array, traits: Traits) -> Any:
    """Padding is zero in every entry, so only real values are encoded."""
    is_real = rows >= 0
    encoded = one_hot_leaves(store.layout, own_objects(store.take(rows[is_real])), traits)
    leaves = [np.zeros((*rows.shape, *values.shape[1:]), values.dtype) for values in encoded]
    for leaf, values in zip(leaves, encoded, strict=True):
        leaf[is_real] = values
    return store.layout.build(leaves)
