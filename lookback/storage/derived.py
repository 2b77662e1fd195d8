"""Stores that hold no rows of their own, and can only be read."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lookback.items.layout import Layout, layout_of_item
from lookback.items.paths import layout_at, layout_with_only
from lookback.items.structure import Path
from lookback.items.values import Array
from lookback.storage.arrays import ArrayStore
from lookback.storage.store import Encoded, Rows, Store

FLAG = layout_of_item(np.False_)


class ReadOnlyStore(Store):
    """The base of stores that can only be read. A subclass implements `take`."""

    __slots__ = ()

    def view(self, rows: slice) -> list[Array]:
        return self.take(np.arange(*rows.indices(self.size)))

    def put(self, rows: Rows, leaves: Sequence[Array]) -> None:
        raise NotImplementedError

    def grown(self, size: int) -> Store:
        raise NotImplementedError

    def cast(self, layout: Layout) -> Store:
        raise NotImplementedError

    @property
    def nbytes(self) -> int:
        return 0


class Marks(ReadOnlyStore):
    """A store of flags that are true in a few rows, which are given in ascending order."""

    __slots__ = ("_marked",)

    def __init__(self, marked: Array, size: int) -> None:
        self.layout = FLAG
        self.size = size
        self._marked = marked if len(marked) else np.array([size])

    def take(self, rows: Array) -> list[Array]:
        if 16 * rows.size < self.size:
            return [self._marked.take(self._marked.searchsorted(rows), mode="clip") == rows]
        flags = np.zeros(self.size + 1, bool)  # For many rows, spelling all out is faster.
        flags[self._marked] = True
        return [flags.take(rows, mode="clip")]


class Stretches(ReadOnlyStore):
    """A store that reads stretches of another end to end. Each stretch has a start and a count of rows."""

    __slots__ = ("_shifts", "_stops", "_store")

    def __init__(self, store: Store, starts: Array, counts: Array) -> None:
        self._store = store
        self._stops = np.cumsum(counts)
        self._shifts = starts - (self._stops - counts)
        self.layout = store.layout
        self.size = int(self._stops[-1]) if len(counts) else 0

    @staticmethod
    def stopping_at(store: Store, stops: Array, shifts: Array) -> Stretches:
        """The stretches that stop at these rows of the result, and lie so many rows later in the store."""
        result = Stretches(store, stops[:0], stops[:0])
        result._stops, result._shifts, result.size = stops, shifts, int(stops[-1]) if len(stops) else 0
        return result

    def take(self, rows: Array) -> list[Array]:
        return self._store.take(self._rows_in_store(rows))

    def take_leaf(self, index: int, rows: Array) -> Array:
        return self._store.take_leaf(index, self._rows_in_store(rows))

    def video_of(self, index: int, rows: Array) -> tuple[Encoded, Array] | None:
        return self._store.video_of(index, self._rows_in_store(rows))

    def _rows_in_store(self, rows: Array) -> Array:
        return rows + self._shifts.take(self._stops.searchsorted(rows, "right"), mode="clip") if self.size else rows


class Picked(ReadOnlyStore):
    """A store that reads chosen rows of another, in any order."""

    __slots__ = ("_rows", "_store")

    def __init__(self, store: Store, rows: Array) -> None:
        self._store = store
        self._rows = rows
        self.layout = store.layout.as_arrays
        self.size = len(rows)

    def take(self, rows: Array) -> list[Array]:
        return self._store.take(self._rows.take(rows, mode="clip"))

    def take_leaf(self, index: int, rows: Array) -> Array:
        return self._store.take_leaf(index, self._rows.take(rows, mode="clip"))

    def video_of(self, index: int, rows: Array) -> tuple[Encoded, Array] | None:
        return self._store.video_of(index, self._rows.take(rows, mode="clip"))


class SideBySide(ReadOnlyStore):
    """A store that reads each leaf from a store of its own."""

    __slots__ = ("_stores",)

    def __init__(self, layout: Layout, stores: list[Store], size: int) -> None:
        self.layout = layout
        self.size = size
        self._stores = stores

    def take(self, rows: Array) -> list[Array]:
        return [store.take_leaf(0, rows) for store in self._stores]

    def take_leaf(self, index: int, rows: Array) -> Array:
        return self._stores[index].take_leaf(0, rows)

    def video_of(self, index: int, rows: Array) -> tuple[Encoded, Array] | None:
        return self._stores[index].video_of(0, rows)


class Narrowed(ReadOnlyStore):
    """A store that reads only some leaves of another, which have these indices there, as items of this layout."""

    __slots__ = ("_indices", "_store")

    def __init__(self, store: Store, layout: Layout, indices: Sequence[int]) -> None:
        self._store = store
        self._indices = indices
        self.layout = layout
        self.size = store.size

    def take(self, rows: Array) -> list[Array]:
        return [self._store.take_leaf(index, rows) for index in self._indices]

    def take_leaf(self, index: int, rows: Array) -> Array:
        return self._store.take_leaf(self._indices[index], rows)

    def video_of(self, index: int, rows: Array) -> tuple[Encoded, Array] | None:
        return self._store.video_of(self._indices[index], rows)

    def view(self, rows: slice) -> list[Array]:
        if type(self._store) is not ArrayStore:
            return super().view(rows)
        leaves = self._store.view(rows)
        return [leaves[index] for index in self._indices]


def part_of(store: Store, path: Path) -> Store:
    """The store of one part of another's items."""
    return Narrowed(store, *layout_at(store.layout, path)) if path else store


def with_only(store: Store, paths: tuple[Path, ...]) -> Store:
    """The store of another's items less all parts but these."""
    return store if () in paths else Narrowed(store, *layout_with_only(store.layout, paths))


class PerEpisode(ReadOnlyStore):
    """A store that gives each step the item of its episode. The episodes' steps stop at these rows."""

    __slots__ = ("_stops", "_store")

    def __init__(self, store: Store, stops: Array) -> None:
        self._store = store
        self._stops = stops
        self.layout = store.layout
        self.size = int(stops[-1]) if len(stops) else 0

    def take(self, rows: Array) -> list[Array]:
        return self._store.take(self._stops.searchsorted(rows, "right"))

    def take_leaf(self, index: int, rows: Array) -> Array:
        return self._store.take_leaf(index, self._stops.searchsorted(rows, "right"))
