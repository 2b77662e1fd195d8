"""The calls of several envs, stored whole, so that a step costs one write per leaf however many envs there are.

Row r holds what call r gave to the envs and what they returned: the action, the extras, the reward, the flags and the
observation that those led to. A reset puts its observations in place of the newest. A row is not a step for every env,
as some may have spent the call on a reset, so each episode is found from its end, by its length.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from time import time
from typing import Any, NamedTuple

import numpy as np

from lookback.arguments import integer
from lookback.commits import Write, assigning, commit
from lookback.episodes.fields import NO_INFO
from lookback.items.layout import Layout
from lookback.items.steps import Leaves, Steps
from lookback.items.values import Array
from lookback.packed.state import restored_store, state_of_store
from lookback.recording.vector.infos import VectorInfo
from lookback.storage.arrays import ArrayStore, row_writer
from lookback.storage.fields import FieldStores

_FIRST_ROWS = 68  # Doubled, it holds a rollout of 128 or 256 steps and some lookback.
_FIRST_BYTES = 1 << 22


class Finals(NamedTuple):
    """The last observations and infos of the envs that have reset themselves within a step."""

    envs: Array
    obs: Steps
    info: VectorInfo | None


class Note(NamedTuple):
    """What a row has beside its fields."""

    info: VectorInfo | None
    finals: Finals | None


class Tape:
    """Rows are numbered from the first reset. In the stores, a row takes a place for each env.

    Attributes:
        row: The newest row. The one after it is spare, and a step is staged there.
        origin: The oldest row that the stores still hold.
        tidy_at: The row from which `make_room` is due.
        times: When each row from `origin` on was written.
    """

    def __init__(self, num_envs: int | None) -> None:
        self.envs = num_envs or 1
        self.has_env_axis = num_envs is not None
        self.fields = FieldStores({})
        self.row = 0
        self.origin = 0
        self.tidy_at = 0
        self.times: Array = np.zeros(0)
        self._notes: list[Note | None] = []  # As `times`.
        self._reset_infos: dict[int, list[tuple[Array, VectorInfo | None]]] = {}  # Newest first, with their masks.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not self.times.flags.writeable:  # Ray, for one, unpickles arrays as views of its own memory.
            self.times = self.times.copy()
            self.fields = FieldStores({name: store.grown(store.size) for name, store in self.fields.stores.items()})

    def places(self, first: int, count: int = 1) -> slice:
        """Where some rows lie in the stores."""
        start = (first - self.origin) * self.envs
        return slice(start, start + count * self.envs)

    def note(self, row: int) -> Note | None:
        return self._notes[row - self.origin]

    def fitted(self, fields: FieldStores, steps: Steps) -> tuple[FieldStores, Leaves]:
        """The fields as these steps need them, and the steps' leaves for those."""
        return (fields, steps.leaves) if fields.fits(steps) else fields.fitted(steps, self._new_store)

    def staged(self, fields: FieldStores, steps: Steps) -> FieldStores:
        """The fields with these in the spare row. They become the tape's with `advance`."""
        fields, leaves = self.fitted(fields, steps)
        fields.put(self.places(self.row + 1), leaves)
        return fields

    def writer(self, names: list[str], extras: list[Any]) -> Callable[..., bool | None]:
        """`write(row - origin, *values, dict of extras)`: a fast `staged`, for values that are just as stored."""
        stores: Any = self.fields.stores
        rows = self.envs if self.has_env_axis else None
        return row_writer([stores[name] for name in names], {name: stores[name] for name in extras}, rows)

    def advance(self, staged: FieldStores, note: Note | None) -> None:
        """Make the spare row the newest."""
        spare = self.row + 1 - self.origin
        self.times[spare] = time()
        self._notes[spare] = note
        self.fields, self.row = staged, self.row + 1  # One statement that calls nothing, and so its own commit.

    def prepare_restart(self, fields: FieldStores, obs: Steps, mask: Array, info: VectorInfo | None) -> Write:
        """Put the observations of a reset in place of the newest, for the envs in the mask."""
        if not self.fields.stores:
            row_bytes = max(obs.form[0][1].item_bytes * self.envs, 1)
            capacity = min(max(_FIRST_BYTES // row_bytes, 5), _FIRST_ROWS)
            commit(assigning(self, times=np.zeros(capacity), _notes=[None] * capacity))
        fields, leaves = self.fitted(fields, obs)
        envs = mask.nonzero()[0]
        firsts = [leaf[envs] for leaf in leaves["obs"]]
        infos = [(mask, info), *([] if mask.all() else self._reset_infos.get(self.row, []))]

        def write() -> None:
            fields.stores["obs"].put(self.places(self.row).start + envs, firsts)
            self.fields = fields
            self.times[self.row - self.origin] = time()
            self._reset_infos[self.row] = infos

        return write

    def make_room(self, first_needed: int) -> None:
        """See to it that there is a spare row. Those before `first_needed` may be dropped for it."""
        capacity, dropped = len(self.times), first_needed - self.origin
        if dropped > capacity // 3 and dropped > self.row - first_needed:  # Dropping rows moves the others.
            self._drop_before(first_needed)
        elif self.row + 1 - self.origin == capacity:
            fields = FieldStores({name: store.grown(2 * store.size) for name, store in self.fields.stores.items()})
            notes = self._notes + [None] * capacity
            commit(assigning(self, fields=fields, times=np.tile(self.times, 2), _notes=notes))
        self.tidy_at = self.origin + len(self.times) - 1

    def has_infos(self) -> bool:
        notes = [note for note in self._notes[: self.row + 1 - self.origin] if note]
        in_steps = any(note.info or (note.finals and note.finals.info) for note in notes)
        return in_steps or any(info for infos in self._reset_infos.values() for _, info in infos)

    def infos_of(self, env: int, first: int, last: int, starts_episode: bool, ends_episode: bool) -> list[Any]:
        """One env's stored infos, from the first row to the last."""
        notes = self._notes[first - self.origin : last + 1 - self.origin]
        sources = [None if note is None else note.info for note in notes]
        for mask, info in self._reset_infos.get(first, ()) if starts_episode else ():
            if mask[env]:
                sources[0] = info
                break
        finals = None if notes[-1] is None else notes[-1].finals
        if ends_episode and finals is not None and env in finals.envs:
            sources[-1] = finals.info
        return [NO_INFO if source is None else source.of(env) for source in sources]

    def state(self, first: int) -> dict[str, Any]:
        """The rows from `first` on, as plain data. They must all be settled, for finals lose their observations."""
        first = max(first, self.origin)
        rows = slice(first - self.origin, self.row + 1 - self.origin)
        places = self.places(first, self.row + 1 - first)
        stores = {
            name: ArrayStore(s.layout, s.view(places), places.stop - places.start)
            for name, s in self.fields.stores.items()
        }
        return {
            "first": first,
            "fields": {name: state_of_store(store) for name, store in stores.items()},
            "times": self.times[rows],
            "notes": [note and self._note_state(note) for note in self._notes[rows]],
            "resets": {
                row: [(mask, self._info_state(info)) for mask, info in infos]
                for row, infos in self._reset_infos.items()
                if row >= first
            },
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Fill a new tape."""
        if not state["fields"]:
            return
        kept, self.origin = len(state["times"]), integer(state["first"], "first")
        self.row = self.origin + kept - 1
        capacity = 2 * kept + 4
        stores = {name: restored_store(own, kept * self.envs, str(name)) for name, own in state["fields"].items()}
        self.fields = FieldStores({name: store.grown(capacity * self.envs) for name, store in stores.items()})
        self.times = np.resize(np.asarray(state["times"], float), capacity)
        self._notes = [note and self._restored_note(note) for note in state["notes"]] + [None] * (capacity - kept)
        self._reset_infos = {
            row: [(mask, self._restored_info(info)) for mask, info in infos] for row, infos in state["resets"].items()
        }

    def _info_state(self, info: VectorInfo | None) -> list[Any] | None:
        return None if info is None else [info.of(env) for env in range(self.envs)]

    def _restored_info(self, state: list[Any] | None) -> VectorInfo | None:
        return None if state is None else VectorInfo(list(state), self.envs)

    def _note_state(self, note: Note) -> dict[str, Any]:
        finals = note.finals and (note.finals.envs, self._info_state(note.finals.info))
        return {"info": self._info_state(note.info), "finals": finals}

    def _restored_note(self, state: Mapping[str, Any]) -> Note:
        finals = state["finals"] and Finals(state["finals"][0], Steps((), {}), self._restored_info(state["finals"][1]))
        return Note(self._restored_info(state["info"]), finals)

    def _new_store(self, name: Any, layout: Layout) -> ArrayStore:
        return ArrayStore.zeros(layout, len(self.times) * self.envs)

    def _drop_before(self, first: int) -> None:
        """The rows that stay do not overlap their new place, so the move can be repeated."""
        dropped, kept = first - self.origin, self.row + 1 - first
        leaves = {name: store.view(self.places(first, kept)) for name, store in self.fields.stores.items()}
        forget = assigning(
            self,
            origin=first,
            times=np.roll(self.times, -dropped),
            _notes=self._notes[dropped:] + [None] * dropped,
            _reset_infos={row: infos for row, infos in self._reset_infos.items() if row >= first},
        )
        commit(lambda: self.fields.put(slice(kept * self.envs), leaves), forget)
