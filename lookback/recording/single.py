"""The recorder of one Gymnasium env."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import gymnasium
from gymnasium.vector import AutoresetMode

from lookback.recording.one_agent import OneAgentRecorder
from lookback.recording.recording import Recording
from lookback.recording.settings import ENDED, PAUSED, GymnasiumArguments, Settings, check_result, needs_reset

if TYPE_CHECKING:
    from typing_extensions import Unpack


class EnvRecorder(OneAgentRecorder, gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """Records a Gymnasium `Env`. `record` makes one, and describes the settings."""

    def __init__(self, env: gymnasium.Env[Any, Any], **settings: Unpack[GymnasiumArguments]) -> None:
        checked = Settings(**settings)
        checked.check_kind()
        remade = {name: getattr(checked, name) for name in ("lookback", "infos", "info_fields", "keep_history")}
        gymnasium.utils.RecordConstructorArgs.__init__(self, **remade)
        gymnasium.Wrapper.__init__(self, env)
        self._start(checked)
        if checked.autoreset_mode is AutoresetMode.SAME_STEP:
            raise ValueError("autoreset_mode: a single env resets on the next step or not at all, found SameStep")
        self._autoresets = checked.autoreset_mode is AutoresetMode.NEXT_STEP or _has_autoreset(env)
        self._recording = Recording(None, {"obs": env.observation_space, "action": env.action_space}, checked)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset the env. An episode that was running ends as truncated."""
        if self._blocked == PAUSED:
            return self._call("reset", seed=seed, options=options)  # type: ignore[no-any-return]
        result = self._reset_env(seed, options)
        self._begin_with(*check_result(result, "reset"))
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
        self._add_step(staged, info, terminated or truncated)
        return result  # type: ignore[no-any-return]

    def _described_settings(self) -> dict[str, Any]:
        return {"kind": "Env", "autoresets": self._autoresets} | super()._described_settings()

    def _is_outside_space(self, action: Any) -> bool:
        return not self.action_space.contains(action)

    def _step_without_episode(self, action: Any, why: str) -> Any:
        if why == PAUSED:
            return self._call("step", action)
        if why != ENDED or not self._autoresets:
            raise needs_reset(why)
        result = self._step_env(action)
        self._begin_with(result[0], result[4])
        return result


def _has_autoreset(env: Any) -> bool:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.Autoreset):
            return True
        env = env.env
    return False
