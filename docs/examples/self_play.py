"""Tabular Q-learning by self-play on tic-tac-toe. Run it as `python self_play.py [SEED]`."""

import sys
from collections import defaultdict

import numpy as np
from pettingzoo.classic import tictactoe_v3

import lookback


def play(env, q, rng, randomness):
    """One game. `randomness` is each player's chance of a random move."""
    env.reset()
    for agent in env.agent_iter():
        obs, _, terminated, truncated, _ = env.last()
        legal = np.flatnonzero(obs["action_mask"])
        if terminated or truncated:
            env.step(None)
        elif rng.random() < randomness[agent]:
            env.step(rng.choice(legal))
        else:
            env.step(legal[q[obs["observation"].tobytes()][legal].argmax()])


def train(seed=0, games=10_000):
    rng, q = np.random.default_rng(seed), defaultdict(lambda: np.zeros(9))
    env = lookback.record(tictactoe_v3.env())
    for _ in range(games):
        play(env, q, rng, dict.fromkeys(env.possible_agents, 0.4))
        # A step runs from a player's move to its next turn, so a loss on the other's move is that step's reward.
        batch = lookback.transitions(env.drain())
        for row in reversed(range(len(batch["action"]))):
            after, legal = q[batch["next_obs"]["observation"][row].tobytes()], batch["next_obs"]["action_mask"][row]
            goal = batch["reward"][row] + (0 if batch["terminated"][row] else 0.95 * after[legal == 1].max())
            values, action = q[batch["obs"]["observation"][row].tobytes()], batch["action"][row]
            values[action] += 0.3 * (goal - values[action])

    results = []
    for learner in env.possible_agents:
        env.stats()
        for _ in range(200):
            play(env, q, rng, {agent: agent != learner for agent in env.possible_agents})
        results.extend(env.stats()["return"][learner])
    won, lost = np.mean(np.equal(results, 1)), np.mean(np.equal(results, -1))
    print(f"against a random player, over 400 games from both sides: won {won:.0%}, lost {lost:.0%}")
    return won, lost


if __name__ == "__main__":
    train(*map(int, sys.argv[1:2]))
