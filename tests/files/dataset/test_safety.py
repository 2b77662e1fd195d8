"""What `add` returned from is kept, whatever comes next, and damage does not go unseen."""

import contextlib
import gc
import os
import shutil
import sqlite3
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Discrete

import lookback
from lookback import Dataset
from lookback.errors import CorruptFileError
from tests.files.dataset.cameras import filmed
from tests.files.dataset.writers import checked_ids, episode_of, files_in, finished, start
from tests.interrupts import interrupted
from tests.profile import IS_DEEP


def test_writers_that_are_killed(tmp_path):
    output = finished(start("kill_writers(sys.argv[1], int(sys.argv[2]))", tmp_path / "data", 200 if IS_DEEP else 12))
    assert int(output.split()[0]) > 0


@pytest.mark.slow
@pytest.mark.parametrize("is_disk_full", [False, True], ids=["killed", "out of room"])
def test_recorders_editors_and_upgrades_that_are_cut_off(tmp_path, is_disk_full):
    code = f"from tests.files.dataset.kills import kill; kill(sys.argv[1], {300 if IS_DEEP else 9}, {is_disk_full})"
    assert "edit: returned" in finished(start(code, tmp_path))


def test_four_writers_create_the_folder_at_once_beside_a_reader(tmp_path):
    folder = tmp_path / "new" / "data"
    code = "lookback.Dataset; print(flush=True); input(); write(sys.argv[1], int(sys.argv[2]), 15)"
    writers = [start(code, folder, writer) for writer in range(4)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        print(file=writer.stdin, flush=True)
    reader, seen = None, []
    while any(writer.poll() is None for writer in writers):
        with contextlib.suppress(FileNotFoundError):
            reader = Dataset(folder) if reader is None else reader
        if reader is not None:
            reader.refresh()
            seen += checked_ids(reader[len(seen) :])
            assert len(seen) % 2 == 0
    list(map(finished, writers))
    lookback.verify(folder)
    ids = checked_ids(Dataset(folder))
    assert ids[: len(seen)] == seen
    for writer in range(4):
        assert [id_ for id_ in ids if id_[0] == str(writer)] == [f"{writer}-{number}" for number in range(30)]


def test_threads_share_one(tmp_path):
    dataset = Dataset(tmp_path, "a")

    def work(writer):
        for number in range(10):
            dataset.add(episode_of(writer, number))
            assert f"{writer}-{number}" in dataset.table("episode")["id"]
            batch = dataset.sample(8)
            assert (batch["next_obs"]["t"] == batch["obs"]["t"] + 1).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert len(set(checked_ids(dataset))) == 40


def test_a_fork_beside_a_thread_that_adds(tmp_path):
    code = """
import threading
write(sys.argv[1], 0, 1)
thread = threading.Thread(target=write, args=(sys.argv[1], 1, 40))
thread.start()
for child in range(2, 7):
    time.sleep(0.02)
    if not os.fork():
        write(sys.argv[1], child, 1)
        os._exit(0)
    assert os.wait()[1] == 0
"""
    finished(start(code, tmp_path))
    assert len(checked_ids(Dataset(tmp_path))) == 2 + 80 + 10


@pytest.mark.slow
@pytest.mark.parametrize("side", [4, 64], ids=["index", "leaf"])
def test_no_room_for_a_file_to_grow(tmp_path, side):
    code = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
dataset, side = lookback.Dataset(sys.argv[1], "a"), int(sys.argv[2])
resource.setrlimit(resource.RLIMIT_FSIZE, (70_000, -1))
try:
    for number in count():
        before = files_in(sys.argv[1])
        dataset.add(episode_of(0, number, side))
except OSError:
    assert files_in(sys.argv[1]) == before and len(dataset) == number
resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
dataset.add(episode_of(0, number, side))
print(number + 1)
"""
    added = int(finished(start(code, tmp_path, side)))
    lookback.verify(tmp_path)
    assert added > 3 and list(Dataset(tmp_path)) == [episode_of(0, number, side) for number in range(added)]


@pytest.mark.slow
@pytest.mark.parametrize("earlier", [0, 1], ids=["first", "later"])
def test_an_add_that_is_interrupted_is_wholly_in_or_out(earlier):
    def small(number):
        return lookback.SingleAgentEpisode(
            str(number), observations=[number, 1], actions=[0], rewards=[1], len_lookback_buffer=0
        ).finalize()

    def make():
        dataset = Dataset(os.path.join(folder, str(next(names))), "a")
        dataset.add(list(map(small, range(earlier))))
        return dataset

    names, found, more = count(), set(), lookback.Episodes([small(5), small(6)])
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as folder:  # No slow syncs.
        for dataset in interrupted(make, lambda dataset: dataset.add(more)):
            found.add(seen := len(dataset) - earlier)
            dataset.add(small(7))
            assert dataset["obs"].tolist() == [*range(earlier), *[5, 6][:seen], 7]
    assert found == {0, 2}


def test_a_write_from_within_a_write_is_an_error_and_no_wait(tmp_path, monkeypatch):
    dataset = Dataset(tmp_path, "a")
    monkeypatch.setattr(os, "fsync", lambda descriptor: dataset.add(episode_of(1, 1)))
    with pytest.raises(RuntimeError, match="from within a call"):
        dataset.add(episode_of(0, 0))
    assert not len(Dataset(tmp_path))


@pytest.mark.parametrize(("of_folder", "of_files"), [("555", "555"), ("777", "555"), ("555", "777")])
def test_a_reader_with_few_rights_where_a_writer_died_within_its_commit(of_folder, of_files):
    code = """
import shutil, sqlite3
live, folder, of_folder, of_files = sys.argv[1:]
write(live, 0, 2)
checked_ids(lookback.Dataset(live))
connection = sqlite3.connect(f"{live}/index.sqlite")
connection.executescript("PRAGMA cache_size = 1; BEGIN; DELETE FROM summary; UPDATE entries SET id = zeroblob(99999)")
shutil.copytree(live, folder)
assert os.path.getsize(f"{folder}/index.sqlite-journal")
for path in Path(folder).iterdir():
    path.chmod(int(of_files, 8))
Path(folder).chmod(int(of_folder, 8))
lookback.verify(live + "/../empty")
if not os.getuid():
    os.setuid(65534)
lookback.verify(folder)
print(*checked_ids(lookback.Dataset(folder)))
try:
    lookback.Dataset(folder, "a")
except PermissionError:
    print("refused")
"""
    with tempfile.TemporaryDirectory() as parent:
        os.chmod(parent, 0o755)
        Dataset(f"{parent}/empty", "a")
        process = start(code, f"{parent}/live", f"{parent}/data", of_folder, of_files)
        assert finished(process) == "0-0 0-1 0-2 0-3\nrefused\n"


@pytest.fixture
def stored(tmp_path):
    episodes = [episode_of(0, number) for number in range(3)]
    for episode in episodes:
        episode.action_space = Discrete(9)
    Dataset(tmp_path, "a", compress=True).add(episodes)
    return episodes


def curated(folder):
    """A dataset with video, ragged items, joined chunks, edits and a removed episode. It gives all its episodes."""
    dataset, whole = Dataset(folder, "a", video=True), filmed(0, 12, infos=[{"t": t} for t in range(13)])
    for chunk in (whole[:5], filmed(50, 2), whole[5:], filmed(70, 3)):
        dataset.add(chunk)
    dataset["words"] = [np.arange(step % 3 + 1) for step in range(17)]
    dataset.labels["task"] = "pick"
    dataset.remove(1)
    return [*dataset, *dataset.removed]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["compressed", "curated", "format 1"])
def test_flipped_bytes_and_cut_files_are_found_or_change_nothing(tmp_path, kind, request):
    rng, outcomes = np.random.default_rng(0), []
    if kind == "format 1":
        stored = list(Dataset(shutil.copytree(Path(__file__).parent / "format_1", tmp_path, dirs_exist_ok=True)))
    else:
        stored = curated(tmp_path) if kind == "curated" else request.getfixturevalue("stored")
    for name, whole in files_in(tmp_path).items():
        used = np.flatnonzero(np.frombuffer(whole, np.uint8))
        places = range(len(whole)) if IS_DEEP else [*rng.choice(used, 250 if "sqlite" in name else 20), 18, 19, 63, 71]
        flips = [whole[:at] + bytes([whole[at] ^ 1 << rng.integers(8)]) + whole[at + 1 :] for at in places]
        for damaged in [*flips, *(whole[:size] for size in (0, 50, len(whole) // 2, len(whole) - 1)), None]:
            (tmp_path / name).unlink() if damaged is None else (tmp_path / name).write_bytes(damaged)
            try:
                lookback.verify(tmp_path)
            except CorruptFileError:
                outcomes.append("found")
            else:
                assert "sqlite" in name and [*Dataset(tmp_path), *Dataset(tmp_path).removed] == stored
        (tmp_path / name).write_bytes(whole)
    assert len(outcomes) > 400


def test_verify_names_the_episodes_that_are_hit(tmp_path, stored):
    (rewards,) = tmp_path.glob("*.reward.npy")
    np.load(rewards, mmap_mode="r+")[2] = 9
    with pytest.raises(CorruptFileError, match=r"damaged in 1 episode: 1 \(id '0-1'\)$"):
        lookback.verify(tmp_path)
    os.truncate(rewards, rewards.stat().st_size - 1)
    with pytest.raises(CorruptFileError, match=r"2 episodes: 1 \(id '0-1'\), 2 \(id '0-2'\)$"):
        lookback.verify(tmp_path)
    before = files_in(tmp_path)
    for mode in "ra":
        with pytest.raises(CorruptFileError, match=r"reward\.npy is cut off or missing: expected 6 rows, found 5"):
            Dataset(tmp_path, mode)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("mode", "ra")
def test_foreign_newer_and_emptied_indices_are_left_alone(tmp_path, stored, mode):
    def refused(match):
        before = files_in(tmp_path)
        with pytest.raises(CorruptFileError, match=match):
            Dataset(tmp_path, mode)
        assert files_in(tmp_path) == before

    index = tmp_path / "index.sqlite"
    with contextlib.closing(sqlite3.connect(index)) as connection:
        connection.execute("PRAGMA user_version = 3")
        refused("format version 3.*upgrade")
        connection.execute("PRAGMA application_id = 5")
        refused("someone else's")
    index.write_bytes(b"")
    refused("cut off")
    index.write_text("Dear diary" * 99)
    refused("someone else's")
    index.unlink()
    refused("has lost its index")


def test_letting_go_of_locks_and_files_runs_no_python_code_that_could_swallow_a_ctrl_c(tmp_path):
    """Python prints and drops whatever a finalizer or the callback of a weak reference raises."""
    finalizers = []

    def note(frame, event, _):
        code = frame.f_code
        if code.co_name in ("__call__", "remove", "_remove") and "weakref" in os.path.basename(code.co_filename):
            finalizers.append(code.co_name)

    dataset, previous = Dataset(tmp_path, "a"), sys.gettrace()
    gc.collect()
    sys.settrace(note)
    try:
        dataset.add(episode_of(0, 0))
        dataset.sample(2)
        dataset["v"] = np.zeros(len(dataset["reward"]))
        dataset.close()
    finally:
        sys.settrace(previous)
    assert finalizers == []


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_file_stays_mapped_until_the_last_reader_is_closed(tmp_path):
    writer = Dataset(tmp_path, "a")
    writer.add(episode_of(0, 0))
    writer.close()
    first, second = Dataset(tmp_path), Dataset(tmp_path)
    first.close()
    gc.collect()
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    second.close()
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
