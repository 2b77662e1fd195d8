"""`SingleAgentEpisode`: the fields of one agent's episode, kept in step."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from time import time
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, cast, overload

import numpy as np

from lookback.arguments import flag, integer, is_integer, mapping, shown
from lookback.buffers.buffer import BufferChange, InfiniteLookbackBuffer
from lookback.buffers.indices import Indices, step_bounds
from lookback.buffers.rllib import converted
from lookback.buffers.store import BufferStore, FieldSpec, as_finalized, holds_infos, is_unset
from lookback.commits import commit
from lookback.episodes import fields
from lookback.episodes.episode import Ending, Episode, Flags, new_id, shown_return, status
from lookback.episodes.fields import NO_INFO, ExtraFields, NewExtra, new_field
from lookback.episodes.rllib import UNKNOWN_IN_RLLIB, arguments_of, episode_stand_in
from lookback.errors import EpisodeError
from lookback.items.cameras import Camera, is_camera
from lookback.items.columns import (
    FACTS,
    add_key,
    column_keys,
    completions,
    episode_table,
    finite_rows,
    is_per_step,
    may_be_infinite,
    read_only,
    step_table_keys,
    summed_rewards,
)
from lookback.items.descriptions import brief
from lookback.items.layout import Layout, layout_of_arrays
from lookback.items.paths import Part, dotted, part_named, paths_near
from lookback.items.ragged import ragged_spaces
from lookback.items.spaces import Ragged, Space
from lookback.items.steps import FLAGS, STEP_KEYS, check_extra_names, check_same_extras, field_of
from lookback.items.structure import LEAF
from lookback.items.values import Array, copy_value, equal, object_array
from lookback.states import restored
from lookback.storage.arrays import ArrayStore, joint_stager
from lookback.storage.derived import part_of
from lookback.storage.objects import ObjectList
from lookback.text import counted, printable, shortened, some_of
from lookback.views import Row, Table, shown_positions

Stager: TypeAlias = Callable[..., bool | None]
StagedValue: TypeAlias = tuple[BufferStore, int]  # A store, and the row that holds the value.

AGENT_ATTRIBUTES = ("agent_id", "module_id", "multi_agent_episode_id")
_FIELDS = ("observations", "infos", "actions", "rewards")
_MOST_EXTRAS_SHOWN = 4
_LAST = -1  # Any other -1 than CPython's one shared object takes the general way, to the same result.


class Field(Protocol):
    """An attribute that reads as a buffer, and takes a buffer or its items."""

    def __get__(self, episode: Any, owner: Any = None) -> InfiniteLookbackBuffer: ...
    def __set__(self, episode: Any, value: Any) -> None: ...


def _field(name: str) -> Field:
    """The property of the field with this name."""

    def assign(episode: SingleAgentEpisode, value: Any) -> None:
        episode._assign_field(name, value)

    doc = f"The buffer of {name}. Assigning a list or an array of its length sets the items, and keeps the lookback."
    return cast(Field, property(attrgetter(f"_{name}"), assign, doc=doc))


class SingleAgentEpisode(Episode):
    """One agent's episode, or a chunk of it: T actions and rewards between T + 1 observations and infos.

    Args:
        observations, infos, actions, rewards, extra_model_outputs: Data to start from. Observations given as arrays
            make the episode finalized; given as a buffer, they bring their phase and their lookback.
        last_obs_unknown: Whether the last observation was never seen, and only repeats the one before it. The episode
            then takes no more steps, and no batch gives that observation as a true successor.
        ragged: The extras whose first length varies from step to step.
        t_started: The step of the whole episode at which this chunk starts.
        len_lookback_buffer: How many of the given steps are lookback. As in RLlib, "auto" means all of them.

    >>> episode = SingleAgentEpisode()
    >>> episode.add_env_reset(observation=0)
    >>> episode.add_env_step(observation=1, action=5, reward=0.5)
    >>> chunk = episode.cut(len_lookback_buffer=1)
    >>> len(chunk), chunk.get_actions([-2, -1], fill=0)
    (0, [0, 5])
    """

    __slots__ = (
        *("_actions", "_extras", "_infos", "_observations", "_rewards", "_stage"),
        *("last_obs_unknown", "t", "t_started", *AGENT_ATTRIBUTES),
    )

    observations = _field("observations")
    infos = _field("infos")
    actions = _field("actions")
    rewards = _field("rewards")
    last_obs_unknown: bool
    t: int
    t_started: int
    agent_id: Any
    module_id: Any
    multi_agent_episode_id: Any
    _observations: InfiniteLookbackBuffer
    _infos: InfiniteLookbackBuffer
    _actions: InfiniteLookbackBuffer
    _rewards: InfiniteLookbackBuffer
    _extras: ExtraFields
    _stage: Stager | None  # It puts a step that needs no conversion into the stores' spare rows, in one call.

    def __init__(
        self,
        id_: Any = None,
        *,
        observations: Any = None,
        observation_space: Space | None = None,
        infos: Any = None,
        actions: Any = None,
        action_space: Space | None = None,
        rewards: Any = None,
        terminated: bool = False,
        truncated: bool = False,
        last_obs_unknown: bool = False,
        extra_model_outputs: Mapping[Any, Any] | None = None,
        t_started: int | None = None,
        len_lookback_buffer: int | Literal["auto"] = "auto",
        agent_id: Any = None,
        module_id: Any = None,
        multi_agent_episode_id: Any = None,
        ragged: Iterable[Any] = (),
    ) -> None:
        id_ = new_id() if id_ is None else id_
        self._begin(id_, flag(terminated, "terminated"), flag(truncated, "truncated"), {})
        self.agent_id = agent_id
        self.module_id = module_id
        self.multi_agent_episode_id = multi_agent_episode_id
        finalized = observations is not None and fields.is_finalized(observations)
        extras, spaces = mapping(extra_model_outputs, "extra_model_outputs"), ragged_spaces(ragged)
        buffers = [
            new_field("observations", observations, observation_space, finalized),
            new_field("infos", infos, None, False),
            new_field("actions", actions, action_space, finalized),
            new_field("rewards", rewards, None, finalized),
            *(new_field(fields.extra_name(key), values, spaces.get(key), finalized) for key, values in extras.items()),
        ]
        if not buffers[1] and buffers[0]:
            buffers[1] = fields.infos_field([NO_INFO] * len(buffers[0]), 0)
        if isinstance(observations, InfiniteLookbackBuffer):
            len_lookback_buffer = observations.lookback
        steps = len(buffers[2])
        lookback = fields.lookback_of(len_lookback_buffer, steps)
        t_started = 0 if t_started is None else integer(t_started, "t_started")
        self._set_fields(buffers, extras, t_started, t_started + steps - lookback)
        self.last_obs_unknown = flag(last_obs_unknown, "last_obs_unknown")
        if any(buffers):
            for buffer in buffers:
                buffer.lookback = lookback
            self.validate()
        for key in spaces.keys() - extras.keys() if steps else ():
            raise ValueError(f"ragged: expected any of the extras {list(extras)}, found {key!r}")
        self._declare_ragged(spaces)

    def _declare_ragged(self, spaces: Mapping[Any, Space]) -> None:
        """Give an episode that has had no step an empty buffer for each of these extras."""
        for key, space in spaces.items():
            if key not in self._extras and is_unset(self._actions._store):
                dict.__setitem__(self._extras, key, new_field(fields.extra_name(key), None, space, self.is_finalized))

    def _has_open_extras(self) -> bool:
        """Whether no step has said yet which extras there are. Some may have been declared to be ragged."""
        return is_unset(self._actions._store) and all(isinstance(own.space, Ragged) for own in self._extras.values())

    @staticmethod
    def _from_buffers(
        id_: Any, buffers: list[InfiniteLookbackBuffer], extra_keys: Any, t_started: int, steps: int
    ) -> SingleAgentEpisode:
        """A running episode around buffers that are in step, in the order of `_buffers`, with no checks."""
        episode = SingleAgentEpisode.__new__(SingleAgentEpisode)
        episode._begin(id_, False, False, {})
        episode._set_fields(buffers, extra_keys, t_started, t_started + steps)
        episode.agent_id = episode.module_id = episode.multi_agent_episode_id = None
        return episode

    def _set_fields(self, buffers: list[InfiniteLookbackBuffer], extra_keys: Any, t_started: int, t: int) -> None:
        """Give a new object its buffers, in the order of `_buffers`."""
        self._observations, self._infos, self._actions, self._rewards = buffers[:4] if extra_keys else buffers
        extras = ExtraFields(zip(extra_keys, buffers[4:], strict=True)) if extra_keys else ExtraFields()
        extras.actions = buffers[2]
        self._extras = extras
        self.t_started = t_started
        self.t = t
        self.last_obs_unknown = False
        self._stage = None

    # The fields.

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
        return self._observations._spec.finalized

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

    def validate(self) -> None:
        """Raise an `EpisodeError` unless all fields are in step."""
        buffers = self._buffers()
        for buffer in buffers:
            if not isinstance(buffer, InfiniteLookbackBuffer):
                raise EpisodeError(f"episode {self.id_}: expected a buffer for each field, found {shown(buffer)}")
        steps, lookback, is_reset = len(self), self._actions.lookback, self.is_reset
        for index, buffer in enumerate(buffers):
            size = buffer._store.size
            has_one_more = index < 2
            expected = lookback + steps + has_one_more if is_reset else 0
            if size != expected or buffer.lookback != lookback or (steps and not size):
                raise EpisodeError(
                    f"{buffer._spec.name}: expected {expected} items with {lookback} of lookback for {steps} steps"
                    f"{'' if is_reset else ' and no observation'}, found {size} with {buffer.lookback}"
                )

    def _check_successors_are_true(self, library: str) -> None:
        """Refuse to hand the episode to a library whose learners would bootstrap from a repeated observation."""
        if self.last_obs_unknown and not self.is_terminated:
            raise EpisodeError(
                f"episode {self.id_} has an unknown last observation, which {library} would take for a true one; "
                "pass episode[:-1], which leaves its last step out"
            )

    def finalize(self) -> SingleAgentEpisode:
        """Make reads of many items give arrays (infos stay a list), and return the episode. It can still grow."""
        commit(*[buffer._plan_finalize().write for buffer in self._buffers()])
        return self

    to_numpy = finalize

    def _buffers(self) -> list[InfiniteLookbackBuffer]:
        """All buffers: observations and infos, which have one more item than there are steps, and then the others."""
        return [self._observations, self._infos, self._actions, self._rewards, *self._extras.values()]

    def _buffer_at(self, key: Any) -> InfiniteLookbackBuffer:
        """The buffer of the field that a batch has under this key."""
        if key in fields.ATTRIBUTES:
            return getattr(self, fields.ATTRIBUTES[key])  # type: ignore[no-any-return]
        return self._extras[key]

    def _arrays_at(self, key: Any) -> ArrayStore:
        """The store of a field that has items, as it would be once finalized. A user may have put it out of step."""
        buffer = self._buffer_at(key)
        store, lookback = buffer._store, self._actions._lookback
        if buffer._lookback != lookback or store.size != lookback + len(self) + (key == "obs"):
            self.validate()
        return store if type(store) is ArrayStore else cast(ArrayStore, as_finalized(store, buffer._spec))

    # Adding steps.

    def add_env_reset(self, observation: Any, infos: Any = None) -> None:
        """Store what `env.reset` returned."""
        self._check_can_reset(self.is_reset)
        observations, all_infos = self._plan_first_observation(observation, infos)
        commit(observations.write, all_infos.write, partial(self._start_clock, time()))

    def add_env_step(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        infos: Any = None,
        *,
        terminated: bool = False,
        truncated: bool = False,
        extra_model_outputs: Mapping[Any, Any] | None = None,
    ) -> None:
        """Store an action and what `env.step` returned for it. Every step has the same extras."""
        info = NO_INFO if infos is None or (type(infos) is dict and not infos) else fields.own_info(infos)
        if self.is_terminated or self.is_truncated or self.last_obs_unknown:
            raise self._refused_step()
        if terminated is False and truncated is False and extra_model_outputs is None and not self._extras:
            o, a, r = self._observations._store, self._actions._store, self._rewards._store
            i, stage = self._infos._store, self._stage
            if stage is not None and stage(o, a, r, i, observation, action, reward, info):
                self._last_step_time = time()
                # No interrupt can split one statement that calls nothing, so this is its own commit.
                o.size, a.size, r.size, i.size, self.t = o.size + 1, a.size + 1, r.size + 1, i.size + 1, self.t + 1
                return
        if not self.is_reset:
            raise self._refused_step()
        flags = flag(terminated, "terminated"), flag(truncated, "truncated")
        commit(self._stage_step(observation, action, reward, info, extra_model_outputs, flags).write)

    def _refused_step(self) -> EpisodeError:
        if self.last_obs_unknown and not self.is_done:
            return EpisodeError(f"episode {self.id_} has an unknown last observation, so no step can follow it")
        return super()._refused_step()

    def _plan_first_observation(self, observation: Any, info: Any) -> tuple[BufferChange, BufferChange]:
        """Check the observation and the info of a reset."""
        return (
            BufferChange(self._observations, self._observations._store_with(observation)),
            BufferChange(self._infos, self._infos._store_with(NO_INFO if info is None else info)),
        )

    def _stage_step(
        self, observation: Any, action: Any, reward: Any, info: Any, extras: Any, flags: Flags | None
    ) -> StagedStep:
        """Check a step, and put its values where nobody sees them yet. `info` is already the episode's own copy."""
        o, a, r, i = self._observations._store, self._actions._store, self._rewards._store, self._infos._store
        stage = self._stage
        if stage is not None and stage(o, a, r, i, observation, action, reward, info):
            staged = {} if extras is None and not self._extras else self._stage_extras(extras)
            if staged is not None:
                return StagedStep(
                    self, (o, a, r, i), (o.size + 1, a.size + 1, r.size + 1, i.size + 1), staged, flags, self.t + 1
                )
        elif stage is not None and self._make_room():
            return self._stage_step(observation, action, reward, info, extras, flags)
        return self._stage_converted(observation, action, reward, info, extras, flags)

    def _stage_extras(self, extras: Any) -> dict[Any, StagedValue] | None:
        """Put a step's extras into spare rows. None if one of them needs a conversion, or more room."""
        if type(extras) is not dict or extras.keys() != self._extras.keys():
            return None
        staged = {}
        for key, buffer in self._extras.items():
            store = buffer._store
            if not store.stage(extras[key]):
                return None
            staged[key] = store, store.size
        return staged

    def _stage_converted(
        self, observation: Any, action: Any, reward: Any, info: Any, extras: Any, flags: Flags | None
    ) -> StagedStep:
        """`_stage_step` for any values. They go into new stores, which may be larger or wider than the episode's."""
        fields.summand(reward)  # Refuses what is not a number.
        a, staged, buffers = self._stage_action(action, extras)
        o = self._observations._store_with(observation)
        r = self._rewards._store_with(reward)
        i = cast(ObjectList, self._infos._store).extended([info])
        new_stores = NewStores(buffers, _stager_for(o, a, r, i))
        return StagedStep(self, (o, a, r, i), (o.size, a.size, r.size, i.size), staged, flags, self.t + 1, new_stores)

    def _stage_action(
        self, action: Any, extras: Any, later: tuple[Any, ...] = ()
    ) -> tuple[BufferStore, dict[Any, StagedValue], dict[Any, InfiniteLookbackBuffer]]:
        """Check the half of a step that is known before the env answers. The extras named in `later` are not.

        Returns:
            A store that ends with the action, where each extra is staged, and the buffers that the extras are for.
        """
        extras = mapping(extras, "extra_model_outputs")
        keys = {**extras, **dict.fromkeys(later)} if later else extras
        buffers: dict[Any, InfiniteLookbackBuffer] = self._extras
        if self._has_open_extras():
            buffers = fields.new_extras(keys, self.is_finalized) | self._extras
        check_same_extras(buffers, keys, f"step {self.t}")
        actions = self._actions._store_with(action)
        stores = {key: buffers[key]._store_with(value) for key, value in extras.items()}
        return actions, {key: (store, store.size - 1) for key, store in stores.items()}, buffers

    def _make_room(self) -> bool:
        """If observations are out of room, grow the other fields with them. Nobody sees that, so it is done at once."""
        o, a, r = self._observations._store, self._actions._store, self._rewards._store
        if not (type(o) is ArrayStore and type(a) is ArrayStore and type(r) is ArrayStore):
            return False
        if o.spare or not o.layout.leaves:
            return False
        o = o.with_room(1)
        a, r = a.with_room(o.spare), r.with_room(o.spare)
        commit(partial(self._use_stores, o, a, r, _stager_for(o, a, r, self._infos._store)))
        return True

    def _use_stores(self, o: BufferStore, a: BufferStore, r: BufferStore, stage: Stager | None) -> None:
        """Take these stores of observations, actions and rewards. Safe to repeat after an interrupt."""
        self._observations._store = o
        self._actions._store = a
        self._rewards._store = r
        self._stage = stage

    # Reading. The getters' arguments are those of the buffer's `get`.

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
        return self._observations._read(indices, neg_index_as_lookback, fill, one_hot_discrete, copy)

    def get_infos(
        self, indices: Indices = None, *, neg_index_as_lookback: bool = False, fill: Any = None, copy: bool = True
    ) -> Any:
        """Infos by index, one for each observation. Many come as a list in either phase."""
        return self._infos._read(indices, neg_index_as_lookback, fill, False, copy)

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
        return self._actions._read(indices, neg_index_as_lookback, fill, one_hot_discrete, copy)

    def get_rewards(
        self, indices: Indices = None, *, neg_index_as_lookback: bool = False, fill: Any = None, copy: bool = True
    ) -> Any:
        """Rewards by index, one for each action."""
        return self._rewards._read(indices, neg_index_as_lookback, fill, False, copy)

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
            raise KeyError(self._no_extra(key))
        return self._extras[key]._read(indices, neg_index_as_lookback, fill, False, copy)

    def get_return(self) -> float | Any:
        """The sum of this chunk's rewards, without the lookback and undiscounted."""
        return fields.total(self._rewards)

    def get_data_dict(self) -> dict[Any, Any]:
        """One row per step, under RLlib's column names."""
        steps = len(self)
        rows: dict[Any, Any] = {
            "terminateds": [self.is_terminated and step == steps - 1 for step in range(steps)],
            "truncateds": [self.is_truncated and step == steps - 1 for step in range(steps)],
            "t": list(range(self.t_started, self.t)),
            "eps_id": [self.id_] * steps,
        }
        if self.is_finalized:
            dtypes = {"terminateds": bool, "truncateds": bool, "t": int}
            rows = {key: np.array(values, dtypes.get(key)) for key, values in rows.items()}
        rows.update(obs=self._observations[:steps], infos=self._infos[:steps])
        rows.update(actions=self._actions.get(), rewards=self._rewards.get())
        return rows | {key: buffer.get() for key, buffer in self._extras.items()}

    def env_steps(self) -> int:
        """The number of steps in this chunk."""
        return len(self)

    agent_steps = env_steps

    def table(self, per: Literal["step", "episode"] = "step") -> dict[str, Array]:
        """A dict of flat columns with a row per step, for pandas, polars or pyarrow."""
        self._check_not_all_lookback()
        check_extra_names(self._extras)
        has_items = len(self) + self._actions.lookback > 0
        columns = {key: self._column(key, has_items) for key in (*fields.ATTRIBUTES, *self._extras, *FLAGS)}
        if not is_per_step(per):
            return self._table_of_one_row(columns)
        table: dict[str, Array] = {}
        for key in step_table_keys(columns):
            column = columns[key] if key in columns else self._column(key, has_items)
            add_key(table, key, column.layout, partial(_leaf_as_blocks, column))
        return table

    def keys(self) -> list[str]:
        """The keys of the columns that `episode[key]` gives. Paths into them, and `t`, work too."""
        return column_keys([*STEP_KEYS, *self._extras])

    def _ipython_key_completions_(self) -> list[str]:
        return completions(self.keys(), self._layout_at)

    def __len__(self) -> int:
        return self.t - self.t_started

    @overload
    def __getitem__(self, item: builtins.slice) -> SingleAgentEpisode: ...
    @overload
    def __getitem__(self, item: int | np.integer[Any]) -> dict[Any, Any]: ...
    @overload
    def __getitem__(self, item: str) -> Any: ...
    def __getitem__(self, item: Any) -> Any:
        if isinstance(item, builtins.slice):
            return self.slice(item)
        if isinstance(item, str):
            return self._copy_of_column(item)
        if not is_integer(item):
            raise TypeError(f"expected a key, the index of a step, or a slice of steps; found {shown(item)}")
        if not -len(self) <= item < len(self):
            raise IndexError(f"index {item} is out of range for {counted(len(self), 'step')}")
        return self._step(int(item) % len(self))

    def __setitem__(self, key: str, column: Any) -> None:
        """Set the reward or an extra, new or not, to a copy of a column with a row per step."""
        fields.check_can_set(key, column, self._layout_at, "assign to episode.observations or episode.actions instead")
        field = self._rewards if key == "reward" else self._extras.get(key)
        old = self._layout_at(key) if field is not None and field.len_incl_lookback() else None
        space = fields.space_of_column(column, old)
        buffer = new_field(fields.field_name(key), fields.assigned_items(column), space, True)
        given = buffer._store if isinstance(buffer._store, ArrayStore) else buffer._no_items()
        given = fields.fitted_column(key, given, len(self), old)
        items = given.layout.build(given.leaves())
        change = self._extras._plan_new(key, items, space) if field is None else field._plan_set(items, None, False)
        commit(change.write)

    def __delitem__(self, key: str) -> None:
        """Drop an extra."""
        fields.check_can_drop(key, self._extras)
        del self._extras[key]

    def __iter__(self) -> Iterator[dict[Any, Any]]:
        return map(self._step, range(len(self)))

    def __contains__(self, key: object) -> bool:
        """Whether the episode's steps have this key or path."""
        return key in STEP_KEYS or key in list(self._extras) or bool(self._part_named(key).path)

    def _step(self, index: int) -> dict[Any, Any]:
        """One step as a dict, like a row of `transitions`."""
        is_last = index == len(self) - 1
        return {
            "obs": self._observations[index],
            "action": self._actions[index],
            "reward": self._rewards[index],
            "next_obs": self._observations[index + 1],
            "terminated": is_last and self.is_terminated,
            "truncated": is_last and self.is_truncated,
            **{key: buffer[index] for key, buffer in self._extras.items()},
        }

    def _copy_of_column(self, key: str) -> Any:
        """A read-only copy of one key, for `episode[key]`. It copies no other field."""
        part = self._part_named(key)
        if part.key not in (known := [*fields.ATTRIBUTES, *self._extras, "next_obs", *FLAGS, "t"]) and key not in FACTS:
            raise KeyError(printable(f"expected any of {paths_near(key, self._layout_at) or known}, found {key!r}"))
        column = part_of(self._column(part.key, len(self) > 0), part.path)
        return read_only(column.layout, [leaf.copy() for leaf in column.view(builtins.slice(len(self)))])

    def _part_named(self, name: Any) -> Part:
        """What a key or a path stands for in this episode."""
        return part_named(name, self._layout_at)

    def _layout_at(self, key: Any) -> Layout | None:
        """That of a field as it would be once finalized; None if the key is no field's."""
        key = field_of(key)
        if key not in fields.ATTRIBUTES and key not in self._extras:
            return None
        buffer = self._buffer_at(key)
        return self._arrays_at(key).layout if buffer._store.size else buffer._no_items().layout

    def _column(self, key: Any, has_items: bool) -> ArrayStore:
        """A key of batches with a row per step, to read at once and not to change.

        Without `has_items`, a field other than the observations gives only its layout, and its items are not checked.
        """
        steps = len(self)
        if key in FLAGS or (key in FACTS and key not in self._extras):
            values = self._worked_out(key)
            return ArrayStore(layout_of_arrays(LEAF, [values]), [values], steps)
        field = field_of(key)
        if not (has_items or (field == "obs" and self.is_reset)):
            return self._buffer_at(field)._no_items()
        store, first = self._arrays_at(field), self._actions.lookback + (key == "next_obs")
        return ArrayStore(store.layout.as_arrays, store.view(builtins.slice(first, first + steps)), steps)

    def _worked_out(self, key: str) -> Array:
        """The values at each step of a key that is not stored: a flag, or one of `FACTS`."""
        indices = np.arange(len(self))
        if key in FLAGS:
            is_set = self.is_terminated if key == "terminated" else self.is_truncated
            return np.logical_and(indices == len(self) - 1, is_set)  # type: ignore[no-any-return]
        return {"t": self.t_started + indices, "episode": np.zeros_like(indices), "step_id": indices}[key]

    def _table_of_one_row(self, columns: dict[Any, ArrayStore]) -> dict[str, Array]:
        """The table with a row per episode, from the columns of the steps."""
        rewards = columns["reward"]
        checked = list(columns.values())
        if self.is_reset:  # The last observation is in no step's row.
            observations = self._arrays_at("obs")
            checked.append(observations.part(observations.size - 1, observations.size))
        return episode_table(
            numbers=np.arange(1),
            ids=object_array([self.id_]),
            lengths=np.array([len(self)], np.int64),
            returns=summed_rewards(rewards.layout, [(np.zeros(len(self), int), rewards.leaves())], 1),
            terminated=np.array([self.is_terminated], bool),
            truncated=np.array([self.is_truncated], bool),
            finite=np.array([all(finite_rows(own.leaves()).all() for own in checked if may_be_infinite(own.layout))]),
            agents=None if self.agent_id is None else object_array([self.agent_id]),
            custom_data=[self.custom_data],
        )

    def _no_extra(self, key: Any) -> str:
        return f"episode {self.id_} has no extra {key!r}, only {list(self._extras)}"

    # Overwriting. The setters' arguments are those of the buffer's `set`.

    def set_observations(
        self, *, new_data: Any, at_indices: Indices = None, neg_index_as_lookback: bool = False
    ) -> None:
        """Overwrite observations; by default all but the lookback."""
        commit(self._observations._plan_set(new_data, at_indices, neg_index_as_lookback).write)

    def set_actions(self, *, new_data: Any, at_indices: Indices = None, neg_index_as_lookback: bool = False) -> None:
        """Overwrite actions; by default all but the lookback."""
        commit(self._actions._plan_set(new_data, at_indices, neg_index_as_lookback).write)

    def set_rewards(self, *, new_data: Any, at_indices: Indices = None, neg_index_as_lookback: bool = False) -> None:
        """Overwrite rewards; by default all but the lookback."""
        commit(self._rewards._plan_set(new_data, at_indices, neg_index_as_lookback).write)

    def set_extra_model_outputs(
        self, *, key: Any, new_data: Any, at_indices: Indices = None, neg_index_as_lookback: bool = False
    ) -> None:
        """Overwrite an extra field. A new key with no `at_indices` adds a field, whose lookback reads as zeros."""
        commit(self._plan_set_extra(key, new_data, at_indices, neg_index_as_lookback).write)

    def _plan_set_extra(self, key: Any, new_data: Any, indices: Any, from_lookback: bool) -> BufferChange | NewExtra:
        """Check the arguments of `set_extra_model_outputs`."""
        if key in self._extras:
            return self._extras[key]._plan_set(new_data, indices, from_lookback)
        if indices is not None:
            raise EpisodeError(f"{self._no_extra(key)}; to add it, give a value for every step and no at_indices")
        return self._extras._plan_new(key, new_data)

    def _assign_field(self, name: str, value: Any) -> None:
        """Set a field's items, or replace its buffer, as in `episode.rewards = value`."""
        field = getattr(self, name)
        if fields.sets_items(value, field):
            return commit(field._plan_set(fields.assigned_items(value), None, False).write)
        if self.is_reset and len(value) != len(field):
            fields.check_length(name, value, len(self) + (name in ("observations", "infos")))
        setattr(self, f"_{name}", value if value is field else value.fork())
        self._extras.actions = self._actions

    # Chunks.

    def cut(self, len_lookback_buffer: int = 0) -> SingleAgentEpisode:
        """The chunk that goes on from here: no steps yet, the last observation, and that many steps of lookback."""
        self._check_can_cut()
        if self.last_obs_unknown:
            raise self._refused_step()
        steps = self.t - self.t_started
        return self._steps_between(steps, steps, integer(len_lookback_buffer, "len_lookback_buffer"), False)

    def slice(self, slice_: builtins.slice, *, len_lookback_buffer: int | None = None) -> SingleAgentEpisode:
        """A copy of some steps, by default with as much lookback as this chunk has."""
        steps = self.t - self.t_started
        start, stop = step_bounds(slice_, steps)
        if len_lookback_buffer is None:
            lookback = self._actions.lookback
        else:
            lookback = integer(len_lookback_buffer, "len_lookback_buffer")
        holds_the_end = stop == steps and (start < stop or not steps)
        return self._steps_between(start, stop, lookback, holds_the_end)

    def concat_episode(self, other: SingleAgentEpisode) -> None:
        """Add the chunk that follows this one, with its flags and its `custom_data`."""
        if not isinstance(other, SingleAgentEpisode):
            raise TypeError(f"expected a SingleAgentEpisode to join, found {shown(other)}")
        commit(self._plan_join(other).write)

    def _steps_between(self, start: int, stop: int, lookback: int, keep_flags: bool) -> SingleAgentEpisode:
        """A copy of the steps from index `start` to `stop`, with up to that much lookback."""
        offset = self._actions._lookback
        lookback = min(lookback, offset + start)
        first = offset + start - lookback
        last = offset + stop
        end = last + 1 if self._observations._store.size else last
        buffers = [
            self._observations._part(first, end, lookback),
            self._infos._part(first, end, lookback),
            self._actions._part(first, last, lookback),
            self._rewards._part(first, last, lookback),
        ]
        for buffer in self._extras.values():
            buffers.append(buffer._part(first, last, lookback))
        return self._sibling(buffers, self.t_started + start, self.t_started + stop, keep_flags)

    def _is_all_lookback(self) -> bool:
        return self.t == self.t_started and self._actions.lookback > self.t_started

    def _sibling(
        self, buffers: list[InfiniteLookbackBuffer], t_started: int, t: int, keep_flags: bool
    ) -> SingleAgentEpisode:
        """Another chunk of the same episode."""
        result = object.__new__(type(self))
        custom_data = copy_value(self.custom_data) if self.custom_data else {}
        result._begin(self.id_, keep_flags and self.is_terminated, keep_flags and self.is_truncated, custom_data)
        result._set_fields(buffers, self._extras, t_started, t)
        result.last_obs_unknown = keep_flags and self.last_obs_unknown
        result.agent_id = self.agent_id
        result.module_id = self.module_id
        result.multi_agent_episode_id = self.multi_agent_episode_id
        return result

    def _blank(self) -> SingleAgentEpisode:
        """An episode with this one's fields, shapes and spaces, and no items."""
        return self._from_buffers(None, [buffer._part(0, 0, 0) for buffer in self._buffers()], self._extras, 0, 0)

    def _drop_observations(self) -> None:
        """Make a new chunk of no steps one that was never reset."""
        self._observations = self._observations._part(0, 0, 0)
        self._infos = self._infos._part(0, 0, 0)

    def _plan_join(self, chunk: SingleAgentEpisode, replace_last: bool = False) -> Join:
        """Check the chunk that follows this one.

        With `replace_last`, the chunk's first observation and info take the place of the episode's last.
        """
        ending = self._plan_ending(chunk, self.t, chunk.t_started, len(chunk))
        if self.last_obs_unknown and len(chunk):
            raise self._refused_step()
        meet = self.is_reset and chunk.is_reset
        if meet and not replace_last and not equal(self._observations[-1], chunk._observations[0]):
            raise EpisodeError(f"episode {self.id_}: the chunk's first observation differs from the last one before it")
        extras: dict[Any, InfiniteLookbackBuffer] = self._extras
        if is_unset(self._actions._store) and (len(chunk) or not extras):  # No step has fixed the extras yet.
            extras = fields.new_extras(chunk._extras, self.is_finalized)
        if len(chunk):
            check_same_extras(extras, chunk._extras, f"step {self.t}")
        drop, skip = int(meet and replace_last), int(meet and not replace_last)
        observations = self._observations._plan_join(chunk._observations, drop, skip, take_space=True)
        infos = self._infos._plan_join(chunk._infos, drop, skip)
        rewards = self._rewards._plan_join(chunk._rewards)
        changes = [observations, infos, rewards, self._actions._plan_join(chunk._actions, take_space=True)]
        if len(chunk):
            changes += [buffer._plan_join(chunk._extras[key]) for key, buffer in extras.items()]
        is_unknown = self.last_obs_unknown or chunk.last_obs_unknown
        return Join(self, ending, changes, extras, chunk.t, is_unknown, rewards.store)

    # Copies, comparison and state.

    def fork(self) -> SingleAgentEpisode:
        """An independent copy of the episode, with the same id. They share memory until one changes an item."""
        return self._fork_with_attributes()

    def __hash__(self) -> int:
        return hash(self.id_)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SingleAgentEpisode):
            return NotImplemented
        names = (*AGENT_ATTRIBUTES, "last_obs_unknown", "t_started", "t", *_FIELDS, "extra_model_outputs")
        return self._same_life(other) and all(getattr(self, name) == getattr(other, name) for name in names)

    def _fork(self, share: bool) -> SingleAgentEpisode:
        result = self._sibling(
            [buffer._fork_with_attributes(share=share) for buffer in self._buffers()], self.t_started, self.t, True
        )
        result._start_time = self._start_time
        result._last_step_time = self._last_step_time
        return result

    def _check_state(self) -> None:
        super()._check_state()
        flag(self.last_obs_unknown, "last_obs_unknown")
        integer(self.t_started, "t_started")
        integer(self.t, "t", self.t_started)
        self.validate()
        if not holds_infos(self._infos._store):
            raise ValueError("infos: expected a list of infos, found the buffer of another field")

    def _state(self, copy: bool) -> dict[str, Any]:
        return {
            **self._life_state(),
            "last_obs_unknown": self.last_obs_unknown,
            "agent_id": self.agent_id,
            "module_id": self.module_id,
            "multi_agent_episode_id": self.multi_agent_episode_id,
            "t_started": self.t_started,
            "t": self.t,
            "observations": self._observations._state(copy),
            "infos": self._infos._state(copy),
            "actions": self._actions._state(copy),
            "rewards": self._rewards._state(copy),
            "extra_model_outputs": {key: buffer._state(copy) for key, buffer in self._extras.items()},
        }

    def _restore(self, state: Mapping[str, Any], copy: bool) -> None:
        self._restore_life(state, copy)
        self.agent_id = state["agent_id"]
        self.module_id = state["module_id"]
        self.multi_agent_episode_id = state["multi_agent_episode_id"]
        extras = state["extra_model_outputs"]
        named = [(name, state[name]) for name in ("observations", "infos", "actions", "rewards")]
        named += [(fields.extra_name(key), extras[key]) for key in extras]
        buffers = []
        for name, part in named:
            buffer = restored(InfiniteLookbackBuffer, part, copy)
            buffer._spec = FieldSpec(name, buffer.space, buffer.finalized)
            buffers.append(buffer)
        self._set_fields(buffers, extras, integer(state["t_started"], "t_started"), integer(state["t"], "t"))
        self.last_obs_unknown = flag(state.get("last_obs_unknown", False), "last_obs_unknown")
        self._check_state()

    @classmethod
    def _from_rllib(cls, state: Mapping[str, Any]) -> SingleAgentEpisode | None:
        if "_observation_space" not in state:
            return None
        return converted(lambda: cls._from_rllib_episode(episode_stand_in(state)))

    @staticmethod
    def _from_rllib_episode(x: Any) -> SingleAgentEpisode:
        """An episode with a copy of the data of RLlib's, or of a stand-in for one."""
        result = SingleAgentEpisode(**arguments_of(x))
        result.custom_data = copy_value(x.custom_data)
        result.last_obs_unknown = bool(result.custom_data.pop(UNKNOWN_IN_RLLIB, False))
        return result

    # Display.

    def __repr__(self) -> str:
        return self._repr_with(self._observations._summary())

    def _status(self) -> str:
        return status(self.is_terminated, self.is_truncated, self.last_obs_unknown)

    def _repr_with(self, obs: str) -> str:
        """The episode's repr. `obs` says what kind of observations it has, so that those need not be at hand."""
        extras = [f"{shortened(str(key), 20)}: {buffer._summary()}" for key, buffer in self._extras.items()]
        extras = some_of(extras, _MOST_EXTRAS_SHOWN)
        return printable(
            f"SingleAgentEpisode(len={len(self)}, return={shown_return(self.get_return)}, "
            f"lookback={self._actions.lookback}, t={self.t_started}..{self.t}, "
            f"{self._status()}, {'finalized' if self.is_finalized else 'list'}, obs={obs}, "
            f"action={self._actions._summary()}, "
            + (f"extras={{{', '.join(extras)}}}, " if extras else "")
            + f"id={self._short_id()})"
        )

    def _view(self, everything: bool) -> Table:
        extras, lookback = list(self._extras), self._actions.lookback
        table = Table(["t", "obs", "action", "reward", *map(str, extras), "info"], [])
        size = self._observations.len_incl_lookback()
        for position in shown_positions(lookback, size, everything, self._not_finite().values()):
            if position is None:
                table.add_gap()
            else:
                t = self.t_started + position - lookback
                table.rows.append(Row([str(t), *self._cells_at(position, extras)], position < lookback))
        return table

    def _not_finite(self) -> dict[str, int]:
        """By name, each leaf that has a NaN or an infinity after the lookback, with the position of the first."""
        found = {key: self._buffer_at(key)._not_finite() for key in (*fields.ATTRIBUTES, *self._extras)}
        return {dotted(key, path): position for key, own in found.items() for path, position in own.items()}

    def _cameras(self) -> list[Camera]:
        store, lookback = self._observations._store, self._observations.lookback
        if not isinstance(store, ArrayStore) or not len(self._observations):
            return []
        times = self.t_started + np.arange(len(self._observations))
        return [
            Camera(dotted("obs", path), times, rows[lookback:].__getitem__)
            for path, leaf, rows in zip(store.layout.paths, store.layout.leaves, store.leaves(), strict=True)
            if is_camera(leaf)
        ]

    def _cells_at(self, position: int, extras: list[Any]) -> list[str]:
        """A table's cells for the observation at this position, and for the step from it if there is one."""
        buffers = [self._observations, self._actions, self._rewards, *map(self._extras.get, extras)]
        cells = ["" if buffer is None else buffer._cell_at(position) for buffer in buffers]
        info = brief(self._infos._store.item(position)) if position < self._infos.len_incl_lookback() else ""
        return [*cells, "" if info == "{}" else info]


class NewStores(NamedTuple):
    """What an episode needs beside the stores of a `StagedStep`, if those are not the ones that it has."""

    extras: dict[Any, InfiniteLookbackBuffer]  # The buffers of its extras, which a first step makes.
    stage: Stager | None


@dataclass(slots=True)
class StagedStep:
    """A checked step. Its values lie in rows of stores that the episode does not show until `write`.

    It holds until the episode changes, or stages another step.

    Attributes:
        stores: The stores of observations, actions, rewards and infos.
        sizes: The size of each once the step is written. The step's value is then its last row.
        extras: Where the value of each extra is staged.
        flags: Whether the step terminates and truncates the episode. None means neither.
        t: The episode's `t` after the step.
    """

    episode: SingleAgentEpisode
    stores: tuple[BufferStore, BufferStore, BufferStore, BufferStore]
    sizes: tuple[int, int, int, int]
    extras: dict[Any, StagedValue]
    flags: Flags | None
    t: int
    new_stores: NewStores | None = None

    @property
    def observation(self) -> StagedValue:
        """Where the observation that the step leads to is staged. The one that it starts from is a row earlier."""
        return self.stores[0], self.sizes[0] - 1

    @property
    def action(self) -> StagedValue:
        """Where the action is staged."""
        return self.stores[1], self.sizes[1] - 1

    @property
    def reward(self) -> StagedValue:
        """Where the reward is staged."""
        return self.stores[2], self.sizes[2] - 1

    def write(self) -> None:
        """Add the step to the episode. Safe to repeat after an interrupt."""
        episode = self.episode
        o, a, r, i = self.stores
        if self.new_stores is not None:
            episode._use_stores(o, a, r, self.new_stores.stage)
            episode._infos._store = i
            dict.update(episode._extras, self.new_stores.extras)
        o.size, a.size, r.size, i.size = self.sizes
        if self.extras:
            for key, (store, row) in self.extras.items():
                episode._extras[key]._store = store
                store.size = row + 1
        if self.flags:
            episode.is_terminated, episode.is_truncated = self.flags
        episode.t = self.t
        episode._last_step_time = time()


class Join(NamedTuple):
    """A checked chunk that is to be added to the episode before it.

    Attributes:
        extras: The buffers of the episode's extras: its own, or new ones if no step had fixed them.
        t, last_obs_unknown: Those of the episode after the chunk.
        rewards: The store of rewards that the episode will have.
    """

    episode: SingleAgentEpisode
    ending: Ending
    changes: list[BufferChange]
    extras: dict[Any, InfiniteLookbackBuffer]
    t: int
    last_obs_unknown: bool
    rewards: BufferStore

    def write(self) -> None:
        """Add the chunk. Safe to repeat after an interrupt."""
        episode = self.episode
        self.ending.write()
        for change in self.changes:
            change.write()
        episode.t = self.t
        episode.last_obs_unknown = self.last_obs_unknown
        if self.extras is not episode._extras:
            episode._extras.clear()
            dict.update(episode._extras, self.extras)


def _leaf_as_blocks(store: ArrayStore, index: int) -> list[Array]:
    return [store.leaves()[index]]


def _stager_for(o: BufferStore, a: BufferStore, r: BufferStore, i: BufferStore) -> Stager | None:
    """An episode's `_stage` for these stores of observations, actions, rewards and infos. Only arrays have one."""
    if type(o) is ArrayStore and type(a) is ArrayStore and type(r) is ArrayStore and type(i) is ObjectList:
        return joint_stager([o, a, r], i)
    return None
