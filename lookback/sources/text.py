"""The layouts of text: CSV as people save it, and JSON Lines. Both have a row per step."""

from __future__ import annotations

import csv
import json
import re
import tempfile
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, islice, zip_longest
from typing import IO, Any

from lookback.packed.flat.columns import Column, Table, check_distinct
from lookback.packed.flat.names import has_actions
from lookback.packed.flat.values import quoted
from lookback.text import printable

Row = tuple[int, dict[str, Any]]  # The number of a line, and its values by name.

_SEPARATORS = ",;\t| "
_LINES_BEFORE_HEADER = 100
_CELLS_AT_ONCE = 1 << 18
_BYTES_IN_MEMORY = 1 << 22
_DECIMAL_COMMA = re.compile(r"[+-]?[0-9]*,[0-9]+(?:[eE][+-]?[0-9]+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")


@contextmanager
def opened_csv(path: str, names: Mapping[str, Any]) -> Iterator[Table]:
    with _spool() as spool:
        with _text_of(path) as file:
            head = list(islice(file, _LINES_BEFORE_HEADER))
            skipped, separator = _header_in(head, names)
            lines = csv.reader(chain(head[skipped:], file), delimiter=separator, skipinitialspace=True)
            table = _spooled(_rows_of_csv(lines, skipped, path), spool, path, separator != ",")
        yield table._replace(is_all_text=True)


@contextmanager
def opened_json_lines(path: str, names: Mapping[str, Any]) -> Iterator[Table]:
    with _spool() as spool:
        with _text_of(path) as file:
            table = _spooled(_rows_of_json(file, path), spool, path, False)
        yield table


@contextmanager
def _text_of(path: str) -> Iterator[IO[str]]:
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError as error:
        raise ValueError(
            printable(f"{path}: expected text in UTF-8, found another encoding; save it as UTF-8")
        ) from error
    except csv.Error as error:
        if "field limit" in str(error):
            raise ValueError(
                printable(f"{path}: expected cells of at most {csv.field_size_limit():,} characters, found a longer ")
                + "one; close any quote that is left open, or raise Python's limit with csv.field_size_limit(n)"
            ) from error
        raise ValueError(printable(f"{path}: expected CSV, found none ({error})")) from error


def _spool() -> IO[bytes]:
    return tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)


def _header_in(head: list[str], names: Mapping[str, Any]) -> tuple[int, str]:
    """How many lines come before the header, and its separator. It is the widest line that names actions."""
    found = []
    for at, line in enumerate(head):
        for separator in _SEPARATORS:
            cells = _names_in(next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
            count = sum(map(bool, cells))
            found.append(
                (count > 1 and has_actions(cells, names), count > 1 and separator != " ", count, -at, separator)
            )
    if not found:
        return 0, ","
    best = max(found, key=lambda own: own[:4])
    return -best[3], best[4]


def _names_in(header: list[str]) -> list[str]:
    """The names in a header, less the "#" that NumPy's `savetxt` puts before it."""
    return [cell.strip().lstrip("#").strip() if not at else cell.strip() for at, cell in enumerate(header)]


def _rows_of_csv(lines: Any, skipped: int, path: str) -> Iterator[Row]:
    header = _names_in(next(lines, []))
    check_distinct([name for name in header if name])
    for cells in lines:
        if not any(cell.strip() for cell in cells) or _names_in(cells) == header:  # Joined files repeat their header.
            continue
        # The first column may have no name, as the row numbers that pandas writes have none.
        if any(cell.strip() for name, cell in islice(zip_longest(header, cells, fillvalue=""), 1, None) if not name):
            raise ValueError(
                printable(f"{path}: expected a name in the header for each cell, found more cells in line ")
                + f"{skipped + lines.line_num}; put quotes around a value that has the separator in it"
            )
        yield skipped + lines.line_num, {name: cell for name, cell in zip_longest(header, cells, fillvalue="") if name}


def _rows_of_json(file: IO[str], path: str) -> Iterator[Row]:
    for number, line in enumerate(file, 1):
        if not line.strip():
            continue
        try:
            values = json.loads(line)
        except (RecursionError, ValueError):
            values = None
        if not isinstance(values, dict):
            raise ValueError(
                printable(f"{path}: expected JSON Lines, with a whole object on each line and nothing around them; ")
                + printable(f"found {quoted(line.strip())} on line {number}")
            )
        if values.get("type") != "SampleBatch":
            yield number, values
            continue
        del values["type"]  # A line of RLlib's has many steps.
        for at in range(max((len(own) for own in values.values() if isinstance(own, list)), default=0)):
            yield (
                number,
                {
                    name: (own[at : at + 1] or [None])[0] if isinstance(own, list) else own
                    for name, own in values.items()
                },
            )


class _Spooled(Column):
    """A column that lies in a temporary file, in blocks. `starts` has the first row of each, and then the size."""

    def __init__(self, spool: IO[bytes], starts: list[int]) -> None:
        self._spool = spool
        self._starts = starts
        self._places: dict[int, tuple[int, int]] = {}  # By block, where its bytes lie. A block may lack the column.

    @property
    def size(self) -> int:  # type: ignore[override]
        return self._starts[-1]

    def append(self, values: list[Any]) -> None:
        """Write the block that is about to be listed in `starts`."""
        data = json.dumps(values).encode()
        self._places[len(self._starts) - 1] = self._spool.seek(0, 2), len(data)
        self._spool.write(data)

    def rows(self, start: int, stop: int) -> list[Any]:
        first, found = bisect_right(self._starts, start) - 1, []
        for block in range(first, bisect_right(self._starts, stop - 1)):
            if block in self._places:
                self._spool.seek(self._places[block][0])
                found += json.loads(self._spool.read(self._places[block][1]))
            else:
                found += [None] * (self._starts[block + 1] - self._starts[block])
        return found[start - self._starts[first] : stop - self._starts[first]]


def _spooled(rows: Iterable[Row], spool: IO[bytes], path: str, may_have_decimal_commas: bool) -> Table:
    """Rows as columns. Text can only be read from its start, so it is sorted into a temporary file once."""
    block: list[Row] = []
    starts, cells = [0], 0
    lines, columns = _Spooled(spool, starts), dict[str, _Spooled]()

    def flush() -> None:
        for name in {name: None for _, values in block for name in values}:
            own = [values.get(name) for _, values in block]
            column = columns.setdefault(name, _Spooled(spool, starts))
            column.append(_with_decimal_points(own) if may_have_decimal_commas else own)
        lines.append([number for number, _ in block])
        starts.append(starts[-1] + len(block))
        block.clear()

    for row in rows:
        block.append(row)
        if (cells := cells + _cells_in(row[1])) >= _CELLS_AT_ONCE:
            flush()
            cells = 0
    if block:
        flush()
    if not starts[-1]:
        raise ValueError(printable(f"expected steps in {path}, found none"))
    return Table(dict(columns), line_of=lambda row: lines.rows(row, row + 1)[0])


def _cells_in(values: dict[str, Any]) -> int:
    return sum(
        len(own) // 8 + 1 if isinstance(own, str) else len(own) + 1 if isinstance(own, list) else 1
        for own in values.values()
    )


def _with_decimal_points(cells: list[Any]) -> list[str]:
    """A column's cells with points for decimal commas. Cells such as "1,234" alone do not tell, and so stay."""
    with_commas = {cell for cell in cells if "," in cell and _DECIMAL_COMMA.fullmatch(cell.strip())}
    if all(_THOUSANDS.fullmatch(cell.strip()) for cell in with_commas) or any("." in cell for cell in cells):
        return cells
    return [cell.replace(",", ".") if cell in with_commas else cell for cell in cells]
