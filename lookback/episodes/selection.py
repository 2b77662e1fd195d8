"""The single-agent episodes within whatever a caller hands to the batch functions or to replay."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lookback.arguments import shown, warn
from lookback.episodes.fields import summand
from lookback.episodes.multi_agent.agents import agent_list
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.single import SingleAgentEpisode
from lookback.errors import EpisodeError

AnyEpisodes: TypeAlias = "Iterable[SingleAgentEpisode | MultiAgentEpisode] | SingleAgentEpisode | MultiAgentEpisode"


def episode_list(episodes: Any) -> list[SingleAgentEpisode | MultiAgentEpisode]:
    """An argument that is one episode or many, as a checked list."""
    kinds = (SingleAgentEpisode, MultiAgentEpisode)
    is_many = isinstance(episodes, Iterable) and not isinstance(episodes, (str, Mapping, *kinds))
    found = list(episodes) if is_many else [episodes]
    for episode in found:
        if not isinstance(episode, kinds):
            hint = "; convert it with from_rllib" if type(episode).__module__.startswith("ray.") else ""
            raise TypeError(f"expected an episode or a list of episodes, found {shown(episode)}{hint}")
        episode._check_not_all_lookback()
    return found


class LateReward(NamedTuple):
    """The reward that an agent was paid after the chunk that has its last step."""

    agent: Any
    episode_id: Any
    t: int  # The number of its steps.
    total: Any


class OwnEpisodes(NamedTuple):
    """Single-agent episodes, whether each is an agent's own from a multi-agent one, and their late rewards.

    Attributes:
        team_labels: By its place, the labels that an episode takes on from its multi-agent one, if there are any.
    """

    episodes: list[SingleAgentEpisode]
    in_team: list[bool]
    late: list[LateReward]
    team_labels: dict[int, dict[Any, Any]]

    def custom_data(self) -> list[dict[Any, Any]]:
        """That of each episode, with its team's labels."""
        found = [episode.custom_data for episode in self.episodes]
        for place, labels in self.team_labels.items():
            found[place] = labels | found[place]
        return found


def own_episodes(given: list[SingleAgentEpisode | MultiAgentEpisode]) -> OwnEpisodes:
    """The single-agent episodes among these, and within the multi-agent ones."""
    episodes: list[SingleAgentEpisode] = []
    in_team: list[bool] = []
    team_labels: dict[int, dict[Any, Any]] = {}
    for episode in given:
        own = list(episode.agent_episodes.values()) if isinstance(episode, MultiAgentEpisode) else [episode]
        if isinstance(episode, MultiAgentEpisode):
            labels = {key: value for key, value in episode.custom_data.items() if key != "env_index"}
            team_labels |= dict.fromkeys(range(len(episodes), len(episodes) + len(own)) if labels else (), labels)
        episodes += own
        in_team += [isinstance(episode, MultiAgentEpisode)] * len(own)
    late = {}  # A chunk carries on the late rewards of those before it, so the newest counts.
    for team in sorted((e for e in given if isinstance(e, MultiAgentEpisode)), key=lambda team: team.env_t):
        for agent, track in team._tracks.items():
            if track.ended is not None and track.hanging():
                late[track.episode.id_] = LateReward(agent, track.episode.id_, track.episode.t, track.hanging_total())
    return OwnEpisodes(episodes, in_team, list(late.values()), team_labels)


def with_late_rewards(episodes: list[SingleAgentEpisode], late: list[LateReward]) -> list[SingleAgentEpisode]:
    """The episodes with their late rewards. Each that is owed one is replaced by a copy."""
    if not late:
        return episodes
    result = list(episodes)
    places = {(episode.id_, episode.t): index for index, episode in enumerate(episodes) if len(episode)}
    for agent, episode_id, t, total in late:
        if (index := places.get((episode_id, t))) is None:
            if np.any(total):
                report_unowned_reward(f"agent {agent!r}", never_acted=t == 0)
            continue
        result[index] = episodes[index].fork()
        result[index].set_rewards(new_data=summand(episodes[index].get_rewards(-1)) + total, at_indices=-1)
    return result


def report_unowned_reward(agent: str, never_acted: bool) -> None:
    """Warn of a reward that has no step here. If its step may lie elsewhere, raise an error."""
    if not never_acted:
        raise EpisodeError(
            f"{agent} was paid outside its own steps, and the step that this reward belongs to is not among these; "
            "pass all chunks of the episode together, or drain with running=False"
        )
    warn(f"{agent} was paid, but ended before it ever acted; no step has that reward, so it is left out")


def agent_places(agents: list[Any], is_multi: Collection[bool], agent_ids: Any) -> dict[Any, int] | None:
    """The `agent_index` of each chosen agent; None unless the episodes, which are of these agents, are multi-agent."""
    if not any(is_multi):
        if agent_ids is not None and is_multi:
            raise ValueError("agent_ids: expected multi-agent episodes to choose from, found single-agent ones")
        return None
    if not all(is_multi):
        raise TypeError("expected episodes of one kind, found both single-agent and multi-agent ones")
    known = dict.fromkeys(agents)
    chosen = list(known) if agent_ids is None else agent_list(agent_ids, known)
    if known and chosen and known.keys().isdisjoint(chosen):
        warn(f"agent_ids: none of {chosen} is among the episodes' agents, {list(known)}")
    return {agent: place for place, agent in enumerate(chosen)}
