"""The recorder of one Gymnasium env."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import gymnasium
from gymnasium.vector import AutoresetMode

from lookback.episodes.single import SingleAgentEpisode
from lookback.recording.collector import Collector
from lookback.recording.recorder import Recorder
from lookback.recording.settings import ENDED, PAUSED, GymnasiumArguments, Settings, check_result, needs_reset

if TYPE_CHECKING:
    from typing_extensions import Unpack


class EnvRecorder(
    Recorder[SingleAgentEpisode, int], gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs
):
    """Records a Gymnasium `Env`. `record` makes one, and describes the settings."""

    _collector: Collector

    def __init__(self, env: gymnasium.Env[Any, Any], **settings: Unpack[GymnasiumArguments]) -> None:
        checked = Settings(**settings)
        checked.check_kind(is_single=True)
        remade = {name: getattr(checked, name) for name in ("lookback", "infos", "info_fields", "keep_history")}
        remade |= {"final_obs": checked.final_obs, "ragged": list(checked.ragged)}
        gymnasium.utils.RecordConstructorArgs.__init__(self, **remade)
        gymnasium.Wrapper.__init__(self, env)
        spaces = {"obs": env.observation_space, "action": env.action_space}
        self._start(checked, Collector._for_recorder(None, spaces, checked))
        self._autoresets = checked.autoreset_mode is AutoresetMode.NEXT_STEP or _has_autoreset(env)
        checked.check_mode(AutoresetMode.NEXT_STEP if self._autoresets else None)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset the env. An episode that was running ends as truncated."""
        return self._collector._guard.write(self._reset, seed, options)  # type: ignore[no-any-return]

    def step(self, action: Any, **extras: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """Step the env. Each extra, such as `value=`, becomes a per-step field."""
        return self._collector._guard.write(self._step, action, extras)  # type: ignore[no-any-return]

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        if self._collector._blocked == PAUSED:
            return self._call("reset", seed=seed, options=options)
        result = self._reset_env(seed, options)
        self._restart(*check_result(result, "reset"))
        return result

    def _step(self, action: Any, extras: dict[str, Any]) -> Any:
        collector = self._collector
        if collector._blocked:
            return self._step_without_episode(action, collector._blocked)
        staged = collector._stage_decision(action, extras)
        result = self._step_env(action)
        if collector._add_outcome(staged, check_result(result, "step")):
            self._deliver()
        return result

    def _described_settings(self) -> dict[str, Any]:
        return {"kind": "Env", "autoresets": self._autoresets} | super()._described_settings()

    def _is_outside_space(self, action: Any) -> bool:
        return not self.action_space.contains(action)

    def _step_without_episode(self, action: Any, why: str) -> Any:
        if why == PAUSED:
            return self._call("step", action)
        if why != ENDED or not self._autoresets:
            raise needs_reset(why)
        self._settings.check_dataset()
        result = self._step_env(action)
        self._restart(result[0], result[4])
        return result


def _has_autoreset(env: Any) -> bool:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.Autoreset):
            return True
        env = env.env
    return False
