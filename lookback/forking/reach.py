"""What an env's code can reach beside the env's attributes: globals, closures, defaults and class attributes.

State may hide there. A snapshot never restores it, so it is exact only while all of that stays as it was.
"""

from __future__ import annotations

import builtins
import dis
import enum
import sys
import types
from collections.abc import Iterable
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, Generic

from lookback.forking.copies import is_env_class

# The functions and classes of these keep no state that an env's results depend on, but for the random generators below.
_LIBRARIES = frozenset({"gymnasium", "numpy", "ale_py", "mujoco", "cv2", "pygame", "PIL", "matplotlib", "lookback"})
_WITH_GENERATORS = ("random", "numpy", "numpy.random")
_NOT_RUN_AGAIN = ("__init__", "render", "close")  # Methods of an env that no step or reset calls.
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF")
_MADE_AT_RUN_TIME = 1 << 9  # A type's flag. A class statement sets it,
_FLAGS_OF_ORIGIN = 7 << 7  # and neither of the two below it, which compiled types may have.
_LRU_CACHE = type(lru_cache(lambda: None))


class NoPlainForm(Exception):
    """An env has state that a snapshot cannot hold."""


def is_library(module: Any) -> bool:
    package = str(module).partition(".")[0]
    return package in _LIBRARIES or (package in sys.stdlib_module_names and "ctypes" not in package)


def is_users(value: Any) -> bool:
    """Whether this is a class or a function whose code we know nothing of."""
    if isinstance(value, types.FunctionType):
        return not is_library(value.__globals__.get("__name__"))
    return isinstance(value, type) and not is_library(value.__module__)


def is_plain_class(cls: type) -> bool:
    """Whether it and its bases are written in Python, so that all the state of an instance is in its attributes."""
    is_python = all(
        own.__flags__ & _FLAGS_OF_ORIGIN == _MADE_AT_RUN_TIME for own in cls.__mro__[:-1] if own is not Generic
    )
    return is_python and cls.__new__ is object.__new__  # type: ignore[comparison-overlap]


def names_read_by(values: Iterable[Any]) -> set[str]:
    """The attributes and globals that the user's functions among these read for more than a test with `in`."""
    functions = [own for own in values if isinstance(own, types.FunctionType) and is_users(own)]
    return set[str]().union(*[_names_read_in(function.__code__) for function in functions])


def names_read_outside_steps(values: Iterable[Any]) -> set[str]:
    """The names that the env classes among these read in the methods that no step or reset calls."""
    classes = [own for own in values if isinstance(own, type) and is_env_class(own)]
    return names_read_by(vars(cls).get(name) for cls in classes for name in _NOT_RUN_AGAIN)


@lru_cache(maxsize=4096)
def _names_read_in(code: types.CodeType) -> set[str]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    own = {step.argval for step, after in pairwise(steps) if step.opname in _LOADS and after.opname != "CONTAINS_OP"}
    return own.union(*[_names_read_in(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)])


def reach_of(value: Any) -> dict[Any, Any] | None:
    """By name, the values that a class, a function or the like leads to. None if the value is no code."""
    if isinstance(value, type):
        return _reach_of_class(value)
    if isinstance(value, types.FunctionType):
        return _reach_of_function(value)
    if isinstance(value, types.ModuleType):
        _check_module(value.__name__)
        return {}
    if isinstance(value, property):
        return {"get": value.fget, "set": value.fset}
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, **{f"{key}=": own for key, own in value.keywords.items()}}
    if isinstance(value, (staticmethod, classmethod, _LRU_CACHE)):
        return {"wrapped": value.__wrapped__}
    is_bound = not isinstance(getattr(value, "__self__", None), (types.NoneType, types.ModuleType, type))
    is_compiled = callable(value) and not is_bound and not is_plain_class(type(value))
    return {} if is_compiled and is_library(getattr(value, "__module__", None) or type(value).__module__) else None


def _reach_of_class(cls: type) -> dict[Any, Any]:
    if not is_users(cls) or issubclass(cls, enum.Enum):
        return {}
    skipped = ("_abc_impl", *(_NOT_RUN_AGAIN if is_env_class(cls) else ()))
    members = {name: own for name, own in vars(cls).items() if name not in skipped}
    is_kept = {name: not name.startswith("__") or isinstance(own, types.FunctionType) for name, own in members.items()}
    return {name: own for name, own in members.items() if is_kept[name]} | {"__bases__": cls.__bases__}


def _reach_of_function(function: types.FunctionType) -> dict[Any, Any]:
    if not is_users(function) and "<locals>" not in function.__qualname__:
        return {}
    found: dict[Any, Any] = {"__defaults__": (function.__defaults__, function.__kwdefaults__)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[f"({name})"] = cell.cell_contents
        except ValueError:  # It has yet to be assigned.
            continue
    if not is_users(function):
        return found
    for names in _globals_in(function.__code__):
        value, used = function.__globals__.get(names[0], vars(builtins).get(names[0])), 1
        while isinstance(value, types.ModuleType) and names[used:]:
            value, used = getattr(value, names[used], None), used + 1
        found[".".join(names[:used])] = value
    return found | {f".{name}": own for name, own in vars(function).items() if not name.startswith("__")}


@lru_cache(maxsize=4096)
def _globals_in(code: types.CodeType) -> list[list[str]]:
    """Each global that some code names, with the attributes that follow it, as in `np.random.rand`."""
    found: list[list[str]] = []
    is_chain = False
    for step in dis.get_instructions(code):
        if step.opname == "IMPORT_NAME":
            _check_module(step.argval)
        if is_chain and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            found[-1].append(step.argval)
        elif step.opname != "EXTENDED_ARG" and (is_chain := step.opname.endswith("_GLOBAL")):
            found.append([step.argval])
    return found + [own for inner in code.co_consts if isinstance(inner, types.CodeType) for own in _globals_in(inner)]


def _check_module(name: str) -> None:
    """A module that is handed around, or imported within a function, may be used in any way."""
    if name in _WITH_GENERATORS or not is_library(name):
        raise NoPlainForm(f"it uses the module {name}")
