"""Buffers and episodes to and from RLlib's. RLlib checks types, so these are conversions. They never start Ray."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from lookback.arguments import optional_module, shown
from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.episodes.multi_agent.agents import copied_spaces
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.rllib import UNKNOWN_IN_RLLIB, settings_of
from lookback.episodes.single import SingleAgentEpisode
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
        x._check_successors_are_true("RLlib")
        result = single(
            x.id_,
            **{name: to_rllib(getattr(x, name)) for name in ("observations", "infos", "actions", "rewards")},
            extra_model_outputs={key: to_rllib(values) for key, values in x.extra_model_outputs.items()},
            **settings_of(x),
            len_lookback_buffer=x.actions.lookback,
        )
        if x.is_reset:  # RLlib repeats these for an agent that ends with no observation.
            result._last_added_observation, result._last_added_infos = x.get_observations(-1), x.get_infos(-1)
        result.custom_data.update(copy_value(x.custom_data))
        if x.last_obs_unknown:
            result.custom_data[UNKNOWN_IN_RLLIB] = True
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
        return SingleAgentEpisode._from_rllib_episode(x)
    if isinstance(x, multi):
        return MultiAgentEpisode._from_rllib_episode(x)
    raise TypeError(f"expected an RLlib buffer or episode, found {shown(x)}")


def _rllib_classes() -> tuple[Any, Any, Any]:
    def find(module: str, name: str) -> Any:
        return getattr(optional_module(f"ray.rllib.env.{module}", "ray[rllib]"), name)

    return (
        find("utils.infinite_lookback_buffer", "InfiniteLookbackBuffer"),
        find("single_agent_episode", "SingleAgentEpisode"),
        find("multi_agent_episode", "MultiAgentEpisode"),
    )


def _multi_to_rllib(x: MultiAgentEpisode, cls: Any) -> Any:
    mapping = {"agent_to_module_mapping_fn": x.agent_to_module_mapping_fn} if x.agent_to_module_mapping_fn else {}
    spaces = {name: copied_spaces(getattr(x, name)) for name in ("observation_space", "action_space")}
    result = cls(x.id_, agent_module_ids=dict(x._agent_to_module_mapping), **spaces, **mapping)
    result.env_t_started = x.env_t_started
    result.env_t = x.env_t
    result._len_lookback_buffers = x._lookback
    result.is_terminated, result.is_truncated = x.is_terminated, x.is_truncated
    result.agent_t_started = defaultdict(int, x.agent_t_started)
    result.agent_episodes = {agent: to_rllib(episode) for agent, episode in x.agent_episodes.items()}
    for agent, steps in x.env_t_to_agent_t.items():
        result.env_t_to_agent_t[agent] = to_rllib(steps)
    for agent, track in x._tracks.items():
        if track.open is not None:
            action, extras = copy_value(track.open)
            result._hanging_actions_end[agent], result._hanging_extra_model_outputs_end[agent] = action, extras
        if track.open is not None or track.hanging():
            hanging = result._hanging_rewards_end if track.arrived else result._hanging_rewards_begin
            hanging[agent] = track.hanging_total()
    result.custom_data.update(copy_value(x.custom_data))
    return result
