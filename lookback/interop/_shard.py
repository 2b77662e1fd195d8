"""One shard of a `ShardedReplay`: a replay buffer, with the halves of its calls that a client puts together."""

from __future__ import annotations

from typing import Any

import numpy as np

from lookback.batches.keys import Batch
from lookback.files.checkpoints import load, save
from lookback.items.values import Array
from lookback.replay.buffer import ReplayBuffer
from lookback.replay.reads import Read
from lookback.replay.runs import chunks_of
from lookback.replay.tables import Tables


class Shard:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._replay = ReplayBuffer(*args, **kwargs)
        self._loaded: ReplayBuffer | None = None

    def size(self) -> int:
        return len(self._replay)

    def check_add(self, episodes: list[Any]) -> dict[Any, Any] | None:
        """The fields as they would be after `add`; None if there would still be no step."""
        replay, chunks = self._replay, chunks_of(episodes)
        draft, _ = replay._runs.prepare(replay._ring, chunks)
        return _shapes(draft.tables) if len(replay) or any(len(chunk.episode) for chunk in chunks) else None

    def add(self, episodes: list[Any]) -> None:
        self._replay.add(episodes)

    def mass(self, read: Read, count: int, exact: bool) -> float:
        """The total mass of its steps or, if `exact`, of those that can be read."""
        replay, priorities = self._replay, self._replay._ring.priorities
        if not len(replay):
            return 0.0
        read.check(replay._ring, count)
        if exact:
            return float(replay._masses(replay._candidates(read)).sum())
        return len(replay) if priorities is None else priorities.total()

    def draw(self, read: Read, count: int, exact: bool) -> tuple[Batch, Array]:
        """The rows and masses of those of `count` draws that can be read."""
        replay, ring = self._replay, self._replay._ring
        candidates = replay._candidates(read) if exact else ()
        slots = replay._draw_among(np.asarray(candidates), count) if len(candidates) else replay._draw(count)
        allowed = read.allowed(ring, slots)
        slots = slots if allowed is None else slots[allowed]
        return (read.batch(ring, slots) | {"id": ring.ids[slots]} if len(slots) else {}), replay._masses(slots)

    def check_update(self, ids: Array, masses: Array) -> float:
        """The highest mass that the update would leave on record."""
        ring = self._replay._ring
        self._replay._check_known(ids, 0)
        return float(masses[ids >= ring.oldest].max(initial=ring.priorities.highest if ring.priorities else 1.0))

    def update(self, ids: Array, masses: Array, highest: float) -> None:
        self._replay._set_masses(ids, masses)
        if (priorities := self._replay._ring.priorities) is not None:
            priorities.highest = max(priorities.highest, highest)

    def save(self, path: str) -> None:
        save(path, self._replay)

    def check_load(self, path: str) -> None:
        self._loaded = load(path)

    def finish_load(self, keep: bool) -> None:
        if keep and self._loaded is not None:
            self._replay = self._loaded
        self._loaded = None


def _shapes(tables: Tables) -> dict[Any, Any]:
    return {
        name: {path: leaf.shape for path, leaf in zip(table.layout.paths, table.layout.leaves, strict=True)}
        for name, table in tables.items()
    }
