"""Steps or episodes as flat columns, for pandas, polars or pyarrow."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import GraphInstance

from lookback.arguments import shown
from lookback.batches.columns import Column, blocks_of
from lookback.batches.source import Source
from lookback.items.layout import Layout
from lookback.items.steps import CORE, extras_of
from lookback.items.structure import Structure
from lookback.items.values import Array

_MOST_NUMBERS = 256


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


def table_of(source: Source, per: Any, outline: Callable[[], Outline]) -> dict[str, Array]:
    if not isinstance(per, str) or per not in ("step", "episode"):
        raise ValueError(f"per: expected 'step' or 'episode', found {shown(per)}")
    return _per_step(source) if per == "step" else _per_episode(source, outline())


def returns_of(source: Source, owners: Callable[[Array], Array], count: int) -> Array:
    """The sum of the rewards of each of so many episodes, as float64."""
    if "reward" not in source.stores:
        return np.zeros(count)
    column = Column(source, "reward")
    if column.layout.paths != [()]:
        raise TypeError(f"rewards: expected numbers or arrays, found {column.layout}")
    returns = np.zeros((count, *column.layout.leaves[0].shape))
    for rows, (rewards,) in column.blocks():
        np.add.at(returns, owners(rows), rewards.astype(np.float64))
    return returns


def _per_step(source: Source) -> dict[str, Array]:
    table: dict[str, Array] = {}
    for key in dict.fromkeys(["episode", "t", *CORE, *extras_of(source.stores)]):
        if key in CORE and key not in source.stores:
            continue
        column = Column(source, key)
        names = _leaf_names(str(key), column.layout.structure)
        for index, (name, leaf) in enumerate(zip(names, column.layout.leaves, strict=True)):
            if _is_shown(leaf.dtype, leaf.shape):
                no_rows = np.zeros((0, *leaf.shape), leaf.dtype)
                _add_numbers(table, name, np.concatenate([no_rows, *column.blocks_of_leaf(index)]))
    return table


def _is_shown(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bool:
    return dtype.kind != "O" and math.prod(shape) <= _MOST_NUMBERS


def _leaf_names(name: str, structure: Structure) -> Iterator[str]:
    """The name of each leaf of a field, as in `obs.pos[0]`."""
    if structure.kind in (None, object):
        yield name
    for key, child in zip(structure.keys, structure.children, strict=True):
        yield from _leaf_names(f"{name}.{key}" if structure.kind is dict else f"{name}[{key}]", child)


def _add_numbers(table: dict[str, Array], name: str, values: Array) -> None:
    """Add a column for each number of a leaf."""
    for index in np.ndindex(values.shape[1:]):
        own = f"{name}[{','.join(map(str, index))}]" if index else name
        while own in table:  # An extra may be called "obs.pos".
            own += "_"
        table[own] = np.ascontiguousarray(values[(slice(None), *index)])


def _per_episode(source: Source, outline: Outline) -> dict[str, Array]:
    table = {"episode": outline.numbers.copy(), "id": outline.ids.copy(), "length": outline.lengths.copy()}
    _add_numbers(table, "return", returns_of(source, outline.owners, len(outline.lengths)))
    table |= {"terminated": outline.terminated.copy(), "truncated": outline.truncated.copy()}
    table["finite"] = _are_finite(source, outline)
    return table if outline.agents is None else table | {"agent": outline.agents.copy()}


def _are_finite(source: Source, outline: Outline) -> Array:
    finite = np.ones(len(outline.lengths), bool)
    for key, store in source.stores.items():
        if not _may_be_infinite(store.layout):
            continue
        for rows, leaves in Column(source, key).blocks():
            finite[outline.owners(rows[~finite_rows(leaves)])] = False
        for part in blocks_of(range(len(finite)), store.layout.leaves) if key == "obs" else ():
            own = slice(part.start, part.stop)
            finite[own] &= finite_rows(store.take(outline.last_rows[own]))
    return finite


def _may_be_infinite(layout: Layout) -> bool:
    return any(dtype.kind in "fcO" for dtype in layout.dtypes)


def finite_rows(leaves: list[Array]) -> Array:
    """Which rows have no NaN and no infinity."""
    finite = np.ones(len(leaves[0]), bool)
    for leaf in leaves:
        if leaf.dtype.kind == "O":
            finite &= np.array([_is_finite(row) for row in leaf], bool)
        elif leaf.dtype.kind in "fc" and not (by_number := np.isfinite(leaf)).all():
            finite &= by_number.reshape(len(leaf), -1).all(1)
    return finite


def _is_finite(value: Any) -> bool:
    """Of an item that varies in length, such as a graph."""
    if isinstance(value, (float, complex, np.inexact)) or (isinstance(value, np.ndarray) and value.dtype.kind in "fc"):
        return bool(np.isfinite(value).all())
    if isinstance(value, np.ndarray):
        return value.dtype.kind != "O" or all(map(_is_finite, value.flat))
    if isinstance(value, (dict, list, tuple, GraphInstance)):
        return all(map(_is_finite, value.values() if isinstance(value, dict) else value))
    return True
