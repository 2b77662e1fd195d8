"""What `lookback show` says of all the episodes in a file."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.cli.entries import Entries
from lookback.episodes.episode import status
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.items.columns import finite_rows
from lookback.items.descriptions import cell
from lookback.items.structure import place
from lookback.items.trees import all_leaves
from lookback.items.values import object_array
from lookback.packed.collection import EpisodeCollection
from lookback.storage.arrays import ArrayStore
from lookback.text import counted
from lookback.views import Row, Table, shown_positions

Facts = dict[str, Any]

_MOST_PLACES = 5


def all_facts(entries: Entries) -> list[Facts]:
    groups = (map(facts_of, own) if isinstance(own, list) else _of_collection(own) for own in entries.groups)
    return [facts for group in groups for facts in group]


def facts_of(entry: Any) -> Facts:
    finite = {"finite": not any(not_finite(entry))}
    if isinstance(entry, InfiniteLookbackBuffer):
        return {"steps": len(entry), "lookback": entry.lookback} | finite
    facts = {"id": entry.id_, "steps": len(entry), "return": entry.get_return(), "ended": entry._status()} | finite
    if isinstance(entry, MultiAgentEpisode):
        own = {"lookback": entry._lookback, "t_started": entry.env_t_started}
        return facts | own | {"agents": list(entry.agent_episodes)}
    return facts | {"lookback": entry.actions.lookback, "t_started": entry.t_started}


def not_finite(entry: Any) -> Iterator[str]:
    """For each leaf that has a NaN or an infinity, where the first is."""
    if isinstance(entry, InfiniteLookbackBuffer):
        yield from (f"{name} at index {index}" for name, index in _in_buffer(entry, "item"))
    elif isinstance(entry, MultiAgentEpisode):
        for agent, own in entry.agent_episodes.items():
            yield from (f"{where} of agent {agent!r}" for where in not_finite(own))
    else:
        fields = {"obs": entry.observations, "action": entry.actions, "reward": entry.rewards}
        for key, buffer in (fields | entry.extra_model_outputs).items():
            yield from (f"{name} at t={entry.t_started + index}" for name, index in _in_buffer(buffer, str(key)))


def summary_lines(entries: Entries, facts: list[Facts], noun: str) -> Iterator[str]:
    for name, key in (("length", "steps"), ("return", "return")):
        values = np.array([_number(own.get(key, np.nan)) for own in facts])
        if len(numbers := np.flatnonzero(np.isfinite(values))):
            least, most = numbers[values[numbers].argmin()], numbers[values[numbers].argmax()]
            yield (
                f"{name}: mean {values[numbers].mean():.6g}, median {np.median(values[numbers]):.6g}, "
                f"min {values[least]:.6g} ({noun} {least}), max {values[most]:.6g} ({noun} {most})"
            )
    hit = [number for number, own in enumerate(facts) if not own["finite"]]
    if hit:
        yield f"NaN or infinity in {counted(len(hit), noun)}: {reprlib.repr(hit)[1:-1]}"
    for number in hit[:_MOST_PLACES]:
        yield f"  {noun} {number}: {', '.join(not_finite(entries[number]))}"


def sorted_numbers(facts: list[Facts], by: str | None) -> list[int]:
    """Lowest first, and a NaN last."""
    key = "steps" if by == "length" else by
    values = [0 if key is None else _number(own.get(key, np.nan)) for own in facts]
    return np.argsort(values, kind="stable").tolist()  # type: ignore[no-any-return]


def table_of_facts(facts: list[Facts], numbers: list[int], noun: str) -> Table:
    table = Table([noun, "steps", "lookback", "return", "ended", ""], [])
    for position in shown_positions(0, len(numbers), False):
        if position is None:
            table.add_gap()
            continue
        own = facts[numbers[position]]
        cells = [fact if isinstance(fact := own.get(key, ""), str) else cell(fact) for key in table.header[1:-1]]
        table.rows.append(Row([str(numbers[position]), *cells, "" if own["finite"] else "NaN or infinity"]))
    return table


def _of_collection(episodes: EpisodeCollection) -> Iterator[Facts]:
    table, chunks = episodes.table("episode"), episodes._current().steps.chunks
    columns = {
        "id": table["id"].tolist(),
        "steps": table["length"].tolist(),
        "return": episodes.returns.tolist(),
        "ended": list(map(status, *chunks.flags)),
        "finite": table["finite"].tolist(),
        "lookback": chunks.lookbacks.tolist(),
        "t_started": chunks.t_started.tolist(),
    }
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _in_buffer(buffer: InfiniteLookbackBuffer, name: str) -> Iterator[tuple[str, int]]:
    store = buffer._store
    if isinstance(store, ArrayStore):
        leaves = dict(zip(store.layout.paths, store.leaves(), strict=True))
    else:
        leaves = {(): object_array(store.entries())}
    for path, leaf in leaves.items():
        if not (finite := finite_rows([leaf[buffer.lookback :]])).all():
            yield place(name, path), int(finite.argmin())


def _number(value: Any) -> float:
    """Several objectives count as their sum."""
    if isinstance(value, (int, float)):
        return value
    with np.errstate(invalid="ignore"):
        return float(sum(np.sum(leaf) for leaf in all_leaves(value)))
