"""Adding one step per env at a time, each to the episode that its env is in."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from lookback.arguments import shown
from lookback.batches.keys import STEP_KEYS
from lookback.items.layout import Layout
from lookback.items.spaces import Space
from lookback.items.values import Array, as_numbers, equal
from lookback.replay.checker import Checker
from lookback.replay.ring import LOST, START, Ring

_SUSPECT_RESTARTS = 100


class Lanes:
    """Where each env of one writer stands: its newest step's id (START after an end) and its steps so far.

    `add_step` has one of these, which keeps each env's last `next_obs` to tell whether an episode goes on. Each
    recorder has its own, which is given the env's `spaces`, and is told.
    """

    def __init__(self, ring: Ring, count: int | None, spaces: Mapping[str, Space] | None = None) -> None:
        self._ring, self.count, self._compares = ring, count, spaces is None
        self._checker = Checker(STEP_KEYS, count, spaces or {})
        self._restarts = 0
        self._layout: Layout | None = None
        self.last = np.full(count or 1, START)
        self.t = np.zeros(count or 1, np.int64)
        self.expected: list[Array] | None = None

    def add(
        self,
        ring: Ring,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        extras: Mapping[Any, Any],
        mask: Any,
        first: Any,
    ) -> None:
        self._follow(ring)
        rows = None if mask is None else self._flags(mask, "mask").nonzero()[0]
        tables, values = self._checker.check(ring, (obs, action, reward, next_obs, terminated, truncated), extras, rows)
        lasts = values.pop("next_obs")
        if rows is not None and not len(rows):
            return
        envs, before, t = (..., self.last, self.t) if rows is None else (rows, self.last[rows], self.t[rows])
        starts = self._differs(tables["obs"].layout, values["obs"], envs) if self._compares else None
        if first is not None:
            starts = self._announced(first, starts, envs)
        elif starts is not None or self._restarts:
            self._count_restarts(starts, before)
        if starts is not None:
            before, t = np.where(starts, START, before), np.where(starts, 0, t)

        self.last[envs] = ring.append(tables, values, lasts, before, t, None)
        self.t[envs] = t + 1
        terminated, truncated = values["terminated"][0], values["truncated"][0]
        if (terminated.tobytes() + truncated.tobytes()).strip(b"\0"):  # A tenth of what NumPy's `any` costs.
            done = np.logical_or(terminated, truncated)
            ended = done if rows is None else rows[done]
            self.last[ended], self.t[ended] = START, 0
        if self._compares:
            self._expect(tables["obs"].layout, lasts, envs)

    def _expect(self, layout: Layout, lasts: list[Array], envs: Any) -> None:
        """Keep the next observations as they are stored."""
        if layout is not self._layout or self.expected is None:
            kept = self.expected or layout.allocate(len(self.t))
            self._layout = layout
            self.expected = [array.astype(leaf.dtype) for array, leaf in zip(kept, layout.leaves, strict=True)]
        for index, array in enumerate(self.expected):
            array[envs] = lasts[index]

    def truncate(self, ring: Ring, mask: Array) -> None:
        """End these envs' episodes at their newest steps."""
        self._follow(ring)
        ring.mark(self.last[mask & (self.last >= ring.oldest)] % ring.capacity, False, True)
        self.last[mask], self.t[mask] = START, 0

    def _follow(self, ring: Ring) -> None:
        if ring is not self._ring:  # `set_state` has replaced the steps that these ids named.
            self._ring, self.last = ring, np.where(self.last == START, START, LOST)

    def _count_restarts(self, starts: Array | None, before: Array) -> None:
        self._restarts = self._restarts + 1 if starts is not None and (starts & (before != START)).all() else 0
        if self._restarts == _SUSPECT_RESTARTS:
            warnings.warn(
                f"{_SUSPECT_RESTARTS} steps in a row each started an episode, as obs was not the previous next_obs. "
                "N-step returns and stacks stop there. Pass the same values on, or say first=True if it is meant.",
                stacklevel=4,
            )

    def _announced(self, first: Any, differs: Array | None, envs: Any) -> Array:
        """The steps that start an episode, if the others do go on from their envs' last steps."""
        before = self.last[envs]
        starts: Array = self._flags(first, "first")[envs]
        broken = ~starts & (before == START if differs is None else differs | (before == START))
        if np.count_nonzero(broken):
            env = int(np.arange(len(self.t))[envs][broken.argmax()])
            why = "it has no running episode" if self.last[env] == START else "obs is not its previous next_obs"
            raise ValueError(f"first: expected True for env {env}, because {why}; found False")
        return starts

    def _differs(self, layout: Layout, obs: list[Array], envs: Any) -> Array | None:
        """Whose `obs` is not its previous `next_obs`, byte for byte as stored; None if nobody's."""
        if self.expected is None:
            return None
        differs = None
        for index, (dtype, _, _) in enumerate(layout.leaves):
            new, old = obs[index], self.expected[index][envs]
            if new.dtype is not dtype or old.dtype is not dtype:
                new, old = new.astype(dtype, copy=False), old.astype(dtype, copy=False)
            if layout.has_objects and dtype.kind == "O":
                rows = np.array([not equal(a, b) for a, b in zip(new, old, strict=True)])
            elif (a := new.tobytes()) == (b := old.tobytes()):
                continue
            else:
                row = np.dtype((np.void, len(a) // len(new)))
                rows = np.frombuffer(a, row) != np.frombuffer(b, row)
            differs = rows if differs is None else differs | rows
        return differs

    def _flags(self, value: Any, name: str) -> Array:
        flags = as_numbers(value)
        if flags is None or flags.dtype != bool or flags.shape not in ((), self.t.shape):
            raise ValueError(f"{name}: expected a boolean for each of {len(self.t)} envs, found {shown(value)}")
        return flags if flags.ndim else np.full(len(self.t), flags)
