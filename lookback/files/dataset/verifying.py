"""Checking every byte of a dataset that counts."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from sqlite3 import Connection

import numpy as np

from lookback.errors import CorruptFileError
from lookback.files.dataset import index
from lookback.files.dataset.checksums import compared, refuse_damaged
from lookback.files.dataset.connections import INDEX, reading
from lookback.files.dataset.folders import check_exists
from lookback.files.dataset.snapshots import snapshot_of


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
