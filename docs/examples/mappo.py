"""MAPPO on mpe2's simple_spread, where three agents must cover three landmarks. Run it as `python mappo.py [SEED]`.

The agents share one actor, which sees only their own observations. The critic sees the env's whole state.
"""

import sys

import numpy as np
import torch
from mpe2 import simple_spread_v4
from torch import nn

import lookback
from lookback.interop.torch import to_torch

ROLLOUT = 1000


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


@torch.no_grad()
def play(env, actor, steps):
    """The mean return of an agent, over the episodes that ended."""
    for _ in range(steps):
        if not env.agents:
            env.reset()
        logps = actor(to_torch(env.window(1)["agents"][0])).log_softmax(1)
        actions = torch.multinomial(logps.exp(), 1)
        env.step(
            dict(zip(env.possible_agents, actions[:, 0].tolist(), strict=True)), logp=logps.gather(1, actions)[:, 0]
        )
    return env.stats()["return"].mean()


def train(seed=0, steps=60_000, trial=5000):
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    actor, critic = network(18, 5), network(54, 3)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=1e-3)
    env = lookback.record(simple_spread_v4.parallel_env(), joint=True, state=True)
    env.reset(seed=seed)

    def values(obs):
        return 10 * critic(obs["state"])  # One for each agent.

    for step in range(ROLLOUT, steps + 1, ROLLOUT):
        print(f"step {step}: mean return {play(env, actor, ROLLOUT):.1f}")
        episodes = env.drain(packed=True)
        lookback.add_advantages(episodes, lambda obs: values(to_torch(obs)), gamma=0.9, lam=0.8)
        batch = to_torch(lookback.transitions(episodes))  # Each key has the axes (steps, agents, ...).
        for part in lookback.minibatches(batch, 250, epochs=8, rng=rng):
            policy, acted = torch.distributions.Categorical(logits=actor(part["obs"]["agents"])), part["acted"]
            advantage = (part["advantage"] - part["advantage"][acted].mean()) / part["advantage"][acted].std()
            ratio = (policy.log_prob(part["action"]) - part["logp"]).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) + 0.01 * policy.entropy()
            error = values(part["obs"]) - part["value_target"]
            optimizer.zero_grad()
            (0.1 * error.square() - gain)[acted].mean().backward()
            optimizer.step()

    scores = []
    for team in (actor, lambda obs: torch.zeros(3, 5)):
        env.reset(seed=1000 + seed)
        scores.append(play(env, team, trial))
    print(f"mean return: {scores[0]:.1f}; a random team's: {scores[1]:.1f}")
    return scores


if __name__ == "__main__":
    train(*map(int, sys.argv[1:2]))
