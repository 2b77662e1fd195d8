"""`update`: new values for the rewards and extras of stored steps."""

from __future__ import annotations

import math
from itertools import chain
from typing import Any

import numpy as np

from lookback.arguments import integer_array, shown
from lookback.batches.ids import check_known
from lookback.commits import Write
from lookback.items.conformance import conformed
from lookback.items.layout import Layout, layout_of_arrays
from lookback.items.precision import rounded
from lookback.items.spaces import Ragged
from lookback.items.steps import Steps, extra_names
from lookback.items.structure import flatten, place
from lookback.items.values import Array, numbers_in, object_array
from lookback.replay.ring import Ring


def ids_of_any_shape(ids: Any) -> Array:
    array = numbers_in(ids)
    if array is None or (array.dtype.kind not in "iu" and array.size):
        raise TypeError(f"ids: expected integers, found {shown(ids)}")
    return integer_array(array.ravel(), "ids").reshape(array.shape)


def plan_update(ring: Ring, ids: Array, fields: dict[str, Any]) -> Write:
    """Check new values for these steps, and give the write that sets them."""
    extras = extra_names(ring.stores)
    for name in fields:
        if name not in extras and (name != "reward" or name not in ring.stores):
            raise ValueError(f"update: expected 'reward' or extra fields, of which there are {extras}; found {name!r}")
    flat = ids.ravel()
    check_known(flat, ring.stored, evicted_too=True)
    distinct, from_end = np.unique(flat[::-1], return_index=True)
    is_stored = distinct >= ring.oldest
    layouts = {name: ring.stores[name].layout for name in fields}
    leaves = {name: _flat_leaves(value, layouts[name], ids.shape, name) for name, value in fields.items()}
    schema = tuple((name, layout_of_arrays(layouts[name].structure, leaves[name])) for name in fields)
    steps = ring.as_declared(Steps(schema, leaves).chosen(len(flat) - 1 - from_end[is_stored]))
    stores, kept = ring.fields.fitted(steps, ring.new_store)
    slots = ring.rows_of(distinct[is_stored])

    def write() -> None:
        ring.fields = stores
        ring.set_aside(slots, kept)
        stores.put(slots, kept)

    return write


def _flat_leaves(value: Any, layout: Layout, shape: tuple[int, ...], name: str) -> list[Array]:
    """The leaves of a value with a row for each id."""
    rows = []
    given = flatten(layout.structure, value, name)
    for part, leaf, path, is_opaque in zip(given, layout.leaves, layout.paths, layout.opaque, strict=True):
        array = None if is_opaque else numbers_in(part)
        if array is None and leaf.dtype.kind != "O":
            raise ValueError(
                f"{place(name, path)}: expected numbers of shape {shape + leaf.shape}, found {shown(part)}"
            )
        if array is None:
            array = _objects(part, len(shape + leaf.shape))
        if array.shape != shape + leaf.shape:
            raise ValueError(
                f"{place(name, path)}: expected shape {shape + leaf.shape}, that of ids and then the field's; "
                f"found {array.shape}"
            )
        rows.append(array.reshape(math.prod(shape), *leaf.shape))
    if layout.is_ragged:
        rows = [conformed(rows[0], Ragged(), True, name)]
    return rounded(layout, layout.split_batch(layout.build(rows), name), value, None, is_batch=True)


def _objects(value: Any, depth: int) -> Array:
    """Nested lists as an array of objects with at most so many axes."""
    entries = [value]
    shape: list[int] = []
    while len(shape) < depth and all(isinstance(entry, (list, np.ndarray)) for entry in entries):
        if len(sizes := set(map(len, entries))) != 1:
            break
        shape.append(sizes.pop())
        entries = list(chain.from_iterable(entries))
    return object_array(entries).reshape(shape)
