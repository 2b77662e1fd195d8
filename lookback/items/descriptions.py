"""Describing any value in a few characters, for reprs and tables."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np

_MOST_ENTRIES = 6
_MOST_CHARACTERS = 70


def cell(value: Any) -> str:
    text = _short(value)
    return text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 3] + "..."


def _short(value: Any) -> str:
    if isinstance(value, (np.ndarray, np.generic)):
        if value.size > _MOST_ENTRIES:
            return f"{value.dtype.name}{list(value.shape)}"
        value = value.tolist()
    if isinstance(value, Mapping):
        entries = [f"{key}: {cell(value[key])}" for key in islice(value, _MOST_ENTRIES)]
        return f"{{{_listed(entries, len(value))}}}"
    if isinstance(value, (list, tuple)):
        listed = _listed(list(map(cell, value[:_MOST_ENTRIES])), len(value))
        return f"[{listed}]" if isinstance(value, list) else f"({listed})"
    if isinstance(value, float):
        return f"{value:.4g}"
    return repr(value[:_MOST_CHARACTERS] if isinstance(value, str) else value)


def _listed(entries: list[str], total: int) -> str:
    return ", ".join(entries if len(entries) == total else [*entries, "..."])
