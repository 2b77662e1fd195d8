"""One batch from several shards, with the odds of one big buffer and usually in one round trip.

A shard's share of the draws follows from the masses of all, which only their answers tell. So each is asked for a
little more than its share was the last time, and the rest is dropped. A shard that gave too few is asked again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import Generator

from lookback.batches.draws import nothing_to_draw, weights
from lookback.batches.read import Read
from lookback.batches.source import Batch
from lookback.interop._shard import Drawn, Request
from lookback.items.trees import map_together
from lookback.items.values import Array

_REDRAWS = 5  # After so many rounds, each twice as greedy, the shards list the steps that can be read.
_DEVIATIONS = 4  # The margin on a share.


class ShardedDraw:
    """One call of `sample`. `call(method, arguments)` reaches the shards.

    Attributes:
        odds: Those of each shard, as last seen. They change only how long the draw takes, not what it gives.
    """

    def __init__(self, call: Callable[..., list[Any]], odds: Array, read: Read, count: int, rng: Generator) -> None:
        self.odds = odds
        self._call = call
        self._read = read
        self._count = count
        self._generator = rng

    def batch(self, beta: float) -> Batch:
        """Draw the batch. Steps that cannot be read are drawn again, which leaves the others' odds as they were."""
        parts: list[tuple[Drawn, int]] = []
        missing, rounds = self._count, 0
        while missing > 0:
            is_exact = rounds >= _REDRAWS
            is_sure = is_exact or self._read.takes_any_step
            parts += self._round(missing if is_sure else (missing + missing // 16 + 8) << rounds, is_exact)
            missing = self._count - sum(used for _, used in parts)
            rounds += 1
        starts = np.cumsum([0, *(len(drawn.places) for drawn, _ in parts)])
        rows = np.concatenate([start + np.arange(used) for start, (_, used) in zip(starts, parts, strict=False)])
        rows = self._generator.permutation(rows)[: self._count]
        batch = map_together(lambda leaves: np.concatenate(leaves)[rows], [drawn.batch for drawn, _ in parts])
        return batch | {"weight": weights(np.concatenate([drawn.masses for drawn, _ in parts])[rows], beta)}  # type: ignore[no-any-return]

    def _round(self, draws: int, is_exact: bool) -> list[tuple[Drawn, int]]:
        """What shards gave for so many draws in all, each with how many of its first rows count."""
        shards = len(self.odds)
        seeds = self._generator.integers(1 << 62, size=shards).tolist()

        def ask(limits: Array) -> list[Any]:
            requests = [
                Request((index, shards), seeds[index], self._count, draws, int(limit), is_exact)
                for index, limit in enumerate(limits)
            ]
            return self._call("draw", [(self._read, own) if own.limit else None for own in requests])

        expected = draws * self.odds
        limits = np.minimum(expected + _DEVIATIONS * (np.sqrt(expected * (1 - self.odds)) + 1), draws).astype(int)
        answers: list[Drawn] = ask(limits)
        totals = np.array([drawn.total for drawn in answers])
        if not totals.any():
            if is_exact:
                raise nothing_to_draw(sum(self._call("size", [()] * shards)), self._read)
            raise ValueError("the replay buffer is empty; add steps first")
        self.odds = totals / totals.sum()
        shares = self._generator.multinomial(draws, self.odds)
        if (shares > limits).any():
            answers = [new or old for new, old in zip(ask(shares * (shares > limits)), answers, strict=True)]
        used = [int(drawn.places.searchsorted(share)) for drawn, share in zip(answers, shares, strict=True)]
        return [(drawn, count) for drawn, count in zip(answers, used, strict=True) if count]
