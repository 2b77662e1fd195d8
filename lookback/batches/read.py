"""What every kind of read has in common: stacked frames, and which steps it can start from."""

from __future__ import annotations

from typing import Any

import numpy as np

from lookback.arguments import integer, repeats, shown
from lookback.batches.source import LOST, Batch, Source
from lookback.batches.windows import check_reach, repeating_first
from lookback.items.values import Array, as_numbers

_FLOAT32 = np.dtype(np.float32)


class Read:
    """The checked arguments of one read. It turns steps of any source into a batch."""

    def __init__(self, stack: int, pad: str) -> None:
        self.stack = integer(stack, "stack", 1)
        self.repeat = repeats(pad)

    @property
    def takes_any_step(self) -> bool:
        """Whether it needs nothing around a step, and pads nothing."""
        return self.stack == 1

    def check(self, source: Source, count: int) -> None:
        """Refuse to read that many steps from this source, before any is drawn."""
        if self.stack > 1:
            check_reach(source.stores["obs"].layout, count, self.stack, source.longest + 1)

    def allowed(self, source: Source, rows: Array) -> Array | None:
        """Which of these steps can be read; None if any step can."""
        if self.stack == 1:
            return None
        return source.around(rows, [1 - self.stack])[:, 0] != LOST  # type: ignore[no-any-return]

    def why_not(self) -> str:
        """What a step needs to be allowed."""
        return f"the {self.stack - 1} frames before it that stack={self.stack} needs"

    def batch(self, source: Source, rows: Array) -> Batch:
        """The batch from these steps, which are all allowed."""
        raise NotImplementedError

    def _filled(self, source: Source, steps: Array, frames: Array, reach: int) -> Array:
        """The rows of frames that lie up to `reach` before these steps, with those before the start as `pad` says."""
        return repeating_first(source, steps, frames, reach) if self.repeat else frames


def as_rewards(values: Any) -> Array:
    """Stored rewards as a batch has them."""
    is_array = type(values) is np.ndarray
    if is_array and values.dtype is _FLOAT32:
        return values  # type: ignore[no-any-return]
    numbers = values if is_array and not values.size else as_numbers(values)
    if numbers is None:
        raise TypeError(f"rewards: expected numbers, found {shown(values)}")
    return np.asarray(numbers, _FLOAT32)
