"""The recorder of a Gymnasium vector env."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from lookback.arguments import shown
from lookback.items.values import Array, as_numbers, copy_value
from lookback.recording.recorder import TapeRecorder
from lookback.recording.recording import Finals, Outcome, Recording
from lookback.recording.settings import Settings, as_action, needs_reset
from lookback.recording.vector import autoreset, infos
from lookback.recording.vector.info_fields import InfoFields
from lookback.recording.vector.infos import VectorInfo
from lookback.storage.fields import FieldStores


class VectorRecorder(TapeRecorder, VectorWrapper):
    """Records a Gymnasium `VectorEnv`. `record` makes one, and describes the settings."""

    def __init__(self, env: VectorEnv[Any, Any, Any], **settings: Any) -> None:
        VectorWrapper.__init__(self, env)
        checked = Settings(**settings)
        self._mode = autoreset.autoreset_mode(env, checked.autoreset_mode)
        self._start(checked)
        self._recording = Recording(env.num_envs, env.single_observation_space, env.single_action_space, checked)
        self._info_fields = InfoFields(checked.info_fields)
        self._has_warned = False  # Of an overwritten final observation.

    @property
    def t(self) -> Array:
        """The steps so far in each env's running episode: 0 on a first observation."""
        return self._recording.t.copy()

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset all envs, or those in `options["reset_mask"]`. Episodes that were running end as truncated."""
        mask = np.ones(self.num_envs, bool)
        if options is not None and "reset_mask" in options:  # Gymnasium pops it, so it is read first.
            mask = self._flags(options["reset_mask"], "reset_mask").copy()
            if self._blocked and not mask.all():
                raise needs_reset(f"{self._blocked}; it must reset all envs")
        observations, info = result = self._move("reset", seed=seed, options=options)
        waiting = self._recording.waiting
        if mask[waiting].any() and not autoreset.resets_again(self.env, self._mode):
            waiting = waiting[~mask[waiting]]
        self._recording.restart(mask, observations, self._own(info), waiting, self._unblock)
        return result  # type: ignore[no-any-return]

    def step(self, actions: Any, **extras: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step all envs. Each extra, such as `value=`, has a row per env, and becomes a per-step field."""
        recording = self._recording
        if self._blocked:
            raise needs_reset(self._blocked)
        if self._mode is AutoresetMode.DISABLED and len(recording.waiting):
            raise needs_reset(f"envs {recording.waiting.tolist()} have ended; pass options={{'reset_mask': ...}}")
        stored = as_action(actions, self.action_space) if type(actions) is tuple else actions
        staged = recording.stage_decision(stored, extras)
        result = self._move("step", actions)
        self._record(staged, *result)
        return result  # type: ignore[no-any-return]

    def window(self, k: int, field: str = "obs", *, pad: str = "zeros", one_hot_discrete: bool = False) -> Any:
        """The last `k` values of "obs", "action", "reward" or an extra, with shape `(num_envs, k, ...)`.

        Before an episode's start come zeros or, with `pad="repeat"`, its first value.
        """
        return self._recording.window(k, field, pad, one_hot_discrete)

    def _record(self, staged: FieldStores, obs: Any, rewards: Any, terminated: Any, truncated: Any, info: Any) -> None:
        recording = self._recording
        terminated, truncated = self._flags(terminated, "terminated"), self._flags(truncated, "truncated")
        is_done = terminated | truncated
        if len(recording.waiting):  # For these envs the call was a reset, whatever its flags say.
            is_done[recording.waiting] = False
        ended = is_done.nonzero()[0]
        has_finals = self._mode is AutoresetMode.SAME_STEP and len(ended) > 0
        values = {"obs": obs, "reward": rewards}
        packed = infos.packed(info) if has_finals or self._settings.info_fields else {}
        if self._settings.info_fields:
            values |= self._info_fields.values(packed, recording.is_running(), is_done if has_finals else None, staged)
        staged = recording.stage_outcome(staged, values)
        finals = None
        if has_finals:
            finals = self._finals(staged, packed, ended)
            info = infos.without_finals(info)
        recording.add_step(staged, Outcome(terminated, truncated, ended, self._own(info), finals), self._unblock)

    def _finals(self, staged: FieldStores, info: Any, ended: Array) -> Finals:
        tape, store = self._recording.tape, staged.stores["obs"]
        obs = autoreset.final_observations(info, ended, store.layout)
        if not self._has_warned:
            before, first = (store.take(tape.places(row).start + ended) for row in (tape.row, tape.row + 1))
            self._has_warned = autoreset.warn_if_overwritten(self.env, info, ended, obs, before, first)
        return Finals(obs, self._own(info.get("final_info")))

    def _flags(self, value: Any, name: str) -> Array:
        flags = value if type(value) is np.ndarray else as_numbers(value)
        if flags is None or flags.shape != self._recording.t.shape:
            raise ValueError(f"{name}: expected {self.num_envs} booleans, one per env, found {shown(value)}")
        return flags.astype(bool, copy=False)

    def _own(self, info: Any) -> VectorInfo | None:
        if not (info and self._settings.infos):
            return None
        return VectorInfo(copy_value(info, keep_objects=True), self.num_envs)
