"""One shard of a `ShardedReplay`: a replay buffer, with the halves of its calls that a client puts together.

Ray runs an actor's calls one at a time, so they need no lock.
"""

from __future__ import annotations

from typing import Any, NamedTuple, cast

import numpy as np

from lookback.batches import draws
from lookback.batches.ids import check_known
from lookback.batches.read import Read
from lookback.batches.source import Batch, Source
from lookback.files.checkpoints import load, save
from lookback.items.values import Array
from lookback.replay.buffer import ReplayBuffer
from lookback.replay.chunks import AddChunks, arrivals_of
from lookback.replay.ring import Ring
from lookback.replay.updates import plan_update
from lookback.storage.fields import FieldStores


class Request(NamedTuple):
    """What a shard is asked to draw."""

    place: tuple[int, int]  # The shard's own number, and how many there are.
    seed: int
    batch_size: int
    draws: int
    limit: int
    is_exact: bool  # Draw only among the steps that can be read, which takes a list of them all.


class Drawn(NamedTuple):
    """What a shard has drawn for a request."""

    total: float  # The mass of all steps that the draws were among.
    batch: Batch  # Of the draws that can be read,
    masses: Array
    places: Array  # and their places among the draws.


class _Renumbered:
    """A ring whose steps and episodes have numbers that no other shard's have."""

    def __init__(self, ring: Ring, index: int, shards: int) -> None:
        self._ring = ring
        self._index = index
        self._shards = shards

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ring, name)

    def fact(self, name: str, rows: Array) -> Array:
        values = self._ring.fact(name, rows)
        return values if name == "t" else values * self._shards + self._index


class Shard:
    """One replay buffer of a `ShardedReplay`, with the methods that its actor serves."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._replay = ReplayBuffer(*args, **kwargs)
        self._loaded: ReplayBuffer | None = None

    def size(self) -> int:
        return len(self._replay)

    def check_add(self, episodes: list[Any]) -> dict[Any, Any] | None:
        """The shapes of the fields as they would be after `add`; None if there would still be no step."""
        fields = self._replay._plan_add(episodes).fields
        return _shapes(fields) if "reward" in fields.stores else None

    def add(self, episodes: list[Any], masses: Array | None) -> Array:
        plan = AddChunks(self._replay._ring, self._replay._segments, arrivals_of(episodes, None), masses)
        plan.write()
        return plan.ids

    def raise_highest(self, highest: float) -> None:
        """Take note of the highest mass that any shard has been given."""
        priorities = self._replay._ring.priorities
        if priorities is not None:
            priorities.highest = max(priorities.highest, highest)

    def draw(self, read: Read, request: Request) -> Drawn:
        """The first `limit` of some draws. They are the same whatever the limit, so the client can ask for more."""
        ring, generator = self._replay._ring, np.random.default_rng(request.seed)
        nothing = np.zeros(0, np.int64)
        if not ring.size:
            return Drawn(0.0, {}, nothing, nothing)
        read.check(ring, request.batch_size)
        if request.is_exact:
            candidates = draws.candidates(ring, read)
            total = draws.masses_of(ring, candidates).sum()
            slots = draws.draw_among(ring, generator, request.draws, candidates) if total else nothing
        else:
            total = ring.size if ring.priorities is None else ring.priorities.total()
            slots = ring.draw(generator, request.draws)
        allowed = read.allowed(ring, slots := slots[: request.limit])
        places = np.arange(len(slots)) if allowed is None else allowed.nonzero()[0]
        slots, source = slots[places], cast(Source, _Renumbered(ring, *request.place))
        batch = read.drawn_batch(source, slots, generator) | {"id": source.fact("step_id", slots)} if len(slots) else {}
        return Drawn(float(total), batch, draws.masses_of(ring, slots), places)

    def check_fields(self, ids: Array, fields: dict[str, Any]) -> None:
        plan_update(self._replay._ring, ids, fields)

    def update_fields(self, ids: Array, fields: dict[str, Any]) -> None:
        self._replay.update(ids, **fields)

    def check_update(self, ids: Array, masses: Array) -> float:
        """The highest mass that the update would leave on record."""
        ring = self._replay._ring
        check_known(ids, range(ring.oldest, ring.count), evicted_too=True)
        return float(masses[ids >= ring.oldest].max(initial=ring.priorities.highest if ring.priorities else 1.0))

    def update(self, ids: Array, masses: Array, highest: float) -> None:
        self._replay._set_masses(ids, masses)
        self.raise_highest(highest)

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
