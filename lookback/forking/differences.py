"""Finding what was changed on an env by hand, by comparing it with one that has only been through the same calls."""

from __future__ import annotations

import copy
import enum
import re
from collections import deque
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from lookback.forking.copies import is_env, is_opaque
from lookback.forking.outcomes import digest
from lookback.forking.simulators import simulator_states
from lookback.forking.spaces import spaces_of, within
from lookback.items.values import IMMUTABLE, equal

_DEPTH = 6  # Far enough for an env's settings, and not as far as all that it can reach.
_GENERATORS = (np.random.Generator, np.random.RandomState)
# These may differ between two processes that make the same env, and change no result.
_INCIDENTAL = re.compile(r"render|(^|_)(spec|kwargs|args|metadata|random_seed|fullpath|path|dir|folder|file)$")


def differing_attributes(old: Any, new: Any) -> list[str]:
    """The names of the attributes that differ between two envs or wrappers. Simulators are left out."""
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
    if _class_name(old) == _class_name(new) and hasattr(old, "__dict__") and not isinstance(old, enum.Enum):
        return _differs(vars(old), vars(new), depth - 1)
    return not equal(old, new)


def _class_name(value: Any) -> tuple[str, str]:
    """The module and name of a value's class. A class that is defined in a function is a new object at every call."""
    return type(value).__module__, type(value).__qualname__


def _is_comparable(value: Any) -> bool:
    if type(value) in IMMUTABLE or isinstance(value, (dict, list, tuple, deque, enum.Enum)):
        return True
    if isinstance(value, np.ndarray):
        return value.dtype.kind != "O"  # type: ignore[no-any-return]
    if isinstance(value, (set, frozenset)):
        return all(type(entry) in IMMUTABLE for entry in value)
    return hasattr(value, "__dict__") and not (callable(value) or is_env(value) or is_opaque(value))


def fingerprints_of(env: Any) -> dict[str, bytes]:
    """A digest of each attribute of an env or wrapper, for another process. It is empty where none can be taken."""
    own = {name: _outline(value, _DEPTH) for name, value in vars(env).items() if not _INCIDENTAL.search(name)}
    own |= simulator_states(env)
    return {name: b"" if outline is ... else digest(outline) for name, outline in own.items()}


def _outline(value: Any, depth: int) -> Any:
    """What `_differs` would look at, as plain data, with an ellipsis for the rest."""
    if not depth or not _is_comparable(value) or isinstance(value, gymnasium.Space):
        return ...
    if isinstance(value, dict):
        has_plain_keys = all(type(key) in IMMUTABLE for key in value)
        return {key: _outline(entry, depth - 1) for key, entry in value.items()} if has_plain_keys else ...
    if isinstance(value, (list, tuple, deque)):
        return [_outline(entry, depth - 1) for entry in value] if all(map(_is_comparable, value)) else ...
    if isinstance(value, (set, frozenset)):
        return sorted(map(repr, value))
    if isinstance(value, enum.Enum):
        return value.name
    return _outline(vars(value), depth - 1) if hasattr(value, "__dict__") else value


def generators_of(env: Any) -> dict[str, Any]:
    """Copies of the random generators of an env or wrapper, and of its spaces. A `RandomState` is its state."""
    own = {
        name: value.get_state(False) if isinstance(value, np.random.RandomState) else value
        for name, value in vars(env).items()
        if isinstance(value, _GENERATORS)
    }
    of_spaces = [[part._np_random for part in within(space)] for space in spaces_of(env)]
    return copy.deepcopy({"own": own, "spaces": of_spaces})


def action_generators_of(env: Any) -> dict[str, Any]:
    """As `generators_of`, but only those of action spaces, which the user draws from and the env does not."""
    if hasattr(env, "possible_agents"):
        own = [env.action_space(agent) for agent in env.possible_agents]
    else:
        own = [value for name, value in vars(env).items() if name.endswith("action_space")]
    chosen = [space if any(space is action for action in own) else None for space in spaces_of(env)]
    return copy.deepcopy({"own": {}, "spaces": [[part._np_random for part in within(space)] for space in chosen]})


def set_generators(env: Any, generators: Mapping[str, Any]) -> None:
    """Give an env or wrapper, and its spaces, the generators that `generators_of` returned."""
    generators = copy.deepcopy(generators)
    for name, value in generators["own"].items():
        _set_generator(env, name, value)
    for space, by_part in zip(spaces_of(env), generators["spaces"], strict=False):
        for part, generator in zip(within(space), by_part, strict=False):
            part._np_random = generator


def copy_generators(old: Any, new: Any) -> None:
    """Give an env or wrapper the random state of another, and its spaces that of the other's."""
    set_generators(new, generators_of(old))


def _set_generator(owner: Any, name: str, like: Any) -> None:
    """Set a generator's state, in place if possible, for the env's parts may hold the generator too."""
    own = vars(owner).get(name)
    if isinstance(like, dict):
        if not isinstance(own, np.random.RandomState):
            own = vars(owner)[name] = np.random.RandomState()
        own.set_state(like)
    elif isinstance(own, np.random.Generator) and type(own.bit_generator) is type(like.bit_generator):
        own.bit_generator.state = like.bit_generator.state
    else:
        vars(owner)[name] = like
