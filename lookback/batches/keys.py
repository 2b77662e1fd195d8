"""The form of a batch, wherever it comes from: its keys, and how its rows are gathered and padded."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from lookback.buffers.indexing import check_padding
from lookback.items.layout import Layout
from lookback.items.values import Array, own_objects

Batch: TypeAlias = dict[Any, Any]

STEP_KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
RESERVED = frozenset({*STEP_KEYS, "discount", "id", "weight", "mask", "valid", "first", "agent_index"})


def check_extra_names(names: Iterable[Any]) -> None:
    for name in names:
        if name in RESERVED:
            raise ValueError(f"an extra field cannot be named {name!r}: batches use {', '.join(sorted(RESERVED))}")


def check_reach(layout: Layout, rows: int, length: int, longest: int) -> None:
    """Refuse rows so much longer than the longest episode that they pass the limit on padding, before any is built."""
    if length > 2 * longest:
        check_padding(max(rows, 1) * (length - longest), layout.item_bytes)


def blanks(is_blank: Array) -> tuple[Array, ...] | None:
    """Where a mask is true, in the form that `gather` takes."""
    places = is_blank.nonzero()
    return places if len(places[0]) else None


def gather(layout: Layout, arrays: list[Array], rows: Array, blank: tuple[Array, ...] | None = None) -> Any:
    """The items in these rows, as a structure of arrays shaped like `rows`, with zeros at `blank`."""
    # Clipping lets a blank's row be anything, and is faster than the check of bounds that it replaces.
    if blank is None and layout.is_array:
        return arrays[0].take(rows, 0, None, "clip")
    if blank is not None and 2 * len(blank[0]) > rows.size:  # A batch that is mostly data may pad many edges.
        check_padding(len(blank[0]), layout.item_bytes)
    leaves = [array.take(rows, 0, None, "clip") for array in arrays]
    for leaf in leaves if blank is not None else ():
        leaf[blank] = 0
    return layout.build(own_objects(leaves) if layout.has_objects else leaves)


def sequence_masks(valid: Array, burn_in: int) -> tuple[Array, Array]:
    """From the real steps of some sequences: the steps to train on, and the real observations."""
    mask = valid.copy()
    mask[:, :burn_in] = False
    seen = np.zeros((len(valid), valid.shape[1] + 1), bool)
    seen[:, :-1] = valid
    seen[:, 1:] |= valid
    return mask, seen
