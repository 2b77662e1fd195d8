"""Packed episodes as plain data, and back. docs/formats/checkpoint-format.md specifies the state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from lookback.arguments import integer_array
from lookback.items import spaces
from lookback.items.layout import layout_of_arrays
from lookback.items.steps import check_extra_names, extra_names
from lookback.items.structure import flatten, structure_of, with_opaque
from lookback.items.values import Array, copy_value, object_array
from lookback.packed.contents import Contents
from lookback.packed.metadata import DEFAULTS, SPACES, Metadata
from lookback.packed.steps import Chunks, PackedSteps
from lookback.storage.arrays import ArrayStore
from lookback.storage.store import Store


def state_of_contents(contents: Contents, copy: bool) -> dict[str, Any]:
    steps, metadata = contents.steps, contents.metadata.columns
    state = {
        "chunks": _state_of_chunks(steps.chunks),
        "fields": {key: state_of_store(store) for key, store in steps.columns.items()},
        "last_obs": state_of_store(contents.last_obs),
        "labels": {name: column for name, column in metadata.items() if name not in SPACES},
    }
    own = copy_value(state, keep_objects=True) if copy else state
    return own | {"spaces": {name: _state_of_spaces(metadata[name], copy) for name in SPACES if name in metadata}}


def restored_contents(state: Mapping[str, Any], copy: bool) -> Contents:
    """The contents of a state, which may say anything."""
    given = {name: state[name] for name in ("chunks", "fields", "last_obs", "labels")}
    own = copy_value(given, keep_objects=True) if copy else given
    chunks = checked_chunks(own["chunks"])
    count, size = len(chunks.lengths), int(chunks.lengths.sum() + chunks.lookbacks.sum())
    check_extra_names(extra_names(own["fields"]))
    names = dict.fromkeys(["obs", "action", "reward", *own["fields"]])
    columns = {key: restored_store(own["fields"][key], size, str(key)) for key in names}
    last_obs = restored_store(own["last_obs"], count, "last_obs")
    if last_obs.layout.leaves != columns["obs"].layout.leaves:
        raise ValueError(f"last_obs: expected items like {columns['obs'].layout}, found {last_obs.layout}")
    metadata = own["labels"] | {name: _restored_spaces(part) for name, part in state["spaces"].items()}
    for name, column in metadata.items():
        if name not in DEFAULTS or getattr(column, "shape", None) != (count,):
            raise ValueError(f"labels: expected known ones with an entry for each of {count} episodes, found {name!r}")
    return Contents(PackedSteps(columns, last_obs, chunks), Metadata(count, metadata))


def checked_chunks(columns: Mapping[str, Any]) -> Chunks:
    """The chunks that stored columns describe. A file may say anything, so they are checked."""
    chunks = Chunks(
        lengths=integer_array(columns["lengths"], "lengths"),
        lookbacks=integer_array(columns["lookbacks"], "lookbacks"),
        t_started=integer_array(columns["t_started"], "t_started"),
        terminated=np.asarray(columns["terminated"], bool),
        truncated=np.asarray(columns["truncated"], bool),
        last_obs_unknown=np.asarray(columns.get("last_obs_unknown", np.zeros_like(columns["truncated"])), bool),
    )
    sizes = chunks.lengths, chunks.lookbacks, chunks.t_started
    if any(column.shape != sizes[0].shape for column in chunks) or any((column < 0).any() for column in sizes):
        raise ValueError("expected a length, a lookback and a start of 0 or more for each episode, found others")
    return chunks


def state_of_store(store: Store) -> dict[str, Any]:
    return {"data": store.layout.build(store.view(slice(store.size))), "opaque": list(store.layout.opaque)}


def restored_store(state: Mapping[str, Any], size: int, name: str) -> Store:
    structure = with_opaque(structure_of(state["data"], None), iter(state["opaque"]))
    leaves = flatten(structure, state["data"], name)
    if not all(isinstance(leaf, np.ndarray) and leaf.shape[:1] == (size,) for leaf in leaves):
        raise ValueError(f"{name}: expected arrays of {size} rows, found others")
    return ArrayStore(layout_of_arrays(structure, leaves), leaves, size, shared=True)


def _state_of_chunks(chunks: Chunks) -> dict[str, Array]:
    return {
        "lengths": chunks.lengths,
        "lookbacks": chunks.lookbacks,
        "t_started": chunks.t_started,
        "terminated": chunks.terminated,
        "truncated": chunks.truncated,
        "last_obs_unknown": chunks.last_obs_unknown,
    }


def _state_of_spaces(column: Array, copy: bool) -> dict[str, Any]:
    """Each distinct space once, and for each episode its place among them."""
    _, firsts, places = np.unique(np.fromiter(map(id, column), np.uint64), return_index=True, return_inverse=True)
    distinct = column[np.sort(firsts)].tolist()
    return {
        "distinct": list(map(spaces.to_plain, distinct)) if copy else distinct,
        "places": firsts.argsort().argsort()[places],
    }


def _restored_spaces(state: Mapping[str, Any]) -> Array:
    return object_array(map(spaces.from_plain, state["distinct"]))[integer_array(state["places"], "places")]
