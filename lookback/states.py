"""`Stateful`: the `get_state`, `set_state`, `from_state`, pickle and copy of every object that has a state."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from inspect import ismemberdescriptor
from typing import Any, TypeVar

from lookback.arguments import shown
from lookback.commits import commit

T = TypeVar("T", bound="Stateful")


class Stateful:
    """An object with a state. A subclass writes `_state`, `_restore` and `_fork`, and lists its `__slots__`.

    With `copy=False` a state holds the object's own spaces and views of its arrays, and `_restore` keeps what it is
    given. Files and pickles use that to move data without a second copy.
    """

    __slots__ = ()

    def _state(self, copy: bool) -> dict[str, Any]:
        raise NotImplementedError

    def _restore(self, state: Mapping[str, Any], copy: bool) -> None:
        raise NotImplementedError

    def _inspect(self, state: Mapping[str, Any]) -> None:
        """Raise what `_restore` would, in little memory. The object is thrown away."""
        self._restore(state, False)

    @classmethod
    def _from_rllib(cls, state: Mapping[str, Any]) -> Stateful | None:
        """The object of a state in RLlib's form; None if it is in no such form."""
        return None

    def _check_state(self) -> None:
        """Raise what `_restore` would. Users can assign to public attributes, so a save asks this first."""

    def _fork(self: T, share: bool) -> T:
        """An equal, less the attributes of a user's subclass. With `share`, it may share arrays until they change."""
        raise NotImplementedError

    def get_state(self) -> dict[str, Any]:
        """Everything that `from_state` needs, as builtins and arrays that share nothing with this object."""
        return self._state(True)

    @classmethod
    def from_state(cls: type[T], state: Mapping[str, Any]) -> T:
        """An equal of the object that gave `state`. That may be a buffer or an episode of RLlib's own."""
        if isinstance(state, Mapping) and (converted := cls._from_rllib(state)) is not None:
            result = cls.__new__(cls)
            result._become(converted)
            return result
        return restored(cls, state, True)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Become an equal of the object that gave `state`. A bad state changes nothing."""
        self._become(self.from_state(state))

    def _become(self, other: Stateful) -> None:
        """Take the place of an object that nobody else holds."""
        ours = [cls for cls in type(self).__mro__ if cls.__module__.startswith("lookback.")]
        names = [name for cls in ours for name in vars(cls).get("__slots__", ())]
        commit(partial(self._set_attributes, {name: getattr(other, name) for name in names}))

    def _set_attributes(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def _state_to_save(self) -> dict[str, Any]:
        """A state that `restored` will take, with views of the object's arrays."""
        self._check_state()
        return self._state(False)

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = self._pickled_attributes()
        return restored, (type(self), self._state(False), False), (None, attributes) if attributes else None

    def __copy__(self: T) -> T:
        result = self._fork(share=True)
        result._set_attributes(self._own_attributes())
        return result

    def __deepcopy__(self: T, memo: dict[int, Any]) -> T:
        return self._fork_with_attributes(memo, share=False)  # It must not keep the arrays of a whole file alive.

    def _fork_with_attributes(self: T, memo: dict[int, Any] | None = None, share: bool = True) -> T:
        result = self._fork(share)
        if attributes := self._own_attributes():
            memo = {} if memo is None else memo
            memo[id(self)] = result
            result._set_attributes(deepcopy(attributes, memo))
        return result

    def _own_attributes(self) -> dict[str, Any]:
        """The attributes that a user's subclass has added."""
        if type(self).__module__.startswith("lookback."):
            return {}
        theirs = [cls for cls in type(self).__mro__ if not cls.__module__.startswith("lookback.")]
        slots = [name for cls in theirs for name, member in vars(cls).items() if ismemberdescriptor(member)]
        return {**getattr(self, "__dict__", {}), **{name: getattr(self, name) for name in slots if hasattr(self, name)}}

    def _pickled_attributes(self) -> dict[str, Any]:
        return self._own_attributes()


def restored(cls: type[T], state: Mapping[str, Any], copy: bool) -> T:
    """The object of a state. Pickles name this function, so it stays where it is."""
    if not isinstance(state, (dict, Mapping)):
        raise TypeError(f"expected the state of a {cls.__name__}, a dict; found {shown(state)}")
    result = cls.__new__(cls)
    try:
        result._restore(state, copy)
    except (KeyError, IndexError, AttributeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"expected the state of a {cls.__name__}, but {problem}") from error
    return result
