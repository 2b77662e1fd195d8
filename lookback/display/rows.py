"""Any of our objects as a table, with a row per item, step or episode."""

from __future__ import annotations

from typing import Any

import numpy as np

from lookback.batches.tables import returns_of
from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.display.tables import Row, Table, shown_positions
from lookback.episodes.lifecycle import status
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.describing import cell
from lookback.items.steps import CORE
from lookback.packed.collection import EpisodeCollection, current_of
from lookback.replay.buffer import ReplayBuffer, ring_of

_MOST_AGENT_CHARACTERS = 40


def html_of(value: Any) -> str:
    """What a notebook shows."""
    if isinstance(value, EpisodeCollection):
        return _collection_table(value).html(repr(value))
    return (_replay_table(value) if isinstance(value, ReplayBuffer) else table_of(value, False)).html(repr(value))


def table_of(value: InfiniteLookbackBuffer | SingleAgentEpisode | MultiAgentEpisode, everything: bool) -> Table:
    """All rows or, of many, those at the edges."""
    if isinstance(value, InfiniteLookbackBuffer):
        return _buffer_table(value, everything)
    if isinstance(value, SingleAgentEpisode):
        return _single_table(value, everything)
    return _multi_table(value, everything)


def _collection_table(episodes: EpisodeCollection) -> Table:
    numbers = shown_positions(0, len(episodes), False)
    chosen = np.array([number for number in numbers if number is not None], np.int64)
    steps, labels = current_of(episodes).selected(chosen)  # So only their rewards are read.
    returns = returns_of(steps, steps.chunk_of, len(chosen))
    agents = labels.values("agent_id")
    facts = zip(labels.values("id"), agents, returns, *steps.chunks, strict=True)
    has_agents = any(agent is not None for agent in agents)
    table = Table(["episode", "steps", "return", "ended", "t", "id", *(["agent"] if has_agents else [])], [])
    for number in numbers:
        if number is None:
            table.add_gap()
            continue
        id_, agent, total, length, _, start, *flags = next(facts)
        cells = [str(number), str(length), cell(total), status(*flags), f"{start}..{start + length}", cell(id_)]
        table.rows.append(Row([*cells, cell(agent)] if has_agents else cells))
    return table


def _replay_table(replay: ReplayBuffer) -> Table:
    """Its oldest and its newest steps."""
    ring = ring_of(replay)
    keys = [key for key in dict.fromkeys([*CORE, *ring.stores]) if key in ring.stores]
    table = Table(["id", "episode", "t", *map(str, keys)], [])
    for position in shown_positions(0, ring.size, False):
        if position is None:
            table.add_gap()
            continue
        row = ring.rows_of(np.array([ring.oldest + position]))
        facts = [str(ring.fact(name, row)[0]) for name in ("step_id", "episode", "t")]
        values = [store.layout.read(store.take(row), 0) for store in map(ring.stores.__getitem__, keys)]
        table.rows.append(Row([*facts, *map(cell, values)]))
    return table


def _buffer_table(buffer: InfiniteLookbackBuffer, everything: bool) -> Table:
    table, lookback = Table(["index", "item"], []), buffer.lookback
    for position in shown_positions(lookback, buffer.len_incl_lookback(), everything):
        if position is None:
            table.add_gap()
        else:
            table.rows.append(Row([str(position - lookback), _cell_at(buffer, position)], position < lookback))
    return table


def _single_table(episode: SingleAgentEpisode, everything: bool) -> Table:
    extras, lookback = list(episode.extra_model_outputs), episode.actions.lookback
    table = Table(["t", "obs", "action", "reward", *map(str, extras), "info"], [])
    for position in shown_positions(lookback, episode.observations.len_incl_lookback(), everything):
        if position is None:
            table.add_gap()
        else:
            t = episode.t_started + position - lookback
            table.rows.append(Row([str(t), *_step_cells(episode, position, extras)], position < lookback))
    return table


def _multi_table(episode: MultiAgentEpisode, everything: bool) -> Table:
    """A row for each observation of each agent, by env step."""
    tracks = episode._tracks
    extras = list({key: None for track in tracks.values() for key in track.episode.extra_model_outputs})
    table = Table(["env_t", "agent", "obs", "action", "reward", *map(str, extras), "info"], [])
    places = [
        (position >= track.episode.actions.lookback, time, order, position, agent)
        for order, (agent, track) in enumerate(tracks.items())
        for position, time in enumerate(track.seen)
    ]
    places.sort(key=lambda place: place[:3])
    for index in shown_positions(sum(not place[0] for place in places), len(places), everything):
        if index is None:
            table.add_gap()
            continue
        is_own, time, _, position, agent = places[index]
        track = tracks[agent]
        cells = _step_cells(track.episode, position, extras)
        if track.open is not None and position == len(track.seen) - 1:
            cells[1:3] = f"{cell(track.open.action)} (open)", f"{cell(track.hanging_total())} so far"
        table.rows.append(Row([str(time), str(agent)[:_MOST_AGENT_CHARACTERS], *cells], not is_own))
    return table


def _step_cells(episode: SingleAgentEpisode, position: int, extras: list[Any]) -> list[str]:
    """The observation at this position, and the step from it if there is one."""
    buffers = [episode.observations, episode.actions, episode.rewards, *map(episode.extra_model_outputs.get, extras)]
    info = _cell_at(episode.infos, position)
    return [*(_cell_at(buffer, position) for buffer in buffers), "" if info == "{}" else info]


def _cell_at(buffer: InfiniteLookbackBuffer | None, position: int) -> str:
    if buffer is None or position >= buffer.len_incl_lookback():
        return ""
    return cell(buffer._store.item(position))
