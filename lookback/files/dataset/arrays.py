"""`.npy` files that grow. The index says how many of their rows count; their headers only serve other readers."""

from __future__ import annotations

import math
import os
import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lookback.errors import CorruptFileError
from lookback.files.archive import npy_header
from lookback.files.dataset.mappings import mapped_bytes, note_written
from lookback.files.replacement import sync_file
from lookback.items.dtypes import DType
from lookback.items.values import Array

FILE_NAME = re.compile(r"\d+\.[\w.]*npy")
_MOST_WAITING_BYTES = 1 << 21
_DIGITS = 20  # The number of rows has a fixed width, so that the header can be written anew in place.


class ArrayFile(NamedTuple):
    """The name, dtype and row shape of one `.npy` file of a dataset. Its methods take the dataset's folder."""

    name: str
    dtype: DType
    shape: tuple[int, ...]  # Of one row.

    def check_size(self, folder: str, rows: int) -> None:
        if (found := self.rows_there(folder, rows)) < rows:
            raise CorruptFileError(f"{self.name} is cut off or missing: expected {rows:,} rows, found {found:,}")

    def rows_there(self, folder: str, rows: int) -> int:
        """How many of the expected `rows` the file has."""
        if not rows * self._row_bytes():
            return rows
        try:
            size = os.path.getsize(os.path.join(folder, self.name))
        except FileNotFoundError:
            return 0
        return min(max(size - self._offset(0), 0) // self._row_bytes(), rows)

    def mapped(self, folder: str, rows: int) -> Array:
        """The file's first `rows` rows, mapped read-only."""
        if not rows * self._row_bytes():
            return np.zeros((rows, *self.shape), self.dtype)
        memory = mapped_bytes(os.path.join(folder, self.name), self._offset(rows))
        return np.frombuffer(memory, self.dtype, offset=self._offset(0)).reshape(rows, *self.shape)

    def write(self, folder: str, first_row: int, values: Array) -> None:
        """Write `values` from `first_row` on, over whatever an interrupted add has left there.

        In this order, the header never promises more than the file has.
        """
        rows = first_row + len(values)
        with open(os.path.join(folder, self.name), "r+b" if first_row else "wb") as file:
            file.seek(self._offset(first_row))
            file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
            file.seek(0)
            file.write(self._header(rows))
            if file.seek(0, os.SEEK_END) > self._offset(rows):
                file.truncate(self._offset(rows))

    def end_at(self, folder: str, rows: int) -> None:
        self.write(folder, rows, np.zeros(0))

    def sync(self, folder: str) -> None:
        """Flush the file to the disk."""
        with open(os.path.join(folder, self.name), "r+b", buffering=0) as file:
            sync_file(file.fileno())

    def has_header(self, folder: str, rows: int) -> bool:
        """Whether the file's header is right for at least `rows` rows. An interrupted add may have left more."""
        try:
            with open(os.path.join(folder, self.name), "rb") as file:
                header = file.read(self._offset(0))
                data_bytes = os.fstat(file.fileno()).st_size - len(header)
        except FileNotFoundError:
            return False
        found = re.search(rb"\( *(\d+),", header)
        stated = -1 if found is None else int(found[1])
        return stated >= rows and stated * self._row_bytes() <= data_bytes and header == self._header(stated)

    def _header(self, rows: int) -> bytes:
        return npy_header(self.dtype, f"({rows:{_DIGITS}},{','.join(map(str, self.shape))})")

    def _offset(self, row: int) -> int:
        return _header_size(self) + row * self._row_bytes()

    def _row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


class Appender:
    """Appends rows to the files of a folder, which start with these sizes. Small appends are written together.

    Attributes:
        sizes: By the name of a file, its rows so far.
        last_mapped: While these are kept, no file needs to be mapped anew.
    """

    def __init__(self, folder: str, sizes: dict[str, int]) -> None:
        self.sizes = dict(sizes)
        self.last_mapped: dict[ArrayFile, Array] = {}
        self._folder = folder
        self._waiting: dict[ArrayFile, list[Array]] = {}
        self._waiting_bytes = 0
        self._written: dict[ArrayFile, None] = {}

    @property
    def has_written(self) -> bool:
        return bool(self._written)

    def create(self, file: ArrayFile) -> None:
        """Make a file, unless it is there."""
        if file.name not in self.sizes:
            self.sizes[file.name] = 0
            self.append(file, np.zeros((0, *file.shape), file.dtype))

    def append(self, file: ArrayFile, values: Array) -> None:
        """Append rows that the file's dtype holds. Nobody may change them afterwards."""
        self._waiting.setdefault(file, []).append(values.astype(file.dtype, copy=False))
        self.sizes[file.name] += len(values)
        self._waiting_bytes += values.nbytes
        if self._waiting_bytes > _MOST_WAITING_BYTES:
            self._flush()

    def mapped(self, file: ArrayFile) -> Array:
        """All rows of a file so far."""
        if file in self._waiting:
            self._flush()
        self.last_mapped[file] = file.mapped(self._folder, self.sizes[file.name])
        return self.last_mapped[file]

    def sync(self) -> None:
        """Bring all rows to the disk."""
        self._flush()
        for file in self._written:
            file.sync(self._folder)

    def _flush(self) -> None:
        for file, parts in self._waiting.items():
            self._written[file] = None
            values = parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=file.dtype)
            file.write(self._folder, self.sizes[file.name] - len(values), values)
        note_written(self._waiting_bytes)
        self._waiting, self._waiting_bytes = {}, 0


@lru_cache(maxsize=4096)
def _header_size(file: ArrayFile) -> int:
    return len(file._header(0))
