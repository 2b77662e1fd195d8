"""`Episodes.from_columns`: building packed episodes from columns with a row per step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from lookback.arguments import shown, warn
from lookback.batches.keys import key_list
from lookback.items.spaces import Space, check_space
from lookback.items.steps import RESERVED, check_extra_names
from lookback.items.values import Array, check_depth
from lookback.packed.contents import Contents
from lookback.packed.flat.boundaries import ends_of, flags_of, times_of
from lookback.packed.flat.names import meanings, names_in
from lookback.packed.flat.values import as_scalars, store_from
from lookback.packed.labels import SPACES, Labels, new_ids, shared
from lookback.packed.steps import Chunks, PackedSteps, ranges
from lookback.storage.arrays import ArrayStore
from lookback.storage.store import Store
from lookback.text import counted


def contents_from_columns(table: Any, names: Any, extras: Any, last: Any, spaces: dict[str, Space | None]) -> Contents:
    if not isinstance(last, str) or last not in ("auto", "repeat", "drop"):
        raise ValueError(f"last: expected 'auto', 'repeat' or 'drop', found {shown(last)}")
    spaces = {key: check_space(space, name) for (key, space), name in zip(spaces.items(), SPACES, strict=True)}
    found = names_in(table)
    known = meanings(found, names)
    stores = _known_stores(table, known, spaces | {"next_obs": spaces["obs"]})
    size = stores["obs"].size
    fields = {
        "obs": stores["obs"],
        "action": stores["action"],
        "reward": _rewards(stores, known),
        **_extra_stores(table, [name for name in found if name not in known.values()], found, extras, size),
    }
    chunks, firsts, ends = _chunks(stores, known, last)
    rows = ranges(firsts, chunks.lengths) if chunks.lengths.sum() < size else None
    columns: dict[Any, Store] = {key: _copied(store, rows) for key, store in fields.items()}
    lasts = stores.get("next_obs", stores["obs"])
    leaves = columns["obs"].layout.aligned(lasts.layout, lasts.take(ends), "next_obs")
    layout = columns["obs"].layout_for(leaves)
    if layout is not columns["obs"].layout:
        columns["obs"] = columns["obs"].cast(layout)
    last_obs = ArrayStore(layout, layout.concatenated([leaves]), len(ends))
    given = zip(SPACES, spaces.values(), strict=True)
    labels = {"id": new_ids(len(ends))} | {name: shared(space, len(ends)) for name, space in given if space is not None}
    return Contents(PackedSteps(columns, last_obs, chunks), Labels(len(ends), labels))


def _known_stores(table: Any, known: dict[str, Any], spaces: Mapping[str, Space | None]) -> dict[str, ArrayStore]:
    stores = {ours: store_from(table[theirs], spaces.get(ours), str(theirs)) for ours, theirs in known.items()}
    for ours, store in stores.items():
        _check_size(store, known[ours], stores["obs"].size)
    return stores


def _check_size(store: Store, name: Any, size: int) -> None:
    if store.size != size:
        raise ValueError(
            f"expected a row per step in each column, found {size} observations and {store.size} of {name!r}"
        )


def _rewards(stores: dict[str, ArrayStore], known: dict[str, Any]) -> ArrayStore:
    if "reward" not in stores:
        return store_from(np.zeros(stores["obs"].size), None, "reward")
    if not stores["reward"].layout.is_array:
        raise TypeError(f"{known['reward']}: expected numbers, found values such as {shown(stores['reward'].item(0))}")
    return as_scalars(stores["reward"])


def _extra_stores(table: Any, others: list[Any], found: list[Any], extras: Any, size: int) -> dict[Any, ArrayStore]:
    if extras is None:
        usable = {name: _per_step(table[name], size) for name in others if name not in RESERVED}
        return {name: store_from(batch, None, str(name)) for name, batch in usable.items() if batch is not None}
    stores = {}
    for name in key_list(extras, "extras"):
        if name not in found:
            raise ValueError(f"extras: expected names of columns, which are {found}; found {name!r}")
        check_extra_names([name])
        stores[name] = store_from(table[name], None, str(name))
        _check_size(stores[name], name, size)
    return stores


def _per_step(column: Any, size: int, depth: int = 0) -> Any:
    """What a column or a group has of numbers or text in a row per step, as arrays; None if nothing."""
    if isinstance(column, Mapping):
        check_depth(depth + 1)
        parts = {key: _per_step(part, size, depth + 1) for key, part in column.items()}
        return {key: part for key, part in parts.items() if part is not None} or None
    try:
        store = store_from(column, None, "")
    except (TypeError, ValueError):
        return None
    texts = [leaf for leaf in store.leaves() if leaf.dtype.kind == "O"]
    is_plain = all(isinstance(entry, str) for leaf in texts for entry in leaf.flat)
    return store.layout.build(store.leaves()) if is_plain and store.size == size else None


def _chunks(stores: dict[str, ArrayStore], known: dict[str, Any], last: str) -> tuple[Chunks, Array, Array]:
    """The episodes that have steps, each with its first row and with the row that gives its last observation."""
    terminated, truncated = flags_of(stores, known)
    ends = ends_of(stores, known, terminated | truncated)
    lengths = np.diff(ends, prepend=-1)
    firsts = ends + 1 - lengths
    terminated, truncated = terminated[ends], truncated[ends]
    if "next_obs" not in stores and last != "repeat":
        drops = ~terminated if last == "auto" else np.ones(len(ends), bool)
        lengths -= drops
        truncated |= terminated & drops
        terminated &= ~drops
    t_started = times_of(stores["t"], known["t"])[firsts] if "t" in stores else np.zeros_like(lengths)
    kept = np.flatnonzero(lengths)
    if len(kept) < len(ends):
        found = f"{counted(len(ends) - len(kept), 'episode')} of one row, from row {firsts[lengths.argmin()]}"
        if last == "auto":
            raise ValueError(
                f"found {found}, and with no next_obs that gives no step; "
                "pass last='repeat' to keep such rows, or last='drop' to leave them out"
            )
        warn(f"dropped {found}: with last='drop', that is an observation and no step")
    chunks = Chunks(lengths, np.zeros_like(lengths), t_started, terminated, truncated, np.zeros_like(terminated))
    return chunks.chosen(kept), firsts[kept], ends[kept]


def _copied(store: ArrayStore, rows: Array | None) -> ArrayStore:
    return store.part(0, store.size) if rows is None else ArrayStore.taken(store, rows)
