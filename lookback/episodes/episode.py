"""`Episode`, the base class with what both kinds of episode have: an id, done flags, custom data and a clock."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from time import time
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lookback.arguments import flag, mapping
from lookback.errors import EpisodeError
from lookback.items.cameras import Camera
from lookback.items.descriptions import brief, labels_text
from lookback.items.values import Array, as_one_object, copy_value, equal
from lookback.states import Stateful
from lookback.text import shortened
from lookback.views import Strip, Table

Flags: TypeAlias = tuple[bool, bool]  # Terminated and truncated.

ID_BYTES = 16
_MOST_CAMERAS_SHOWN = 4
_FRAMES_SHOWN = 6


def new_id() -> str:
    """A random id for an episode, as hexadecimal text."""
    return os.urandom(ID_BYTES).hex()


class Episode(Stateful):
    """The base class of `SingleAgentEpisode` and `MultiAgentEpisode`.

    Attributes:
        id_: What all chunks of one episode have in common.
        custom_data: A dict for the user's own notes, which a cut or a slice copies.
    """

    __slots__ = ("_last_step_time", "_start_time", "custom_data", "id_", "is_terminated", "is_truncated")

    id_: Any
    is_terminated: bool
    is_truncated: bool
    custom_data: dict[Any, Any]
    _start_time: float
    _last_step_time: float | None

    @property
    def is_done(self) -> bool:
        """Whether the episode is terminated or truncated."""
        return self.is_terminated or self.is_truncated

    def get_duration_s(self) -> float:
        """The seconds from the start of this chunk to its last step."""
        return 0.0 if self._last_step_time is None else max(0.0, self._last_step_time - self._start_time)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return as_one_object(self, dtype)

    def _repr_html_(self) -> str:
        cameras, captions = self._cameras(), [repr(self), *self._label_lines()]
        strips = [Strip(camera.name, camera.spread(_FRAMES_SHOWN)) for camera in cameras[:_MOST_CAMERAS_SHOWN]]
        if len(strips) < len(cameras):
            captions.append(f"frames of {len(strips)} of {len(cameras)} cameras")
        return self._view(everything=False).html(captions, strips)

    def _label_lines(self) -> list[str]:
        """A line that lists the episode's labels, if it has any."""
        return [f"labels: {labels_text(self.custom_data)}"] if self.custom_data else []

    def _short_id(self) -> str:
        return shortened(str(self.id_), 8)

    def _cameras(self) -> list[Camera]:
        """The leaves of the observations that hold images, without the lookback."""
        raise NotImplementedError

    def _view(self, everything: bool) -> Table:
        """A table with a row for each observation or, without `everything`, for those at the edges."""
        raise NotImplementedError

    def _is_all_lookback(self) -> bool:
        """Whether the episode has no steps, and lookback from before its start, which no cut gives."""
        raise NotImplementedError

    def _check_not_all_lookback(self) -> None:
        """Refuse an episode whose constructor took all its steps as lookback, which a user seldom means."""
        if self._is_all_lookback():
            raise EpisodeError(
                f"episode {self.id_} has no steps, because all that its constructor was given counts as lookback, "
                "as in RLlib; pass len_lookback_buffer=0 to it"
            )

    def _begin(self, id_: Any, terminated: bool, truncated: bool, custom_data: dict[Any, Any]) -> None:
        """Give a new object the attributes of this class, and start its clock."""
        self.id_ = id_
        self.is_terminated = terminated
        self.is_truncated = truncated
        self.custom_data = custom_data
        self._start_time = time()
        self._last_step_time = None

    def _start_clock(self, now: float) -> None:
        self._start_time = now

    def _status(self) -> str:
        return status(self.is_terminated, self.is_truncated)

    def _refused_step(self) -> EpisodeError:
        """The error for a step before the reset or after the end."""
        if self.is_done:
            how = "terminated" if self.is_terminated else "truncated"
            return EpisodeError(f"episode {self.id_} is {how}, and takes no more steps; start a new one")
        return EpisodeError(f"episode {self.id_} has no first observation; call add_env_reset before add_env_step")

    def _plan_ending(self, chunk: Episode, end: int, start: int, steps: int) -> Ending:
        """Check that a chunk of so many `steps` has this episode's id, and has its `start` at this episode's `end`."""
        if chunk.id_ != self.id_:
            raise EpisodeError(f"expected a chunk of episode {self.id_}, found one of {chunk.id_}")
        if start != end:
            raise EpisodeError(f"episode {self.id_}: expected a chunk that starts at step {end}, found step {start}")
        if self.is_done and steps:
            raise self._refused_step()
        return Ending(
            self,
            self.is_terminated or chunk.is_terminated,
            self.is_truncated or chunk.is_truncated,
            copy_value(chunk.custom_data),
            self._last_step_time if chunk._last_step_time is None else chunk._last_step_time,
        )

    def _check_can_reset(self, is_reset: bool) -> None:
        if is_reset or self.is_done:
            raise EpisodeError(f"episode {self.id_} has already begun; make a new episode for each reset")

    def _check_can_cut(self) -> None:
        if self.is_done:
            raise EpisodeError(f"episode {self.id_} is done, so no chunk follows it; slice it instead")

    def _same_life(self, other: Episode) -> bool:
        """Whether two episodes have the same id, flags and custom data."""
        mine, theirs = ((e.id_, e.is_terminated, e.is_truncated, e.custom_data) for e in (self, other))
        return equal(mine, theirs)

    def _check_state(self) -> None:
        flag(self.is_terminated, "is_terminated")
        flag(self.is_truncated, "is_truncated")
        mapping(self.custom_data, "custom_data")

    def _life_state(self) -> dict[str, Any]:
        """The part of a state that holds the attributes of this class."""
        return {
            "id_": self.id_,
            "is_terminated": self.is_terminated,
            "is_truncated": self.is_truncated,
            "custom_data": copy_value(self.custom_data),
            "start_time": self._start_time,
            "last_step_time": self._last_step_time,
        }

    def _restore_life(self, state: Mapping[str, Any], copy: bool) -> None:
        """Set the attributes of this class from a state."""
        self.id_ = state["id_"]
        self.is_terminated = flag(state["is_terminated"], "is_terminated")
        self.is_truncated = flag(state["is_truncated"], "is_truncated")
        self.custom_data = mapping(copy_value(state["custom_data"]) if copy else state["custom_data"], "custom_data")
        self._start_time = state["start_time"]
        self._last_step_time = state["last_step_time"]


class Ending(NamedTuple):
    """The flags, custom data and clock that an episode takes on from a chunk that is joined to it."""

    episode: Episode
    terminated: bool
    truncated: bool
    custom_data: dict[Any, Any]
    last_step_time: float | None

    def write(self) -> None:
        """Make the change. Safe to repeat after an interrupt."""
        episode = self.episode
        episode.is_terminated = self.terminated
        episode.is_truncated = self.truncated
        episode.custom_data.update(self.custom_data)
        episode._last_step_time = self.last_step_time


def status(terminated: Any, truncated: Any, last_obs_unknown: Any = False) -> str:
    """The words for how an episode ended, or "running"."""
    flags = {"terminated": terminated, "truncated": truncated}
    ending = " and ".join(name for name, is_set in flags.items() if is_set)
    return f"{ending or 'stopped'} with last obs unknown" if last_obs_unknown else ending or "running"


def shown_return(get_return: Callable[[], Any]) -> str:
    """An episode's return as its repr shows it. That is "?" while the rewards differ in shape."""
    try:
        with np.errstate(all="ignore"):
            return brief(get_return())
    except (OverflowError, TypeError, ValueError):
        return "?"
