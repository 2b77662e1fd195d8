"""NumPy's random generators as plain data, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.random import Generator, SeedSequence

from lookback.arguments import integer

_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")}
_LARGEST_POOL = 1 << 16


def has_plain_state(generator: Generator) -> bool:
    """Whether a generator's bit generator is one of NumPy's own, whose state can be saved."""
    return type(generator.bit_generator) in _BIT_GENERATORS.values()


def state_of_generator(generator: Generator) -> dict[str, Any]:
    """A generator's state as plain data, with the seed sequence from which it spawns."""
    bits: Any = generator.bit_generator
    seeds = bits._seed_seq  # It has a public name only from NumPy 1.25 on.
    return {"bits": bits.state, "seeds": seeds.state if isinstance(seeds, SeedSequence) else None}


def restored_generator(state: Mapping[str, Any]) -> Generator:
    seeds = state["seeds"]
    if seeds is not None and integer(seeds["pool_size"], "pool_size") > _LARGEST_POOL:
        raise ValueError(f"pool_size: expected at most {_LARGEST_POOL}, found {seeds['pool_size']}")
    bits = _BIT_GENERATORS[state["bits"]["bit_generator"]](None if seeds is None else SeedSequence(**seeds))
    _check_position(state["bits"])
    bits.state = state["bits"]
    return Generator(bits)


def _check_position(bits: Mapping[str, Any]) -> None:
    """Refuse a position outside the buffer of MT19937 or Philox. NumPy would take it, and read out of bounds."""
    position, size = (bits["buffer_pos"], 4) if "buffer_pos" in bits else (bits["state"].get("pos", 0), 624)
    if integer(position, "the generator's position") > size:
        raise ValueError(f"the generator's position: expected at most {size}, found {position}")
