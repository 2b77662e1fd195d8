"""Several agents, and recording vector envs, beside RLlib."""

import copy
from itertools import cycle

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from pettingzoo import ParallelEnv
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode as RllibMulti
from ray.rllib.env.single_agent_episode import SingleAgentEpisode as RllibEpisode

import lookback
from tests.benchmarks.episodes import FLAT, STEPS, both
from tests.benchmarks.timing import header, race, row

ACTIONS = gymnasium.spaces.Discrete(4)


def build(cls, count, steps=STEPS):
    agents = [f"agent_{index}" for index in range(count)]
    observations, actions, rewards = (
        {a: FLAT.sample() for a in agents},
        dict.fromkeys(agents, 1),
        dict.fromkeys(agents, 1.0),
    )
    episode = cls()
    episode.add_env_reset(observations=observations)
    for _ in range(steps):
        episode.add_env_step(observations, actions, rewards)
    return episode


class Playback(VectorEnv):
    """Gives again what real CartPoles gave, so that the env's own time is out of the measure."""

    def __init__(self, count, steps):
        real = gymnasium.make_vec("CartPole-v1", count)
        for name in (
            "num_envs",
            "observation_space",
            "action_space",
            "single_observation_space",
            "single_action_space",
        ):
            setattr(self, name, getattr(real, name))
        self.metadata, self.first = {"autoreset_mode": AutoresetMode.NEXT_STEP}, copy.deepcopy(real.reset(seed=0))
        self.actions = np.random.default_rng(0).integers(2, size=(steps, count))
        self.results = [copy.deepcopy(real.step(actions)) for actions in self.actions]

    def reset(self, *, seed=None, options=None):
        self.left = cycle(self.results)
        return self.first

    def step(self, actions):
        return next(self.left)


def record_with_ours(env):
    recorder = lookback.record(env)
    recorder.reset()
    total = 0
    for call, actions in enumerate(env.actions, 1):
        recorder.step(actions)
        total += sum(map(len, recorder.drain())) if call % 128 == 0 else 0
    return total


def record_with_rllib(env):
    running, finished, total = [RllibEpisode() for _ in range(env.num_envs)], [], 0
    for episode, obs in zip(running, env.reset()[0].copy(), strict=True):
        episode.add_env_reset(obs)
    for call, actions in enumerate(env.actions, 1):
        obs, rewards, terminated, truncated, _ = env.step(actions)
        obs = obs.copy()
        for index, episode in enumerate(running):
            if not episode.is_reset:
                episode.add_env_reset(obs[index])
                continue
            episode.add_env_step(
                obs[index], actions[index], rewards[index], terminated=terminated[index], truncated=truncated[index]
            )
            if episode.is_done:
                finished.append(episode)
                running[index] = RllibEpisode()
        if call % 128 == 0:
            finished += [episode for episode in running if len(episode)]
            running = [episode.cut() if len(episode) else episode for episode in running]
            total, finished = total + sum(len(episode.to_numpy()) for episode in finished), []
    return total


class Crowd(ParallelEnv):
    """Eight agents who take no time, in episodes of 100 steps."""

    def __init__(self):
        self.metadata, self.possible_agents = {}, [f"agent_{index}" for index in range(8)]
        self.result = [dict.fromkeys(self.possible_agents, value) for value in (FLAT.sample(), 1.0, False, True, {})]

    def observation_space(self, agent):
        return FLAT

    def action_space(self, agent):
        return ACTIONS

    def reset(self, seed=None, options=None):
        self.agents, self.left = self.possible_agents, 100
        return self.result[0], self.result[4]

    def step(self, actions):
        self.left -= 1
        self.agents = self.agents if self.left else []
        return *self.result[:3], self.result[2 if self.left else 3], self.result[4]


def record_a_crowd(joint):
    env = lookback.record(Crowd(), joint=joint)
    actions, values = dict.fromkeys(env.possible_agents, 1), dict.fromkeys(env.possible_agents, 0.5)

    def job():
        env.reset()
        while env.agents:
            env.step(actions, value=values)
        env.drain()

    return job


def main():
    header("Several agents and vector envs")
    classes = {"RLlib": RllibMulti, "ours": lookback.MultiAgentEpisode}
    row("8 agents: step", race({name: lambda cls=cls: build(cls, 8) for name, cls in classes.items()}, per=STEPS), 1.5)
    episodes = {name: build(cls, 8) for name, cls in classes.items()}
    both("8 agents: last observations", episodes, lambda e: lambda: e.get_observations(-1), 2)
    both("8 agents: `cut(4)`", episodes, lambda e: lambda: e.cut(4), 2)
    both("8 agents: slice of 32 steps", episodes, lambda e: lambda: e[500:532], 10)
    times = race({"ours": record_a_crowd(True), "our plain recorder": record_a_crowd(False)}, per=100)
    row("8 agents: a step recorded with `joint=True`", times, 1)
    env = Playback(64, 128)
    if record_with_ours(env) != record_with_rllib(env):
        raise RuntimeError("the two recordings differ in their number of steps")
    times = race({"RLlib": lambda: record_with_rllib(env), "ours": lambda: record_with_ours(env)}, per=128)
    row("record 64 CartPoles for 128 steps and drain a list, per step", times, 5)
