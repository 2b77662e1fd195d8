"""Soft actor-critic on several Pendulums. Run it as `python sac.py [SEED]`."""

import copy
import sys
from collections import deque

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import lookback
from lookback.interop.torch import to_torch

ENVS = 4


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, outputs))


def act(actor, obs):
    """A torque from -2 to 2, and the log of its density before scaling."""
    mean, log_std = actor(obs).chunk(2, 1)
    normal = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp())
    raw = normal.rsample()
    return 2 * raw.tanh(), (normal.log_prob(raw) - (1 - raw.tanh().square() + 1e-6).log()).sum(1)


def values(critics, obs, action):
    return torch.cat([critic(torch.cat([obs, action], 1)) for critic in critics], 1)


def train(seed=0, steps=60_000, target=-200, episodes=40):
    torch.manual_seed(seed)
    actor, critics = network(3, 2), nn.ModuleList([network(4, 1), network(4, 1)])
    slow, log_alpha = copy.deepcopy(critics), torch.zeros((), requires_grad=True)
    actor_optimizer = torch.optim.Adam([*actor.parameters(), log_alpha], lr=1e-3)
    critic_optimizer = torch.optim.Adam(critics.parameters(), lr=1e-3)
    replay = lookback.ReplayBuffer(100_000, seed=seed)
    env = lookback.record(gym.make_vec("Pendulum-v1", ENVS), into=replay)
    obs, _ = env.reset(seed=seed)
    returns = deque(maxlen=episodes)

    for step in range(ENVS, steps + 1, ENVS):
        with torch.no_grad():
            obs, *_ = env.step(act(actor, to_torch(obs))[0].numpy())
        if step < 1000:
            continue

        # Every episode ends at a time limit, and `discount` bootstraps across that from the true last observation.
        batch, alpha = to_torch(replay.sample(256, gamma=0.98)), log_alpha.exp().detach()
        with torch.no_grad():
            action, logp = act(actor, batch["next_obs"])
            ahead = values(slow, batch["next_obs"], action).amin(1) - alpha * logp
            goal = batch["reward"] + batch["discount"] * ahead
        critic_optimizer.zero_grad()
        (values(critics, batch["obs"], batch["action"]) - goal[:, None]).square().mean().backward()
        critic_optimizer.step()

        action, logp = act(actor, batch["obs"])
        loss = alpha * logp - values(critics, batch["obs"], action).amin(1) - log_alpha * (logp.detach() - 1)
        actor_optimizer.zero_grad()
        loss.mean().backward()
        actor_optimizer.step()
        for old, new in zip(slow.parameters(), critics.parameters(), strict=True):
            old.data.lerp_(new.data, 0.01)

        if len(ended := env.stats()["return"]):
            returns.extend(ended)
            print(f"step {step}: mean return of the last {len(returns)} episodes {np.mean(returns):.1f}")
            if np.mean(returns) >= target:
                break
    return np.mean(returns)


if __name__ == "__main__":
    train(*map(int, sys.argv[1:2]))
