"""Datasets beside Minari and TorchRL, and compressed frames of real games."""

import logging
import os
import pickle
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from gymnasium import spaces

import lookback
from tests.benchmarks.timing import PrivateMemory, figure, header, limit_row, limits_header, race, row

OBS, ACTION = spaces.Box(-9, 9, (17,), np.float32), spaces.Box(-1, 1, (6,), np.float32)
GAMES = {"Pong": "pong", "Breakout": "breakout", "Seaquest": "seaquest", "Ms. Pac-Man": "ms_pacman"}
RNG = np.random.default_rng(0)


def columns_of(steps, length):
    return {
        "obs": RNG.standard_normal((steps, 17), np.float32),
        "action": RNG.random((steps, 6), np.float32),
        "reward": RNG.random(steps),
        "terminated": np.arange(1, steps + 1) % length == 0,
    }


def adding(folder):
    """Minari does not sync, so it is timed as it is and with a sync of its files."""
    import minari

    os.environ["MINARI_DATASETS_PATH"] = str(folder / "minari")
    columns = columns_of(1000, 1000)
    episode = lookback.Episodes.from_columns(columns, observation_space=OBS, action_space=ACTION)[0]
    steps = {"observations": episode.get_observations(), "actions": columns["action"], "rewards": columns["reward"]}
    flags = {"terminations": columns["terminated"], "truncations": np.zeros(1000, bool)}
    buffers = [minari.data_collector.EpisodeBuffer(**steps, **flags)]
    theirs = minari.create_dataset_from_buffers("flat-v0", buffers, observation_space=OBS, action_space=ACTION)
    ours = lookback.Dataset(folder / "added", "a")

    def synced():
        theirs.update_dataset_from_buffer(buffers)
        for path in Path(theirs.storage.data_path).iterdir():
            with open(path) as file:
                os.fsync(file.fileno())

    jobs = {"ours": lambda: ours.add(episode), "Minari": lambda: theirs.update_dataset_from_buffer(buffers)}
    times = race(jobs | {"Minari, synced": synced})
    row("add an episode of 1,000 flat steps, synced", {name: times[name] for name in ("ours", "Minari, synced")}, 1)
    row("the same, beside a peer that does not sync", {name: times[name] for name in jobs})


def chunks(folder):
    import torch
    import torchrl.data as rl
    from tensordict import TensorDict

    torch.set_num_threads(1)
    logging.getLogger("torchrl").setLevel(logging.ERROR)
    columns = columns_of(1_000_000, 1000)
    in_memory = lookback.Episodes.from_columns(columns)
    lookback.Dataset(folder / "chunks", "a").add(in_memory)
    ours, options = lookback.Dataset(folder / "chunks"), {"offsets": {"obs": [-1, 0], "action": range(16)}}
    theirs = rl.TensorDictReplayBuffer(
        storage=rl.LazyMemmapStorage(1_000_000, scratch_dir=folder / "torchrl"),
        sampler=rl.SliceSampler(slice_len=17, end_key="done", cache_values=True),
    )
    fields = {"obs": columns["obs"], "action": columns["action"], "done": columns["terminated"][:, None]}
    theirs.extend(TensorDict({key: torch.from_numpy(column) for key, column in fields.items()}, [1_000_000]))
    times = race(
        {
            "ours": lambda: ours.sample(256, keys=["obs", "action"], rng=RNG, **options),
            "TorchRL": lambda: theirs.sample(256 * 17),
            "`Episodes`": lambda: in_memory.sample(256, keys=["obs", "action"], rng=RNG, **options),
        }
    )
    row("256 chunks of 16 actions with 2 observations", {name: times[name] for name in ("ours", "TorchRL")}, 5)
    row("the same, beside memory", {name: times[name] for name in ("ours", "`Episodes`")}, 0.7)


def opening(folder):
    episodes = lookback.Episodes.from_columns(columns_of(1_000_000, 10))
    lookback.Dataset(folder / "many", "a").add(episodes)
    lookback.save(folder / "list", list(episodes))
    jobs = {
        "ours": lambda: lookback.Dataset(folder / "many").sample(256),
        "`load` of a list": lambda: lookback.load(folder / "list"),
    }
    row("open 100,000 episodes and sample once", race(jobs, rounds=5), 40)


def growing(folder):
    """How much longer some small jobs take in a dataset that is ten times as large."""
    datasets = [lookback.Dataset(folder / f"{count}", "a") for count in (100_000, 1_000_000)]
    for dataset, count in zip(datasets, (100_000, 1_000_000), strict=True):
        dataset.add(lookback.Episodes.from_columns(columns_of(count, 1)))
    one, pickles = lookback.Episodes.from_columns(columns_of(10, 10)), [pickle.dumps(own[:10]) for own in datasets]
    jobs = {
        "add an episode and sample": [lambda own=own: (own.add(one), own.sample(256)) for own in datasets],
        "unpickle ten episodes": [lambda own=own: pickle.loads(own) for own in pickles],
    }
    for name, pair in jobs.items():
        small, large = race(dict(enumerate(pair))).values()
        limit_row(f"{name}, among a million episodes ({figure(large)} µs) over among 100,000", large / small, 1.5)


def played(game, **options):
    """A buffer with 8,000 steps of random play, in the usual grey frames of 84 by 84."""
    from ale_py.vector_env import AtariVectorEnv

    replay = lookback.ReplayBuffer(8000, seed=0, **options)
    env = lookback.record(AtariVectorEnv(game, 4, stack_num=1), into=replay, infos=False)
    env.reset(seed=0), env.action_space.seed(0)
    while len(replay) < replay.capacity:
        env.step(env.action_space.sample())
    env.close()
    return replay


def compression(folder):
    buffers = {name: played(game, compress=True) for name, game in GAMES.items()}
    for name, small in buffers.items():
        usual = lookback.ReplayBuffer(small.capacity, seed=0)
        usual.add(small.episodes())
        jobs = {"ours": lambda r=small: r.sample(32, stack=4), "uncompressed": lambda r=usual: r.sample(32, stack=4)}
        row(f"32 stacks of 4 frames of {name}, compressed", race(jobs), 0.25)
    print("\n## Compressed frames\n\n| game | times smaller in replay, links included | in a dataset |\n|---|---|---|")
    ratios = {}
    for name, small in buffers.items():
        lookback.Dataset(folder / name, "a", compress=True).add(small.episodes())
        sizes = small.nbytes, sum(path.stat().st_size for path in (folder / name).iterdir())
        ratios[name] = len(small) * 84 * 84 / np.array(sizes)
    for name, own in (ratios | {"geometric mean": np.exp(np.log(list(ratios.values())).mean(0))}).items():
        print(f"| {name} | {figure(own[0])} | {figure(own[1])} |")


def gigabyte(folder):
    """In a process of its own, which may have 64 descriptors."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    dataset = lookback.Dataset(folder, "a")
    with PrivateMemory() as memory:
        for _ in range(1420):
            frames = RNG.integers(256, size=(101, 84, 84), dtype=np.uint8)
            dataset.add(lookback.Episodes.from_columns({"obs": frames, "action": np.zeros(101)}))
        for _ in range(200):
            dataset.sample(256, stack=4)
        dataset.statistics("obs"), lookback.verify(folder)
    limit_row("private memory to write, sample, sum up and verify 1 GB, with 64 descriptors", memory.peak, 300, " MB")


def main():
    with tempfile.TemporaryDirectory() as name:
        header("Datasets and compression")
        for part in (adding, chunks, opening, compression):
            part(Path(name))
        limits_header("A large dataset")
        growing(Path(name))
        sys.stdout.flush()
        subprocess.run([sys.executable, "-m", "tests.benchmarks.datasets", Path(name, "large")], check=True)


if __name__ == "__main__":
    gigabyte(sys.argv[1])
