"""Adding a reset or an env step to a multi-agent episode."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from time import time
from typing import Any

from lookback.commits import Write, assigning, commit
from lookback.episodes.fields import new_field
from lookback.episodes.lifecycle import refused_step
from lookback.episodes.multi_agent import agent_spaces
from lookback.episodes.multi_agent.access import AgentAccess, admit, common_of, present_of, tracks_of
from lookback.episodes.multi_agent.agent_ids import NAMED_ERRORS, naming
from lookback.episodes.multi_agent.common import COMMON
from lookback.episodes.multi_agent.departed import Departed
from lookback.episodes.multi_agent.env_step import EnvStep
from lookback.episodes.multi_agent.track import Track
from lookback.episodes.single import SingleAgentEpisode, blank_like
from lookback.errors import EpisodeError

DEFAULT_MODULE = "default_policy"


class AgentAppending(AgentAccess):
    """`add_env_reset` and `add_env_step` of `MultiAgentEpisode`, and what it needs to make a new agent's episode."""

    __slots__ = (
        "_agent_to_module_mapping",
        "_episode_ids",
        "_finalized",
        "action_space",
        "agent_to_module_mapping_fn",
        "observation_space",
    )

    observation_space: Any
    action_space: Any
    agent_to_module_mapping_fn: Callable[[Any, Any], Any] | None
    _episode_ids: dict[Any, Any]
    _agent_to_module_mapping: dict[Any, Any]  # RLlib's replay buffers read it under this name.
    _finalized: bool

    @property
    def is_reset(self) -> bool:
        """Whether any agent has observed."""
        return bool(self.agent_episodes) or any(self._departed.items())

    def add_env_reset(self, *, observations: Mapping[Any, Any], infos: Mapping[Any, Any] | None = None) -> None:
        """Store what `env.reset` returned."""
        self._check_can_reset(self.is_reset)
        step = EnvStep.checked(observations=observations, infos=infos)
        if not step.observations:
            raise EpisodeError(f"episode {self.id_}: expected a first observation for at least one agent, found none")
        commit(prepare_env_step(self, step, self.env_t), assigning(self, _start_time=time()))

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
            raise refused_step(self)
        step = EnvStep.checked(observations, actions, rewards, infos, terminateds, truncateds, extra_model_outputs)
        commit(prepare_env_step(self, step, self.env_t + 1), self._note_time)

    def module_for(self, agent_id: Any) -> Any:
        """The module (policy) of an agent: what the mapping function first said, or "default_policy"."""
        return self._agent_to_module_mapping.setdefault(agent_id, self._module_of(agent_id))

    def _note_time(self) -> None:
        self._last_step_time = time()

    def _module_of(self, agent: Any) -> Any:
        if (departure := self._departed.get(agent)) is not None:
            return departure.module_id
        if agent in self._agent_to_module_mapping or self.agent_to_module_mapping_fn is None:
            return self._agent_to_module_mapping.get(agent, DEFAULT_MODULE)
        return self.agent_to_module_mapping_fn(agent, self)

    def _blank_of(self, agent: Any) -> SingleAgentEpisode:
        """That of an agent yet to join has its spaces or, for lack of those, the shapes of the first agent."""
        departure = self._departed.get(agent)
        if departure is not None:
            blank = departure.blank.fork()
        else:
            first = next(iter(self.agent_episodes.values()), None)
            blank = SingleAgentEpisode() if first is None else blank_like(first)
            for name, given in (("observations", self.observation_space), ("actions", self.action_space)):
                if (space := agent_spaces.of_agent(agent, given)) is not None:
                    setattr(blank, name, new_field(name, None, space, False))
        return blank.finalize() if self._finalized else blank

    def _episode_id(self, agent: Any) -> Any:
        return self._episode_ids.get(agent, f"{self.id_}/{agent!r}")

    def _note_changes(self, unobserved: dict[Any, Track]) -> None:
        """Keep the tracks of the agents that a step has made known, and let those that have left go from `_present`."""
        known = {
            agent: track
            for agent, track in unobserved.items()
            if track.is_known_at(self.env_t) and (track.waited or self._departed.get(agent) is None)
        }
        self._agent_to_module_mapping.update({agent: track.episode.module_id for agent, track in known.items()})
        admit(self, known)

    def _end_if_over(self, step: EnvStep) -> None:
        """Set the episode's flags from "__all__" or, once all its agents are done, from theirs."""
        if step.ends_all:
            self.is_terminated, self.is_truncated = step.ends_all
        elif not step.goes_on and self._tracks and all(track.ended is not None for track in self._present.values()):
            flags = [(track.episode.is_terminated, track.episode.is_truncated) for track in self._tracks.values()]
            flags += [(departure.terminated, departure.truncated) for _, departure in self._departed.items()]
            self.is_truncated = all(truncated for _, truncated in flags)
            self.is_terminated = not self.is_truncated or all(terminated for terminated, _ in flags)


def prepare_env_step(episode: AgentAppending, step: EnvStep, now: int) -> Write:
    """Add the env step that ends at `now`, for every agent that it concerns."""
    tracks = tracks_of(episode)
    writes = []
    unobserved = {}  # The tracks that this step may bring into `agent_episodes`.
    for agent in step.agents(present_of(episode)):
        track = tracks.get(agent)
        if track is None or not track.arrived:
            track = unobserved[agent] = track or new_track(episode, agent)
        try:
            writes.append(track.prepare(agent, step, now))
        except NAMED_ERRORS as error:
            raise naming(agent, error) from None
    if COMMON in step.infos and COMMON not in step.observations:
        writes.append(common_of(episode).prepare_add(now, step.infos[COMMON]))
    has_ends = step.ends or step.ends_all

    def write() -> None:
        for write_track in writes:
            write_track()
        episode.env_t = now
        if unobserved or has_ends:
            episode._note_changes(unobserved)
        if has_ends:
            episode._end_if_over(step)

    return write


def is_done(episode: AgentAppending, agent: Any) -> bool:
    """Whether the agent was done in this chunk or an earlier one."""
    track = tracks_of(episode).get(agent)
    return episode._departed.get(agent) is not None if track is None else track.ended is not None


def new_track(episode: AgentAppending, agent: Any) -> Track:
    """The track of an agent that has yet to observe, or a stand-in for one that has departed, to take its rewards."""
    own = SingleAgentEpisode(
        episode._episode_id(agent),
        observation_space=agent_spaces.of_agent(agent, episode.observation_space),
        action_space=agent_spaces.of_agent(agent, episode.action_space),
        agent_id=agent,
        module_id=episode._module_of(agent),
        multi_agent_episode_id=episode.id_,
    )
    track = Track(own.finalize() if episode._finalized else own)
    if (departure := episode._departed.get(agent)) is not None:
        track.ended = departure.ended
        own.id_ = departure.episode_id
        own.t = own.t_started = departure.steps
        own.is_terminated = departure.terminated
        own.is_truncated = departure.truncated
    return track


def modules_of(episode: AgentAppending) -> dict[Any, Any]:
    """The module of each agent that has been given one."""
    return dict(episode._agent_to_module_mapping)


def rename(episode: AgentAppending, id_: Any) -> None:
    """Give a new copy its own id, and its agents' episodes theirs."""
    episode.id_ = id_
    episode._episode_ids = {}
    departed = episode._departed.items()
    episode._departed = Departed((a, facts._replace(episode_id=episode._episode_id(a))) for a, facts in departed)
    for agent, track in tracks_of(episode).items():
        track.episode.id_ = episode._episode_id(agent)
        track.episode.multi_agent_episode_id = id_
