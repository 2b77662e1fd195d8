"""Drawing slots in proportion to their priorities."""

from __future__ import annotations

from typing import Any

import numpy as np

from lookback.arguments import shown
from lookback.items.values import Array, numbers_in

_SHIFT = 4
_FAN = 1 << _SHIFT
_TOP = 512  # Up to here one cumulative sum is cheaper than another level.
_ONES = np.ones(_FAN)
_RUNNING_SUM = np.triu(np.ones((_FAN, _FAN)))  # A product with this is several times faster than cumsum along rows.
_FLOOR = 1e-20
_CEILING = 1e290  # The sum of a full buffer stays finite.


class Priorities:
    """A sum tree over each slot's priority to the power alpha. Parents are summed afresh, so sums do not drift."""

    def __init__(self, capacity: int, alpha: float) -> None:
        self.alpha = alpha
        self.highest = 1.0
        self.levels: list[Array] = []
        while capacity > _TOP:
            capacity = -(-capacity // _FAN)
            self.levels.append(np.zeros(capacity * _FAN))
        self.levels.append(np.zeros(capacity))

    @property
    def masses(self) -> Array:
        return self.levels[0]

    def total(self) -> float:
        return float(self.levels[-1].sum())

    def renew(self, slots: slice | Array, masses: Array | None = None) -> None:
        """Give new steps these masses, or by default the highest so far."""
        if not isinstance(slots, slice):
            return self.set(slots, np.full(len(slots), self.highest) if masses is None else masses)
        self.fill(slots.start, slots.stop, self.highest if masses is None else masses)
        if masses is not None:
            self.highest = max(self.highest, float(masses.max()))

    def fill(self, start: int, stop: int, masses: Any) -> None:
        """Set the masses of a range of slots. Like `set`, it can be repeated, so a write may call it."""
        self.levels[0][start:stop] = masses
        for lower, upper in zip(self.levels, self.levels[1:], strict=False):
            start >>= _SHIFT
            stop = ((stop - 1) >> _SHIFT) + 1
            upper[start:stop] = lower[start * _FAN : stop * _FAN].reshape(-1, _FAN).dot(_ONES)

    def set(self, slots: Array, masses: Array) -> None:
        self.levels[0][slots] = masses
        for lower, upper in zip(self.levels, self.levels[1:], strict=False):
            slots = slots >> _SHIFT
            upper[slots] = lower.reshape(-1, _FAN).take(slots, 0).dot(_ONES)
        self.highest = max(self.highest, float(masses[masses.argmax()]))

    def draw(self, generator: np.random.Generator, count: int) -> Array:
        """Each level takes a random number of its own, so a small priority is not lost in a large one's rounding."""
        uniform = generator.random((len(self.levels), count))
        running = self.levels[-1].cumsum()
        slots: Array = running.searchsorted(uniform[-1] * running[-1])
        for depth in range(len(self.levels) - 2, -1, -1):
            running = self.levels[depth].reshape(-1, _FAN).take(slots, 0).dot(_RUNNING_SUM)
            slots = (slots << _SHIFT) + (running > (uniform[depth] * running[:, -1])[:, None]).argmax(1)
        return slots


def checked_masses(priorities: Any, count: int, alpha: float, each: str = "id") -> Array:
    """Priorities to the power alpha. `each` says what there must be one for."""
    array = numbers_in(priorities)
    if array is None or array.dtype.kind == "c":
        raise TypeError(f"priorities: expected numbers, found {shown(priorities)}")
    if array.shape != (count,):
        raise ValueError(f"priorities: expected shape ({count},), one for each {each}, found {array.shape}")
    array = array.astype(np.float64, copy=False)
    if not count:
        return array
    least, most = array[array.argmin()], array[array.argmax()]  # Both stop at a NaN.
    limit = _CEILING ** (1 / max(alpha, 1))
    if not (least >= 0 and most <= limit):
        raise ValueError(
            f"priorities: expected finite numbers from 0 to {limit:.0e}, found {most if least >= 0 else least}"
        )
    return np.maximum(array**alpha, _FLOOR)
