"""What the reader asks of a place that holds steps.

A row names a step in every store of the source, and in `stores["obs"]` the observation that the step starts from. That
store has further rows, for the last observations of episodes, which no step starts from.

Where there is no row, a source gives one of three negative numbers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from lookback.items.values import Array
from lookback.storage.store import Store

Batch: TypeAlias = dict[Any, Any]

START = -1  # It would lie before the start of the episode.
LOST = -2  # It lies in the episode, before the steps that are stored.
END = -3  # It would lie after the last stored observation.


class Timeline(Protocol):
    """Which rows lie at which offsets in time from some steps. An offset never leads into another episode."""

    def around(self, rows: Array, offsets: Sequence[int]) -> Array:
        """For each step, the row at each of these ascending offsets: an array of shape (steps, offsets)."""

    def nearest(self, rows: Array, offset: int) -> Array:
        """For each step, the step at this offset or, if there is none, the stored step that is nearest to it."""


class Source(Timeline, Protocol):
    """A timeline, and what is in its rows."""

    @property
    def stores(self) -> Mapping[Any, Store]:
        """`obs`, `action`, `reward`, `terminated`, `truncated` and the extras."""

    @property
    def longest(self) -> int:
        """No episode has more stored steps than this."""

    def after(self, rows: Array) -> Array:
        """What `around` gives for the offset 1, which most reads need and nothing else. It takes any row."""
