"""Transitions: a row per step, which may span several steps."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from lookback.arguments import integer, number, shown
from lookback.batches.read import Read, as_rewards
from lookback.batches.source import Batch, Source
from lookback.batches.windows import blanks_in, window
from lookback.items.steps import FLAGS, STEP_KEYS, extras_of
from lookback.items.values import Array
from lookback.storage.store import Store

_ORDERED: Batch = dict.fromkeys(STEP_KEYS)


class Span(NamedTuple):
    """The steps that each transition spans."""

    path: list[Array]  # For each hop, the row of its step. A transition that has stopped stays at its last step.
    reached: list[Array]  # For each hop after the first, which transitions reach it.
    after: Array  # The row of the observation that the last step leads to.


class Transitions(Read):
    """A transition takes m <= `n_step` steps, and stops at its episode's end or newest step.

    reward   = r[t] + gamma * r[t + 1] + ... + gamma ** (m - 1) * r[t + m - 1]
    discount = gamma ** m, or 0 if step t + m - 1 terminated
    """

    def __init__(self, n_step: int, gamma: float, summed: Iterable[Any], stack: int, pad: str) -> None:
        super().__init__(stack, pad)
        if type(summed) is not tuple and (isinstance(summed, str) or not isinstance(summed, Iterable)):
            raise TypeError(f"summed: expected a list of field names, such as ['cost'], found {shown(summed)}")
        self.n_step = integer(n_step, "n_step", 1)
        self.gamma = number(gamma, "gamma")
        self.summed = tuple(summed)

    def check(self, source: Source, count: int) -> None:
        if self.stack > 1:
            super().check(source, count)
        for name in self.summed:
            known = [key for key in extras_of(source.stores) if not source.stores[key].layout.has_objects]
            if name not in known:
                raise ValueError(f"summed: expected numeric extra fields, of which there are {known}; found {name!r}")

    def batch(self, source: Source, rows: Array) -> Batch:
        span = self._span(source, rows)
        last = span.path[-1]
        batch = _ORDERED.copy()
        for name, store in source.stores.items():
            if name in FLAGS:
                batch[name] = store.gather(last)
            elif name in self.summed or (span.reached and name == "reward"):
                batch[name] = self._discounted(store, span)
            elif name != "obs":
                batch[name] = store.gather(rows)
        batch["reward"] = as_rewards(batch["reward"])
        batch["discount"] = self._discount(span, batch["terminated"])
        # Observations come last: copying frames empties the processor's caches, and slows whatever follows.
        batch["obs"], batch["next_obs"] = self._observations(source, rows, span)
        return batch

    def _span(self, source: Source, rows: Array) -> Span:
        path = [rows]
        reached: list[Array] = []
        after = source.after(rows)
        if self.n_step == 1:
            return Span(path, reached, after)
        for _ in range(self.n_step - 1):
            further = source.after(after)
            goes_on = further >= 0
            if not np.count_nonzero(goes_on):
                break
            reached.append(goes_on)
            path.append(np.where(goes_on, after, path[-1]))
            after = further
        return Span(path, reached, source.after(path[-1]))

    def _discounted(self, store: Store, span: Span) -> Any:
        if not self.gamma:  # A factor of 0 leaves its term out, even if that is infinite.
            span = Span(span.path[:1], [], span.after)
        factors = [self.gamma**hop for hop in range(len(span.path))]
        sums = []
        for leaf in store.take(np.array(span.path)):
            values = leaf.astype(np.promote_types(leaf.dtype, np.float64))
            if span.reached:
                values[1:][~np.array(span.reached)] = 0
            total = np.dot(factors, values.reshape(len(factors), -1)).reshape(values.shape[1:])
            sums.append(
                np.asarray(total, np.promote_types(leaf.dtype, np.float32) if leaf.dtype.kind in "fc" else np.float32)
            )
        return store.layout.build(sums)

    def _discount(self, span: Span, terminated: Array) -> Array:
        discount = np.empty(len(terminated), np.float32)
        discount.fill(self.gamma)
        for steps, is_reached in enumerate(span.reached, 2):
            discount[is_reached] = self.gamma**steps
        discount[terminated] = 0
        return discount

    def _observations(self, source: Source, rows: Array, span: Span) -> tuple[Any, Any]:
        store = source.stores["obs"]
        if self.stack == 1:
            return store.gather(rows), store.gather(span.after)
        frames = later = self.frames(source, rows)
        if span.reached:
            later = self.frames(source, span.path[-1])
        if blanks_in(frames) is None:  # Then `later` has none either.
            return store.gather(frames[:, :-1]), store.gather(later[:, 1:])
        return window(store, frames[:, :-1]), window(store, later[:, 1:])

    def frames(self, source: Source, rows: Array) -> Array:
        """The rows of each step's stack of frames, and then of the frame that it leads to."""
        return self._filled(source, rows, source.around(rows, range(1 - self.stack, 2)), self.stack - 1)
