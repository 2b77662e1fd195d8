"""The recorder of a `VecEnv` of Stable-Baselines3. Importing this module imports that library."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper

from lookback.episodes.single import SingleAgentEpisode
from lookback.errors import EpisodeError, ForkError
from lookback.items.values import Array, copy_value
from lookback.recording.collector import Collector
from lookback.recording.recorder import Recorder
from lookback.recording.settings import INTERRUPTED, REMADE, GymnasiumArguments, Settings
from lookback.recording.vector.attributes import PassesAttributesOn
from lookback.storage.fields import FieldStores

if TYPE_CHECKING:
    from typing_extensions import Unpack

_LAST_OBS, _TRUNCATED = "terminal_observation", "TimeLimit.truncated"


class VecEnvRecorder(PassesAttributesOn, Recorder[SingleAgentEpisode, Array], VecEnvWrapper):  # type: ignore[misc]
    """Records a `VecEnv`, and is a `VecEnvWrapper`. `record` makes one, and describes the settings.

    Attributes:
        _staged: Between `step_async` and `step_wait`, the fields that hold the decision.
    """

    _collector: Collector

    def __init__(self, env: VecEnv, **settings: Unpack[GymnasiumArguments]) -> None:
        checked = Settings(**settings)
        checked.check_kind()
        if checked.autoreset_mode not in (None, AutoresetMode.SAME_STEP):
            raise ValueError(f"autoreset_mode: a VecEnv resets within the step, found {checked.autoreset_mode.value}")
        if checked.keep_history:
            raise ValueError("keep_history: a VecEnv is seeded outside of reset, so its history cannot be repeated")
        VecEnvWrapper.__init__(self, env)
        spaces = {"obs": env.observation_space, "action": env.action_space}
        self._start(checked, Collector._for_recorder(int(env.num_envs), spaces, checked, AutoresetMode.SAME_STEP))
        self._staged: FieldStores | None = None
        if isinstance(self._innermost(), DummyVecEnv):  # `_step_wait` sees to it that last observations are copied.
            self._collector._overwrites = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._block(REMADE)  # There is no telling whether the envs within were copied or made anew.

    @property
    def env(self) -> Any:
        """The `VecEnv` that is recorded."""
        return self.venv

    def reset(self) -> Any:
        """Reset all envs. Episodes that were running end as truncated."""
        return self._collector._guard.write(self._reset)

    def step(self, actions: Any, **extras: Any) -> Any:
        """Step all envs. Each extra, such as `value=`, has a row per env, and becomes a per-step field."""
        self.step_async(actions, **extras)
        return self.step_wait()

    def step_async(self, actions: Any, **extras: Any) -> None:
        """The first half of `step`, which hands the envs their actions."""
        self._collector._guard.write(self._step_async, actions, extras)

    def step_wait(self) -> Any:
        """The second half of `step`, which gives `(obs, rewards, dones, infos)`."""
        return self._collector._guard.write(self._step_wait)

    def env_method(self, method_name: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the envs. If it is one that moves them, the next call must be a reset."""
        if method_name in ("reset", "step"):
            self._block(f"env_method({method_name!r}) has moved the envs where the recorder could not see it")
        return self.venv.env_method(method_name, *args, **kwargs)

    def _reset(self) -> Any:
        self._staged = None
        self._begin_call()
        obs = self.venv.reset()
        self._restart(obs, self._first_infos())
        return obs

    def _step_async(self, actions: Any, extras: dict[str, Any]) -> None:
        staged = self._collector._stage_decision(actions, extras)
        self._begin_call()
        self.venv.step_async(actions)
        self._staged = staged

    def _step_wait(self) -> Any:
        staged, self._staged = self._staged, None
        if staged is None or self._collector._blocked != INTERRUPTED:
            raise EpisodeError("expected a call to step_async before step_wait")
        (obs, rewards, dones, infos), flags = result = _watched(self._innermost(), self.venv.step_wait)
        if flags is None:
            truncated = np.logical_and(dones, [bool(info.get(_TRUNCATED)) for info in infos])
            flags = np.logical_and(dones, ~truncated), truncated
        firsts = self._first_infos()
        own = [_as_gymnasiums(*parts) for parts in zip(infos, dones, firsts, strict=True)]
        if self._collector._add_outcome(staged, (obs, rewards, *flags, own)):
            self._deliver()
        return result[0]

    def _innermost(self) -> Any:
        env = self.venv
        while isinstance(env, VecEnvWrapper) and isinstance(env.venv, VecEnv):
            env = env.venv
        return env

    def _first_infos(self) -> list[Any]:
        """The infos of each env's latest reset. The wrappers of Stable-Baselines3 do not pass them on."""
        infos = list(getattr(self._innermost(), "reset_infos", ()))
        self.reset_infos = infos if len(infos) == self.num_envs else [{} for _ in range(self.num_envs)]
        return self.reset_infos

    def _described_settings(self) -> dict[str, Any]:
        return {"kind": "VecEnv", "num_envs": int(self.num_envs)} | super()._described_settings()

    def _forked(self) -> NoReturn:
        raise ForkError("a VecEnv of Stable-Baselines3 cannot be forked; fork the Gymnasium envs within it")


def _as_gymnasiums(info: dict[str, Any], is_done: Any, first_info: dict[str, Any]) -> dict[str, Any]:
    """One env's info as Gymnasium has it in same-step mode, less what Stable-Baselines3 adds to say how it ended."""
    own = {key: value for key, value in info.items() if key not in (_LAST_OBS, _TRUNCATED)}
    if not is_done:
        return own
    return {**first_info, "final_info": own, **({"final_obs": info[_LAST_OBS]} if _LAST_OBS in info else {})}


class _Copying:
    """An env of a `DummyVecEnv`, whose last observation and info its own reset cannot overwrite."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self._env.step(action)
        if terminated or truncated:
            obs, info = copy_value((obs, info), keep_objects=True)
        return obs, reward, terminated, truncated, info


class _Flagged:
    """A Gymnasium vector env within SuperSuit's `VecEnv`, which merges its two flags. This keeps them."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self.flags: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def step_wait(self) -> Any:
        result = self._env.step_wait()
        self.flags = result[2], result[3]
        return result


def _watched(innermost: Any, step_wait: Callable[[], Any]) -> tuple[Any, Any]:
    """The result of a step, and its two flags if the innermost `VecEnv` hides them.

    For the time of the call, stand-ins take the place of the envs within that one, to keep what it would lose.
    """
    attributes = vars(innermost)
    if isinstance(innermost, DummyVecEnv):
        stand_ins: dict[str, Any] = {"envs": list(map(_Copying, innermost.envs))}
    else:
        stand_ins = {"venv": _Flagged(innermost.venv)} if isinstance(attributes.get("venv"), VectorEnv) else {}
    originals = {name: attributes[name] for name in stand_ins}
    try:
        attributes.update(stand_ins)
        result = step_wait()
        attributes.update(originals)
    except BaseException:  # An interrupt could come before the first line of a `finally`.
        attributes.update(originals)
        raise
    return result, stand_ins["venv"].flags if "venv" in stand_ins else None
