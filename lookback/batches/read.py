"""What every kind of read has in common: its keys, stacked frames, and which steps it can start from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numpy.random import Generator

from lookback.arguments import integer, repeats
from lookback.batches.keys import check_keys, key_list, parted, store_named
from lookback.batches.source import LOST, Batch, Source
from lookback.batches.windows import blanks_in, check_reach, repeating_first
from lookback.items.layout import Layout
from lookback.items.paths import WHOLE, is_path
from lookback.items.values import Array
from lookback.memory import check_memory
from lookback.storage.derived import with_only
from lookback.storage.store import Store

SMALL_BATCH = 1024  # Up to so many steps, working out the size of a batch would slow a training loop down.
_ROW_BYTES = 8  # Finding an item takes at least the number of its row.
_BOOKKEEPING_BYTES = 24  # For each row of a batch: its id, its weight, its discount and the draw that chose it.

TRUE_SUCCESSOR = "a true next observation, which the last step of an episode with last_obs_unknown has not"


class Read:
    """The checked arguments of one read. It turns steps of any source into a batch.

    Attributes:
        takes_any_step: Whether it needs nothing around a step but its successor, and pads nothing.
        is_local: Whether it does not even look at other steps.
        has_paths: Whether it may name parts of fields.
    """

    takes_any_step = False
    is_local = False

    def __init__(self, stack: int, pad: str, keys: Any) -> None:
        self.keys = None if keys is None else key_list(keys, "keys")
        self.has_paths = self.keys is not None and any(map(is_path, self.keys))
        self.stack = integer(stack, "stack", 1)
        self.repeat = repeats(pad)

    def check(self, source: Source, count: int) -> None:
        """Refuse to read that many steps from this source, before any is drawn."""
        if self.keys is not None:
            check_keys(source, self.keys, self._further_keys(), "keys")
        if self.stack > 1 and "obs" in source.stores:
            check_reach(self._observed_layout(source), count, self.stack, source.longest + 1)

    @property
    def names(self) -> tuple[Any, ...]:
        """All keys and paths that it was given."""
        return self.keys or ()

    def allowed(self, source: Source, rows: Array) -> Array | None:
        """Which of these steps can be read; None if all can."""
        if self.stack == 1:
            return None
        first = source.around(rows, [1 - self.stack])
        return None if blanks_in(first) is None else first[:, 0] != LOST

    def unknown_ends(self, source: Source) -> Store | None:
        """The flags of the steps that it cannot read because their successors are unknown, if there are any."""
        return None

    def why_not(self, source: Source | None = None) -> str:
        """What a step needs to be allowed, as words for an error message. A source may add needs of its own."""
        return f"the {self.stack - 1} frames before it that stack={self.stack} needs"

    def batch(self, source: Source, rows: Array) -> Batch:
        """The batch from these steps, which are all allowed."""
        raise NotImplementedError

    def quick_batch(self, source: Source, rows: Array) -> Callable[[], Batch] | None:
        """A function that gives `batch`, if these steps plainly are all allowed and need no padding; else None."""
        return None

    def drawn_batch(self, source: Source, rows: Array, generator: Generator) -> Batch:
        """The batch from steps that were drawn with this generator."""
        return self.batch(source, rows)

    def frames(self, source: Source, rows: Array) -> Array:
        """The rows of each step's stack of frames, and then of the frame that it leads to."""
        return self._filled(source, rows, source.around(rows, range(1 - self.stack, 2)), self.stack - 1)

    def _further_keys(self) -> tuple[str, ...]:
        """What `keys` may list beside the fields and facts of the source."""
        raise NotImplementedError

    def _observed_layout(self, source: Source) -> Layout:
        """That of as much of an observation as it reads."""
        paths = parted(source, self.keys or ()).get("obs", WHOLE) if self.has_paths else WHOLE
        return with_only(source.stores["obs"], paths).layout

    def _items_per_row(self, source: Source) -> dict[Any, int]:
        """For each key or path of the batch, how many of its items one row holds."""
        raise NotImplementedError

    def _check_memory(self, source: Source, count: int) -> None:
        """Refuse a batch of so many rows if it cannot fit in memory."""
        counts = self._items_per_row(source)
        fields = {name: store_named(source, name) for name in counts}
        data = sum(counts[key] * store.layout.item_bytes for key, store in fields.items() if store is not None)
        working = _ROW_BYTES * max([1, *counts.values()]) + self._working_bytes(source, count)
        check_memory(count * (data + working), f"a batch of {count:,} rows")

    def _working_bytes(self, source: Source, count: int) -> int:
        """About how much memory each of `count` rows takes beside its items, while the batch is being made."""
        return _BOOKKEEPING_BYTES

    def _filled(self, source: Source, steps: Array, frames: Array, reach: int) -> Array:
        """The rows of frames that lie up to `reach` before these steps, with those before the start as `pad` says."""
        return repeating_first(source, steps, frames, reach) if self.repeat else frames


def both(first: Array | None, second: Array | None) -> Array | None:
    """The steps that two results of `allowed` allow."""
    if first is None or second is None:
        return second if first is None else first
    return first & second
