"""The signals that stop a command: Ctrl-C, a scheduler's SIGTERM and a terminal's SIGHUP all count the same."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Stopped(KeyboardInterrupt):
    """A command was told to stop. `status` is the exit status that shells expect after that signal."""

    def __init__(self, number: int) -> None:
        self.status = 128 + number


def stop(number: int, frame: Any) -> NoReturn:
    raise Stopped(number)


@contextmanager
def on_stop(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Call `handler` for each of the stop signals. A signal that is ignored, as under `nohup`, stays ignored."""
    is_main = threading.current_thread() is threading.main_thread()  # No other thread gets signals.
    numbers = [number for number in _SIGNALS if is_main and signal.getsignal(number) is not signal.SIG_IGN]
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, own in previous.items():
            signal.signal(number, own)
