"""Snapshots: the whole state of an env as plain data, from which an env that was made in the same way goes on.

A snapshot has a node for each object that the env's attributes lead to, so what was shared stays shared. The objects
that the env had when its recording began are its *origins*. Each is known by its path, and is restored in place, so
whoever else holds it follows. Any other is made anew.
"""

from __future__ import annotations

import enum
import re
import sys
import time
import types
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import wrappers

from lookback.errors import ForkError
from lookback.forking import ale, mujoco, nodes
from lookback.forking.copies import is_env, is_picture
from lookback.forking.generators import GENERATORS
from lookback.forking.incidental import incidental_constants, is_no_state
from lookback.forking.layers import layers_of
from lookback.forking.nodes import Node
from lookback.forking.outcomes import digest
from lookback.forking.reach import NoPlainForm, is_library, is_users, names_read_by, names_read_outside_steps
from lookback.items.values import IMMUTABLE, equal
from lookback.signals import raise_if_from_handler
from lookback.text import printable

Snapshot = Mapping[str, Any]  # By key, each node as (kind, class, data, keys, values, beside).

_WITH_CLOCKS = (wrappers.RecordEpisodeStatistics, wrappers.vector.RecordEpisodeStatistics)
_MOST_NODES = 100_000
_LARGE_BYTES = 1 << 20  # Of an origin this large that has not changed, a snapshot has only the checksum.
_BYTES_PER_NODE = 1 << 14  # Copying so many takes about as long as one node does.


class Snapshots:
    """Takes and restores the snapshots of one env. Making it raises `NoPlainForm` if that env can have none.

    Attributes:
        has_users_code: Whether the env runs code that may keep state where nothing here can see it.
        cost: About how many nodes' time the last snapshot took.
    """

    def __init__(self, env: Any) -> None:
        self._layers = list(layers_of(env))
        self._origins: dict[str, Any] = {str(place): layer for place, layer in enumerate(self._layers)}
        self._keys = {id(layer): key for key, layer in self._origins.items()}
        self._first: dict[str, Any] = {}  # What some origins were at the start, to tell whether they have changed.
        self._outside: dict[str, Any] = {}  # The origins that only code leads to, each as it was then.
        self._incidental = {id(own): incidental_constants(own) for own in self._layers}  # As the env was made.
        self._unread: set[str] = set()  # The names that the env's code reads, but not in a step or a reset.
        ale.start_logging(self._layers)
        try:
            self._find_origins()
            read = names_read_by(self._origins.values())
            self._unread = names_read_outside_steps(self._origins.values()) - read
            self._outside = {key: self._as_seen(self._origins[key]) for key in self._outside}
            self._refuse_sets_with_random_order(read)
        except BaseException:
            ale.stop_logging(self._layers)
            raise
        self.has_users_code = any(map(is_users, self._origins.values()))
        self.cost = len(self._origins)
        self._classes = {_name_of(type(own)): type(own) for own in self._origins.values()}
        self._classes |= {_name_of(own): own for own in self._origins.values() if isinstance(own, type)}

    def take(self) -> Snapshot:
        """Raises `NoPlainForm` if the env has state now that a snapshot cannot hold."""
        walk, snapshot, nbytes = _Walk(self._keys), {}, 0
        for key, before in self._outside.items():
            if not equal(self._as_seen(self._origins[key]), before):
                raise NoPlainForm(f"something that {self.named(key)} names or holds has changed")
        for place, layer in enumerate(self._layers):
            walk.encoded(layer, str(place))
        while walk.waiting:
            key, path, value = walk.waiting.popleft()
            node = Node("fixed") if key in self._outside else self._node_of(value)
            if node.kind == "registered" and key not in self._origins and type(self._origins.get(path)) is type(value):
                node = node._replace(beside=path)  # It has taken the place of an origin, which can take its state.
            elif key not in self._origins and not (node.kind in nodes.CAN_BE_MADE and self._knows(type(value))):
                raise NoPlainForm(f"{self.named(path)} is a new {type(value).__name__}")
            kind, data = self._data_of(key, value, node)
            snapshot[key] = (kind, _name_of(type(value)), data, *walk.parts_of(node, path))
            nbytes += value.nbytes if node.kind == "array" else len(self._first[key]) if kind == "mujoco" else 0
        self.cost = len(snapshot) + len(self._outside) + nbytes // _BYTES_PER_NODE
        return snapshot

    def changes_outside(self) -> dict[str, bytes]:
        """A digest of each object that only code leads to, and that has changed.

        Generators are left out. A loop may draw from one that the env never does, and a replay shows the env's draws.
        """
        keys = [key for key in self._outside if type(self._origins[key]) not in GENERATORS]
        return {key: own for key in keys if (own := self.digest_outside(key)) != digest(self._outside[key])}

    def digest_outside(self, key: str) -> bytes:
        try:
            return digest(self._as_seen(self._origins[key])) if key in self._outside else b""
        except NoPlainForm:
            return b""

    def named(self, key: str) -> str:
        """An origin as an error names it."""
        layer, *path = key.replace("'", "").replace("/(class)", "").split("/")
        return printable(".".join([type(self._origins.get(layer)).__name__, *path]))

    def restore(self, snapshot: Snapshot) -> None:
        """Raises `ForkError` if the env was made in another way."""
        made: dict[str, Any] = {}

        def object_at(key: str) -> Any:
            if key not in made:
                kind, name, data, _, _, beside = snapshot[key]
                made[key] = self._object_for(key, kind, tuple(name), data, decoded(beside))
            return made[key]

        def decoded(value: Any) -> Any:
            if type(value) is not tuple:
                return value
            if value[0] == "kept":
                return _KEEP
            if value[0] == "tuple":
                return tuple(map(decoded, value[1]))
            if value[0] == "named tuple":
                return tuple.__new__(decoded(value[1]), map(decoded, value[2]))
            return object_at(value[1]) if value[0] == "node" else _constant(*value)

        parts = {key: [list(map(decoded, own)) for own in node[3:5]] for key, node in snapshot.items()}
        for key, (kind, _, data, *_) in snapshot.items():
            value, own = object_at(key), dict(zip(*parts[key], strict=True))
            if kind == "object" and is_env(value):
                own = _with_kept(own, vars(value), self._incidental.get(id(value), {}))
            if kind == "ale":
                value.restore(data)
            elif kind == "mujoco":
                mujoco.restore(value, data, self._first[key])
            else:
                nodes.fill(value, kind, data, own)
        for layer in self._layers:
            vars(layer).update(_clocks_turned(layer))

    # The start.

    def _find_origins(self) -> None:
        """First all that the attributes lead to, and then all that the code of those does."""
        inside, outside = deque(self._origins.items()), deque[tuple[str, Any]]()
        while inside or outside:
            is_outside = not inside
            key, value = (inside or outside).popleft()
            node = self._node_of(value)
            if is_outside or node.kind == "code":
                self._outside[key] = None
            elif node.kind == "set":
                self._first[key] = node.data
            elif node.kind == "array" and value.nbytes >= _LARGE_BYTES:
                self._first[key] = nodes.checksum(value)
            elif mujoco.is_whole(value):
                self._first[key] = mujoco.serialized_model(value)
            if node.kind == "code" and not is_outside:
                outside.append((key, value))  # An attribute may yet lead to what it leads to.
                continue
            parts = {**node.parts, "(class)": type(value)} if node.kind == "object" else node.parts
            for name, part in (*parts.items(), ("(beside)", node.beside)):
                self._add_origin(f"{key}/{name!r}", part, outside if is_outside else inside)

    def _refuse_sets_with_random_order(self, names_read: set[str]) -> None:
        """A set of strings has another order in each process. That matters unless it is only used with `in`."""
        sets = {key: own for key, own in self._origins.items() if type(own) in (set, frozenset) and len(own) > 1}
        keys = [key for key, own in sets.items() if set(map(type, own)) - {int, float} and "_char_set" not in key]
        for key in keys:
            if not names_read.isdisjoint(re.findall(r"\w+", key.rpartition("(class)")[2])):
                raise NoPlainForm(f"it may depend on the order of the set {self.named(key)}")

    def _add_origin(self, key: str, value: Any, waiting: deque[tuple[str, Any]]) -> None:
        if isinstance(value, tuple):
            for place, part in enumerate(value if type(value) is tuple else (*value, type(value))):
                self._add_origin(f"{key}/{place}", part, waiting)
        elif not _is_constant(value) and id(value) not in self._keys:
            if len(self._origins) >= _MOST_NODES:
                raise NoPlainForm(f"it leads to over {_MOST_NODES:,} objects")
            self._origins[key], self._keys[id(value)] = value, key
            waiting.append((key, value))

    def _as_seen(self, value: Any) -> Any:
        """All that could change in an object that is never restored."""
        node = self._node_of(value)
        if node.kind in ("simulator", "registered"):
            raise NoPlainForm(f"only its code leads to a {type(value).__name__}")
        if isinstance(value, type):  # An integer that no step reads, such as a count of instances, changes no result.
            parts = {name: own for name, own in node.parts.items() if type(own) is not int or name not in self._unread}
            node = node._replace(parts=parts)
        return nodes.checksum(value) if node.kind == "array" else node.data, _Walk(self._keys).parts_of(node, "")

    # Taking.

    def _node_of(self, value: Any) -> Node:
        try:
            node = nodes.node_of(value)
        except Exception as error:  # Another library's object may fail at any question.
            raise_if_from_handler(error)
            raise NoPlainForm(str(error)) from error
        if node.kind != "object" or not is_env(value):
            return node
        given, draws = self._incidental.get(id(value), {}), type(value).__module__.startswith("gymnasium.envs")

        def is_kept(name: str, part: Any) -> bool:
            return given.get(name, _KEEP) is part or (draws and is_picture(part))

        own = {name: part for name, part in node.parts.items() if not is_no_state(name)}
        parts = {name: _KEEP if is_kept(name, part) else part for name, part in own.items()}
        return node._replace(parts=parts | _clocks_turned(value))

    def _data_of(self, key: str, value: Any, node: Node) -> tuple[str, Any]:
        """The kind and the data of a node as a snapshot has them."""
        if node.kind == "array":
            is_unchanged = key in self._first and nodes.checksum(value) == self._first[key]
            return ("unchanged", self._first[key]) if is_unchanged else ("array", value.copy())
        if node.kind == "set" and node.data != self._first[key]:
            raise NoPlainForm(f"the set {self.named(key)} has changed")
        if node.kind == "registered":
            return node.kind, nodes.registered_state(value)
        if node.kind == "simulator" and mujoco.is_whole(value):
            return "mujoco", mujoco.state_of(value, self._first[key])
        if node.kind == "simulator":
            if (state := value.state()) is None:
                raise NoPlainForm("its emulator was interrupted or loaded again in this episode")
            return "ale", state
        return node.kind, node.data

    # Restoring.

    def _knows(self, cls: type) -> bool:
        return self._class_named(_name_of(cls)) is cls

    def _class_named(self, name: tuple[str, ...]) -> type | None:
        """A recording can only make plain containers, and objects of classes that the env's own code names."""
        builtin = (*nodes.CONTAINERS, *GENERATORS, np.ndarray, types.MethodType, types.BuiltinMethodType)
        cls = next((own for own in builtin if _name_of(own) == name), None) or self._classes.get((name[0], name[1]))
        is_foreign = cls is not None and cls not in builtin and is_library(name[0]) and "gymnasium" not in name[0]
        return None if is_foreign or hasattr(cls, "__del__") else cls

    def _object_for(self, key: str, kind: str, name: tuple[str, ...], data: Any, beside: Any) -> Any:
        origin = self._origins.get(beside or key if kind == "registered" else key)
        if origin is not None and _name_of(type(origin)) == name:
            if kind in ("unchanged", "set"):
                if equal(data, nodes.checksum(origin) if kind == "unchanged" else nodes.node_of(origin).data):
                    return origin
            elif nodes.can_take(origin, kind, data, beside):
                return origin
        elif kind in nodes.CAN_BE_MADE and (cls := self._class_named(name)) is not None:
            return nodes.blank(kind, cls, data, beside)
        raise ForkError(f"{self.named(key)} is not the {name[1]} of the saved run. Make the env as that run did")


class _Keep:
    """Its one instance marks an attribute that a resumed env takes from itself, and not from the snapshot."""


_KEEP = _Keep()


class _Walk:
    """Turns values into plain data, in which an object is the key of its node.

    Attributes:
        waiting: The key, the path and the object of each node that has been named, and has yet to be taken.
    """

    def __init__(self, origins: Mapping[int, str]) -> None:
        self.waiting: deque[tuple[str, str, Any]] = deque()
        self._origins = origins
        self._met: dict[int, tuple[str, Any]] = {}

    def parts_of(self, node: Node, path: str) -> tuple[list[Any], list[Any], Any]:
        """Its keys, its values and what it has beside them."""
        count = len(self._met)
        keys = [key if type(key) in IMMUTABLE else self.encoded(key, path) for key in node.parts]
        if len(self._met) > count:
            raise NoPlainForm(f"{path} has objects as its keys")
        parts = node.parts.items()
        values = [part if type(part) in IMMUTABLE else self.encoded(part, f"{path}/{key!r}") for key, part in parts]
        return keys, values, self.encoded(node.beside, path)

    def encoded(self, value: Any, path: str) -> Any:
        if type(value) in IMMUTABLE:
            return value
        if value is _KEEP:
            return ("kept",)
        if isinstance(value, enum.Enum):
            return "enum", *_name_of(type(value)), value.name
        if isinstance(value, np.dtype) and _is_constant(value):
            return "dtype", value.str
        if type(value) is tuple or (isinstance(value, tuple) and not hasattr(value, "__dict__")):
            parts = [self.encoded(part, f"{path}/{place}") for place, part in enumerate(value)]
            return ("tuple", parts) if type(value) is tuple else ("named tuple", self.encoded(type(value), path), parts)
        if id(value) not in self._met:
            if len(self._met) >= _MOST_NODES:
                raise NoPlainForm(f"it leads to over {_MOST_NODES:,} objects")
            self._met[id(value)] = self._origins.get(id(value), f"new {len(self._met)}"), value
            self.waiting.append((self._met[id(value)][0], path, value))
        return "node", self._met[id(value)][0]


def _clocks_turned(env: Any) -> dict[str, Any]:
    """The moments at which Gymnasium's wrappers saw episodes start, as ages; or those ages as moments again.

    The clock of another process has another zero.
    """
    names = ("episode_start_time", "episode_start_times") if isinstance(env, _WITH_CLOCKS) else ()
    return {name: time.perf_counter() - vars(env)[name] for name in names if name in vars(env)}


def _with_kept(saved: dict[str, Any], present: dict[str, Any], as_made: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a resumed env. An incidental one that the saved env had as it was made is so here too."""
    kept = {name: as_made.get(name, own) for name, own in present.items() if saved.get(name) is _KEEP}
    no_state = {name: own for name, own in present.items() if is_no_state(name)}
    return {name: own for name, own in saved.items() if own is not _KEEP} | kept | no_state


def _is_constant(value: Any) -> bool:
    if isinstance(value, enum.Enum):
        if _member(*_name_of(type(value)), value.name) is not value:
            raise NoPlainForm(f"it holds a {type(value).__name__}, which cannot be found by its name")
        return True
    return type(value) in IMMUTABLE or value is _KEEP or (isinstance(value, np.dtype) and value.kind in "biufcSU")


def _constant(kind: str, *names: str) -> Any:
    value = np.dtype(names[0]) if kind == "dtype" else _member(*names)
    if value is None:
        raise ForkError(f"the saved env held {'.'.join(names)}, which this process has not imported")
    return value


def _member(module: str, enumeration: str, name: str) -> Any:
    """A member of an enumeration that has been imported; None if there is none."""
    cls: Any = sys.modules.get(module)
    for part in enumeration.split("."):
        cls = getattr(cls, "__dict__", {}).get(part)
    return cls.__members__.get(name) if isinstance(cls, enum.EnumMeta) else None


def _name_of(cls: type) -> tuple[str, str]:
    return cls.__module__, cls.__qualname__
