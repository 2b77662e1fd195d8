"""Transitions: a row per step, which may span several steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from lookback.arguments import integer, number
from lookback.batches.keys import as_rewards, data_keys, key_list, part_in, parted, store_named, values_at
from lookback.batches.offsets import OffsetRead, Shift
from lookback.batches.read import SMALL_BATCH, TRUE_SUCCESSOR, Read, both
from lookback.batches.source import Batch, Source
from lookback.batches.windows import blanks_in, padded, window
from lookback.items.paths import Part, is_path, starts_with_key
from lookback.items.steps import FLAGS, STEP_KEYS, extra_names, field_of
from lookback.items.structure import Path
from lookback.items.values import Array
from lookback.storage.derived import part_of, with_only
from lookback.storage.store import Store

_ORDERED: Batch = dict.fromkeys(STEP_KEYS)
_OBSERVATIONS = ("obs", "next_obs")
_HOP_BYTES = 9  # What a `Span` holds for each hop of a transition: a row and a flag.
_MANY_HOPS = 1 << 20  # Fewer hops than this in a batch take too little memory to be worth counting.
_PROBES = 256  # How many steps are followed to see how long transitions get.


class Span(NamedTuple):
    """The steps that each transition spans."""

    path: list[Array]  # For each hop, the row of its step. A transition that has stopped stays at its last step.
    reached: list[Array]  # For each hop after the first, which transitions reach it.
    after: Array  # The row of the observation that the last step leads to. Empty, unless the read `needs_next_obs`.


class Transitions(Read):
    """The read of transitions. Each takes m <= `n_step` steps, and stops at its episode's end or newest step.

    It also stops before a step whose next observation is unknown.

    reward   = r[t] + gamma * r[t + 1] + ... + gamma ** (m - 1) * r[t + m - 1]
    discount = gamma ** m, or 0 if step t + m - 1 terminated

    Attributes:
        needs_next_obs: Whether it looks at the observation that a step leads to, even if the batch does not have it.
    """

    def __init__(
        self,
        n_step: int = 1,
        gamma: float = 0.99,
        summed: Any = (),
        stack: int = 1,
        pad: str = "zeros",
        keys: Any = None,
        offsets: Any = None,
    ) -> None:
        super().__init__(stack, pad, keys)
        self.n_step = integer(n_step, "n_step", 1)
        self.gamma = number(gamma, "gamma")
        gives_next_obs = self.keys is None or any(starts_with_key(name, "next_obs") for name in self.keys)
        self.needs_next_obs = self.n_step > 1 or gives_next_obs
        self._discounts = np.array([self.gamma, 0], np.float32)  # Of one step, by whether it terminated.
        self.summed = summed if type(summed) is tuple else key_list(summed, "summed")
        self.offsets = None if offsets is None else OffsetRead(offsets, self.repeat)
        self.has_paths = any(map(is_path, (*self.names, *self.summed)))
        if self.offsets is not None:
            self._check_offsets_are_plain(self.offsets)
        elif self.stack == 1:
            self.takes_any_step = True
            self.is_local = self.n_step == 1

    @property
    def reach(self) -> int:
        """How many steps the read looks back."""
        return max(self.stack - 1, 0 if self.offsets is None else self.offsets.reach)

    @property
    def names(self) -> tuple[Any, ...]:
        return (*super().names, *(() if self.offsets is None else self.offsets.by_key))

    def check(self, source: Source, count: int) -> None:
        super().check(source, count)
        for name in self.summed:
            self._check_summed(source, name)
        if self.offsets is not None:
            self.offsets.check(source, count)
        if count * self.stack > SMALL_BATCH or self.offsets is not None:
            self._check_memory(source, count)

    def allowed(self, source: Source, rows: Array) -> Array | None:
        allowed = both(super().allowed(source, rows), self.has_successor(source, rows))
        return allowed if self.offsets is None else both(allowed, self.offsets.allowed(source, rows))

    def unknown_ends(self, source: Source) -> Store | None:
        return source.unknown_ends(False) if self.needs_next_obs else None

    def has_successor(self, source: Source, rows: Array) -> Array | None:
        """Which of these steps have the true next observation that the read may need; None if all have."""
        unknown = self.unknown_ends(source)
        return None if unknown is None else ~unknown.gather(rows)

    def why_not(self, source: Source | None = None) -> str:
        needs = [super().why_not()] if self.stack > 1 else []
        if self.offsets is not None and self.offsets.reach:
            needs.append(f"the {self.offsets.reach} steps before it that offsets= needs")
        if not needs or (source is not None and self.unknown_ends(source) is not None):
            needs.append(TRUE_SUCCESSOR)
        return " and ".join(needs)

    def batch(self, source: Source, rows: Array) -> Batch:
        if self.is_local and self.keys is None and not self.summed:
            return self._plain(source, rows)
        return self._batch(source, rows, self._span(source, rows))

    def quick_batch(self, source: Source, rows: Array) -> Callable[[], Batch] | None:
        if self.n_step > 1 or self.keys is not None or self.offsets is not None or self.summed:
            return None
        if self.unknown_ends(source) is not None:
            return None
        frames = source.around(rows, range(1 - self.stack, 2))
        return partial(self._plain, source, rows, frames) if blanks_in(frames) is None else None

    def data(self, source: Source, rows: Array) -> Batch:
        """The batch less `discount`."""
        return self._data(source, rows, self._span(source, rows))

    def _further_keys(self) -> tuple[str, ...]:
        return "next_obs", "id", "weight", "discount", "agent_index", *(() if self.offsets is None else ["valid"])

    def _items_per_row(self, source: Source) -> dict[Any, int]:
        counts = dict.fromkeys([*source.stores, "next_obs"] if self.keys is None else self.keys, 1)
        counts |= {name: self.stack for name in counts if part_in(source, name).key in _OBSERVATIONS}
        return counts if self.offsets is None else counts | {k: len(own) for k, own in self.offsets.by_key.items()}

    def _working_bytes(self, source: Source, count: int) -> int:
        hops = self._likely_hops(source, count)
        summed = [*self.summed, "reward"] if hops > 1 and (self.keys is None or "reward" in self.keys) else self.summed
        terms = [store.layout for name in summed if (store := store_named(source, name)) is not None]
        term_bytes = max(
            (own.item_bytes + 8 * sum(math.prod(leaf.shape) for leaf in own.leaves) for own in terms), default=0
        )
        per_hop = _HOP_BYTES + max(term_bytes, self._relabelling_bytes(source))  # Terms are summed as float64.
        return super()._working_bytes(source, count) + hops * per_hop

    def _relabelling_bytes(self, source: Source) -> int:
        """About how much memory hindsight takes for each hop of a row."""
        return 0

    def _likely_hops(self, source: Source, count: int) -> int:
        """How many steps the longest transition of a batch spans. `n_step` may be far longer than any episode."""
        if self.n_step == 1 or count * self.n_step < _MANY_HOPS or not source.stored:
            return 1
        ids = np.random.default_rng(0).integers(source.stored.start, source.stored.stop, min(count, _PROBES))
        return len(self._span(source, source.rows_of(ids)).path)

    def _check_summed(self, source: Source, name: Any) -> None:
        extras, part, store = extra_names(source.stores), part_in(source, name), store_named(source, name)
        if store is None or part.key not in extras or store.layout.has_objects:
            known = [key for key in extras if not source.stores[key].layout.has_objects]
            raise ValueError(f"summed: expected numeric extra fields, of which there are {known}; found {name!r}")
        for other in () if self.offsets is None or self.n_step == 1 else self.offsets.by_key:
            if part.overlaps(part_in(source, other)):
                raise ValueError(f"offsets: {other!r} cannot have offsets and n_step={self.n_step}; use one of the two")

    def _check_offsets_are_plain(self, offsets: OffsetRead) -> None:
        """Refuse offsets for a key that this read makes out of several steps. Offsets give stored values."""
        for name in offsets.by_key:
            if name == "next_obs":
                raise ValueError("offsets: expected stored fields, found 'next_obs'; it is 'obs' at the offset 1")
            if name == "obs" and self.stack > 1:
                raise ValueError(f"offsets: 'obs' cannot have offsets and stack={self.stack}; use one of the two")
            if self.n_step > 1 and name in ("reward", *FLAGS, *self.summed):
                raise ValueError(f"offsets: {name!r} cannot have offsets and n_step={self.n_step}; use one of the two")

    def _plain(self, source: Source, rows: Array, frames: Array | None = None) -> Batch:
        """The fast path of `batch`, for all fields of single steps; with their `frames`, for stacks."""
        stores, batch = source.stores, _ORDERED.copy()
        for name, store in stores.items():
            if name != "obs":
                batch[name] = store.gather(rows)
        batch["reward"] = as_rewards(batch["reward"])
        batch["discount"] = self._discounts.take(batch["terminated"])
        obs = stores["obs"]
        if frames is None:
            batch["obs"], batch["next_obs"] = obs.gather(rows), obs.gather(source.after(rows))
        else:
            batch["obs"], batch["next_obs"] = obs.gather_both(frames[:, :-1], frames[:, 1:])
        return batch

    def _batch(self, source: Source, rows: Array, span: Span) -> Batch:
        terminated = source.stores["terminated"].gather(span.path[-1])
        discount = self._discount(span, terminated)
        batch = self._data(source, rows, span, terminated)
        batch["discount"] = discount
        return batch

    def _data(self, source: Source, rows: Array, span: Span, terminated: Array | None = None) -> Batch:
        stores = source.stores
        batch = {**_ORDERED, **stores} if self.keys is None else dict.fromkeys(data_keys(source, self.keys))
        shifts = {} if self.offsets is None else self.offsets.shifts(source, rows)
        given = batch if self.keys is None else self.keys
        in_parts = parted(source, [*given, *shifts], self.summed) if self.has_paths else {}
        names = [name for name in batch if name not in shifts and name not in in_parts] if shifts or in_parts else batch
        for name in names:
            if name in _OBSERVATIONS:
                continue
            if name in FLAGS:
                is_known = name == "terminated" and terminated is not None
                batch[name] = terminated if is_known else stores[name].gather(span.path[-1])
            elif name in self.summed or (span.reached and name == "reward"):
                batch[name] = self._discounted(name, stores[name], span)
            else:
                batch[name] = values_at(source, name, rows)
        for name, shift in shifts.items():
            if shift.part.key not in in_parts:
                batch[name] = values_at(source, name, shift.rows, shift.blanks)
        for key, paths in in_parts.items():
            batch[key] = self._in_parts(source, rows, span, key, paths, shifts.values())
        if self.offsets is not None:
            batch["valid"] = {name: shift.valid for name, shift in shifts.items()}
        # Observations come last: copying frames empties the processor's caches, and slows whatever follows.
        if "obs" in names or "next_obs" in names:
            obs, next_obs = self._observed(source, rows, span)
            is_padded = self.stack > 1 and blanks_in(obs[:, 0]) is not None  # Else `next_obs` is not either.
            if self.stack > 1 and not is_padded and "obs" in names and "next_obs" in names:
                batch["obs"], batch["next_obs"] = stores["obs"].gather_both(obs, next_obs)
                return batch
            gather = partial(window, stores["obs"]) if is_padded else stores["obs"].gather
            if "obs" in names:
                batch["obs"] = gather(obs)
            if "next_obs" in names:
                batch["next_obs"] = gather(next_obs)
        return batch

    def _in_parts(
        self, source: Source, rows: Array, span: Span, key: Any, paths: tuple[Path, ...], shifts: Collection[Shift]
    ) -> Any:
        """The named parts of one key. It reads leaf by leaf, as each may have offsets of its own, or be summed."""
        store = source.stores[field_of(key)]
        summed = [part_in(source, name) for name in self.summed]
        if key in _OBSERVATIONS:
            rows = self._observed(source, rows, span)[key == "next_obs"]

        def leaf_at(path: Path) -> Any:
            leaf, own = Part(key, path), part_of(store, path)
            for shift in shifts:
                if shift.part.covers(leaf):
                    return padded(own, shift.rows, shift.blanks)
            return self._discounted(key, own, span) if any(part.covers(leaf) for part in summed) else window(own, rows)

        layout = with_only(store, paths).layout
        return layout.build(list(map(leaf_at, layout.paths)))

    def _span(self, source: Source, rows: Array) -> Span:
        if not self.needs_next_obs:
            return Span([rows], [], rows[:0])
        path = [rows]
        reached: list[Array] = []
        after = source.after(rows)
        for _ in range(self.n_step - 1):
            goes_on = after < source.border
            if (has_successor := self.has_successor(source, after)) is not None:
                goes_on &= has_successor
            if not np.count_nonzero(goes_on):
                break
            reached.append(goes_on)
            path.append(np.where(goes_on, after, path[-1]))
            after = source.after(path[-1])
        return Span(path, reached, after)

    def _discounted(self, name: Any, store: Store, span: Span) -> Any:
        leaves = store.take(np.array(span.path))
        if name == "reward":  # Replay stores them so, and all sources give the same sums.
            return self._sums(as_rewards(store.layout.build(leaves)), span)
        return store.layout.build([self._sums(leaf, span) for leaf in leaves])

    def _sums(self, by_hop: Array, span: Span) -> Array:
        """The discounted sum of values that have a row for each hop."""
        values = by_hop.astype(np.promote_types(by_hop.dtype, np.float64))
        if span.reached:
            values[1:][~np.array(span.reached)] = 0
        if not self.gamma:  # A factor of 0 leaves its term out, even if that is infinite.
            values = values[:1]
        factors = [self.gamma**hop for hop in range(len(values))]
        total = np.dot(factors, values.reshape(len(values), -1)).reshape(values.shape[1:])
        is_wide = by_hop.dtype.kind in "fc" and by_hop.itemsize > 4
        return np.asarray(total, by_hop.dtype if is_wide else np.float32)

    def _discount(self, span: Span, terminated: Array) -> Array:
        discount = self._discounts.take(terminated)
        if not span.reached:
            return discount
        for steps, is_reached in enumerate(span.reached, 2):
            discount[is_reached] = self.gamma**steps
        discount[terminated] = 0
        return discount

    def _observed(self, source: Source, rows: Array, span: Span) -> tuple[Array, Array]:
        """The rows of `obs` and of `next_obs`."""
        if self.stack == 1:
            return rows, span.after
        frames = later = self.frames(source, rows)
        if span.reached:
            later = self.frames(source, span.path[-1])
        return frames[:, :-1], later[:, 1:]


_remembered = lru_cache(maxsize=64)(Transitions)


def transitions_read(
    n_step: Any, gamma: Any, summed: Any, stack: Any, pad: Any, keys: Any, offsets: Any
) -> Transitions:
    """The read for these arguments. The usual ones are cached, for a training loop repeats them."""
    is_usual = type(n_step) is type(stack) is int and type(gamma) is float and type(pad) is str
    if is_usual and keys is offsets is None and type(summed) is tuple and not summed:
        return _remembered(n_step, gamma, (), stack, pad)
    return Transitions(n_step, gamma, summed, stack, pad, keys, offsets)
