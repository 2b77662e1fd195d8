"""Where the episodes of a table lie, how each ends, and where its last observation comes from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lookback.items.dtypes import DType
from lookback.items.values import Array
from lookback.packed.flat import marks
from lookback.packed.flat.arguments import Arguments
from lookback.packed.flat.marks import (
    BOUND,
    BREAK,
    FLAGGED,
    HAS_ACTION,
    HAS_REWARD,
    ONLY_OBS,
    TERMINATED,
    TRUNCATED,
    Marks,
)
from lookback.packed.flat.names import FLAG_NAMES
from lookback.packed.flat.readers import Reader
from lookback.packed.flat.values import CellError
from lookback.packed.steps import Chunks, union, without
from lookback.text import printable


class Boundaries(NamedTuple):
    """The episodes of one table, with an entry for each in every array. Some may have no step.

    Attributes:
        firsts: The row of each one's first step. If rows are shifted, its action is one row later.
        obs_firsts, obs_lasts: The rows of its first and its last observation, in a column with a row per observation.
        has_next_obs: Whether the last observation is the `next_obs` of its last step instead.
        groups: Which of the stretches between a table's bounds it lies in.
        has_inner_flags: Whether some flags end no episode.
        rewarded, rewarded_unknown: How many steps have a reward, and how many of those have no true successor.
        begins_with_zeros: Whether each episode's first action and reward are zero, if that was looked at.
        obs_dtypes: For each leaf, the dtype that holds the observations and the next ones.
    """

    chunks: Chunks
    firsts: Array
    obs_firsts: Array
    obs_lasts: Array
    has_next_obs: Array
    groups: Array
    has_inner_flags: bool
    rewarded: int
    rewarded_unknown: int
    begins_with_zeros: bool
    obs_dtypes: list[DType]


def boundaries_in(
    readers: Mapping[str, Reader], is_episode: bool, discount: Reader | None, may_be_shifted: bool, given: Arguments
) -> Boundaries:
    """The episodes of a table, from the readers of its known columns, which have at least one row."""
    size, has_next = readers["action"].size, "next_obs" in readers
    for name, reader in readers.items():
        if reader.size != size and (name not in ("obs", "ends", *FLAG_NAMES) or (name == "obs" and has_next)):
            raise marks.wrong_size(reader, size)
    if given.shifted and (has_next or readers["obs"].size != size):
        raise ValueError("shifted=True: expected one observation in each row, found a next or a last one too")
    found, bounds = _marks_of(readers, is_episode, may_be_shifted, given)
    spare_obs = readers["obs"].size - size
    is_led_on = has_next or (bounds is not None and spare_obs == len(bounds))
    ends = _ends(found, readers, bounds is not None, is_led_on, given.split)
    firsts = np.append(0, ends[:-1] + 1)
    # After each of these rows, the observations have one more.
    more = next((own for own in (ends[:0], bounds, ends, ends[-1:]) if own is not None and len(own) == spare_obs), None)
    if more is None:
        raise marks.wrong_size(readers["obs"], size)

    is_only_obs = found.has(ends, ONLY_OBS)
    flag_rows = np.where(is_only_obs & (ends > firsts) & ~found.has(ends, FLAGGED), ends - 1, ends)
    terminated, truncated = found.has(flag_rows, TERMINATED), found.has(flag_rows, TRUNCATED)
    if "last" in readers:
        truncated |= ~terminated & _all_flags(readers["last"])[ends]
    if given.shifted and discount is not None and "terminated" not in readers:
        terminated |= _is_zero(discount)[ends]
    if given.last == "terminal":
        terminated |= ~truncated
    has_more = np.isin(ends, more)
    is_known = has_more | is_only_obs | has_next | bool(given.shifted)
    loses_row = is_only_obs | bool(given.shifted)
    _refuse_lost_rewards(found, firsts if given.shifted else ends[is_only_obs], readers, given)
    unknown = found.has(ends, marks.UNKNOWN)
    if given.last == "drop":
        truncated |= terminated & ~is_known
        terminated &= is_known
        loses_row |= ~is_known
    elif given.last != "repeat":
        unknown |= ~is_known
    lengths, shifts = ends + 1 - firsts - loses_row, more.searchsorted(firsts)
    inner = without(found.rows_with(FLAGGED), ends, ends[is_only_obs] - 1)
    return Boundaries(
        chunks=Chunks(lengths, np.zeros_like(lengths), found.t_at(firsts), terminated, truncated, unknown),
        firsts=firsts,
        obs_firsts=firsts + shifts,
        obs_lasts=ends + shifts + (has_more & ~is_only_obs),
        has_next_obs=has_next & ~is_only_obs,
        groups=np.zeros_like(ends) if bounds is None else bounds.searchsorted(ends),
        has_inner_flags=len(inner) > 0,
        rewarded=int(np.count_nonzero(found.bits & HAS_REWARD)),
        rewarded_unknown=int(np.count_nonzero(found.has(ends, HAS_REWARD) & unknown & ~is_known & ~terminated)),
        begins_with_zeros=may_be_shifted
        and not (has_next or spare_obs or found.has(firsts, HAS_ACTION | HAS_REWARD).any()),
        obs_dtypes=found.obs_dtypes,
    )


def _marks_of(
    readers: Mapping[str, Reader], is_episode: bool, may_be_shifted: bool, given: Arguments
) -> tuple[Marks, Array | None]:
    """The marks, and the last rows of the stretches that the table declares to be episodes, if it declares any."""
    found, bounds = Marks(readers, readers["action"].size), None
    if "episode" in readers:
        found.note_ids()
    if "ends" in readers:
        found.bits[_listed_ends(readers["ends"], len(found.bits))] |= BOUND
    if is_episode or "episode" in readers or "ends" in readers:
        found.bits[-1] |= BOUND
        bounds = found.rows_with(BOUND)
    found.bits[-1] |= BREAK
    found.note_flags(bounds)
    found.note_column("first", BREAK, rows_later=-1)
    has_filler = not (given.shifted or given.last == "repeat" or readers["obs"].size > len(found.bits))
    found.note_column("last", BREAK | (ONLY_OBS if has_filler and "next_obs" not in readers else 0))
    found.note_column("valids", BREAK | (ONLY_OBS if has_filler else 0), wanted=False)
    found.note_column("last_obs_unknown", marks.UNKNOWN)
    if "t" in readers:
        found.note_times()
    if "next_obs" in readers:
        found.note_next_obs()
    found.note_not_zero("reward", HAS_REWARD)
    if may_be_shifted:
        found.note_not_zero("action", HAS_ACTION)
    return found, bounds


def _listed_ends(reader: Reader, size: int) -> Array:
    """The last rows of episodes, from a list of where they stop; or from imitation's, which lacks the last stop."""
    if not reader.size:
        return np.zeros(0, np.int64)
    stops = marks.numbers_in(reader, reader.leaves(0, reader.size), "the rows at which episodes stop", 0)
    if reader.size == size and stops.max() <= 1:  # It has a flag for each row.
        return np.flatnonzero(stops)
    is_inner = reader.name == "indices"
    is_whole = (stops == np.floor(stops)).all() and (stops[-1] <= size if is_inner else stops[-1] == size)
    if not is_whole or (np.diff(stops.astype(np.int64), prepend=0) < 0).any():
        raise ValueError(
            printable(f"{reader.name}: expected the row after each episode's last, rising to {size}; found {stops[0]} ")
            + f"to {stops[-1]}. If it means something else, pass names={{'ends': None}}"
        )
    return stops[stops > 0].astype(np.int64) - 1


def _ends(found: Marks, readers: Mapping[str, Reader], has_bounds: bool, is_led_on: bool, split: bool | None) -> Array:
    """The last row of each episode. The question is which flags end one, where nothing else does."""
    certain, flagged = found.rows_with(BOUND | BREAK), found.rows_with(FLAGGED)
    inner = flagged[~found.has(flagged, BOUND | BREAK)]
    inner = inner[~found.has(inner + 1, ONLY_OBS)]  # Such a flag is that of the episode's last step.
    goes_on = found.has(inner + 1, FLAGGED)
    if split is None and len(inner):
        if has_bounds:
            stops = certain[certain.searchsorted(inner)]
            stops -= found.has(stops, ONLY_OBS)
            is_unbroken = flagged.searchsorted(stops, "right") - flagged.searchsorted(inner) == stops + 1 - inner
            unclear, why = (
                inner[:0] if is_led_on else inner[~is_unbroken],
                "within what the source lists as one episode",
            )
        else:
            unclear, why = inner[goes_on & is_led_on], "and in the next, though next_obs leads on from one to the other"
        if len(unclear):
            names = " or ".join(repr(readers[name].name) for name in FLAG_NAMES if name in readers)
            raise CellError(
                f"{names} has a flag in {{row}}, {why}; pass split=True to end an episode at each flag, or split=False "
                "to go on",
                int(unclear[0]),
            )
    if split or (split is None and not has_bounds):
        return union(certain, inner)
    if has_bounds or not readers.keys().isdisjoint(("next_obs", "first", "t", "last", "valids")):
        return certain
    return union(certain, inner[~goes_on])  # Only flags tell episodes apart, so the last of each run must.


def _refuse_lost_rewards(found: Marks, rows: Array, readers: Mapping[str, Reader], given: Arguments) -> None:
    """Refuse a reward in any of these rows, which are no steps."""
    if given.last == "drop" or not len(rewarded := rows[found.has(rows, HAS_REWARD)]):
        return
    if given.shifted:
        why = "is an episode's first, and with shifted=True is only an observation; pass shifted=False if it is a step"
    else:
        ours = "last" if "last" in readers else "valids"
        why = (
            f"{readers[ours].name!r} marks as only an observation; pass names={{{ours!r}: None}} or last='repeat' to "
            "take such rows as steps, or shifted=True if a row has the reward that led to it"
        )
    raise CellError(f"found a reward in {{row}}, which {why}. last='drop' leaves that reward out", int(rewarded[0]))


def _all_flags(reader: Reader) -> Array:
    return np.concatenate([marks.flags_in(reader, *block) for block in reader.blocks()])


def _is_zero(reader: Reader) -> Array:
    blocks = (marks.numbers_in(reader, reader.leaves(*block), "numbers", block[0]) for block in reader.blocks())
    return np.concatenate([block == 0 for block in blocks])
