"""The last values of a field, for an actor: the reader's padded window, ending with the newest value."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lookback.batches.source import START
from lookback.batches.windows import check_reach, window
from lookback.buffers.store import FieldSpec, one_hot_leaves
from lookback.items.layout import layout_before_items
from lookback.items.values import Array, own_objects
from lookback.storage.arrays import ArrayStore
from lookback.storage.store import Store


class WindowShape(NamedTuple):
    """The checked arguments of `window`."""

    k: int
    repeat: bool
    one_hot: bool


def last_values(
    store: Store | None,
    recent_rows: Callable[[int, int], Array],
    counts: Array,
    shape: WindowShape,
    spec: FieldSpec,
    has_env_axis: bool,
) -> Any:
    """A window for each env or, without an env axis, just the first env's.

    Args:
        store: The field's store, if it exists yet.
        recent_rows: As the method of `Rollout`.
        counts: How many of each env's rows belong to its running episode.
    """
    k = shape.k
    if store is None or not store.size:
        store = ArrayStore.zeros(layout_before_items(spec.space) if store is None else store.layout, 1)
    short = (counts < k).nonzero()[0]
    longest = k if len(short) < len(counts) else counts.item(counts.argmax())
    check_reach(store.layout, len(counts), k, longest)
    rows = recent_rows(k, longest)
    if len(short):
        rows[short] = _padded(rows[short], counts[short], shape.repeat)
    if not has_env_axis:
        rows = rows[0]
    if shape.one_hot:
        return _one_hot_window(store, rows, spec)
    return window(store, rows) if len(short) else store.gather(rows)


def _padded(rows: Array, counts: Array, repeat: bool) -> Array:
    """The rows, with START or the episode's first row in place of those before it."""
    k = rows.shape[1]
    fill: Any = START
    if repeat:
        firsts = np.take_along_axis(rows, np.minimum(k - counts, k - 1)[:, None], 1)
        fill = np.where(counts[:, None] > 0, firsts, START)
    return np.where(np.arange(k, 0, -1) > counts[:, None], fill, rows)


def _one_hot_window(store: Store, rows: Array, spec: FieldSpec) -> Any:
    """Padding is zero in every entry, so only real values are encoded."""
    is_real = rows >= 0
    encoded = one_hot_leaves(store.layout, own_objects(store.take(rows[is_real])), spec)
    leaves = [np.zeros((*rows.shape, *values.shape[1:]), values.dtype) for values in encoded]
    for leaf, values in zip(leaves, encoded, strict=True):
        leaf[is_real] = values
    return store.layout.build(leaves)
