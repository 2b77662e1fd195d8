"""`add_advantages`: advantages and value targets as fields of episodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lookback.arguments import number, shown
from lookback.batches.advantages import estimates, floats
from lookback.batches.transitions import Transitions
from lookback.batches.windows import window
from lookback.commits import commit
from lookback.episodes.access import no_extra, prepare_set_extra
from lookback.episodes.selection import agent_episodes
from lookback.episodes.single import SingleAgentEpisode
from lookback.errors import EpisodeError
from lookback.items.values import Array
from lookback.packed.reads import packed_for
from lookback.packed.steps import PackedSteps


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

    If a reward is an array, so is a value, and so are the two fields.

    Args:
        values: A function from a batch of observations to their values, called once for all episodes; or the name of
            an extra field that holds them.
        last_values: With a name, the value of each episode's last observation; for multi-agent episodes, of each
            agent's, in the order of `agent_episodes`. It may be left out if all have terminated.
        stack, pad, agent_ids: As in `transitions`.
    """
    number(gamma, "gamma")
    number(lam, "lam")
    found, _ = agent_episodes(episodes, agent_ids)
    read = Transitions(1, 1.0, (), stack if callable(values) else 1, pad)
    if callable(values):
        if last_values is not None:
            raise ValueError("last_values: expected None, because the function gives the last values too")
        steps = packed_for(read, found, ["obs", "reward"], read.stack - 1)
        rewards = _column(steps, "reward", None)
        before, last = _from_critic(values, steps, read, rewards.shape[1:])
    else:
        _check_recorded(values, found)
        steps = packed_for(read, found, ["reward", values] if any(found) else [], 0)
        rewards = _column(steps, "reward", None)
        before = _column(steps, values, rewards.shape[1:])
        last = _last_values(last_values, found, rewards.shape[1:] if len(rewards) else None)[
            [len(episode) > 0 for episode in found]
        ]
    ends = np.cumsum(steps.chunks.lengths) - 1
    is_last = np.zeros(len(before), bool)
    is_last[ends] = True
    after = np.roll(before, -1, 0)
    after[ends] = last.reshape(len(ends), *after.shape[1:])
    after[ends[steps.chunks.terminated]] = 0
    advantages, targets = estimates(rewards, before, after, is_last, gamma, lam)
    _set_columns(found, {"advantage": advantages, "value_target": targets})


def _from_critic(
    critic: Callable[[Any], Any], steps: PackedSteps, read: Transitions, shape: tuple[int, ...]
) -> tuple[Array, Array]:
    """The values of the observations that steps start from, and of the last ones. The critic sees them in order."""
    rows = steps.own_rows()
    if not len(rows):
        return np.zeros(0), np.zeros(0)
    ends = np.cumsum(steps.chunks.lengths)
    if read.stack == 1:
        frames = np.insert(rows, ends, steps.size + np.arange(len(ends)))
    else:
        frames = read.frames(steps, rows)
        frames = np.insert(frames[:, :-1], ends, frames[ends - 1, 1:], 0)
    every = floats(critic(window(steps.stores["obs"], frames)), "the result of values", len(frames), shape)
    lasts = ends + np.arange(len(ends))
    return np.delete(every, lasts, 0), every[lasts]


def _check_recorded(name: Any, episodes: list[SingleAgentEpisode]) -> None:
    if not isinstance(name, str):
        raise TypeError(f"values: expected a function or the name of an extra field, found {shown(name)}")
    for episode in episodes:
        if len(episode) and name != "reward" and name not in episode.extra_model_outputs:
            raise KeyError(no_extra(episode, name))


def _column(steps: PackedSteps, name: str, shape: tuple[int, ...] | None) -> Array:
    rows = steps.own_rows()
    return floats(steps.stores[name].gather(rows), name, len(rows), shape) if len(rows) else np.zeros(0)


def _last_values(given: Any, episodes: list[SingleAgentEpisode], shape: tuple[int, ...] | None) -> Array:
    if given is not None:
        return floats(given, "last_values, one for each episode", len(episodes), shape)
    for episode in episodes:
        if len(episode) and not episode.is_terminated:
            raise EpisodeError(f"episode {episode.id_} has not terminated, so it needs a last value; pass last_values=")
    return np.zeros((len(episodes), *(shape or ())))


def _set_columns(episodes: list[SingleAgentEpisode], columns: dict[str, Array]) -> None:
    writes = []
    start = 0
    for episode in episodes:
        stop = start + len(episode)
        writes += [prepare_set_extra(episode, key, column[start:stop], None, False) for key, column in columns.items()]
        start = stop
    commit(*writes)
