"""Saves that run in threads of their own: what each holds on to, their order, and their errors."""

from __future__ import annotations

import atexit
import copy
import os
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from types import FrameType
from typing import Any

from lookback.files import kinds
from lookback.items.values import from_tensor
from lookback.replay.buffer import ReplayBuffer
from lookback.replay.frozen import FrozenRows
from lookback.text import printable

_PATIENCE = 0.01  # Seconds between the spills of a save that waits for an earlier one.

_unsettled: list[Saving] = []  # Those that are running, or whose error nobody has seen; the oldest first.


class Saving(Future[None]):
    """The future of one save. It notes when someone has asked how the save ended."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path
        self.error: BaseException | None = None
        self.thread: threading.Thread | None = None
        self.set_running_or_notify_cancel()  # So it cannot be cancelled.

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.settle()
        return error

    def settle(self) -> None:
        with suppress(ValueError):
            _unsettled.remove(self)

    def is_writing(self) -> bool:
        return self.thread is not None and self.thread.is_alive() and not self.done()


def start(path: str, value: Any, write: Callable[[str, Any], None], refuse: Callable[[], object]) -> Saving:
    """Have a thread write the value, as it is now. The caller holds the locks of the replay buffers in it.

    Args:
        refuse: Called if a part of the value has no plain form.
    """
    saving = Saving(os.path.realpath(path))  # The working directory may change meanwhile.
    buffers: list[FrozenRows] = []

    def frozen(replay: ReplayBuffer) -> kinds.Deferred:
        buffers.append(FrozenRows(lambda: tempfile.TemporaryFile(dir=os.path.dirname(saving.path))))  # noqa: SIM115
        return kinds.Deferred(replay._frozen(buffers[-1]))

    held = [_detached(value, frozen, refuse)]  # The thread takes it out, so that it is freed once it is written.
    earlier = _writing_to(saving.path)

    def run() -> None:
        try:
            while any(own.is_writing() for own in earlier):
                for rows in buffers:
                    rows.spill()
                threading.Event().wait(_PATIENCE)
            write(saving.path, held.pop())
        except BaseException as error:
            saving.error = error
        while buffers:
            with suppress(OSError):
                buffers.pop().close()
        if saving.error is None:
            saving.settle()
            saving.set_result(None)
        else:
            saving.set_exception(saving.error)

    saving.thread = threading.Thread(target=run, name="lookback save", daemon=False)  # An exit waits for it.
    _unsettled.append(saving)
    saving.thread.start()
    return saving


def warning_at_caller(callee: FrameType) -> Callable[[str], None]:
    """A function that warns at the line that called this frame. A thread's own stack has no line of the user's."""
    frame = callee.f_back or callee  # A callback of `atexit` has no caller.
    filename, line, module = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", "<string>")
    registry = frame.f_globals.setdefault("__warningregistry__", {})  # So each line warns once, as with `warn`.
    return lambda message: warnings.warn_explicit(printable(message), UserWarning, filename, line, module, registry)


def finished(path: str) -> Saving:
    """The future of a save that has already succeeded."""
    saving = Saving(path)
    saving.set_result(None)
    return saving


def wait_for(path: str) -> None:
    """Wait until every save to this path has ended."""
    for saving in _writing_to(os.path.realpath(path)):
        if saving.thread is not None and saving.thread is not threading.current_thread():
            saving.thread.join()


def has_unseen_error() -> bool:
    return any(saving.done() and saving.error is not None for saving in _unsettled[:])


def raise_unseen_error() -> None:
    """Raise the error of the oldest save that failed with nobody looking."""
    for saving in _unsettled[:]:
        if saving.done():
            saving.result()


def _writing_to(path: str) -> list[Saving]:
    return [saving for saving in _unsettled[:] if saving.path == path and saving.is_writing()]


def _detached(value: Any, frozen: Callable[[ReplayBuffer], Any], refuse: Callable[[], object]) -> Any:
    """A copy of the value that saves as the value does now, whatever is changed later."""

    def detached(part: Any) -> Any:
        kind = kinds.kind_of(type(part))
        if isinstance(part, ReplayBuffer):
            return frozen(part)
        if kind == "dict":
            return {key: detached(entry) for key, entry in part.items()}
        if kinds.is_container(part, kind):
            return kinds.with_entries(part, kind, list(map(detached, kinds.entries_of(part))))
        if kind == "array":
            return part.copy()
        if kind is not None:
            return copy.deepcopy(part) if kind in ("generator", "space", *kinds.CLASSES) else part
        if (array := from_tensor(part)) is not None:
            return array.copy()
        refuse()
        return part

    return detached(value)


@atexit.register
def _print_unseen_errors() -> None:
    for saving in _unsettled:
        if saving.error is not None:
            print(printable(f"lookback could not save {saving.path}: {saving.error}"), file=sys.stderr)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unsettled.clear)  # A child has none of the threads.
