"""Finding the stored steps of an episode by its id. A run is a stretch of one episode whose steps are linked."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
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

    def state(self) -> tuple[Any, ...]:
        """As a replay buffer's state has it."""
        return self.episode_id, self.start, self.stop, self.last, self.is_done, self.late

    @staticmethod
    def restored(state: Iterable[Any]) -> Run:
        episode_id, start, stop, last, is_done, late = state
        return Run(episode_id=episode_id, start=start, stop=stop, last=last, is_done=is_done, late=late)


class Runs:
    """The runs that came from episodes, and so have an id by which a later chunk finds them.

    `extend`, `put` and `remove` can be repeated, so a write may call them.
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

    def newest(self, episode_id: Any) -> Run | None:
        """The run of an episode that stops last."""
        entries = self._by_episode.get(episode_id)
        return self.by_last[entries[-1][1]] if entries else None

    def extend(self, earlier: Run | None, later: Run) -> None:
        """Put a run in place of the newest of its episode, or of none, which it goes on from."""
        self.by_last[later.last] = later
        if earlier is None:
            self._by_episode[later.episode_id] = [(later.stop, later.last)]
        else:
            self._by_episode[later.episode_id][-1] = later.stop, later.last
            self.by_last.pop(earlier.last, None)

    def put(self, run: Run) -> None:
        """Add the newest run, or replace one with the same last step."""
        entries, place = self._without(run)
        self.by_last[run.last] = run
        self._by_episode[run.episode_id] = [*entries[:place], (run.stop, run.last), *entries[place:]]

    def remove(self, run: Run) -> None:
        entries, _ = self._without(run)
        if entries:
            self._by_episode[run.episode_id] = entries
        else:
            self._by_episode.pop(run.episode_id, None)
        self.by_last.pop(run.last, None)

    def stored(self, oldest: int) -> list[Run]:
        """Those that still have a step, if this is the least id that is stored."""
        return [run for run in self.by_last.values() if run.last >= oldest]

    def prune(self, oldest: int) -> None:
        """Forget the runs whose steps are all evicted."""
        evicted = list(takewhile(lambda run: run.last < oldest, self.by_last.values()))

        def write() -> None:
            for run in evicted:
                self.remove(run)

        if evicted:
            commit(write)

    def _without(self, run: Run) -> tuple[list[tuple[int, int]], int]:
        """The entries of a run's episode less its own, and its place among them."""
        entries, own = self._by_episode.get(run.episode_id, []), (run.stop, run.last)
        place = bisect_left(entries, own)
        return entries[:place] + entries[bisect_right(entries, own) :], place
