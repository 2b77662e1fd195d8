"""What both kinds of episode have: an id, done flags, custom data and a clock."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from time import time
from typing import Any

from lookback.arguments import flag, shown
from lookback.display.tables import Table
from lookback.errors import EpisodeError
from lookback.items.values import copy_value, equal
from lookback.states import Stateful


def new_id() -> str:
    return os.urandom(16).hex()


def new_ids() -> Iterator[str]:
    """Ids without end, at one system call for many."""
    while True:
        yield from os.urandom(16 * 64).hex(" ", 16).split()


class Episode(Stateful):
    __slots__ = ("_last_step_time", "_start_time", "custom_data", "id_", "is_terminated", "is_truncated")

    id_: Any
    is_terminated: bool
    is_truncated: bool
    custom_data: dict[Any, Any]
    _start_time: float
    _last_step_time: float | None

    def _begin(self, id_: Any, terminated: bool, truncated: bool, custom_data: dict[Any, Any]) -> None:
        self.id_ = id_
        self.is_terminated = terminated
        self.is_truncated = truncated
        self.custom_data = custom_data
        self._start_time = time()
        self._last_step_time = None

    @property
    def is_done(self) -> bool:
        """Whether the episode is terminated or truncated."""
        return self.is_terminated or self.is_truncated

    def get_duration_s(self) -> float:
        """The seconds from the start of this chunk to its last step."""
        return 0.0 if self._last_step_time is None else max(0.0, self._last_step_time - self._start_time)

    def _table(self, everything: bool) -> Table:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return self._table(False).html(repr(self))

    def _refuse_step(self) -> EpisodeError:
        if self.is_done:
            how = "terminated" if self.is_terminated else "truncated"
            return EpisodeError(f"episode {self.id_} is {how}, and takes no more steps; start a new one")
        return EpisodeError(f"episode {self.id_} has no first observation; call add_env_reset before add_env_step")

    def _check_can_reset(self, is_reset: bool) -> None:
        if is_reset or self.is_done:
            raise EpisodeError(f"episode {self.id_} has already begun; make a new episode for each reset")

    def _check_can_cut(self) -> None:
        if self.is_done:
            raise EpisodeError(f"episode {self.id_} is done, so no chunk follows it; slice it instead")

    def _check_follows(self, other: Episode, end: int, start: int, steps: int) -> None:
        if other.id_ != self.id_:
            raise EpisodeError(f"expected a chunk of episode {self.id_}, found one of {other.id_}")
        if start != end:
            raise EpisodeError(f"episode {self.id_}: expected a chunk that starts at step {end}, found step {start}")
        if self.is_done and steps:
            raise self._refuse_step()

    def _join(self, other: Episode, custom_data: dict[Any, Any]) -> None:
        self.is_terminated |= other.is_terminated
        self.is_truncated |= other.is_truncated
        self.custom_data.update(custom_data)
        if other._last_step_time is not None:
            self._last_step_time = other._last_step_time

    def _same_life(self, other: Episode) -> bool:
        mine, theirs = ((e.id_, e.is_terminated, e.is_truncated, e.custom_data) for e in (self, other))
        return equal(mine, theirs)

    def _life_state(self) -> dict[str, Any]:
        return {
            "id_": self.id_,
            "is_terminated": self.is_terminated,
            "is_truncated": self.is_truncated,
            "custom_data": copy_value(self.custom_data),
            "start_time": self._start_time,
            "last_step_time": self._last_step_time,
        }

    def _restore_life(self, state: Mapping[str, Any], copy: bool) -> None:
        self.id_ = state["id_"]
        self.is_terminated = flag(state["is_terminated"], "is_terminated")
        self.is_truncated = flag(state["is_truncated"], "is_truncated")
        self.custom_data = mapping(copy_value(state["custom_data"]) if copy else state["custom_data"], "custom_data")
        self._start_time, self._last_step_time = state["start_time"], state["last_step_time"]

    def _status(self) -> str:
        ends = [how for how, is_so in (("terminated", self.is_terminated), ("truncated", self.is_truncated)) if is_so]
        return " and ".join(ends) or "running"


def mapping(value: Any, name: str) -> dict[Any, Any]:
    """An argument that is a dict, or None for an empty one."""
    if type(value) is dict:
        return value
    if value is not None and not isinstance(value, Mapping):
        raise TypeError(f"{name}: expected a dict, found {shown(value)}")
    return dict(value or {})
