"""What the reader asks of a place that holds steps.

A row names a step in every store of the source, and in `stores["obs"]` the observation that the step starts from. That
store has further rows, for the last observations of episodes, which no step starts from.

Where there is no row, a source gives one of three negative numbers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias

from numpy.random import BitGenerator, Generator, SeedSequence

from lookback.items.values import Array
from lookback.storage.store import Store


class SupportsArray(Protocol):
    """An array of NumPy, torch or JAX."""

    def __array__(self) -> Any: ...


Numbers: TypeAlias = "Sequence[Any] | SupportsArray"
Batch: TypeAlias = dict[Any, Any]
Pad: TypeAlias = Literal["zeros", "repeat"]
Offsets: TypeAlias = "Sequence[int] | Array"
Ids: TypeAlias = "Sequence[int] | SupportsArray"
Seed: TypeAlias = "int | Sequence[int] | Array | SeedSequence | BitGenerator | Generator | None"

START = -1  # It would lie before the start of the episode.
LOST = -2  # It lies in the episode, before the steps that are stored.
END = -3  # It would lie after the last stored observation.


class Timeline(Protocol):
    """Which rows lie at which offsets in time from some steps. An offset never leads into another episode."""

    def around(self, rows: Array, offsets: Sequence[int]) -> Array:
        """For each step, the row at each of these ascending offsets: an array of shape (steps, offsets)."""

    def nearest(self, rows: Array, offset: int) -> Array:
        """For each step, the step at this offset or, if there is none, the stored step that is nearest to it."""


class EpisodeIndex(Protocol):
    """The segments of a source, in the order of their oldest steps.

    A segment is what is stored of one episode, with no gap. A step's index counts from its segment's oldest. The time
    that an answer takes does not depend on the segments' lengths.
    """

    def places(self, rows: Array) -> tuple[Array, Array]:
        """The segment of each step, and its index."""

    def lengths(self, segments: Array) -> Array:
        """How many steps each has."""

    def rows_at(self, segments: Array, indices: Array) -> Array:
        """The reverse of `places`."""

    def neighbours(self, segments: Array, direction: int) -> Array:
        """The segment after each, or for -1 the one before it. After the last comes the first."""


class Source(Timeline, Protocol):
    """A timeline, and what is in its rows."""

    @property
    def stores(self) -> Mapping[Any, Store]:
        """`obs`, `action`, `reward`, `terminated`, `truncated` and the extras."""

    @property
    def stored(self) -> range:
        """The ids of its steps, oldest first. Lookback has none."""

    @property
    def border(self) -> int:
        """The rows from here on are last observations."""

    @property
    def longest(self) -> int:
        """No episode has more stored steps than this."""

    def after(self, rows: Array) -> Array:
        """What `around` gives for the offset 1, which most reads need and nothing else. It takes any row."""

    def unknown_ends(self, terminated_too: bool) -> Store | None:
        """A flag for each row: whether its step leads to an observation that is unknown. None if no step does.

        Nothing bootstraps after a termination, so such a step counts only with `terminated_too`.
        """

    def episode_index(self) -> EpisodeIndex:
        """It holds until the source changes."""

    def rows_of(self, ids: Array) -> Array:
        """The rows of the stored steps with these ids."""

    def fact(self, name: str, rows: Array) -> Array:
        """One of `FACTS` for each step, in a new array. What is no step gives any number."""

    def draw(self, generator: Generator, count: int) -> Array:
        """The rows of some steps, with replacement."""

    def masses_of(self, rows: Array) -> Array | None:
        """What the odds of drawing these steps are in proportion to; None if all have the same."""
