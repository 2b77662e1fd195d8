"""The one check of a step, where it enters: a recorder, or a replay buffer's `add_step`.

It takes each field apart into arrays with a row per env, and gives them as `Steps`. Whatever stores them only compares
layouts, and remembers the answer.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

from lookback.errors import EpisodeError
from lookback.items import accessors
from lookback.items.layout import Layout, layout_of_arrays, split_batch, split_item
from lookback.items.spaces import Space
from lookback.items.values import Array
from lookback.text import printable

Form: TypeAlias = tuple[tuple[Any, Layout], ...]
Leaves: TypeAlias = dict[Any, list[Array]]

FLAGS = ("terminated", "truncated")
CORE = ("obs", "action", "reward", *FLAGS)
STEP_KEYS = ("obs", "action", "reward", "next_obs", *FLAGS)
RESERVED = frozenset({*STEP_KEYS, "discount", "id", "weight", "mask", "valid", "first", "agent_index"})

_MOST_FORMS = 4  # A writer may switch between a few, as an env does that pays 0 and 0.5.


class Steps:
    """Some fields of some steps, checked. The leaves may share the caller's memory, so a store copies them."""

    __slots__ = ("form", "leaves")

    def __init__(self, form: Form, leaves: Leaves) -> None:
        self.form = form  # The name and layout of each field.
        self.leaves = leaves  # By name, the arrays of each field, with a row per step.

    def chosen(self, rows: Array) -> Steps:
        """Only these rows."""
        leaves = {name: [leaf.take(rows, 0) for leaf in arrays] for name, arrays in self.leaves.items()}
        return Steps(self.form, leaves)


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
        self._recent: list[tuple[Form, Callable[[dict[Any, Any]], Leaves | None]]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return StepCheck, (self._num_envs, self._spaces, self._label)

    def checked(self, values: dict[Any, Any], stored: Callable[[Any], Layout | None]) -> Steps:
        """`stored` gives the layout that earlier steps have fixed for a field, if they have."""
        for form, split in self._recent:
            leaves = split(values)
            if leaves is not None:
                return Steps(form, leaves)
        fields = {name: self._split(name, value, stored(name)) for name, value in values.items()}
        form = tuple((name, layout) for name, (layout, _) in fields.items())
        if all(form != known for known, _ in self._recent):
            self._recent = [(form, _splitter(form, self._num_envs)), *self._recent[: _MOST_FORMS - 1]]
        return Steps(form, {name: leaves for name, (_, leaves) in fields.items()})

    def _split(self, name: Any, value: Any, like: Layout | None) -> tuple[Layout, list[Array]]:
        label, count, space = printable(self._label(name)), self._num_envs, self._spaces.get(name)
        if like is None:
            like, leaves = (split_item if count is None else split_batch)(value, space, label)
        else:
            leaves = (like.split_item if count is None else like.split_batch)(value, label, space)
        if count is not None and leaves and len(leaves[0]) != count:
            raise ValueError(f"{label}: expected {count} rows, one per env, found {len(leaves[0])}")
        return layout_of_arrays(like.structure, leaves), leaves


@lru_cache(maxsize=256)
def _splitter(form: Form, num_envs: int | None) -> Callable[[dict[Any, Any]], Leaves | None]:
    return accessors.splitter({name: (layout.structure, layout.leaves) for name, layout in form}, num_envs)


def extras_of(names: Iterable[Any]) -> list[Any]:
    """Those of these fields that not every step has."""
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
            raise EpisodeError(f"{where}: extra output {key!r} starts late; earlier steps have {list(expected)}")
    for key in expected:
        if key not in found:
            raise EpisodeError(f"{where}: extra output {key!r} is missing; every step must have {list(expected)}")
