"""IMPALA on CartPole: actor processes, and a learner with V-trace. Run it as `python impala.py [SEED [STEPS]]`."""

import multiprocessing
import sys
from collections import deque

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import lookback
from lookback.interop.torch import to_torch

ACTORS, ENVS, ROLLOUT, GAMMA = 2, 16, 20, 0.99


def network(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


def act(seed, shared, rollouts):
    """Play with a copy of the policy that is a few updates old, and send each rollout to the learner."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    actor, env = network(2).requires_grad_(False), lookback.record(gym.make_vec("CartPole-v1", ENVS))
    obs, _ = env.reset(seed=seed)
    while True:
        actor.load_state_dict(shared.state_dict())
        for _ in range(ROLLOUT):
            policy = torch.distributions.Categorical(logits=actor(to_torch(obs)))
            action = policy.sample()
            obs, *_ = env.step(action.numpy(), logp=policy.log_prob(action))
        rollouts.put((env.drain(packed=True), env.stats()["return"]), timeout=60)


def vtrace(batch, logp, values, next_values):
    """The value targets and the advantages of a [T, N] batch, corrected for the older policy that acted."""
    weights = (logp - batch["logp"]).exp().clamp(max=1) * batch["valid"]
    errors = batch["reward"] + GAMMA * ~batch["terminated"] * next_values - values
    advantages, ahead = torch.zeros_like(values), 0
    for t in reversed(range(len(values))):
        advantages[t] = weights[t] * (errors[t] + GAMMA * ahead)
        ahead = advantages[t] * ~batch["first"][t]  # Nothing flows back into an earlier episode.
    return values + advantages, advantages


def train(seed=0, steps=2_000_000, target=475):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    actor, critic = network(2).share_memory(), network(1)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=1e-3)
    context = multiprocessing.get_context("spawn")
    rollouts = context.Queue(ACTORS)
    actors = [
        context.Process(target=act, args=(seed * ACTORS + number, actor, rollouts), daemon=True)
        for number in range(ACTORS)
    ]
    for process in actors:
        process.start()

    step, returns = 0, deque([0.0], maxlen=100)
    while step < steps and np.mean(returns) < target:
        episodes, ended = rollouts.get(timeout=60)
        batch = to_torch(lookback.unroll(episodes))
        policy = torch.distributions.Categorical(logits=actor(batch["obs"]))
        logp, values = policy.log_prob(batch["action"]), 10 * critic(batch["obs"])[..., 0]
        with torch.no_grad():
            targets, advantages = vtrace(batch, logp, values, 10 * critic(batch["next_obs"])[..., 0])
        loss = 0.05 * (values - targets).square() - advantages * logp - 0.01 * policy.entropy()
        optimizer.zero_grad()
        loss[batch["valid"]].mean().backward()
        nn.utils.clip_grad_norm_([*actor.parameters(), *critic.parameters()], 1)
        optimizer.step()

        step += episodes.num_steps
        returns.extend(ended)
        print(f"step {step}: mean return of the last {len(returns)} episodes {np.mean(returns):.1f}")
    for process in actors:
        process.terminate()
    return np.mean(returns)


if __name__ == "__main__":
    train(*map(int, sys.argv[1:3]))
