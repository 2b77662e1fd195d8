"""A list of items that share no layout: infos, and items that differ in structure before `finalize()`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from lookback.buffers.indexing import Positions
from lookback.items.values import copy_value


class _NoLayout:
    @staticmethod
    def read(entries: list[Any], position: int) -> Any:
        return copy_value(entries[position])

    @staticmethod
    def write(entries: list[Any], position: int, item: Any) -> None:
        """No item takes the fast way in."""


class _InfoLayout(_NoLayout):
    @staticmethod
    def read(entries: list[Any], position: int) -> Any:
        return copy_value(entries[position], True)


class Objects:
    """The counterpart of `Columns`: the first `size` entries of `arrays` are items, and any more are left over.

    Stored items are never changed or handed out, so lists may share them.
    """

    __slots__ = ("are_infos", "arrays", "layout", "size")

    def __init__(self, entries: list[Any], size: int, are_infos: bool = False) -> None:
        self.arrays = entries
        self.size = size
        self.are_infos = are_infos
        self.layout = _InfoLayout if are_infos else _NoLayout

    def item(self, position: int) -> Any:
        return self.layout.read(self.arrays, position)

    def items(self) -> list[Any]:
        return [self.item(position) for position in range(self.size)]

    def rows(self) -> list[Any]:
        """The items themselves, for use within the package."""
        return self.arrays[: self.size]

    def part(self, start: int, stop: int) -> Objects:
        return Objects(self.arrays[start:stop], stop - start, self.are_infos)

    def fork(self) -> Objects:
        return self.part(0, self.size)

    def extended(self, items: Iterable[Any]) -> Objects:
        """These items and some more, which nobody else may change."""
        self.arrays[self.size :] = items
        return Objects(self.arrays, len(self.arrays), self.are_infos)

    def put(self, positions: Positions, items: list[Any]) -> None:
        for position, item in zip(positions, items, strict=True):
            self.arrays[position] = item

    def without(self, position: int) -> Objects:
        del self.arrays[position]
        self.size -= 1
        return self
