"""The layout of one Parquet table that was cut into several files, without regard for its episodes."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from lookback.items.labels import own_value
from lookback.packed.flat.columns import Column, Table
from lookback.packed.flat.names import episode_column
from lookback.packed.flat.readers import reader_of
from lookback.sources import parquet
from lookback.text import printable


def cut_episodes(paths: list[str], names: Mapping[str, Any]) -> bool:
    """Whether a file ends with the episode id that the next begins with. Files of one id each do not tell."""
    bounds = []
    for path in paths:
        with parquet.opened(path, names) as table:
            column = None if table.names else episode_column(table.columns, names)
            if column is None:
                return False
            if size := column.size:
                ids = reader_of(column, "episode", None, "name")
                bounds.append([repr(own_value(ids.layout.read(ids.leaves(at, at + 1), 0))) for at in (0, size - 1)])
    has_several = any(first != last for first, last in bounds)
    return has_several and any(before[1] == after[0] for before, after in pairwise(bounds))


def as_one_table(paths: list[str], folder: str) -> Iterator[Table]:
    with ExitStack() as stack:
        files = _Files(paths, stack)
        yield Table({name: _Chained(files, name) for name in files.columns_of(0)}, folder)


class _Files:
    """Files with the same columns. One is open at a time. `starts` has each one's first row, and then the size."""

    def __init__(self, paths: list[str], stack: ExitStack) -> None:
        self._paths, self._stack = paths, stack
        self._open: tuple[int, dict[Any, Column]] = -1, {}
        sizes, schemas = [], []
        for path in paths:
            with parquet.opened_file(path) as file:
                sizes.append(file.metadata.num_rows)
                schemas.append(file.schema_arrow)
            if not schemas[-1].equals(schemas[0]):
                raise ValueError(printable(f"expected the columns and types of {paths[0]}, found others in {path}"))
        self.starts = list(accumulate(sizes, initial=0))

    def columns_of(self, number: int) -> dict[Any, Column]:
        if self._open[0] != number:
            self._stack.close()
            file = self._stack.enter_context(parquet.opened_file(self._paths[number]))
            self._open = number, parquet.columns_of(file, self._paths[number])
        return self._open[1]


class _Chained(Column):
    """One column of all the files."""

    def __init__(self, files: _Files, name: str) -> None:
        first = files.columns_of(0)[name]
        self.size, self.is_typed, self.may_be_text = files.starts[-1], first.is_typed, first.may_be_text
        self._files, self._name = files, name

    def rows(self, start: int, stop: int) -> Any:
        starts, parts = self._files.starts, []
        for number in range(bisect_right(starts, start) - 1, bisect_right(starts, stop - 1)):
            first, after = max(start, starts[number]), min(stop, starts[number + 1])
            if first < after:
                column = self._files.columns_of(number)[self._name]
                parts.append(column.rows(first - starts[number], after - starts[number]))
        if not parts or isinstance(parts[0], np.ndarray):
            return np.concatenate(parts) if parts else []
        return parquet.pyarrow().chunked_array([chunk for part in parts for chunk in part.chunks])
