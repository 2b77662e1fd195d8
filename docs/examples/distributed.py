"""Workers record CartPole into a ShardedReplay while a learner trains on it. Run it as `python distributed.py`."""

import gymnasium as gym
import numpy as np
import ray

import lookback
from lookback.interop.ray import ShardedReplay


def features(obs):
    return np.column_stack([np.ones(len(obs)), obs, np.abs(obs)])


@ray.remote
class Worker:
    def __init__(self, replay, seed):
        self.replay, self.rng = replay, np.random.default_rng(seed)
        self.env = lookback.record(gym.make_vec("CartPole-v1", 8), infos=False)
        self.obs, _ = self.env.reset(seed=seed)

    def collect(self, weights):
        for _ in range(64):
            greedy = (features(self.obs) @ weights).argmax(1)
            self.obs, *_ = self.env.step(np.where(self.rng.random(8) < 0.2, self.rng.integers(2, size=8), greedy))
        self.replay.add(self.env.drain())  # The chunks of an episode meet again in one shard.
        return self.env.stats()["return"]


def learn(replay, weights):
    """One step of linear Q-learning, in place."""
    batch = replay.sample(256, n_step=3, gamma=0.95)
    inputs, chosen = features(batch["obs"]), np.eye(2)[batch["action"]]
    goal = batch["reward"] + batch["discount"] * (features(batch["next_obs"]) @ weights).max(1)
    error = goal - (inputs @ weights * chosen).sum(1)
    weights += 0.5 * inputs.T @ (chosen * (batch["weight"] * error)[:, None]) / len(error)
    replay.update_priorities(batch["id"], np.abs(error))
    return np.square(error).mean()


def train(rounds=30):
    replay, weights, losses = ShardedReplay(100_000, shards=2, alpha=0.6, seed=0), np.zeros((9, 2)), []
    workers = [Worker.remote(replay, seed) for seed in range(2)]
    for round_ in range(rounds):
        collecting = [worker.collect.remote(weights) for worker in workers]
        losses += [learn(replay, weights) for _ in range(20 if round_ else 0)]
        returns = np.concatenate(ray.get(collecting))
        print(f"round {round_}: {len(replay)} steps stored, mean return {returns.sum() / max(len(returns), 1):.1f}")
    return replay, losses


if __name__ == "__main__":
    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1")  # On a cluster: ray.init(address="auto")
    train()
