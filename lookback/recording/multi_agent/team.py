"""The values of several agents as those of one, the team."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from lookback.episodes.multi_agent.agents import NAMED_ERRORS, naming
from lookback.items.layout import layout_of_item, layout_of_space, split_item
from lookback.items.spaces import Space, space_at
from lookback.items.values import NUMERIC_KINDS, Array
from lookback.storage.arrays import ArrayStore
from lookback.text import printable

_PLAIN = frozenset({np.ndarray, int, float, bool, np.bool_, np.int64, np.int32, np.float32, np.float64})


class Team:
    """The `possible_agents` of a PettingZoo env, in that order. They must all have the same spaces.

    Attributes:
        spaces: Those of the team's "obs" and "action", and of its ragged extras, which have a value for each agent.
    """

    def __init__(self, env: Any, with_state: bool, ragged: Mapping[Any, Space]) -> None:
        self.agents = list(getattr(env, "possible_agents", ()))
        if not self.agents:
            raise ValueError("joint=True: expected an env with possible_agents, found none; record it without joint")
        self._known = frozenset(self.agents)
        self._own_spaces = {"obs": self._shared(env, "observation_space"), "action": self._shared(env, "action_space")}
        self._blanks = {name: _blank_of(space) for name, space in self._own_spaces.items()}
        self._own_spaces |= ragged
        self._blanks |= {name: np.zeros(0) for name in ragged}
        count = len(self.agents)
        parts = {"agents": batch_space(self._own_spaces["obs"], count), "alive": spaces.Box(0, 1, (count,), bool)}  # type: ignore[arg-type]
        if with_state:
            parts["state"] = getattr(env, "state_space", None)  # type: ignore[assignment]
        obs = None if any(part is None for part in parts.values()) else spaces.Dict(list(parts.items()))
        self.spaces: dict[str, Any] = {"obs": obs, "action": batch_space(self._own_spaces["action"], count)}
        self.spaces |= {name: spaces.Tuple([space] * count) for name, space in ragged.items()}

    def check_known(self, agents: Any, name: str) -> None:
        if not self._known.issuperset(agents):
            unknown = next(agent for agent in agents if agent not in self._known)
            raise ValueError(printable(f"{name}: expected possible_agents, {self.agents}; found {unknown!r}"))

    def is_by_agent(self, value: Any) -> bool:
        return isinstance(value, Mapping) and len(value) > 0 and self._known.issuperset(value)

    def mask(self, agents: Any) -> Array:
        return np.array([agent in agents for agent in self.agents])

    def stacked(self, values: Mapping[Any, Any], name: str) -> Any:
        """A field with a row for each agent. One that has no value gets zeros, or the start of its space."""
        space, blank = self._own_spaces.get(name), None
        if not values.keys() >= self._known:
            blank = self._blanks[name] if space is not None else _zeros_like(next(iter(values.values()), 0.0))
        items = [values.get(agent, blank) for agent in self.agents]
        if _PLAIN.issuperset(map(type, items)) and (space is None or space.shape is not None):
            try:
                array = np.array(items)
                if array.dtype.kind in NUMERIC_KINDS and not _may_have_rounded(array):
                    return array
            except ValueError:  # The general way says whose shape is wrong.
                pass
        return self._stacked_in_general(items, space, name)

    def _stacked_in_general(self, items: list[Any], space: Space | None, name: str) -> Any:
        layout = split_item(items[0], space, name)[0]
        store = ArrayStore.zeros(layout, 0)
        for agent, item in zip(self.agents, items, strict=True):
            try:
                store = store.extended(layout.split_item(item, name, space), 1)
            except NAMED_ERRORS as error:
                raise naming(agent, error) from None
        leaves = store.leaves()
        # Gymnasium makes a tuple of values that vary in length.
        return layout.build(
            [tuple(leaf) if is_opaque else leaf for leaf, is_opaque in zip(leaves, layout.opaque, strict=True)]
        )

    def _shared(self, env: Any, name: str) -> Space:
        first, *others = (getattr(env, name)(agent) for agent in self.agents)
        for agent, space in zip(self.agents[1:], others, strict=True):
            if space != first:
                raise ValueError(
                    printable(f"joint=True: expected one {name} for all agents, found {first} for {self.agents[0]!r} ")
                    + printable(f"and {space} for {agent!r}; pad them with a wrapper, or record without joint")
                )
        return first  # type: ignore[no-any-return]


def _may_have_rounded(array: Array) -> bool:
    """NumPy rounds a large integer that stands beside a float."""
    return array.dtype == np.float64 and not np.vdot(array, array) < 2.0**106


def _blank_of(space: Space) -> Any:
    layout = layout_of_space(space)
    leaves = layout.allocate(1)
    for leaf, path in zip(leaves, layout.paths, strict=True):
        if isinstance(part := space_at(space, path), (spaces.Discrete, spaces.MultiDiscrete)):
            leaf[0] = part.start
    return layout.read(leaves, 0)


def _zeros_like(value: Any) -> Any:
    if type(value) in (int, float):
        return type(value)()
    layout = layout_of_item(value)
    return layout.read(layout.allocate(1), 0)
