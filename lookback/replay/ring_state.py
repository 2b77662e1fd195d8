"""A ring as plain data, and back. docs/formats/checkpoint-format.md specifies the state."""

from __future__ import annotations

import weakref
from array import array
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from lookback.arguments import flag, integer, integer_array
from lookback.batches.columns import blocks_of
from lookback.batches.source import END, LOST
from lookback.items.layout import Layout, layout_of_arrays
from lookback.items.ragged import RaggedSpec
from lookback.items.stand_ins import Stacked, Unread, as_read
from lookback.items.steps import CORE, FLAGS
from lookback.items.structure import flatten, structure_of, with_opaque
from lookback.items.values import Array, copy_value, equal
from lookback.replay.compressed_state import layout_with, restored_leaves, state_of_leaves
from lookback.replay.frozen import FrozenRows
from lookback.replay.ring import Ring
from lookback.storage.arrays import ArrayStore
from lookback.storage.compressed import CompressedStore
from lookback.storage.derived import FLAG
from lookback.storage.fields import FieldStores
from lookback.storage.store import Store

_BLOCK = 1 << 12  # Slots that are worked on at a time, so that a load needs little memory beside the ring's.


class _FieldRows(NamedTuple):
    """The rows in use of one field. Only observations have `last_rows`."""

    layout: Layout
    is_fixed: bool
    is_compressed: bool
    slots: list[Any]
    last_rows: list[Any] | None


def state_of_ring(ring: Ring, with_obs: bool = True) -> dict[str, Any]:
    """Views of the rows in use."""
    is_full, names = ring.size == ring.capacity, [name for name in ring.stores if with_obs or name != "obs"]
    return _links_of(ring) | {"fields": {name: _field_state(_rows_of(ring, name), is_full) for name in names}}


def frozen_state_of_ring(ring: Ring, frozen: FrozenRows) -> Callable[[], dict[str, Any]]:
    """A function that gives the state as it is now, whatever is written meanwhile. It may run in any thread."""
    links, is_full, fields = copy_value(_links_of(ring)), ring.size == ring.capacity, {}
    ring.saves = [*ring.saves, weakref.ref(frozen)]
    for name in ring.stores:
        rows = _rows_of(ring, name)
        fields[name] = rows._replace(
            slots=[frozen.frozen(name, leaf, 0) for leaf in rows.slots],
            last_rows=rows.last_rows and [frozen.frozen(name, leaf, ring.capacity) for leaf in rows.last_rows],
        )
    return lambda: links | {"fields": {name: _field_state(rows, is_full) for name, rows in fields.items()}}


def _links_of(ring: Ring) -> dict[str, Any]:
    """All of the state but the fields."""
    size, priorities = ring.size, ring.priorities
    return {
        "count": ring.count,
        "next": ring.next[:size],
        "prev": ring.prev[:size],
        "t": ring.t[:size],
        "episodes": ring.episodes[:size],
        "free": np.array(ring.free, np.int64),
        "last_obs_unknown": np.flatnonzero([] if ring.unknown is None else ring.unknown.view(slice(size))[0]),
        "fields": None,  # A file's arrays are read in the order of these keys.
        "ragged": {name: np.zeros((0, *spec.shape), spec.dtype) for name, spec in ring.ragged.items()},
        "masses": None if priorities is None else priorities.masses[:size],
        "highest_mass": None if priorities is None else priorities.highest,
    }


def contents_of(ring: Ring) -> dict[str, Any]:
    """What makes two rings equal, beside their observations: their state, less how it numbers rows and episodes."""
    state = state_of_ring(ring, with_obs=False)
    state["next"] = np.where(state["next"] < ring.capacity, state["next"], END)
    del state["free"], state["episodes"]
    return state


def same_observations(first: Ring, second: Ring) -> bool:
    """Whether two rings, which are otherwise equal, hold the same observations."""

    def observations(ring: Ring, part: range) -> Any:
        slots = np.arange(part.start, part.stop)
        after = ring.after(slots)
        return ring.stores["obs"].gather(np.concatenate([slots, after[after >= ring.capacity]]))

    if "obs" not in first.stores or "obs" not in second.stores:
        return first.stores.keys() == second.stores.keys()
    parts = [range(0), *blocks_of(range(first.size), first.stores["obs"].layout.leaves)]
    return all(equal(observations(first, part), observations(second, part)) for part in parts)


def _rows_of(ring: Ring, name: Any) -> _FieldRows:
    store = ring.stores[name]
    inner = store.inner if isinstance(store, CompressedStore) else store
    last_rows = inner.view(slice(ring.capacity, ring.capacity + ring.last_rows)) if name == "obs" else None
    slots = inner.view(slice(ring.size))
    return _FieldRows(store.layout, name in ring.fields.declared, inner is not store, slots, last_rows)


def _field_state(rows: _FieldRows, is_full: bool) -> dict[str, Any]:
    layout, leaves = rows.layout, rows.slots[:]
    state = {"fixed": rows.is_fixed, "opaque": list(layout.opaque)}
    if rows.last_rows is None:
        return state | {"data": layout.build(leaves)}
    last_rows = rows.last_rows[:]
    if rows.is_compressed:
        state["compressed"] = state_of_leaves(layout, [leaves, last_rows])
    if not is_full:
        return state | {"data": layout.build(leaves), "tails": layout.build(last_rows)}
    whole = [_stacked(leaf, lasts) for leaf, lasts in zip(leaves, last_rows, strict=True)]
    return state | {"data": layout.build(whole)}


def _stacked(first: Array, second: Array) -> Any:
    return np.concatenate([first, second]) if first.dtype.kind == "O" else Stacked([first, second])


def check_ring_state(capacity: int, state: Mapping[str, Any]) -> dict[Any, Layout]:
    """Refuse what `restored_ring` would, with memory only for the links. Gives the layout of each field."""
    count = integer(state["count"], "count")
    size = min(count, capacity)
    after, before = (_filled(np.zeros(_length(state, name, size), np.int64), state[name]) for name in ("next", "prev"))
    last_rows = _check_links(capacity, count, after, before, _integers(state["free"]))
    _length(state, "t", size)
    _unknown_slots(state, size)
    layouts = {name: _checked_field(name, part, capacity, size, last_rows) for name, part in _fields_of(state).items()}
    if "compressed" in state["fields"].get("obs", ()):
        layouts["obs"] = layout_with(state["fields"]["obs"]["compressed"], layouts["obs"])
    return layouts


def restored_ring(capacity: int, alpha: float, state: Mapping[str, Any], copy: bool) -> Ring:
    """The ring of a state, which may say anything. Without `copy`, a full ring keeps the state's arrays."""
    ring = _with_links(capacity, alpha, state)
    fields = _fields_of(state)
    declared = {name for name, part in fields.items() if part["fixed"]}
    stores = {name: _restored_store(ring, name, part, copy) for name, part in fields.items()}
    if "compressed" in fields.get("obs", ()):
        stores["obs"] = restored_leaves(fields["obs"]["compressed"], stores["obs"])
    ring.fields = FieldStores(stores, ring.fields.declared | declared)
    examples = {name: as_read(example) for name, example in state.get("ragged", {}).items()}
    ring.ragged = {name: RaggedSpec(example.dtype, example.shape[1:]) for name, example in examples.items()}
    if len(slots := _unknown_slots(state, ring.size)):
        ring.unknown = ArrayStore.zeros(FLAG, capacity)
        ring.unknown.put(slots, [np.ones(len(slots), bool)])
    if ring.priorities is not None:
        if ring.size:
            ring.priorities.fill(0, ring.size, _filled(ring.priorities.masses[: ring.size], state["masses"]))
        ring.priorities.highest = float(state["highest_mass"])
    return ring


def _with_links(capacity: int, alpha: float, state: Mapping[str, Any]) -> Ring:
    ring = Ring(capacity, alpha, last_rows=0)
    ring.count = integer(state["count"], "count")
    size = ring.size
    for name in ("next", "prev", "t"):
        _filled(getattr(ring, name)[: _length(state, name, size)], state[name])
    free = _integers(state["free"])
    ring.next = ring.next_with(_check_links(capacity, ring.count, ring.next[:size], ring.prev[:size], free))
    ring.free = array("q", free.tobytes())
    if "episodes" in state:
        _filled(ring.episodes[: _length(state, "episodes", size)], state["episodes"])
    else:  # Release 0.1 did not number them.
        ring.episodes[:size] = ring.ids_of(ring.heads())
    return ring


def _check_links(capacity: int, count: int, after: Array, before: Array, free: Array) -> int:
    """Each step must link to a last-observation row, or to a newer step that links back. It counts those rows."""
    size, oldest = len(after), max(count - capacity, 0)
    last_rows, linked = [free], 0
    for start in range(0, size, _BLOCK):
        following = after[start : start + _BLOCK]
        slots = start + np.flatnonzero(following < capacity)
        last_rows.append(following[following >= capacity])
        followers = after[slots]
        if not ((followers >= 0) & (followers < size)).all() or before[start : start + _BLOCK].min() < LOST:
            raise ValueError(f"expected links among {size} steps, found some that lead nowhere")
        is_newer = (followers - oldest) % capacity > (slots - oldest) % capacity
        if not (is_newer.all() and np.array_equal(before[followers], slots)):
            raise ValueError("expected each step to link to a newer one that links back, found one that does not")
        linked += len(slots) - int(np.count_nonzero(before[start : start + _BLOCK] >= 0))
    rows = np.sort(np.concatenate(last_rows))
    if linked or not np.array_equal(rows, np.arange(capacity, capacity + len(rows))):
        raise ValueError("expected each link and each last observation to be used once, found one that is not")
    return len(rows)


def _unknown_slots(state: Mapping[str, Any], size: int) -> Array:
    slots = integer_array(as_read(state.get("last_obs_unknown", [])), "last_obs_unknown")
    if ((slots < 0) | (slots >= size)).any():
        raise ValueError(f"last_obs_unknown: expected slots among {size} steps, found others")
    return slots


def _fields_of(state: Mapping[str, Any]) -> Mapping[Any, Any]:
    fields: Mapping[Any, Any] = state["fields"]
    for name in CORE if state["count"] else FLAGS:
        if name not in fields:
            raise KeyError(name)
    return fields


def _checked_field(name: Any, state: Mapping[str, Any], capacity: int, size: int, last_rows: int) -> Layout:
    flag(state["fixed"], "fixed")
    structure = with_opaque(structure_of(state["data"], None), iter(state["opaque"]))
    layout = layout_of_arrays(structure, flatten(structure, state["data"], str(name)))
    rows = {"data": size}
    if name == "obs":
        rows = {"data": size + last_rows} if size == capacity else {"data": size, "tails": last_rows}
    for key, count in rows.items():
        found = [leaf.shape for leaf in flatten(structure, state[key], str(name))]
        if found != [(count, *leaf.shape) for leaf in layout.leaves]:
            raise ValueError(f"{name}: expected {count} rows of {layout}, found shapes {found}")
    return layout


def _restored_store(ring: Ring, name: Any, state: Mapping[str, Any], copy: bool) -> Store:
    layout = _checked_field(name, state, ring.capacity, ring.size, ring.last_rows)
    leaves = flatten(layout.structure, state["data"], str(name))
    size = ring.capacity + ring.last_rows if name == "obs" else ring.capacity
    if ring.size == ring.capacity:
        return ArrayStore(layout, [_owned(leaf, copy) for leaf in leaves], size)
    store = ArrayStore.zeros(layout, size)
    for target, leaf in zip(store.view(slice(ring.size)), leaves, strict=True):
        _filled(target, leaf)
    if name == "obs":
        last_rows = flatten(layout.structure, state["tails"], name)
        for target, leaf in zip(store.view(slice(ring.capacity, size)), last_rows, strict=True):
            _filled(target, leaf)
    return store


def _length(state: Mapping[str, Any], name: str, size: int) -> int:
    if len(state[name]) != size:
        raise ValueError(f"{name}: expected an entry for each of {size} steps, found {len(state[name])}")
    return size


def _integers(values: Any) -> Array:
    return integer_array(as_read(values), "free")


def _filled(target: Array, values: Any) -> Array:
    """The target, with these values in it."""
    if isinstance(values, Unread) and (values.dtype, values.shape) == (target.dtype, target.shape):
        values.read_into(target)
    else:
        values = as_read(values)
        np.copyto(target, copy_value(values) if target.dtype.kind == "O" else values, "same_kind")
    return target


def _owned(leaf: Any, copy: bool) -> Array:
    if isinstance(leaf, Unread):
        return leaf.read()
    is_usable = isinstance(leaf, np.ndarray) and leaf.flags.writeable
    return leaf if is_usable and not copy else copy_value(leaf)  # type: ignore[no-any-return]
