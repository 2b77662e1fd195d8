"""What a name on the command line stands for: a saved value and its parts, or a Minari dataset."""

from __future__ import annotations

import os
import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, chain, groupby
from typing import Any

import numpy as np

from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.layout import layout_of_item
from lookback.items.trees import all_leaves
from lookback.packed.collection import EpisodeCollection
from lookback.packed.contents import Contents
from lookback.packed.episodes import Episodes
from lookback.packed.steps import PackedSteps
from lookback.replay.buffer import ReplayBuffer
from lookback.storage.arrays import ArrayStore

EPISODES = (SingleAgentEpisode, MultiAgentEpisode)
ENTRIES = (*EPISODES, InfiniteLookbackBuffer)
HOLDERS = (EpisodeCollection, ReplayBuffer)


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


def as_collection(holder: EpisodeCollection | ReplayBuffer) -> EpisodeCollection:
    """A replay buffer that nothing writes to, as episodes whose steps stay where they are."""
    return Episodes._holding(holder._packed()) if isinstance(holder, ReplayBuffer) else holder


def minari_dataset(name: str) -> Any:
    """The local Minari dataset with this id, or in this folder; None if the name is neither."""
    is_folder = os.path.exists(os.path.join(name, "data", "metadata.json"))
    if not is_folder and (os.path.exists(name) or not re.fullmatch(r"\w[\w/-]*-v\d+", name)):
        return None
    from lookback.interop import minari

    return minari.in_folder(name) if is_folder else minari.opened(name)


def parts_of(value: Any, place: str = "") -> Iterator[tuple[str, Any]]:
    """Each part of a file's value, with its place."""
    if isinstance(value, dict) and (not place or _holds_data(value)):
        for key, entry in value.items():
            yield from parts_of(entry, f"{place}[{key!r}]")
    elif isinstance(value, (list, tuple)) and _holds_data(value):
        for index, entry in enumerate(value):
            yield from parts_of(entry, f"{place}[{index}]")
    else:
        yield place, value


def _holds_data(value: Any) -> bool:
    return any(isinstance(leaf, ENTRIES + HOLDERS) for leaf in all_leaves(value))
