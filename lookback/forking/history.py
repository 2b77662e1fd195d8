"""An env's history: its last snapshot, if it can have one, and the calls since. It forks envs, and resumes them."""

from __future__ import annotations

import copy
import time
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv

from lookback.arguments import warn
from lookback.errors import ForkError
from lookback.forking import calls
from lookback.forking.calls import Call
from lookback.forking.copies import grafted, rebuilt
from lookback.forking.differences import Fingerprints, fingerprints_of, volatile_attributes
from lookback.forking.generators import action_generators_of, generators_of, set_generators
from lookback.forking.incidental import incidental_constants
from lookback.forking.layers import innermost_envs, layers_of
from lookback.forking.outcomes import checksum
from lookback.forking.reach import NoPlainForm
from lookback.forking.snapshots import Snapshot, Snapshots
from lookback.items.values import IMMUTABLE, copy_value
from lookback.signals import is_interrupt, raise_if_from_handler
from lookback.text import counted

_LEAST_PERIOD = 1000  # Calls between two snapshots,
_CALLS_PER_NODE = 20  # or more for a large env, so that they take a small share of the time.
_GROWTH = 8  # The first periods are shorter, and grow by this.
_MANY_CALLS = 20_000
_DAY = 86_400


class Log(NamedTuple):
    """The calls of an env since a snapshot or, with none, since its recording began."""

    start: Snapshot | None
    calls: list[Call]


Mark = tuple[Log, int]  # A moment between two calls: the log, and how many calls it had.


class History:
    """The way to bring a new env to where this one is, and an unused copy of the env to make new ones from."""

    def __init__(self, env: Any) -> None:
        self._name = type(env.unwrapped).__name__
        self._problem = ""
        self._spec = env.spec if isinstance(env, gymnasium.Env) else None
        self._unused = None
        try:
            self._unused = rebuilt(env)
        except ForkError as error:
            self._problem = str(error.__cause__ or error)
        if self._unused is not None and isinstance(self._unused.unwrapped, AsyncVectorEnv):
            self._unused.close()  # Only its recipe is needed, not its processes.
        self._begin(env)

    def _begin(self, env: Any) -> None:
        """Start anew, on an env that is as it was made."""
        self._log = Log(None, [])
        self._due = 0  # How many calls the log has when the next snapshot is tried.
        self._is_unfinished = True  # Whether a replay may leave the generators elsewhere, as it does before any seed.
        self._as_made = list(map(_settings_of, layers_of(env)))
        self._snapshots: Snapshots | None = None
        self._why_none = "it is a copy"  # Why the last try gave no snapshot.
        try:
            self._snapshots = Snapshots(env)
        except (NoPlainForm, RecursionError) as error:
            self._why_none = str(error)
        self.watch(env)

    def watch(self, env: Any) -> None:
        """Start noting changes to this env's generators and workers. It is the recorded env, or a copy of that."""
        self._layers = list(layers_of(env))
        self._attributes = [vars(own) for own in innermost_envs(env)]
        self._generators = [own.get("_np_random") for own in self._attributes]
        self._is_calling = False
        if isinstance(env.unwrapped, AsyncVectorEnv):  # Its envs cannot be looked at, so what reaches them is noted.
            for method in calls.TO_WORKERS:
                setattr(env.unwrapped, method, partial(self._tell_workers, env.unwrapped, method))

    def __getstate__(self) -> dict[str, Any]:
        """A copy takes no snapshots: it cannot tell which objects its env was made with."""
        own = {"_log": Log(self._log.start, self._log.calls[:]), "_snapshots": None}
        return vars(self) | own | {"_layers": [], "_attributes": []}  # `watch` finds those of its own env.

    def __deepcopy__(self, memo: dict[int, Any]) -> History:
        return copy.copy(self)

    # Keeping calls.

    def mark(self) -> Mark:
        """Get ready for a call, and give the moment before it."""
        if len(self._log.calls) >= self._due:
            self._renew()
        self.note_new_generators()
        return self._log, len(self._log.calls)

    def call(self, env: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call, and keep it. `mark` or `note_new_generators` comes first."""
        if len(args) == 1 and not kwargs and type(args[0]) in IMMUTABLE:
            kept = args, kwargs
        elif len(args) == 1 and not kwargs and type(args[0]) is np.ndarray and not args[0].dtype.hasobject:
            kept = (args[0].copy(),), kwargs
        else:
            kept = copy_value(args, True), copy_value(kwargs, True)
        log, has_returned = self._log.calls, False
        count = len(log)
        try:
            self._is_calling = self._is_unfinished = True
            result, has_returned = getattr(env, method)(*args, **kwargs), True
            log[count:] = [(method, *kept, checksum(env, method, result))]
            self._generators = [own.get("_np_random") for own in self._attributes]
            self._is_calling = self._is_unfinished = False
            return result
        except BaseException as error:
            # An env that was cut off has most likely not moved. An error of its own comes again in a replay.
            is_cut_off = not has_returned and is_interrupt(error)
            log[count:] = [] if is_cut_off else [(method, *kept, None)]
            self._is_calling = False
            raise

    def _renew(self) -> None:
        """Start the log at a new snapshot, if there can be one."""
        count, self._due = len(self._log.calls), 2 * len(self._log.calls) + _GROWTH
        try:
            snapshot = self._snapshot()
        except Exception as error:  # Of a user's `get_state`. `get_recording` raises it, and a step does not.
            raise_if_from_handler(error)
            return
        if snapshot is not None and self._snapshots is not None:
            period = max(_LEAST_PERIOD, _CALLS_PER_NODE * self._snapshots.cost)
            self.note_new_generators()  # In the old log, since the snapshot has them.
            self._log, self._due = Log(snapshot, []), min(_GROWTH * count + 2, period)

    def _snapshot(self) -> Snapshot | None:
        try:
            return None if self._snapshots is None else self._snapshots.take()
        except (NoPlainForm, RecursionError) as error:
            self._why_none = str(error)
            return None

    def note_new_generators(self) -> None:
        current = [own.get("_np_random") for own in self._attributes]
        if current == self._generators and not self._is_unfinished:
            return
        if self._is_unfinished:
            self._log.calls.append((calls.SET_ALL_GENERATORS, tuple(map(generators_of, self._layers)), {}, None))
            self._is_unfinished = False
        for index, generator in enumerate(current):
            if generator is not self._generators[index]:
                self._log.calls.append((calls.SET_GENERATOR, (index, copy.deepcopy(generator)), {}, None))
        self._generators = current

    def _tell_workers(self, env: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        result = getattr(type(env), method)(env, *args, **kwargs)
        if not self._is_calling:
            self._log.calls.append((calls.TO_WORKERS[method], copy_value(args, True), copy_value(kwargs, True), None))
        return result

    # Saving and resuming.

    def state(self, before: Mark | None = None) -> dict[str, Any]:
        """The way to where the env is, as plain data. docs/formats/recording-format.md has its entries.

        Args:
            before: If a signal handler has interrupted a call of the env, the moment before that call. The env may be
                halfway through it, so of its present state only the generators of its action spaces are kept.
        """
        if before is None and self._is_calling:  # A call that moves nothing, such as `observe`.
            before = self._log, len(self._log.calls)
        end = self._snapshot() if before is None else None
        if before is None and end is None:
            self.note_new_generators()
            self._check_unseeded_workers()
            if len(self._log.calls) >= _MANY_CALLS:
                warn(f"the history of {self._name} grows with the run, as no snapshot can hold it: {self._why_none}")
        (start, kept), count = before or (self._log, len(self._log.calls))
        if end is not None:  # One call is kept as a test of whether a snapshot is all that the env goes by.
            is_tested = self._snapshots is not None and self._snapshots.has_users_code and start is not None
            start, count = (start, 1) if is_tested else (None, 0)
        layers = []
        for layer, as_made in zip(self._layers, self._as_made, strict=True):
            now = {} if before is not None else fingerprints_of(layer, with_simulators=end is None)
            layers.append(
                {
                    "name": type(layer).__name__,
                    "settings": {name: own for name, own in as_made.items() if now.get(name) == own},
                    "attributes": now if end is None else {},
                    "generators": generators_of(layer) if before is None else action_generators_of(layer),
                }
            )
        return {
            "start": copy_value(start),
            "calls": list(map(calls.copied, kept[:count])),
            "end": end,
            "outside": self._snapshots.changes_outside() if self._snapshots and before is None and end is None else {},
            "layers": layers,
        }

    def _check_unseeded_workers(self) -> None:
        """The generators of an async env's workers cannot be saved. If they had no seed, try the first reset now."""
        first = next((at for at, call in enumerate(self._log.calls) if call[0] == "reset"), None)
        is_async = isinstance(self._layers[0].unwrapped, AsyncVectorEnv)
        if is_async and first is not None and self._log.calls[first][2].get("seed") is None:
            self._replayed(Log(None, self._log.calls[: first + 1])).close()

    def checked(self, state: Mapping[str, Any]) -> Log:
        """The log of a state. It raises `ForkError` if the env was made in another way, and changes nothing."""
        ours, theirs = [type(layer).__name__ for layer in self._layers], [layer["name"] for layer in state["layers"]]
        if ours != theirs:
            raise ForkError(f"the history is of {_wrapped(theirs)}, and this env is {_wrapped(ours)}")
        if state.get("start") is not None or state.get("end") is not None:  # A snapshot would overwrite the settings.
            saved = [layer["settings"] for layer in state["layers"]]
            volatile_attributes(self._layers, saved, self._as_made, self._new_env)
        return Log(copy_value(state.get("start")), [calls.copied(call) for call in state["calls"]])

    def resume(
        self,
        env: Any,
        log: Log,
        state: Mapping[str, Any],
        was_interrupted: bool,
        compared: Collection[int] | None = None,
    ) -> list[tuple[int, str]]:
        """Bring the env to a checked state, or raise `ForkError`.

        It gives what `volatile_attributes` does.

        Args:
            was_interrupted: Whether the saved env was, within a call. No replay can leave it just so.
            compared: The places of the layers that must be as they were; by default all.
        """
        before, end, volatile = self._log, state.get("end"), []
        # If this fails, the calls have been made all the same.
        self._log, self._due = log if log.start is not None else Log(before.start, before.calls + log.calls), 0
        self._replay(env, log)
        self._log, self._is_unfinished = log, was_interrupted
        if end is not None:
            self._restore(env, end)
            self._log = Log(copy_value(end), [])
        elif not was_interrupted:
            self._check_outside(state.get("outside", {}))
            places = range(len(self._layers)) if compared is None else compared
            saved: list[Any] = [layer["attributes"] if at in places else {} for at, layer in enumerate(state["layers"])]
            found = list(map(fingerprints_of, self._layers))
            volatile = volatile_attributes(self._layers, saved, found, lambda: self._replayed(log))
        for layer, saved_layer in zip(self._layers, state["layers"], strict=True):
            set_generators(layer, saved_layer["generators"], in_place=end is not None)
        self.watch(env)
        return volatile

    def _check_outside(self, saved: Mapping[str, bytes]) -> None:
        """Refuse a change to a global or the like that the calls have not made again."""
        for key, expected in saved.items():
            if self._snapshots is not None and self._snapshots.digest_outside(key) != expected:
                raise ForkError(
                    f"a global, a class attribute or a closure at {self._snapshots.named(key)} is not what it was "
                    "in the saved run. Keep what you change by hand in an attribute of the env, which a snapshot holds"
                )

    def _replay(self, env: Any, log: Log) -> None:
        if log.start is not None:
            self._restore(env, log.start)
        self._is_calling = True  # So that what a call sends to an async env's workers is not noted again.
        try:
            calls.repeat(env, log.calls)
        finally:
            self._is_calling = False

    def _restore(self, env: Any, snapshot: Snapshot) -> None:
        try:
            (self._snapshots or Snapshots(env)).restore(snapshot)
        except NoPlainForm as error:
            raise ForkError(
                f"the recording has a snapshot of {self._name}, and this one can take none: {error}. Make the env as "
                "that run did, after the same calls of register_fork"
            ) from None

    # Forking.

    def fork(self, original: Any) -> tuple[Any, History]:
        """A new env in the state of the recorded one, and its history."""
        state = self.state()
        # Within one process, state outside the env is shared and not lost.
        state |= {"outside": {}} if state["end"] is None else {"start": None, "calls": []}
        log, layers = Log(state["start"], state["calls"]), self._layers
        inner = [at for at, layer in enumerate(layers) if any(vars(layer) is own for own in self._attributes)]
        is_async = isinstance(original.unwrapped, AsyncVectorEnv)
        # Where it can, it copies the wrappers as they are, for they may have been set by hand.
        for compared in [] if is_async else inner, range(len(layers) - is_async):
            env, history = self._new_history()
            try:
                volatile = history.resume(env, log, state, False, compared)
                volatile += [(at, name) for at in compared for name in incidental_constants(layers[at])]
                for at, name in volatile:
                    vars(history._layers[at])[name] = copy.deepcopy(vars(layers[at])[name])
            except BaseException:
                env.close()
                raise
            if state["end"] is not None or isinstance(compared, range):
                break
            try:
                pairs = list(zip(innermost_envs(original), innermost_envs(env), strict=True))
                env, history = grafted(original, pairs), copy.copy(history)
                break
            except ForkError:
                env.close()
        history.watch(env)
        return env, history

    def _replayed(self, log: Log) -> Any:
        """A new env that has been through a log."""
        env, history = self._new_history()
        try:
            history._replay(env, log)
        except BaseException:
            env.close()
            raise
        return env

    def _new_history(self) -> tuple[Any, History]:
        env, history = self._new_env(), copy.copy(self)
        history._begin(env)
        return env, history

    def _new_env(self) -> Any:
        if self._unused is not None:
            return rebuilt(self._unused)
        if self._spec is not None:
            try:
                return gymnasium.make(self._spec)
            except Exception as error:
                raise_if_from_handler(error)
                self._problem = str(error)
        raise ForkError(f"{self._name} can be neither copied nor built again ({self._problem}); call register_fork")


def _wrapped(names: list[str]) -> str:
    """The names of an env's layers, from the outermost. Those that a vector env repeats are given once."""
    return " around ".join(dict.fromkeys(names)) + f" ({counted(len(names), 'layer')} in all)"


def _settings_of(layer: Any) -> Fingerprints:
    """The fingerprints of a layer that has just been made. A float that tells the time of day is no setting."""
    clocks = [name for name, own in vars(layer).items() if type(own) is float and 0 <= time.time() - own < _DAY]
    return {name: own for name, own in fingerprints_of(layer, with_simulators=False).items() if name not in clocks}
