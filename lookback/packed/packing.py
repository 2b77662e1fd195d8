"""A list of episodes into `PackedSteps`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lookback.buffers import writing
from lookback.buffers.buffer import InfiniteLookbackBuffer, store_of, traits_of
from lookback.episodes import fields
from lookback.episodes.access import buffer_at
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.layout import layout_before_items
from lookback.items.steps import check_extra_names, check_same_extras
from lookback.packed.steps import Chunks, PackedSteps
from lookback.storage.arrays import ArrayStore
from lookback.storage.store import Store
from lookback.text import printable

_LONGEST_LOOKBACK = 1 << 62


def packed(
    episodes: Sequence[SingleAgentEpisode],
    keys: Iterable[Any] | None,
    lookback: int,
    like: SingleAgentEpisode | None = None,
) -> PackedSteps:
    """A copy of some fields of episodes that all have steps.

    Args:
        keys: Which fields; None for all, which the episodes must then share.
        lookback: The most steps of lookback to keep.
        like: An episode that gives the fields and their shapes if there are no others.
    """
    facts = [(len(e), e.actions.lookback, e.t_started, e.is_terminated, e.is_truncated) for e in episodes]
    lengths, lookbacks, t_started, terminated, truncated = np.array(facts, np.int64).reshape(-1, 5).T
    kept = np.minimum(lookbacks, min(lookback, _LONGEST_LOOKBACK))
    chunks = Chunks(lengths, kept, t_started, terminated.astype(bool), truncated.astype(bool))
    examples = episodes or [SingleAgentEpisode() if like is None else like]
    if keys is None:
        keys = ["obs", "action", "reward", *shared_extras(examples)]
    if not episodes:
        return PackedSteps({key: _no_items(buffer_at(examples[0], key)) for key in keys}, chunks)
    steps = list(map(slice, (lookbacks - kept).tolist(), (lookbacks + lengths).tolist()))
    stores: dict[Any, Store] = {}
    for key in keys:
        parts = [arrays_of(buffer_at(episode, key)) for episode in episodes]
        if key == "obs":
            lasts = [slice(rows.stop, rows.stop + 1) for rows in steps]
            stores[key] = _end_to_end(key, [*episodes, *episodes], parts + parts, steps + lasts)
        else:
            stores[key] = _end_to_end(key, episodes, parts, steps)
    return PackedSteps(stores, chunks)


def shared_extras(episodes: Sequence[SingleAgentEpisode]) -> list[Any]:
    """The names of the extra fields, which all these episodes must have."""
    extras = episodes[0].extra_model_outputs if episodes else {}
    check_extra_names(extras)
    for episode in episodes:
        if episode.extra_model_outputs.keys() != extras.keys():
            check_same_extras(extras, episode.extra_model_outputs, f"episode {episode.id_}")
    return list(extras)


def arrays_of(buffer: InfiniteLookbackBuffer) -> Any:
    """The store of a buffer as it would be once finalized."""
    store = store_of(buffer)
    return store if type(store) is ArrayStore else writing.finalized(store, traits_of(buffer))


def _no_items(example: InfiniteLookbackBuffer) -> ArrayStore:
    store = store_of(example)
    layout = store.layout if isinstance(store, ArrayStore) else layout_before_items(example.space)
    return ArrayStore.zeros(layout, 0)


def _end_to_end(
    key: Any, episodes: Sequence[SingleAgentEpisode], stores: list[ArrayStore], parts: list[slice]
) -> ArrayStore:
    """These parts of these stores in one, whose dtypes hold them all."""
    layout = stores[0].layout
    if all(store.layout is layout for store in stores):
        by_leaf = zip(*map(ArrayStore.view, stores, parts), strict=True)
        return ArrayStore(layout, list(map(np.concatenate, by_leaf)), sum(part.stop - part.start for part in parts))
    result, name = stores[0].part(0, 0), fields.ATTRIBUTES.get(key, str(key))
    for episode, store, part in zip(episodes, stores, parts, strict=True):
        try:
            leaves = result.layout.aligned(store.layout, store.view(part), name)
        except ValueError as error:
            hint = "" if episode.multi_agent_episode_id is None else "; choose agents of one kind with agent_ids="
            raise ValueError(f"{error}, in episode {printable(str(episode.id_))}{hint}") from None
        result = result.extended(leaves, part.stop - part.start, exact=True)
    return result
