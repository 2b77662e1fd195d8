"""Steps or episodes as flat columns, for pandas, polars or pyarrow."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lookback.batches.columns import Column, blocks_of
from lookback.batches.source import Source
from lookback.items.columns import (
    add_key,
    episode_table,
    finite_rows,
    is_per_step,
    may_be_infinite,
    step_table_keys,
    summed_rewards,
)
from lookback.items.values import Array


class Outline(NamedTuple):
    """What a source knows of its episodes, with an entry for each in every array."""

    numbers: Array
    ids: Array
    lengths: Array
    terminated: Array
    truncated: Array
    last_rows: Array  # Those of their last observations.
    agents: Array | None
    owners: Callable[[Array], Array]  # Gives the entry that each step belongs to.
    custom_data: Sequence[Mapping[Any, Any]] = ()


def table_of(source: Source, per: Any, outline: Callable[[], Outline]) -> dict[str, Array]:
    return _per_step(source) if is_per_step(per) else _per_episode(source, outline())


def returns_of(source: Source, owners: Callable[[Array], Array], count: int) -> Array:
    """The sum of the rewards of each of so many episodes, as float64."""
    if "reward" not in source.stores:
        return np.zeros(count)
    column = Column(source, "reward")
    return summed_rewards(column.layout, ((owners(rows), leaves) for rows, leaves in column.blocks()), count)


def _per_step(source: Source) -> dict[str, Array]:
    table: dict[str, Array] = {}
    for key in step_table_keys(source.stores):
        column = Column(source, key)
        add_key(table, key, column.layout, column.blocks_of_leaf)
    return table


def _per_episode(source: Source, outline: Outline) -> dict[str, Array]:
    return episode_table(
        numbers=outline.numbers,
        ids=outline.ids,
        lengths=outline.lengths,
        returns=returns_of(source, outline.owners, len(outline.lengths)),
        terminated=outline.terminated,
        truncated=outline.truncated,
        finite=_are_finite(source, outline),
        agents=outline.agents,
        custom_data=outline.custom_data,
    )


def _are_finite(source: Source, outline: Outline) -> Array:
    finite = np.ones(len(outline.lengths), bool)
    for key, store in source.stores.items():
        if not may_be_infinite(store.layout):
            continue
        for rows, leaves in Column(source, key).blocks():
            finite[outline.owners(rows[~finite_rows(leaves)])] = False
        for part in blocks_of(range(len(finite)), store.layout.leaves) if key == "obs" else ():
            own = slice(part.start, part.stop)
            finite[own] &= finite_rows(store.take(outline.last_rows[own]))
    return finite
