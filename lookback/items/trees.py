"""Mapping over nested values with dm-tree, which is imported on first use: the hot paths do without it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """The value with its dicts, lists and tuples rebuilt, and `function` applied to all else."""
    import tree

    def visit(node: Any) -> Any:
        if isinstance(node, Mapping):  # dm-tree sorts keys, which fails if they are of several types.
            return {key: map_leaves(function, entry) for key, entry in node.items()}
        if isinstance(node, (list, tuple)):
            return None  # Tells dm-tree to go on into it.
        result = function(node)
        return tree.MAP_TO_NONE if result is None else result

    return tree.traverse(visit, value)


def all_leaves(value: Any) -> list[Any]:
    """What `map_leaves` would apply its function to, in that order."""
    leaves: list[Any] = []
    map_leaves(leaves.append, value)
    return leaves


def map_together(function: Callable[[tuple[Any, ...]], Any], values: list[Any]) -> Any:
    """The first value, with each leaf replaced by `function` of that leaf of every value. Dicts are matched by key."""
    first = values[0]
    if isinstance(first, Mapping):
        return {key: map_together(function, [value[key] for value in values]) for key in first}
    if isinstance(first, tuple):
        entries = [map_together(function, list(column)) for column in zip(*values, strict=True)]
        return type(first)(*entries) if hasattr(first, "_fields") else tuple(entries)
    return function(tuple(values))
