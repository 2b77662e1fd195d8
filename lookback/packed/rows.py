"""Steps one by one, as torch's `DataLoader` asks for them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

import numpy as np

from lookback.arguments import integer
from lookback.batches.keys import key_list
from lookback.batches.source import Batch, Offsets, Pad
from lookback.batches.transitions import Transitions
from lookback.items import accessors
from lookback.items.structure import flatten, structure_of
from lookback.items.values import Array, copy_value, object_array
from lookback.packed.steps import PackedSteps, ranges, union


class ReadOptions(TypedDict, total=False):
    """The arguments of `get`."""

    n_step: int
    gamma: float
    summed: Iterable[str]
    stack: int
    pad: Pad
    keys: Iterable[str] | None
    offsets: Mapping[str, Offsets] | None


class StepRows:
    """What `rows` gives: the steps that can be read with some options. `[i]` is a row of `get`, less its first axis.

    Args:
        episodes: What to read from. It never changes, and a worker gets a pickle of it.
        steps: The steps of those episodes.
    """

    def __init__(self, episodes: Any, options: dict[str, Any], steps: PackedSteps) -> None:
        self._episodes = episodes
        self._options = _own_options(options)
        episodes.get([], **self._options)  # A mistake shows here, and not in a worker.
        unreadable = _unreadable_ids(steps, Transitions(**self._options))
        self._count = len(steps.stored) - len(unreadable)
        self._gaps = unreadable - np.arange(len(unreadable))  # For each of those, how many readable steps precede it.

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Batch:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Batch]:
        """The rows at these indices in one read. A `DataLoader` calls this for a whole batch."""
        count, checked = self._count, [integer(index, "index", None) for index in indices]
        for index in checked:
            if not -count <= index < count:
                raise IndexError(f"index {index} is out of range for {count} steps")
        places = np.array(checked, np.int64) % max(count, 1)
        batch = self._episodes.get(places + self._gaps.searchsorted(places, "right"), **self._options)
        structure = structure_of(batch, None)
        leaves = map(_for_collation, flatten(structure, batch, "batch"))
        return list(map(accessors.builder(structure), zip(*leaves, strict=True)))


def _own_options(options: dict[str, Any]) -> dict[str, Any]:
    """A copy of read options that can be used again and again, even if keys came from a generator."""
    lists = {name: key_list(options[name], name) for name in ("keys", "summed") if options.get(name) is not None}
    return copy_value(options | lists)  # type: ignore[no-any-return]


def _unreadable_ids(steps: PackedSteps, read: Transitions) -> Array:
    """The steps that lack the earlier values or the successor that this read needs. They lie at the edges of chunks."""
    chunks = steps.chunks
    lacks_history = chunks.lookbacks < chunks.t_started
    counts = np.minimum(chunks.lengths[lacks_history], min(read.reach, steps.longest))
    rows = union(ranges(steps.starts[lacks_history], counts), steps.stops[chunks.without_successor()] - 1)
    allowed = read.allowed(steps, rows)
    return rows[:0] if allowed is None else steps.fact("step_id", rows[~allowed])


def _for_collation(leaf: Array) -> Any:
    """A leaf that torch can collate: text becomes lists of strings, padded with the empty string."""
    if leaf.dtype.kind != "O" or leaf.ndim == 1 or not any(isinstance(entry, str) for entry in leaf.flat):
        return leaf
    texts = ["" if isinstance(entry, int) and not entry else entry for entry in leaf.flat]
    return object_array(texts).reshape(leaf.shape).tolist()
