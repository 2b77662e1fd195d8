"""The random generators of an env and of its spaces: reading their states, and setting those in place."""

from __future__ import annotations

import copy
import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from lookback.forking.spaces import spaces_of, within
from lookback.items.generators import restored_generator
from lookback.items.values import copy_value

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def saved_form(generator: Any) -> Any:
    """A generator as `save` takes it: a `Generator` is itself, a `RandomState` a dict, and a `Random` a tuple."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state(False) if isinstance(generator, np.random.RandomState) else generator


def set_state(generator: Any, saved: Any) -> None:
    """Give a generator the state of another of its kind, which is in its `saved_form`."""
    if isinstance(generator, random.Random):
        generator.setstate(saved)
    elif isinstance(generator, np.random.RandomState):
        bits = {key: saved[key] for key in ("bit_generator", "state")}
        if bits["bit_generator"] == "MT19937":
            restored_generator({"bits": bits, "seeds": None})  # It refuses a position that is out of bounds.
        generator.set_state(copy_value(saved))
    else:
        generator.bit_generator.state = saved.bit_generator.state


def generators_of(env: Any) -> dict[str, Any]:
    """Copies of the random generators of an env or wrapper, and of its spaces, each in its `saved_form`."""
    own = {
        name: saved_form(value)
        for name, value in vars(env).items()
        if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)  # That one has no state.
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


def set_generators(env: Any, generators: Mapping[str, Any], in_place: bool = False) -> None:
    """Give an env or wrapper, and its spaces, the generators that `generators_of` returned.

    Args:
        in_place: Whether a space that has a generator keeps that object, which it may share with another.
    """
    generators = copy.deepcopy(generators)
    for name, value in generators["own"].items():
        _set_attribute(env, name, value)
    for space, by_part in zip(spaces_of(env), generators["spaces"], strict=False):
        for part, generator in zip(within(space), by_part, strict=False):
            if in_place and generator is not None:
                _set_attribute(part, "_np_random", generator)
            else:
                part._np_random = generator


def _set_attribute(owner: Any, name: str, saved: Any) -> None:
    """Set a generator in place if possible, for the env's parts may hold it too."""
    own = vars(owner).get(name)
    if isinstance(saved, np.random.Generator):
        if not isinstance(own, np.random.Generator) or type(own.bit_generator) is not type(saved.bit_generator):
            own = saved
    else:
        cls = np.random.RandomState if isinstance(saved, dict) else random.Random
        own = own if isinstance(own, cls) else cls()
    set_state(own, saved)
    vars(owner)[name] = own
