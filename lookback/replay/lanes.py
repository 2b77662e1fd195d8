"""Adding one step per env at a time, each to the episode that its env is in."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from lookback.arguments import shown
from lookback.replay.ring import LOST, START, Ring
from lookback.replay.tables import Draft
from lookback.values import Array, as_numbers, equal


class Lanes:
    """Where each env of one writer stands: its newest step's id (START after an end) and its steps so far.

    `add_step` has one of these, which keeps each env's last `next_obs` to tell whether an episode goes on. Each
    recorder has its own, which is told.
    """

    def __init__(self, ring: Ring, count: int | None, compares: bool = True) -> None:
        self._ring, self.count, self._compares = ring, count, compares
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
        count = self.count
        rows = None if mask is None else self._flags(mask, "mask").nonzero()[0]
        draft = ring.draft()
        draft.check_names(extras)
        take = draft.take
        values = {"obs": take("obs", obs, count, rows), "action": take("action", action, count, rows)}
        values["reward"] = take("reward", reward, count, rows)
        values["terminated"] = take("terminated", terminated, count, rows)
        values["truncated"] = take("truncated", truncated, count, rows)
        for name, value in extras.items():
            values[name] = take(name, value, count, rows)
        lasts = self._next_observations(draft, next_obs, obs, rows)
        if rows is not None and not len(rows):
            return
        envs = slice(None) if rows is None else rows
        before, t = self.last[envs], self.t[envs]
        starts = self._starts(draft, values["obs"], before, first, envs)
        if starts is not None:
            before, t = np.where(starts, START, before), np.where(starts, 0, t)

        ids = np.arange(ring.count, ring.count + len(t))
        ring.append(draft, values, lasts, before, t, None)
        t = t + 1
        done = np.logical_or(values["terminated"][0], values["truncated"][0])
        if np.count_nonzero(done):
            ids[done], t[done] = START, 0
        self.last[envs], self.t[envs] = ids, t
        if self._compares:
            for array, leaf in zip(self._expected(draft), lasts):  # noqa: B905
                array[envs] = leaf

    def truncate(self, ring: Ring, mask: Array) -> None:
        """End these envs' episodes at their newest steps."""
        self._follow(ring)
        ring.mark(self.last[mask & (self.last >= ring.oldest)] % ring.capacity, False, True)
        self.last[mask], self.t[mask] = START, 0

    def _follow(self, ring: Ring) -> None:
        if ring is not self._ring:  # `set_state` has replaced the steps that these ids named.
            self._ring, self.last = ring, np.where(self.last == START, START, LOST)

    def _next_observations(self, draft: Draft, next_obs: Any, obs: Any, rows: Array | None) -> list[Array]:
        table = draft.tables["obs"]
        try:
            lasts = draft.take("obs", next_obs, self.count, rows)
        except (TypeError, ValueError) as error:
            raise (TypeError if isinstance(error, TypeError) else ValueError)(f"next_{error}") from None
        if draft.tables["obs"] is not table:
            draft.take("obs", obs, self.count, rows)  # The new dtype must hold both.
        return lasts

    def _starts(self, draft: Draft, obs: list[Array], before: Array, first: Any, envs: Any) -> Array | None:
        """Which steps start an episode, beside those that follow an end; None if there are no others."""
        differs = self._differs(draft, obs, envs) if self._compares else None
        if first is None:
            return differs
        starts: Array = self._flags(first, "first")[envs]
        broken = ~starts & (before == START if differs is None else differs | (before == START))
        if np.count_nonzero(broken):
            env = int(np.arange(len(self.t))[envs][broken.argmax()])
            why = "it has no running episode" if self.last[env] == START else "obs is not its previous next_obs"
            raise ValueError(f"first: expected True for env {env}, because {why}; found False")
        return starts

    def _differs(self, draft: Draft, obs: list[Array], envs: Any) -> Array | None:
        if self.expected is None:
            return None
        differs = None
        for leaf, kept, stored in zip(obs, self.expected, draft.tables["obs"].arrays):  # noqa: B905
            new, old = leaf.astype(stored.dtype, copy=False), kept[envs].astype(stored.dtype, copy=False)
            if stored.dtype.kind == "O":
                rows = np.array([not equal(a, b) for a, b in zip(new, old, strict=True)])
            elif (a := new.tobytes()) == (b := old.tobytes()):
                continue
            else:
                row = np.dtype((np.void, len(a) // len(new)))
                rows = np.frombuffer(a, row) != np.frombuffer(b, row)
            differs = rows if differs is None else differs | rows
        return differs

    def _expected(self, draft: Draft) -> list[Array]:
        layout = draft.tables["obs"].layout
        if self.expected is None:
            self.expected = layout.allocate(len(self.t))
        elif any(array.dtype != leaf.dtype for array, leaf in zip(self.expected, layout.leaves)):  # noqa: B905
            self.expected = [array.astype(leaf.dtype) for array, leaf in zip(self.expected, layout.leaves, strict=True)]
        return self.expected

    def _flags(self, value: Any, name: str) -> Array:
        flags = as_numbers(value)
        if flags is None or flags.dtype != bool or flags.shape not in ((), self.t.shape):
            raise ValueError(f"{name}: expected a boolean for each of {len(self.t)} envs, found {shown(value)}")
        return flags if flags.ndim else np.full(len(self.t), flags)
