"""The one check of a step, where it enters: a recorder, or a replay buffer's `add_step`.

It takes each field apart into arrays with a row per env, and gives them as `Steps`. Whatever stores them only compares
layouts, and remembers the answer.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from lookback.arguments import shown
from lookback.errors import EpisodeError
from lookback.items import accessors
from lookback.items.layout import Layout, layout_of_arrays, split_batch, split_item
from lookback.items.precision import may_round, rounded
from lookback.items.ragged import how_to_declare
from lookback.items.spaces import Space
from lookback.items.values import Array, as_numbers
from lookback.text import printable

Schema: TypeAlias = tuple[tuple[Any, Layout], ...]
Leaves: TypeAlias = dict[Any, list[Array]]

FLAGS = ("terminated", "truncated")
CORE = ("obs", "action", "reward", *FLAGS)
STEP_KEYS = ("obs", "action", "reward", "next_obs", *FLAGS)
RESERVED = frozenset({*STEP_KEYS, "discount", "id", "weight", "mask", "valid", "first", "agent_index"})

_MOST_SCHEMAS = 4  # A writer may switch between a few, as an env does that pays 0 and 0.5.


class Steps:
    """Some fields of some steps, checked. The leaves may share the caller's memory, so a store copies them."""

    __slots__ = ("leaves", "schema")

    def __init__(self, schema: Schema, leaves: Leaves) -> None:
        self.schema = schema  # The name and layout of each field.
        self.leaves = leaves  # By name, the arrays of each field, with a row per step.

    def chosen(self, rows: Array) -> Steps:
        """A copy of the steps in these rows."""
        leaves = {name: [leaf.take(rows, 0) for leaf in arrays] for name, arrays in self.leaves.items()}
        return Steps(self.schema, leaves)


class StoredFields(Protocol):
    """What a check asks of the stores that the steps are for."""

    def layout_of(self, name: Any) -> Layout | None:
        """The layout that earlier steps have given a field, if they have."""

    def is_declared(self, name: Any) -> bool:
        """Whether a field's dtypes are fixed."""


class KnownSchema(NamedTuple):
    """A schema in which a writer has given its values before."""

    schema: Schema
    split: Callable[..., Leaves | None]  # It takes values of this schema apart, and gives None for others.
    to_round: list[Any]  # The fields whose floats are wider than their stores or their spaces.


class StepCheck:
    """Checks what one writer gives. Each value has a row for each of `num_envs` envs or, for None, is one item.

    Args:
        spaces: By field. They decide the structure, and tell which leaves vary in length.
        label: Gives a field's name as errors should call it.
    """

    def __init__(
        self, num_envs: int | None, spaces: Mapping[Any, Space | None], label: Callable[[Any], str] = str
    ) -> None:
        self._num_envs = num_envs
        self._spaces = spaces
        self._label = label
        self._recent: list[KnownSchema] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return StepCheck, (self._num_envs, self._spaces, self._label)

    def checked(self, values: dict[Any, Any], stored: StoredFields, rows: int | None = None) -> Steps:
        """The values as these stores are to take them. They have so many `rows`, if that is not one for each env."""
        rows = rows or self._num_envs
        for schema, split, to_round in self._recent:
            leaves = split(values, rows)
            if leaves is not None:
                return Steps(schema, self._rounded(leaves, to_round, values, stored) if to_round else leaves)
        fields = {name: self._split(name, value, stored.layout_of(name), rows) for name, value in values.items()}
        schema = tuple((name, layout) for name, (layout, _) in fields.items())
        leaves = {name: own for name, (_, own) in fields.items()}
        to_round = [
            name
            for name, layout in schema
            if not stored.is_declared(name)
            and may_round(stored.layout_of(name) or layout, leaves[name], self._spaces.get(name))
        ]
        if all(schema != known.schema for known in self._recent):
            known = KnownSchema(schema, _splitter(schema, rows is not None), to_round)
            self._recent = [known, *self._recent[: _MOST_SCHEMAS - 1]]
        return Steps(schema, self._rounded(leaves, to_round, values, stored))

    def _rounded(self, leaves: Leaves, names: list[Any], values: dict[Any, Any], stored: StoredFields) -> Leaves:
        for name in names:
            layout = stored.layout_of(name)
            if layout is not None:
                space, is_batch = self._spaces.get(name), self._num_envs is not None
                leaves[name] = rounded(layout, leaves[name], values[name], space, is_batch)
        return leaves

    def _split(self, name: Any, value: Any, like: Layout | None, count: int | None) -> tuple[Layout, list[Array]]:
        label, space = printable(self._label(name)), self._spaces.get(name)
        if count is not None and isinstance(value, (int, float, np.number)):
            raise TypeError(f"{label}: expected {count} rows, one per env, found {shown(value)}")
        if like is None:
            like, leaves = (split_item if count is None else split_batch)(value, space, label)
        else:
            leaves = (like.split_item if count is None else like.split_batch)(value, label, space)
        if count is not None and name not in STEP_KEYS and space is None and _is_ragged(value, count, leaves):
            raise ValueError(f"{label}: expected rows of one shape, found several lengths{how_to_declare(name)}")
        if count is not None and leaves and len(leaves[0]) != count:
            raise ValueError(f"{label}: expected {count} rows, one per env, found {len(leaves[0])}")
        return layout_of_arrays(like.structure, leaves), leaves


def _is_ragged(value: Any, count: int, leaves: list[Array]) -> bool:
    """Whether a list that became a leaf of objects has an array of numbers for each env."""
    is_listed = type(value) is list and len(value) == count and leaves[0].dtype.kind == "O"
    return is_listed and all(getattr(as_numbers(row), "ndim", 0) for row in value)


@lru_cache(maxsize=256)
def _splitter(schema: Schema, has_rows: bool) -> Callable[..., Leaves | None]:
    return accessors.splitter({name: (layout.structure, layout.leaves) for name, layout in schema}, has_rows)


def field_of(key: Any) -> Any:
    """The field that a key of batches is read from: "next_obs" has no field of its own."""
    return "obs" if key == "next_obs" else key


def extra_names(names: Iterable[Any]) -> list[Any]:
    """The user's own fields among these, such as "logp": all that are not in STEP_KEYS."""
    return [name for name in names if name not in STEP_KEYS]


def check_extra_names(names: Iterable[Any]) -> None:
    """Refuse a name that would collide with a key of batches."""
    for name in names:
        if name in RESERVED:
            raise ValueError(f"an extra field cannot be named {name!r}: batches use {', '.join(sorted(RESERVED))}")


def check_same_extras(expected: Collection[Any], found: Collection[Any], where: str) -> None:
    """Refuse a step of an episode that has other extras than the steps before it."""
    for key in found:
        if key not in expected:
            raise EpisodeError(f"{where}: extra {key!r} starts late; earlier steps have {list(expected)}")
    for key in expected:
        if key not in found:
            raise EpisodeError(f"{where}: extra {key!r} is missing; every step must have {list(expected)}")
