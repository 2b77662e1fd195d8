"""All that an `Episodes` or a `Dataset` holds at one moment, and the ways to choose, join and compare that."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from lookback.batches.keys import is_label
from lookback.episodes.fields import NO_INFO
from lookback.episodes.selection import OwnEpisodes, episode_list, own_episodes, with_late_rewards
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.steps import check_same_extras, extra_names
from lookback.items.values import Array, equal
from lookback.packed.conversion import end_to_end, packed, unpacked
from lookback.packed.metadata import (
    DEFAULTS,
    Metadata,
    compact,
    infos_if_any,
    joined_metadata,
    metadata_of,
    with_metadata,
)
from lookback.packed.seams import with_chunks_joined
from lookback.packed.steps import Chunks, PackedSteps, ranges
from lookback.packed.trims import TrimmedMetadata
from lookback.storage.arrays import ArrayStore
from lookback.storage.derived import Picked, Stretches
from lookback.storage.joined import JoinedStore
from lookback.storage.objects import ObjectList
from lookback.storage.store import Store

_UNPACKED_AT_ONCE = 256
_BYTES_AT_ONCE = 1 << 23
_RARE = ("is_reset", "extras")  # Metadata of episodes that have no items.
_NOT_COMPARED = ("in_team", "start_time", "last_step_time")


class Contents(NamedTuple):
    """The steps and metadata of packed episodes. Nothing changes it, so it may be shared."""

    steps: PackedSteps
    metadata: Metadata

    @property
    def last_obs(self) -> Store:
        return self.steps.last_obs  # type: ignore[return-value]

    def source_for(self, names: Collection[Any]) -> PackedSteps:
        """The steps, with the labels that these keys or paths ask for."""
        asked = tuple(filter(is_label, names))
        return self.metadata.as_columns.added_to(self.steps, asked) if asked else self.steps

    def trimmed(self, indices: Array, starts: Array, stops: Array) -> Contents:
        """Of the episodes at these indices, the steps from a start to a stop. They stay where they are."""
        steps, whole = self.steps, self.steps.chunks.chosen(indices)
        has_start, has_end = starts == 0, stops == whole.lengths
        chunks = Chunks(
            lengths=stops - starts,
            lookbacks=whole.lookbacks * has_start,
            t_started=whole.t_started * has_start,
            terminated=whole.terminated & has_end,
            truncated=whole.truncated | ~has_end,
            last_obs_unknown=whole.last_obs_unknown & has_end,
        )
        firsts, counts = steps.starts[indices] + starts - chunks.lookbacks, chunks.lookbacks + chunks.lengths
        columns: dict[Any, Store] = {key: Stretches(store, firsts, counts) for key, store in steps.columns.items()}
        last_obs = Picked(steps.stores["obs"], np.where(has_end, steps.size + indices, firsts + counts))
        metadata = TrimmedMetadata(self.metadata.chosen(indices), whole, starts, stops)
        return Contents(PackedSteps(columns, last_obs, chunks), metadata)

    def selected(self, indices: Array) -> Contents:
        """The episodes at these indices. Their steps stay where they are."""
        steps, chunks = self.steps, self.steps.chunks.chosen(indices)
        starts, counts = steps.starts[indices] - chunks.lookbacks, chunks.lookbacks + chunks.lengths
        columns: dict[Any, Store] = {key: Stretches(store, starts, counts) for key, store in steps.columns.items()}
        last_obs = Stretches(self.last_obs, indices, np.ones_like(indices))
        return Contents(PackedSteps(columns, last_obs, chunks), self.metadata.chosen(indices))

    def copied(self, indices: Array) -> Contents:
        """The episodes at these indices, in arrays of their own."""
        steps, chunks = self.steps, self.steps.chunks.chosen(indices)
        metadata = self.metadata.chosen(indices).in_memory()
        rows = ranges(steps.starts[indices] - chunks.lookbacks, chunks.lookbacks + chunks.lengths)
        columns: dict[Any, Store] = {key: ArrayStore.taken(store, rows) for key, store in steps.columns.items()}
        last_obs = ArrayStore.taken(self.last_obs, indices)
        return Contents(PackedSteps(columns, last_obs, chunks), metadata)

    def in_memory(self) -> Contents:
        """All the episodes, in arrays of their own."""
        return self.copied(np.arange(self.metadata.count))

    def detached(self) -> Contents:
        """The same episodes, checked for a copy. Reading them no longer waits for the dataset that they may lie in."""
        return Contents(self.steps, self.metadata.detached())

    def parts(self, most_episodes: int = 1 << 16) -> Iterator[Array]:
        """The indices of all episodes, in runs of a few megabytes, or of one episode."""
        stops, start = self.steps.stops, 0
        rows = _BYTES_AT_ONCE // max(sum(store.layout.item_bytes for store in self.steps.columns.values()), 1)
        while start < len(stops):
            fitting = int(stops.searchsorted((stops[start - 1] if start else 0) + rows, "right"))
            stop = min(max(fitting, start + 1), start + most_episodes)
            yield np.arange(start, stop)
            start = stop

    def episodes(self, indices: Array) -> list[SingleAgentEpisode]:
        """The episodes at these indices, as independent, finalized objects."""
        steps, chunks = self.steps, self.steps.chunks.chosen(indices)
        metadata = self.metadata.chosen(indices).in_memory()
        values = {name: metadata.values(name) for name in DEFAULTS}
        starts, stops = (steps.starts[indices] - chunks.lookbacks).tolist(), steps.stops[indices].tolist()
        rows = list(map(np.arange, starts, stops))
        obs_rows = [np.arange(start, stop + 1) for start, stop in zip(starts, stops, strict=True)]
        infos = [list(own or [NO_INFO] * len(all_)) for own, all_ in zip(values["infos"], obs_rows, strict=True)]
        found = unpacked(
            steps.stores,
            self.last_obs.take(indices),
            chunks,
            rows=rows,
            obs_rows=obs_rows,
            ids=values["id"],
            spaces={},
            infos=[ObjectList(own, len(own), True) for own in infos],
        )
        by_episode = (dict(zip(values, own, strict=True)) for own in zip(*values.values(), strict=True))
        return list(map(with_metadata, found, by_episode))

    def each_episode(self) -> Iterator[SingleAgentEpisode]:
        for indices in self.parts(_UNPACKED_AT_ONCE):
            yield from self.episodes(indices)

    def with_columns(self, columns: dict[Any, Store]) -> Contents:
        """The same episodes with these fields set."""
        metadata = self.metadata
        if metadata.column("extras") is not None:
            added = extra_names(columns)
            extras = [own if own is None else tuple({*own, *added}) for own in metadata.values("extras")]
            metadata = Metadata(metadata.count, metadata.columns | {"extras": compact(extras)})
        return Contents(self.steps.with_columns(columns), metadata)

    def without_extra(self, key: Any) -> Contents:
        """The same episodes, which are in memory, less one extra."""
        steps, metadata = self
        extras = [own and tuple(name for name in own if name != key) for own in metadata.values("extras")]
        columns = {name: store for name, store in steps.columns.items() if name != key}
        return Contents(PackedSteps(columns, steps.last_obs, steps.chunks), metadata.with_values({"extras": extras}))

    def with_chunks_joined(self) -> Contents:
        """The same steps, with each chunk joined to the earlier one that it continues. It must be in memory."""
        return Contents(*with_chunks_joined(self.steps, self.metadata))

    def equals(self, other: Contents) -> bool:
        """Whether its episodes equal the other's, one by one."""
        if not all(map(np.array_equal, self.steps.chunks, other.steps.chunks)):
            return False
        return all(_same(self.copied(indices), other.copied(indices)) for indices in self.parts())


def contents_of(episodes: Any) -> Contents:
    """A copy of one episode or of many. Of a multi-agent one it takes the agents' own. Chunks are joined."""
    return contents_of_own(own_episodes(episode_list(episodes)))


def contents_of_own(own: OwnEpisodes) -> Contents:
    steps = packed(with_late_rewards(own.episodes, own.late))
    return Contents(steps, metadata_of(own, extra_names(steps.columns))).with_chunks_joined()


def concatenated(given: list[Contents]) -> Contents:
    """The episodes of some contents in turn. There is at least one, and all are in memory."""
    parts = [part for part in given if part.metadata.count] or given[:1]
    if len(parts) == 1:
        return parts[0]
    if not all(part.steps.size for part in parts):  # Episodes with no items need not have the others' fields.
        return _joined_by_unpacking(parts)

    def where(index: int) -> str:
        return f"episode {parts[index % len(parts)].metadata.chosen(np.zeros(1, int)).values('id')[0]}"

    extras = extra_names(parts[0].steps.columns)
    for index, part in enumerate(parts):
        if set(own := extra_names(part.steps.columns)) != set(extras):
            check_same_extras(extras, own, where(index))
    columns: dict[Any, Store] = {}
    for key in parts[0].steps.columns:
        stores = [part.steps.columns[key] for part in parts] + [part.last_obs for part in parts if key == "obs"]
        columns[key] = end_to_end(key, stores, [slice(0, store.size) for store in stores], where)
    obs = JoinedStore.split(columns["obs"], sum(part.steps.size for part in parts))
    chunks = Chunks(*map(np.concatenate, zip(*[part.steps.chunks for part in parts], strict=True)))
    steps = PackedSteps(columns | {"obs": obs.first}, obs.second, chunks)
    return Contents(steps, joined_metadata([part.metadata for part in parts]))


def _joined_by_unpacking(parts: list[Contents]) -> Contents:
    episodes = [episode for part in parts for episode in part.each_episode()]
    steps, in_team = packed(episodes), [flag for part in parts for flag in part.metadata.values("in_team")]
    return Contents(steps, metadata_of(OwnEpisodes(episodes, in_team, [], {}), extra_names(steps.columns)))


def _same(first: Contents, second: Contents) -> bool:
    """Whether two contents are equal. Both are in memory, and have the same chunks."""
    if not first.steps.size or any(name in part.metadata.columns for part in (first, second) for name in _RARE):
        return list(first.each_episode()) == list(second.each_episode())
    return equal(_compared(first), _compared(second))


def _compared(contents: Contents) -> list[Any]:
    stores = contents.steps.columns | {"next_obs": contents.last_obs}
    data = {key: store.layout.build(store.view(slice(store.size))) for key, store in stores.items()}
    metadata = {name: contents.metadata.values(name) for name in DEFAULTS if name not in _NOT_COMPARED}
    metadata["infos"] = [own and infos_if_any(own) for own in metadata["infos"]]
    return [data, metadata]
