"""Episodes whose every value follows from their id, and processes that add them."""

import contextlib
import os
import random
import select
import subprocess
import sys
import threading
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
        reports = os.read(reading, 2) if writer % 2 else b""  # Every other writer gets to finish an add.
        time.sleep(rng.uniform(0, 0.06))
        os.kill(pid, 9)
        assert os.waitpid(pid, 0)[1] == 9
        with open(reading, "rb") as pipe:
            returned = int([0, *(reports + pipe.read()).split()][-1])
        journals += os.path.exists(os.path.join(folder, "index.sqlite-journal"))
        dataset = lookback.Dataset(folder, "a", compress=True)
        ids = checked_ids(dataset[kept:])
        assert len(ids) in (returned, returned + 2) and ids == [f"{writer}-{number}" for number in range(len(ids))]
        kept = len(dataset)
        lookback.verify(folder)
    print(len(checked_ids(dataset)), "episodes;", journals, "kills left a journal")


def crowd(folder, adds=None, seconds=None):
    """Three writers and two readers, for so many adds each or so long. In each process a thread copies the folder."""
    lookback.Dataset(folder, "a", compress=True)
    until = float("inf") if seconds is None else time.monotonic() + seconds
    calls = [f"add_until({folder!r}, {writer}, {adds}, float('{until}'))" for writer in range(3)]
    processes = [start(f"back_up({folder!r}); {call}") for call in [*calls, *[f"read_on({folder!r})"] * 2]]
    outputs = [finished(process).split() for process in processes]  # That closes each one's input in turn.
    lookback.verify(folder)
    ids = checked_ids(lookback.Dataset(folder))
    for writer, (returned,) in enumerate(outputs[:3]):
        assert [id_ for id_ in ids if id_[0] == str(writer)] == [f"{writer}-{n}" for n in range(int(returned))]
    for seen in outputs[3:]:
        assert seen == ids
    print(len(ids), "episodes; by writer:", *[returned for (returned,) in outputs[:3]])


def back_up(folder):
    """Start a thread that reads every file of the folder, again and again."""

    def copy():
        while True:
            with contextlib.suppress(FileNotFoundError):
                files_in(folder)

    threading.Thread(target=copy, daemon=True).start()


def add_until(folder, writer, adds, until):
    dataset, added = lookback.Dataset(folder, "a"), 0
    while added // 2 != adds and time.monotonic() < until:
        dataset.add([episode_of(writer, added), episode_of(writer, added + 1)])
        added += 2
    print(added)


def read_on(folder):
    """Check each episode as it comes, until the input is closed, and print their ids."""
    dataset, seen, is_last = lookback.Dataset(folder), [], False
    while not is_last:
        is_last = bool(select.select([sys.stdin], [], [], 0)[0])
        dataset.refresh()
        seen += checked_ids(dataset[len(seen) :])
    print(*seen)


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
