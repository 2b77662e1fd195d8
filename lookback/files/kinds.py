"""The kinds of value that a file can hold, and what to do about any other."""

from __future__ import annotations

import warnings
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import GraphInstance, Space

from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.single import SingleAgentEpisode
from lookback.files.archive import PLAIN_DTYPE
from lookback.items import spaces
from lookback.items.values import check_depth, from_tensor, object_array
from lookback.replay.buffer import ReplayBuffer
from lookback.states import Stateful

CLASSES: dict[str, type[Stateful]] = {
    "buffer": InfiniteLookbackBuffer,
    "single_agent_episode": SingleAgentEpisode,
    "multi_agent_episode": MultiAgentEpisode,
    "replay_buffer": ReplayBuffer,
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
    **COLLECTIONS,
    **CLASSES,
}


class Unsavable(Exception):
    """Something has no plain form. Columns do not know their place, so `plain` goes and finds it."""


class State(NamedTuple):
    """An object that has been replaced by its state."""

    kind: str
    state: dict[str, Any]


_EXACT: dict[type, str | None] = {base: kind for kind, base in _KINDS.items()}
_EXACT[State] = "state"


def kind_of(cls: type) -> str | None:
    if cls in _EXACT or cls.__name__ == "MaskedArray":  # Its mask would be lost. Importing numpy.ma is slow.
        return _EXACT.get(cls)
    return next((k for k, base in _KINDS.items() if issubclass(cls, base)), None)


def check_nesting(value: Any, depth: int = 0) -> None:
    """Depth first, as columns are not: a list that holds itself twice would double at every level."""
    if isinstance(value, (dict, list, tuple, deque)) or (isinstance(value, np.ndarray) and value.dtype.kind == "O"):
        check_depth(depth + 1)
        for entry in value.values() if isinstance(value, dict) else value.flat if hasattr(value, "flat") else value:
            check_nesting(entry, depth + 1)


def plain(value: Any, skip_unknown: bool) -> Any:
    """The value with tensors as arrays, and without what has no plain form if that may be skipped."""
    skipped: list[str] = []
    result = _plain(value, "value", skipped, True)
    if skipped and not skip_unknown:
        raise TypeError(f"{skipped[0]} has no plain form; remove it, or pass skip_unknown=True to leave it out")
    if skipped:
        more = f", and {len(skipped) - 1} more like it" if skipped[1:] else ""
        warnings.warn(f"not saved, for lack of a plain form: {skipped[0]}{more}", stacklevel=3)
    return result


def _plain(value: Any, place: str, skipped: list[str], is_users: bool) -> Any:
    """A skipped value becomes None, which keeps lists aligned and states whole. In a user's dict its key goes too."""
    kind = kind_of(type(value))
    if kind in CLASSES:
        return State(str(kind), _plain(value._state(False), place, skipped, False))
    if kind == "dict":
        result = {}
        for key, entry in value.items():
            inner = is_users or key == "custom_data" or (key == "data" and value.get("infos") is True)
            where = place if not is_users and key == "data" else f"{place}[{key!r}]"
            cleaned, bad_keys = _plain(entry, where, skipped, inner), list[str]()
            _plain(key, f"a key of {place}", bad_keys, True)
            if bad_keys and not is_users:
                raise TypeError(f"{bad_keys[0]} has no plain form, and cannot be left out")
            skipped += bad_keys
            if not bad_keys and (cleaned is not None or entry is None or not is_users):
                result[key] = cleaned
        return result
    if kind in COLLECTIONS or kind in ("graph", "deque") or (kind == "array" and value.dtype.kind == "O"):
        entries = value.flat if kind == "array" else value
        found = [_plain(entry, f"{place}[{index}]", skipped, is_users) for index, entry in enumerate(entries)]
        if kind == "array":
            return object_array(found).reshape(value.shape)
        if kind == "deque":
            return deque(found, value.maxlen)
        return GraphInstance(*found) if kind == "graph" else COLLECTIONS[str(kind)](found)
    if kind is None and (array := from_tensor(value)) is not None:
        return array
    if kind is None or (kind in ("array", "scalar") and not is_plain_dtype(value.dtype)) or _is_custom_space(value):
        skipped.append(f"{place}, of type {type(value).__name__},")
        return None
    return value


def is_plain_dtype(dtype: np.dtype[Any]) -> bool:
    return PLAIN_DTYPE.fullmatch(dtype.str) is not None


def _is_custom_space(value: Any) -> bool:
    def has_object(described: Any) -> bool:
        return isinstance(described, Space) or any(map(has_object, (described or {}).get("parts", ())))

    return isinstance(value, Space) and has_object(spaces.to_plain(value))
