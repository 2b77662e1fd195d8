"""`AgentsWriter`: the way from a multi-agent episode into a replay buffer, one env step at a time."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from lookback.batches.source import START
from lookback.episodes.multi_agent.agents import NAMED_ERRORS, naming
from lookback.episodes.multi_agent.env_step import EnvStep
from lookback.episodes.multi_agent.episode import StagedEnvStep
from lookback.episodes.multi_agent.track import ClosedStep
from lookback.episodes.single import StagedStep
from lookback.items.spaces import Space
from lookback.items.steps import CORE, StepCheck, Steps
from lookback.replay.append import StepAppend
from lookback.replay.buffer import ReplayBuffer
from lookback.replay.segments import Segment, Segments
from lookback.storage.arrays import rows_of_each
from lookback.storage.derived import FLAG


class AgentsWriter:
    """Writes the steps of some agents into one replay buffer. The caller holds the buffer's guard.

    Args:
        agents: Those that the buffer takes; None for all.
    """

    def __init__(self, replay: ReplayBuffer, agents: Collection[Any] | None) -> None:
        self.replay = replay
        self.agents = agents
        self._checks: dict[Any, StepCheck] = {}

    def check_actions(self, step: EnvStep, space_of: Callable[[Any], Space], later: Collection[Any]) -> None:
        """Refuse now the actions and extras that the buffer would refuse once their steps close."""
        ring = self.replay._ring
        actions = {agent: own for agent, own in step.actions.items() if self.agents is None or agent in self.agents}
        stored = ring.fields.layout_of("action")
        if stored is not None and not later and len(ring.stores) == len(CORE) and not any(step.extras.values()):
            scratch = stored.allocate(1)  # An action that `write` takes is just as the buffer stores it.
            actions = {agent: own for agent, own in actions.items() if not stored.write(scratch, 0, own)}
        for agent, action in actions.items():
            if agent not in self._checks:
                self._checks[agent] = StepCheck(None, {**step.ragged, "action": space_of(agent)})
            try:
                ring.fitted(self._checks[agent].checked({**step.extras[agent], "action": action}, ring.fields), later)
            except NAMED_ERRORS as error:
                raise naming(agent, error) from None

    def forget_agents(self) -> None:
        """Drop what it knows of each agent, as an env may make up new ones in every episode."""
        self._checks = {}

    def plan(self, staged: StagedEnvStep) -> ClosedSteps | None:
        """Adding the steps that an env step closes, in one `StepAppend`.

        It gives None unless they are alike, each follows its agent's newest stored step, and no stored step changes.
        The caller then adds the episode as a chunk.
        """
        closed = {}
        for agent, change in staged.changes.items():
            if self.agents is not None and agent not in self.agents:
                continue
            if isinstance(change, ClosedStep):
                closed[agent] = change.step
            elif change.changes_last_step:
                return None
        steps = [closed[agent] for agent in staged.episode._present if agent in closed]  # In the order of a chunk's.
        if len(steps) < len(closed):
            return None
        ring, segments = self.replay._ring, self.replay._segments
        if not steps:
            return ClosedSteps(None, segments, [])
        earlier = [segments.newest(step.episode.id_) for step in steps]
        oldest = ring.oldest
        for step, segment in zip(steps, earlier, strict=True):
            if (
                step.t != 1
                if segment is None
                else (segment.stop != step.t - 1 or segment.is_done or segment.last < oldest)
            ):
                return None
        gathered = _gathered(steps)
        if gathered is None:
            return None
        if not all(earlier):  # An episode starts, so others may have gone.
            segments.prune(oldest)
        before = np.array([START if segment is None else segment.last for segment in earlier])
        t, episodes = np.array([step.t - 1 for step in steps]), ring.episodes[before % ring.capacity]
        append = StepAppend(ring, *ring.fitted(gathered), before, t, episodes)
        later = [
            Segment(step.episode.id_, 0 if segment is None else segment.start, step.t, last, step.flags is not None)
            for step, segment, last in zip(steps, earlier, append.ids.tolist(), strict=True)
        ]
        return ClosedSteps(append, segments, list(zip(earlier, later, strict=True)))


class ClosedSteps:
    """The plan of adding one step of each of some agents. `moves` has each agent's segment before and after."""

    def __init__(
        self, append: StepAppend | None, segments: Segments, moves: list[tuple[Segment | None, Segment]]
    ) -> None:
        self._append = append
        self._segments = segments
        self._moves = moves

    def write(self) -> None:
        if self._append is not None:
            self._append.write()
        for earlier, later in self._moves:
            self._segments.extend(earlier, later)


def _gathered(steps: list[StagedStep]) -> Steps | None:
    """The values of these steps, with a row for each; None unless they all have the same fields and layouts."""
    names = steps[0].extras.keys()
    if any([step.extras.keys() != names for step in steps]):  # noqa: C419
        return None
    observations, actions, rewards, _ = zip(*[step.stores for step in steps], strict=True)
    rows = [step.sizes[1] - 1 for step in steps]  # An agent's fields are in step, so this is the row in each of them.
    places: dict[Any, Any] = {
        "obs": (observations, rows),
        "action": (actions, rows),
        "reward": (rewards, rows),
        **{name: zip(*[step.extras[name] for step in steps], strict=True) for name in names},
        "next_obs": (observations, [row + 1 for row in rows]),
    }
    schema, leaves = [], {}
    for name, (stores, own_rows) in places.items():
        gathered = rows_of_each(stores, own_rows)
        if gathered is None:
            return None
        schema.append((name, stores[0].layout.as_arrays))
        leaves[name] = gathered
    flags = np.zeros((len(steps), 2), bool)
    for place, step in enumerate(steps):
        if step.flags:
            flags[place] = step.flags
    leaves["terminated"], leaves["truncated"] = [flags[:, 0]], [flags[:, 1]]
    return Steps((*schema, ("terminated", FLAG), ("truncated", FLAG)), leaves)
