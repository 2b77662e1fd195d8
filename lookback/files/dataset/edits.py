"""Curating: removing episodes, taking them back, and setting labels and columns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lookback.files.dataset import columns, index
from lookback.files.dataset.addition import joined
from lookback.files.dataset.change import Change
from lookback.files.dataset.index import DROPPED, KEPT, REMOVED, Entry, Identity
from lookback.files.dataset.metadata import cell_of
from lookback.files.dataset.presence import has_live_recorder
from lookback.files.dataset.snapshots import Snapshot
from lookback.items.values import Array
from lookback.packed.steps import ranges
from lookback.storage.store import Store
from lookback.text import counted, printable

_ENTRIES_AT_ONCE = 4096


class Edit:
    """An edit of the episodes that a snapshot has. It is refused if anyone has changed one of them since."""

    def __init__(self, change: Change, seen: Snapshot) -> None:
        self._change = change
        self._seen = seen
        self._entries = seen.entries.copy()
        connection = change.connection
        if has_changed_since(change, seen.identity):
            raise stale_error(change.folder)
        for at, number in enumerate(seen.orphans, len(self._entries) - len(seen.orphans)):
            adopted = index.newest_entry(connection, number)
            if (adopted.state, adopted.recorder, adopted.replaces) != (KEPT, None, number):
                raise stale_error(change.folder)
            self._entries[at] = adopted.number

    def remove(self, indices: Array) -> None:
        for entry in _entries_at(self._change, self._entries[indices].tolist()):
            self._change.enter(entry, entry, REMOVED)

    def set_labels(self, values: Mapping[str, list[Any]]) -> None:
        """Set some cells of each episode."""
        for at, entry in enumerate(_entries_at(self._change, self._entries.tolist())):
            new = entry.with_cells({name: cell_of(name, own[at], entry.cell("id")) for name, own in values.items()})
            if new.cells != entry.cells:
                self._change.enter(new, entry)

    def set_columns(self, stores: Mapping[Any, Store]) -> None:
        """Set fields to stores with a row for each row of the episodes."""
        change, listing = self._change, self._seen.listing
        if not change.rows:
            raise ValueError(f"expected steps to set {list(stores)} for, found none in the dataset")
        if stores.keys() - change.fields.by_key.keys():
            self._check_is_alone("added")
        rows = ranges(listing["first_rows"], listing["sizes"]) if listing.count else np.zeros(0, np.int64)
        for key, store in stores.items():
            columns.set_column(change, key, store, rows)

    def drop_extra(self, key: Any) -> None:
        self._check_is_alone("dropped")
        columns.drop_column(self._change, key)

    def _check_is_alone(self, done: str) -> None:
        if has_live_recorder(self._change.folder):
            raise ValueError(
                f"an extra cannot be {done} while a recorder writes to the dataset; close the recorder first"
            )
        if unseen := self._change.kept - len(self._entries):
            raise ValueError(
                f"an extra cannot be {done} while the dataset has {counted(unseen, 'episode')} that this handle has "
                "not seen; call refresh() first"
            )


def has_changed_since(change: Change, seen: Identity | None) -> bool:
    """Whether any episode that was kept at a version had been changed before this write began."""
    version, entries = (0, 0) if seen is None else (seen.version, seen.entries)
    statement = (
        "SELECT 1 FROM entries AS new JOIN entries AS old ON old.number = new.replaces "
        f"WHERE new.number >= :since AND old.number < :since AND old.state = '{KEPT}' LIMIT 1"
    )
    return change.before.edited > version or bool(change.connection.execute(statement, {"since": entries}).fetchall())


def stale_error(folder: str) -> ValueError:
    return ValueError(
        printable(f"the episodes of {folder} have been changed since this handle saw them, so nothing was done; ")
        + "call refresh(), and work the edit out again"
    )


def take_back(change: Change, numbers: Sequence[int]) -> None:
    """Keep removed episodes again. They come after all others, but the rest of a running one is joined to that."""
    fields = change.fields
    for entry in _entries_at(change, numbers):
        if entry.replaced_by is not None:
            raise stale_error(change.folder)
        fields.check_extras([key for key in fields.extras if fields.by_key[key].since <= entry.number])
        ((first, *_),) = index.pieces_of(change.connection, [(entry.last_piece, entry.pieces)])
        seam = index.seam_of(entry.cell("id"), entry.t_started)
        found = index.entries_where(
            change.connection, "seam = ? AND state = ? AND last_piece = ?", seam, KEPT, first.previous
        )
        if found:
            change.enter(joined(found[0], entry), found[0])
        change.enter(entry, entry, DROPPED if found else KEPT)


def _entries_at(change: Change, numbers: Sequence[int]) -> Iterator[Entry]:
    for start in range(0, len(numbers), _ENTRIES_AT_ONCE):
        yield from index.entries_at(change.connection, numbers[start : start + _ENTRIES_AT_ONCE])
