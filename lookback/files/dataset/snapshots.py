"""The episodes that a dataset holds at one version, on mapped stores."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from sqlite3 import Connection
from typing import NamedTuple

import numpy as np

from lookback.errors import CorruptFileError
from lookback.files.dataset import index
from lookback.files.dataset.checksums import Checksums
from lookback.files.dataset.connections import INDEX, reading
from lookback.files.dataset.fields import LAST_OBS, Fields, Settings
from lookback.files.dataset.index import KEPT, RECORDING, REMOVED, Entry, Identity, Summary
from lookback.files.dataset.listing import Found, Listing
from lookback.files.dataset.metadata import StoredMetadata
from lookback.files.dataset.presence import RECORDER, Presence
from lookback.items.values import Array
from lookback.packed.contents import Contents, contents_of
from lookback.text import printable


class Snapshot(NamedTuple):
    """Some episodes of a dataset. Nothing changes it, and neither does any writer.

    Attributes:
        identity: None if the dataset has yet to be created.
        listing: Where the episodes lie.
        orphans: The entries of its last episodes, if those were still being recorded when their recorder died.
    """

    identity: Identity | None
    fields: Fields
    listing: Listing
    orphans: tuple[int, ...]
    contents: Contents

    @staticmethod
    def of_nothing() -> Snapshot:
        return Snapshot(None, Fields([], Settings(False)), Listing(), (), contents_of([]))

    @property
    def version(self) -> int:
        return -1 if self.identity is None else self.identity.version

    @property
    def entries(self) -> Array:
        return self.listing["entries"] if self.listing.count else np.zeros(0, np.int64)


def newest_snapshot(folder: str, known: Identity | None = None, earlier: Snapshot | None = None) -> Snapshot:
    """All that a dataset holds now. It must be the one that is `known`, if one is.

    Args:
        earlier: A snapshot of all of the same dataset. What it has is not read again.
    """

    def read(connection: Connection) -> Snapshot:
        if known is None and index.summary_in(connection, folder) is None:
            return Snapshot.of_nothing()
        summary = index.checked_summary(connection, folder, known)
        orphans = tuple(entry.number for entry in orphans_in(connection, folder, summary))
        return _of_all(connection, folder, summary, summary.identity, orphans, earlier)

    return reading(folder, read)


def snapshot_after(folder: str, written: Identity, earlier: Snapshot) -> Snapshot:
    """All that a dataset held after a write. If a column has been changed since, it is all that it holds now."""

    def read(connection: Connection) -> Snapshot:
        summary = index.checked_summary(connection, folder, written)
        identity = summary.identity if summary.edited > written.version else written
        return _of_all(connection, folder, summary, identity, (), earlier)

    return reading(folder, read)


def snapshot_at(folder: str, identity: Identity, entries: Array | None, orphans: Sequence[int] = ()) -> Snapshot:
    """The episodes of these entries, or all, as they were at a version."""

    def read(connection: Connection) -> Snapshot:
        summary = _unedited_summary(connection, folder, identity)
        if entries is None:
            return _of_all(connection, folder, summary, identity, tuple(orphans), None)
        return _of_some(connection, folder, summary, identity, Found.at(connection, summary, entries.tolist()))

    return reading(folder, read)


def snapshot_of_removed(folder: str, identity: Identity) -> Snapshot:
    """The episodes that had been removed at a version."""

    def read(connection: Connection) -> Snapshot:
        summary = _unedited_summary(connection, folder, identity)
        found = Found.in_state(connection, summary, REMOVED, range(identity.entries))
        return _of_some(connection, folder, summary, identity, found)

    return reading(folder, read)


def snapshot_of_takes(folder: str, known: Identity, recorder: str, shown: Sequence[int]) -> Snapshot:
    """The episodes that a recorder is in the middle of, and those of these entries."""

    def read(connection: Connection) -> Snapshot:
        summary = index.checked_summary(connection, folder, known)
        numbers = [*shown, *(entry.number for entry in takes_of(connection, recorder))]
        return _of_some(connection, folder, summary, summary.identity, Found.at(connection, summary, numbers))

    return reading(folder, read)


def orphans_in(connection: Connection, folder: str, summary: Summary) -> list[Entry]:
    """The episodes that were being recorded when their recorder died."""
    if summary.format == 1:
        return []
    statement = f"SELECT DISTINCT recorder FROM entries WHERE state = '{RECORDING}' AND replaced_by IS NULL"
    names = [name for (name,) in connection.execute(statement).fetchall()]
    dead = [name for name in names if not Presence(folder, RECORDER, str(name)).is_alive()]
    return [entry for name in dead for entry in takes_of(connection, name)]


def takes_of(connection: Connection, recorder: str) -> list[Entry]:
    """The episodes that a recorder has begun to store, and has not ended."""
    return index.entries_where(connection, f"state = '{RECORDING}' AND recorder = ?", recorder)


def _unedited_summary(connection: Connection, folder: str, identity: Identity) -> Summary:
    summary = index.checked_summary(connection, folder, identity)
    if summary.edited > identity.version:
        raise ValueError(
            printable(f"a column of the dataset {folder} has been changed since this reader or pickle saw it, ")
            + "so it can no longer give the data as it was; open the dataset again, or call refresh()"
        )
    return summary


def _of_all(
    connection: Connection,
    folder: str,
    summary: Summary,
    identity: Identity,
    orphans: tuple[int, ...],
    earlier: Snapshot | None,
) -> Snapshot:
    if earlier is not None and (earlier.identity, earlier.orphans) == (identity, orphans):
        return earlier
    if earlier is None or earlier.identity is None or earlier.orphans or not earlier.listing.count:
        listing = Listing().extended(Found.in_state(connection, summary, KEPT, range(identity.entries)))
    else:
        listing = _updated_listing(
            connection, summary, earlier.listing, range(earlier.identity.entries, identity.entries)
        )
    if identity == summary.identity and listing.count != summary.kept:
        raise CorruptFileError(f"its {INDEX} lists {listing.count:,} of its {summary.kept:,} episodes")
    if orphans:
        listing = listing.extended(Found.at(connection, summary, orphans))
    return _snapshot(folder, summary, identity, listing, identity.entries)._replace(orphans=orphans)


def _updated_listing(connection: Connection, summary: Summary, listing: Listing, entries: range) -> Listing:
    """A listing of the kept episodes, once it has taken in these later entries."""
    statement = (
        "SELECT old.number FROM entries AS new JOIN entries AS old ON old.number = new.replaces "
        f"WHERE new.number >= :start AND new.number < :stop AND old.number < :start AND old.state = '{KEPT}'"
    )
    gone = [number for (number,) in connection.execute(statement, {"start": entries.start, "stop": entries.stop})]
    found = Found.in_state(connection, summary, KEPT, entries)
    if not gone and (found.places > listing["places"][-1]).all():
        return listing.extended(found)
    staying = listing.found().chosen(np.flatnonzero(~np.isin(listing["entries"], gone)))
    return Listing().extended(staying.then(found).by_place())


def _of_some(connection: Connection, folder: str, summary: Summary, identity: Identity, found: Found) -> Snapshot:
    numbers, oldest = found.entries.tolist(), identity.entries
    if any(field.since for field in summary.fields.by_key.values()):
        states = index.rows_at(connection, "entries", "state", numbers)
        oldest = min([oldest, *(number for number, (state,) in zip(numbers, states, strict=True) if state == REMOVED)])
    return _snapshot(folder, summary, identity, Listing().extended(found), oldest)


def _snapshot(folder: str, summary: Summary, identity: Identity, listing: Listing, oldest: int) -> Snapshot:
    """A snapshot of the listed episodes, with only the fields that were there at the `oldest` entry."""
    fields = summary.fields
    if not fields.by_key:
        return Snapshot(identity, fields, listing, (), contents_of([]))
    fields.check_sizes(folder, summary.sizes)
    arrays = fields.mapped(folder, summary.sizes)
    sizes = (listing.rows, listing.count) if listing.is_in_order else (summary.rows, summary.pieces)
    stores = {key: own for key, own in fields.stores(arrays, *sizes).items() if fields.by_key[key].since <= oldest}
    last_obs = stores.pop(LAST_OBS)
    check = partial(Checksums(folder, summary, arrays).check, listing["entries"])
    metadata = StoredMetadata(folder, identity, listing["entries"], check)
    return Snapshot(identity, fields, listing, (), Contents(listing.packed(stores, last_obs), metadata))
