"""Which column of a table means what."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from lookback.arguments import mapping, shown

KNOWN = {
    "obs": ("observations", "observation.state"),
    "next_obs": ("next_observations", "new_obs"),
    "action": ("actions",),
    "reward": ("rewards", "next.reward"),
    "terminated": ("terminals", "terminateds", "terminations"),
    "truncated": ("timeouts", "truncateds", "truncations"),
    "done": ("dones", "next.done", "episode_terminals"),
    "episode": ("eps_id", "episode_index"),
    "first": ("episode_starts",),
    "t": (),
}
_NEEDED = ("obs", "action")
_BOUNDARIES = ("next_obs", "terminated", "truncated", "done", "episode", "first", "t")
_LIKELY = {
    "reward": r"(\b|_)rew|^r$",
    "episode": r"^(ep|eps|episodes?|traj|trajectory)_?(id|ids|idx|no|num|number)?$",
    "terminated": r"terminal|terminat",
    "truncated": r"truncat|timeout",
    "done": r"(\b|_)done|is_last",
    "first": r"is_first",
}


def names_in(table: Any) -> list[Any]:
    """The names of a table's columns."""
    if isinstance(table, Mapping):
        return list(table)
    listed = (getattr(table, "column_names", None), getattr(table, "columns", None))
    names = next(
        (own for own in (*listed, getattr(getattr(table, "dtype", None), "names", None)) if own is not None), None
    )
    if names is None:
        raise TypeError(
            f"columns: expected a dict of columns, an opened .npz or HDF5 file, or a table; found {shown(table)}"
        )
    doubled = [name for name, count in Counter(names).items() if count > 1]
    if doubled:
        raise ValueError(f"expected each column once, found {doubled[0]!r} several times among {list(names)}")
    return list(names)


def meanings(found: list[Any], names: Any) -> dict[str, Any]:
    """The name of the column that stands for each of our names, such as "obs"."""
    given = mapping(names, "names")
    for ours, theirs in given.items():
        if ours not in KNOWN:
            raise ValueError(f"names: expected keys among {list(KNOWN)}, found {ours!r}")
        if isinstance(theirs, (list, dict)):
            raise TypeError(
                f"names: expected one column for {ours!r}, found {shown(theirs)}; stack or nest them into one first"
            )
        if theirs is not None and theirs not in found:
            raise ValueError(f"names: expected a column {theirs!r} for {ours!r}, found {found}")
    result = {ours: theirs for ours, theirs in given.items() if theirs is not None}
    for ours, others in KNOWN.items():
        matches = [name for name in (ours, *others) if name in found and name not in given.values()]
        if ours not in given and len(matches) > 1:
            raise ValueError(
                f"expected one column for {ours!r}, found {matches} among {found}; "
                f"choose with names={{{ours!r}: {matches[0]!r}}}"
            )
        if ours not in given and matches:
            result[ours] = matches[0]
        if ours in _NEEDED and ours not in result:
            raise ValueError(
                f"expected a column for {ours!r}, named any of {[ours, *others]}, found {found}; "
                f"say which it is with names={{{ours!r}: ...}}"
            )
    _refuse_near_misses([name for name in found if name not in result.values()], {*result, *given})
    return result


def _refuse_near_misses(others: list[Any], settled: set[str]) -> None:
    """Refuse a column whose name suggests a reward or an episode's end, if no other column gives that."""
    for ours, pattern in _LIKELY.items():
        is_settled = ours in settled if ours == "reward" else not settled.isdisjoint(_BOUNDARIES)
        for name in () if is_settled else [name for name in others if re.search(pattern, str(name).lower())]:
            outcome = "all rewards would be 0" if ours == "reward" else "all rows would be one episode"
            raise ValueError(
                f"the column {name!r} has no known meaning, so {outcome}; give it one with "
                f"names={{{ours!r}: {name!r}}}, or say that this is right with names={{{ours!r}: None}}"
            )
