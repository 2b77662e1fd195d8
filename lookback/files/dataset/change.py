"""`Change`: one write to a dataset. Under the folder's lock, the rows go to the disk first, and the index commits last.

Bytes past the last commit count for nothing, so a write that is cut off at any moment leaves nothing to repair.
"""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Callable, Mapping
from contextlib import suppress
from sqlite3 import Connection
from typing import Any

import numpy as np

from lookback.commits import Write, commit
from lookback.files.dataset import format_1, index
from lookback.files.dataset.arrays import FILE_NAME, Appender
from lookback.files.dataset.connections import finish, patiently, writing
from lookback.files.dataset.fields import Fields
from lookback.files.dataset.index import KEPT, Entry, Identity, Piece, Summary
from lookback.files.dataset.leaves import Arrays
from lookback.files.dataset.snapshots import orphans_in
from lookback.files.replacement import sync_folder
from lookback.items.values import Array


class Change:
    """A write in progress. Nobody else sees any of it before it commits.

    Attributes:
        recorder: The name of the recorder that is writing, if one is.
        entries, kept, pieces, rows: How many the dataset has so far.
        is_seen: Whether readers would see something else afterwards.
    """

    def __init__(self, connection: Connection, folder: str, summary: Summary, files: Appender) -> None:
        self.connection = connection
        self.folder = folder
        self.before = summary
        self.files = files
        self.fields = summary.fields
        self.recorder: str | None = None
        self.entries, self.kept = summary.identity.entries, summary.kept
        self.pieces, self.rows = summary.pieces, summary.rows
        self.is_seen = False
        self._edited = summary.edited

    def enter(self, entry: Entry, old: Entry | None = None, state: str | None = None) -> Entry:
        """Add an entry, in place of the `old` one if there is one. Given a new `state`, the episode comes last."""
        number = self.entries
        entry = entry._replace(number=number, replaces=old and old.number, recorder=self.recorder, replaced_by=None)
        if state is not None:
            entry = entry._replace(state=state, place=number)
        index.insert_entry(self.connection, entry)
        was_kept = old is not None and old.state == KEPT
        self.entries, self.kept = number + 1, self.kept + (entry.state == KEPT) - was_kept
        self.is_seen |= was_kept or entry.state in (KEPT, index.REMOVED)
        return entry

    def add_piece(self, piece: Piece) -> None:
        """List the next piece, whose rows are in the files."""
        index.insert_piece(self.connection, piece)
        self.pieces, self.rows = piece.number + 1, piece.first_row + piece.rows

    def arrays(self) -> Arrays:
        """The files as they are so far."""
        return {file.name: self.files.mapped(file) for file in self.fields.files}

    def set_fields(self, fields: Fields, checksums: Mapping[Any, Array]) -> None:
        """Switch to other fields. Each has these checksums of the pieces, or else the ones that it had, or zeros."""
        old = self.fields
        known = dict(zip(old.by_key, self.files.mapped(old.checksums).T, strict=True)) if old.by_key else {}
        table = np.zeros((self.pieces, len(fields.by_key)), np.uint32)
        for column, key in enumerate(fields.by_key):
            table[:, column] = checksums.get(key, known.get(key, 0))
        for file in fields.files:
            self.files.create(file)
        self.files.append(fields.checksums, table)
        self.fields = fields

    def note_edit(self) -> None:
        """Say that the values of a column have changed, so that earlier versions can no longer be opened."""
        self._edited, self.is_seen = self.before.identity.version + 1, True

    def summary(self) -> Summary:
        name, version, _, _ = self.before.identity
        identity = Identity(name, version + 1, int.from_bytes(os.urandom(7), "big"), self.entries)
        sizes = {file.name: self.files.sizes[file.name] for file in self.fields.files}
        return Summary(identity, self.kept, self.pieces, self.rows, self._edited, sizes, self.fields)


def change_dataset(
    folder: str, known: Identity | None, work: Callable[[Change], None], afterwards: Callable[[Change, Identity], Write]
) -> None:
    """Make one write, all of it or none. The folder must still hold the dataset that is `known`.

    `afterwards` gives a write of the caller's own, which is made if, and only if, the dataset's takes effect.
    """
    appenders: list[Appender] = []

    def write(connection: Connection) -> None:
        found = summary = index.checked_summary(connection, folder, known)
        summary.fields.check_sizes(folder, summary.sizes)
        appenders.append(files := Appender(folder, summary.sizes))
        if summary.format == 1:
            summary = format_1.upgrade(connection, summary, files)
        change = Change(connection, folder, summary, files)
        for orphan in orphans_in(connection, folder, summary):
            change.enter(orphan, orphan, KEPT)
        work(change)
        if (change.entries, change.fields) == (found.identity.entries, found.fields) and found.format == index.FORMAT:
            return commit(afterwards(change, found.identity))
        files.sync()
        if change.fields is not found.fields:
            sync_folder(folder)
        index.set_summary(connection, after := change.summary())
        _commit(connection, folder, after.identity, afterwards(change, after.identity))
        if change.fields is not found.fields:
            _remove_other_files(folder, change.fields)

    try:
        writing(folder, write)
    except BaseException:
        if any(files.has_written for files in appenders):
            with suppress(OSError, ValueError):
                writing(folder, lambda connection: _tidy(connection, folder, known))
        raise


def _commit(connection: Connection, folder: str, identity: Identity, afterwards: Write) -> None:
    """Commit and then run `afterwards`. After an error, the index tells whether the commit took effect."""
    try:
        finish(connection, folder)
        commit(afterwards)
    except BaseException:
        with suppress(sqlite3.Error):
            if not connection.in_transaction:
                found = patiently(connection, folder, "SELECT stamp FROM versions WHERE number = ?", identity.version)
                if found == [(identity.stamp,)]:
                    commit(afterwards)
        raise


def _tidy(connection: Connection, folder: str, known: Identity | None) -> None:
    """Remove the bytes and files of a write that failed, so that a full disk has its room again."""
    summary = index.checked_summary(connection, folder, known)
    _remove_other_files(folder, summary.fields)
    for file in summary.fields.files:
        file.end_at(folder, summary.sizes[file.name])


def _remove_other_files(folder: str, fields: Fields) -> None:
    """Delete the files of fields that were replaced, or never committed. Readers that have mapped them keep them."""
    for name in set(os.listdir(folder)) - {file.name for file in fields.files}:
        if FILE_NAME.fullmatch(name):
            with suppress(PermissionError):  # Windows refuses while they are mapped, and a later write tries again.
                os.unlink(os.path.join(folder, name))
