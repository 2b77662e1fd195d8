"""`MultiAgentEpisode`: a track per agent, on one clock of env steps."""

from __future__ import annotations

import builtins
import pickle
import reprlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, Literal, overload

from lookback.arguments import flag, integer, is_integer, mapping, shown
from lookback.buffers.buffer import InfiniteLookbackBuffer, prepare_finalize
from lookback.buffers.indexing import step_bounds
from lookback.commits import Write, assigning, commit
from lookback.episodes import fields
from lookback.episodes.access import buffers_of
from lookback.episodes.lifecycle import begin, new_id, prepare_life_join, set_clock, shown_return, status_of
from lookback.episodes.multi_agent import agent_spaces
from lookback.episodes.multi_agent.access import admit, hold_tracks, set_env_times
from lookback.episodes.multi_agent.agent_ids import NAMED_ERRORS, naming
from lookback.episodes.multi_agent.appending import AgentAppending, prepare_env_step
from lookback.episodes.multi_agent.common import CommonInfos
from lookback.episodes.multi_agent.departed import Departed
from lookback.episodes.multi_agent.env_step import env_steps_of, final_flags
from lookback.episodes.multi_agent.track import Track
from lookback.episodes.single import LABELS, SingleAgentEpisode
from lookback.items.values import copy_value, equal
from lookback.states import check_state
from lookback.text import printable


class MultiAgentEpisode(AgentAppending):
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

    __slots__ = ()

    SKIP_ENV_TS_TAG: ClassVar[str] = "S"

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
        begin(self, new_id() if id_ is None else id_, False, False, {})
        self.observation_space = agent_spaces.checked(observation_space)
        self.action_space = agent_spaces.checked(action_space)
        self.agent_to_module_mapping_fn = agent_to_module_mapping_fn
        self._departed = Departed()
        self._common = CommonInfos([], [])
        self._agent_to_module_mapping = dict(mapping(agent_module_ids, "agent_module_ids"))
        self._episode_ids = dict(mapping(agent_episode_ids, "agent_episode_ids"))
        self._finalized = False
        self._hold({}, 0, 0, 0)
        for now, step in enumerate(env_steps_of(observations, infos, actions, rewards, extra_model_outputs)):
            commit(prepare_env_step(self, step, now))
        commit(prepare_env_step(self, final_flags(terminateds, truncateds), self.env_t))
        self._start_at(
            0 if env_t_started is None else integer(env_t_started, "env_t_started"),
            mapping(agent_t_started, "agent_t_started"),
            fields.lookback_of(len_lookback_buffer, self.env_t),
        )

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
        by_track = self._for_each_track(lambda track: list(map(prepare_finalize, buffers_of(track.episode))))
        commit(*[write for writes in by_track for write in writes], assigning(self, _finalized=True))
        return self

    to_numpy = finalize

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
        writes = [prepare_life_join(self, other, self.env_t, other.env_t_started, len(other))]
        writes.append(self._common.prepare_join(other._common.between(self.env_t, other.env_t)))
        tracks = {}
        for agent, theirs in other._tracks.items():
            try:
                tracks[agent] = self._tracks.get(agent) or Track(self._blank_like(theirs.episode))
                writes.append(tracks[agent].prepare_join(theirs, self.env_t if agent in self._tracks else -1))
            except NAMED_ERRORS as error:
                raise naming(agent, error) from None
        commit(*writes, self._prepare_adoption(other, tracks))

    def fork(self) -> MultiAgentEpisode:
        """An independent equal, with the same id."""
        return self._fork_with_attributes()

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Become an equal of the episode that gave `state`. A state holds no mapping function, so this one's stays."""
        other = self.from_state(state)
        other.agent_to_module_mapping_fn = self.agent_to_module_mapping_fn
        self._become(other)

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

    def __contains__(self, agent: object) -> bool:
        return agent in self.agent_episodes

    def __hash__(self) -> int:
        return hash(self.id_)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, MultiAgentEpisode):
            return NotImplemented
        names = ("env_t_started", "env_t", "_lookback", "_finalized", "observation_space", "action_space")
        if not self._same_life(other) or any(getattr(self, name) != getattr(other, name) for name in names):
            return False
        if not equal(self._common, other._common):
            return False
        origin, theirs = self.env_t_started - self._lookback, other._tracks
        return self._tracks.keys() == theirs.keys() and all(
            t.equals(theirs[a], origin) for a, t in self._tracks.items()
        )

    def __repr__(self) -> str:
        steps = reprlib.repr({agent: len(episode) for agent, episode in self.agent_episodes.items()})
        return printable(
            f"MultiAgentEpisode(len={len(self)}, return={shown_return(self.get_return)}, "
            f"lookback={self._lookback}, t={self.env_t_started}..{self.env_t}, "
            f"{status_of(self)}, {'finalized' if self._finalized else 'list'}, agents={len(self.agent_episodes)}, "
            f"steps={steps}, open={sum(t.open is not None for t in self._tracks.values())}, id={str(self.id_)[:8]})"
        )

    @classmethod
    def _from_rllib(cls, state: Mapping[str, Any]) -> MultiAgentEpisode | None:
        if "_hanging_actions_end" not in state:
            return None
        from lookback.interop._rllib_states import multi_of

        return multi_of(state)

    def _pickled_attributes(self) -> dict[str, Any]:
        attributes = super()._pickled_attributes()
        try:
            pickle.dumps(self.agent_to_module_mapping_fn)
        except (pickle.PicklingError, AttributeError, TypeError):
            return attributes  # A lambda stays behind; its results are in the state.
        return attributes | {"agent_to_module_mapping_fn": self.agent_to_module_mapping_fn}

    def _fork(self, share: bool) -> MultiAgentEpisode:
        tracks = {agent: track.fork(share) for agent, track in self._tracks.items()}
        result = self._sibling(tracks, self.env_t_started, self.env_t, self._lookback, True)
        set_clock(result, self._start_time, self._last_step_time)
        return result

    def _for_each_track(self, function: Callable[[Track], Any]) -> list[Any]:
        results = []
        for agent, track in self._tracks.items():
            try:
                results.append(function(track))
            except NAMED_ERRORS as error:
                raise naming(agent, error) from None
        return results

    def _start_at(self, start: int, agent_starts: dict[Any, Any], lookback: int) -> None:
        """Make the constructor's first env steps lookback, and move the clocks to where the chunk starts."""
        tracks = self._tracks
        if lookback:
            tracks = {agent: track.part(lookback, self.env_t, lookback) for agent, track in tracks.items()}
        self._common.times[:] = [time + start - lookback for time in self._common.times]
        for agent, track in tracks.items():
            track.shift(start - lookback)
            steps = len(track.episode)
            track.episode.t_started = integer(agent_starts.get(agent, 0), f"agent_t_started[{agent!r}]")
            track.episode.t = track.episode.t_started + steps
        self._hold(tracks, start, start + self.env_t - lookback, lookback)

    def _prepare_adoption(self, other: MultiAgentEpisode, tracks: dict[Any, Track]) -> Write:
        """Take on what a chunk that is joined knows of its agents."""
        names = ("_agent_to_module_mapping", "observation_space", "action_space")
        pairs = [(getattr(self, name), getattr(other, name)) for name in names]
        stop = other.env_t

        def write() -> None:
            for mine, theirs in pairs:
                if isinstance(mine, dict) and isinstance(theirs, dict):
                    mine.update({agent: value for agent, value in theirs.items() if agent not in mine})
            self.env_t = stop
            admit(self, tracks)

        return write

    def _blank_like(self, other: SingleAgentEpisode) -> SingleAgentEpisode:
        labels = {name: getattr(other, name) for name in LABELS}
        episode = SingleAgentEpisode(other.id_, t_started=other.t_started, **labels)
        return episode.finalize() if self._finalized else episode

    def _part(self, start: int, stop: int, lookback: int, keep_flags: bool) -> MultiAgentEpisode:
        # A chunk of no env steps can still hold the steps that the end of the episode closed.
        after = start - 1 if keep_flags and start == stop else start
        known = self._lookback + start - self.env_t_started
        return self._between(after, start, stop, lookback, min(lookback, known), keep_flags)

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

    def _sibling(
        self, tracks: dict[Any, Track], start: int, stop: int, lookback: int, keep_flags: bool
    ) -> MultiAgentEpisode:
        """Another chunk of the same episode."""
        result = object.__new__(type(self))
        custom_data = copy_value(self.custom_data)
        begin(result, self.id_, keep_flags and self.is_terminated, keep_flags and self.is_truncated, custom_data)
        result.observation_space = agent_spaces.copied(self.observation_space)
        result.action_space = agent_spaces.copied(self.action_space)
        result.agent_to_module_mapping_fn = self.agent_to_module_mapping_fn
        result._finalized = self._finalized
        result._agent_to_module_mapping = dict(self._agent_to_module_mapping)
        result._departed = self._departed
        result._common = self._common.between(start - lookback, stop)
        result._episode_ids = self._episode_ids
        result._hold(tracks, start, stop, lookback)
        return result

    def _hold(self, tracks: dict[Any, Track], start: int, stop: int, lookback: int) -> None:
        set_env_times(self, start, stop, lookback)
        hold_tracks(self, tracks)

    def _check_state(self) -> None:
        super()._check_state()
        integer(self.env_t, "env_t", integer(self.env_t_started, "env_t_started"))
        agent_spaces.checked(self.observation_space)
        agent_spaces.checked(self.action_space)
        self._for_each_track(lambda track: check_state(track.episode))
        self.validate()

    def _state(self, copy: bool) -> dict[str, Any]:
        if_any = {"departed": self._departed.state(copy), "common_infos": self._common.state()}
        return {
            **{key: value for key, value in if_any.items() if value},
            **self._life_state(),
            "env_t_started": self.env_t_started,
            "env_t": self.env_t,
            "lookback": self._lookback,
            "finalized": self._finalized,
            "observation_space": agent_spaces.to_state(self.observation_space, copy),
            "action_space": agent_spaces.to_state(self.action_space, copy),
            "module_ids": dict(self._agent_to_module_mapping),
            "episode_ids": dict(self._episode_ids),
            "agents": {agent: track.state(copy) for agent, track in self._tracks.items()},
        }

    def _restore(self, state: Mapping[str, Any], copy: bool) -> None:
        self._restore_life(state, copy)
        self.observation_space = agent_spaces.from_state(state["observation_space"])
        self.action_space = agent_spaces.from_state(state["action_space"])
        self.agent_to_module_mapping_fn = None
        self._finalized = flag(state["finalized"], "finalized")
        self._agent_to_module_mapping = dict(state["module_ids"])
        self._departed = Departed.restored(state.get("departed"))
        self._common = CommonInfos.restored(state.get("common_infos", {}))
        self._episode_ids = dict(state["episode_ids"])
        tracks = {agent: Track.restored(part, copy) for agent, part in state["agents"].items()}
        start = integer(state["env_t_started"], "env_t_started")
        self._hold(tracks, start, integer(state["env_t"], "env_t", start), integer(state["lookback"], "lookback"))
        self.validate()


def end_of(episode: MultiAgentEpisode, lookback: int) -> MultiAgentEpisode:
    """A chunk of no steps at the end, with the flags and that many of each agent's own steps as lookback."""
    return episode._between(episode.env_t, episode.env_t, episode.env_t, lookback, 0, True)
