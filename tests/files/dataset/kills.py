"""Recorders, editors and upgrades that are killed at random moments, or run out of room.

For a long run: `python -m tests.files.dataset.kills FOLDER KILLS`.
"""

import os
import random
import resource
import shutil
import signal
import sys
import time
from collections import Counter
from itertools import count
from pathlib import Path

import lookback
from lookback.recording import delivery
from tests.files.dataset.cameras import Camera, assert_in_step
from tests.files.dataset.writers import checked_ids

LENGTH = 12


def record(folder, report):
    """Each report says that one more episode has ended, and has been labelled."""
    delivery._SECONDS = 0.004
    env = lookback.record(Camera(LENGTH), into=lookback.Dataset(folder, "a", video=True))
    while True:
        env.reset()
        for _ in range(LENGTH):
            env.step(0)
        env.label(is_labelled=True)
        report()


def check_recorded(folder, before, reports):
    dataset = lookback.Dataset(folder)
    new = list(dataset[before:])
    for number, episode in enumerate(new):
        assert_in_step(episode.get_observations())
        first = number * (LENGTH + 1) + 1
        assert episode.get_rewards().tolist() == list(range(first, first + len(episode)))
        assert number >= reports or (episode.is_terminated and episode.custom_data["is_labelled"])
    assert reports <= len(new) <= reports + 1
    return len(dataset)


def edit(folder, report):
    """Edit n sets all rewards to n, or an extra, or a label, or moves the first episode to the end in two steps."""
    dataset = lookback.Dataset(folder, "a")
    for number in count(1):
        if number % 5 in (1, 2):
            dataset["reward" if number % 5 == 1 else "v"] = [number] * dataset.num_steps
        elif number % 5 == 3:
            dataset.labels["edit"] = number
        else:
            dataset.remove(0) if number % 5 == 4 else dataset.add(dataset.removed)
        report()


def edited_state(dataset):
    columns = dataset["reward"], dataset["v"], dataset.labels["edit"]
    return [set(column.tolist()) for column in columns], len(dataset.removed)


def state_after(edits):
    return [{max([n for n in range(edits + 1) if n % 5 == kind], default=0)} for kind in (1, 2, 3)], edits % 5 == 4


def set_up_edits(folder):
    dataset = lookback.Dataset(folder, "a")
    if not len(dataset):
        dataset.add(lookback.Episodes.from_columns({"obs": range(40), "action": range(40), "done": [0, 1] * 20}))
    dataset.add(dataset.removed)
    dataset["reward"] = dataset["v"] = [0] * 40
    dataset.labels["edit"] = 0


def upgrade(folder, report):
    lookback.Dataset(folder, "a").labels["upgraded"] = True
    report()
    time.sleep(99)


def reports_of(work, folder, seconds, room):
    """Run the work in a child, until a kill after so long, or until no file may pass the size `room`."""
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            if room is not None:
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
            work(folder, lambda: os.write(writing, b"."))
        except OSError:
            os._exit(3)
        finally:
            os._exit(1)
    os.close(writing)
    if room is None or work is upgrade:
        time.sleep(seconds)
        os.kill(pid, signal.SIGKILL)
    status = os.waitpid(pid, 0)[1]
    assert status == signal.SIGKILL or (room is not None and os.waitstatus_to_exitcode(status) == 3)
    with open(reading, "rb") as pipe:
        return len(pipe.read())


def kill(parent, kills, is_disk_full=False):
    rng, episodes, outcomes = random.Random(0), 0, Counter()
    folders = {work: Path(parent, work.__name__) for work in (record, edit, upgrade)}
    lookback.record(Camera(1), into=lookback.Dataset(folders[record], "a", video=True)).close()
    for _, work in zip(range(kills), list(folders) * kills, strict=False):
        folder = folders[work]
        if work is edit:
            set_up_edits(folder)
        elif work is upgrade:
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(Path(__file__).parent / "format_1", folder)
        room = max(path.stat().st_size for path in folder.iterdir()) + rng.randrange(30_000) if is_disk_full else None
        reports = reports_of(work, folder, rng.uniform(0, 0.04 if work is upgrade else 0.2), room)
        outcomes[f"{work.__name__}: cut off within a commit"] += (folder / "index.sqlite-journal").exists()
        outcomes[f"{work.__name__}: returned"] += reports
        lookback.verify(folder)
        if work is record:
            episodes = check_recorded(folder, episodes, reports)
        elif work is edit:
            assert edited_state(lookback.Dataset(folder)) in (state_after(reports), state_after(reports + 1))
        else:
            dataset = lookback.Dataset(folder, "a")
            assert "upgraded" in dataset.labels or not reports
            dataset.labels["upgraded"] = None  # The next writer goes on.
            assert checked_ids(dataset) == ["0-0", "0-1"]
    print(dict(outcomes))


if __name__ == "__main__":
    kill(sys.argv[1], int(sys.argv[2]), is_disk_full=sys.argv[3:] == ["full"])
