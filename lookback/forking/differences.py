"""Finding what was changed on an env by hand, by comparing it with one that has only been through the same calls."""

from __future__ import annotations

import enum
import types
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

import gymnasium
import numpy as np

from lookback.errors import ForkError
from lookback.forking.copies import is_env, is_opaque
from lookback.forking.incidental import is_incidental, is_no_state
from lookback.forking.layers import layers_of
from lookback.forking.outcomes import digest
from lookback.forking.simulators import simulator_states
from lookback.forking.spaces import with_sorted_characters
from lookback.items.spaces import has_plain_form, to_plain
from lookback.items.values import IMMUTABLE, from_tensor

Fingerprints = Mapping[str, bytes]
_Path = tuple[Any, ...]  # The keys and indices that lead from an attribute to a value within it.

_DEPTH = 6  # Far enough for an env's settings, and not as far as all that it can reach.


def volatile_attributes(
    layers: list[Any], expected: list[Fingerprints], found: list[Fingerprints], make_again: Callable[[], Any]
) -> list[tuple[int, str]]:
    """Refuse an attribute that is not as expected, unless it differs in every run, as the time of day does.

    It gives the attributes that differ in every run, each with the place of its layer.

    Args:
        make_again: Gives another env that has been through all that these layers have.
    """
    volatile, again = [], None
    for place, layer in enumerate(layers):
        for name, wanted in expected[place].items():
            if not wanted or is_no_state(name) or _matches(found[place].get(name), wanted):
                continue
            if wanted == digest({}) and from_tensor(vars(layer).get(name)) is not None:  # Version 1 had no more of it.
                continue
            is_simulator = name in simulator_states(layer)
            if again is None and not is_simulator:
                with suppress(ForkError), closing(make_again()) as other:
                    again = list(map(fingerprints_of, layers_of(other)))
            if is_simulator or again is None or again[place].get(name) == found[place].get(name):
                raise ForkError(
                    f"{type(layer).__name__}.{name} is not what it was in the recorded env. Make the env as before, "
                    "seed its first reset, and change it only through the recorder; or call register_fork"
                )
            volatile.append((place, name))
    return volatile


def _is_comparable(value: Any) -> bool:
    if type(value) in IMMUTABLE or isinstance(value, (dict, list, tuple, deque, enum.Enum)):
        return True
    if isinstance(value, np.ndarray):
        return value.dtype.kind != "O"  # type: ignore[no-any-return]
    if isinstance(value, (set, frozenset)):
        return all(type(entry) in IMMUTABLE for entry in value)
    return hasattr(value, "__dict__") and not (callable(value) or is_env(value) or is_opaque(value))


def fingerprints_of(env: Any, with_simulators: bool = True) -> Fingerprints:
    """A digest of each attribute of an env or wrapper. It is empty where none can be taken."""
    own = {name: _fingerprint(value) for name, value in vars(env).items() if not is_incidental(name, value)}
    simulators = simulator_states(env) if with_simulators else {}
    return own | {name: digest(state) for name, state in simulators.items()}


def _fingerprint(value: Any) -> bytes:
    """The digest of a value's outline, and then that of the spaces within it. Release 0.2 stored only the first."""
    spaces: dict[_Path, Any] = {}
    outline = _outline_of_opaque(value)
    if outline is None:
        outline = _outline(value, (), spaces)
    return (b"" if outline is ... else digest(outline)) + (digest(spaces) if spaces else b"")


def _matches(found: bytes | None, wanted: bytes) -> bool:
    """Whether an attribute has the wanted fingerprint, as far as that goes, or has none. None means no attribute."""
    return found is not None and (not found or found.startswith(wanted))


def _outline_of_opaque(value: Any) -> Any:
    """The outline of a function or a tensor that is itself an attribute; None for anything else."""
    if isinstance(value, types.FunctionType):
        code = value.__code__
        return [value.__qualname__, code.co_names, [own for own in code.co_consts if type(own) in (int, float)]]
    return from_tensor(value)


def _outline(value: Any, path: _Path, spaces: dict[_Path, Any]) -> Any:
    """What can be compared of a value, as plain data, with an ellipsis for the rest. Its spaces go into `spaces`."""
    if len(path) == _DEPTH or not _is_comparable(value):
        return ...
    if isinstance(value, gymnasium.Space):
        if has_plain_form(value):
            spaces[path] = with_sorted_characters(to_plain(value))
        return ...
    if isinstance(value, dict):
        if not all(type(key) in IMMUTABLE for key in value):
            return ...
        return {key: _outline(entry, (*path, key), spaces) for key, entry in value.items()}
    if isinstance(value, (list, tuple, deque)):
        if not all(map(_is_comparable, value)):
            return ...
        return [_outline(entry, (*path, place), spaces) for place, entry in enumerate(value)]
    if isinstance(value, (set, frozenset)):
        return sorted(map(repr, value))
    if isinstance(value, enum.Enum):
        return value.name
    return _outline(vars(value), (*path, "__dict__"), spaces) if hasattr(value, "__dict__") else value
