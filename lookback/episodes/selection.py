"""The single-agent episodes within whatever a caller hands to the batch functions or to replay."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from lookback.arguments import shown, warn
from lookback.episodes.multi_agent.access import env_lookback_of
from lookback.episodes.multi_agent.agent_ids import agent_list
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.single import SingleAgentEpisode


def episode_list(episodes: Any) -> list[SingleAgentEpisode | MultiAgentEpisode]:
    """One episode or many, as a list."""
    kinds = (SingleAgentEpisode, MultiAgentEpisode)
    is_many = isinstance(episodes, Iterable) and not isinstance(episodes, (str, Mapping, *kinds))
    found = list(episodes) if is_many else [episodes]
    for episode in found:
        if not isinstance(episode, kinds):
            hint = "; convert it with from_rllib" if type(episode).__module__.startswith("ray.") else ""
            raise TypeError(f"expected an episode or a list of episodes, found {shown(episode)}{hint}")
    if any(map(_is_all_lookback, found)):
        warn(
            "an episode has no steps, because all that its constructor was given counts as lookback, as in RLlib; "
            "pass len_lookback_buffer=0 to it"
        )
    return found


def _is_all_lookback(episode: SingleAgentEpisode | MultiAgentEpisode) -> bool:
    """No chunk that was cut has lookback from before its episode's start."""
    if len(episode):
        return False
    if isinstance(episode, SingleAgentEpisode):
        return episode.actions.lookback > episode.t_started
    return env_lookback_of(episode) > episode.env_t_started


def agent_episodes(episodes: Any, agent_ids: Any) -> tuple[list[SingleAgentEpisode], list[int] | None]:
    """The agents' own episodes and, if they come from multi-agent ones, each one's agent index."""
    found = episode_list(episodes)
    multi = [episode for episode in found if isinstance(episode, MultiAgentEpisode)]
    if not multi:
        if agent_ids is not None and found:
            raise ValueError("agent_ids: expected multi-agent episodes to choose from, found single-agent ones")
        return [episode for episode in found if isinstance(episode, SingleAgentEpisode)], None
    if len(multi) != len(found):
        raise TypeError("expected episodes of one kind, found both single-agent and multi-agent ones")
    known = {agent: None for episode in multi for agent in episode.agent_episodes}
    chosen = list(known) if agent_ids is None else agent_list(agent_ids, known)
    if known and chosen and known.keys().isdisjoint(chosen):
        warn(f"agent_ids: none of {chosen} is among the episodes' agents, {list(known)}")
    index = {agent: place for place, agent in enumerate(chosen)}
    pairs = [
        (own, index[agent]) for episode in multi for agent, own in episode.agent_episodes.items() if agent in index
    ]
    return [own for own, _ in pairs], [place for _, place in pairs]
