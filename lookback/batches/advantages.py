"""Generalized advantage estimation, as pure functions."""

from __future__ import annotations

from typing import Any

import numpy as np

from lookback.arguments import flag, number, shown
from lookback.items.values import Array, as_numbers


def gae(rewards: Any, values: Any, *, terminated: bool, gamma: float, lam: float) -> tuple[Array, Array]:
    """Generalized advantage estimates and value targets, as float32, for T rewards and T + 1 values.

    The last value stands for what follows, unless the episode `terminated`.

    >>> advantages, targets = gae([1, 1], [0, 0, 10], terminated=False, gamma=0.5, lam=1)
    >>> targets.tolist()
    [4.0, 6.0]
    """
    rewards = floats(rewards, "rewards", None)
    values = floats(values, "values", len(rewards) + 1)
    after = values[1:].copy()
    if flag(terminated, "terminated"):
        after[-1:] = 0
    return estimates(rewards, values[:-1], after, np.zeros(len(rewards), bool), gamma, lam)


def estimates(
    rewards: Array, before: Array, after: Array, is_last: Array, gamma: float, lam: float
) -> tuple[Array, Array]:
    """Advantages and value targets of steps that lie end to end, given the values `before` and `after` each.

    error[t]     = rewards[t] + gamma * after[t] - before[t]
    advantage[t] = error[t] + gamma * lam * advantage[t + 1], or just error[t] where is_last[t]
    target[t]    = advantage[t] + before[t]
    """
    decay = number(gamma, "gamma") * number(lam, "lam")
    errors = rewards + float(gamma) * after - before
    ahead = 0.0
    backwards = []
    for error, ends in zip(errors[::-1].tolist(), is_last[::-1].tolist(), strict=True):
        ahead = error if ends else error + decay * ahead
        backwards.append(ahead)
    advantages = np.array(backwards[::-1], np.float64)
    return advantages.astype(np.float32), (advantages + before).astype(np.float32)


def floats(given: Any, name: str, count: int | None) -> Array:
    """One number per entry, as float64. A column, as a critic's last layer gives it, is taken too."""
    array = as_numbers(list(given) if isinstance(given, tuple) else given)
    if array is None:
        raise TypeError(f"{name}: expected numbers, found {shown(given)}")
    if not array.ndim or array.shape[1:] not in ((), (1,)) or count not in (None, len(array)):
        raise ValueError(f"{name}: expected shape ({'T' if count is None else count},), found {array.shape}")
    return array.reshape(len(array)).astype(np.float64)
