"""Checks of plain arguments, so that each kind of mistake has one message."""

from __future__ import annotations

import importlib
import math
import numbers
import os
import reprlib
import struct
import sys
import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lookback.memory import check_memory
from lookback.text import printable

_FAR = 1 << 62  # Beyond any index or id, with room left to add a size in int64.

_OWN_MODULES = ("lookback", "contextlib")  # The frames of our context managers lie within contextlib's.
_BYTES_IN_LIST = 40  # Of a Python integer, and the pointer to it.


def shown(value: Any) -> str:
    """A value as a message quotes it: short, and with its type."""
    if value is None:
        return "None"
    one_line = reprlib.repr(value).replace("\n", " ")
    return printable(f"{type(value).__name__} {one_line}")


def is_integer(value: Any) -> bool:
    """Whether this is one integer of Python, NumPy, torch or JAX. A boolean is not."""
    if isinstance(value, (int, np.integer)):
        return not isinstance(value, bool)
    return getattr(value, "ndim", None) == 0 and "int" in str(getattr(value, "dtype", ""))


def integer(value: Any, name: str, least: int | None = 0) -> int:
    """The value as an int, which is `least` or more."""
    if type(value) is not int and not is_integer(value):
        raise TypeError(f"{name}: expected an integer, found {shown(value)}")
    if least is not None and value < least:
        raise ValueError(f"{name}: expected at least {least}, found {value}")
    return int(value)


def integer_array(values: Any, name: str) -> NDArray[np.int64]:
    """A list, tuple, range or array of integers as int64. An entry too large for that stays out of any range."""
    if isinstance(values, range):
        check_range(values, name)
    if isinstance(values, (list, tuple, range)):
        if list(map(type, values)).count(int) != len(values):
            values = [integer(entry, name, None) for entry in values]
        try:
            return np.frombuffer(struct.pack(f"{len(values)}q", *values), np.int64)  # Thrice as fast as np.array.
        except struct.error:
            return np.array([max(-_FAR, min(entry, _FAR)) for entry in values], np.int64)
    if not hasattr(values, "__array__") or isinstance(values, np.generic):
        raise TypeError(f"{name}: expected integers, found {shown(values)}")
    array = np.asarray(values)
    if array.ndim != 1 or (array.dtype.kind not in "iu" and array.size):
        raise TypeError(f"{name}: expected a flat array of integers, found {array.dtype} of shape {array.shape}")
    return (np.minimum(array, _FAR) if array.dtype == np.uint64 else array).astype(np.int64, copy=False)


def check_row_order(column: Any, name: str) -> None:
    """Refuse a column of pandas whose rows have been reordered. We go by position, where pandas goes by its index."""
    index = getattr(column, "index", None)
    if hasattr(index, "is_monotonic_increasing") and index.dtype.kind in "iu" and not index.is_monotonic_increasing:  # type: ignore[union-attr]
        raise ValueError(
            f"{name}: expected rows in their own order, found a column of pandas whose index is not ascending; "
            "call sort_index() on it, or to_numpy() if this order is right"
        )


def check_range(values: range, name: str) -> None:
    """Refuse a range that is too long to be spelled out as a list."""
    count = (values[-1] - values[0]) // values.step + 1 if values else 0  # `len` would overflow.
    check_memory(count * _BYTES_IN_LIST, f"{name}: {values}")


def number(value: Any, name: str, least: float = 0.0, most: float = 1.0) -> float:
    """The value as a finite float within the bounds."""
    if type(value) is not float and not isinstance(value, numbers.Real):
        raise TypeError(f"{name}: expected a number, found {shown(value)}")
    if not (least <= float(value) <= most and math.isfinite(value)):
        raise ValueError(f"{name}: expected a finite number from {least:g} to {most:g}, found {value}")
    return float(value)


def flag(value: Any, name: str) -> bool:
    """The value as a bool. Text and arrays of several entries are refused, though Python gives them a truth."""
    if value is True or value is False:
        return value
    if isinstance(value, (int, float, np.bool_, np.number)) or getattr(value, "shape", None) in ((), (1,)):
        return bool(value)
    raise TypeError(f"{name}: expected True or False, found {shown(value)}")


def mapping(value: Any, name: str) -> dict[Any, Any]:
    """An argument that is a dict, or None for an empty one."""
    if type(value) is dict:
        return value
    if value is not None and not isinstance(value, Mapping):
        raise TypeError(f"{name}: expected a dict, found {shown(value)}")
    return dict(value or {})


def path_name(value: Any, name: str) -> str:
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"{name}: expected a string or a Path, found {shown(value)}")
    return os.fsdecode(value)


def repeats(pad: Any) -> bool:
    """Whether `pad` asks to repeat an episode's first value, in place of zeros."""
    if not isinstance(pad, str) or pad not in ("zeros", "repeat"):
        raise ValueError(f"pad: expected 'zeros' or 'repeat', found {shown(pad)}")
    return pad == "repeat"


def warn(message: str) -> None:
    """A warning that points at the user's line, however deep within the package it is raised."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _OWN_MODULES:
        frame = frame.f_back
        level += 1
    warnings.warn(printable(message), stacklevel=level)


def optional_module(module: str, package: str | None = None, extra: str | None = None) -> ModuleType:
    """Import what an extra provides, or say which package to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        install = f"run: pip install '{package or module}'" + (f", or install the extra '{extra}'" if extra else "")
        raise ImportError(f"this needs {module} ({error}); {install}") from error
