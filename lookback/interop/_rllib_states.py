"""What `get_state` gives in RLlib, read without Ray. Each state becomes a stand-in for the object that gave it."""

from __future__ import annotations

import base64
import io
import zlib
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from gymnasium import spaces

from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.single import SingleAgentEpisode
from lookback.interop._from_rllib import multi_from, single_from
from lookback.items.spaces import Space
from lookback.items.values import Array

T = TypeVar("T")
State = Mapping[str, Any]


def buffer_of(state: State) -> InfiniteLookbackBuffer:
    return _checked(lambda: InfiniteLookbackBuffer(state["data"], state["lookback"], _space(state["space"])))


def single_of(state: State) -> SingleAgentEpisode:
    return _checked(lambda: single_from(_single(state)))


def multi_of(state: State) -> MultiAgentEpisode:
    def stand_in() -> SimpleNamespace:
        agents = {agent: _single(own) for agent, own in dict(state["agent_episodes"]).items()}
        times = {agent: _buffer(own) for agent, own in state["env_t_to_agent_t"].items()}
        return SimpleNamespace(**{**state, "agent_episodes": agents, "env_t_to_agent_t": times})

    return _checked(lambda: multi_from(stand_in()))


def _checked(convert: Callable[[], T]) -> T:
    try:
        return convert()
    except (AttributeError, KeyError, zlib.error) as error:
        raise ValueError(f"expected a whole state of RLlib's, found one that is not ({error!r})") from error


def _single(state: State) -> SimpleNamespace:
    fields = {name: _buffer(state[name]) for name in ("observations", "infos", "actions", "rewards")}
    extras = {key: _buffer(own) for key, own in (state["extra_model_outputs"] or {}).items()}
    own_spaces = {name: _space(state[f"_{name}"]) for name in ("observation_space", "action_space")}
    return SimpleNamespace(**{**state, **fields, **own_spaces, "extra_model_outputs": extras})


class _Buffer:
    def __init__(self, state: State) -> None:
        self.data = state["data"]
        self.lookback = state["lookback"]
        self.space = _space(state["space"])

    def __len__(self) -> int:
        return len(InfiniteLookbackBuffer(self.data, self.lookback))


def _buffer(state: Any) -> Any:
    """RLlib leaves some buffers in a state as they are, such as those that have only lookback."""
    return _Buffer(state) if isinstance(state, Mapping) else state


def _space(state: State | None) -> Space | None:
    if state is None:
        return None
    if state["space"] not in _SPACES:
        raise ValueError(f"expected a space among {list(_SPACES)}, found {state['space']!r}")
    return _SPACES[state["space"]](state)


def _array(text: str) -> Array:
    return np.load(io.BytesIO(zlib.decompress(base64.b64decode(text))))  # type: ignore[no-any-return]


_SPACES: dict[str, Callable[[Any], Space]] = {
    "box": lambda s: spaces.Box(_array(s["low"]), _array(s["high"]), tuple(s["shape"]), np.dtype(s["dtype"]).type),
    "discrete": lambda s: spaces.Discrete(s["n"], start=s.get("start", 0)),
    "multi-discrete": lambda s: spaces.MultiDiscrete(_array(s["nvec"]), s["dtype"]),
    "multi-binary": lambda s: spaces.MultiBinary(s["n"]),
    "text": lambda s: spaces.Text(s["max_length"], min_length=s["min_length"], charset=s["charset"]),
    "tuple": lambda s: spaces.Tuple([_SPACES[part["space"]](part) for part in s["spaces"]]),
    "dict": lambda s: spaces.Dict([(key, _SPACES[part["space"]](part)) for key, part in s["spaces"].items()]),
}
