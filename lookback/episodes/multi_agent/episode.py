"""`MultiAgentEpisode`: a track per agent, on one clock of env steps."""

from __future__ import annotations

import builtins
import pickle
import reprlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from time import time
from typing import Any, ClassVar

from lookback.arguments import flag, integer, shown
from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.buffers.indexing import step_bounds
from lookback.display.rows import multi_table
from lookback.display.tables import Table
from lookback.episodes import fields
from lookback.episodes.lifecycle import mapping, new_id
from lookback.episodes.multi_agent import agent_spaces
from lookback.episodes.multi_agent.access import NAMED_ERRORS, AgentAccess, naming
from lookback.episodes.multi_agent.env_step import EnvStep, env_steps_of, final_flags
from lookback.episodes.multi_agent.track import Commit, Track
from lookback.episodes.single import SingleAgentEpisode
from lookback.errors import EpisodeError
from lookback.items.values import copy_value

DEFAULT_MODULE = "default_policy"


class MultiAgentEpisode(AgentAccess):
    """An episode of agents that act together or in turns, join late and leave early.

    An agent's step opens with its action, and closes at its next observation or when it is done. Every reward in
    between belongs to that step. `agent_episodes` holds the closed steps, as a `SingleAgentEpisode` per agent.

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
        "_episode_ids",
        "_finalized",
        "_modules",
        "action_space",
        "agent_to_module_mapping_fn",
        "observation_space",
    )

    SKIP_ENV_TS_TAG: ClassVar[str] = "S"

    observation_space: Any
    action_space: Any
    agent_to_module_mapping_fn: Callable[[Any, MultiAgentEpisode], Any] | None
    _episode_ids: dict[Any, Any]
    _modules: dict[Any, Any]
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
        len_lookback_buffer: int | str = "auto",
        agent_episode_ids: Mapping[Any, Any] | None = None,
        agent_module_ids: Mapping[Any, Any] | None = None,
        agent_to_module_mapping_fn: Callable[[Any, MultiAgentEpisode], Any] | None = None,
    ) -> None:
        self._begin(new_id() if id_ is None else id_, False, False, {})
        self.observation_space = agent_spaces.checked(observation_space)
        self.action_space = agent_spaces.checked(action_space)
        self.agent_to_module_mapping_fn = agent_to_module_mapping_fn
        self._modules = dict(mapping(agent_module_ids, "agent_module_ids"))
        self._episode_ids = dict(mapping(agent_episode_ids, "agent_episode_ids"))
        self._finalized = False
        self._hold({}, 0, 0, 0)
        for index, step in enumerate(env_steps_of(observations, infos, actions, rewards, extra_model_outputs)):
            self._apply(step, index)
        self._apply(final_flags(terminateds, truncateds), self.env_t)
        lookback = fields.lookback_of(len_lookback_buffer, self.env_t)
        start = 0 if env_t_started is None else integer(env_t_started, "env_t_started")
        tracks = self._tracks_between(lookback, self.env_t, lookback) if lookback else self._tracks
        for agent, track in tracks.items():
            track.shift(start - lookback)
            steps, first = len(track.episode), mapping(agent_t_started, "agent_t_started").get(agent, 0)
            track.episode.t_started = integer(first, f"agent_t_started[{agent!r}]")
            track.episode.t = track.episode.t_started + steps
        self._hold(tracks, start, start + self.env_t - lookback, lookback)

    @property
    def is_reset(self) -> bool:
        """Whether any agent has observed."""
        return bool(self.agent_episodes)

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

    def add_env_reset(self, *, observations: Mapping[Any, Any], infos: Mapping[Any, Any] | None = None) -> None:
        """Store what `env.reset` returned."""
        self._check_can_reset(self.is_reset)
        step = EnvStep.checked(observations, None, None, infos, None, None, None)
        if not step.observations:
            raise EpisodeError(f"episode {self.id_}: expected a first observation for at least one agent, found none")
        self._apply(step, self.env_t)
        self._start_time = time()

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
        if self.is_terminated or self.is_truncated or not self.agent_episodes:
            raise self._refuse_step()
        step = EnvStep.checked(observations, actions, rewards, infos, terminateds, truncateds, extra_model_outputs)
        self._apply(step, self.env_t + 1)
        self._last_step_time = time()

    def validate(self) -> None:
        """Raise an `EpisodeError` unless every agent's fields are in step."""
        for agent, track in self._tracks.items():
            try:
                track.validate()
            except NAMED_ERRORS as error:
                raise naming(agent, error) from None

    def finalize(self) -> MultiAgentEpisode:
        """Finalize every agent's episode, and return this one. It can still grow."""
        for agent, track in self._tracks.items():
            try:
                for buffer in track.episode._buffers():
                    buffer._as_finalized()
            except NAMED_ERRORS as error:
                raise naming(agent, error) from None
        for track in self._tracks.values():
            track.episode.finalize()
        self._finalized = True
        return self

    to_numpy = finalize

    def cut(self, len_lookback_buffer: int = 0) -> MultiAgentEpisode:
        """The chunk that goes on from here, with the open steps. Each agent keeps that many of its own steps."""
        self._check_can_cut()
        return self._part(self.env_t, self.env_t, integer(len_lookback_buffer, "len_lookback_buffer"), False)

    def slice(self, slice_: builtins.slice, *, len_lookback_buffer: int | None = None) -> MultiAgentEpisode:
        """A copy of some env steps, with the agents' steps that close in them."""
        start, stop = step_bounds(slice_, len(self))
        lookback = (
            self._lookback if len_lookback_buffer is None else integer(len_lookback_buffer, "len_lookback_buffer")
        )
        keep_flags = stop == len(self) and (start < stop or not len(self))
        return self._part(self.env_t_started + start, self.env_t_started + stop, lookback, keep_flags)

    def concat_episode(self, other: MultiAgentEpisode) -> None:
        """Add the chunk that follows this one, with its flags and its `custom_data`."""
        if not isinstance(other, MultiAgentEpisode):
            raise TypeError(f"expected a MultiAgentEpisode to join, found {shown(other)}")
        self._check_follows(other, self.env_t, other.env_t_started, len(other))
        tracks, commits, custom_data = dict(self._tracks), [], copy_value(other.custom_data)
        for agent, theirs in other._tracks.items():
            try:
                if agent not in tracks:
                    tracks[agent] = Track(self._blank_like(theirs.episode))
                commits.append(tracks[agent].stage_join(theirs, self.env_t if agent in self._tracks else -1))
            except NAMED_ERRORS as error:
                raise naming(agent, error) from None
        for commit in commits:
            commit()
        self._join(other, custom_data)
        self._modules = other._modules | self._modules
        for mine, theirs in (
            (self.observation_space, other.observation_space),
            (self.action_space, other.action_space),
        ):
            if isinstance(mine, dict) and isinstance(theirs, dict):
                mine.update(theirs | mine)
        self._hold(tracks, self.env_t_started, other.env_t, self._lookback)

    def fork(self) -> MultiAgentEpisode:
        """An independent equal, with the same id."""
        tracks = {agent: track.fork() for agent, track in self._tracks.items()}
        result = self._sibling(tracks, self.env_t_started, self.env_t, self._lookback, True)
        result._start_time, result._last_step_time = self._start_time, self._last_step_time
        return result

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Become an equal of the episode that gave `state`. A state holds no mapping function, so this one's stays."""
        function = self.agent_to_module_mapping_fn
        super().set_state(state)
        self.agent_to_module_mapping_fn = function

    def module_for(self, agent_id: Any) -> Any:
        """The module (policy) of an agent: what the mapping function first said, or "default_policy"."""
        return self._modules.setdefault(agent_id, self._module_of(agent_id))

    def get_agents_to_act(self) -> set[Any]:
        """The agents that observed in the last env step and are not done."""
        return {agent for agent in self.get_agents_that_stepped() if self._tracks[agent].ended is None}

    def get_agents_that_stepped(self) -> set[Any]:
        """The agents that observed in the last env step."""
        return {agent for agent, track in self._tracks.items() if track.seen and track.seen[-1] == self.env_t}

    def get_terminateds(self) -> dict[Any, bool]:
        """Whether each agent, and under "__all__" the episode, is terminated."""
        return {agent: e.is_terminated for agent, e in self.agent_episodes.items()} | {"__all__": self.is_terminated}

    def get_truncateds(self) -> dict[Any, bool]:
        """Whether each agent, and under "__all__" the episode, is truncated."""
        return {agent: e.is_truncated for agent, e in self.agent_episodes.items()} | {"__all__": self.is_truncated}

    def get_return(self, include_hanging_rewards: bool = False) -> Any:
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

    def __getitem__(self, item: builtins.slice) -> MultiAgentEpisode:
        return self.slice(item)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, MultiAgentEpisode):
            return NotImplemented
        names = ("env_t_started", "env_t", "_lookback", "_finalized", "observation_space", "action_space")
        if not self._same_life(other) or any(getattr(self, name) != getattr(other, name) for name in names):
            return False
        origin, theirs = self.env_t_started - self._lookback, other._tracks
        return self._tracks.keys() == theirs.keys() and all(
            t.equals(theirs[a], origin) for a, t in self._tracks.items()
        )

    def __repr__(self) -> str:
        steps = reprlib.repr({agent: len(episode) for agent, episode in self.agent_episodes.items()})
        return (
            f"MultiAgentEpisode(len={len(self)}, lookback={self._lookback}, t={self.env_t_started}..{self.env_t}, "
            f"{self._status()}, {'finalized' if self._finalized else 'list'}, agents={len(self.agent_episodes)}, "
            f"steps={steps}, open={sum(t.open is not None for t in self._tracks.values())}, id={str(self.id_)[:8]})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        function, arguments, attributes = super().__reduce__()
        try:
            pickle.dumps(self.agent_to_module_mapping_fn)
        except (pickle.PicklingError, AttributeError, TypeError):
            return function, arguments, attributes  # A lambda stays behind; its results are in the state.
        return function, arguments, (attributes, {"agent_to_module_mapping_fn": self.agent_to_module_mapping_fn})

    def _table(self, everything: bool) -> Table:
        return multi_table(self._tracks, everything)

    def _stage(self, step: EnvStep, now: int) -> tuple[list[Commit], dict[Any, Track]]:
        """Check the env step that ends at `now` for every agent. Gives the writes, and the tracks of new agents."""
        commits, newcomers = [], {}
        for agent in step.agents(self._tracks):
            track = self._tracks.get(agent)
            if track is None:
                track = newcomers[agent] = Track(self._new_agent(agent))
            try:
                commits.append(track.stage(agent, step, now))
            except NAMED_ERRORS as error:
                raise naming(agent, error) from None
        return commits, newcomers

    def _apply(self, step: EnvStep, now: int) -> None:
        commits, newcomers = self._stage(step, now)
        tracks, ends, ends_all = self._tracks, step.ends, step.ends_all
        for commit in commits:
            commit()
        self.env_t = now
        if newcomers or len(tracks) != len(self.agent_episodes):
            newcomers = {agent: track for agent, track in newcomers.items() if track.is_known_at(now)}
            self._modules.update({agent: track.episode.module_id for agent, track in newcomers.items()})
            self._hold(tracks | newcomers, self.env_t_started, now, self._lookback)
        if ends_all:
            self.is_terminated, self.is_truncated = ends_all
        elif ends and not step.goes_on and self._tracks and all(t.ended is not None for t in self._tracks.values()):
            self.is_truncated = all(track.episode.is_truncated for track in self._tracks.values())
            self.is_terminated = not self.is_truncated or all(t.episode.is_terminated for t in self._tracks.values())

    def _rename(self, id_: Any) -> None:
        self.id_, self._episode_ids = id_, {}
        for agent, track in self._tracks.items():
            track.episode.id_, track.episode.multi_agent_episode_id = self._episode_id(agent), id_

    def _episode_id(self, agent: Any) -> Any:
        return self._episode_ids.get(agent, f"{self.id_}/{agent!r}")

    def _module_of(self, agent: Any) -> Any:
        if agent in self._modules or self.agent_to_module_mapping_fn is None:
            return self._modules.get(agent, DEFAULT_MODULE)
        return self.agent_to_module_mapping_fn(agent, self)

    def _new_agent(self, agent: Any) -> SingleAgentEpisode:
        episode = SingleAgentEpisode(
            self._episode_id(agent),
            observation_space=agent_spaces.of_agent(agent, self.observation_space),
            action_space=agent_spaces.of_agent(agent, self.action_space),
            agent_id=agent,
            module_id=self._module_of(agent),
            multi_agent_episode_id=self.id_,
        )
        return episode.finalize() if self._finalized else episode

    def _blank_like(self, other: SingleAgentEpisode) -> SingleAgentEpisode:
        labels = {name: getattr(other, name) for name in ("agent_id", "module_id", "multi_agent_episode_id")}
        episode = SingleAgentEpisode(other.id_, t_started=other.t_started, **labels)
        return episode.finalize() if self._finalized else episode

    def _tracks_between(self, start: int, stop: int, lookback: int) -> dict[Any, Track]:
        return {a: track.part(start, stop, lookback) for a, track in self._tracks.items() if track.is_known_at(stop)}

    def _part(self, start: int, stop: int, lookback: int, keep_flags: bool) -> MultiAgentEpisode:
        # A chunk of no env steps can still hold the steps that the end of the episode closed.
        tracks = self._tracks_between(start - (keep_flags and start == stop), stop, lookback)
        return self._sibling(
            tracks, start, stop, min(lookback, self._lookback + start - self.env_t_started), keep_flags
        )

    def _sibling(
        self, tracks: dict[Any, Track], start: int, stop: int, lookback: int, flags: bool
    ) -> MultiAgentEpisode:
        result = object.__new__(type(self))
        result._begin(self.id_, flags and self.is_terminated, flags and self.is_truncated, copy_value(self.custom_data))
        result.observation_space = agent_spaces.copied(self.observation_space)
        result.action_space = agent_spaces.copied(self.action_space)
        result.agent_to_module_mapping_fn, result._finalized = self.agent_to_module_mapping_fn, self._finalized
        result._modules, result._episode_ids = dict(self._modules), self._episode_ids
        result._hold(tracks, start, stop, lookback)
        return result

    def _hold(self, tracks: dict[Any, Track], start: int, stop: int, lookback: int) -> None:
        self._tracks, self.env_t_started, self.env_t, self._lookback = tracks, start, stop, lookback
        self.agent_episodes = {agent: track.episode for agent, track in tracks.items() if track.arrived}

    def _state(self, copy: bool) -> dict[str, Any]:
        return {
            **self._life_state(),
            "env_t_started": self.env_t_started,
            "env_t": self.env_t,
            "lookback": self._lookback,
            "finalized": self._finalized,
            "observation_space": agent_spaces.to_state(self.observation_space, copy),
            "action_space": agent_spaces.to_state(self.action_space, copy),
            "module_ids": dict(self._modules),
            "episode_ids": dict(self._episode_ids),
            "agents": {agent: track.state(copy) for agent, track in self._tracks.items()},
        }

    def _restore(self, state: Mapping[str, Any], copy: bool) -> None:
        self._restore_life(state, copy)
        self.observation_space = agent_spaces.from_state(state["observation_space"])
        self.action_space = agent_spaces.from_state(state["action_space"])
        self.agent_to_module_mapping_fn, self._finalized = None, flag(state["finalized"], "finalized")
        self._modules, self._episode_ids = dict(state["module_ids"]), dict(state["episode_ids"])
        tracks = {agent: Track.restored(part, copy) for agent, part in state["agents"].items()}
        start = integer(state["env_t_started"], "env_t_started")
        self._hold(tracks, start, integer(state["env_t"], "env_t", start), integer(state["lookback"], "lookback"))
        self.validate()
