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
from lookback.storage.joined import JoinedStore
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
    if not isinstance(store, JoinedStore):
        return state | {"data": layout.build(leaves)}
    tails = store.second.view(slice(ring.tails))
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
    is_mutual = np.array_equal(before[followers], inner) and np.count_nonzero(before >= 0) == len(inner)
    if not (is_mutual and (ring.ids_at(followers) > ring.ids_at(inner)).all()):
        raise ValueError("expected each step to link to a newer one that links back, found one that does not")
    return ring


def _restored_store(ring: Ring, name: Any, state: Mapping[str, Any], copy: bool) -> Store:
    structure = with_opaque(structure_of(state["data"], None), iter(state["opaque"]))
    leaves = flatten(structure, state["data"], str(name))
    layout = layout_of_arrays(structure, leaves)

    def store(parts: list[Array], rows: int, size: int) -> Store:
        """A store of that size, whose first `rows` are given."""
        if any(len(part) != rows for part in parts):
            raise ValueError(f"{name}: expected {rows} rows, found {[len(part) for part in parts]}")
        if rows < size:
            return ArrayStore(layout, own_objects(parts), rows).grown(size)
        return ArrayStore(layout, [copy_value(p) if copy or not p.flags.writeable else p for p in parts], size)

    if name != "obs":
        return store(leaves, ring.size, ring.capacity)
    if ring.size < ring.capacity:
        tails = flatten(structure, state["tails"], name)
    else:
        halves = [leaf.parts if isinstance(leaf, Stacked) else np.split(leaf, [ring.capacity]) for leaf in leaves]
        leaves, tails = [half[0] for half in halves], [half[1] for half in halves]
    tails = layout.aligned(layout_of_arrays(structure, tails), tails, name)
    return JoinedStore(store(leaves, ring.size, ring.capacity), store(tails, ring.tails, ring.tails))
