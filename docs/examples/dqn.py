"""Double DQN with n-step returns and priorities, on CartPole. Run it as `python dqn.py [SEED]`.

Stop it or kill it at any time. The same command goes on from its last checkpoint, just as if it had never stopped. On
SIGTERM, which a scheduler sends before it preempts a job, it saves first and so loses no step.
"""

import copy
import os
import signal
import sys

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import lookback
from lookback.interop.torch import to_torch

ENVS = 4


@torch.no_grad()
def evaluate(q, seed):
    """The mean return of the greedy policy over 100 episodes, one in each env."""
    env = lookback.record(gym.make_vec("CartPole-v1", 100))
    obs, _ = env.reset(seed=seed)
    for _ in range(500):
        obs, *_ = env.step(q(to_torch(obs)).argmax(1).numpy())
    stats = env.stats()
    return stats["return"][np.unique(stats["env_index"], return_index=True)[1]].mean()


def train(seed=0, steps=200_000, target=475, path=None):
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    q = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))
    frozen, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), lr=1e-3)
    run = lookback.load(path) if path is not None and os.path.exists(path) else None
    replay = lookback.ReplayBuffer(50_000, alpha=0.6, seed=seed) if run is None else run["replay"]
    env = lookback.record(gym.make_vec("CartPole-v1", ENVS), into=replay, keep_history=True)
    parts = {"q": q, "frozen": frozen, "optimizer": optimizer}
    if run is not None:
        env.set_recording(run["env"])
        for name, part in parts.items():
            part.load_state_dict(to_torch(run[name]))
        rng, obs, step, score = run["rng"], run["obs"], run["step"], run["score"]
    else:
        obs, step, score = env.reset(seed=seed)[0], 0, 0

    def save(background):
        run = {"env": env.get_recording(), "replay": replay, "rng": rng, "obs": obs, "step": step, "score": score}
        lookback.save(path, run | {name: part.state_dict() for name, part in parts.items()}, background=background)

    # The handler only notes the signal. The loop saves between two updates, when networks and data agree.
    signals = []
    previous = signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))
    while step < steps and score < target and not signals:
        step += ENVS
        with torch.no_grad():
            greedy = q(to_torch(obs)).argmax(1).numpy()
        explores = rng.random(ENVS) < max(0.05, 1 - step / 10_000)
        obs, *_ = env.step(np.where(explores, rng.integers(2, size=ENVS), greedy))
        if step < 1000:
            continue

        batch = to_torch(replay.sample(128, n_step=3, gamma=0.99, beta=0.5))
        with torch.no_grad():
            best = q(batch["next_obs"]).argmax(1, keepdim=True)
            goal = batch["reward"] + batch["discount"] * frozen(batch["next_obs"]).gather(1, best)[:, 0]
        value = q(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
        optimizer.zero_grad()
        (batch["weight"] * nn.functional.smooth_l1_loss(value, goal, reduction="none")).mean().backward()
        optimizer.step()
        replay.update_priorities(batch["id"], (value - goal).abs() + 1e-3)

        if step % 400 == 0:
            frozen.load_state_dict(q.state_dict())
        if step % 2000 == 0:
            score = evaluate(q, seed + step)
            if path is not None:
                save(background=True)
            print(f"step {step}: mean return of 100 greedy episodes {score:.1f}", flush=True)
    if path is not None:
        save(background=False)  # This also waits for the saves before it.
    signal.signal(signal.SIGTERM, previous)
    if signals:
        sys.exit(128 + signal.SIGTERM)
    return score


if __name__ == "__main__":
    seed = int(sys.argv[1]) if sys.argv[1:] else 0
    train(seed, path=f"dqn-{seed}.npz")
