"""Importing, saving and loading."""

import os
import pickle
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import gymnasium
import numpy as np

import lookback
from tests.benchmarks.timing import header, limit_row, limits_header, race, row


def import_ratio(statement="import lookback"):
    """lookback imports Gymnasium, so one process times both, and the machine's moods cancel."""
    script = f"from time import time; a = time(); import gymnasium; b = time(); {statement}; c = time()"
    script += "; print((c - a) / (b - a))"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return np.median(
        [float(subprocess.check_output([sys.executable, "-c", script], env=environment)) for _ in range(21)]
    )


def savez(path, array):
    with open(path, "wb") as file:
        np.savez(file, array)
        file.flush()
        os.fsync(file.fileno())


def short_episodes(count):
    env, episodes = lookback.record(gymnasium.make_vec("CartPole-v1", 64)), []
    env.reset(seed=0), env.action_space.seed(0)
    while len(episodes) < count:
        env.step(env.action_space.sample())
        episodes += env.drain(running=False)
    return episodes[:count]


def main():
    limits_header("Import and files")
    limit_row("`import lookback` over `import gymnasium`", import_ratio(), 1.25)
    limit_row("the same with all that it imports on first use", import_ratio("from lookback import *"))
    with tempfile.TemporaryDirectory() as folder:
        mine, other = Path(folder, "ours"), Path(folder, "theirs")
        frames = np.random.default_rng(0).integers(256, size=(28_345, 84, 84), dtype=np.uint8)
        replay, steps = lookback.ReplayBuffer(len(frames) - 1), np.zeros(len(frames) - 1)
        replay.add(
            lookback.SingleAgentEpisode(observations=frames, actions=steps, rewards=steps, len_lookback_buffer=0)
        )
        times = race({"ours": lambda: lookback.save(mine, replay), "theirs": lambda: savez(other, frames)})
        limit_row(
            f"saving 200 MB ({times['ours'] / 1000:.0f} ms) over `np.savez` with an fsync",
            times["ours"] / times["theirs"],
            2,
        )
        tracemalloc.start()
        lookback.save(mine, replay)
        limit_row("extra memory while saving 200 MB", tracemalloc.get_traced_memory()[1] / 1e6, 50, " MB")
        tracemalloc.stop()

        header("Many episodes")
        episodes = short_episodes(10_000)
        jobs = {
            "ours": lambda: lookback.save(mine, episodes),
            "pickle": lambda: other.write_bytes(pickle.dumps(episodes, 5)),
        }
        row("save 10,000 CartPole episodes, per episode", race(jobs, per=10_000, rounds=7))
        jobs = {"ours": lambda: lookback.load(mine), "pickle": lambda: pickle.loads(other.read_bytes())}
        row("load them, per episode", race(jobs, per=10_000, rounds=3))
