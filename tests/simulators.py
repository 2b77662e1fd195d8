"""Stand-ins for the simulators that need a GPU. Each steps, resets and reports as its source says.

Env i observes 10i, 10i + 1 and so on, and is truncated after 2 + i steps. Values are tensors that are reused.
"""

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space


class Counters:
    """The physics of all stand-ins."""

    def set_up(self, num_envs, device="cpu"):
        self.num_envs, self.device = num_envs, device
        self.single_observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
        self.single_action_space = gymnasium.spaces.Box(-1, 1, (2,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.counts, self.envs = torch.zeros(num_envs, dtype=int, device=device), torch.arange(num_envs, device=device)
        self.rewards = torch.ones(num_envs, device=device)
        self.terminated, self.truncated = torch.zeros((2, num_envs), dtype=bool, device=device)

    def observe(self):
        return (10.0 * self.envs + self.counts)[:, None]

    def move(self):
        self.counts += 1
        self.truncated[:] = self.counts >= 2 + self.envs


class Bare(Counters, gymnasium.Env):
    """A batch that declares nothing, and counts no steps where a recorder could see it."""

    def __init__(self, num_envs=2, resets_itself=True, key="final_obs"):
        self.set_up(num_envs)
        self.resets_itself, self.key = resets_itself, key

    def reset(self, *, seed=None, options=None):
        self.counts[(options or {}).get("env_idx", slice(None))] = 0
        return self.observe(), {}

    def step(self, action):
        self.move()
        info = {self.key: self.observe()} if self.key and self.resets_itself and self.truncated.any() else {}
        if self.resets_itself:
            self.counts[self.truncated] = 0
        return self.observe(), self.rewards, self.terminated, self.truncated, info


class IsaacLab(Counters, gymnasium.Env):
    """As `ManagerBasedRLEnv` of Isaac Lab 3.0. Its one dict of extras keeps a `final_obs` until the next end."""

    metadata = {"render_modes": [], "autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, num_envs=2, compute_final_obs=True, device="cpu"):
        self.set_up(num_envs, device)
        self.single_observation_space = gymnasium.spaces.Dict(policy=self.single_observation_space)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.compute_final_obs, self.extras, self.noise = compute_final_obs, {}, 0
        self.episode_length_buf = self.counts

    def observe(self):
        return {"policy": super().observe() + self.noise}

    def reset(self, env_ids=slice(None), *, seed=None, options=None):
        self.counts[env_ids] = 0
        self.extras["log"] = {"mean": torch.tensor(0.0, device=self.device)}
        return self.observe(), self.extras

    def step(self, action):
        self.move()
        self.extras["log"]["mean"] = self.counts.float().mean()
        self.extras["count"] = self.counts.clone()
        if self.truncated.any() and self.compute_final_obs:
            self.extras["final_obs"] = self.observe()
        self.counts[self.truncated] = 0
        return self.observe(), self.rewards, self.terminated, self.truncated, self.extras


class Mjlab(Counters):
    """As `ManagerBasedRlEnv` of mjlab 1.6: no `gymnasium.Env`, with spaces of its own, and it ignores `options`."""

    metadata = {"render_modes": [None]}  # noqa: RUF012

    def __init__(self, num_envs=2, auto_reset=True):
        self.set_up(num_envs)
        self.single_observation_space = self.single_action_space = self.observation_space = self.action_space = object()
        self.auto_reset, self.episode_length_buf, self.unwrapped, self.is_closed = auto_reset, self.counts, self, False

    def reset(self, *, seed=None, env_ids=None, options=None):
        self.counts[slice(None) if env_ids is None else env_ids] = 0
        return {"actor": self.observe()}, {"log": {}}

    def step(self, action):
        self.move()
        if self.auto_reset:
            self.counts[self.truncated] = 0
        return {"actor": self.observe()}, self.rewards, self.terminated, self.truncated, {"log": {}}

    def close(self):
        self.is_closed = True


class ManiSkill(Counters, gymnasium.Env):
    """As `BaseEnv` of ManiSkill 3.0. It never resets itself, and a batch of one takes actions with no env axis."""

    def __init__(self, num_envs=2, device="cpu"):
        self.set_up(num_envs, device)
        self.elapsed_steps = self.counts
        if num_envs == 1:
            self.action_space = self.single_action_space

    def reset(self, seed=None, options=None):
        self.counts[(options or {}).get("env_idx", slice(None))] = 0
        return self.observe(), {"elapsed_steps": self.counts}

    def step(self, action):
        self.move()
        return self.observe(), self.rewards, self.terminated, self.truncated, {"elapsed_steps": self.counts}


class ManiSkillVector(VectorEnv):
    """As `ManiSkillVectorEnv`, which resets the envs within the step."""

    def __init__(self, num_envs=2, device="cpu"):
        self.base_env, self.num_envs = ManiSkill(num_envs, device), num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        for name in ("single_observation_space", "single_action_space", "observation_space", "action_space"):
            setattr(self, name, getattr(self.base_env, name))

    @property
    def unwrapped(self):
        return self.base_env

    def reset(self, *, seed=None, options=None):
        return self.base_env.reset(seed=seed, options=options)

    def step(self, actions):
        obs, rewards, terminated, truncated, info = self.base_env.step(actions)
        if truncated.any():
            finals = {"final_observation": obs.clone(), "final_info": {"elapsed_steps": info["elapsed_steps"].clone()}}
            obs, info = self.reset(options={"env_idx": self.base_env.envs[truncated]})
            info |= finals | dict.fromkeys(["_final_observation", "_final_info", "_elapsed_steps"], truncated)
        return obs, rewards, terminated, truncated, info


class OnTheCpu(gymnasium.Wrapper):
    """As ManiSkill's `CPUGymWrapper`, which makes a batch of one a plain env."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space

    def reset(self, *, seed=None, options=None):
        return self.env.reset()[0][0].numpy(), {}

    def step(self, action):
        obs, rewards, terminated, truncated, _ = self.env.step(action)
        return obs[0].numpy(), rewards.item(), terminated.item(), truncated.item(), {}
