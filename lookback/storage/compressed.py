"""A store whose large leaves are compressed with lz4, each row by itself.

Frames of one env have much in common. So every 256th row stays as it is, and serves the following ones as lz4's
dictionary: their key. A row is held as a pair of its bytes and its key, or 0 if it is one.

lz4 looks back only 64 kB, and misses matches well before that. So a row of more than 32 kB is cut into slices, and each
gets the same slice of the key.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from lookback.arguments import optional_module
from lookback.errors import CorruptFileError
from lookback.items.accessors import Leaf
from lookback.items.dtypes import OBJECT
from lookback.items.layout import Layout, layout_for
from lookback.items.values import Array, object_array
from lookback.storage.arrays import ArrayStore
from lookback.storage.store import Rows, Store

ROWS_PER_KEY = 256
_LEAST_BYTES = 1000
_BYTES_AT_ONCE = 1 << 22
_ROWS_AT_ONCE = 1 << 12
_PAIR = Leaf(OBJECT, (2,))
_SLICE_BYTES = 1 << 15
_SLICED = bytes(3)  # A row in slices starts with this. No lz4 block can, as it would be a match at distance 0.


def lz4_block() -> Any:
    return optional_module("lz4.block", "lz4")


def is_large(leaf: Leaf) -> bool:
    """Whether a leaf is one to compress."""
    return leaf.dtype.kind != "O" and leaf.nbytes >= _LEAST_BYTES


@lru_cache(maxsize=64)
def inner_layout(layout: Layout) -> Layout:
    """The layout with a pair in place of each large leaf."""
    return layout_for(layout.structure, tuple(_PAIR if is_large(leaf) else leaf for leaf in layout.leaves))


def pairs_from(blobs: Sequence[Any], keys: Sequence[Any]) -> Array:
    return np.stack([object_array(blobs), object_array(keys)], 1)


class Compressor:
    """Turns the rows of one leaf into pairs. `key` has served `uses` rows so far, its own included."""

    def __init__(self, key: Any = b"", uses: int = 0) -> None:
        self._key = key
        self._uses = uses
        self._compress = lz4_block().compress

    def pairs(self, rows: Array) -> Array:
        pairs = np.zeros((len(rows), 2), object)
        for index, row in enumerate(rows):
            if self._uses % ROWS_PER_KEY:
                pairs[index, 0] = self._compressed(row.tobytes())
                pairs[index, 1] = self._key
            else:
                pairs[index, 0] = self._key = row.tobytes()
            self._uses += 1
        return pairs

    def _compressed(self, row: bytes) -> bytes:
        if len(row) <= _SLICE_BYTES:
            return self._compress(row, store_size=False, dict=self._key)  # type: ignore[no-any-return]
        pairs = zip(_slices(row), _slices(self._key), strict=True)
        blocks = [self._compress(own, store_size=False, dict=key) for own, key in pairs]
        return b"".join([_SLICED, np.array(list(map(len, blocks)), "<u2").tobytes(), *blocks])


def _slices(row: Any) -> list[memoryview]:
    whole = memoryview(row)
    return [whole[start : start + _SLICE_BYTES] for start in range(0, len(whole), _SLICE_BYTES)]


class Compressed(list[Array]):
    """Leaves that are already compressed, ready for the inner store of a `CompressedStore`."""


class CompressedStore(Store):
    """A store that keeps its large leaves compressed in the store `inner`. A row never put is two zeros there."""

    __slots__ = ("_compressors", "_lz4", "inner")

    def __init__(self, layout: Layout, inner: Store) -> None:
        self.layout = layout
        self.size = inner.size
        self.inner = inner
        self._lz4 = lz4_block()
        self._compressors = {index: Compressor() for index, leaf in enumerate(layout.leaves) if is_large(leaf)}

    @staticmethod
    def zeros(layout: Layout, size: int) -> Store:
        """A store of `size` zero rows. It is a plain store if no leaf is large."""
        inner = ArrayStore.zeros(inner_layout(layout), size)
        return CompressedStore(layout, inner) if any(map(is_large, layout.leaves)) else inner

    def take(self, rows: Array) -> list[Array]:
        distinct, order = _distinct(rows)
        return [self._in_order(index, leaf, order, rows.shape) for index, leaf in enumerate(self.inner.take(distinct))]

    def take_leaf(self, index: int, rows: Array) -> Array:
        if index not in self._compressors:
            return self.inner.take_leaf(index, rows)
        distinct, order = _distinct(rows)
        return self._in_order(index, self.inner.take_leaf(index, distinct), order, rows.shape)

    def view(self, rows: slice) -> list[Array]:
        return self.take(np.arange(*rows.indices(self.size)))

    def prepared(self, leaves: list[Array]) -> list[Array]:
        result = Compressed(leaves)
        for index, compressor in self._compressors.items():
            result[index] = compressor.pairs(leaves[index].astype(self.layout.dtypes[index], copy=False))
        return result

    def put(self, rows: Rows, leaves: Sequence[Array]) -> None:
        self.inner.put(rows, leaves if isinstance(leaves, Compressed) else self.prepared(list(leaves)))

    def grown(self, size: int) -> CompressedStore:
        return CompressedStore(self.layout, self.inner.grown(size))

    def cast(self, layout: Layout) -> Store:
        result = CompressedStore.zeros(layout, self.size)
        for rows in self._rows_in_use():
            result.put(rows, self.take(rows))
        return result

    @property
    def nbytes(self) -> int:
        total = self.inner.nbytes
        keys: set[bytes] = set()
        for start in range(0, self.size, _ROWS_AT_ONCE):
            leaves = self.inner.view(slice(start, start + _ROWS_AT_ONCE))
            pairs = [pair for index in self._compressors for pair in leaves[index].tolist()]
            total += sum(sys.getsizeof(blob) for blob, key in pairs if key)
            keys.update(key or blob for blob, key in pairs if blob)
        return total + sum(sys.getsizeof(key) for key in keys)

    def _values_of(self, index: int) -> Array:
        if index not in self._compressors:
            return self.inner.view(slice(self.size))[index]
        values = np.zeros(1, self.layout.dtypes[index])
        for rows in self._rows_in_use():
            values = np.union1d(values, self.take_leaf(index, rows))
        return values

    def _rows_in_use(self) -> Iterator[Array]:
        """The rows that have been put, a few megabytes of them at a time."""
        pairs = self.inner.view(slice(self.size))[next(iter(self._compressors))]
        rows, count = np.flatnonzero(pairs[:, 0]), max(_BYTES_AT_ONCE // self.layout.item_bytes, 1)
        return (rows[start : start + count] for start in range(0, len(rows), count))

    def _in_order(self, index: int, stored: Array, order: list[int], shape: tuple[int, ...]) -> Array:
        """One leaf for rows of this shape, from what `inner` has for the distinct ones among them."""
        leaf = self.layout.leaves[index]
        found = self._expanded(stored, order, leaf) if index in self._compressors else stored[order]
        return found.reshape(shape + leaf.shape)

    def _expanded(self, pairs: Array, order: list[int], leaf: Leaf) -> Array:
        size = leaf.nbytes
        decompress = self._lz4.decompress if size <= _SLICE_BYTES else self._large_row
        try:
            rows = [decompress(blob, size, False, key) if key else blob or bytes(size) for blob, key in pairs.tolist()]
            data = bytearray().join([rows[place] for place in order])
            return np.frombuffer(data, leaf.dtype).reshape(len(order), *leaf.shape)
        except (self._lz4.LZ4BlockError, ValueError) as error:
            raise CorruptFileError(f"a compressed observation is damaged ({error})") from error

    def _large_row(self, blob: Any, size: int, as_bytearray: bool, key: Any) -> bytes:
        """lz4's `decompress`, for a row that may be in slices. Release 0.2 stored even large ones as one block."""
        if blob[: len(_SLICED)] != _SLICED:
            return self._lz4.decompress(blob, size, as_bytearray, key)  # type: ignore[no-any-return]
        keys = _slices(key)
        sizes = np.frombuffer(blob, "<u2", len(keys), len(_SLICED))
        bounds = pairwise(accumulate(sizes.tolist(), initial=len(_SLICED) + sizes.nbytes))
        blocks = [memoryview(blob)[start:stop] for start, stop in bounds]
        pairs = zip(blocks, keys, strict=True)
        return b"".join([self._lz4.decompress(block, len(own), as_bytearray, own) for block, own in pairs])


def _distinct(rows: Array) -> tuple[Array, list[int]]:
    """The rows that occur, so that each is unpacked once, and the place of every row among those."""
    places: dict[int, int] = {}
    order = [places.setdefault(row, len(places)) for row in rows.ravel().tolist()]
    return np.fromiter(places, np.int64), order
