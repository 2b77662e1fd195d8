"""The few facts by which people tell episodes apart, for lists and plots of many."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from lookback.batches.columns import Column
from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.episodes.episode import status
from lookback.episodes.fields import ATTRIBUTES
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.accessors import Leaf
from lookback.items.cameras import is_camera
from lookback.items.paths import dotted
from lookback.items.trees import all_leaves
from lookback.items.values import Array
from lookback.packed.collection import EpisodeCollection
from lookback.storage.arrays import ArrayStore

Entry = SingleAgentEpisode | MultiAgentEpisode | InfiniteLookbackBuffer
Facts = dict[str, Any]  # `lookback show --json` prints them as they are.
Ranges = dict[str, Array]  # By the name of a leaf, a row for each episode: its least and its largest finite number.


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
    table, (steps, metadata) = episodes.table("episode"), episodes._current()
    columns = {
        "id": table["id"].tolist(),
        "steps": table["length"].tolist(),
        "return": episodes.returns.tolist(),
        "ended": list(map(status, *steps.chunks.flags)),
        "finite": table["finite"].tolist(),
        "lookback": steps.chunks.lookbacks.tolist(),
        "t_started": steps.chunks.t_started.tolist(),
        "labels": metadata.custom_data(),
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def places_not_finite(entry: Entry) -> list[str]:
    """For each leaf that has a NaN or an infinity, where the first is, as in "obs.pos[2] at t=57"."""
    if isinstance(entry, InfiniteLookbackBuffer):
        return [f"{dotted('item', path)} at index {at - entry.lookback}" for path, at in entry._not_finite().items()]
    places = []
    for episode, step_at in _own_episodes(entry):
        leaves = dict(_float_leaves(episode))
        for name, position in episode._not_finite().items():
            index = position - episode.actions.lookback
            within = np.argwhere(~np.isfinite(leaves[name][index]))[0].tolist() if name in leaves else []
            places.append(f"{name}{within or ''} at {step_at(index)}")
    return places


def ranges_of(entries: Sequence[Entry]) -> Ranges:
    """The ranges of the observations, actions and rewards of these episodes. Cameras and integers are left out."""
    ranges: Ranges = defaultdict(partial(np.full, (len(entries), 2), np.nan))
    for number, entry in enumerate(entries):
        for episode, _ in _own_episodes(entry):
            for name, rows in _float_leaves(episode):
                _widen(ranges[name], np.full(len(rows), number), rows)
    return dict(ranges)


def ranges_of_collection(episodes: EpisodeCollection) -> Ranges:
    """`ranges_of` for packed episodes, which are read a block at a time."""
    contents, ranges = episodes._current(), {}
    begun, stops = np.flatnonzero(contents.metadata.values("is_reset")), contents.steps.chunks.lengths.cumsum()
    for key in ATTRIBUTES if len(begun) else ():
        column = Column(contents.steps, key)
        for index, (path, leaf) in enumerate(zip(column.layout.paths, column.layout.leaves, strict=True)):
            if not _has_range(leaf):
                continue
            ranges[dotted(key, path)] = found = np.full((len(stops), 2), np.nan)
            start = 0
            for rows in column.blocks_of_leaf(index):
                _widen(found, stops.searchsorted(np.arange(start, start + len(rows)), "right"), rows)
                start += len(rows)
            if key == "obs":
                _widen(found, begun, contents.last_obs.take_leaf(index, begun))
    return ranges


def place_of_value(entry: Entry, name: str, value: float) -> str:
    """The first step at which this leaf of an episode has this value, as in "t=57"."""
    for episode, step_at in _own_episodes(entry):
        rows = dict(_float_leaves(episode)).get(name, np.zeros(0))
        for index, *_ in np.argwhere(rows.astype(float) == value)[:1]:
            return step_at(int(index))
    raise ValueError(f"expected {value} in {name}, found it nowhere")


def _own_episodes(entry: Entry) -> Iterator[tuple[SingleAgentEpisode, Callable[[int], str]]]:
    """The single-agent episodes of an entry, each with a function that names the step at one of its indices."""
    if isinstance(entry, SingleAgentEpisode):
        yield entry, lambda index: _step_text("t", entry.t_started + index, entry.t_started)
    elif isinstance(entry, MultiAgentEpisode):
        for agent, own in entry.agent_episodes.items():
            yield own, partial(_agents_step_text, entry, agent)


def _agents_step_text(episode: MultiAgentEpisode, agent: Any, index: int) -> str:
    time = episode._tracks[agent].seen[episode.agent_episodes[agent].actions.lookback + index]
    return f"{_step_text('env_t', time, episode.env_t_started)} of agent {agent!r}"


def _step_text(name: str, time: int, start: int) -> str:
    """A step's time, and its index in a chunk that starts later than its episode."""
    return f"{name}={time} (index {time - start})" if start else f"{name}={time}"


def _has_range(leaf: Leaf) -> bool:
    return leaf.dtype.kind == "f" and all(leaf.shape) and not is_camera(leaf)


def _float_leaves(episode: SingleAgentEpisode) -> Iterator[tuple[str, Array]]:
    """The name and the rows, after the lookback, of each leaf that has a range."""
    for key in ATTRIBUTES:
        buffer = episode._buffer_at(key)
        if isinstance(store := buffer._store, ArrayStore) and len(buffer):
            for path, leaf, rows in zip(store.layout.paths, store.layout.leaves, store.leaves(), strict=True):
                if _has_range(leaf):
                    yield dotted(key, path), rows[buffer.lookback :]


def _widen(ranges: Array, owners: Array, rows: Array) -> None:
    """Widen the range of each row's episode, so that it holds the row's finite numbers."""
    numbers = np.where(np.isfinite(rows), rows, np.nan).reshape(len(rows), -1)
    np.fmin.at(ranges[:, 0], owners, np.fmin.reduce(numbers, 1).astype(float))
    np.fmax.at(ranges[:, 1], owners, np.fmax.reduce(numbers, 1).astype(float))


def column_of_fact(facts: list[Facts], key: str) -> Array:
    """One fact of each episode as a float, or NaN where it is missing. Several objectives count as their sum."""
    return np.array([_total(own.get(key, np.nan)) for own in facts], float)


def _total(value: Any) -> float:
    if isinstance(value, (int, float)):
        return value
    with np.errstate(invalid="ignore"):
        return float(sum(np.sum(leaf) for leaf in all_leaves(value)))
