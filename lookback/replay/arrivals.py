"""What `add` was given, in one form, whether that was a list of episodes or packed ones."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from lookback.episodes.multi_agent.access import tracks_of
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.selection import episode_list
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.steps import Steps
from lookback.packed.collection import EpisodeCollection, current_of
from lookback.packed.contents import Contents
from lookback.packed.packing import arrays_of, packed, shared_extras
from lookback.packed.steps import Chunks, PackedSteps
from lookback.storage.arrays import ArrayStore


class Chunk(NamedTuple):
    """An episode to add. `late` is the reward of an agent that is done, if its last step lies in an earlier chunk."""

    id_: Any
    length: int
    lookback: int
    t_started: int
    terminated: bool
    truncated: bool
    is_agent: bool
    is_reset: bool
    late: Any = None

    @property
    def t(self) -> int:
        return self.t_started + self.length

    @property
    def is_done(self) -> bool:
        return self.terminated or self.truncated


class Arrivals(NamedTuple):
    """Chunks to add."""

    chunks: Iterable[Chunk]
    steps: PackedSteps  # Of those that have steps, with no lookback and no observations.
    # Views of the observations, for a copy might be as large as the ring: of the steps, and the last of each chunk.
    observations: list[Steps]
    last_obs: list[Steps]
    first_obs: Callable[[int], Any]  # That of the chunk with this index.


def arrivals_of(episodes: Any, agents: Container[Any] | None) -> Arrivals:
    if isinstance(episodes, EpisodeCollection):
        return _of_contents(current_of(episodes))
    pairs = list(_with_late_rewards(episodes, agents))
    filled = [episode for episode, _ in pairs if len(episode)]
    stores = [(arrays_of(episode, "obs"), episode.actions.lookback) for episode in filled]
    return Arrivals(
        [_chunk_of(*pair) for pair in pairs],
        packed(filled, ["action", "reward", *shared_extras(filled)], 0),
        [_viewed(store, slice(lookback, store.size - 1)) for store, lookback in stores],
        [_viewed(store, slice(store.size - 1, store.size)) for store, _ in stores],
        lambda index: pairs[index][0].observations[0],
    )


def _with_late_rewards(episodes: Any, agents: Container[Any] | None) -> Iterator[tuple[SingleAgentEpisode, Any]]:
    for episode in episode_list(episodes):
        if not isinstance(episode, MultiAgentEpisode):
            yield episode, None
            continue
        for agent, track in tracks_of(episode).items():
            if agents is not None and agent not in agents:
                continue
            is_late = track.ended is not None and track.hanging()
            yield track.episode, track.hanging_total() if is_late else None


def _chunk_of(e: SingleAgentEpisode, late: Any) -> Chunk:
    flags = e.is_terminated, e.is_truncated, e.multi_agent_episode_id is not None, e.is_reset
    return Chunk(e.id_, len(e), e.actions.lookback, e.t_started, *flags, late)


def _viewed(store: Any, rows: slice) -> Steps:
    return Steps((("obs", store.layout),), {"obs": store.view(rows)})


def _of_contents(contents: Contents) -> Arrivals:
    steps, labels = contents.steps, contents.labels
    labels.check_whole()
    is_agent = [team is not None for team in labels.values("multi_agent_episode_id")]
    facts = [column.tolist() for column in steps.chunks]
    chunks = map(Chunk, labels.values("id"), *facts, is_agent, labels.values("is_reset"))
    filled, size = steps.chunks.lengths.nonzero()[0], len(steps.stored)
    own = {key: ArrayStore(store.layout, steps.own_leaves(key), size, True) for key, store in steps.columns.items()}
    obs, last_obs = own.pop("obs"), ArrayStore(contents.last_obs.layout, contents.last_obs.take(filled), len(filled))
    kept: Chunks = steps.chunks.chosen(filled)._replace(lookbacks=np.zeros_like(filled))
    views = [[_viewed(store, slice(None))] if size else [] for store in (obs, last_obs)]
    return Arrivals(chunks, PackedSteps(dict(own), None, kept), views[0], views[1], steps.first_observation)
