"""The fields of a replay buffer: arrays of a fixed number of rows, and the checks of what is written to them."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, TypeAlias

import numpy as np

from lookback.batches.keys import check_extra_names
from lookback.items import dtypes
from lookback.items.layout import Layout, split_batch, split_item
from lookback.items.spaces import Space
from lookback.items.structure import place
from lookback.items.values import Array

Tables: TypeAlias = "dict[Any, Table]"

CORE = ("obs", "action", "reward", "terminated", "truncated")


class Table:
    """One array per leaf. With `fixed`, the dtypes were declared and never widen."""

    __slots__ = ("arrays", "fixed", "layout", "name")

    def __init__(self, name: Any, layout: Layout, arrays: list[Array], fixed: bool) -> None:
        self.name, self.layout, self.arrays, self.fixed = name, layout, arrays, fixed

    def split(self, value: Any, count: int | None) -> list[Array]:
        """The leaves of `count` items, or of one with no leading axis. Their shapes are checked, not their values."""
        layout, name = self.layout, str(self.name)
        leaves = layout.split_item(value, name) if count is None else layout.split_batch(value, name)
        if count is not None and leaves and len(leaves[0]) != count:
            raise ValueError(f"{name}: expected {count} rows, one per env, found {len(leaves[0])}")
        return leaves

    def holding(self, leaves: list[Array]) -> Table:
        """This table, or a widened copy if these values need one."""
        for index, array in enumerate(self.arrays):
            if leaves[index].dtype != array.dtype and not (self.fixed and dtypes.holds(array.dtype, leaves[index])):
                return self._widened(leaves)
        return self

    def _widened(self, leaves: list[Array]) -> Table:
        for array, leaf, path in zip(self.arrays, leaves, self.layout.paths, strict=True):
            if self.fixed and not dtypes.holds(array.dtype, leaf):
                found = next((v for v in leaf.reshape(-1, 1) if not dtypes.holds(array.dtype, v)), leaf.ravel())[0]
                raise ValueError(
                    f"{place(str(self.name), path)}: expected a value that {array.dtype} holds, found {found}"
                )
        wider = [dtypes.after_write(array, leaf) for array, leaf in zip(self.arrays, leaves, strict=True)]
        if wider == [array.dtype for array in self.arrays]:
            return self
        arrays = [array.astype(dtype, copy=False) for array, dtype in zip(self.arrays, wider, strict=True)]
        return Table(self.name, self.layout.with_dtypes(wider), arrays, False)

    def grow(self, rows: int) -> None:
        for index in range(len(self.arrays)):
            shape = (rows, *self.arrays[index].shape[1:])
            try:
                # The allocator remaps the pages, so gigabytes of frames are not copied.
                self.arrays[index].resize(shape)
            except ValueError:
                old, self.arrays[index] = self.arrays[index], np.zeros(shape, self.arrays[index].dtype)
                self.arrays[index][: len(old)] = old


class Draft:
    """The tables as they will be after one write. The buffer's own are left alone until it takes these."""

    __slots__ = ("_rows", "_settled", "tables")

    def __init__(self, tables: Tables, settled: bool, capacity: int, obs_rows: int) -> None:
        self.tables, self._settled, self._rows = tables, settled, (capacity, obs_rows)

    def check_names(self, names: Collection[Any]) -> None:
        """The first step stored, and `add_field`, fix the extra fields."""
        check_extra_names(names)
        known = [name for name in self.tables if name not in CORE]
        for name in known:
            if name not in names:
                raise ValueError(f"the field {name!r} is missing: every step needs {known}, found {list(names)}")
        for name in names if self._settled else ():
            if name not in known:
                raise ValueError(f"the field {name!r} is unknown: steps have {known}; call add_field to add one")

    def take(
        self, name: Any, value: Any, count: int | None, rows: Array | None = None, like: Layout | Space | None = None
    ) -> list[Array]:
        """The checked leaves of a field, only `rows` of them if given. `like` is their layout or space, if known."""
        table = self.tables.get(name) or self._new_table(name, value, count, like)
        leaves = table.split(value, count)
        if rows is not None:
            leaves = [leaf[rows] for leaf in leaves]
        if name == "reward" and leaves[0].dtype.kind in "iu":
            leaves = [leaves[0].astype(np.float64)]  # Rewards are floats, and so may round.
        if (holding := table.holding(leaves)) is not table:
            self.tables = {**self.tables, name: holding}
        return leaves

    def _new_table(self, name: Any, value: Any, count: int | None, like: Layout | Space | None) -> Table:
        if name == "reward":  # One number: a column would broadcast against `discount`.
            layout = split_item(np.float32(0), None, name)[0]
        elif isinstance(like, Layout):
            layout = like
        else:
            layout = (split_item if count is None else split_batch)(value, like, str(name))[0]
        table = new_table(name, layout, self._rows[name == "obs"], name == "reward")
        self.tables = {**self.tables, name: table}
        return table


def new_table(name: Any, layout: Layout, rows: int, fixed: bool) -> Table:
    return Table(name, layout.as_arrays, layout.allocate(rows), fixed)
