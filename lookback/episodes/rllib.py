"""Reading RLlib's single-agent episodes without Ray. A state first becomes a stand-in for the object that gave it."""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.buffers.rllib import State, space_from

UNKNOWN_IN_RLLIB = "lookback_last_obs_unknown"  # RLlib's episodes have no such flag, so it travels in `custom_data`.


def settings_of(episode: Any) -> dict[str, Any]:
    """The constructor arguments that RLlib's single-agent episode and ours hold under the same names."""
    names = ("agent_id", "module_id", "multi_agent_episode_id", "observation_space", "action_space", "t_started")
    flags = {"terminated": episode.is_terminated, "truncated": episode.is_truncated}
    return {name: getattr(episode, name) for name in names} | flags


def arguments_of(x: Any) -> dict[str, Any]:
    """The arguments that make a `SingleAgentEpisode` with the data of RLlib's episode, or of a stand-in for one."""
    # RLlib's fields may differ in their lookback; what all of them have is kept.
    buffers = [x.observations, x.infos, x.actions, x.rewards, *x.extra_model_outputs.values()]
    lookback = min(buffer.lookback for buffer in buffers)

    def data(buffer: Any) -> Any:
        own = InfiniteLookbackBuffer(buffer.data, 0, buffer.space)
        return own[buffer.lookback - lookback :]

    return {
        "id_": x.id_,
        **{name: data(getattr(x, name)) for name in ("observations", "actions", "rewards")},
        "infos": x.infos.data[x.infos.lookback - lookback :],
        "extra_model_outputs": {key: data(values) for key, values in x.extra_model_outputs.items()},
        **settings_of(x),
        "len_lookback_buffer": lookback,
    }


def episode_stand_in(state: State) -> SimpleNamespace:
    """An object with the attributes of the RLlib episode that gave this state."""
    fields = {name: buffer_stand_in(state[name]) for name in ("observations", "infos", "actions", "rewards")}
    extras = {key: buffer_stand_in(own) for key, own in (state["extra_model_outputs"] or {}).items()}
    own_spaces = {name: space_from(state[f"_{name}"]) for name in ("observation_space", "action_space")}
    return SimpleNamespace(**{**state, **fields, **own_spaces, "extra_model_outputs": extras})


class _Buffer:
    """A stand-in for one of RLlib's buffers."""

    def __init__(self, state: State) -> None:
        self.data = state["data"]
        self.lookback = state["lookback"]
        self.space = space_from(state["space"])

    def __len__(self) -> int:
        return len(InfiniteLookbackBuffer(self.data, self.lookback))


def buffer_stand_in(state: Any) -> Any:
    """An object with the attributes of an RLlib buffer. RLlib leaves some in a state as they are."""
    return _Buffer(state) if isinstance(state, Mapping) else state
