"""The advantages of each agent, in episodes that were recorded with `joint=True`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lookback.batches.advantages import estimates
from lookback.items.values import Array
from lookback.packed.steps import PackedSteps


class Presence(NamedTuple):
    """Which agents of a team took part in each step. An agent's own steps are those at which it acted."""

    acted: Array
    bootstraps: Array  # It is alive in the next observation.

    def owners(self, is_end: Array) -> Array:
        """For each step and agent, the own step that a reward paid there belongs to; -1 if the episode has none.

        As in a multi-agent episode, that is the step that is open. If none is, it is the next one, or else the last.
        """
        last, following = _latest(self.acted, is_end), _earliest(self.acted, is_end)
        has_observed = np.roll(_latest(self.bootstraps, is_end), 1, 0) >= last
        return np.where((following >= 0) & ((last < 0) | has_observed), following, last)

    def estimates(
        self, rewards: Array, before: Array, after: Array, is_last: Array, gamma: float, lam: float, stored: str | None
    ) -> tuple[Array, Array]:
        """As `advantages.estimates`, over each agent's own steps. Both results are 0 where it did not act.

        Args:
            stored: The name of the extra that the values are from, if they are.
        """
        agents, rows = self.acted.T.nonzero()
        following = np.where(is_last[rows], -1, np.roll(_earliest(self.acted, is_last), -1, 0)[rows, agents])
        goes_on = following >= 0
        ends = np.flatnonzero(is_last)
        last_seen = _latest(self.bootstraps, is_last)[ends[ends.searchsorted(rows)], agents]
        is_alive = goes_on | (last_seen >= rows)  # An agent may sit out a step with no observation.
        next_values = after[last_seen, agents]
        is_cut = is_alive & ~goes_on & ~is_last[last_seen]
        if stored is not None and is_cut.any() and not next_values[is_cut].any() and before[rows, agents].any():
            raise ValueError(
                f"{stored!r} is 0 at the last observation of each agent that was truncated before its team, so it was "
                "left out there; record it for every agent that is alive, or pass a function as values"
            )
        next_values[goes_on] = before[following[goes_on], agents[goes_on]]
        next_values[~is_alive] = 0
        results = np.zeros((2, *rewards.shape), np.float32)
        results[:, rows, agents] = estimates(
            rewards[rows, agents], before[rows, agents], next_values, ~goes_on, gamma, lam
        )
        return results[0], results[1]


def presence_in(steps: PackedSteps, rows: Array) -> Presence | None:
    """The agents' presence at these rows; None unless these are the steps of a team."""
    obs, acted, reward = (steps.stores.get(key) for key in ("obs", "acted", "reward"))
    if obs is None or acted is None or reward is None or ("alive",) not in obs.layout.paths:
        return None
    place = obs.layout.paths.index(("alive",))
    shape = obs.layout.leaves[place].shape
    if len(shape) != 1 or [leaf.shape for leaf in acted.layout.leaves] != [shape]:
        return None
    if not reward.layout.is_array or reward.layout.leaves[0].shape[:1] != shape:
        return None
    return Presence(acted.gather(rows).astype(bool), obs.take_leaf(place, steps.after(rows)).astype(bool))


def _latest(marked: Array, is_end: Array) -> Array:
    """For each row and column, the latest marked row up to it, with no end between the two; -1 if there is none."""
    found = np.maximum.accumulate(np.where(marked, np.arange(len(marked))[:, None], -1), 0)
    episodes = is_end.cumsum() - is_end
    return np.where(episodes[found] == episodes[:, None], found, -1)


def _earliest(marked: Array, is_end: Array) -> Array:
    """For each row and column, the earliest marked row from it on, with no end between the two; -1 if there is none."""
    backwards = _latest(marked[::-1], np.roll(is_end, 1)[::-1])[::-1]
    return np.where(backwards < 0, -1, len(marked) - 1 - backwards)
