"""The tables within nested columns, as HDF5 and zarr have them: one flat table, or a group for each episode."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

from lookback.packed.flat.columns import Column, Group, Single, Table
from lookback.packed.flat.names import has_actions

Tables = Callable[[], Iterator[Table]]  # Each call goes through them anew.


def natural_order(name: Any) -> list[Any]:
    """A key for sorting by which `demo_2` comes before `demo_10`."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", str(name)))]


def tables_in(
    columns: dict[Any, Column], name: str, names: Mapping[str, Any], is_episode: bool = False
) -> tuple[Tables, list[str]]:
    """The tables within some columns, and the names of what lies outside them.

    Args:
        is_episode: Whether the columns stand for one episode, if they turn out to be one table.
    """
    if has_actions(columns, names):
        return lambda: iter([Table(columns, name, is_episode)]), []
    data, meta = columns.get("data"), columns.get("meta")
    if isinstance(data, Group) and isinstance(meta, Group) and has_actions(data.found(), names):  # diffusion_policy's.
        rest = {key: column for key, column in columns.items() if key not in ("data", "meta")}
        return lambda: iter([Table(rest | meta.parts | data.parts, name)]), []
    # The groups of episodes may lie at the top, or within one group, which robomimic calls "data".
    parents = chain([("", columns)], ((key, own.found()) for key, own in columns.items() if isinstance(own, Group)))
    for parent, within in parents:
        episodes = {
            key: own for key, own in within.items() if isinstance(own, Group) and has_actions(own.found(), names)
        }
        if episodes:
            prefix = f"{parent}/" if parent else ""
            unused = [
                f"{prefix}{key}" for key, own in within.items() if key not in episodes and not isinstance(own, Single)
            ]
            unused += [
                str(key) for key, own in columns.items() if parent and key != parent and not isinstance(own, Single)
            ]
            return _of_groups(episodes, f"{name}, {prefix}" if name else prefix), unused
    return lambda: iter([Table(columns, name, is_episode)]), []


def _of_groups(groups: dict[Any, Group], prefix: str) -> Tables:
    return lambda: (Table(groups[key].found(), f"{prefix}{key}", True) for key in sorted(groups, key=natural_order))
