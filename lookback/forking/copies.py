"""Copying an env exactly, or refusing to.

`copy.deepcopy` trusts whatever a class says of itself, shares closures, and detaches array views from their bases: each
gives a copy that runs, and is wrong. A pickler sees every object on the way, so each of those can be put right here.
"""

from __future__ import annotations

import enum
import io
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from inspect import signature
from typing import Any, TypeVar, cast

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import EzPickle
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from lookback.arguments import shown
from lookback.errors import ForkError
from lookback.forking import mujoco
from lookback.forking.layers import layers_of
from lookback.forking.memory import Memory
from lookback.forking.registry import registration_of
from lookback.forking.spaces import follow_cached_spaces
from lookback.items.values import IMMUTABLE
from lookback.signals import raise_if_from_handler

T = TypeVar("T")

_SHARED = (type, types.ModuleType, types.CodeType, property, enum.Enum, EnvSpec, np.ufunc)
_OPAQUE_NAMES = ("MujocoRenderer", "LoggedALE")
_LOSSY_PACKAGES = ("ale_py", "Box2D", "pymunk", "pybullet")  # If their objects pickle at all, they leave state behind.


class ForksItself:
    """The base of recorders, which make their own forks and can pause while a fork is checked."""

    def _forked(self: T) -> T:
        raise NotImplementedError

    def _pause(self) -> bool:
        """Pass calls on without recording them, until `_resume`. False if the env must be reset before a step."""
        raise NotImplementedError

    def _resume(self) -> None:
        raise NotImplementedError


def paused(recorders: list[ForksItself], function: Callable[[bool], None]) -> None:
    """Call `function(can_step)` while the recorders record nothing."""
    try:
        function(all([recorder._pause() for recorder in recorders]))  # noqa: C419
    finally:
        for recorder in recorders:
            recorder._resume()


def fork(env: T) -> T:
    """An exact, independent copy of an env with its wrappers and random state, or a `ForkError` that says why not.

    >>> env = gymnasium.make("CartPole-v1")
    >>> _ = env.reset(seed=0)
    >>> bool((fork(env).step(1)[0] == env.step(1)[0]).all())
    True
    """
    return _copied(env, fresh=False)


def rebuilt(env: T) -> T:
    """Like `fork`, but what cannot be copied is made anew from its constructor's arguments."""
    return _copied(env, fresh=True)


def grafted(env: T, pairs: list[tuple[Any, Any]]) -> T:
    """Like `fork`, but with the second env of each pair in place of the first. A wrapper may hold parts of that too."""
    parts = [
        (value, vars(new)[name])
        for old, new in pairs
        for name, value in vars(old).items()
        if name in vars(new) and type(value) not in IMMUTABLE and not isinstance(value, tuple)
    ]
    return _copied(env, False, [*parts, *pairs])


def _copied(env: T, fresh: bool, given: Sequence[tuple[Any, Any]] = ()) -> T:
    stream = io.BytesIO()
    copier = _Copier(stream, fresh, given)
    try:
        copier.dump(env)
        for index in copier.views:
            copier.made[index] = _followed(copier.made[index], copier.memory, env)
        copier.memory.check(lambda: [value for _, value in copier.memo.copy().values()])
        stream.seek(0)
        result: T = _Builder(stream, copier.made).load()
        if not fresh and "pettingzoo" in sys.modules:
            follow_cached_spaces(env, result, set(copier.memo.copy()))
        return result
    except ForkError:
        raise
    except Exception as error:
        raise_if_from_handler(error)
        name = type(getattr(env, "unwrapped", env)).__name__
        raise ForkError(
            f"{name} cannot be copied exactly ({error}); record it with keep_history=True, or call register_fork"
        ) from error


def _followed(view: Any, memory: Memory, env: Any) -> Any:
    """`memory.followed`, whose refusal names the attribute that holds the view."""
    try:
        return memory.followed(view)
    except TypeError as error:
        for layer in layers_of(env):
            for name, value in attributes_of(layer).items():
                entries = value.values() if isinstance(value, dict) else value if type(value) in (list, tuple) else ()
                if value is view or any(entry is view for entry in entries):
                    raise TypeError(f"{error}, in {type(layer).__name__}.{name}; look it up at each use") from None
        raise


class _Copier(pickle.Pickler):
    """Pickles an env for a fork. Objects that are shared, or copied on the spot, bypass the stream in `made`."""

    def __init__(self, stream: io.BytesIO, fresh: bool, given: Sequence[tuple[Any, Any]]) -> None:
        super().__init__(stream, 4)
        self.made: list[Any] = []
        self.memory = Memory()
        self._fresh = fresh
        self.views: list[int] = []  # Places in `made` of what may be a view of a model or data that is yet to be met.
        self._given = {id(old): new for old, new in given}
        for old, new in given:
            self.memory.pair(old, new)

    def persistent_id(self, value: Any) -> Any:
        """Put the given replacement in place of a value. `reducer_override` cannot, for it sees no lists or dicts."""
        if id(value) not in self._given:
            return None
        self.made.append(self._given[id(value)])
        return len(self.made) - 1

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if value is _made:
            return NotImplemented
        if (registration := registration_of(kind)) is not None:
            if registration.function is not None:
                return self._as(_registered_copy(registration.function, value))
            if not self._fresh:
                raise TypeError(f"{kind.__name__} is registered with no function that copies it")
        if isinstance(value, _SHARED):
            return self._as(value)
        if isinstance(value, gymnasium.Space) and vars(value).get("_np_random", ...) is None:
            value._np_random = np.random.default_rng()  # Else each side would make its own on first use.
        if mujoco.may_be_view(value):
            self.views.append(len(self.made))
            return self._as(value)
        if kind is np.ndarray and value.dtype.kind != "O":
            return self._as(self.memory.array(value))
        if kind in (types.FunctionType, types.CellType, weakref.ref):
            return self._reference(value)
        if mujoco.is_whole(value):
            return self._as(self.memory.simulations.copied(value))
        if isinstance(value, ForksItself):
            return self._as(value._forked())
        if hasattr(kind, "__deepcopy__") and kind.__module__.partition(".")[0] not in ("numpy", *_LOSSY_PACKAGES):
            return self._as(self.memory.deep(value))
        if isinstance(value, EzPickle) or is_env(value) or kind.__name__ == "MujocoRenderer":
            return self._env(value)
        if kind.__module__.partition(".")[0] in _LOSSY_PACKAGES and not hasattr(kind, "__members__"):
            raise TypeError(f"{kind.__module__}.{kind.__name__} has state that a copy cannot reach")
        return NotImplemented

    def _as(self, result: Any) -> Any:
        self.made.append(result)
        return _made, (len(self.made) - 1,)

    def _reference(self, value: Any) -> Any:
        """Reduce a function, cell or weak reference, so that a lambda over the env closes over the copy."""
        if isinstance(value, weakref.ref):
            return self._as(value) if value() is None else (weakref.ref, (value(),))
        if isinstance(value, types.CellType):
            try:
                return types.CellType, (), [value.cell_contents], None, None, _fill_cell
            except ValueError:
                return types.CellType, ()
        if "<" not in value.__qualname__ or not (value.__closure__ or value.__defaults__ or value.__kwdefaults__):
            return self._as(value)
        defaults = value.__defaults__, value.__kwdefaults__
        return _function, (_Kept(value), value.__closure__), defaults, None, None, _set_defaults

    def _env(self, env: Any) -> Any:
        """Reduce an env to its attributes, whatever it says to pickle."""
        if isinstance(env, AsyncVectorEnv):
            if not self._fresh:
                raise TypeError("its envs live in other processes")
            options = {name: getattr(env, name) for name in signature(AsyncVectorEnv).parameters if hasattr(env, name)}
            return self._as(type(env)(**options))
        if getattr(type(env), "np_random", None) in (gymnasium.Env.np_random, VectorEnv.np_random):
            _ = env.np_random  # It is made on first use, so else each side would make its own.
        if self._fresh and isinstance(env, EzPickle):
            self.memory.simulations.has_others |= any(map(mujoco.is_whole, vars(env).values()))
            extra = {"_np_random": env.np_random, "spec": env.spec} if isinstance(env, gymnasium.Env) else {}
            return _blank, (type(env),), (cast(Any, env).__getstate__(), extra), None, None, _construct
        of_class = {name: getattr(type(env), name, None) for name in ("observation_space", "action_space")}
        state: dict[str, Any] = {name: space for name, space in of_class.items() if isinstance(space, gymnasium.Space)}
        state |= attributes_of(env)
        if "env_fns" in state:
            state["env_fns"] = _Kept(state["env_fns"])
        if type(env).__module__.startswith("gymnasium.envs"):  # These open their windows again when they need them.
            state.update({name: None for name, value in state.items() if is_picture(value)})
            state.update({"_viewers": {}, "viewer": None} if "_viewers" in state else {})
        return _blank, (type(env),), state, None, None, set_attributes


class _Builder(pickle.Unpickler):
    """Unpickles what `_Copier` wrote, and takes the objects that bypassed the stream from `made`."""

    def __init__(self, stream: io.BytesIO, made: list[Any]) -> None:
        super().__init__(stream)
        self._made = made

    def persistent_load(self, index: int) -> Any:
        return self._made[index]

    def find_class(self, module: str, name: str) -> Any:
        return self._made.__getitem__ if (module, name) == (__name__, "_made") else super().find_class(module, name)


class _Kept:
    """Stands for a value that the copy shares."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.value


def _made(index: int) -> Any:
    """A placeholder for an entry of `made`. Only its name is used: `_Builder` puts a look-up in its place."""


def _registered_copy(function: Callable[[Any], Any], value: Any) -> Any:
    result = function(value)
    if result is value or result is None:
        raise ForkError(
            f"the function registered for {type(value).__name__} must return a new copy, found {shown(result)}"
        )
    return result


def is_env(value: Any) -> bool:
    return is_env_class(type(value))


def is_env_class(cls: type) -> bool:
    zoo = sys.modules.get("pettingzoo")
    return issubclass(cls, (gymnasium.Env, VectorEnv, *((zoo.AECEnv, zoo.ParallelEnv) if zoo else ())))


def is_opaque(value: Any) -> bool:
    """Whether this belongs to a simulator or to the drawing of pictures."""
    packages = {cls.__module__.partition(".")[0] for cls in type(value).__mro__}
    return not packages.isdisjoint((*_LOSSY_PACKAGES, "mujoco", "pygame")) or type(value).__name__ in _OPAQUE_NAMES


def is_picture(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return type(first).__module__.startswith("pygame") or type(first).__name__ == "Clock"


def _blank(cls: type[T]) -> T:
    return object.__new__(cls)


def attributes_of(value: Any) -> dict[str, Any]:
    """An object's attributes, from its dict and from its slots."""
    classes = [cls for cls in type(value).__mro__ if "__slots__" in vars(cls)]
    slots = [name for cls in classes for name, own in vars(cls).items() if isinstance(own, types.MemberDescriptorType)]
    return {**getattr(value, "__dict__", {}), **{name: getattr(value, name) for name in slots if hasattr(value, name)}}


def set_attributes(value: Any, state: dict[str, Any]) -> None:
    for name, attribute in state.items():
        if isinstance(getattr(type(value), name, None), types.MemberDescriptorType):
            object.__setattr__(value, name, attribute)
        else:
            vars(value)[name] = attribute


def _construct(env: Any, state: tuple[Any, dict[str, Any]]) -> None:
    env.__setstate__(state[0])
    vars(env).update(state[1])


def _fill_cell(cell: types.CellType, contents: list[Any]) -> None:
    cell.cell_contents = contents[0]


def _function(like: types.FunctionType, cells: tuple[types.CellType, ...] | None) -> types.FunctionType:
    function = types.FunctionType(like.__code__, like.__globals__, like.__name__, None, cells)
    function.__qualname__ = like.__qualname__
    vars(function).update(vars(like))
    return function


def _set_defaults(function: types.FunctionType, defaults: tuple[Any, Any]) -> None:
    function.__defaults__, function.__kwdefaults__ = defaults
