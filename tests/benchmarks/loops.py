"""Whole loops with the env played back and no networks, beside Stable-Baselines3, cpprb and bare NumPy."""

from itertools import cycle

import cpprb
import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from pettingzoo import ParallelEnv
from stable_baselines3.common import buffers as sb3
from stable_baselines3.common.vec_env import StackedObservations

import lookback
from lookback.interop.torch import to_torch
from tests.benchmarks.timing import header, race, row

KEYS = ["obs", "action", "value", "logp", "advantage", "value_target"]
SIZE, BATCH = 100_000, 256


INFO_KEYS = ["x_position", "x_velocity", "reward_forward", "reward_ctrl"]  # Those of Gymnasium's HalfCheetah.
NEXT_STEP, SAME_STEP = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP


def packed_info(rng, mask):
    """Four floats for each env, each with its mask, as Gymnasium gathers the infos of MuJoCo's envs."""
    return {
        name: value for key in INFO_KEYS for name, value in ((key, rng.random(len(mask))), (f"_{key}", mask.copy()))
    }


def with_finals(rng, info, obs, done):
    """The info of a call in which some envs have reset themselves."""
    final_obs = np.full(len(done), None)
    for env in done.nonzero()[0]:
        final_obs[env] = rng.standard_normal(obs.shape[1:], np.float32)
    return {
        "final_obs": final_obs,
        "_final_obs": done,
        "final_info": packed_info(rng, done),
        "_final_info": done,
    } | info


class Played(VectorEnv):
    """Gives made-up results again and again. An episode ends with a chance of 1 in `length`."""

    def __init__(self, envs, width, length, calls, action_space, mode=NEXT_STEP):
        self.num_envs, self.metadata = envs, {"autoreset_mode": mode}
        self.single_observation_space, self.single_action_space = spaces.Box(-9, 9, (width,)), action_space
        self.observation_space = batch_space(self.single_observation_space, envs)
        self.action_space = batch_space(action_space, envs)
        rng, self.actions = np.random.default_rng(0), self.action_space.sample()
        done = rng.random((calls, envs)) < 1 / length
        done &= ~np.roll(done, 1, 0)
        obs, rewards = rng.standard_normal((calls, envs, width), np.float32), rng.random((calls, envs))
        infos = [packed_info(rng, np.ones(envs, bool)) for _ in range(calls)]
        for call in done.any(1).nonzero()[0] if mode is SAME_STEP else ():
            infos[call] = with_finals(rng, infos[call], obs[call], done[call])
        self.results = cycle(list(zip(obs, rewards, done, np.zeros_like(done), infos, strict=True)))

    def reset(self, *, seed=None, options=None):
        return next(self.results)[0], {}

    def step(self, actions):
        return next(self.results)


class PlayedAlone(gymnasium.Env):
    def __init__(self, played):
        self.observation_space, self.action_space = played.single_observation_space, played.single_action_space
        results = [played.step(None) for _ in range(1000)]
        self.results = cycle(
            [
                (obs[0], reward.item(), done.item(), False, {key: info[key][0] for key in INFO_KEYS})
                for obs, reward, done, _, info in results
            ]
        )
        self.actions = played.actions[0]

    reset, step = Played.reset, Played.step


class PlayedAgents(ParallelEnv):
    """Agents that act together, and are truncated together after 200 steps."""

    def __init__(self, count):
        self.possible_agents = agents = [f"agent_{number}" for number in range(count)]
        self.spaces, self.metadata = (spaces.Box(-9, 9, (17,)), spaces.Box(-1, 1, (6,))), {}
        self.actions, rng = {agent: self.spaces[1].sample() for agent in agents}, np.random.default_rng(0)
        self.results = [
            (
                {agent: rng.standard_normal(17, np.float32) for agent in agents},
                {agent: rng.random() for agent in agents},
                dict.fromkeys(agents, False),
                dict.fromkeys(agents, t == 199),
                {agent: {key: rng.random() for key in INFO_KEYS} for agent in agents},
            )
            for t in range(200)
        ]

    def observation_space(self, agent):
        return self.spaces[0]

    def action_space(self, agent):
        return self.spaces[1]

    def reset(self, seed=None, options=None):
        self.agents, self.t = list(self.possible_agents), 0
        return self.results[0][0], {}

    def step(self, actions):
        self.t += 1
        if self.t == len(self.results):
            self.agents = []
        return self.results[self.t - 1]


def on_policy(envs, steps, width, length, mode, target):
    played, value = Played(envs, width, length, steps, spaces.Discrete(2), mode), torch.rand(envs)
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
    resets = "next-step" if mode is NEXT_STEP else "same-step"
    row(f"on-policy loop, {resets}, {envs:,} envs by {steps} steps, observations of {width}", times, target)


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


def off_policy(envs, target):
    jobs, work = off_policy_jobs(envs), f"a step of {envs} env{'s' * (envs > 1)} through `into=`"
    row(work, race({name: jobs[name][0] for name in ("ours", "cpprb", "floor")}), 1)
    row(
        f"{work}, and a sample as tensors",
        race({name: lambda j=j: (j[0](), j[1]()) for name, j in jobs.items()}),
        target,
    )


def frame_stack(envs):
    """An actor that sees its last four observations."""
    played = Played(envs, 17, 200, 1000, spaces.Box(-1, 1, (6,)))
    inner = PlayedAlone(played) if envs == 1 else played
    env = lookback.record(inner, into=lookback.ReplayBuffer(SIZE, seed=0), lookback=3)
    env.reset()

    def ours():
        done = env.step(inner.actions)[2]
        if envs == 1 and done:
            env.reset()
        env.window(4)

    fields = {"obs": {"shape": 68}, "act": {"shape": 6}, "rew": {}, "next_obs": {"shape": 68}, "done": {}}
    buffer, stack = cpprb.ReplayBuffer(SIZE, fields), StackedObservations(envs, 4, played.single_observation_space)
    obs, infos = stack.reset(played.reset()[0]), [{} for _ in range(envs)]

    def theirs():
        nonlocal obs
        after, reward, terminated, _, _ = played.step(played.actions)
        for ended in terminated.nonzero()[0]:
            infos[ended]["terminal_observation"] = after[ended]
        after = stack.update(after, terminated, infos)[0]
        buffer.add(obs=obs, act=played.actions, rew=reward, next_obs=after, done=terminated)
        obs = after

    for _ in range(SIZE * 11 // 10 // envs):
        ours(), theirs()
    work = f"a step of {envs} env{'s' * (envs > 1)} through `into=`, and `window(4)`"
    row(work, race({"ours": ours, "Stable-Baselines3's frame stack and cpprb": theirs}), 1.1)


def parallel_agents():
    def episode(into):
        env = lookback.record(played := PlayedAgents(8), into=into)

        def play():
            env.reset()
            while env.agents:
                env.step(played.actions)
            return into is None and env.drain()

        return play

    jobs = {"ours": episode(lookback.ReplayBuffer(SIZE)), "our recorder without `into`": episode(None)}
    row("200 steps of 8 parallel agents through `into=`", race(jobs), 0.6)


def packed_add():
    """What a learner pays for a rollout that an actor has sent, beside what `into=` costs for the same steps."""
    played = Played(16, 17, 200, 1000, spaces.Box(-1, 1, (6,)))
    replay, sender = lookback.ReplayBuffer(SIZE, alpha=0.6), lookback.record(played)
    direct = lookback.record(Played(16, 17, 200, 1000, played.single_action_space), into=replay.fork())
    sender.reset(), direct.reset()

    def rollouts():
        found = []
        for _ in range(25):
            for _ in range(20):
                sender.step(played.actions)
            episodes = sender.drain(packed=True)
            found.append((episodes, np.abs(episodes["reward"])))
        return found

    def ours(sent):
        for episodes, priorities in sent:
            replay.add(episodes, priorities=priorities)

    def theirs(_):
        for _ in range(25 * 20):
            direct.step(played.actions)

    for _ in range(14):  # Both buffers are full.
        ours(rollouts()), theirs(None)
    jobs = {"ours": (rollouts, ours), "those steps through `into=`": (lambda: None, theirs)}
    row("`add` of 20 packed steps of 16 envs, with priorities", race(jobs, per=25), 1)


def scan():
    rng, shape = np.random.default_rng(0), (128, 1024)
    done = rng.random(shape) < 1 / 100
    values = {
        "action": rng.random((*shape, 6), np.float32),
        "obs": rng.standard_normal((*shape, 17), np.float32),
        "reward": rng.random(shape, np.float32),
        "terminated": done,
        "truncated": np.zeros_like(done),
        "value": rng.random(shape, np.float32),
        "logp": rng.random(shape, np.float32),
    }
    done &= ~np.roll(done, 1, 0)
    collector = lookback.Collector(1024, autoreset_mode=NEXT_STEP)
    collector.reset(values["obs"][-1])

    def ours():
        collector.extend(**values)
        collector.drain(packed=True)

    jobs = {"ours": ours, "a copy": lambda: {name: column.copy() for name, column in values.items()}}
    row("`extend` of 128 steps of 1,024 envs, and a packed drain", race(jobs), 0.1)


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
    for mode, targets in ((NEXT_STEP, (1.2, 1.1, 1)), (SAME_STEP, (1, 0.8, 0.9))):
        for sizes, target in zip(((8, 128, 4, 22), (64, 128, 4, 22), (4096, 32, 48, 100)), targets, strict=True):
            on_policy(*sizes, mode, target)
    off_policy(1, 1.3)
    off_policy(16, 1.15)
    for envs in (1, 16, 256):
        frame_stack(envs)
    parallel_agents()
    packed_add()
    scan()
    columns()
