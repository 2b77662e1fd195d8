"""Steps or episodes as flat columns, for pandas, polars or pyarrow."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import GraphInstance

from lookback.arguments import shown
from lookback.batches.columns import Column, blocks_of
from lookback.batches.source import Source
from lookback.items.layout import Layout
from lookback.items.steps import CORE, extras_of
from lookback.items.structure import Path, Structure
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
        shown_leaves = [index for index, leaf in enumerate(column.layout.leaves) if _is_shown(leaf.dtype, leaf.shape)]
        parts = [[leaves[index] for index in shown_leaves] for _, leaves in column.blocks()] if shown_leaves else []
        for place, index in enumerate(shown_leaves):
            values = np.concatenate([column.layout.allocate(0)[index], *[part[place] for part in parts]])
            _add_numbers(table, _name_of(str(key), column.layout.structure, column.layout.paths[index]), values)
    return table


def _is_shown(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bool:
    return dtype.kind != "O" and math.prod(shape) <= _MOST_NUMBERS


def _name_of(name: str, structure: Structure, path: Path) -> str:
    """As in `obs.pos[0]`."""
    for key in path:
        name += f".{key}" if structure.kind is dict else f"[{key}]"
        structure = structure.children[structure.keys.index(key)]
    return name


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
        for part in blocks_of(range(len(finite)), store.layout) if key == "obs" else ():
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
