"""Checking the two halves of a step, and copying them into the spare row of a tape."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from gymnasium.spaces import Dict, Tuple
from gymnasium.vector.utils import batch_space

from lookback.arguments import flag, shown
from lookback.episodes.fields import field_name
from lookback.items.conforming import conformed
from lookback.items.spaces import Space
from lookback.items.steps import FLAGS, StepCheck, Steps, check_same_extras, extras_of
from lookback.items.values import Array, as_numbers
from lookback.recording.settings import Settings, as_action, warn_if_unlike
from lookback.recording.tape import Tape
from lookback.storage.fields import FieldStores


class Staging:
    """The decision is what the envs are given, and the outcome what they return. Staging either changes nothing.

    Values that are just as the tape stores them take one generated call. Others go through a `StepCheck`.
    """

    def __init__(self, tape: Tape, spaces: Mapping[str, Space], settings: Settings) -> None:
        self._tape = tape
        self._spaces = spaces
        self._batched: dict[str, Space] = {}
        self._settings = settings
        num_envs = tape.envs if tape.has_env_axis else None
        self._resets = StepCheck(num_envs, spaces, field_name)
        self._decisions = StepCheck(num_envs, spaces, field_name)
        self._outcomes = StepCheck(num_envs, spaces, field_name)
        self._fields: FieldStores | None = None  # Those that the two generated functions write to.
        self._write_decision: Callable[..., bool | None]
        self._write_outcome: Callable[..., bool | None]

    def __reduce__(self) -> tuple[Any, ...]:
        return Staging, (self._tape, self._spaces, self._settings)

    def decision(self, action: Any, extras: dict[str, Any]) -> FieldStores:
        """The tape's fields with these in the spare row."""
        tape = self._tape
        fields = tape.fields
        if fields is self._fields and self._write_decision(tape.row + 1 - tape.origin, action, extras):
            return fields
        self._settings.check_extras(extras)
        is_first = "action" not in fields.stores
        if not is_first:
            check_same_extras(self._given_extras(), extras, "step")
            self._bind()
        action = as_action(self._as_given(action, "action"), self._spaces["action"])
        staged = tape.staged(fields, self._decisions.checked({"action": action, **extras}, fields))
        if is_first:
            store = staged.stores["action"]
            first = store.layout.read(store.view(tape.places(tape.row + 1)), 0)
            warn_if_unlike(first, self._spaces["action"])
        return staged

    def outcome(
        self, staged: FieldStores, obs: Any, reward: Any, terminated: Any, truncated: Any, info_fields: dict[str, Any]
    ) -> FieldStores:
        """The fields from `decision` with these as well."""
        tape = self._tape
        spare = tape.row + 1 - tape.origin
        if staged is self._fields and self._write_outcome(spare, obs, reward, terminated, truncated, info_fields):
            return staged
        flags = {"terminated": self.flags(terminated, "terminated"), "truncated": self.flags(truncated, "truncated")}
        values = {"obs": self._as_given(obs, "obs"), "reward": reward, **flags, **info_fields}
        staged = tape.staged(staged, self._outcomes.checked(values, staged))
        if not staged.stores["reward"].layout.is_array:
            raise TypeError(f"rewards: expected a number for each env, found {shown(reward)}")
        return staged

    def first_observations(self, obs: Any) -> Steps:
        """What a reset returned. A single env may have other shapes and dtypes in each episode."""
        tape = self._tape
        stored = tape.fields if tape.has_env_axis else FieldStores({})
        return self._resets.checked({"obs": self._as_given(obs, "obs")}, stored)

    def flags(self, value: Any, name: str) -> Array | bool:
        """A flag for each env, however the env writes it."""
        if not self._tape.has_env_axis:
            return flag(value, name)
        flags = as_numbers(value)
        if flags is None or flags.shape != (self._tape.envs,):
            raise ValueError(f"{name}: expected {self._tape.envs} booleans, one per env, found {shown(value)}")
        return flags.astype(bool, copy=False)

    def _as_given(self, value: Any, name: str) -> Any:
        """A vector env has a Tuple's entries first, and the envs within each, even in a list or an array."""
        space = self._spaces[name]
        if not self._tape.has_env_axis or not isinstance(space, (Tuple, Dict)):
            return value
        if name not in self._batched:
            self._batched[name] = batch_space(space, self._tape.envs)
        return conformed(value, self._batched[name])

    def _given_extras(self) -> list[Any]:
        return [name for name in extras_of(self._tape.fields.stores) if name not in self._settings.info_fields]

    def _bind(self) -> None:
        tape = self._tape
        if self._fields is not tape.fields:
            self._fields = None
            self._write_decision = tape.writer(["action"], self._given_extras())
            self._write_outcome = tape.writer(["obs", "reward", *FLAGS], list(self._settings.info_fields))
            self._fields = tape.fields
