"""The fields of a single-agent episode: their names in errors, and how they are made from a caller's data."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from lookback.arguments import integer, shown
from lookback.buffers import writing
from lookback.buffers.buffer import InfiniteLookbackBuffer, assemble
from lookback.buffers.writing import Field
from lookback.errors import EpisodeError
from lookback.items.spaces import Space, check_space
from lookback.items.values import as_numbers, copy_value
from lookback.storage.arrays import Columns
from lookback.storage.objects import Objects

INFOS = Field("infos", None, False)
NO_INFO: dict[Any, Any] = {}  # Stored items are never changed or handed out, so all empty infos are this one.


def extra_name(key: Any) -> str:
    return f"extra_model_outputs[{key!r}]"


def new_field(name: str, data: Any, space: Space | None, finalized: bool) -> InfiniteLookbackBuffer:
    """A buffer with a copy of a list, a batch or all items of another buffer, and no lookback yet."""
    field = Field(name, check_space(space, f"space of {name}"), finalized)
    store: writing.Store = Objects([], 0, name == INFOS.name)
    if isinstance(data, InfiniteLookbackBuffer):
        field = field if space is not None else field._replace(space=data.space)
        store = writing.joined(store, data._store, field, exact=True)
    elif data is not None:
        store = writing.extended(store, data, field)
    return assemble(store, 0, field)


def own_info(info: Any) -> Any:
    if isinstance(info, (bool, np.bool_)):
        raise TypeError(f"infos: expected a dict, found {shown(info)}; terminated= and truncated= go by keyword")
    return NO_INFO if info is None or (type(info) is dict and not info) else copy_value(info, True)


def no_infos(count: int) -> Objects:
    return Objects([NO_INFO] * count, count, True)


def is_finalized(data: Any) -> bool:
    return data.finalized if isinstance(data, InfiniteLookbackBuffer) else writing.is_batch(data)


def lookback_of(setting: Any, steps: int) -> int:
    """How many of the steps given to a constructor are lookback."""
    if isinstance(setting, str) and setting == "auto":
        return steps
    return min(integer(setting, "len_lookback_buffer"), steps)


def zeros_like(name: str, template: InfiniteLookbackBuffer, count: int) -> InfiniteLookbackBuffer:
    """A buffer of `count` zeros in the layout and phase of another."""
    field = Field(name, None, template.finalized)
    store = template._store
    if isinstance(store, Columns):
        return assemble(Columns(store.layout, store.layout.allocate(count), count), 0, field)
    return new_field(name, [template.get(store.size, fill=0)] * count, None, template.finalized)


def summand(reward: Any) -> Any:
    """A reward (a number, or an array for several objectives) as a copy that is safe to add to."""
    if type(reward) in (int, float):
        return reward
    numbers = as_numbers(reward)
    if numbers is None:
        raise TypeError(f"reward: expected a number, found {shown(reward)}")
    return numbers.astype(np.float64) if numbers.ndim else numbers.item()


def check_same_extras(expected: Collection[Any], found: Collection[Any], where: str) -> None:
    for key in found:
        if key not in expected:
            raise EpisodeError(f"{where}: extra output {key!r} starts late; earlier steps have {list(expected)}")
    for key in expected:
        if key not in found:
            raise EpisodeError(f"{where}: extra output {key!r} is missing; every step must have {list(expected)}")


def total(rewards: InfiniteLookbackBuffer) -> Any:
    """The sum of the rewards outside the lookback: a float, or an array for several objectives."""
    if not len(rewards):
        return 0.0
    store = writing.finalized(rewards._store, rewards._field)
    if not isinstance(store, Columns):
        raise TypeError("rewards: expected numbers, found infos")
    sums = [np.sum(rows[rewards.lookback :], 0, np.float64) for rows in store.rows()]
    return store.layout.build([leaf if leaf.ndim else float(leaf) for leaf in sums])
