"""The episodes that a folder holds at one moment, on mapped stores."""

from __future__ import annotations

from sqlite3 import Connection
from typing import NamedTuple

import numpy as np

from lookback.errors import CorruptFileError
from lookback.files.dataset import index
from lookback.files.dataset.connections import INDEX, reading
from lookback.files.dataset.labels import StoredLabels
from lookback.packed.contents import Contents, contents_of
from lookback.packed.steps import Chunks, PackedSteps


class Snapshot(NamedTuple):
    """Nothing changes it, and neither does any writer."""

    name: str | None  # None if the dataset has yet to be created.
    count: int  # type: ignore[assignment]
    compress: bool
    contents: Contents


def snapshot_of(
    folder: str, earlier: Snapshot | None = None, count: int | None = None, name: str | None = None
) -> Snapshot:
    """The first `count` episodes, or all, of the dataset with that name. What `earlier` has is not read again."""
    name = name if earlier is None else earlier.name

    def read(connection: Connection) -> Snapshot:
        if name is None and index.summary_in(connection, folder) is None:
            return Snapshot(None, 0, False, contents_of([]))
        summary = index.checked_summary(connection, folder, name)
        stop = summary.episodes if count is None else count
        if not stop:
            return Snapshot(summary.name, 0, summary.fields.compress, contents_of([]))
        if earlier is not None and earlier.count == stop:
            return earlier
        chunks = index.chunks_in(connection, range(0 if earlier is None else earlier.count, stop))
        if earlier is not None:
            chunks = Chunks(*map(np.concatenate, zip(earlier.contents.steps.chunks, chunks, strict=True)))
        return Snapshot(summary.name, stop, summary.fields.compress, _contents(folder, summary, chunks))

    return reading(folder, read)


def _contents(folder: str, summary: index.Summary, chunks: Chunks) -> Contents:
    count, rows = len(chunks.lengths), int(chunks.lengths.sum() + chunks.lookbacks.sum())
    if rows > summary.rows or (count == summary.episodes and rows != summary.rows):
        raise CorruptFileError(f"the episodes in its {INDEX} have {rows:,} rows, and its files {summary.rows:,}")
    summary.fields.check_sizes(folder, summary.sizes)
    arrays = summary.fields.mapped(folder, summary.sizes)
    stores = {
        key: field.store(arrays, count if key == "next_obs" else rows) for key, field in summary.fields.by_key.items()
    }
    last_obs = stores.pop("next_obs")
    return Contents(PackedSteps(stores, last_obs, chunks), StoredLabels(folder, summary.name, np.arange(count)))
