"""Finding the stored steps of an episode by its id. A run is a stretch of one episode whose steps are linked."""

from __future__ import annotations

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from lookback.commits import commit


class Run(NamedTuple):
    """The steps `start` to `stop` of an episode. `late` is what its last step has had of rewards that came later."""

    episode_id: Any
    start: int
    stop: int
    last: int  # The id of its last step, which names the run.
    is_done: bool
    late: Any = 0.0


class Runs:
    """The runs that came from episodes, and so have an id by which a later chunk finds them.

    `put` and `remove` can be repeated, so a write may call them.
    """

    def __init__(self, runs: Iterable[Run] = ()) -> None:
        self.by_last: OrderedDict[int, Run] = OrderedDict()  # Oldest first.
        self._by_episode: dict[Any, list[tuple[int, int]]] = {}  # The `stop` and `last` of each run, in order.
        for run in runs:
            self.put(run)

    def reaching(self, episode_id: Any, t: int) -> Iterator[Run]:
        """The runs of an episode that stop at this time or later, earliest first."""
        entries = self._by_episode.get(episode_id, [])
        for index in range(bisect_left(entries, (t,)), len(entries)):
            yield self.by_last[entries[index][1]]

    def put(self, run: Run) -> None:
        """Add the newest run, or replace one with the same last step."""
        self.by_last[run.last] = run
        entries = self._by_episode.setdefault(run.episode_id, [])
        index = bisect_left(entries, (run.stop, run.last))
        if entries[index : index + 1] != [(run.stop, run.last)]:
            entries.insert(index, (run.stop, run.last))

    def remove(self, run: Run) -> None:
        entries = self._by_episode.get(run.episode_id, [])
        index = bisect_left(entries, (run.stop, run.last))
        if entries[index : index + 1] == [(run.stop, run.last)]:
            del entries[index]
        if not entries:
            self._by_episode.pop(run.episode_id, None)
        self.by_last.pop(run.last, None)

    def prune(self, oldest: int) -> None:
        """Forget the runs whose steps are all evicted."""
        evicted = list(takewhile(lambda run: run.last < oldest, self.by_last.values()))

        def write() -> None:
            for run in evicted:
                self.remove(run)

        commit(write)
