"""What a name on the command line stands for: a saved value and its parts, or a Minari dataset."""

from __future__ import annotations

import os
import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, chain, groupby
from typing import Any

from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.trees import all_leaves
from lookback.packed.collection import EpisodeCollection
from lookback.replay.buffer import ReplayBuffer

EPISODES = (SingleAgentEpisode, MultiAgentEpisode)
ENTRIES = (*EPISODES, InfiniteLookbackBuffer)
HOLDERS = (EpisodeCollection, ReplayBuffer)


class Entries:
    """The episodes and buffers in some parts of a value, numbered in turn. Those of a dataset are read one by one."""

    def __init__(self, parts: list[Any]) -> None:
        self.groups: list[Any] = []
        for is_single, run in groupby(parts, lambda part: isinstance(part, ENTRIES)):
            if is_single:
                self.groups.append(list(run))
            else:
                holders = [part for part in run if isinstance(part, HOLDERS)]
                self.groups += [part.episodes() if isinstance(part, ReplayBuffer) else part for part in holders]
        self._starts = list(accumulate(map(len, self.groups), initial=0))
        self.steps = sum(sum(map(len, own)) if isinstance(own, list) else own.num_steps for own in self.groups)

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self.groups)

    def __getitem__(self, number: int) -> Any:
        group = bisect_right(self._starts, number) - 1
        return self.groups[group][number - self._starts[group]]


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
