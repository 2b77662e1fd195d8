"""The spaces of an env, each of which has a random generator of its own."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator
from inspect import signature
from typing import Any

import gymnasium
import numpy as np

from lookback.forking.layers import layers_of


def spaces_of(env: Any) -> list[Any]:
    """The spaces of one env or wrapper, in an order that is the same for a copy. Saved recordings rely on it."""
    if not hasattr(env, "possible_agents"):
        return [value for _, value in sorted(vars(env).items()) if isinstance(value, gymnasium.Space)]
    methods = env.observation_space, env.action_space
    by_position = [method(agent) for agent in env.possible_agents for method in methods]
    return by_position + [space for method in methods for space in _cached_by_keyword(method, env.possible_agents)]


def _cached_by_keyword(method: Any, agents: Collection[Any]) -> list[Any]:
    """The spaces that a cached method gives for `method(agent=...)`, which a cache keeps apart from `method(agent)`.

    A cache that is too small for both kinds of call, from an env and its fork, is not asked: it would drop spaces.
    """
    if not hasattr(method, "cache_info"):
        return []
    capacity = method.cache_info().maxsize
    if capacity is not None and capacity < 4 * len(agents):
        return []
    parameter = next(iter(signature(method).parameters.values()))
    if parameter.kind is not parameter.POSITIONAL_OR_KEYWORD:
        return []
    return [method(**{parameter.name: agent}) for agent in agents]


def within(value: Any) -> Iterator[Any]:
    """A space and all the spaces that it holds."""
    if isinstance(value, gymnasium.Space):
        yield value
        value = vars(value)
    if isinstance(value, (dict, tuple, list)):
        for entry in value.values() if isinstance(value, dict) else value:
            yield from within(entry)


def with_sorted_characters(plain: Any) -> Any:
    """A space's plain data in the form to compare. The order of a Text's characters may differ between processes."""
    if not isinstance(plain, dict):
        return plain
    if plain["type"] == "Text":
        return plain | {"charset": "".join(sorted(plain["charset"]))}
    return plain | {"parts": list(map(with_sorted_characters, plain["parts"]))} if "parts" in plain else plain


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
