"""How one leaf lies in its files: as it is, compressed, or as a packet for each row."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from functools import partial

import numpy as np

from lookback.files.dataset.arrays import ArrayFile
from lookback.files.packets import packet_of, value_of
from lookback.items.accessors import Leaf
from lookback.items.layout import Layout
from lookback.items.values import Array, object_array
from lookback.storage.compressed import ROWS_PER_KEY, Compressor, pairs_from
from lookback.storage.derived import ReadOnlyStore

Mapped = Callable[[ArrayFile], Array]
Take = Callable[[Array], Array]


class PlainLeaf:
    """A leaf that is stored as one file of its rows. In the methods, `arrays` has the contents of each of `files`."""

    def __init__(self, stem: str, leaf: Leaf) -> None:
        self.files = [ArrayFile(f"{stem}.npy", leaf.dtype, leaf.shape)]

    def appended(self, mapped: Mapped, values: Array, name: str) -> list[Array]:
        """What to add to each file for these rows."""
        return [values]

    def reader(self, arrays: list[Array]) -> Take:
        return partial(arrays[0].take, axis=0, mode="clip")

    def checksum(self, arrays: list[Array], start: int, stop: int, before: int) -> int:
        """The CRC-32 of some rows, going on from that of what came `before`."""
        return zlib.crc32(arrays[0][start:stop].data, before)


class _VaryingLeaf(PlainLeaf):
    """A leaf whose rows vary in size. One file has where each row's bytes stop, and another has the bytes."""

    def __init__(self, stem: str, leaf: Leaf, suffix: str) -> None:
        self._shape = leaf.shape
        self.files = [
            ArrayFile(f"{stem}.stops.npy", np.dtype("<i8"), ()),
            ArrayFile(f"{stem}.{suffix}.npy", np.dtype(np.uint8), ()),
        ]

    def checksum(self, arrays: list[Array], start: int, stop: int, before: int) -> int:
        stops, data = arrays
        if not start < stop <= len(stops):
            return before
        own = data[stops[start - 1] if start else 0 : stops[stop - 1]]
        return zlib.crc32(own.data, zlib.crc32(stops[start:stop].data, before))

    def _after(self, start: int, blobs: list[bytes]) -> list[Array]:
        stops = start + np.cumsum([len(blob) for blob in blobs], dtype=np.int64)
        return [stops.astype("<i8"), np.frombuffer(b"".join(blobs), np.uint8)]

    def _blobs(self, arrays: list[Array], rows: Array) -> list[memoryview]:
        stops, data = arrays[0], arrays[1].data
        starts = np.where(rows > 0, stops.take(rows - 1), 0)
        return [data[start:stop] for start, stop in zip(starts.tolist(), stops.take(rows).tolist(), strict=True)]


class CompressedLeaf(_VaryingLeaf):
    """A leaf stored as the pairs of a `CompressedStore`. Every `ROWS_PER_KEY`th row is the key of those after it."""

    def __init__(self, stem: str, leaf: Leaf) -> None:
        super().__init__(stem, leaf, "lz4")

    def appended(self, mapped: Mapped, values: Array, name: str) -> list[Array]:
        arrays = list(map(mapped, self.files))
        count = len(arrays[0])
        uses = count % ROWS_PER_KEY
        key = bytes(self._blobs(arrays, np.array([count - uses]))[0]) if uses else b""
        return self._after(len(arrays[1]), Compressor(key, uses).pairs(values)[:, 0].tolist())

    def reader(self, arrays: list[Array]) -> Take:
        def take(rows: Array) -> Array:
            flat = rows.ravel().clip(0, len(arrays[0]) - 1)
            uses = flat % ROWS_PER_KEY
            distinct, places = np.unique(flat - uses, return_inverse=True)
            keys = object_array(self._blobs(arrays, distinct)).take(places)
            keys[uses == 0] = 0
            return pairs_from(self._blobs(arrays, flat), keys.tolist()).reshape(*rows.shape, 2)

        return take


class ObjectLeaf(_VaryingLeaf):
    """A leaf of text, graphs or anything else that is no array of numbers. Each row is stored as a packet."""

    def __init__(self, stem: str, leaf: Leaf) -> None:
        super().__init__(stem, leaf, "packets")

    def appended(self, mapped: Mapped, values: Array, name: str) -> list[Array]:
        return self._after(len(mapped(self.files[1])), [packet_of(row, name) for row in values])

    def reader(self, arrays: list[Array]) -> Take:
        def take(rows: Array) -> Array:
            values = [value_of(bytes(blob)) for blob in self._blobs(arrays, rows.ravel().clip(0, len(arrays[0]) - 1))]
            entries = (entry for row in values for entry in row.flat) if self._shape else values
            return object_array(entries).reshape(rows.shape + self._shape)

        return take


class LeafStore(ReadOnlyStore):
    """A read-only store that gets the rows of each leaf from a function."""

    __slots__ = ("_readers",)

    def __init__(self, layout: Layout, readers: list[Take], size: int) -> None:
        self.layout = layout
        self.size = size
        self._readers = readers

    def take(self, rows: Array) -> list[Array]:
        return [read(rows) for read in self._readers]

    def take_leaf(self, index: int, rows: Array) -> Array:
        return self._readers[index](rows)
