"""The exact state of an Atari emulator.

ALE's own snapshot lacks the sticky action and the screen. Neither matters just before a reset. So a state here is the
snapshot from before the last reset, and all that the emulator has been told since.
"""

from __future__ import annotations

import sys
import zlib
from array import array
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from lookback.errors import ForkError

_SETTINGS = {
    "repeat_action_probability": "getFloat",
    "frame_skip": "getInt",
    "max_num_frames_per_episode": "getInt",
    "color_averaging": "getBool",
    "truncate_on_loss_of_life": "getBool",
}
_EDITS = ("setRAM", "restoreState", "restoreSystemState")
_RELOADS = ("loadROM", "setMode", "setDifficulty")


def is_emulator(value: Any) -> bool:
    return (type(value).__module__.partition(".")[0], type(value).__name__) == ("ale_py", "ALEInterface")


class LoggedALE:
    """Stands in for an env's `ALEInterface`, and notes what it is told."""

    def __init__(self, emulator: Any) -> None:
        self.emulator = emulator
        self._begin(None)

    def act(self, action: Any, paddle_strength: float = 1.0) -> Any:
        self._begun += 2
        reward = self.emulator.act(action, paddle_strength)
        self._acts.extend((getattr(action, "value", action), paddle_strength))
        return reward

    def reset_game(self) -> None:
        self._begun += 1
        before = serialized(self.emulator)
        self.emulator.reset_game()
        self._begin(before)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in (*_EDITS, *_RELOADS):
            return partial(self._change, name)
        return getattr(self.emulator, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.emulator)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("ale_py.ALEInterface has state that a copy cannot reach")

    def state(self) -> dict[str, Any] | None:
        """None if, since the last reset, a call was interrupted or the game was loaded again."""
        if self._begun != len(self._acts) or (self._before is None and (self._acts or self._edits)):
            return None
        return {
            "settings": self._settings(),
            "before": self._before,
            "acts": np.array(self._acts).reshape(-1, 2),
            "edits": self._edits[:],
            "now": serialized(self.emulator),
            "screen": zlib.crc32(self.emulator.getScreen()),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        for name, value in self._settings().items():
            if state["settings"][name] != value:
                raise ForkError(f"expected an emulator with {name}={state['settings'][name]}, found {name}={value}")
        ale = sys.modules["ale_py"]
        self.emulator.restoreState(ale.ALEState(state["before"] or state["now"]))
        self._begin(None)
        if state["before"] is None:  # It has never been reset.
            return
        self.reset_game()
        done = 0
        for count, name, arguments in [*state["edits"], (len(state["acts"]), "", ())]:
            for action, strength in state["acts"][done:count].tolist():
                self.act(ale.Action(int(action)), strength)
            if name in _EDITS:
                self._change(name, *(arguments if name == "setRAM" else map(ale.ALEState, arguments)))
            done = count
        if serialized(self.emulator) != state["now"] or zlib.crc32(self.emulator.getScreen()) != state["screen"]:
            raise ForkError("the emulator did not repeat its episode; make the env as before, with the same ale-py")

    def _begin(self, before: bytes | None) -> None:
        # `_begun` is the length that `_acts` has if every call has ended.
        self._before, self._acts, self._edits, self._begun = before, array("d"), list[Any](), 0

    def _change(self, name: str, *arguments: Any, **named: Any) -> Any:
        self._begun += 1
        result = getattr(self.emulator, name)(*arguments, **named)
        if name in _EDITS and not named:
            plain = [int(own) if name == "setRAM" else own.serialize() for own in arguments]
            self._edits.append((len(self._acts) // 2, name, plain))
            self._begun -= 1
        return result

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self.emulator, getter)(name) for name, getter in _SETTINGS.items()}


def serialized(emulator: Any) -> bytes:
    return emulator.cloneState(include_rng=True).serialize()  # type: ignore[no-any-return]


def start_logging(layers: list[Any]) -> None:
    """Put a stand-in in place of each emulator of these envs."""
    for attributes in (layer.__dict__ for layer in layers):
        if is_emulator(attributes.get("ale")):
            attributes["ale"] = LoggedALE(attributes["ale"])


def stop_logging(layers: list[Any]) -> None:
    for attributes in (layer.__dict__ for layer in layers):
        if type(attributes.get("ale")) is LoggedALE:
            attributes["ale"] = attributes["ale"].emulator
