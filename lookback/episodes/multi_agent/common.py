"""The infos that an env gives for no one agent, under "__common__"."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from typing import Any, NamedTuple

from lookback.arguments import integer
from lookback.commits import Write, ending_with, together
from lookback.episodes import fields
from lookback.items.values import copy_value

COMMON = "__common__"


class CommonInfos(NamedTuple):
    """Stored infos, and the env time of each."""

    times: list[int]
    infos: list[Any]

    def between(self, first: int, last: int) -> CommonInfos:
        start, stop = bisect_left(self.times, first), bisect_right(self.times, last)
        return CommonInfos(self.times[start:stop], self.infos[start:stop])

    def prepare_add(self, time: int, info: Any) -> Write:
        return self.prepare_join(CommonInfos([time], [fields.own_info(info)]))

    def prepare_join(self, later: CommonInfos) -> Write:
        start = bisect_left(self.times, later.times[0]) if later.times else len(self.times)
        return together([ending_with(self.times, start, later.times), ending_with(self.infos, start, later.infos)])

    def state(self) -> dict[int, Any]:
        return copy_value(dict(zip(self.times, self.infos, strict=True)), keep_objects=True)  # type: ignore[no-any-return]

    @staticmethod
    def restored(state: Mapping[int, Any]) -> CommonInfos:
        times = sorted(integer(time, "the time of a common info", None) for time in state)
        return CommonInfos(times, [fields.own_info(state[time]) for time in times])
