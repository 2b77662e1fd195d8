"""Infos and extras as the columns that Minari stores, and back."""

from __future__ import annotations

from typing import Any

import numpy as np

from lookback.items.values import Array, as_numbers
from lookback.recording.infos import unpacked

Lost = dict[str, None]  # The places of what Minari cannot hold, in order.


def is_name(key: Any) -> bool:
    """Whether every format takes this as a key. HDF5 reads a slash as a level."""
    return isinstance(key, str) and key not in ("", ".") and not {"/", "\0"} & set(key)


def columns_of(infos: list[Any], where: str, lost: Lost) -> dict[str, Any]:
    """An array per key, as vector envs pack infos: a key that some steps lack has zeros there, and a mask `_key`."""
    if not all(isinstance(info, dict) for info in infos):
        lost[where] = None
        return {}
    result: dict[str, Any] = {}
    for key in {key: None for info in infos for key in info}:
        present, place = [info[key] for info in infos if key in info], f"{where}[{key!r}]"
        mask = np.array([key in info for info in infos])
        column: Any = None
        if is_name(key) and all(isinstance(value, dict) for value in present):
            column = columns_of([info.get(key, {}) for info in infos], place, lost) or None
        elif is_name(key):
            column = _column(present, mask)
        if column is None:
            lost[place] = None
        else:
            result |= {key: column} if mask.all() else {key: column, f"_{key}": mask}
    return result


def _column(present: list[Any], mask: Array) -> Array | None:
    if all(isinstance(value, str) and "\0" not in value for value in present):
        column = np.full(len(mask), "", object)
        column[mask] = list(map(str, present))
        return column
    numbers = None if any(isinstance(value, (tuple, list)) for value in present) else as_numbers(present)
    if numbers is None or numbers.dtype.kind == "O":
        return None
    column = np.zeros((len(mask), *numbers.shape[1:]), numbers.dtype)
    column[mask] = numbers
    return column


def stored_form(columns: dict[str, Any], rows: slice, is_flat: bool, prefix: str = "") -> dict[str, Any]:
    """Some rows of the columns. Minari's Arrow formats read back neither nested dicts nor flat arrays, but lists."""
    result: dict[str, Any] = {}
    for key, column in columns.items():
        if isinstance(column, dict):
            inner = stored_form(column, rows, is_flat, f"{prefix}{key}/" if is_flat else "")
            result |= inner if is_flat else {key: inner}
        else:
            as_list = column.dtype.kind == "O" or (is_flat and column.ndim == 1)
            result[prefix + key] = list(column[rows]) if as_list else column[rows]
    return result


def nested(columns: dict[str, Any]) -> dict[str, Any]:
    """The columns that `stored_form` made flat."""
    result: dict[str, Any] = {}
    for name, column in columns.items():
        *path, last = name.split("/")
        level = result
        for key in path:
            level = level.setdefault(key, {})
        level[last] = column
    return result


def infos_of(columns: dict[str, Any], count: int) -> list[Any]:
    """The info of each row."""
    return unpacked(_with_text(columns), count)


def _with_text(column: Any) -> Any:
    """HDF5 gives text back as bytes, and Arrow as NumPy's strings."""
    if isinstance(column, dict):
        return {key: _with_text(inner) for key, inner in column.items()}
    if not isinstance(column, np.ndarray) or column.ndim != 1 or column.dtype.kind not in "OU":
        return column
    return [entry.decode(errors="surrogateescape") if isinstance(entry, bytes) else entry for entry in column.tolist()]
