"""`SingleAgentEpisode`: the fields of one agent's episode, kept in step."""

from __future__ import annotations

import builtins
from collections.abc import Mapping
from time import time
from typing import Any, TypeAlias

import numpy as np

from lookback.arguments import flag, integer, shown
from lookback.buffers import writing
from lookback.buffers.buffer import InfiniteLookbackBuffer, assemble
from lookback.buffers.indexing import step_bounds
from lookback.buffers.writing import Store
from lookback.display.rows import single_table
from lookback.display.tables import Table
from lookback.episodes import fields
from lookback.episodes.access import FieldAccess
from lookback.episodes.fields import NO_INFO, new_field
from lookback.episodes.lifecycle import mapping, new_id
from lookback.errors import EpisodeError
from lookback.items.spaces import Space
from lookback.items.values import copy_value, equal
from lookback.states import restored

Buffer: TypeAlias = InfiniteLookbackBuffer
Change: TypeAlias = "tuple[list[tuple[Buffer, Store]], dict[Any, Buffer]]"  # New stores, and the extras from then on.

_FIELDS = ("observations", "infos", "actions", "rewards")
_LABELS = ("agent_id", "module_id", "multi_agent_episode_id")


class SingleAgentEpisode(FieldAccess):
    """One agent's episode, or a chunk of it: T actions and rewards between T + 1 observations and infos.

    Args:
        observations, infos, actions, rewards, extra_model_outputs: Data to start from. Observations given as arrays
            make the episode finalized; given as a buffer, they bring their phase and their lookback.
        t_started: The step of the whole episode at which this chunk starts.
        len_lookback_buffer: How many of the given steps are lookback. As in RLlib, "auto" means all of them.

    >>> episode = SingleAgentEpisode()
    >>> episode.add_env_reset(observation=0)
    >>> episode.add_env_step(observation=1, action=5, reward=0.5)
    >>> chunk = episode.cut(len_lookback_buffer=1)
    >>> len(chunk), chunk.get_actions([-2, -1], fill=0)
    (0, [0, 5])
    """

    __slots__ = ("agent_id", "module_id", "multi_agent_episode_id", "t", "t_started")

    t: int
    t_started: int
    agent_id: Any
    module_id: Any
    multi_agent_episode_id: Any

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
        extra_model_outputs: Mapping[Any, Any] | None = None,
        t_started: int | None = None,
        len_lookback_buffer: int | str = "auto",
        agent_id: Any = None,
        module_id: Any = None,
        multi_agent_episode_id: Any = None,
    ) -> None:
        self._begin(new_id() if id_ is None else id_, flag(terminated, "terminated"), flag(truncated, "truncated"), {})
        self.agent_id, self.module_id, self.multi_agent_episode_id = agent_id, module_id, multi_agent_episode_id
        finalized = observations is not None and fields.is_finalized(observations)
        self.observations = new_field("observations", observations, observation_space, finalized)
        self.infos = new_field("infos", infos, None, False)
        if not self.infos._store.size:
            self.infos._store = fields.no_infos(self.observations._store.size)
        self.actions = new_field("actions", actions, action_space, finalized)
        self.rewards = new_field("rewards", rewards, None, finalized)
        self.extra_model_outputs = {
            key: new_field(fields.extra_name(key), values, None, finalized)
            for key, values in mapping(extra_model_outputs, "extra_model_outputs").items()
        }
        if isinstance(observations, InfiniteLookbackBuffer):
            len_lookback_buffer = observations.lookback
        lookback = fields.lookback_of(len_lookback_buffer, self.actions._store.size)
        for buffer in self._buffers():
            buffer._lookback = min(lookback, buffer._store.size)
        self.t_started = 0 if t_started is None else integer(t_started, "t_started")
        self.t = self.t_started + len(self.actions)
        if self.t > self.t_started or any(buffer._store.size for buffer in self._buffers()):
            self.validate()

    @property
    def is_reset(self) -> bool:
        """Whether the episode has its first observation."""
        return self.observations._store.size > 0

    @property
    def is_finalized(self) -> bool:
        """Whether reads of many items give arrays, and not lists."""
        return self.observations._field.finalized

    is_numpy = is_finalized

    def add_env_reset(self, observation: Any, infos: Any = None) -> None:
        """Store what `env.reset` returned."""
        self._check_can_reset(self.is_reset)
        self._commit(self._stage_observation(observation, infos))
        self._start_time = time()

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
        """Store an action and what `env.step` returned for it. Every step has the same extra outputs."""
        o, a, r = self.observations._store, self.actions._store, self.rewards._store
        if self.is_terminated or self.is_truncated or not o.size:
            raise self._refuse_step()
        info = NO_INFO if infos is None or (type(infos) is dict and not infos) else fields.own_info(infos)
        if (
            terminated is truncated is False
            and extra_model_outputs is None
            and not self.extra_model_outputs
            and o.layout.write(o.arrays, o.size, observation)
            and a.layout.write(a.arrays, a.size, action)
            and r.layout.write(r.arrays, r.size, reward)
        ):
            o.size += 1
            a.size += 1
            r.size += 1
            return self._count_step(info)
        terminated, truncated = flag(terminated, "terminated"), flag(truncated, "truncated")
        self._commit_step(self._stage_step(observation, action, reward, extra_model_outputs), info)
        self.is_terminated, self.is_truncated = terminated, truncated

    def validate(self) -> None:
        """Raise an `EpisodeError` unless all fields are in step."""
        steps, lookback = self.t - self.t_started, self.actions._lookback
        for index, buffer in enumerate(self._buffers()):
            size = buffer._store.size
            expected = lookback + steps + (index < 2) if self.is_reset else 0
            if size != expected or buffer._lookback != lookback or (steps and not size):
                raise EpisodeError(
                    f"{buffer._field.name}: expected {expected} items with {lookback} of lookback for {steps} steps"
                    f"{'' if self.is_reset else ' and no observation'}, found {size} with {buffer._lookback}"
                )

    def finalize(self) -> SingleAgentEpisode:
        """Make reads of many items give arrays (infos stay a list), and return the episode. It can still grow."""
        buffers = self._buffers()
        for buffer, (store, field) in zip(buffers, [buffer._as_finalized() for buffer in buffers], strict=True):
            buffer._store, buffer._field = store, field
        return self

    to_numpy = finalize

    def cut(self, len_lookback_buffer: int = 0) -> SingleAgentEpisode:
        """The chunk that goes on from here: no steps yet, the last observation, and that many steps of lookback."""
        self._check_can_cut()
        steps = self.t - self.t_started
        return self._part(steps, steps, integer(len_lookback_buffer, "len_lookback_buffer"), False)

    def slice(self, slice_: builtins.slice, *, len_lookback_buffer: int | None = None) -> SingleAgentEpisode:
        """A copy of some steps, by default with as much lookback as this chunk has."""
        steps = self.t - self.t_started
        start, stop = step_bounds(slice_, steps)
        if len_lookback_buffer is None:
            len_lookback_buffer = self.actions._lookback
        lookback = integer(len_lookback_buffer, "len_lookback_buffer")
        return self._part(start, stop, lookback, stop == steps and (start < stop or not steps))

    def concat_episode(self, other: SingleAgentEpisode) -> None:
        """Add the chunk that follows this one, with its flags and its `custom_data`."""
        if not isinstance(other, SingleAgentEpisode):
            raise TypeError(f"expected a SingleAgentEpisode to join, found {shown(other)}")
        change, custom_data = self._stage_join(other), copy_value(other.custom_data)
        self._commit_join(change, other, custom_data)

    def fork(self) -> SingleAgentEpisode:
        """An independent equal, with the same id. The two share memory until one of them changes an item."""
        result = self._sibling([buffer.fork() for buffer in self._buffers()], self.t_started, self.t, True)
        result._start_time, result._last_step_time = self._start_time, self._last_step_time
        return result

    def get_return(self) -> Any:
        """The sum of this chunk's rewards, without the lookback and undiscounted."""
        return fields.total(self.rewards)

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
            kinds = (bool, bool, int, None)
            rows = {key: np.array(values, kind) for (key, values), kind in zip(rows.items(), kinds, strict=True)}
        rows.update(obs=self.observations[:steps], infos=self.infos[:steps])
        rows.update(actions=self.actions.get(), rewards=self.rewards.get())
        return rows | {key: buffer.get() for key, buffer in self.extra_model_outputs.items()}

    def env_steps(self) -> int:
        """The number of steps in this chunk."""
        return len(self)

    agent_steps = env_steps

    def __len__(self) -> int:
        return self.t - self.t_started

    def __getitem__(self, item: builtins.slice) -> SingleAgentEpisode:
        return self.slice(item)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SingleAgentEpisode):
            return NotImplemented
        names = (*_LABELS, "t_started", "t", *_FIELDS, "extra_model_outputs")
        return self._same_life(other) and all(getattr(self, name) == getattr(other, name) for name in names)

    def __repr__(self) -> str:
        extras = [f"{str(key)[:20]}: {buffer._summary()}" for key, buffer in self.extra_model_outputs.items()]
        return (
            f"SingleAgentEpisode(len={len(self)}, lookback={self.actions.lookback}, t={self.t_started}..{self.t}, "
            f"{self._status()}, {'finalized' if self.is_finalized else 'list'}, obs={self.observations._summary()}, "
            f"action={self.actions._summary()}, "
            + (f"extras={{{', '.join(extras[:4] + ['...'][: len(extras) > 4])}}}, " if extras else "")
            + f"id={str(self.id_)[:8]})"
        )

    def _table(self, everything: bool) -> Table:
        return single_table(self, self.t_started, everything)

    # A change has two halves. Staging checks and converts, and changes nothing; committing cannot fail.

    def _stage_step(self, observation: Any, action: Any, reward: Any, extras: Any) -> Change | None:
        """None means that the step needed no conversion, and waits in the spare rows."""
        o, a, r = self.observations._store, self.actions._store, self.rewards._store
        if (
            o.layout.write(o.arrays, o.size, observation)
            and a.layout.write(a.arrays, a.size, action)
            and r.layout.write(r.arrays, r.size, reward)
            and (not self.extra_model_outputs if extras is None else self._extras_are_written(extras))
        ):
            return None
        fields.summand(reward)  # Refuses what is not a number.
        stores, extra_buffers = self._stage_action(action, extras)
        stores += [self.observations._appended(observation), self.rewards._appended(reward)]
        return stores, extra_buffers

    def _extras_are_written(self, extras: Any) -> bool:
        if type(extras) is not dict or extras.keys() != self.extra_model_outputs.keys():
            return False
        for key, buffer in self.extra_model_outputs.items():
            store = buffer._store
            if not store.layout.write(store.arrays, store.size, extras[key]):
                return False
        return True

    def _stage_action(self, action: Any, extras: Any, later: tuple[Any, ...] = ()) -> Change:
        """The extras named in `later` are not known until the env has answered."""
        extras, buffers = mapping(extras, "extra_model_outputs"), self.extra_model_outputs
        keys = {**extras, **dict.fromkeys(later)} if later else extras
        if not buffers and writing.is_unset(self.actions._store):  # The first step ever says which extras there are.
            buffers = {key: new_field(fields.extra_name(key), None, None, self.is_finalized) for key in keys}
        fields.check_same_extras(buffers, keys, f"step {self.t}")
        return [self.actions._appended(action), *(buffers[key]._appended(extras[key]) for key in extras)], buffers

    def _stage_observation(self, observation: Any, infos: Any) -> Change:
        info = NO_INFO if infos is None else infos
        return [self.observations._appended(observation), self.infos._appended(info)], self.extra_model_outputs

    def _stage_join(self, other: SingleAgentEpisode, replace_last: bool = False) -> Change:
        """With `replace_last`, the chunk's first observation and info take the place of this one's last."""
        self._check_follows(other, self.t, other.t_started, len(other))
        meet = self.is_reset and other.is_reset
        if meet and not replace_last and not equal(self.observations[-1], other.observations[0]):
            raise EpisodeError(f"episode {self.id_}: the chunk's first observation differs from the last one before it")
        extras = self.extra_model_outputs
        if writing.is_unset(self.actions._store) and (len(other) or not extras):  # No step has fixed the extras yet.
            extras = {
                k: new_field(fields.extra_name(k), None, None, self.is_finalized) for k in other.extra_model_outputs
            }
        pairs = [(getattr(self, name), getattr(other, name)) for name in _FIELDS]
        if len(other):
            fields.check_same_extras(extras, other.extra_model_outputs, f"step {self.t}")
            pairs += [(buffer, other.extra_model_outputs[key]) for key, buffer in extras.items()]
        stores = []
        for index, (mine, theirs) in enumerate(pairs):
            store, skip = mine._store, meet and index < 2
            if skip and replace_last:
                store, skip = store.part(0, store.size - 1), False
            stores.append((mine, writing.joined(store, theirs._from(skip), mine._field, exact=True)))
        return stores, extras

    def _commit(self, change: Change) -> None:
        for buffer, store in change[0]:
            buffer._store = store
        if change[1] is not self.extra_model_outputs:
            self.extra_model_outputs.clear()
            self.extra_model_outputs.update(change[1])

    def _commit_step(self, change: Change | None, info: Any) -> None:
        if change is None:
            self.observations._store.size += 1
            self.actions._store.size += 1
            self.rewards._store.size += 1
            if self.extra_model_outputs:
                for buffer in self.extra_model_outputs.values():
                    buffer._store.size += 1
        else:
            self._commit(change)
        self._count_step(info)

    def _count_step(self, info: Any) -> None:
        infos = self.infos._store
        if len(entries := infos.arrays) > infos.size:
            del entries[infos.size :]  # Left over from a call that was refused.
        entries.append(info)
        infos.size += 1
        self.t += 1
        self._last_step_time = time()

    def _commit_join(self, change: Change, other: SingleAgentEpisode, custom_data: dict[Any, Any]) -> None:
        self._commit(change)
        self._join(other, custom_data)
        self.t = other.t
        for mine, theirs in ((self.observations, other.observations), (self.actions, other.actions)):
            if mine.space is None:
                mine.space = theirs.space

    def _part(self, start: int, stop: int, lookback: int, keep_flags: bool) -> SingleAgentEpisode:
        offset = self.actions._lookback
        lookback = min(lookback, offset + start)
        first, last = offset + start - lookback, offset + stop
        end = last + (self.observations._store.size > 0)
        buffers = [
            assemble(buffer._store.part(first, end if index < 2 else last), lookback, buffer._field)
            for index, buffer in enumerate(self._buffers())
        ]
        return self._sibling(buffers, self.t_started + start, self.t_started + stop, keep_flags)

    def _sibling(self, buffers: list[Buffer], t_started: int, t: int, keep_flags: bool) -> SingleAgentEpisode:
        result = object.__new__(type(self))
        custom_data = copy_value(self.custom_data) if self.custom_data else {}
        result._begin(self.id_, keep_flags and self.is_terminated, keep_flags and self.is_truncated, custom_data)
        result._hold(buffers, self.extra_model_outputs, t_started, t)
        result.agent_id, result.module_id = self.agent_id, self.module_id
        result.multi_agent_episode_id = self.multi_agent_episode_id
        return result

    def _hold(self, buffers: list[Buffer], extra_keys: Any, t_started: int, t: int) -> None:
        self.observations, self.infos, self.actions, self.rewards = buffers[:4] if extra_keys else buffers
        self.extra_model_outputs = dict(zip(extra_keys, buffers[4:], strict=True)) if extra_keys else {}
        self.t_started, self.t = t_started, t

    def _state(self, copy: bool) -> dict[str, Any]:
        return {
            **self._life_state(),
            **{name: getattr(self, name) for name in (*_LABELS, "t_started", "t")},
            **{name: getattr(self, name)._state(copy) for name in _FIELDS},
            "extra_model_outputs": {key: buffer._state(copy) for key, buffer in self.extra_model_outputs.items()},
        }

    def _restore(self, state: Mapping[str, Any], copy: bool) -> None:
        self._restore_life(state, copy)
        self.agent_id, self.module_id, self.multi_agent_episode_id = (state[name] for name in _LABELS)
        extras = state["extra_model_outputs"]
        named = [(name, state[name]) for name in _FIELDS] + [(fields.extra_name(key), extras[key]) for key in extras]
        buffers = [restored(InfiniteLookbackBuffer, part, copy) for _, part in named]
        for buffer, (name, _) in zip(buffers, named, strict=True):
            buffer._field = writing.Field(name, buffer._field.space, buffer._field.finalized)
        self._hold(buffers, extras, integer(state["t_started"], "t_started"), integer(state["t"], "t"))
        if not getattr(self.infos._store, "are_infos", False):
            raise ValueError("infos: expected the state of a list of infos, found that of another field")
        self.validate()


def assemble_episode(
    id_: Any, buffers: list[Buffer], extra_keys: Any, t_started: int, flags: tuple[bool, bool], custom_data: Any
) -> SingleAgentEpisode:
    """An episode around observations, infos, actions, rewards and extras that are in step, with no checks."""
    episode = SingleAgentEpisode.__new__(SingleAgentEpisode)
    episode._begin(id_, flags[0], flags[1], custom_data)
    episode._hold(buffers, extra_keys, t_started, t_started + buffers[2]._store.size - buffers[2]._lookback)
    episode.agent_id = episode.module_id = episode.multi_agent_episode_id = None
    return episode
