"""What `add` was given, in one form, whether that was a list of episodes or packed ones."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from lookback.batches.columns import blocks_of
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.selection import episode_list
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.steps import Form
from lookback.items.values import Array
from lookback.packed.collection import EpisodeCollection
from lookback.packed.contents import Contents
from lookback.packed.packing import packed, shared_extras
from lookback.packed.steps import Chunks, PackedSteps
from lookback.storage.arrays import ArrayStore
from lookback.storage.store import Rows, Store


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


class Block(NamedTuple):
    """Some observations, which stay in their store until they are needed: all of them might not fit in memory."""

    store: Store
    rows: Rows
    size: int

    @property
    def form(self) -> Form:
        return (("obs", self.store.layout),)

    def last(self, count: int) -> Block:
        """Only the last so many."""
        rows = self.rows
        return Block(
            self.store, slice(rows.stop - count, rows.stop) if isinstance(rows, slice) else rows[-count:], count
        )

    def read(self) -> list[Array]:
        """Their leaves, to read and not to change."""
        return self.store.view(self.rows) if isinstance(self.rows, slice) else self.store.take(self.rows)


class Arrivals(NamedTuple):
    """Chunks to add."""

    chunks: Iterable[Chunk]
    steps: PackedSteps  # Of those that have steps, with no lookback and no observations.
    observations: list[Block]  # Those of the steps,
    last_obs: list[Block]  # and the last of each chunk that has steps.
    first_obs: Callable[[int], Any]  # That of the chunk with this index.


def arrivals_of(episodes: Any, agents: Container[Any] | None) -> Arrivals:
    if isinstance(episodes, EpisodeCollection):
        return _of_contents(episodes._current())
    pairs = list(_with_late_rewards(episodes, agents))
    filled = [episode for episode, _ in pairs if len(episode)]
    stores = [(episode._arrays_at("obs"), episode.actions.lookback) for episode in filled]
    return Arrivals(
        [_chunk_of(*pair) for pair in pairs],
        packed(filled, ["action", "reward", *shared_extras(filled)], 0),
        [Block(store, slice(lookback, store.size - 1), store.size - 1 - lookback) for store, lookback in stores],
        [Block(store, slice(store.size - 1, store.size), 1) for store, _ in stores],
        lambda index: pairs[index][0].observations[0],
    )


def _with_late_rewards(episodes: Any, agents: Container[Any] | None) -> Iterator[tuple[SingleAgentEpisode, Any]]:
    for episode in episode_list(episodes):
        if not isinstance(episode, MultiAgentEpisode):
            yield episode, None
            continue
        for agent, track in episode._tracks.items():
            if agents is not None and agent not in agents:
                continue
            is_late = track.ended is not None and track.hanging()
            yield track.episode, track.hanging_total() if is_late else None


def _chunk_of(e: SingleAgentEpisode, late: Any) -> Chunk:
    flags = e.is_terminated, e.is_truncated, e.multi_agent_episode_id is not None, e.is_reset
    return Chunk(e.id_, len(e), e.actions.lookback, e.t_started, *flags, late)


def _of_contents(contents: Contents) -> Arrivals:
    steps, labels = contents.steps, contents.labels
    labels.check_whole()
    is_agent = [team is not None for team in labels.values("multi_agent_episode_id")]
    facts = [column.tolist() for column in steps.chunks]
    chunks = map(Chunk, labels.values("id"), *facts, is_agent, labels.values("is_reset"))
    filled, size = steps.chunks.lengths.nonzero()[0], len(steps.stored)
    own: dict[Any, Store] = {
        key: ArrayStore(store.layout, steps.own_leaves(key), size, True)
        for key, store in steps.columns.items()
        if key != "obs"
    }
    kept: Chunks = steps.chunks.chosen(filled)._replace(lookbacks=np.zeros_like(filled))
    obs, rows = steps.columns["obs"], steps.own_rows() if steps.has_lookback else None
    parts = [slice(part.start, part.stop) for part in blocks_of(steps.stored, obs.layout.leaves)]
    blocks = [Block(obs, part if rows is None else rows[part], part.stop - part.start) for part in parts]
    last_obs = [Block(contents.last_obs, filled, len(filled))]
    return Arrivals(chunks, PackedSteps(own, None, kept), blocks, last_obs, steps.first_observation)
