"""The table that a notebook shows for a replay buffer."""

from __future__ import annotations

import numpy as np

from lookback.items.describing import cell
from lookback.items.steps import CORE
from lookback.replay.ring import Ring
from lookback.views import Row, Table, shown_positions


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
