"""The fields of a single-agent episode: their names in errors, and how they are made from a caller's data."""

from __future__ import annotations

from typing import Any

import numpy as np

from lookback.arguments import integer, shown
from lookback.buffers import writing
from lookback.buffers.buffer import InfiniteLookbackBuffer, assemble, store_of, traits_of
from lookback.buffers.writing import BufferStore, Traits
from lookback.items.spaces import Space, check_space
from lookback.items.values import as_numbers, copy_value
from lookback.storage.arrays import ArrayStore
from lookback.storage.objects import ObjectList

ATTRIBUTES = {"obs": "observations", "action": "actions", "reward": "rewards"}  # By the keys of batches.
INFOS = Traits("infos", None, False)
NO_INFO: dict[Any, Any] = {}  # Stored items are never changed or handed out, so all empty infos are this one.


def extra_name(key: Any) -> str:
    return f"extra_model_outputs[{key!r}]"


def field_name(key: Any) -> str:
    """What an episode calls the field that a batch has under this key."""
    return ATTRIBUTES.get(key) or extra_name(key)


def new_field(name: str, data: Any, space: Space | None, finalized: bool) -> InfiniteLookbackBuffer:
    """A buffer with a copy of a list, a batch or all items of another buffer, and no lookback yet."""
    traits = Traits(name, check_space(space, f"space of {name}"), finalized)
    store: BufferStore = ObjectList([], 0, are_infos=name == INFOS.name)
    if isinstance(data, InfiniteLookbackBuffer):
        if space is None:
            traits = traits._replace(space=data.space)
        store = writing.joined(store, store_of(data), traits)
    elif data is not None:
        store = writing.extended(store, data, traits)
    return assemble(store, 0, traits)


def new_extras(keys: Any, finalized: bool) -> dict[Any, InfiniteLookbackBuffer]:
    """An empty buffer for each of these extras."""
    return {key: new_field(extra_name(key), None, None, finalized) for key in keys}


def own_info(info: Any) -> Any:
    """An info as it is stored."""
    if info is None or (type(info) is dict and not info):
        return NO_INFO
    if isinstance(info, (bool, np.bool_)):
        raise TypeError(f"infos: expected a dict, found {shown(info)}; terminated= and truncated= go by keyword")
    return copy_value(info, keep_objects=True)


def infos_field(infos: list[Any], lookback: int) -> InfiniteLookbackBuffer:
    """A buffer around a list of stored infos."""
    return assemble(ObjectList(infos, len(infos), True), lookback, INFOS)


def is_finalized(data: Any) -> bool:
    return data.finalized if isinstance(data, InfiniteLookbackBuffer) else writing.is_batch(data)


def lookback_of(setting: Any, steps: int) -> int:
    """How many of the steps given to a constructor are lookback."""
    if isinstance(setting, str) and setting == "auto":
        return steps
    return min(integer(setting, "len_lookback_buffer"), steps)


def after_zeros(field: InfiniteLookbackBuffer, lookback: int) -> InfiniteLookbackBuffer:
    """The items of a buffer with no lookback, after that many zeros as their lookback."""
    store, traits = store_of(field), traits_of(field)
    if isinstance(store, ArrayStore):
        result = assemble(ArrayStore.zeros(store.layout, lookback), 0, traits)
    else:
        result = new_field(traits.name, [field.get(store.size, fill=0)] * lookback, None, traits.finalized)
    result.concat(field)
    result.lookback = lookback
    return result


def summand(reward: Any) -> Any:
    """A reward (a number, or an array for several objectives) as a copy that is safe to add to."""
    if type(reward) in (int, float):
        return reward
    numbers = as_numbers(reward)
    if numbers is None:
        raise TypeError(f"reward: expected a number, found {shown(reward)}")
    return numbers.astype(np.float64) if numbers.ndim else numbers.item()


def total(rewards: InfiniteLookbackBuffer) -> Any:
    """The sum of the rewards outside the lookback: a float, or an array for several objectives."""
    if not len(rewards):
        return 0.0
    store = writing.finalized(store_of(rewards), traits_of(rewards))
    if not isinstance(store, ArrayStore):
        raise TypeError("rewards: expected numbers, found infos")
    sums = [np.sum(leaf, 0, np.float64) for leaf in store.view(slice(rewards.lookback, store.size))]
    return store.layout.build([leaf if leaf.ndim else float(leaf) for leaf in sums])
