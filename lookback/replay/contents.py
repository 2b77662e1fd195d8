"""The steps of a ring as episodes, and as the table that a notebook shows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from lookback.batches.tables import Outline
from lookback.items.descriptions import cell
from lookback.items.spaces import Space
from lookback.items.steps import CORE, FLAGS, extra_names
from lookback.items.values import object_array
from lookback.packed.contents import Contents, contents_of
from lookback.packed.metadata import Metadata, shared
from lookback.packed.steps import Chunks, PackedSteps
from lookback.replay.ring import Ring
from lookback.replay.segments import Segments
from lookback.storage.derived import Picked
from lookback.storage.store import Store
from lookback.views import Row, Table, shown_positions


def outline_of(ring: Ring, segments: Segments, prefix: str) -> Outline:
    """Each segment as an episode, in the order of their oldest steps."""
    heads = ring.heads()
    first_ids, owners = np.unique(ring.ids_of(heads), return_inverse=True)
    ends = np.flatnonzero(ring.next[: ring.size] >= ring.capacity)
    lasts, numbers = ends[owners[ends].argsort()], ring.episodes[first_ids % ring.capacity]
    ids = object_array(
        segments.by_last[last].episode_id if last in segments.by_last else f"{prefix}-{number}"
        for number, last in zip(numbers.tolist(), ring.ids_of(lasts).tolist(), strict=True)
    )
    terminated, truncated = (ring.stores[name].gather(lasts) for name in FLAGS)
    return Outline(numbers, ids, np.bincount(owners), terminated, truncated, ring.after(lasts), None, owners.take)


def contents_in(ring: Ring, outline: Outline, spaces: Mapping[str, Space | None]) -> Contents:
    """Each segment as a packed episode. Its steps stay in the ring, so this holds only until the ring changes."""
    if not ring.size:
        return contents_of([])
    slots = ring.rows_of(np.arange(ring.oldest, ring.count))
    rows = slots[np.argsort(outline.owners(slots), kind="stable")]
    stops = outline.lengths.cumsum()
    t_started = ring.t[rows[stops - outline.lengths]]
    is_unknown = np.zeros(len(stops), bool) if ring.unknown is None else ring.unknown.gather(rows[stops - 1])
    flags = outline.terminated, outline.truncated, is_unknown
    chunks = Chunks(outline.lengths, np.zeros_like(t_started), t_started, *flags)
    keys = ["obs", "action", "reward", *extra_names(ring.stores)]
    columns: dict[Any, Store] = {key: Picked(ring.stores[key], rows) for key in keys}
    steps, count = PackedSteps(columns, Picked(ring.stores["obs"], outline.last_rows), chunks), len(t_started)
    own = {"observation_space": shared(spaces["obs"], count), "action_space": shared(spaces["action"], count)}
    return Contents(steps, Metadata(count, own | {"id": outline.ids}))


def ring_view(ring: Ring) -> Table:
    """A table with a row for each of the ring's oldest and newest steps."""
    keys = [key for key in dict.fromkeys([*CORE, *ring.stores]) if key in ring.stores]
    table = Table(["id", "episode", "t", *map(str, keys)], [])
    for position in shown_positions(0, ring.size, False):
        if position is None:
            table.add_gap()
            continue
        row = ring.rows_of(np.array([ring.oldest + position]))
        facts = [str(ring.fact(name, row)[0]) for name in ("step_id", "episode", "t")]
        values = [store.layout.read(store.take(row), 0) for store in map(ring.stores.__getitem__, keys)]
        table.rows.append(Row([*facts, *map(cell, values)]))
    return table
