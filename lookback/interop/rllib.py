"""Buffers and episodes to and from RLlib's. RLlib checks types, so these are conversions. They never start Ray."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from lookback.arguments import optional_module, shown
from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.episodes.fields import summand
from lookback.episodes.multi_agent import agent_spaces
from lookback.episodes.multi_agent.access import env_lookback_of, hold_tracks, set_env_times, tracks_of
from lookback.episodes.multi_agent.appending import modules_of, new_track
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.multi_agent.track import OpenStep, Track
from lookback.episodes.single import LABELS, SingleAgentEpisode
from lookback.items.values import copy_value
from lookback.packed.collection import EpisodeCollection

__all__ = ["from_rllib", "to_rllib"]


def to_rllib(x: Any) -> Any:
    """RLlib's own buffer or episode with a copy of this one's data, or a list of them for a list."""
    buffer, single, multi = _rllib_classes()
    if isinstance(x, (list, tuple, EpisodeCollection)):
        return [to_rllib(entry) for entry in x]
    if isinstance(x, InfiniteLookbackBuffer):
        result = buffer(x.get(slice(-x.len_incl_lookback(), None)), 0, x.space)
        result.lookback = x.lookback  # The constructor would cut it to the number of keys of a dict of arrays.
        return result
    if isinstance(x, SingleAgentEpisode):
        result = single(
            x.id_,
            **{name: to_rllib(getattr(x, name)) for name in ("observations", "infos", "actions", "rewards")},
            extra_model_outputs={key: to_rllib(values) for key, values in x.extra_model_outputs.items()},
            **_settings(x),
            len_lookback_buffer=x.actions.lookback,
        )
        if x.is_reset:  # RLlib repeats these for an agent that ends with no observation.
            result._last_added_observation, result._last_added_infos = x.get_observations(-1), x.get_infos(-1)
        result.custom_data.update(copy_value(x.custom_data))
        return result
    if isinstance(x, MultiAgentEpisode):
        return _multi_to_rllib(x, multi)
    raise TypeError(f"expected a lookback buffer or episode, found {shown(x)}")


def from_rllib(x: Any) -> Any:
    """lookback's buffer or episode with a copy of the data of RLlib's, or a list of them for a list."""
    buffer, single, multi = _rllib_classes()
    if isinstance(x, (list, tuple)):
        return [from_rllib(entry) for entry in x]
    if isinstance(x, buffer):
        return InfiniteLookbackBuffer(x.data, x.lookback, x.space)
    if isinstance(x, single):
        return _single_from_rllib(x)
    if isinstance(x, multi):
        return _multi_from_rllib(x)
    raise TypeError(f"expected an RLlib buffer or episode, found {shown(x)}")


def _rllib_classes() -> tuple[Any, Any, Any]:
    def find(module: str, name: str) -> Any:
        return getattr(optional_module(f"ray.rllib.env.{module}", "ray[rllib]"), name)

    return (
        find("utils.infinite_lookback_buffer", "InfiniteLookbackBuffer"),
        find("single_agent_episode", "SingleAgentEpisode"),
        find("multi_agent_episode", "MultiAgentEpisode"),
    )


def _settings(episode: Any) -> dict[str, Any]:
    """The constructor arguments that the two kinds of single-agent episode hold under the same names."""
    names = (*LABELS, "observation_space", "action_space", "t_started")
    flags = {"terminated": episode.is_terminated, "truncated": episode.is_truncated}
    return {name: getattr(episode, name) for name in names} | flags


def _single_from_rllib(x: Any) -> SingleAgentEpisode:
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
        **_settings(x),
        len_lookback_buffer=lookback,
    )
    result.custom_data = copy_value(x.custom_data)
    return result


def _multi_to_rllib(x: MultiAgentEpisode, cls: Any) -> Any:
    mapping = {"agent_to_module_mapping_fn": x.agent_to_module_mapping_fn} if x.agent_to_module_mapping_fn else {}
    spaces = {name: agent_spaces.copied(getattr(x, name)) for name in ("observation_space", "action_space")}
    result = cls(x.id_, agent_module_ids=modules_of(x), **spaces, **mapping)
    result.env_t_started = x.env_t_started
    result.env_t = x.env_t
    result._len_lookback_buffers = env_lookback_of(x)
    result.is_terminated, result.is_truncated = x.is_terminated, x.is_truncated
    result.agent_t_started = defaultdict(int, x.agent_t_started)
    result.agent_episodes = {agent: to_rllib(episode) for agent, episode in x.agent_episodes.items()}
    for agent, steps in x.env_t_to_agent_t.items():
        result.env_t_to_agent_t[agent] = to_rllib(steps)
    for agent, track in tracks_of(x).items():
        if track.open is not None:
            action, extras = copy_value(track.open)
            result._hanging_actions_end[agent], result._hanging_extra_model_outputs_end[agent] = action, extras
        if track.open is not None or track.hanging():
            hanging = result._hanging_rewards_end if track.arrived else result._hanging_rewards_begin
            hanging[agent] = track.hanging_total()
    result.custom_data.update(copy_value(x.custom_data))
    return result


def _multi_from_rllib(x: Any) -> MultiAgentEpisode:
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
            track = tracks.setdefault(agent, new_track(result, agent))
            _hang(track, summand(reward), x.env_t_started, x.env_t)
    set_env_times(result, x.env_t_started, x.env_t, lookback)
    hold_tracks(result, tracks)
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
    track, steps = Track(_single_from_rllib(x.agent_episodes[agent])), x.env_t_to_agent_t.get(agent)
    origin, count = x.env_t_started - lookback, track.episode.observations.len_incl_lookback()
    entries = [] if steps is None else enumerate(steps.data, x.env_t_started - steps.lookback)
    seen = [min(time, x.env_t) for time, step in entries if step != x.SKIP_ENV_TS_TAG]
    track.seen = [*range(origin - count, origin), *seen][-count:]  # RLlib knows no times before the lookback.
    track.arrived = track.seen[:]
    track.acted = track.seen[:-1]
    if agent in x._hanging_actions_end:
        extras = x._hanging_extra_model_outputs_end.get(agent) or {}
        track.open = OpenStep(copy_value(x._hanging_actions_end[agent]), copy_value(dict(extras)))
        track.acted.append(min(track.seen[-1], x.env_t - 1))
    track.ended = track.seen[-1] if track.episode.is_done else None
    return track
