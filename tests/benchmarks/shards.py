"""Steps per second into and out of a ShardedReplay, beside a buffer in the same process."""

import numpy as np

import lookback
from lookback.interop.ray import ShardedReplay
from tests import local_ray
from tests.benchmarks.timing import race


def chunks():
    obs, steps = np.zeros((129, 17), np.float32), np.zeros(128, np.float32)
    return [
        lookback.SingleAgentEpisode(observations=obs, actions=steps, rewards=steps, len_lookback_buffer=0)
        for _ in range(16)
    ]


def measure():
    buffers = [lookback.ReplayBuffer(100_000), ShardedReplay(100_000, shards=2)]
    for replay in buffers:
        for _ in range(50):
            replay.add(chunks())
    print("\n## Shards\n\n| steps per second | in this process | 2 shards on this machine |\n|---|---|---|")
    work = {"added, 16 chunks of 128 at a time": (2048, lambda replay: (chunks, replay.add))}
    work |= {f"sampled, in batches of {n:,}": (n, lambda replay, n=n: lambda: replay.sample(n)) for n in (256, 8192)}
    for name, (steps, job) in work.items():
        times = race(dict(enumerate(map(job, buffers))), per=steps)
        print(
            f"| {name} | " + " | ".join(f"{round(1e6 / time, -3):,.0f}" for time in times.values()) + " |", flush=True
        )


def main():
    local_ray.run(["-m", "tests.benchmarks.shards"], check=True)


if __name__ == "__main__":
    local_ray.start()
    measure()
