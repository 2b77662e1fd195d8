"""The progress bar of the commands. It is drawn on stderr, and only if that is a terminal."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm

_FORMAT = "{percentage:3.0f}%|{bar}| {n}/{total} episodes [{elapsed}<{remaining}]"


class Bar:
    """Counts episodes. It appears at the first `show` and, as a context manager, clears itself at the end."""

    def __init__(self) -> None:
        self._is_on = sys.stderr.isatty()
        self._bar: tqdm[NoReturn] | None = None
        self._is_cleared = False

    def show(self, done: int, total: int) -> None:
        if not self._is_on:
            return
        if self._bar is None:
            self._bar = _new_bar(done, total)
        self._bar.update(done - self._bar.n)
        if self._is_cleared:
            self._bar.refresh()
            self._is_cleared = False

    def clear(self) -> None:
        """Make room for a line of output. The next `show` draws the bar again."""
        if self._bar is not None:
            self._bar.clear()
            self._is_cleared = True

    def __enter__(self) -> Bar:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()


def _new_bar(done: int, total: int) -> tqdm[NoReturn]:
    from tqdm import tqdm

    try:
        columns, lines = os.get_terminal_size(sys.stderr.fileno())
    except OSError:
        columns = lines = 0
    # Some terminals, as in containers, give their size as 0 by 0. Left to itself, tqdm draws nothing on those.
    width, height = (columns or 80) - 1, lines or 24
    return tqdm(total=total, initial=done, bar_format=_FORMAT, leave=False, miniters=0, ncols=width, nrows=height)
