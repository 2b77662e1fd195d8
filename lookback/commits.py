"""The one point at which a change takes effect.

Every change has two halves. A `prepare_...` function does all that can fail, changes nothing that anyone can see, and
returns a `Write`. `commit` then makes the writes of all the objects that take part.

Making a `Write` twice is the same as making it once: it says `size = 5`, never `size += 1`. So a commit that is
interrupted starts again from the top, and finishes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

T = TypeVar("T")
Write: TypeAlias = Callable[[], None]


def commit(*writes: Write) -> None:
    """Make all these writes. A `KeyboardInterrupt` or `MemoryError` on the way is raised once they are finished."""
    try:
        for write in writes:
            write()
    except BaseException:
        _finish(writes)
        raise


def _finish(writes: tuple[Write, ...]) -> None:
    while True:
        try:
            with np.errstate(all="ignore"):  # If the user has made underflow an error, a cast may have raised it.
                return in_turn(writes)
        except KeyboardInterrupt:
            continue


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


def assigning(owner: object, /, **values: Any) -> Write:
    """The write that sets these attributes."""
    return partial(_assign, owner, values)


def _assign(owner: object, values: dict[str, Any]) -> None:
    for name, value in values.items():
        setattr(owner, name, value)


def ending_with(entries: list[Any], start: int, more: list[Any]) -> Write:
    """The write that puts `more` in place of all entries from `start` on: an append that can be repeated."""
    return partial(entries.__setitem__, slice(start, None), more)


def together(writes: Iterable[Write]) -> Write:
    """Several writes as one."""
    return partial(in_turn, tuple(writes))


def in_turn(writes: Iterable[Write]) -> None:
    for write in writes:
        write()


def nothing() -> None:
    """The write of a change that turns out to change nothing."""


# Each `with` below has its body on the same line. An interrupt that is raised between two lines, as a debugger raises
# it, would else fall between the body and the release.


def locked(lock: Any, function: Callable[..., T], /, *args: Any) -> T:
    """Call a function while holding a lock."""
    with lock: return function(*args)  # fmt: skip  # noqa: E701


def all_locked(locks: Iterable[Any], function: Callable[[], T]) -> T:
    """Call a function while holding several locks. All threads take them in the same order, so none blocks for good."""

    def call(stack: ExitStack) -> T:
        for lock in sorted(locks, key=id):
            stack.enter_context(lock)
        return function()

    with ExitStack() as stack: return call(stack)  # fmt: skip  # noqa: E701
