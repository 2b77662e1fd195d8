"""`record`: the right recorder for an env."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Protocol, overload

import gymnasium
from gymnasium.vector import AutoresetMode, VectorEnv

from lookback.arguments import shown
from lookback.recording.settings import GymnasiumArguments, ZooArguments
from lookback.recording.single import EnvRecorder
from lookback.recording.vector.autoreset import is_envpool
from lookback.recording.vector.recorder import VectorRecorder
from lookback.recording.vector.simulators import BatchRecorder, EnvBatchRecorder, is_batch
from lookback.replay.buffer import ReplayBuffer

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from lookback.files.dataset.dataset import Dataset
    from lookback.recording.multi_agent.recorders import AECRecorder, JointRecorder, ParallelRecorder


class _OfUnknownKind(Protocol):
    """Only a class whose base has no types seems to have this, as PettingZoo's envs do unless mypy follows that."""

    def _has_every_attribute(self) -> None: ...


class _VecEnv(Protocol):
    """To mypy, a `VecEnv` of Stable-Baselines3."""

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> Any: ...


class _InTurns(Protocol):
    """To mypy, a PettingZoo env whose agents act in turns."""

    def agent_iter(self) -> Any: ...


class _Parallel(Protocol):
    """To mypy, a PettingZoo env whose agents act together."""

    def observation_space(self, agent: Any, /) -> Any: ...
    def reset(self) -> tuple[Any, Any]: ...


@overload
def record(
    env: _Parallel, *, joint: Literal[True], state: bool = False, **settings: Unpack[ZooArguments]
) -> JointRecorder: ...
@overload
def record(env: _OfUnknownKind, *, joint: Literal[False] = False, **settings: Unpack[ZooArguments]) -> Any: ...
@overload
def record(env: gymnasium.Env[Any, Any], **settings: Unpack[GymnasiumArguments]) -> EnvRecorder: ...
@overload
def record(env: VectorEnv[Any, Any, Any], **settings: Unpack[GymnasiumArguments]) -> VectorRecorder: ...
@overload
def record(env: _VecEnv, **settings: Unpack[GymnasiumArguments]) -> Any: ...
@overload
def record(env: _InTurns, **settings: Unpack[ZooArguments]) -> AECRecorder: ...
@overload
def record(env: _Parallel, *, joint: Literal[False] = False, **settings: Unpack[ZooArguments]) -> ParallelRecorder: ...
@overload
def record(env: _Parallel, *, joint: bool, state: bool = False, **settings: Unpack[ZooArguments]) -> Any: ...
def record(
    env: Any,
    *,
    lookback: int = 0,
    infos: bool = True,
    info_fields: Iterable[str] = (),
    into: ReplayBuffer | Dataset | Mapping[Any, ReplayBuffer] | None = None,
    autoreset_mode: AutoresetMode | str | None = None,
    final_obs: bool = True,
    keep_history: bool = False,
    joint: bool = False,
    state: bool = False,
    ragged: Iterable[str] = (),
) -> Any:
    """Wrap an env so that it records its episodes. Put it outside every other wrapper.

    It may be Gymnasium's, PettingZoo's, a `VecEnv` of Stable-Baselines3, or a simulator's batch of envs.

    Args:
        lookback: The steps of history that a chunk starts with, and that `window` can reach.
        infos: Whether to store infos.
        info_fields: Entries of each step's info to store as per-step fields.
        into: A replay buffer that gets each step at once, or a dataset that gets the steps as they come. For
            PettingZoo, it may be a dict with a replay buffer for each agent to record.
        autoreset_mode: For a vector env that does not say how it resets.
        final_obs: False says that the env never shows an episode's last observation. That then repeats the one before,
            and the episode has the flag `last_obs_unknown`.
        keep_history: Keep the env's state, or else its seeds and actions, for `set_recording` and `fork`.
        joint: Record a PettingZoo parallel env as one agent, the team.
        state: With `joint`, store `env.state()` in each observation.
        ragged: The extras whose first length varies from step to step.

    >>> env = record(gymnasium.make("CartPole-v1"))
    >>> obs, info = env.reset(seed=0)
    >>> obs, reward, terminated, truncated, info = env.step(1, value=0.5)
    >>> env.drain()[0].get_extra_model_outputs("value")
    array([0.5])
    """
    settings = {"lookback": lookback, "infos": infos, "info_fields": info_fields, "into": into}
    settings |= {"autoreset_mode": autoreset_mode, "keep_history": keep_history, "joint": joint, "state": state}
    return _recorder_for(env)(env, final_obs=final_obs, ragged=ragged, **settings)


def _recorder_for(env: Any) -> Any:
    if is_envpool(env) and getattr(env, "unwrapped", env).is_async:
        raise TypeError(
            "an async envpool moves only some of its envs in a call, so it cannot be wrapped; hand its results to a "
            "lookback.Collector, with envs=info['env_id']"
        )
    if isinstance(env, VectorEnv):
        return VectorRecorder
    if isinstance(env, gymnasium.Env):
        return EnvBatchRecorder if is_batch(env) else EnvRecorder
    sb3 = sys.modules.get("stable_baselines3.common.vec_env")
    if sb3 is not None and isinstance(env, sb3.VecEnv):
        from lookback.recording.vector.sb3 import VecEnvRecorder

        return VecEnvRecorder
    zoo = sys.modules.get("pettingzoo")
    if zoo is not None and isinstance(env, (zoo.AECEnv, zoo.ParallelEnv)):
        from lookback.recording.multi_agent.recorders import AECRecorder, ParallelRecorder

        return AECRecorder if isinstance(env, zoo.AECEnv) else ParallelRecorder
    if is_batch(env):
        return BatchRecorder
    hint = f"pass gymnasium.make({env!r})" if isinstance(env, str) else "hand any other's results to lookback.Collector"
    raise TypeError(
        "expected a Gymnasium Env or VectorEnv, or a PettingZoo AECEnv or ParallelEnv, a VecEnv of Stable-Baselines3 "
        f"or a batch with num_envs and single_observation_space; found {shown(env)}; {hint}"
    )
