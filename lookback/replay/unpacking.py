"""The steps of a ring as episodes."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from lookback.batches.tables import Outline
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.spaces import Space
from lookback.items.steps import FLAGS
from lookback.items.values import object_array
from lookback.packed.steps import Chunks
from lookback.packed.unpacking import unpacked
from lookback.replay.ring import Ring
from lookback.replay.runs import Runs


def outline_of(ring: Ring, runs: Runs, prefix: str) -> Outline:
    """Each run as an episode, in the order of their oldest steps."""
    heads = ring.heads()
    first_ids, owners = np.unique(ring.ids_of(heads), return_inverse=True)
    ends = np.flatnonzero(ring.next[: ring.size] >= ring.capacity)
    lasts, numbers = ends[owners[ends].argsort()], ring.episodes[first_ids % ring.capacity]
    ids = object_array(
        runs.by_last[last].episode_id if last in runs.by_last else f"{prefix}-{number}"
        for number, last in zip(numbers.tolist(), ring.ids_of(lasts).tolist(), strict=True)
    )
    terminated, truncated = (ring.stores[name].gather(lasts) for name in FLAGS)
    return Outline(numbers, ids, np.bincount(owners), terminated, truncated, ring.after(lasts), None, owners.take)


def episodes_of(ring: Ring, outline: Outline, spaces: Mapping[str, Space | None]) -> list[SingleAgentEpisode]:
    if not ring.size:
        return []
    slots = ring.rows_of(np.arange(ring.oldest, ring.count))
    rows = np.split(slots[np.argsort(outline.owners(slots), kind="stable")], outline.lengths.cumsum()[:-1])
    t_started = ring.t[[own[0] for own in rows]]
    chunks = Chunks(outline.lengths, np.zeros_like(t_started), t_started, outline.terminated, outline.truncated)
    last_obs = ring.stores["obs"].take(outline.last_rows)
    obs_rows = (np.append(own, 0) for own in rows)
    return unpacked(ring.stores, last_obs, chunks, rows=rows, obs_rows=obs_rows, ids=outline.ids, spaces=spaces)
