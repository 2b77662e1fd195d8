"""Reading RLlib's multi-agent episodes without Ray: the tracks of their agents."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from lookback.buffers.rllib import State
from lookback.episodes.fields import summand
from lookback.episodes.multi_agent.track import OpenStep, Track
from lookback.episodes.rllib import buffer_stand_in, episode_stand_in
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.values import copy_value

SKIP_TAG = "S"  # In RLlib's `env_t_to_agent_t`, an env step at which the agent did not observe.


def multi_agent_stand_in(state: State) -> SimpleNamespace:
    """An object with the attributes of the RLlib episode that gave this state."""
    agents = {agent: episode_stand_in(own) for agent, own in dict(state["agent_episodes"]).items()}
    times = {agent: buffer_stand_in(own) for agent, own in state["env_t_to_agent_t"].items()}
    return SimpleNamespace(**{**state, "agent_episodes": agents, "env_t_to_agent_t": times})


def tracks_from(x: Any, lookback: int, new_track: Callable[[Any], Track]) -> dict[Any, Track]:
    """The tracks of the agents of RLlib's episode. `new_track` makes one for an agent that has only been paid."""
    tracks = {
        agent: _track(x, agent, lookback) for agent, episode in x.agent_episodes.items() if len(episode.observations)
    }
    for agent in {**x._hanging_rewards_begin, **x._hanging_rewards_end}:
        # After a cut, what hangs at the beginning is a copy of what hung at the end of the chunk before.
        is_own = not x.env_t_started or agent not in tracks
        reward = x._hanging_rewards_end.get(agent, 0)
        if is_own:
            reward = reward + x._hanging_rewards_begin.get(agent, 0)
        if reward:
            track = tracks.setdefault(agent, new_track(agent))
            _hang(track, summand(reward), x.env_t_started, x.env_t)
    return tracks


def _hang(track: Track, reward: Any, start: int, now: int) -> None:
    """Give a track a reward that hangs in RLlib, which does not say if it came after the last step closed."""
    if track.arrived[1:] and track.arrived[-1] == now:
        if len(track.episode) and max(start, track.arrived[-2]) == now - 1:
            track.episode.rewards[-1] += reward
            return
        track.arrived[-1] -= 1
    track.waited = [(now, reward)]


def _track(x: Any, agent: Any, lookback: int) -> Track:
    """The track of an agent that has observed in RLlib's episode."""
    track, steps = Track(SingleAgentEpisode._from_rllib_episode(x.agent_episodes[agent])), x.env_t_to_agent_t.get(agent)
    origin, count = x.env_t_started - lookback, track.episode.observations.len_incl_lookback()
    entries = [] if steps is None else enumerate(steps.data, x.env_t_started - steps.lookback)
    seen = [min(time, x.env_t) for time, step in entries if step != SKIP_TAG]
    track.seen = [*range(origin - count, origin), *seen][-count:]  # RLlib knows no times before the lookback.
    track.arrived = track.seen[:]
    track.acted = track.seen[:-1]
    if agent in x._hanging_actions_end:
        extras = x._hanging_extra_model_outputs_end.get(agent) or {}
        track.open = OpenStep(copy_value(x._hanging_actions_end[agent]), copy_value(dict(extras)))
        track.acted.append(min(track.seen[-1], x.env_t - 1))
    track.ended = track.seen[-1] if track.episode.is_done else None
    return track
