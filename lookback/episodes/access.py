"""Reading and overwriting the fields of a single-agent episode."""

from __future__ import annotations

from typing import Any

from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.episodes import fields
from lookback.episodes.lifecycle import Episode
from lookback.errors import EpisodeError
from lookback.items.spaces import Space

_LAST = -1  # Any other -1 than CPython's one shared object takes the general way, to the same result.


class FieldAccess(Episode):
    """The getters and setters of `SingleAgentEpisode`. Their arguments are those of the buffer's `get` and `set`."""

    __slots__ = ("actions", "extra_model_outputs", "infos", "observations", "rewards")

    observations: InfiniteLookbackBuffer
    infos: InfiniteLookbackBuffer
    actions: InfiniteLookbackBuffer
    rewards: InfiniteLookbackBuffer
    extra_model_outputs: dict[Any, InfiniteLookbackBuffer]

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
            if size := store.size:
                read = store.layout.read
                return read(store.arrays, size - 1)
        return self.observations._read(indices, neg_index_as_lookback, fill, one_hot_discrete, copy)

    def get_infos(
        self, indices: Any = None, *, neg_index_as_lookback: bool = False, fill: Any = None, copy: bool = True
    ) -> Any:
        """Infos by index, one for each observation. Many come as a list in either phase."""
        return self.infos._read(indices, neg_index_as_lookback, fill, False, copy)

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
        return self.actions._read(indices, neg_index_as_lookback, fill, one_hot_discrete, copy)

    def get_rewards(
        self, indices: Any = None, *, neg_index_as_lookback: bool = False, fill: Any = None, copy: bool = True
    ) -> Any:
        """Rewards by index, one for each action."""
        return self.rewards._read(indices, neg_index_as_lookback, fill, False, copy)

    def get_extra_model_outputs(
        self, key: Any, indices: Any = None, *, neg_index_as_lookback: bool = False, fill: Any = None, copy: bool = True
    ) -> Any:
        """The extra field `key` by index, one value for each action."""
        if key not in self.extra_model_outputs:
            raise KeyError(self._no_extra(key))
        return self.extra_model_outputs[key]._read(indices, neg_index_as_lookback, fill, False, copy)

    def set_observations(self, *, new_data: Any, at_indices: Any = None, neg_index_as_lookback: bool = False) -> None:
        """Overwrite observations; by default all but the lookback."""
        self.observations._prepare_set(new_data, at_indices, neg_index_as_lookback)()

    def set_actions(self, *, new_data: Any, at_indices: Any = None, neg_index_as_lookback: bool = False) -> None:
        """Overwrite actions; by default all but the lookback."""
        self.actions._prepare_set(new_data, at_indices, neg_index_as_lookback)()

    def set_rewards(self, *, new_data: Any, at_indices: Any = None, neg_index_as_lookback: bool = False) -> None:
        """Overwrite rewards; by default all but the lookback."""
        self.rewards._prepare_set(new_data, at_indices, neg_index_as_lookback)()

    def set_extra_model_outputs(
        self, *, key: Any, new_data: Any, at_indices: Any = None, neg_index_as_lookback: bool = False
    ) -> None:
        """Overwrite an extra field. A new key with no `at_indices` adds a field, whose lookback reads as zeros."""
        self._prepare_set_extra(key, new_data, at_indices, neg_index_as_lookback)()

    def _prepare_set_extra(self, key: Any, new_data: Any, indices: Any, from_lookback: bool) -> Any:
        if key in self.extra_model_outputs:
            return self.extra_model_outputs[key]._prepare_set(new_data, indices, from_lookback)
        if indices is not None:
            raise EpisodeError(f"{self._no_extra(key)}; to add it, give a value for every step and no at_indices")
        name, lookback = fields.extra_name(key), self.actions.lookback
        field = fields.new_field(name, new_data, None, self.observations.finalized)
        if len(field) != len(self.actions):
            raise IndexError(f"{name}: expected {len(self.actions)} items, one for each step, found {len(field)}")
        if lookback:
            values, field = field, fields.zeros_like(name, field, lookback)
            field.concat(values)
            field.lookback = lookback
        return lambda: self.extra_model_outputs.__setitem__(key, field)

    def _no_extra(self, key: Any) -> str:
        return f"episode {self.id_} has no extra output {key!r}, only {list(self.extra_model_outputs)}"

    def _buffers(self) -> list[InfiniteLookbackBuffer]:
        return [self.observations, self.infos, self.actions, self.rewards, *self.extra_model_outputs.values()]
