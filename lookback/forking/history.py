"""Forking an env that cannot be copied, by building another and making the same calls."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from lookback.errors import ForkError
from lookback.forking.copies import grafted, rebuilt
from lookback.forking.outcomes import digest, outcome
from lookback.items.values import IMMUTABLE, copy_value, equal


class Call(NamedTuple):
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    digest: bytes | None  # None if the env raised.


class History:
    """Every call since recording began, and an unused copy of the env from then."""

    def __init__(self, env: Any) -> None:
        self._name = type(env.unwrapped).__name__
        self._calls: list[Call] = []
        self._problem = ""
        self._spec = env.spec if isinstance(env, gymnasium.Env) else None
        self._unused = None
        try:
            self._unused = rebuilt(env)
        except ForkError as error:
            self._problem = str(error.__cause__ or error)
        if self._unused is not None and isinstance(self._unused.unwrapped, AsyncVectorEnv):
            self._unused.close()  # Only its recipe is needed, not its processes.

    def call(self, env: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._calls.append(Call(method, copy_value(args, True), copy_value(kwargs, True), None))
        result = getattr(env, method)(*args, **kwargs)
        self._calls[-1] = self._calls[-1]._replace(digest=digest(outcome(env, method, result)))
        return result

    def fork(self, original: Any) -> Any:
        """Only the innermost envs come from the replay. Wrappers are copied, for they may have been set by hand."""
        replayed = self._replayed()
        pairs = list(zip(_innermost(original), _innermost(replayed), strict=True))
        for old, new in pairs:
            for name, value in vars(old).items():
                if name[0] != "_" and type(value) in IMMUTABLE and not equal(value, vars(new).get(name)):
                    replayed.close()
                    raise ForkError(
                        f"{self._name}.{name} is {value!r}, and replaying its history gives {vars(new).get(name)!r}. "
                        "Change an env only through the recorder, or call register_fork"
                    )
        try:
            return grafted(original, {id(old): new for old, new in pairs})
        except ForkError:
            return replayed  # A wrapper cannot be copied either.

    def _replayed(self) -> Any:
        """A new env that has been through every call, with the recorded result each time."""
        env = self._new_env()
        for index, (method, args, kwargs, expected) in enumerate(self._calls):
            failure = None
            try:
                found = digest(
                    outcome(env, method, getattr(env, method)(*copy_value(args, True), **copy_value(kwargs, True)))
                )
            except Exception as error:
                found, failure = None, error
            if found != expected:
                env.close()
                raise ForkError(
                    f"{self._name} did not repeat its history: call {index}, a {method}, gave another result. Seed the "
                    "first reset and make every call through the recorder, or call register_fork"
                ) from failure
        return env

    def _new_env(self) -> Any:
        if self._unused is not None:
            return rebuilt(self._unused)
        if self._spec is not None:
            try:
                return gymnasium.make(self._spec)
            except Exception as error:
                self._problem = str(error)
        raise ForkError(f"{self._name} can be neither copied nor built again ({self._problem}); call register_fork")

    def __deepcopy__(self, memo: dict[int, Any]) -> History:
        result = copy.copy(self)
        result._calls = self._calls[:]
        return result


def _innermost(env: Any) -> list[Any]:
    env = env.unwrapped
    return [inner.unwrapped for inner in env.envs] if isinstance(env, SyncVectorEnv) else [env]
