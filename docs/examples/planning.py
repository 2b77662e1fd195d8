"""Balance CartPole with no learning, by trying moves on forks. Run it as `python planning.py [SEED]`."""

import sys

import gymnasium as gym
import numpy as np

import lookback


def cost(env, plan):
    """How far from upright, centred and still the cart ends up after these moves."""
    branch = lookback.fork(env)
    for action in plan:
        obs, _, terminated, truncated, _ = branch.step(action)
        if terminated or truncated:
            break
    return abs(np.dot(obs, [0.05, 0.15, 2.0, 0.5])) + 10 * terminated


def run(seed=0):
    env = lookback.record(gym.make("CartPole-v1"))
    env.reset(seed=seed)
    lookback.check_fork(lookback.fork(env))  # Once for a new env, on a fork, because the check moves it.
    plans = [(0, 0), (0, 1), (1, 0), (1, 1)]
    while not any(env.step(min(plans, key=lambda plan: cost(env, plan))[0])[2:4]):
        pass
    (episode,) = env.drain()  # Only the moves that were made: nothing that a fork tried.
    print(f"return {episode.get_return():.0f} of 500")
    return episode.get_return()


if __name__ == "__main__":
    run(*map(int, sys.argv[1:2]))
