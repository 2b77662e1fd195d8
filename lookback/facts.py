"""The few facts by which people tell episodes apart, for lists and plots of many."""

from __future__ import annotations

from typing import Any

import numpy as np

from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.episodes.episode import status
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.paths import dotted
from lookback.items.trees import all_leaves
from lookback.items.values import Array
from lookback.packed.collection import EpisodeCollection

Entry = SingleAgentEpisode | MultiAgentEpisode | InfiniteLookbackBuffer
Facts = dict[str, Any]  # `lookback show --json` prints them as they are.


def facts_of(entry: Entry) -> Facts:
    """The facts of an episode, or those that a buffer has."""
    finite = {"finite": not places_not_finite(entry)}
    if isinstance(entry, InfiniteLookbackBuffer):
        return {"steps": len(entry), "lookback": entry.lookback} | finite
    facts = {"id": entry.id_, "steps": len(entry), "return": entry.get_return(), "ended": entry._status()} | finite
    if isinstance(entry, MultiAgentEpisode):
        facts |= {"lookback": entry._lookback, "t_started": entry.env_t_started, "agents": list(entry.agent_episodes)}
    else:
        facts |= {"lookback": entry.actions.lookback, "t_started": entry.t_started}
    return facts | {"labels": entry.custom_data}


def facts_of_collection(episodes: EpisodeCollection) -> list[Facts]:
    """`facts_of` for each of some packed episodes, none of which is unpacked."""
    episodes = episodes._as_it_is_now()
    table, (steps, labels) = episodes.table("episode"), episodes._current()
    columns = {
        "id": table["id"].tolist(),
        "steps": table["length"].tolist(),
        "return": episodes.returns.tolist(),
        "ended": list(map(status, *steps.chunks.flags)),
        "finite": table["finite"].tolist(),
        "lookback": steps.chunks.lookbacks.tolist(),
        "t_started": steps.chunks.t_started.tolist(),
        "labels": labels.custom_data(),
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def places_not_finite(entry: Entry) -> list[str]:
    """For each leaf that has a NaN or an infinity, where the first is, as in "obs.pos at t=57"."""
    if isinstance(entry, InfiniteLookbackBuffer):
        return [f"{dotted('item', path)} at index {at - entry.lookback}" for path, at in entry._not_finite().items()]
    if isinstance(entry, MultiAgentEpisode):
        by_agent = {agent: places_not_finite(own) for agent, own in entry.agent_episodes.items()}
        return [f"{place} of agent {agent!r}" for agent, places in by_agent.items() for place in places]
    first = entry.t_started - entry.actions.lookback
    return [f"{name} at t={first + position}" for name, position in entry._not_finite().items()]


def column_of_fact(facts: list[Facts], key: str) -> Array:
    """One fact of each episode as a float, or NaN where it is missing. Several objectives count as their sum."""
    return np.array([_total(own.get(key, np.nan)) for own in facts], float)


def _total(value: Any) -> float:
    if isinstance(value, (int, float)):
        return value
    with np.errstate(invalid="ignore"):
        return float(sum(np.sum(leaf) for leaf in all_leaves(value)))
