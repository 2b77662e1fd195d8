"""Known columns that a table lacks, but that follow from others of its columns."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from lookback.packed.flat import marks
from lookback.packed.flat.columns import Column, Group, Sliced, cells_in
from lookback.packed.flat.names import Meanings, plain_name
from lookback.packed.flat.readers import reader_if_usable, reader_of

_TIME_LIMIT = "TimeLimit.truncated"
_TIME_LIMIT_AS_TEXT = re.compile(r"""TimeLimit\.truncated['"]: *(np\.)?[Tt]rue""")
_LENGTHS = re.compile(r"(episode|ep|traj|trajectory|path)_?(len|length)|length")


def with_implied(meanings: Meanings) -> Meanings:
    known, sources = dict(meanings.known), dict(meanings.sources)
    settled, size = {*known, *meanings.given}, known["action"].size
    if "not_terminated" in known:
        sources["terminated"] = f"not {sources['not_terminated']}"
        known["terminated"] = _Opposite(known.pop("not_terminated"), sources.pop("not_terminated"))
    for name in meanings.others:
        column, plain = meanings.columns[name], plain_name(name)
        is_open = "done" in known and "truncated" not in {*settled, *known}
        if plain == "info" and is_open and (found := _time_limits_in(column, size)) is not None:
            known["truncated"], sources["truncated"] = found, f"{name}.{_TIME_LIMIT}"
        is_open = {*settled, *known}.isdisjoint(("ends", "episode"))
        if _LENGTHS.fullmatch(plain) and is_open and (found := _ends_from(column, name, size)) is not None:
            known["ends"], sources["ends"] = found, f"the running sum of {name}"
    return meanings._replace(known=known, sources=sources)


class _Opposite(Column):
    """Flags that are set where those of a column are not."""

    is_typed, may_be_text = True, False

    def __init__(self, column: Column, name: str) -> None:
        self.size = column.size
        self._reader = reader_of(column, name)

    def rows(self, start: int, stop: int) -> Any:
        return ~marks.flags_in(self._reader, start, stop)


def _time_limits_in(infos: Column, size: int | None) -> Column | None:
    """Gym and Stable-Baselines3 say in a step's info that its `done` is only a time limit. Most infos lack the key."""
    if isinstance(infos, Group):
        return infos.parts.get(_TIME_LIMIT)
    if infos.size != size or infos.is_typed:
        return None
    flags = np.fromiter(map(_has_time_limit, cells_in(infos)), bool)
    return Sliced(flags, len(flags)) if flags.any() else None


def _has_time_limit(info: Any) -> bool:
    if isinstance(info, dict):
        return bool(info.get(_TIME_LIMIT))
    return isinstance(info, str) and _TIME_LIMIT_AS_TEXT.search(info) is not None


def _ends_from(lengths: Column, name: Any, size: int | None) -> Column | None:
    """The ends of episodes from their lengths; None unless those are fewer than the steps, and add up to them."""
    if not lengths.size or not size or lengths.size >= size:
        return None
    reader = reader_if_usable(lengths, name, "extra")
    if reader is None or not reader.layout.is_array or reader.layout.leaves[0].shape:
        return None
    ends = reader.leaves(0, reader.size)[0].cumsum()
    return Sliced(ends, len(ends)) if ends[-1] == size else None
