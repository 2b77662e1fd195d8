"""What lookback needs from Gymnasium's spaces, with one handler per type: a blank item, one-hot, and plain data."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import reduce, singledispatch
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from lookback.arguments import shown
from lookback.items.values import Array, check_depth

Space: TypeAlias = "spaces.Space[Any]"


class Unknown(spaces.Space[Any]):
    """What a file has, within a Tuple or the like, in place of a space that had no plain form."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Unknown)

    def __repr__(self) -> str:
        return "Unknown()"


class Ragged(spaces.Space[Any]):
    """The space of an extra that was declared to be ragged: arrays whose first length varies."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ragged)

    def __repr__(self) -> str:
        return "Ragged()"


_VARYING = (spaces.Text, spaces.Sequence, spaces.Graph, spaces.OneOf, Ragged)


def check_space(space: Any, name: str = "space") -> Space | None:
    """Check that an argument is a space or None."""
    if space is None or isinstance(space, spaces.Space):
        return space
    raise TypeError(f"{name}: expected a Gymnasium space or None, found {shown(space)}")


def varies(space: Space | None) -> bool:
    """Whether the space's items vary in length, so that each is held as one object."""
    return space is not None and isinstance(space, _VARYING)


def subspace(space: Space | None, key: Any) -> Space | None:
    """The part of a Dict or Tuple space at this key, or None if it has none."""
    if isinstance(space, spaces.Dict):
        return space.spaces.get(key)
    if isinstance(space, spaces.Tuple) and isinstance(key, int) and 0 <= key < len(space.spaces):
        return space.spaces[key]
    return None


def parts_of(space: Space | None, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Space]]:
    """A space and all the spaces within it, each with its path."""
    if space is None:
        return
    yield path, space
    inner: Mapping[Any, Space | None] = {}
    if isinstance(space, spaces.Dict):
        inner = space.spaces
    elif isinstance(space, (spaces.Tuple, spaces.OneOf)):
        inner = dict(enumerate(space.spaces))
    elif isinstance(space, (spaces.Sequence, spaces.Graph)):
        inner = {name: getattr(space, name, None) for name in ("feature_space", "node_space", "edge_space")}
    for key, part in inner.items():
        yield from parts_of(part, (*path, key))


def space_at(space: Space | None, path: tuple[Any, ...]) -> Space | None:
    """The part of a space at a leaf's path, or None if it has none."""
    return reduce(subspace, path, space)


@singledispatch
def blank(space: Space) -> Any:
    """An item with the structure, shapes and dtypes of the space. Leaves that vary in length are None."""
    if varies(space) or space.shape is None or space.dtype is None:
        return None
    return np.zeros(space.shape, space.dtype)


@blank.register
def _(space: spaces.Dict) -> Any:
    return {key: blank(part) for key, part in space.spaces.items()}


@blank.register
def _(space: spaces.Tuple) -> Any:
    return tuple(blank(part) for part in space.spaces)


@singledispatch
def one_hot(space: Space, values: Array, where: str) -> Array:
    """A leaf's values, time first, as flat float32 vectors if its space is discrete; else as they are."""
    return values


@one_hot.register(spaces.Discrete)
def _(space: Any, values: Array, where: str) -> Array:
    return _one_hot(values, np.asarray(space.n), np.asarray(space.start), space, where)


@one_hot.register
def _(space: spaces.MultiDiscrete, values: Array, where: str) -> Array:
    return _one_hot(values, space.nvec, space.start, space, where)


def _one_hot(values: Array, sizes: Array, starts: Array, space: Space, where: str) -> Array:
    if values.shape[1:] != sizes.shape:
        raise ValueError(f"{where}: expected shape {sizes.shape} to one-hot {space}, found {values.shape[1:]}")
    sizes, starts = sizes.ravel().astype(np.int64), starts.ravel().astype(np.int64)
    flat = values.reshape(len(values), len(sizes))
    try:
        inside = (flat >= starts) & (flat < starts + sizes)
        if flat.dtype.kind not in "biu":
            inside[inside] = flat[inside] % 1 == 0
    except TypeError:
        inside = np.zeros(flat.shape, bool)
    if not inside.all():
        raise ValueError(f"{where}: expected a value of {space} to one-hot, found {values[~inside.all(1)][0]}")
    result = np.zeros((len(flat), int(sizes.sum())), np.float32)
    result[np.arange(len(flat))[:, None], flat.astype(np.int64) - starts + (sizes.cumsum() - sizes)] = 1
    return result


@singledispatch
def to_plain(space: Space | None) -> Any:
    """A space as builtins and arrays. One of a user's own type has no such form, and stays an object."""
    return copy.deepcopy(space)


@to_plain.register
def _(space: spaces.Box) -> Any:
    plain = {"type": "Box", "low": space.low.copy(), "high": space.high.copy()}
    if space.low.dtype.kind != "f" and not space.is_bounded():  # Integers have no infinity to say so.
        plain |= {"bounded_below": space.bounded_below.copy(), "bounded_above": space.bounded_above.copy()}
    return plain


@to_plain.register(spaces.Discrete)
def _(space: Any) -> Any:
    return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": str(space.dtype)}


@to_plain.register
def _(space: spaces.MultiDiscrete) -> Any:
    return {"type": "MultiDiscrete", "nvec": space.nvec.copy(), "start": space.start.copy()}


@to_plain.register
def _(space: spaces.MultiBinary) -> Any:
    return {"type": "MultiBinary", "n": space.n if isinstance(space.n, int) else tuple(map(int, space.n))}


@to_plain.register
def _(space: spaces.Text) -> Any:
    return {"type": "Text", "min": space.min_length, "max": space.max_length, "charset": "".join(space.character_list)}


@to_plain.register
def _(space: spaces.Dict) -> Any:
    plain = {"type": "Dict", "keys": list(space.spaces), "parts": [to_plain(part) for part in space.spaces.values()]}
    return plain if getattr(space, "sort_keys", True) else plain | {"sort_keys": False}


@to_plain.register
def _(space: spaces.Tuple) -> Any:
    return {"type": "Tuple", "parts": [to_plain(part) for part in space.spaces]}


@to_plain.register
def _(space: spaces.OneOf) -> Any:
    return {"type": "OneOf", "parts": [to_plain(part) for part in space.spaces]}


@to_plain.register
def _(space: spaces.Sequence) -> Any:
    return {"type": "Sequence", "stack": space.stack, "parts": [to_plain(space.feature_space)]}


@to_plain.register
def _(space: spaces.Graph) -> Any:
    return {"type": "Graph", "parts": [to_plain(space.node_space), to_plain(space.edge_space)]}


@to_plain.register
def _(space: Unknown) -> Any:
    return {"type": "Unknown"}


@to_plain.register
def _(space: Ragged) -> Any:
    return {"type": "Ragged"}


def has_plain_form(space: Space) -> bool:
    """Whether `to_plain` knows this type, whatever the spaces within it."""
    return to_plain.dispatch(type(space)) is not to_plain.dispatch(object)


def without_own_types(space: Space) -> Space | None:
    """The space less its parts that have no plain form. A Dict loses their keys, and elsewhere they are `Unknown`."""

    def pruned(plain: Any) -> Any:
        if isinstance(plain, spaces.Space):
            return to_plain(Unknown())
        if plain is None or "parts" not in plain:
            return plain
        if plain["type"] == "Dict":
            kept = {k: p for k, p in zip(plain["keys"], plain["parts"], strict=True) if isinstance(p, dict)}
            plain = plain | {"keys": list(kept), "parts": list(kept.values())}
        return plain | {"parts": list(map(pruned, plain["parts"]))}

    return from_plain(pruned(to_plain(space))) if has_plain_form(space) else None


def _box(plain: Any, parts: list[Any]) -> Space:
    low, high = np.array(plain["low"]), np.array(plain["high"])
    box = spaces.Box(low, high, low.shape, low.dtype.type)
    if "bounded_below" in plain:
        box.bounded_below = np.array(plain["bounded_below"], bool).reshape(low.shape)
        box.bounded_above = np.array(plain["bounded_above"], bool).reshape(low.shape)
    return box


def _dict(plain: Any, parts: list[Any]) -> Space:
    space = spaces.Dict(list(zip(plain["keys"], parts, strict=True)))
    if not plain.get("sort_keys", True):  # From Gymnasium 1.4 on, a batch of the space then keeps its order too.
        vars(space)["sort_keys"] = False
    return space


def _discrete(plain: Any, parts: list[Any]) -> Space:
    # Older versions of Gymnasium take no dtype.
    dtype: dict[str, Any] = {} if plain["dtype"] == "int64" else {"dtype": np.dtype(plain["dtype"]).type}
    return spaces.Discrete(plain["n"], start=plain["start"], **dtype)


_BUILDERS: dict[str, Callable[[Any, list[Any]], Space]] = {
    "Box": _box,
    "Unknown": lambda plain, _: Unknown(),
    "Ragged": lambda plain, _: Ragged(),
    "Discrete": _discrete,
    "MultiDiscrete": lambda plain, _: spaces.MultiDiscrete(plain["nvec"], plain["nvec"].dtype, start=plain["start"]),
    "MultiBinary": lambda plain, _: spaces.MultiBinary(plain["n"]),
    "Text": lambda plain, _: spaces.Text(plain["max"], min_length=plain["min"], charset=plain["charset"]),
    "Dict": _dict,
    "Tuple": lambda _, parts: spaces.Tuple(parts),
    "OneOf": lambda _, parts: spaces.OneOf(parts),
    "Sequence": lambda plain, parts: spaces.Sequence(parts[0], stack=plain["stack"]),
    "Graph": lambda _, parts: spaces.Graph(*parts),
}


def from_plain(plain: Any, depth: int = 0) -> Space | None:
    """The space that `to_plain` described."""
    if not isinstance(plain, dict):
        return check_space(plain)
    check_depth(depth)
    return _BUILDERS[plain["type"]](plain, [from_plain(part, depth + 1) for part in plain.get("parts", ())])
