"""Checking the fields of single steps. A writer keeps to one form, and spotting that takes one generated call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from lookback.items import dtypes
from lookback.items.layout import layout_of_arrays
from lookback.items.spaces import Space
from lookback.items.structure import Structure
from lookback.items.values import Array
from lookback.replay.ring import Ring
from lookback.replay.tables import Draft, Tables

_TABLES = {"next_obs": "obs"}


class Checker:
    """For one writer, which gives the fields in `names` and some extras, with `count` rows or, for None, as items."""

    def __init__(self, names: tuple[str, ...], count: int | None, spaces: Mapping[str, Space]) -> None:
        self._names, self._count = names, count
        self._spaces = spaces  # They only tell a buffer with none of its own which leaves vary in length.
        self._form: _Form | None = None

    def check(
        self,
        ring: Ring,
        values: tuple[Any, ...],
        extras: Mapping[Any, Any],
        rows: Array | None,
        later: tuple[Any, ...] = (),
    ) -> tuple[Tables, dict[Any, list[Array]]]:
        """The ring's tables as this step needs them, and the leaves of each field; only `rows` of them, if given."""
        form, names = self._form, (*self._names, *extras) if extras else self._names
        values = (*values, *extras.values()) if extras else values
        if form is not None and form.tables is ring.tables and form.names == names:
            leaves = form.leaves(values, rows)
            if leaves is not None:
                return ring.tables, leaves
        draft = ring.draft()
        draft.check_names([*extras, *later])
        found = {name: self._take(draft, name, value, rows) for name, value in zip(names, values, strict=True)}
        if draft.tables is not ring.tables and "obs" in found:
            self._take(draft, "obs", values[0], rows)  # If `next_obs` has widened the table, it must hold both.
        if ring.count and draft.tables is ring.tables:
            self._form = _Form(ring.tables, found, self._count)
        return draft.tables, found

    def _take(self, draft: Draft, name: Any, value: Any, rows: Array | None) -> list[Array]:
        try:
            return draft.take(_TABLES.get(name, name), value, self._count, rows, self._spaces.get(name))
        except (TypeError, ValueError) as error:
            is_first_sign = self._count is None and name == "reward" and getattr(value, "ndim", 0)
            hint = "; for steps of several envs, make the buffer with num_envs=" if is_first_sign else ""
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{'next_' if name in _TABLES else ''}{error}{hint}") from None


class _Form:
    """The structures, shapes and dtypes of a step that fitted these tables."""

    def __init__(self, tables: Tables, found: dict[Any, list[Array]], count: int | None) -> None:
        self.tables, self.names, self._is_batch = tables, tuple(found), count is not None
        used = [tables[_TABLES.get(name, name)] for name in found]
        given = [leaf for leaves in found.values() for leaf in leaves]
        structure = Structure(tuple, tuple(range(len(used))), tuple(table.layout.structure for table in used))
        layout = layout_of_arrays(structure, given)
        self._match = None if layout.has_objects else (layout if count is None else layout.batched(count)).match
        self._dtypes = [leaf.dtype for leaf in given]
        stored = [array.dtype for table in used for array in table.arrays]
        self._casts = [(index, dtype) for index, dtype in enumerate(stored) if dtype != given[index].dtype]
        self._spans, start = [], 0
        for name, leaves in found.items():
            self._spans.append((name, slice(start, start := start + len(leaves))))

    def leaves(self, values: tuple[Any, ...], rows: Array | None) -> dict[Any, list[Array]] | None:
        leaves = None if self._match is None else self._match(values)
        if leaves is None:
            return None
        if not self._is_batch:
            leaves = [np.asarray(leaf)[None] for leaf in leaves]
            if [leaf.dtype for leaf in leaves] != self._dtypes:  # A Python integer may be too large for int64.
                return None
        if rows is not None:
            leaves = [leaf.take(rows, 0) for leaf in leaves]
        for index, dtype in self._casts:
            if not dtypes.holds(dtype, leaves[index]):
                return None
        return {name: leaves[span] for name, span in self._spans}
