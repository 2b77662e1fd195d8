"""The last values of a field, for an actor: the reader's padded window, ending with the newest value."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lookback.batches.source import START
from lookback.batches.windows import check_reach, padded, window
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
    t: Array,
    has_one_more: bool,
    shape: WindowShape,
    spec: FieldSpec,
    has_env_axis: bool,
) -> Any:
    """A window for each env or, without an env axis, just the first env's.

    Args:
        store: The field's store, if it exists yet.
        recent_rows: As the method of `Rollout`.
        t: The steps of each env's running episode.
        has_one_more: Whether the field has a value more than there are steps, as observations do.
    """
    k = shape.k
    if store is None or not store.size:
        store = ArrayStore.zeros(layout_before_items(spec.space) if store is None else store.layout, 1)
    least = t.item(t.argmin()) + has_one_more
    if least >= k and not shape.one_hot:
        rows = recent_rows(k, k)
        return store.gather(rows if has_env_axis else rows[0])
    longest = t.item(t.argmax()) + has_one_more
    check_reach(store.layout, len(t), k, longest)
    rows = recent_rows(k, longest)
    short = (t < k - has_one_more).nonzero()[0]
    missing = (k - has_one_more) - t[short]  # For each of those envs, how many rows lie before its episode.
    places, columns = (np.arange(k) < missing[:, None]).nonzero()
    blanks = short[places] * k + columns
    if not (shape.repeat or shape.one_hot):
        return padded(store, rows if has_env_axis else rows[0], blanks)
    rows.put(blanks, _first_rows(rows[short], missing)[places] if shape.repeat else START)
    rows = rows if has_env_axis else rows[0]
    return _one_hot_window(store, rows, spec) if shape.one_hot else window(store, rows)


def _first_rows(rows: Array, missing: Array) -> Array:
    """Of each window, the row that follows so many missing ones; START if all are missing."""
    k = rows.shape[1]
    return np.where(missing < k, rows[np.arange(len(rows)), np.minimum(missing, k - 1)], START)


def _one_hot_window(store: Store, rows: Array, spec: FieldSpec) -> Any:
    """Padding is zero in every entry, so only real values are encoded."""
    is_real = rows >= 0
    encoded = one_hot_leaves(store.layout, own_objects(store.take(rows[is_real])), spec)
    leaves = [np.zeros((*rows.shape, *values.shape[1:]), values.dtype) for values in encoded]
    for leaf, values in zip(leaves, encoded, strict=True):
        leaf[is_real] = values
    return store.layout.build(leaves)
