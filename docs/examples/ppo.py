"""PPO on CartPole. Run it as `python ppo.py [SEED]`."""

import sys
from collections import deque

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import lookback
from lookback.interop.torch import to_torch


def network(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


def train(seed=0, steps=300_000, target=475):
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    actor, critic = network(2), network(1)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=1e-3)
    env = lookback.record(gym.make_vec("CartPole-v1", 16))
    obs, _ = env.reset(seed=seed)
    returns = deque(maxlen=100)

    for step in range(16 * 64, steps + 1, 16 * 64):
        with torch.no_grad():
            for _ in range(64):
                policy = torch.distributions.Categorical(logits=actor(to_torch(obs)))
                action = policy.sample()
                obs, *_ = env.step(action.numpy(), logp=policy.log_prob(action))
            episodes = env.drain(packed=True)  # No autoreset is a step, and each ends on its true last observation.
            lookback.add_advantages(episodes, lambda obs: critic(to_torch(obs)), gamma=0.98, lam=0.8)

        batch = to_torch(lookback.transitions(episodes, keys=["obs", "action", "logp", "advantage", "value_target"]))
        batch["advantage"] = (batch["advantage"] - batch["advantage"].mean()) / (batch["advantage"].std() + 1e-8)
        for part in lookback.minibatches(batch, 256, epochs=10, rng=rng):
            policy = torch.distributions.Categorical(logits=actor(part["obs"]))
            ratio = (policy.log_prob(part["action"]) - part["logp"]).exp()
            gain = torch.min(ratio * part["advantage"], ratio.clamp(0.8, 1.2) * part["advantage"])
            error = critic(part["obs"])[:, 0] - part["value_target"]
            optimizer.zero_grad()
            (0.5 * error.square().mean() - gain.mean()).backward()
            optimizer.step()

        returns.extend(env.stats()["return"])
        print(f"step {step}: mean return of the last {len(returns)} episodes {np.mean(returns):.1f}")
        if np.mean(returns) >= target:
            break
    return np.mean(returns)


if __name__ == "__main__":
    train(*map(int, sys.argv[1:2]))
