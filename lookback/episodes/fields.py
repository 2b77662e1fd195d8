"""The fields of a single-agent episode: their names, how they are made from a caller's data, and the dict of extras."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from lookback.arguments import check_row_order, integer, shown
from lookback.buffers.buffer import BufferChange, InfiniteLookbackBuffer
from lookback.buffers.store import BufferStore, FieldSpec, as_finalized, extended, is_batch, joined
from lookback.commits import commit
from lookback.items.labels import LABELS
from lookback.items.layout import Layout, layout_of_arrays
from lookback.items.paths import LayoutOf, part_named
from lookback.items.spaces import Ragged, Space, check_space
from lookback.items.steps import check_extra_names, extra_names
from lookback.items.structure import LEAF
from lookback.items.values import as_numbers, copy_value
from lookback.storage.arrays import ArrayStore
from lookback.storage.objects import ObjectList
from lookback.text import printable

ATTRIBUTES = {"obs": "observations", "action": "actions", "reward": "rewards"}  # By the keys of batches.
INFOS = FieldSpec("infos", None, False)
NO_INFO: dict[Any, Any] = {}  # Stored items are never changed or handed out, so all empty infos are this one.


class ExtraFields(dict[Any, InfiniteLookbackBuffer]):
    """`extra_model_outputs`: buffers by key, which take a list or an array as the other fields do."""

    __slots__ = ("actions",)

    actions: InfiniteLookbackBuffer  # The episode's, for its length, lookback and phase.

    def __setitem__(self, key: Any, value: Any) -> None:
        commit(self._plan_assignment(key, value).write)

    def update(self, *given: Any, **named: Any) -> None:
        """Assign to each of these keys, or to none if one is refused."""
        commit(*[self._plan_assignment(key, value).write for key, value in dict(*given, **named).items()])

    def setdefault(self, key: Any, default: Any = None) -> InfiniteLookbackBuffer:
        """The buffer of this key, after assigning to it if it is new."""
        if key not in self:
            self[key] = default
        return self[key]

    def __ior__(self, given: Any) -> ExtraFields:  # type: ignore[misc, override]
        self.update(given)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def _plan_assignment(self, key: Any, value: Any) -> BufferChange | NewExtra:
        if not sets_items(value, self.actions):
            check_length(extra_name(key), value, len(self.actions))
            return NewExtra(self, key, value.fork())
        if key in self:
            return self[key]._plan_set(assigned_items(value), None, False)
        return self._plan_new(key, assigned_items(value))

    def _plan_new(self, key: Any, items: Any, space: Space | None = None) -> NewExtra:
        """Check the items of a new extra, one for each step. Its lookback is zeros."""
        name, actions = extra_name(key), self.actions
        field = new_field(name, items, space, actions.finalized)
        if len(field) != len(actions):
            raise IndexError(f"{name}: expected {len(actions)} items, one for each step, found {len(field)}")
        return NewExtra(self, key, _after_zeros(field, actions.lookback) if actions.lookback else field)


class NewExtra(NamedTuple):
    """A checked buffer that is to become one of an episode's extras."""

    extras: ExtraFields
    key: Any
    buffer: InfiniteLookbackBuffer

    def write(self) -> None:
        """Make the change. Safe to repeat after an interrupt."""
        dict.__setitem__(self.extras, self.key, self.buffer)


def sets_items(value: Any, field: InfiniteLookbackBuffer) -> bool:
    """Whether a value that is assigned to a field sets its items. Any other buffer takes the field's place."""
    if not isinstance(value, InfiniteLookbackBuffer):
        return True
    return len(value) == len(field) and value.lookback != field.lookback


def assigned_items(value: Any) -> Any:
    """The items in a value that is assigned to a field."""
    check_row_order(value, "the new items")
    return value.get() if isinstance(value, InfiniteLookbackBuffer) else value


def check_length(name: str, buffer: InfiniteLookbackBuffer, expected: int) -> None:
    """Refuse a buffer of another length than the field whose place it is to take."""
    if len(buffer) != expected:
        raise IndexError(
            f"{name}: expected {expected} items, found {len(buffer)}; + with a list or a buffer joins the two, "
            "so to add elementwise, use an array"
        )


def check_can_set(key: Any, column: Any, layout_of: LayoutOf, instead: str) -> None:
    """Refuse `x[key] = column` unless the key is the reward or can be an extra. `instead` says how to change others."""
    if not isinstance(key, str):
        raise TypeError(f"expected the name of a field to set, found {shown(key)}; only whole columns can be set")
    field, path = part_named(key, layout_of)
    if field in ("obs", "action", "next_obs"):
        hint = instead
    elif path:  # A new extra of that name would hide the part from `x[key]`, but not from batches.
        hint = f"that is a part of {field!r}, so set the whole of that"
    elif key.startswith(f"{LABELS}.") and layout_of(key) is None:
        hint = "set a label through labels[name], or through custom_data on one episode"
    else:
        check_extra_names([] if key == "reward" else [key])
        return check_row_order(column, field_name(key))
    raise ValueError(printable(f"expected the reward or an extra to set, found {key!r}; {hint}"))


def check_can_drop(key: Any, fields: Collection[Any], hint: str = "") -> None:
    """Refuse `del x[key]` unless the key is an extra among these fields."""
    if not isinstance(key, str):
        raise TypeError(f"expected the name of an extra to drop, found {shown(key)}{hint}")
    if key not in (extras := extra_names(fields)):
        raise KeyError(printable(f"expected one of the extras {extras} to drop, found {key!r}"))


def space_of_column(column: Any, old: Layout | None) -> Space | None:
    """The space for reading a column that is set: ragged if the old field is, or if a new one's lengths differ."""
    if old is not None:
        return Ragged() if old.is_ragged else None
    if not isinstance(column, list) and not (isinstance(column, np.ndarray) and column.dtype.hasobject):
        return None
    shapes = {getattr(as_numbers(item), "shape", ()) for item in column}
    return Ragged() if len(shapes) > 1 and () not in shapes else None


def fitted_column(key: str, given: ArrayStore, steps: int, old: Layout | None) -> ArrayStore:
    """A checked column for so many steps. For a field of single numbers, shape (N, 1) counts as (N,)."""
    if given.size != steps:
        raise ValueError(f"{field_name(key)}: expected {steps} rows, one for each step, found {given.size}")
    if key == "reward" and not given.layout.is_array:
        raise TypeError(f"{field_name(key)}: expected numbers, found {given.layout}")
    return as_scalars(given) if old is not None and old.is_array and not old.is_vector else given


def as_scalars(store: ArrayStore) -> ArrayStore:
    """A column of shape (N, 1) as one of shape (N,). Any other stays as it is."""
    if not (store.layout.is_array and store.layout.leaves[0].shape == (1,)):
        return store
    leaves = [store.leaves()[0][:, 0]]
    return ArrayStore(layout_of_arrays(LEAF, leaves), leaves, store.size, shared=True)


def extra_name(key: Any) -> str:
    """What errors call the extra with this key."""
    return f"extra_model_outputs[{key!r}]"


def field_name(key: Any) -> str:
    """What errors call the field that a batch has under this key."""
    return ATTRIBUTES.get(key) or extra_name(key)


def new_field(name: str, data: Any, space: Space | None, finalized: bool) -> InfiniteLookbackBuffer:
    """A buffer with a copy of a list, a batch or all items of another buffer, and no lookback yet."""
    spec = FieldSpec(name, check_space(space, f"space of {name}"), finalized)
    store: BufferStore = ObjectList([], 0, are_infos=name == INFOS.name)
    if isinstance(data, InfiniteLookbackBuffer):
        if space is None:
            spec = spec._replace(space=data.space)
        store = joined(store, data._store, spec)
    elif data is not None:
        store = extended(store, data, spec)
    return InfiniteLookbackBuffer._from_store(store, 0, spec)


def new_extras(keys: Any, finalized: bool) -> dict[Any, InfiniteLookbackBuffer]:
    """An empty buffer for each of these extras."""
    return {key: new_field(extra_name(key), None, None, finalized) for key in keys}


def own_info(info: Any) -> Any:
    """An episode's own copy of an info. All empty infos are `NO_INFO`."""
    if info is None or (type(info) is dict and not info):
        return NO_INFO
    if isinstance(info, (bool, np.bool_)):
        raise TypeError(f"infos: expected a dict, found {shown(info)}; terminated= and truncated= go by keyword")
    return copy_value(info, keep_objects=True)


def infos_field(infos: list[Any], lookback: int) -> InfiniteLookbackBuffer:
    """A buffer around a list of stored infos."""
    return InfiniteLookbackBuffer._from_store(ObjectList(infos, len(infos), True), lookback, INFOS)


def is_finalized(data: Any) -> bool:
    """Whether the data given for a field makes it finalized: arrays do, and so does a finalized buffer."""
    return data.finalized if isinstance(data, InfiniteLookbackBuffer) else is_batch(data)


def lookback_of(setting: Any, steps: int) -> int:
    """The number of the steps given to a constructor that are lookback, by its `len_lookback_buffer`."""
    if isinstance(setting, str) and setting == "auto":
        return steps
    return min(integer(setting, "len_lookback_buffer"), steps)


def _after_zeros(field: InfiniteLookbackBuffer, lookback: int) -> InfiniteLookbackBuffer:
    """The items of a buffer with no lookback, after that many zeros as their lookback."""
    store, spec = field._store, field._spec
    if isinstance(store, ArrayStore):
        result = InfiniteLookbackBuffer._from_store(ArrayStore.zeros(store.layout, lookback), 0, spec)
    else:
        result = new_field(spec.name, [field.get(store.size, fill=0)] * lookback, None, spec.finalized)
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
    store = as_finalized(rewards._store, rewards._spec)
    if not isinstance(store, ArrayStore):
        raise TypeError("rewards: expected numbers, found infos")
    sums = [np.sum(leaf, 0, np.float64) for leaf in store.view(slice(rewards.lookback, store.size))]
    return store.layout.build([leaf if leaf.ndim else float(leaf) for leaf in sums])
