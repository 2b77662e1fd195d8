"""Finding the stored steps of an episode by its id. A segment is a stretch of one episode whose steps are linked."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from lookback.commits import commit


class Segment(NamedTuple):
    """The steps `start` to `stop` of an episode. `late` is what its last step has had of rewards that came later."""

    episode_id: Any
    start: int
    stop: int
    last: int  # The id of its last step, which names the segment.
    is_done: bool
    late: Any = 0.0

    def state(self) -> tuple[Any, ...]:
        """The segment as a replay buffer's state has it. The order is part of the saved format."""
        return self.episode_id, self.start, self.stop, self.last, self.is_done, self.late

    @staticmethod
    def restored(state: Iterable[Any]) -> Segment:
        episode_id, start, stop, last, is_done, late = state
        return Segment(episode_id=episode_id, start=start, stop=stop, last=last, is_done=is_done, late=late)


class Segments:
    """The segments that came from episodes, and so have an id by which a later chunk finds them.

    `extend`, `put` and `remove` can be repeated, so a write may call them.
    """

    def __init__(self, segments: Iterable[Segment] = ()) -> None:
        self.by_last: OrderedDict[int, Segment] = OrderedDict()  # Oldest first.
        self._by_episode: dict[Any, list[tuple[int, int]]] = {}  # The `stop` and `last` of each segment, in order.
        for segment in segments:
            self.put(segment)

    def reaching(self, episode_id: Any, t: int) -> Iterator[Segment]:
        """The segments of an episode that stop at this time or later, earliest first."""
        entries = self._by_episode.get(episode_id, [])
        for index in range(bisect_left(entries, (t,)), len(entries)):
            yield self.by_last[entries[index][1]]

    def newest(self, episode_id: Any) -> Segment | None:
        """The segment of an episode that stops last."""
        entries = self._by_episode.get(episode_id)
        return self.by_last[entries[-1][1]] if entries else None

    def extend(self, earlier: Segment | None, later: Segment) -> None:
        """Put a segment in place of the newest of its episode, or of none, which it goes on from."""
        self.by_last[later.last] = later
        if earlier is None:
            self._by_episode[later.episode_id] = [(later.stop, later.last)]
        else:
            self._by_episode[later.episode_id][-1] = later.stop, later.last
            self.by_last.pop(earlier.last, None)

    def put(self, segment: Segment) -> None:
        """Add the newest segment, or replace one with the same last step."""
        entries, place = self._without(segment)
        self.by_last[segment.last] = segment
        self._by_episode[segment.episode_id] = [*entries[:place], (segment.stop, segment.last), *entries[place:]]

    def remove(self, segment: Segment) -> None:
        entries, _ = self._without(segment)
        if entries:
            self._by_episode[segment.episode_id] = entries
        else:
            self._by_episode.pop(segment.episode_id, None)
        self.by_last.pop(segment.last, None)

    def stored(self, oldest: int) -> list[Segment]:
        """The segments that still have a step, if this is the least id that is stored."""
        return [segment for segment in self.by_last.values() if segment.last >= oldest]

    def prune(self, oldest: int) -> None:
        """Forget the segments whose steps are all evicted."""
        evicted = list(takewhile(lambda segment: segment.last < oldest, self.by_last.values()))

        def write() -> None:
            for segment in evicted:
                self.remove(segment)

        if evicted:
            commit(write)

    def _without(self, segment: Segment) -> tuple[list[tuple[int, int]], int]:
        """The entries of a segment's episode less its own, and its place among them."""
        entries, own = self._by_episode.get(segment.episode_id, []), (segment.stop, segment.last)
        place = bisect_left(entries, own)
        return entries[:place] + entries[bisect_right(entries, own) :], place
