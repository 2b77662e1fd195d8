"""Checking every byte of a dataset that counts."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from functools import partial
from sqlite3 import Connection
from typing import Any

from lookback.errors import CorruptFileError
from lookback.files.dataset import index
from lookback.files.dataset.connections import INDEX, reading
from lookback.files.dataset.fields import Arrays, Fields
from lookback.files.dataset.folders import check_exists
from lookback.files.dataset.snapshots import snapshot_of
from lookback.text import counted

_EPISODES_AT_ONCE = 64  # Writers wait while these are listed, and their infos are in memory.
_MOST_NAMED = 20


def verify_dataset(folder: str, on_progress: Callable[[int, int], None] = lambda done, total: None) -> None:
    """Raise a `CorruptFileError` that names the episodes that are hit."""
    check_exists(folder)
    summary = reading(folder, partial(_checked_index, folder))
    if summary is None:
        return
    fields, hit = summary.fields, []
    arrays = fields.mapped(folder, {f.name: f.rows_there(folder, summary.sizes[f.name]) for f in fields.files})
    for start in range(0, summary.episodes, _EPISODES_AT_ONCE):
        numbers = range(start, min(start + _EPISODES_AT_ONCE, summary.episodes))
        for number, (row, cells) in zip(numbers, reading(folder, partial(_rows, numbers)), strict=True):
            if not _is_whole(fields, arrays, row, cells[1:]):
                hit.append(f"{number} (id {cells[1]!r})")
            on_progress(number + 1, summary.episodes)
    if hit:
        more = f", and {len(hit) - _MOST_NAMED:,} more" if hit[_MOST_NAMED:] else ""
        raise CorruptFileError(
            f"{folder} is damaged in {counted(len(hit), 'episode')}: {', '.join(hit[:_MOST_NAMED])}{more}"
        )
    for file in fields.files:
        if summary.sizes[file.name] and not file.has_header(folder, summary.sizes[file.name]):
            raise CorruptFileError(f"{folder} is damaged in the header of {file.name}; its episodes are whole")
    snapshot_of(folder, count=summary.episodes)


def _checked_index(folder: str, connection: Connection) -> index.Summary | None:
    summary = index.summary_in(connection, folder)
    if summary is None:
        return None
    (verdict,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
    if verdict != "ok":
        raise CorruptFileError(f"its {INDEX} is damaged ({verdict})")
    spaces = connection.execute("SELECT number, packet, checksum FROM spaces ORDER BY number").fetchall()
    used = connection.execute("SELECT max(observation_space), max(action_space) FROM labels").fetchone()
    is_whole = all(
        number == place and isinstance(packet, bytes) and zlib.crc32(packet) == checksum
        for place, (number, packet, checksum) in enumerate(spaces, 1)
    )
    if not is_whole or any(number not in range(len(spaces) + 1) for number in used if number is not None):
        raise CorruptFileError(f"the spaces in its {INDEX} are damaged")
    return summary


def _rows(numbers: range, connection: Connection) -> list[tuple[Any, Any]]:
    episodes = index.selected(connection, "episodes", index.EPISODE_COLUMNS, numbers)
    labels = index.selected(connection, "labels", ", ".join(["number", *index.LABELS]), numbers)
    return list(zip(episodes, labels, strict=True))


def _is_whole(fields: Fields, arrays: Arrays, row: tuple[Any, ...], cells: tuple[Any, ...]) -> bool:
    if not all(isinstance(value, int) for value in row):
        return False
    number, first_row, length, lookback = row[:4]
    before = index.checksum_of(row[:-1] + cells)
    return bool(fields.checksum(arrays, number, first_row, first_row + lookback + length, before) == row[-1])
