"""The ids of steps, as users hand them back, and the batch of the steps that they name."""

from __future__ import annotations

from typing import Any

import numpy as np

from lookback.arguments import integer_array, is_integer, shown
from lookback.batches.read import TRUE_SUCCESSOR, Read
from lookback.batches.source import Batch, Source
from lookback.items.values import Array, as_numbers


def fetched(source: Source, read: Read, ids: Array) -> Batch:
    """The batch of the stored steps with these ids."""
    read.check(source, len(ids))
    rows = source.rows_of(ids)
    allowed = read.allowed(source, rows)
    if allowed is not None and not allowed.all():
        place = allowed.argmin()
        unknown = read.unknown_ends(source)
        is_last = unknown is not None and unknown.gather(rows)[place]
        raise ValueError(f"step {ids[place]} lacks {TRUE_SUCCESSOR if is_last else read.why_not()}")
    return read.batch(source, rows) | {"id": ids.copy()}


def stored_ids(ids: Any, stored: range) -> Array:
    """The argument `ids` as int64. All of them must be stored."""
    check_ends(ids, stored)
    checked = checked_ids(ids)
    check_known(checked, stored)
    return checked


def check_ends(ids: Any, stored: range, evicted_too: bool = False) -> None:
    """Refuse a range of ids by its ends, before it is spelled out. Whether -1 may stand for no step is left open."""
    if isinstance(ids, range) and ids:
        ends = [end for end in (ids[0], ids[-1]) if end != -1]
        check_known(integer_array(ends, "ids"), stored, evicted_too)


def checked_ids(ids: Any) -> Array:
    """A list, array or tensor of ids as int64."""
    if is_integer(ids):
        raise TypeError(f"ids: expected a list or array of ids, found {shown(ids)}")
    tensor = None if isinstance(ids, (np.ndarray, list)) else as_numbers(ids)
    return integer_array(ids if tensor is None else tensor, "ids")


def check_known(ids: Array, stored: range, evicted_too: bool = False) -> int:
    """The least of these ids, which must all be stored or, with `evicted_too`, have been or be -1 for none."""
    if not len(ids):
        return stored.start
    least, most = ids.item(ids.argmin()), ids.item(ids.argmax())
    is_too_old = least < (-1 if evicted_too else stored.start)
    if is_too_old or most >= stored.stop:
        which = f"steps {stored.start} to {stored.stop - 1} are" if stored else "none is"
        raise KeyError(f"step {least if is_too_old else most} is not stored; {which}")
    return int(least)
