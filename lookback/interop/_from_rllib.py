"""Our episodes from objects that have the attributes of RLlib's."""

from __future__ import annotations

from typing import Any

from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.episodes.fields import summand
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.multi_agent.track import OpenStep, Track
from lookback.episodes.single import LABELS, SingleAgentEpisode
from lookback.items.values import copy_value


def settings_of(episode: Any) -> dict[str, Any]:
    """The constructor arguments that the two kinds of single-agent episode hold under the same names."""
    names = (*LABELS, "observation_space", "action_space", "t_started")
    flags = {"terminated": episode.is_terminated, "truncated": episode.is_truncated}
    return {name: getattr(episode, name) for name in names} | flags


def single_from(x: Any) -> SingleAgentEpisode:
    # RLlib's fields may differ in their lookback; what all of them have is kept.
    buffers = [x.observations, x.infos, x.actions, x.rewards, *x.extra_model_outputs.values()]
    lookback = min(buffer.lookback for buffer in buffers)

    def data(buffer: Any) -> Any:
        own = InfiniteLookbackBuffer(buffer.data, 0, buffer.space)
        return own[buffer.lookback - lookback :]

    result = SingleAgentEpisode(
        x.id_,
        **{name: data(getattr(x, name)) for name in ("observations", "actions", "rewards")},
        infos=x.infos.data[x.infos.lookback - lookback :],
        extra_model_outputs={key: data(values) for key, values in x.extra_model_outputs.items()},
        **settings_of(x),
        len_lookback_buffer=lookback,
    )
    result.custom_data = copy_value(x.custom_data)
    return result


def multi_from(x: Any) -> MultiAgentEpisode:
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
            track = tracks.setdefault(agent, result._new_track(agent))
            _hang(track, summand(reward), x.env_t_started, x.env_t)
    result._hold(tracks, x.env_t_started, x.env_t, lookback)
    if any(episode.is_finalized for episode in result.agent_episodes.values()):
        result.finalize()
    result.validate()
    return result


def _hang(track: Track, reward: Any, start: int, now: int) -> None:
    """A reward hangs only if it came after the last step closed, and RLlib does not say when either was."""
    if track.arrived[1:] and track.arrived[-1] == now:
        if len(track.episode) and max(start, track.arrived[-2]) == now - 1:
            track.episode.rewards[-1] += reward
            return
        track.arrived[-1] -= 1
    track.waited = [(now, reward)]


def _track(x: Any, agent: Any, lookback: int) -> Track:
    track, steps = Track(single_from(x.agent_episodes[agent])), x.env_t_to_agent_t.get(agent)
    origin, count = x.env_t_started - lookback, track.episode.observations.len_incl_lookback()
    entries = [] if steps is None else enumerate(steps.data, x.env_t_started - steps.lookback)
    seen = [min(time, x.env_t) for time, step in entries if step != MultiAgentEpisode.SKIP_ENV_TS_TAG]
    track.seen = [*range(origin - count, origin), *seen][-count:]  # RLlib knows no times before the lookback.
    track.arrived = track.seen[:]
    track.acted = track.seen[:-1]
    if agent in x._hanging_actions_end:
        extras = x._hanging_extra_model_outputs_end.get(agent) or {}
        track.open = OpenStep(copy_value(x._hanging_actions_end[agent]), copy_value(dict(extras)))
        track.acted.append(min(track.seen[-1], x.env_t - 1))
    track.ended = track.seen[-1] if track.episode.is_done else None
    return track
