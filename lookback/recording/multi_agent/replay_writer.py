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
from lookback.items.steps import StepCheck, Steps
from lookback.replay.append import StepAppend
from lookback.replay.buffer import ReplayBuffer
from lookback.replay.segments import Segment, Segments
from lookback.storage.arrays import ArrayStore
from lookback.storage.derived import FLAG

_GOES_ON = False, False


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
        for agent, action in step.actions.items():
            if self.agents is not None and agent not in self.agents:
                continue
            if agent not in self._checks:
                self._checks[agent] = StepCheck(None, {"action": space_of(agent)})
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
        steps, changes = [], staged.changes
        for agent in staged.episode._tracks | staged.unobserved:
            change = changes.get(agent)
            if change is None or (self.agents is not None and agent not in self.agents):
                continue
            if isinstance(change, ClosedStep):
                steps.append(change.step)
            elif change.changes_last_step:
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
        if None in earlier:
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
    if any(step.extras.keys() != names for step in steps):
        return None
    places: dict[Any, list[Any]] = {
        "obs": [(step.stores[0], step.sizes[0] - 2) for step in steps],
        "action": [step.action for step in steps],
        "reward": [step.reward for step in steps],
        **{name: [step.extras[name] for step in steps] for name in names},
        "next_obs": [step.observation for step in steps],
    }
    form, leaves = [], {}
    for name, own in places.items():
        gathered = ArrayStore.of_rows(own)
        if gathered is None:
            return None
        form.append((name, gathered.layout))
        leaves[name] = gathered.leaves()
    flags = np.array([step.flags or _GOES_ON for step in steps])
    leaves["terminated"], leaves["truncated"] = [flags[:, 0]], [flags[:, 1]]
    return Steps((*form, ("terminated", FLAG), ("truncated", FLAG)), leaves)
