"""The steps of a ring as episodes."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from lookback.episodes.single import SingleAgentEpisode
from lookback.items.spaces import Space
from lookback.packed.steps import Chunks
from lookback.packed.unpacking import unpacked
from lookback.replay.ring import Ring
from lookback.replay.runs import Runs


def episodes_of(ring: Ring, runs: Runs, prefix: str, spaces: Mapping[str, Space | None]) -> list[SingleAgentEpisode]:
    """Each run as an episode, in the order of their oldest steps."""
    if not ring.size:
        return []
    slots = np.arange(ring.oldest, ring.count) % ring.capacity
    first_ids = ring.ids[ring.heads()[slots]]
    order = np.argsort(first_ids, kind="stable")
    rows = np.split(slots[order], np.flatnonzero(np.diff(first_ids[order])) + 1)
    firsts, lasts = np.array([(own[0], own[-1]) for own in rows]).T
    lengths = np.array([len(own) for own in rows])
    flags = [ring.stores[name].gather(lasts) for name in ("terminated", "truncated")]
    chunks = Chunks(lengths, np.zeros_like(lengths), ring.t[firsts], *flags)
    ids = [
        runs.by_last[last].episode_id if last in runs.by_last else f"{prefix}-{number}"
        for number, last in zip(ring.episodes[firsts].tolist(), ring.ids[lasts].tolist(), strict=True)
    ]
    last_obs = ring.stores["obs"].take(ring.after(lasts))
    obs_rows = (np.append(own, 0) for own in rows)
    return unpacked(ring.stores, last_obs, chunks, rows=rows, obs_rows=obs_rows, ids=ids, spaces=spaces)
