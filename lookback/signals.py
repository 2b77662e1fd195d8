"""Telling what a signal handler raised from a failure of the code that it interrupted.

Python runs a handler between any two lines, so its exception can turn up in any `except` clause. Code that turns
errors into its own asks here first. Else a timeout would be reported as a damaged file.
"""

from __future__ import annotations

import sys
from itertools import pairwise
from traceback import walk_stack, walk_tb
from types import FrameType


def raise_if_from_handler(error: BaseException) -> None:
    """If a signal handler raised this error, or one that it took the place of, raise that as it is."""
    cause: BaseException | None = error
    seen = set()  # Causes can be set by hand, and so can form a loop.
    while cause is not None and id(cause) not in seen and (cause is error or not _is_callers_own(cause)):
        seen.add(id(cause))
        if _is_from_handler(cause):
            raise cause from None
        # Up to Python 3.11, a codec wraps an error in another that has a cause but no context.
        cause = cause.__cause__ if cause.__context__ is None else cause.__context__


def is_interrupt(error: BaseException) -> bool:
    """Whether this came from outside the code that was running, so that the same call might well succeed."""
    return not isinstance(error, Exception) or isinstance(error, MemoryError) or _is_from_handler(error)


def _is_callers_own(error: BaseException) -> bool:
    """Whether code that is still running has caught this error. It was then raised before that code's call."""
    catcher = None if error.__traceback__ is None else error.__traceback__.tb_frame
    return any(frame is catcher for frame, _ in walk_stack(sys._getframe()))


def _is_from_handler(error: BaseException) -> bool:
    """Whether a signal handler raised this error.

    A handler is called with the frame that it interrupts. A timeout of the system's own would have an errno.
    """
    if isinstance(error, TimeoutError) and error.errno is None:
        return True
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    return any(_has_argument(inner, outer) for outer, inner in pairwise(frames))


def _has_argument(frame: FrameType, wanted: FrameType) -> bool:
    values = list(frame.f_locals.values())
    values += [entry for value in values if type(value) is tuple for entry in value]  # As in `*args`.
    return any(value is wanted for value in values)
