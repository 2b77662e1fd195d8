"""The one interface of a store: rows of items of one layout, held as leaves."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from lookback.items import dtypes
from lookback.items.layout import Layout
from lookback.items.values import Array, own_objects

Rows: TypeAlias = "slice | Array"
Blanks: TypeAlias = "Array | None"  # Places within an array of rows, counted as if it were flat.


class FrameGroup(NamedTuple):
    """A key frame of a video and the frames that build on it, with a packet for each.

    Attributes:
        codec: The codec's name, a newline, and its extradata.
        shown: For each row of the store that is meant, which of the packets has its frame.
    """

    codec: bytes
    packets: list[bytes]
    shown: Array


class Encoded(Protocol):
    """The packets of a video, which are numbered."""

    def groups(self, numbers: Array) -> Iterator[FrameGroup]:
        """The packets that the frames with these numbers need, in the order of the numbers."""


class Store(ABC):
    """`size` rows of items of one layout. A new kind of store implements only the abstract methods.

    Objects within a leaf are never changed, so stores may share them; `gather` hands out copies.
    """

    __slots__ = ("layout", "size")

    layout: Layout
    size: int

    @abstractmethod
    def take(self, rows: Array) -> list[Array]:
        """Copies of these rows' leaves, shaped like `rows`.

        A row outside the store gives another, for the caller to blank.
        """

    @abstractmethod
    def view(self, rows: slice) -> list[Array]:
        """The leaves of these rows, to read at once and not to change: they may be the store's own memory."""

    @abstractmethod
    def put(self, rows: Rows, leaves: Sequence[Array]) -> None:
        """Overwrite rows with leaves that fit. It is part of a `Write`, so it cannot fail and can be repeated."""

    @abstractmethod
    def grown(self, size: int) -> Store:
        """A store of that size that starts with these rows, and goes on with zeros."""

    @abstractmethod
    def cast(self, layout: Layout) -> Store:
        """A store with these rows in other dtypes."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The bytes of memory that the store takes."""

    def take_leaf(self, index: int, rows: Array) -> Array:
        """One leaf of `take`."""
        return self.take(rows)[index]

    def video_of(self, index: int, rows: Array) -> tuple[Encoded, Array] | None:
        """A leaf's video and the number of each row's packet, for a copy to reuse; None if it is no video."""
        return None

    def prepared(self, leaves: list[Array]) -> list[Array]:
        """Leaves for `put`, with whatever work could fail already done."""
        return leaves

    def gather(self, rows: Array, blanks: Blanks = None) -> Any:
        """The items in these rows for a user to keep: a structure of arrays shaped like `rows`, zero at `blanks`."""
        leaves = self.take(rows)
        if blanks is not None:
            for leaf in leaves:
                leaf.reshape(rows.size, *leaf.shape[rows.ndim :])[blanks] = 0
        layout = self.layout
        return layout.build(own_objects(leaves) if layout.has_objects else leaves)

    def gather_both(self, first: Array, second: Array) -> tuple[Any, Any]:
        """`gather` for two arrays of one shape that share many rows, which a store may then unpack only once."""
        leaves = self.take(np.array([first, second]))
        if self.layout.is_array:
            return leaves[0][0], leaves[0][1]
        leaves = own_objects(leaves)
        return self.layout.build([leaf[0] for leaf in leaves]), self.layout.build([leaf[1] for leaf in leaves])

    def layout_for(self, leaves: Sequence[Array]) -> Layout:
        """The layout that holds these leaves as well, with no value changed."""
        old = self.layout.dtypes
        if old == [leaf.dtype for leaf in leaves] or all(map(dtypes.stays, old, leaves)):
            return self.layout
        new = [
            dtype if dtypes.stays(dtype, leaf) else dtypes.after_write(self._values_of(index), leaf)
            for index, (dtype, leaf) in enumerate(zip(old, leaves, strict=True))
        ]
        return self.layout if new == old else self.layout.with_dtypes(new)

    def _values_of(self, index: int) -> Array:
        """All values that one leaf holds, in any shape and order."""
        return self.view(slice(self.size))[index]
