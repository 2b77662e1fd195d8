"""The container: a ZIP file of `.npy` members and a JSON manifest. docs/formats/checkpoint-format.md specifies it."""

from __future__ import annotations

import json
import math
import os
import re
import struct
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import IO, Any, NamedTuple, Protocol

import numpy as np

from lookback.arguments import integer
from lookback.errors import CorruptFileError
from lookback.items.dtypes import DType
from lookback.items.stand_ins import Streamed
from lookback.items.values import Array
from lookback.signals import raise_if_from_handler

FORMAT = "lookback"
VERSION = 3  # The format that this release writes, and the newest that it reads.
MANIFEST = "manifest.json"
PLAIN_DTYPE = re.compile(r"[<>|][biufcSUMm][1-9]\d{0,8}(\[\w{1,12}\])?")

_ALIGNMENT = 64
_BLOCK = 1 << 18
_VIEW = 1 << 23  # A block that needs no copy. Beside a busy thread, each one waits milliseconds for the interpreter.
_SMALL = 1 << 17  # Arrays below this are gathered, and written together.
_BEST_DEFLATE = 1032  # No deflate stream grows by more.
_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the name and of the extra field.
_ZIP64_EXTRA = 20
_OTHER_TOOLS = "; `lookback.read` and `lookback convert` take other tools' files"


class Member(NamedTuple):
    """One `.npy` file to write into an archive. Its data is the arrays in `parts`, one after the other."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    parts: Sequence[Array | Streamed]

    def described(self) -> list[Any]:
        """The member's name, dtype and shape, as the manifest lists them."""
        return [self.name, self.dtype.str, self.shape]


class Members(Protocol):
    """What a decoder reads from: a manifest, and members that open by name."""

    manifest: Any

    def open(self, name: str) -> OpenMember: ...


def write(file: IO[bytes], content: dict[str, Any], members: list[Member], compress: bool) -> None:
    """Write an archive of these members, with `content` in its manifest."""
    described = [member.described() for member in members]
    manifest = json.dumps(
        {"format": FORMAT, "version": VERSION, "members": described, **content}, separators=(",", ":")
    )
    contents: dict[str, Iterable[Any]] = {MANIFEST: [manifest.encode()]}
    for member in members:
        contents[f"{member.name}.npy"] = chain([npy_header(member.dtype, str(member.shape))], _blocks(member.parts))
    opened: list[Any] = []  # The archive, and then its members.
    try:
        opened.append(zipfile.ZipFile(file, "w"))
        for name, blocks in contents.items():
            opened.append(_new_member(opened[0], file, name, compress))
            opened[-1].writelines(blocks)
            opened[-1].close()
        opened[0].close()
    except BaseException:  # In a `with`, zipfile's complaint of a member that is still open would hide an interrupt.
        for handle in reversed(opened):
            with suppress(OSError, ValueError):
                handle.close()
        raise


def _new_member(archive: zipfile.ZipFile, file: IO[bytes], name: str, compress: bool) -> IO[bytes]:
    entry = zipfile.ZipInfo(name)
    entry.compress_type = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    padding = -(file.tell() + _LOCAL_HEADER.size + len(name) + 4 + _ZIP64_EXTRA) % _ALIGNMENT
    entry.extra = struct.pack("<HH", 0xD935, padding) + bytes(padding)  # The id that zipalign uses.
    return archive.open(entry, "w", force_zip64=True)


def checked_member(name: str, code: Any, sizes: Any) -> tuple[DType, tuple[int, ...]]:
    """The dtype and the shape that a manifest gives for a member."""
    if not PLAIN_DTYPE.fullmatch(code):
        raise CorruptFileError(f"{name}: expected a plain dtype, found {code!r}")
    return np.dtype(code), tuple(integer(size, "shape") for size in sizes[:64])


def npy_header(dtype: DType, shape: str) -> bytes:
    text = f"{{'descr': '{dtype.str}', 'fortran_order': False, 'shape': {shape}, }}"
    text += " " * (-(len(text) + 11) % _ALIGNMENT) + "\n"
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text.encode()


def _blocks(parts: Sequence[Array | Streamed]) -> Iterator[Any]:
    """The bytes of these arrays in blocks, so that no large array is copied whole."""
    small = bytearray()
    for part in parts:
        is_large = isinstance(part, Streamed) or part.nbytes >= _SMALL
        if not is_large:
            small += np.asarray(part).tobytes()
        if is_large or len(small) >= _SMALL:
            yield small
            small = bytearray()
        if isinstance(part, Streamed):
            yield from part.pieces()
        elif is_large:
            flat = part.reshape(-1) if part.flags.c_contiguous else part.flat
            step = max((_VIEW if part.flags.c_contiguous else _BLOCK) // part.itemsize, 1)
            yield from (flat[start : start + step].view(np.uint8).data for start in range(0, part.size, step))
    yield small


class OpenMember:
    """The data of one member, as `size` values in a row. zipfile compares its checksum as it reads the last byte."""

    def __init__(self, stream: IO[bytes], dtype: DType, size: int, mapped: Array | None) -> None:
        self.dtype = dtype
        self.size = size
        self._stream = stream
        self._mapped = mapped
        self._at = 0  # In bytes.

    def read(self, start: int = 0, count: int | None = None, may_map: bool = True) -> Array:
        """Read `count` values from `start` on; by default all of them."""
        count = self.size if count is None else count
        if may_map and self._mapped is not None:
            return self._mapped[start : start + count]
        values = np.empty(count, self.dtype)
        self.read_into(start, values)
        return values

    def read_into(self, start: int, target: Array) -> None:
        """Fill a contiguous array with the values from `start` on, which must not have been passed."""
        if not target.size:
            return
        first = start * self.dtype.itemsize
        if first < self._at:
            raise CorruptFileError("its arrays are not in the order of their owners")
        while self._at < first:
            self._next(min(first - self._at, _BLOCK))
        data = target.reshape(-1).view(np.uint8).data
        for at in range(0, len(data), _BLOCK):
            data[at : at + _BLOCK] = self._next(min(len(data) - at, _BLOCK))

    def _next(self, count: int) -> bytes:
        self._at += count
        return self._stream.read(count)


class Reader:
    """An archive that is open for reading. Each size that it declares is checked before that much is allocated."""

    def __init__(self, file: IO[bytes], mmap: bool) -> None:
        self._size = os.fstat(file.fileno()).st_size
        _check_is_zip(file.read(8))
        self._archive = _opened_zip(file)
        self._streams: list[IO[bytes]] = []
        self._check_sizes()
        if MANIFEST not in self._archive.NameToInfo:
            is_numpy = any(name.endswith(".npy") for name in self._archive.NameToInfo)
            kind = "someone else's .npz" if is_numpy else "someone else's ZIP archive"
            raise CorruptFileError(
                f"it has no {MANIFEST}, so it is {kind}, or damaged{_OTHER_TOOLS if is_numpy else ''}"
            )
        self.manifest = json.loads(self._archive.read(MANIFEST))
        if not isinstance(self.manifest, dict) or self.manifest.get("format") != FORMAT:
            raise CorruptFileError(f"its {MANIFEST} is not lookback's, so it is someone else's archive")
        if (version := integer(self.manifest["version"], "version", 1)) > VERSION:
            raise CorruptFileError(
                f"it has format version {version}, and this release reads up to {VERSION}; upgrade lookback-rl"
            )
        self._unread = {name: (dtype, shape) for name, dtype, shape in self.manifest["members"]}
        self._mapped = np.asarray(np.memmap(file, np.uint8, "c")) if mmap else None  # Writes stay in memory.

    def open(self, name: str) -> OpenMember:
        """Open a member by name. Each opens only once, so that what a file gives is no larger than the file."""
        dtype, shape = checked_member(name, *self._unread.pop(name))
        entry, header = self._archive.getinfo(f"{name}.npy"), npy_header(dtype, str(shape))
        nbytes = dtype.itemsize * math.prod(shape)
        stream = self._archive.open(entry)
        self._streams.append(stream)
        if len(header) + nbytes != entry.file_size or stream.read(len(header)) != header:
            raise CorruptFileError(f"{name}: expected {dtype} of shape {shape}, found something else")
        mapped = None
        if self._mapped is not None and entry.compress_type == zipfile.ZIP_STORED:
            start = entry.header_offset + _LOCAL_HEADER.size + len(header)
            start += sum(_LOCAL_HEADER.unpack_from(self._mapped.data, entry.header_offset))
            mapped = np.ndarray(math.prod(shape), dtype, self._mapped[start : start + nbytes].data)
        return OpenMember(stream, dtype, math.prod(shape), mapped)

    def check_all(self) -> None:
        """Read every member to its end, at which zipfile compares its checksum."""
        for entry in self._archive.infolist():
            with self._archive.open(entry) as member:
                while member.read(_BLOCK):
                    pass

    def close(self) -> None:
        """Close the members. Left to the garbage collector, that would drop what a signal handler raises meanwhile."""
        for stream in self._streams:
            stream.close()
        self._archive.close()

    def _check_sizes(self) -> None:
        growth = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: _BEST_DEFLATE}
        entries = self._archive.infolist()
        is_possible = all(e.file_size <= e.compress_size * growth.get(e.compress_type, -1) for e in entries)
        if not is_possible or sum(entry.compress_size for entry in entries) > self._size:
            raise CorruptFileError(f"it declares more data than its {self._size:,} bytes can hold")


def _opened_zip(file: IO[bytes]) -> zipfile.ZipFile:
    """Open an archive, in two tries: zipfile can take a signal handler's `OSError` for damage, and leave no trace."""
    try:
        return zipfile.ZipFile(file)
    except zipfile.BadZipFile as error:
        raise_if_from_handler(error)
    return zipfile.ZipFile(file)


def _check_is_zip(start: bytes) -> None:
    if start.startswith(b"PK"):
        return
    if not start:
        raise CorruptFileError("it is empty")
    if start[0] == 0x80 or start[:3] in (b"(dp", b"(lp", b"}q\x00", b"]q\x00"):
        raise CorruptFileError("it is a pickle, which lookback never loads, because that could run code")
    if start.startswith(b"\x93NUMPY"):
        raise CorruptFileError("it is a NumPy .npy file")
    raise CorruptFileError(f"it is not a lookback file{_OTHER_TOOLS}")
