"""Reading and overwriting the fields of a single-agent episode."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from operator import attrgetter
from typing import Any, Protocol, cast

from lookback.arguments import mapping
from lookback.buffers.buffer import InfiniteLookbackBuffer, part_of, prepare_set, read_buffer, traits_of
from lookback.buffers.indexing import Indices
from lookback.commits import Write, commit
from lookback.episodes import fields
from lookback.episodes.lifecycle import Episode
from lookback.errors import EpisodeError
from lookback.items.spaces import Space

_LAST = -1  # Any other -1 than CPython's one shared object takes the general way, to the same result.


class Field(Protocol):
    """An attribute that reads as a buffer, and takes a buffer or its items."""

    def __get__(self, episode: Any, owner: Any = None) -> InfiniteLookbackBuffer: ...
    def __set__(self, episode: Any, value: Any) -> None: ...


def _field(name: str) -> Field:
    def assign(episode: FieldAccess, value: Any) -> None:
        field = getattr(episode, name)
        if _are_items(value, len(field), field.lookback):
            return commit(prepare_set(field, _items(value), None, False))
        if episode.is_reset and len(value) != len(field):
            _check_length(name, value, len(episode) + (name in ("observations", "infos")))
        buffer = value if value is field else value.fork()
        setattr(episode, f"_{name}", buffer)
        episode._extras.actions = episode._actions

    doc = f"The buffer of {name}. Assigning a list or an array of its length sets the items, and keeps the lookback."
    return cast(Field, property(attrgetter(f"_{name}"), assign, doc=doc))


def _are_items(value: Any, length: int, lookback: int) -> bool:
    """Whether a value that is assigned to a field sets its items. Any other buffer takes the field's place."""
    return not isinstance(value, InfiniteLookbackBuffer) or (len(value) == length and value.lookback != lookback)


def _check_length(name: str, buffer: InfiniteLookbackBuffer, expected: int) -> None:
    if len(buffer) != expected:
        raise IndexError(
            f"{name}: expected {expected} items, found {len(buffer)}; + with a list or a buffer joins the two, "
            "so to add elementwise, use an array"
        )


def _items(value: Any) -> Any:
    return value.get() if isinstance(value, InfiniteLookbackBuffer) else value


class ExtraFields(dict[Any, InfiniteLookbackBuffer]):
    """`extra_model_outputs`: buffers by key, which take a list or an array as the other fields do."""

    __slots__ = ("actions",)

    actions: InfiniteLookbackBuffer  # The episode's, for its length, lookback and phase.

    def __setitem__(self, key: Any, value: Any) -> None:
        commit(self._prepare_assignment(key, value))

    def update(self, *given: Any, **named: Any) -> None:
        """Assign to each of these keys, or to none if one is refused."""
        commit(*[self._prepare_assignment(key, value) for key, value in dict(*given, **named).items()])

    def setdefault(self, key: Any, default: Any = None) -> InfiniteLookbackBuffer:
        """The buffer of this key, after assigning to it if it is new."""
        if key not in self:
            self[key] = default
        return self[key]

    def __ior__(self, given: Any) -> ExtraFields:  # type: ignore[misc, override]
        self.update(given)
        return self

    def _prepare_assignment(self, key: Any, value: Any) -> Write:
        if not _are_items(value, len(self.actions), self.actions.lookback):
            _check_length(fields.extra_name(key), value, len(self.actions))
            buffer = value.fork()
        elif key in self:
            return prepare_set(self[key], _items(value), None, False)
        else:
            buffer = _new_extra(self.actions, key, _items(value))
        return prepare_extras(self, {key: buffer})

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def prepare_extras(extras: dict[Any, InfiniteLookbackBuffer], buffers: dict[Any, InfiniteLookbackBuffer]) -> Write:
    """The write that makes these very buffers an episode's extras, with no check and no copy."""
    return partial(dict.update, extras, buffers)


class FieldAccess(Episode):
    """The getters and setters of `SingleAgentEpisode`. Their arguments are those of the buffer's `get` and `set`."""

    __slots__ = ("_actions", "_extras", "_infos", "_observations", "_rewards", "t", "t_started")

    _observations: InfiniteLookbackBuffer
    _infos: InfiniteLookbackBuffer
    _actions: InfiniteLookbackBuffer
    _rewards: InfiniteLookbackBuffer
    _extras: ExtraFields
    observations = _field("observations")
    infos = _field("infos")
    actions = _field("actions")
    rewards = _field("rewards")
    t: int
    t_started: int

    @property
    def extra_model_outputs(self) -> dict[Any, InfiniteLookbackBuffer]:
        """The buffer of each extra. A list or an array can be assigned to a key, as to the other fields."""
        return self._extras

    @extra_model_outputs.setter
    def extra_model_outputs(self, given: Mapping[Any, Any]) -> None:
        extras = ExtraFields()
        extras.actions = self._actions
        extras.update(mapping(given, "extra_model_outputs"))
        self._extras = extras

    @property
    def is_reset(self) -> bool:
        """Whether the episode has its first observation."""
        return self._observations.len_incl_lookback() > 0

    @property
    def is_finalized(self) -> bool:
        """Whether reads of many items give arrays, and not lists."""
        return traits_of(self._observations).finalized

    is_numpy = is_finalized

    @property
    def observation_space(self) -> Space | None:
        """The space of `observations`, or None."""
        return self._observations.space

    @observation_space.setter
    def observation_space(self, space: Space | None) -> None:
        self._observations.space = space

    @property
    def action_space(self) -> Space | None:
        """The space of `actions`, or None."""
        return self._actions.space

    @action_space.setter
    def action_space(self, space: Space | None) -> None:
        self._actions.space = space

    def get_observations(
        self,
        indices: Indices = None,
        *,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        one_hot_discrete: bool = False,
        copy: bool = True,
    ) -> Any:
        """Observations by index. There is one more of them than there are steps."""
        if indices is _LAST and copy and not neg_index_as_lookback and not one_hot_discrete:
            store = self._observations._store  # An actor asks for this on every step.
            if store.size:
                return store.newest()
        return read_buffer(self._observations, indices, neg_index_as_lookback, fill, one_hot_discrete, copy)

    def get_infos(
        self, indices: Indices = None, *, neg_index_as_lookback: bool = False, fill: Any = None, copy: bool = True
    ) -> Any:
        """Infos by index, one for each observation. Many come as a list in either phase."""
        return read_buffer(self._infos, indices, neg_index_as_lookback, fill, False, copy)

    def get_actions(
        self,
        indices: Indices = None,
        *,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        one_hot_discrete: bool = False,
        copy: bool = True,
    ) -> Any:
        """Actions by index. Action i leads from observation i to observation i + 1."""
        return read_buffer(self._actions, indices, neg_index_as_lookback, fill, one_hot_discrete, copy)

    def get_rewards(
        self, indices: Indices = None, *, neg_index_as_lookback: bool = False, fill: Any = None, copy: bool = True
    ) -> Any:
        """Rewards by index, one for each action."""
        return read_buffer(self._rewards, indices, neg_index_as_lookback, fill, False, copy)

    def get_extra_model_outputs(
        self,
        key: Any,
        indices: Indices = None,
        *,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        copy: bool = True,
    ) -> Any:
        """The extra field `key` by index, one value for each action."""
        if key not in self._extras:
            raise KeyError(no_extra(self, key))
        return read_buffer(self._extras[key], indices, neg_index_as_lookback, fill, False, copy)

    def set_observations(
        self, *, new_data: Any, at_indices: Indices = None, neg_index_as_lookback: bool = False
    ) -> None:
        """Overwrite observations; by default all but the lookback."""
        commit(prepare_set(self._observations, new_data, at_indices, neg_index_as_lookback))

    def set_actions(self, *, new_data: Any, at_indices: Indices = None, neg_index_as_lookback: bool = False) -> None:
        """Overwrite actions; by default all but the lookback."""
        commit(prepare_set(self._actions, new_data, at_indices, neg_index_as_lookback))

    def set_rewards(self, *, new_data: Any, at_indices: Indices = None, neg_index_as_lookback: bool = False) -> None:
        """Overwrite rewards; by default all but the lookback."""
        commit(prepare_set(self._rewards, new_data, at_indices, neg_index_as_lookback))

    def set_extra_model_outputs(
        self, *, key: Any, new_data: Any, at_indices: Indices = None, neg_index_as_lookback: bool = False
    ) -> None:
        """Overwrite an extra field. A new key with no `at_indices` adds a field, whose lookback reads as zeros."""
        commit(prepare_set_extra(self, key, new_data, at_indices, neg_index_as_lookback))

    def __len__(self) -> int:
        return self.t - self.t_started


def buffers_of(episode: FieldAccess) -> list[InfiniteLookbackBuffer]:
    """Observations and infos, which have one more item than there are steps, and then the other fields."""
    return [
        episode._observations,
        episode._infos,
        episode._actions,
        episode._rewards,
        *episode._extras.values(),
    ]


def drop_observations(episode: FieldAccess) -> None:
    episode._observations = part_of(episode._observations, 0, 0, 0)
    episode._infos = part_of(episode._infos, 0, 0, 0)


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
    return prepare_extras(episode.extra_model_outputs, {key: _new_extra(episode.actions, key, new_data)})


def _new_extra(actions: InfiniteLookbackBuffer, key: Any, items: Any) -> InfiniteLookbackBuffer:
    """A field beside these actions, whose lookback is zeros."""
    name = fields.extra_name(key)
    field = fields.new_field(name, items, None, actions.finalized)
    if len(field) != len(actions):
        raise IndexError(f"{name}: expected {len(actions)} items, one for each step, found {len(field)}")
    return fields.after_zeros(field, actions.lookback) if actions.lookback else field


def no_extra(episode: FieldAccess, key: Any) -> str:
    return f"episode {episode.id_} has no extra output {key!r}, only {list(episode.extra_model_outputs)}"
