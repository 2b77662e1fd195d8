"""Finding the chunks that continue each other, and joining them into whole episodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from lookback.episodes.fields import NO_INFO
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.values import equal
from lookback.packed.metadata import DEFAULTS, Metadata, infos_if_any, metadata_from
from lookback.packed.steps import Chunks, PackedSteps, ranges
from lookback.storage.arrays import ArrayStore
from lookback.storage.store import Store


class Seams(NamedTuple):
    """What tells whether one chunk continues another, beside their times. The functions take a chunk's index."""

    ids: list[Any]
    is_agent: list[bool]  # An agent may observe twice with no action between, so its seams need not match.
    first_obs: Callable[[int], Any]
    last_obs: Callable[[int], Any]

    @staticmethod
    def of_episodes(episodes: list[SingleAgentEpisode]) -> Seams:
        return Seams(
            [episode.id_ for episode in episodes],
            [episode.multi_agent_episode_id is not None for episode in episodes],
            lambda index: episodes[index].observations[0],
            lambda index: episodes[index].observations[-1],
        )

    @staticmethod
    def of_packed(steps: PackedSteps, metadata: Metadata) -> Seams:
        is_agent = [team is not None for team in metadata.values("multi_agent_episode_id")]
        return Seams(metadata.values("id"), is_agent, steps.first_observation, steps.last_observation)

    def meet(self, earlier: int, later: int) -> bool:
        return self.is_agent[later] or equal(self.last_obs(earlier), self.first_obs(later))


def episodes_among(chunks: Chunks, seams: Seams, order: Iterable[int]) -> list[list[int]]:
    """The chunks in `order`, with those of one episode in one list.

    A chunk continues a running one that comes before it, if it has the same id, the next t, and an equal observation at
    the seam. An agent that is done stays in its team's later chunks with no steps, and those belong to it too.
    """
    starts, stops = chunks.t_started.tolist(), (chunks.t_started + chunks.lengths).tolist()
    is_done = np.logical_or.reduce(chunks.flags).tolist()
    episodes: list[list[int]] = []
    by_end: dict[tuple[Any, int], list[list[int]]] = {}  # The episodes so far, by their id and their next t.
    for index in order:
        id_ = seams.ids[index] if isinstance(seams.ids[index], Hashable) else object()
        is_leftover = seams.is_agent[index] and is_done[index] and starts[index] == stops[index]
        candidates = by_end.get((id_, starts[index]), [])
        for episode in reversed(candidates):
            if (is_leftover or not is_done[episode[-1]]) and seams.meet(episode[-1], index):
                candidates.remove(episode)
                break
        else:
            episodes.append(episode := [])
        episode.append(index)
        by_end.setdefault((id_, stops[index]), []).append(episode)
    return episodes


def has_repeated_ids(ids: list[Any]) -> bool:
    """Whether any id occurs twice. If none does, no chunk continues another, and this is quick to find out."""
    try:
        return len(set(ids)) < len(ids)
    except TypeError:
        return True


def with_chunks_joined(steps: PackedSteps, metadata: Metadata) -> tuple[PackedSteps, Metadata]:
    """The same steps, with each chunk joined to the earlier one that it continues. Both are in memory."""
    if not has_repeated_ids(metadata.values("id")):
        return steps, metadata
    is_reset = np.array(metadata.values("is_reset"))  # One that has no observation has no seam either.
    found = episodes_among(steps.chunks, Seams.of_packed(steps, metadata), np.flatnonzero(is_reset).tolist())
    episodes = sorted(found + [[index] for index in np.flatnonzero(~is_reset).tolist()])
    if len(episodes) == metadata.count:
        return steps, metadata
    return _joined_steps(steps, episodes), _joined_metadata(steps.chunks, metadata, episodes)


def _joined_steps(steps: PackedSteps, episodes: list[list[int]]) -> PackedSteps:
    """The steps of joined episodes. Each has the lookback of its first chunk, and the last observation of its last."""
    order, counts = np.concatenate(episodes), np.array(list(map(len, episodes)))
    firsts = counts.cumsum() - counts  # Within `order`.
    parts = steps.chunks.chosen(order)
    kept = np.zeros_like(parts.lookbacks)
    kept[firsts] = parts.lookbacks[firsts]
    rows = ranges(steps.starts[order] - kept, kept + parts.lengths)
    flags = [np.logical_or.reduceat(column, firsts) for column in parts.flags]
    chunks = Chunks(np.add.reduceat(parts.lengths, firsts), kept[firsts], parts.t_started[firsts], *flags)
    columns: dict[Any, Store] = {key: ArrayStore.taken(store, rows) for key, store in steps.columns.items()}
    last_obs = steps.last_obs and ArrayStore.taken(steps.last_obs, order[firsts + counts - 1])
    return PackedSteps(columns, last_obs, chunks)


def _joined_metadata(chunks: Chunks, metadata: Metadata, episodes: list[list[int]]) -> Metadata:
    values = {name: metadata.values(name) for name in DEFAULTS}
    joined = {name: [own[episode[0]] for episode in episodes] for name, own in values.items()}
    for place, episode in enumerate(episodes):
        if len(episode) > 1:
            parts = {name: [own[index] for index in episode] for name, own in values.items()}
            joined["infos"][place] = _joined_infos(chunks.chosen(np.array(episode)), parts)
            for name, value in metadata_of_whole(parts).items():
                joined[name][place] = value
    return metadata_from(joined)


def metadata_of_whole(parts: dict[str, list[Any]]) -> dict[str, Any]:
    """The metadata that changes when chunks are joined, but for infos. `parts` has each name's value in each chunk."""

    def first_known(values: Iterable[Any]) -> Any:
        return next((value for value in values if value is not None), None)

    custom_data = {key: value for own in parts["custom_data"] for key, value in (own or {}).items()}
    return {
        "observation_space": first_known(parts["observation_space"]),
        "action_space": first_known(parts["action_space"]),
        "env_index": next((index for index in reversed(parts["env_index"]) if index >= 0), -1),
        "custom_data": custom_data or None,
        "extras": None if None in parts["extras"] else parts["extras"][0],
        "last_step_time": next((time for time in reversed(parts["last_step_time"]) if not math.isnan(time)), math.nan),
    }


def infos_of_whole(parts: Iterable[list[Any]], is_agent: bool) -> list[Any] | None:
    """The infos of joined chunks, from those of each. Only the first has its lookback among them."""
    infos: list[Any] = []
    for own in parts:
        if is_agent or not infos:  # An agent's info is replaced with its observation.
            infos[-1:] = own
        else:
            infos += own[1:]
    return infos_if_any(infos)


def _joined_infos(chunks: Chunks, parts: dict[str, list[Any]]) -> list[Any] | None:
    sizes = zip(parts["infos"], chunks.lookbacks, chunks.lengths, strict=True)
    first, *later = [own or [NO_INFO] * (lookback + length + 1) for own, lookback, length in sizes]
    later = [own[lookback:] for own, lookback in zip(later, chunks.lookbacks[1:], strict=True)]
    return infos_of_whole([first, *later], parts["multi_agent_episode_id"][0] is not None)
