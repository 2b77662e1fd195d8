"""`Stager`: it checks the two halves of a call, and copies them into the spare rows of a rollout."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from gymnasium.spaces import Dict, Tuple
from gymnasium.vector.utils import batch_space

from lookback.arguments import flag, shown
from lookback.episodes.fields import field_name
from lookback.items.conformance import conformed
from lookback.items.spaces import Space
from lookback.items.steps import FLAGS, StepCheck, Steps, check_same_extras, extra_names
from lookback.items.values import Array, as_numbers
from lookback.recording.rollout import Rollout
from lookback.recording.settings import Settings, as_action, warn_if_unlike
from lookback.storage.fields import FieldStores

_MOST_BATCHED_SPACES = 8  # Each has bounds for all its rows, and calls of some envs may have any number of rows.


class Stager:
    """Stages a call in two halves: the decision, which the envs are given, and the outcome, which they return.

    Staging changes nothing: its methods give the fields that the rollout will have once the collector accepts the
    call. Values that are just as the rollout stores them take one generated call, and others go through a `StepCheck`.

    Args:
        has_rows: Whether values have a leading axis. The methods are then told how many `rows` it has.
    """

    def __init__(self, rollout: Rollout, spaces: Mapping[str, Any], settings: Settings, has_rows: bool) -> None:
        self._rollout = rollout
        self._spaces = spaces
        self._settings = settings
        self._has_rows = has_rows
        self._batched: dict[tuple[str, int], Space] = {}
        num_envs = rollout.num_envs if has_rows else None
        self._resets = StepCheck(num_envs, spaces, field_name)
        self._decisions = StepCheck(num_envs, spaces, field_name)
        self._outcomes = StepCheck(num_envs, spaces, field_name)
        self._fields: FieldStores | None = None  # Those that the two generated functions write to.
        self._write_decision: Callable[..., bool | None]
        self._write_outcome: Callable[..., bool | None]
        self._flags: list[Array]

    def __reduce__(self) -> tuple[Any, ...]:
        return Stager, (self._rollout, self._spaces, self._settings, self._has_rows)

    def decision(self, rows: int, action: Any, extras: dict[str, Any]) -> FieldStores:
        """The rollout's fields, with the action and the extras in the spare rows."""
        rollout = self._rollout
        fields, start = rollout.fields, rollout.end
        where = slice(start, start + rows) if self._has_rows else start
        if fields is self._fields and self._write_decision(where, rows, action, extras):
            return fields
        self._settings.check_extras(extras)
        is_first, space = "action" not in fields.stores, self._spaces["action"]
        if not is_first:
            check_same_extras(self._given_extras(), extras, "step")
            self._bind()
        values = {"action": as_action(self._as_given(action, "action", rows), space), **extras}
        staged = rollout.staged(fields, self._checked(self._decisions, values, fields, rows), rows)
        if is_first and space is not None:
            store = staged.stores["action"]
            warn_if_unlike(store.layout.read(store.view(slice(start, start + 1)), 0), space)
        return staged

    def outcome(
        self, staged: FieldStores, rows: int, obs: Any, reward: Any, terminated: Any, truncated: Any, info_fields: Any
    ) -> FieldStores:
        """The fields that `decision` gave, with these values in the spare rows as well."""
        start = self._rollout.end
        where = slice(start, start + rows) if self._has_rows else start
        if staged is self._fields and self._write_outcome(where, rows, obs, reward, terminated, truncated, info_fields):
            return staged
        values = {
            "obs": self._as_given(obs, "obs", rows),
            "reward": reward,
            "terminated": self.flags(terminated, "terminated", rows),
            "truncated": self.flags(truncated, "truncated", rows),
            **info_fields,
        }
        staged = self._rollout.staged(staged, self._checked(self._outcomes, values, staged, rows), rows)
        if not staged.stores["reward"].layout.is_array:
            raise TypeError(f"rewards: expected a number for each env, found {shown(reward)}")
        return staged

    def ends(self, staged: FieldStores, rows: int) -> Array:
        """Which of the rows that `outcome` has staged have a flag."""
        where = slice(self._rollout.end, self._rollout.end + rows)
        terminated, truncated = self._flags if staged is self._fields else _flags_in(staged)
        return (terminated[where] | truncated[where]).nonzero()[0]

    def observations(self, obs: Any, rows: int) -> Steps:
        """Observations that come alone, as from a reset. A single env may have other shapes in each episode."""
        stored = self._rollout.fields if self._has_rows else FieldStores({})
        return self._checked(self._resets, {"obs": self._as_given(obs, "obs", rows)}, stored, rows)

    def flags(self, value: Any, name: str, rows: int) -> Array | bool:
        """A flag for each row, however the env writes it."""
        if not self._has_rows and (value is True or value is False):
            return value
        flags = as_numbers(value)
        if flags is not None and flags.dtype.kind in "if":
            _check_are_flags(flags, name)
        if not self._has_rows:
            return flag(value, name)
        if flags is None or flags.shape != (rows,):
            raise ValueError(f"{name}: expected {rows} booleans, one per env, found {shown(value)}")
        return flags.astype(bool, copy=False)

    def _checked(self, check: StepCheck, values: dict[Any, Any], stored: FieldStores, rows: int) -> Steps:
        return check.checked(values, stored, rows if self._has_rows else None)

    def _as_given(self, value: Any, name: str, rows: int) -> Any:
        """A batch of a Tuple space has the Tuple's entries first, and the envs within each, even in a list."""
        space = self._spaces[name]
        if not self._has_rows or not isinstance(space, (Tuple, Dict)):
            return value
        if (name, rows) not in self._batched:
            kept = self._batched if len(self._batched) < _MOST_BATCHED_SPACES else {}
            self._batched = kept | {(name, rows): batch_space(space, rows)}
        return conformed(value, self._batched[name, rows])

    def _given_extras(self) -> list[Any]:
        return [name for name in extra_names(self._rollout.fields.stores) if name not in self._settings.info_fields]

    def _bind(self) -> None:
        """Generate the two functions for the rollout's present fields."""
        rollout = self._rollout
        if self._fields is not rollout.fields and self._has_rows == rollout.has_env_axis:
            self._fields = None
            self._write_decision = rollout.writer(["action"], self._given_extras())
            self._write_outcome = rollout.writer(["obs", "reward", *FLAGS], list(self._settings.info_fields))
            self._flags = _flags_in(rollout.fields)
            self._fields = rollout.fields


def _check_are_flags(values: Array, name: str) -> None:
    """Refuse numbers that no sum of booleans gives. They are rewards, as a rule, that came in the wrong place."""
    is_odd = (values < 0) | (values != values.round())
    if is_odd.any():
        raise ValueError(f"{name}: expected booleans, or 0 and 1, found {values[is_odd][0]}; is that the reward?")


def _flags_in(fields: FieldStores) -> list[Array]:
    return [fields.stores[name].view(slice(None))[0] for name in FLAGS]
