"""The kinds of object that a snapshot can hold: how each is taken apart, made, and filled again."""

from __future__ import annotations

import copy
import decimal
import logging
import pathlib
import re
import threading
import types
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium.envs.registration import EnvSpec

from lookback.errors import ForkError
from lookback.files.kinds import plain
from lookback.forking import mujoco
from lookback.forking.ale import LoggedALE
from lookback.forking.copies import attributes_of, set_attributes
from lookback.forking.generators import GENERATORS, saved_form, set_state
from lookback.forking.reach import NoPlainForm, is_plain_class, reach_of
from lookback.forking.registry import registration_of
from lookback.items.generators import has_plain_state, restored_generator, state_of_generator
from lookback.items.values import IMMUTABLE, Array, equal

CONTAINERS = (list, deque, dict, OrderedDict, Counter, defaultdict, types.SimpleNamespace)
_STATELESS = (
    *(EnvSpec, logging.Logger, pathlib.PurePath, re.Pattern, range, slice, decimal.Decimal, types.EllipsisType),
    *(type(threading.Lock()), type(threading.RLock()), types.MemberDescriptorType, types.GetSetDescriptorType),
    *(types.NotImplementedType, type(vars(NamedTuple("Pair", [("first", int)]))["first"])),
)


class Node(NamedTuple):
    """One object, taken apart.

    Attributes:
        kind: "fixed" and "code" have no state, so a resumed env keeps its own object. Those in `CAN_BE_MADE` can be
            made from a snapshot. Any other goes into an object that the env was made with.
        data: Plain data.
        parts: The values that it holds, by key.
        beside: Any that are needed to make it.
    """

    kind: str
    data: Any = None
    parts: Mapping[Any, Any] = types.MappingProxyType({})
    beside: Any = None


CAN_BE_MADE = ("object", "dict", "list", "array", "view", "generator", "method")


def node_of(value: Any) -> Node:
    """The node of an object. Its `data` may share memory with the object."""
    cls = type(value)
    if (registration := registration_of(cls)) is not None:
        if registration.get_state is None:
            raise NoPlainForm(f"{cls.__name__} is registered with no get_state")
        return Node("registered")  # `get_state` is only called for a snapshot.
    if cls is np.ndarray:
        return _node_of_array(value)
    if cls in (list, deque):
        return Node("list", None, dict(enumerate(value)), getattr(value, "maxlen", None))
    if cls in (dict, OrderedDict, Counter, defaultdict):
        return Node("dict", None, value, getattr(value, "default_factory", None))
    if cls in GENERATORS:
        return Node("generator", _state_of_generator(value))
    if cls in (set, frozenset) and all(type(entry) in (*IMMUTABLE, tuple) for entry in value):
        return Node("set", sorted(map(repr, value)))  # Its order depends on its past, so it can only stay as it is.
    if cls is LoggedALE or mujoco.is_whole(value):
        return Node("simulator")
    if isinstance(value, _STATELESS) or cls is object or mujoco.may_be_view(value):
        return Node("fixed")
    if (reach := reach_of(value)) is not None:
        return Node("code", None, reach)
    if cls in (types.MethodType, types.BuiltinMethodType) and getattr(value.__self__, value.__name__, None) == value:
        return Node("method", value.__name__, {}, value.__self__)
    if cls is types.SimpleNamespace or (is_plain_class(cls) and not cls.__module__.startswith("lookback.")):
        return Node("object", None, attributes_of(value))
    raise NoPlainForm(f"it holds a {cls.__module__}.{cls.__name__}")


def registered_state(value: Any) -> Any:
    name, get_state = type(value).__name__, registration_of(type(value)).get_state  # type: ignore[union-attr]
    remedy = f"the get_state that is registered for {name} must give plain data, such as numbers, arrays and dicts"
    state = get_state(value)  # type: ignore[misc]
    plain(state, False, "state", remedy)
    return copy.deepcopy(state)


def checksum(array: Array) -> tuple[str, tuple[int, ...], int]:
    return array.dtype.str, array.shape, zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def blank(kind: str, cls: Any, data: Any, beside: Any) -> Any:
    """A new object for `fill`."""
    if kind == "view":
        offset, dtype, shape, strides = data
        if np.dtype(dtype).hasobject:
            raise ValueError("expected an array of numbers in the recording, found one of objects")
        return np.ndarray(shape, dtype, beside.ravel("K").data, offset, strides)
    if kind == "array":
        return np.empty(data.shape, data.dtype, "F" if beside else "C")
    if kind == "method":
        return getattr(beside, data)
    if cls is np.random.Generator:
        return restored_generator(data)
    if cls in (deque, defaultdict):
        return deque(maxlen=beside) if cls is deque else defaultdict(beside)
    return cls() if cls in (*CONTAINERS, *GENERATORS) else object.__new__(cls)


def fill(value: Any, kind: str, data: Any, parts: dict[Any, Any]) -> None:
    if kind == "object":
        for name in attributes_of(value).keys() - parts.keys():
            object.__delattr__(value, name)
        set_attributes(value, parts)
    elif kind == "dict":
        value.clear()
        for key, part in parts.items():
            value[key] = part
    elif kind == "list":
        value.clear()
        value.extend(parts.values())
    elif kind == "array" and value.flags.writeable:
        value[...] = data
    elif kind == "generator":
        set_state(value, restored_generator(data) if isinstance(value, np.random.Generator) else data)
    elif kind == "registered":
        registration = registration_of(type(value))
        if registration is None or registration.set_state is None:
            raise ForkError(f"the recording has a state of {type(value).__name__}; call register_fork with set_state")
        registration.set_state(value, copy.deepcopy(data))


def can_take(value: Any, kind: str, data: Any, beside: Any) -> bool:
    """Whether `fill` makes this object, which has the right class, equal the saved one."""
    if kind == "array":
        return (value.dtype, value.shape) == (data.dtype, data.shape) and (value.flags.writeable or equal(value, data))
    if type(value) is np.random.Generator:
        own = state_of_generator(value)
        has_spawned = any(state["seeds"] and state["seeds"]["n_children_spawned"] for state in (own, data))
        is_alike = own["bits"]["bit_generator"] == data["bits"]["bit_generator"]
        return is_alike and (not has_spawned or equal(own["seeds"], data["seeds"]))
    return type(value) is not deque or value.maxlen == beside


def _node_of_array(array: Array) -> Node:
    if mujoco.may_be_view(array):
        return Node("fixed")
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    is_own = isinstance(root.base, (types.NoneType, bytes, memoryview)) or type(root.base).__name__ == "PyCapsule"
    if array.dtype.kind not in "biufcSU" or not (is_own and root.flags.forc):
        raise NoPlainForm("it holds an array of objects, or one whose memory is another object's")
    if root is array or not array.size:
        return Node("array", array, {}, not array.flags.c_contiguous)
    return Node("view", (array.ctypes.data - root.ctypes.data, array.dtype.str, array.shape, array.strides), {}, root)


def _state_of_generator(generator: Any) -> Any:
    saved = saved_form(generator)
    if isinstance(saved, np.random.Generator) and has_plain_state(saved):
        return state_of_generator(saved)
    if isinstance(saved, tuple) or (isinstance(saved, dict) and saved["bit_generator"] == "MT19937"):
        return saved
    raise NoPlainForm("it holds a random generator of an unknown kind")
