"""The recorder of one Gymnasium env."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from lookback.arguments import flag
from lookback.episodes.fields import NO_INFO, own_info
from lookback.recording.recorder import TapeRecorder
from lookback.recording.recording import Outcome, Recording
from lookback.recording.settings import ENDED, Settings, as_action, check_result, needs_reset
from lookback.recording.vector.infos import VectorInfo

# As a recording takes them, with an entry per env. Nothing writes to these.
_FLAGS = {False: np.array([False]), True: np.array([True])}
_ENVS = {False: np.zeros(0, np.intp), True: np.zeros(1, np.intp)}


class EnvRecorder(TapeRecorder, gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """Records a Gymnasium `Env`. `record` makes one, and describes the settings."""

    def __init__(self, env: gymnasium.Env[Any, Any], **settings: Any) -> None:
        checked = Settings(**settings)
        remade = {name: getattr(checked, name) for name in ("lookback", "infos", "info_fields", "keep_history")}
        gymnasium.utils.RecordConstructorArgs.__init__(self, **remade)
        gymnasium.Wrapper.__init__(self, env)
        self._start(checked)
        if checked.autoreset_mode is AutoresetMode.SAME_STEP:
            raise ValueError("autoreset_mode: a single env resets on the next step or not at all, found SameStep")
        self._autoresets = checked.autoreset_mode is AutoresetMode.NEXT_STEP or _has_autoreset(env)
        self._recording = Recording(None, env.observation_space, env.action_space, checked)

    @property
    def t(self) -> int:
        """The steps so far in the running episode: 0 on a first observation."""
        return int(self._recording.t[0])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset the env. An episode that was running ends as truncated."""
        result = self._move("reset", seed=seed, options=options)
        self._begin(*check_result(result, "reset"))
        return result  # type: ignore[no-any-return]

    def step(self, action: Any, **extras: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """Step the env. Each extra, such as `value=`, becomes a per-step field."""
        recording = self._recording
        if self._blocked:
            raise needs_reset(self._blocked)
        if len(recording.waiting):
            return self._autoreset(action)  # type: ignore[no-any-return]
        stored = as_action(action, self.action_space) if type(action) is tuple else action
        staged = recording.stage_decision(stored, extras)
        result = self._move("step", action)
        obs, reward, terminated, truncated, info = check_result(result, "step")
        terminated, truncated = flag(terminated, "terminated"), flag(truncated, "truncated")
        values = {"obs": obs, "reward": reward}
        if self._settings.info_fields:
            values |= self._settings.fields_of(info)
        outcome = Outcome(_FLAGS[terminated], _FLAGS[truncated], _ENVS[terminated or truncated], self._own(info))
        recording.add_step(recording.stage_outcome(staged, values), outcome, self._unblock)
        return result  # type: ignore[no-any-return]

    def window(self, k: int, field: str = "obs", *, pad: str = "zeros", one_hot_discrete: bool = False) -> Any:
        """The last `k` values of "obs", "action", "reward" or an extra, padded before the episode's start.

        `pad` is "zeros", or "repeat" for the episode's first value.
        """
        return self._recording.window(k, field, pad, one_hot_discrete)

    def _is_outside_space(self, action: Any) -> bool:
        return not self.action_space.contains(action)

    def _autoreset(self, action: Any) -> Any:
        """A step after the end of an episode."""
        if not self._autoresets:
            raise needs_reset(ENDED)
        result = self._move("step", action)
        self._begin(result[0], result[4])
        return result

    def _begin(self, observation: Any, info: Any) -> None:
        self._recording.restart(_FLAGS[True], observation, self._own(info), _ENVS[False], self._unblock)

    def _own(self, info: Any) -> VectorInfo | None:
        own = own_info(info) if self._settings.infos else NO_INFO
        return None if own is NO_INFO else VectorInfo([own], 1)


def _has_autoreset(env: Any) -> bool:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.Autoreset):
            return True
        env = env.env
    return False
