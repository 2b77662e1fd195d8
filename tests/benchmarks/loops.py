"""Whole loops with the env played back and no networks, beside Stable-Baselines3, cpprb and bare NumPy."""

from itertools import cycle

import cpprb
import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from stable_baselines3.common import buffers as sb3

import lookback
from lookback.interop.torch import to_torch
from tests.benchmarks.timing import header, race, row

KEYS = ["obs", "action", "value", "logp", "advantage", "value_target"]
SIZE, BATCH = 100_000, 256


class Played(VectorEnv):
    """Gives made-up results again and again, in next-step mode. An episode ends with a chance of 1 in `length`."""

    def __init__(self, envs, width, length, calls, action_space):
        self.num_envs, self.metadata = envs, {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space, self.single_action_space = spaces.Box(-9, 9, (width,)), action_space
        self.observation_space = batch_space(self.single_observation_space, envs)
        self.action_space = batch_space(action_space, envs)
        rng, self.actions = np.random.default_rng(0), self.action_space.sample()
        done = rng.random((calls, envs)) < 1 / length
        done &= ~np.roll(done, 1, 0)
        obs, rewards = rng.standard_normal((calls, envs, width), np.float32), rng.random((calls, envs))
        self.results = cycle(list(zip(obs, rewards, done, np.zeros_like(done), [{}] * calls, strict=True)))

    def reset(self, *, seed=None, options=None):
        return next(self.results)[0], {}

    def step(self, actions):
        return next(self.results)


class PlayedAlone(gymnasium.Env):
    def __init__(self, played):
        self.observation_space, self.action_space = played.single_observation_space, played.single_action_space
        results = [played.step(None) for _ in range(1000)]
        self.results = cycle([(obs[0], reward.item(), done.item(), False, {}) for obs, reward, done, *_ in results])
        self.actions = played.actions[0]

    reset, step = Played.reset, Played.step


def on_policy(envs, steps, width, length, target):
    played, value = Played(envs, width, length, steps, spaces.Discrete(2)), torch.rand(envs)
    actions, size, rng = played.actions, envs * steps // 4, np.random.default_rng(0)
    env = lookback.record(played)
    env.reset()

    def ours():
        for _ in range(steps):
            env.step(actions, value=value, logp=value)
        episodes = env.drain(packed=True)
        lookback.add_advantages(episodes, "value", last_values=episodes.last_obs[:, 0])
        for _ in lookback.minibatches(to_torch(lookback.transitions(episodes, keys=KEYS)), size, rng=rng):
            pass

    buffer = sb3.RolloutBuffer(steps, played.single_observation_space, spaces.Discrete(2), "cpu", 0.95, n_envs=envs)

    def theirs():
        buffer.reset()
        obs, done = played.reset()[0], np.zeros(envs, bool)
        for _ in range(steps):
            after, reward, terminated, truncated, _ = played.step(actions)
            buffer.add(obs, actions, reward, done, value, value)
            obs, done = after, terminated | truncated
        buffer.compute_returns_and_advantage(value, done)
        for _ in buffer.get(size):
            pass

    arrays = [np.zeros((steps + 1, envs, width), np.float32), *np.zeros((6, steps + 1, envs), np.float32)]

    def floor():
        obs, action, values, logp, advantage, reward, goes_on = arrays
        for t in range(steps):
            obs[t + 1], reward[t], terminated, _, _ = played.step(actions)
            action[t], values[t], logp[t], goes_on[t] = actions, value.numpy(), value.numpy(), ~terminated
        errors = reward[:-1] + 0.99 * goes_on[:-1] * values[1:] - values[:-1]
        for t in reversed(range(steps)):
            advantage[t] = errors[t] + 0.94 * goes_on[t] * advantage[t + 1]
        flat = [array.reshape(-1, *array.shape[2:]) for array in (*arrays[:5], advantage + values)]
        for rows in np.split(rng.permutation(envs * steps), 4):
            [torch.from_numpy(array.take(rows, 0)) for array in flat]

    times = race({"ours": ours, "Stable-Baselines3": theirs, "floor": floor})
    row(f"on-policy loop, {envs:,} envs by {steps} steps, observations of {width}", times, target)


def off_policy_jobs(envs):
    """For each library, a function that steps the env into a full buffer, and one that samples tensors."""
    played = Played(envs, 17, 200, 1000, spaces.Box(-1, 1, (6,)))
    replay = lookback.ReplayBuffer(SIZE, seed=0)
    env, actions = lookback.record(played, into=replay), played.actions
    step_ours = lambda: env.step(actions)  # noqa: E731
    if envs == 1:
        env = lookback.record(alone := PlayedAlone(played), into=replay)

        def step_ours():
            if env.step(alone.actions)[2]:
                env.reset()

    env.reset()
    fields = {"obs": {"shape": 17}, "act": {"shape": 6}, "rew": {}, "next_obs": {"shape": 17}, "done": {}}
    c, infos = cpprb.ReplayBuffer(SIZE, fields), [{}] * envs
    s = sb3.ReplayBuffer(SIZE, played.single_observation_space, played.single_action_space, "cpu", n_envs=envs)
    arrays = [np.zeros((SIZE, *shape), np.float32) for shape in ((17,), (6,), (), (17,), ())]
    places, rng = cycle(slice(at, at + envs) for at in range(0, SIZE, envs)), np.random.default_rng(0)

    def stepping(add):
        obs = played.reset()[0]

        def step():
            nonlocal obs
            after, reward, terminated, _, _ = played.step(actions)
            add(obs, actions, reward, after, terminated)
            obs = after

        return step

    def add_bare(*values):
        place = next(places)
        for array, value in zip(arrays, values, strict=True):
            array[place] = value

    def sample_bare():
        rows = (rng.random(BATCH) * SIZE).astype(np.int64)
        return [torch.from_numpy(array.take(rows, 0)) for array in arrays]

    jobs = {
        "ours": (step_ours, lambda: to_torch(replay.sample(BATCH))),
        "cpprb": (
            stepping(lambda o, a, r, n, d: c.add(obs=o, act=a, rew=r, next_obs=n, done=d)),
            lambda: {key: torch.from_numpy(value) for key, value in c.sample(BATCH).items()},
        ),
        "Stable-Baselines3": (stepping(lambda o, a, r, n, d: s.add(o, n, a, r, d, infos)), lambda: s.sample(BATCH)),
        "floor": (stepping(add_bare), sample_bare),
    }
    for step, _ in jobs.values():
        for _ in range(SIZE * 11 // 10 // envs):
            step()
    return jobs


def off_policy(envs):
    jobs, work = off_policy_jobs(envs), f"a step of {envs} env{'s' * (envs > 1)} through `into=`"
    row(work, race({name: jobs[name][0] for name in ("ours", "cpprb", "floor")}), 1)
    row(f"{work}, and a sample as tensors", race({name: lambda j=j: (j[0](), j[1]()) for name, j in jobs.items()}), 1.3)


def columns():
    rng, done = np.random.default_rng(0), np.arange(1_000_000) % 1000 == 999
    obs = rng.standard_normal((1_000_000, 17), np.float32)
    table = {
        "observations": obs,
        "next_observations": np.roll(obs, -1, 0) + done[:, None],
        "actions": rng.random((1_000_000, 6), np.float32),
        "rewards": rng.random(1_000_000, np.float32),
        "terminals": done,
        "timeouts": np.zeros_like(done),
    }
    jobs = {
        "ours": lambda: lookback.Episodes.from_columns(table),
        "a copy": lambda: {name: column.copy() for name, column in table.items()},
    }
    row("`from_columns`, a million steps", race(jobs, rounds=9), 0.4)


def main():
    torch.set_num_threads(1)
    header("Whole loops")
    on_policy(8, 128, 4, 22, 1.3)
    on_policy(64, 128, 4, 22, 1.3)
    on_policy(4096, 32, 48, 100, 1)
    off_policy(1)
    off_policy(16)
    columns()
