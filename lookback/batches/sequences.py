"""Sequences: rows of consecutive steps, for recurrent models."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lookback.arguments import flag, integer
from lookback.batches.keys import data_keys, values_at
from lookback.batches.read import SMALL_BATCH, Read, both
from lookback.batches.source import END, LOST, Batch, Source
from lookback.batches.windows import check_reach, window
from lookback.items.steps import CORE, extra_names
from lookback.items.values import Array


class Sequences(Read):
    """The read of sequences: `burn_in` steps before a step, and `length` from it on, all real with `full`."""

    def __init__(self, length: int, burn_in: int, full: bool, stack: int, pad: str, keys: Any = None) -> None:
        super().__init__(stack, pad, keys)
        self.length = integer(length, "length", 1)
        self.burn_in = integer(burn_in, "burn_in")
        self.full = flag(full, "full")

    def check(self, source: Source, count: int) -> None:
        steps = self.burn_in + self.length
        self._check_padding(source, count, steps)
        super().check(source, count * steps)
        if count * steps * self.stack > SMALL_BATCH:
            self._check_memory(source, count)

    def allowed(self, source: Source, rows: Array) -> Array | None:
        is_full = source.around(rows, [self.length])[:, 0] >= 0 if self.full else None
        return both(super().allowed(source, rows), is_full)

    def why_not(self, source: Source | None = None) -> str:
        needs = []
        if self.full:
            needs.append(f"{self.length - 1} more steps of its episode after it, as full=True asks")
        if self.stack > 1:
            needs.append(super().why_not())
        return " and ".join(needs)

    def batch(self, source: Source, rows: Array) -> Batch:
        depth = self.stack - 1
        frames = source.around(rows, range(-self.burn_in - depth, self.length + 1))
        observed = frames[:, depth:]
        if depth:  # A step of burn-in whose frames are gone is padding too.
            observed = np.where(frames[:, :-depth] == LOST, LOST, observed)
        is_real = observed >= 0
        valid = is_real[:, :-1] & is_real[:, 1:]
        batch = self._fields(source, observed, valid, lambda: self._observations(source, rows, frames, observed))
        return batch | {"valid": valid, "mask": self._mask(source, observed, valid)}

    def _further_keys(self) -> tuple[str, ...]:
        return "id", "weight", "valid", "mask", "agent_index"

    def _items_per_row(self, source: Source) -> dict[Any, int]:
        steps = self.burn_in + self.length
        counts = dict.fromkeys([*(source.stores if self.keys is None else self.keys), "valid"], steps)
        return counts | {"obs": (steps + 1) * self.stack} if "obs" in counts else counts

    def _check_padding(self, source: Source, count: int, steps: int) -> None:
        layout = source.stores.get("obs", source.stores["terminated"]).layout
        check_reach(layout, count * self.stack, steps, source.longest)

    def _mask(self, source: Source, rows: Array, valid: Array) -> Array:
        """The steps to train on. `rows` has one column more than `valid`."""
        unknown = source.unknown_ends(False)
        mask: Array = valid.copy() if unknown is None else valid & ~unknown.gather(rows[:, :-1])
        mask[:, : self.burn_in] = False
        return mask

    def _fields(self, source: Source, observed: Array, valid: Array, observations: Callable[[], Any]) -> Batch:
        """The data at these rows, of which only `obs` has the last column."""
        steps = np.ascontiguousarray(observed[:, :-1])
        blanks = (~valid).ravel().nonzero()[0]
        names = (*CORE, *extra_names(source.stores)) if self.keys is None else data_keys(source, self.keys)
        return {
            name: observations() if name == "obs" else values_at(source, name, steps, blanks if len(blanks) else None)
            for name in names
        }

    def _observations(self, source: Source, rows: Array, frames: Array, observed: Array) -> Any:
        if self.stack == 1:
            return window(source.stores["obs"], observed)
        frames = self._filled(source, rows, frames, self.burn_in + self.stack - 1)
        stacks = np.where(observed[..., None] >= 0, sliding_window_view(frames, self.stack, 1), END)
        return window(source.stores["obs"], stacks)
