"""Paths: names such as "obs.wrist" or "obs.0", which stand for a part of a field."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from lookback.items.layout import Layout, layout_for
from lookback.items.structure import Path, Structure, branch
from lookback.text import printable

LayoutOf: TypeAlias = Callable[[Any], "Layout | None"]  # The layout of the field with a key, if there is one.

WHOLE: tuple[Path, ...] = ((),)  # The paths that name all of a field.
_MOST_PATHS_SHOWN = 20


class Part(NamedTuple):
    """A key of batches, and the way to a part of its items. An empty path leads to the whole."""

    key: Any
    path: Path = ()

    def covers(self, other: Part) -> bool:
        """Whether the other is this part, or lies within it."""
        return bool(self.key == other.key) and other.path[: len(self.path)] == self.path

    def overlaps(self, other: Part) -> bool:
        return self.covers(other) or other.covers(self)


def is_path(name: Any) -> bool:
    """Whether a name may be a path. It is not if a field has that very name."""
    return isinstance(name, str) and "." in name


def starts_with_key(name: Any, key: str) -> bool:
    """Whether a name is this key, or a path into it."""
    return isinstance(name, str) and name.partition(".")[0] == key


def part_named(name: Any, layout_of: LayoutOf) -> Part:
    """The part that a name stands for. A name that is no path into these fields stands for the whole of itself."""
    if not is_path(name) or layout_of(name) is not None:
        return Part(name)
    readings = [Part(key, path) for key, layout, rest in _starts(name, layout_of) for path in _spelled(layout, rest)]
    if len(readings) > 1:
        both = " and ".join(str([key, *path]) for key, path in readings[:2])
        raise ValueError(printable(f"the path {name!r} has two readings, {both}; name the field, and index the batch"))
    return readings[0] if readings else Part(name)


def paths_near(name: Any, layout_of: LayoutOf) -> list[str] | None:
    """For an error message, the paths of the field that a name starts with. None if it starts with none."""
    for key, layout, _ in _starts(name, layout_of) if is_path(name) else ():
        return [dotted(key, path) for path in layout.paths[:_MOST_PATHS_SHOWN]]
    return None


def dotted(key: Any, path: Path) -> str:
    """The name of a part."""
    return ".".join(map(str, (key, *path)))


@lru_cache(maxsize=256)
def layout_at(layout: Layout, path: Path) -> tuple[Layout, tuple[int, ...]]:
    """The layout of one part of the items, and the indices of its leaves."""
    structure = layout.structure
    for key in path:
        structure = structure.children[structure.keys.index(key)]
    return _with_leaves(layout, structure, [path])


@lru_cache(maxsize=256)
def layout_with_only(layout: Layout, paths: tuple[Path, ...]) -> tuple[Layout, tuple[int, ...]]:
    """The layout of the items less all other parts, and the indices of the leaves that are left.

    A tuple of which only parts are named becomes a dict by position.
    """
    return _with_leaves(layout, _pruned(layout.structure, paths), paths)


def _with_leaves(layout: Layout, structure: Structure, paths: Iterable[Path]) -> tuple[Layout, tuple[int, ...]]:
    indices = [index for index, own in enumerate(layout.paths) if any(own[: len(path)] == path for path in paths)]
    return layout_for(structure, tuple(layout.leaves[index] for index in indices)), tuple(indices)


def _pruned(structure: Structure, paths: tuple[Path, ...]) -> Structure:
    if () in paths:
        return structure
    within = {key: tuple(path[1:] for path in paths if path[0] == key) for key in structure.keys}
    pairs = zip(structure.keys, structure.children, strict=True)
    return branch(dict, {key: _pruned(child, within[key]) for key, child in pairs if within[key]})


def _starts(name: str, layout_of: LayoutOf) -> Iterator[tuple[str, Layout, str]]:
    """Each field whose key and a dot start the name, with the rest of the name."""
    for place, character in enumerate(name):
        if character == "." and (layout := layout_of(name[:place])) is not None:
            yield name[:place], layout, name[place + 1 :]


@lru_cache(maxsize=1024)
def _spelled(layout: Layout, text: str) -> list[Path]:
    """The paths within an item that are written as this text."""

    def within(structure: Structure, rest: str) -> Iterator[Path]:
        for key, child in zip(structure.keys, structure.children, strict=True):
            if rest == str(key):
                yield (key,)
            elif rest.startswith(f"{key}."):
                yield from ((key, *path) for path in within(child, rest[len(f"{key}.") :]))

    return list(within(layout.structure, text))
