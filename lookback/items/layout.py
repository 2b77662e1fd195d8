"""The layout of a field's items: their structure, and the dtype and shape of each leaf."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from lookback.arguments import shown
from lookback.items import accessors
from lookback.items.accessors import BUILTIN_TYPES, Leaf
from lookback.items.conformance import conformed
from lookback.items.dtypes import DType
from lookback.items.ragged import how_to_declare
from lookback.items.spaces import Space, blank
from lookback.items.structure import LEAF, Structure, flatten, is_branch, leaves_of, place, structure_of
from lookback.items.values import Array, as_numbers, copy_value, numbers_in, object_array
from lookback.text import printable


class Layout:
    """Turns items into one array per leaf, and back. Layouts never change, and equal ones are usually shared.

    `build`, `read` and `write` are generated; see `accessors`.
    """

    def __init__(self, structure: Structure, leaves: tuple[Leaf, ...]) -> None:
        self.structure = structure
        self.leaves = leaves
        self.paths = [path for path, _ in leaves_of(structure)]
        self.opaque = [opaque for _, opaque in leaves_of(structure)]
        self.dtypes = [leaf.dtype for leaf in leaves]
        self.has_objects = any(leaf.dtype.kind == "O" for leaf in leaves)
        self.is_array = structure.kind is None and not self.has_objects
        self.is_vector = self.is_array and leaves[0].shape != ()  # An array with at least one axis.
        self.is_ragged = self.opaque == [True]  # Each item is one object, whose length may vary.
        self.item_bytes = sum(leaf.nbytes for leaf in leaves)
        self.build = accessors.builder(structure)
        self.read = accessors.reader(structure, leaves)
        self.write = accessors.writer(structure, leaves)

    def __reduce__(self) -> tuple[Any, ...]:
        return layout_for, (self.structure, self.leaves)

    def __deepcopy__(self, memo: dict[int, Any]) -> Layout:
        return self

    @cached_property
    def as_arrays(self) -> Layout:
        """This layout with its Python numbers read as NumPy's."""
        return self.with_builtins([False] * len(self.leaves))

    def with_builtins(self, builtins: Sequence[bool]) -> Layout:
        return self._with(self.dtypes, builtins)

    def with_dtypes(self, dtypes: Sequence[DType]) -> Layout:
        return self._with(dtypes, [leaf.builtin for leaf in self.leaves])

    def _with(self, dtypes: Sequence[DType], builtins: Sequence[bool]) -> Layout:
        leaves = [
            Leaf(dtype, leaf.shape, builtin and dtype in BUILTIN_TYPES)
            for leaf, dtype, builtin in zip(self.leaves, dtypes, builtins, strict=True)
        ]
        return layout_for(self.structure, tuple(leaves))

    def allocate(self, rows: int) -> list[Array]:
        """Zero leaves for `rows` items."""
        return [np.zeros((rows, *shape), dtype) for dtype, shape, _ in self.leaves]

    def concatenated(self, parts: Sequence[Sequence[Array]]) -> list[Array]:
        """The leaves of several runs of items end to end, in this layout's dtypes, which must hold them."""
        by_leaf = zip(zip(*parts, strict=True), self.dtypes, strict=True)
        return [np.concatenate(leaves, dtype=dtype, casting="unsafe") for leaves, dtype in by_leaf]

    def conformed(self, value: Any, space: Space | None, is_batch: bool = False, name: str = "item") -> Any:
        """A value in the structure of its space, unless this layout is of data that was stored in another."""
        result = conformed(value, space, is_batch, name)
        if result is not value:
            try:
                flatten(self.structure, result, "")
            except ValueError:
                return value
        return result

    def split_item(self, item: Any, name: str, space: Space | None = None) -> list[Array]:
        """The leaves of an item, each as one row. They have this layout's shapes, but their own dtypes."""
        values = flatten(self.structure, self.conformed(item, space, name=name), name)
        return self._checked(list(map(_one_row, values, self.opaque)), name)

    def split_batch(self, batch: Any, name: str, space: Space | None = None) -> list[Array]:
        """The leaves of a batch, time first. They have this layout's shapes, but their own dtypes."""
        return self._checked(_rows(self.structure, self.conformed(batch, space, True, name), name), name)

    def aligned(self, other: Layout, leaves: list[Array], name: str) -> list[Array]:
        """Leaves of another layout in the order of this one's. Only dtypes and the order of keys may differ."""
        if other is self:
            return leaves
        if other.structure != self.structure:
            leaves = flatten(self.structure, other.build(leaves), name)
            if any(map(is_branch, leaves)):
                raise ValueError(f"{name}: expected items like {self}, found {other}")
        return self._checked(leaves, name)

    def items(self, arrays: list[Array], count: int) -> list[Any]:
        """Arrays with time first as a list of items, whose leaves are views of them."""
        rows = [a.tolist() if leaf.builtin and a.ndim == 1 else a for a, leaf in zip(arrays, self.leaves, strict=True)]
        if self.paths == [()]:
            return list(rows[0])
        return [self.build([leaf[row] for leaf in rows]) for row in range(count)]

    def __str__(self) -> str:
        return printable(_SHORT.repr(self.build([_Label(_label(leaf)) for leaf in self.leaves])))

    def _checked(self, arrays: list[Array], name: str) -> list[Array]:
        for array, leaf, path in zip(arrays, self.leaves, self.paths, strict=True):
            if array.shape[1:] != leaf.shape:
                is_object = array.shape == (1,) and array.dtype.kind == "O"
                found = shown(array[0]) if is_object else array.shape[1:]
                is_ragged = array.ndim == len(leaf.shape) + 1 and array.shape[2:] == leaf.shape[1:]
                hint = how_to_declare(name) if is_ragged or _has_arrays(array) else ""
                raise ValueError(f"{place(name, path)}: expected shape {leaf.shape}, found {found}{hint}")
        return arrays


@lru_cache(maxsize=1024)
def layout_for(structure: Structure, leaves: tuple[Leaf, ...]) -> Layout:
    """The shared layout of these leaves."""
    return Layout(structure, leaves)


def layout_of_arrays(structure: Structure, arrays: Sequence[Array]) -> Layout:
    """The layout of the items in the rows of these arrays."""
    return layout_for(structure, tuple([Leaf(array.dtype, array.shape[1:]) for array in arrays]))


def layout_of_item(item: Any) -> Layout:
    return split_item(item, None, "item")[0]


def layout_of_plain(item: Any, space: Space | None) -> Layout | None:
    """What `split_item` gives, in less time, for a Python number or a numeric array in a space that does not nest."""
    if space is not None and type(space) not in (Box, Discrete):
        return None
    if type(item) is np.ndarray and item.dtype.kind in "biuf" and item.dtype.isbuiltin == 1:
        return layout_for(LEAF, (Leaf(item.dtype, item.shape),))
    return _OF_NUMBERS.get(type(item))


def layout_of_space(space: Space) -> Layout:
    return split_item(blank(space), space, "space")[0]


def layout_before_items(space: Space | None, example: Any = None) -> Layout:
    """The layout of a field that has no items yet: its space's, else the example's, else that of a float."""
    if space is not None:
        return layout_of_space(space)
    return layout_of_item(0.0 if example is None else example)


def split_item(item: Any, space: Space | None, name: str) -> tuple[Layout, list[Array]]:
    """The layout of an item, and its leaves, each as one row that may share the item's memory."""
    item = conformed(item, space, name=name)
    structure = structure_of(item, space)
    rows, leaves = [], []
    for value, (_, opaque) in zip(flatten(structure, item, name), leaves_of(structure), strict=True):
        row = _one_row(value, opaque)
        rows.append(row)
        leaves.append(Leaf(row.dtype, row.shape[1:], builtin=BUILTIN_TYPES.get(row.dtype) is type(value)))
    return layout_for(structure, tuple(leaves)), rows


def split_batch(batch: Any, space: Space | None, name: str) -> tuple[Layout, list[Array]]:
    """The layout of a batch's items, and its leaves, which may share the batch's memory."""
    batch = conformed(batch, space, True, name)
    structure = structure_of(batch, space)
    arrays = _rows(structure, batch, name)
    return layout_of_arrays(structure, arrays), arrays


def own_item(item: Any, space: Space | None, name: str) -> Any:
    """A copy of an item in the form that a read gives it, for items that share no layout."""
    item = conformed(item, space, name=name)
    structure = structure_of(item, space)
    leaves = []
    for value, (_, opaque) in zip(flatten(structure, item, name), leaves_of(structure), strict=True):
        numbers = as_numbers(value) if isinstance(value, list) and not opaque else None
        leaves.append(copy_value(value) if numbers is None else numbers)
    return accessors.builder(structure)(leaves)


def _has_arrays(leaf: Array) -> bool:
    """Whether a leaf holds arrays as objects."""
    return leaf.dtype.kind == "O" and leaf.size > 0 and isinstance(leaf.flat[0], (np.ndarray, list))


def _one_row(value: Any, opaque: bool) -> Array:
    numbers = None if opaque else as_numbers(value)
    return object_array([copy_value(value)]) if numbers is None else numbers[None]


def _rows(structure: Structure, batch: Any, name: str) -> list[Array]:
    arrays: list[Array] = []
    for value, (path, opaque) in zip(flatten(structure, batch, name), leaves_of(structure), strict=True):
        if not isinstance(value, (list, tuple)) and not getattr(value, "shape", ()):
            raise TypeError(
                f"{place(name, path)}: expected a list of items, or arrays with one row per item; found {shown(value)}"
            )
        array = _many_rows(value, opaque)
        if arrays and len(array) != len(arrays[0]):
            raise ValueError(f"{place(name, path)}: expected {len(arrays[0])} rows like the rest, found {len(array)}")
        arrays.append(array)
    return arrays


def _many_rows(value: Any, opaque: bool) -> Array:
    is_array = isinstance(value, np.ndarray)
    if is_array and value.dtype.kind == "O":
        return copy_value(value)  # type: ignore[no-any-return]
    numbers = None if opaque else numbers_in(value)
    if numbers is not None:
        return numbers
    is_text = is_array and value.ndim == 1 and value.dtype.kind in "SU"
    return object_array(map(copy_value, value.tolist() if is_text else value))


class _Label(str):
    """Text whose repr has no quotes, for showing a leaf within a dict or tuple."""

    def __repr__(self) -> str:
        return str(self)


def _label(leaf: Leaf) -> str:
    return leaf.dtype.name + (str(list(leaf.shape)) if leaf.shape else "")


_OF_NUMBERS = {kind: layout_for(LEAF, (Leaf(np.dtype(kind), (), builtin=True),)) for kind in (int, float)}
_SHORT = reprlib.Repr()
_SHORT.maxlevel = 3
_SHORT.maxdict = _SHORT.maxtuple = 6
