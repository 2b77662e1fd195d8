"""The saved state of a recorder or a collector: what `get_recording` gives, and what `set_recording` checks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from lookback.arguments import shown
from lookback.commits import Write
from lookback.forking.spaces import with_sorted_characters
from lookback.items import spaces
from lookback.items.spaces import Space
from lookback.items.values import copy_value, equal
from lookback.recording.engine import Engine
from lookback.recording.settings import ENDED, INTERRUPTED, NOT_RESET
from lookback.text import printable

VERSION = 2
_LATER_SETTINGS = {"final_obs": True, "ragged": set()}  # Those that version 1 lacks, as they then were.
_BLOCKS = {None: None, "not reset": NOT_RESET, "ended": ENDED, "interrupted": INTERRUPTED}  # As a state names them.


class Restored(NamedTuple):
    """A checked state that has yet to be set.

    Attributes:
        write: Sets the engine's part of it.
        own: A copy of the state's entry of that name, in which a recorder finds its own part.
        blocked: Why no step could be taken then, or None.
    """

    write: Write
    own: Mapping[str, Any]
    blocked: str | None


def recording_of(
    engine: Engine[Any], settings: dict[str, Any], blocked: str | None, own: dict[str, Any], history: Any = None
) -> dict[str, Any]:
    """The state of an engine, with what a recorder has of its `own`."""
    return {
        "recording_version": VERSION,
        "settings": copy_value(settings),
        "spaces": {name: _described(space) for name, space in engine._described_spaces().items()},
        "replays": [replay._mark() for replay, _ in engine._settings.replays()],
        "blocked": next((name for name, why in _BLOCKS.items() if why == blocked), "interrupted"),
        "own": copy_value(engine._state() | own, keep_objects=True),
        "history": history,
        "dataset": None if engine._delivery is None else copy_value(engine._delivery.mark.state()),
    }


def checked_recording(engine: Engine[Any], settings: dict[str, Any], state: Any) -> Restored:
    """Refuse a state unless it is of an engine like this one, with the same settings. It changes nothing."""
    if not isinstance(state, Mapping) or "recording_version" not in state:
        raise TypeError(f"expected what get_recording gave, found {shown(state)}")
    if state["recording_version"] not in range(1, VERSION + 1):
        raise ValueError(
            f"expected a recording of version {VERSION} or earlier, found {shown(state['recording_version'])}; "
            "upgrade lookback-rl"
        )
    with reading_state():
        _check_alike(engine, settings, state)
        own = copy_value(state["own"], keep_objects=True)
        return Restored(engine._plan_restore(own), own, _BLOCKS[state["blocked"]])


@contextmanager
def reading_state() -> Iterator[None]:
    """Within it, a missing entry is the fault of the state that the user gave."""
    try:
        yield
    except (AttributeError, LookupError) as error:
        raise ValueError(f"expected what get_recording gave, but that is not whole ({error!r})") from error


def moved_on(how: str) -> ValueError:
    return ValueError(f"the replay buffer has moved on from the recording: {how}. Save and load the two together")


def upgraded(own: Mapping[str, Any]) -> Mapping[str, Any]:
    """A collector's state in the newest format. Format 1 has a "tape", with a row for each call of all envs."""
    if "tape" not in own:
        return own
    tape, backlog, progress = own["tape"], own["backlog"], own["progress"]
    count, first = len(progress["t"]), tape["first"]
    infos = [list((note or {}).get("info") or [{}] * count) for note in tape["notes"]]

    def last_info(call: int, env: int) -> Any:
        finals = (tape["notes"][call - first] or {}).get("finals")
        return (finals[1] or [{}] * count)[env] if finals and env in finals[0] else infos[call - first][env]

    endings = [
        {**ended, "calls": ended["rows"], "infos": list(map(last_info, ended["rows"], ended["envs"]))}
        for ended in backlog["endings"]
    ]
    for call, resets in tape["resets"].items():
        for mask, given in reversed(resets):
            for env in np.flatnonzero(mask):
                infos[call - first][env] = given[env] if given else {}
    return {
        **own,
        "rollout": {
            "fields": tape["fields"],
            "times": np.repeat(tape["times"], count),
            "infos": [info for row in infos for info in row],
            "envs": None,
            "calls": np.full(count, first + len(infos) - 1),
        },
        "progress": {**progress, "is_waiting": np.isin(np.arange(count), progress["waiting"])},
        "unstarted": None,
        "undrained": {**backlog, "endings": endings, "since": np.full(count, backlog["first_row"])},
    }


def _check_alike(engine: Engine[Any], settings: dict[str, Any], state: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        if (saved := state["settings"].get(name, _LATER_SETTINGS.get(name))) != value:
            raise ValueError(printable(f"expected a recording made with {name}={value!r}, found {name}={saved!r}"))
    for name, space in engine._described_spaces().items():
        saved = state["spaces"].get(name)
        if not equal(with_sorted_characters(saved), with_sorted_characters(_described(space))):
            found = spaces.from_plain(saved)
            raise ValueError(printable(f"expected a recording of an env with {space} for {name}, found {found}"))
    for (replay, _), (name, count) in zip(engine._settings.replays(), state["replays"], strict=True):
        own_name, own_count = replay._mark()
        if own_name != name:
            raise ValueError("expected the replay buffer that was saved with the recording, found another")
        if own_count != count:
            raise moved_on(f"it had had {count:,} steps then, and has had {own_count:,} now")


def _described(space: Space | None) -> Any:
    """A space as plain data. Of a user's own types, nothing is known."""
    return None if space is None else spaces.to_plain(spaces.without_own_types(space))
