"""The episodes that a folder holds at one moment, on mapped stores, and the check of every byte of them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from sqlite3 import Connection
from typing import NamedTuple

import numpy as np

from lookback.errors import CorruptFileError
from lookback.files.dataset import index
from lookback.files.dataset.checksums import Checksums, compared, refuse_damaged
from lookback.files.dataset.connections import INDEX, reading
from lookback.files.dataset.folders import check_exists
from lookback.files.dataset.index import Identity
from lookback.files.dataset.labels import StoredLabels
from lookback.packed.contents import Contents, contents_of
from lookback.packed.steps import Chunks, PackedSteps


class Snapshot(NamedTuple):
    """The first episodes of a dataset. Nothing changes it, and neither does any writer."""

    identity: Identity | None  # None if the dataset has yet to be created.
    compress: bool
    contents: Contents

    @property
    def episodes(self) -> int:
        return self.contents.labels.count


def snapshot_of(
    folder: str, known: Identity | None = None, earlier: Snapshot | None = None, up_to_date: bool = True
) -> Snapshot:
    """A snapshot of the dataset in a folder, which must have the `known` identity if one is given.

    Args:
        earlier: A snapshot of the same dataset. What it has is not read again.
        up_to_date: Whether to take all episodes, and not only those that are known.
    """

    def read(connection: Connection) -> Snapshot:
        if known is None and index.summary_in(connection, folder) is None:
            return Snapshot(None, False, contents_of([]))
        summary = index.checked_summary(connection, folder, known)
        count = summary.episodes if up_to_date or known is None else known.episodes
        identity = index.identity_of(connection, summary.name, count)
        if not count:
            return Snapshot(identity, summary.fields.compress, contents_of([]))
        if earlier is not None and earlier.episodes == count:
            return earlier
        chunks = index.chunks_in(connection, range(0 if earlier is None else earlier.episodes, count))
        if earlier is not None:
            chunks = Chunks(*map(np.concatenate, zip(earlier.contents.steps.chunks, chunks, strict=True)))
        return Snapshot(identity, summary.fields.compress, _contents(folder, identity, summary, chunks))

    return reading(folder, read)


def _contents(folder: str, identity: Identity, summary: index.Summary, chunks: Chunks) -> Contents:
    count, rows = len(chunks.lengths), int(chunks.lengths.sum() + chunks.lookbacks.sum())
    if rows > summary.rows or (count == summary.episodes and rows != summary.rows):
        raise CorruptFileError(f"the episodes in its {INDEX} have {rows:,} rows, and its files {summary.rows:,}")
    summary.fields.check_sizes(folder, summary.sizes)
    arrays = summary.fields.mapped(folder, summary.sizes)
    stores = {
        key: field.store(arrays, count if key == "next_obs" else rows) for key, field in summary.fields.by_key.items()
    }
    last_obs = stores.pop("next_obs")
    steps = PackedSteps(stores, last_obs, chunks)
    checksums = Checksums(folder, identity, summary.fields, arrays, steps)
    return Contents(steps, StoredLabels(folder, identity, np.arange(count), checksums.check))


def verify_dataset(folder: str, on_progress: Callable[[int, int], None] = lambda done, total: None) -> None:
    """Check a whole dataset, and raise a `CorruptFileError` that names the damaged episodes."""
    check_exists(folder)
    summary = reading(folder, partial(_checked_index, folder))
    if summary is None:
        return
    fields, hit = summary.fields, []
    arrays = fields.mapped(folder, {f.name: f.rows_there(folder, summary.sizes[f.name]) for f in fields.files})
    identity = index.Identity(summary.name, summary.episodes)
    for done, name in enumerate(compared(folder, identity, fields, arrays, np.arange(summary.episodes)), 1):
        if name is not None:
            hit.append(name)
        on_progress(done, summary.episodes)
    refuse_damaged(folder, hit)
    for file in fields.files:
        if summary.sizes[file.name] and not file.has_header(folder, summary.sizes[file.name]):
            raise CorruptFileError(f"{folder} is damaged in the header of {file.name}; its episodes are whole")
    snapshot_of(folder, identity, up_to_date=False)


def _checked_index(folder: str, connection: Connection) -> index.Summary | None:
    summary = index.summary_in(connection, folder)
    if summary is None:
        return None
    (verdict,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
    if verdict != "ok":
        raise CorruptFileError(f"its {INDEX} is damaged ({verdict})")
    numbers = [number for (number,) in connection.execute("SELECT number FROM spaces").fetchall()]
    used = connection.execute("SELECT max(observation_space), max(action_space) FROM labels").fetchone()
    for number in {*range(1, len(numbers) + 1), *numbers, *used} - {None}:
        index.space_packet(connection, number)
    return summary
