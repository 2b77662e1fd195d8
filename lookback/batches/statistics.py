"""The mean, spread, bounds and quantiles of a column, in float64 and in little memory."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from lookback.arguments import shown
from lookback.batches.columns import Column
from lookback.batches.source import Source
from lookback.items.values import Array, numbers_in

_NAMES = ("mean", "std", "min", "max", "quantiles")


def statistics_of(source: Source, key: Any, quantiles: Any) -> dict[str, Any]:
    """The statistics of one key. Each is nested as the key is, with None for a leaf that holds no real numbers."""
    levels = _checked(quantiles)
    if not source.stored:
        raise ValueError("expected steps to sum up, found none")
    column = Column(source, key)
    is_real = [dtype.kind in "biuf" for dtype in column.layout.dtypes]
    if not any(is_real):
        raise TypeError(f"{key!r}: expected numbers, found {column.layout}")
    count = len(source.stored)
    with np.errstate(invalid="ignore", over="ignore"):  # An infinity gives NaN, as it does in NumPy.
        by_leaf = [_of_leaf(column, index, count, levels) if real else None for index, real in enumerate(is_real)]
    return {name: column.layout.build([found and found[name] for found in by_leaf]) for name in _NAMES}


def _of_leaf(column: Column, index: int, count: int, levels: Array) -> dict[str, Any]:
    """The statistics of one leaf. A second pass, less the mean, keeps the digits of a small spread."""
    blocks = partial(column.blocks_of_leaf, index)
    total, least, most = np.float64(0), np.float64(np.inf), np.float64(-np.inf)
    for block in blocks():
        total = total + block.sum(0, np.float64)
        least = np.minimum(least, block.min(0), dtype=np.float64)
        most = np.maximum(most, block.max(0), dtype=np.float64)
    mean, rest, squares = total / count, np.float64(0), np.float64(0)
    for block in blocks():
        centred = np.subtract(block, mean, dtype=np.float64)
        rest = rest + centred.sum(0)
        squares = squares + np.square(centred, out=centred).sum(0)
    error = rest / count
    return {
        "mean": mean + np.where(np.isfinite(error), error, 0),
        "std": np.sqrt(np.maximum(squares / count - error**2, 0)),
        "min": least,
        "max": most,
        "quantiles": _quantiles(blocks(), (count, *np.shape(mean)), column.layout.dtypes[index], levels),
    }


def _quantiles(blocks: Iterator[Array], shape: tuple[int, ...], dtype: Any, levels: Array) -> Array:
    """The quantiles of one leaf. It holds the leaf in its own dtype, and only one entry's values as float64."""
    result = np.zeros((len(levels), *shape[1:]))
    if not result.size:
        return result
    by_entry, start = np.empty((result[0].size, shape[0]), dtype), 0
    for block in blocks:
        by_entry[:, start : start + len(block)] = block.reshape(len(block), -1).T
        start += len(block)
    for entry, values in enumerate(by_entry):
        result.reshape(len(levels), -1)[:, entry] = np.quantile(values.astype(np.float64), levels, overwrite_input=True)
    return result


def _checked(quantiles: Any) -> Array:
    levels = numbers_in(quantiles)
    if levels is None or levels.ndim > 1 or not ((levels >= 0) & (levels <= 1)).all():
        raise ValueError(f"quantiles: expected a list of numbers from 0 to 1, found {shown(quantiles)}")
    return np.atleast_1d(levels).astype(np.float64)
