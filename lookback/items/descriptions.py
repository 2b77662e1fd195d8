"""Describing any value in a few characters, for reprs and tables. Whatever is left out leaves a mark."""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from lookback.items.columns import is_finite
from lookback.text import shortened


class _Room(NamedTuple):
    """How much of a value is shown: the entries of each array, list or dict, and the characters of it all."""

    entries: int
    characters: int


_IN_CELL = _Room(entries=32, characters=400)
_IN_REPR = _Room(entries=6, characters=70)
_MOST_PRECISE_NUMBERS = 6  # The numbers of a larger array lose a digit.


def cell(value: Any) -> str:
    """A value as a table shows it. A small array is spelled out, and a large one says where it has a NaN."""
    return _fitted(value, _IN_CELL)


def brief(value: Any) -> str:
    """A value as a repr shows it, among others on one line."""
    return _fitted(value, _IN_REPR)


def labels_text(labels: Mapping[Any, Any]) -> str:
    """An episode's labels on one line, as in `task='pick', success=True`."""
    return ", ".join(f"{shortened(str(name), _IN_REPR.characters)}={cell(value)}" for name, value in labels.items())


def _fitted(value: Any, room: _Room) -> str:
    text = shortened(_described(value, room, digits=4), room.characters)
    is_hidden = "..." in text and not re.search(r"\b(nan|inf)\b", text) and not is_finite(value)
    return f"{text} with NaN or infinity" if is_hidden else text


def _described(value: Any, room: _Room, digits: int) -> str:
    if isinstance(value, (np.ndarray, np.generic)):
        if value.size > room.entries:
            return f"{value.dtype.name}{list(value.shape)}{_first_not_finite(np.asarray(value))}"
        digits = 4 if value.size <= _MOST_PRECISE_NUMBERS else 3
        value = value.tolist()
    if isinstance(value, Mapping):
        entries = [f"{key}: {_described(value[key], room, digits)}" for key in islice(value, room.entries)]
        return f"{{{_listed(entries, len(value))}}}"
    if isinstance(value, (list, tuple)):
        listed = _listed([_described(entry, room, digits) for entry in value[: room.entries]], len(value))
        return f"[{listed}]" if isinstance(value, list) else f"({listed})"
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    return repr(value[: room.characters] if isinstance(value, str) else value)


def _first_not_finite(array: np.ndarray[Any, Any]) -> str:
    if array.dtype.kind != "f" or not len(places := np.argwhere(~np.isfinite(array))):
        return ""
    more = f" and {len(places) - 1} more" if len(places) > 1 else ""
    return f" with {array[tuple(places[0])]} at {places[0].tolist()}{more}"


def _listed(entries: list[str], total: int) -> str:
    return ", ".join(entries if len(entries) == total else [*entries, "..."])
