"""The recorder of one Gymnasium env."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from lookback.episodes.fields import NO_INFO, own_info
from lookback.recording.progress import NO_ENVS
from lookback.recording.recorder import TapeRecorder
from lookback.recording.recording import Recording
from lookback.recording.settings import ENDED, PAUSED, Settings, check_result, needs_reset
from lookback.recording.vector.infos import VectorInfo

_THE_ENV = np.ones(1, bool)  # As a mask.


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
        self._recording = Recording(None, {"obs": env.observation_space, "action": env.action_space}, checked)

    @property
    def t(self) -> int:
        """The steps so far in the running episode: 0 on a first observation."""
        return int(self._recording.progress().t[0])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset the env. An episode that was running ends as truncated."""
        if self._blocked == PAUSED:
            return self._call("reset", seed=seed, options=options)  # type: ignore[no-any-return]
        result = self._reset_env(seed, options)
        self._begin(*check_result(result, "reset"))
        return result  # type: ignore[no-any-return]

    def step(self, action: Any, **extras: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """Step the env. Each extra, such as `value=`, becomes a per-step field."""
        if self._blocked:
            return self._step_without_episode(action, self._blocked)  # type: ignore[no-any-return]
        recording = self._recording
        staged = recording.stage_decision(action, extras)
        result = self._step_env(action)
        obs, reward, terminated, truncated, info = check_result(result, "step")
        fields = self._settings.fields_of(info) if self._settings.info_fields else {}
        staged = recording.staging.outcome(staged, obs, reward, terminated, truncated, fields)
        recording.add_step(staged, self._own(info))
        if terminated or truncated:
            self._deliver()
        self._blocked = ENDED if terminated or truncated else None
        return result  # type: ignore[no-any-return]

    def window(self, k: int, field: str = "obs", *, pad: str = "zeros", one_hot_discrete: bool = False) -> Any:
        """The last `k` values of "obs", "action", "reward" or an extra, padded before the episode's start.

        `pad` is "zeros", or "repeat" for the episode's first value.
        """
        return self._recording.window(k, field, pad, one_hot_discrete)

    def _is_outside_space(self, action: Any) -> bool:
        return not self.action_space.contains(action)

    def _step_without_episode(self, action: Any, why: str) -> Any:
        if why == PAUSED:
            return self._call("step", action)
        if why != ENDED or not self._autoresets:
            raise needs_reset(why)
        result = self._step_env(action)
        self._begin(result[0], result[4])
        return result

    def _begin(self, observation: Any, info: Any) -> None:
        self._recording.restart(_THE_ENV, observation, self._own(info), NO_ENVS)
        self._deliver()
        self._blocked = None

    def _own(self, info: Any) -> VectorInfo | None:
        own = own_info(info) if self._settings.infos else NO_INFO
        return None if own is NO_INFO else VectorInfo([own], 1)


def _has_autoreset(env: Any) -> bool:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.Autoreset):
            return True
        env = env.env
    return False
