"""The way from one recorder into a replay buffer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lookback.items.spaces import Space
from lookback.items.values import Array
from lookback.replay.buffer import ReplayBuffer
from lookback.replay.checker import Checker
from lookback.replay.lanes import Lanes


class Feed:
    """It has lanes of its own, so several recorders can share a buffer. `count` is None for steps with no env axis."""

    def __init__(self, replay: ReplayBuffer, count: int | None, observation_space: Space, action_space: Space) -> None:
        spaces = {"obs": observation_space, "action": action_space}
        self._replay, self._lanes = replay, Lanes(replay._ring, count, spaces)
        self._checker = Checker(("action",), count, spaces)

    def check(self, action: Any, extras: Mapping[Any, Any], later: tuple[Any, ...], mask: Array | None = None) -> None:
        """Refuse now what the buffer would refuse after the env has been stepped."""
        rows = None if mask is None or mask.all() else mask.nonzero()[0]
        self._checker.check(self._replay._ring, (action,), extras, rows, later)

    def add(self, *step: Any) -> None:
        self._lanes.add(self._replay._ring, *step)

    def truncate(self, mask: Array) -> None:
        self._lanes.truncate(self._replay._ring, mask)
