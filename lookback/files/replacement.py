"""Putting a new file or folder in its place, so that a failure or a kill at any moment leaves nothing half made."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from typing import IO

from lookback.arguments import path_name
from lookback.commits import commit
from lookback.files.paths import files_in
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


def check_new_folder(folder: str | os.PathLike[str]) -> None:
    name = path_name(folder, "folder")
    if os.path.exists(name) and files_in(name):
        raise ValueError(printable(f"expected a new or empty folder, found files in {name}"))


@contextlib.contextmanager
def new_folder(folder: str | os.PathLike[str], comes_last: str = "") -> Iterator[str]:
    """The path of a hidden folder to make and fill. Once that has succeeded, it takes the place of a new or empty one.

    An empty folder stays what it is, as someone may be in it. Its files are moved in, and the one that `comes_last`.
    """
    check_new_folder(folder)
    target = os.path.realpath(folder)
    exists = os.path.exists(target)
    temporary = temporary_beside(os.path.join(target, "new") if exists else target)

    def move_files() -> None:
        for name in sorted(os.listdir(temporary), key=lambda name: name == comes_last):
            os.replace(os.path.join(temporary, name), os.path.join(target, name))

    try:
        yield temporary
        commit(move_files) if exists else os.replace(temporary, target)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
    sync_folder(target if exists else os.path.dirname(target))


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
