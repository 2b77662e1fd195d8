"""What an env gave for a call, in a form that can be compared bit for bit."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterator, Mapping
from typing import Any
from zlib import crc32

import numpy as np

from lookback.items.values import IMMUTABLE, copy_value

_DOUBLE = struct.Struct("<d")
_PARTS = {"reset": ("observation",), "step": ("observation", "reward", "terminated", "truncated")}


def outcome(env: Any, method: str, result: Any) -> dict[str, Any]:
    """The parts of a result, by name. Infos are left out: they may hold wall-clock times."""
    if method == "observe":
        return {"observation": result}
    if result is None:  # An AEC env answers through its attributes.
        return {name: getattr(env, name) for name in ("agent_selection", "rewards", "terminations", "truncations")}
    return dict(zip(_PARTS[method], result, strict=False))


def checksum(env: Any, method: str, result: Any) -> int:
    """The CRC of a call's outcome. A history takes it at each step, so it is quick for arrays and numbers."""
    found = 0
    for part in result[:4] if method == "step" and result is not None else outcome(env, method, result).values():
        kind = type(part)
        if kind is bool:
            found = crc32(b"1" if part else b"0", found)
        elif kind is float:
            found = crc32(_DOUBLE.pack(part), found)
        elif (kind is np.ndarray or kind is np.float64) and not part.dtype.hasobject:
            found = crc32(part.tobytes(), found)
        else:
            found = crc32(repr(part).encode() if kind is int else digest(part), found)
    return found


def digest(value: Any) -> bytes:
    hasher = hashlib.blake2b(digest_size=16)
    for piece in _pieces(copy_value(value, keep_objects=True)):
        hasher.update(piece)
    return hasher.digest()


def _pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, np.ndarray) and value.dtype.kind != "O":
        yield f"{value.dtype}{value.shape}".encode() + value.tobytes()
    elif isinstance(value, (Mapping, list, tuple, np.ndarray)):
        entries = sorted(value.items(), key=lambda entry: repr(entry[0])) if isinstance(value, Mapping) else value
        yield b"("
        for entry in entries.flat if isinstance(entries, np.ndarray) else entries:
            yield from _pieces(entry)
        yield b")"
    else:
        yield (repr(value) if type(value) in IMMUTABLE else type(value).__name__).encode() + b","
