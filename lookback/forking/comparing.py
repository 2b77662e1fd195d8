"""Finding what was changed on an env by hand, by comparing it with one that has only been through the same calls."""

from __future__ import annotations

import copy
import enum
from collections import deque
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from lookback.forking.copies import fork, is_env, is_opaque
from lookback.items.values import IMMUTABLE, equal

_DEPTH = 6  # Far enough for an env's settings, and not as far as all that it can reach.


def differing_attributes(old: Any, new: Any) -> list[str]:
    """Those of an env or wrapper whose values differ. What lies within a simulator cannot be compared."""
    own = {name: value for name, value in vars(old).items() if name != "_cached_spec"}  # Reading `spec` sets that.
    return [name for name, value in own.items() if _differs(value, vars(new).get(name), _DEPTH)]


def _differs(old: Any, new: Any, depth: int) -> bool:
    if old is new or not depth or not (_is_comparable(old) and _is_comparable(new)):
        return False
    if isinstance(old, gymnasium.Space):
        return bool(old != new) and type(old).__eq__ is not object.__eq__
    if isinstance(old, dict) and isinstance(new, dict):
        has_plain_keys = all(type(key) in IMMUTABLE for key in (*old, *new))
        return has_plain_keys and (old.keys() != new.keys() or any(_differs(old[k], new[k], depth - 1) for k in old))
    if isinstance(old, (list, tuple, deque)) and isinstance(new, (list, tuple, deque)):
        if not all(map(_is_comparable, (*old, *new))):
            return False
        return len(old) != len(new) or any(_differs(a, b, depth - 1) for a, b in zip(old, new, strict=True))
    if type(old) is type(new) and hasattr(old, "__dict__") and not isinstance(old, enum.Enum):
        return _differs(vars(old), vars(new), depth - 1)
    return not equal(old, new)


def _is_comparable(value: Any) -> bool:
    if type(value) in IMMUTABLE or isinstance(value, (dict, list, tuple, deque, enum.Enum)):
        return True
    if isinstance(value, np.ndarray):
        return value.dtype.kind != "O"  # type: ignore[no-any-return]
    if isinstance(value, (set, frozenset)):
        return all(type(entry) in IMMUTABLE for entry in value)
    return hasattr(value, "__dict__") and not (callable(value) or is_env(value) or is_opaque(value))


def copy_generators(old: Any, new: Any) -> None:
    """Give an env or wrapper the random state of another, and its spaces that of the other's."""
    for name, value in vars(old).items():
        if isinstance(value, (np.random.Generator, np.random.RandomState)):
            _set_generator(new, name, value)
    for space, twin in zip(_spaces_of(old), _spaces_of(new), strict=False):
        for part, twin_part in zip(_within(fork(space)), _within(twin), strict=False):
            twin_part._np_random = part._np_random


def _set_generator(owner: Any, name: str, like: Any) -> None:
    """In place if it can be, for the env's parts may hold the generator too."""
    own = vars(owner).get(name)
    if isinstance(own, np.random.Generator) and type(own.bit_generator) is type(getattr(like, "bit_generator", None)):
        own.bit_generator.state = like.bit_generator.state
    else:
        vars(owner)[name] = copy.deepcopy(like)


def _spaces_of(env: Any) -> list[Any]:
    if not hasattr(env, "possible_agents"):
        return [value for _, value in sorted(vars(env).items()) if isinstance(value, gymnasium.Space)]
    return [of(agent) for agent in env.possible_agents for of in (env.observation_space, env.action_space)]


def _within(value: Any) -> Iterator[Any]:
    """A space and all the spaces that it holds."""
    if isinstance(value, gymnasium.Space):
        yield value
        value = vars(value)
    if isinstance(value, (dict, tuple, list)):
        for entry in value.values() if isinstance(value, dict) else value:
            yield from _within(entry)
