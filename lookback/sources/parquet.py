"""The layout of a Parquet file with a row per step: anyone's, or one that `to_parquet` wrote."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from lookback.arguments import optional_module
from lookback.files.packets import value_of
from lookback.items.layout import layout_of_item
from lookback.items.spaces import Ragged
from lookback.items.values import object_array
from lookback.packed.flat.columns import Column, Group, Table, check_distinct, reading_file
from lookback.packed.flat.names import OUR_NAMES
from lookback.packed.flat.values import store_from
from lookback.storage.arrays import ArrayStore

METADATA_KEY = b"lookback"
_BYTES_AT_ONCE = 1 << 21
_MOST_ROWS = 1 << 16
_OBJECTS = layout_of_item(None)


def pyarrow(module: str = "pyarrow") -> Any:
    return optional_module(module, "pyarrow", "parquet")


class ParquetColumn(Column):
    """One column of a file. It is read from the front, in batches, so that a row group need not fit in memory."""

    def __init__(self, file: Any, field: Any, path: str, is_null_nan: bool) -> None:
        self._is_null_nan = is_null_nan
        self.size = file.metadata.num_rows
        self.may_be_text = any(kind in str(field.type) for kind in ("string", "binary", "null"))
        self.is_typed = not self.may_be_text and "list" not in str(field.type).replace("fixed_size_list", "")
        self._file, self._name, self._path = file, field.name, path
        self._shape = _shape_in(field.metadata or {})
        self._batches: Iterator[Any] = iter(())
        self._held: list[Any] = []  # The batches that the last read needed,
        self._start = self._stop = self.size + 1  # and their rows.

    def rows(self, start: int, stop: int) -> Any:
        with reading_file(self._path):
            if start < self._start or start > self._stop + _MOST_ROWS:
                self._seek(start)
            while self._stop < stop or (self._held and self._start + len(self._held[0]) <= start):
                if self._held and self._start + len(self._held[0]) <= start:
                    self._start += len(self._held.pop(0))
                else:
                    self._held.append(next(self._batches))
                    self._stop += len(self._held[-1])
            kind = self._file.schema_arrow.field(self._name).type
            values = pyarrow().chunked_array(self._held, kind).slice(start - self._start, stop - start)
            if self._is_null_nan and values.null_count:
                return values.fill_null(np.nan)
            if self._shape is None or values.null_count:
                return values
            return store_from(values, None, self._name).leaves()[0].reshape(stop - start, *self._shape)

    def _seek(self, row: int) -> None:
        metadata = self._file.metadata
        stops = np.cumsum([metadata.row_group(at).num_rows for at in range(metadata.num_row_groups)], dtype=int)
        first = int(stops.searchsorted(row, "right"))
        self._start = self._stop = int(stops[first - 1]) if first else 0
        self._held, self._batches = [], self._batches_from(first)

    def _batches_from(self, first: int) -> Iterator[Any]:
        for at in range(first, self._file.metadata.num_row_groups):
            group = self._file.metadata.row_group(at)
            parts = [group.column(index) for index in range(group.num_columns)]
            own = [part for part in parts if f"{part.path_in_schema}.".startswith(f"{self._name}.")]
            nbytes = sum(max(part.total_uncompressed_size, 8 * part.num_values) for part in own)
            rows = min(max(_BYTES_AT_ONCE * group.num_rows // max(nbytes, 1), 1), _MOST_ROWS)
            for batch in self._file.iter_batches(rows, [at], [self._name], use_threads=False):
                yield batch.column(self._name)
                self._file.reader.set_batch_size(rows)  # A file has one for all columns, and another has set its own.


def _shape_in(metadata: Mapping[bytes, bytes]) -> tuple[int, ...] | None:
    """The shape of a column's tensors, which Ray stores as flat lists; None for any other column."""
    if metadata.get(b"ARROW:extension:name") not in (b"ray.data.arrow_tensor", b"ray.data.arrow_tensor_v2"):
        return None
    try:
        return tuple(map(int, json.loads(metadata[b"ARROW:extension:metadata"])))
    except (KeyError, TypeError, ValueError):  # Some versions of Ray pickle it.
        return None


@contextmanager
def opened_file(path: str) -> Iterator[Any]:
    with reading_file(path):
        file = pyarrow("pyarrow.parquet").ParquetFile(path, buffer_size=_BYTES_AT_ONCE // 8, pre_buffer=False)
    with file:
        yield file


def columns_of(file: Any, path: str) -> dict[Any, Column]:
    """The columns of an opened file, less an index of pandas that has no name, which says nothing about steps."""
    check_distinct(file.schema_arrow.names)
    fields = [field for field in file.schema_arrow if not field.name.startswith("__index_level_")]
    with reading_file(path):  # pandas writes the NaN of NumPy's floats as null.
        described = (file.schema_arrow.pandas_metadata or {}).get("columns", ())
        floats = {own.get("field_name") for own in described if own["numpy_type"] in ("float32", "float64")}
    return {field.name: ParquetColumn(file, field, path, field.name in floats) for field in fields}


@contextmanager
def opened(path: str, names: Mapping[str, Any]) -> Iterator[Table]:
    with opened_file(path) as file:
        columns, schema = columns_of(file, path), file.schema_arrow
        is_ours = METADATA_KEY in (schema.metadata or {}) and all(
            METADATA_KEY in (field.metadata or {}) for field in schema
        )
        with reading_file(path):
            table = _of_ours(columns, schema) if is_ours else Table(columns)
        yield table


def _of_ours(columns: dict[Any, Column], schema: Any) -> Table:
    by_key: dict[Any, dict[tuple[Any, ...], Column]] = {}
    names: dict[str, Any] = dict.fromkeys(OUR_NAMES)
    for field in schema:
        (key, is_known, encoding, path), column = _unpacked(field.metadata[METADATA_KEY]), columns[field.name]
        column.is_text, column.space = True, Ragged() if encoding == "ragged" else None
        if is_known:
            ours = key
            if ours in ("t", "episode", "last_obs_unknown"):  # An extra may have such a name too.
                key = f"{ours} "
            names[ours] = key
        by_key.setdefault(key, {})[tuple(path)] = _Packets(column) if encoding == "packet" else column
    return Table(
        {key: _nested(parts) for key, parts in by_key.items()},
        names=names,
        spaces=_unpacked(schema.metadata[METADATA_KEY]),
    )


def _nested(parts: dict[tuple[Any, ...], Column]) -> Column:
    """One column from those of its leaves. Each level of a path says whether it is a dict, and the key there."""
    if () in parts:
        return parts[()]
    heads = dict.fromkeys(path[0] for path in parts)
    within = {head[1]: _nested({path[1:]: own for path, own in parts.items() if path[0] == head}) for head in heads}
    return Group(within, dict if next(iter(heads))[0] else tuple)


class _Packets(Column):
    """A column of values that Parquet has no type for."""

    is_typed, may_be_text = True, False

    def __init__(self, column: Column) -> None:
        self.size = column.size
        self._column = column

    def rows(self, start: int, stop: int) -> ArrayStore:
        packets = self._column.rows(start, stop).to_pylist()
        values = {packet: value_of(packet) for packet in set(packets)}
        return ArrayStore(_OBJECTS, [object_array(map(values.get, packets))], stop - start)


def _unpacked(text: bytes) -> Any:
    return value_of(base64.b64decode(text))
