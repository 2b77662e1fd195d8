"""How one leaf lies in its files: as it is, compressed, as video, as ragged arrays, or as a packet for each row."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from lookback.files.dataset.arrays import Appender, ArrayFile
from lookback.files.packets import packet_of, value_of
from lookback.items import dtypes
from lookback.items.accessors import Leaf
from lookback.items.layout import Layout, layout_for
from lookback.items.structure import LEAF
from lookback.items.values import Array, object_array
from lookback.packed.steps import ranges
from lookback.storage.arrays import ArrayStore
from lookback.storage.compressed import ROWS_PER_KEY, CompressedStore, Compressor, inner_layout, pairs_from
from lookback.storage.derived import ReadOnlyStore
from lookback.storage.store import FrameGroup, Store
from lookback.storage.video import Video, VideoStore

Arrays = Mapping[str, Array]  # By the name of a file, its rows.

_INT64 = np.dtype("<i8")
_BYTE = np.dtype(np.uint8)


class LeafSpec(NamedTuple):
    """How a leaf is stored.

    Attributes:
        number: The names of its files start with this.
        kind: A key of `KINDS`.
        entry: Of a ragged leaf, the dtype of its items and their shape after the first axis.
    """

    number: int
    kind: str
    entry: Leaf | None = None


class Wider(NamedTuple):
    """The form that a leaf must take to hold some values."""

    leaf: Leaf
    kind: str
    entry: Leaf | None = None


class PlainLeaf:
    """A leaf that is stored as one file of its rows, and the base of the other kinds.

    Args:
        stem: The start of the names of its files.
        name: What errors call it.
    """

    def __init__(self, stem: str, leaf: Leaf, spec: LeafSpec, name: str) -> None:
        self.leaf = leaf
        self.spec = spec
        self.name = name
        self.files = self._files(stem)
        self._layout = layout_for(LEAF, (leaf,))

    def wider_for(self, values: Array) -> Wider | None:
        """The next wider form to try for these rows; None if the leaf holds them exactly."""
        if dtypes.holds(self.leaf.dtype, values, exact=True):
            return None
        dtype = np.promote_types(self.leaf.dtype, values.dtype)
        if dtype == self.leaf.dtype or dtype.kind == "O":
            return Wider(Leaf(dtypes.OBJECT, self.leaf.shape), "packets")
        return Wider(Leaf(dtype, self.leaf.shape), "plain")

    def append(self, files: Appender, values: Array) -> None:
        """Append rows that it holds."""
        files.append(self.files[0], values)

    def blanks(self, count: int) -> Array:
        """Rows for where no value was given."""
        return self._layout.allocate(count)[0]

    def store(self, arrays: Arrays, size: int) -> Store:
        """A store of this leaf alone, which reads its first `size` rows."""
        return ArrayStore(self._layout, [arrays[self.files[0].name][:size]], size, shared=True)

    def checksum(self, arrays: Arrays, start: int, stop: int, before: int) -> int:
        """The CRC-32 of some rows, going on from that of what came `before`."""
        return zlib.crc32(arrays[self.files[0].name][start:stop].data, before)

    def checksum_of_needs(self, arrays: Arrays, start: int, stop: int, before: int) -> int:
        """The same for whatever else is needed to read these rows."""
        return before

    def _files(self, stem: str) -> list[ArrayFile]:
        return [ArrayFile(f"{stem}.npy", self.leaf.dtype, self.leaf.shape)]


class _VaryingLeaf(PlainLeaf):
    """A leaf whose rows vary in size. One file has their data end to end, and another has where each row's stops."""

    def checksum(self, arrays: Arrays, start: int, stop: int, before: int) -> int:
        stops, data = self._own(arrays)
        if not 0 <= start < stop <= len(stops):
            return before
        own = data[stops[start - 1] if start else 0 : stops[stop - 1]]
        return zlib.crc32(own.data, zlib.crc32(stops[start:stop].data, before))

    def _files(self, stem: str) -> list[ArrayFile]:
        return [ArrayFile(f"{stem}.stops.npy", _INT64, ()), ArrayFile(f"{stem}.{self.spec.kind}.npy", _BYTE, ())]

    def _own(self, arrays: Arrays) -> list[Array]:
        return [arrays[file.name] for file in self.files]

    def _append_data(self, files: Appender, sizes: Iterable[int], data: Array) -> None:
        files.append(self.files[0], files.sizes[self.files[1].name] + np.fromiter(sizes, np.int64).cumsum())
        files.append(self.files[1], data)

    def _append_blobs(self, files: Appender, blobs: list[bytes]) -> None:
        self._append_data(files, map(len, blobs), np.frombuffer(b"".join(blobs), _BYTE))

    def _bounds(self, arrays: Arrays, rows: Array) -> tuple[Array, Array]:
        stops = arrays[self.files[0].name]
        return np.where(rows > 0, stops.take(rows - 1), 0), stops.take(rows)

    def _blobs(self, arrays: Arrays, rows: Array) -> list[memoryview]:
        data, (starts, stops) = arrays[self.files[1].name].data, self._bounds(arrays, rows)
        return [data[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]


class CompressedLeaf(_VaryingLeaf):
    """A leaf stored as the pairs of a `CompressedStore`. Every `ROWS_PER_KEY`th row is the key of those after it."""

    def append(self, files: Appender, values: Array) -> None:
        count = files.sizes[self.files[0].name]
        uses, key = count % ROWS_PER_KEY, b""
        if uses:
            arrays = {file.name: files.mapped(file) for file in self.files}
            key = bytes(self._blobs(arrays, np.array([count - uses]))[0])
        pairs = Compressor(key, uses).pairs(values.astype(self.leaf.dtype, copy=False))
        self._append_blobs(files, pairs[:, 0].tolist())

    def store(self, arrays: Arrays, size: int) -> Store:
        def take(rows: Array) -> Array:
            uses = rows % ROWS_PER_KEY
            distinct, places = np.unique(rows - uses, return_inverse=True)
            keys = object_array(self._blobs(arrays, distinct)).take(places)
            keys[uses == 0] = 0
            return pairs_from(self._blobs(arrays, rows), keys.tolist())

        return CompressedStore(self._layout, _Decoded(inner_layout(self._layout), take, size))

    def checksum_of_needs(self, arrays: Arrays, start: int, stop: int, before: int) -> int:
        key = start - start % ROWS_PER_KEY
        return self.checksum(arrays, key, key + 1, before) if key < start < stop else before


class ObjectLeaf(_VaryingLeaf):
    """A leaf of text, graphs or anything else that is no array of numbers. Each row is stored as a packet."""

    def append(self, files: Appender, values: Array) -> None:
        self._append_blobs(files, [packet_of(row, self.name) for row in values.astype(object, copy=False)])

    def store(self, arrays: Arrays, size: int) -> Store:
        def take(rows: Array) -> Array:
            values = [value_of(bytes(blob)) for blob in self._blobs(arrays, rows)]
            return object_array((entry for row in values for entry in row.flat) if self.leaf.shape else values)

        return _Decoded(self._layout, take, size)


class RaggedLeaf(_VaryingLeaf):
    """A leaf of arrays whose first length varies. They lie end to end."""

    def wider_for(self, values: Array) -> Wider | None:
        entry, (dtype, shape) = ragged_entry(values), self.files[1][1:]
        if len(values) and (entry is None or entry.shape != shape):
            return Wider(self.leaf, "packets")
        if entry is None or all(item.dtype == dtype or dtypes.holds(dtype, item, exact=True) for item in values):
            return None
        wider = np.promote_types(dtype, entry.dtype)
        return Wider(self.leaf, "packets") if wider == dtype else Wider(self.leaf, "ragged", Leaf(wider, shape))

    def append(self, files: Appender, values: Array) -> None:
        if len(values):
            data = np.concatenate(values.tolist(), dtype=self.files[1].dtype, casting="unsafe")
            self._append_data(files, map(len, values), data)

    def blanks(self, count: int) -> Array:
        return object_array([np.zeros((0, *self.files[1].shape), self.files[1].dtype)] * count)

    def store(self, arrays: Arrays, size: int) -> Store:
        def take(rows: Array) -> Array:
            data, (starts, stops) = arrays[self.files[1].name], self._bounds(arrays, rows)
            starts, stops = starts.clip(0, len(data)), stops.clip(starts, len(data))  # The file may be damaged.
            if len(rows) and (starts[1:] == stops[:-1]).all():
                own = data[starts[0] : stops[-1]].copy()
            else:
                own = data.take(ranges(starts, (stops - starts).clip(0)), 0)
            bounds = (stops - starts).cumsum().tolist()
            return object_array([own[start:stop] for start, stop in zip([0, *bounds], bounds, strict=False)])

        return _Decoded(self._layout, take, size)

    def _files(self, stem: str) -> list[ArrayFile]:
        entry = self.spec.entry or self.leaf
        return [super()._files(stem)[0], ArrayFile(f"{stem}.ragged.npy", entry.dtype, entry.shape)]


def ragged_entry(values: Array) -> Leaf | None:
    """If these rows are arrays that differ only in their first length: a dtype for all, and the rest of their shape."""
    items = values.tolist() if values.dtype.kind == "O" and values.ndim == 1 else []
    if not items or not all(type(item) is np.ndarray and item.ndim and item.dtype.kind in "biufc" for item in items):
        return None
    if len({item.shape[1:] for item in items}) > 1:
        return None
    found = {item.dtype for item in items if item.size} or {items[0].dtype}
    return Leaf(np.result_type(*found), items[0].shape[1:])


class VideoLeaf(PlainLeaf):
    """A leaf of frames. Each row is the number of a packet of a `Video`, which steps and last observations share."""

    def share_video_of(self, other: PlainLeaf) -> None:
        self.files[1:] = other.files[1:]

    def append_group(self, files: Appender, group: FrameGroup) -> Array:
        """Append packets to the video, and give the numbers of those that are shown."""
        _, table, data = self.files
        key, blobs = files.sizes[table.name] + 1, [group.codec, *group.packets]
        stops = files.sizes[data.name] + np.cumsum(list(map(len, blobs)))
        files.append(table, np.stack([stops, np.full(len(blobs), key)], 1))
        files.append(data, np.frombuffer(b"".join(blobs), _BYTE))
        return key + group.shown

    def video(self, arrays: Arrays) -> Video:
        return Video(arrays[self.files[1].name], arrays[self.files[2].name], self.leaf.shape)

    def store(self, arrays: Arrays, size: int, video: Video | None = None) -> Store:
        return VideoStore(video or self.video(arrays), arrays[self.files[0].name][:size])

    def checksum_of_needs(self, arrays: Arrays, start: int, stop: int, before: int) -> int:
        numbers, table, data = (arrays[file.name] for file in self.files)
        own = numbers[start:stop]
        if not len(own) or not 0 <= own[0] <= own[-1] < len(table):
            return before
        codec, last = int(table[own[0], 1]) - 1, int(own[-1])
        if not 0 <= codec <= last:
            return before
        packets = data[table[codec - 1, 0] if codec else 0 : table[last, 0]]
        return zlib.crc32(packets.data, zlib.crc32(table[codec : last + 1].data, before))

    def _files(self, stem: str) -> list[ArrayFile]:
        return [
            ArrayFile(f"{stem}.frames.npy", _INT64, ()),
            ArrayFile(f"{stem}.table.npy", _INT64, (2,)),
            ArrayFile(f"{stem}.video.npy", _BYTE, ()),
        ]


KINDS = {"plain": PlainLeaf, "lz4": CompressedLeaf, "packets": ObjectLeaf, "ragged": RaggedLeaf, "video": VideoLeaf}


class _Decoded(ReadOnlyStore):
    """A store of one leaf, which a function makes from a flat array of rows."""

    __slots__ = ("_take",)

    def __init__(self, layout: Layout, take: Callable[[Array], Array], size: int) -> None:
        self.layout = layout
        self.size = size
        self._take = take

    def take(self, rows: Array) -> list[Array]:
        return [self._take(rows.ravel().clip(0, self.size - 1)).reshape(rows.shape + self.layout.leaves[0].shape)]
