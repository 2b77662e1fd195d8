"""The returns and lengths of the episodes that ended, until someone asks for them."""

from __future__ import annotations

import numpy as np

from lookback.commits import Write, assigning, ending_with, together
from lookback.items.values import Array

_LOOSE_ENTRIES = 256


class Stats:
    """Entries are merged as they gather, so a run that never asks pays 24 bytes per episode."""

    def __init__(self) -> None:
        self._entries: list[tuple[Array, ...]] = []
        self._merged = 0  # How many entries at the front are merged ones.

    def prepare_add(self, returns: Array, lengths: Array, envs: Array) -> Write:
        """Each argument has an entry per episode."""
        entries = self._entries
        if len(entries) < self._merged + _LOOSE_ENTRIES:
            return ending_with(entries, len(entries), [(returns, lengths, envs)])
        merged = _merged([*entries[self._merged :], (returns, lengths, envs)])
        replace = ending_with(entries, self._merged, [merged])
        return together([replace, assigning(self, _merged=self._merged + 1)])

    def columns(self, reward_shape: tuple[int, ...]) -> dict[str, Array]:
        none = np.zeros((0, *reward_shape)), np.zeros(0, np.int64), np.zeros(0, np.int64)
        return dict(zip(("return", "length", "env_index"), _merged([none, *self._entries]), strict=True))


def _merged(entries: list[tuple[Array, ...]]) -> tuple[Array, ...]:
    return entries[0] if len(entries) == 1 else tuple(map(np.concatenate, zip(*entries, strict=True)))
