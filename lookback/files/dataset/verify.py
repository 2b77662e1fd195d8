"""`verify` for a dataset: the check of its index, and of every byte of its episodes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from sqlite3 import Connection

from lookback.errors import CorruptFileError
from lookback.files.dataset import index
from lookback.files.dataset.checksums import Checksums, refuse_damaged
from lookback.files.dataset.connections import INDEX, reading
from lookback.files.dataset.folders import check_exists
from lookback.files.dataset.index import KEPT, Summary
from lookback.files.dataset.leaves import Arrays
from lookback.files.dataset.snapshots import newest_snapshot


def verify_dataset(folder: str, on_progress: Callable[[int, int], None] = lambda done, total: None) -> None:
    """Check a whole dataset, and raise a `CorruptFileError` that names the damaged episodes."""
    check_exists(folder)
    found = reading(folder, partial(_checked_index, folder))
    if found is None:
        return
    summary, arrays, numbers, bad_header = found
    damaged, indices = [], {}
    for done, (entry, is_whole) in enumerate(Checksums(folder, summary, arrays).compared(numbers)):
        if not is_whole:
            damaged.append(entry)
            indices[entry.number] = done
        on_progress(done + 1, len(numbers))
    refuse_damaged(
        folder, damaged, lambda entry: str(indices[entry.number]) if entry.state == KEPT else "a removed or running one"
    )
    for file in summary.fields.files:
        if len(arrays[file.name]) < summary.sizes[file.name]:
            file.check_size(folder, summary.sizes[file.name])
    if bad_header is not None:
        raise CorruptFileError(f"{folder} is damaged in the header of {bad_header}; its episodes are whole")
    newest_snapshot(folder)


def _checked_index(folder: str, connection: Connection) -> tuple[Summary, Arrays, list[int], str | None] | None:
    """The summary; what there is of its files; the newest entries, kept ones first; and a file with a bad header."""
    summary = index.summary_in(connection, folder)
    if summary is None:
        return None
    (verdict,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
    if verdict != "ok":
        raise CorruptFileError(f"its {INDEX} is damaged ({verdict})")
    spaces = [number for (number,) in connection.execute("SELECT number FROM spaces").fetchall()]
    used = connection.execute("SELECT max(observation_space), max(action_space) FROM entries").fetchone()
    for number in {*range(1, len(spaces) + 1), *spaces, *used} - {None}:
        index.space_packet(connection, number)
    counts = "SELECT count(*), count(replaces), count(replaced_by), max(number) + 1 FROM entries"
    linked = "SELECT count(*) FROM entries AS a JOIN entries AS b ON b.number = a.replaced_by AND b.replaces = a.number"
    count, replacing, replaced, stop = connection.execute(counts).fetchone()
    if not (
        count == (stop or 0) == summary.identity.entries
        and (replacing,) == (replaced,) == connection.execute(linked).fetchone()
    ):
        raise CorruptFileError(f"the entries in its {INDEX} are damaged")
    newest = connection.execute(
        f"SELECT number FROM entries WHERE replaced_by IS NULL ORDER BY state != '{KEPT}', place"
    )
    files, sizes = summary.fields.files, summary.sizes
    arrays = summary.fields.mapped(folder, {file.name: file.rows_there(folder, sizes[file.name]) for file in files})
    bad = [file.name for file in files if sizes[file.name] and not file.has_header(folder, sizes[file.name])]
    return summary, arrays, [number for (number,) in newest.fetchall()], bad[0] if bad else None
