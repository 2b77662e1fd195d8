"""Replay, beside cpprb, Stable-Baselines3, TorchRL, Tianshou, Flashbax and bare NumPy, each where it can."""

import logging
from itertools import cycle

import cpprb
import flashbax
import gymnasium
import jax
import numpy as np
import torch
import torchrl.data as rl
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import buffers as sb3
from stable_baselines3.common.vec_env import DummyVecEnv
from tensordict import TensorDict
from tianshou import data as tianshou

import lookback
from lookback.interop.torch import to_torch
from tests.benchmarks.timing import header, limit_row, limits_header, race, row

SIZE, ENVS, BATCH, LENGTH = 100_000, 16, 256, 1000
OBS, ACTION = spaces.Box(-9, 9, (17,), np.float32), spaces.Box(-1, 1, (6,), np.float32)
FRAME, FRAMES = spaces.Box(0, 255, (84, 84), np.uint8), 20_000
RNG = np.random.default_rng(0)


def vector_steps():
    """One episode for each env, their ends staggered, as a loop that can be played again and again."""
    obs = RNG.standard_normal((LENGTH, ENVS, 17), np.float32)
    done = (np.arange(LENGTH)[:, None] + np.arange(ENVS) * 61) % LENGTH == 0
    after = np.roll(obs, -1, 0) + done[..., None].astype(np.float32)
    actions, rewards = RNG.random((LENGTH, ENVS, 6), np.float32), RNG.random((LENGTH, ENVS))
    return list(zip(obs, actions, rewards, after, done, np.zeros_like(done), strict=True))


STEPS = vector_steps()


def filled(add, size=SIZE, steps=STEPS):
    """Fills a buffer past its wrap through `add`, and gives the function that adds the next step."""
    steps = cycle(steps)
    for _ in range(size // ENVS + 10):
        add(*next(steps))
    return lambda: add(*next(steps))


def ours(size=SIZE, capacity=None, **options):
    replay = lookback.ReplayBuffer(capacity or size, OBS, ACTION, num_envs=ENVS, seed=0, **options)
    return replay, filled(replay.add_step, size)


def with_cpprb(cls):
    fields = {"obs": {"shape": 17}, "act": {"shape": 6}, "rew": {}, "next_obs": {"shape": 17}, "done": {}}
    replay = cls(SIZE, fields)
    return replay, filled(lambda o, a, r, n, d, _: replay.add(obs=o, act=a, rew=r, next_obs=n, done=d))


def with_sb3(cls, **options):
    replay, infos = cls(SIZE, OBS, ACTION, "cpu", n_envs=ENVS, **options), [{}] * ENVS
    return replay, filled(lambda o, a, r, n, d, _: replay.add(o, n, a, r, d, infos))


def with_tianshou(cls, **options):
    replay = cls(SIZE, ENVS, **options)
    return replay, filled(
        lambda o, a, r, n, d, t: replay.add(tianshou.Batch(obs=o, act=a, rew=r, obs_next=n, terminated=d, truncated=t))
    )


def with_torchrl(sampler=None, size=SIZE):
    replay = rl.TensorDictReplayBuffer(storage=rl.LazyTensorStorage(size), sampler=sampler)

    def add(*step):
        o, a, r, n, d = map(torch.from_numpy, step[:5])
        replay.extend(
            TensorDict({"obs": o, "action": a, "next": {"obs": n, "reward": r, "done": d[:, None]}}, [len(o)])
        )

    whole = [np.concatenate(np.stack(field, 1)) for field in zip(*STEPS, strict=True)]  # Env by env, as slices need.
    for _ in range(size // len(whole[0]) + 1):
        add(*whole)
    steps = cycle(STEPS)
    return replay, lambda: add(*next(steps))


class WithFlashbax:
    """Jitted on the CPU, with its state donated. It takes NumPy's arrays, and knows nothing of episodes."""

    def __init__(self, buffer, adds_rows=False):
        self.buffer, self.adds_rows, self.key = buffer, adds_rows, jax.random.key(0)
        self.state = buffer.init({name: field[0] for name, field in self.fields(STEPS[0]).items()})
        self.jitted_add, self.jitted_sample = jax.jit(self.added, donate_argnums=0), jax.jit(self.sampled)
        self.jitted_update = jax.jit(getattr(buffer, "set_priorities", self.added), donate_argnums=0)
        self.add_next = filled(self.add)

    def fields(self, step):
        return dict(zip(("obs", "action", "reward", "next_obs", "done"), step, strict=False))

    def added(self, state, fields):
        return self.buffer.add(state, jax.tree.map(lambda field: field[:, None], fields) if self.adds_rows else fields)

    def sampled(self, state, key):
        key, own = jax.random.split(key)
        return key, self.buffer.sample(state, own)

    def add(self, *step):
        self.state = self.jitted_add(self.state, self.fields(step))

    def sample(self, _=None):
        self.key, batch = self.jitted_sample(self.state, self.key)
        return jax.block_until_ready(batch)

    def sample_and_update(self, priorities):
        self.state = self.jitted_update(self.state, self.sample().indices, priorities)
        jax.block_until_ready(self.state)


class Floor:
    """Bare arrays: no checks, and no knowledge of episodes."""

    def __init__(self):
        self.arrays, self.at = [np.zeros((SIZE, *field.shape[1:]), field.dtype) for field in STEPS[0]], 0
        self.add_next = filled(self.add)

    def add(self, *step):
        for array, field in zip(self.arrays, step, strict=True):
            array[self.at : self.at + ENVS] = field
        self.at = (self.at + ENVS) % SIZE

    def sample(self, shape=BATCH, offsets=0):
        rows = (RNG.random(shape) * (SIZE - 64 * ENVS)).astype(np.int64) + offsets
        return [array.take(rows, 0) for array in self.arrays], rows

    def three_step(self):
        batch, rows = self.sample()
        later = rows + np.array([[0], [ENVS], [2 * ENVS]])
        return batch, np.dot([1, 0.99, 0.9801], self.arrays[2].take(later) * (~self.arrays[4].take(later)).cumprod(0))


def flat_rows():
    floor, (mine, _) = Floor(), ours()
    items = WithFlashbax(flashbax.make_item_buffer(SIZE, BATCH, BATCH, add_batches=True))
    rows = WithFlashbax(flashbax.make_trajectory_buffer(ENVS, 32, 64, 1, 64, max_length_time_axis=SIZE // ENVS), True)
    pairs = {
        "ours": ours(),
        "cpprb": with_cpprb(cpprb.ReplayBuffer),
        "Stable-Baselines3": with_sb3(sb3.ReplayBuffer),
        "Tianshou": with_tianshou(tianshou.VectorReplayBuffer),
        "TorchRL": with_torchrl(),
        "Flashbax": (items, items.add_next),
        "floor": (floor, floor.add_next),
    }
    row(
        "add one vector step and sample",
        race({name: lambda p=p: (p[1](), p[0].sample(BATCH)) for name, p in pairs.items()}),
        1.5,
    )
    n_step = with_sb3(sb3.NStepReplayBuffer, n_steps=3)[0]
    jobs = {"ours": lambda: mine.sample(BATCH, n_step=3), "Stable-Baselines3": lambda: n_step.sample(BATCH)}
    row("sample, 3-step", race(jobs | {"floor": floor.three_step}), 2.5)
    slices, offsets = (
        with_torchrl(rl.SliceSampler(slice_len=64, end_key=("next", "done"), cache_values=True))[0],
        np.arange(64) * ENVS,
    )
    jobs = {"ours": lambda: mine.sample_sequences(32, 64), "TorchRL": lambda: slices.sample(32 * 64)}
    row("32 sequences of 64", race(jobs | {"floor": lambda: floor.sample((32, 1), offsets)}), 4)
    jobs = {"ours": lambda: mine.sample_sequences(32, 64, across=True), "Flashbax": rows.sample}
    row("the same across episodes, beside a peer that knows of none", race(jobs))


def prioritized_row():
    mine, c, priorities = ours(alpha=0.6)[0], with_cpprb(cpprb.PrioritizedReplayBuffer)[0], RNG.random(BATCH) + 0.1
    t = with_tianshou(tianshou.PrioritizedVectorReplayBuffer, alpha=0.6, beta=0.4)[0]
    f = WithFlashbax(flashbax.make_prioritised_flat_buffer(SIZE, BATCH, BATCH, add_batch_size=ENVS, device="cpu"))
    jobs = {
        "Flashbax": lambda: f.sample_and_update(priorities),
        "ours": lambda: mine.update_priorities(mine.sample(BATCH)["id"], priorities),
        "cpprb": lambda: c.update_priorities(c.sample(BATCH)["indexes"], priorities),
        "Tianshou": lambda: t.update_weight(t.sample(BATCH)[1], priorities),
    }
    row("prioritized sample and update", race(jobs), 1.2)


def atari_row():
    frames, mine = (
        RNG.integers(256, size=(LENGTH + 4, 84, 84), dtype=np.uint8),
        lookback.ReplayBuffer(FRAMES, FRAME, seed=0),
    )
    fields = {"obs": {"shape": (84, 84, 4), "dtype": np.uint8}, "act": {}, "rew": {}, "done": {}}
    c = cpprb.ReplayBuffer(FRAMES, fields, next_of="obs", stack_compress="obs")
    t = tianshou.ReplayBuffer(FRAMES, stack_num=4, ignore_obs_next=True)
    for step in range(FRAMES + LENGTH):
        at, done = step % LENGTH, step % LENGTH == LENGTH - 1
        mine.add_step(frames[at], 1, 1.0, frames[at + 1], done, False)
        t.add(tianshou.Batch(obs=frames[at], act=1, rew=1.0, terminated=done, truncated=False))
        stacks = np.moveaxis(frames[at : at + 5], 0, -1)
        c.add(obs=stacks[..., :4], next_obs=stacks[..., 1:], act=1, rew=1.0, done=done)
        if done:
            c.on_episode_end()
    bare = np.tile(frames[:LENGTH], (FRAMES // LENGTH, 1, 1))

    def floor():
        rows = RNG.integers(FRAMES - 4, size=(32, 1)) + np.arange(4)
        return bare.take(rows, 0), bare.take(rows + 1, 0)

    jobs = {"ours": lambda: mine.sample(32, stack=4), "cpprb": lambda: c.sample(32), "Tianshou": lambda: t.sample(32)}
    row("Atari frames, batch 32, stack 4", race(jobs | {"floor": floor}), 1)
    return mine.nbytes / len(mine) / (84 * 84)


def hindsight_rows():
    """Goals of 3 numbers, as in a robot's reach. Each is timed alone, and after a step of each env."""
    goals = {key: spaces.Box(-9, 9, (3,), np.float32) for key in ("achieved_goal", "desired_goal")}
    space, infos = spaces.Dict({"observation": OBS, **goals}), [{}] * ENVS

    def reward(achieved, goal, info=None):
        return -(np.linalg.norm(achieved - goal, axis=-1) > 0.05).astype(np.float32)

    class Env(gymnasium.Env):
        observation_space, action_space, compute_reward = space, ACTION, staticmethod(reward)

    def as_dict(obs):
        return {"observation": obs, "achieved_goal": obs[:, :3], "desired_goal": obs[:, 3:6]}

    def jobs(length):
        mine, hindsight = lookback.ReplayBuffer(SIZE, space, ACTION, num_envs=ENVS), lookback.Hindsight(reward)
        theirs = HerReplayBuffer(SIZE, space, ACTION, DummyVecEnv([Env] * ENVS), "cpu", ENVS)
        steps = [
            (as_dict(o), a, r, as_dict(n), (t + np.arange(ENVS) * 61) % length == 0)
            for t, (o, a, r, n, *_) in enumerate(STEPS)
        ]
        calls = {
            "ours": (
                lambda o, a, r, n, d: mine.add_step(o, a, r, n, d, d),
                lambda: to_torch(mine.sample(BATCH, hindsight=hindsight)),
            ),
            "Stable-Baselines3": (lambda o, a, r, n, d: theirs.add(o, n, a, r, d, infos), lambda: theirs.sample(BATCH)),
        }
        return {name: (filled(add, steps=steps), sample) for name, (add, sample) in calls.items()}

    for length in (50, 1000):
        both = jobs(length)
        row(
            f"sample with hindsight, as tensors, episodes of {length:,}",
            race({n: job[1] for n, job in both.items()}),
            3,
        )
        row(
            "the same after each step", race({name: lambda job=job: (job[0](), job[1]()) for name, job in both.items()})
        )


def main():
    torch.set_num_threads(1)
    logging.getLogger("torchrl").setLevel(logging.ERROR)
    header("Replay")
    flat_rows()
    prioritized_row()
    hindsight_rows()
    frames_per_step = atari_row()
    limits_header("Replay at size")
    limit_row("frames of memory per Atari step", frames_per_step, 1.1)
    for kind, alpha in (("uniform", 0), ("prioritized", 0.6)):
        sizes = {
            "usual": ours(alpha=alpha),
            "steps": ours(10 * SIZE, alpha=alpha),
            "room": ours(SIZE, 100 * SIZE, alpha=alpha),
        }
        times = race({name: lambda r=replay: r.sample(BATCH) for name, (replay, _) in sizes.items()})
        limit_row(f"{kind} sampling from 1,000,000 steps, over 100,000", times["steps"] / times["usual"], 2)
        limit_row(f"{kind} sampling with a hundred times the capacity, over the usual", times["room"] / times["usual"])
    wide, obs = lookback.ReplayBuffer(SIZE, OBS, ACTION, num_envs=10_000), np.zeros((10_000, 17), np.float32)
    for _ in range(11):
        wide.add_step(obs, obs[:, :6], obs[:, 0], obs, obs[:, 0], obs[:, 0])
    times = race(
        {name: lambda r=replay: r.sample(BATCH, n_step=3) for name, replay in (("wide", wide), ("usual", ours()[0]))}
    )
    limit_row("3-step sampling of steps from 10,000 envs, over 16", times["wide"] / times["usual"])
