"""The recorders of a simulator's batch of envs, as Isaac Lab, ManiSkill and mjlab have them.

Such a batch steps like a vector env, but its base class is `gymnasium.Env`, or none at all.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from lookback.items.values import as_numbers
from lookback.recording import infos
from lookback.recording.collector import Collector
from lookback.recording.settings import PAUSED, UNDECLARED, GymnasiumArguments, Settings, check_result
from lookback.recording.vector import autoreset
from lookback.recording.vector.attributes import PassesAttributesOn
from lookback.recording.vector.many import ManyEnvsRecorder
from lookback.recording.vector.resets import steps_in

if TYPE_CHECKING:
    from typing_extensions import Unpack


def is_batch(env: Any) -> bool:
    """Whether an env that is no `VectorEnv` has an env axis in its values."""
    num_envs, single_space = _attribute(env, "num_envs"), _attribute(env, "single_observation_space")
    if num_envs is None or single_space is None or not all(hasattr(env, name) for name in ("reset", "step")):
        return False
    # A wrapper may take the axis from a batch of one, as ManiSkill's `CPUGymWrapper` does.
    is_wrapped = num_envs == 1 and isinstance(env, gymnasium.Wrapper)
    return not (is_wrapped and env.observation_space == single_space != env.unwrapped.observation_space)


class BatchRecorder(PassesAttributesOn, ManyEnvsRecorder):
    """Records a batch of envs. It passes on the env's public attributes, such as `device` and `cfg`."""

    def __init__(self, env: Any, **settings: Unpack[GymnasiumArguments]) -> None:
        self.env = env
        checked = Settings(**settings)
        checked.check_kind()
        self._mode = autoreset.autoreset_mode(env, checked, may_be_inferred=True)
        spaces = {"obs": _single_space(env, "observation_space"), "action": _single_space(env, "action_space")}
        self._start(checked, Collector._for_recorder(int(_attribute(env, "num_envs")), spaces, checked, self._mode))

    def _close_env(self, **options: Any) -> None:
        self.env.close(**options)

    def _step(self, actions: Any, extras: dict[str, Any]) -> Any:
        collector = self._collector
        if collector._blocked == PAUSED:
            return self._call("step", actions)
        recorded = _with_env_axis(actions, collector._spaces["action"]) if collector.num_envs == 1 else actions
        staged = collector._stage_decision(recorded, extras)
        result = self._step_env(actions)
        obs, reward, terminated, truncated, info = check_result(result, "step")
        has_final_obs = isinstance(info, Mapping) and infos.final_obs_key(info) is not None
        if has_final_obs and "final_info" not in info:  # The info is the step's own.
            info = {**info, "final_info": infos.without_finals(dict(info))}
        if self._settings.final_obs and self._mode is not AutoresetMode.NEXT_STEP:
            self._check_ends(terminated, truncated, has_final_obs)
        if collector._add_outcome(staged, (obs, reward, terminated, truncated, info)):
            self._deliver()
        return result

    def _check_ends(self, terminated: Any, truncated: Any, has_final_obs: bool) -> None:
        """Refuse a call's ends if the observations that would be stored as their last are known to be false."""
        takes_final_obs = self._mode is AutoresetMode.SAME_STEP or (self._mode is None and has_final_obs)
        wrapper = _observation_wrapper(self.env) if takes_final_obs and has_final_obs else None
        if takes_final_obs and wrapper is None:
            return
        stager, count = self._collector._stager, self._collector._rollout.num_envs
        has_ended = np.asarray(
            stager.flags(terminated, "terminated", count) | stager.flags(truncated, "truncated", count)
        )
        if not has_ended.any():
            return
        if wrapper is not None:
            raise ValueError(
                f"{type(wrapper).__name__} changes the observations, but not the final_obs in the info; have it change "
                "those too, or pass final_obs=False to record"
            )
        if (steps := steps_in(self)) is not None and len(restarted := np.flatnonzero(has_ended & (steps == 0))):
            raise ValueError(
                f"envs {restarted.tolist()} have ended, and have reset themselves without saying so. {UNDECLARED}"
            )


class EnvBatchRecorder(BatchRecorder, gymnasium.Wrapper[Any, Any, Any, Any]):  # type: ignore[misc]
    """Records a batch of envs that is a `gymnasium.Env`, and is one itself."""

    def __init__(self, env: gymnasium.Env[Any, Any], **settings: Unpack[GymnasiumArguments]) -> None:
        gymnasium.Wrapper.__init__(self, env)
        BatchRecorder.__init__(self, env, **settings)


def _attribute(env: Any, name: str) -> Any:
    """An attribute of the env or of any that it wraps; None if there is none."""
    if isinstance(env, gymnasium.Env):
        return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    return getattr(env, name, None)


def _single_space(env: Any, name: str) -> Any:
    """The space of one env; None if it is not Gymnasium's, or if a wrapper has changed only that of the batch."""
    space, inner = _attribute(env, f"single_{name}"), getattr(env, "unwrapped", env)
    is_stale = space is getattr(inner, f"single_{name}", None) and getattr(env, name, None) != getattr(
        inner, name, None
    )
    return space if isinstance(space, gymnasium.Space) and not is_stale else None


def _with_env_axis(action: Any, space: Any) -> Any:
    """The action of a batch of one, which may come without the env axis."""
    if isinstance(space, gymnasium.spaces.Dict) and isinstance(action, Mapping):
        return {key: _with_env_axis(value, space.get(key)) for key, value in action.items()}
    numbers = None if space is None else as_numbers(action)
    return numbers[None] if numbers is not None and numbers.shape == space.shape else action


def _observation_wrapper(env: Any) -> Any:
    """A wrapper that changes observations and nothing else, unless one around it may have seen to the info."""
    while isinstance(env, gymnasium.Wrapper):
        step = type(env).step
        if step is gymnasium.ObservationWrapper.step:
            return env
        if not step.__module__.startswith("gymnasium."):
            return None
        env = env.env
    return None
