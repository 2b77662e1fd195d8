"""The limit on padding. A read that is very large and mostly padding comes from a wrong index or length."""

from __future__ import annotations

MAX_PADDING_ITEMS = 1_000_000
MAX_PADDING_BYTES = 1 << 30


def check_padding(count: int, item_bytes: int = 0) -> None:
    """Refuse to pad that many items of that size."""
    if count > MAX_PADDING_ITEMS:
        raise ValueError(f"one read may pad at most {MAX_PADDING_ITEMS:,} items, and this one needs {count:,} or more")
    if count * item_bytes > MAX_PADDING_BYTES:
        raise ValueError(f"one read may pad at most 1 GiB, and this one needs {count * item_bytes:,} bytes")
