"""One `.npy` file that grows. The index says how many of its rows count; its header only serves other readers."""

from __future__ import annotations

import math
import mmap
import os
import re
from typing import NamedTuple

import numpy as np

from lookback.errors import CorruptFileError
from lookback.files.archive import npy_header
from lookback.items.dtypes import DType
from lookback.items.values import Array

FILE_NAME = re.compile(r"\d+\.[\w.]*npy")
_DIGITS = 20  # The number of rows has a fixed width, so that the header can be written anew in place.


class ArrayFile(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int, ...]  # Of one row.

    def mapped(self, folder: str, rows: int, partly: bool = False) -> Array:
        """Its first rows, read-only. With `partly`, a file that is cut off or missing gives what it has."""
        start, row_bytes = len(self._header(0)), self._row_bytes()
        if not rows * row_bytes:
            return np.zeros((rows, *self.shape), self.dtype)
        path = os.path.join(folder, self.name)
        found = max(os.path.getsize(path) - start, 0) // row_bytes if os.path.exists(path) else 0
        if found < rows:
            if partly:
                return self.mapped(folder, found)
            raise CorruptFileError(f"{self.name} is cut off or missing: expected {rows:,} rows, found {found:,}")
        with open(path, "rb") as file:
            memory = mmap.mmap(file.fileno(), start + rows * row_bytes, access=mmap.ACCESS_READ)
        return np.frombuffer(memory, self.dtype, offset=start).reshape(rows, *self.shape)

    def write(self, folder: str, first_row: int, values: Array) -> None:
        """Put these rows from `first_row` on, over whatever an add that was cut off has left there."""
        with open(os.path.join(folder, self.name), "r+b" if first_row else "wb") as file:
            file.seek(len(self._header(0)) + first_row * self._row_bytes())
            file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)

    def end_at(self, folder: str, rows: int) -> None:
        """Make it a whole file of so many rows, and bring it to the disk."""
        header = self._header(rows)
        with open(os.path.join(folder, self.name), "r+b") as file:
            file.write(header)
            file.flush()
            size = len(header) + rows * self._row_bytes()
            if os.fstat(file.fileno()).st_size > size:
                file.truncate(size)
            os.fsync(file.fileno())

    def has_header(self, folder: str, rows: int) -> bool:
        """Whether its header is right, for at least so many rows. An add that was cut off may have left more."""
        try:
            with open(os.path.join(folder, self.name), "rb") as file:
                header = file.read(len(self._header(0)))
                data_bytes = os.fstat(file.fileno()).st_size - len(header)
        except FileNotFoundError:
            return False
        found = re.search(rb"\( *(\d+),", header)
        stated = -1 if found is None else int(found[1])
        return stated >= rows and stated * self._row_bytes() <= data_bytes and header == self._header(stated)

    def _header(self, rows: int) -> bytes:
        return npy_header(self.dtype, f"({rows:{_DIGITS}},{','.join(map(str, self.shape))})")

    def _row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)
