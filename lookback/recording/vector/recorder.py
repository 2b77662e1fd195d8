"""The recorder of a Gymnasium vector env."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from lookback.arguments import shown
from lookback.recording import infos
from lookback.recording.collector import Collector
from lookback.recording.finals import OverwriteCheck
from lookback.recording.settings import PAUSED, GymnasiumArguments, Settings
from lookback.recording.vector import autoreset
from lookback.recording.vector.gatherer import Gatherer
from lookback.recording.vector.many import ManyEnvsRecorder

if TYPE_CHECKING:
    from typing_extensions import Unpack


class VectorRecorder(ManyEnvsRecorder, VectorWrapper):
    """Records a Gymnasium `VectorEnv`. `record` makes one, and describes the settings."""

    def __init__(self, env: VectorEnv[Any, Any, Any], **settings: Unpack[GymnasiumArguments]) -> None:
        VectorWrapper.__init__(self, env)
        checked = Settings(**settings)
        checked.check_kind()
        is_supersuit = hasattr(env, "observation_space") and not hasattr(env, "single_observation_space")
        if is_supersuit:  # Its spaces are those of one env.
            self.single_observation_space, self.single_action_space = env.observation_space, env.action_space
        self._mode = mode = autoreset.autoreset_mode(env, checked, may_be_inferred=is_supersuit)
        is_ale, resets_in_step = autoreset.is_ale(env), mode is AutoresetMode.SAME_STEP
        if is_ale and resets_in_step and checked.info_fields:
            raise ValueError(
                "info_fields: in same-step mode, ale-py gives the new episode's info in place of that of an episode's "
                "last step; make the env in next-step mode"
            )
        spaces = {"obs": self.single_observation_space, "action": self.single_action_space}
        collector = Collector._for_recorder(int(env.num_envs), spaces, checked, mode)
        self._start(checked, collector, game_starts=np.zeros(env.num_envs))  # Of ale-py's envs, as of the last call.
        self._follows_games = is_ale and mode is AutoresetMode.NEXT_STEP
        self._doubts_mode = mode is AutoresetMode.NEXT_STEP and checked.autoreset_mode is None
        uses_infos = collector._keeps_infos or bool(checked.info_fields)
        self._gatherer = Gatherer.of(env, uses_infos) if uses_infos or resets_in_step else None
        if is_ale or isinstance(env.unwrapped, SyncVectorEnv):  # ale-py, or the gatherer, copies last observations.
            collector._overwrites = None
        elif isinstance(env.unwrapped, AsyncVectorEnv):
            collector._overwrites = OverwriteCheck(env.unwrapped.env_fns)

    def __del__(self) -> None:
        """Some versions of Gymnasium would close the env here, though a copy of this recorder may still be using it."""

    def _step(self, actions: Any, extras: dict[str, Any]) -> Any:
        collector, gatherer = self._collector, self._gatherer
        if collector._blocked == PAUSED:
            return self._call("step", actions)
        if extras and "env_id" in extras and autoreset.is_envpool(self.env):
            self._check_moves_all(extras["env_id"])
        staged = collector._stage_decision(actions, extras)
        result = self._step_env(actions) if gatherer is None else self._gathered(self._step_env, actions)
        obs, _, _, _, info = result
        if gatherer is not None and gatherer.finals and not self._doubts_mode and self._settings.final_obs:
            gatherer.check_finals(self.env, obs, infos.packed(info))
        if self._doubts_mode and info and ("final_obs" in info or "final_observation" in info):
            raise ValueError(
                "the env says that it resets on the next step, but its info has 'final_obs', as if it had just done "
                "so; pass autoreset_mode= to record"
            )
        if self._follows_games:
            self._follow_games(infos.packed(info))
        if collector._add_outcome(staged, result):
            self._deliver()
        return result

    def _check_moves_all(self, env_id: Any) -> None:
        """To envpool's own `step`, this argument says which env each action is for."""
        if not np.array_equal(env_id, np.arange(self.num_envs)):
            raise ValueError(
                f"env_id: a recorder steps all envs in their order, found {shown(env_id)}; to step some, hand the "
                "pool's results to a lookback.Collector, with envs=info['env_id']"
            )

    def _gathered(self, call: Callable[..., Any], *args: Any) -> Any:
        return call(*args) if self._gatherer is None else self._gatherer.during(self.env.unwrapped, call, *args)

    def _follow_games(self, info: Any) -> None:
        """With `life_loss_info`, ale-py plays on after `terminated`, so the call after it is a step and no reset."""
        if "episode_frame_number" in info:
            starts, is_waiting = autoreset.frames_at_start(info), self._collector._progress_of(None).is_waiting
            self._collector._go_on(np.flatnonzero(is_waiting & (starts == self._notes["game_starts"])))
            self._notes = {"game_starts": starts}
