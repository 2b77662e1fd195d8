"""The kinds of value that a file can hold, and what to do about any other."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import GraphInstance, Space

from lookback.arguments import shown, warn
from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.single import SingleAgentEpisode
from lookback.files.archive import PLAIN_DTYPE
from lookback.items import spaces
from lookback.items.generators import has_plain_state
from lookback.items.stand_ins import Stacked
from lookback.items.structure import place as place_of
from lookback.items.values import FOREIGN, check_depth, from_tensor, object_array
from lookback.packed.episodes import Episodes
from lookback.replay.buffer import ReplayBuffer
from lookback.replay.frozen import FrozenLeaf
from lookback.states import Stateful
from lookback.text import printable

CLASSES: dict[str, type[Stateful]] = {
    "buffer": InfiniteLookbackBuffer,
    "single_agent_episode": SingleAgentEpisode,
    "multi_agent_episode": MultiAgentEpisode,
    "replay_buffer": ReplayBuffer,
    "episodes": Episodes,
}
COLLECTIONS: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
# A type is of the first kind that it is a subclass of.
_KINDS: dict[str, type] = {
    "none": type(None),
    "scalar": np.generic,
    "bool": bool,
    "int": int,
    "float": float,
    "complex": complex,
    "str": str,
    "bytes": bytes,
    "array": np.ndarray,
    "dict": dict,
    "deque": deque,
    "graph": GraphInstance,
    "space": Space,
    "generator": np.random.Generator,
    **COLLECTIONS,
    **CLASSES,
}


class Unsavable(Exception):
    """Something has no plain form. Columns do not know their place, so `plain` goes and finds it."""


class State(NamedTuple):
    """An object that has been replaced by its state."""

    kind: str
    state: dict[str, Any]


class Deferred:
    """Stands for a replay buffer as it was. Its state is put together when it is saved."""

    def __init__(self, state: Callable[[], dict[str, Any]]) -> None:
        self._state_to_save = state


_EXACT: dict[type, str | None] = {base: kind for kind, base in _KINDS.items()}
_EXACT[State] = "state"
_EXACT[Stacked] = _EXACT[FrozenLeaf] = "array"
_EXACT[Deferred] = "replay_buffer"


def kind_of(cls: type) -> str | None:
    """What docs/formats/checkpoint-format.md calls values of this type; None if they have no plain form."""
    if cls in _EXACT or cls.__name__ == "MaskedArray":  # Its mask would be lost. Importing numpy.ma is slow.
        return _EXACT.get(cls)
    return next((k for k, base in _KINDS.items() if issubclass(cls, base)), None)


def replay_buffers_in(value: Any, depth: int = 0) -> list[ReplayBuffer]:
    """The replay buffers within a value.

    It also refuses a list that holds itself. The encoder goes level by level, and could run out of memory first.
    """
    if isinstance(value, ReplayBuffer):
        return [value]
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":
        value = list(value.flat)
    if not isinstance(value, (dict, list, tuple, deque)):
        return []
    check_depth(depth + 1)
    entries = value.values() if isinstance(value, dict) else value
    return [replay for entry in entries for replay in replay_buffers_in(entry, depth + 1)]


def is_container(value: Any, kind: str | None) -> bool:
    """Whether a value of this kind holds other values, and is no dict."""
    return kind in COLLECTIONS or kind in ("graph", "deque") or (kind == "array" and value.dtype.kind == "O")


def entries_of(container: Any) -> Iterable[Any]:
    """The entries of a container. It refuses a set that could not be loaded."""
    if isinstance(container, (set, frozenset)):
        check_keys(container)
    return container.flat if isinstance(container, np.ndarray) else container


def with_entries(container: Any, kind: str | None, entries: list[Any]) -> Any:
    """A container of the same kind and shape that holds these entries."""
    if kind == "array":
        return object_array(entries).reshape(container.shape)
    if kind == "deque":
        return deque(entries, container.maxlen)
    return GraphInstance(*entries) if kind == "graph" else COLLECTIONS[str(kind)](entries)


def check_keys(keys: Iterable[Any]) -> None:
    """Refuse keys, or members of a set, that would load as something that cannot be one."""
    for key in keys:
        kind = kind_of(type(key))
        if kind in ("tuple", "frozenset"):
            check_keys(key)
        elif (
            kind in ("list", "set", "dict", "deque", "array", "space", "graph", *CLASSES)
            or from_tensor(key) is not None
        ):
            raise TypeError(f"expected keys and members of sets that are plain values, found {shown(key)}")


def plain(value: Any, skip_unknown: bool, name: str, remedy: str, warn: Callable[[str], None] = warn) -> Any:
    """The value with tensors as arrays, and without what has no plain form if that may be skipped."""
    skipped: list[str] = []
    result = plain_part(value, name, skipped)
    if skipped and not skip_unknown:
        raise TypeError(printable(f"{skipped[0]} has no plain form; {remedy}"))
    warn_of_skipped(skipped, warn)
    return result


def plain_part(value: Any, name: str, skipped: list[str]) -> Any:
    """The value less what has no plain form. The place of each such thing is added to `skipped`."""
    return _plain(value, name, skipped, True)


def warn_of_skipped(skipped: list[str], warn: Callable[[str], None] = warn) -> None:
    if skipped:
        more = f" and {len(skipped) - 1} more like it" if skipped[1:] else ""
        warn(f"not saved, for lack of a plain form: {skipped[0]}{more}")


def _plain(value: Any, place: str, skipped: list[str], is_users: bool) -> Any:
    """A skipped value becomes None, which keeps lists aligned and states whole. In a user's dict its key goes too."""
    kind = kind_of(type(value))
    if kind in CLASSES:
        return State(str(kind), _plain(value._state_to_save(), place, skipped, False))
    if kind == "space":
        return _plain_space(value, place, skipped)
    if kind == "dict":
        return _plain_dict(value, place, skipped, is_users)
    if is_container(value, kind):
        entries = enumerate(entries_of(value))
        return with_entries(value, kind, [_plain(entry, f"{place}[{at}]", skipped, is_users) for at, entry in entries])
    if kind in (None, "array", "scalar") and (array := from_tensor(value)) is not None:
        return array[()] if kind == "scalar" else array
    is_odd_array = kind in ("array", "scalar") and not is_plain_dtype(value.dtype)
    if kind is None or is_odd_array or (kind == "generator" and not has_plain_state(value)):
        skipped.append(f"{place}, of type {type(value).__name__},")
        return None
    return value


def _plain_dict(value: dict[Any, Any], place: str, skipped: list[str], is_users: bool) -> dict[Any, Any]:
    """`is_users` is false for a dict that belongs to a state."""
    result = {}
    for key, entry in value.items():
        is_items = not is_users and key == "data"
        holds_users = is_users or key == "custom_data" or (is_items and value.get("infos") is True)
        holds_users |= key == "infos" and isinstance(entry, np.ndarray)  # Those of packed episodes.
        cleaned = _plain(entry, place if is_items else f"{place}[{key!r}]", skipped, holds_users)
        bad_keys: list[str] = []
        _plain(key, f"a key of {place}", bad_keys, True)
        if bad_keys and not is_users:
            raise TypeError(f"{bad_keys[0]} has no plain form, and cannot be left out")
        skipped += bad_keys
        was_skipped = cleaned is None and entry is not None
        if not bad_keys and not (was_skipped and is_users):
            result[key] = cleaned
    return result


def is_plain_dtype(dtype: np.dtype[Any]) -> bool:
    return dtype.isbuiltin != FOREIGN and PLAIN_DTYPE.fullmatch(dtype.str) is not None


def _plain_space(space: Space[Any], where: str, skipped: list[str]) -> Space[Any] | None:
    own = [(path, part) for path, part in spaces.parts_of(space) if not spaces.has_plain_form(part)]
    skipped += [f"{place_of(where, path)}, of type {type(part).__name__}," for path, part in own]
    return spaces.without_own_types(space) if own else space
