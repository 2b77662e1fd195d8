"""The lock on a dataset's folder, which every transaction holds: shared to read, and exclusive to write.

SQLite's own locks are not enough. They are POSIX locks, which a process loses as soon as any of its threads closes any
descriptor of the index, as a backup does. An `flock` belongs to the one descriptor that took it.
"""

from __future__ import annotations

import errno
import os
import sys
import time
import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

from lookback.processes import fork_safe_lock, locked
from lookback.text import printable

if sys.platform != "win32":  # There, SQLite's locks belong to its own handle, and are enough.
    import fcntl

T = TypeVar("T")

_PAUSE = 0.002  # Seconds between two tries.
_LONG_WAIT = 3.0
NO_FLOCK = (errno.EBADF, errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)  # Of some network file systems.
_ANOTHER_HOLDER = "another process or thread to finish reading or writing it"


class Busy(Exception):
    """Raised when someone else has a lock. The message says what there is to wait for."""


class Wait:
    """The pauses of one call that finds a dataset busy. If they last long, it says once what it waits for."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._tell_at = time.monotonic() + _LONG_WAIT

    def pause(self, reason: Busy) -> None:
        if time.monotonic() > self._tell_at:
            import logging

            self._tell_at = float("inf")
            logging.getLogger("lookback").warning(printable(f"the dataset {self._folder} is waiting for {reason}"))
        time.sleep(_PAUSE)


class FolderLock:
    """The lock of one folder, which all threads of this process take turns at. `lock_of` gives it."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        # A process that was forked in the middle of a transaction would take the index for locked, for good.
        self._turn = fork_safe_lock()
        self._descriptors: list[int] = []  # That of the folder, while it is open.
        self._is_held = False

    def call(self, function: Callable[[], T], writes: bool) -> T:
        """Call a function with the lock. If that is `Busy`, or the function is, it waits with nothing held."""
        wait = Wait(self._folder)
        while True:
            try:
                return locked(self._turn, lambda: self._call_in_turn(function, writes))
            except Busy as reason:
                wait.pause(reason)

    def is_held_here(self) -> bool:
        """Whether this very thread is in the middle of a call, as when a signal handler has interrupted one."""
        return bool(self._turn._is_owned())

    def take(self, exclusive: bool) -> None:
        """Take the lock in this mode, or raise `Busy`. A function that was called with it may change the mode."""
        if sys.platform == "win32":
            return
        if not self._descriptors:
            self._descriptors.append(os.open(self._folder, os.O_RDONLY))
        self._flock((fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)

    def _call_in_turn(self, function: Callable[[], T], writes: bool) -> T:
        if self._is_held:  # This very thread has it, and would wait for itself.
            if writes:
                raise RuntimeError("a dataset cannot be written to from within a call of it, as from a signal handler")
            return function()
        try:
            self._is_held = True
            self.take(exclusive=writes)
            result = function()
            self._release()
            return result
        except BaseException:  # An interrupt could come before the first line of a `finally`.
            self._release()
            raise

    def _release(self) -> None:
        """Release the lock. It is safe to repeat after an interrupt."""
        if self._descriptors:
            self._flock(fcntl.LOCK_UN)  # Closing is not enough if a child process has the descriptor too.
            os.close(self._descriptors.pop())
        self._is_held = False

    def _flock(self, operation: int) -> None:
        try:
            fcntl.flock(self._descriptors[0], operation)
        except BlockingIOError:
            raise Busy(_ANOTHER_HOLDER) from None
        except OSError as error:
            if error.errno not in NO_FLOCK:
                raise


_BY_FOLDER: weakref.WeakValueDictionary[str, FolderLock] = weakref.WeakValueDictionary()
_BY_FOLDER_LOCK = fork_safe_lock()


def lock_of(folder: str) -> FolderLock:
    """The lock of a folder. All who use the folder at the same time get the same object, by whatever path."""
    return _lock_at(os.path.realpath(folder))


@lru_cache(maxsize=256)
def _lock_at(real_path: str) -> FolderLock:
    """The cache keeps recent locks alive, as freeing one runs weak references' callbacks, which swallow a Ctrl-C."""
    return locked(_BY_FOLDER_LOCK, _BY_FOLDER.setdefault, real_path, FolderLock(real_path))
