"""Transactions on a dataset's index. Each has a connection of its own, so nothing is open between calls."""

from __future__ import annotations

import errno
import os
import shutil
import sqlite3
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from lookback.commits import locked
from lookback.errors import CorruptFileError

T = TypeVar("T")

INDEX = "index.sqlite"
JOURNAL = f"{INDEX}-journal"

_PATIENCE = 0.005  # Seconds. Ctrl-C cannot end a wait within SQLite, whose pauses also grow until writers starve.
_SYSTEM_ERRORS = {
    "disk is full": errno.ENOSPC,
    "disk I/O error": errno.EIO,
    "readonly database": errno.EACCES,
    "unable to open": errno.EACCES,
}

# A process that was forked in the middle of a transaction would take the index for locked, for good.
LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK._at_fork_reinit)  # type: ignore[attr-defined]
_IN_TRANSACTION = threading.Lock()  # Only the holder of `LOCK` takes it, and so can tell that it has it.


def reading(folder: str, function: Callable[[sqlite3.Connection], T]) -> T:
    """Call a function that sees the index as it is at one moment."""
    try:
        return _transaction(folder, folder, "rw", "BEGIN", function)
    except OSError:
        if os.access(folder, os.W_OK) or not os.path.exists(os.path.join(folder, JOURNAL)):
            raise
    with tempfile.TemporaryDirectory() as scratch:  # A writer was killed, and SQLite cannot undo its work in place.
        for name in (INDEX, JOURNAL):
            shutil.copyfile(os.path.join(folder, name), os.path.join(scratch, name))
        return _transaction(folder, scratch, "rw", "BEGIN", function)


def writing(folder: str, function: Callable[[sqlite3.Connection], T], create: bool = False) -> T:
    """Call a function while no other writer runs. What it does not `finish` is undone."""
    return _transaction(folder, folder, "rwc" if create else "rw", "BEGIN IMMEDIATE", function)


def finish(connection: sqlite3.Connection) -> None:
    """Commit, and bring that to the disk."""
    patiently(connection, "COMMIT")


def patiently(connection: sqlite3.Connection, statement: str, *parameters: Any) -> sqlite3.Cursor:
    """Run a statement once other processes let it."""
    while True:
        try:
            return connection.execute(statement, parameters)
        except sqlite3.OperationalError as error:
            if "database is locked" not in str(error):
                raise


def _transaction(folder: str, place: str, mode: str, begin: str, function: Callable[[sqlite3.Connection], T]) -> T:
    opened: list[sqlite3.Connection] = []

    def run() -> T:
        uri = f"{Path(place, INDEX).as_uri()}?mode={mode}"
        opened.append(connection := sqlite3.connect(uri, timeout=_PATIENCE, isolation_level=None, uri=True))
        patiently(connection, "PRAGMA synchronous = EXTRA")
        patiently(connection, "PRAGMA cache_spill = OFF")  # Else a large add would lock readers out until its end.
        patiently(connection, begin)
        patiently(connection, "SELECT count(*) FROM sqlite_master").fetchall()  # This takes a reader's lock.
        result = function(connection)
        connection.close()
        return result

    def run_and_close() -> T:
        try:
            return run()
        except BaseException:
            for connection in opened:
                connection.close()
            raise

    def enter() -> T:
        if not _IN_TRANSACTION.locked():
            return locked(_IN_TRANSACTION, run_and_close)
        if begin != "BEGIN":  # It would wait for itself.
            raise RuntimeError("a dataset cannot be written to from within a call of one, as from a signal handler")
        return run_and_close()

    try:
        return locked(LOCK, enter)
    except CorruptFileError as error:
        raise CorruptFileError(f"cannot use {folder}: {error}") from error.__cause__
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        raise _translated(error, folder) from error


def _translated(error: Exception, folder: str) -> Exception:
    path = os.path.join(folder, INDEX)
    for words, code in _SYSTEM_ERRORS.items():
        if words in str(error):
            if words == "unable to open":
                os.close(os.open(path, os.O_RDONLY))  # SQLite does not say why, and this does.
            return OSError(code, f"{os.strerror(code)} ({error})", path)
    return CorruptFileError(f"cannot use {folder}: its {INDEX} is damaged or someone else's ({str(error)[:200]})")
