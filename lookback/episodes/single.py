"""`SingleAgentEpisode`: the fields of one agent's episode, kept in step."""

from __future__ import annotations

import builtins
from collections.abc import Iterator, Mapping
from typing import Any, Literal, overload

import numpy as np

from lookback.arguments import flag, integer, is_integer, mapping, shown
from lookback.buffers.buffer import (
    InfiniteLookbackBuffer,
    part_of,
    prepare_finalize,
    rename,
    store_of,
    summary_of,
    traits_of,
)
from lookback.buffers.indexing import step_bounds
from lookback.buffers.writing import holds_infos
from lookback.commits import commit
from lookback.episodes import fields
from lookback.episodes.access import buffers_of
from lookback.episodes.appending import Appending, hold
from lookback.episodes.fields import NO_INFO, new_field
from lookback.episodes.joining import prepare_join
from lookback.episodes.lifecycle import begin, new_id, set_clock, shown_return, status_of
from lookback.errors import EpisodeError
from lookback.items.spaces import Space
from lookback.items.steps import STEP_KEYS
from lookback.items.values import Array, copy_value
from lookback.states import fork_of, restored, state_of
from lookback.text import counted, printable

LABELS = ("agent_id", "module_id", "multi_agent_episode_id")
_FIELDS = ("observations", "infos", "actions", "rewards")
_MOST_EXTRAS_SHOWN = 4


class SingleAgentEpisode(Appending):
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

    __slots__ = LABELS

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
        len_lookback_buffer: int | Literal["auto"] = "auto",
        agent_id: Any = None,
        module_id: Any = None,
        multi_agent_episode_id: Any = None,
    ) -> None:
        id_ = new_id() if id_ is None else id_
        begin(self, id_, flag(terminated, "terminated"), flag(truncated, "truncated"), {})
        self.agent_id = agent_id
        self.module_id = module_id
        self.multi_agent_episode_id = multi_agent_episode_id
        finalized = observations is not None and fields.is_finalized(observations)
        extras = mapping(extra_model_outputs, "extra_model_outputs")
        buffers = [
            new_field("observations", observations, observation_space, finalized),
            new_field("infos", infos, None, False),
            new_field("actions", actions, action_space, finalized),
            new_field("rewards", rewards, None, finalized),
            *(new_field(fields.extra_name(key), values, None, finalized) for key, values in extras.items()),
        ]
        if not buffers[1] and buffers[0]:
            buffers[1] = fields.infos_field([NO_INFO] * len(buffers[0]), 0)
        if isinstance(observations, InfiniteLookbackBuffer):
            len_lookback_buffer = observations.lookback
        steps = len(buffers[2])
        lookback = fields.lookback_of(len_lookback_buffer, steps)
        t_started = 0 if t_started is None else integer(t_started, "t_started")
        hold(self, buffers, extras, t_started, t_started + steps - lookback)
        if any(buffers):
            for buffer in buffers:
                buffer.lookback = lookback
            self.validate()

    def validate(self) -> None:
        """Raise an `EpisodeError` unless all fields are in step."""
        buffers = buffers_of(self)
        for buffer in buffers:
            if not isinstance(buffer, InfiniteLookbackBuffer):
                raise EpisodeError(f"episode {self.id_}: expected a buffer for each field, found {shown(buffer)}")
        steps, lookback, is_reset = len(self), self._actions.lookback, self.is_reset
        for index, buffer in enumerate(buffers):
            size = store_of(buffer).size
            has_one_more = index < 2
            expected = lookback + steps + has_one_more if is_reset else 0
            if size != expected or buffer.lookback != lookback or (steps and not size):
                raise EpisodeError(
                    f"{traits_of(buffer).name}: expected {expected} items with {lookback} of lookback for {steps} steps"
                    f"{'' if is_reset else ' and no observation'}, found {size} with {buffer.lookback}"
                )

    def finalize(self) -> SingleAgentEpisode:
        """Make reads of many items give arrays (infos stay a list), and return the episode. It can still grow."""
        commit(*map(prepare_finalize, buffers_of(self)))
        return self

    to_numpy = finalize

    def cut(self, len_lookback_buffer: int = 0) -> SingleAgentEpisode:
        """The chunk that goes on from here: no steps yet, the last observation, and that many steps of lookback."""
        self._check_can_cut()
        steps = self.t - self.t_started
        return steps_between(self, steps, steps, integer(len_lookback_buffer, "len_lookback_buffer"), False)

    def slice(self, slice_: builtins.slice, *, len_lookback_buffer: int | None = None) -> SingleAgentEpisode:
        """A copy of some steps, by default with as much lookback as this chunk has."""
        steps = self.t - self.t_started
        start, stop = step_bounds(slice_, steps)
        if len_lookback_buffer is None:
            lookback = self._actions.lookback
        else:
            lookback = integer(len_lookback_buffer, "len_lookback_buffer")
        holds_the_end = stop == steps and (start < stop or not steps)
        return steps_between(self, start, stop, lookback, holds_the_end)

    def concat_episode(self, other: SingleAgentEpisode) -> None:
        """Add the chunk that follows this one, with its flags and its `custom_data`."""
        if not isinstance(other, SingleAgentEpisode):
            raise TypeError(f"expected a SingleAgentEpisode to join, found {shown(other)}")
        commit(prepare_join(self, other).write)

    def fork(self) -> SingleAgentEpisode:
        """An independent equal, with the same id. The two share memory until one of them changes an item."""
        return self._fork_with_attributes()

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
        from lookback.packed.episodes import Episodes

        return Episodes(self).table(per)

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
            return self._column(item)
        if not is_integer(item):
            raise TypeError(f"expected a key, the index of a step, or a slice of steps; found {shown(item)}")
        if not -len(self) <= item < len(self):
            raise IndexError(f"index {item} is out of range for {counted(len(self), 'step')}")
        return self._step(int(item) % len(self))

    def __iter__(self) -> Iterator[dict[Any, Any]]:
        return map(self._step, range(len(self)))

    def __contains__(self, key: object) -> bool:
        """Whether its steps have this key."""
        return key in STEP_KEYS or key in list(self._extras)

    def __hash__(self) -> int:
        return hash(self.id_)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SingleAgentEpisode):
            return NotImplemented
        names = (*LABELS, "t_started", "t", *_FIELDS, "extra_model_outputs")
        return self._same_life(other) and all(getattr(self, name) == getattr(other, name) for name in names)

    def __repr__(self) -> str:
        return repr_of(self, summary_of(self._observations))

    def _step(self, index: int) -> dict[Any, Any]:
        """As a row of `transitions`."""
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

    def _column(self, key: str) -> Any:
        from lookback.packed.reads import column_of

        return column_of(self, key)

    @classmethod
    def _from_rllib(cls, state: Mapping[str, Any]) -> SingleAgentEpisode | None:
        if "_observation_space" not in state:
            return None
        from lookback.interop._rllib_states import single_of

        return single_of(state)

    def _fork(self, share: bool) -> SingleAgentEpisode:
        result = self._sibling([fork_of(buffer, share) for buffer in buffers_of(self)], self.t_started, self.t, True)
        set_clock(result, self._start_time, self._last_step_time)
        return result

    def _sibling(
        self, buffers: list[InfiniteLookbackBuffer], t_started: int, t: int, keep_flags: bool
    ) -> SingleAgentEpisode:
        """Another chunk of the same episode."""
        result = object.__new__(type(self))
        custom_data = copy_value(self.custom_data) if self.custom_data else {}
        begin(result, self.id_, keep_flags and self.is_terminated, keep_flags and self.is_truncated, custom_data)
        hold(result, buffers, self._extras, t_started, t)
        result.agent_id = self.agent_id
        result.module_id = self.module_id
        result.multi_agent_episode_id = self.multi_agent_episode_id
        return result

    def _check_state(self) -> None:
        super()._check_state()
        integer(self.t_started, "t_started")
        integer(self.t, "t", self.t_started)
        self.validate()
        if not holds_infos(store_of(self._infos)):
            raise ValueError("infos: expected a list of infos, found the buffer of another field")

    def _state(self, copy: bool) -> dict[str, Any]:
        return {
            **self._life_state(),
            "agent_id": self.agent_id,
            "module_id": self.module_id,
            "multi_agent_episode_id": self.multi_agent_episode_id,
            "t_started": self.t_started,
            "t": self.t,
            "observations": state_of(self._observations, copy),
            "infos": state_of(self._infos, copy),
            "actions": state_of(self._actions, copy),
            "rewards": state_of(self._rewards, copy),
            "extra_model_outputs": {key: state_of(buffer, copy) for key, buffer in self._extras.items()},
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
            buffers.append(restored(InfiniteLookbackBuffer, part, copy))
            rename(buffers[-1], name)
        hold(self, buffers, extras, integer(state["t_started"], "t_started"), integer(state["t"], "t"))
        self._check_state()


def repr_of(episode: SingleAgentEpisode, obs: str) -> str:
    """An episode's repr. `obs` says what kind of observations it has, so that those need not be at hand."""
    extras = [f"{str(key)[:20]}: {summary_of(buffer)}" for key, buffer in episode._extras.items()]
    if len(extras) > _MOST_EXTRAS_SHOWN:
        extras[_MOST_EXTRAS_SHOWN:] = ["..."]
    return printable(
        f"SingleAgentEpisode(len={len(episode)}, return={shown_return(episode.get_return)}, "
        f"lookback={episode._actions.lookback}, t={episode.t_started}..{episode.t}, "
        f"{status_of(episode)}, {'finalized' if episode.is_finalized else 'list'}, obs={obs}, "
        f"action={summary_of(episode._actions)}, "
        + (f"extras={{{', '.join(extras)}}}, " if extras else "")
        + f"id={str(episode.id_)[:8]})"
    )


def steps_between(
    episode: SingleAgentEpisode, start: int, stop: int, lookback: int, keep_flags: bool
) -> SingleAgentEpisode:
    """A copy of the steps from index `start` to `stop`, with up to that much lookback."""
    offset = episode._actions.lookback
    lookback = min(lookback, offset + start)
    first = offset + start - lookback
    last = offset + stop
    end = last + 1 if store_of(episode._observations).size else last
    buffers = [
        part_of(episode._observations, first, end, lookback),
        part_of(episode._infos, first, end, lookback),
        part_of(episode._actions, first, last, lookback),
        part_of(episode._rewards, first, last, lookback),
    ]
    for buffer in episode._extras.values():
        buffers.append(part_of(buffer, first, last, lookback))
    return episode._sibling(buffers, episode.t_started + start, episode.t_started + stop, keep_flags)


def assemble_episode(
    id_: Any, buffers: list[InfiniteLookbackBuffer], extra_keys: Any, t_started: int, steps: int
) -> SingleAgentEpisode:
    """A running episode around fields that are in step, in the order of `buffers_of`, with no checks."""
    episode = SingleAgentEpisode.__new__(SingleAgentEpisode)
    begin(episode, id_, False, False, {})
    hold(episode, buffers, extra_keys, t_started, t_started + steps)
    episode.agent_id = episode.module_id = episode.multi_agent_episode_id = None
    return episode


def blank_like(episode: SingleAgentEpisode) -> SingleAgentEpisode:
    """An episode with these fields, shapes and spaces, and no items."""
    buffers = [part_of(buffer, 0, 0, 0) for buffer in buffers_of(episode)]
    return assemble_episode(None, buffers, episode._extras, 0, 0)
