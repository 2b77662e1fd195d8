"""Two stores read as one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from lookback.items.layout import Layout
from lookback.items.values import Array
from lookback.storage.arrays import ArrayStore
from lookback.storage.store import Encoded, Rows, Store


class JoinedStore(Store):
    """A store that reads the rows of `first` and then those of `second`, which have the same layout.

    The second part can grow without a move of the first, which may hold gigabytes of frames.
    """

    __slots__ = ("first", "second")

    def __init__(self, first: Store, second: Store) -> None:
        self.layout = first.layout
        self.size = first.size + second.size
        self.first = first
        self.second = second

    @staticmethod
    def split(store: Store, border: int) -> JoinedStore:
        """A store's rows as two parts that meet at `border`."""
        if isinstance(store, JoinedStore) and store.first.size == border:
            return store
        first = ArrayStore(store.layout, store.view(slice(border)), border)
        return JoinedStore(first, ArrayStore(store.layout, store.view(slice(border, store.size)), store.size - border))

    def take(self, rows: Array) -> list[Array]:
        return self._from_both(lambda store, own: store.take(own), rows)

    def take_leaf(self, index: int, rows: Array) -> Array:
        return self._from_both(lambda store, own: [store.take_leaf(index, own)], rows)[0]

    def video_of(self, index: int, rows: Array) -> tuple[Encoded, Array] | None:
        is_later = rows >= self.first.size
        first = self.first.video_of(index, rows[~is_later])
        second = self.second.video_of(index, rows[is_later] - self.first.size)
        if first is None or second is None or first[0] is not second[0]:
            return None
        numbers = np.empty_like(rows)
        numbers[~is_later], numbers[is_later] = first[1], second[1]
        return first[0], numbers

    def _from_both(self, take: Callable[[Store, Array], list[Array]], rows: Array) -> list[Array]:
        border = self.first.size
        if not border:
            return take(self.second, rows)
        leaves = take(self.first, rows)
        if rows.size and rows.item(rows.argmax()) >= border:
            places = (rows >= border).nonzero()
            for leaf, later in zip(leaves, take(self.second, rows[places] - border), strict=True):
                leaf[places] = later
        return leaves

    def view(self, rows: slice) -> list[Array]:
        start, stop, step = rows.indices(self.size)
        border = self.first.size
        if start <= stop <= border:
            return self.first.view(slice(start, stop, step))
        if border <= start <= stop:
            return self.second.view(slice(start - border, stop - border, step))
        return self.take(np.arange(start, stop, step))

    def put(self, rows: Rows, leaves: Sequence[Array]) -> None:
        """Overwrite rows. A slice must lie within the first part."""
        if isinstance(rows, slice):
            return self.first.put(rows, leaves)
        if not rows.size or rows.item(rows.argmax()) < self.first.size:
            return self.first.put(rows, leaves)
        if rows.item(rows.argmin()) >= self.first.size:
            return self.second.put(rows - self.first.size, leaves)
        is_later = rows >= self.first.size
        self.first.put(rows[~is_later], [leaf[~is_later] for leaf in leaves])
        self.second.put(rows[is_later] - self.first.size, [leaf[is_later] for leaf in leaves])

    def grown(self, size: int) -> JoinedStore:
        return JoinedStore(self.first, self.second.grown(size - self.first.size))

    def cast(self, layout: Layout) -> JoinedStore:
        return JoinedStore(self.first.cast(layout), self.second.cast(layout))

    @property
    def nbytes(self) -> int:
        return self.first.nbytes + self.second.nbytes
