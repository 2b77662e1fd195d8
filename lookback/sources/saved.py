"""The episodes within a saved value, or in a Minari dataset."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any

from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.trees import all_leaves
from lookback.packed.collection import EpisodeCollection
from lookback.packed.episodes import Episodes
from lookback.replay.buffer import ReplayBuffer

EPISODES = (SingleAgentEpisode, MultiAgentEpisode)
ENTRIES = (*EPISODES, InfiniteLookbackBuffer)
HOLDERS = (EpisodeCollection, ReplayBuffer)


def as_collection(holder: EpisodeCollection | ReplayBuffer) -> EpisodeCollection:
    """A replay buffer that nothing writes to, as episodes whose steps stay where they are."""
    return Episodes._holding(holder._packed()) if isinstance(holder, ReplayBuffer) else holder


def is_minari_folder(name: str) -> bool:
    return os.path.exists(os.path.join(name, "data", "metadata.json"))


def minari_dataset(name: str) -> Any:
    """The local Minari dataset with this id, or in this folder; None if the name is neither."""
    is_folder = is_minari_folder(name)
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
