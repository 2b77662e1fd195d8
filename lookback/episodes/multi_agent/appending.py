"""Adding a reset or an env step to a multi-agent episode."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from time import time
from typing import Any

from lookback.commits import Write, assigning, commit
from lookback.episodes.lifecycle import refused_step
from lookback.episodes.multi_agent import agent_spaces
from lookback.episodes.multi_agent.access import AgentAccess, hold_tracks, tracks_of
from lookback.episodes.multi_agent.agent_ids import NAMED_ERRORS, naming
from lookback.episodes.multi_agent.env_step import EnvStep
from lookback.episodes.multi_agent.track import Track
from lookback.episodes.single import SingleAgentEpisode
from lookback.errors import EpisodeError

DEFAULT_MODULE = "default_policy"


class AgentAppending(AgentAccess):
    """`add_env_reset` and `add_env_step` of `MultiAgentEpisode`, and what it needs to make a new agent's episode."""

    __slots__ = (
        "_episode_ids",
        "_finalized",
        "_modules",
        "action_space",
        "agent_to_module_mapping_fn",
        "observation_space",
    )

    observation_space: Any
    action_space: Any
    agent_to_module_mapping_fn: Callable[[Any, Any], Any] | None
    _episode_ids: dict[Any, Any]
    _modules: dict[Any, Any]
    _finalized: bool

    @property
    def is_reset(self) -> bool:
        """Whether any agent has observed."""
        return bool(self.agent_episodes)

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
        if self.is_terminated or self.is_truncated or not self.agent_episodes:
            raise refused_step(self)
        step = EnvStep.checked(observations, actions, rewards, infos, terminateds, truncateds, extra_model_outputs)
        commit(prepare_env_step(self, step, self.env_t + 1), self._note_time)

    def module_for(self, agent_id: Any) -> Any:
        """The module (policy) of an agent: what the mapping function first said, or "default_policy"."""
        return self._modules.setdefault(agent_id, self._module_of(agent_id))

    def _note_time(self) -> None:
        self._last_step_time = time()

    def _module_of(self, agent: Any) -> Any:
        if agent in self._modules or self.agent_to_module_mapping_fn is None:
            return self._modules.get(agent, DEFAULT_MODULE)
        return self.agent_to_module_mapping_fn(agent, self)

    def _episode_id(self, agent: Any) -> Any:
        return self._episode_ids.get(agent, f"{self.id_}/{agent!r}")

    def _end_if_over(self, step: EnvStep) -> None:
        """Set the episode's flags from "__all__" or, once all its agents are done, from theirs."""
        tracks = self._tracks.values()
        if step.ends_all:
            self.is_terminated, self.is_truncated = step.ends_all
        elif not step.goes_on and tracks and all(track.ended is not None for track in tracks):
            self.is_truncated = all(track.episode.is_truncated for track in tracks)
            self.is_terminated = not self.is_truncated or all(track.episode.is_terminated for track in tracks)


def prepare_env_step(episode: AgentAppending, step: EnvStep, now: int) -> Write:
    """Add the env step that ends at `now`, for every agent that it concerns."""
    tracks = tracks_of(episode)
    writes = []
    newcomers = {}
    for agent in step.agents(tracks):
        track = tracks.get(agent)
        if track is None:
            track = newcomers[agent] = new_track(episode, agent)
        try:
            writes.append(track.prepare(agent, step, now))
        except NAMED_ERRORS as error:
            raise naming(agent, error) from None
    may_join = bool(newcomers) or len(tracks) != len(episode.agent_episodes)

    def write() -> None:
        for write_track in writes:
            write_track()
        episode.env_t = now
        if may_join:
            known = {agent: track for agent, track in newcomers.items() if track.is_known_at(now)}
            episode._modules.update({agent: track.episode.module_id for agent, track in known.items()})
            hold_tracks(episode, tracks | known)
        if step.ends or step.ends_all:
            episode._end_if_over(step)

    return write


def new_track(episode: AgentAppending, agent: Any) -> Track:
    """The track of an agent that has yet to observe."""
    own = SingleAgentEpisode(
        episode._episode_id(agent),
        observation_space=agent_spaces.of_agent(agent, episode.observation_space),
        action_space=agent_spaces.of_agent(agent, episode.action_space),
        agent_id=agent,
        module_id=episode._module_of(agent),
        multi_agent_episode_id=episode.id_,
    )
    return Track(own.finalize() if episode._finalized else own)


def modules_of(episode: AgentAppending) -> dict[Any, Any]:
    """The module of each agent that has been given one."""
    return dict(episode._modules)


def rename(episode: AgentAppending, id_: Any) -> None:
    """Give a new copy its own id, and its agents' episodes theirs."""
    episode.id_ = id_
    episode._episode_ids = {}
    for agent, track in tracks_of(episode).items():
        track.episode.id_ = episode._episode_id(agent)
        track.episode.multi_agent_episode_id = id_
