"""`Lockstep`: the fast path of the commonest call into a replay buffer, in which every env just goes on."""

from __future__ import annotations

from array import array
from typing import Any

import numpy as np

from lookback.batches.source import LOST
from lookback.commits import Write
from lookback.items import dtypes
from lookback.items.steps import FLAGS, Schema
from lookback.items.values import Array
from lookback.replay.ring import Ring
from lookback.replay.writer import Writer
from lookback.storage.arrays import ArrayStore
from lookback.storage.fields import FieldStores


class Lockstep:
    """Copies one row of each env from a rollout with no links into a ring, as `StepAppend` would, in half the time.

    It takes a call only if no episode starts or ends in it. A property test holds that it then leaves the same ring
    as the general way.

    Attributes:
        staged, stored: The fields of the rollout and of the ring, whose arrays it is bound to.
        checks_decision: Whether some actions or extras might not fit the ring.
    """

    def __init__(self, ring: Ring, writer: Writer, staged: FieldStores, schema: Schema, later: tuple[Any, ...]) -> None:
        self.staged, self.stored = staged, ring.fields
        self._ring, self._writer, self._num_envs = ring, writer, len(writer.last)
        sources = {name: store.view(slice(None)) for name, store in staged.stores.items()}
        casts = ring.fields.casts_of(schema) or []
        self.checks_decision = any(cast.name not in ("obs", "next_obs", "reward", *later) for cast in casts)
        # An `obs` was checked when it was the `next_obs` of the step before.
        self._casts = [
            (sources["obs" if cast.name == "next_obs" else cast.name][cast.position], cast.dtype, cast.exact)
            for cast in casts
            if cast.name != "obs"
        ]
        pairs = {
            name: list(zip(ring.stores[name].view(slice(None)), own, strict=True)) for name, own in sources.items()
        }
        self._observations = pairs.pop("obs")
        (self._stored_terminated, self._terminated), (self._stored_truncated, self._truncated) = (
            pairs.pop(name)[0] for name in FLAGS
        )
        self._others = [pair for own in pairs.values() for pair in own]
        self._newest: tuple[Any, int, Any] = None, 0, None  # The ids of the last plan, the least, and their slots.
        self.rewards = sources["reward"][0]

    @staticmethod
    def can_serve(ring: Ring, schema: Schema) -> bool:
        """Whether the ring has taken steps of this schema as they are, into plain arrays."""
        is_plain = all(type(store) is ArrayStore and not store.layout.has_objects for store in ring.stores.values())
        return is_plain and ring.fields.casts_of(schema) is not None

    def plan(self, row: int, t: Array) -> Write | None:
        """The write of the call whose rows start here, with steps at the times `t`; None if it is another kind."""
        ring, writer, count = self._ring, self._writer, self._num_envs
        first_id, capacity, links = ring.count, ring.capacity, ring.next
        slot = first_id % capacity
        oldest = first_id + count - capacity if first_id >= capacity else 0
        freed = None
        # With one env, integers take the place of the arrays and slices, which is twice as fast.
        rows: Any
        previous_rows: Any
        where: Any
        slots: Any
        prev: Any
        times: Any
        episodes: Any
        if count == 1:
            before = writer.last.item()
            orphans: Any = links.item(slot) if oldest else LOST
            if before < oldest or orphans >= capacity or self._terminated[row] or self._truncated[row]:
                return None
            rows, previous_rows, where, slots, prev = row, row - 1, slot, slot, before % capacity
            times, episodes = t.item(), writer.episodes.item()
        else:
            rows, where = slice(row, row + count), slice(slot, slot + count)
            last, least, prev = self._newest
            if writer.last is not last:
                least, prev = writer.last.item(writer.last.argmin()), writer.last % capacity
            if least < oldest or slot + count > capacity:
                return None
            if np.count_nonzero(self._terminated[rows] | self._truncated[rows]):
                return None
            orphans = links[where].copy() if oldest else LOST
            if oldest and orphans.item(orphans.argmax()) >= capacity:  # Some evicted steps free a last observation.
                freed = len(ring.free), array("q", orphans[orphans >= capacity].tobytes())
                orphans = orphans[orphans < capacity]
            previous_rows, slots = slice(row - count, row), np.arange(slot, slot + count)
            times, episodes = t, writer.episodes
        for values, dtype, exact in self._casts:
            if not dtypes.holds(dtype, values[row : row + count], exact):
                return None
        ids, last_rows = np.arange(first_id, first_id + count), links[prev]
        self._newest = ids, first_id, slots

        def write() -> None:
            ring.prev[orphans] = LOST  # The entry at the index LOST has that value anyway.
            ring.prev[where] = prev
            links[prev] = slots
            links[where] = last_rows
            ring.t[where] = times
            ring.episodes[where] = episodes
            for stored, values in self._observations:
                stored[where] = values[previous_rows]
                stored[last_rows] = values[rows]
            for stored, values in self._others:
                stored[where] = values[rows]
            self._stored_terminated[where] = self._stored_truncated[where] = False
            if freed is not None:
                ring.free[freed[0] :] = freed[1]
            if ring.priorities is not None:
                ring.priorities.renew(slice(slot, slot + count))
            ring.count, writer.last = first_id + count, ids

        return write
