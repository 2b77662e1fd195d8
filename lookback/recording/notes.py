"""What `label` and `discard` have said of a collector's episodes, until those are drained."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lookback.items.values import Array

Name: TypeAlias = tuple[int, int]  # An episode's env, and the number of the call that gave its first observation.


class Notes(NamedTuple):
    """The labels of some episodes, and which are discarded. It never changes: each method gives a new one."""

    labels: dict[Name, dict[str, Any]]
    discarded: frozenset[Name]

    @staticmethod
    def none() -> Notes:
        return Notes({}, frozenset())

    @property
    def is_empty(self) -> bool:
        return not (self.labels or self.discarded)

    def with_labels(self, names: list[Name], labels: list[dict[str, Any]]) -> Notes:
        merged = {name: self.labels.get(name, {}) | own for name, own in zip(names, labels, strict=True)}
        return self._replace(labels=self.labels | merged)

    def with_discarded(self, names: Iterable[Name]) -> Notes:
        return self._replace(discarded=self.discarded.union(names))

    def are_kept(self, envs: Array, starts: Array) -> Array:
        """Which of the episodes with these envs and first calls are not discarded."""
        return np.array([name not in self.discarded for name in names_of(envs, starts)], bool)

    def from_calls(self, starts: Array) -> Notes:
        """Only the notes of the episodes that start with these calls, one for each env, or later."""
        return self._renamed({name: name for name in (*self.labels, *self.discarded) if name[1] >= starts[name[0]]})

    def after_reset(self, envs: Array, calls: Array) -> Notes:
        """The notes once these envs have been reset in place of their newest calls, which have these numbers.

        An episode that started there never had a step, and is gone. One that was to start a call later starts there.
        """
        reset = set(names_of(envs, calls))
        kept = (name for name in (*self.labels, *self.discarded) if name not in reset)
        return self._renamed({(env, call): (env, call - ((env, call - 1) in reset)) for env, call in kept})

    def state(self) -> dict[str, Any]:
        return {"labels": [[*name, own] for name, own in self.labels.items()], "discarded": sorted(self.discarded)}

    @staticmethod
    def restored(state: Mapping[str, Any] | None) -> Notes:
        if state is None:
            return Notes.none()
        labels = {(env, call): own for env, call, own in state["labels"]}
        return Notes(labels, frozenset((env, call) for env, call in state["discarded"]))

    def _renamed(self, names: Mapping[Name, Name]) -> Notes:
        """The notes of only these episodes, under their new names."""
        labels = {names[name]: own for name, own in self.labels.items() if name in names}
        return Notes(labels, frozenset(names[name] for name in self.discarded if name in names))


def names_of(envs: Array, starts: Array) -> list[Name]:
    return list(zip(envs.tolist(), starts.tolist(), strict=True))
