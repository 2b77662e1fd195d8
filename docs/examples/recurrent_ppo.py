"""PPO with a GRU, on CartPole with its velocities hidden. Run it as `python recurrent_ppo.py [SEED]`."""

import sys
from collections import deque

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import lookback
from lookback.interop.torch import to_torch

ENVS, ROLLOUT, BURN_IN, LENGTH, WIDTH = 32, 64, 4, 8, 64


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = nn.GRUCell(2, WIDTH)
        self.actor, self.critic = (nn.Sequential(nn.Linear(WIDTH, 64), nn.Tanh(), nn.Linear(64, n)) for n in (2, 1))

    def remember(self, obs, state):
        return self.memory(obs * torch.tensor([1.0, 20.0]), state)

    def heads(self, state):
        return torch.distributions.Categorical(logits=self.actor(state)), 10 * self.critic(state)[..., 0]


def unroll(agent, batch):
    """The states at the steps after the burn-in, from the state that was stored at each row's first real step."""
    first = batch["valid"].int().argmax(1)
    state, states = batch["state"][torch.arange(len(first)), first], []
    for t in range(BURN_IN + LENGTH):
        with torch.set_grad_enabled(t >= BURN_IN):
            state = torch.where(batch["valid"][:, t, None], agent.remember(batch["obs"][:, t], state), state)
        states.append(state)
    return torch.stack(states, 1)


def train(seed=0, steps=1_500_000, target=475):
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    agent = Agent()
    optimizer = torch.optim.Adam(agent.parameters(), lr=1e-3)
    env, positions = gym.make_vec("CartPole-v1", ENVS), gym.spaces.Box(-np.inf, np.inf, (2,))
    env = gym.wrappers.vector.TransformObservation(
        env, lambda obs: obs[:, ::2].copy(), gym.vector.utils.batch_space(positions, ENVS), positions
    )
    env = lookback.record(env, lookback=BURN_IN)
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
            episodes = env.drain(packed=True)
            # The value of each last observation takes two steps of the memory from the last stored state.
            last = to_torch(episodes.get(episodes.lengths.cumsum() - 1))
            last_values = agent.heads(agent.remember(last["next_obs"], agent.remember(last["obs"], last["state"])))[1]
        lookback.add_advantages(episodes, "value", last_values=last_values, gamma=0.98, lam=0.9)

        data = to_torch(lookback.sequences(episodes, LENGTH, burn_in=BURN_IN))
        real = data["advantage"][data["mask"]]
        data["advantage"] = (data["advantage"] - real.mean()) / (real.std() + 1e-8)
        for batch in lookback.minibatches(data, 80, epochs=6, rng=rng):
            policy, value = agent.heads(unroll(agent, batch))
            ratio = (policy.log_prob(batch["action"]) - batch["logp"]).exp()
            gain = torch.min(ratio * batch["advantage"], ratio.clamp(0.8, 1.2) * batch["advantage"])
            loss = 0.01 * (value - batch["value_target"]).square() - gain
            optimizer.zero_grad()
            loss[batch["mask"]].mean().backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()

        returns.extend(env.stats()["return"])
        print(f"step {step}: mean return of the last {len(returns)} episodes {np.mean(returns):.1f}")
        if np.mean(returns) >= target:
            break
    return np.mean(returns)


if __name__ == "__main__":
    train(*map(int, sys.argv[1:2]))
