"""Drawing steps of a source, evenly or by priority, among those that a read allows."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from lookback.arguments import shown
from lookback.batches.read import Read
from lookback.batches.source import Batch, Source
from lookback.items.values import Array


def generator_from(rng: Any) -> Generator:
    """The generator for the argument `rng`, which is a generator, a seed or None."""
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError):
        raise TypeError(f"rng: expected a NumPy Generator or a seed of 0 or more, found {shown(rng)}") from None


def sampled(source: Source, read: Read, count: int, generator: Generator, beta: float) -> Batch:
    """A batch of `count` draws among the steps that the read allows."""
    read.check(source, count)
    if read.takes_any_step and read.unknown_ends(source) is None:
        return weighted(source, read, source.draw(generator, count), generator, beta)
    return undone_on_error(generator, partial(_among_allowed, source, read, count, generator, beta))


def _among_allowed(source: Source, read: Read, count: int, generator: Generator, beta: float) -> Batch:
    rows = source.draw(generator, count)
    quick = read.quick_batch(source, rows)
    if quick is None:
        return weighted(source, read, _with_redraws(source, generator, rows, read), generator, beta)
    drawn = _ids_and_weights(source, rows, beta)
    return quick() | drawn


def undone_on_error(generator: Generator, draw: Callable[[], Batch]) -> Batch:
    """Call `draw`, and restore the generator if that fails, so that later draws are unchanged."""
    before = generator.bit_generator.state
    try:
        return draw()
    except BaseException:
        generator.bit_generator.state = before
        raise


def weighted(source: Source, read: Read, rows: Array, generator: Generator, beta: float) -> Batch:
    """The batch of rows that were drawn, with `id` and `weight`."""
    drawn = _ids_and_weights(source, rows, beta)  # First, for gathering frames empties the processor's caches.
    batch = read.drawn_batch(source, rows, generator)
    batch.update(drawn)
    return batch


def _ids_and_weights(source: Source, rows: Array, beta: float) -> Batch:
    masses = source.masses_of(rows)
    if masses is None:
        weight = np.empty(len(rows), np.float32)
        weight.fill(1)
    else:
        weight = weights(masses, beta)
    return {"id": source.fact("step_id", rows), "weight": weight}


def weights(masses: Array, beta: float) -> Array:
    """Importance weights: (N·P)^-beta over the batch's largest, in which N and the total mass cancel."""
    return np.asarray((masses[masses.argmin()] / masses) ** beta, np.float32)


def uniform(generator: Generator, count: int, stop: int) -> Array:
    """Even draws from 0 to before `stop`."""
    fractions = generator.random(count)  # Scaling them is thrice as fast as `integers`.
    fractions *= float(stop)
    return fractions.astype(np.int64)


def _with_redraws(source: Source, generator: Generator, drawn: Array, read: Read) -> Array:
    """The drawn rows, with those that cannot be read drawn again. That leaves the others' odds as they were."""
    count, rows = len(drawn), allowed_among(source, drawn, read)
    if len(rows) == count:
        return rows
    size, tries = len(source.stored), count
    while len(rows) < count and (tries := 4 * tries) < size:  # Beyond that, a list of all is cheaper.
        rows = np.concatenate([rows, allowed_among(source, source.draw(generator, tries), read)])
    if len(rows) >= count:
        return rows[:count]
    every = candidates(source, read)
    if not len(every):
        raise nothing_to_draw(size, read, source)
    return np.concatenate([rows, draw_among(source, generator, count - len(rows), every)])


def allowed_among(source: Source, rows: Array, read: Read) -> Array:
    allowed = read.allowed(source, rows)
    return rows if allowed is None else rows[allowed]


def candidates(source: Source, read: Read) -> Array:
    """All rows that can be read. It takes time in proportion to the source's size."""
    return allowed_among(source, np.sort(source.rows_of(np.arange(source.stored.start, source.stored.stop))), read)


def draw_among(source: Source, generator: Generator, count: int, rows: Array) -> Array:
    masses = masses_of(source, rows)
    return generator.choice(rows, count, p=masses / masses.sum())


def masses_of(source: Source, rows: Array) -> Array:
    masses = source.masses_of(rows)
    return np.ones(len(rows)) if masses is None else masses


def nothing_to_draw(size: int, read: Read, source: Source | None = None) -> ValueError:
    return ValueError(f"none of the {size} stored steps can be drawn: a step needs {read.why_not(source)}")
