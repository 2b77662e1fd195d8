"""How a change takes effect whole, whatever interrupts it.

Every change has two halves. The first does all that can fail, and changes nothing that anyone can see. The second is a
`Write`, which only assigns what the first has worked out.

A write can be repeated: it says `size = 5`, never `size += 1`. That serves twice. A write that an exception interrupts
starts again from the top, and finishes. And a signal handler that finds one in progress finishes it before it reads.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from lookback.processes import fork_safe_lock, locked

T = TypeVar("T")
Write: TypeAlias = Callable[[], None]


class _InProgress(threading.local):
    """The writes that this thread is in the middle of."""

    writes: tuple[Write, ...] = ()


_in_progress = _InProgress()


def commit(*writes: Write) -> None:
    """Make all these writes. A `KeyboardInterrupt` or `MemoryError` on the way is raised once they are finished."""
    outer = _in_progress.writes
    try:
        _in_progress.writes = outer + writes
        for write in writes:
            write()
        _in_progress.writes = outer
    except BaseException:
        _finish(writes, outer)
        raise


def finish_interrupted_writes() -> None:
    """In a signal handler, finish the writes that it has interrupted. Anywhere else there are none."""
    for write in _in_progress.writes:
        write()


def _finish(writes: tuple[Write, ...], outer: tuple[Write, ...]) -> None:
    while True:
        try:
            with np.errstate(all="ignore"):  # If the user has made underflow an error, a cast may have raised it.
                for write in writes:
                    write()
            _in_progress.writes = outer
            return
        except KeyboardInterrupt:
            continue
        except BaseException:
            _in_progress.writes = outer
            raise


class Guard:
    """Lets one call at a time use an object: other threads wait, and a signal handler may read but not write.

    Args:
        owner: What an error calls the object.
        is_shared: Whether threads may share the object. A fork then waits until none of them is using it.
    """

    def __init__(self, owner: str, is_shared: bool) -> None:
        self._owner = owner
        self._is_shared = is_shared
        self.lock: Any = fork_safe_lock() if is_shared else cast(Any, threading.RLock())
        self.is_in_use: Callable[[], bool] = self.lock._is_owned  # By this very thread.

    def __reduce__(self) -> tuple[Any, ...]:
        return Guard, (self._owner, self._is_shared)

    # Each `with` of a lock has its body on the same line. An interrupt that is raised between two lines, as a debugger
    # raises it, would else fall between the body and the release.

    def read(self, function: Callable[..., T], /, *args: Any) -> T:
        """Call a function that reads the object."""
        if self.is_in_use():
            finish_interrupted_writes()
        with self.lock: return function(*args)  # fmt: skip  # noqa: E701

    def write(self, function: Callable[..., T], /, *args: Any) -> T:
        """Call a function that changes the object."""
        if self.is_in_use():
            raise self.refusal()
        with self.lock: return function(*args)  # fmt: skip  # noqa: E701

    def refusal(self) -> RuntimeError:
        return RuntimeError(
            f"{self._owner} cannot be changed in the middle of another call of it, as from a signal handler; "
            "a handler may read and save, or set a flag for the loop"
        )


def hand_over(result: T, owner: object, name: str, value: Any) -> T:
    """Set an attribute and return `result`, or do neither: what is handed out only once must not be lost on the way.

    Every caller up to the user returns the result in the same statement that calls this.
    """
    before = getattr(owner, name)
    try:
        setattr(owner, name, value)
        return result
    except BaseException:
        setattr(owner, name, before)
        raise


def nothing() -> None:
    """The write of a change that turns out to change nothing."""


def all_locked(locks: Iterable[Any], function: Callable[[], T]) -> T:
    """Call a function while holding several locks. All threads take them in the same order, so none blocks for good."""

    for lock in sorted(locks, key=id):
        function = partial(locked, lock, function)
    return function()
