"""The chunks of packed steps, in their order."""

from __future__ import annotations

from lookback.items.values import Array


class PackedLineup:
    """A `Lineup` whose runs are the chunks that have steps, less their lookback."""

    def __init__(self, starts: Array, lengths: Array) -> None:
        self._starts = starts[lengths > 0]
        self._lengths = lengths[lengths > 0]

    def places(self, rows: Array) -> tuple[Array, Array]:
        runs = self._starts.searchsorted(rows, "right") - 1
        return runs, rows - self._starts[runs]

    def lengths(self, runs: Array) -> Array:
        return self._lengths[runs]

    def rows_at(self, runs: Array, indices: Array) -> Array:
        return self._starts[runs] + indices

    def neighbours(self, runs: Array, direction: int) -> Array:
        return (runs + direction) % len(self._starts)  # type: ignore[no-any-return]
