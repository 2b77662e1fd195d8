"""Takes: the episodes that a recorder stores as they go on. Readers do not see one before it is shown.

This module has what a recorder does to its episodes within a change, and the rollback of all that.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from sqlite3 import Connection
from typing import Any, NamedTuple

import numpy as np

from lookback.files.dataset import index
from lookback.files.dataset.addition import Addition, Encoders
from lookback.files.dataset.change import Change
from lookback.files.dataset.index import DROPPED, KEPT, RECORDING, REMOVED, Entry, Identity
from lookback.files.dataset.metadata import cell_of, with_labels
from lookback.files.dataset.options import Options
from lookback.files.dataset.snapshots import takes_of
from lookback.items.values import Array
from lookback.packed.contents import Contents


class Mark(NamedTuple):
    """Where a recorder has its dataset. A saved recording holds it.

    Attributes:
        recorder: The name that the recorder writes under.
        identity: The dataset's, as of the recorder's last write.
        last_ended: By env, the entries of the episode that ended last, one for each agent; none if it was not stored.
        discarded: The envs whose last ended episode it has removed.
        has_takes: Whether any of its takes is hidden.
        shown: The entries of the takes that it showed when it was closed. They are hidden again if it goes on.
        paid: By the id of an agent's take, the late reward that has been added to it so far.
    """

    recorder: str
    identity: Identity
    last_ended: dict[int, list[int]]
    discarded: list[int]
    has_takes: bool
    shown: list[int]
    paid: dict[Any, Any]

    @staticmethod
    def first(recorder: str, identity: Identity) -> Mark:
        return Mark(recorder, identity, {}, [], False, [], {})

    def state(self) -> dict[str, Any]:
        name, version, stamp, entries = self.identity
        return {
            "recorder": self.recorder,
            "dataset": {"name": name, "version": version, "stamp": stamp, "entries": entries},
            "last_ended": self.last_ended,
            "discarded": self.discarded,
            "has_takes": self.has_takes,
            "shown": self.shown,
            "paid": self.paid,
        }

    @staticmethod
    def restored(state: Mapping[str, Any]) -> Mark:
        recorder, own = state["recorder"], state["dataset"]
        if not isinstance(recorder, str) or not recorder.isalnum():  # It becomes part of the name of a file.
            raise ValueError(f"expected the name of a recorder in the recording, found {recorder!r}")
        identity = Identity(own["name"], own["version"], own["stamp"], own["entries"])
        return Mark(
            recorder,
            identity,
            state["last_ended"],
            state["discarded"],
            state["has_takes"],
            state["shown"],
            state["paid"],
        )


class TakeWriter:
    """Writes a recorder's episodes within one change.

    Attributes:
        last_ended, discarded, shown, paid: What the recorder's `Mark` is to have afterwards.
    """

    def __init__(self, change: Change, mark: Mark, options: Options, skipped: list[str]) -> None:
        change.recorder = mark.recorder
        self._change = change
        self._recorder = mark.recorder
        self._addition = Addition(change, options, skipped)
        self._take_over(mark)

    def _take_over(self, mark: Mark) -> None:
        self.last_ended, self.discarded = dict(mark.last_ended), set(mark.discarded)
        self.shown, self.paid = mark.shown, mark.paid

    def mark(self, identity: Identity) -> Mark:
        statement = (
            f"SELECT 1 FROM entries WHERE state = '{RECORDING}' AND replaced_by IS NULL AND recorder = ? LIMIT 1"
        )
        has_takes = bool(self._change.connection.execute(statement, (self._recorder,)).fetchall())
        return Mark(self._recorder, identity, self.last_ended, sorted(self.discarded), has_takes, self.shown, self.paid)

    def go_on(self) -> None:
        """Hide the takes again that closing has shown, unless someone has changed them since."""
        for entry in index.entries_at(self._change.connection, self.shown):
            if entry.replaced_by is None:
                self._change.enter(entry, entry, RECORDING)
        self.shown = []

    def add(self, contents: Contents, are_takes: Array, begun: Encoders | None = None) -> dict[int, Entry]:
        """Store chunks, and give the entry of each by its index.

        A chunk that has no steps only says how its episode ends. It is left out if the dataset has nothing for it to
        continue, as after a resume with no rollback.
        """
        chunks, ids = contents.steps.chunks, contents.metadata.values("id")
        is_stored = np.ones(len(ids), bool)
        for at in np.flatnonzero((chunks.lengths == 0) & (chunks.t_started > 0)).tolist():
            seam = index.seam_of(cell_of("id", ids[at], ids[at]), int(chunks.t_started[at]))
            found = index.entries_where(self._change.connection, "seam = ?", seam)
            is_stored[at] = any(entry.state == KEPT or self._is_take(entry) for entry in found)
        stored = np.flatnonzero(is_stored)
        if len(stored) < len(ids):
            contents, are_takes, begun = contents.selected(stored), are_takes[stored], None
        return dict(zip(stored.tolist(), self._addition.add(contents, are_takes, begun), strict=True))

    def show(self, labels: Mapping[int, dict[str, Any]]) -> list[int]:
        """Show all takes, with these labels by env, and give their entries."""
        change = self._change
        return [
            change.enter(with_labels(take, labels.get(_env_of(take), {})), take, KEPT).number for take in self._takes()
        ]

    def drop(self, is_meant: Callable[[Entry], bool]) -> list[Entry]:
        """Forget the takes for which a function of their entry is true, and give those."""
        found = list(filter(is_meant, self._takes()))
        for take in found:
            self._change.enter(take, take, DROPPED)
        return found

    def drop_of_envs(self, envs: Collection[int]) -> set[int]:
        """Forget the takes of these envs, and say which of them had any."""
        return set(map(_env_of, self.drop(lambda take: _env_of(take) in envs)))

    def note_ended(self, env: int, entries: list[int]) -> None:
        self.last_ended[env] = entries
        self.discarded.discard(env)

    def label_ended(self, env: int, labels: dict[str, Any]) -> None:
        newest = [index.newest_entry(self._change.connection, number) for number in self.last_ended[env]]
        self.last_ended[env] = [self._change.enter(with_labels(entry, labels), entry).number for entry in newest]

    def remove_ended(self, env: int) -> None:
        for number in self.last_ended[env]:
            if (entry := index.newest_entry(self._change.connection, number)).state == KEPT:
                self._change.enter(entry, entry, REMOVED)
        self.discarded.add(env)

    def roll_back(self, mark: Mark) -> list[int]:
        """Take the recorder's episodes back to a mark. It gives the length of each chunk that it has removed."""
        change, lost = self._change, []
        for now, before in sorted(changes_since(change.connection, mark), key=lambda undo: undo.now.place):
            if now.state == RECORDING and not self._is_take(now):
                raise live_recorder_error()
            is_there = now.state in (KEPT, RECORDING)
            if before is None:
                lost += [change.enter(now, now, REMOVED).length] if is_there else []
                continue
            later = _part_after(change.connection, now, before)
            if later is not None and now.state != DROPPED:
                change.recorder = None  # So a later rollback leaves it where it is.
                change.enter(later, None, REMOVED)
                change.recorder = self._recorder
                lost += [later.length] if is_there else []
            was_running = before.state == RECORDING or before.number in mark.shown
            if was_running or now.recorder == self._recorder or (later is not None and is_there):
                now = change.enter(before, now)
            if before.number in mark.shown and now.state == KEPT:
                change.enter(now, now, RECORDING)
        self._take_over(mark)
        self.go_on()
        return lost

    def _takes(self) -> list[Entry]:
        return takes_of(self._change.connection, self._recorder)

    def _is_take(self, entry: Entry) -> bool:
        return entry.state == RECORDING and entry.recorder == self._recorder


def _env_of(entry: Entry) -> int:
    """The index of an episode's env. Agents' episodes have none, as their recorder has one env, and give 0."""
    return int(entry.cell("env_index") or 0)


class Undo(NamedTuple):
    """An episode's newest entry, and the one that it had at a mark; None if it was not there yet."""

    now: Entry
    before: Entry | None


def changes_since(connection: Connection, mark: Mark) -> list[Undo]:
    """The episodes that the recorder of a mark has changed since, and its takes of then that anyone has."""
    count = mark.identity.entries
    statement = "SELECT number, replaces, recorder = ? FROM entries WHERE number >= ? ORDER BY number"
    firsts: dict[int, int] = {}  # By an episode's newest entry, the one at the mark, or else its first.
    is_changed = set()
    for number, replaces, is_own in connection.execute(statement, (mark.recorder, count)):
        firsts[number] = number if replaces is None else firsts.pop(replaces, replaces)
        if is_own:
            is_changed.add(firsts[number])
    earlier = [first for first in firsts.values() if first < count]
    befores = dict(zip(earlier, index.entries_at(connection, earlier), strict=True))
    takes = {n for n, entry in befores.items() if entry.state == RECORDING and entry.recorder == mark.recorder}
    takes.update(mark.shown)
    meant = [number for number, first in firsts.items() if first in is_changed or first in takes]
    return [Undo(now, befores.get(firsts[now.number])) for now in index.entries_at(connection, meant)]


def _part_after(connection: Connection, now: Entry, before: Entry) -> Entry | None:
    """The steps that an episode has got since an earlier entry, as a chunk; None if there are none."""
    if now.last_piece == before.last_piece:
        return None
    own, earlier = index.pieces_of(connection, [(entry.last_piece, entry.pieces) for entry in (now, before)])
    known = {piece.number for piece in earlier}
    later = [piece for piece in own if piece.number not in known]
    if len(later) == len(own):
        return now
    length = sum(piece.rows for piece in later)
    t_started = now.t_started + now.length - length
    return now._replace(pieces=len(later), length=length, lookback=0, t_started=t_started) if length else None


def live_recorder_error() -> ValueError:
    return ValueError(
        "resuming would take away the episodes of a recorder that is still writing to the dataset; close that one "
        "first, or pass rollback=False to leave the dataset as it is"
    )
