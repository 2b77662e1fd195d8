"""The index rules: pure functions from indices to positions, which touch no data.

A buffer holds `size` items, of which the first `lookback` lie before index 0. A position counts from the first item.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lookback.arguments import check_row_order, integer, integer_array, is_integer, shown
from lookback.items.values import numbers_in
from lookback.memory import MAX_PADDING_ITEMS, check_padding

Indices: TypeAlias = "int | np.integer[Any] | slice | Sequence[int] | NDArray[np.integer[Any] | np.bool_] | None"
Positions: TypeAlias = "range | NDArray[np.int64]"
Places: TypeAlias = "slice | NDArray[np.bool_]"


def resolve(indices: Any, size: int, lookback: int, from_lookback: bool, padded: bool) -> int | Positions:
    """The position of one index, or the positions of many. Only with `padded` may they lie outside the items."""
    if type(indices) is slice:
        return _of_slice(indices, size, lookback, lookback if from_lookback else size, padded)
    if indices is None:
        return range(lookback, size)
    if type(indices) is int or is_integer(indices):
        index = int(indices)
        position = index + (lookback if index >= 0 or from_lookback else size)
        if not (padded or 0 <= position < size):
            raise _out_of_range(index, size, lookback)
        return position
    if isinstance(indices, range) and indices[2 * size + MAX_PADDING_ITEMS :]:
        # Each item answers to two indices at most, so this is refused without being spelled out.
        if padded:
            check_padding(MAX_PADDING_ITEMS + 1)
        raise _out_of_range(max(indices[0], indices[-1], key=abs), size, lookback)
    return _of_many(indices, size, lookback, lookback if from_lookback else size, padded)


def _of_slice(indices: slice, size: int, lookback: int, origin: int, padded: bool) -> range:
    start, stop, step = indices.start, indices.stop, indices.step
    if start is not None:
        start = start if type(start) is int else integer(start, "slice start", None)
        start += lookback if start >= 0 else origin
    if stop is not None:
        stop = stop if type(stop) is int else integer(stop, "slice stop", None)
        stop += lookback if stop >= 0 else origin
    if step is None:
        if padded and start is not None and stop is not None and start > stop and (start < 0 or stop >= size):
            return range(stop - start, 0)  # RLlib's oddity: reversed bounds outside the data give that many fills.
        step = 1
    elif (step := integer(step, "slice step", None)) == 0:
        raise ValueError("slice step: expected an integer other than 0, found 0")
    if step > 0:
        start = lookback if start is None else start
        stop = size if stop is None else stop
        return range(start, stop, step) if padded else range(max(start, 0), min(stop, size), step)
    start = size - 1 if start is None else start
    stop = lookback - 1 if stop is None else stop
    return range(start, stop, step) if padded else range(min(start, size - 1), max(stop, -1), step)


def _of_many(indices: Any, size: int, lookback: int, origin: int, padded: bool) -> NDArray[np.int64]:
    if (mask := _as_mask(indices)) is not None:
        if len(mask) != size - lookback:
            raise IndexError(f"expected a mask with an entry for each of {size - lookback} items, found {len(mask)}")
        check_row_order(indices, "mask")
        return np.flatnonzero(mask) + lookback
    if isinstance(indices, tuple) and any(isinstance(entry, slice) for entry in indices):
        raise TypeError(
            f"indices: expected integers, found {shown(indices)}; here a tuple is a list of indices, so for further "
            "axes use brackets, as in episode.observations[:, 0]"
        )
    entries = integer_array(indices, "indices")
    if not len(entries):
        return entries
    # argmin and argmax cost a third of what min and max do on short arrays.
    if entries[entries.argmin()] >= 0:
        positions = entries + lookback if lookback else entries
    else:
        positions = entries + np.where(entries < 0, origin, lookback)
    if not padded:
        worst = positions.view(np.uint64).argmax()  # As unsigned numbers, negative positions are the largest.
        if not 0 <= positions[worst] < size:
            raise _out_of_range(int(indices[int(worst)]), size, lookback)
    return positions


def _as_mask(indices: Any) -> Any:
    """The indices as a mask, or None unless they are booleans. A tuple is never a mask."""
    if isinstance(indices, list):
        if not indices or type(indices[0]) is int:
            return None
        is_mask = all(isinstance(entry, (bool, np.bool_)) for entry in indices)
        return indices if is_mask else None
    array = indices if type(indices) is np.ndarray else numbers_in(indices) if hasattr(indices, "__array__") else None
    return array if array is not None and array.dtype.kind == "b" and array.ndim == 1 else None


def split_padding(positions: Positions, size: int) -> tuple[Positions, Places, int]:
    """The positions that hold an item, their places in the result, and the length of the result."""
    if not isinstance(positions, range):
        real = (positions >= 0) & (positions < size)
        inside = positions[real]
        check_padding(len(positions) - len(inside))
        return inside, real, len(positions)
    start, step = positions.start, positions.step
    enter, leave = (0, size) if step > 0 else (size - 1, -1)
    total = max(0, -((start - positions.stop) // step))  # `len` would overflow for a huge range.
    first = max(0, -((start - enter) // step))
    last = max(0, -((start - leave) // step))
    inner = positions[first:last]
    check_padding(total - len(inner))
    return inner, slice(first, first + len(inner)), total


def as_rows(positions: Positions) -> slice | NDArray[np.int64]:
    """Positions that all hold an item, in the form that NumPy reads fastest."""
    if not isinstance(positions, range):
        return positions
    if not positions:
        return slice(0, 0)
    return slice(positions.start, positions.stop if positions.stop >= 0 else None, positions.step)


def step_bounds(steps: Any, length: int) -> tuple[int, int]:
    """The bounds of a slice of an episode, by Python's rules."""
    if not isinstance(steps, slice):
        raise TypeError(f"expected a slice of steps, such as episode[2:5], found {shown(steps)}")
    for bound in (steps.start, steps.stop, steps.step):
        if bound is not None and type(bound) is not int:
            integer(bound, "slice bound", None)
    if steps.step not in (None, 1):
        raise ValueError(f"an episode's steps follow each other: expected a slice with no stride, found {steps.step}")
    start, stop, _ = steps.indices(length)
    return start, max(start, stop)


def _out_of_range(index: int, size: int, lookback: int) -> IndexError:
    return IndexError(
        f"index {index} is out of range for {size - lookback} items and {lookback} of lookback; pass fill= to pad"
    )
