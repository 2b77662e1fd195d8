"""Putting a new file in place of an old one, so that a failure or a kill at any moment leaves one of them whole."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Callable
from typing import IO

from lookback.signals import raise_if_from_handler
from lookback.text import printable

_ANY_WRITE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
_NO_FULL_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY)  # What a file system says that has none.


def replace_file(path: str, write: Callable[[IO[bytes]], None]) -> None:
    """Have `write` fill a new file, which takes the place of `path` once it is whole and on the disk."""
    target = os.path.realpath(path)
    try:
        _replace(target, write)
    except FileNotFoundError:
        folder = os.path.dirname(target)
        raise FileNotFoundError(printable(f"cannot save {path}: the folder {folder} does not exist")) from None
    except OSError as error:  # It would name the temporary file.
        raise_if_from_handler(error)
        is_mapped = isinstance(error, PermissionError) and sys.platform == "win32" and error.filename2 is not None
        hint = "; if it was loaded with mmap=True, drop all that came from it, or save to another name"
        raise OSError(error.errno, f"{error.strerror or error}{hint if is_mapped else ''}", path) from error


def _mode_of(target: str) -> int | None:
    """The permissions of the old file, if there is one. Renaming would replace even one that may not be written."""
    try:
        mode = os.stat(target).st_mode
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(mode):
        raise ValueError(f"cannot save {target!r}: expected a regular file, found a device or a pipe")
    if not mode & _ANY_WRITE or not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "The file is read-only")
    return stat.S_IMODE(mode)


def _replace(target: str, write: Callable[[IO[bytes]], None]) -> None:
    mode = _mode_of(target)
    temporary = temporary_beside(target)
    try:
        with open(temporary, "xb") as file:
            if mode is not None:
                os.chmod(temporary, mode)
            write(file)
            file.flush()
            sync_file(file.fileno())
        os.replace(temporary, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
    sync_folder(os.path.dirname(target))


def temporary_beside(target: str) -> str:
    folder, name = os.path.split(target)
    return os.path.join(folder, f".{name[:50]}.{os.urandom(4).hex()}.tmp")


def sync_file(descriptor: int) -> None:
    """Bring a file to the disk. On macOS, `fsync` only hands it to the drive, whose cache a power cut empties."""
    os.fsync(descriptor)
    if sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in _NO_FULL_SYNC:
                raise


def sync_folder(folder: str) -> None:
    """Bring the names in a folder to the disk."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync_file(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:  # Windows and some network file systems cannot.
        raise_if_from_handler(error)
