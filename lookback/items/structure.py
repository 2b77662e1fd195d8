"""The dicts and tuples of an item: finding them, and taking an item apart into its leaves."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from gymnasium.spaces import GraphInstance

from lookback.arguments import shown
from lookback.items.spaces import Space, subspace, varies
from lookback.items.values import check_depth
from lookback.text import printable

Path: TypeAlias = tuple[Any, ...]


class Structure(NamedTuple):
    """One level of an item. `kind` is dict, a tuple type, None for a leaf, or object for a leaf that holds anything."""

    kind: type | None
    keys: tuple[Any, ...] = ()
    children: tuple[Structure, ...] = ()
    key_types: tuple[type, ...] = ()  # Structures are cache keys, where 1 must not stand in for True.


LEAF = Structure(None)
OPAQUE = Structure(object)


def is_branch(value: Any) -> bool:
    """Whether a value is structure, and not a leaf."""
    return isinstance(value, (dict, tuple, Mapping)) and not isinstance(value, GraphInstance)


def structure_of(value: Any, space: Space | None, depth: int = 0) -> Structure:
    """The structure of an item, or of a batch. The space only tells which leaves vary in length."""
    if varies(space):
        return OPAQUE
    if not is_branch(value):
        return LEAF
    check_depth(depth + 1)
    kind: type = dict
    keys = value
    if isinstance(value, tuple):
        kind = type(value) if hasattr(value, "_fields") else tuple
        keys = range(len(value))
    return branch(kind, {key: structure_of(value[key], subspace(space, key), depth + 1) for key in keys})


def branch(kind: type, children: Mapping[Any, Structure]) -> Structure:
    """The structure of a dict or tuple, from those of its entries."""
    return Structure(kind, tuple(children), tuple(children.values()), tuple(map(type, children)))


def with_opaque(structure: Structure, flags: Iterator[bool]) -> Structure:
    """The same structure, with the leaves that are opaque given by `flags`."""
    if structure.kind in (None, object):
        return OPAQUE if next(flags, False) else LEAF
    return structure._replace(children=tuple([with_opaque(child, flags) for child in structure.children]))


def leaves_of(structure: Structure, path: Path = ()) -> list[tuple[Path, bool]]:
    """The path of each leaf, and whether the leaf is opaque."""
    if structure.kind in (None, object):
        return [(path, structure.kind is object)]
    parts = zip(structure.keys, structure.children, strict=True)
    return [leaf for key, child in parts for leaf in leaves_of(child, (*path, key))]


def flatten(structure: Structure, value: Any, name: str, path: Path = ()) -> list[Any]:
    """The leaves of a value of this structure. Dict entries are matched by key."""
    kind, keys, children, _ = structure
    if kind is object or (kind is None and not is_branch(value)):
        return [value]
    if kind is dict:
        fits = isinstance(value, (dict, Mapping)) and len(value) == len(keys) and all(key in value for key in keys)
    else:
        fits = kind is not None and isinstance(value, tuple) and len(value) == len(keys)
    if not fits:
        found = _described(structure_of(value, None)) if is_branch(value) else shown(value)
        raise ValueError(f"{place(name, path)}: expected {_described(structure)}, found {found}")
    leaves = []
    for key, child in zip(keys, children, strict=True):
        leaves += flatten(child, value[key], name, (*path, key))
    return leaves


def place(name: str, path: Path) -> str:
    """Where a leaf is, as one would subscript it: observations['pixels']."""
    return printable(name + "".join(f"[{key!r}]" for key in path))


def _described(structure: Structure) -> str:
    if structure.kind is None:
        return "a single value or array"
    return f"a dict with keys {list(structure.keys)}" if structure.kind is dict else f"a tuple of {len(structure.keys)}"
