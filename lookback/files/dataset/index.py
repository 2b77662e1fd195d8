"""The tables of a dataset's index. docs/datasets.md specifies them."""

from __future__ import annotations

import json
import os
import zlib
from itertools import chain
from sqlite3 import Connection
from typing import Any, NamedTuple

import numpy as np

from lookback.episodes.episode import new_id
from lookback.errors import CorruptFileError
from lookback.files.dataset.connections import INDEX, JOURNAL, finish
from lookback.files.dataset.fields import Fields, fields_in
from lookback.items.values import Array
from lookback.packed.state import checked_chunks
from lookback.packed.steps import Chunks
from lookback.signals import raise_if_from_handler
from lookback.text import printable

VERSION = 2
LABELS = (
    *("id", "agent_id", "module_id", "multi_agent_episode_id", "observation_space", "action_space", "in_team"),
    *("is_reset", "env_index", "start_time", "last_step_time", "extras", "custom_data", "infos"),
)
_APPLICATION = int.from_bytes(b"lkbk", "big")
_CHUNKS = "length, lookback, t_started, terminated, truncated"
_UNKNOWN = "last_obs_unknown"  # Format 1 lacks this column.
_CHUNK_COLUMNS = ("lengths", "lookbacks", "t_started", "terminated", "truncated", _UNKNOWN)  # For `checked_chunks`.
_ROWS_AT_ONCE = 1 << 12
_SYSTEMS_OWN = ("desktop.ini", "thumbs.db", "lost+found", "@eadir")
_TABLES = {
    "summary": "name, episodes, rows, sizes, fields, checksum",
    "episodes": f"number INTEGER PRIMARY KEY, first_row, {_CHUNKS}, checksum, {_UNKNOWN} DEFAULT 0",
    "labels": f"number INTEGER PRIMARY KEY, {', '.join(LABELS)}",
    "spaces": "number INTEGER PRIMARY KEY, packet, checksum",
}


class Summary(NamedTuple):
    """What the last add has left."""

    name: str  # It tells this dataset from another in the same place.
    episodes: int
    rows: int  # Of each field of a step, lookback included.
    sizes: dict[str, int]  # By file, the rows that count.
    fields: Fields


class Identity(NamedTuple):
    """What tells a dataset from another in its place, even from a copy of it that has since grown in another way."""

    name: str
    episodes: int = 0  # How many of them are known,
    checksum: int | None = None  # and the checksum of the last of those. Pickles of release 0.2 lack it.


def checksum_of(row: Any) -> int:
    """Of values from a table: the CRC-32 of their JSON, in which a blob stands as its own CRC-32."""
    return zlib.crc32(_JSON.encode(row).encode())


def checksum_of_episode(facts: tuple[Any, ...], last_obs_unknown: int, cells: tuple[Any, ...]) -> int:
    """Of what the index has of an episode. The flag counts only if it is set, so format 1 has the same checksums."""
    return checksum_of(facts + cells + ((last_obs_unknown,) if last_obs_unknown else ()))


def files_in(folder: str) -> list[str]:
    """The names in a folder, less those that a system or a file browser puts into any, such as `.DS_Store`."""
    return [name for name in os.listdir(folder) if not name.startswith(".") and name.lower() not in _SYSTEMS_OWN]


def summary_in(connection: Connection, folder: str) -> Summary | None:
    """None if the dataset has yet to be created."""
    application, version, tables = (
        connection.execute(statement).fetchone()[0]
        for statement in ("PRAGMA application_id", "PRAGMA user_version", "SELECT count(*) FROM sqlite_master")
    )
    if not (application or tables or set(files_in(folder)) - {INDEX, JOURNAL}):
        return None
    if application != _APPLICATION or version < 1:
        raise CorruptFileError(f"its {INDEX} is damaged, cut off or someone else's")
    if version > VERSION:
        raise CorruptFileError(
            f"it has format version {version}, and this release reads up to {VERSION}; upgrade lookback-rl"
        )
    found = connection.execute(f"SELECT {_TABLES['summary']} FROM summary").fetchall()
    if len(found) != 1 or checksum_of(found[0][:-1]) != found[0][-1]:
        raise CorruptFileError(f"the summary in its {INDEX} is damaged")
    name, episodes, rows, sizes, fields, _ = found[0]
    return Summary(name, episodes, rows, json.loads(sizes), fields_in(fields))


def checked_summary(connection: Connection, folder: str, known: Identity | None) -> Summary:
    """That of the dataset that is known, or of any for None."""
    summary = summary_in(connection, folder)
    if summary is None or (known is not None and not _is_same(connection, summary, known)):
        raise ValueError(printable(f"{folder} no longer holds the dataset that was opened there"))
    return summary


def identity_of(connection: Connection, name: str, episodes: int) -> Identity:
    """That of this dataset, as far as its first episodes go."""
    last = selected(connection, "episodes", "checksum", range(max(episodes - 1, 0), episodes))
    return Identity(name, episodes, last[0][0] if last else None)


def _is_same(connection: Connection, summary: Summary, known: Identity) -> bool:
    if known.name != summary.name or known.episodes > summary.episodes:
        return False
    return known.checksum is None or known == identity_of(connection, summary.name, known.episodes)


def create(connection: Connection, folder: str, compress: bool) -> None:
    connection.execute(f"PRAGMA application_id = {_APPLICATION}")
    connection.execute(f"PRAGMA user_version = {VERSION}")
    for table, columns in _TABLES.items():
        connection.execute(f"CREATE TABLE {table} ({columns})")
    set_summary(connection, Summary(new_id(), 0, 0, {}, Fields({}, compress)))
    finish(connection, folder)


def upgrade(connection: Connection) -> None:
    """Bring the index to the newest format, as part of the transaction that is about to write to it."""
    if _version(connection) == 1:
        connection.execute(f"ALTER TABLE episodes ADD COLUMN {_UNKNOWN} DEFAULT 0")
        connection.execute(f"PRAGMA user_version = {VERSION}")


def episode_rows(connection: Connection, numbers: Array) -> list[tuple[Any, ...]]:
    """The whole rows of these episodes, as the newest format has them."""
    return rows_at(connection, "episodes", f"number, first_row, {_CHUNKS}, checksum, {_unknown(connection)}", numbers)


def _version(connection: Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def _unknown(connection: Connection) -> str:
    """What to select for the flag `last_obs_unknown`."""
    return "0" if _version(connection) == 1 else _UNKNOWN


def set_summary(connection: Connection, summary: Summary) -> None:
    row = (summary.name, summary.episodes, summary.rows, json.dumps(summary.sizes), summary.fields.packet)
    connection.execute("DELETE FROM summary")
    insert(connection, "summary", [(*row, checksum_of(row))])


def insert(connection: Connection, table: str, rows: list[tuple[Any, ...]]) -> None:
    connection.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)


def selected(connection: Connection, table: str, columns: str, numbers: range) -> list[tuple[Any, ...]]:
    """Some columns of the rows with these numbers, which must all be there."""
    statement = f"SELECT {columns} FROM {table} WHERE number >= ? AND number < ? ORDER BY number"
    rows = connection.execute(statement, (numbers.start, numbers.stop)).fetchall()
    if len(rows) != len(numbers):
        raise CorruptFileError(f"its {INDEX} lacks some of the {table} {numbers.start} to {numbers.stop - 1}")
    return rows


def rows_at(connection: Connection, table: str, columns: str, numbers: Array) -> list[tuple[Any, ...]]:
    """As `selected`, for numbers in any order."""
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1) if len(numbers) else []
    return [row for run in runs for row in selected(connection, table, columns, range(run[0], run[-1] + 1))]


def chunks_in(connection: Connection, numbers: range) -> Chunks:
    parts, names = [np.zeros(0, np.int64)], f"{_CHUNKS}, {_unknown(connection)}"
    try:
        for start in numbers[::_ROWS_AT_ONCE]:
            rows = selected(connection, "episodes", names, range(start, min(start + _ROWS_AT_ONCE, numbers.stop)))
            parts.append(np.fromiter(chain.from_iterable(rows), np.int64))
        columns = np.concatenate(parts).reshape(-1, len(_CHUNK_COLUMNS)).T.copy()
        return checked_chunks(dict(zip(_CHUNK_COLUMNS, columns, strict=True)))
    except (OverflowError, TypeError, ValueError) as error:
        raise_if_from_handler(error)
        raise CorruptFileError(f"the episodes in its {INDEX} are damaged ({error})") from error


def space_packet(connection: Connection, number: int) -> bytes:
    """The packet of the space with this number, if it is whole."""
    found = connection.execute("SELECT packet, checksum FROM spaces WHERE number = ?", (number,)).fetchall()
    if not found or not isinstance(packet := found[0][0], bytes) or zlib.crc32(packet) != found[0][1]:
        raise CorruptFileError(f"the spaces in its {INDEX} are damaged")
    return packet


def space_number(connection: Connection, packet: bytes) -> int:
    """The number of a space, which is stored if it is new."""
    checksum = zlib.crc32(packet)
    found = connection.execute("SELECT number FROM spaces WHERE checksum = ? AND packet = ?", (checksum, packet))
    for (number,) in found.fetchall():
        return int(number)
    return connection.execute("INSERT INTO spaces VALUES (NULL, ?, ?)", (packet, checksum)).lastrowid or 0


_JSON = json.JSONEncoder(default=zlib.crc32)
