"""The reads that `Episodes` and `Dataset` share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

import numpy as np

from lookback.arguments import check_row_order, integer, is_integer, shown
from lookback.batches.across import sequences_read
from lookback.batches.columns import Column
from lookback.batches.draws import generator_from, sampled
from lookback.batches.hindsight import Hindsight, sampling_read
from lookback.batches.ids import fetched, stored_ids
from lookback.batches.keys import layout_in, store_named
from lookback.batches.read import Read
from lookback.batches.source import Batch, Ids, Offsets, Pad, Seed
from lookback.batches.statistics import statistics_of
from lookback.batches.tables import Outline, returns_of, table_of
from lookback.batches.transitions import Transitions
from lookback.episodes.episode import status
from lookback.episodes.fields import check_can_drop, check_can_set
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.columns import FACTS, column_keys, completions, read_only
from lookback.items.descriptions import brief, cell, labels_text
from lookback.items.labels import LABELS
from lookback.items.paths import is_path
from lookback.items.steps import extra_names
from lookback.items.values import Array, numbers_in, object_array, own_objects
from lookback.packed.assignment import column_from
from lookback.packed.contents import Contents
from lookback.packed.label_columns import LabelColumns
from lookback.packed.rows import ReadOptions, StepRows
from lookback.packed.steps import PackedSteps
from lookback.packed.trims import Bounds
from lookback.storage.store import Store
from lookback.text import counted, printable, some_of
from lookback.views import Row, Table, shown_positions

if TYPE_CHECKING:
    from typing_extensions import Unpack

C = TypeVar("C", bound="EpisodeCollection")

_MOST_FIELDS_SHOWN = 8


class EpisodeCollection:
    """Episodes whose steps lie end to end. A step's id is its place among them all, from 0."""

    __slots__ = ()

    def _current(self) -> Contents:
        raise NotImplementedError

    def _as_it_is_now(self: C) -> C:
        """The same episodes, which no other thread changes between two calls."""
        return self

    def _selection(self: C, indices: Array) -> C:
        raise NotImplementedError

    def _trimmed(self: C, bounds: Bounds) -> C:
        raise NotImplementedError

    def _set_label(self, name: Any, column: Any) -> None:
        raise NotImplementedError

    def _set_columns(self, steps: PackedSteps, columns: dict[Any, Store]) -> None:
        """Set fields to stores that have a row for each row of these steps, which are this collection's."""
        raise NotImplementedError

    def _drop_extra(self, key: Any) -> None:
        raise NotImplementedError

    def _check_writable(self) -> None:
        """Refuse an edit of a collection that only reads."""

    @property
    def labels(self) -> LabelView:
        """For each entry of the episodes' `custom_data`, a read-only column with a row per episode."""
        return LabelView(self)

    @property
    def num_steps(self) -> int:
        """The steps of all episodes, without lookback."""
        return len(self._current().steps.stored)

    @property
    def lengths(self) -> Array:
        """The steps of each episode."""
        return self._current().steps.chunks.lengths.copy()

    @property
    def returns(self) -> Array:
        """The undiscounted sum of each episode's rewards."""
        steps = self._current().steps
        return returns_of(steps, steps.chunk_of, len(steps.stops))

    @property
    def terminated(self) -> Array:
        """Whether each episode terminated."""
        return self._current().steps.chunks.terminated.copy()

    @property
    def truncated(self) -> Array:
        """Whether each episode was truncated."""
        return self._current().steps.chunks.truncated.copy()

    @property
    def last_obs_unknown(self) -> Array:
        """Whether each episode's last observation was never seen, and only repeats the one before it."""
        return self._current().steps.chunks.last_obs_unknown.copy()

    @property
    def last_obs(self) -> Any:
        """The last observation of each episode: what a critic bootstraps from."""
        store = self._current().last_obs
        return store.gather(np.arange(store.size))

    def get(
        self,
        ids: Ids,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        summed: Iterable[str] = (),
        stack: int = 1,
        pad: Pad = "zeros",
        keys: Iterable[str] | None = None,
        offsets: Mapping[str, Offsets] | None = None,
    ) -> Batch:
        """The transitions from these steps, as `ReplayBuffer.get` gives them."""
        read = Transitions(n_step, gamma, summed, stack, pad, keys, offsets)
        steps = self._current().source_for(read.names)
        return fetched(steps, read, stored_ids(ids, steps.stored))

    def sample(
        self,
        batch_size: int,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        summed: Iterable[str] = (),
        stack: int = 1,
        pad: Pad = "zeros",
        keys: Iterable[str] | None = None,
        offsets: Mapping[str, Offsets] | None = None,
        hindsight: Hindsight | None = None,
        rng: Seed = None,
    ) -> Batch:
        """Draw transitions evenly, as `ReplayBuffer.sample` does. Without `rng`, each call draws afresh."""
        read = sampling_read(hindsight, n_step, gamma, summed, stack, pad, keys, offsets)
        return self._sample(read, batch_size, rng)

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        burn_in: int = 0,
        full: bool = False,
        across: bool = False,
        stack: int = 1,
        pad: Pad = "zeros",
        keys: Iterable[str] | None = None,
        rng: Seed = None,
    ) -> Batch:
        """Draw steps evenly, each with those around it, as `ReplayBuffer.sample_sequences` does."""
        return self._sample(sequences_read(length, burn_in, full, across, stack, pad, keys), batch_size, rng)

    def statistics(self, key: str, *, quantiles: Sequence[float] | Array = ()) -> dict[str, Any]:
        """The `mean`, `std`, `min`, `max` and `quantiles` of one key over all steps, each nested as the key is."""
        return statistics_of(self._current().source_for([key]), key, quantiles)

    def table(self, per: Literal["step", "episode"] = "step") -> dict[str, Array]:
        """A dict of flat columns with a row per step or per episode, for pandas, polars or pyarrow."""
        contents = self._current()
        return table_of(contents.steps, per, partial(_outline, contents))

    def rows(self, **options: Unpack[ReadOptions]) -> StepRows:
        """The steps that `sample` can draw, as a dataset for torch's `DataLoader`. The options are those of `get`."""
        now = self._selection_of_all()
        return StepRows(now, dict(options), now._current().steps)

    def trim(self: C, start: int | Ids = 0, stop: int | Ids | None = None) -> C:
        """These steps of each episode. A bound is a number or a column with a row per episode, as in a slice.

        An episode that loses its start gets a new id, and begins at t = 0. One that loses its end is truncated, and one
        that has no step left is left out.
        """
        now = self._as_it_is_now()
        return now._trimmed(Bounds.of(now.lengths, start, stop))

    def keys(self) -> list[str]:
        """The keys of the columns that `x[key]` gives. Paths into them, `t`, `episode` and `step_id` work too."""
        return column_keys(self._current().steps.stores)

    def _ipython_key_completions_(self) -> list[str]:
        paths = completions(self.keys(), partial(layout_in, self._current().steps))
        return paths + [f"{LABELS}.{name}" for name in self.labels]

    def __len__(self) -> int:
        return self._current().metadata.count

    def __iter__(self) -> Iterator[SingleAgentEpisode]:
        return self._current().each_episode()

    @overload
    def __getitem__(self, index: int | np.integer[Any]) -> SingleAgentEpisode: ...
    @overload
    def __getitem__(self, index: str) -> Any: ...
    @overload
    def __getitem__(self: C, index: slice | list[int] | list[bool] | range | Array) -> C: ...
    def __getitem__(self, index: Any) -> Any:
        now = self._as_it_is_now()
        contents = now._current()
        if isinstance(index, str):
            return _column(contents, index)
        if is_integer(index):
            return contents.episodes(indices_in([int(index)], contents.metadata.count))[0]
        check_is_no_label(index, contents)
        return now._selection(indices_in(index, contents.metadata.count))

    def __setitem__(self, key: str, column: Any) -> None:
        """Set the reward or an extra, new or not, to a copy of a column with a row per step."""
        self._check_writable()
        steps = self._current().steps
        check_can_set(key, column, partial(layout_in, steps), "change that in each batch instead")
        self._set_columns(steps, {key: column_from(steps, key, column)})

    def __delitem__(self, key: str) -> None:
        """Drop an extra."""
        self._check_writable()
        hint = "; a dataset's remove takes episodes away, and a mask chooses the others"
        check_can_drop(key, self._current().steps.columns, hint)
        self._drop_extra(key)

    def __contains__(self, value: object) -> bool:
        """Whether its steps have this key or path, or it has an equal of this episode."""
        if isinstance(value, str):
            return store_named(self._current().source_for([value]), value) is not None
        return any(episode == value for episode in self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, EpisodeCollection):
            return NotImplemented
        return self._current().equals(other._current())

    def __repr__(self) -> str:
        steps = self._current().steps
        names = ["obs", "action", "reward", *extra_names(steps.columns)] if len(steps.stops) else []
        fields = some_of([f"{name}={steps.columns[name].layout}" for name in names], _MOST_FIELDS_SHOWN)
        sizes = [counted(len(steps.stops), "episode"), counted(len(steps.stored), "step")]
        return printable(f"{type(self).__name__}({', '.join([*self._named_in_repr(), *sizes, *fields])})")

    def _repr_html_(self) -> str:
        return self._view().html([repr(self)])

    def _view(self) -> Table:
        """A table with a row for each of the first and the last episodes."""
        numbers = shown_positions(0, len(self), False)
        chosen = np.array([number for number in numbers if number is not None], np.int64)
        steps, metadata = self._current().selected(chosen)  # So only their rewards are read.
        returns = returns_of(steps, steps.chunk_of, len(chosen))
        agents = metadata.values("agent_id")
        further = {"agent": list(map(cell, agents))} if any(agent is not None for agent in agents) else {}
        if any(metadata.custom_data()):
            further["labels"] = list(map(labels_text, metadata.custom_data()))
        facts = zip(metadata.values("id"), returns, zip(*steps.chunks, strict=True), *further.values(), strict=True)
        table = Table(["episode", "steps", "return", "ended", "t", "id", *further], [])
        for number in numbers:
            if number is None:
                table.add_gap()
                continue
            id_, total, (length, _, start, *flags), *others = next(facts)
            cells = [str(number), str(length), cell(total), status(*flags), f"{start}..{start + length}", brief(id_)]
            table.rows.append(Row([*cells, *others]))
        return table

    def _named_in_repr(self) -> list[str]:
        return []

    def _selection_of_all(self: C) -> C:
        """These episodes as they are now."""
        raise NotImplementedError

    def _sample(self, read: Read, batch_size: int, rng: Seed) -> Batch:
        count, steps = integer(batch_size, "batch_size", 1), self._current().source_for(read.names)
        if not steps.stored:
            raise ValueError(f"expected steps to draw from, found none in {self!r}")
        return sampled(steps, read, count, generator_from(rng), 0.0)


class LabelView(MutableMapping[Any, Array]):
    """`x.labels`: for each entry of the episodes' `custom_data`, a read-only column with a row per episode.

    A label that some episodes lack is a column of objects, with None there.
    """

    def __init__(self, episodes: EpisodeCollection) -> None:
        self._episodes = episodes

    def __getitem__(self, name: Any) -> Array:
        columns = self._columns()
        if name not in columns.names:
            raise KeyError(printable(f"expected any of the labels {columns.names}, found {name!r}"))
        column = own_objects([columns.column(name)])[0].view()
        column.flags.writeable = False
        return column

    def __setitem__(self, name: Any, column: Any) -> None:
        self._episodes._set_label(name, column)

    def __delitem__(self, name: Any) -> None:
        self[name]  # Refuses one that no episode has.
        self._episodes._set_label(name, None)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._columns().names)

    def __len__(self) -> int:
        return len(self._columns().names)

    def __repr__(self) -> str:
        return printable(f"labels({', '.join(f'{name}={self._columns().column(name).dtype}' for name in self)})")

    def _columns(self) -> LabelColumns:
        return self._episodes._current().metadata.as_columns


def _column(contents: Contents, key: str) -> Any:
    is_unknown = key not in (*contents.steps.stores, *FACTS, "next_obs", LABELS) and not is_path(key)
    if is_unknown and key in contents.metadata.as_columns.names:
        raise KeyError(printable(f"expected the key of a field, found the label {key!r}; write labels[{key!r}]"))
    column = Column(contents.source_for([key]), key)
    is_stored = key in contents.steps.columns
    return read_only(column.layout, contents.steps.own_leaves(key) if is_stored else column.leaves())


def check_is_no_label(index: Any, contents: Contents) -> None:
    """Refuse a label of zeros and ones as an index. It is meant as a mask, and would name episodes 0 and 1."""
    if not isinstance(index, np.ndarray) or index.flags.writeable or index.dtype.kind not in "iu":
        return
    if index.shape == (contents.metadata.count,) and np.isin(index, (0, 1)).all():
        name = contents.metadata.as_columns.name_of(index)
        if name is not None:
            raise TypeError(printable(f"expected a mask, found a label of zeros and ones; write labels[{name!r}] == 1"))


def indices_in(index: Any, count: int) -> Array:
    """The places that a slice, a list of indices or a mask names."""
    if isinstance(index, slice):
        return np.arange(*index.indices(count))
    if isinstance(index, range) and len(index[:1]):  # Its ends are looked at before it is spelled out.
        indices_in([index[0], index[-1]], count)
    is_from_where = isinstance(index, tuple) and len(index) == 1 and isinstance(index[0], np.ndarray)
    given = numbers_in(index[0] if is_from_where else index)
    if given is None or given.ndim != 1 or (given.dtype.kind not in "biu" and len(given)):
        has_objects = isinstance(index, np.ndarray) and index.dtype.hasobject
        hint = "; a label that some episodes lack has None there, so compare it, as in `== True`" if has_objects else ""
        raise TypeError(
            f"expected a key, an index, a slice, a flat list of indices or a mask; found {shown(index)}{hint}"
        )
    if given.dtype == bool:
        if len(given) != count:
            raise IndexError(f"expected a mask with an entry for each of {count} episodes, found {len(given)}")
        check_row_order(index, "mask")
        return given.nonzero()[0]
    if len(outside := given[(given >= count) | (given < -count)]):
        raise IndexError(f"index {outside[0]} is out of range for {counted(count, 'episode')}")
    return given.astype(np.int64) % max(count, 1)


def _outline(contents: Contents) -> Outline:
    steps, metadata, numbers = contents.steps, contents.metadata, np.arange(contents.metadata.count)
    agents = None if metadata.column("agent_id") is None else object_array(metadata.values("agent_id"))
    if agents is not None and all(agent is None for agent in agents):
        agents = None
    chunks, ids = steps.chunks, object_array(metadata.values("id"))
    flags = chunks.terminated, chunks.truncated
    return Outline(
        numbers, ids, chunks.lengths, *flags, steps.size + numbers, agents, steps.chunk_of, metadata.custom_data()
    )
