"""The calls of several envs, stored whole, so that a step costs one write per leaf however many envs there are.

Row r holds what call r gave to the envs and what they returned: the action, the extras, the reward and the observation
that those led to. A reset puts its observations in place of the newest. A row is not a step for every env, as some may
have spent the call on a reset, so each episode is found from its end, by its length.
"""

from __future__ import annotations

from time import time
from typing import Any

from lookback.commits import Write, assigning, commit
from lookback.episodes.fields import NO_INFO
from lookback.items.layout import Layout
from lookback.items.steps import Leaves, Steps
from lookback.items.values import Array
from lookback.recording.vector.infos import VectorInfo
from lookback.storage.arrays import ArrayStore
from lookback.storage.fields import FieldStores

_FIRST_ROWS = 64
_FIRST_BYTES = 1 << 22


class Tape:
    """Rows are numbered from the first reset. In the stores, a row takes a place for each env.

    Attributes:
        row: The newest row. The one after it is spare, and a step is staged there.
        origin: The oldest row that the stores still hold.
        times: When each row from `origin` on was written.
    """

    def __init__(self, envs: int) -> None:
        self.envs = envs
        self.fields = FieldStores({})
        self.row = 0
        self.origin = 0
        self.times: list[float] = []
        self._capacity = 0
        self._infos: dict[int, VectorInfo] = {}
        self._reset_infos: dict[int, list[tuple[Array, VectorInfo | None]]] = {}  # Newest first, with their masks.

    def places(self, row: int) -> slice:
        """Where a row lies in the stores."""
        start = (row - self.origin) * self.envs
        return slice(start, start + self.envs)

    def fitted(self, fields: FieldStores, steps: Steps) -> tuple[FieldStores, Leaves]:
        """The fields as these steps need them, and the steps' leaves for those."""
        return (fields, steps.leaves) if fields.fits(steps) else fields.fitted(steps, self._new_store)

    def staged(self, fields: FieldStores, steps: Steps) -> FieldStores:
        """The fields with these in the spare row. They become the tape's with `advance`."""
        fields, leaves = self.fitted(fields, steps)
        start = (self.row + 1 - self.origin) * self.envs
        fields.put(slice(start, start + self.envs), leaves)
        return fields

    def advance(self, row: int, staged: FieldStores, info: VectorInfo | None) -> None:
        """The write that makes the spare row, which is `row`, the newest."""
        self.fields = staged
        self.row = row
        self.times[row - self.origin :] = (time(),)
        if info is not None:
            self._infos[row] = info

    def prepare_restart(self, fields: FieldStores, obs: Steps, mask: Array, info: VectorInfo | None) -> Write:
        """Put the observations of a reset in place of the newest, for the envs in the mask."""
        if not self._capacity:
            row_bytes = max(obs.form[0][1].item_bytes * self.envs, 1)
            self._capacity = min(max(_FIRST_BYTES // row_bytes, 4), _FIRST_ROWS)
        fields, leaves = self.fitted(fields, obs)
        envs = mask.nonzero()[0]
        firsts = [leaf[envs] for leaf in leaves["obs"]]
        infos = [(mask, info), *([] if mask.all() else self._reset_infos.get(self.row, []))]

        def write() -> None:
            fields.stores["obs"].put(self.places(self.row).start + envs, firsts)
            self.advance(self.row, fields, None)
            self._reset_infos[self.row] = infos

        return write

    def make_room(self, first_needed: int) -> None:
        """See to it that there is a spare row. Those before `first_needed` may be dropped for it."""
        dropped = first_needed - self.origin
        if dropped > self._capacity // 3 and dropped > self.row - first_needed:  # Dropping rows moves the others.
            self._drop_before(first_needed)
        elif self.row + 1 - self.origin == self._capacity:
            stores = {name: store.grown(2 * store.size) for name, store in self.fields.stores.items()}
            commit(assigning(self, fields=FieldStores(stores), _capacity=2 * self._capacity))

    def has_infos(self) -> bool:
        return bool(self._infos) or any(info for infos in self._reset_infos.values() for _, info in infos)

    def infos_of(self, env: int, first: int, last: int, starts_episode: bool) -> list[Any]:
        """One env's stored infos, from the first row to the last."""
        infos = [self._infos[row].of(env) if row in self._infos else NO_INFO for row in range(first, last + 1)]
        if starts_episode:
            for mask, info in self._reset_infos.get(first, ()):
                if mask[env]:
                    infos[0] = NO_INFO if info is None else info.of(env)
                    break
        return infos

    def _new_store(self, name: Any, layout: Layout) -> ArrayStore:
        return ArrayStore.zeros(layout, self._capacity * self.envs)

    def _drop_before(self, first: int) -> None:
        """The rows that stay do not overlap their new place, so the move can be repeated."""
        kept = slice(self.places(first).start, self.places(self.row).stop)
        leaves = {name: store.view(kept) for name, store in self.fields.stores.items()}
        forget = assigning(
            self,
            origin=first,
            times=self.times[first - self.origin :],
            _infos={row: info for row, info in self._infos.items() if row >= first},
            _reset_infos={row: infos for row, infos in self._reset_infos.items() if row >= first},
        )
        commit(lambda: self.fields.put(slice(kept.stop - kept.start), leaves), forget)
