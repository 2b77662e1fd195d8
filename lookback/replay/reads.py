"""The ways to read a ring: n-step transitions and sequences, with or without stacked frames."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from lookback.arguments import flag, integer, number, repeats, shown
from lookback.batches.keys import STEP_KEYS, Batch, blanks, check_reach, gather, sequence_masks
from lookback.items.values import Array
from lookback.replay.ring import LOST, START, Ring
from lookback.replay.tables import CORE

_BLANK: Batch = dict.fromkeys(STEP_KEYS)  # For the order of the keys.
_FLAGS = ("terminated", "truncated")


class Read:
    """What the two kinds of read share: a step can be read only if the frames of its stack are stored."""

    def __init__(self, stack: int, pad: str) -> None:
        self.stack, self.repeat = integer(stack, "stack", 1), repeats(pad)

    def check(self, ring: Ring, count: int) -> None:
        """Refuse what does not fit this ring's fields, before any random number is drawn."""
        check_reach(ring.tables["obs"].layout, count, self.stack, ring.size + 1)

    def allowed(self, ring: Ring, slots: Array) -> Array | None:
        """Which of these steps can be read; None if any step can."""
        return None if self.stack == 1 else _hop(ring.prev, slots, self.stack - 1) != LOST

    def why_not(self) -> str:
        return f"the {self.stack - 1} frames before it that stack={self.stack} needs"

    def batch(self, ring: Ring, slots: Array) -> Batch:
        raise NotImplementedError

    def _stacks(self, frames: Array, real: Array | None = None) -> tuple[Array, tuple[Array, ...] | None]:
        """What to gather for frames that are oldest first along the last axis, and START before the episode."""
        if real is None and len(frames) and frames[frames[:, 0].argmin(), 0] >= 0:
            return frames, None
        before = frames < 0
        if self.repeat:
            first = np.take_along_axis(frames, before.argmin(-1)[..., None], -1)
            frames, before = np.where(before, first, frames), np.zeros_like(before)
        return frames, blanks(before if real is None else before | ~real[..., None])


class Transitions(Read):
    def __init__(self, n_step: int, gamma: float, summed: Iterable[Any], stack: int, pad: str) -> None:
        super().__init__(stack, pad)
        if type(summed) is not tuple and (isinstance(summed, str) or not isinstance(summed, Iterable)):
            raise TypeError(f"summed: expected a list of field names, such as ['cost'], found {shown(summed)}")
        self.n_step, self.gamma, self.summed = integer(n_step, "n_step", 1), number(gamma, "gamma"), tuple(summed)

    def check(self, ring: Ring, count: int) -> None:
        if self.stack > 1:
            super().check(ring, count)
        for name in self.summed:
            if name in CORE or name not in ring.tables or ring.tables[name].layout.has_objects:
                known = [key for key, table in ring.tables.items() if key not in CORE and not table.layout.has_objects]
                raise ValueError(f"summed: expected numeric extra fields, of which there are {known}; found {name!r}")

    def batch(self, ring: Ring, slots: Array) -> Batch:
        tables, obs = ring.tables, ring.tables["obs"]
        path, reached, after = self._windows(ring, slots)
        last, batch = path[-1], _BLANK.copy()
        for name, table in tables.items():
            if name in _FLAGS:
                batch[name] = table.arrays[0][last]
            elif name in self.summed or (reached and name == "reward"):
                batch[name] = table.layout.build([self._discounted(array, path, reached) for array in table.arrays])
            elif name != "obs":
                batch[name] = gather(table.layout, table.arrays, slots)
        batch["discount"] = discount = np.empty(len(slots), np.float32)
        discount.fill(self.gamma)
        for hop, is_reached in enumerate(reached, 2):
            discount[is_reached] = self.gamma**hop
        discount[batch["terminated"]] = 0
        # Observations come last: copying frames empties the processor's caches, and slows whatever follows.
        if self.stack == 1:
            batch["obs"] = gather(obs.layout, obs.arrays, slots)
            batch["next_obs"] = gather(obs.layout, obs.arrays, after)
        else:
            frames = ring.around(slots, self.stack - 1, 1)
            later = frames if last is slots else ring.around(last, self.stack - 1, 1)
            now, then = self._stacks(frames[:, :-1]), self._stacks(later[:, 1:])
            batch["obs"] = gather(obs.layout, obs.arrays, *now)
            batch["next_obs"] = gather(obs.layout, obs.arrays, *then)
        return batch

    def _windows(self, ring: Ring, slots: Array) -> tuple[list[Array], list[Array], Array]:
        """The slots of each hop, which stay at a window's last; which windows reach each later hop; the next rows."""
        path, reached, after = [slots], [], ring.next[slots]
        for _ in range(self.n_step - 1):
            goes_on = after < ring.capacity
            if not np.count_nonzero(goes_on):
                break
            path.append(np.where(goes_on, after, path[-1]))
            reached.append(goes_on)
            after = ring.next[after]
        return path, reached, after

    def _discounted(self, array: Array, path: list[Array], reached: list[Array]) -> Array:
        values = array.take(path, 0).astype(np.result_type(array.dtype, np.float64))
        if reached:
            values[1:][~np.array(reached)] = 0
        factors = [self.gamma**hop for hop in range(len(path))]
        total = np.dot(factors, values.reshape(len(path), -1)).reshape(values.shape[1:])
        return np.asarray(total, array.dtype if array.dtype.kind in "fc" else np.float32)


class Sequences(Read):
    def __init__(self, length: int, burn_in: int, full: bool, stack: int, pad: str) -> None:
        super().__init__(stack, pad)
        self.length, self.burn_in = integer(length, "length", 1), integer(burn_in, "burn_in")
        self.full = flag(full, "full")

    def check(self, ring: Ring, count: int) -> None:
        check_reach(ring.tables["obs"].layout, count * self.stack, self.burn_in + self.length, ring.size)
        super().check(ring, count * (self.burn_in + self.length))

    def allowed(self, ring: Ring, slots: Array) -> Array | None:
        allowed = super().allowed(ring, slots)
        if not self.full:
            return allowed
        is_full = _hop(ring.next, slots, self.length - 1) < ring.capacity
        return is_full if allowed is None else allowed & is_full

    def why_not(self) -> str:
        needs = [f"{self.length - 1} more steps of its episode after it, as full=True asks"] * self.full
        return " and ".join(needs + [super().why_not()] * (self.stack > 1))

    def batch(self, ring: Ring, slots: Array) -> Batch:
        depth, steps, obs = self.stack - 1, self.burn_in + self.length, ring.tables["obs"]
        rows = ring.around(slots, self.burn_in + depth, self.length)
        own = rows[:, depth:-1]
        # A burn-in step whose frames are gone is padding too.
        valid = (own > START) & (own < ring.capacity) & (rows[:, :steps] != LOST)
        mask, seen = sequence_masks(valid, self.burn_in)
        if depth:
            frames = np.lib.stride_tricks.sliding_window_view(rows, self.stack, 1)
            batch = {"obs": gather(obs.layout, obs.arrays, *self._stacks(frames, seen))}
        else:
            batch = {"obs": gather(obs.layout, obs.arrays, rows, blanks(~seen))}
        own, blank = np.ascontiguousarray(own), blanks(~valid)
        for name in (*CORE[1:], *(name for name in ring.tables if name not in CORE)):
            batch[name] = gather(ring.tables[name].layout, ring.tables[name].arrays, own, blank)
        return batch | {"valid": valid, "mask": mask}


def _hop(links: Array, slots: Array, hops: int) -> Array:
    if len(slots) * hops > 2 * len(links) * hops.bit_length():  # For the whole ring, doubling the links is cheaper.
        while hops:
            slots, hops = links[slots] if hops & 1 else slots, hops >> 1
            links = links[links]
    for _ in range(hops):
        slots = links[slots]
    return slots
