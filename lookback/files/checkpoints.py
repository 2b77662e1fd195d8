"""`save`, `load` and `verify`."""

from __future__ import annotations

import contextlib
import gc
import os
import stat
from collections.abc import Iterator
from typing import IO, Any, TypeAlias

from lookback.arguments import shown
from lookback.errors import CorruptFileError
from lookback.files import archive, kinds
from lookback.files.decoding import Decoder
from lookback.files.encoding import Encoder

PathLike: TypeAlias = "str | os.PathLike[str]"


def save(path: PathLike, value: Any, *, compress: bool = False, skip_unknown: bool = False) -> None:
    """Write a buffer, an episode, a replay buffer, or lists and dicts of these and of plain data.

    The write is atomic: if it fails or the process is killed, a file that was at `path` is still whole.

    Args:
        compress: Deflate the arrays. That is slower, and `mmap=True` then has to read them.
        skip_unknown: Leave out, with a warning, objects that have no plain form. Else they are a `TypeError`.
    """
    path = _checked(path)
    kinds.check_nesting(value)
    with _no_collection():
        try:
            encoder = _encoded(value)
        except kinds.Unsavable:
            encoder = None
        encoder = encoder or _encoded(kinds.plain(value, skip_unknown))
    with _replacing(path) as file:
        archive.write(file, {"columns": encoder.columns}, encoder.members(), compress)


def load(path: PathLike, *, mmap: bool = False) -> Any:
    """Read what `save` wrote. It runs no code from the file, and a damaged or foreign one is a `CorruptFileError`.

    With `mmap`, arrays are read when they are used, and their checksums not at all. Writes never reach the file.
    """
    with _opened(path, mmap) as reader:
        return Decoder(reader).column(1)[0]


def verify(path: PathLike) -> None:
    """Check every checksum and the structure of a file, and raise `CorruptFileError` if it is not whole."""
    with _opened(path, True) as reader:
        reader.check_all()
        Decoder(reader).column(1)


def _encoded(value: Any) -> Encoder:
    encoder = Encoder()
    encoder.column([value])
    return encoder


def _checked(path: Any) -> str:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path: expected a string or a Path, found {shown(path)}")
    if os.path.isdir(path):
        raise IsADirectoryError(f"{os.fspath(path)} is a folder; expected a file")
    return os.fsdecode(path)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Many small objects are made and none is garbage; the collector's passes over them would double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _opened(path: PathLike, mmap: bool) -> Iterator[archive.Reader]:
    path = _checked(path)
    if not os.path.exists(path):
        raise FileNotFoundError(f"{path} does not exist")
    with open(path, "rb") as file, _no_collection():
        try:
            yield archive.Reader(file, mmap)
        except CorruptFileError as error:
            raise CorruptFileError(f"cannot load {path}: {error}") from None
        except MemoryError as error:
            raise CorruptFileError(f"cannot load {path}: it declares more than fits in memory ({error})") from error
        except Exception as error:  # zipfile, zlib, json and the states each have their own ways to object.
            raise CorruptFileError(f"cannot load {path}: it is damaged or cut off ({str(error)[:200]})") from error


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` once it is whole and on the disk."""
    target = os.path.realpath(path)
    folder, name = os.path.split(target)
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"cannot save {path}: the folder {folder} does not exist")
    if os.path.exists(target) and not os.path.isfile(target):
        raise ValueError(f"cannot save {path}: expected a regular file, found a device or a pipe")
    temporary = os.path.join(folder, f".{name[:50]}.{os.urandom(4).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            if os.path.exists(target):
                os.chmod(temporary, stat.S_IMODE(os.stat(target).st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot sync a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
