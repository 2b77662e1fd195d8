"""Generalized advantage estimation, as pure functions."""

from __future__ import annotations

from typing import Any

import numpy as np

from lookback.arguments import flag, number, shown
from lookback.batches.source import Numbers
from lookback.items.values import Array, numbers_in


def gae(rewards: Numbers, values: Numbers, *, terminated: bool, gamma: float, lam: float) -> tuple[Array, Array]:
    """Generalized advantage estimates and value targets, as float32, for T rewards and T + 1 values.

    The last value stands for what follows, unless the episode `terminated`. If a reward is an array, so is a value.

    >>> advantages, targets = gae([1, 1], [0, 0, 10], terminated=False, gamma=0.5, lam=1)
    >>> targets.tolist()
    [4.0, 6.0]
    """
    paid = floats(rewards, "rewards", None, None)
    every = floats(values, "values", len(paid) + 1, paid.shape[1:] if len(paid) else None)
    after = every[1:].copy()
    if flag(terminated, "terminated"):
        after[-1:] = 0
    return estimates(paid.reshape(after.shape), every[:-1], after, np.zeros(len(paid), bool), gamma, lam)


def estimates(
    rewards: Array, before: Array, after: Array, is_last: Array, gamma: float, lam: float
) -> tuple[Array, Array]:
    """Advantages and value targets of steps that lie end to end, given the values `before` and `after` each.

    error[t]     = rewards[t] + gamma * after[t] - before[t]
    advantage[t] = error[t] + gamma * lam * advantage[t + 1], or just error[t] where is_last[t]
    target[t]    = advantage[t] + before[t]

    A factor of 0 leaves its term out, even if that is infinite. `is_last` has the shape of the rewards, or one axis.
    """
    gamma, lam = number(gamma, "gamma"), number(lam, "lam")
    errors = rewards + gamma * after - before if gamma else rewards - before
    decays = np.where(is_last, 0, gamma * lam)
    advantages = _sums_ahead(errors, decays.reshape(decays.shape + (1,) * (errors.ndim - decays.ndim)))
    return advantages.astype(np.float32), (advantages + before).astype(np.float32)


def _sums_ahead(terms: Array, factors: Array) -> Array:
    """sums[t] = terms[t] + factors[t] * sums[t + 1], in place. Each round doubles the steps that a sum spans."""
    is_finite = np.isfinite(terms).all()
    span = 1
    while span < len(terms) and (factors := factors[: len(terms) - span]).any():
        if is_finite:
            terms[:-span] += factors * terms[span:]
        else:
            terms[:-span] += factors * np.where(factors > 0, terms[span:], 0)
        factors = factors[:-span] * factors[span:]
        span *= 2
    return terms


def floats(given: Any, name: str, count: int | None, shape: tuple[int, ...] | None) -> Array:
    """Check `count` entries of this shape, and give them as float64. None allows any; shape (1,) counts as a number."""
    array = numbers_in(given)
    if array is None:
        raise TypeError(f"{name}: expected numbers, found {shown(given)}")
    found = array.shape
    if found[1:] == (1,) or (shape and found[1:] == (*shape, 1)):
        array = array[..., 0]
    if not found or shape not in (None, array.shape[1:]) or count not in (None, len(array)):
        expected = ", ".join(map(str, ("T" if count is None else count, *(shape or ()))))
        raise ValueError(f"{name}: expected shape ({expected}{'' if shape else ','}), found {found}")
    return array.astype(np.float64)
