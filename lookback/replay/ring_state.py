"""A ring as plain data, and back. docs/files.md specifies the state."""

from __future__ import annotations

from array import array
from collections.abc import Mapping
from typing import Any

import numpy as np

from lookback.arguments import flag, integer, integer_array
from lookback.batches.source import END, LOST
from lookback.items.layout import layout_of_arrays
from lookback.items.steps import CORE, FLAGS
from lookback.items.structure import flatten, structure_of, with_opaque
from lookback.items.values import Array, Stacked, copy_value, own_objects
from lookback.replay.ring import Ring
from lookback.storage.arrays import ArrayStore
from lookback.storage.fields import FieldStores
from lookback.storage.store import Store


def state_of_ring(ring: Ring) -> dict[str, Any]:
    """Views of the rows in use."""
    size, priorities = ring.size, ring.priorities
    return {
        "count": ring.count,
        "next": ring.next[:size],
        "prev": ring.prev[:size],
        "t": ring.t[:size],
        "free": np.array(ring.free, np.int64),
        "fields": {name: _field_state(ring, name, store) for name, store in ring.stores.items()},
        "masses": None if priorities is None else priorities.masses[:size],
        "highest_mass": None if priorities is None else priorities.highest,
    }


def contents_of(ring: Ring) -> dict[str, Any]:
    """What makes two rings equal: their state, whichever tails hold the last observations."""
    state = state_of_ring(ring)
    after = state["next"]
    state["next"] = np.where(after < ring.capacity, after, END)
    del state["free"]
    if "obs" in ring.stores:
        obs = ring.stores["obs"]
        state["fields"]["obs"]["data"] = obs.layout.build(obs.view(slice(ring.size)))
        state["fields"]["obs"]["tails"] = obs.gather(after[after >= ring.capacity])
    return state


def _field_state(ring: Ring, name: Any, store: Store) -> dict[str, Any]:
    layout = store.layout
    state = {"fixed": name in ring.fields.declared, "opaque": list(layout.opaque)}
    leaves = store.view(slice(ring.size))
    if name != "obs":
        return state | {"data": layout.build(leaves)}
    tails = store.view(slice(ring.capacity, store.size))
    if ring.size < ring.capacity:
        return state | {"data": layout.build(leaves), "tails": layout.build(tails)}
    whole = [_stacked(leaf, tail) for leaf, tail in zip(leaves, tails, strict=True)]
    return state | {"data": layout.build(whole)}


def _stacked(first: Array, second: Array) -> Any:
    return np.concatenate([first, second]) if first.dtype.kind == "O" else Stacked([first, second])


def restored_ring(capacity: int, alpha: float, state: Mapping[str, Any], copy: bool) -> Ring:
    """The ring of a state, which may say anything. Without `copy`, a full ring keeps the state's arrays."""
    ring = _with_links(capacity, alpha, state)
    fields = state["fields"]
    for name in CORE if ring.count else FLAGS:
        if name not in fields:
            raise KeyError(name)
    declared = {name for name, part in fields.items() if flag(part["fixed"], "fixed")}
    stores = {name: _restored_store(ring, name, part, copy) for name, part in fields.items()}
    ring.fields = FieldStores(stores, ring.fields.declared | declared)
    if ring.priorities is not None:
        if ring.size:
            ring.priorities.fill(0, ring.size, state["masses"])
        ring.priorities.highest = float(state["highest_mass"])
    return ring


def _with_links(capacity: int, alpha: float, state: Mapping[str, Any]) -> Ring:
    after, before, t, free = (integer_array(state[name], name) for name in ("next", "prev", "t", "free"))
    count = integer(state["count"], "count")
    size = min(count, capacity)
    tails = np.sort(np.concatenate([after[after >= capacity], free])) - capacity
    inner = np.flatnonzero(after < capacity)
    followers = after[inner]
    is_complete = len(after) == len(before) == len(t) == size and np.array_equal(tails, np.arange(len(tails)))
    if not (is_complete and ((followers >= 0) & (followers < size)).all() and (before >= LOST).all()):
        raise ValueError(f"expected links for {size} steps, found {len(after)} or some that lead nowhere")
    ring = Ring(capacity, alpha, len(tails))
    ring.count = count
    ring.free = array("q", free.tobytes())
    ring.next[:size] = after
    ring.prev[:size] = before
    ring.t[:size] = t
    ids = np.arange(ring.oldest, count)
    ring.ids[ids % capacity] = ids
    is_mutual = np.array_equal(before[followers], inner) and np.count_nonzero(before >= 0) == len(inner)
    if not (is_mutual and (ring.ids[followers] > ring.ids[inner]).all()):
        raise ValueError("expected each step to link to a newer one that links back, found one that does not")
    return ring


def _restored_store(ring: Ring, name: Any, state: Mapping[str, Any], copy: bool) -> Store:
    structure = with_opaque(structure_of(state["data"], None), iter(state["opaque"]))
    leaves = flatten(structure, state["data"], str(name))
    layout = layout_of_arrays(structure, leaves)

    size = ring.capacity + ring.tails if name == "obs" else ring.capacity
    is_full = ring.size == ring.capacity
    _check_rows(name, leaves, size if is_full else ring.size)
    if is_full:
        return ArrayStore(
            layout, [copy_value(leaf) if copy or not _is_writable(leaf) else leaf for leaf in leaves], size
        )
    store = ArrayStore.zeros(layout, size)
    store.put(slice(ring.size), own_objects(leaves))
    if name == "obs":
        tails = layout.split_batch(state["tails"], name)
        _check_rows(name, tails, ring.tails)
        store.put(slice(ring.capacity, size), tails)
    return store


def _is_writable(leaf: Array | Stacked) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.flags.writeable


def _check_rows(name: Any, leaves: list[Array], rows: int) -> None:
    if any(len(leaf) != rows for leaf in leaves):
        raise ValueError(f"{name}: expected {rows} rows, found {[len(leaf) for leaf in leaves]}")
