"""The returns and lengths of the episodes that ended, until someone asks for them."""

from __future__ import annotations

import numpy as np

from lookback.commits import Write, assigning, ending_with, together
from lookback.items.values import Array

MOST_EPISODES = 1_000_000  # Only the newest so many are kept.
_LOOSE_ENTRIES = 256
_MERGED_EPISODES = 1 << 14


class Stats:
    """Entries are merged as they gather, so a run that never asks pays 24 bytes for each episode that is kept."""

    def __init__(self) -> None:
        self._entries: list[tuple[Array, ...]] = []  # Each has the returns, lengths and envs of some episodes.
        self._merged = 0  # How many entries at the front are merged ones,
        self._loose_episodes = 0  # and how many episodes the others have.

    def prepare_add(self, returns: Array, lengths: Array, envs: Array) -> Write:
        """Each argument has an entry per episode."""
        entries, loose_episodes = self._entries, self._loose_episodes + len(lengths)
        if len(entries) < self._merged + _LOOSE_ENTRIES and loose_episodes < _MERGED_EPISODES:
            add = ending_with(entries, len(entries), [(returns, lengths, envs)])
            return together([add, assigning(self, _loose_episodes=loose_episodes)])
        kept = [*entries[: self._merged], _merged([*entries[self._merged :], (returns, lengths, envs)])]
        count = sum(len(entry[1]) for entry in kept)
        while count - len(kept[0][1]) >= MOST_EPISODES:
            count -= len(kept.pop(0)[1])
        return assigning(self, _entries=kept, _merged=len(kept), _loose_episodes=0)

    def columns(self, reward_shape: tuple[int, ...]) -> dict[str, Array]:
        none = np.zeros((0, *reward_shape)), np.zeros(0, np.int64), np.zeros(0, np.int64)
        newest = [column[-MOST_EPISODES:] for column in _merged([none, *self._entries])]
        return dict(zip(("return", "length", "env_index"), newest, strict=True))


def _merged(entries: list[tuple[Array, ...]]) -> tuple[Array, ...]:
    return entries[0] if len(entries) == 1 else tuple(map(np.concatenate, zip(*entries, strict=True)))
