"""`EnvInfos`: the infos that an env gives for no one agent, under "__common__"."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from typing import Any, NamedTuple

from lookback.arguments import integer
from lookback.episodes import fields
from lookback.items.values import copy_value

COMMON = "__common__"


class EnvInfos(NamedTuple):
    """The stored infos of the env as a whole, and the env time of each."""

    times: list[int]
    infos: list[Any]

    def between(self, first: int, last: int) -> EnvInfos:
        """The infos from the env time `first` to `last`, both included."""
        start, stop = bisect_left(self.times, first), bisect_right(self.times, last)
        return EnvInfos(self.times[start:stop], self.infos[start:stop])

    def join(self, later: EnvInfos) -> None:
        """Add later infos, in place of any from their first time on. Safe to repeat after an interrupt."""
        if later.times:
            start = bisect_left(self.times, later.times[0])
            self.times[start:] = later.times
            self.infos[start:] = later.infos

    def state(self) -> dict[int, Any]:
        """A copy of the infos, by env time."""
        return copy_value(dict(zip(self.times, self.infos, strict=True)), keep_objects=True)  # type: ignore[no-any-return]

    @staticmethod
    def restored(state: Mapping[int, Any]) -> EnvInfos:
        """The infos in a state."""
        times = sorted(integer(time, "the time of a common info", None) for time in state)
        return EnvInfos(times, [fields.own_info(state[time]) for time in times])
