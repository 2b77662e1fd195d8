"""The way from a tape into a replay buffer.

Each step is checked against the buffer at once, but linking it in costs as much as linking in fifty. So steps wait on
the tape until it is full or someone uses the buffer, which first calls for them if it needs them. No
user can tell the difference.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from lookback.arguments import integer_array
from lookback.commits import Write, locked, nothing
from lookback.items import dtypes
from lookback.items.steps import Form, Leaves, Steps
from lookback.items.values import Array
from lookback.recording.progress import Advance
from lookback.recording.resuming import moved_on
from lookback.recording.tape import Finals, Tape
from lookback.replay.buffer import ReplayBuffer, lock_of, ring_of
from lookback.replay.ring import Ring
from lookback.replay.writers import Writer
from lookback.storage.fields import FieldStores

_LINKS = ("last", "t", "episodes")


class Feed:
    """It has a writer of its own, so several recorders can share a buffer. All but `fits` need the buffer's lock."""

    def __init__(self, replay: ReplayBuffer, tape: Tape) -> None:
        self.replay = replay
        self.lock = lock_of(replay)
        self._tape = tape
        self._ring = ring_of(replay)
        self._heirs = self._ring.heirs  # As it last saw them.
        self._writer = Writer(tape.envs)
        self._form: tuple[FieldStores | None, Form] = None, ()  # Of the steps from these fields of the tape.

    def __getstate__(self) -> dict[str, Any]:
        locked(self.lock, self._followed)
        return {name: value for name, value in vars(self).items() if name not in ("lock", "_ring", "_heirs")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.lock = lock_of(self.replay)
        self._ring = ring_of(self.replay)
        self._heirs = self._ring.heirs

    def fits(self, staged: FieldStores, finals: Finals | None, names: Container[Any] | None = None) -> bool:
        """Whether the buffer is known to take the staged step, or these fields of it."""
        casts = ring_of(self.replay).fields.casts_of(self._form_of(staged))
        if casts is None:
            return False
        for name, position, dtype, exact in casts:
            is_asked = names is None or name in names
            if is_asked and not dtypes.holds(dtype, self._staged(staged, name, finals)[position], exact):
                return False
        return True

    def check(
        self, staged: FieldStores, finals: Finals | None, names: Container[Any] | None, envs: Array, later: Any = ()
    ) -> None:
        """Refuse the staged step of these envs, or these fields of it, if the buffer would."""
        form = tuple(field for field in self._form_of(staged) if names is None or field[0] in names)
        steps = Steps(form, {name: self._staged(staged, name, finals) for name, _ in form})
        ring_of(self.replay).fitted(steps.chosen(envs), later)

    def prepare_rows(self, first: int, advance: Advance, last_obs: list[Array]) -> Write:
        """Add the steps in the rows from `first` on. `last_obs` has a row for each episode that they ended."""
        tape, ring, calls = self._tape, self._followed(), len(advance.lengths)
        stores = tape.fields.stores
        leaves: Leaves = {name: store.view(tape.places(first, calls)) for name, store in stores.items()}
        leaves["next_obs"] = leaves["obs"]
        leaves["obs"] = stores["obs"].view(tape.places(first - 1, calls))
        if len(advance.envs):
            leaves["next_obs"] = _with_rows(leaves["next_obs"], advance.calls * tape.envs + advance.envs, last_obs)
        steps = Steps(self._form_of(tape.fields), leaves)
        places = advance.lengths.ravel().nonzero()[0]
        if not len(places):
            return nothing
        is_every_env = len(places) == advance.lengths.size
        fields, leaves = ring.fitted(steps if is_every_env else steps.chosen(places))
        if calls == 1:
            return self._writer.prepare(ring, fields, leaves, None if is_every_env else places)
        return self._writer.prepare_calls(ring, fields, leaves, advance.lengths)

    def prepare_truncation(self, envs: Array) -> Write:
        """End these envs' episodes at their newest steps."""
        return self._writer.prepare_truncation(self._followed(), envs)

    def state(self) -> dict[str, Array]:
        """Where each env's episode goes on in the buffer."""
        self._followed()
        return {name: getattr(self._writer, name) for name in _LINKS}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Give a new feed those links, if the steps that they name are still open."""
        ring, writer = self._followed(), self._writer
        for name in _LINKS:
            setattr(writer, name, np.array(integer_array(state[name], name)).reshape(self._tape.envs))
        slots = ring.rows_of(writer.last[writer.last >= ring.oldest])
        if (ring.after(slots) < ring.capacity).any() or ring.stores["truncated"].gather(slots).any():
            raise moved_on("an episode that was running then has ended since")

    def claim(self) -> None:
        """The write that makes it the only one to go on from those steps. For any other, they are then gone."""
        ring = ring_of(self.replay)
        heirs = ring.heirs | dict.fromkeys(self._writer.last.tolist(), self._writer)
        ring.heirs = {id_: heir for id_, heir in heirs.items() if id_ >= ring.oldest}

    def _form_of(self, fields: FieldStores) -> Form:
        known, form = self._form
        if known is not fields:
            layouts = {name: store.layout for name, store in fields.stores.items()}
            form = (*layouts.items(), ("next_obs", layouts["obs"]))
            self._form = fields, form
        return form

    def _staged(self, staged: FieldStores, name: Any, finals: Finals | None) -> list[Array]:
        """One field of the step in the tape's spare row."""
        tape = self._tape
        if name == "obs":
            return staged.stores["obs"].view(tape.places(tape.row))
        leaves = staged.stores["obs" if name == "next_obs" else name].view(tape.places(tape.row + 1))
        if name == "next_obs" and finals is not None:
            return _with_rows(leaves, finals.envs, finals.obs.leaves["obs"])
        return leaves

    def _followed(self) -> Ring:
        """The buffer's ring. `set_state` replaces it, and with it the steps that the writer's ids named."""
        ring = ring_of(self.replay)
        if ring is not self._ring:
            self._writer.lose_links()
            self._ring = ring
        if ring.heirs is not self._heirs:
            heirs = [ring.heirs.get(id_, self._writer) for id_ in self._writer.last.tolist()]
            self._writer.lose_links(np.array([heir is not self._writer for heir in heirs]))
            self._heirs = ring.heirs
        return ring


def _with_rows(leaves: list[Array], rows: Array, others: list[Array]) -> list[Array]:
    """Copies of the leaves, with others in some rows."""
    result = [np.array(leaf) for leaf in leaves]
    for leaf, values in zip(result, others, strict=True):
        leaf[rows] = values
    return result
