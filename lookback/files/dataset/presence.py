"""How others can tell that a writer is alive: it holds a lock on a hidden file, which the system frees if it dies.

These files are made and looked at only under the folder's lock, so nobody sees one that has yet to be locked.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
import weakref
from contextlib import suppress
from typing import IO

from lookback.files.dataset.locks import NO_FLOCK

RECORDER, ADD = "recorder", "add"  # The kinds of writers.
_NAME = re.compile(rf"\.({RECORDER}|{ADD})-(\w+)")

_held: weakref.WeakSet[Presence] = weakref.WeakSet()


class Presence:
    """The sign that the writer of this kind and name is alive.

    Attributes:
        scratch: A folder that the writer may make and use. It goes when the writer does.
    """

    def __init__(self, folder: str, kind: str, name: str) -> None:
        self.name = name
        self._path = os.path.join(folder, f".{kind}-{name}")
        self.scratch = f"{self._path}.tmp"
        self._file: IO[bytes] | None = None

    @property
    def is_held(self) -> bool:
        """Whether this very object holds the lock. In a forked process, it no longer does."""
        return self._file is not None

    def claim(self) -> bool:
        """Lock the writer's file. It says False if someone else has the lock."""
        if self._file is None:
            file = open(self._path, "ab", buffering=0)  # noqa: SIM115
            if not _try_lock(file, exclusive=True):
                file.close()
                return False
            _held.add(self)
            self._file = file
        return True

    def release(self) -> None:
        """Give up the lock, and remove the writer's files. It is safe to repeat."""
        if self._file is not None:
            if sys.platform == "win32":  # There, an open file cannot be deleted.
                self._file.close()
            self._remove_files()
            self._file.close()
            self._file = None
            _held.discard(self)  # Else the set's callback would, and could swallow a Ctrl-C.

    def is_alive(self) -> bool:
        """Whether anyone holds the lock. On a file system without locks, nobody does."""
        try:
            with open(self._path, "rb", buffering=0) as file:
                return not _try_lock(file, exclusive=False)
        except FileNotFoundError:
            return False

    def _remove_files(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        with suppress(FileNotFoundError, PermissionError):
            os.unlink(self._path)


def has_live_recorder(folder: str) -> bool:
    return any(writer.is_alive() for kind, writer in _writers_in(folder) if kind == RECORDER)


def remove_files_of_dead_writers(folder: str) -> None:
    for _, writer in _writers_in(folder):
        if not writer.is_alive():
            writer._remove_files()


def _writers_in(folder: str) -> list[tuple[str, Presence]]:
    return [(own[1], Presence(folder, own[1], own[2])) for own in map(_NAME.fullmatch, os.listdir(folder)) if own]


def _try_lock(file: IO[bytes], exclusive: bool) -> bool:
    """Lock a file until it is closed. It says False if someone else has the lock."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        if error.errno not in NO_FLOCK:
            raise
    return True


def _let_go_in_child() -> None:
    """A child that kept its parent's descriptors would make the parent seem alive for as long as it lived itself."""
    for presence in list(_held):
        if presence._file is not None:
            presence._file.close()
            presence._file = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_child)
