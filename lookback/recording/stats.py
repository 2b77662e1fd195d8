"""The returns and lengths of the episodes that ended, until someone asks for them."""

from __future__ import annotations

from array import array

import numpy as np

from lookback.items.values import Array


class Stats:
    """Packed arrays: a run that never asks pays 24 bytes per episode."""

    def __init__(self) -> None:
        self._returns, self._lengths, self._envs = array("d"), array("q"), array("q")
        self._reward_shape: tuple[int, ...] = ()

    def add(self, returns: Array, lengths: Array, envs: Array) -> None:
        """Each argument has an entry per episode: float64, int64 and intp."""
        self._reward_shape = returns.shape[1:]
        self._returns.frombytes(returns.tobytes())
        self._lengths.frombytes(lengths.tobytes())
        self._envs.extend(envs.tolist())

    def take(self) -> dict[str, Array]:
        result = {
            "return": np.array(self._returns, np.float64).reshape(len(self._lengths), *self._reward_shape),
            "length": np.array(self._lengths, np.int64),
            "env_index": np.array(self._envs, np.int64),
        }
        del self._returns[:], self._lengths[:], self._envs[:]
        return result
