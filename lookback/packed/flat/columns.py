"""`Table` and `Column`: what a layout finds in a file. A column reads nothing until its rows are asked for."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from lookback.arguments import shown
from lookback.errors import CorruptFileError
from lookback.items.spaces import Space
from lookback.items.values import MAX_DEPTH
from lookback.signals import is_interrupt
from lookback.text import printable

_PICKLED = "is pickled, and pickles are never loaded"
_CELLS_AT_ONCE = 1024


class Column:
    """The values of one column, in whatever form its library gives them.

    Attributes:
        size: Its rows; None if it has none.
        is_typed: Whether all its rows are known to be numbers of one dtype and shape.
        may_be_text: Whether any row may be text, or a number of another dtype than the first.
        is_text: Whether its file says that it holds text, which then stays so even if it spells a number.
        is_in_memory: Whether reading all its rows at once costs nothing more.
        space: What its file says of its items, if that is needed to read them.
    """

    size: int | None = None
    is_typed = False
    may_be_text = True
    is_text = False
    is_in_memory = False
    space: Space | None = None

    def rows(self, start: int, stop: int) -> Any:
        """An array, a list, or a column of another library; or a `Store`, for rows that are better not read yet."""
        raise NotImplementedError


class Sliced(Column):
    """A column of anything that can be sliced. If that lies in a file, errors name its `path`."""

    def __init__(self, values: Any, size: int, path: str | None = None) -> None:
        self.size = size
        self.is_typed = isinstance(dtype := getattr(values, "dtype", None), np.dtype) and dtype.kind in "biufc"
        self.may_be_text = not self.is_typed
        self.is_in_memory = path is None
        self._values = getattr(values, "iloc", values)
        self._path = path

    def rows(self, start: int, stop: int) -> Any:
        with reading_file(self._path):
            return self._values[start:stop]


class Single(Column):
    """One value, and no rows."""

    def __init__(self, value: Callable[[], Any]) -> None:
        self.value = value


class Unreadable(Column):
    """A column that cannot be read, for this reason."""

    def __init__(self, why: str) -> None:
        self.why = why


class Group(Column):
    """Columns that nest in a dict or, with another `kind`, in a tuple. They are found when they are first needed."""

    def __init__(self, parts: Callable[[], dict[Any, Column]] | dict[Any, Column], kind: type = dict) -> None:
        self._parts = parts
        self.kind = kind

    def found(self) -> dict[Any, Column]:
        """Its parts, which it does not keep. Those of a file's many episodes would fill the memory."""
        return self._parts() if callable(self._parts) else self._parts

    @property
    def parts(self) -> dict[Any, Column]:
        self._parts = parts = self.found()
        return parts

    @property
    def size(self) -> int | None:  # type: ignore[override]
        return next((part.size for part in self.parts.values() if part.size is not None), None)


class Stacked(Column):
    """Columns that are the entries of one array with this shape, by their names.

    With `joins_vectors`, columns of vectors make one longer vector.
    """

    def __init__(self, parts: dict[Any, Column], shape: tuple[int, ...], joins_vectors: bool = False) -> None:
        self.joins_vectors = joins_vectors
        self.parts = parts
        self.shape = shape
        self.size = next(iter(parts.values())).size


class Table(NamedTuple):
    """Columns that belong together.

    Attributes:
        name: What an error calls it.
        is_episode: Whether it is a group or a file that stands for one episode.
        names: What its layout knows about which column means what. The user's `names` overrule these.
        spaces: Those of "obs" and "action", if it has any.
        line_of: For a file of text, the number of the line that a row is on.
        is_all_text: Whether its file cannot tell text from a number or from a missing value, as CSV cannot.
    """

    columns: dict[Any, Column]
    name: str = ""
    is_episode: bool = False
    names: Mapping[str, Any] = {}
    spaces: Mapping[str, Space | None] = {}
    line_of: Callable[[int], int] | None = None
    is_all_text: bool = False


def cells_in(column: Column) -> Iterator[Any]:
    """Each row of a column as its library gives it, such as a dict or a text. One that is made of others has none."""
    size = 0 if isinstance(column, (Group, Stacked)) else column.size or 0
    for start in range(0, size, _CELLS_AT_ONCE):
        rows = column.rows(start, min(start + _CELLS_AT_ONCE, size))
        yield from rows.to_pylist() if hasattr(rows, "to_pylist") else rows


@contextmanager
def reading_file(path: str | None) -> Iterator[None]:
    """Within it another library reads a file. Each has its own errors for damage, and they all become one."""
    try:
        yield
    except Exception as error:
        is_own = isinstance(error, (CorruptFileError, ImportError, FileNotFoundError, PermissionError))
        if path is None or is_own or is_interrupt(error):
            raise
        problem = f"cannot read {path}: it is damaged, or of another kind than its name says ({str(error)[:200]})"
        raise CorruptFileError(printable(problem)) from error


def columns_in(table: Any, path: str | None = None) -> dict[Any, Column]:
    """The columns of a dict, an opened file, or a table of pandas, polars or pyarrow."""
    if isinstance(table, np.lib.npyio.NpzFile):
        return {name: _member_of(table, name, path) for name in table.files}
    if hasattr(table, "index") and hasattr(table, "reset_index"):  # A pandas index counts, if it has a name.
        named = [name for name in table.index.names if name is not None and name not in table.columns]
        table = table.reset_index(named) if named else table
    listed = (getattr(table, "column_names", None), getattr(table, "columns", None))
    names = next(
        (own for own in (*listed, getattr(getattr(table, "dtype", None), "names", None)) if own is not None), None
    )
    if names is None and not _is_group(table):
        raise TypeError(
            f"columns: expected a dict of columns, an opened .npz or HDF5 file, or a table; found {shown(table)}"
        )
    if names is None:
        return _parts_of(table, path, 0)
    check_distinct(list(names))
    return {name: _column_of(table[name], None, 0) for name in names}


def check_distinct(names: list[Any]) -> None:
    for name in (name for name, count in Counter(names).items() if count > 1):
        raise ValueError(printable(f"expected each column once, found {name!r} several times among {names}"))


def _is_group(value: Any) -> bool:
    """Whether a value has columns within it. A group of zarr does, though it is no `Mapping`."""
    return isinstance(value, Mapping) or hasattr(value, "array_keys")


def _parts_of(group: Any, path: str | None, depth: int) -> dict[Any, Column]:
    """The members of a group, and its attributes if it is one of HDF5 or zarr."""
    parts: dict[Any, Column] = {}
    if path is None and not isinstance(group, dict):
        path = getattr(getattr(group, "file", None), "filename", None)
    with reading_file(path):
        for key in group if isinstance(group, Mapping) else _keys_of_zarr(group):
            try:
                parts[key] = _column_of(group[key], path, depth + 1)
            except (KeyError, ValueError) as error:  # A link may lead nowhere, and a dtype may be unknown.
                parts[key] = Unreadable(f"cannot be opened ({str(error)[:100]})")
        attributes = getattr(group, "attrs", {})
        return parts | {key: Single(partial(attributes.__getitem__, key)) for key in attributes if key not in parts}


def _keys_of_zarr(group: Any) -> list[str]:
    """zarr opens each member as it lists them, so one that it cannot open would hide all. A folder lists them too."""
    root = getattr(group.store, "root", None)
    if root is None:
        return sorted(group.keys())
    return sorted(entry.name for entry in os.scandir(os.path.join(root, group.path)) if entry.is_dir())


def _column_of(value: Any, path: str | None, depth: int) -> Column:
    if depth > MAX_DEPTH:
        return Unreadable(f"is too deep: expected nesting of at most {MAX_DEPTH} levels")
    if _is_group(value):
        return Group(partial(_parts_of, value, path, depth))
    if isinstance(value, tuple) and all(hasattr(part, "__len__") and not isinstance(part, str) for part in value):
        keys = getattr(value, "_fields", range(len(value)))
        return Group(
            {key: _column_of(part, path, depth + 1) for key, part in zip(keys, value, strict=True)}, type(value)
        )
    is_of_zarr = hasattr(value, "nchunks")
    if is_of_zarr and "pickle" in repr(getattr(value, "metadata", None) or value.info).lower():
        return Unreadable(_PICKLED)
    has_rows = hasattr(value, "__len__") and not isinstance(value, (str, bytes))
    shape = value.shape if hasattr(value, "shape") else (len(value),) if has_rows else ()
    if not shape:
        return Single(lambda: value[()] if hasattr(value, "attrs") else value)
    return Sliced(value, shape[0], path if hasattr(value, "attrs") and not hasattr(value, "iloc") else None)


def _member_of(archive: Any, name: str, path: str | None) -> Column:
    """One array of an opened `.npz`. Only its header is read, so one of objects is never unpickled."""
    if f"{name}.npy" not in archive.zip.namelist():
        return Unreadable("is no array")
    with reading_file(path):
        file = archive.zip.open(f"{name}.npy")
        is_old = np.lib.format.read_magic(file) == (1, 0)
        shape, is_fortran, dtype = (
            np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0
        )(file)
    if dtype.hasobject:
        return Unreadable(_PICKLED)
    if not shape:
        return Single(lambda: archive[name][()])
    return Sliced(_Member(archive, name, file, shape, dtype, is_fortran), shape[0], path or "the .npz file")


class _Member:
    """An array within a ZIP file, whose rows are read from the front. Going back means unpacking it again."""

    def __init__(
        self, archive: Any, name: str, file: Any, shape: tuple[int, ...], dtype: Any, is_fortran: bool
    ) -> None:
        self.dtype = dtype
        self._whole = cache(lambda: archive[name]) if is_fortran else None  # Its rows are spread all over the file.
        self._file, self._origin = file, file.tell()
        self._shape, self._row_bytes = shape[1:], dtype.itemsize * math.prod(shape[1:])
        self._last = b""  # The row before the file's position, with which the next read often starts.

    def __getitem__(self, rows: slice) -> Any:
        if self._whole is not None:
            return self._whole()[rows]
        count, start = rows.stop - rows.start, self._origin + rows.start * self._row_bytes
        head = self._last if count and self._file.tell() == start + self._row_bytes else b""
        self._file.seek(start + len(head))
        data = head + self._file.read(count * self._row_bytes - len(head))
        self._last = data[len(data) - self._row_bytes :]
        return np.frombuffer(data, self.dtype).reshape(count, *self._shape)
