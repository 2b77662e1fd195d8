"""Buffers and episodes, beside RLlib's."""

import copy

import numpy as np
from gymnasium import spaces
from ray.rllib.env.single_agent_episode import SingleAgentEpisode as RllibEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer as RllibBuffer

import lookback
from tests.benchmarks.timing import header, race, row

STEPS = 1000
FLAT = spaces.Box(-1, 1, (17,), np.float32, seed=0)
NESTED = spaces.Dict(
    a=spaces.Discrete(4),
    b=spaces.Box(-1, 1, (2, 3)),
    c=spaces.Tuple([spaces.MultiDiscrete([4, 4]), spaces.Box(-1, 1, (1,))]),
    seed=0,
)
EPISODES = {"RLlib": RllibEpisode, "ours": lookback.SingleAgentEpisode}


def build(cls, space, observations):
    episode = cls(observation_space=space, action_space=spaces.Discrete(2))
    episode.add_env_reset(observations[0])
    if cls is RllibEpisode and space is FLAT:  # It keeps what it is given, so a safe caller copies.
        for observation in observations[1:]:
            episode.add_env_step(observation.copy(), 1, 1.0, {})
    elif cls is RllibEpisode:
        for observation in observations[1:]:
            episode.add_env_step(copy.deepcopy(observation), 1, 1.0, {})
    else:
        for observation in observations[1:]:
            episode.add_env_step(observation, 1, 1.0, {})
    return episode


def both(work, subjects, job, target):
    """`job(subject)` gives the function to time."""
    row(work, race({name: job(subject) for name, subject in subjects.items()}), target)


def single_agent(kind, space, targets):
    observations = [space.sample() for _ in range(STEPS + 1)]
    jobs = {name: lambda cls=cls: build(cls, space, observations) for name, cls in EPISODES.items()}
    row(f"`add_env_step`, {kind}", race(jobs, per=STEPS), 1 if kind == "flat" else 2)
    listed = {name: job() for name, job in jobs.items()}
    final = {name: job().to_numpy() for name, job in jobs.items()}
    scattered, window = np.random.default_rng(0).integers(0, STEPS, 256).tolist(), slice(-2, 2)
    if kind == "flat":
        both("last observation, flat, list phase", listed, lambda e: lambda: e.get_observations(-1), 1)
    both(f"last observation, {kind}, finalized", final, lambda e: lambda: e.get_observations(-1), targets[0])
    both(
        f"window of 4 with padding, {kind}",
        final,
        lambda e: lambda: e.get_observations(window, neg_index_as_lookback=True, fill=0.0),
        targets[1],
    )
    both(f"256 scattered indices, {kind}", final, lambda e: lambda: e.get_observations(scattered), targets[2])
    if kind == "flat":
        both("`cut(4)`", listed, lambda e: lambda: e.cut(4), 2)
        both("slice of 32 steps", final, lambda e: lambda: e[500:532], 2)
        times = race({"RLlib": lambda: copy.deepcopy(listed["RLlib"]), "ours": listed["ours"].fork})
        row("`fork()` in the list phase, against `deepcopy`", times, 20)


def appends(size):
    item = FLAT.sample()

    def job(cls):
        def run(buffer):
            for _ in range(1000):
                buffer.append(item)

        def prepare():
            buffer = cls([item] * size)
            buffer.finalize()
            return buffer

        return prepare, run

    times = race({"RLlib": job(RllibBuffer), "ours": job(lookback.InfiniteLookbackBuffer)}, per=1000)
    row(f"append to a finalized buffer of {size:,}", times, 10 if size == 30_000 else None)


def main():
    header("Episodes")
    single_agent("flat", FLAT, (1, 3, 10))
    single_agent("nested", NESTED, (4, 5, 50))
    appends(3_000)
    appends(30_000)
