"""Columns for users: the read-only ones of `x[key]`, and the flat ones of `table()` with their names.

An episode, packed episodes and a replay buffer each find their own values, and all lay them out by these rules.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

from lookback.arguments import shown
from lookback.items.labels import fits_a_cell, table_columns
from lookback.items.layout import Layout
from lookback.items.paths import dotted
from lookback.items.steps import CORE, STEP_KEYS, extra_names, field_of
from lookback.items.structure import Structure
from lookback.items.values import Array, own_objects

FACTS = ("t", "episode", "step_id")  # Keys that are worked out, not stored. A stored field of such a name wins.

_MOST_NUMBERS = 256


def read_only(layout: Layout, leaves: list[Array]) -> Any:
    """Leaves as a column for a user. It refuses a write, which would else be lost in silence."""
    views = [leaf.view() for leaf in own_objects(leaves)]
    for view in views:
        view.flags.writeable = False
    return layout.build(views)


def column_keys(fields: Collection[Any]) -> list[str]:
    """What `x.keys()` gives for steps that have these fields: the keys of their transitions."""
    keys = [key for key in STEP_KEYS if field_of(key) in fields] + extra_names(fields)
    return [key for key in keys if isinstance(key, str)]


def completions(keys: list[str], layout_of: Callable[[str], Layout | None]) -> list[str]:
    """What IPython offers within `x["`: these keys, the paths into them, and the keys that are worked out."""
    names = []
    for key in keys:
        layout = layout_of(key)
        for path in layout.paths if layout and layout.paths else [()]:
            names += [dotted(key, path[:depth]) for depth in range(len(path) + 1)]
    return list(dict.fromkeys([*names, *FACTS]))


def is_per_step(per: Any) -> bool:
    """Whether the argument `per` of `table` asks for a row per step, and not per episode."""
    if not isinstance(per, str) or per not in ("step", "episode"):
        raise ValueError(f"per: expected 'step' or 'episode', found {shown(per)}")
    return per == "step"


def step_table_keys(fields: Collection[Any]) -> list[Any]:
    """The keys of a table of steps that have these fields, in the table's order."""
    return list(dict.fromkeys(["episode", "t", *[key for key in CORE if key in fields], *extra_names(fields)]))


def add_key(
    table: dict[str, Array], key: Any, layout: Layout, blocks_of_leaf: Callable[[int], Iterable[Array]]
) -> None:
    """Add a column for each number or text of a key. Large leaves are left out, and so are ragged ones."""
    names = leaf_names(str(key), layout.structure)
    for index, (name, leaf) in enumerate(zip(names, layout.leaves, strict=True)):
        if math.prod(leaf.shape) > _MOST_NUMBERS:
            continue
        blocks = []
        for block in blocks_of_leaf(index):
            if block.dtype.kind == "O" and not all(map(fits_a_cell, block.flat)):
                break
            blocks.append(block)
        else:
            if leaf.dtype.kind != "O" or any(map(len, blocks)):
                _add_numbers(table, name, np.concatenate([np.zeros((0, *leaf.shape), leaf.dtype), *blocks]))


def episode_table(
    *,
    numbers: Array,
    ids: Array,
    lengths: Array,
    returns: Array,
    terminated: Array,
    truncated: Array,
    finite: Array,
    agents: Array | None,
    custom_data: Sequence[Mapping[Any, Any]],
) -> dict[str, Array]:
    """A table with a row per episode, from arrays that have an entry for each."""
    table = {"episode": numbers.copy(), "id": ids.copy(), "length": lengths.copy()}
    _add_numbers(table, "return", returns)
    table |= {"terminated": terminated.copy(), "truncated": truncated.copy(), "finite": finite}
    return table | ({} if agents is None else {"agent": agents.copy()}) | table_columns(custom_data)


def summed_rewards(layout: Layout, blocks: Iterable[tuple[Array, list[Array]]], count: int) -> Array:
    """The returns of so many episodes, as float64. Each block has the episode and the reward leaves of some steps."""
    if layout.paths != [()]:
        raise TypeError(f"rewards: expected numbers or arrays, found {layout}")
    returns = np.zeros((count, *layout.leaves[0].shape))
    for owners, (rewards,) in blocks:
        np.add.at(returns, owners, rewards.astype(np.float64))
    return returns


def may_be_infinite(layout: Layout) -> bool:
    """Whether items of this layout can hold a NaN or an infinity."""
    return any(dtype.kind in "fcO" for dtype in layout.dtypes)


def finite_rows(leaves: list[Array]) -> Array:
    """Which rows have no NaN and no infinity."""
    finite = np.ones(len(leaves[0]), bool)
    for leaf in leaves:
        if leaf.dtype.kind == "O":
            finite &= np.array([is_finite(row) for row in leaf], bool)
        elif leaf.dtype.kind in "fc" and not (by_number := np.isfinite(leaf)).all():
            finite &= by_number.reshape(len(leaf), -1).all(1)
    return finite


def is_finite(value: Any) -> bool:
    """Whether an item of any kind, such as a graph, has no NaN and no infinity."""
    if isinstance(value, (float, complex, np.inexact)) or (isinstance(value, np.ndarray) and value.dtype.kind in "fc"):
        return bool(np.isfinite(value).all())
    if isinstance(value, np.ndarray):
        return value.dtype.kind != "O" or all(map(is_finite, value.flat))
    if isinstance(value, (dict, list, tuple, GraphInstance)):
        return all(map(is_finite, value.values() if isinstance(value, dict) else value))
    return True


def leaf_names(name: str, structure: Structure) -> Iterator[str]:
    """The name of each leaf of a field, as in `obs.pos[0]`."""
    if structure.kind in (None, object):
        yield name
    for key, child in zip(structure.keys, structure.children, strict=True):
        yield from leaf_names(f"{name}.{key}" if structure.kind is dict else f"{name}[{key}]", child)


def _add_numbers(table: dict[str, Array], name: str, values: Array) -> None:
    """Add a column for each number of a leaf."""
    for index in np.ndindex(values.shape[1:]):
        own = f"{name}[{','.join(map(str, index))}]" if index else name
        while own in table:  # An extra may be called "obs.pos".
            own += "_"
        table[own] = np.ascontiguousarray(values[(slice(None), *index)])
