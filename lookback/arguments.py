"""Checks of plain arguments, so that each kind of mistake has one message."""

from __future__ import annotations

import importlib
import math
import numbers
import reprlib
from types import ModuleType
from typing import Any

import numpy as np


def shown(value: Any) -> str:
    """A value as a message quotes it: short, and with its type."""
    return "None" if value is None else f"{type(value).__name__} {reprlib.repr(value)}"


def is_integer(value: Any) -> bool:
    """Whether this is a Python or NumPy integer. A boolean is not."""
    if isinstance(value, np.ndarray):
        return value.ndim == 0 and value.dtype.kind in "iu"
    return isinstance(value, (int, np.integer)) and not isinstance(value, bool)


def integer(value: Any, name: str, least: int | None = 0) -> int:
    """The value as an int, which is `least` or more."""
    if type(value) is not int and not is_integer(value):
        raise TypeError(f"{name}: expected an integer, found {shown(value)}")
    if least is not None and value < least:
        raise ValueError(f"{name}: expected at least {least}, found {value}")
    return int(value)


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


def repeats(pad: Any) -> bool:
    """Whether `pad` asks to repeat an episode's first value, in place of zeros."""
    if not isinstance(pad, str) or pad not in ("zeros", "repeat"):
        raise ValueError(f"pad: expected 'zeros' or 'repeat', found {shown(pad)}")
    return pad == "repeat"


def optional_module(module: str, package: str | None = None) -> ModuleType:
    """Import what an extra provides, or say which package to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this needs {module} ({error}); run: pip install '{package or module}'") from error
