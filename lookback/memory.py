"""Refusing a request that cannot fit in memory, or is mostly padding, before any of it is filled."""

from __future__ import annotations

import mmap
import os
from contextlib import suppress
from pathlib import Path

_ALWAYS_FITS = 1 << 26  # Bytes. Asking the system would take longer than a small request does.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
MAX_PADDING_ITEMS = 1_000_000
MAX_PADDING_BYTES = 1 << 30


def check_memory(nbytes: int, request: str) -> None:
    """Raise a `MemoryError` if `request`, such as "a batch of 256 rows", needs more than this process can have."""
    if nbytes > _ALWAYS_FITS and not (all(nbytes <= limit for limit in _limits()) and _can_reserve(nbytes)):
        raise MemoryError(
            f"{request} needs about {nbytes / 1e9:,.1f} GB, which this process cannot have; ask for less at a time"
        )


def _limits() -> list[int]:
    """The memory of the machine and of the container, as far as the system tells them."""
    limits = []
    with suppress(AttributeError, ValueError):  # Windows has no sysconf, and never promises memory that it lacks.
        limits.append(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE)
    for path in filter(os.path.exists, _CONTAINER_LIMITS):
        with suppress(PermissionError, ValueError):  # With no limit, the file says "max".
            limits.append(int(Path(path).read_text()))
    return limits


def _can_reserve(nbytes: int) -> bool:
    """Whether the limits of this process, such as `ulimit -v`, leave room. No page is touched."""
    try:
        mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY).close()
    except (OSError, OverflowError):
        return False
    return True


def check_padding(count: int, item_bytes: int = 0) -> None:
    """Refuse to pad that many items of that size."""
    if count > MAX_PADDING_ITEMS:
        raise ValueError(f"one read may pad at most {MAX_PADDING_ITEMS:,} items, and this one needs {count:,} or more")
    if count * item_bytes > MAX_PADDING_BYTES:
        raise ValueError(f"one read may pad at most 1 GiB, and this one needs {count * item_bytes:,} bytes")
