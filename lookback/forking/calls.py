"""The calls in an env's history, and repeating them."""

from __future__ import annotations

import copy
from typing import Any

from lookback.errors import ForkError
from lookback.forking.generators import set_generators
from lookback.forking.layers import innermost_envs, layers_of
from lookback.forking.outcomes import checksum, digest, outcome
from lookback.items.values import copy_value
from lookback.signals import raise_if_from_handler

# The method, its arguments by position and by name, and the checksum of its result. That is None if the call did not
# finish, and for the "methods" below. Recordings store this tuple; in version 1, the checksum is a digest.
Call = tuple[str, tuple[Any, ...], dict[str, Any], "int | bytes | None"]

SET_GENERATOR = "np_random"
SET_ALL_GENERATORS = "generators"
TO_WORKERS = {"set_attr": "set_attr", "call_async": "call"}  # Of an async vector env, with the method that repeats it.


def copied(call: Call) -> Call:
    method, args, kwargs, expected = call
    arguments = copy.deepcopy(args) if expected is None else copy_value(args, True)  # Maybe a generator.
    return method, arguments, copy_value(kwargs, True), expected


def repeat(env: Any, calls: list[Call]) -> None:
    """Make these calls of an env, and raise `ForkError` at the first that gives another result."""
    for index, call in enumerate(calls):
        method, args, kwargs, expected = copied(call)
        found: int | bytes | None = None
        failure = None
        try:
            if method == SET_GENERATOR:
                innermost_envs(env)[args[0]].np_random = args[1]
            elif method == SET_ALL_GENERATORS:
                for layer, generators in zip(layers_of(env), args, strict=True):
                    set_generators(layer, generators)
            elif method in TO_WORKERS.values():
                getattr(env.unwrapped, method)(*args, **kwargs)
            else:
                result = getattr(env, method)(*args, **kwargs)
                is_old = isinstance(expected, bytes)
                found = digest(outcome(env, method, result)) if is_old else checksum(env, method, result)
        except Exception as error:
            raise_if_from_handler(error)
            failure = error
        if expected is not None and found != expected:
            raise ForkError(
                f"{type(env.unwrapped).__name__} did not repeat its history: call {index}, a {method}, gave another "
                "result. Seed the first reset and make every call through the recorder. Let the env and its wrappers "
                "draw from self.np_random, and not from a global generator. For other state, call register_fork"
            ) from failure
