"""The episodes and buffers of a saved value, by the numbers that `lookback show` gives them."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, chain, groupby
from typing import Any

import numpy as np

from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.facts import Facts, Ranges, facts_of, facts_of_collection, ranges_of, ranges_of_collection
from lookback.items.cameras import Camera, is_camera
from lookback.items.paths import dotted
from lookback.items.values import Array
from lookback.packed.contents import Contents
from lookback.packed.steps import PackedSteps
from lookback.sources.saved import ENTRIES, HOLDERS, as_collection
from lookback.storage.derived import with_only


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
        group, index = self._place_of(number)
        return group[index]

    def facts(self) -> list[Facts]:
        """The facts of each entry."""
        groups = (map(facts_of, own) if isinstance(own, list) else facts_of_collection(own) for own in self.groups)
        return [facts for group in groups for facts in group]

    def ranges(self) -> Ranges:
        """The ranges of the entries' numbers. They are NaN for an entry that lacks a leaf."""
        ranges: Ranges = {}
        for start, group in zip(self._starts, self.groups, strict=False):
            for name, own in (ranges_of(group) if isinstance(group, list) else ranges_of_collection(group)).items():
                ranges.setdefault(name, np.full((len(self), 2), np.nan))[start : start + len(own)] = own
        return ranges

    def without_frames(self, number: int) -> Any:
        """An entry for a table. A packed episode comes without its cameras of integers, which may not fit in memory."""
        contents = self._packed(number)
        if contents is None:
            return self[number]
        layout = contents.last_obs.layout
        leaves = zip(layout.paths, layout.leaves, strict=True)
        kept = tuple(path for path, leaf in leaves if not (is_camera(leaf) and leaf.dtype.kind == "u"))
        steps = contents.steps
        if len(kept) < len(layout.paths):
            columns = steps.columns | {"obs": with_only(steps.columns["obs"], kept)}
            steps = PackedSteps(columns, with_only(contents.last_obs, kept), steps.chunks)
        return next(Contents(steps, contents.metadata).each_episode())

    def repr_of(self, number: int) -> str:
        """The repr of an entry. No frames are decoded for it."""
        contents, entry = self._packed(number), self.without_frames(number)
        return repr(entry) if contents is None else str(entry._repr_with(str(contents.last_obs.layout)))

    def cameras_of(self, number: int) -> list[Camera]:
        """The cameras of an entry. Those of a packed episode decode only the frames that are asked for."""
        contents = self._packed(number)
        if contents is None:
            return [] if isinstance(self[number], InfiniteLookbackBuffer) else list(self[number]._cameras())
        steps = contents.steps
        store, rows = steps.stores["obs"], np.arange(steps.starts[0], steps.size + 1)

        def read(index: int, places: Array) -> Array:
            return store.take_leaf(index, rows[places])

        times = steps.chunks.t_started[0] + np.arange(len(rows))
        leaves = enumerate(zip(store.layout.paths, store.layout.leaves, strict=True))
        return [Camera(dotted("obs", path), times, partial(read, at)) for at, (path, leaf) in leaves if is_camera(leaf)]

    def _place_of(self, number: int) -> tuple[Any, int]:
        """The list or the collection that has an entry, and its index there."""
        group = bisect_right(self._starts, number) - 1
        return self.groups[group], number - self._starts[group]

    def _packed(self, number: int) -> Contents | None:
        """An entry as packed steps that stay where they are; None if it is not packed."""
        group, index = self._place_of(number)
        return None if isinstance(group, list) else group._current().selected(np.array([index]))
