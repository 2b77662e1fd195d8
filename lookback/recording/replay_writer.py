"""`ReplayWriter`: the way from a collector's rollout into a replay buffer. A step is there when its call returns."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from lookback.arguments import integer_array
from lookback.batches.source import START
from lookback.commits import Write, commit
from lookback.items import dtypes
from lookback.items.steps import Leaves, Schema, Steps
from lookback.items.values import Array
from lookback.recording.lockstep import Lockstep
from lookback.recording.progress import Advance, Progress
from lookback.recording.state import moved_on
from lookback.replay.buffer import ReplayBuffer
from lookback.replay.ring import Ring
from lookback.replay.writer import Writer
from lookback.storage.fields import FieldStores

_OUTCOME = ("obs", "reward", "terminated", "truncated")


class ReplayWriter:
    """Writes the calls of one collector into a replay buffer. Each has its own, so several can share a buffer.

    Each method that writes takes `afterwards`, the collector's own half of the change, and commits both as one.

    Args:
        later: The names of the extras that come with a step's outcome, and not with its action.
    """

    def __init__(self, replay: ReplayBuffer, num_envs: int, later: tuple[Any, ...]) -> None:
        self.replay = replay
        self._later = later
        self._writer = Writer(num_envs)
        self._ring = replay._ring  # As this writer last saw it, and
        self._heirs = self._ring.heirs  # its heirs.
        self._staged: FieldStores | None = None  # The rollout's fields in the last call, and
        self._schema: Schema = ()  # the schema of steps from those.
        self._lockstep: Lockstep | None = None

    def __getstate__(self) -> dict[str, Any]:
        self.replay._guard.read(self._current_ring)
        return {"replay": self.replay, "writer": self._writer, "later": self._later}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__init__(state["replay"], len(state["writer"].last), state["later"])  # type: ignore[misc]
        self._writer.last, self._writer.episodes = state["writer"].last.copy(), state["writer"].episodes.copy()

    def lockstep_for(self, staged: FieldStores) -> Lockstep | None:
        """The fast path for calls from these fields of the rollout, if there is one."""
        lockstep, ring = self._lockstep, self.replay._ring
        if lockstep is None or lockstep.staged is not staged or lockstep.stored is not ring.fields:
            return None
        return lockstep if ring.heirs is self._heirs else None

    def check_decision(self, staged: FieldStores, rows: slice, progress: Progress) -> None:
        """Refuse now, before the envs move, a decision in these rows that the buffer would refuse.

        The caller holds the buffer's guard. `progress` is that of the envs in the rows.
        """
        ring = self.replay._ring
        names = [name for name in staged.stores if name not in (*_OUTCOME, *self._later)]
        casts = ring.fields.casts_of(self._schema) if staged is self._staged else None
        if casts is not None and all(
            dtypes.holds(dtype, staged.stores[name].view(rows)[position], exact)
            for name, position, dtype, exact in casts
            if name in names
        ):
            return
        schema = tuple((name, staged.stores[name].layout) for name in names)
        decision = Steps(schema, {name: staged.stores[name].view(rows) for name in names})
        ring.fitted(decision.chosen((~progress.is_waiting).nonzero()[0]), self._later)

    def add(
        self,
        staged: FieldStores,
        leaves: Leaves,
        advance: Advance,
        envs: Array | None,
        knows_last_obs: bool,
        afterwards: Write,
    ) -> None:
        """Add the steps among the rows of some calls. The caller holds the buffer's guard.

        Args:
            leaves: Of each field, and of `next_obs`, a row for each call and env.
            envs: The envs that the calls moved; None for all.
            knows_last_obs: Whether `next_obs` is true where an episode ends. If not, only a termination is stored.
        """
        ring, writer = self.replay._ring, self._writer
        if ring is not self._ring or ring.heirs is not self._heirs:
            self._current_ring()
        if staged is not self._staged:
            self._schema, self._staged = _schema_of(staged), staged
        steps, lengths, ends = Steps(self._schema, leaves), advance.lengths, advance.ends
        has_unknown_ends = len(ends) > 0 and not knows_last_obs
        if has_unknown_ends:
            is_terminated, lengths = leaves["terminated"][0][ends], lengths.copy()
            lengths[ends[~is_terminated]], ends = 0, ends[is_terminated]
        places = lengths.nonzero()[0] if advance.has_resets or has_unknown_ends else None
        if places is not None:
            if not len(places):
                return commit(writer.plan_no_steps(envs), afterwards)
            steps, ends = steps.chosen(places), places.searchsorted(ends)
        fields, leaves = ring.fitted(steps)
        if len(lengths) > len(advance.progress.t) or has_unknown_ends:
            plan = writer.plan_calls(ring, fields, leaves, envs, lengths.reshape(-1, len(advance.progress.t)))
        else:
            if places is not None:
                envs, lengths = places if envs is None else envs[places], lengths[places]
            plan = writer.plan_step(ring, fields, leaves, envs, lengths - 1, ends if len(ends) else None)
        if has_unknown_ends:
            plan.append.mark_unknown(ends)
        commit(plan.write, afterwards)
        if self.lockstep_for(staged) is None:
            can_serve = Lockstep.can_serve(ring, self._schema)
            self._lockstep = Lockstep(ring, writer, staged, self._schema, self._later) if can_serve else None

    def truncate(self, envs: Array, afterwards: Write) -> None:
        """End the episodes of these envs at their newest steps."""
        self.replay._guard.write(self._truncate, envs, afterwards)

    def state(self) -> dict[str, Array]:
        """Where each env's episode goes on in the buffer. The caller holds the buffer's lock."""
        self._current_ring()
        return {"last": self._writer.last, "episodes": self._writer.episodes}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Give a new writer those links, if the steps that they name are still open."""
        ring, writer = self._current_ring(), self._writer
        writer.last = np.array(integer_array(state["last"], "last")).reshape(len(writer.last))
        writer.episodes = np.array(integer_array(state["episodes"], "episodes")).reshape(len(writer.last))
        slots = ring.rows_of(writer.last[writer.last >= ring.oldest])
        if (ring.after(slots) < ring.capacity).any() or ring.stores["truncated"].gather(slots).any():
            raise moved_on("an episode that was running then has ended since")

    def claim(self) -> None:
        """A write that makes this the only writer to go on from its steps. For any other, they are then gone."""
        ring = self.replay._ring
        heirs = ring.heirs | dict.fromkeys(self._writer.last.tolist(), self._writer)
        ring.heirs = {id_: heir for id_, heir in heirs.items() if id_ >= ring.oldest}

    def _truncate(self, envs: Array, afterwards: Write) -> None:
        ring, last = self._current_ring(), self._writer.last.copy()
        ids = last[envs]
        last[envs] = START
        slots = ring.rows_of(ids[ids >= ring.oldest])
        mark = partial(ring.put, "truncated", slots, [np.ones(len(slots), bool)])
        commit(mark, partial(setattr, self._writer, "last", last), afterwards)

    def _current_ring(self) -> Ring:
        """The buffer's ring. `set_state` replaces it, and with it the steps that this writer's ids named."""
        ring, writer = self.replay._ring, self._writer
        if ring is not self._ring:
            writer.lose_links()
            self._ring = ring
        if ring.heirs is not self._heirs:
            writer.lose_links(np.array([ring.heirs.get(id_, writer) is not writer for id_ in writer.last.tolist()]))
            self._heirs = ring.heirs
        return ring


def _schema_of(fields: FieldStores) -> Schema:
    layouts = {name: store.layout for name, store in fields.stores.items()}
    return (*layouts.items(), ("next_obs", layouts["obs"]))
