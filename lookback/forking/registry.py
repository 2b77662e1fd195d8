"""`register_fork`: what users have taught us about their own simulators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from lookback.arguments import shown

T = TypeVar("T")


class Registration(NamedTuple):
    """The arguments of `register_fork`."""

    function: Callable[[Any], Any] | None
    get_state: Callable[[Any], Any] | None
    set_state: Callable[[Any, Any], object] | None


_REGISTERED: dict[type, Registration] = {}


def register_fork(
    cls: type[T],
    function: Callable[[T], T] | None = None,
    *,
    get_state: Callable[[T], Any] | None = None,
    set_state: Callable[[T, Any], object] | None = None,
) -> None:
    """Teach lookback to copy, or to save and restore, instances of `cls` and its subclasses within an env.

    A second call for a class adds to the first. Call it before `record`, and again in a process that resumes.

    Args:
        function: Gives an independent copy of an instance, for `fork`.
        get_state, set_state: `get_state(obj)` gives plain data, and `set_state(obj, state)` puts that into an object
            that was made in the same way. A recording then holds this state in place of the env's history.
    """
    given = Registration(function, get_state, set_state)
    if not isinstance(cls, type) or not any(given) or not all(own is None or callable(own) for own in given):
        raise TypeError(
            "expected a class and a function that copies its instances, or get_state and set_state; "
            f"found {shown(cls)} and {', '.join(map(shown, given))}"
        )
    if (get_state is None) != (set_state is None):
        raise TypeError("expected both get_state and set_state, or neither; found only one")
    before = _REGISTERED.get(cls, given)
    _REGISTERED[cls] = Registration(function or before.function, *(given if get_state else before)[1:])


def registration_of(cls: type) -> Registration | None:
    return next((_REGISTERED[base] for base in cls.__mro__ if base in _REGISTERED), None) if _REGISTERED else None
