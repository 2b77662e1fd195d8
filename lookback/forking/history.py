"""Forking an env that cannot be copied, by building another and making the same calls."""

from __future__ import annotations

import copy
import reprlib
from functools import partial
from typing import Any, NamedTuple

import gymnasium
from gymnasium.vector import AsyncVectorEnv

from lookback.errors import ForkError
from lookback.forking.copies import grafted, rebuilt
from lookback.forking.differences import copy_generators, differing_attributes, generators_of, set_generators
from lookback.forking.layers import inner_envs, layers_of
from lookback.forking.outcomes import digest, outcome
from lookback.forking.simulators import simulator_states
from lookback.items.values import copy_value, equal
from lookback.signals import is_interrupt, raise_if_from_handler

_SET_GENERATOR = "np_random"
_SET_ALL_GENERATORS = "generators"
_TO_WORKERS = {"set_attr": "set_attr", "call_async": "call"}  # Of an async vector env, with the method that repeats it.


class Call(NamedTuple):
    """A call of the env; or, with no digest to check, new generators or a message to an async env's workers."""

    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    digest: bytes | None  # None if the call did not finish.


class History:
    """Every call of an env since recording began, and an unused copy of the env to repeat them on."""

    def __init__(self, env: Any) -> None:
        self._name = type(env.unwrapped).__name__
        self.calls: list[Call] = []
        self._problem = ""
        self._is_unfinished = False  # Whether the last call is.
        self._spec = env.spec if isinstance(env, gymnasium.Env) else None
        self._unused = None
        try:
            self._unused = rebuilt(env)
        except ForkError as error:
            self._problem = str(error.__cause__ or error)
        if self._unused is not None and isinstance(self._unused.unwrapped, AsyncVectorEnv):
            self._unused.close()  # Only its recipe is needed, not its processes.
        self.watch(env)

    def watch(self, env: Any) -> None:
        """Start noting changes to this env's generators and workers. It is the recorded env, or a fork of that."""
        self._layers = list(layers_of(env))
        self._innermost = _innermost(env)
        self._generators = self._current_generators()
        self._is_calling = False
        if isinstance(env.unwrapped, AsyncVectorEnv):  # Its envs cannot be looked at, so what reaches them is noted.
            for method in _TO_WORKERS:
                setattr(env.unwrapped, method, partial(self._tell_workers, env.unwrapped, method))

    def call(self, env: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call, and keep it."""
        self._note_new_generators()
        call, count = Call(method, copy_value(args, True), copy_value(kwargs, True), None), len(self.calls)
        has_returned = False
        try:
            self._is_calling, self._is_unfinished = True, True
            result, has_returned = getattr(env, method)(*args, **kwargs), True
            self.calls[count:] = [call._replace(digest=digest(outcome(env, method, result)))]
            self._generators = self._current_generators()
            self._is_calling, self._is_unfinished = False, False
            return result
        except BaseException as error:
            # An env that was cut off has most likely not moved. An error of its own comes again in a replay.
            is_cut_off = not has_returned and is_interrupt(error)
            self.calls[count:] = [] if is_cut_off else [call]
            self._is_calling = False
            raise

    def note_unfinished_call(self) -> None:
        """Have the generators noted before the next call, for a replay may leave them elsewhere."""
        self._is_unfinished = True

    def all_calls(self) -> list[Call]:
        if not self._is_calling:  # A signal handler may ask in the middle of a call.
            self._note_new_generators()
        return self.calls

    def fork(self, original: Any) -> Any:
        """Fork by replaying the innermost envs. Wrappers are copied, for they may have been set by hand."""
        self._note_new_generators()
        replayed = self.replayed()
        try:
            pairs = list(zip(_innermost(original), _innermost(replayed), strict=True))
            self._match(original, replayed, [old for old, _ in pairs])
            try:
                return grafted(original, pairs)
            except ForkError:  # A wrapper cannot be copied either.
                self._match(original, replayed, list(layers_of(original)))
                return replayed
        except BaseException:
            replayed.close()
            raise

    def __deepcopy__(self, memo: dict[int, Any]) -> History:
        result = copy.copy(self)
        result.calls = self.calls[:]
        return result

    def _current_generators(self) -> list[Any]:
        return [vars(env).get("_np_random") for env in self._innermost]

    def _note_new_generators(self) -> None:
        current = self._current_generators()
        if self._is_unfinished:
            self.calls.append(Call(_SET_ALL_GENERATORS, tuple(map(generators_of, self._layers)), {}, None))
            self._is_unfinished = False
        for index, generator in enumerate(current):
            if generator is not self._generators[index]:
                self.calls.append(Call(_SET_GENERATOR, (index, copy.deepcopy(generator)), {}, None))
        self._generators = current

    def _tell_workers(self, env: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        result = getattr(type(env), method)(env, *args, **kwargs)
        if not self._is_calling:
            self.calls.append(Call(_TO_WORKERS[method], copy_value(args, True), copy_value(kwargs, True), None))
        return result

    def _match(self, original: Any, replayed: Any, chosen: list[Any]) -> None:
        """Refuse what was set by hand on the chosen layers, and bring over what a replay cannot give."""
        if isinstance(original.unwrapped, AsyncVectorEnv):
            chosen = [layer for layer in chosen if layer is not original.unwrapped]
            copy_generators(original.unwrapped, replayed.unwrapped)
        again = None
        for place, (old, new) in enumerate(zip(layers_of(original), layers_of(replayed), strict=True)):
            if not any(old is layer for layer in chosen):
                continue
            copy_generators(old, new)
            states = simulator_states(new)
            for name, state in simulator_states(old).items():
                if not equal(state, states.get(name)):
                    raise ForkError(
                        f"{type(old).__name__}.{name} is not where replaying its history leaves it. Seed the first "
                        "reset and change the simulator only through the recorder, or call register_fork"
                    )
            for name in differing_attributes(old, new):
                if name == "_np_random_seed":
                    vars(new)[name] = vars(old)[name]
                    continue
                if again is None:
                    again = self.replayed()
                    again.close()
                # What differs in every run, such as the time of day, was not set by hand.
                if name not in differing_attributes(new, list(layers_of(again))[place]):
                    raise _set_by_hand(old, new, name)
                vars(new)[name] = copy.deepcopy(vars(old)[name])

    def replayed(self) -> Any:
        """A new env that has been through every call, with the recorded result each time."""
        env = self._new_env()
        try:
            repeat_calls(env, self.calls)
        except BaseException:
            env.close()
            raise
        return env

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


def repeat_calls(env: Any, calls: list[Call]) -> None:
    """Make these calls of a new env, and raise `ForkError` at the first that gives another result."""
    for index, (method, args, kwargs, expected) in enumerate(calls):
        args, kwargs = copy_value(args, True), copy_value(kwargs, True)
        found, failure = None, None
        try:
            if method == _SET_GENERATOR:
                _innermost(env)[args[0]].np_random = copy.deepcopy(args[1])
            elif method == _SET_ALL_GENERATORS:
                for layer, generators in zip(layers_of(env), args, strict=True):
                    set_generators(layer, generators)
            elif method in _TO_WORKERS.values():
                getattr(env.unwrapped, method)(*args, **kwargs)
            else:
                found = digest(outcome(env, method, getattr(env, method)(*args, **kwargs)))
        except Exception as error:
            raise_if_from_handler(error)
            failure = error
        if expected is not None and found != expected:
            raise ForkError(
                f"{type(env.unwrapped).__name__} did not repeat its history: call {index}, a {method}, gave another "
                "result. Seed the first reset and make every call through the recorder, or call register_fork"
            ) from failure


def _innermost(env: Any) -> list[Any]:
    return [layer for layer in layers_of(env.unwrapped) if not inner_envs(layer)]


def _set_by_hand(old: Any, new: Any, name: str) -> ForkError:
    now, replayed = (reprlib.repr(vars(env).get(name)) for env in (old, new))
    return ForkError(
        f"{type(old).__name__}.{name} is {now}, and replaying its history gives {replayed}. "
        "Change an env only through the recorder, or call register_fork"
    )
