"""One pass over the columns that have a meaning. It notes what each row says about its episode, as bits of a byte."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lookback.items import dtypes
from lookback.items.labels import own_value
from lookback.items.values import Array, equal
from lookback.packed.flat.cells import is_blank
from lookback.packed.flat.names import FLAG_NAMES
from lookback.packed.flat.readers import Reader, blocks_of_rows
from lookback.packed.flat.values import CellError, missing, quoted
from lookback.packed.steps import union
from lookback.text import printable

TERMINATED, TRUNCATED = 1, 2
BOUND = 4  # An id, a group, a file or a list of bounds says that the episode ends here.
BREAK = 8  # Something else says so that leaves no doubt, such as a `next_obs` that does not lead on.
ONLY_OBS = 16  # The row is no step.
HAS_REWARD = 32  # Its reward is not zero.
HAS_ACTION = 64  # Its action is not zero.
UNKNOWN = 128  # Its `next_obs` only repeats its observation.
FLAGGED = TERMINATED | TRUNCATED

_YES, _NO = ("yes", "y", "t"), ("no", "n", "f")


class Marks:
    """The marks of a table's rows, from the readers of its known columns.

    Attributes:
        bits: A byte for each row.
        obs_dtypes: Those that hold the observations and the next ones.
    """

    def __init__(self, readers: Mapping[str, Reader], size: int) -> None:
        self.bits = np.zeros(size, np.uint8)
        self.obs_dtypes = list(readers["obs"].layout.dtypes)
        self._readers = readers
        self._t_rows = self._t_values = np.zeros(1, np.int64)  # The rows where `t` does not count on, and it there.

    def rows_with(self, bits: int) -> Array:
        return np.flatnonzero(self.bits & bits)

    def has(self, rows: Array, bits: int) -> Array:
        return (self.bits[rows] & bits).astype(bool)

    def t_at(self, rows: Array) -> Array:
        if "t" not in self._readers:
            return np.zeros_like(rows)
        before = self._t_rows.searchsorted(rows, "right") - 1
        return self._t_values[before] + rows - self._t_rows[before]

    def note_flags(self, ends: Array | None) -> None:
        """Note how episodes end. A column may have a flag for each row, or for each of the episodes with these ends."""
        names = [name for name in FLAG_NAMES if name in self._readers]
        for start, stop in _blocks(len(self.bits)) if names else ():
            flags = {name: self._flags_at(self._readers[name], start, stop, ends) for name in names}
            none = np.zeros(stop - start, bool)
            terminated, truncated = flags.get("terminated", none), flags.get("truncated", none)
            if "done" in flags:
                self._check_done_agrees(flags, start)
                terminated = flags["done"] & flags.get("terminated", ~truncated)
                truncated = flags["done"] & (truncated | ~terminated)
            self._set(start, terminated, TERMINATED)
            self._set(start, truncated, TRUNCATED)

    def note_column(self, name: str, bits: int, rows_later: int = 0, wanted: bool = True) -> None:
        """Set bits in the rows, or so many after them, where a column of flags is as wanted."""
        reader = self._readers.get(name)
        for start, stop in () if reader is None else _blocks(reader.size):
            rows = start + rows_later + np.flatnonzero(flags_in(self._readers[name], start, stop) == wanted)
            self.bits[rows[rows >= 0]] |= bits

    def note_not_zero(self, name: str, bits: int) -> None:
        reader = self._readers.get(name)
        for start, stop in () if reader is None else reader.blocks():
            for leaf in self._readers[name].leaves(start, stop):
                is_set = np.ones(leaf.shape, bool) if leaf.dtype.kind == "O" else leaf != 0
                self._set(start, np.asarray(is_set.reshape(len(leaf), -1).any(1)), bits)

    def note_ids(self) -> None:
        reader, seen = self._readers["episode"], set()
        for row, value in runs_of(reader):
            if is_blank(value):
                raise missing(reader.name, row)
            if (key := repr(value)) in seen:
                raise CellError(
                    f"{reader.name}: expected each episode's rows together, found {quoted(value)} again in {{row}}; "
                    "sort the rows by episode. If runs or envs reuse ids, name all that tell episodes apart, as in "
                    "names={'episode': ['seed', 'episode']}. If the column is no id, pass names={'episode': None}",
                    row,
                )
            seen.add(key)
            self.bits[row - 1] |= BOUND  # The first row marks the last, which ends an episode too.

    def note_times(self) -> None:
        """A `t` that restarts or skips ends an episode. Call this once bounds and flags are noted."""
        reader, before, rows, values = self._readers["t"], -2, [], []
        strides: set[int] = set()
        for start, stop in _blocks(reader.size):
            t = _times_in(reader, start, stop)
            steps = np.diff(t, prepend=before)
            rows.append(start + np.flatnonzero(steps != 1))
            values.append(t[steps != 1])
            is_within = ~self.has(np.arange(start, stop) - 1, BOUND | FLAGGED) & (np.arange(start, stop) > 0)
            strides.update(np.unique(steps[is_within & (steps > 0)])[:2].tolist())
            before = t[-1]
        # Loose transitions, which have `next_obs`, may come in any order.
        if strides and 1 not in strides and (len(strides) == 1 or "next_obs" not in self._readers):
            raise ValueError(
                printable(f"{reader.name}: expected each step's number within its episode, found numbers that rise by ")
                + f"{min(strides)} or more; if they mean something else, such as a time, pass names={{'t': None}}"
            )
        self._t_rows, self._t_values = np.concatenate(rows), np.concatenate(values)
        self.bits[self._t_rows - 1] |= BREAK

    def note_next_obs(self) -> None:
        """Note each row whose `next_obs` is not the next row's observation."""
        obs, later = self._readers["obs"], self._readers["next_obs"]
        for start, stop in obs.blocks():
            nexts = obs.layout.aligned(later.layout, later.leaves(start, stop), later.name)
            own = obs.leaves(start + 1, min(stop + 1, obs.size)) if start + 1 < obs.size else []
            for index, leaf in enumerate(nexts):
                if not dtypes.holds(self.obs_dtypes[index], leaf, exact=True):
                    self.obs_dtypes[index] = np.promote_types(self.obs_dtypes[index], leaf.dtype)
                if own:
                    self.bits[start + _differing_rows(leaf[: len(own[index])], own[index])] |= BREAK

    def _set(self, start: int, flags: Array, bits: int) -> None:
        self.bits[start : start + len(flags)][flags] |= bits

    def _flags_at(self, reader: Reader, start: int, stop: int, ends: Array | None) -> Array:
        if reader.size == len(self.bits):
            return flags_in(reader, start, stop)
        if ends is None or reader.size != len(ends):
            raise wrong_size(reader, len(self.bits))
        flags, (first, after) = np.zeros(stop - start, bool), ends.searchsorted([start, stop])
        if first < after:
            flags[ends[first:after] - start] = flags_in(reader, first, after)
        return flags

    def _check_done_agrees(self, flags: dict[str, Array], start: int) -> None:
        for ours in ("terminated", "truncated"):
            if ours in flags and len(at_odds := np.flatnonzero(flags[ours] & ~flags["done"])):
                raise CellError(
                    f"{self._readers[ours].name!r} says that an episode ends in {{row}}, and "
                    f"{self._readers['done'].name!r} that it does not; say which to leave out, with "
                    f"names={{{ours!r}: None}} or names={{'done': None}}",
                    start + int(at_odds[0]),
                )


def wrong_size(reader: Reader, size: int) -> ValueError:
    return ValueError(
        printable(f"expected a row per step in each column, found {size} actions and {reader.size} of {reader.name!r}")
    )


def runs_of(reader: Reader) -> Iterator[tuple[int, Any]]:
    """Each row in which a column's value differs from that of the row before, with that value."""
    for start, stop in reader.blocks():
        first = max(start - 1, 0)
        leaves = reader.leaves(first, stop)
        changes = [1 + _differing_rows(leaf[:-1], leaf[1:]) for leaf in leaves]
        first_run = np.array([0] if start == 0 else [], np.int64)
        for row in union(first_run, *changes).tolist():
            yield first + row, own_value(reader.layout.read(leaves, row))


def flags_in(reader: Reader, start: int, stop: int) -> Array:
    leaves = reader.leaves(start, stop)
    if reader.layout.paths == [()] and leaves[0].dtype.kind == "O" and leaves[0].ndim == 1:
        words = [str(cell).strip().lower() for cell in leaves[0]]
        if set(words) <= {*_YES, *_NO}:
            return np.isin(words, _YES)
    if reader.layout.is_vector and leaves[0].ndim == 2 and leaves[0].shape[1] > 1:
        raise ValueError(
            printable(f"{reader.name}: expected one flag in each row, found {leaves[0].shape[1]}. If the arrays have ")
            + "axes for time and for envs, as a vector env's rollout has, hand them to Collector.extend"
        )
    values = numbers_in(reader, leaves, "flags", start)
    flags = values.astype(bool, copy=False)
    if flags is not values and len(odd := np.flatnonzero(flags != values)):
        raise CellError(
            f"{reader.name}: expected flags, 0 or 1, found {values[odd[0]]} in {{row}}", start + int(odd[0])
        )
    return flags


def numbers_in(reader: Reader, leaves: list[Array], what: str, start: int) -> Array:
    """One number for each row. They may come with shape (N, 1)."""
    if reader.layout.paths == [()] and reader.layout.has_objects:
        raise CellError(f"{reader.name}: expected {what}, found {quoted(leaves[0][0])} in {{row}}", start)
    if not reader.layout.is_array or leaves[0].size != len(leaves[0]):
        raise ValueError(printable(f"{reader.name}: expected {what}, one in each row, found {reader.layout}"))
    return leaves[0].reshape(-1)


def _times_in(reader: Reader, start: int, stop: int) -> Array:
    t = numbers_in(reader, reader.leaves(start, stop), "whole numbers", start)
    is_right = t >= 0 if t.dtype.kind != "f" else (t >= 0) & (t == np.floor(t)) & np.isfinite(t)
    if not is_right.all():
        raise CellError(
            f"{reader.name}: expected each step's number within its episode, found {t[is_right.argmin()]} in {{row}}; "
            "if it means something else, pass names={'t': None}",
            start + int(is_right.argmin()),
        )
    return t.astype(np.int64, copy=False)


def _blocks(size: int) -> Iterator[tuple[int, int]]:
    """The bounds of the blocks of a column that has one number in each row."""
    return blocks_of_rows(size, 8)


def _differing_rows(first: Array, second: Array) -> Array:
    """The rows in which two leaves differ. NaN equals NaN."""
    if "O" in (first.dtype.kind, second.dtype.kind):
        return np.flatnonzero([a is not b and not equal(a, b) for a, b in zip(first, second, strict=True)])
    if first.dtype.kind == second.dtype.kind == "f" and first.dtype != second.dtype:  # One was saved less precisely.
        coarse = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
        with np.errstate(over="ignore"):
            first, second = first.astype(coarse, copy=False), second.astype(coarse, copy=False)
    places = np.flatnonzero(first != second)  # These are few, as a rule, so only they are looked at for NaNs.
    one, other = first.take(places), second.take(places)
    rows = places[(one == one) | (other == other)] // max(math.prod(first.shape[1:]), 1)
    return np.asarray(rows[np.diff(rows, prepend=-1) > 0])
