"""Steps one by one, as torch's `DataLoader` asks for them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

import numpy as np

from lookback.arguments import integer
from lookback.batches.source import Batch, Offsets, Pad
from lookback.items import accessors
from lookback.items.structure import flatten, structure_of
from lookback.items.values import Array, object_array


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
    """What `rows` gives: `len()` steps, of which `[i]` is `get([i], **options)` less its first axis."""

    def __init__(self, episodes: Any, options: dict[str, Any]) -> None:
        self._episodes = episodes
        self._options = options
        episodes.get([], **options)  # A mistake shows here, and not in a worker.

    def __len__(self) -> int:
        return int(self._episodes.num_steps)

    def __getitem__(self, index: int) -> Batch:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Batch]:
        """A `DataLoader` calls this for a whole batch, which then costs one read."""
        count, ids = len(self), [integer(index, "index", None) for index in indices]
        for id_ in ids:
            if not -count <= id_ < count:
                raise IndexError(f"index {id_} is out of range for {count} steps")
        batch = self._episodes.get(np.array(ids, np.int64) % max(count, 1), **self._options)
        structure = structure_of(batch, None)
        leaves = map(_for_collation, flatten(structure, batch, "batch"))
        return list(map(accessors.builder(structure), zip(*leaves, strict=True)))


def _for_collation(leaf: Array) -> Any:
    """torch joins lists of strings, but no arrays of them. Their padding becomes the empty string."""
    if leaf.dtype.kind != "O" or leaf.ndim == 1 or not any(isinstance(entry, str) for entry in leaf.flat):
        return leaf
    texts = ["" if isinstance(entry, int) and not entry else entry for entry in leaf.flat]
    return object_array(texts).reshape(leaf.shape).tolist()
