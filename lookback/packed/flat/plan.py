"""`Plan`: what some tables are taken for. A first pass settles that, and a second gives their episodes in blocks."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from lookback.arguments import shown, warn
from lookback.episodes.episode import ID_BYTES
from lookback.errors import CorruptFileError
from lookback.items.dtypes import DType
from lookback.items.layout import Layout
from lookback.items.structure import Path
from lookback.items.values import Array
from lookback.memory import check_memory
from lookback.packed.contents import Contents, concatenated, contents_of
from lookback.packed.flat import cells, doubts, others
from lookback.packed.flat.arguments import Arguments
from lookback.packed.flat.boundaries import Boundaries, boundaries_in
from lookback.packed.flat.columns import Column, Single, Sliced, Table
from lookback.packed.flat.implied import with_implied
from lookback.packed.flat.marks import wrong_size
from lookback.packed.flat.names import FLAG_NAMES, Meanings, meanings_in, plain_name
from lookback.packed.flat.readers import Reader, reader_of
from lookback.packed.flat.rows import FieldRows, TableRows
from lookback.packed.flat.values import CellError
from lookback.packed.metadata import NEW_ID, SPACES, Metadata, custom_data_columns, new_ids, shared
from lookback.signals import raise_if_from_handler
from lookback.text import counted, printable

_OF_THE_STEP = ("discount", "logprob", "log_prob", "logp")  # In shifted rows, these go with the action and the reward.
_IDS = ("episode", "env")
_MOST_NAMED = 20


class _Scanned(NamedTuple):
    """What the first pass has found in one table.

    Attributes:
        labels: By name, a value for each episode.
        per_step: The names of its columns of flags and of labels that have a row per step.
    """

    found: Boundaries
    labels: dict[Any, list[Any]]
    per_step: list[Any]


class Plan:
    """How to read some tables as episodes. Whatever is ambiguous is refused when the plan is made.

    Args:
        tables: Gives the tables, each open until the next comes. It is called twice.
        seed: What the episodes' ids follow from. Without it they are random.
        unused: The names of whatever else the source has.

    Attributes:
        count: How many episodes there are.
        notes: What each column was taken for.
    """

    def __init__(
        self,
        tables: Callable[[], Iterable[Table]],
        given: Arguments,
        seed: str | None = None,
        unused: Iterable[str] = (),
    ) -> None:
        self._tables, self._given, self._seed = tables, given, seed
        self._scanned: list[_Scanned | None] = []
        self._fits: dict[Path, others.Fit] = {}
        self._varying: set[Any] = set()  # The columns of labels that change within an episode.
        self._obs_dtypes: dict[Path, DType] = {}
        self._first: tuple[str, Meanings, dict[str, Layout]] | None = None
        self._nbytes = 0
        for table in tables():
            with _within(table):
                self._scanned.append(self._scan(table))
        found = [own.found for own in self._scanned if own is not None]
        self.count = sum(int(np.count_nonzero(own.chunks.lengths)) for own in found)
        self._refuse_what_would_mislead(found)
        has_inner_flags = given.extras is None and any(own.has_inner_flags for own in found)
        self._also_extras, not_in_all = self._sorted_per_step(has_inner_flags)
        self._kinds = {
            path: next((kind for kind in others.KINDS if kind in fit.kinds), None) for path, fit in self._fits.items()
        }
        left_out = [str(others.name_at(path)) for path, kind in self._kinds.items() if kind is None]
        if (left_out := [*left_out, *not_in_all, *unused]) and given.extras is None:
            more = f", and {len(left_out) - _MOST_NAMED:,} more" if left_out[_MOST_NAMED:] else ""
            warn(
                f"left out {left_out[:_MOST_NAMED]}{more}: a column is kept if it has numbers, text or images of one "
                "shape, for each step, each observation or each episode"
            )
        self.notes = self._notes()

    def contents(self) -> Contents:
        """All episodes, in memory."""
        check_memory(self._nbytes, f"reading {counted(self.count, 'episode')} into memory")
        parts = [own.in_memory() for own in self._blocks(is_whole=True)]
        return concatenated(parts) if parts else contents_of([])

    def blocks(self) -> Iterator[Contents]:
        """The episodes, a few megabytes at a time. A long one comes as chunks, which a dataset joins again."""
        return self._blocks(is_whole=False)

    # The first pass.

    def _scan(self, table: Table) -> _Scanned | None:
        meanings, readers = self._opened(table)
        if not readers["action"].size:
            return None
        self._check_like_first(table, meanings, readers)
        size, columns = readers["action"].size, meanings.columns
        discount = next(
            (name for name in meanings.others if plain_name(name) == "discount" and columns[name].size == size), None
        )
        may_be_shifted = discount is not None or plain_name(meanings.sources.get("first")) == "is_first"
        discounts = (
            reader_of(columns[discount], str(discount)) if discount is not None and self._given.shifted else None
        )
        found = boundaries_in(readers, table.is_episode, discounts, may_be_shifted, self._given)
        doubts.refuse_rows_of_many_steps(readers, meanings)
        doubts.refuse_mixed_episodes(meanings, found.firsts, size)
        for path, dtype in zip(readers["obs"].layout.paths, found.obs_dtypes, strict=True):
            self._obs_dtypes[path] = np.promote_types(self._obs_dtypes.get(path, dtype), dtype)
        self._nbytes += (
            readers["obs"].size * readers["obs"].layout.item_bytes + size * readers["action"].layout.item_bytes
        )
        labels: dict[Any, list[Any]] = {}
        fits: dict[Path, others.Fit] = {}
        per_step = [readers[ours].name for ours in FLAG_NAMES if ours in readers and readers[ours].size == size]
        for name in dict.fromkeys([*meanings.others, *(self._given.extras or ())]):
            label = others.label_named(name)
            if label is not None and name in columns and columns[name].size == size:
                values, is_varying = others.values_at_firsts(reader_of(columns[name], name, None, "name"), found.firsts)
                labels[label] = cells.labels_in_text(values) if table.is_all_text else values
                per_step.append(name)
                if is_varying:
                    self._varying.add(name)
            else:
                fits |= self._fits_of(name, meanings, readers, found)
        is_first = not any(self._scanned)
        for path in {**self._fits, **fits}:
            own = fits.get(path, others.ABSENT)
            self._fits[path] = own if is_first else self._fits.get(path, others.ABSENT).beside(own)
        return _Scanned(found, labels, per_step)

    def _fits_of(
        self, name: Any, meanings: Meanings, readers: dict[str, Reader], found: Boundaries
    ) -> dict[Path, others.Fit]:
        extras, sizes = self._given.extras, (readers["action"].size, readers["obs"].size)
        if name not in meanings.columns:
            raise ValueError(
                printable(f"extras: expected names of columns, which are {list(meanings.columns)}; found {name!r}")
            )
        if extras is not None and name in extras:
            reader = reader_of(meanings.columns[name], str(name), None, "extra")
            if reader.size not in sizes:
                raise wrong_size(reader, sizes[0])
            return {
                (name,): others.Fit(
                    frozenset(kind for kind, own in zip(others.KINDS, sizes, strict=False) if own == reader.size)
                )
            }
        leaves = others.leaves_in(meanings.columns[name], (name,))
        fits = {
            path: others.fit_of(column, path, *sizes, found)
            for path, column in leaves
            if extras is None or column.size not in sizes
        }
        return {path: fit for path, fit in fits.items() if fit is not None}

    def _opened(self, table: Table) -> tuple[Meanings, dict[str, Reader]]:
        meanings, readers = with_implied(meanings_in(table, self._given.names, self._given.extras or ())), {}
        for ours, column in meanings.known.items():
            if isinstance(column, Single) and ours in FLAG_NAMES:  # One flag for the table's one episode.
                column = Sliced([column.value()], 1)
            space = table.spaces.get(ours.removeprefix("next_"))
            readers[ours] = reader_of(column, meanings.sources[ours], space, "name" if ours in _IDS else "field")
        reward = readers.get("reward")
        if reward is not None and reward.size and not reward.layout.is_array:
            raise TypeError(
                printable(f"{reward.name}: expected numbers, found values such as {shown(reward.leaves(0, 1)[0][0])}")
            )
        return meanings, readers

    def _check_like_first(self, table: Table, meanings: Meanings, readers: dict[str, Reader]) -> None:
        layouts: dict[str, Layout] = {
            name: readers[name].layout for name in ("obs", "action", "reward") if name in readers
        }
        if self._first is None:
            self._first = table.name, meanings._replace(known={}, columns={}), layouts
        name, _, first = self._first
        if layouts.keys() != first.keys():
            raise ValueError(
                printable(f"expected rewards here and in {name}, or in neither; see names={{'reward': ...}}")
            )
        for key, layout in layouts.items():
            first[key].aligned(layout, layout.allocate(0), f"{key}, unlike in {name}")

    def _refuse_what_would_mislead(self, found: list[Boundaries]) -> None:
        given = self._given
        if given.shifted is None and found and all(own.begins_with_zeros for own in found):
            raise ValueError(
                "each episode begins with a zero action and reward, as when a row has those that led to its "
                "observation; pass shifted=True if that is so, as for Dreamer and DrQ, or else shifted=False"
            )
        if given.last == "auto" and 0 < sum(own.rewarded for own in found) == sum(
            own.rewarded_unknown for own in found
        ):
            raise ValueError(
                "all rewards lie on the last rows of episodes that have no flag of termination and no last "
                "observation, so a learner that bootstraps would never see one; pass last='terminal' if episodes end "
                "there for good, last='unknown' to keep them as they are, or last='repeat' to repeat the observation"
            )
        stepless = [own.firsts[own.chunks.lengths == 0] for own in found]
        if given.last == "drop" and (count := sum(map(len, stepless))):
            row = next(rows[0] for rows in stepless if len(rows))
            warn(
                f"dropped {counted(count, 'episode')} of one row, from row {row}: with last='drop', that is an "
                "observation and no step"
            )

    def _sorted_per_step(self, has_inner_flags: bool) -> tuple[list[Any], list[Any]]:
        """The columns of flags and labels that are also kept as extras, and those that would be if all tables had them.

        Flags are kept if some of them end no episode, and a label is if it changes within one.
        """
        tables = [own.per_step for own in self._scanned if own is not None]
        names = dict.fromkeys(name for own in tables for name in own)
        wanted = [name for name in names if (name in self._varying if others.label_named(name) else has_inner_flags)]
        kept = [name for name in wanted if all(name in own for own in tables)]
        return kept, [name for name in wanted if name not in kept]

    def _notes(self) -> list[str]:
        if self._first is None:
            return []
        sources = self._first[1].sources
        extras = [path[0] for path, kind in self._kinds.items() if kind in ("step", "observation")]
        extras += self._also_extras
        labels = [name for own in self._scanned if own is not None for name in own.labels]
        labels += [others.name_at(path) for path, kind in self._kinds.items() if kind == "episode"]
        notes = ["columns: " + ", ".join(f"{ours}={theirs}" for ours, theirs in sources.items())]
        notes += [
            f"{kind}: {', '.join(map(str, dict.fromkeys(own)))}"
            for kind, own in (("extras", extras), ("labels", labels))
            if own
        ]
        if unknown := sum(int(own.found.chunks.last_obs_unknown.sum()) for own in self._scanned if own is not None):
            notes.append(f"the last observation of {counted(unknown, 'episode')} is unknown")
        return notes

    # The second pass.

    def _blocks(self, is_whole: bool) -> Iterator[Contents]:
        done = 0
        for table, scanned in zip(self._tables(), self._scanned, strict=True):
            if scanned is not None:
                with _within(table):
                    columns, readers, fields = self._fields_of(table, scanned.found)
                    rows = TableRows(readers, fields, scanned.found, self._obs_dtypes)
                    metadata = self._labels_of(table, scanned, columns, done)
                    for steps, episodes in rows.blocks(is_whole):
                        yield Contents(steps, metadata.chosen(episodes))
                done += metadata.count

    def _fields_of(
        self, table: Table, found: Boundaries
    ) -> tuple[dict[Any, Column], dict[str, Reader], dict[Any, FieldRows]]:
        """The table's columns, its known readers, and the fields that come from it beside the observations."""
        (meanings, readers), shift = self._opened(table), int(bool(self._given.shifted))
        fields = {
            name: FieldRows(readers[name], found.firsts + shift) for name in ("action", "reward") if name in readers
        }
        kept = [path for path, kind in self._kinds.items() if kind in ("step", "observation")]
        for name in dict.fromkeys([*(path[0] for path in kept), *sorted(self._varying & {*self._also_extras})]):
            own = [path for path in kept if path[0] == name] or [(name,)]
            # Within one group, some columns may have a row per step and others one per observation.
            for kind in dict.fromkeys(self._kinds.get(path, "step") for path in own):
                reader = others.extra_reader(
                    meanings.columns[name], (name,), [p for p in own if self._kinds.get(p, "step") == kind]
                )
                firsts = (
                    found.obs_firsts
                    if kind == "observation"
                    else found.firsts + shift * (plain_name(name) in _OF_THE_STEP)
                )
                fields[others.extra_name(name, fields)] = FieldRows(reader, firsts)
        for ours in FLAG_NAMES:
            if ours in readers and readers[ours].name in self._also_extras:
                fields[others.extra_name(readers[ours].name, fields)] = FieldRows(readers[ours], found.firsts + shift)
        return meanings.columns, readers, fields

    def _labels_of(self, table: Table, scanned: _Scanned, columns: dict[Any, Column], done: int) -> Metadata:
        count, values = len(scanned.found.firsts), dict(scanned.labels)
        tops = {path[0] for path, kind in self._kinds.items() if kind == "episode"}
        for path, column in (
            leaf for name in columns if name in tops for leaf in others.leaves_in(columns[name], (name,))
        ):
            if self._kinds.get(path) == "episode":
                name = others.name_at(path)
                values[others.label_named(name) or name] = others.values_by_episode(column, path, scanned.found)
        own = {"id": self._ids(done, count)}
        spaces = zip(SPACES, ("obs", "action"), strict=True)
        own |= {name: shared(table.spaces[key], count) for name, key in spaces if table.spaces.get(key) is not None}
        by_episode = [
            {name: column[at] for name, column in values.items() if column[at] is not None}
            for at in range(count if values else 0)
        ]
        return Metadata(count, own | (custom_data_columns(by_episode) if values else {}))

    def _ids(self, first: int, count: int) -> Array:
        if self._seed is None:
            return new_ids(count)
        hashes = (
            hashlib.blake2b(os.fsencode(f"{self._seed} {at}"), digest_size=ID_BYTES)
            for at in range(first, first + count)
        )
        return np.array([own.hexdigest() for own in hashes], NEW_ID)


@contextmanager
def _within(table: Table) -> Iterator[None]:
    """Within it, an error names the table, and the line that a wrong value is on."""
    try:
        yield
    except CorruptFileError:
        raise
    except (TypeError, ValueError) as error:
        raise_if_from_handler(error)
        message = str(error)
        if isinstance(error, CellError) and table.line_of is not None:
            message = error.at(f"row {error.row} (line {table.line_of(error.row)})")
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{printable(table.name)}: {message}" if table.name else message) from error.__cause__
