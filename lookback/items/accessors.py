"""Straight-line functions that take items of one layout apart and put them together.

A loop over the leaves of a small nested item costs more than copying them, so these are generated, as `dataclasses`
generates `__init__`. Keys and types reach the generated code as variables, never as text. The samples below are
for the item `{"x": np.zeros(3, np.float32), "n": 1}`, with values written in place of those variables.

Each function that takes an item apart gives None if the item is not just as expected. Its caller then takes the general
way through `layout`, and a property test holds that the two ways agree.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lookback.items.dtypes import DType
from lookback.items.structure import Structure
from lookback.items.values import Array, as_numbers, copy_value

BUILTIN_TYPES: dict[DType, type] = {np.dtype(kind): kind for kind in (bool, int, float, complex)}


class Leaf(NamedTuple):
    """The dtype and shape of one leaf of an item. With `builtin`, it came as a Python number and reads as one."""

    dtype: DType
    shape: tuple[int, ...]
    builtin: bool = False

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


Shape: TypeAlias = tuple[Structure, tuple[Leaf, ...]]  # All that the generated code needs of a layout.


@lru_cache(maxsize=1024)
def builder(structure: Structure) -> Callable[[Sequence[Any]], Any]:
    """`build(leaves)`: the item or batch with these leaves.

    def function(leaves):
        return {"x": leaves[0], "n": leaves[1]}
    """
    code = _Code()
    code.add(f"return {code.built(structure, (f'leaves[{index}]' for index in count()))}")
    return code.function("leaves")


def reader(structure: Structure, leaves: Sequence[Leaf]) -> Callable[[list[Array], int], Any]:
    """`read(arrays, row)`: a copy of the item in that row.

    def function(arrays, row):
        return {"x": arrays[0][row].copy(), "n": arrays[1].item(row)}
    """

    def expression(index: int, leaf: Leaf) -> str:
        if leaf.dtype.kind == "O":
            return f"copy_value(arrays[{index}][row])"
        if leaf.shape:
            return f"arrays[{index}][row].copy()"
        return f"arrays[{index}].item(row)" if leaf.builtin else f"arrays[{index}][row]"

    code = _Code()
    code.add(f"return {code.built(structure, map(expression, count(), leaves))}")
    return code.function("arrays, row")


def writer(structure: Structure, leaves: Sequence[Leaf]) -> Callable[[list[Array], int, Any], bool | None]:
    """`write(arrays, row, item)`: True if the item is now in that row, which must be spare.

    def function(arrays, row, item):
        if type(item) not in (dict, OrderedDict) or len(item) != 2: return
        item_0 = item["x"]
        item_1 = item["n"]
        if type(item_0) is not ndarray or item_0.shape != (3,) or item_0.dtype != float32: return
        arrays[0][row] = item_0
        if type(item_1) is not int and type(item_1) is not int64 and (type(item_1) is not ndarray or ...): return
        arrays[1][row] = item_1
        return True
    """
    code = _Code()
    for index, (variable, leaf) in enumerate(zip(code.unpack(structure, "item"), leaves, strict=True)):
        code.require(variable, leaf)
        code.add(f"arrays[{index}][row] = {variable}")
    code.add("return True")
    return code.function("arrays, row, item", guarded=True)


def joint_writer(shapes: Sequence[Shape]) -> Callable[..., Callable[..., bool | None]]:
    """`bind(*stores, *arrays, entries)` gives a `writer` for several stores at once, each at the row of its `size`.

    The last store is a list, which takes any item. The leaves that `is_flat` names are bound as flat memoryviews.

    def function(store0, store1, array0, array1, entries):
        def write(given0, given1, item0, item1):
            if given0 is not store0 or given1 is not store1: return
            ...  # The lines of `writer` that unpack item0, and then:
            if type(item0_0) is not ndarray: return
            at = store0.size * 3
            array0[at : at + 3] = item0_0
            ...
            array1[store0.size] = item0_1
            entries[store1.size] = item1
            return True
        return write
    """
    code = _Code()
    fields = range(len(shapes) + 1)
    arrays: list[str] = []
    code.add("if " + " or ".join(f"given{field} is not store{field}" for field in fields) + ": return")
    for field, (structure, leaves) in enumerate(shapes):
        for variable, leaf in zip(code.unpack(structure, f"item{field}"), leaves, strict=True):
            arrays.append(f"array{len(arrays)}")
            if is_flat(leaf):
                code.add(f"if type({variable}) is not ndarray: return")
                code.add(f"at = store{field}.size * {leaf.shape[0]:d}")
                code.add(f"{arrays[-1]}[at : at + {leaf.shape[0]:d}] = {variable}")
            else:
                code.require(variable, leaf)
                code.add(f"{arrays[-1]}[store{field}.size] = {variable}")
    code.add(f"entries[store{fields[-1]}.size] = item{fields[-1]}")
    code.add("return True")
    code.nest("write", ", ".join(f"{kind}{field}" for kind in ("given", "item") for field in fields))
    return code.function(", ".join([*(f"store{field}" for field in fields), *arrays, "entries"]))


def is_flat(leaf: Leaf) -> bool:
    """Whether a memoryview takes this leaf. It checks the dtype and shape itself, in less time than NumPy copies."""
    return len(leaf.shape) == 1 and leaf.shape[0] > 0 and leaf.dtype.char in "fd"


def row_writer(shapes: Sequence[Shape], has_rows: bool) -> Callable[..., Callable[..., bool | None]]:
    """`bind(*arrays)` gives a `writer` for several values. If they have rows, their leaves may be tensors.

    The leaves that `is_number` names must then be bound as memoryviews, which check what they are given themselves.

    def function(array0, array1):
        def write(where, rows, item0):
            ...  # The lines of `writer`, but before the test of each leaf:
            if type(item0_0) is not ndarray: item0_0 = as_rows(item0_0)
        return write
    """
    code = _Code()
    arrays: list[str] = []
    for field, (structure, leaves) in enumerate(shapes):
        for variable, leaf in zip(code.unpack(structure, f"item{field}"), leaves, strict=True):
            arrays.append(f"array{len(arrays)}")
            if has_rows and is_number(leaf):
                code.add(f"if type({variable}) is not ndarray and ({variable} := as_rows({variable})) is None: return")
            elif has_rows:
                code.convert(variable, leaf, has_rows)
            else:
                code.require(variable, leaf)
            code.add(f"{arrays[-1]}[where] = {variable}")
    code.add("return True")
    code.nest("write", ", ".join(["where", "rows", *(f"item{field}" for field in range(len(shapes)))]))
    return code.function(", ".join(arrays))


def is_number(leaf: Leaf) -> bool:
    """Whether a leaf is one number, of a dtype that a memoryview takes."""
    return not leaf.shape and leaf.dtype.char in "?ilqfd" and leaf.dtype.isnative


@lru_cache(maxsize=256)
def packer(leaves: tuple[Leaf, ...]) -> Callable[[Iterable[Any]], bytes | None]:
    """`pack(values)`: their bytes end to end, if they are contiguous arrays of just these dtypes and shapes.

    def function(values):
        leaf0, leaf1 = values
        if type(leaf0) is not ndarray or leaf0.shape != (3,) or leaf0.dtype != float32: return
        ...
        return b"".join((leaf0, leaf1))
    """
    code = _Code()
    variables = "".join(f"leaf{index}, " for index in range(len(leaves)))
    code.add(f"{variables} = values")
    for index, leaf in enumerate(leaves):
        code.add(f"if {code.is_other_array(f'leaf{index}', leaf)}: return")
    code.add(f"try: return b''.join(({variables}))")
    code.add("except TypeError: return")
    return code.function("values")


def splitter(fields: dict[Any, Shape], has_rows: bool) -> Callable[..., dict[Any, list[Array]] | None]:
    """`split(values, rows)`: the leaves of each field's value, which has that many rows, or else is one item.

    def function(values, rows):
        if len(values) != 1: return
        field0 = values["obs"]
        ...  # The lines of `writer` that unpack it, and then for each leaf:
        if type(field0_0) is not ndarray: field0_0 = as_rows(field0_0)
        if field0_0 is None or field0_0.shape != (rows, 3) or field0_0.dtype != float32: return
        return {"obs": [field0_0, field0_1]}
    """
    code = _Code()
    entries = []
    code.add(f"if len(values) != {len(fields)}: return")
    for index, (name, (structure, leaves)) in enumerate(fields.items()):
        code.add(f"field{index} = values[{code.name(name)}]")
        variables = code.unpack(structure, f"field{index}")
        for variable, leaf in zip(variables, leaves, strict=True):
            code.convert(variable, leaf, has_rows)
        entries.append(f"{code.name(name)}: [{', '.join(variables)}]")
    code.add(f"return {{{', '.join(entries)}}}")
    return code.function("values, rows", guarded=True)


class _Code:
    """The lines of one function, and the values that they refer to."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._values: dict[str, Any] = {
            "type": type,  # A global is found faster than a builtin.
            "array": np.array,
            "ndarray": np.ndarray,
            "as_numbers": as_numbers,
            "as_rows": _as_rows,
            "copy_value": copy_value,
        }

    def add(self, line: str) -> None:
        self._lines.append(line)

    def name(self, value: Any) -> str:
        """A variable that holds this value."""
        name = f"v{len(self._values)}"
        self._values[name] = value
        return name

    def built(self, structure: Structure, leaves: Iterator[str]) -> str:
        """An expression that builds an item from expressions for its leaves."""
        if structure.kind in (None, object):
            return next(leaves)
        parts = [self.built(child, leaves) + "," for child in structure.children]
        if structure.kind is dict:
            return "{" + "".join(f"{self.name(k)}: {p}" for k, p in zip(structure.keys, parts, strict=True)) + "}"
        constructor = "" if structure.kind is tuple else self.name(structure.kind)
        return f"{constructor}({''.join(parts)})"

    def unpack(self, structure: Structure, variable: str) -> list[str]:
        """Add the lines that take `variable` apart, and give the variables that then hold its leaves."""
        if structure.kind in (None, object):
            return [variable]
        kinds = self.name((dict, OrderedDict) if structure.kind is dict else (structure.kind,))
        self.add(f"if type({variable}) not in {kinds} or len({variable}) != {len(structure.keys)}: return")
        leaves = []
        for index, (key, child) in enumerate(zip(structure.keys, structure.children, strict=True)):
            self.add(f"{variable}_{index} = {variable}[{self.name(key)}]")
            leaves += self.unpack(child, f"{variable}_{index}")
        return leaves

    def require(self, variable: str, leaf: Leaf) -> None:
        """Add the line that gives up unless `variable` has just this dtype and shape."""
        is_other = self.is_other_array(variable, leaf)
        if leaf.dtype.kind == "O":
            is_other = "True" if leaf.shape else f"type({variable}) is not str"
        elif not leaf.shape:
            if leaf.dtype == np.float64:  # An env may pay 0 and 0.5.
                is_other = f"({is_other}) and not (type({variable}) is int and abs({variable}) < {2**53})"
            for kind in dict.fromkeys([leaf.dtype.type, BUILTIN_TYPES.get(leaf.dtype, leaf.dtype.type)]):
                is_other = f"type({variable}) is not {self.name(kind)} and ({is_other})"
        self.add(f"if {is_other}: return")

    def is_other_array(self, variable: str, leaf: Leaf) -> str:
        """An expression that is true unless `variable` is an array of just this dtype and shape."""
        return f"type({variable}) is not ndarray or {self._differs(variable, leaf.dtype, self.name(leaf.shape))}"

    def convert(self, variable: str, leaf: Leaf, has_rows: bool) -> None:
        """Add the lines that make `variable` an array of rows, and give up unless it has this dtype and shape."""
        if leaf.dtype.kind == "O":
            return self.add("return")
        if has_rows:
            self.add(f"if type({variable}) is not ndarray: {variable} = as_rows({variable})")
        else:
            self.add(f"if type({variable}) is ndarray: {variable} = {variable}[None]")
            self.add(f"elif type({variable}) in {self._scalar_types(leaf)}: {variable} = array([{variable}])")
            self.add(f"elif ({variable} := as_numbers({variable})) is not None: {variable} = {variable}[None]")
        shape = f"({'rows' if has_rows else 1}, {', '.join(f'{size:d}' for size in leaf.shape)})"
        self.add(f"if {variable} is None or {self._differs(variable, leaf.dtype, shape)}: return")

    def nest(self, name: str, parameters: str) -> None:
        """Make the lines so far a guarded function within the function, which returns it."""
        self._lines = [f"def {name}({parameters}):", *_indented(_guarded(self._lines)), f"return {name}"]

    def function(self, parameters: str, guarded: bool = False) -> Callable[..., Any]:
        body = _guarded(self._lines) if guarded else self._lines
        text = "\n".join([f"def function({parameters}):", *_indented(body)])
        exec(compile(text, "<lookback accessor>", "exec"), self._values)
        return self._values["function"]  # type: ignore[no-any-return]

    def _scalar_types(self, leaf: Leaf) -> str:
        return self.name(frozenset({leaf.dtype.type, BUILTIN_TYPES.get(leaf.dtype, leaf.dtype.type)}))

    def _differs(self, variable: str, dtype: DType, shape: str) -> str:
        name = self.name(dtype)
        other_dtype = f"{variable}.dtype is not {name} and {variable}.dtype != {name}"
        return f"{variable}.shape != {shape} or ({other_dtype})"


def _as_rows(value: Any) -> Array | None:
    """A value as an array of numbers, or None. It first tries the usual case: a network's output on the CPU."""
    if type(value).__module__ == "torch":
        try:
            return value.numpy()  # type: ignore[no-any-return]
        except (AttributeError, RuntimeError, TypeError):
            pass
    return as_numbers(value)


def _guarded(lines: list[str]) -> list[str]:
    """Lines that give up at a missing key, a full or read-only array, or a huge integer."""
    return ["try:", *_indented(lines), "except (LookupError, ValueError, OverflowError):", "    return"]


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
