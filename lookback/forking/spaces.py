"""The spaces of an env, each of which has a random generator of its own."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from lookback.forking.layers import layers_of


def spaces_of(env: Any) -> list[Any]:
    """Those of one env or wrapper, in an order that is the same for a copy."""
    if not hasattr(env, "possible_agents"):
        return [value for _, value in sorted(vars(env).items()) if isinstance(value, gymnasium.Space)]
    return [of(agent) for agent in env.possible_agents for of in (env.observation_space, env.action_space)]


def within(value: Any) -> Iterator[Any]:
    """A space and all the spaces that it holds."""
    if isinstance(value, gymnasium.Space):
        yield value
        value = vars(value)
    if isinstance(value, (dict, tuple, list)):
        for entry in value.values() if isinstance(value, dict) else value:
            yield from within(entry)


def follow_cached_spaces(original: Any, fork: Any, copied: set[int]) -> None:
    """Give a fork's spaces their random state, if they are not among the objects that were `copied`.

    A PettingZoo env gives its spaces by methods, often under `lru_cache`. Such a space lies outside the env.
    """
    generators: dict[int, Any] = {}  # As `deepcopy` keeps them, so that spaces that share one still do.
    for old_layer, new_layer in zip(layers_of(original), layers_of(fork), strict=False):
        if not hasattr(old_layer, "possible_agents"):
            continue
        for old, new in zip(spaces_of(old_layer), spaces_of(new_layer), strict=True):
            for part, twin in zip(within(old), within(new), strict=False) if id(old) not in copied else ():
                if part is not twin:
                    part._np_random = part._np_random or np.random.default_rng()
                    twin._np_random = copy.deepcopy(part._np_random, generators)
                elif part._np_random is not None:
                    raise TypeError(f"all its instances draw from one {type(part).__name__}; give each its own spaces")
