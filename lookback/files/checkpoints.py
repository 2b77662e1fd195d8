"""`save`, `load` and `verify`: writing values to a checkpoint file, and reading them back."""

from __future__ import annotations

import errno
import gc
import io
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal, TypeAlias, TypeVar, overload

from lookback.arguments import flag, path_name, warn
from lookback.commits import all_locked
from lookback.errors import CorruptFileError
from lookback.files import archive, kinds
from lookback.files import background as threads
from lookback.files.decoder import Decoder
from lookback.files.encoder import encoded
from lookback.files.paths import is_folder
from lookback.files.replacement import replace_file
from lookback.signals import is_interrupt, raise_if_from_handler
from lookback.text import printable

T = TypeVar("T")
PathLike: TypeAlias = "str | os.PathLike[str]"

_REMEDY = (
    "save plain data in its place, such as a network's state_dict() or a recorder's get_recording(), "
    "or pass skip_unknown=True to leave it out"
)
_ERRORS_OF_DAMAGE = (None, errno.EINVAL)  # A damaged offset makes zipfile seek to before the start.


@overload
def save(
    path: PathLike, value: Any, *, compress: bool = ..., skip_unknown: bool = ..., background: Literal[False] = False
) -> None: ...
@overload
def save(
    path: PathLike, value: Any, *, compress: bool = ..., skip_unknown: bool = ..., background: Literal[True]
) -> Future[None]: ...
@overload
def save(
    path: PathLike, value: Any, *, compress: bool = ..., skip_unknown: bool = ..., background: bool
) -> Future[None] | None: ...
def save(
    path: PathLike, value: Any, *, compress: bool = False, skip_unknown: bool = False, background: bool = False
) -> Future[None] | None:
    """Write a buffer, an episode, a replay buffer, a NumPy generator, or lists and dicts of these and of plain data.

    The write is atomic: if it fails or the process is killed, a file that was at `path` is still whole. What `load`
    would refuse is refused here. Saves to one path land in the order of their calls. If a save in the background has
    failed and nobody has asked its future, this call writes its own file and then raises that error.

    Args:
        compress: Deflate the arrays. That is slower, and `mmap=True` then has to read them.
        skip_unknown: Leave out, with a warning, objects that have no plain form. Else they are a `TypeError`.
        background: Give a `concurrent.futures.Future` at once, and have a thread write the values as they are now.
            Else other threads wait to use a replay buffer that is being saved.
    """
    path, compress, skip_unknown = _checked(path), flag(compress, "compress"), flag(skip_unknown, "skip_unknown")
    in_thread = flag(background, "background") and not threads.has_unseen_error()
    locks = [replay._guard.lock for replay in kinds.replay_buffers_in(value)]
    warn_caller = threads.warning_at_caller(sys._getframe()) if in_thread else warn
    make_plain = partial(kinds.plain, skip_unknown=skip_unknown, name="value", remedy=_REMEDY, warn=warn_caller)
    write = partial(_save, compress=compress, make_plain=make_plain)

    def refuse_unknown() -> None:
        if not skip_unknown:
            make_plain(value)

    def write_in_turn() -> None:
        threads.wait_for(path)
        write(path, value)

    if in_thread:
        return all_locked(locks, lambda: threads.start(path, value, write, refuse_unknown))
    all_locked(locks, write_in_turn)
    threads.raise_unseen_error()
    return threads.finished(path) if background else None


def load(path: PathLike, *, mmap: bool = False) -> Any:
    """Read what `save` wrote. It runs no code from the file, and a damaged or foreign one is a `CorruptFileError`.

    With `mmap`, arrays are read when they are used, and their checksums not at all. Writes never reach the file.
    The folder of a dataset gives a `Dataset` that reads it.
    """
    if is_dataset(path):
        from lookback.files.dataset.dataset import Dataset

        return Dataset(path)
    return _read(path, mmap, lambda reader: Decoder(reader).column(1)[0])


def verify(path: PathLike) -> None:
    """Check every checksum and the structure of a file or a dataset, and raise `CorruptFileError` if it is not whole.

    It holds no arrays in memory but a replay buffer's links.
    """
    if is_dataset(path):
        from lookback.files.dataset.verify import verify_dataset

        return verify_dataset(os.path.abspath(path))

    def check(reader: archive.Reader) -> None:
        reader.check_all()
        Decoder(reader, only_check=True).column(1)

    _read(path, False, check)


def is_dataset(path: PathLike) -> bool:
    """Whether this is the folder of a dataset, or what is left of one."""
    if not is_folder(path_name(path, "path")):
        return False
    from lookback.files.dataset.folders import has_own_files  # Not before, for SQLite is slow to import.

    return has_own_files(os.fspath(path))


def _save(path: str, value: Any, compress: bool, make_plain: Callable[[Any], Any]) -> None:
    encoder = _without_collection(lambda: encoded(value, make_plain))
    members = encoder.members()
    replace_file(path, lambda file: archive.write(file, {"columns": encoder.columns}, members, compress))


class _ArchiveFile(io.BufferedReader):
    """A file for zipfile to read. That drops any `OSError` from a seek, even a signal handler's `TimeoutError`."""

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        try:
            return super().seek(offset, whence)
        except OSError as error:
            if is_interrupt(error):
                raise RuntimeError("a seek was interrupted") from error  # `_read` raises the cause in its place.
            raise


def _read(path: PathLike, mmap: bool, function: Callable[[archive.Reader], T]) -> T:
    path = _checked(path)
    try:
        file = _ArchiveFile(io.FileIO(path))
    except FileNotFoundError:
        raise FileNotFoundError(f"{printable(path)} does not exist") from None

    def read_and_close() -> T:
        reader = archive.Reader(file, mmap)
        result = function(reader)
        reader.close()
        return result

    with file:
        try:
            return _without_collection(read_and_close)
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # zipfile, zlib, json and the states each have their own ways to object.
            raise_if_from_handler(error)
            if isinstance(error, CorruptFileError):
                raise CorruptFileError(f"cannot load {path}: {error}") from None
            if isinstance(error, OSError) and error.errno not in _ERRORS_OF_DAMAGE:
                raise OSError(error.errno, error.strerror, path) from error
            raise CorruptFileError(f"cannot load {path}: it is damaged or cut off ({str(error)[:200]})") from error


def _checked(path: Any) -> str:
    name = path_name(path, "path")
    if is_folder(name) or os.path.basename(name) in ("", os.curdir, os.pardir):
        raise IsADirectoryError(f"{name!r} is a folder, or names one; expected a file")
    return name


def _without_collection(function: Callable[[], T]) -> T:
    """Call a function with the garbage collector off. Its passes over many new objects would double the time."""
    if not gc.isenabled():
        return function()
    try:
        gc.disable()
        result = function()
        gc.enable()
    except BaseException:  # An interrupt could come before the first line of a `finally`.
        gc.enable()
        raise
    return result
