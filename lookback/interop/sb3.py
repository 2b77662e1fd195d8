"""A replay buffer for Stable-Baselines3. Importing this module imports that."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from gymnasium import spaces

from lookback.arguments import integer, number, optional_module
from lookback.batches.source import Batch
from lookback.interop.torch import to_torch
from lookback.items.values import Array
from lookback.replay import buffer as ours

_version = optional_module("stable_baselines3", "stable-baselines3").__version__
if tuple(map(int, re.findall(r"\d+", _version)[:3])) < (2, 9, 2):
    raise ImportError(
        f"this needs Stable-Baselines3 2.9.2 or later, found {_version}, which ignores an algorithm's n_steps in "
        "silence when it is given a replay buffer; run: pip install 'stable-baselines3>=2.9.2'"
    )

from stable_baselines3.common import buffers, type_aliases  # noqa: E402

__all__ = ["ReplayBuffer"]


class ReplayBuffer(buffers.ReplayBuffer):  # type: ignore[misc]
    """A `replay_buffer_class` for DQN, SAC and TD3. It stores each observation once, and can compress them.

    It takes `compress`, `n_steps` and `gamma` as `replay_buffer_kwargs`. `gamma` is required above one step.

    Attributes:
        replay: Our `ReplayBuffer`, of data that is not normalised, and of actions as they were scaled.
    """

    pos: int

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        compress: bool = False,
        n_steps: int = 1,
        gamma: float | None = None,
    ) -> None:
        self.n_steps = integer(n_steps, "n_steps", 1)
        if gamma is None and self.n_steps > 1:
            raise ValueError(f"gamma: expected the algorithm's own in replay_buffer_kwargs, for n_steps={n_steps}")
        self.gamma = None if gamma is None else number(gamma, "gamma")
        # The class in between would allocate arrays of its own.
        buffers.BaseBuffer.__init__(
            self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs
        )
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        if optimize_memory_usage:  # Their `learn` then marks a break here. Ours sees it in the observations.
            self.dones = np.zeros(self.buffer_size, bool)
        self.replay = self._empty(compress)

    def add(self, obs: Any, next_obs: Any, action: Array, reward: Array, done: Array, infos: list[Any]) -> None:
        """Store a step of each env, as the training loop of Stable-Baselines3 gives it."""
        ended = np.reshape(done, self.n_envs).astype(bool)
        truncated = np.zeros(self.n_envs, bool)
        if self.handle_timeout_termination:
            truncated = ended & np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        obs, next_obs = (self._by_env(value, self.observation_space) for value in (obs, next_obs))
        action, reward = self._by_env(action, self.action_space), np.reshape(reward, self.n_envs)
        self.replay._trust_steps()  # Their loop never hands over a reset, whatever the steps look like.
        self.replay.add_step(obs, action, reward, next_obs, ended & ~truncated, truncated)
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = len(self.replay) == self.replay.capacity

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """A batch as Stable-Baselines3 expects it, normalised by `env` if that is a `VecNormalize`."""
        # As their own buffer does, it draws from NumPy's global state, which their `seed=` sets.
        rng = np.random.Generator(np.random.get_bit_generator())  # type: ignore[attr-defined]
        return self._samples(self.replay.sample(batch_size, n_step=self.n_steps, rng=rng), env)

    def size(self) -> int:
        """The steps stored for each env."""
        return len(self.replay) // int(self.n_envs)

    def reset(self) -> None:
        """Forget all steps."""
        super().reset()
        self.replay = self._empty(self.replay.compress)

    def _get_samples(self, batch_inds: Array, env: Any = None) -> Any:
        slots = batch_inds * self.n_envs + np.random.randint(self.n_envs, size=len(batch_inds))  # noqa: NPY002
        return self._samples(self.replay.get(self.replay._ring.ids_of(slots), n_step=self.n_steps), env)

    def _empty(self, compress: bool) -> ours.ReplayBuffer:
        actions = self.action_space
        if isinstance(actions, spaces.Box):
            actions = spaces.Box(-1, 1, actions.shape, np.float32)
        capacity = self.buffer_size * self.n_envs
        seed = np.random.randint(2**31 - 1)  # noqa: NPY002 (their `seed=` sets the global state)
        return ours.ReplayBuffer(
            capacity, self.observation_space, actions, num_envs=self.n_envs, seed=seed, compress=compress
        )

    def _by_env(self, value: Any, space: Any) -> Any:
        """A value with a row for each env.

        Stable-Baselines3 gives a discrete one with or without an axis of its own.
        """
        if isinstance(space, spaces.Dict):
            return {key: self._by_env(value[key], part) for key, part in space.items()}
        return np.reshape(value, (self.n_envs, *space.shape))

    def _samples(self, batch: Batch, env: Any) -> Any:
        fields = {
            "observations": self._normalize_obs(_shaped(batch["obs"], self.obs_shape), env),
            "actions": _shaped(batch["action"], (self.action_dim,)),
            "next_observations": self._normalize_obs(_shaped(batch["next_obs"], self.obs_shape), env),
            "dones": batch["terminated"][:, None].astype(np.float32),
            **self._returns(batch, env),
        }
        is_dict = isinstance(self.observation_space, spaces.Dict)
        samples = type_aliases.DictReplayBufferSamples if is_dict else type_aliases.ReplayBufferSamples
        return samples(**to_torch(fields, self.device))

    def _returns(self, batch: Batch, env: Any) -> dict[str, Array]:
        """The n-step rewards and discounts of a batch.

        As in Stable-Baselines3, each reward is normalised and clipped before the sum, and a termination leaves the
        discount as it is.
        """
        if self.gamma is None or self.n_steps == 1:
            return {"rewards": self._normalize_reward(batch["reward"][:, None], env)}
        ahead = self.replay.get(batch["id"], keys=[], offsets={"reward": range(self.n_steps)})
        is_real = ahead["valid"]["reward"]
        rewards = (self._normalize_reward(ahead["reward"], env) * is_real) @ self.gamma ** np.arange(self.n_steps)
        discounts = self.gamma ** is_real.sum(1)
        return {"rewards": rewards[:, None].astype(np.float32), "discounts": discounts[:, None].astype(np.float32)}


def _shaped(values: Any, shape: Any) -> Any:
    if isinstance(shape, dict):
        return {key: _shaped(values[key], own) for key, own in shape.items()}
    return values.reshape(len(values), *shape)
