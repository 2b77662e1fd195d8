"""Columns back into values: the reverse of `encoder`, for a file that may say anything."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance, Space

from lookback.arguments import integer
from lookback.errors import CorruptFileError
from lookback.files.archive import Members, OpenMember
from lookback.files.encoder import MAX_COLUMN_DEPTH
from lookback.files.kinds import CLASSES, COLLECTIONS
from lookback.items import spaces
from lookback.items.generators import restored_generator
from lookback.items.stand_ins import Unread
from lookback.items.values import Array, object_array
from lookback.packed.episodes import Episodes
from lookback.replay.buffer import ReplayBuffer
from lookback.states import restored

Shapes = list[tuple[int, ...]]


def shaped(flat: Array, shapes: Shapes) -> list[Array]:
    """Views of one flat array, one after the other."""
    return [flat[start : start + size].reshape(shape) for start, size, shape in _places(len(flat), shapes)]


def blank_arrays(member: OpenMember, shapes: Shapes) -> list[Array]:
    """Arrays of these shapes that take no memory, for a check that looks at no values."""
    return shaped(np.broadcast_to(np.zeros(1, member.dtype), member.size), shapes)


def unread_arrays(member: OpenMember, shapes: Shapes) -> list[Any]:
    """Arrays that their owner reads straight to where it wants them."""
    return [_Part(member, start, shape) for start, _, shape in _places(member.size, shapes)]


class _Part(Unread):
    """One array within an open member, which is read only when its owner asks for it."""

    def __init__(self, member: OpenMember, start: int, shape: tuple[int, ...]) -> None:
        self.dtype = member.dtype
        self.shape = shape
        self._member = member
        self._start = start

    def read_into(self, target: Array) -> None:
        self._member.read_into(self._start, target)

    def read(self) -> Array:
        return self._member.read(self._start, math.prod(self.shape)).reshape(self.shape)


def _places(total: int, shapes: Shapes) -> Iterator[tuple[int, int, tuple[int, ...]]]:
    sizes = list(map(math.prod, shapes))
    if sum(sizes) != total:
        raise CorruptFileError(f"expected arrays of {total:,} values in all, found shapes for {sum(sizes):,}")
    return zip(accumulate(sizes, initial=0), sizes, shapes, strict=False)


class _Stream:
    """One of the three members that are read once from start to end."""

    def __init__(self, reader: Members, name: str, kind: str) -> None:
        self._name = name
        self._data = reader.open(name).read(may_map=False)
        self._at = 0
        if self._data.dtype.str[1:] != kind:
            raise CorruptFileError(f"{name}: expected values of {kind}, found {self._data.dtype}")

    def take(self, count: int) -> Array:
        if not 0 <= count <= len(self._data) - self._at:
            raise CorruptFileError(f"it declares {count:,} more {self._name}, and holds {len(self._data) - self._at:,}")
        self._at += count
        return self._data[self._at - count : self._at]


class Decoder:
    """Reads the columns of a file in turn, and builds their values.

    Every value takes a tag from a stream first, so a file cannot declare more values than it has bytes.
    With `only_check`, it builds no objects, and reads only the arrays that their checks look at.
    """

    def __init__(self, reader: Members, only_check: bool = False) -> None:
        self._only_check = only_check
        self._place: tuple[Any, ...] = ()  # The kind of the innermost state, space or object array, and keys within it.
        self._reader = reader
        self._columns = iter(reader.manifest["columns"])
        self._depth = 0
        self._bytes = _Stream(reader, "bytes", "u1")
        self._ints = _Stream(reader, "ints", "i8")
        self._floats = _Stream(reader, "floats", "f8")

    def column(self, count: int) -> list[Any]:
        """The next column, which has that many values."""
        groups = next(self._columns, None)
        if groups is None or self._depth > MAX_COLUMN_DEPTH:
            raise CorruptFileError("its manifest ends early" if groups is None else "its values nest too deeply")
        tags = (self._bytes if len(groups) <= 256 else self._ints).take(count)
        if count and not 0 <= tags.min() <= tags.max() < len(groups):
            raise CorruptFileError(f"expected tags below {len(groups)}, found {tags.max()}")
        self._depth += 1
        parts = []
        for size, (kind, *details) in zip(np.bincount(tags).tolist(), groups, strict=True):
            parts.append(_READERS[kind](self, integer(size, "the size of a group", 1), *details))
        self._depth -= 1
        if len(parts) == 1:
            return parts[0]
        sources = [iter(part) for part in parts]
        return [next(sources[tag]) for tag in tags.tolist()]

    def _column_at(self, place: tuple[Any, ...], count: int) -> list[Any]:
        outer = self._place
        self._place = place
        values = self.column(count)
        self._place = outer
        return values

    def _sizes(self, count: int) -> list[int]:
        sizes = self._ints.take(count)
        if count and sizes.min() < 0:
            raise CorruptFileError(f"expected sizes, found {sizes.min()}")
        return sizes.tolist()  # type: ignore[no-any-return]

    def _shapes(self, count: int, ndim: int) -> list[tuple[int, ...]]:
        sizes = iter(self._sizes(count * integer(ndim, "ndim")))
        return list(zip(*[sizes] * ndim, strict=True)) if ndim else [()] * count

    def _text(self, count: int) -> Iterator[bytes]:
        sizes = self._sizes(count)
        return _split(self._bytes.take(sum(sizes)).tobytes(), sizes)

    def _collection(self, count: int, cls: type) -> list[Any]:
        sizes = self._sizes(count)
        return list(map(cls, _split(self.column(sum(sizes)), sizes)))

    def _rows(self, count: int, width: int) -> list[tuple[Any, ...]]:
        columns = []
        for _ in range(integer(width, "width")):
            columns.append(self.column(count))
        return list(zip(*columns, strict=True)) if width else [()] * count

    def _records(self, count: int, width: int) -> list[Any]:
        keys = self.column(integer(width, "width"))
        columns = [self._column_at((*self._place, key), count) for key in keys]
        rows = zip(*columns, strict=True) if keys else [()] * count
        return [dict(zip(keys, row)) for row in rows]  # noqa: B905

    def _pairs(self, count: int) -> list[Any]:
        sizes = self._sizes(count)
        pairs = list(zip(self.column(sum(sizes)), self.column(sum(sizes)), strict=True))
        return list(map(dict, _split(pairs, sizes)))

    def _objects(self, count: int, ndim: int) -> list[Any]:
        shapes = self._shapes(count, ndim)
        return shaped(object_array(self._column_at((object,), sum(map(math.prod, shapes)))), shapes)

    def _arrays(self, count: int, member: str, ndim: int) -> list[Any]:
        opened, shapes, place = self._reader.open(member), self._shapes(count, ndim), self._place
        if place[:2] == (ReplayBuffer, "ring"):
            return unread_arrays(opened, shapes)
        is_checked = place[:1] in ((Space,), (ReplayBuffer,), (np.random.Generator,)) or place[:2] == (
            Episodes,
            "chunks",
        )
        if self._only_check and not is_checked:
            return blank_arrays(opened, shapes)
        return shaped(opened.read(), shapes)

    def _scalars(self, count: int, member: str) -> list[Any]:
        return list(self._reader.open(member).read(may_map=False).reshape(count))

    def _spaces(self, count: int, distinct: int) -> list[Any]:
        numbers = self._sizes(count)
        found = [spaces.from_plain(described) for described in self._column_at((Space,), integer(distinct, "distinct"))]
        return [found[number] for number in numbers]

    def _generators(self, count: int) -> list[Any]:
        return list(map(restored_generator, self._column_at((np.random.Generator,), count)))

    def _states(self, count: int, cls: Any) -> list[Any]:
        states = self._column_at((cls,), count)
        if self._only_check:
            return [cls.__new__(cls)._inspect(state) for state in states]
        return [restored(cls, state, False) for state in states]


def _split(values: Any, sizes: list[int]) -> Iterator[Any]:
    return (values[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0)))


_READERS: dict[str, Callable[..., list[Any]]] = {
    "none": lambda decoder, count: [None] * count,
    "bool": lambda decoder, count: decoder._bytes.take(count).astype(bool).tolist(),
    "int": lambda decoder, count: decoder._ints.take(count).tolist(),
    "big_int": lambda decoder, count: [int(text, 16) for text in decoder._text(count)],
    "float": lambda decoder, count: decoder._floats.take(count).tolist(),
    "complex": lambda decoder, count: [complex(*pair) for pair in decoder._floats.take(2 * count).reshape(-1, 2)],
    "str": lambda decoder, count: [text.decode("utf-8", "surrogatepass") for text in decoder._text(count)],
    "bytes": lambda decoder, count: list(decoder._text(count)),
    "deque": lambda decoder, count, most: [deque(items, most) for items in decoder._collection(count, list)],
    "record": Decoder._records,
    "dict": Decoder._pairs,
    "row": Decoder._rows,
    "graph": lambda decoder, count, width: [GraphInstance(*row) for row in decoder._rows(count, width)],
    "array": Decoder._arrays,
    "objects": Decoder._objects,
    "scalar": Decoder._scalars,
    "space": Decoder._spaces,
    "generator": Decoder._generators,
    **{kind: partial(Decoder._collection, cls=cls) for kind, cls in COLLECTIONS.items()},
    **{kind: partial(Decoder._states, cls=cls) for kind, cls in CLASSES.items()},
}
