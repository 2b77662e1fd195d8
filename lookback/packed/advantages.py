"""`add_advantages`: advantages and value targets as fields of episodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lookback.arguments import number, shown
from lookback.batches.advantages import estimates, floats
from lookback.batches.source import Numbers, Pad
from lookback.batches.transitions import Transitions
from lookback.batches.windows import window
from lookback.commits import commit
from lookback.episodes.selection import AnyEpisodes, report_unowned_reward
from lookback.episodes.single import SingleAgentEpisode
from lookback.errors import EpisodeError
from lookback.items.layout import layout_of_arrays
from lookback.items.steps import extra_names
from lookback.items.structure import LEAF
from lookback.items.values import Array, numbers_in
from lookback.packed.assignment import with_values
from lookback.packed.choice import Chosen, chosen_of
from lookback.packed.collection import EpisodeCollection
from lookback.packed.episodes import Episodes
from lookback.packed.reads import check_can_read
from lookback.packed.teams import Presence, presence_in
from lookback.storage.arrays import ArrayStore
from lookback.text import printable

_BYTES_AT_ONCE = 1 << 23


def add_advantages(
    episodes: AnyEpisodes,
    values: Callable[[Any], Any] | str | None,
    *,
    last_values: Numbers | None = None,
    gamma: float = 0.99,
    lam: float = 0.95,
    stack: int = 1,
    pad: Pad = "zeros",
    agent_ids: Any = None,
) -> None:
    """Give each episode the extra fields `advantage` and `value_target`. Only terminated ones do not bootstrap.

    If a reward is an array, so is a value, and so are the two fields. Of a team, each agent's sum ends at its own
    last step; but given one value per observation, it uses the summed reward.

    Args:
        values: A function from a batch of observations to their values, called once for all episodes, or for each
            block of a dataset; the name of an extra field that holds them; or None for no critic, so that with `lam=1`
            the target is the return to go.
            With None, a sum goes on through the later chunks of its episode that are among these.
        last_values: With a name, the value of each episode's last observation; for multi-agent episodes, of each
            agent's, in the order of `agent_episodes`. It may be left out if all have terminated.
        stack, pad, agent_ids: As in `transitions`.
    """
    _check_arguments(episodes, values, last_values)
    number(gamma, "gamma")
    number(lam, "lam")
    read = Transitions(stack=stack if callable(values) else 1, pad=pad, keys=["obs"])
    needed = [] if values is None else ["obs" if callable(values) else values]
    chosen = chosen_of(episodes, agent_ids, ["reward", *needed], read.stack - 1)
    if chosen.agents is None and any("acted" in episode.extra_model_outputs for episode in chosen.episodes):
        chosen = chosen_of(chosen.episodes, None, ["reward", "acted", "obs", *needed], read.stack - 1)
    rows = chosen.rows()
    ends = chosen.steps.chunks.lengths[chosen.chunks].cumsum() - 1
    rewards = floats(_column(chosen, rows, "reward"), "reward", len(rows), None)
    team = presence_in(chosen.steps, rows) if len(rows) and rewards.ndim > 1 else None
    if team is not None and rewards.shape[2:] == (1,):
        rewards = rewards[..., 0]
    if callable(values):
        is_on_disk = isinstance(episodes, EpisodeCollection) and not isinstance(episodes, Episodes)
        given = (_from_critic_in_blocks if is_on_disk else _from_critic)(values, chosen, rows, ends, read)
    else:
        given = np.zeros_like(rewards) if values is None else _column(chosen, rows, values)
    if team is not None and _is_central(given, rewards):
        rewards, team = rewards.sum(1), None
    shape = rewards.shape[1:]
    if callable(values):
        every = floats(given, "the result of values", len(rows) + len(ends), shape)
        lasts = ends + 1 + np.arange(len(ends))
        before, last = np.delete(every, lasts, 0), every[lasts]
    elif values is None:
        before, last = given, np.zeros((len(ends), *shape))
    else:
        before = floats(given, values, len(rows), shape)
        last = _last_values(last_values, chosen, shape if len(rows) else None)
    is_last = np.zeros(len(rows), bool)
    is_last[ends] = True
    after = np.empty_like(before)
    after[:-1] = before[1:]
    after[ends] = last.reshape(len(ends), *after.shape[1:])
    after[ends[chosen.steps.chunks.terminated[chosen.chunks]]] = 0
    if team is None and values is not None:
        found = estimates(rewards, before, after, is_last, gamma, lam)
    else:
        order, is_end = chosen.by_episode()
        rewards, before, after = rewards[order], before[order], after[order]
        is_last = is_end if values is None else is_last[order]  # With no critic, a sum goes on into the next chunk.
        if team is None:
            found = estimates(rewards, before, after, is_last, gamma, lam)
        else:
            team = Presence(team.acted[order], team.bootstraps[order])
            rewards = _at_own_steps(rewards, team.owners(is_end), chosen, rows[order], is_end)
            stored = values if isinstance(values, str) else None
            found = team.estimates(rewards, before, after, is_last, gamma, lam, stored)
        for column in found:
            column[order] = column.copy()
    columns = dict(zip(("advantage", "value_target"), found, strict=True))
    if isinstance(episodes, EpisodeCollection):
        stores = {key: with_values(chosen.steps, key, _stored(own), rows) for key, own in columns.items()}
        episodes._set_columns(chosen.steps, stores)
    else:
        _set_in_each(chosen.episodes, columns)


def _check_arguments(episodes: Any, values: Any, last_values: Any) -> None:
    if isinstance(episodes, EpisodeCollection):
        episodes._check_writable()
    if not (values is None or callable(values) or isinstance(values, str)):
        raise TypeError(f"values: expected a function, the name of an extra field or None, found {shown(values)}")
    if last_values is not None and not isinstance(values, str):
        why = "there is no critic" if values is None else "the function gives the last values too"
        raise ValueError(f"last_values: expected None, because {why}")


def _is_central(values: Any, rewards: Array) -> bool:
    """Whether a team's values are one per observation, and not one per agent."""
    array = numbers_in(values)
    return array is not None and array.shape[1:] in (rewards.shape[2:], (*rewards.shape[2:], 1))


def _at_own_steps(rewards: Array, owners: Array, chosen: Chosen, rows: Array, is_end: Array) -> Array:
    """A team's rewards, each at the step that `owners` names for it."""
    places, agents = np.nonzero(rewards.reshape(*owners.shape, -1).any(2))
    is_owned = owners[places, agents] >= 0
    if not is_owned.all():
        _refuse_unless_whole(chosen, rows, is_end, places[~is_owned], agents[~is_owned])
    places, agents = places[is_owned], agents[is_owned]
    moved = np.zeros_like(rewards)
    np.add.at(moved, (owners[places, agents], agents), rewards[places, agents])
    return moved


def _refuse_unless_whole(chosen: Chosen, rows: Array, is_end: Array, places: Array, agents: Array) -> None:
    """These agents were paid at these places, and have no step here. In a whole episode they have none at all."""
    steps, ends = chosen.steps, np.flatnonzero(is_end)
    episodes = ends.searchsorted(places)
    firsts, lasts = steps.chunk_of(rows[np.append(0, ends + 1)[episodes]]), steps.chunk_of(rows[ends[episodes]])
    is_whole = (steps.chunks.t_started[firsts] == 0) & (steps.chunks.terminated | steps.chunks.truncated)[lasts]
    worst = int(is_whole.argmin())
    report_unowned_reward(f"agent {agents[worst]} of episode {chosen.id_of(int(firsts[worst]))}", bool(is_whole[worst]))


def _from_critic(critic: Callable[[Any], Any], chosen: Chosen, rows: Array, ends: Array, read: Transitions) -> Any:
    """The values of the observations of these rows, and of the last ones after the `ends` among them, in order."""
    steps = chosen.steps
    check_can_read(read, chosen, rows)
    if not len(rows):
        return np.zeros(0)
    if read.stack == 1:
        frames = np.insert(rows, ends + 1, steps.after(rows[ends]))
    else:
        frames = read.frames(steps, rows)
        frames = np.insert(frames[:, :-1], ends + 1, frames[ends, 1:], 0)
    return critic(window(steps.stores["obs"], frames))


def _from_critic_in_blocks(
    critic: Callable[[Any], Any], chosen: Chosen, rows: Array, ends: Array, read: Transitions
) -> Array:
    """As `_from_critic`, for observations that need not fit in memory."""
    size = max(_BYTES_AT_ONCE // max(chosen.steps.columns["obs"].layout.item_bytes * read.stack, 1), 1)
    found = []
    for start in range(0, len(rows), size):
        own, own_ends = rows[start : start + size], ends[slice(*ends.searchsorted([start, start + size]))] - start
        given = _from_critic(critic, chosen, own, own_ends, read)
        found.append(np.array(floats(given, "the result of values", len(own) + len(own_ends), None)))
    return np.concatenate(found) if found else np.zeros(0)


def _column(chosen: Chosen, rows: Array, name: str) -> Any:
    columns = chosen.steps.columns
    if not len(rows):
        return np.zeros(0)
    if name not in columns:
        episode = chosen.id_of(int(chosen.chunks[0]))
        raise KeyError(printable(f"episode {episode} has no extra {name!r}, only {extra_names(columns)}"))
    return columns[name].gather(rows)


def _last_values(given: Any, chosen: Chosen, shape: tuple[int, ...] | None) -> Array:
    """The value of the last observation of each episode that has steps."""
    if given is not None:
        return floats(
            given,
            "last_values, one for each episode (as in last_obs, and not one per env)",
            len(chosen.has_steps),
            shape,
        )[chosen.has_steps]
    if len(going_on := chosen.chunks[~chosen.steps.chunks.terminated[chosen.chunks]]):
        episode = chosen.id_of(int(going_on[0]))
        raise EpisodeError(
            f"episode {episode} has not terminated, so it needs a last value; pass last_values=, the values of last_obs"
        )
    return np.zeros((len(chosen.chunks), *(shape or ())))


def _stored(column: Array) -> ArrayStore:
    return ArrayStore(layout_of_arrays(LEAF, [column]), [column], len(column))


def _set_in_each(episodes: list[SingleAgentEpisode], columns: dict[str, Array]) -> None:
    writes = []
    start = 0
    for episode in episodes:
        stop = start + len(episode)
        writes += [
            episode._plan_set_extra(key, column[start:stop], None, False).write for key, column in columns.items()
        ]
        start = stop
    commit(*writes)
