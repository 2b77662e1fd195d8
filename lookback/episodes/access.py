"""Reading and overwriting the fields of a single-agent episode."""

from __future__ import annotations

from functools import partial
from typing import Any

from lookback.buffers.buffer import InfiniteLookbackBuffer, prepare_set, read_buffer, traits_of
from lookback.commits import Write, commit
from lookback.episodes import fields
from lookback.episodes.lifecycle import Episode
from lookback.errors import EpisodeError
from lookback.items.spaces import Space

_LAST = -1  # Any other -1 than CPython's one shared object takes the general way, to the same result.


class FieldAccess(Episode):
    """The getters and setters of `SingleAgentEpisode`. Their arguments are those of the buffer's `get` and `set`."""

    __slots__ = ("actions", "extra_model_outputs", "infos", "observations", "rewards", "t", "t_started")

    observations: InfiniteLookbackBuffer
    infos: InfiniteLookbackBuffer
    actions: InfiniteLookbackBuffer
    rewards: InfiniteLookbackBuffer
    extra_model_outputs: dict[Any, InfiniteLookbackBuffer]
    t: int
    t_started: int

    @property
    def is_reset(self) -> bool:
        """Whether the episode has its first observation."""
        return self.observations.len_incl_lookback() > 0

    @property
    def is_finalized(self) -> bool:
        """Whether reads of many items give arrays, and not lists."""
        return traits_of(self.observations).finalized

    is_numpy = is_finalized

    @property
    def observation_space(self) -> Space | None:
        """The space of `observations`, or None."""
        return self.observations.space

    @observation_space.setter
    def observation_space(self, space: Space | None) -> None:
        self.observations.space = space

    @property
    def action_space(self) -> Space | None:
        """The space of `actions`, or None."""
        return self.actions.space

    @action_space.setter
    def action_space(self, space: Space | None) -> None:
        self.actions.space = space

    def get_observations(
        self,
        indices: Any = None,
        *,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        one_hot_discrete: bool = False,
        copy: bool = True,
    ) -> Any:
        """Observations by index. There is one more of them than there are steps."""
        if indices is _LAST and copy and not neg_index_as_lookback and not one_hot_discrete:
            store = self.observations._store  # An actor asks for this on every step.
            if store.size:
                return store.newest()
        return read_buffer(self.observations, indices, neg_index_as_lookback, fill, one_hot_discrete, copy)

    def get_infos(
        self, indices: Any = None, *, neg_index_as_lookback: bool = False, fill: Any = None, copy: bool = True
    ) -> Any:
        """Infos by index, one for each observation. Many come as a list in either phase."""
        return read_buffer(self.infos, indices, neg_index_as_lookback, fill, False, copy)

    def get_actions(
        self,
        indices: Any = None,
        *,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        one_hot_discrete: bool = False,
        copy: bool = True,
    ) -> Any:
        """Actions by index. Action i leads from observation i to observation i + 1."""
        return read_buffer(self.actions, indices, neg_index_as_lookback, fill, one_hot_discrete, copy)

    def get_rewards(
        self, indices: Any = None, *, neg_index_as_lookback: bool = False, fill: Any = None, copy: bool = True
    ) -> Any:
        """Rewards by index, one for each action."""
        return read_buffer(self.rewards, indices, neg_index_as_lookback, fill, False, copy)

    def get_extra_model_outputs(
        self, key: Any, indices: Any = None, *, neg_index_as_lookback: bool = False, fill: Any = None, copy: bool = True
    ) -> Any:
        """The extra field `key` by index, one value for each action."""
        if key not in self.extra_model_outputs:
            raise KeyError(no_extra(self, key))
        return read_buffer(self.extra_model_outputs[key], indices, neg_index_as_lookback, fill, False, copy)

    def set_observations(self, *, new_data: Any, at_indices: Any = None, neg_index_as_lookback: bool = False) -> None:
        """Overwrite observations; by default all but the lookback."""
        commit(prepare_set(self.observations, new_data, at_indices, neg_index_as_lookback))

    def set_actions(self, *, new_data: Any, at_indices: Any = None, neg_index_as_lookback: bool = False) -> None:
        """Overwrite actions; by default all but the lookback."""
        commit(prepare_set(self.actions, new_data, at_indices, neg_index_as_lookback))

    def set_rewards(self, *, new_data: Any, at_indices: Any = None, neg_index_as_lookback: bool = False) -> None:
        """Overwrite rewards; by default all but the lookback."""
        commit(prepare_set(self.rewards, new_data, at_indices, neg_index_as_lookback))

    def set_extra_model_outputs(
        self, *, key: Any, new_data: Any, at_indices: Any = None, neg_index_as_lookback: bool = False
    ) -> None:
        """Overwrite an extra field. A new key with no `at_indices` adds a field, whose lookback reads as zeros."""
        commit(prepare_set_extra(self, key, new_data, at_indices, neg_index_as_lookback))

    def __len__(self) -> int:
        return self.t - self.t_started


def buffers_of(episode: FieldAccess) -> list[InfiniteLookbackBuffer]:
    """Observations and infos, which have one more item than there are steps, and then the other fields."""
    return [
        episode.observations,
        episode.infos,
        episode.actions,
        episode.rewards,
        *episode.extra_model_outputs.values(),
    ]


def buffer_at(episode: FieldAccess, key: Any) -> InfiniteLookbackBuffer:
    """The field that a batch has under this key."""
    if key in fields.ATTRIBUTES:
        return getattr(episode, fields.ATTRIBUTES[key])  # type: ignore[no-any-return]
    return episode.extra_model_outputs[key]


def prepare_set_extra(episode: FieldAccess, key: Any, new_data: Any, indices: Any, from_lookback: bool) -> Write:
    """Overwrite an extra field, or add it."""
    if key in episode.extra_model_outputs:
        return prepare_set(episode.extra_model_outputs[key], new_data, indices, from_lookback)
    if indices is not None:
        raise EpisodeError(f"{no_extra(episode, key)}; to add it, give a value for every step and no at_indices")
    name, steps = fields.extra_name(key), len(episode.actions)
    field = fields.new_field(name, new_data, None, episode.observations.finalized)
    if len(field) != steps:
        raise IndexError(f"{name}: expected {steps} items, one for each step, found {len(field)}")
    if episode.actions.lookback:
        field = fields.after_zeros(field, episode.actions.lookback)
    return partial(episode.extra_model_outputs.__setitem__, key, field)


def no_extra(episode: FieldAccess, key: Any) -> str:
    return f"episode {episode.id_} has no extra output {key!r}, only {list(episode.extra_model_outputs)}"
