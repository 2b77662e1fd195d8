"""Signs in a table's values that it would be misread. Each is an error that says how to settle it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from lookback.items.values import Array
from lookback.packed.flat import marks
from lookback.packed.flat.names import BOUNDARIES, Meanings, plain_name
from lookback.packed.flat.readers import Reader, reader_if_usable
from lookback.packed.flat.values import CellError
from lookback.packed.steps import without
from lookback.text import printable

_OF_AN_ENV = re.compile(r"(env|agent|worker)_?(id|idx|index)|env")
_OF_A_STEP = re.compile(r"(episode_|ep_)?(time_?)?step(_id|_idx|_index)?")


def refuse_rows_of_many_steps(readers: Mapping[str, Reader], meanings: Meanings) -> None:
    """Refuse arrays whose second axis looks like time, or like envs, unless the user has named the rewards."""
    if "reward" in meanings.given or "reward" not in readers:
        return
    reward, action, obs = (
        {leaf.shape[:1] for leaf in readers[key].layout.leaves} for key in ("reward", "action", "obs")
    )
    length = max(reward)[0] if max(reward) else 0
    if length < 2 or action != {(length,)} or all(len(leaf.shape) < 2 for leaf in readers["obs"].layout.leaves):
        return
    if obs == {(length + 1,)} or (obs == {(length,)} and readers.keys().isdisjoint(BOUNDARIES)):
        raise ValueError(
            f"expected a row per step, found {length} rewards and {length} actions in each row. If a row is an "
            "episode, join the rows and add a column of ids; if the axes are time and envs, use Collector.extend; "
            + printable(f"if a step has several rewards, pass names={{'reward': {meanings.sources['reward']!r}}}")
        )


def refuse_mixed_episodes(meanings: Meanings, firsts: Array, size: int) -> None:
    """Refuse a column that shows that what begins at `firsts` is not one episode of one env."""
    others = {name: meanings.columns[name] for name in meanings.others if meanings.columns[name].size == size}
    envs = {name: own for name, own in others.items() if _OF_AN_ENV.fullmatch(plain_name(name))}
    if "env" in meanings.given:
        envs = {meanings.sources["env"]: meanings.known["env"]} if "env" in meanings.known else {}
    for name, column in envs.items():
        reader = reader_if_usable(column, name, "name")
        changes = [] if reader is None else [row for row, _ in marks.runs_of(reader)]
        if len(within := without(np.array(changes, np.int64), firsts)):
            ids: list[Any] = [name, *filter(None, [meanings.sources.get("episode")])]
            cure = f"names={{'episode': {ids}}}" if ids[1:] else f"names={{'episode': {name!r}}} and split=True"
            raise CellError(
                f"{name!r} changes within an episode, in {{row}}, as if the rows of several envs or agents were mixed; "
                f"sort the rows by it and pass {cure}, or say that this is right with names={{'env': None}}",
                int(within[0]),
            )
    for name in () if "t" in meanings.given or "t" in meanings.known else others:
        reader = reader_if_usable(others[name], name, "extra") if _OF_A_STEP.fullmatch(plain_name(name)) else None
        if reader is not None and len(within := without(_restarts_in(reader), firsts)):
            raise CellError(
                f"{name!r} falls in {{row}}, where nothing else begins an episode; if it is each step's number within "
                f"its episode, pass names={{'t': {name!r}}}, or else names={{'t': None}}",
                int(within[0]),
            )


def _restarts_in(reader: Reader) -> Array:
    """The rows whose number is less than the one before."""
    rows = [np.zeros(0, np.int64)]
    for start, stop in reader.blocks() if reader.layout.is_array and not reader.layout.leaves[0].shape else ():
        (values,) = reader.leaves(first := max(start - 1, 0), stop)
        rows.append(first + 1 + np.flatnonzero(values[1:] < values[:-1]))
    return np.concatenate(rows)
