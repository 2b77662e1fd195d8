"""Format 1 of a dataset: its checksums, its infos, and the upgrade. `index` shows its tables as those of format 2."""

from __future__ import annotations

import zlib
from bisect import bisect_right
from collections.abc import Sequence
from sqlite3 import Connection
from typing import Any

import numpy as np

from lookback.files.dataset import index
from lookback.files.dataset.arrays import Appender
from lookback.files.dataset.fields import LAST_OBS, Fields
from lookback.files.dataset.index import Summary
from lookback.files.dataset.leaves import Arrays, CompressedLeaf
from lookback.storage.compressed import ROWS_PER_KEY

_FACTS = "number, first_row, length, lookback, t_started, terminated, truncated"
_EPISODES_AT_ONCE = 256


class OldChecksums:
    """Checks episodes by the rule of format 1: one CRC-32 for an episode's row, its labels and all its bytes.

    That leaves out the key frame of a compressed leaf, so the earlier episode that holds one must be whole too.
    """

    def __init__(self, summary: Summary, arrays: Arrays) -> None:
        self._summary = summary
        self._arrays = arrays
        leaves = [leaf for field in summary.fields.by_key.values() for leaf in field.leaves]
        self._has_key_frames = any(isinstance(leaf, CompressedLeaf) for leaf in leaves)
        self._holders: dict[int, int] = {}  # By the row of a key frame, its episode.
        self._whole_holders: dict[int, bool] = {}

    def are_whole(self, connection: Connection, numbers: Sequence[int]) -> list[bool]:
        found = []
        for number, (is_whole, rows) in zip(numbers, self._compared(connection, numbers), strict=True):
            holders = self._holders_for(connection, number, rows) if is_whole and self._has_key_frames else []
            found.append(is_whole and all(self._is_whole_holder(connection, own) for own in holders if own != number))
        return found

    def _compared(self, connection: Connection, numbers: Sequence[int]) -> list[tuple[bool, range]]:
        """For each episode, whether it has its checksum, and its rows."""
        rows = index.rows_at(connection, "episodes", f"{_FACTS}, checksum", numbers)
        cells = index.rows_at(connection, "labels", f"{', '.join(index.METADATA)}, infos", numbers)
        return list(map(self._compare, rows, cells))

    def _compare(self, row: tuple[Any, ...], cells: tuple[Any, ...]) -> tuple[bool, range]:
        if not all(isinstance(value, int) for value in row):
            return False, range(0)
        number, first_row, length, lookback = row[:4]
        rows, checksum = range(first_row, first_row + lookback + length), index.checksum_of(row[:-1] + cells, 1)
        for key, field in self._summary.fields.by_key.items():
            own = range(number, number + 1) if key == LAST_OBS else rows
            for leaf in field.leaves:
                checksum = leaf.checksum(self._arrays, own.start, own.stop, checksum)
        return checksum == row[-1], rows

    def _holders_for(self, connection: Connection, number: int, rows: range) -> list[int]:
        """The episodes with the key frames for an episode's last observation and for its first step."""

        def first_row(number: int) -> int:
            (found,) = index.rows_at(connection, "episodes", "CAST(coalesce(first_row, 0) AS INTEGER)", [number])
            return int(found[0])

        key = rows.start - rows.start % ROWS_PER_KEY
        if rows and key not in self._holders:
            self._holders[key] = max(bisect_right(range(self._summary.pieces), key, key=first_row) - 1, 0)
        return [number - number % ROWS_PER_KEY, *([self._holders[key]] if rows else [])]

    def _is_whole_holder(self, connection: Connection, number: int) -> bool:
        if number not in self._whole_holders:
            self._whole_holders[number] = self._compared(connection, [number])[0][0]
        return self._whole_holders[number]


def infos_packets(connection: Connection, numbers: Sequence[int]) -> list[bytes]:
    """The packet of each episode's infos, which is empty if it has none."""
    return [
        cell if isinstance(cell, bytes) else b"" for (cell,) in index.rows_at(connection, "labels", "infos", numbers)
    ]


def upgrade(connection: Connection, summary: Summary, files: Appender) -> Summary:
    """Bring a dataset to format 2, within the transaction that is about to write to it.

    The files of the leaves stay as they are. Each is read once for the new checksums, and a damaged episode stays so.
    """
    old = summary.fields
    fields = old.replaced({}, old.new_numbers()) if old.by_key else Fields([], old.settings)
    arrays = {file.name: files.mapped(file) for file in old.files}
    checksums = OldChecksums(summary, arrays)
    for file in fields.files:
        files.create(file)
    connection.execute("DROP TABLE summary")
    index.create_tables(connection)
    connection.execute("INSERT INTO versions SELECT number + 1, checksum FROM episodes")
    for start in range(0, summary.pieces, _EPISODES_AT_ONCE):
        numbers = range(start, min(start + _EPISODES_AT_ONCE, summary.pieces))
        entries = index.entries_at(connection, numbers)
        chains = index.pieces_of(connection, [(number, 1) for number in numbers])
        packets, are_whole = infos_packets(connection, numbers), checksums.are_whole(connection, numbers)
        for entry, (piece,), packet, is_whole in zip(entries, chains, packets, are_whole, strict=True):
            at = files.sizes[fields.infos.name]
            piece = piece._replace(infos_start=at, infos_stop=at + len(packet), infos_checksum=zlib.crc32(packet))
            files.append(fields.infos, np.frombuffer(packet, np.uint8))
            own = fields.checksums_of(arrays, piece.number, piece.first_row, piece.rows) if is_whole else 0
            files.append(fields.checksums, np.full((1, len(fields.by_key)), own))
            index.insert_piece(connection, piece)
            index.insert_entry(connection, (entry.with_seam() if is_whole else entry)._replace(is_whole=is_whole))
    for dropped in ("VIEW temp.pieces", "VIEW temp.entries", "TABLE episodes", "TABLE labels"):
        connection.execute(f"DROP {dropped}")
    return summary._replace(fields=fields, format=index.FORMAT)
