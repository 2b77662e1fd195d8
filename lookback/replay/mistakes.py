"""Two mistakes of a loop around `add_step`, which would else give wrong steps in silence.

`add_step` is not told how an env resets, so both are known by a pattern that no right loop keeps up. A caller who
passes `first` has said what is meant, and one who passes `mask` has seen to the resets.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lookback.items.values import Array

_SUSPECT_RESETS = 8
_SUSPECT_RESTARTS = 100
_CLEARED = -1


class Suspicions(NamedTuple):
    """What the steps so far suggest.

    Attributes:
        resets: For each env, how many of its ends were followed by what looks like a reset; -1 once one was not. It is
            None when no env is in doubt any more.
        restarts: How many calls in a row have broken off every running episode.
    """

    resets: Array | None
    restarts: int = 0

    @staticmethod
    def at_start(envs: int) -> Suspicions:
        return Suspicions(np.zeros(envs, np.int64))

    @property
    def are_open(self) -> bool:
        """Whether even a step that follows on from the one before could change them."""
        return self.resets is not None or self.restarts > 0

    def after_call(self, has_ended: Array, differs: Array | None, rewards: Array, moves: Array | None) -> Suspicions:
        """The suspicions after one more step of some envs, or a `ValueError`.

        Args:
            has_ended: Whose previous step ended its episode.
            differs: Whose `obs` is not its previous `next_obs`; None if nobody's.
            moves: Whose `next_obs` is not its `obs`, likewise. A step that stands still says nothing about resets.
        """
        resets = self.resets if moves is None else self._resets_after(has_ended & moves, differs, rewards)
        return Suspicions(resets, self._restarts_after(has_ended, differs))

    def _resets_after(self, has_ended: Array, differs: Array | None, rewards: Array) -> Array | None:
        if self.resets is None or not np.count_nonzero(has_ended):
            return self.resets
        is_like_reset = ~rewards.reshape(len(rewards), -1).any(1) & (self.resets != _CLEARED)
        if differs is not None:
            is_like_reset &= ~differs
        resets = np.where(has_ended, np.where(is_like_reset, self.resets + 1, _CLEARED), self.resets)
        if resets.max() >= _SUSPECT_RESETS:
            raise ValueError(
                f"each of the first {_SUSPECT_RESETS} ends of env {resets.argmax()} was followed by a step of reward 0 "
                "from that end's next_obs: those are the resets of next-step autoreset, and no steps. Leave them out "
                "with mask=~done, where done is that of the call before; if they are steps, say so with first="
            )
        return None if resets.max() == _CLEARED else resets

    def _restarts_after(self, has_ended: Array, differs: Array | None) -> int:
        if differs is None or has_ended.all() or not (differs | has_ended).all():
            return 0
        if self.restarts + 1 >= _SUSPECT_RESTARTS:
            raise ValueError(
                f"{_SUSPECT_RESTARTS} steps in a row each started an episode, as obs was not the previous next_obs, so "
                "n-step returns and stacks would be wrong; pass the same values on, or say first=True if it is meant"
            )
        return self.restarts + 1
