"""PPO with a GRU, on CartPole with its velocities hidden. Run it as `python recurrent_ppo.py [SEED]`."""

import sys
from collections import deque

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import lookback
from lookback.interop.torch import to_torch

ENVS, ROLLOUT, WIDTH = 64, 16, 64


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = nn.GRUCell(2, WIDTH)
        self.actor, self.critic = (nn.Sequential(nn.Linear(WIDTH, 64), nn.Tanh(), nn.Linear(64, n)) for n in (2, 1))

    def remember(self, obs, state):
        return self.memory(obs * torch.tensor([1.0, 20.0]), state)

    def heads(self, state):
        return torch.distributions.Categorical(logits=self.actor(state)), 10 * self.critic(state)[..., 0]


def remembered(agent, batch):
    """The memory at each step of a [T, N] batch. It starts from the stored one, and is wiped where episodes start."""
    state, states = batch["state"][0], []
    for obs, first in zip(batch["obs"], batch["first"], strict=True):
        state = agent.remember(obs, state * ~first[:, None])
        states.append(state)
    return torch.stack(states)


def train(seed=0, steps=1_500_000, target=475):
    torch.manual_seed(seed)
    agent = Agent()
    optimizer = torch.optim.Adam(agent.parameters(), lr=1e-3)
    env, positions = gym.make_vec("CartPole-v1", ENVS), gym.spaces.Box(-np.inf, np.inf, (2,))
    env = gym.wrappers.vector.TransformObservation(
        env, lambda obs: obs[:, ::2].copy(), gym.vector.utils.batch_space(positions, ENVS), positions
    )
    env = lookback.record(env)
    obs, _ = env.reset(seed=seed)
    state, returns = torch.zeros(ENVS, WIDTH), deque(maxlen=100)

    for step in range(ENVS * ROLLOUT, steps + 1, ENVS * ROLLOUT):
        with torch.no_grad():
            for _ in range(ROLLOUT):
                before = state * to_torch(env.t > 0)[:, None]  # A new episode starts with an empty memory.
                state = agent.remember(to_torch(obs), before)
                policy, value = agent.heads(state)
                action = policy.sample()
                obs, *_ = env.step(action.numpy(), state=before, value=value, logp=policy.log_prob(action))
            episodes = env.drain()
            # The value of each last observation takes two steps of the memory from the last stored state.
            last = to_torch(lookback.transitions([episode[-1:] for episode in episodes]))
            last_values = agent.heads(agent.remember(last["next_obs"], agent.remember(last["obs"], last["state"])))[1]
        lookback.add_advantages(episodes, "value", last_values=last_values, gamma=0.98, lam=0.9)

        data = to_torch(lookback.unroll(episodes))  # A column for each env, with its autoresets left out.
        real = data["advantage"][data["valid"]]
        data["advantage"] = (data["advantage"] - real.mean()) / (real.std() + 1e-8)
        for _ in range(6):
            for envs in torch.randperm(ENVS).chunk(2):
                batch = {key: values[:, envs] for key, values in data.items()}
                policy, value = agent.heads(remembered(agent, batch))
                ratio = (policy.log_prob(batch["action"]) - batch["logp"]).exp()
                gain = torch.min(ratio * batch["advantage"], ratio.clamp(0.8, 1.2) * batch["advantage"])
                loss = 0.01 * (value - batch["value_target"]).square() - gain
                optimizer.zero_grad()
                loss[batch["valid"]].mean().backward()
                nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
                optimizer.step()

        returns.extend(env.stats()["return"])
        print(f"step {step}: mean return of the last {len(returns)} episodes {np.mean(returns):.1f}")
        if np.mean(returns) >= target:
            break
    return np.mean(returns)


if __name__ == "__main__":
    train(*map(int, sys.argv[1:2]))
