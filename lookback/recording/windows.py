"""The last values of one field of an episode, padded at its start."""

from __future__ import annotations

from typing import Any

import numpy as np

from lookback.buffers import reading
from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.buffers.indexing import check_padding
from lookback.episodes.single import SingleAgentEpisode

_BUFFERS = {"obs": "observations", "action": "actions", "reward": "rewards"}


def buffer_of(episode: SingleAgentEpisode, field: Any) -> InfiniteLookbackBuffer:
    """The buffer of a field; an empty one for an extra that no step has given yet."""
    buffer = getattr(episode, _BUFFERS[field]) if field in _BUFFERS else episode.extra_model_outputs.get(field)
    return InfiniteLookbackBuffer(np.zeros(0)) if buffer is None else buffer


def window(buffer: InfiniteLookbackBuffer, k: int, repeat: bool, one_hot: bool) -> Any:
    """The recorder keeps k items if there were that many, so what is missing lies before the episode's start."""
    store = buffer._store
    if repeat and 0 < store.size < k:
        check_padding(k - store.size, getattr(store.layout, "item_bytes", 0))
        return reading.read(store, np.arange(store.size - k, store.size).clip(0), buffer._field, None, one_hot, True)
    fill = None if store.size >= k else 0.0
    return reading.read(store, range(store.size - k, store.size), buffer._field, fill, one_hot, True)
