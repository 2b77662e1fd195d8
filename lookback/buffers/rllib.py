"""The parts of RLlib's states that buffers and episodes share, read without Ray: their spaces, and their errors."""

from __future__ import annotations

import base64
import io
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from gymnasium import spaces

from lookback.items.spaces import Space
from lookback.items.values import Array

T = TypeVar("T")
State = Mapping[str, Any]


def converted(convert: Callable[[], T]) -> T:
    """Run a conversion of an RLlib state. A part that is missing or damaged is a `ValueError`."""
    try:
        return convert()
    except (AttributeError, KeyError, zlib.error) as error:
        raise ValueError(f"expected a whole state of RLlib's, found one that is not ({error!r})") from error


def space_from(state: State | None) -> Space | None:
    """The Gymnasium space that RLlib stored in this form."""
    if state is None:
        return None
    if state["space"] not in _SPACES:
        raise ValueError(f"expected a space among {list(_SPACES)}, found {state['space']!r}")
    return _SPACES[state["space"]](state)


def _array(text: str) -> Array:
    return np.load(io.BytesIO(zlib.decompress(base64.b64decode(text))))  # type: ignore[no-any-return]


_SPACES: dict[str, Callable[[Any], Space]] = {
    "box": lambda s: spaces.Box(_array(s["low"]), _array(s["high"]), tuple(s["shape"]), np.dtype(s["dtype"]).type),
    "discrete": lambda s: spaces.Discrete(s["n"], start=s.get("start", 0)),
    "multi-discrete": lambda s: spaces.MultiDiscrete(_array(s["nvec"]), s["dtype"]),
    "multi-binary": lambda s: spaces.MultiBinary(s["n"]),
    "text": lambda s: spaces.Text(s["max_length"], min_length=s["min_length"], charset=s["charset"]),
    "tuple": lambda s: spaces.Tuple([_SPACES[part["space"]](part) for part in s["spaces"]]),
    "dict": lambda s: spaces.Dict([(key, _SPACES[part["space"]](part)) for key, part in s["spaces"].items()]),
}
