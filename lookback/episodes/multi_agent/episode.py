"""`MultiAgentEpisode`: a track per agent, on one clock of env steps."""

from __future__ import annotations

import builtins
import pickle
import reprlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from time import time
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias, TypedDict, overload

import numpy as np

from lookback.arguments import flag, integer, is_integer, mapping, shown
from lookback.buffers.buffer import BufferChange, InfiniteLookbackBuffer
from lookback.buffers.indices import Indices, step_bounds
from lookback.buffers.rllib import converted
from lookback.commits import commit
from lookback.episodes import fields
from lookback.episodes.episode import Episode, new_id, shown_return
from lookback.episodes.fields import NewExtra, new_field
from lookback.episodes.multi_agent import series
from lookback.episodes.multi_agent.agents import (
    NAMED_ERRORS,
    agent_list,
    checked_spaces,
    copied_spaces,
    naming,
    space_of_agent,
    spaces_from_state,
    spaces_to_state,
)
from lookback.episodes.multi_agent.departed import Departed
from lookback.episodes.multi_agent.env_infos import COMMON, EnvInfos
from lookback.episodes.multi_agent.env_step import EnvStep, env_steps_of, final_flags
from lookback.episodes.multi_agent.rllib import SKIP_TAG, multi_agent_stand_in, tracks_from
from lookback.episodes.multi_agent.series import Query, Series
from lookback.episodes.multi_agent.track import ClosedStep, Track, TrackChange
from lookback.episodes.single import AGENT_ATTRIBUTES, Join, SingleAgentEpisode
from lookback.errors import EpisodeError
from lookback.items.cameras import Camera
from lookback.items.descriptions import cell
from lookback.items.values import copy_value, equal
from lookback.text import printable, shortened
from lookback.views import Row, Table, shown_positions

if TYPE_CHECKING:
    from typing_extensions import Unpack

ByAgent: TypeAlias = dict[Any, Any]

DEFAULT_MODULE = "default_policy"
_MOST_AGENT_CHARACTERS = 40  # In a table.
_LATEST = Query(-1, env_steps=True, from_lookback=False, fill=None, one_hot=False, return_list=False, copy=True)


class Options(TypedDict, total=False):
    """The keyword arguments that all getters take, for their overloads."""

    env_steps: bool
    neg_index_as_lookback: bool
    fill: Any
    copy: bool


class OneHotOptions(Options, total=False):
    """The keyword arguments of the getters of observations and actions."""

    one_hot_discrete: bool


class MultiAgentEpisode(Episode):
    """An episode of agents that act together or in turns, join late and leave early.

    An agent's step opens with its action, and closes at its next observation or when it is done. Every reward in
    between belongs to that step. `agent_episodes` holds the closed steps, as a `SingleAgentEpisode` per agent.

    A getter gives a dict by agent, for all agents or those in `agent_ids`. Indices count env steps, and an agent with
    nothing at a step is left out of it, or gets the `fill`. With `env_steps=False` they count each agent's own steps.
    With `return_list=True` the result is a list with one such dict per env step. Other arguments are the buffer's.

    Args:
        observations, infos, actions, rewards, extra_model_outputs: Lists with a dict by agent for each env step.
        observation_space, action_space: Spaces by agent.
        len_lookback_buffer: How many of the given env steps are lookback. As in RLlib, "auto" means all of them.
        agent_to_module_mapping_fn: `fn(agent_id, episode)`, called once per agent; see `module_for`.

    >>> episode = MultiAgentEpisode()
    >>> episode.add_env_reset(observations={"a": 0})
    >>> episode.add_env_step({"b": 1}, {"a": 7}, {})
    >>> episode.add_env_step({"a": 2}, {"b": 8}, {"a": 1.0})
    >>> episode.agent_episodes["a"].get_rewards(), episode.get_agents_to_act()
    ([1.0], {'a'})
    """

    __slots__ = (
        "_agent_to_module_mapping",
        "_departed",
        "_env_infos",
        "_episode_ids",
        "_finalized",
        "_lookback",
        "_present",
        "_tracks",
        "action_space",
        "agent_episodes",
        "agent_to_module_mapping_fn",
        "env_t",
        "env_t_started",
        "observation_space",
    )

    SKIP_ENV_TS_TAG: ClassVar[str] = SKIP_TAG

    agent_episodes: dict[Any, SingleAgentEpisode]
    env_t: int
    env_t_started: int
    observation_space: Any
    action_space: Any
    agent_to_module_mapping_fn: Callable[[Any, Any], Any] | None
    _lookback: int  # In env steps.
    _tracks: dict[Any, Track]
    _present: dict[Any, Track]  # The tracks that run, and some that ended lately. A step goes through no others.
    _env_infos: EnvInfos
    _departed: Departed
    _episode_ids: dict[Any, Any]
    _agent_to_module_mapping: dict[Any, Any]  # RLlib's replay buffers read it under this name.
    _finalized: bool

    def __init__(
        self,
        id_: Any = None,
        *,
        observations: Sequence[Mapping[Any, Any]] | None = None,
        observation_space: Any = None,
        infos: Sequence[Mapping[Any, Any]] | None = None,
        actions: Sequence[Mapping[Any, Any]] | None = None,
        action_space: Any = None,
        rewards: Sequence[Mapping[Any, Any]] | None = None,
        terminateds: Mapping[Any, bool] | bool = False,
        truncateds: Mapping[Any, bool] | bool = False,
        extra_model_outputs: Sequence[Mapping[Any, Any]] | None = None,
        env_t_started: int | None = None,
        agent_t_started: Mapping[Any, int] | None = None,
        len_lookback_buffer: int | Literal["auto"] = "auto",
        agent_episode_ids: Mapping[Any, Any] | None = None,
        agent_module_ids: Mapping[Any, Any] | None = None,
        agent_to_module_mapping_fn: Callable[[Any, MultiAgentEpisode], Any] | None = None,
    ) -> None:
        self._begin(new_id() if id_ is None else id_, False, False, {})
        self.observation_space = checked_spaces(observation_space)
        self.action_space = checked_spaces(action_space)
        self.agent_to_module_mapping_fn = agent_to_module_mapping_fn
        self._departed = Departed()
        self._env_infos = EnvInfos([], [])
        self._agent_to_module_mapping = dict(mapping(agent_module_ids, "agent_module_ids"))
        self._episode_ids = dict(mapping(agent_episode_ids, "agent_episode_ids"))
        self._finalized = False
        self._hold({}, 0, 0, 0)
        for now, step in enumerate(env_steps_of(observations, infos, actions, rewards, extra_model_outputs)):
            self._stage_env_step(step, now).write()
        self._stage_env_step(final_flags(terminateds, truncateds), self.env_t).write()
        self._start_at(
            0 if env_t_started is None else integer(env_t_started, "env_t_started"),
            mapping(agent_t_started, "agent_t_started"),
            fields.lookback_of(len_lookback_buffer, self.env_t),
        )

    def _start_at(self, start: int, agent_starts: dict[Any, Any], lookback: int) -> None:
        """Make the constructor's first env steps lookback, and move the clocks to where the chunk starts."""
        tracks = self._tracks
        if lookback:
            tracks = {agent: track.part(lookback, self.env_t, lookback) for agent, track in tracks.items()}
        self._env_infos.times[:] = [time + start - lookback for time in self._env_infos.times]
        for agent, track in tracks.items():
            track.shift(start - lookback)
            steps = len(track.episode)
            track.episode.t_started = integer(agent_starts.get(agent, 0), f"agent_t_started[{agent!r}]")
            track.episode.t = track.episode.t_started + steps
        self._hold(tracks, start, start + self.env_t - lookback, lookback)

    def _hold(self, tracks: dict[Any, Track], start: int, stop: int, lookback: int) -> None:
        """Give a new object its env times and its tracks."""
        self.env_t_started = start
        self.env_t = stop
        self._lookback = lookback
        self._set_tracks(tracks)

    def _set_tracks(self, tracks: dict[Any, Track]) -> None:
        """Take these as all the episode's tracks. Its env times must be set."""
        self._tracks = tracks
        self._present = {agent: track for agent, track in tracks.items() if track.is_present_at(self.env_t)}
        self.agent_episodes = {agent: track.episode for agent, track in tracks.items() if track.arrived}

    # The agents and their fields.

    @property
    def is_reset(self) -> bool:
        """Whether any agent has observed."""
        return bool(self.agent_episodes) or any(self._departed.items())

    @property
    def is_finalized(self) -> bool:
        """Whether reads of many items give arrays, and not lists."""
        return self._finalized

    is_numpy = is_finalized

    @property
    def agent_ids(self) -> set[Any]:
        """The agents that have observed, those that are done included."""
        return set(self.agent_episodes)

    @property
    def agent_episode_ids(self) -> dict[Any, Any]:
        """The id of each agent's episode."""
        return {agent: episode.id_ for agent, episode in self.agent_episodes.items()}

    @property
    def agent_t_started(self) -> dict[Any, int]:
        """How many steps each agent had closed before this chunk."""
        return defaultdict(int, {agent: episode.t_started for agent, episode in self.agent_episodes.items()})

    @property
    def env_t_to_agent_t(self) -> dict[Any, InfiniteLookbackBuffer]:
        """For each agent and env step, its own step at which it observed then, or `SKIP_ENV_TS_TAG`. A copy."""
        result, times = {}, range(self.env_t_started - self._lookback, self.env_t + 1)
        for agent, episode in self.agent_episodes.items():
            first = episode.t_started - episode.actions.lookback
            steps = {time: first + position for position, time in enumerate(self._tracks[agent].seen)}
            result[agent] = InfiniteLookbackBuffer([steps.get(t, self.SKIP_ENV_TS_TAG) for t in times], self._lookback)
        return result

    def validate(self) -> None:
        """Raise an `EpisodeError` unless every agent's fields are in step."""
        self._for_each_track(Track.validate)

    def finalize(self) -> MultiAgentEpisode:
        """Finalize every agent's episode, and return this one. It can still grow."""
        by_track = self._for_each_track(lambda track: [buffer._plan_finalize() for buffer in track.episode._buffers()])
        commit(partial(self._write_finalized, [change for changes in by_track for change in changes]))
        return self

    to_numpy = finalize

    def module_for(self, agent_id: Any) -> Any:
        """The module (policy) of an agent: what the mapping function first said, or "default_policy"."""
        return self._agent_to_module_mapping.setdefault(agent_id, self._module_of(agent_id))

    def _write_finalized(self, changes: list[BufferChange]) -> None:
        """Make the checked changes of `finalize`. Safe to repeat after an interrupt."""
        for change in changes:
            change.write()
        self._finalized = True

    def _for_each_track(self, function: Callable[[Track], Any]) -> list[Any]:
        """The result of a function for each track. An error names the agent."""
        results = []
        for agent, track in self._tracks.items():
            try:
                results.append(function(track))
            except NAMED_ERRORS as error:
                raise naming(agent, error) from None
        return results

    def _module_of(self, agent: Any) -> Any:
        """The module of an agent, as `module_for` gives it, without remembering the answer."""
        if (departure := self._departed.get(agent)) is not None:
            return departure.module_id
        if agent in self._agent_to_module_mapping or self.agent_to_module_mapping_fn is None:
            return self._agent_to_module_mapping.get(agent, DEFAULT_MODULE)
        return self.agent_to_module_mapping_fn(agent, self)

    def _episode_id(self, agent: Any) -> Any:
        """The id of an agent's own episode."""
        return self._episode_ids.get(agent, f"{self.id_}/{agent!r}")

    def _is_agent_done(self, agent: Any) -> bool:
        """Whether the agent was done in this chunk or an earlier one."""
        track = self._tracks.get(agent)
        return self._departed.get(agent) is not None if track is None else track.ended is not None

    def _new_track(self, agent: Any) -> Track:
        """The track of an agent yet to observe, or a stand-in that takes the rewards of one that has departed."""
        own = SingleAgentEpisode(
            self._episode_id(agent),
            observation_space=space_of_agent(agent, self.observation_space),
            action_space=space_of_agent(agent, self.action_space),
            agent_id=agent,
            module_id=self._module_of(agent),
            multi_agent_episode_id=self.id_,
        )
        track = Track(own.finalize() if self._finalized else own)
        if (departure := self._departed.get(agent)) is not None:
            track.ended = departure.ended
            own.id_ = departure.episode_id
            own.t = own.t_started = departure.steps
            own.is_terminated = departure.terminated
            own.is_truncated = departure.truncated
        return track

    # Adding env steps.

    def add_env_reset(self, *, observations: Mapping[Any, Any], infos: Mapping[Any, Any] | None = None) -> None:
        """Store what `env.reset` returned."""
        self._check_can_reset(self.is_reset)
        step = EnvStep.checked(observations=observations, infos=infos)
        if not step.observations:
            raise EpisodeError(f"episode {self.id_}: expected a first observation for at least one agent, found none")
        commit(self._stage_env_step(step, self.env_t).write, partial(self._start_clock, time()))

    def add_env_step(
        self,
        observations: Mapping[Any, Any],
        actions: Mapping[Any, Any],
        rewards: Mapping[Any, Any],
        infos: Mapping[Any, Any] | None = None,
        *,
        terminateds: Mapping[Any, bool] | None = None,
        truncateds: Mapping[Any, bool] | None = None,
        extra_model_outputs: Mapping[Any, Any] | None = None,
    ) -> None:
        """Store the actions of one env step and what the env returned for them, each as a dict by agent."""
        if self.is_terminated or self.is_truncated or not (self.agent_episodes or self.is_reset):
            raise self._refused_step()
        step = EnvStep.checked(observations, actions, rewards, infos, terminateds, truncateds, extra_model_outputs)
        commit(self._stage_env_step(step, self.env_t + 1).write, self._note_time)

    def _stage_env_step(self, step: EnvStep, now: int) -> StagedEnvStep:
        """Check the env step that ends at `now`, for every agent that it concerns. Nobody sees a change yet."""
        tracks = self._tracks
        changes = {}
        unobserved = {}
        for agent in step.agents(self._present):
            track = tracks.get(agent)
            if track is None or not track.arrived:
                track = unobserved[agent] = track or self._new_track(agent)
            if step.ragged:
                track.episode._declare_ragged(step.ragged)
            try:
                changes[agent] = track.stage(agent, step, now)
            except NAMED_ERRORS as error:
                raise naming(agent, error) from None
        common = None
        if COMMON in step.infos and COMMON not in step.observations:
            common = EnvInfos([now], [fields.own_info(step.infos[COMMON])])
        return StagedEnvStep(self, step, now, changes, unobserved, common)

    def _note_time(self) -> None:
        self._last_step_time = time()

    def _note_changes(self, unobserved: dict[Any, Track]) -> None:
        """Keep the tracks of the agents that a step has made known, and let those that have left go from `_present`."""
        known = {
            agent: track
            for agent, track in unobserved.items()
            if track.is_known_at(self.env_t) and (track.waited or self._departed.get(agent) is None)
        }
        self._agent_to_module_mapping.update({agent: track.episode.module_id for agent, track in known.items()})
        self._admit(known)

    def _admit(self, changed: dict[Any, Track]) -> None:
        """Take in these tracks, which have changed and may be new. Safe to repeat after an interrupt."""
        observed = [agent for agent, track in changed.items() if track.arrived and agent not in self.agent_episodes]
        is_out_of_turn = any(agent in self._tracks for agent in observed)  # It was paid before it first observed.
        self._tracks.update(changed)
        if is_out_of_turn:
            return self._set_tracks(self._tracks)
        self.agent_episodes.update({agent: changed[agent].episode for agent in observed})
        present = self._present | changed
        self._present = {agent: track for agent, track in present.items() if track.is_present_at(self.env_t)}

    def _end_if_over(self, step: EnvStep) -> None:
        """Set the episode's flags from "__all__" or, once all its agents are done, from theirs."""
        if step.ends_all:
            self.is_terminated, self.is_truncated = step.ends_all
        elif not step.goes_on and self._tracks and all(track.ended is not None for track in self._present.values()):
            flags = [(track.episode.is_terminated, track.episode.is_truncated) for track in self._tracks.values()]
            flags += [(departure.terminated, departure.truncated) for _, departure in self._departed.items()]
            self.is_truncated = all(truncated for _, truncated in flags)
            self.is_terminated = not self.is_truncated or all(terminated for terminated, _ in flags)

    # Reading.

    @overload
    def get_observations(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        return_list: Literal[False] = False,
        **options: Unpack[OneHotOptions],
    ) -> ByAgent: ...
    @overload
    def get_observations(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        return_list: Literal[True],
        **options: Unpack[OneHotOptions],
    ) -> list[ByAgent]: ...
    @overload
    def get_observations(
        self, indices: Indices = None, agent_ids: Any = None, *, return_list: bool, **options: Unpack[OneHotOptions]
    ) -> ByAgent | list[ByAgent]: ...
    def get_observations(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        one_hot_discrete: bool = False,
        return_list: bool = False,
        copy: bool = True,
    ) -> Any:
        """Observations by agent. Env step 0 holds those of the reset."""
        query = Query(indices, env_steps, neg_index_as_lookback, fill, one_hot_discrete, return_list, copy)
        if type(indices) is int and agent_ids is None and fill is None and query == _LATEST:
            now = self.env_t  # Actors ask for this on every step.
            return {
                agent: track.episode.observations._store.newest()
                for agent, track in self._present.items()
                if track.seen and track.seen[-1] == now
            }
        return self._get(self._series(series.observations, agent_ids, query), 1, query)

    @overload
    def get_infos(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        return_list: Literal[False] = False,
        **options: Unpack[Options],
    ) -> ByAgent: ...
    @overload
    def get_infos(
        self, indices: Indices = None, agent_ids: Any = None, *, return_list: Literal[True], **options: Unpack[Options]
    ) -> list[ByAgent]: ...
    @overload
    def get_infos(
        self, indices: Indices = None, agent_ids: Any = None, *, return_list: bool, **options: Unpack[Options]
    ) -> ByAgent | list[ByAgent]: ...
    def get_infos(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        return_list: bool = False,
        copy: bool = True,
    ) -> Any:
        """Infos by agent, one for each observation. By env steps, those under "__common__" come with them."""
        query = Query(indices, env_steps, neg_index_as_lookback, fill, False, return_list, copy)
        by_agent = self._series(series.infos, agent_ids, query)
        is_asked = agent_ids is None or COMMON in agent_list(agent_ids, self._tracks)
        if self._env_infos.times and env_steps and is_asked:
            by_agent[COMMON] = Series(fields.infos_field(self._env_infos.infos, 0), self._env_infos.times)
        return self._get(by_agent, 1, query)

    @overload
    def get_actions(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        return_list: Literal[False] = False,
        **options: Unpack[OneHotOptions],
    ) -> ByAgent: ...
    @overload
    def get_actions(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        return_list: Literal[True],
        **options: Unpack[OneHotOptions],
    ) -> list[ByAgent]: ...
    @overload
    def get_actions(
        self, indices: Indices = None, agent_ids: Any = None, *, return_list: bool, **options: Unpack[OneHotOptions]
    ) -> ByAgent | list[ByAgent]: ...
    def get_actions(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        one_hot_discrete: bool = False,
        return_list: bool = False,
        copy: bool = True,
    ) -> Any:
        """Actions by agent, each at the env step of the observation that it answers. Open steps are included."""
        query = Query(indices, env_steps, neg_index_as_lookback, fill, one_hot_discrete, return_list, copy)
        return self._get(self._series(series.actions, agent_ids, query), 0, query)

    @overload
    def get_rewards(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        return_list: Literal[False] = False,
        **options: Unpack[Options],
    ) -> ByAgent: ...
    @overload
    def get_rewards(
        self, indices: Indices = None, agent_ids: Any = None, *, return_list: Literal[True], **options: Unpack[Options]
    ) -> list[ByAgent]: ...
    @overload
    def get_rewards(
        self, indices: Indices = None, agent_ids: Any = None, *, return_list: bool, **options: Unpack[Options]
    ) -> ByAgent | list[ByAgent]: ...
    def get_rewards(
        self,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        return_list: bool = False,
        copy: bool = True,
    ) -> Any:
        """The reward of each step, at the env step of its observation. An open step shows what it has earned so far."""
        query = Query(indices, env_steps, neg_index_as_lookback, fill, False, return_list, copy)
        return self._get(self._series(series.rewards, agent_ids, query), 0, query)

    @overload
    def get_extra_model_outputs(
        self,
        key: Any = None,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        return_list: Literal[False] = False,
        **options: Unpack[Options],
    ) -> ByAgent: ...
    @overload
    def get_extra_model_outputs(
        self,
        key: Any = None,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        return_list: Literal[True],
        **options: Unpack[Options],
    ) -> list[ByAgent]: ...
    @overload
    def get_extra_model_outputs(
        self,
        key: Any = None,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        return_list: bool,
        **options: Unpack[Options],
    ) -> ByAgent | list[ByAgent]: ...
    def get_extra_model_outputs(
        self,
        key: Any = None,
        indices: Indices = None,
        agent_ids: Any = None,
        *,
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        return_list: bool = False,
        copy: bool = True,
    ) -> Any:
        """The extra field `key` of the agents that have it; with no key, a dict of all of each agent's."""
        query = Query(indices, env_steps, neg_index_as_lookback, fill, False, return_list, copy)
        keys: dict[Any, Any] = {}
        for track in self._tracks.values():
            keys.update(track.episode.extra_model_outputs)
            keys.update(track.open.extras if track.open else {})

        def of(key: Any) -> Any:
            return self._get(self._series(partial(series.extra, key), agent_ids, query), 0, query)

        if key is not None:
            if key not in keys and any(track.acted for track in self._tracks.values()):
                raise KeyError(f"no agent of episode {self.id_} has the extra {key!r}, only {list(keys)}")
            return of(key)
        result = self._get({}, 0, query)
        for name in keys:
            found = of(name)
            for merged, by_agent in zip(result, found, strict=True) if return_list else [(result, found)]:
                for agent, value in by_agent.items():
                    merged.setdefault(agent, {})[name] = value
        return result

    def get_agents_to_act(self) -> set[Any]:
        """The agents that observed in the last env step and are not done."""
        return {agent for agent in self.get_agents_that_stepped() if self._tracks[agent].ended is None}

    def get_agents_that_stepped(self) -> set[Any]:
        """The agents that observed in the last env step."""
        return {agent for agent, track in self._present.items() if track.seen and track.seen[-1] == self.env_t}

    def get_terminateds(self) -> dict[Any, bool]:
        """Whether each agent, and under "__all__" the episode, is terminated."""
        return {agent: e.is_terminated for agent, e in self.agent_episodes.items()} | {"__all__": self.is_terminated}

    def get_truncateds(self) -> dict[Any, bool]:
        """Whether each agent, and under "__all__" the episode, is truncated."""
        return {agent: e.is_truncated for agent, e in self.agent_episodes.items()} | {"__all__": self.is_truncated}

    def get_return(self, include_hanging_rewards: bool = False) -> float | Any:
        """The sum of the rewards of all closed steps in this chunk and, if asked, of those that no step has taken."""
        tracks = self._tracks.values()
        hanging = [reward for track in tracks for reward in track.hanging()] if include_hanging_rewards else []
        return sum([*(track.episode.get_return() for track in tracks), *hanging], 0.0)

    def env_steps(self) -> int:
        """The number of env steps in this chunk."""
        return len(self)

    def agent_steps(self) -> int:
        """The number of closed steps in this chunk, over all agents."""
        return sum(map(len, self.agent_episodes.values()))

    def __len__(self) -> int:
        return self.env_t - self.env_t_started

    @overload
    def __getitem__(self, item: builtins.slice) -> MultiAgentEpisode: ...
    @overload
    def __getitem__(self, item: Hashable) -> SingleAgentEpisode: ...
    def __getitem__(self, item: Any) -> Any:
        if isinstance(item, builtins.slice):
            return self.slice(item)
        if is_integer(item):  # It might mean a step.
            raise TypeError(f"expected a slice of steps or an agent, found {shown(item)}; use agent_episodes[{item}]")
        if item not in self.agent_episodes:
            raise KeyError(f"episode {self.id_} has no agent {item!r}, only {list(self.agent_episodes)}")
        return self.agent_episodes[item]

    def keys(self) -> list[Any]:
        """The agents whose own episodes `episode[agent]` gives. Those with integer ids are only in `agent_episodes`."""
        return [agent for agent in self.agent_episodes if not is_integer(agent)]

    _ipython_key_completions_ = keys

    def __contains__(self, agent: object) -> bool:
        return agent in self.agent_episodes

    def _series(self, of: Callable[[Track], Series | None], agent_ids: Any, query: Query) -> dict[Any, Series]:
        """One field of each chosen agent. With a fill, that includes any that departed or has yet to join."""
        if agent_ids is not None:
            agents = agent_list(agent_ids, self._tracks)
        elif query.fill is not None:
            agents = list({**dict(self._departed.items()), **self.agent_episodes})
        else:
            agents = list(self._present if query.is_newest() else self.agent_episodes)
        found = {}
        for agent in agents:
            if agent in self.agent_episodes:
                found[agent] = of(self._tracks[agent])
            elif query.fill is not None and agent != COMMON:
                found[agent] = of(Track(self._blank_of(agent)))
        return {agent: own for agent, own in found.items() if own is not None}

    def _blank_of(self, agent: Any) -> SingleAgentEpisode:
        """An episode with no items, to shape an agent's fill. A new agent has its spaces, or the first's shapes."""
        departure = self._departed.get(agent)
        if departure is not None:
            blank = departure.blank.fork()
        else:
            first = next(iter(self.agent_episodes.values()), None)
            blank = SingleAgentEpisode() if first is None else first._blank()
            for name, given in (("observations", self.observation_space), ("actions", self.action_space)):
                if (space := space_of_agent(agent, given)) is not None:
                    setattr(blank, name, new_field(name, None, space, False))
        return blank.finalize() if self._finalized else blank

    def _get(self, by_agent: dict[Any, Series], more: int, query: Query) -> Any:
        """Read these series. `more` is 1 for the fields that have one more item than there are steps."""
        if not query.env_steps:
            return series.by_own_steps(by_agent, query)
        if not self.agent_episodes and not by_agent:
            return [] if query.return_list else {}
        times = range(self.env_t_started - self._lookback, self.env_t + more)
        return series.by_env_steps(by_agent, query, times, self._lookback)

    # Overwriting.

    def set_observations(
        self, *, new_data: Mapping[Any, Any], at_indices: Indices = None, neg_index_as_lookback: bool = False
    ) -> None:
        """Overwrite observations from a dict by agent. Indices count each agent's own closed steps, in every setter."""
        self._set(new_data, lambda e, data: e.observations._plan_set(data, at_indices, neg_index_as_lookback))

    def set_actions(
        self, *, new_data: Mapping[Any, Any], at_indices: Indices = None, neg_index_as_lookback: bool = False
    ) -> None:
        """Overwrite actions from a dict by agent."""
        self._set(new_data, lambda e, data: e.actions._plan_set(data, at_indices, neg_index_as_lookback))

    def set_rewards(
        self, *, new_data: Mapping[Any, Any], at_indices: Indices = None, neg_index_as_lookback: bool = False
    ) -> None:
        """Overwrite rewards from a dict by agent."""
        self._set(new_data, lambda e, data: e.rewards._plan_set(data, at_indices, neg_index_as_lookback))

    def set_extra_model_outputs(
        self, *, key: Any, new_data: Mapping[Any, Any], at_indices: Indices = None, neg_index_as_lookback: bool = False
    ) -> None:
        """Overwrite or add an extra field from a dict by agent."""
        self._set(new_data, lambda e, data: e._plan_set_extra(key, data, at_indices, neg_index_as_lookback))

    def _set(self, new_data: Any, plan: Callable[[SingleAgentEpisode, Any], BufferChange | NewExtra]) -> None:
        """Check the new data of every agent with `plan`, and then write it all."""
        changes = []
        for agent, data in mapping(new_data, "new_data").items():
            if agent not in self.agent_episodes:
                raise KeyError(f"episode {self.id_} has no agent {agent!r}, only {list(self.agent_episodes)}")
            try:
                changes.append(plan(self.agent_episodes[agent], data))
            except NAMED_ERRORS as error:
                raise naming(agent, error) from None
        commit(*[change.write for change in changes])

    # Chunks.

    def cut(self, len_lookback_buffer: int = 0) -> MultiAgentEpisode:
        """The chunk that goes on from here, with the open steps. Each agent keeps that many of its own steps.

        Agents that were done before the lookback begins are left out.
        """
        self._check_can_cut()
        return self._part(self.env_t, self.env_t, integer(len_lookback_buffer, "len_lookback_buffer"), False)

    def slice(self, slice_: builtins.slice, *, len_lookback_buffer: int | None = None) -> MultiAgentEpisode:
        """A copy of some env steps, with the agents' steps that close in them."""
        start, stop = step_bounds(slice_, len(self))
        lookback = self._lookback
        if len_lookback_buffer is not None:
            lookback = integer(len_lookback_buffer, "len_lookback_buffer")
        keep_flags = stop == len(self) and (start < stop or not len(self))
        return self._part(self.env_t_started + start, self.env_t_started + stop, lookback, keep_flags)

    def concat_episode(self, other: MultiAgentEpisode) -> None:
        """Add the chunk that follows this one, with its flags and its `custom_data`."""
        if not isinstance(other, MultiAgentEpisode):
            raise TypeError(f"expected a MultiAgentEpisode to join, found {shown(other)}")
        ending = self._plan_ending(other, self.env_t, other.env_t_started, len(other))
        common = other._env_infos.between(self.env_t, other.env_t)
        tracks = {}
        changes: list[Join | TrackChange] = []
        for agent, theirs in other._tracks.items():
            try:
                tracks[agent] = self._tracks.get(agent) or Track(self._blank_like(theirs.episode))
                changes += tracks[agent].plan_join(theirs, self.env_t if agent in self._tracks else -1)
            except NAMED_ERRORS as error:
                raise naming(agent, error) from None
        commit(ending.write, *[change.write for change in changes], partial(self._adopt, other, tracks, common))

    def _adopt(self, chunk: MultiAgentEpisode, tracks: dict[Any, Track], common: EnvInfos) -> None:
        """Take on the env time, agents and infos of a chunk that is joined. Safe to repeat after an interrupt."""
        self._env_infos.join(common)
        for mine, theirs in (
            (self._agent_to_module_mapping, chunk._agent_to_module_mapping),
            (self.observation_space, chunk.observation_space),
            (self.action_space, chunk.action_space),
        ):
            if isinstance(mine, dict) and isinstance(theirs, dict):
                mine.update({agent: value for agent, value in theirs.items() if agent not in mine})
        self.env_t = chunk.env_t
        self._admit(tracks)

    def _blank_like(self, other: SingleAgentEpisode) -> SingleAgentEpisode:
        """An empty episode for an agent that a joined chunk brings, with the ids that it has there."""
        attributes = {name: getattr(other, name) for name in AGENT_ATTRIBUTES}
        episode = SingleAgentEpisode(other.id_, t_started=other.t_started, **attributes)
        return episode.finalize() if self._finalized else episode

    def _part(self, start: int, stop: int, lookback: int, keep_flags: bool) -> MultiAgentEpisode:
        """The chunk between two env times, as `cut` and `slice` give it."""
        # A chunk of no env steps can still hold the steps that the end of the episode closed.
        after = start - 1 if keep_flags and start == stop else start
        known = self._lookback + start - self.env_t_started
        return self._between(after, start, stop, lookback, min(lookback, known), keep_flags)

    def _end(self, lookback: int) -> MultiAgentEpisode:
        """A chunk of no steps at the end, with the flags and that many of each agent's own steps as lookback."""
        return self._between(self.env_t, self.env_t, self.env_t, lookback, 0, True)

    def _between(
        self, after: int, start: int, stop: int, own_lookback: int, env_lookback: int, keep_flags: bool
    ) -> MultiAgentEpisode:
        """The chunk from `start` to `stop`, with the agents' steps that close `after` that time."""
        tracks, departures = {}, {}
        for agent, track in self._tracks.items():
            if (departure := track.departure(start - env_lookback, stop)) is not None:
                departures[agent] = departure
            elif track.is_known_at(stop):
                tracks[agent] = track.part(after, stop, own_lookback)
        result = self._sibling(tracks, start, stop, env_lookback, keep_flags)
        result._departed = self._departed.with_more(departures)
        for agent in departures:
            result._agent_to_module_mapping.pop(agent, None)
        return result

    def _is_all_lookback(self) -> bool:
        return not len(self) and self._lookback > self.env_t_started

    def _sibling(
        self, tracks: dict[Any, Track], start: int, stop: int, lookback: int, keep_flags: bool
    ) -> MultiAgentEpisode:
        """Another chunk of the same episode."""
        result = object.__new__(type(self))
        custom_data = copy_value(self.custom_data)
        result._begin(self.id_, keep_flags and self.is_terminated, keep_flags and self.is_truncated, custom_data)
        result.observation_space = copied_spaces(self.observation_space)
        result.action_space = copied_spaces(self.action_space)
        result.agent_to_module_mapping_fn = self.agent_to_module_mapping_fn
        result._finalized = self._finalized
        result._agent_to_module_mapping = dict(self._agent_to_module_mapping)
        result._departed = self._departed
        result._env_infos = self._env_infos.between(start - lookback, stop)
        result._episode_ids = self._episode_ids
        result._hold(tracks, start, stop, lookback)
        return result

    # Copies, comparison and state.

    def fork(self) -> MultiAgentEpisode:
        """An independent copy of the episode, with the same id."""
        return self._fork_with_attributes()

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Become an equal of the episode that gave `state`. A state holds no mapping function, so this one's stays."""
        other = self.from_state(state)
        other.agent_to_module_mapping_fn = self.agent_to_module_mapping_fn
        self._become(other)

    def __hash__(self) -> int:
        return hash(self.id_)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, MultiAgentEpisode):
            return NotImplemented
        names = ("env_t_started", "env_t", "_lookback", "_finalized", "observation_space", "action_space")
        if not self._same_life(other) or any(getattr(self, name) != getattr(other, name) for name in names):
            return False
        if not equal(self._env_infos, other._env_infos):
            return False
        origin, theirs = self.env_t_started - self._lookback, other._tracks
        return self._tracks.keys() == theirs.keys() and all(
            t.equals(theirs[a], origin) for a, t in self._tracks.items()
        )

    def _fork(self, share: bool) -> MultiAgentEpisode:
        tracks = {agent: track.fork(share) for agent, track in self._tracks.items()}
        result = self._sibling(tracks, self.env_t_started, self.env_t, self._lookback, True)
        result._start_time = self._start_time
        result._last_step_time = self._last_step_time
        return result

    def _rename(self, id_: Any) -> None:
        """Give a new copy its own id, and its agents' episodes theirs."""
        self.id_ = id_
        self._episode_ids = {}
        departed = self._departed.items()
        self._departed = Departed((a, facts._replace(episode_id=self._episode_id(a))) for a, facts in departed)
        for agent, track in self._tracks.items():
            track.episode.id_ = self._episode_id(agent)
            track.episode.multi_agent_episode_id = id_

    def _pickled_attributes(self) -> dict[str, Any]:
        attributes = super()._pickled_attributes()
        try:
            pickle.dumps(self.agent_to_module_mapping_fn)
        except (pickle.PicklingError, AttributeError, TypeError):
            return attributes  # A lambda stays behind; its results are in the state.
        return attributes | {"agent_to_module_mapping_fn": self.agent_to_module_mapping_fn}

    def _check_state(self) -> None:
        super()._check_state()
        integer(self.env_t, "env_t", integer(self.env_t_started, "env_t_started"))
        checked_spaces(self.observation_space)
        checked_spaces(self.action_space)
        self._for_each_track(lambda track: track.episode._check_state())
        self.validate()

    def _state(self, copy: bool) -> dict[str, Any]:
        if_any = {"departed": self._departed.state(copy), "common_infos": self._env_infos.state()}
        return {
            **{key: value for key, value in if_any.items() if value},
            **self._life_state(),
            "env_t_started": self.env_t_started,
            "env_t": self.env_t,
            "lookback": self._lookback,
            "finalized": self._finalized,
            "observation_space": spaces_to_state(self.observation_space, copy),
            "action_space": spaces_to_state(self.action_space, copy),
            "module_ids": dict(self._agent_to_module_mapping),
            "episode_ids": dict(self._episode_ids),
            "agents": {agent: track.state(copy) for agent, track in self._tracks.items()},
        }

    def _restore(self, state: Mapping[str, Any], copy: bool) -> None:
        self._restore_life(state, copy)
        self.observation_space = spaces_from_state(state["observation_space"])
        self.action_space = spaces_from_state(state["action_space"])
        self.agent_to_module_mapping_fn = None
        self._finalized = flag(state["finalized"], "finalized")
        self._agent_to_module_mapping = dict(state["module_ids"])
        self._departed = Departed.restored(state.get("departed"))
        self._env_infos = EnvInfos.restored(state.get("common_infos", {}))
        self._episode_ids = dict(state["episode_ids"])
        tracks = {agent: Track.restored(part, copy) for agent, part in state["agents"].items()}
        start = integer(state["env_t_started"], "env_t_started")
        self._hold(tracks, start, integer(state["env_t"], "env_t", start), integer(state["lookback"], "lookback"))
        self.validate()

    @classmethod
    def _from_rllib(cls, state: Mapping[str, Any]) -> MultiAgentEpisode | None:
        if "_hanging_actions_end" not in state:
            return None
        return converted(lambda: cls._from_rllib_episode(multi_agent_stand_in(state)))

    @staticmethod
    def _from_rllib_episode(x: Any) -> MultiAgentEpisode:
        """An episode with a copy of the data of RLlib's, or of a stand-in for one."""
        result = MultiAgentEpisode(
            x.id_,
            observation_space=x.observation_space,
            action_space=x.action_space,
            agent_module_ids=x._agent_to_module_mapping,
            agent_to_module_mapping_fn=x.agent_to_module_mapping_fn,
        )
        result.is_terminated, result.is_truncated = bool(x.is_terminated), bool(x.is_truncated)
        result.custom_data = copy_value(x.custom_data)
        lookback = max((steps.lookback for steps in x.env_t_to_agent_t.values()), default=0)
        result._hold(tracks_from(x, lookback, result._new_track), x.env_t_started, x.env_t, lookback)
        if any(episode.is_finalized for episode in result.agent_episodes.values()):
            result.finalize()
        result.validate()
        return result

    # Display.

    def __repr__(self) -> str:
        steps = reprlib.repr({agent: len(episode) for agent, episode in self.agent_episodes.items()})
        return printable(
            f"MultiAgentEpisode(len={len(self)}, return={shown_return(self.get_return)}, "
            f"lookback={self._lookback}, t={self.env_t_started}..{self.env_t}, "
            f"{self._status()}, {'finalized' if self._finalized else 'list'}, agents={len(self.agent_episodes)}, "
            f"steps={steps}, open={sum(t.open is not None for t in self._tracks.values())}, id={self._short_id()})"
        )

    def _cameras(self) -> list[Camera]:
        return [
            Camera(f"{agent}: {camera.name}", np.array(self._tracks[agent].seen[own.actions.lookback :]), camera.read)
            for agent, own in self.agent_episodes.items()
            for camera in own._cameras()
        ]

    def _view(self, everything: bool) -> Table:
        """A table with a row for each observation of each agent, by env step."""
        tracks = self._tracks
        extras = list({key: None for track in tracks.values() for key in track.episode.extra_model_outputs})
        table = Table(["env_t", "agent", "obs", "action", "reward", *map(str, extras), "info"], [])
        places = [
            (position >= track.episode.actions.lookback, time, order, position, agent)
            for order, (agent, track) in enumerate(tracks.items())
            for position, time in enumerate(track.seen)
        ]
        places.sort(key=lambda place: place[:3])
        not_finite = {(agent, at) for agent, track in tracks.items() for at in track.episode._not_finite().values()}
        also = [index for index, (*_, position, agent) in enumerate(places) if (agent, position) in not_finite]
        for index in shown_positions(sum(not place[0] for place in places), len(places), everything, also):
            if index is None:
                table.add_gap()
                continue
            is_own, time, _, position, agent = places[index]
            track = tracks[agent]
            cells = track.episode._cells_at(position, extras)
            if track.open is not None and position == len(track.seen) - 1:
                cells[1:3] = f"{cell(track.open.action)} (open)", f"{cell(track.hanging_total())} so far"
            table.rows.append(Row([str(time), shortened(str(agent), _MOST_AGENT_CHARACTERS), *cells], not is_own))
        return table


@dataclass(slots=True)
class StagedEnvStep:
    """A checked env step, which the episode does not show until `write`.

    It holds until the episode changes, or stages another env step.

    Attributes:
        step: The env step as the caller gave it.
        now: The episode's `env_t` after it.
        changes: For each agent that it concerns, the step that it closes, or else what it changes.
        unobserved: The tracks of the agents that had yet to observe. The step may bring them into `agent_episodes`.
        common: Its info under "__common__", if it has one.
    """

    episode: MultiAgentEpisode
    step: EnvStep
    now: int
    changes: dict[Any, ClosedStep | TrackChange]
    unobserved: dict[Any, Track]
    common: EnvInfos | None

    def write(self) -> None:
        """Add the env step to the episode. Safe to repeat after an interrupt."""
        episode = self.episode
        for change in self.changes.values():
            change.write()
        if self.common is not None:
            episode._env_infos.join(self.common)
        episode.env_t = self.now
        has_ends = self.step.ends or self.step.ends_all
        if self.unobserved or has_ends:
            episode._note_changes(self.unobserved)
        if has_ends:
            episode._end_if_over(self.step)
