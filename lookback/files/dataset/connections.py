"""Transactions on a dataset's index. Each has a connection of its own, so nothing is open between calls."""

from __future__ import annotations

import errno
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Callable
from typing import Any, TypeVar

from lookback.errors import CorruptFileError
from lookback.files.dataset.locks import Busy, Wait, lock_of
from lookback.files.paths import exists
from lookback.signals import raise_if_from_handler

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
_SETTINGS = [
    "PRAGMA synchronous = EXTRA",
    "PRAGMA fullfsync = ON",  # On macOS, a plain fsync leaves the data in the drive's cache.
    "PRAGMA temp_store = MEMORY",  # So that a reader needs to write nowhere.
    "PRAGMA cache_spill = OFF",  # Else a large add would need every other connection gone long before its commit.
]
_BEGIN_READING = ["BEGIN", "SELECT count(*) FROM sqlite_master"]  # The second takes SQLite's lock for a reader.
# The first two find a user's open cursor now, when waiting for it holds nobody up, and not at the commit.
_BEGIN_WRITING = ["BEGIN EXCLUSIVE", "ROLLBACK", "BEGIN IMMEDIATE"]
_OTHER_CONNECTION = f"another SQLite connection to let go of its {INDEX}, such as one with an open cursor"


def reading(folder: str, function: Callable[[sqlite3.Connection], T]) -> T:
    """Call a function that sees the index as it is at one moment."""
    lock = lock_of(folder)

    def read() -> T:
        if not exists(os.path.join(folder, JOURNAL)):
            return _transaction(folder, folder, _BEGIN_READING, function)
        lock.take(exclusive=True)  # A writer was killed, and whoever opens the index next undoes its work.
        try:
            return _transaction(folder, folder, _BEGIN_READING, function)
        except OSError as error:
            raise_if_from_handler(error)
            if error.errno not in _SYSTEM_ERRORS.values():
                raise
        with tempfile.TemporaryDirectory() as scratch:  # This reader may not write to the folder or to its files.
            for name in (INDEX, JOURNAL):
                shutil.copyfile(os.path.join(folder, name), os.path.join(scratch, name))
            return _transaction(folder, scratch, _BEGIN_READING, function)

    _check_index_exists(folder)
    return lock.call(read, writes=False)


def writing(folder: str, function: Callable[[sqlite3.Connection], T], create: bool = False) -> T:
    """Call a function while nobody else uses the index. What it does not `finish` is undone."""
    if not create:
        _check_index_exists(folder)
    return lock_of(folder).call(lambda: _transaction(folder, folder, _BEGIN_WRITING, function), writes=True)


def finish(connection: sqlite3.Connection, folder: str) -> None:
    """Commit the transaction, and flush the commit to the disk."""
    patiently(connection, folder, "COMMIT")


def patiently(connection: sqlite3.Connection, folder: str, statement: str, *parameters: Any) -> list[Any]:
    """Run a statement, waiting while other connections block it, and return its rows."""
    wait = Wait(folder)
    while True:
        try:
            return _executed(connection, statement, *parameters)
        except Busy as reason:
            wait.pause(reason)


def _executed(connection: sqlite3.Connection, statement: str, *parameters: Any) -> list[Any]:
    try:
        return connection.execute(statement, parameters).fetchall()
    except sqlite3.OperationalError as error:
        if "database is locked" in str(error):
            raise Busy(_OTHER_CONNECTION) from None
        raise


def _check_index_exists(folder: str) -> None:
    """Raise if the index has been deleted, for SQLite would create an empty one in its place."""
    os.stat(os.path.join(folder, INDEX))


def _transaction(folder: str, place: str, begin: list[str], function: Callable[[sqlite3.Connection], T]) -> T:
    """Call a function on the index in `place`. Errors speak of `folder`."""
    path = os.path.join(place, INDEX)  # Not a URI: SQLite takes none that names a host, as a Windows share's does.
    opened: list[sqlite3.Connection] = []

    def run() -> T:
        opened.append(connection := sqlite3.connect(path, timeout=_PATIENCE, isolation_level=None))
        for statement in (*_SETTINGS, *begin):
            _executed(connection, statement)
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

    try:
        return run_and_close()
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
