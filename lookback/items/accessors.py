"""Straight-line functions that read and write items of one layout, generated as `dataclasses` generates `__init__`.

A loop over the leaves of a small nested item costs more than copying them. Keys, types and shapes reach the generated
code as variables, never as text.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from lookback.items.dtypes import DType
from lookback.items.structure import Structure
from lookback.items.values import Array, copy_value

BUILTIN_TYPES: dict[DType, type] = {np.dtype(kind): kind for kind in (bool, int, float, complex)}


class Leaf(NamedTuple):
    """The dtype and shape of one leaf of an item. With `builtin`, it came as a Python number and reads as one."""

    dtype: DType
    shape: tuple[int, ...]
    builtin: bool = False


class _Source:
    """The text of one function, and the values that it refers to."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.values: dict[str, Any] = {"ndarray": np.ndarray, "copy_value": copy_value}

    def name(self, value: Any) -> str:
        name = f"v{len(self.values)}"
        self.values[name] = value
        return name

    def function(self, text: str) -> Any:
        exec(compile(text, "<lookback accessor>", "exec"), self.values)
        return self.values["function"]

    def item(self, structure: Structure, leaves: Iterator[str]) -> str:
        """An expression that builds an item from expressions for its leaves."""
        if structure.kind in (None, object):
            return next(leaves)
        parts = [self.item(child, leaves) + "," for child in structure.children]
        if structure.kind is dict:
            return "{" + "".join(f"{self.name(k)}: {p}" for k, p in zip(structure.keys, parts, strict=True)) + "}"
        return ("" if structure.kind is tuple else self.name(structure.kind)) + "(" + "".join(parts) + ")"

    def unpack(self, structure: Structure, variable: str) -> list[str]:
        """Add the lines that take `variable` apart, and give the variables that then hold its leaves."""
        if structure.kind in (None, object):
            return [variable]
        kinds = self.name((dict, OrderedDict) if structure.kind is dict else (structure.kind,))
        self.lines.append(f"if type({variable}) not in {kinds} or len({variable}) != {len(structure.keys)}: return")
        leaves = []
        for index, (key, child) in enumerate(zip(structure.keys, structure.children, strict=True)):
            self.lines.append(f"{variable}_{index} = {variable}[{self.name(key)}]")
            leaves += self.unpack(child, f"{variable}_{index}")
        return leaves

    def require(self, variable: str, leaf: Leaf) -> None:
        """Add the line that gives up unless `variable` has just this dtype and shape."""
        dtype, shape = self.name(leaf.dtype), self.name(leaf.shape)
        other = f"type({variable}) is not ndarray or {variable}.shape != {shape}"
        other += f" or ({variable}.dtype is not {dtype} and {variable}.dtype != {dtype})"
        if leaf.dtype.kind == "O":
            other = "True" if leaf.shape else f"type({variable}) is not str"
        elif not leaf.shape:
            scalars = frozenset({leaf.dtype.type, BUILTIN_TYPES.get(leaf.dtype)})
            other = f"type({variable}) not in {self.name(scalars)} and ({other})"
        self.lines.append(f"if {other}: return")

    def guarded(self, parameters: str) -> Any:
        """The lines as a function. It gives up at a missing key, a full or read-only array, or a huge integer."""
        body = "".join(f"        {line}\n" for line in self.lines)
        errors = "(LookupError, ValueError, OverflowError)"
        return self.function(f"def function({parameters}):\n    try:\n{body}    except {errors}:\n        return")


@lru_cache(maxsize=1024)
def builder(structure: Structure) -> Callable[[Sequence[Any]], Any]:
    """`build(leaves)`: the item or batch with these leaves."""
    source = _Source()
    item = source.item(structure, (f"leaves[{index}]" for index in count()))
    return source.function(f"def function(leaves): return {item}")  # type: ignore[no-any-return]


def reader(structure: Structure, leaves: Sequence[Leaf]) -> Callable[[list[Array], int], Any]:
    """`read(arrays, row)`: a copy of the item in that row."""

    def expression(index: int, leaf: Leaf) -> str:
        if leaf.dtype.kind == "O":
            return f"copy_value(arrays[{index}][row])"
        return f"arrays[{index}]" + ("[row].copy()" if leaf.shape else ".item(row)" if leaf.builtin else "[row]")

    source = _Source()
    item = source.item(structure, map(expression, count(), leaves))
    return source.function(f"def function(arrays, row): return {item}")  # type: ignore[no-any-return]


def matcher(structure: Structure, leaves: Sequence[Leaf]) -> Callable[[Any], list[Any] | None]:
    """`match(item)`: the leaves of an item that needs no conversion, else None."""
    source = _Source()
    variables = source.unpack(structure, "item")
    for variable, leaf in zip(variables, leaves, strict=True):
        source.require(variable, leaf)
    source.lines.append(f"return [{', '.join(variables)}]")
    return source.guarded("item")  # type: ignore[no-any-return]


def writer(structure: Structure, leaves: Sequence[Leaf]) -> Callable[[list[Array], int, Any], bool | None]:
    """`write(arrays, row, item)`: True if the item needed no conversion and is now in that row, which must be spare."""
    source = _Source()
    for index, (variable, leaf) in enumerate(zip(source.unpack(structure, "item"), leaves, strict=True)):
        source.require(variable, leaf)
        source.lines.append(f"arrays[{index}][row] = {variable}")
    source.lines.append("return True")
    return source.guarded("arrays, row, item")  # type: ignore[no-any-return]
