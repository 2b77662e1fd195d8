"""Imitation with action chunks, from a dataset on disk, on CartPole. Run it as `python imitation.py [SEED]`."""

import sys
import tempfile

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import lookback
from lookback.interop.torch import to_torch

CHUNK = 4  # The policy plans this many actions,
PLAYED = 2  # and plays this many before it looks again.


def make_env():
    """CartPole with a second leaf in its observations, which the policy has no use for."""
    env = gym.make("CartPole-v1")
    space = gym.spaces.Dict(state=env.observation_space, battery=gym.spaces.Box(0, 1))
    return gym.wrappers.TransformObservation(env, lambda obs: {"state": obs, "battery": np.ones(1, "f")}, space)


def expert(state):
    return (state @ [0.3, 1.0, 12.0, 2.0] > 0).astype(int)


def demonstrate(folder, seed):
    """Now and then the cart gets another push than the expert chose, so that the data shows how to recover."""
    rng = np.random.default_rng(seed)
    slippery = gym.wrappers.TransformAction(make_env(), lambda a: a ^ (rng.random() < 0.1), None)
    with lookback.Dataset(folder, "a") as dataset, lookback.record(slippery, into=dataset) as env:
        for take in range(31):
            is_distracted = take == 3  # In this take, the operator pushes the wrong way.
            obs, _ = env.reset(seed=seed + take)
            done = False
            while not done:
                obs, _, terminated, truncated, _ = env.step(expert(obs["state"]) ^ is_distracted)
                done = terminated or truncated
            env.label(take=take, success=not terminated)
            if is_distracted:
                env.discard()


def mean_return(plan, seed):
    """Over 20 episodes, one in each env. `plan` gives some actions for each."""
    env = lookback.record(gym.vector.SyncVectorEnv([make_env] * 20), lookback=1)
    env.reset(seed=seed)
    actions = []
    for _ in range(500):
        actions = actions or list(plan(env.window(2, pad="repeat")["state"]).T)
        env.step(actions.pop(0))
    stats = env.stats()
    return stats["return"][np.unique(stats["env_index"], return_index=True)[1]].mean()


def train(seed=0, updates=1500):
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Flatten(), nn.Linear(8, 128), nn.ReLU(), nn.Linear(128, CHUNK))
    optimizer = torch.optim.Adam(network.parameters(), lr=3e-3)
    with tempfile.TemporaryDirectory() as folder:
        demonstrate(folder, seed)
        dataset = lookback.Dataset(folder)
        good = dataset[dataset.labels["success"]]
        print(f"{len(good)} of {len(dataset)} takes succeeded, and {len(dataset.removed)} was discarded")
        mean, std = (to_torch(good.statistics("obs.state")[name]).float() for name in ("mean", "std"))
        offsets = {"obs.state": [-1, 0], "action": range(CHUNK)}
        rows = good.rows(keys=["obs.state", "action"], offsets=offsets, pad="repeat")
        sampler = torch.utils.data.RandomSampler(rows, num_samples=128 * updates)
        for batch in torch.utils.data.DataLoader(rows, 128, sampler=sampler, num_workers=2):
            logits, valid = network((batch["obs"]["state"] - mean) / std), batch["valid"]["action"]
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(logits[valid], batch["action"][valid].float()).backward()
            optimizer.step()

    learned = mean_return(lambda obs: (network((to_torch(obs) - mean) / std)[:, :PLAYED] > 0).long().numpy(), seed + 99)
    scripted = mean_return(lambda obs: expert(obs[:, -1:]), seed + 99)
    print(f"mean return: {learned:.1f}; the expert's: {scripted:.1f}")
    return learned, scripted


if __name__ == "__main__":
    train(*map(int, sys.argv[1:2]))
