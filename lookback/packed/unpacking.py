"""Rows of stores into independent episodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lookback.buffers.buffer import assemble
from lookback.buffers.writing import Traits
from lookback.episodes import fields
from lookback.episodes.fields import NO_INFO
from lookback.episodes.single import SingleAgentEpisode, assemble_episode
from lookback.items.spaces import Space
from lookback.items.steps import extras_of
from lookback.items.values import Array
from lookback.packed.steps import Chunks
from lookback.storage.arrays import ArrayStore
from lookback.storage.store import Rows, Store


def unpacked(
    stores: Mapping[Any, Store],
    last_obs: list[Array],
    chunks: Chunks,
    *,
    rows: Sequence[Rows],
    ids: Sequence[Any],
    spaces: Mapping[Any, Space | None],
    infos: Sequence[list[Any]] | None = None,
) -> list[SingleAgentEpisode]:
    """A finalized episode for each chunk.

    Args:
        last_obs: The leaves of the last observations, with a row for each chunk.
        rows: For each chunk, where its steps lie in the stores, lookback included.
        infos: For each chunk, its stored infos.
    """
    extras = extras_of(stores)
    obs, *others = [
        (stores[key], stores[key].layout.as_arrays, Traits(fields.field_name(key), spaces.get(key), True))
        for key in ("obs", "action", "reward", *extras)
    ]
    episodes = []
    facts = zip(*[column.tolist() for column in chunks], strict=True)
    for index, (length, lookback, t_started, terminated, truncated) in enumerate(facts):
        size = lookback + length
        own_infos = [NO_INFO] * (size + 1) if infos is None else infos[index]
        observations = _observations(obs[0], rows[index], last_obs, index)
        buffers = [assemble(ArrayStore(obs[1], observations, size + 1), lookback, obs[2])]
        buffers.append(fields.infos_field(own_infos, lookback))
        for store, layout, traits in others:
            buffers.append(assemble(ArrayStore(layout, _copied(store, rows[index]), size), lookback, traits))
        episode = assemble_episode(ids[index], buffers, extras, t_started, length)
        episode.is_terminated = terminated
        episode.is_truncated = truncated
        episodes.append(episode)
    return episodes


def _copied(store: Store, rows: Rows) -> list[Array]:
    if not isinstance(rows, slice):
        return store.take(rows)
    leaves = store.view(rows)
    return [leaves[0].copy()] if len(leaves) == 1 else [leaf.copy() for leaf in leaves]


def _observations(store: Store, rows: Rows, last_obs: list[Array], index: int) -> list[Array]:
    leaves = store.view(rows) if isinstance(rows, slice) else store.take(rows)
    return [np.concatenate((leaf, last[index : index + 1])) for leaf, last in zip(leaves, last_obs)]  # noqa: B905
