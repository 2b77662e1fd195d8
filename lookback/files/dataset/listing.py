"""`Listing`: which episodes a reader sees, and where their rows lie in the files."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from sqlite3 import Connection
from typing import Any, NamedTuple

import numpy as np

from lookback.errors import CorruptFileError
from lookback.files.dataset import index
from lookback.files.dataset.connections import INDEX
from lookback.items.values import Array
from lookback.packed.state import checked_chunks
from lookback.packed.steps import Chunks, PackedSteps, ranges
from lookback.processes import fork_safe_lock, locked
from lookback.signals import raise_if_from_handler
from lookback.storage.derived import Picked, Stretches
from lookback.storage.store import Store

_FLAGS = "terminated + 2 * truncated + 4 * last_obs_unknown"
_COLUMNS = ("number", "place", "last_piece", "pieces", "length", "lookback", "t_started", _FLAGS)
_LIST = re.compile(r"[0-9](?:[0-9,]*[0-9])?")
_GROWING = fork_safe_lock()


class Found(NamedTuple):
    """What the index says of some episodes.

    Attributes:
        entries, places, last_pieces, counts, chunks: These have a row for each episode. `counts` are of its pieces.
        first_rows, sizes: These have a row for each of those pieces.
    """

    entries: Array
    places: Array
    last_pieces: Array
    counts: Array
    chunks: Chunks
    first_rows: Array
    sizes: Array

    @staticmethod
    def at(connection: Connection, summary: index.Summary, entries: Sequence[int]) -> Found:
        """The episodes of these entries."""
        with _reading_numbers():
            rows = index.rows_at(connection, "entries", ", ".join(_COLUMNS), entries)
            table = np.array(rows, np.int64).reshape(-1, len(_COLUMNS)).T.copy()
            first_rows = np.array(index.rows_at(connection, "pieces", "first_row", table[2].tolist()), np.int64)
            return _found(connection, summary, list(table), first_rows.ravel())

    @staticmethod
    def in_state(connection: Connection, summary: index.Summary, state: str, entries: range) -> Found:
        """The episodes whose newest entry, up to the end of this range, is within it and has that state."""
        source = (
            f"entries WHERE number >= {entries.start:d} AND number < {entries.stop:d} AND state = '{state}' "
            f"AND (replaced_by IS NULL OR replaced_by >= {entries.stop:d})"
        )
        with _reading_numbers():
            table = _integers(connection, _COLUMNS, source)
            least, most = table[2].min(initial=summary.pieces), table[2].max(initial=-1)
            source = f"(SELECT first_row FROM pieces WHERE number BETWEEN {least} AND {most} ORDER BY number)"
            (first_rows,) = _integers(connection, ["first_row"], source)
            if len(first_rows) != max(most + 1 - least, 0):
                raise ValueError("some pieces are missing")
            return _found(connection, summary, table, first_rows[table[2] - least]).by_place()

    def by_place(self) -> Found:
        return self if (np.diff(self.places) > 0).all() else self.chosen(self.places.argsort(kind="stable"))

    def chosen(self, indices: Array) -> Found:
        pieces = ranges((self.counts.cumsum() - self.counts)[indices], self.counts[indices])
        own = [column[indices] for column in (self.entries, self.places, self.last_pieces, self.counts)]
        return Found._make([*own, self.chunks.chosen(indices), self.first_rows[pieces], self.sizes[pieces]])

    def then(self, other: Found) -> Found:
        def joined(first: Any, second: Any) -> Any:
            return Chunks(*map(joined, first, second)) if isinstance(first, Chunks) else np.concatenate([first, second])

        return Found._make(map(joined, self, other))


@contextmanager
def _reading_numbers() -> Iterator[None]:
    """The index may say anything. Within this, a number that does not fit is taken for damage."""
    try:
        yield
    except CorruptFileError:
        raise
    except (OverflowError, TypeError, ValueError) as error:
        raise_if_from_handler(error)
        raise CorruptFileError(f"the episodes in its {INDEX} are damaged ({str(error)[:200]})") from error


def _integers(connection: Connection, columns: Sequence[str], source: str) -> list[Array]:
    """Some columns of a table. Each comes as one text, which takes half the time of a Python tuple for each row."""
    joined = ", ".join(f"group_concat({column})" for column in columns)
    count, *texts = connection.execute(f"SELECT count(*), {joined} FROM {source}").fetchone()
    if not count:
        return [np.zeros(0, np.int64)] * len(columns)
    if not all(text and _LIST.fullmatch(text) and ",," not in text and text.count(",") == count - 1 for text in texts):
        raise ValueError("expected an integer in each row")
    return [np.fromstring(text, np.int64, count, sep=",") for text in texts]


def _found(connection: Connection, summary: index.Summary, table: list[Array], first_rows: Array) -> Found:
    """Some episodes, from the `_COLUMNS` of their entries and the first row of each one's last piece."""
    entries, places, last_pieces, counts, lengths, lookbacks, t_started, flags = table
    columns = {"lengths": lengths, "lookbacks": lookbacks, "t_started": t_started}
    columns |= {"terminated": flags & 1, "truncated": flags & 2, "last_obs_unknown": flags & 4}
    chunks, sizes = checked_chunks(columns), lookbacks + lengths
    if len(several := np.flatnonzero(counts != 1)):
        chains = index.pieces_of(connection, zip(last_pieces[several].tolist(), counts[several].tolist(), strict=True))
        if [sum(piece.rows for piece in own) for own in chains] != sizes[several].tolist():
            raise ValueError("an episode has other rows than its pieces")
        their = ranges((counts.cumsum() - counts)[several], counts[several])
        first_rows, sizes = first_rows.repeat(counts), sizes.repeat(counts)
        first_rows[their] = [piece.first_row for own in chains for piece in own]
        sizes[their] = [piece.rows for own in chains for piece in own]
    if ((first_rows < 0) | (sizes < 0) | (sizes > summary.rows - first_rows)).any():
        raise ValueError(f"an episode has rows past the {summary.rows:,} of the files")
    return Found(entries, places, last_pieces, counts, chunks, first_rows, sizes)


class _Column:
    """An array that grows at its end in constant time. Longer ones share its memory, and never change its rows."""

    def __init__(self, memory: Array, size: int, used: list[int] | None = None) -> None:
        self.values = memory[:size]
        self._memory = memory
        self._used = used or [size]  # How many rows of the memory the longest column on it has.

    def extended(self, more: Array) -> _Column:
        start, stop = len(self.values), len(self.values) + len(more)
        if start == stop:
            return self
        if stop <= len(self._memory) and locked(_GROWING, self._claim, stop):
            self._memory[start:stop] = more
            return _Column(self._memory, stop, self._used)
        memory = np.empty(stop + stop // 2 + 16, more.dtype)  # The system gives the spare rows no pages until needed.
        memory[:start], memory[start:stop] = self.values, more
        return _Column(memory, stop)

    def _claim(self, stop: int) -> bool:
        is_longest = self._used[0] == len(self.values)
        if is_longest:
            self._used[0] = stop
        return is_longest


class Listing:
    """Some episodes, with all that `PackedSteps` would work out about them. Nothing changes it.

    Listing more episodes after these takes time only for those, so a dataset can grow while it is sampled.

    Attributes:
        rows, steps: How many its episodes have, with and without lookback.
        is_in_order: Whether the episodes are just the pieces of the files, from the first on.
    """

    def __init__(self) -> None:
        self._columns: dict[Any, _Column] = {}
        self.count = self.rows = self.steps = self.longest = 0
        self.is_in_order = True

    def __getitem__(self, name: Any) -> Array:
        return self._columns[name].values

    @property
    def chunks(self) -> Chunks:
        return Chunks(*[self[name] for name in Chunks._fields])

    def found(self) -> Found:
        own = [self[name] for name in ("entries", "places", "last_pieces", "counts")]
        return Found._make([*own, self.chunks, self["first_rows"], self["sizes"]])

    def extended(self, found: Found) -> Listing:
        chunks, sizes = found.chunks, found.chunks.lookbacks + found.chunks.lengths
        stops, piece_stops = self.rows + sizes.cumsum(), self.rows + found.sizes.cumsum()
        shifts = found.first_rows - (piece_stops - found.sizes)
        more: dict[Any, Array] = {name: own for name, own in zip(Found._fields, found, strict=True) if name != "chunks"}  # type: ignore[misc]
        more |= dict(zip(Chunks._fields, chunks, strict=True))
        more |= {"stops": stops, "starts": stops - chunks.lengths, "id_stops": self.steps + chunks.lengths.cumsum()}
        more |= {"piece_stops": piece_stops, "shifts": shifts}
        more |= {("last rows", kind): rows for kind, rows in chunks.last_rows(stops).items()}
        result = Listing()
        result._columns = {
            name: self._columns.get(name, _Column(own[:0], 0)).extended(own) for name, own in more.items()
        }
        result.count, result.rows = self.count + len(sizes), self.rows + int(sizes.sum())
        result.steps, result.longest = self.steps + int(chunks.lengths.sum()), int(sizes.max(initial=self.longest))
        are_next = (found.last_pieces == np.arange(self.count, result.count)).all() and not shifts.any()
        result.is_in_order = self.is_in_order and bool(are_next)
        return result

    def packed(self, columns: dict[Any, Store], last_obs: Store) -> PackedSteps:
        """Its steps, from stores with the rows of the files. If it `is_in_order`, they must have no others."""
        if not self.is_in_order:
            stops, shifts = self["piece_stops"], self["shifts"]
            columns = {key: Stretches.stopping_at(store, stops, shifts) for key, store in columns.items()}
            last_obs = Picked(last_obs, self["last_pieces"])
        return _ListedSteps(columns, last_obs, self)


class _ListedSteps(PackedSteps):
    """Packed steps that take from a listing what others work out from their chunks."""

    def __init__(self, columns: dict[Any, Store], last_obs: Store, listing: Listing) -> None:
        chunks = listing.chunks
        super().__init__(columns, last_obs, chunks.chosen(np.zeros(0, np.int64)))
        self.last_rows = {kind: listing["last rows", kind] for kind in self.last_rows}
        self.chunks, self.stops, self.starts = chunks, listing["stops"], listing["starts"]
        self.size = self.border = listing.rows
        self.stored, self.has_lookback = range(listing.steps), listing.steps < listing.rows
        self.id_stops, self.longest = listing["id_stops"], listing.longest
