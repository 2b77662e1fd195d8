"""Time and memory per unit of work at the usual size and far above it. Neither should grow."""

import gc
import tempfile
import tracemalloc
from pathlib import Path

import gymnasium
import numpy as np

import lookback
from tests.benchmarks import agents, episodes
from tests.benchmarks.timing import figure, limit_row, limits_header, race


def peak(job):
    gc.collect()
    tracemalloc.start()
    job()
    found = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return found


def compare(work, sizes, make, units=lambda size: 1):
    """`make(size)` gives a job that does `units(size)` units of work."""
    jobs = {size: make(size) for size in sizes}
    times = race(jobs, rounds=3)
    cells = [times[size] / units(size) for size in sizes] + [peak(jobs[size]) / units(size) for size in sizes]
    print(f"| {work} | {sizes[0]:,} and {sizes[1]:,} | " + " | ".join(map(figure, cells)) + " |", flush=True)


def episode_of(steps):
    return episodes.build(lookback.SingleAgentEpisode, episodes.FLAT, [episodes.FLAT.sample()] * (steps + 1))


def on(make, job):
    return lambda size: lambda subject=make(size): job(subject)  # noqa: B008


def joining(steps):
    chunks = [episode[t : t + 10] for episode in [episode_of(steps)] for t in range(0, steps, 10)]

    def job():
        whole = chunks[0].fork()
        for chunk in chunks[1:]:
            whole.concat_episode(chunk)

    return job


def filling(capacity):
    def job():
        replay, obs = lookback.ReplayBuffer(capacity, num_envs=100), np.zeros((100, 17), np.float32)
        for _ in range(capacity // 100):
            replay.add_step(obs, obs[:, 0], obs[:, 0], obs, obs[:, 0] > 0, obs[:, 0] > 0)

    return job


def coming_and_going(steps):
    """Two agents at a time, each of which lives for five steps, with a cut after every 20."""
    episode = lookback.MultiAgentEpisode()
    episode.add_env_reset(observations={0: 0.0, 1: 0.0})
    for t in range(1, steps + 1):
        living = [(t - 1) // 5 * 2 + index for index in (0, 1)]
        new = [] if t % 5 else [agent + 2 for agent in living]
        each = dict.fromkeys(living, 1.0)
        episode.add_env_step(dict.fromkeys(living + new, 0.0), each, each, terminateds=dict.fromkeys(living, bool(new)))
        episode = episode if t % 20 else episode.cut()


def adding_with_gaps(count):
    chunks = [episode[t : t + 1] for episode in [episode_of(2 * count).finalize()] for t in range(0, 2 * count, 2)]

    def job():
        replay = lookback.ReplayBuffer(count)
        for chunk in chunks:
            replay.add(chunk)

    return job


def recording_into(reward, steps=2000):
    class Paying(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(9)

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            return 1, reward, False, False, {}

    env = lookback.record(Paying(), into=lookback.ReplayBuffer(steps))
    env.reset()
    return lambda: [env.step(0) and None for _ in range(steps)]


def packed_and_read(length=None):
    """A job for so many steps, in episodes of that length or else in one."""

    def make(steps):
        obs, is_end = np.zeros((steps, 4), np.float32), np.arange(1, steps + 1) % (length or steps) == 0

        def job():
            packed = lookback.Episodes.from_columns({"obs": obs, "action": obs[:, 0], "terminated": is_end})
            lookback.add_advantages(packed, None)
            lookback.transitions(packed)

        return job

    return make


def replay_memory(steps=100_000):
    replay, frame = None, np.zeros((84, 84), np.uint8)

    def fill():
        nonlocal replay
        replay = lookback.ReplayBuffer(steps)
        for step in range(1, steps - 10):
            replay.add_step(frame, 0, 0.0, frame, step % 200 == 0, False)

    limits_header("Replay as it grows")
    limit_row("peak over `nbytes`, filling with 100,000 frames in episodes of 200", peak(fill) / replay.nbytes, 1.2)
    with tempfile.TemporaryDirectory() as folder:
        lookback.save(path := Path(folder, "replay"), replay)
        limit_row("peak over `nbytes`, loading that", peak(lambda: lookback.load(path)) / replay.nbytes, 1.2)
    times = race({kind: recording_into(kind(1)) for kind in (int, float)})
    limit_row("a step recorded `into=` with integer rewards, over floats", times[int] / times[float], 1.2)


def soak(steps=5_000_000):
    env, rng, sizes = lookback.record(gymnasium.make_vec("CartPole-v1", 1024), lookback=4), np.random.default_rng(0), []
    env.reset(seed=0)
    tracemalloc.start()
    for _ in range(-(-steps // (1024 * 128))):
        for _ in range(128):
            env.step(rng.integers(2, size=1024))
        env.drain(), env.stats(), gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0] / 1e6)
    tracemalloc.stop()
    limits_header("A soak of five million recorded steps")
    limit_row("memory held after 10% of the steps", sizes[len(sizes) // 10], unit=" MB")
    limit_row("memory held at the end", sizes[-1], unit=" MB")


def main():
    print("\n## Growth with size\n\n| unit of work | sizes | µs, small | µs, large | bytes, small | bytes, large |")
    print("|---" * 6 + "|")
    lengths = (1000, 100_000)
    compare("a step added, by episode length", lengths, lambda n: lambda: episode_of(n), int)
    compare(
        "a window, `cut(4)` and a slice of 32",
        lengths,
        on(episode_of, lambda e: (e.get_observations(slice(-4, None)), e.cut(4), e[500:532])),
    )
    compare("a step joined, in chunks of 10", lengths, joining, int)
    compare("a step through `transitions`", lengths, on(episode_of, lookback.transitions), int)
    compare("a step forked", lengths, on(episode_of, lambda e: e.fork()), int)
    compare(
        "an env's step recorded, by envs",
        (64, 1024),
        on(lambda n: agents.Playback(n, 256), agents.record_with_ours),
        lambda n: 256 * n,
    )
    compare(
        "an agent's step, by agents",
        (8, 100),
        lambda n: lambda: agents.build(lookback.MultiAgentEpisode, n, 200),
        lambda n: 200 * n,
    )
    compare(
        "an agent cut",
        (8, 100),
        on(lambda n: agents.build(lookback.MultiAgentEpisode, n, 200), lambda e: e.cut(4)),
        int,
    )
    compare("a step into replay, by capacity", (100_000, 1_000_000), filling, int)
    compare("a step of two agents who live for five, by steps", (500, 5000), lambda n: lambda: coming_and_going(n), int)
    compare("a chunk into replay, after a gap, by chunks", (300, 3000), adding_with_gaps, int)
    for work, sizes, length in (("in episodes of 3", (30_000, 3_000_000), 3), ("in one", (10_000, 1_000_000), None)):
        compare(f"a step from columns to advantages and transitions, {work}", sizes, packed_and_read(length), int)
    replay_memory()
    soak()
