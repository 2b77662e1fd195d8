"""Rows of stores into independent episodes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.buffers.store import FieldSpec
from lookback.episodes import fields
from lookback.episodes.fields import NO_INFO
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.spaces import Space
from lookback.items.steps import extras_of
from lookback.items.values import Array
from lookback.packed.steps import Chunks
from lookback.storage.arrays import ArrayStore
from lookback.storage.objects import ObjectList
from lookback.storage.store import Rows, Store


def unpacked(
    stores: Mapping[Any, Store],
    last_obs: list[Array],
    chunks: Chunks,
    *,
    rows: Iterable[Rows],
    obs_rows: Iterable[Rows],
    ids: Iterable[Any],
    spaces: Mapping[Any, Space | None],
    infos: Sequence[ObjectList] | None = None,
) -> list[SingleAgentEpisode]:
    """A finalized episode for each chunk.

    Args:
        last_obs: The leaves of the last observations, with a row for each chunk.
        rows: For each chunk, where its steps lie in the stores, lookback included.
        obs_rows: The same with one more row, any row, to make room for the last observation.
        infos: For each chunk, the store of its infos.
    """
    extras = extras_of(stores)
    obs, *others = [_Field(key, stores[key], spaces.get(key)) for key in ("obs", "action", "reward", *extras)]
    episodes = []
    facts = zip(ids, rows, obs_rows, *[column.tolist() for column in chunks], strict=True)
    for index, (id_, own, own_obs, length, lookback, t_started, terminated, truncated) in enumerate(facts):
        size = lookback + length
        observations = obs.copied(own_obs)
        for leaf, lasts in zip(observations, last_obs):  # noqa: B905
            leaf[size] = lasts[index]
        buffers = [
            InfiniteLookbackBuffer._from_store(ArrayStore(obs.layout, observations, size + 1), lookback, obs.spec),
            InfiniteLookbackBuffer._from_store(
                ObjectList([NO_INFO] * (size + 1), size + 1, True) if infos is None else infos[index],
                lookback,
                fields.INFOS,
            ),
        ]
        for field in others:
            buffers.append(
                InfiniteLookbackBuffer._from_store(
                    ArrayStore(field.layout, field.copied(own), size), lookback, field.spec
                )
            )
        episode = SingleAgentEpisode._from_buffers(id_, buffers, extras, t_started, length)
        episode.is_terminated = terminated
        episode.is_truncated = truncated
        episodes.append(episode)
    return episodes


class _Field:
    """One field of all chunks."""

    def __init__(self, key: Any, store: Store, space: Space | None) -> None:
        self.layout = store.layout.as_arrays
        self.spec = FieldSpec(fields.field_name(key), space, True)
        self._store = store
        self._array = store.view(slice(None))[0] if type(store) is ArrayStore and store.layout.is_array else None

    def copied(self, rows: Rows) -> list[Array]:
        if type(rows) is not slice:
            return self._store.take(rows)
        if self._array is not None:
            return [self._array[rows].copy()]
        return [leaf.copy() for leaf in self._store.view(rows)]
