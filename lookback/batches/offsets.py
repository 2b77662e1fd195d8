"""`offsets=`: the stored values of some keys at t + k, back and ahead."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from lookback.arguments import integer_array, shown
from lookback.batches.keys import check_keys, values_at
from lookback.batches.source import END, LOST, Batch, Source
from lookback.batches.windows import check_reach
from lookback.items.values import Array
from lookback.memory import MAX_PADDING_ITEMS, check_padding

_FAR = 1 << 60  # Beyond any episode, with room to add a row.


class OffsetRead:
    """Reads the keys that `offsets=` names. With `repeat`, padding is the nearest real value.

    Attributes:
        reach: How many steps it looks back.
    """

    def __init__(self, given: Any, repeat: bool) -> None:
        if not isinstance(given, Mapping):
            raise TypeError(f"offsets: expected a dict such as {{'action': range(16)}}, found {shown(given)}")
        self.by_key = {key: _checked(offsets, f"offsets[{key!r}]") for key, offsets in given.items()}
        self._repeat = repeat
        self._earlier = sorted({offset for offsets in self.by_key.values() for offset in offsets if offset < 0})
        self.reach = -self._earlier[0] if self._earlier else 0

    def check(self, source: Source, count: int) -> None:
        check_keys(source, self.by_key, (), "offsets")
        for key, offsets in self.by_key.items():
            layout = source.stores.get(key, source.stores["terminated"]).layout
            check_reach(layout, count, len(offsets), source.longest + 1)

    def allowed(self, source: Source, rows: Array) -> Array | None:
        """Which of these steps still have all the earlier values that the offsets need."""
        if not self._earlier:
            return None
        is_gone = _around(source, rows, self._earlier) == LOST
        if not np.count_nonzero(is_gone):
            return None
        if not self._repeat:  # Before the start come zeros, whatever was there.
            is_gone &= source.fact("t", rows)[:, None] + self._earlier >= 0
        return ~is_gone.any(1)  # type: ignore[no-any-return]

    def batch(self, source: Source, rows: Array) -> Batch:
        """The values of each named key at its offsets, and `valid`."""
        batch, valid = {}, {}
        for key, offsets in self.by_key.items():
            found = _around(source, rows, offsets)
            if key == "obs":
                found = _without_unknown(source, rows, offsets, found)
            # As unsigned numbers, negative rows lie beyond all others.
            valid[key] = found >= 0 if key == "obs" else found.view(np.uint64) < source.border
            blanks: Array | None = (~valid[key]).ravel().nonzero()[0]
            if blanks is None or not len(blanks):
                blanks = None
            elif self._repeat:
                found = np.where(valid[key], found, _edges(source, rows, offsets, key == "obs"))
                blanks = None
            batch[key] = values_at(source, key, found, blanks)
        return batch | {"valid": valid}


def _checked(offsets: Any, name: str) -> list[int]:
    if isinstance(offsets, range) and offsets[2 * MAX_PADDING_ITEMS :]:  # Refused before it is spelled out.
        check_padding(MAX_PADDING_ITEMS + 1)
    result: list[int] = integer_array(offsets, name).tolist()
    if not result:
        raise ValueError(f"{name}: expected at least one offset, found none")
    return result if max(map(abs, result)) < _FAR else [max(-_FAR, min(offset, _FAR)) for offset in result]


def _around(source: Source, rows: Array, offsets: list[int]) -> Array:
    """As `Source.around`, for offsets in any order."""
    ascending = sorted(set(offsets))
    found = source.around(rows, ascending)
    return found if ascending == offsets else found.take(np.searchsorted(ascending, offsets), 1)


def _without_unknown(source: Source, rows: Array, offsets: list[int], found: Array) -> Array:
    """The rows of observations that were found at these offsets, with END in place of those that are unknown."""
    unknown = source.unknown_ends(False)
    if unknown is None or max(offsets) <= 0:
        return found
    is_unknown = unknown.gather(source.nearest(rows, max(offsets)))
    return np.where(is_unknown[:, None] & (found >= source.border), END, found)


def _edges(source: Source, rows: Array, offsets: list[int], is_obs: bool) -> Array:
    """For each step and offset, the last real row in that direction, if the offset lies beyond it."""
    last = source.nearest(rows, max(*offsets, 0))
    if is_obs:
        unknown = source.unknown_ends(False)
        last = source.after(last) if unknown is None else np.where(unknown.gather(last), last, source.after(last))
    return np.where(np.less(offsets, 0), source.nearest(rows, min(*offsets, 0))[:, None], last[:, None])
