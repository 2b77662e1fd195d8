"""The newest steps, each linked to the steps before and after it in its episode.

The step with id i lies in row i mod capacity, its slot. Observations have further rows, the last-observation rows:
each holds the last observation of one segment of linked steps. So any step's next observation is in the row that `next`
names.
"""

from __future__ import annotations

import weakref
from array import array
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np
from numpy.random import Generator

from lookback.batches.draws import uniform
from lookback.batches.source import END, LOST, START
from lookback.items.layout import Layout
from lookback.items.ragged import RaggedSpec
from lookback.items.steps import FLAGS, Leaves, Steps, check_extra_names, extra_names
from lookback.items.values import Array
from lookback.replay.episode_index import RingEpisodeIndex, earliest_linked
from lookback.replay.frozen import FrozenRows
from lookback.replay.priorities import Priorities
from lookback.storage.arrays import ArrayStore
from lookback.storage.compressed import CompressedStore
from lookback.storage.derived import FLAG
from lookback.storage.fields import FieldStores
from lookback.storage.joined import JoinedStore
from lookback.storage.store import Rows, Store
from lookback.text import printable

T = TypeVar("T")

BYTES_OF_LINKS = 32  # For each step.
NO_ROWS = (END, LOST, START)  # As indices, these reach the last entries of an array of links, and stay there.
_SMALL_ITEM = 1024  # Bytes.


class Ring:
    """A `Source` of steps. An `Append` is the way in.

    Attributes:
        count: The steps ever added, and so the next id.
        next: For each slot, the row of its next observation; for each last-observation row, END.
        prev: For each slot, that of the step before it, or START or LOST.
        t: For each slot, its step's time in its episode.
        episodes: For each slot, a number that the steps of its episode share: the id of the first that was added.
        unknown: For each slot, whether its step terminated at an unknown observation. None until one has.
        ragged: What `add_field` has declared of the fields that vary in length.
        compress: Whether large leaves of observations are to be kept compressed.
        heirs: For the newest steps of episodes that were resumed, the one writer that may go on from each.
        free: The last-observation rows that are not in use.
        saves: Weak references to the rows that saves in the background still need. While there are any, a write to a
            store must call `set_aside` first.
    """

    def __init__(self, capacity: int, alpha: float, last_rows: int | None = None) -> None:
        if last_rows is None:
            last_rows = min(capacity, 16 + capacity // 243)
        self.capacity = self.border = capacity
        self.count = 0
        self.ragged: dict[Any, RaggedSpec] = {}
        self.compress = False
        self.saves: list[weakref.ref[FrozenRows]] = []
        self.heirs: dict[int, object] = {}
        self._episode_index: RingEpisodeIndex | None = None
        self.next = np.zeros(capacity + last_rows + len(NO_ROWS), np.int64)
        self.next[capacity:] = END
        self.next[-len(NO_ROWS) :] = NO_ROWS
        self.prev = np.zeros(capacity + len(NO_ROWS), np.int64)
        self.prev[capacity:] = NO_ROWS
        self.t = np.zeros(capacity, np.int64)
        self.episodes = np.zeros(capacity, np.int64)
        self.unknown: ArrayStore | None = None
        self.free = array("q", range(capacity + last_rows - 1, capacity - 1, -1))
        self.priorities = Priorities(capacity, alpha) if alpha else None
        flags: dict[Any, Store] = {name: ArrayStore.zeros(FLAG, capacity) for name in FLAGS}
        self.fields = FieldStores(flags, declared=frozenset({*FLAGS, "reward"}))

    @property
    def size(self) -> int:
        return min(self.count, self.capacity)

    @property
    def oldest(self) -> int:
        """The least id that is stored."""
        return max(self.count - self.capacity, 0)

    @property
    def last_rows(self) -> int:
        """How many last-observation rows there are, in use or free."""
        return len(self.next) - self.capacity - len(NO_ROWS)

    @property
    def nbytes(self) -> int:
        arrays = [self.next, self.prev, self.t, self.episodes, *(self.priorities.levels if self.priorities else ())]
        parts: list[Any] = [self.fields, *arrays, self.unknown, self._episode_index]
        return sum(part.nbytes for part in parts if part is not None)

    def next_with(self, last_rows: int) -> Array:
        """A copy of `next` for that many last observations. Slots that were never used take no memory."""
        links = np.zeros(self.capacity + last_rows + len(NO_ROWS), np.int64)
        links[: self.size] = self.next[: self.size]
        links[self.capacity :] = END
        links[-len(NO_ROWS) :] = NO_ROWS
        return links

    def heads(self) -> Array:
        """For each slot, that of the oldest stored step of its segment."""
        return earliest_linked(self.prev[: self.size])

    # The fields.

    def set_aside(self, rows: Rows, names: Collection[Any]) -> None:
        """Let each running save keep these rows of these fields, which are about to be overwritten."""
        for reference in self.saves[:]:
            if (frozen := reference()) is not None:
                frozen.set_aside(rows, names)
            else:
                self.saves = [own for own in self.saves if own is not reference]

    def set_aside_steps(self, slots: Rows, last_rows: Array) -> None:
        self.set_aside(slots, self.stores)
        self.set_aside(last_rows, ("obs",))

    def put(self, name: Any, rows: Rows, leaves: Sequence[Array]) -> None:
        """Overwrite rows of one field."""
        self.set_aside(rows, (name,))
        self.stores[name].put(rows, leaves)

    def new_store(self, name: Any, layout: Layout) -> Store:
        """An empty store for a field."""
        rows = self.capacity
        if name == "obs":  # Last observations that outgrow the store go to a second one, which slows reads a little.
            rows += max(self.last_rows, self.capacity // 9 if layout.item_bytes <= _SMALL_ITEM else 0)
        if name == "reward":
            if not layout.is_array:
                raise TypeError(f"reward: expected a number or an array of numbers, found {layout}")
            layout = layout.with_dtypes([np.dtype(np.float32)])
        zeros = CompressedStore.zeros if name == "obs" and self.compress else ArrayStore.zeros
        return allocated(partial(zeros, layout.as_arrays, rows), self.capacity, rows * layout.item_bytes, str(name))

    def obs_with_rows(self, store: Store, rows: int) -> Store:
        """The store of observations with more last-observation rows. Its slots stay where they are."""
        if isinstance(store, CompressedStore):
            return CompressedStore(store.layout, self.obs_with_rows(store.inner, rows))
        return JoinedStore.split(store, self.capacity).grown(rows)

    def fitted(self, steps: Steps, later: Collection[Any] = ()) -> tuple[FieldStores, Leaves]:
        """The fields as these steps need them, and the steps' leaves for those. `later` names extras yet to come."""
        if self.ragged:
            steps = self.as_declared(steps)
        if self.fields.fits(steps):
            return self.fields, steps.leaves
        self._check_extras([*extra_names(steps.leaves), *later])
        return self.fields.fitted(steps, self.new_store)

    def as_declared(self, steps: Steps) -> Steps:
        """The steps with the items of each ragged field in its declared dtype."""
        schema, leaves = dict(steps.schema), dict(steps.leaves)
        for name in self.ragged.keys() & leaves.keys():
            if schema[name].paths == [()]:
                schema[name], leaves[name] = self.stores[name].layout, [self.ragged[name].leaf(leaves[name][0], name)]
        return Steps(tuple(schema.items()), leaves)

    def _check_extras(self, names: list[Any]) -> None:
        """The first step stored, and `add_field`, fix the extra fields."""
        check_extra_names(names)
        known = extra_names(self.fields.stores)
        for name in known:
            if name not in names:
                raise ValueError(f"the field {name!r} is missing: every step needs {known}, found {names}")
        for name in names:
            if name not in known and self.count:
                raise ValueError(f"the field {name!r} is unknown: steps have {known}; call add_field to add one")

    # What the reader asks.

    @property
    def stores(self) -> Mapping[Any, Store]:
        return self.fields.stores

    @property
    def stored(self) -> range:
        return range(self.oldest, self.count)

    @property
    def longest(self) -> int:
        return self.size

    def after(self, rows: Array) -> Array:
        return self.next[rows]

    def unknown_ends(self, terminated_too: bool) -> Store | None:
        return self.unknown if terminated_too else None  # Any other such step is not stored.

    def episode_index(self) -> RingEpisodeIndex:
        episode_index, self._episode_index = self._episode_index, None  # One that is interrupted is not used again.
        if episode_index is None or not episode_index.catch_up():
            del episode_index  # Its memory is free for the new one.
            # A cycle would keep gigabytes until the next collection.
            episode_index = RingEpisodeIndex(cast(Ring, weakref.proxy(self)))
            episode_index.catch_up()
        self._episode_index = episode_index
        return episode_index

    def rows_of(self, ids: Array) -> Array:
        return ids % self.capacity

    def ids_of(self, slots: Array) -> Array:
        if self.count <= self.capacity:
            return slots.copy()
        oldest = self.count - self.capacity
        ids = slots - oldest
        ids %= self.capacity
        ids += oldest
        return ids

    def fact(self, name: str, rows: Array) -> Array:
        if name == "step_id":
            return self.ids_of(rows)
        return (self.t if name == "t" else self.episodes).take(rows, mode="clip")

    def draw(self, generator: Generator, count: int) -> Array:
        if self.priorities is None:
            return uniform(generator, count, self.size)
        return np.minimum(self.priorities.draw(generator, count), self.size - 1)

    def masses_of(self, rows: Array) -> Array | None:
        return None if self.priorities is None else self.priorities.masses[rows]

    def around(self, rows: Array, offsets: Sequence[int]) -> Array:
        if len(offsets) == 1:
            return _hopped(self.prev if offsets[0] < 0 else self.next, rows, abs(offsets[0]))[:, None]
        back = bisect_left(offsets, 0)
        earlier = _walked(self.prev, rows, offsets[:back][::-1])
        return np.array(earlier[::-1] + _walked(self.next, rows, offsets[back:])).T.copy()

    def nearest(self, rows: Array, offset: int) -> Array:
        links = self.prev if offset < 0 else self.next
        for _ in range(abs(offset)):
            further = links[rows]
            is_step = (further >= 0) & (further < self.capacity)
            if not is_step.any():
                break
            rows = np.where(is_step, further, rows)
        return rows


def allocated(make: Callable[[], T], capacity: int, nbytes: int, name: str) -> T:
    """What `make` gives, or an error that says how to do with less."""
    try:
        return make()
    except (MemoryError, OverflowError, ValueError) as error:
        if type(error) is MemoryError:  # Not NumPy's refusal of one array.
            raise
        raise MemoryError(
            printable(f"a capacity of {capacity:,} steps needs {nbytes / 1e9:,.1f} GB for {name}, which cannot be ")
            + "allocated; lower it, store single frames and sample with stack=, or pass compress=True"
        ) from error


def _walked(links: Array, rows: Array, offsets: Sequence[int]) -> list[Array]:
    """The rows at each of these offsets, which lie ever further from 0 in the direction of the links."""
    found = []
    reached = 0
    for offset in offsets:
        hops = abs(offset - reached)
        if hops:
            rows = links[rows] if hops == 1 else _hopped(links, rows, hops)
        found.append(rows)
        reached = offset
    return found


def _hopped(links: Array, rows: Array, hops: int) -> Array:
    """The rows that lie that many links further."""
    if len(rows) * hops > 2 * len(links) * hops.bit_length():  # For the whole ring, doubling the links is cheaper.
        while hops:
            if hops & 1:
                rows = links[rows]
            links = links[links]
            hops >>= 1
    for hop in range(hops):
        rows = links[rows]
        if hop % 64 == 63 and (rows < 0).all():
            break
    return rows
