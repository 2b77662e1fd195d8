"""`offsets=`: the stored values of some keys at t + k, back and ahead."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from lookback.arguments import integer_array, is_integer, shown
from lookback.batches.keys import check_keys, part_in, store_named
from lookback.batches.source import END, LOST, Source
from lookback.batches.windows import check_reach
from lookback.items.paths import Part
from lookback.items.values import Array
from lookback.memory import MAX_PADDING_ITEMS, check_padding
from lookback.storage.store import Blanks

_FAR = 1 << 60  # Beyond any episode, with room to add a row.


class Shift(NamedTuple):
    """Where the values of one key or part lie at its offsets, with a row for each step and a column for each offset.

    Attributes:
        blanks: The places that are padded with zeros.
    """

    part: Part
    rows: Array
    blanks: Blanks
    valid: Array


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
        parts: dict[Any, Part] = {}
        for name, offsets in self.by_key.items():
            store, part = store_named(source, name) or source.stores["terminated"], part_in(source, name)
            check_reach(store.layout, count, len(offsets), source.longest + 1)
            for other in (other for other, own in parts.items() if own.overlaps(part)):
                raise ValueError(f"offsets: expected each part of a field once, found both {other!r} and {name!r}")
            parts[name] = part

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

    def shifts(self, source: Source, rows: Array) -> dict[Any, Shift]:
        """By the name that was given, where the values of these steps lie."""
        return {name: self._shift(source, rows, part_in(source, name), own) for name, own in self.by_key.items()}

    def _shift(self, source: Source, rows: Array, part: Part, offsets: list[int]) -> Shift:
        found, is_obs = _around(source, rows, offsets), part.key == "obs"
        if is_obs:
            found = _without_unknown(source, rows, offsets, found)
        # As unsigned numbers, negative rows lie beyond all others.
        valid = found >= 0 if is_obs else found.view(np.uint64) < source.border
        blanks = (~valid).ravel().nonzero()[0]
        if not len(blanks):
            return Shift(part, found, None, valid)
        if self._repeat:
            return Shift(part, np.where(valid, found, _edges(source, rows, offsets, is_obs)), None, valid)
        return Shift(part, found, blanks, valid)


def _checked(offsets: Any, name: str) -> list[int]:
    if isinstance(offsets, range) and offsets[2 * MAX_PADDING_ITEMS :]:  # Refused before it is spelled out.
        check_padding(MAX_PADDING_ITEMS + 1)
    if is_integer(offsets):
        raise TypeError(f"{name}: expected a list of integers, such as range({offsets}), found {shown(offsets)}")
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
