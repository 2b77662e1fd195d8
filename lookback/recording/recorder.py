"""What every recorder does in the same way: calling the env, blocking after a failure, and forking."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any, Literal, TypeVar, overload

from gymnasium.utils import EzPickle

from lookback.commits import hand_over
from lookback.episodes.single import SingleAgentEpisode
from lookback.errors import ForkError
from lookback.forking.copies import ForksItself, fork
from lookback.forking.history import History
from lookback.forking.layers import layers_of
from lookback.items.values import Array
from lookback.packed.episodes import Episodes
from lookback.recording.delivery import Drain
from lookback.recording.recording import Recording
from lookback.recording.settings import INTERRUPTED, NOT_RESET, PAUSED, REMADE, Settings

R = TypeVar("R", bound="Recorder")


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
        settings = copy.copy(self._settings)
        settings.into = settings.delivery = None
        result = object.__new__(type(self))
        replaced = {id(self.env): env, id(self._settings): settings, id(self): result}
        vars(result).update(copy.deepcopy(vars(self), replaced | dict.fromkeys(map(id, self._left_out()))))
        if result._history is not None:
            result._history.watch(env)
        result._branch_off(was_fed=self._settings.into is not None)
        return result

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


class TapeRecorder(Recorder):
    """A recorder of single-agent episodes, which a `Recording` keeps."""

    _recording: Recording

    @overload
    def drain(self, *, running: bool = True, packed: Literal[False] = False) -> list[SingleAgentEpisode]: ...
    @overload
    def drain(self, *, running: bool = True, packed: Literal[True]) -> Episodes: ...
    @overload
    def drain(self, *, running: bool = True, packed: bool) -> list[SingleAgentEpisode] | Episodes: ...
    def drain(self, *, running: bool = True, packed: bool = False) -> Any:
        """The episodes that ended since the last drain and, if `running`, chunks of the others; by env, then time.

        They come as a list or, with `packed`, as one `Episodes`, which is many times faster.
        """
        return self._drain(running, packed)

    def stats(self) -> dict[str, Array]:
        """The `return`, `length` and `env_index` of each episode that ended since the last call."""
        return self._recording.stats()

    def _prepare_drain(self, running: bool, packed: bool) -> Drain:
        return self._recording.prepare_drain(running, packed)

    def _pause(self) -> bool:
        return super()._pause() and not len(self._recording.progress().waiting)

    def _left_out(self) -> list[Any]:
        self._recording.settle()  # What the replay buffer is owed goes to it from the original.
        return [self._recording.feed]

    def _branch_off(self, was_fed: bool) -> None:
        self._recording.branch_off(was_fed)
