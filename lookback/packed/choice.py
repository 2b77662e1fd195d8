"""The steps that a batch function works on, whether it was given a list of episodes or packed ones."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cache, partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from lookback.arguments import integer, integer_array
from lookback.batches.keys import is_label
from lookback.episodes.fields import ATTRIBUTES
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.selection import agent_places, episode_list, own_episodes, with_late_rewards
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.columns import FACTS
from lookback.items.steps import RESERVED, field_of
from lookback.items.structure import Path
from lookback.items.values import Array, copy_value
from lookback.packed.collection import EpisodeCollection
from lookback.packed.contents import Contents
from lookback.packed.conversion import packed
from lookback.packed.label_columns import LabelColumns, with_labels
from lookback.packed.seams import Seams, episodes_among, has_repeated_ids
from lookback.packed.steps import Numbering, PackedSteps, ranges


class Chosen(NamedTuple):
    """The episodes of the chosen agents, or all."""

    steps: PackedSteps
    chunks: Array  # Those of `steps` that are chosen and have steps.
    has_steps: Array  # For each chosen episode, whether it is among those.
    agents: Array | None  # For each chunk of `steps`, its `agent_index`.
    seams: Callable[[], Seams]  # Those of the chunks of `steps`.
    episodes: list[SingleAgentEpisode]  # The chosen ones, if they came as a list.
    labels: Callable[[], LabelColumns]  # Those of the chosen ones.

    @property
    def is_all(self) -> bool:
        return len(self.chunks) == len(self.steps.stops) or self.agents is None

    def id_of(self, chunk: int) -> Any:
        return self.seams().ids[chunk]

    def env_indices(self) -> Array:
        """The `env_index` of each chosen episode, and 0 for one that has none."""
        given = [own.get("env_index", 0) for own in self.labels().custom_data]
        return integer_array([integer(index, "env_index") for index in given], "env_index")

    def labels_by_episode(self, paths: tuple[Path, ...]) -> dict[Any, Array]:
        """Copies of the labels at these paths, with a row for each chosen episode. The empty path means all."""
        columns = self.labels()
        return {name: copy_value(columns.column(name)) for name in columns.names if (name,) in paths or () in paths}

    def rows(self) -> Array:
        """The rows of the chosen episodes' steps."""
        steps = self.steps
        return steps.own_rows() if self.is_all else ranges(steps.starts[self.chunks], steps.chunks.lengths[self.chunks])

    def by_episode(self) -> tuple[Array | slice, Array]:
        """An order of its `rows` in which each chunk follows the one that it continues, and where episodes then end."""
        chunks, seams = self.steps.chunks, self.seams()
        lengths = np.zeros_like(chunks.lengths)
        lengths[self.chunks] = chunks.lengths[self.chunks]
        order: Array | slice = slice(None)
        sizes = lengths[self.chunks]
        if len(self.chunks) and has_repeated_ids(seams.ids):
            by_time = self.chunks[chunks.t_started[self.chunks].argsort(kind="stable")]
            episodes = episodes_among(chunks, seams, by_time.tolist())
            in_turn = np.concatenate(episodes)
            order = ranges((lengths.cumsum() - lengths)[in_turn], lengths[in_turn])
            sizes = np.array([lengths[episode].sum() for episode in episodes])
        is_end = np.zeros(lengths.sum(), bool)
        is_end[sizes.cumsum() - 1] = True
        return order, is_end


def chosen_of(episodes: Any, agent_ids: Any, keys: Collection[Any], lookback: int, all_fields: bool = False) -> Chosen:
    """The chosen agents' steps. Of a list it copies so much lookback and, without `all_fields`, only `keys`."""
    if isinstance(episodes, EpisodeCollection):
        return _of_contents(episodes._current(), agent_ids, keys)
    given = episode_list(episodes)
    own = own_episodes(given)
    agents = [agent for episode in given if isinstance(episode, MultiAgentEpisode) for agent in episode.agent_episodes]
    places = agent_places(agents, [isinstance(episode, MultiAgentEpisode) for episode in given], agent_ids)
    indices = _indices(agents, places)
    lengths = np.array(list(map(len, own.episodes)), np.int64)
    is_chosen = np.ones(len(lengths), bool) if indices is None else indices >= 0
    numbers = np.flatnonzero(is_chosen & (lengths > 0))
    found = list(compress(own.episodes, is_chosen.tolist()))
    late = [reward for reward in own.late if places and reward.agent in places]
    filled = with_late_rewards([own.episodes[number] for number in numbers.tolist()], late)
    example = next(iter(filled or found), None)
    numbering = Numbering(numbers, (lengths.cumsum() - lengths)[numbers])
    steps = packed(filled, None if all_fields else _fields_among(keys, filled, example), lookback, example, numbering)
    labels = cache(lambda: LabelColumns(list(compress(own.custom_data(), is_chosen.tolist()))))
    if any(map(is_label, keys)):
        steps = with_labels(steps, labels(), keys, np.flatnonzero(lengths[is_chosen]))
    by_chunk = None if indices is None else indices[numbers]
    seams = partial(Seams.of_episodes, filled)
    return Chosen(steps, np.arange(len(filled)), lengths[is_chosen] > 0, by_chunk, seams, found, labels)


def _of_contents(contents: Contents, agent_ids: Any, keys: Collection[Any]) -> Chosen:
    steps, metadata = contents.source_for(keys), contents.metadata
    has_steps, indices = steps.chunks.lengths > 0, None
    chunks = has_steps.nonzero()[0]
    if metadata.column("in_team") is not None or agent_ids is not None:
        agents = metadata.values("agent_id")
        indices = _indices(agents, agent_places(agents, metadata.values("in_team"), agent_ids))
    if indices is not None:
        chunks, has_steps = chunks[indices[chunks] >= 0], has_steps[indices >= 0]

    def columns() -> LabelColumns:
        return (metadata if indices is None else metadata.chosen(np.flatnonzero(indices >= 0))).as_columns

    return Chosen(steps, chunks, has_steps, indices, partial(Seams.of_packed, steps, metadata), [], columns)


def _indices(agents: list[Any], places: dict[Any, int] | None) -> Array | None:
    return None if places is None else np.array([places.get(agent, -1) for agent in agents], np.int64)


def _fields_among(
    names: Collection[Any], episodes: list[SingleAgentEpisode], example: SingleAgentEpisode | None
) -> dict[Any, tuple[Path, ...]] | None:
    """The fields to pack, with the paths of their parts. None, for all, if an error is to list the known names."""
    if example is None:
        return None
    wanted: dict[Any, tuple[Path, ...]] = {}
    for key, path in map(example._part_named, names):
        field = field_of(key)
        is_stored = field in ATTRIBUTES or field in example.extra_model_outputs
        if is_stored or not (field in RESERVED or field in FACTS or is_label(field)):
            wanted[field] = (*wanted.get(field, ()), path)
    extras = [key for key in wanted if key not in ATTRIBUTES]
    if not all(key in episode.extra_model_outputs for key in extras for episode in [example, *episodes]):
        return None
    return wanted
