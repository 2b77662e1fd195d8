"""Copying and comparing what users hand in, and turning one leaf into an array."""

from __future__ import annotations

import copy
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from lookback.arguments import check_range
from lookback.items.stand_ins import Stacked

Array: TypeAlias = NDArray[Any]

MAX_DEPTH = 64
NUMERIC_KINDS = "biufc"
FOREIGN = 2  # What `dtype.isbuiltin` is for a type that another library has added to NumPy.
IMMUTABLE = frozenset(
    {int, float, bool, complex, str, bytes, type(None)} | {np.dtype(code).type for code in "?bBhHiIlLqQefdgFDGSU"}
)


def check_depth(depth: int) -> None:
    """Stop a walk through a value that nests without end."""
    if depth > MAX_DEPTH:
        raise ValueError(f"expected nesting of at most {MAX_DEPTH} levels, found more (or a value that holds itself)")


def copy_value(value: Any, keep_objects: bool = False, depth: int = 0) -> Any:
    """A copy of containers and arrays to every depth. Other objects are deep-copied, unless `keep_objects`."""
    kind = type(value)
    if kind in IMMUTABLE:
        return value
    if isinstance(value, np.ndarray):
        if value.dtype.kind != "O":
            return value.copy()
        check_depth(depth + 1)
        return object_array([copy_value(v, keep_objects, depth + 1) for v in value.flat]).reshape(value.shape)
    if kind is Stacked:
        return own_objects([np.concatenate(value.parts)])[0]
    depth += 1
    check_depth(depth)
    if isinstance(value, dict):
        result = value.copy() if kind is dict else copy.copy(value)
        for key, entry in value.items():
            if type(entry) not in IMMUTABLE:
                result[key] = copy_value(entry, keep_objects, depth)
        return result
    if isinstance(value, (list, tuple, deque)):
        entries = [copy_value(entry, keep_objects, depth) for entry in value]
        if isinstance(value, tuple):
            return kind(*entries) if hasattr(value, "_fields") else tuple(entries)
        return deque(entries, value.maxlen) if isinstance(value, deque) else entries
    if isinstance(value, (set, bytearray, np.void)):
        return value.copy()
    if isinstance(value, Mapping) and not isinstance(value, Space):
        return copy_value(dict(value), keep_objects, depth - 1)
    if (array := from_tensor(value)) is not None:
        return array.copy()
    return value if keep_objects else copy.deepcopy(value)


def own_objects(leaves: list[Array]) -> list[Array]:
    """Leaves that were taken from a store, with copies of the stored objects that they still refer to."""
    return [copy_value(leaf) if leaf.dtype.kind == "O" else leaf for leaf in leaves]


def from_tensor(value: Any) -> Array | None:
    """A torch or JAX array in a dtype of NumPy's own, perhaps sharing its memory; None for anything else.

    What `jax.device_get` gives counts too: a NumPy array of a type that NumPy lacks, such as bfloat16.
    """
    if isinstance(value, (np.ndarray, np.generic)):
        return _in_numpys_dtype(np.asarray(value)) if value.dtype.type.__module__ == "ml_dtypes" else None
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch is not None and isinstance(value, torch.Tensor):
        if value.is_floating_point() and value.element_size() < 4 and value.dtype != torch.float16:
            value = value.float()  # NumPy lacks bfloat16 and float8; float32 holds them exactly.
        return np.asarray(value.numpy(force=True))
    if jax is not None and isinstance(value, jax.Array):
        array = np.asarray(value)
        return _in_numpys_dtype(array) if array.dtype.isbuiltin == FOREIGN else array
    return None


def _in_numpys_dtype(array: Array) -> Array:
    """The array in a dtype of NumPy's own that holds all its values, such as float32 for bfloat16."""
    name = array.dtype.name
    return array.astype(np.int8 if "int" in name else np.complex64 if "complex" in name else np.float32)


def object_array(entries: Iterable[Any]) -> Array:
    """A flat array with one object per entry, whatever the entries hold."""
    return np.fromiter(entries, object)


def as_one_object(value: Any, dtype: Any) -> Array:
    """Wrap a value as one object for `__array__`, so that NumPy does not look into something that has a length."""
    if dtype is not None and np.dtype(dtype).kind != "O":
        raise TypeError(f"NumPy takes a {type(value).__name__} for one object; ask for a column, as in x['reward']")
    return object_array([value]).reshape(())


def as_numbers(value: Any) -> Array | None:
    """A number, or an array or list of them, as an exact array that may share its memory; else None."""
    if isinstance(value, (np.ndarray, np.generic)):
        if value.dtype.kind == "O":
            return as_numbers(value.tolist()) if value.size else None
        if hasattr(value, "mask"):
            return None
        if value.dtype.kind not in NUMERIC_KINDS or value.dtype.isbuiltin == FOREIGN:
            return from_tensor(value)
        return np.asarray(value, None if value.dtype.isnative else value.dtype.newbyteorder("="))
    if isinstance(value, (int, float, complex)):
        return np.asarray(value)
    return _list_as_numbers(value) if isinstance(value, list) else from_tensor(value)


def numbers_in(argument: Any) -> Array | None:
    """`as_numbers` for an argument that is no item, so that a tuple, a buffer or a column of pandas counts too."""
    if isinstance(argument, range):
        check_range(argument, "the argument")
    numbers = as_numbers(list(argument) if isinstance(argument, (tuple, range)) else argument)
    return as_numbers(np.asanyarray(argument)) if numbers is None and hasattr(argument, "__array__") else numbers


def _list_as_numbers(value: list[Any]) -> Array | None:
    if not IMMUTABLE.issuperset(map(type, value)):
        value = copy_value(value, keep_objects=True)  # Converts tensors, and stops at a list that holds itself.
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    if array.dtype.kind == "O":
        return array if all(isinstance(entry, (int, float, np.number)) for entry in array.flat) else None
    if array.dtype.kind == "f" and array.itemsize == 8 and (np.abs(array) >= 2.0**53).any():
        exact = np.array(value, object)  # NumPy rounds a big integer that stands beside a float.
        if any(isinstance(entry, (int, np.integer)) and int(entry) != int(float(entry)) for entry in exact.flat):
            return exact
    return as_numbers(array)


def equal(a: Any, b: Any, depth: int = 0) -> bool:
    """Whether two values are the same to every depth. NaN equals NaN, and dtypes do not count."""
    if a is b:
        return True
    if depth > 2 * MAX_DEPTH:
        return False
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(equal(a[key], b[key], depth + 1) for key in a)
    if isinstance(a, (np.ndarray, np.generic)) or isinstance(b, (np.ndarray, np.generic)):
        return _equal_arrays(a, b, depth)
    for kind in (list, tuple, deque):
        if isinstance(a, kind) and isinstance(b, kind):
            return len(a) == len(b) and all(equal(x, y, depth + 1) for x, y in zip(a, b, strict=True))
    if type(a) is type(b) and hasattr(a, "__dict__") and not callable(a) and _compares_by_fields(a):
        return equal(vars(a), vars(b), depth + 1)
    for one, other in ((a, b), (b, a)):
        if type(one) not in IMMUTABLE and (array := from_tensor(one)) is not None:
            return equal(array, copy_value(other, keep_objects=True), depth + 1)
    return bool(a == b or (a != a and b != b))


def _compares_by_fields(value: Any) -> bool:
    """Whether to compare an object by its attributes.

    Identity denies a copy, and a dataclass's `==` fails on arrays.
    """
    return all("__eq__" not in vars(cls) for cls in type(value).__mro__[:-1]) or hasattr(value, "__dataclass_fields__")


def _equal_arrays(a: Any, b: Any, depth: int) -> bool:
    try:
        a, b = np.asarray(a), np.asarray(b)
    except ValueError:
        return False
    if a.shape != b.shape:
        return False
    if a.dtype.kind == b.dtype.kind != "O":
        return bool(np.array_equal(a, b) or (a.dtype.kind in "fc" and np.array_equal(a, b, equal_nan=True)))
    # As Python objects, integers and floats compare exactly.
    return equal(a.ravel().tolist(), b.ravel().tolist(), depth + 1)
