"""The agents that were done before a chunk begins. A chunk holds no track for them, only these few facts."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from lookback.episodes.single import SingleAgentEpisode
from lookback.processes import locked
from lookback.states import restored

_LOCK = threading.Lock()  # Chunks that share a log may belong to different threads.


class Departure(NamedTuple):
    """The facts that later chunks keep about an agent that is done."""

    ended: int  # The env time.
    steps: int
    terminated: bool
    truncated: bool
    episode_id: Any
    module_id: Any
    blank: SingleAgentEpisode  # With its fields and spaces but no items, to shape a fill. Nothing changes it.


class Departed:
    """The `Departure` of each agent. It never changes, and chunks share one log, so that a cut copies nothing."""

    __slots__ = ("_count", "_log")

    def __init__(self, entries: Iterable[tuple[Any, Departure]] = ()) -> None:
        # Each entry has its place in the log, of which this object sees the first `_count`.
        self._log = {agent: (place, departure) for place, (agent, departure) in enumerate(entries)}
        self._count = len(self._log)

    def get(self, agent: Any) -> Departure | None:
        """The departure of an agent, or None if it has not departed."""
        place, departure = self._log.get(agent, (self._count, None))
        return departure if place < self._count else None

    def items(self) -> Iterator[tuple[Any, Departure]]:
        """Each agent with its departure, in the order in which they were added."""
        return ((agent, departure) for agent, (_, departure) in list(self._log.items())[: self._count])

    def with_more(self, departures: dict[Any, Departure]) -> Departed:
        """A `Departed` that has these departures too."""
        new = {agent: departure for agent, departure in departures.items() if self.get(agent) is None}
        if not new:
            return self
        if not locked(_LOCK, self._extends_log, new):
            return Departed([*self.items(), *new.items()])
        result = Departed()
        result._log = self._log
        result._count = self._count + len(new)
        return result

    def _extends_log(self, new: dict[Any, Departure]) -> bool:
        """Add departures to the shared log, and return True, unless another chunk has gone on from here."""
        if len(self._log) > self._count:
            return False
        self._log.update({agent: (place, new[agent]) for place, agent in enumerate(new, self._count)})
        return True

    def state(self, copy: bool) -> dict[str, Any] | None:
        """The departures as a state, or None if there are none. Agents of one kind share a blank episode."""
        numbers: dict[Any, int] = {}
        agents = {}
        blanks: list[dict[str, Any]] = []
        for agent, departure in self.items():
            kind = _kind_of(departure.blank)
            if kind not in numbers:
                numbers[kind] = len(blanks)
                blanks.append(departure.blank._state(copy))
            agents[agent] = (
                departure.ended,
                departure.steps,
                departure.terminated,
                departure.truncated,
                departure.episode_id,
                departure.module_id,
                numbers[kind],
            )
        return {"agents": agents, "blanks": blanks} if agents else None

    @staticmethod
    def restored(state: Mapping[str, Any] | None) -> Departed:
        """The departures in a state."""
        if state is None:
            return Departed()
        blanks = [restored(SingleAgentEpisode, blank, True) for blank in state["blanks"]]
        departures = {}
        for agent, (ended, steps, terminated, truncated, episode_id, module_id, kind) in state["agents"].items():
            departures[agent] = Departure(
                ended=ended,
                steps=steps,
                terminated=terminated,
                truncated=truncated,
                episode_id=episode_id,
                module_id=module_id,
                blank=blanks[kind],
            )
        return Departed(departures.items())


def _kind_of(blank: SingleAgentEpisode) -> tuple[Any, ...]:
    """A key that is equal for blank episodes with the same layouts, spaces and extras."""
    fields = [(getattr(buffer._store, "layout", None), id(buffer.space)) for buffer in blank._buffers()]
    return (*fields, *blank.extra_model_outputs)
