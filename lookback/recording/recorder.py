"""What every recorder does in the same way: calling the env, blocking after a failure, and forking."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

from gymnasium.utils import EzPickle

from lookback.commits import Write, all_locked, assigning, commit, hand_over
from lookback.errors import ForkError
from lookback.forking.copies import ForksItself, fork
from lookback.forking.history import History
from lookback.forking.layers import layers_of
from lookback.forking.resuming import checked_calls, resumed, state_of_history
from lookback.items.values import copy_value
from lookback.recording import resuming
from lookback.recording.delivery import Drain
from lookback.recording.settings import ENDED, INTERRUPTED, NOT_RESET, PAUSED, REMADE, RESUMED, Settings
from lookback.replay.buffer import ReplayBuffer, lock_of, mark_of

R = TypeVar("R", bound="Recorder")

_BLOCKS = {None: None, "not reset": NOT_RESET, "ended": ENDED, "interrupted": INTERRUPTED}  # As a state names them.


class Recorder(ForksItself):
    """The base of all recorders. A subclass calls the env only through `_reset_env`, `_step_env` and `_call`."""

    env: Any
    _settings: Settings
    _history: History | None
    _blocked: str | None  # Why no step can be recorded now.

    def _start(self, settings: Settings) -> None:
        self._settings = settings
        self._blocked = NOT_RESET
        self._history = History(self.env) if settings.keep_history else None

    def __copy__(self: R) -> R:
        """Another name for this recorder. Both wrap one env, so each must know what the other has recorded."""
        result = object.__new__(type(self))
        result.__dict__ = self.__dict__
        return result

    def __getstate__(self) -> dict[str, Any]:
        is_remade = any(isinstance(layer, EzPickle) for layer in layers_of(self.env))
        return {**vars(self), "_blocked": REMADE} if is_remade else vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._history is not None:
            self._history.watch(self.env)

    def _reset_env(self, seed: Any, options: Any) -> Any:
        """Recording stays blocked until the caller has stored the result, and lifts `_blocked`."""
        self._blocked = INTERRUPTED
        return self._call("reset", seed=seed, options=options)

    def _step_env(self, action: Any) -> Any:
        """Recording stays blocked until the caller has stored the result, and lifts `_blocked`."""
        if self._settings.delivery is not None:
            self._settings.delivery.check()
        blocked = self._blocked
        self._blocked = INTERRUPTED
        try:
            return self.env.step(action) if self._history is None else self._call("step", action)
        except Exception:
            if self._is_outside_space(action):
                self._blocked = blocked
            raise

    def _is_outside_space(self, action: Any) -> bool:
        """An env that raises at such an action has refused it. After any other error it may have moved."""
        return False

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Call the env, and keep the call in the history if there is one."""
        if self._history is None:
            return getattr(self.env, method)(*args, **kwargs)
        return self._history.call(self.env, method, args, kwargs)

    def close(self, **options: Any) -> None:
        """Close the env. A dataset that it records into first gets the running episodes."""
        try:
            self._deliver(running=True)
        finally:
            super().close(**options)  # type: ignore[misc]

    def _deliver(self, running: bool = False) -> None:
        """Add the episodes that have ended to the dataset, if there is one."""
        if self._settings.delivery is not None:
            self._settings.delivery.deliver(partial(self._prepare_drain, running, True))

    def _drain(self, running: bool, packed: bool) -> Any:
        self._settings.check_drain()
        return hand_over(*self._prepare_drain(running, packed))

    def _prepare_drain(self, running: bool, packed: bool) -> Drain:
        raise NotImplementedError

    def fork(self: R) -> R:
        """An exact, independent copy of the env and the recording, or a `ForkError`.

        Its running episodes have new ids, and it does not write into this recorder's replay buffer or dataset.
        """
        return self._forked()

    def _forked(self: R) -> R:
        """`lookback.fork` calls this for a recorder, wherever it meets one."""
        try:
            env = fork(self.env)
        except ForkError:
            if self._history is None:
                raise
            env = self._history.fork(self.env)
        settings = self._settings.for_fork()
        result = object.__new__(type(self))
        replaced = {id(self.env): env, id(self._settings): settings, id(self): result}
        vars(result).update(copy.deepcopy(vars(self), replaced | dict.fromkeys(map(id, self._left_out()))))
        if result._history is not None:
            result._history.watch(env)
        result._branch_off(was_fed=self._settings.into is not None)
        return result

    def get_recording(self) -> dict[str, Any]:
        """All that `set_recording` needs to go on from here, as plain data that `save` takes.

        That is the steps not yet drained, the windows, the stats and the running episodes' links into replay; and with
        `keep_history=True`, the way to bring a new env to where this one is. Save it together with the replay buffer.
        """
        replays = [replay for replay, _ in self._settings.replays()]
        return all_locked(map(lock_of, replays), partial(self._recording_state, replays))

    def set_recording(self, state: Mapping[str, Any]) -> None:
        """Go on from what `get_recording` gave, on a new env that was made and recorded in the same way.

        With `keep_history=True` the env repeats its history, and goes on bit for bit, or that is a `ForkError`. Else
        the next call must be a reset.
        """
        replays = [replay for replay, _ in self._settings.replays()]
        try:
            resuming.check_fits(state, self._described_settings(), self._described_spaces(), replays)
            write = self._prepare_own_state(copy_value(state["own"], keep_objects=True))
            calls = None if self._history is None else checked_calls(state["history"], self.env)
            blocked = _BLOCKS[state["blocked"]]
        except (AttributeError, LookupError) as error:
            raise ValueError(f"expected what get_recording gave, but that is not whole ({error!r})") from error
        if self._history is None or calls is None:
            return commit(write, assigning(self, _blocked=RESUMED))
        self._blocked = INTERRUPTED
        history = resumed(self._history, self.env, calls, state["history"], blocked == INTERRUPTED)
        commit(write, assigning(self, _history=history, _blocked=blocked), partial(history.watch, self.env))

    def _recording_state(self, replays: list[ReplayBuffer]) -> dict[str, Any]:
        return {
            "recording_version": resuming.VERSION,
            "settings": copy_value(self._described_settings()),
            "spaces": {name: resuming.described(space) for name, space in self._described_spaces().items()},
            "replays": list(map(mark_of, replays)),
            "blocked": next((name for name, why in _BLOCKS.items() if why == self._blocked), "interrupted"),
            "own": copy_value(self._own_state(), keep_objects=True),
            "history": None if self._history is None else state_of_history(self._history, self.env),
        }

    def _described_settings(self) -> dict[str, Any]:
        """What must be the same in the recorder that a state is set on."""
        return self._settings.described()

    def _described_spaces(self) -> dict[Any, Any]:
        raise NotImplementedError

    def _own_state(self) -> dict[str, Any]:
        """Plain data, which may share the recorder's memory."""
        raise NotImplementedError

    def _prepare_own_state(self, state: Mapping[str, Any]) -> Write:
        raise NotImplementedError

    def _pause(self) -> bool:
        can_step = not self._blocked
        self._blocked = PAUSED
        return can_step

    def _resume(self) -> None:
        self._blocked = INTERRUPTED

    def _left_out(self) -> list[Any]:
        """What a fork has None in place of."""
        return []

    def _branch_off(self, was_fed: bool) -> None:
        """Give the running episodes new ids. Steps that went into a replay buffer count as handed out."""
        raise NotImplementedError
