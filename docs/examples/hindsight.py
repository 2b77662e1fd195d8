"""DQN with hindsight, on flipping bits. Run it as `python hindsight.py [SEED [RATIO]]`.

The agent must turn one row of 15 bits into another, and is paid nothing until it has. Chance almost never gets there,
so with a ratio of 0 there is nothing to learn from.
"""

import copy
import sys

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import lookback
from lookback.interop.torch import to_torch

ENVS = 16


def is_reached(achieved, goal):
    return (achieved == goal).all(-1)


def reward_for(achieved, goal):
    return is_reached(achieved, goal) - 1.0


class Bits(gym.Env):
    def __init__(self, bits):
        row = gym.spaces.MultiBinary(bits)
        self.observation_space = gym.spaces.Dict(achieved_goal=row, desired_goal=row)
        self.action_space = gym.spaces.Discrete(bits)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.action_space.n), dtype=np.int8)
        return {"achieved_goal": self.bits, "desired_goal": self.goal}, {}

    def step(self, action):
        self.bits[action] ^= 1
        obs = {"achieved_goal": self.bits, "desired_goal": self.goal}
        return obs, reward_for(self.bits, self.goal), is_reached(self.bits, self.goal), False, {}


def make(bits, envs, **settings):
    return lookback.record(
        gym.vector.SyncVectorEnv([lambda: gym.wrappers.TimeLimit(Bits(bits), bits)] * envs), **settings
    )


def values(q, obs):
    return q(torch.cat([obs["achieved_goal"], obs["desired_goal"]], 1) * 2.0 - 1)


@torch.no_grad()
def evaluate(q, bits, seed):
    """The share of 200 tasks that the greedy policy solves."""
    env = make(bits, 200)
    obs, _ = env.reset(seed=seed)
    for _ in range(bits):
        obs, *_ = env.step(values(q, to_torch(obs)).argmax(1).numpy())
    episodes = env.drain(running=False)
    firsts = {episode.custom_data["env_index"]: episode for episode in reversed(episodes)}
    return np.mean([episode.is_terminated for episode in firsts.values()])


def train(seed=0, ratio=0.8, bits=15, steps=200_000, target=0.95):
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    q = nn.Sequential(nn.Linear(2 * bits, 256), nn.ReLU(), nn.Linear(256, bits))
    frozen, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), lr=2e-3)
    hindsight = lookback.Hindsight(reward_for, terminated=is_reached, ratio=ratio)
    replay = lookback.ReplayBuffer(100_000, seed=seed)
    env = make(bits, ENVS, into=replay)
    obs, _ = env.reset(seed=seed)

    for step in range(ENVS, steps + 1, ENVS):
        with torch.no_grad():
            greedy = values(q, to_torch(obs)).argmax(1).numpy()
        obs, *_ = env.step(np.where(rng.random(ENVS) < 0.2, rng.integers(bits, size=ENVS), greedy))

        batch = to_torch(replay.sample(256, gamma=0.9, hindsight=hindsight))
        with torch.no_grad():
            goal = batch["reward"] + batch["discount"] * values(frozen, batch["next_obs"]).max(1).values.clamp(max=0)
        optimizer.zero_grad()
        (values(q, batch["obs"]).gather(1, batch["action"][:, None])[:, 0] - goal).square().mean().backward()
        optimizer.step()

        if step % 800 == 0:
            frozen.load_state_dict(q.state_dict())
        if step % 4000 == 0:
            solved = evaluate(q, bits, 1000 + seed + step)
            print(f"step {step}: solves {solved:.0%}")
            if solved >= target:
                break
    return solved


if __name__ == "__main__":
    train(*map(int, sys.argv[1:2]), *map(float, sys.argv[2:3]))
