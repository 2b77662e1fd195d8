"""One shard of a `ShardedReplay`: a replay buffer, with the halves of its calls that a client puts together.

Ray runs an actor's calls one at a time, so they need no lock.
"""

from __future__ import annotations

from typing import Any

from lookback.batches import drawing
from lookback.batches.ids import check_known
from lookback.batches.read import Read
from lookback.batches.source import Batch
from lookback.commits import commit
from lookback.files.checkpoints import load, save
from lookback.items.values import Array
from lookback.replay.buffer import ReplayBuffer, generator_of, plan_add, prepare_masses, ring_of
from lookback.storage.fields import FieldStores


class Shard:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._replay = ReplayBuffer(*args, **kwargs)
        self._loaded: ReplayBuffer | None = None

    def size(self) -> int:
        return len(self._replay)

    def check_add(self, episodes: list[Any]) -> dict[Any, Any] | None:
        """The shapes of the fields as they would be after `add`; None if there would still be no step."""
        fields = plan_add(self._replay, episodes).fields
        return _shapes(fields) if "reward" in fields.stores else None

    def add(self, episodes: list[Any]) -> None:
        self._replay.add(episodes)

    def mass(self, read: Read, count: int, exact: bool) -> float:
        """The total mass of its steps or, if `exact`, of those that can be read."""
        ring = ring_of(self._replay)
        if not ring.size:
            return 0.0
        read.check(ring, count)
        if exact:
            return float(drawing.masses_of(ring, drawing.candidates(ring, read)).sum())
        return ring.size if ring.priorities is None else ring.priorities.total()

    def draw(self, read: Read, count: int, exact: bool) -> tuple[Batch, Array]:
        """The rows and masses of those of `count` draws that can be read."""
        ring, generator = ring_of(self._replay), generator_of(self._replay)
        if exact and len(candidates := drawing.candidates(ring, read)):
            slots = drawing.draw_among(ring, generator, count, candidates)
        else:
            slots = drawing.allowed_among(ring, ring.draw(generator, count), read)
        batch = read.batch(ring, slots) | {"id": ring.ids_of(slots)} if len(slots) else {}
        return batch, drawing.masses_of(ring, slots)

    def check_update(self, ids: Array, masses: Array) -> float:
        """The highest mass that the update would leave on record."""
        ring = ring_of(self._replay)
        check_known(ids, range(ring.oldest, ring.count), evicted_too=True)
        return float(masses[ids >= ring.oldest].max(initial=ring.priorities.highest if ring.priorities else 1.0))

    def update(self, ids: Array, masses: Array, highest: float) -> None:
        ring = ring_of(self._replay)
        commit(prepare_masses(ring, ids, masses))
        if ring.priorities is not None:
            ring.priorities.highest = max(ring.priorities.highest, highest)

    def save(self, path: str) -> None:
        save(path, self._replay)

    def check_load(self, path: str) -> None:
        self._loaded = load(path)

    def finish_load(self, keep: bool) -> None:
        if keep and self._loaded is not None:
            self._replay = self._loaded
        self._loaded = None


def _shapes(fields: FieldStores) -> dict[Any, Any]:
    return {
        name: {path: leaf.shape for path, leaf in zip(store.layout.paths, store.layout.leaves, strict=True)}
        for name, store in fields.stores.items()
    }
