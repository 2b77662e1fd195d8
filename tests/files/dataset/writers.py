"""Episodes whose every value follows from their id, and processes that add them."""

import os
import random
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import numpy as np

import lookback


def episode_of(writer, number, side=32):
    rng = np.random.default_rng([writer, number])
    steps = 1 + number % 7
    return lookback.SingleAgentEpisode(
        f"{writer}-{number}",
        observations={
            "frame": rng.integers(3, size=(steps + 1, side, side), dtype=np.uint8),
            "t": np.arange(steps + 1),
        },
        infos=[{"t": t} for t in range(steps + 1)],
        actions=rng.integers(9, size=steps),
        rewards=rng.random(steps),
        extra_model_outputs={"said": [f"word {t}" for t in range(steps)]},
        terminated=True,
        len_lookback_buffer=0,
    ).finalize()


def checked_ids(dataset):
    """Those of its episodes, which must all be as they were made."""
    episodes = list(dataset)
    assert episodes == [episode_of(*map(int, episode.id_.split("-"))) for episode in episodes]
    return [episode.id_ for episode in episodes]


def write(folder, writer, adds=None, report=lambda number: None):
    """Each add has two episodes."""
    dataset = lookback.Dataset(folder, "a", compress=True)
    for number in count(0, 2) if adds is None else range(0, 2 * adds, 2):
        dataset.add([episode_of(writer, number), episode_of(writer, number + 1)])
        report(number + 2)


def kill_writers(folder, kills):
    """Fork so many writers in turn, and kill each at a random moment. It prints how many died within a commit."""
    rng, kept, journals = random.Random(0), 0, 0
    lookback.Dataset  # noqa: B018 (imported once, and not in each writer)
    for writer in range(kills):
        reading, writing = os.pipe()
        if not (pid := os.fork()):
            try:
                write(folder, writer, report=lambda number: os.write(writing, b"%d " % number))  # noqa: B023
            finally:
                os._exit(1)
        os.close(writing)
        time.sleep(rng.uniform(0, 0.06))
        os.kill(pid, 9)
        assert os.waitpid(pid, 0)[1] == 9
        with open(reading, "rb") as pipe:
            returned = int([0, *pipe.read().split()][-1])
        journals += os.path.exists(os.path.join(folder, "index.sqlite-journal"))
        dataset = lookback.Dataset(folder, "a", compress=True)
        ids = checked_ids(dataset[kept:])
        assert len(ids) in (returned, returned + 2) and ids == [f"{writer}-{number}" for number in range(len(ids))]
        kept = len(dataset)
        lookback.verify(folder)
    print(len(checked_ids(dataset)), "episodes;", journals, "kills left a journal")


def start(code, *arguments, prefix=()):
    """A process that runs some code, with this module's names."""
    command = [
        *prefix,
        sys.executable,
        "-c",
        f"from tests.files.dataset.writers import *\n{code}",
        *map(str, arguments),
    ]
    return subprocess.Popen(
        command, cwd=Path(__file__).parents[3], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def finished(process):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0
    return output


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}
