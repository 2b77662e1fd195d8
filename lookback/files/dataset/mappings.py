"""Reading a growing file as an array, with no descriptor kept open.

Up to Python 3.12, each `mmap` object holds a descriptor, so a few hundred leaves would use up all that a process has.
This module therefore asks the C library itself. A process maps each file once, with room to grow, for all its readers.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import weakref
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from lookback.items.values import Array
from lookback.processes import fork_safe_lock, locked

_LEAST_ROOM = 1 << 16
_BYTES_BETWEEN_RELEASES = 1 << 25
_HEAD_BYTES = 128  # These have the number of rows that a `.npy` file states.


class _CallOnRelease(partial[Any]):
    """Calls its C function once nothing refers to it. A finalizer that ran Python code could swallow a Ctrl-C."""

    __del__ = partial.__call__


class _Mapping:
    """The first `size` bytes of a file, mapped read-only. They may reach past its end, where nothing may be read."""

    def __init__(self, descriptor: int, size: int) -> None:
        library = _c_library()
        self.size = size
        self.address = library.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if self.address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._unmap = _CallOnRelease(library.munmap, self.address, size)

    def follows(self, descriptor: int) -> bool:
        """Whether it shows what the file has now. In a container, the first write swaps a file for a copy."""
        head = os.read(descriptor, _HEAD_BYTES)
        return ctypes.string_at(self.address, len(head)) == head


_BY_FILE: dict[tuple[int, int], weakref.ref[_Mapping]] = {}  # A `WeakValueDictionary` has callbacks in Python.
_BY_FILE_LOCK = fork_safe_lock()
_written = 0


def mapped_bytes(path: str, size: int) -> Array:
    """The first bytes of a file, which must have them, as a read-only array."""
    with open(path, "rb", buffering=0) as file:
        if sys.platform == "win32":  # It has handles to spare, and cannot map past a file's end.
            return np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ), np.uint8)
        mapping = locked(_BY_FILE_LOCK, _mapping_of, file.fileno(), size)
    interface = {"version": 3, "data": (mapping.address, True), "shape": (size,), "typestr": "|u1"}
    return np.asarray(SimpleNamespace(__array_interface__=interface, mapping=mapping))


def note_written(nbytes: int) -> None:
    """Now and then, have the system take the pages of all mappings out of this process. They stay in its cache.

    A long copy or recording reads each page once, and would else seem to hold them all.
    """
    global _written
    _written += nbytes
    if _written >= _BYTES_BETWEEN_RELEASES and sys.platform != "win32":
        _written = 0
        for reference in _BY_FILE.copy().values():
            if (mapping := reference()) is not None:
                _c_library().madvise(mapping.address, mapping.size, mmap.MADV_DONTNEED)


def _mapping_of(descriptor: int, size: int) -> _Mapping:
    status = os.fstat(descriptor)
    key = status.st_dev, status.st_ino
    reference = _BY_FILE.get(key)
    mapping = None if reference is None else reference()
    if mapping is None or mapping.size < size or not mapping.follows(descriptor):
        mapping = _Mapping(descriptor, size + size // 4 + _LEAST_ROOM)
        _BY_FILE[key] = weakref.ref(mapping, partial(_BY_FILE.pop, key))
    return mapping


@cache
def _c_library() -> Any:
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    library.mmap.restype = ctypes.c_void_p
    library.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    library.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return library
