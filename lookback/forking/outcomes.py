"""What an env gave for a call, in a form that can be compared bit for bit."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lookback.items.values import IMMUTABLE, copy_value

_PARTS = {"reset": ("observation",), "step": ("observation", "reward", "terminated", "truncated")}


def outcome(env: Any, method: str, result: Any) -> dict[str, Any]:
    """The parts of a result, by name. Infos are left out: they may hold wall-clock times."""
    if method == "observe":
        return {"observation": result}
    if result is None:  # An AEC env answers through its attributes.
        return {name: getattr(env, name) for name in ("agent_selection", "rewards", "terminations", "truncations")}
    return dict(zip(_PARTS[method], result, strict=False))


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
