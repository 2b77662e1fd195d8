"""The compressed leaves of a ring as arrays, and back. docs/formats/checkpoint-format.md specifies them.

In place of a pair, a row has two numbers: the size of its bytes, and its key's number from 1. A size of 0 stands for
the key itself, and two zeros for a row that was never used.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress, count
from typing import Any

import numpy as np

from lookback.items.accessors import Leaf
from lookback.items.layout import Layout, layout_for
from lookback.items.stand_ins import as_read
from lookback.items.values import Array
from lookback.storage.arrays import ArrayStore
from lookback.storage.compressed import CompressedStore, inner_layout, is_large
from lookback.storage.store import Store

_ROWS_AT_ONCE = 256


def state_of_leaves(layout: Layout, parts: list[list[Array]]) -> list[dict[str, Any] | None]:
    """Put numbers in place of the pairs in these runs of rows. For each leaf it gives what they refer to, or None."""
    states: list[dict[str, Any] | None] = [None] * len(layout.leaves)
    for index, leaf in enumerate(layout.leaves):
        if not is_large(leaf):
            continue
        keys: dict[bytes, int] = {}
        blocks: list[Array] = []
        for part in parts:
            part[index] = _numbered(part[index], keys, blocks)
        stacked = np.frombuffer(b"".join(keys), leaf.dtype).reshape(-1, *leaf.shape)
        states[index] = {"keys": stacked, "blocks": blocks}
    return states


def _numbered(pairs: Array, keys: dict[bytes, int], blocks: list[Array]) -> Array:
    numbers = np.zeros(pairs.shape, np.int32)
    for start in range(0, len(pairs), _ROWS_AT_ONCE):
        rows = pairs[start : start + _ROWS_AT_ONCE].tolist()
        numbers[start : start + len(rows)] = [
            (len(blob) if key else 0, keys.setdefault(key or blob, len(keys) + 1) if blob else 0) for blob, key in rows
        ]
        blocks.append(np.frombuffer(b"".join(blob for blob, key in rows if key), np.uint8))
    return numbers


def layout_with(states: Sequence[Mapping[str, Any] | None], numbered: Layout) -> Layout:
    """The layout of the items, from that which has the numbers."""
    leaves = [
        leaf if state is None else Leaf(state["keys"].dtype, state["keys"].shape[1:])
        for leaf, state in zip(numbered.leaves, states, strict=True)
    ]
    if [state is not None for state in states] != list(map(is_large, leaves)):
        raise ValueError("obs: expected its large leaves to be compressed, and no others")
    return layout_for(numbered.structure, tuple(leaves))


def restored_leaves(states: Sequence[Mapping[str, Any] | None], numbered: Store) -> CompressedStore:
    """The store from one that has the numbers."""
    layout, leaves = layout_with(states, numbered.layout), numbered.view(slice(numbered.size))
    for index, state in enumerate(states):
        if state is not None:
            leaves[index] = _pairs(leaves[index], state)
    return CompressedStore(layout, ArrayStore(inner_layout(layout), leaves, numbered.size))


def _pairs(numbers: Array, state: Mapping[str, Any]) -> Array:
    keys = [0, *(key.tobytes() for key in as_read(state["keys"]))]
    pairs = np.zeros(numbers.shape, object)
    blocks: Iterator[bytes] = (as_read(block).tobytes() for block in state["blocks"] if len(block))
    block, at = b"", 0
    for row in compress(count(), numbers[:, 1]):
        size, key = numbers[row].tolist()
        if size and at == len(block):
            block, at = next(blocks, b""), 0
        if not (0 <= size <= len(block) - at and 0 < key < len(keys)):
            raise ValueError("obs: expected the bytes and the key of each compressed row, found some missing")
        pairs[row, 0] = block[at : at + size] if size else keys[key]
        pairs[row, 1] = keys[key] if size else 0
        at += size
    return pairs
