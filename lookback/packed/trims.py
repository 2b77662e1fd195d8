"""`trim`: which steps of each episode its arguments keep, and the ids and infos of what is left."""

from __future__ import annotations

import hashlib
from typing import Any, NamedTuple

import numpy as np

from lookback.arguments import check_row_order, integer_array, is_integer, shown
from lookback.episodes.episode import ID_BYTES
from lookback.items.values import Array, numbers_in, object_array
from lookback.packed.metadata import Metadata, compact, infos_if_any
from lookback.packed.steps import Chunks


class Bounds(NamedTuple):
    """The episodes that keep some steps, and for each the index of the first that it keeps, and that after the last."""

    indices: Array
    starts: Array
    stops: Array

    @staticmethod
    def of(lengths: Array, start: Any, stop: Any) -> Bounds:
        """From the arguments of `trim`, for episodes of these lengths."""
        starts = _bound(0 if start is None else start, "start", lengths)
        stops = lengths if stop is None else _bound(stop, "stop", lengths)
        indices = np.flatnonzero(starts < stops)
        return Bounds(indices, starts[indices], stops[indices])


def _bound(given: Any, name: str, lengths: Array) -> Array:
    """A bound for each episode, counted as in a slice."""
    check_row_order(given, name)
    numbers = [given] if is_integer(given) else numbers_in(given)
    if numbers is None or (isinstance(numbers, np.ndarray) and numbers.size and numbers.dtype.kind not in "iu"):
        raise TypeError(f"{name}: expected an integer, or one for each episode; found {shown(given)}")
    if not is_integer(given) and np.shape(numbers) != lengths.shape:
        raise ValueError(f"{name}: expected shape {lengths.shape}, a row for each episode, found {np.shape(numbers)}")
    bound = integer_array(numbers, name) if len(numbers) else lengths
    return np.where(bound < 0, bound + lengths, bound).clip(0, lengths)


class TrimmedMetadata(Metadata):
    """The metadata of episodes that keep only the steps from a start to a stop. It is worked out when asked for.

    Args:
        whole, chunks: Those of the episodes before that.
    """

    def __init__(self, whole: Metadata, chunks: Chunks, starts: Array, stops: Array) -> None:
        super().__init__(whole.count, {})
        self._whole = whole
        self._chunks = chunks
        self._starts = starts
        self._stops = stops

    def column(self, name: str) -> Array | None:
        return self._trimmed(name, self._whole)

    def infos_of(self, index: int) -> list[Any] | None:
        column = self.chosen(np.array([index])).column("infos")
        return None if column is None else column[0]

    def chosen(self, indices: Array) -> Metadata:
        chunks = self._chunks.chosen(indices)
        return TrimmedMetadata(self._whole.chosen(indices), chunks, self._starts[indices], self._stops[indices])

    def check_whole(self) -> None:
        self._whole.check_whole()

    def detached(self) -> Metadata:
        return TrimmedMetadata(self._whole.detached(), self._chunks, self._starts, self._stops)

    def in_memory(self) -> Metadata:
        whole = self._whole.in_memory()
        columns = {name: self._trimmed(name, whole) for name in {"id": None, **whole.columns}}
        return Metadata(self.count, {name: column for name, column in columns.items() if column is not None})

    def _trimmed(self, name: str, whole: Metadata) -> Array | None:
        column, starts = whole.column(name), self._starts
        if name == "id" and starts.any():
            times = np.where(starts > 0, self._chunks.t_started + starts, 0).tolist()
            return compact([_id_from(id_, t) if t else id_ for id_, t in zip(whole.values("id"), times, strict=True)])
        if name == "infos" and column is not None:
            lookbacks = self._chunks.lookbacks
            parts = map(slice, np.where(starts > 0, lookbacks + starts, 0), lookbacks + self._stops + 1)
            return object_array(own and infos_if_any(own[part]) for own, part in zip(column, parts, strict=True))
        return column


def _id_from(id_: Any, t: int) -> str:
    """The id of the episode that starts at this step of another. It is the same in every process."""
    return hashlib.blake2b(repr((id_, t)).encode(), digest_size=ID_BYTES).hexdigest()
