"""`Recorder`: what every recorder does alike. It calls its env, and hands the results to its collector."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, Generic, Literal, TypeVar, overload

from gymnasium.utils import EzPickle

from lookback.batches.source import Ids, Pad
from lookback.errors import ForkError
from lookback.forking.copies import ForksItself, fork
from lookback.forking.history import History, Mark
from lookback.forking.layers import layers_of
from lookback.packed.episodes import Episodes
from lookback.recording.settings import INTERRUPTED, PAUSED, REMADE, RESUMED, Settings
from lookback.recording.state import checked_recording, reading_state, recording_of

E = TypeVar("E")  # The type of its episodes,
T = TypeVar("T")  # and that of its `t`.
R = TypeVar("R", bound="Recorder[Any, Any]")


class Recorder(ForksItself, Generic[E, T]):
    """The base of all recorders. A subclass calls the env only through `_reset_env`, `_step_env` and `_call`.

    Attributes:
        _collector: The engine that keeps the steps: a `Collector`, or an `AgentsCollector`.
        _notes: What a subclass must remember of its env, as plain data. It is replaced, and never changed.
        _before: How it stood when it last called its env: what blocked it, the moment in its history, and the
            notes. A signal handler that interrupts that call saves this.
    """

    env: Any
    _collector: Any

    def _start(self, settings: Settings, collector: Any, **notes: Any) -> None:
        self._settings = settings
        self._collector = collector
        self._notes: dict[str, Any] = notes
        self._history = History(self.env) if settings.keep_history else None
        self._before: tuple[str | None, Mark | None, dict[str, Any]] | None = None
        collector._attach(getattr(collector, "num_envs", None) or 1)

    def __copy__(self: R) -> R:
        """Another name for this recorder. Both wrap one env, so each must know what the other has recorded."""
        result = object.__new__(type(self))
        result.__dict__ = self.__dict__
        return result

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if any(isinstance(layer, EzPickle) for layer in layers_of(self.env)):
            self._block(REMADE)
        if self._history is not None:
            self._history.watch(self.env)

    @property
    def t(self) -> T:
        """The steps so far in the running episode, for each env or agent if there are several: 0 after a reset."""
        return self._collector.t  # type: ignore[no-any-return]

    def window(self, k: int, field: str = "obs", *, pad: Pad = "zeros", one_hot_discrete: bool = False) -> Any:
        """The last `k` values of "obs", "action", "reward" or an extra, for each env or agent if there are several.

        Before an episode's start come zeros or, with `pad="repeat"`, its first value.
        """
        return self._collector.window(k, field, pad=pad, one_hot_discrete=one_hot_discrete)

    @overload
    def drain(self, *, running: bool = True, packed: Literal[False] = False) -> list[E]: ...
    @overload
    def drain(self, *, running: bool = True, packed: Literal[True]) -> Episodes: ...
    @overload
    def drain(self, *, running: bool = True, packed: bool) -> list[E] | Episodes: ...
    def drain(self, *, running: bool = True, packed: bool = False) -> Any:
        """The episodes that ended since the last drain and, if `running`, chunks of the others; by env, then time.

        They come as a list or, with `packed`, as one `Episodes`, which is many times faster. Of multi-agent episodes,
        that has the agents' own.
        """
        return self._collector.drain(running=running, packed=packed)

    def stats(self) -> dict[str, Any]:
        """The `return`, `length` and `env_index` of each episode that ended since the last call, up to a million.

        With several agents, `return` is a dict by agent, with 0 where one took no part, and `length` is in env steps.
        """
        return self._collector.stats()  # type: ignore[no-any-return]

    def label(self, *, envs: Ids | None = None, ended: bool | None = None, **labels: Any) -> None:
        """Give an episode labels, such as `task="pick"` or `success=True`. They go into its `custom_data`.

        With one env, it is the running episode or, until the next reset, the one that has just ended. For a vector env,
        `Collector.label` describes `envs` and `ended`.
        """
        self._collector.label(envs=envs, ended=ended, **labels)

    def discard(self, *, envs: Ids | None = None, ended: bool | None = None) -> None:
        """Forget an episode, such as a bad take. It is not drained, and not in `stats`. Name it as for `label`.

        If it has ended in a dataset, it is then in that dataset's `removed`.
        """
        self._collector.discard(envs=envs, ended=ended)

    def close(self, **options: Any) -> None:
        """Close the env. A dataset that it records into first gets the rest of the running episodes."""
        try:
            self._collector.close()
        finally:
            self._close_env(**options)

    def fork(self: R) -> R:
        """An exact, independent copy of the env and the recording, or a `ForkError`.

        Its running episodes have new ids, and it does not write into this recorder's replay buffer or dataset.
        """
        return self._forked()

    def get_recording(self) -> dict[str, Any]:
        """All that `set_recording` needs to go on from here, as plain data that `save` takes.

        That is the steps not yet drained, the windows, the stats and the running episodes' links into replay; and with
        `keep_history=True`, the way to bring a new env to where this one is. Save it together with the replay buffer.
        """
        return self._collector._read_whole(self._recording)  # type: ignore[no-any-return]

    def set_recording(self, state: Mapping[str, Any], *, rollback: bool | None = None) -> None:
        """Go on from what `get_recording` gave, on a new env that was made and recorded in the same way.

        With `keep_history=True` the env is restored, and goes on bit for bit, or that is a `ForkError`. Else
        the next call must be a reset.

        Args:
            rollback: Whether to take a dataset back to where this recorder had it at the save, so that no step is
                stored twice. What goes is in its `removed`. By default, that is done if the env is restored.
        """
        self._collector._guard.write(self._set_recording, state, rollback)

    # Calling the env. From then on recording is blocked, until the collector has taken the result.

    def _reset_env(self, seed: Any, options: Any, **more: Any) -> Any:
        self._begin_call()
        return self._call("reset", seed=seed, options=options, **more)

    def _step_env(self, action: Any) -> Any:
        blocked = self._begin_call()
        try:
            if self._history is None:
                return self.env.step(action)
            return self._history.call(self.env, "step", (action,), {})
        except Exception:
            if self._is_outside_space(action):
                self._collector._blocked = blocked
            raise

    def _close_env(self, **options: Any) -> None:
        super().close(**options)  # type: ignore[misc]

    def _begin_call(self) -> str | None:
        """Block recording, and give what blocked it before."""
        collector, history = self._collector, self._history
        blocked: str | None = collector._blocked
        self._before = blocked, None if history is None else history.mark(), self._notes
        collector._blocked = INTERRUPTED
        return blocked

    def _is_outside_space(self, action: Any) -> bool:
        """Whether an action is one that the env may refuse with an error. After any other error it may have moved."""
        return False

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Call the env, and keep the call in the history if there is one."""
        if self._history is None:
            return getattr(self.env, method)(*args, **kwargs)
        self._history.note_new_generators()
        return self._history.call(self.env, method, args, kwargs)

    def _restart(self, obs: Any, info: Any, *envs: Any, **options: Any) -> None:
        """Hand a reset to the collector. The episodes that were running end even if it refuses the observations."""
        try:
            self._collector._restart(obs, info, *envs, **options)
        except Exception:
            if self._collector._blocked == INTERRUPTED:
                self._block(INTERRUPTED)
                self._collector._truncate(*envs)
            raise
        self._deliver()

    def _deliver(self) -> None:
        """Store in the dataset what is due. If that fails, the caller does not get the env's result."""
        try:
            self._collector._deliver()
        except BaseException:
            self._block(INTERRUPTED)
            raise

    def _block(self, why: str | None) -> None:
        self._before, self._collector._blocked = None, why

    # Saved states.

    def _described_settings(self) -> dict[str, Any]:
        """What must be the same in the recorder that a state is set on."""
        return self._settings.described()

    def _recording(self, is_in_call: bool) -> dict[str, Any]:
        collector, history = self._collector, self._history
        blocked, notes, mark = collector._blocked, self._notes, None
        if is_in_call and blocked == INTERRUPTED and self._before is not None:
            blocked, mark, notes = self._before
        saved = None if history is None else history.state(mark)
        return recording_of(collector, self._described_settings(), blocked, notes, saved)

    def _set_recording(self, state: Mapping[str, Any], rollback: bool | None) -> None:
        saved = checked_recording(self._collector, self._described_settings(), state)
        history, blocked = self._history, saved.blocked
        with reading_state():
            notes = {name: saved.own[name] for name in self._notes}
            log = None if history is None else history.checked(state["history"])
            mark = self._collector._mark_to_resume(state, rollback, is_restored=log is not None)
        if history is None or log is None:
            blocked = RESUMED
        else:
            self._begin_call()
            history.resume(self.env, log, state["history"], blocked == INTERRUPTED)

        def write() -> None:
            saved.write()
            self._notes = notes
            self._block(blocked)

        self._collector._resume(mark, write)

    # Forks.

    def _forked(self: R) -> R:
        """`lookback.fork` calls this for a recorder, wherever it meets one."""
        try:
            env, history = fork(self.env), copy.copy(self._history)
        except ForkError:
            if self._history is None:
                raise
            env, history = self._history.fork(self.env)
        result = object.__new__(type(self))
        replaced = {id(self.env): env, id(self._settings): self._settings.for_fork(), id(self): result}
        replaced |= {} if history is None else {id(self._history): history, id(self._before): None}
        left_out = dict.fromkeys(map(id, self._collector._left_out_of_forks()))
        vars(result).update(copy.deepcopy(vars(self), replaced | left_out))
        if result._history is not None:
            result._history.watch(env)
        result._collector._branch_off(had_replay=bool(self._settings.replays()))
        return result

    def _pause(self) -> bool:
        can_step: bool = self._collector._is_ready()
        self._block(PAUSED)
        return can_step

    def _resume(self) -> None:
        self._block(INTERRUPTED)
