"""Adding episodes to a dataset. Under the folder's lock, the rows go to the disk first, and the index commits last.

Bytes past the last commit count for nothing, so an add that is cut off at any moment leaves nothing to repair.
"""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from sqlite3 import Connection
from typing import Any

from lookback.batches.columns import blocks_of
from lookback.commits import Write, commit
from lookback.files.dataset import index, labels
from lookback.files.dataset.arrays import FILE_NAME, ArrayFile
from lookback.files.dataset.connections import finish, patiently, writing
from lookback.files.dataset.fields import Arrays, Field, Fields
from lookback.files.replacement import sync_folder
from lookback.items.steps import extra_names
from lookback.items.values import Array
from lookback.packed.contents import Contents
from lookback.storage.arrays import ArrayStore
from lookback.storage.store import Store


class Addition:
    """One call of `Dataset.add`. It fails if the folder no longer holds the dataset with the `known` identity."""

    def __init__(self, folder: str, known: index.Identity | None, contents: Contents, skip_unknown: bool) -> None:
        self._folder = folder
        self._known = known
        self._contents = contents
        self._cells = labels.cells_of(contents, skip_unknown)
        self._has_written = False

    def run(self, compress: bool, afterwards: Callable[[index.Identity], Write]) -> None:
        """Add the episodes.

        `afterwards(new identity)` gives a write that is made if, and only if, the add takes effect.
        """
        try:
            writing(self._folder, lambda connection: self._add(connection, compress, afterwards))
        except BaseException:
            if self._has_written:
                with suppress(OSError, ValueError):
                    writing(self._folder, self._tidy)
            raise

    def _add(self, connection: Connection, compress: bool, afterwards: Callable[[index.Identity], Write]) -> None:
        before = index.checked_summary(connection, self._folder, self._known)
        steps, fields = self._contents.steps, before.fields
        if not fields.layouts or (steps.size and not before.rows):
            fields = fields.fixed_by(self._contents, compress)
        if steps.size:
            fields.check_extras(extra_names(steps.columns))
        sizes = {file.name: before.sizes.get(file.name, 0) for file in fields.files}
        fields.check_sizes(self._folder, sizes)
        index.upgrade(connection)
        cells = labels.numbered(connection, self._cells)
        for part in self._contents.parts():
            self._write_episodes(fields, sizes, part)
            arrays = fields.mapped(self._folder, sizes)
            last = self._list(connection, before._replace(fields=fields), arrays, part, cells)
        for file in fields.files:
            file.sync(self._folder)
        if fields is not before.fields:
            _remove_others(self._folder, fields, before.fields)
            sync_folder(self._folder)
        count = before.episodes + self._contents.labels.count
        index.set_summary(connection, index.Summary(before.name, count, before.rows + steps.size, sizes, fields))
        _commit(connection, self._folder, last, afterwards(index.Identity(before.name, count, last[-2])))

    def _write_episodes(self, fields: Fields, sizes: dict[str, int], part: Array) -> None:
        """Append the rows of these episodes to the files, a few megabytes at a time."""
        steps, first, last = self._contents.steps, int(part[0]), int(part[-1])
        rows = range(int(steps.stops[first - 1]) if first else 0, int(steps.stops[last]))
        stores = steps.columns if steps.size else {key: ArrayStore.zeros(own, 0) for key, own in fields.layouts.items()}
        last_obs = self._contents.last_obs
        if not steps.size and all(cell is not None for cell in self._cells["is_reset"]):  # None has an observation.
            last_obs = ArrayStore.zeros(fields.layouts["obs"], last_obs.size)
        for key, store in stores.items():
            self._write_rows(fields.by_key[key], sizes, store, rows)
        self._write_rows(fields.by_key["next_obs"], sizes, last_obs, range(first, last + 1))

    def _write_rows(self, field: Field, sizes: dict[str, int], store: Store, rows: range) -> None:
        def mapped(file: ArrayFile) -> Array:
            return file.mapped(self._folder, sizes[file.name])

        for block in list(blocks_of(rows, store.layout.leaves)) or [rows]:  # With no rows, it still makes the files.
            for file, values in field.appended(mapped, store, slice(block.start, block.stop)).items():
                self._has_written = True
                file.write(self._folder, sizes[file.name], values)
                sizes[file.name] += len(values)

    def _list(
        self, connection: Connection, before: index.Summary, arrays: Arrays, part: Array, cells: list[tuple[Any, ...]]
    ) -> tuple[int, ...]:
        """Enter these episodes in the index, and give the row of the last."""
        steps = self._contents.steps
        chunks, stops = steps.chunks.chosen(part), steps.stops[part] + before.rows
        facts = [  # In the order of the table `episodes`.
            part + before.episodes,
            stops - chunks.lengths - chunks.lookbacks,
            chunks.lengths,
            chunks.lookbacks,
            chunks.t_started,
            chunks.terminated,
            chunks.truncated,
        ]
        rows = zip(*[column.astype("int64").tolist() for column in facts], strict=True)
        episodes, labelled = [], []
        flags = chunks.last_obs_unknown.astype(int).tolist()
        for row, is_unknown, stop, place in zip(rows, flags, stops.tolist(), part.tolist(), strict=True):
            listed = index.checksum_of_episode(row, is_unknown, cells[place])
            episodes.append((*row, before.fields.checksum(arrays, row[0], row[1], stop, listed), is_unknown))
            labelled.append((row[0], *cells[place]))
        index.insert(connection, "episodes", episodes)
        index.insert(connection, "labels", labelled)
        return episodes[-1]

    def _tidy(self, connection: Connection) -> None:
        """Remove the bytes and files of an add that failed, so that a full disk has its room again."""
        summary = index.checked_summary(connection, self._folder, self._known)
        for file in summary.fields.files:
            file.end_at(self._folder, summary.sizes[file.name])
        _remove_others(self._folder, summary.fields)


def _remove_others(folder: str, *kept: Fields) -> None:
    """Delete the files of fields that were never committed."""
    for name in set(os.listdir(folder)) - {file.name for fields in kept for file in fields.files}:
        if FILE_NAME.fullmatch(name):
            os.unlink(os.path.join(folder, name))


def _commit(connection: Connection, folder: str, last: tuple[int, ...], afterwards: Write) -> None:
    """Commit the add and then run `afterwards`. After an error, the last episode's row tells if it took effect."""
    try:
        finish(connection, folder)
        commit(afterwards)
    except BaseException:
        with suppress(sqlite3.Error):
            if not connection.in_transaction:
                found = patiently(connection, folder, "SELECT * FROM episodes WHERE number = ?", last[0])
                if found == [last]:
                    commit(afterwards)
        raise
