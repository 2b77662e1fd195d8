"""`across=True`: rows of consecutive steps that go on into the next episode, as world models want them.

Think of all segments in a circle, each followed by its last observation. A row is a stretch of that circle.
"""

from __future__ import annotations

import numpy as np

from lookback.arguments import flag
from lookback.batches.sequences import Sequences
from lookback.batches.source import END, LOST, Batch, EpisodeIndex, Source
from lookback.items.values import Array
from lookback.memory import check_padding


class SequencesAcross(Sequences):
    """The read of sequences that cross episodes. A position whose stack lacks evicted frames is padding."""

    def __init__(self, length: int, burn_in: int, full: bool, stack: int, pad: str, keys: object = None) -> None:
        super().__init__(length, burn_in, full, stack, pad, keys)
        if self.full:
            raise ValueError("full: expected False with across=True, whose rows are all filled; found True")

    def batch(self, source: Source, rows: Array) -> Batch:
        episode_index = source.episode_index()
        segments, indices = _stretches(episode_index, rows, self.burn_in, self.burn_in + self.length + 1)
        is_step = indices < episode_index.lengths(segments)
        # For a last observation, this is the step that leads to it.
        steps = episode_index.rows_at(segments, indices - ~is_step)
        observed = self._observed(source, steps, is_step)
        valid = is_step & (observed.reshape(*steps.shape, -1)[..., -1] >= 0)
        valid = np.ascontiguousarray(valid[:, :-1])
        batch = self._fields(source, steps, valid, lambda: observed, None)
        return batch | {"valid": valid, "mask": self._mask(source, steps, valid), "first": indices == 0}

    def _further_keys(self) -> tuple[str, ...]:
        return *super()._further_keys(), "first"

    def _check_padding(self, source: Source, count: int, steps: int) -> None:
        """Refuse rows far longer than all stored steps. Their repeats take as much memory as padding."""
        repeated = max(steps - 2 * len(source.stored), 0)
        check_padding(count * self.stack * repeated, self._observed_layout(source).item_bytes)

    def _observed(self, source: Source, steps: Array, is_step: Array) -> Array:
        """The row of the observation at each position, or those of its stack."""
        if self.stack == 1:
            observed = steps.copy()
            observed[~is_step] = source.after(steps[~is_step])
            return observed
        frames = self.frames(source, steps.ravel())
        stacks = np.where(is_step.reshape(-1, 1), frames[:, :-1], frames[:, 1:])
        stacks[stacks[:, 0] == LOST] = END
        return stacks.reshape(*steps.shape, self.stack)


def sequences_read(
    length: int, burn_in: int, full: bool, across: bool, stack: int, pad: str, keys: object
) -> Sequences:
    return (SequencesAcross if flag(across, "across") else Sequences)(length, burn_in, full, stack, pad, keys)


def _stretches(episode_index: EpisodeIndex, rows: Array, before: int, width: int) -> tuple[Array, Array]:
    """The segment and the index in it of `width` positions, of which `before` lie before each of these steps."""
    own, indices = episode_index.places(rows)
    segments, starts = [own], [before - indices]  # Each segment that a row meets, and the position of its index 0.
    while starts[-1].max(initial=0) > 0:
        segments.append(episode_index.neighbours(segments[-1], -1))
        starts.append(starts[-1] - episode_index.lengths(segments[-1]) - 1)
    segments.reverse()
    starts.reverse()
    starts.append(starts[-1] + episode_index.lengths(own) + 1)
    while starts[-1].min(initial=width) < width:
        segments.append(episode_index.neighbours(segments[-1], 1))
        starts.append(starts[-1] + episode_index.lengths(segments[-1]) + 1)
    bounds = np.array(starts).T
    counts = np.diff(bounds.clip(0, width)).ravel()
    by_position = np.array(segments).T.repeat(counts).reshape(-1, width)
    return by_position, np.arange(width) - bounds[:, :-1].repeat(counts).reshape(-1, width)
