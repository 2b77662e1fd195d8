"""Where each agent's sum of advantages ends, in episodes that were recorded with `joint=True`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lookback.arguments import warn
from lookback.batches.advantages import estimates
from lookback.items.values import Array
from lookback.packed.steps import PackedSteps


class Presence(NamedTuple):
    """For each of some steps and each agent."""

    acted: Array
    bootstraps: Array  # It is alive in the next observation.

    def estimates(
        self, rewards: Array, before: Array, after: Array, is_last: Array, gamma: float, lam: float
    ) -> tuple[Array, Array]:
        """As `advantages.estimates`, for each agent. Both are 0 where it did not act."""
        goes_on = self.bootstraps & np.roll(self.acted, -1, 0) & ~is_last[:, None]
        after[~self.bootstraps] = 0
        rewards[~self.acted] = before[~self.acted] = after[~self.acted] = 0
        return estimates(rewards, before, after, ~(goes_on & self.acted), gamma, lam)

    def check_values(self, after: Array, is_last: Array, name: str) -> None:
        """An agent that is cut short before its team bootstraps from a step at which it no longer acts."""
        is_cut = self.acted & self.bootstraps & ~np.roll(self.acted, -1, 0) & ~is_last[:, None]
        if is_cut.any() and not after[is_cut].any():
            warn(f"an agent was truncated, and {name!r} is 0 at its last observation; give it for all that are alive")


def presence_in(steps: PackedSteps, rows: Array) -> Presence | None:
    """None unless these are the steps of a team."""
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
