"""Packing a list of episodes into `PackedSteps`, and unpacking rows of stores into independent episodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.buffers.store import FieldSpec
from lookback.episodes import fields
from lookback.episodes.fields import NO_INFO
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.paths import WHOLE
from lookback.items.spaces import Space
from lookback.items.steps import check_extra_names, check_same_extras, extra_names
from lookback.items.structure import Path
from lookback.items.values import Array
from lookback.packed.steps import Chunks, Numbering, PackedSteps
from lookback.storage.arrays import ArrayStore
from lookback.storage.derived import with_only
from lookback.storage.objects import ObjectList
from lookback.storage.store import Rows, Store
from lookback.text import printable

_LONGEST_LOOKBACK = 1 << 62


def packed(
    episodes: Sequence[SingleAgentEpisode],
    keys: Mapping[Any, tuple[Path, ...]] | Iterable[Any] | None = None,
    lookback: int = _LONGEST_LOOKBACK,
    like: SingleAgentEpisode | None = None,
    numbering: Numbering | None = None,
) -> PackedSteps:
    """A copy of some fields of episodes.

    Args:
        keys: Which fields; None for all, which the episodes must share. Those with no items may lack some. A dict
            has for each the paths of the parts to copy.
        lookback: The most steps of lookback to keep.
        like: An episode that gives the fields and their shapes if there are no others.
    """
    facts = [
        (len(e), e.actions.lookback, e.t_started, e.is_terminated, e.is_truncated, e.last_obs_unknown) for e in episodes
    ]
    lengths, lookbacks, t_started, *flags = np.array(facts, np.int64).reshape(-1, len(Chunks._fields)).T.copy()
    kept = np.minimum(lookbacks, min(lookback, _LONGEST_LOOKBACK))
    chunks = Chunks(lengths, kept, t_started, *[column.astype(bool) for column in flags])
    has_rows = kept + lengths > 0
    filled = list(compress(episodes, has_rows.tolist()))
    examples = filled or [*episodes, SingleAgentEpisode() if like is None else like][:1]
    parts = list(map(slice, (lookbacks - kept)[has_rows].tolist(), (lookbacks + lengths)[has_rows].tolist()))
    columns: dict[Any, Store] = {}
    last_obs = None
    for key in ["obs", "action", "reward", *shared_extras(examples)] if keys is None else keys:
        paths = keys[key] if isinstance(keys, Mapping) else WHOLE
        if key == "obs":
            columns[key], last_obs = _observations(episodes, filled, parts, examples[0], paths)
        elif filled:
            columns[key] = _column(key, filled, parts, paths)
        else:
            columns[key] = examples[0]._buffer_at(key)._no_items()
    return PackedSteps(columns, last_obs, chunks, numbering)


def _observations(
    episodes: Sequence[SingleAgentEpisode],
    filled: list[SingleAgentEpisode],
    parts: list[slice],
    example: SingleAgentEpisode,
    paths: tuple[Path, ...],
) -> tuple[Store, Store]:
    """The steps' observations and the last ones, in one layout. An episode that was never reset gets zeros."""
    sizes = np.array([episode.observations._store.size for episode in episodes], np.int64)
    reset = list(compress(episodes, sizes.tolist()))
    if not reset:
        none = example.observations._no_items()
        return none, ArrayStore.zeros(none.layout, len(episodes))
    lasts = [slice(size - 1, size) for size in sizes[sizes > 0].tolist()]
    both = _column("obs", filled + reset, parts + lasts, paths)
    border = both.size - len(reset)
    last_obs = ArrayStore.zeros(both.layout, len(episodes))
    last_obs.put(sizes.nonzero()[0], both.view(slice(border, both.size)))
    return ArrayStore(both.layout, both.view(slice(border)), border), last_obs


def shared_extras(episodes: Sequence[SingleAgentEpisode]) -> list[Any]:
    """The names of the extra fields, which all these episodes must have."""
    extras = episodes[0].extra_model_outputs if episodes else {}
    check_extra_names(extras)
    for episode in episodes:
        if episode.extra_model_outputs.keys() != extras.keys():
            check_same_extras(extras, episode.extra_model_outputs, f"episode {episode.id_}")
    return list(extras)


def end_to_end(key: Any, stores: Sequence[Store], parts: list[slice], where: Callable[[int], str]) -> ArrayStore:
    """One store with these parts of these stores, in dtypes that hold them. `where` names a store in an error."""
    layout = stores[0].layout
    if all(store.layout is layout for store in stores):
        by_leaf = zip(*[store.view(part) for store, part in zip(stores, parts, strict=True)], strict=True)
        return ArrayStore(layout, list(map(np.concatenate, by_leaf)), sum(part.stop - part.start for part in parts))
    result, name = ArrayStore.zeros(layout, 0), fields.ATTRIBUTES.get(key, str(key))
    for index, (store, part) in enumerate(zip(stores, parts, strict=True)):
        try:
            leaves = result.layout.aligned(store.layout, store.view(part), name)
        except ValueError as error:
            raise ValueError(printable(f"{error}, in {where(index)}")) from None
        result = result.extended(leaves, part.stop - part.start)
    return result


def _column(
    key: Any, episodes: Sequence[SingleAgentEpisode], parts: list[slice], paths: tuple[Path, ...]
) -> ArrayStore:
    def where(index: int) -> str:
        episode = episodes[index]
        hint = (
            ""
            if episode.multi_agent_episode_id is None
            else "; choose agents of one kind, with agent_ids= or from agent_episodes"
        )
        return f"episode {episode.id_}{hint}"

    store = end_to_end(key, [with_only(episode._arrays_at(key), paths) for episode in episodes], parts, where)
    return store.resized(store.size, store.layout.as_arrays)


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
    extras = extra_names(stores)
    obs, *others = [_Field(key, stores[key], spaces.get(key)) for key in ("obs", "action", "reward", *extras)]
    episodes = []
    facts = zip(ids, rows, obs_rows, *[column.tolist() for column in chunks], strict=True)
    for index, (id_, own, own_obs, length, lookback, t_started, *flags) in enumerate(facts):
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
        episode.is_terminated, episode.is_truncated, episode.last_obs_unknown = flags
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
