"""What `keep_history=True` costs a step and a resumed run, and what a save in the background costs an actor."""

import tempfile
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np

import lookback
from tests.benchmarks.sources import in_new_process
from tests.benchmarks.timing import PrivateMemory, figure, limit_row, limits_header, race

ENVS = {  # How to make each, and the steps of its short run.
    "CartPole": (partial(gym.make, "CartPole-v1"), 20_000),
    "8 CartPoles in a `SyncVectorEnv`": (partial(gym.make_vec, "CartPole-v1", 8, "sync"), 2000),
    "Hopper": (partial(gym.make, "Hopper-v5"), 2000),
    "Pong": (partial(gym.make, "ale_py:ALE/Pong-v5", obs_type="ram"), 1500),
}


class Player:
    """A recorded env, with random actions that were drawn beforehand."""

    def __init__(self, make, keep_history):
        self.env = lookback.record(make(), keep_history=keep_history)
        self.env.reset(seed=0), self.env.action_space.seed(0)
        self.actions = [self.env.action_space.sample() for _ in range(500)]

    def play(self, steps):
        env, is_single = self.env, not hasattr(self.env, "num_envs")
        for action in self.actions * (steps // len(self.actions)):
            result = env.step(action)
            if is_single and (result[2] or result[3]):
                env.reset()
        env.drain(packed=True), env.stats()


def resume(make, path):
    lookback.record(make(), keep_history=True).set_recording(lookback.load(path))


def histories(folder):
    for name, (make, steps) in ENVS.items():
        players = {keep: Player(make, keep) for keep in (False, True)}
        seconds, paths = dict.fromkeys(players, 0.0), []
        for number in range(1, 11):
            for keep, player in players.items():
                start = time.process_time()
                player.play(steps)
                seconds[keep] += time.process_time() - start
            if number in (1, 10):
                paths.append(folder / f"{number}.npz")
                lookback.save(paths[-1], players[True].env.get_recording())
        limit_row(f"{name}: a step with history, over one without", seconds[True] / seconds[False], 1.5)
        short, long = race({path: partial(resume, make, path) for path in paths}, rounds=3).values()
        size = f"{figure(long / 1000)} ms, {figure(paths[1].stat().st_size / 1000)} kB"
        limit_row(f"{name}: resuming after {10 * steps:,} steps ({size}), over after {steps:,}", long / short, 2)


def background(path, width):
    """An actor adds 50 MB a second to a full buffer of 1 GB. Between its steps it keeps the interpreter busy."""
    replay, obs, none = lookback.ReplayBuffer(10**9 // width, alpha=0.6), np.ones((16, width), np.uint8), np.zeros(16)
    collector, goes_on = lookback.Collector(16, autoreset_mode="Disabled", into=replay), none.astype(bool)
    collector.reset(obs)
    while len(replay) < replay.capacity:
        collector.step(none, obs, none, goes_on, goes_on)
    with PrivateMemory() as before:
        time.sleep(0.05)
    with PrivateMemory() as memory:
        moments = [time.perf_counter()]
        future = lookback.save(path, replay, background=True)
        while not future.done():
            moments.append(time.perf_counter())
            collector.step(none, obs, none, goes_on, goes_on)
            while time.perf_counter() < moments[-1] + obs.nbytes / 50e6:
                pass
    future.result()
    return np.diff(moments).max(), moments[-1] - moments[0], (memory.peak - before.peak) * 1e6 / replay.nbytes


def main():
    with tempfile.TemporaryDirectory() as folder:
        limits_header("Long runs")
        histories(Path(folder))
        for width in 1000, 7056:
            stall, seconds, memory = in_new_process(background, Path(folder, "replay.npz"), width)
            work = f"saving 1 GB in the background, in steps of {width:,} bytes"
            times = f"{figure(stall * 1000)} ms) over the save's time ({figure(seconds)} s"
            limit_row(f"{work}: the longest stall ({times})", stall / seconds, 0.05)
            limit_row(f"{work}: the extra memory over `nbytes`", memory, 0.1)
