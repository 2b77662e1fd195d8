"""A progress bar on the last line of a terminal, and nothing anywhere else."""

from __future__ import annotations

import sys
import time

_WIDTH = 30


class Bar:
    """As a context manager, it clears itself at the end."""

    def __init__(self) -> None:
        self._is_on = sys.stderr.isatty()
        self._due = 0.0
        self._is_drawn = False

    def show(self, done: int, total: int) -> None:
        if self._is_on and (not self._is_drawn or time.monotonic() >= self._due):
            self._due = time.monotonic() + 0.1
            self._is_drawn = True
            bar = "#" * (_WIDTH * done // max(total, 1))
            print(f"\r[{bar:<{_WIDTH}}] {done}/{total} episodes", end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._is_drawn:
            self._is_drawn = False
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def __enter__(self) -> Bar:
        return self

    def __exit__(self, *error: object) -> None:
        self.clear()
