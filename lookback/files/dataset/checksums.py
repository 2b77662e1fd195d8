"""Comparing episodes with their checksums, for `verify` and for whatever copies them out of a dataset."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from sqlite3 import Connection
from typing import Any

import numpy as np

from lookback.errors import CorruptFileError
from lookback.files.dataset import index
from lookback.files.dataset.connections import reading
from lookback.files.dataset.fields import Arrays, Fields
from lookback.items.values import Array
from lookback.packed.steps import PackedSteps
from lookback.storage.compressed import ROWS_PER_KEY
from lookback.text import counted

_EPISODES_AT_ONCE = 256  # Writers wait while these are listed, and their infos are in memory.
_MOST_NAMED = 20


class Checksums:
    """Checks the episodes of one snapshot, whose files are mapped as `arrays`.

    A compressed frame is unpacked with the help of a key frame, which may lie in an earlier episode. Damage there would
    change this episode's frames, so that episode is checked too.
    """

    def __init__(
        self, folder: str, identity: index.Identity, fields: Fields, arrays: Arrays, steps: PackedSteps
    ) -> None:
        self._check_episodes = partial(compared, folder, identity, fields, arrays)
        self._folder = folder
        self._steps = steps
        self._has_key_frames = fields.has_compressed_leaves
        self._whole_key_holders: set[int] = set()  # Each serves many episodes, and is checked only once.

    def check(self, numbers: Array) -> None:
        """Raise a `CorruptFileError` if any of these episodes is damaged."""
        own = np.unique(numbers)
        refuse_damaged(self._folder, [name for name in self._check_episodes(own) if name])
        if self._has_key_frames:
            holders = set(self._key_holders(own).tolist())
            unchecked = sorted(holders - self._whole_key_holders - set(own.tolist()))
            hit = [name for name in self._check_episodes(np.array(unchecked, np.int64)) if name]
            refuse_damaged(self._folder, hit, "; the episodes that were asked for are compressed against frames there")
            self._whole_key_holders |= holders

    def _key_holders(self, numbers: Array) -> Array:
        """The episodes with the key frames for the first steps of these, and for their last observations."""
        steps = self._steps
        first_rows = steps.starts[numbers] - steps.chunks.lookbacks[numbers]
        first_rows = first_rows[first_rows < steps.stops[numbers]]
        of_steps = steps.chunk_of(first_rows - first_rows % ROWS_PER_KEY)
        return np.concatenate([of_steps, numbers - numbers % ROWS_PER_KEY])


def compared(
    folder: str, identity: index.Identity, fields: Fields, arrays: Arrays, numbers: Array
) -> Iterator[str | None]:
    """Compare episodes with their checksums. The result has None for a whole one, and a label for a damaged one."""

    def entries(part: Array, connection: Connection) -> list[tuple[Any, Any]]:
        index.checked_summary(connection, folder, identity)
        rows = index.episode_rows(connection, part)
        return list(zip(rows, index.rows_at(connection, "labels", ", ".join(index.LABELS), part), strict=True))

    for start in range(0, len(numbers), _EPISODES_AT_ONCE):
        part = numbers[start : start + _EPISODES_AT_ONCE]
        for number, (row, cells) in zip(part.tolist(), reading(folder, partial(entries, part)), strict=True):
            yield None if _is_whole(fields, arrays, row, cells) else f"{number} (id {cells[0]!r})"


def refuse_damaged(folder: str, hit: list[str], remark: str = "") -> None:
    """Raise a `CorruptFileError` that names these episodes, if there are any."""
    if hit:
        more = f", and {len(hit) - _MOST_NAMED:,} more" if hit[_MOST_NAMED:] else ""
        named = ", ".join(hit[:_MOST_NAMED])
        raise CorruptFileError(f"{folder} is damaged in {counted(len(hit), 'episode')}: {named}{more}{remark}")


def _is_whole(fields: Fields, arrays: Arrays, row: tuple[Any, ...], cells: tuple[Any, ...]) -> bool:
    if not all(isinstance(value, int) for value in row):
        return False
    facts, (checksum, last_obs_unknown) = row[:-2], row[-2:]
    number, first_row, length, lookback = facts[:4]
    before = index.checksum_of_episode(facts, last_obs_unknown, cells)
    return bool(fields.checksum(arrays, number, first_row, first_row + lookback + length, before) == checksum)
