"""An episode as a table with a row per step."""

from __future__ import annotations

from typing import Any

from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.display.tables import Row, Table, cell, shown_positions
from lookback.episodes.access import FieldAccess


def step_cells(episode: FieldAccess, position: int, extras: list[Any]) -> list[str]:
    """The observation at this position, and the step from it if there is one."""

    def at(buffer: InfiniteLookbackBuffer | None) -> str:
        return cell(buffer._store.item(position)) if buffer is not None and position < buffer._store.size else ""

    buffers = [episode.observations, episode.actions, episode.rewards, *map(episode.extra_model_outputs.get, extras)]
    info = at(episode.infos)
    return [*map(at, buffers), "" if info == "{}" else info]


def single_table(episode: FieldAccess, t_started: int, everything: bool) -> Table:
    extras, lookback = list(episode.extra_model_outputs), episode.actions.lookback
    header, rows = ["t", "obs", "action", "reward", *map(str, extras), "info"], []
    for position in shown_positions(lookback, episode.observations.len_incl_lookback(), everything):
        if position is None:
            rows.append(Row(["..."] + [""] * (len(header) - 1)))
        else:
            rows.append(
                Row([str(t_started + position - lookback), *step_cells(episode, position, extras)], position < lookback)
            )
    return Table(header, rows)


def multi_table(tracks: dict[Any, Any], everything: bool) -> Table:
    """A row for each observation of each agent, by env step."""
    extras = list({key: None for track in tracks.values() for key in track.episode.extra_model_outputs})
    header, rows = ["env_t", "agent", "obs", "action", "reward", *map(str, extras), "info"], []
    places = [
        (position >= track.episode.actions.lookback, time, order, position, agent)
        for order, (agent, track) in enumerate(tracks.items())
        for position, time in enumerate(track.seen)
    ]
    places.sort(key=lambda place: place[:3])
    for index in shown_positions(sum(not place[0] for place in places), len(places), everything):
        if index is None:
            rows.append(Row(["..."] + [""] * (len(header) - 1)))
            continue
        is_own, time, _, position, agent = places[index]
        track = tracks[agent]
        cells = step_cells(track.episode, position, extras)
        if track.open is not None and position == len(track.seen) - 1:
            cells[1:3] = f"{cell(track.open.action)} (open)", f"{cell(track.hanging_total())} so far"
        rows.append(Row([str(time), str(agent)[:40], *cells], not is_own))
    return Table(header, rows)
