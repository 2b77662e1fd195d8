"""Interrupting a call before each line of the package that it runs, one line after the other."""

import gc
import sys
from itertools import count, cycle
from pathlib import Path

import lookback
from lookback.commits import commit
from tests.profile import IS_DEEP

PACKAGE = (str(Path(lookback.__file__).parent), "<lookback accessor>")


def is_collecting(frame):
    """Whether the garbage collector runs this, for an object that has nothing to do with the call."""
    while frame is not None and frame.f_code.co_name != "__del__":
        frame = frame.f_back
    return frame is not None


def traced(call, before_line):
    """Make the call, and call `before_line(frame)` before each line of the package."""

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE) or (event == "call" and is_collecting(frame)):
            return None
        if event == "line":
            before_line(frame)
        return trace

    previous, was_collecting = sys.gettrace(), gc.isenabled()
    gc.disable()  # Else the finalizers of earlier subjects would run within some calls, and not within others.
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(previous)
        if was_collecting:
            gc.enable()


def moments(call):
    """When to interrupt, counted in lines run: at each line's first and last turn, and at all turns within a commit.

    The deep profile takes every turn.
    """
    first, last, always, turns = {}, {}, [], count()

    def note(frame):
        line, turn = (frame.f_code, frame.f_lineno), next(turns)
        first.setdefault(line, turn)
        last[line] = turn
        while frame is not None and frame.f_code is not commit.__code__:
            frame = frame.f_back
        if frame is not None or IS_DEEP:
            always.append(turn)

    traced(call, note)
    return sorted({*first.values(), *last.values(), *always})


def interrupt(call, moment, error):
    """Raise the error at that moment of the call, and see that it is what reaches the caller."""
    turns = count()

    def raise_in_time(frame):
        if next(turns) == moment:
            raise error

    try:
        traced(call, raise_in_time)
    except BaseException as found:
        if found is not error:
            raise
        return True
    return False


def interrupted(make, call):
    """For each line that `call` runs: a new subject from `make`, whose call was interrupted there."""
    call(make())  # Fills the caches, so that every run takes the same lines.
    subject = make()
    chosen, hits = moments(lambda: call(subject)), 0
    for moment, error in zip(chosen, cycle([KeyboardInterrupt, MemoryError])):
        subject = make()
        hits += interrupt(lambda subject=subject: call(subject), moment, error())
        yield subject
    assert hits == len(chosen) > 3


def assert_all_or_nothing(make, call, view=lambda subject: subject, go_on=lambda subject: None):
    """Wherever the call is interrupted, the subject is as before it or as after it, and goes on as that would."""

    def seen(subject):
        return view(subject), go_on(subject), view(subject)

    untouched, finished = make(), make()
    call(finished)
    assert view(untouched) != view(finished)
    allowed, found = [seen(untouched), seen(finished)], set()
    for subject in interrupted(make, call):
        found.add(allowed.index(seen(subject)))
    assert 0 in found
