"""The way from a tape into a replay buffer."""

from __future__ import annotations

from typing import Any

from lookback.commits import Write, commit, locked
from lookback.items.steps import FLAGS, Form, Steps
from lookback.items.values import Array
from lookback.packed.steps import FLAG
from lookback.recording.tape import Tape
from lookback.replay.buffer import ReplayBuffer, lock_of, ring_of
from lookback.replay.ring import Ring
from lookback.replay.writers import Writer
from lookback.storage.fields import FieldStores


class Feed:
    """It has a writer of its own, so several recorders can share a buffer.

    `envs` says which envs take part in a step, or is None for all. The methods that change the buffer take the
    recorder's own writes too, so that all are one commit.
    """

    def __init__(self, replay: ReplayBuffer, envs: int) -> None:
        self._replay = replay
        self._ring = ring_of(replay)
        self._writer = Writer(envs)
        self._form: tuple[FieldStores | None, Form] = None, ()  # Of the steps from these fields of the tape.

    def check(self, decision: Steps, envs: Array | None, later: tuple[Any, ...]) -> None:
        """Refuse an action or extras now that the buffer would refuse after the env has been stepped."""
        decision = decision if envs is None else decision.chosen(envs)
        if not ring_of(self._replay).fields.fits(decision):
            locked(lock_of(self._replay), lambda: ring_of(self._replay).fitted(decision, later))

    def steps_of(self, tape: Tape, staged: FieldStores, terminated: Array, truncated: Array) -> Steps:
        """The step of each env that is staged on the tape."""
        places = tape.places(tape.row + 1)
        leaves = {name: store.view(places) for name, store in staged.stores.items()}
        leaves["next_obs"] = leaves["obs"]
        leaves["obs"] = staged.stores["obs"].view(slice(places.start - tape.envs, places.start))
        leaves["terminated"] = [terminated]
        leaves["truncated"] = [truncated]
        if self._form[0] is not staged:
            layouts = {name: store.layout for name, store in staged.stores.items()}
            layouts |= {"next_obs": layouts["obs"], **dict.fromkeys(FLAGS, FLAG)}
            self._form = staged, tuple(layouts.items())
        return Steps(self._form[1], leaves)

    def add(self, steps: Steps, envs: Array | None, writes: list[Write]) -> None:
        locked(lock_of(self._replay), self._add, steps, envs, writes)

    def truncate(self, envs: Array, writes: list[Write]) -> None:
        """End these envs' episodes at their newest steps."""
        locked(lock_of(self._replay), lambda: commit(self._writer.prepare_truncation(self._followed(), envs), *writes))

    def _add(self, steps: Steps, envs: Array | None, writes: list[Write]) -> None:
        ring = self._followed()
        if envs is not None and not len(envs):
            return commit(*writes)
        fields, leaves = ring.fitted(steps if envs is None else steps.chosen(envs))
        commit(self._writer.prepare(ring, fields, leaves, envs), *writes)

    def _followed(self) -> Ring:
        """The buffer's ring. `set_state` replaces it, and with it the steps that the writer's ids named."""
        ring = ring_of(self._replay)
        if ring is not self._ring:
            self._writer.lose_links()
            self._ring = ring
        return ring
