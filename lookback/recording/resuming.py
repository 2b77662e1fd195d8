"""What `set_recording` checks before anything changes: that the state is of a recorder like this one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lookback.arguments import shown
from lookback.items import spaces
from lookback.items.spaces import Space
from lookback.items.values import equal
from lookback.replay.buffer import ReplayBuffer, mark_of
from lookback.text import printable

VERSION = 2  # Version 1 has no call in its history that sets all generators.


def described(space: Space | None) -> Any:
    """A space as plain data. Of a user's own types, nothing is known."""
    return None if space is None else spaces.to_plain(spaces.without_own_types(space))


def check_fits(state: Any, settings: dict[str, Any], own_spaces: dict[Any, Any], replays: list[ReplayBuffer]) -> None:
    if not isinstance(state, Mapping) or "recording_version" not in state:
        raise TypeError(f"expected what get_recording gave, found {shown(state)}")
    if state["recording_version"] not in range(1, VERSION + 1):
        raise ValueError(
            f"expected a recording of version {VERSION} or earlier, found {shown(state['recording_version'])}; "
            "upgrade lookback-rl"
        )
    for name, value in settings.items():
        if (saved := state["settings"].get(name)) != value:
            raise ValueError(printable(f"expected a recording made with {name}={value!r}, found {name}={saved!r}"))
    for name, space in own_spaces.items():
        if not equal(saved := state["spaces"].get(name), described(space)):
            found = spaces.from_plain(saved)
            raise ValueError(printable(f"expected a recording of an env with {space} for {name}, found {found}"))
    for replay, (name, count) in zip(replays, state["replays"], strict=True):
        if mark_of(replay)[0] != name:
            raise ValueError("expected the replay buffer that was saved with the recording, found another")
        if mark_of(replay)[1] != count:
            raise moved_on(f"it had had {count:,} steps then, and has had {mark_of(replay)[1]:,} now")


def moved_on(how: str) -> ValueError:
    return ValueError(f"the replay buffer has moved on from the recording: {how}. Save and load the two together")
