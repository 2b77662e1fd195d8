"""`pad_ragged`: the ragged leaves of a batch as plain arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from lookback.arguments import shown
from lookback.batches.source import Batch
from lookback.items import accessors, dtypes
from lookback.items.paths import dotted
from lookback.items.ragged import has_first_axis, is_padding
from lookback.items.structure import flatten, is_branch, leaves_of, structure_of
from lookback.items.values import Array, as_numbers
from lookback.memory import check_memory
from lookback.text import printable


def pad_ragged(batch: Mapping[Any, Any], *, fill: Any = 0) -> Batch:
    """The batch with each ragged leaf as one array, padded on the right with `fill` to the longest item in it.

    `batch["lengths"]` has the true lengths, by the path of each such leaf. A step that is padding has the length 0.
    A batch that has a field named `lengths` keeps that.

    >>> batch = pad_ragged({"action": np.array([np.array([7, 8]), np.array([9])], object)}, fill=-1)
    >>> batch["action"].tolist(), batch["lengths"]["action"].tolist()
    ([[7, 8], [9, -1]], [2, 1])
    """
    if not isinstance(batch, Mapping):
        raise TypeError(f"expected a batch, a dict of arrays such as transitions gives; found {shown(batch)}")
    number = as_numbers(fill)
    if number is None or number.ndim:
        raise TypeError(f"fill: expected a number, found {shown(fill)}")
    structure = structure_of(batch, None)
    leaves, lengths = flatten(structure, batch, "batch"), {}
    for place, (path, _) in enumerate(leaves_of(structure)):
        leaf, name = leaves[place], dotted(path[0], path[1:])
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "O" and (found := _padded(leaf, number, name)):
            leaves[place], lengths[name] = found
    result: Batch = accessors.builder(structure)(leaves)
    result.setdefault("lengths", lengths)
    return result


def _padded(leaf: Array, fill: Array, name: str) -> tuple[Any, Array] | None:
    """A leaf of objects as arrays, and the length of each item. None if they are not ragged, as text is not."""
    is_real = np.array([not is_padding(entry) for entry in leaf.flat], bool)
    items = leaf.ravel()[is_real].tolist()
    odd = [item for item in items if not has_first_axis(item)]
    if odd and any(isinstance(item, np.ndarray) and item.ndim for item in items) and not name.startswith("labels."):
        raise ValueError(printable(f"{name}: expected an array in each step, as others have; found {shown(odd[0])}"))
    structure = structure_of(items[0] if items else None, None)
    try:
        by_item = [list(map(as_numbers, flatten(structure, item, name))) for item in items]
    except ValueError:
        return None
    if not all(parts and all(part is not None and part.ndim for part in parts) for parts in by_item):
        return None
    columns: list[Any] = [list(column) for column in zip(*by_item, strict=True)] or [[]]
    sizes = [list(map(len, column)) for column in columns]
    if any(own != sizes[0] for own in sizes) or (items and _may_be_unstacked(items[0], columns, sizes[0])):
        return None
    lengths = np.zeros(leaf.shape, np.int64)
    lengths[is_real.reshape(leaf.shape)] = sizes[0]
    return accessors.builder(structure)([padded_to_longest(own, lengths, fill, name) for own in columns]), lengths


def _may_be_unstacked(item: Any, columns: list[list[Array]], sizes: list[int]) -> bool:
    """Whether tuples may be those of a Sequence without `stack=True`, whose entries are alike in every item."""
    is_flat_tuple = isinstance(item, tuple) and not any(map(is_branch, item))
    return is_flat_tuple and len(set(sizes)) == 1 and len({(own[0].shape, own[0].dtype) for own in columns}) == 1


def end_to_end(items: list[Array], name: str) -> Array:
    """Ragged items as one array. Those of no length say nothing of its dtype, unless all are so."""
    filled = list(filter(len, items)) or items[:1]
    try:
        return np.concatenate(filled) if filled else np.zeros(0, np.float32)
    except ValueError:
        shapes = sorted({item.shape[1:] for item in filled})
        raise ValueError(
            printable(f"{name}: expected only the first length to vary, found the rest {shapes}")
        ) from None


def padded_to_longest(items: list[Array], lengths: Array, fill: Array, name: str) -> Array:
    """Ragged items, which have those of these lengths that are not 0, in one array with an axis more."""
    values, longest = end_to_end(items, name), int(lengths.max(initial=0))
    shape, dtype = (*lengths.shape, longest, *values.shape[1:]), dtypes.beside(values, fill)
    check_memory(int(np.prod(shape, dtype=object)) * dtype.itemsize, printable(f"{name}, padded to {longest:,}"))
    result = np.full(shape, fill, dtype)
    result[np.arange(longest) < lengths[..., None]] = values
    return result
