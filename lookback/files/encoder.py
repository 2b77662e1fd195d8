"""Values as columns. The same field of many episodes is one column, so a file has few members however many it holds."""

from __future__ import annotations

import re
from array import array
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from lookback.files.archive import Member
from lookback.files.kinds import CLASSES, COLLECTIONS, State, Unsavable, check_keys, is_plain_dtype, kind_of
from lookback.items import spaces
from lookback.items.generators import has_plain_state, state_of_generator
from lookback.items.stand_ins import Stacked, Streamed
from lookback.items.values import MAX_DEPTH, Array

MAX_COLUMN_DEPTH = 3 * MAX_DEPTH  # A user's nesting around a state, and a space's two levels for each of its own.
_MOST_FIELDS = 64  # A larger dict or tuple is a collection, not a record.


class Encoder:
    """Lists the columns depth first. Their small numbers and text go to three streams, read back in the same order."""

    def __init__(self) -> None:
        self.columns: list[list[list[Any]]] = []
        self._members: list[Member] = []
        self._bytes = bytearray()
        self._ints = array("q")
        self._floats = array("d")

    @staticmethod
    def of(value: Any) -> Encoder:
        encoder = Encoder()
        encoder.column([value])
        return encoder

    def members(self) -> list[Member]:
        streams = {
            "bytes": (self._bytes, np.uint8),
            "ints": (self._ints, np.int64),
            "floats": (self._floats, np.float64),
        }
        arrays = {name: np.frombuffer(data, dtype) for name, (data, dtype) in streams.items()}  # type: ignore[call-overload]
        return [Member(name, data.dtype, data.shape, [data]) for name, data in arrays.items()] + self._members

    def column(self, values: Sequence[Any], path: tuple[Any, ...] = ()) -> None:
        """Add values of any kinds: they are grouped by kind, and a tag for each says which group it is in."""
        if len(path) > MAX_COLUMN_DEPTH:
            raise ValueError(f"expected nesting of at most {MAX_DEPTH} levels, found more")
        keys = _group_keys(values)
        groups: dict[Hashable, list[Any]] = {}
        if len(set(keys)) == 1:
            groups[keys[0]] = list(values)
            tags = [0] * len(values)
        else:
            for key, value in zip(keys, values, strict=True):
                groups.setdefault(key, []).append(value)
            number = {key: tag for tag, key in enumerate(groups)}
            tags = [number[key] for key in keys]
        (self._bytes if len(groups) <= 256 else self._ints).extend(tags)
        described: list[list[Any]] = []
        self.columns.append(described)
        for key, group in groups.items():
            kind = key[0] if isinstance(key, tuple) else key
            if kind is None:
                raise Unsavable
            described.append([kind, *(_WRITERS[kind](self, group, path) or ())])

    def _text(self, values: list[bytes]) -> None:
        self._ints.extend(map(len, values))
        self._bytes += b"".join(values)

    def _collection(self, values: list[Any], path: tuple[Any, ...]) -> None:
        self._ints.extend(map(len, values))
        self.column(list(chain.from_iterable(values)), (*path, None))

    def _sets(self, values: list[Any], path: tuple[Any, ...]) -> None:
        check_keys(chain.from_iterable(values))
        self._collection(values, path)

    def _deques(self, values: list[Any], path: tuple[Any, ...]) -> list[Any]:
        self._collection(values, path)
        return [values[0].maxlen]

    def _record(self, values: list[dict[Any, Any]], path: tuple[Any, ...]) -> list[Any]:
        check_keys(values[0])
        self.column(list(values[0]), (*path, None))
        for key in values[0]:
            self.column([value[key] for value in values], (*path, key))
        return [len(values[0])]

    def _pairs(self, values: list[dict[Any, Any]], path: tuple[Any, ...]) -> None:
        self._sets(values, path)
        self.column([entry for value in values for entry in value.values()], (*path, None))

    def _row(self, values: list[tuple[Any, ...]], path: tuple[Any, ...]) -> list[Any]:
        for index, column in enumerate(zip(*values, strict=True)):
            self.column(column, (*path, index))
        return [len(values[0])]

    def _objects(self, values: list[Array], path: tuple[Any, ...]) -> list[Any]:
        self._ints.extend(size for value in values for size in value.shape)
        self.column([entry for value in values for entry in value.flat], (*path, None))
        return [values[0].ndim]

    def _arrays(self, values: list[Array], path: tuple[Any, ...]) -> list[Any]:
        self._ints.extend(size for value in values for size in value.shape)
        trailing = {value.shape[1:] for value in values}
        stacks = values[0].ndim and len(trailing) == 1
        shape = (sum(map(len, values)), *trailing.pop()) if stacks else (sum(value.size for value in values),)
        return [self._member(values, shape, path), values[0].ndim]

    def _scalars(self, values: list[np.generic], path: tuple[Any, ...]) -> list[Any]:
        return [self._member([np.array(values)], (len(values),), path)]

    def _member(self, parts: list[Array], shape: tuple[int, ...], path: tuple[Any, ...]) -> str:
        if not is_plain_dtype(parts[0].dtype):
            raise Unsavable
        name = f"{len(self._members)}.{file_name_of(path)}".rstrip(".")
        pieces = [own for part in parts for own in (part.parts if isinstance(part, Stacked) else [part])]
        arrays = [own if isinstance(own, Streamed) else np.asarray(own) for own in pieces]
        self._members.append(Member(name, parts[0].dtype, shape, arrays))
        return name

    def _spaces(self, values: list[Any], path: tuple[Any, ...]) -> list[Any]:
        distinct = {id(space): space for space in values}
        described = [spaces.to_plain(space) for space in distinct.values()]
        if not all(isinstance(entry, dict) for entry in described):
            raise Unsavable
        for entry, space in zip(described, distinct.values(), strict=True):
            _check_rebuilds(entry, space)
        number = {key: index for index, key in enumerate(distinct)}
        self._ints.extend(number[id(space)] for space in values)
        self.column(described, (*path, None))
        return [len(distinct)]

    def _generators(self, values: list[Any], path: tuple[Any, ...]) -> None:
        if not all(map(has_plain_state, values)):
            raise Unsavable
        self.column(list(map(state_of_generator, values)), (*path, None))

    def _states(self, values: list[Any], path: tuple[Any, ...]) -> None:
        states = [value.state if isinstance(value, State) else value._state_to_save() for value in values]
        self.column(states, (*path, None))


def encoded(value: Any, make_plain: Callable[[Any], Any]) -> Encoder:
    """An encoder that holds the value. `make_plain` is slow, and is called only if the value is not plain as it is."""
    try:
        return Encoder.of(value)
    except Unsavable:
        pass
    return Encoder.of(make_plain(value))


def file_name_of(path: tuple[Any, ...]) -> str:
    """A path of keys as part of a file's name, so that people can tell what the file holds."""
    return re.sub(r"[^A-Za-z0-9_.]", "_", ".".join(str(key) for key in path if key is not None))[-80:]


def _check_rebuilds(described: Any, space: Any) -> None:
    """Refuse a space that would not load, because its attributes were set to what its constructor refuses."""
    try:
        spaces.from_plain(described)
    except (AssertionError, TypeError, ValueError) as error:
        raise ValueError(f"expected a space that Gymnasium can build again, found {space} ({error})") from error


def _group_keys(values: Sequence[Any]) -> list[Hashable]:
    """What must be the same for values to share a group: their kind first, as the format names it."""
    kinds = {cls: kind_of(cls) for cls in set(map(type, values))}
    if len(kinds) == 1:
        kind = next(iter(kinds.values()))
        return list(map(_KEYS[kind], values)) if kind in _KEYS else [kind] * len(values)
    return [_KEYS[kind](value) if (kind := kinds[type(value)]) in _KEYS else kind for value in values]


def _dict_key(value: dict[Any, Any]) -> Hashable:
    if len(value) > _MOST_FIELDS:
        return "dict"
    return "record", *value, *map(type, value)  # With their types, the key 1 never stands in for True.


_KEYS: dict[str | None, Callable[[Any], Hashable]] = {
    "int": lambda value: "int" if -(1 << 63) <= value < 1 << 63 else "big_int",
    "dict": _dict_key,
    "tuple": lambda value: ("row", len(value)) if len(value) <= _MOST_FIELDS else "tuple",
    "scalar": lambda value: ("scalar", value.dtype.kind if value.dtype.kind in "SU" else value.dtype),
    "array": lambda value: ("objects" if value.dtype.kind == "O" else "array", value.dtype, value.ndim),
    "deque": lambda value: ("deque", value.maxlen),
    "state": lambda value: value.kind,
}
_WRITERS: dict[Any, Callable[[Encoder, list[Any], tuple[Any, ...]], list[Any] | None]] = {
    "none": lambda encoder, values, path: None,
    "bool": lambda encoder, values, path: encoder._bytes.extend(values),
    "int": lambda encoder, values, path: encoder._ints.extend(values),
    "big_int": lambda encoder, values, path: encoder._text([hex(value).encode() for value in values]),
    "float": lambda encoder, values, path: encoder._floats.extend(values),
    "complex": lambda encoder, values, path: encoder._floats.extend(x for v in values for x in (v.real, v.imag)),
    "str": lambda encoder, values, path: encoder._text([value.encode("utf-8", "surrogatepass") for value in values]),
    "bytes": lambda encoder, values, path: encoder._text(values),
    "deque": Encoder._deques,
    "record": Encoder._record,
    "dict": Encoder._pairs,
    "row": Encoder._row,
    "graph": Encoder._row,
    "array": Encoder._arrays,
    "objects": Encoder._objects,
    "scalar": Encoder._scalars,
    "space": Encoder._spaces,
    "generator": Encoder._generators,
    **dict.fromkeys(COLLECTIONS, Encoder._collection),
    **dict.fromkeys(("set", "frozenset"), Encoder._sets),
    **dict.fromkeys(CLASSES, Encoder._states),
}
