"""Advantages and value targets."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lookback.arguments import flag, number, shown
from lookback.episodes.selection import agent_episodes
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.values import Array, as_numbers
from lookback.packed.reads import Pool


def gae(rewards: Any, values: Any, *, terminated: bool, gamma: float, lam: float) -> tuple[Array, Array]:
    """Generalized advantage estimates and value targets, as float32, for T rewards and T + 1 values.

    The last value stands for what follows, unless the episode `terminated`.

    >>> advantages, targets = gae([1, 1], [0, 0, 10], terminated=False, gamma=0.5, lam=1)
    >>> targets.tolist()
    [4.0, 6.0]
    """
    rewards = _floats(rewards, "rewards", None)
    values = _floats(values, "values", len(rewards) + 1)
    after = values[1:].copy()
    if flag(terminated, "terminated"):
        after[-1:] = 0
    return _estimates(rewards, values[:-1], after, np.zeros(len(rewards), bool), gamma, lam)


def add_advantages(
    episodes: Any,
    values: Callable[[Any], Any] | str,
    *,
    last_values: Any = None,
    gamma: float = 0.99,
    lam: float = 0.95,
    stack: int = 1,
    pad: str = "zeros",
    agent_ids: Any = None,
) -> None:
    """Give each episode the extra fields `advantage` and `value_target`. Only terminated ones do not bootstrap.

    Args:
        values: A function from a batch of observations to their values, called once for all episodes; or the name of
            an extra field that holds them.
        last_values: With a name, the value of each episode's last observation; for multi-agent episodes, of each
            agent's, in the order of `agent_episodes`. It may be left out if all have terminated.
        stack, pad, agent_ids: As in `transitions`.
    """
    number(gamma, "gamma"), number(lam, "lam")
    found, agents = agent_episodes(episodes, agent_ids)
    pool = Pool(found, agents, stack if callable(values) else 1, pad)
    owner, step = pool.spread(pool.lengths)
    is_last = step == pool.lengths[owner] - 1
    if not callable(values):
        before = _recorded(pool, values, owner, step)
        after = np.roll(before, -1)
        after[is_last] = _last_values(last_values, found)[pool.chosen]
    elif last_values is not None:
        raise ValueError("last_values: expected None, because the function gives the last values too")
    elif len(owner):
        places = pool.spread(pool.lengths + 1)
        every = _floats(values(pool.observations(*places, None)), "the result of values", len(places[0]))
        rows = np.arange(len(owner)) + owner
        before, after = every[rows], every[rows + 1]
    else:
        before = after = np.zeros(0)
    after[is_last & pool.terminated[owner]] = 0
    estimates = _estimates(_recorded(pool, "reward", owner, step), before, after, is_last, gamma, lam)
    writes, start = [], 0
    for episode in found:
        for key, column in zip(("advantage", "value_target"), estimates, strict=True):
            writes.append(episode._prepare_set_extra(key, column[start : start + len(episode)], None, False))
        start += len(episode)
    for write in writes:
        write()


def _estimates(
    rewards: Array, before: Array, after: Array, is_last: Array, gamma: float, lam: float
) -> tuple[Array, Array]:
    gamma, lam = number(gamma, "gamma"), number(lam, "lam")
    decay, ahead, backwards = gamma * lam, 0.0, []
    for error, last in zip((rewards + gamma * after - before)[::-1].tolist(), is_last[::-1].tolist(), strict=True):
        ahead = error if last else error + decay * ahead
        backwards.append(ahead)
    advantages = np.array(backwards[::-1], np.float64)
    return advantages.astype(np.float32), (advantages + before).astype(np.float32)


def _recorded(pool: Pool, name: Any, owner: Array, step: Array) -> Array:
    if not isinstance(name, str):
        raise TypeError(f"values: expected a function or the name of an extra field, found {shown(name)}")
    if not pool.episodes:
        return np.zeros(0)
    for episode in pool.episodes if name != "reward" else ():
        if name not in episode.extra_model_outputs:
            raise KeyError(episode._no_extra(name))
    columns = pool.field(name)
    return _floats(columns.layout.build(columns.take(pool.rows(owner, step))), name, len(owner))


def _last_values(given: Any, episodes: list[SingleAgentEpisode]) -> Array:
    if given is not None:
        return _floats(given, "last_values, one for each episode", len(episodes))
    for episode in episodes:
        if len(episode) and not episode.is_terminated:
            raise ValueError(f"episode {episode.id_} has not terminated, so it needs a last value; pass last_values=")
    return np.zeros(len(episodes))


def _floats(given: Any, name: str, count: int | None) -> Array:
    """One number per entry, as float64. A column, as a critic's last layer gives it, is taken too."""
    array = as_numbers(list(given) if isinstance(given, tuple) else given)
    if array is None:
        raise TypeError(f"{name}: expected numbers, found {shown(given)}")
    if not array.ndim or array.shape[1:] not in ((), (1,)) or count not in (None, len(array)):
        raise ValueError(f"{name}: expected shape ({'T' if count is None else count},), found {array.shape}")
    return array.reshape(len(array)).astype(np.float64)
