"""The padded window: the rows at some offsets, with zeros or a repeated value where an episode has none."""

from __future__ import annotations

from typing import Any

import numpy as np

from lookback.batches.source import START, Timeline
from lookback.items.layout import Layout
from lookback.items.values import Array
from lookback.memory import check_padding
from lookback.storage.store import Blanks, Store


def window(store: Store, rows: Array) -> Any:
    """The items in these rows, and zeros where a row is negative."""
    return padded(store, rows, blanks_in(rows))


def blanks_in(rows: Array) -> Blanks:
    """The flat indices at which `rows` is negative, and so needs padding; None if there are none."""
    if not rows.size or rows.item(rows.argmin()) >= 0:  # A third of what `min` costs.
        return None
    return (rows < 0).ravel().nonzero()[0]


def padded(store: Store, rows: Array, blanks: Blanks) -> Any:
    """The items in these rows, and zeros at `blanks`."""
    if blanks is not None and 2 * len(blanks) > rows.size:  # A batch that is mostly data may pad many edges.
        check_padding(len(blanks), store.layout.item_bytes)
    return store.gather(rows, blanks)


def repeating_first(timeline: Timeline, steps: Array, rows: Array, reach: int) -> Array:
    """Rows up to `reach` before each step, with its episode's first in place of those before the start."""
    is_before = rows == START
    if not is_before.any():
        return rows
    first = timeline.nearest(steps, -reach)
    return np.where(is_before, first.reshape(-1, *[1] * (rows.ndim - 1)), rows)


def check_reach(layout: Layout, count: int, length: int, longest: int) -> None:
    """Refuse at once windows that are so much longer than any episode that they would pass the limit on padding."""
    if length > 2 * longest:
        check_padding(max(count, 1) * (length - longest), layout.item_bytes)
