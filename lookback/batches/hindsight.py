"""Hindsight: some sampled rows get a goal that their episode did reach."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache, reduce
from operator import getitem
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.random import Generator

from lookback.arguments import number, shown
from lookback.batches.advantages import floats
from lookback.batches.source import Batch, Source
from lookback.batches.transitions import Span, Transitions, transitions_read
from lookback.items import accessors, dtypes
from lookback.items.layout import Layout
from lookback.items.structure import Path
from lookback.items.values import Array, copy_value, own_objects
from lookback.storage.store import Store


@dataclass(frozen=True)
class Hindsight:
    """How `sample(..., hindsight=)` gives rows another goal. The stored data never changes.

    Args:
        reward: From M achieved goals and M goals, the M rewards.
        terminated: Likewise, whether each step ends its episode. It replaces the stored flag.
        ratio: The chance that a row is relabelled.
        strategy: "future" takes what a step achieved that is drawn evenly from this one to the newest stored of its
            episode. "final" takes what that newest step achieved.
        goal, achieved: The keys of the two in an observation.
    """

    reward: Callable[[Any, Any], Any]
    _: KW_ONLY
    terminated: Callable[[Any, Any], Any] | None = None
    ratio: float = 0.8
    strategy: Literal["future", "final"] = "future"
    goal: Any = "desired_goal"
    achieved: Any = "achieved_goal"

    def __post_init__(self) -> None:
        for name, function in (("reward", self.reward), ("terminated", self.terminated)):
            if not callable(function) and (name == "reward" or function is not None):
                raise TypeError(f"{name}: expected a function of (achieved, goal), found {shown(function)}")
        number(self.ratio, "ratio")
        if not isinstance(self.strategy, str) or self.strategy not in ("future", "final"):
            raise ValueError(f"strategy: expected 'future' or 'final', found {shown(self.strategy)}")
        if self.goal == self.achieved:
            raise ValueError(f"expected two keys for goal and achieved, found {self.goal!r} for both")


class GoalLeaves(NamedTuple):
    """Where the goals lie in an observation."""

    achieved: list[int]  # The places of the achieved goal's leaves,
    paths: list[Path]  # and for each the path of the same leaf of the goal.
    build: Callable[[list[Array]], Any]


class Relabelled(Transitions):
    """Transitions of which some have another goal, and with it other rewards and flags."""

    def __init__(self, hindsight: Hindsight, *options: Any) -> None:
        super().__init__(*options)
        if not isinstance(hindsight, Hindsight):
            raise TypeError(f"hindsight: expected a Hindsight, found {shown(hindsight)}")
        if self.offsets is not None:
            raise ValueError("offsets give stored values, and hindsight changes them; use one of the two")
        self.takes_any_step = self.is_local = False  # The user's functions may fail.
        self.needs_next_obs = True  # It holds what a step achieved.
        self._hindsight = hindsight

    def check(self, source: Source, count: int) -> None:
        super().check(source, count)
        self._goal_leaves(source)

    def unknown_ends(self, source: Source) -> Store | None:
        return source.unknown_ends(True)  # With another goal, a step that terminated may not have.

    def quick_batch(self, source: Source, rows: Array) -> None:
        return None

    def drawn_batch(self, source: Source, rows: Array, generator: Generator) -> Batch:
        chances, fractions = generator.random((len(rows), 2)).T
        chosen = (chances < self._hindsight.ratio).nonzero()[0]
        span = self._span(source, rows)
        if not len(chosen):
            return self._batch(source, rows, span)
        goals = self._achieved(source, self._goal_rows(source, rows[chosen], fractions[chosen]))
        rewards, ends = self._outcomes(source, span, chosen, goals)
        if ends is not None and span.reached:
            span = _stopped(source, span, chosen, ends)
        terminated = source.stores["terminated"].gather(span.path[-1])
        stored = terminated[chosen]
        own = Span([], [reached[chosen] for reached in span.reached], chosen)
        if ends is not None:
            terminated[chosen] = ends.any(0)
        batch = self._data(source, rows, span, terminated) | {"discount": self._discount(span, terminated)}
        if "truncated" in batch:
            batch["truncated"][chosen] |= stored & ~terminated[chosen]
        if "reward" in batch:
            batch["reward"][chosen] = self._sums(rewards, own) if own.reached else rewards[0]
        self._put_goals(source, batch, chosen, goals)
        return batch

    def _relabelling_bytes(self, source: Source) -> int:
        """The bytes of a relabelled hop: two indices, a reward, and two copies each of its goal and achieved goal."""
        leaves = [source.stores["obs"].layout.leaves[index] for index in self._goal_leaves(source).achieved]
        goal_bytes = sum(leaf.nbytes for leaf in leaves)
        return int(self._hindsight.ratio * (3 * 8 + 4 * goal_bytes))

    def _goal_leaves(self, source: Source) -> GoalLeaves:
        return _goal_leaves(source.stores["obs"].layout, self._hindsight.goal, self._hindsight.achieved)

    def _achieved(self, source: Source, rows: Array) -> list[Array]:
        return [source.stores["obs"].take_leaf(index, rows) for index in self._goal_leaves(source).achieved]

    def _goal_rows(self, source: Source, rows: Array, fractions: Array) -> Array:
        """The rows of the observations whose achieved goals become the new goals."""
        episode_index = source.episode_index()
        segments, indices = episode_index.places(rows)
        lengths = episode_index.lengths(segments)
        if (unknown := self.unknown_ends(source)) is not None:
            lengths = lengths - unknown.gather(episode_index.rows_at(segments, lengths - 1))
        left = lengths - indices
        ahead = left - 1 if self._hindsight.strategy == "final" else (fractions * left).astype(np.int64)
        return source.after(episode_index.rows_at(segments, indices + ahead))

    def _outcomes(self, source: Source, span: Span, chosen: Array, goals: list[Array]) -> tuple[Array, Array | None]:
        """For each hop and each chosen row: the new reward, and whether it now terminates."""
        hindsight, build = self._hindsight, self._goal_leaves(source).build
        if span.reached:
            hops, places = np.array([np.ones(len(span.after), bool), *span.reached])[:, chosen].nonzero()
            achieved = self._achieved(source, source.after(np.array(span.path)[hops, chosen[places]]))
            goals = [leaf.take(places, 0) for leaf in goals]
        else:
            achieved = self._achieved(source, span.after[chosen])

        def called(function: Callable[[Any, Any], Any], name: str, shape: tuple[int, ...]) -> Array:
            given = function(*[build(list(map(copy_value, leaves))) for leaves in (achieved, goals)])
            values = floats(given, f"the result of {name}", len(goals[0]), () if shape == (1,) else shape)
            if not span.reached:
                return values.reshape(1, -1, *shape)
            by_hop = np.zeros((len(span.path), len(chosen), *shape))
            by_hop[hops, places] = values.reshape(-1, *shape)
            return by_hop

        rewards = called(hindsight.reward, "reward", source.stores["reward"].layout.leaves[0].shape).astype(np.float32)
        if hindsight.terminated is None:
            return rewards, None
        ends = called(hindsight.terminated, "terminated", ())
        if np.count_nonzero(is_odd := (ends != 0) & (ends != 1)):
            raise ValueError(f"the result of terminated: expected booleans, found {ends[is_odd][0]}")
        return rewards, ends.astype(bool)

    def _put_goals(self, source: Source, batch: Batch, chosen: Array, goals: list[Array]) -> None:
        for path, values in zip(self._goal_leaves(source).paths, goals, strict=True):
            for key in batch.keys() & {"obs", "next_obs"}:
                try:
                    target = reduce(getitem, path, batch[key])
                except KeyError:  # `keys` names only other parts.
                    continue
                if not dtypes.holds(target.dtype, values):
                    found = dtypes.first_not_held(target.dtype, values)
                    raise ValueError(
                        f"hindsight: {path[0]!r} is {target.dtype}, which cannot hold the achieved {found}"
                    )
                (own,) = own_objects([values])
                target[chosen] = own if self.stack == 1 else own[:, None]


def sampling_read(hindsight: Hindsight | None, *options: Any) -> Transitions:
    """The read for the arguments of `sample`."""
    return transitions_read(*options) if hindsight is None else Relabelled(hindsight, *options)


@lru_cache(maxsize=64)
def _goal_leaves(layout: Layout, goal: Any, achieved: Any) -> GoalLeaves:
    structure = layout.structure
    if structure.kind is not dict or not {goal, achieved} <= set(structure.keys):
        raise ValueError(
            f"hindsight: expected observations with the keys {goal!r} and {achieved!r}, found {layout}; "
            "name yours with goal= and achieved="
        )
    leaves = list(zip(layout.paths, layout.leaves, strict=True))
    shapes = [{path[1:]: leaf.shape for path, leaf in leaves if path[0] == key} for key in (goal, achieved)]
    if shapes[0] != shapes[1] or not shapes[0]:
        raise ValueError(f"hindsight: expected {goal!r} and {achieved!r} to have the same shape, found {layout}")
    indices = [layout.paths.index((achieved, *path)) for path in shapes[1]]
    build = accessors.builder(structure.children[structure.keys.index(achieved)])
    return GoalLeaves(indices, [(goal, *path) for path in shapes[1]], build)


def _stopped(source: Source, span: Span, chosen: Array, ends: Array) -> Span:
    """The span with each chosen row stopped at the first hop that `ends` it."""
    path, reached = span.path[:1], []
    has_ended = np.zeros(len(span.after), bool)
    for rows, is_reached, is_end in zip(span.path[1:], span.reached, ends, strict=False):
        has_ended[chosen] |= is_end
        reached.append(is_reached & ~has_ended)
        path.append(np.where(reached[-1], rows, path[-1]))
    return Span(path, reached, source.after(path[-1]))
