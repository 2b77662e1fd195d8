"""The episodes and buffers of a saved value, by the numbers that `lookback show` gives them."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, chain, groupby
from typing import Any

import numpy as np

from lookback.items.layout import layout_of_item
from lookback.packed.contents import Contents
from lookback.packed.steps import PackedSteps
from lookback.sources.saved import ENTRIES, HOLDERS, as_collection
from lookback.storage.arrays import ArrayStore


class Entries:
    """The episodes and buffers in some parts of a value, numbered in turn. Packed ones are read one by one."""

    def __init__(self, parts: list[Any]) -> None:
        self.groups: list[Any] = []
        for is_single, run in groupby(parts, lambda part: isinstance(part, ENTRIES)):
            if is_single:
                self.groups.append(list(run))
            else:
                holders = [part for part in run if isinstance(part, HOLDERS)]
                self.groups += map(as_collection, holders)
        self._starts = list(accumulate(map(len, self.groups), initial=0))
        self.steps = sum(sum(map(len, own)) if isinstance(own, list) else own.num_steps for own in self.groups)

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self.groups)

    def __getitem__(self, number: int) -> Any:
        group = bisect_right(self._starts, number) - 1
        return self.groups[group][number - self._starts[group]]

    def repr_of_first(self) -> str:
        """The repr of entry 0, whose observations it does not unpack."""
        group = next(own for own in self.groups if len(own))
        if isinstance(group, list):
            return repr(group[0])
        first = group._current().selected(np.zeros(1, np.int64))
        no_leaves = layout_of_item(())
        columns = first.steps.columns | {"obs": ArrayStore.zeros(no_leaves, first.steps.size)}
        blind = Contents(PackedSteps(columns, ArrayStore.zeros(no_leaves, 1), first.steps.chunks), first.labels)
        return next(blind.each_episode())._repr_with(str(first.last_obs.layout))
