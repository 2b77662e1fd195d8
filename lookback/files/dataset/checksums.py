"""Comparing episodes with their checksums: for whatever copies them out of a dataset, and for `verify`."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from sqlite3 import Connection

import numpy as np

from lookback.errors import CorruptFileError
from lookback.files.dataset import index
from lookback.files.dataset.connections import reading
from lookback.files.dataset.format_1 import OldChecksums
from lookback.files.dataset.index import DROPPED, Entry, Piece, Summary
from lookback.files.dataset.leaves import Arrays
from lookback.items.values import Array
from lookback.text import counted

_EPISODES_AT_ONCE = 256  # Writers wait while these are listed.
_MOST_NAMED = 20


class Checksums:
    """Checks episodes against the files that a summary lists, which are mapped as `arrays`."""

    def __init__(self, folder: str, summary: Summary, arrays: Arrays) -> None:
        self._folder = folder
        self._summary = summary
        self._arrays = arrays
        self._old = OldChecksums(summary, arrays) if summary.format == 1 else None

    def check(self, listed: Array, numbers: Array) -> None:
        """Raise a `CorruptFileError` if any of these entries is damaged, and name its index among the `listed`."""
        damaged = [entry for entry, is_whole in self.compared(np.unique(numbers).tolist()) if not is_whole]
        refuse_damaged(self._folder, damaged, lambda entry: str(np.flatnonzero(listed == entry.number)[0]))

    def compared(self, numbers: Sequence[int]) -> Iterator[tuple[Entry, bool]]:
        """Each of these entries, and whether its episode is whole."""
        for start in range(0, len(numbers), _EPISODES_AT_ONCE):
            yield from reading(self._folder, partial(self._listed, numbers[start : start + _EPISODES_AT_ONCE]))

    def _listed(self, numbers: Sequence[int], connection: Connection) -> Iterator[tuple[Entry, bool]]:
        """One part of `compared`. It reads the index now, and the files lazily, when no writer waits for it."""
        summary = index.checked_summary(connection, self._folder, self._summary.identity)
        entries = index.entries_at(connection, numbers)
        if self._old is not None and summary.format == 1:
            return zip(entries, self._old.are_whole(connection, numbers), strict=True)
        if self._old is not None:  # The dataset has been upgraded since.
            summary.fields.check_sizes(self._folder, summary.sizes)
            return Checksums(self._folder, summary, summary.fields.mapped(self._folder, summary.sizes))._listed(
                numbers, connection
            )
        read = [entry for entry in entries if entry.is_whole and entry.state != DROPPED]
        chains = dict(zip(read, index.pieces_of(connection, [(e.last_piece, e.pieces) for e in read]), strict=True))
        return ((entry, entry.is_whole and all(map(self._is_whole, chains.get(entry, ())))) for entry in entries)

    def _is_whole(self, piece: Piece) -> bool:
        if not piece.is_whole:
            return False
        fields, arrays = self._summary.fields, self._arrays
        if zlib.crc32(arrays[fields.infos.name][piece.infos_start : piece.infos_stop].data) != piece.infos_checksum:
            return False
        stored = arrays[fields.checksums.name][piece.number : piece.number + 1].tolist()
        return bool(stored == [fields.checksums_of(arrays, piece.number, piece.first_row, piece.rows)])


def refuse_damaged(folder: str, damaged: list[Entry], name_of: Callable[[Entry], str]) -> None:
    """Raise a `CorruptFileError` that names these episodes, if there are any."""
    if damaged:
        more = f", and {len(damaged) - _MOST_NAMED:,} more" if damaged[_MOST_NAMED:] else ""
        named = ", ".join(f"{name_of(entry)} (id {entry.cell('id')!r})" for entry in damaged[:_MOST_NAMED])
        raise CorruptFileError(f"{folder} is damaged in {counted(len(damaged), 'episode')}: {named}{more}")
