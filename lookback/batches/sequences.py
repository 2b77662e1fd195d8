"""Sequences: rows of consecutive steps, for recurrent models."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lookback.arguments import flag, integer
from lookback.batches.keys import data_keys, part_in, parted, values_at
from lookback.batches.read import SMALL_BATCH, Read, both
from lookback.batches.source import END, LOST, Batch, Source
from lookback.batches.windows import check_reach, padded, window
from lookback.items.steps import CORE, extra_names
from lookback.items.values import Array
from lookback.storage.derived import PerEpisode, with_only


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
        batch = self._fields(source, observed, valid, lambda: self._observed_rows(source, rows, frames, observed), rows)
        return batch | {"valid": valid, "mask": self._mask(source, observed, valid)}

    def _further_keys(self) -> tuple[str, ...]:
        return "id", "weight", "valid", "mask", "agent_index"

    def _items_per_row(self, source: Source) -> dict[Any, int]:
        steps = self.burn_in + self.length
        counts = dict.fromkeys([*(source.stores if self.keys is None else self.keys), "valid"], steps)
        return counts | {name: (steps + 1) * self.stack for name in counts if part_in(source, name).key == "obs"}

    def _check_padding(self, source: Source, count: int, steps: int) -> None:
        layout = self._observed_layout(source) if "obs" in source.stores else source.stores["terminated"].layout
        check_reach(layout, count * self.stack, steps, source.longest)

    def _mask(self, source: Source, rows: Array, valid: Array) -> Array:
        """The steps to train on. `rows` has one column more than `valid`."""
        unknown = source.unknown_ends(False)
        mask: Array = valid.copy() if unknown is None else valid & ~unknown.gather(rows[:, :-1])
        mask[:, : self.burn_in] = False
        return mask

    def _fields(
        self, source: Source, observed: Array, valid: Array, obs_rows: Callable[[], Array], drawn: Array | None
    ) -> Batch:
        """The data at these rows, of which only `obs` has the last column.

        Args:
            drawn: A step of each sequence, if that lies within one episode. Labels then have one value for each.
        """
        steps = np.ascontiguousarray(observed[:, :-1])
        blanks = (~valid).ravel().nonzero()[0]
        in_parts = parted(source, self.keys or ()) if self.has_paths else {}

        def values_of(key: Any) -> Any:
            whole = source.stores.get(key)
            if whole is None or key == "reward":
                return values_at(source, key, steps, blanks if len(blanks) else None)
            store = with_only(whole, in_parts[key]) if key in in_parts else whole
            if key == "obs":
                return window(store, obs_rows())
            if drawn is not None and isinstance(whole, PerEpisode):
                return store.gather(drawn)
            return padded(store, steps, blanks if len(blanks) else None)

        keys = (*CORE, *extra_names(source.stores)) if self.keys is None else data_keys(source, self.keys)
        return {key: values_of(key) for key in dict.fromkeys(keys)}

    def _observed_rows(self, source: Source, rows: Array, frames: Array, observed: Array) -> Array:
        """The row of each observation of the sequences, or those of its stack."""
        if self.stack == 1:
            return observed
        frames = self._filled(source, rows, frames, self.burn_in + self.stack - 1)
        return np.where(observed[..., None] >= 0, sliding_window_view(frames, self.stack, 1), END)
