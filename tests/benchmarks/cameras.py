"""Cameras beside the real LeRobot, on the frames of any videos; and one very long episode.

Run `HF_HUB_OFFLINE=1 python -m tests.benchmarks.cameras VIDEO...` where LeRobot and torchcodec are installed.
"""

import logging
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np

import lookback
from tests.benchmarks.timing import PrivateMemory, figure, header, limit_row, limits_header, row

FPS, KEY, RNG = 30, "observation.images.front", np.random.default_rng(0)


def cpu_seconds():
    """Of all threads, and of the child processes that have ended."""
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def cpu_race(jobs, rounds):
    """The median microseconds of CPU time for each job. They take turns, and the first round only warms up."""
    found = {name: [] for name in jobs}
    for number in range(rounds + 1):
        for name, job in jobs.items():
            start = cpu_seconds()
            job(number)
            found[name].append(cpu_seconds() - start)
    return {name: np.median(own[1:]) * 1e6 for name, own in found.items()}


def record_ours(folder, takes):
    with lookback.Dataset(folder, "a", video=True) as dataset:
        collector, state = lookback.Collector(into=dataset), np.zeros(26, np.float32)
        for frames in takes:
            collector.reset({"front": frames[0], "state": state})
            for t in range(1, len(frames) + 1):
                obs = {"front": frames[min(t, len(frames) - 1)], "state": state}
                collector.step(state, obs, 0.0, t == len(frames), False)


def record_theirs(folder, takes):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    vector = {"dtype": "float32", "shape": (26,), "names": None}
    camera = {"dtype": "video", "shape": takes[0][0].shape, "names": ["height", "width", "channels"]}
    features = {KEY: camera, "observation.state": vector, "action": vector}
    longest = max(map(len, takes))  # With a shorter queue, it drops the frames that come faster than it encodes.
    dataset = LeRobotDataset.create(
        "local/cameras", FPS, features, root=folder, streaming_encoding=True, encoder_queue_maxsize=longest + 1
    )
    state = np.zeros(26, np.float32)
    for frames in takes:
        for frame in frames:
            dataset.add_frame({KEY: frame, "observation.state": state, "action": state, "task": "pick"})
        dataset.save_episode()
    dataset.finalize()


def psnr(found, frames):
    errors = [np.mean((own.astype(np.float32) - frame) ** 2) for own, frame in zip(found, frames, strict=True)]
    return 10 * np.log10(255**2 / np.mean(errors))


def beside_lerobot(parent, takes):
    import torch
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    torch.set_num_threads(1)
    frames = [frame for own in takes for frame in own]
    header("Cameras")
    jobs = {
        "ours": lambda number: record_ours(parent / f"ours {number}", takes),
        "LeRobot's streaming encoder": lambda number: record_theirs(parent / f"LeRobot {number}", takes),
    }
    row("recording a frame", {name: own / len(frames) for name, own in cpu_race(jobs, 3).items()}, 3)

    ours, offsets = lookback.Dataset(parent / "ours 0"), {"obs": [-1, 0], "action": range(16)}
    deltas = {KEY: [-1 / FPS, 0], "observation.state": [-1 / FPS, 0], "action": [t / FPS for t in range(16)]}
    options = {"root": parent / "LeRobot 0", "video_backend": "torchcodec", "return_uint8": True}
    theirs = LeRobotDataset("local/cameras", delta_timestamps=deltas, **options)
    jobs = {
        "ours": lambda _: ours.sample(64, keys=["obs", "action"], offsets=offsets, pad="repeat", rng=RNG),
        "LeRobot with torchcodec": lambda _: torch.utils.data.default_collate(
            [theirs[at] for at in RNG.integers(len(theirs), size=64).tolist()]
        ),
    }
    row("64 rows of 2 frames and 16 actions", cpu_race(jobs, 15), 3)

    plain = LeRobotDataset("local/cameras", **options)
    decoded = {
        "ours": (ours.get([at], keys=["obs.front"])["obs"]["front"][0] for at in range(len(frames))),
        "LeRobot": (plain[at][KEY].permute(1, 2, 0).numpy() for at in range(len(frames))),
    }
    print("\n| whole folder | times smaller than raw | PSNR, dB |\n|---|---|---|")
    for name, found in decoded.items():
        size = sum(path.stat().st_size for path in (parent / f"{name} 0").rglob("*") if path.is_file())
        print(f"| {name} | {figure(len(frames) * frames[0].nbytes / size)} | {psnr(found, frames):.1f} |")


def long_episode(folder, path, steps=10_000):
    """In a process of its own. The two cameras show a video forth and back."""

    def observation(t):
        frame = frames[abs((t + len(frames) - 1) % (2 * len(frames) - 2) - len(frames) + 1)]
        return {"front": frame, "wrist": frame[::-1], "t": t}

    frames, seconds = np.load(path, mmap_mode="r"), []
    with PrivateMemory() as memory:
        with lookback.Dataset(Path(folder, "recorded"), "a", video=True) as dataset:
            collector = lookback.Collector(into=dataset)
            collector.reset(observation(0))
            for t in range(1, steps + 1):
                start = time.perf_counter()
                collector.step(t, observation(t), 0.0, t == steps, False, {"t": t})
                seconds.append(time.perf_counter() - start)
        copy = lookback.convert(Path(folder, "recorded"), Path(folder, "copy"))
        for start in range(0, steps, 16):
            if copy.get(range(start, start + 16), keys=["obs"])["obs"]["t"][0] != start:
                raise RuntimeError("the copy has other steps")
    limits_header(f"An episode of {steps:,} steps with two cameras of {frames.shape[1]} by {frames.shape[2]}")
    limit_row("private memory to record, convert and read it", memory.peak, 300, " MB")
    for name, share in ("the median step", 50), ("the 99th percentile", 99), ("the slowest step", 100):
        limit_row(name, np.percentile(seconds, share) * 1000, unit=" ms")


def main(paths):
    logging.disable(logging.WARNING)
    takes = [[frame.to_ndarray(format="rgb24") for frame in av.open(path).decode(video=0)] for path in paths]
    with tempfile.TemporaryDirectory() as name:
        beside_lerobot(Path(name), takes)
        np.save(Path(name, "frames.npy"), takes[0])
        sys.stdout.flush()
        code = "import sys; from tests.benchmarks.cameras import long_episode; long_episode(*sys.argv[1:])"
        subprocess.run([sys.executable, "-c", code, name, Path(name, "frames.npy")], check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
