"""Drawing slots of a ring, evenly or by priority, among those that a read allows."""

from __future__ import annotations

import numpy as np
from numpy.random import Generator

from lookback.batches.read import Read
from lookback.items.values import Array
from lookback.replay.ring import Ring


def draw(ring: Ring, generator: Generator, count: int) -> Array:
    """Any slots, with replacement."""
    if ring.priorities is None:
        uniform = generator.random(count)  # Scaling it is thrice as fast as `integers`.
        uniform *= float(ring.size)
        return uniform.astype(np.int64)
    return np.minimum(ring.priorities.draw(generator, count), ring.size - 1)


def draw_allowed(ring: Ring, generator: Generator, count: int, read: Read) -> Array:
    """Slots that can be read. Those that cannot are drawn again, which leaves the others' odds as they were."""
    slots = allowed_among(ring, draw(ring, generator, count), read)
    tries = count
    while len(slots) < count and (tries := 4 * tries) < ring.size:  # Beyond that, a list of all is cheaper.
        slots = np.concatenate([slots, allowed_among(ring, draw(ring, generator, tries), read)])
    if len(slots) >= count:
        return slots[:count]
    every = candidates(ring, read)
    if not len(every):
        raise nothing_to_draw(ring.size, read)
    return np.concatenate([slots, draw_among(ring, generator, count - len(slots), every)])


def allowed_among(ring: Ring, slots: Array, read: Read) -> Array:
    allowed = read.allowed(ring, slots)
    return slots if allowed is None else slots[allowed]


def candidates(ring: Ring, read: Read) -> Array:
    """All slots that can be read. It takes time in proportion to the ring's size."""
    return allowed_among(ring, np.arange(ring.size), read)


def draw_among(ring: Ring, generator: Generator, count: int, slots: Array) -> Array:
    masses = masses_of(ring, slots)
    return generator.choice(slots, count, p=masses / masses.sum())


def masses_of(ring: Ring, slots: Array) -> Array:
    """What the odds of drawing these slots are in proportion to."""
    return np.ones(len(slots)) if ring.priorities is None else ring.priorities.masses[slots]


def nothing_to_draw(size: int, read: Read) -> ValueError:
    return ValueError(f"none of the {size} stored steps can be drawn: a step needs {read.why_not()}")
