"""The tables of a dataset's index. docs/formats/dataset-format.md specifies them."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Sequence
from sqlite3 import Connection
from typing import Any, NamedTuple

from lookback.episodes.episode import new_id
from lookback.errors import CorruptFileError
from lookback.files.dataset.connections import INDEX, JOURNAL
from lookback.files.dataset.fields import Fields, fields_in
from lookback.files.paths import files_in
from lookback.text import printable

FORMAT = 2
KEPT, REMOVED, RECORDING, DROPPED = "kept", "removed", "recording", "dropped"  # The states of an episode.
METADATA = (
    *("id", "agent_id", "module_id", "multi_agent_episode_id", "observation_space", "action_space", "in_team"),
    *("is_reset", "env_index", "start_time", "last_step_time", "extras", "custom_data"),
)
_APPLICATION = int.from_bytes(b"lkbk", "big")
_NUMBERS_AT_ONCE = 500  # Older builds of SQLite take at most 999 parameters.

# The columns of the tables. Their order is part of the format, and is that of the records below.
_SUMMARY = "name, version, stamp, entries, kept, pieces, rows, edited, sizes, fields"
_PIECE = "number, previous, first_row, rows, infos_start, infos_stop, infos_checksum, last_frames"
_FACTS = (
    "number, replaces, state, place, recorder, last_piece, pieces, "
    "length, lookback, t_started, terminated, truncated, last_obs_unknown, seam"
)
_ENTRY = f"{_FACTS}, {', '.join(METADATA)}"
_KEY = "number INTEGER PRIMARY KEY"
_SCHEMA = [
    f"CREATE TABLE summary ({_SUMMARY}, checksum)",
    f"CREATE TABLE versions ({_KEY}, stamp)",
    f"CREATE TABLE pieces ({_PIECE.replace('number', _KEY)}, checksum)",
    f"CREATE TABLE entries ({_ENTRY.replace('number', _KEY)}, checksum, replaced_by)",
    f"CREATE TABLE IF NOT EXISTS spaces ({_KEY}, packet, checksum)",
    "CREATE INDEX main.seams ON entries (seam) WHERE seam IS NOT NULL AND replaced_by IS NULL",
    f"CREATE INDEX main.takes ON entries (recorder) WHERE state = '{RECORDING}' AND replaced_by IS NULL",
]
# These let a connection read format 1 as format 2. Each episode there is one piece and one entry.
_VIEWS_OF_FORMAT_1 = {
    f"pieces ({_PIECE}, checksum)": "SELECT number, NULL, first_row, lookback + length, 0, 0, 0, NULL, 0 FROM episodes",
    f"entries ({_ENTRY}, checksum, replaced_by)": (
        f"SELECT number, NULL, '{KEPT}', number, NULL, number, 1, length, lookback, t_started, terminated, truncated, "
        f"0, NULL, {', '.join(METADATA)}, 0, NULL FROM episodes LEFT JOIN labels USING (number)"
    ),
}


class Identity(NamedTuple):
    """One version of one dataset. It tells that from another in its place, even a copy that has grown apart.

    Attributes:
        stamp: A random number for that version. Pickles of release 0.2 lack it.
        entries: How many entries the index then had.
    """

    name: str
    version: int
    stamp: int | None
    entries: int


class Summary(NamedTuple):
    """What the last write has left.

    Attributes:
        kept: How many episodes have that state.
        rows: Those of each field of a step, lookback included.
        edited: The last version in which a column was set or dropped.
        sizes: By file, the rows that count.
    """

    identity: Identity
    kept: int
    pieces: int
    rows: int
    edited: int
    sizes: dict[str, int]
    fields: Fields
    format: int = FORMAT


class Piece(NamedTuple):
    """Consecutive rows of one episode. Its number is also its row among the last observations and the checksums.

    Attributes:
        previous: The piece that it continues.
        infos_start, infos_stop: Where its packet of infos lies.
        last_frames: If it may be continued, the CRC-32 of its last observation's frames before they became video.
        is_whole: Whether its row in the index passed its checksum.
    """

    number: int
    previous: int | None
    first_row: int
    rows: int
    infos_start: int
    infos_stop: int
    infos_checksum: int
    last_frames: int | None
    is_whole: bool = True


class Entry(NamedTuple):
    """What an episode is from one version on. A change to the episode adds an entry that `replaces` this one.

    Attributes:
        place: Episodes are read in the order of this.
        recorder: The name of the recorder that wrote this entry, if one did.
        last_piece, pieces: The last of its pieces, and how many it has.
        seam: If a chunk may continue it, a hash of its id and its next t.
        cells: One for each of `METADATA`.
        is_whole: Whether it passed its checksum. What is made from a damaged entry stays damaged.
    """

    number: int
    replaces: int | None
    state: str
    place: int
    recorder: str | None
    last_piece: int
    pieces: int
    length: int
    lookback: int
    t_started: int
    terminated: int
    truncated: int
    last_obs_unknown: int
    seam: int | None
    cells: tuple[Any, ...]
    is_whole: bool = True
    replaced_by: int | None = None

    @property
    def is_done(self) -> bool:
        return bool(self.terminated or self.truncated or self.last_obs_unknown)

    @property
    def is_agent(self) -> bool:
        return self.cell("multi_agent_episode_id") is not None

    def cell(self, name: str) -> Any:
        return self.cells[METADATA.index(name)]

    def with_cells(self, cells: dict[str, Any]) -> Entry:
        return self._replace(cells=tuple(cells.get(name, own) for name, own in zip(METADATA, self.cells, strict=True)))

    def with_seam(self) -> Entry:
        """This entry with its `seam` set. An agent that is done has one too, for its team's later, empty chunks."""
        has_seam = (self.is_agent or not self.is_done) and self.cell("is_reset") is None
        return self._replace(seam=seam_of(self.cell("id"), self.t_started + self.length) if has_seam else None)


def seam_of(id_cell: Any, t: int) -> int:
    return checksum_of((id_cell, t))


def checksum_of(row: Any, format_: int = FORMAT) -> int:
    """The checksum of a table's row: the CRC-32 of its JSON, in which a blob is a list of its own CRC-32."""
    return zlib.crc32(_JSON[format_].encode(row).encode())


# The summary.


def summary_in(connection: Connection, folder: str) -> Summary | None:
    """The summary, or None if there is no dataset yet. Afterwards the connection reads any format as the newest."""
    application, format_, tables = (
        connection.execute(statement).fetchone()[0]
        for statement in ("PRAGMA application_id", "PRAGMA user_version", "SELECT count(*) FROM sqlite_master")
    )
    if not (application or tables or set(files_in(folder)) - {INDEX, JOURNAL}):
        return None
    if application != _APPLICATION or format_ < 1:
        raise CorruptFileError(f"its {INDEX} is damaged, cut off or someone else's")
    if format_ > FORMAT:
        raise CorruptFileError(
            f"it has format version {format_}, and this release reads up to {FORMAT}; upgrade lookback-rl"
        )
    if format_ == 1:
        return _summary_of_format_1(connection)
    name, version, stamp, entries, kept, pieces, rows, edited, sizes, fields = _summary_row(connection, _SUMMARY)
    return Summary(
        Identity(name, version, stamp, entries), kept, pieces, rows, edited, json.loads(sizes), fields_in(fields)
    )


def checked_summary(connection: Connection, folder: str, known: Identity | None) -> Summary:
    """The summary. It raises unless the folder holds the `known` dataset, or any dataset if that is None."""
    summary = summary_in(connection, folder)
    if summary is None or (known is not None and not has_version(connection, summary, known)):
        raise ValueError(printable(f"{folder} no longer holds the dataset that was opened there"))
    return summary


def has_version(connection: Connection, summary: Summary, known: Identity) -> bool:
    """Whether the dataset is the one that is known, or has grown from it."""
    newest = summary.identity
    if known.name != newest.name or known.version > newest.version:
        return False
    if known.stamp is None or not known.version:
        return True
    if known.version == newest.version:
        return known.stamp == newest.stamp
    return bool(known.stamp == _stamp_of(connection, known.version, summary.format))


def create_tables(connection: Connection) -> None:
    connection.execute(f"PRAGMA application_id = {_APPLICATION}")
    connection.execute(f"PRAGMA user_version = {FORMAT}")
    for statement in _SCHEMA:
        connection.execute(statement)


def first_summary(fields: Fields) -> Summary:
    return Summary(Identity(new_id(), 0, None, 0), 0, 0, 0, 0, {}, fields)


def set_summary(connection: Connection, summary: Summary) -> None:
    name, version, stamp, entries = summary.identity
    counts = summary.kept, summary.pieces, summary.rows, summary.edited
    connection.execute("DELETE FROM summary")
    _insert(
        connection,
        "summary",
        (name, version, stamp, entries, *counts, json.dumps(summary.sizes), summary.fields.packet),
    )
    connection.execute("INSERT INTO versions VALUES (?, ?)", (version, stamp))


def _summary_row(connection: Connection, columns: str, format_: int = FORMAT) -> Sequence[Any]:
    found = connection.execute(f"SELECT {columns}, checksum FROM summary").fetchall()
    if len(found) != 1 or checksum_of(found[0][:-1], format_) != found[0][-1]:
        raise CorruptFileError(f"the summary in its {INDEX} is damaged")
    return found[0][:-1]  # type: ignore[no-any-return]


def _summary_of_format_1(connection: Connection) -> Summary:
    name, count, rows, sizes, fields = _summary_row(connection, "name, episodes, rows, sizes, fields", 1)
    for view, query in _VIEWS_OF_FORMAT_1.items():
        connection.execute(f"CREATE TEMP VIEW IF NOT EXISTS {view} AS {query}")
    identity = Identity(name, count, _stamp_of(connection, count, 1), count)
    return Summary(identity, count, count, rows, 0, json.loads(sizes), fields_in(fields), 1)


def _stamp_of(connection: Connection, version: int, format_: int) -> Any:
    """In format 1 a version is a number of episodes, and its stamp is the checksum of the last of them."""
    query = "checksum FROM episodes WHERE number = ? - 1" if format_ == 1 else "stamp FROM versions WHERE number = ?"
    found = connection.execute(f"SELECT {query}", (version,)).fetchall()
    return found[0][0] if found else None


# Entries and pieces.


def rows_at(connection: Connection, table: str, columns: str, numbers: Sequence[int]) -> list[tuple[Any, ...]]:
    """Some columns of the rows with these numbers, which must all be there."""
    found = {}
    for start in range(0, len(numbers), _NUMBERS_AT_ONCE):
        own = numbers[start : start + _NUMBERS_AT_ONCE]
        statement = f"SELECT number, {columns} FROM {table} WHERE number IN ({', '.join('?' * len(own))})"
        found.update({row[0]: row[1:] for row in connection.execute(statement, own).fetchall()})
    if not found.keys() >= set(numbers):
        raise CorruptFileError(f"its {INDEX} lacks some of its {table}")
    return [found[number] for number in numbers]


def entries_at(connection: Connection, numbers: Sequence[int]) -> list[Entry]:
    return list(map(_entry, rows_at(connection, "entries", f"{_ENTRY}, checksum, replaced_by", numbers)))


def entries_where(connection: Connection, condition: str, *parameters: Any) -> list[Entry]:
    """The newest entries of the episodes for which a condition holds, in the order of their places."""
    statement = f"SELECT {_ENTRY}, checksum, replaced_by FROM entries WHERE replaced_by IS NULL AND {condition}"
    return sorted(map(_entry, connection.execute(statement, parameters).fetchall()), key=lambda entry: entry.place)


def newest_entry(connection: Connection, number: int) -> Entry:
    """The newest entry of the episode that has had this one."""
    (entry,) = entries_at(connection, [number])
    while entry.replaced_by is not None and entry.replaced_by > entry.number:
        (entry,) = entries_at(connection, [entry.replaced_by])
    return entry


def insert_entry(connection: Connection, entry: Entry) -> None:
    _insert(connection, "entries", (*entry[:-3], *entry.cells), entry.is_whole, None)
    if entry.replaces is not None:
        connection.execute("UPDATE entries SET replaced_by = ? WHERE number = ?", (entry.number, entry.replaces))


def pieces_of(connection: Connection, ends: Iterable[tuple[int, int]]) -> list[list[Piece]]:
    """For each pair of an entry's `last_piece` and `pieces`, those pieces, first to last."""
    ends = list(ends)
    lasts = map(_piece, rows_at(connection, "pieces", f"{_PIECE}, checksum", [last for last, _ in ends]))
    statement = (
        "WITH RECURSIVE chain (piece) AS (VALUES (?) UNION ALL SELECT previous FROM pieces JOIN chain "
        f"ON number = piece LIMIT ?) SELECT {_PIECE}, checksum FROM chain JOIN pieces ON number = piece ORDER BY number"
    )
    found = []
    for last, (_, count) in zip(lasts, ends, strict=True):
        own = [last] if count == 1 else list(map(_piece, connection.execute(statement, (last.number, count))))
        if len(own) != count:
            raise CorruptFileError(f"its {INDEX} lacks some of its pieces")
        found.append(own)
    return found


def insert_piece(connection: Connection, piece: Piece) -> None:
    _insert(connection, "pieces", piece[:-1])


def _entry(row: tuple[Any, ...]) -> Entry:
    facts = len(row) - len(METADATA) - 2
    return Entry._make((*row[:facts], row[facts:-2], checksum_of(row[:-2]) == row[-2], row[-1]))


def _piece(row: tuple[Any, ...]) -> Piece:
    return Piece._make((*row[:-1], checksum_of(row[:-1]) == row[-1]))


def _insert(connection: Connection, table: str, row: tuple[Any, ...], is_whole: bool = True, *after: Any) -> None:
    """Insert a row with its checksum, which is spoilt unless it `is_whole`."""
    values = (*row, checksum_of(row) ^ (not is_whole), *after)
    connection.execute(f"INSERT INTO main.{table} VALUES ({', '.join('?' * len(values))})", values)


# Spaces.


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


# Format 1 has no list around a blob's checksum, so it cannot tell an empty blob from 0.
_JSON = {1: json.JSONEncoder(default=zlib.crc32), 2: json.JSONEncoder(default=lambda blob: [zlib.crc32(blob)])}
