"""`Rollout`: the arrays in which a collector keeps the recent calls of its envs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from lookback.arguments import integer, integer_array
from lookback.commits import commit
from lookback.items.layout import Layout
from lookback.items.steps import Leaves, Steps
from lookback.items.values import Array
from lookback.packed.state import restored_store, state_of_store
from lookback.packed.steps import ranges
from lookback.storage.arrays import ArrayStore, row_writer
from lookback.storage.fields import FieldStores
from lookback.storage.store import Rows

_FIRST_CALLS = 68  # Doubled, it holds a rollout of 128 or 256 steps and some lookback.
_FIRST_BYTES = 1 << 22
_MANY_CALLS = 256  # Beyond these, the other envs' rows no longer wait for one env's long episode.


class Links(NamedTuple):
    """Which rows belong to which env, in a rollout whose envs do not take turns.

    Attributes:
        envs: The env of each row.
        previous: For each row, that of its env's call before it.
        newest: Each env's newest row.
        calls: The number of each env's newest call.
    """

    envs: Array
    previous: Array
    newest: Array
    calls: Array

    @staticmethod
    def of(envs: Array, calls: Array, capacity: int) -> Links:
        """The links of rows with these envs, each of which has at least one."""
        order = np.argsort(envs, kind="stable")
        all_envs, previous = np.zeros((2, capacity), np.int64)
        all_envs[: len(envs)] = envs
        previous[order[1:]] = order[:-1]  # What an env's oldest row names is never read.
        return Links(all_envs, previous, order[np.bincount(envs).cumsum() - 1], calls)


class RowIndex(NamedTuple):
    """Finds the row of any env's call. Call c of an env has the position `bases[env] + c * stride`.

    Attributes:
        order: The row at each position; None if positions are rows.
    """

    bases: Array
    stride: int
    order: Array | None

    def positions(self, envs: Array, calls: Array) -> Array:
        return self.bases[envs] + calls * self.stride  # type: ignore[no-any-return]

    def rows(self, positions: Array) -> Array:
        return positions if self.order is None else self.order[positions]

    def stretches(self, starts: Array, counts: Array) -> list[Rows]:
        """For each start, the rows of so many calls in a row."""
        stops, stride = starts + (counts - 1) * self.stride + 1, self.stride
        slices = [slice(start, max(stop, 0), stride) for start, stop in zip(starts.data, stops.data, strict=True)]
        return [*slices] if self.order is None else [self.order[own] for own in slices]


class Rollout:
    """The recent calls of some envs, with a row for each call of each env.

    A row holds what its env was given, and what it returned: the action, the extras, the reward, the flags, and the
    observation that followed. A step therefore costs one write per leaf, however many envs there are. Each env's calls
    are numbered from 0, its first reset. A later reset puts its observation in place of the newest. Not every row is a
    step, since an env may spend a call on an autoreset, so an episode is found from its end, by its length.

    While every call moves all envs, their rows simply take turns. From the first call that does not, `links` says whose
    each row is.

    Attributes:
        fields: A store for each field. Rows from `end` on are spare, and the next call is staged there.
        size: How many rows the collector has accounted for.
        end: That many, and the rows of the collector's pending calls.
        times: When each row was written.
        info_ids: Each row's entry in the collector's `InfoLog`.
        first_call: While there are no links, the number of the call in the first rows.
        full_at: The `end` beyond which `make_room` is due.
    """

    def __init__(self, num_envs: int | None) -> None:
        self.num_envs = num_envs or 1
        self.has_env_axis = num_envs is not None
        self.all_envs = np.arange(self.num_envs)
        self.fields = FieldStores({})
        self.size = self.end = self.num_envs
        self.times: Array = np.zeros(0)
        self.info_ids: Array = np.zeros(0, np.int64)
        self.first_call = 0
        self.links: Links | None = None
        self.full_at = 0
        self._recent = np.zeros((self.num_envs, 0), np.int64)  # The rows of the last window, counted from `size`.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not self.times.flags.writeable:  # Ray, for one, unpickles arrays as views of its own memory.
            self._move(np.arange(self.end), len(self.times))

    # Where rows are.

    def newest_calls(self, envs: Array) -> Array:
        """The number of each of these envs' newest call."""
        if self.links is None:
            return np.full(len(envs), self.first_call + self.size // self.num_envs - 1)
        return self.links.calls[envs]

    def newest_rows(self, envs: Array) -> Array:
        return envs + (self.size - self.num_envs) if self.links is None else self.links.newest[envs]

    def recent_rows(self, k: int, longest: int) -> Array:
        """For each env, its last `k` rows, oldest first. Only the last `longest` of them need be right."""
        if self.links is None:
            if self._recent.shape[1] != k:
                self._recent = np.arange(-k * self.num_envs, 0).reshape(k, -1).T.copy()
            return self._recent + self.size
        rows = np.zeros((self.num_envs, k), np.int64)
        rows[:, -1] = self.links.newest
        for back in range(1, min(k, longest)):
            rows[:, -1 - back] = self.links.previous[rows[:, -back]]
        return rows

    def index(self) -> RowIndex:
        links = self.links
        if links is None:
            return RowIndex(self.all_envs - self.first_call * self.num_envs, self.num_envs, None)
        envs = links.envs[: self.size]
        return RowIndex(np.bincount(envs).cumsum() - 1 - links.calls, 1, np.argsort(envs, kind="stable"))

    def observations_before(self, fields: FieldStores, start: int, stop: int) -> list[Array]:
        """The observations that the calls in these rows started from."""
        if self.links is None:
            return fields.stores["obs"].view(slice(start - self.num_envs, stop - self.num_envs))
        return fields.stores["obs"].take(self.links.previous[start:stop])

    # Staging. Nobody reads the spare rows, so none of this changes anything.

    def fitted(self, fields: FieldStores, steps: Steps) -> tuple[FieldStores, Leaves]:
        """The fields as these steps need them, and the steps' leaves for those."""
        return (fields, steps.leaves) if fields.fits(steps) else fields.fitted(steps, self._new_store)

    def staged(self, fields: FieldStores, steps: Steps, rows: int) -> FieldStores:
        """The fields with so many steps in the spare rows."""
        fields, leaves = self.fitted(fields, steps)
        fields.put(slice(self.end, self.end + rows), leaves)
        return fields

    def writer(self, names: list[str], extras: list[Any]) -> Callable[..., bool | None]:
        """`write(where, rows, *values, dict of extras)`: a fast `staged`, for values that are just as stored."""
        stores: Any = self.fields.stores
        return row_writer([stores[name] for name in names], {name: stores[name] for name in extras}, self.has_env_axis)

    def stage_links(self, envs: Array, calls: int) -> None:
        """Say whose the spare rows are, if so many calls of these envs come next."""
        if self.links is not None:
            start, stop = self.size, self.size + calls * len(envs)
            self.links.envs[start:stop].reshape(calls, -1)[:] = envs
            self.links.previous[start : start + len(envs)] = self.links.newest[envs]
            self.links.previous[start + len(envs) : stop] = np.arange(start, stop - len(envs))

    # Changes that keep every row that is needed, and so show nowhere.

    def begin(self, obs: Layout) -> None:
        """Make the first arrays, for observations in this layout."""
        calls = min(max(_FIRST_BYTES // max(obs.item_bytes * self.num_envs, 1), 5), _FIRST_CALLS)
        self.times, self.info_ids = np.zeros(calls * self.num_envs), np.zeros(calls * self.num_envs, np.int64)

    def link(self) -> None:
        """Get ready for calls that move only some envs."""
        if self.links is None:
            self.links = Links.of(
                np.resize(self.all_envs, self.size), self.newest_calls(self.all_envs), len(self.times)
            )

    def make_room(self, rows: int, since: Array) -> bool:
        """See to it that there are so many spare rows, and say whether old ones were dropped for it.

        Args:
            since: For each env, the number of its oldest call that is still needed.
        """
        size, capacity = self.size, len(self.times)
        if self.links is None:
            dropped = (int(since.min()) - self.first_call) * self.num_envs
            if dropped > capacity // 3 and dropped >= size - dropped:  # Dropping rows moves the others.
                self._drop_first(dropped)
            elif size + rows > capacity and self._is_mostly_unneeded(since):
                self.link()
        if self.size + rows > capacity:
            kept = np.arange(self.size) if self.links is None else self._rows_since(since)
            self._move(kept, max(2 * (capacity if self.links is None else len(kept) + rows), len(kept) + rows))
        self.full_at = len(self.times)
        return self.size < size

    def state(self, since: Array) -> tuple[dict[str, Any], Array]:
        """The rows that are needed as plain data, and their info ids."""
        if self.links is None:
            rows = np.arange(max(int(since.min()) - self.first_call, 0) * self.num_envs, self.size)
        else:
            rows = self._rows_since(since)
        rows = rows if self.fields.stores else rows[:0]
        state = {
            "fields": {name: state_of_store(ArrayStore.taken(own, rows)) for name, own in self.fields.stores.items()},
            "times": self.times[rows],
            "envs": None if self.links is None else self.links.envs[rows],
            "calls": self.newest_calls(self.all_envs),
        }
        return state, self.info_ids[rows]

    def restore(self, state: Mapping[str, Any], info_ids: Array) -> None:
        """Fill a new rollout with what `state` gave."""
        if not state["fields"]:
            return
        self.size = self.end = size = len(state["times"])
        stores = {name: restored_store(own, size, str(name)) for name, own in state["fields"].items()}
        self.fields, self.times, self.info_ids = FieldStores(stores), np.asarray(state["times"], float), info_ids
        calls = np.array(integer_array(state["calls"], "calls")).reshape(self.num_envs)
        if state["envs"] is None:
            self.first_call = integer(calls[0] + 1 - size // self.num_envs, "the first call")
        else:
            self.links = Links.of(integer_array(state["envs"], "envs").reshape(size), calls, size)
        self._move(np.arange(size), 2 * size + 4 * self.num_envs)

    def _new_store(self, name: Any, layout: Layout) -> ArrayStore:
        return ArrayStore.zeros(layout, len(self.times))

    def _is_mostly_unneeded(self, since: Array) -> bool:
        needed = np.minimum(self.newest_calls(self.all_envs) - since + 1, self.size // self.num_envs)
        return self.size > _MANY_CALLS * self.num_envs and 4 * int(needed.sum()) <= self.size

    def _rows_since(self, since: Array) -> Array:
        """In a rollout with links, the rows of each env's calls from that one on."""
        index, calls = self.index(), self.newest_calls(self.all_envs)
        stops = index.positions(self.all_envs, calls) + 1
        counts = np.minimum(calls - since + 1, np.diff(stops, prepend=0))
        return np.sort(index.rows(ranges(stops - counts, counts)))

    def _move(self, rows: Array, capacity: int) -> None:
        """Keep only these rows, in new arrays."""
        count = len(rows)
        stores: dict[Any, Any] = {
            name: ArrayStore(own.layout, own.view(slice(count)) if count == self.end else own.take(rows), count)
            for name, own in self.fields.stores.items()
        }
        fields = FieldStores({name: store.grown(capacity) for name, store in stores.items()})
        times, info_ids = np.zeros(capacity), np.zeros(capacity, np.int64)
        times[:count], info_ids[:count] = self.times[rows], self.info_ids[rows]
        links = self.links and Links.of(self.links.envs[rows], self.links.calls.copy(), capacity)
        size = count - (self.end - self.size)

        def write() -> None:
            self.fields, self.times, self.info_ids, self.links = fields, times, info_ids, links
            self.size, self.end = size, count

        commit(write)

    def _drop_first(self, dropped: int) -> None:
        """Move the later rows to the front. They do not overlap their new place, so the write can be repeated."""
        kept, first_call = slice(dropped, self.size), self.first_call + dropped // self.num_envs
        leaves = {name: store.view(kept) for name, store in self.fields.stores.items()}
        size = self.size - dropped

        def write() -> None:
            self.fields.put(slice(size), leaves)
            self.times[:size], self.info_ids[:size] = self.times[kept], self.info_ids[kept]
            self.size = self.end = size
            self.first_call = first_call

        commit(write)
