"""A list of items that share no layout: infos, and items that differ in structure before `finalize()`."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

from lookback.commits import Write, nothing
from lookback.items.values import copy_value


class ObjectList:
    """What a buffer holds in place of an `ArrayStore`. The first `size` entries are items, and any more are left over.

    Stored items are never changed or handed out, so lists may share them.
    """

    __slots__ = ("_entries", "are_infos", "size")

    def __init__(self, entries: list[Any], size: int, are_infos: bool = False) -> None:
        self._entries = entries
        self.size = size
        self.are_infos = are_infos

    def entries(self) -> list[Any]:
        """The items themselves, to read and not to change."""
        return self._entries[: self.size]

    def item(self, position: int) -> Any:
        """A copy of one item. Objects within an info may be a simulator's handles, and are kept."""
        return copy_value(self._entries[position], self.are_infos)

    def newest(self) -> Any:
        return self.item(self.size - 1)

    def items(self) -> list[Any]:
        return [self.item(position) for position in range(self.size)]

    def part(self, start: int, stop: int) -> ObjectList:
        return ObjectList(self._entries[start:stop], stop - start, self.are_infos)

    def fork(self) -> ObjectList:
        return self.part(0, self.size)

    def stage(self, item: Any) -> None:
        """Decline the fast way of appending, for each item must be copied first."""

    def with_spares(self, count: int) -> list[Any]:
        """The entries themselves, with at least that many after the items. Raising `size` shows what is put there."""
        self._entries += [None] * (self.size + count - len(self._entries))
        return self._entries

    def extended(self, items: Iterable[Any]) -> ObjectList:
        """These items and some more, which nobody else may change."""
        self._entries[self.size :] = items
        return ObjectList(self._entries, len(self._entries), self.are_infos)

    def put(self, positions: Iterable[int], items: list[Any]) -> None:
        for position, item in zip(positions, items, strict=True):
            self._entries[position] = item

    def plan_removal(self, position: int) -> tuple[ObjectList, Write]:
        """The list without one item, and the write that closes the gap in it."""
        result = ObjectList(self._entries, self.size - 1, self.are_infos)
        later = self._entries[position + 1 : self.size]
        return result, partial(result.put, range(position, result.size), later) if later else nothing
