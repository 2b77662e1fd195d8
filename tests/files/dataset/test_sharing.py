"""No other use of a folder breaks a writer or a reader, and datasets do not wait for each other."""

import errno
import logging
import os
import pickle
import shutil
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import lookback
from lookback import Dataset, SingleAgentEpisode
from lookback.files.dataset import locks
from tests.files.dataset.writers import checked_ids, episode_of, files_in, finished, start
from tests.profile import IS_DEEP

fcntl = pytest.importorskip("fcntl")


@pytest.mark.slow
def test_writers_and_readers_beside_threads_that_copy_the_folder(tmp_path):
    adds = 1000 if IS_DEEP else 25
    assert finished(start("crowd(sys.argv[1], adds=int(sys.argv[2]))", tmp_path / "data", adds)).startswith(
        f"{3 * 2 * adds} episodes"
    )


def test_a_writer_keeps_its_lock_when_its_own_process_reads_the_index(tmp_path, monkeypatch):
    """Closing any descriptor of a file drops the POSIX locks that its process has on it."""
    code = """
from lookback.files.dataset import locks
locks._LONG_WAIT = 0
import logging
logging.basicConfig(stream=sys.stdout, format="%(message)s")
lookback.Dataset(sys.argv[1], "a").add(episode_of(1, 0))
print("added", flush=True)
"""
    dataset, others, sync = Dataset(tmp_path, "a"), [], os.fsync

    def back_up_and_sync(descriptor):
        if not others:
            files_in(tmp_path)
            others.append(start(code, tmp_path))
            assert "is waiting for another process or thread" in others[0].stdout.readline()
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", back_up_and_sync)
    dataset.add(episode_of(0, 0))
    assert finished(others[0]).endswith("added\n")
    assert checked_ids(Dataset(tmp_path)) == ["0-0", "1-0"]


class Told(logging.Handler):
    def __init__(self):
        super().__init__()
        self.messages, self.event = [], threading.Event()

    def emit(self, record):
        self.messages.append(record.getMessage())
        self.event.set()


@pytest.fixture
def told(monkeypatch):
    """What a dataset says of a wait, which it does at once."""
    monkeypatch.setattr(locks, "_LONG_WAIT", 0)
    logging.getLogger("lookback").addHandler(handler := Told())
    yield handler
    logging.getLogger("lookback").removeHandler(handler)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_open_cursor_holds_up_only_the_add_to_its_own_dataset(tmp_path, told):
    held, other = Dataset(tmp_path / "held", "a"), Dataset(tmp_path / "other", "a")
    held.add([episode_of(0, 0), episode_of(0, 1), episode_of(0, 2)])
    with ThreadPoolExecutor(1) as pool, closing(sqlite3.connect(tmp_path / "held/index.sqlite")) as connection:
        cursor = connection.execute("SELECT * FROM entries")
        adding = pool.submit(held.add, episode_of(0, 3))
        assert told.event.wait(300)
        other.add(episode_of(1, 0))
        assert checked_ids(other) == ["1-0"]
        assert len(Dataset(tmp_path / "held")) == 3
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
        assert not adding.done()
        cursor.close()
        adding.result()
    assert len(held) == 4
    assert told.messages[0].partition(" is ")[2] == (
        "waiting for another SQLite connection to let go of its index.sqlite, such as one with an open cursor"
    )


def test_a_backup_that_takes_the_shared_lock_lets_readers_in_and_holds_writers_off(tmp_path, told):
    dataset = Dataset(tmp_path, "a")
    dataset.add(episode_of(0, 0))
    descriptor = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    with ThreadPoolExecutor(1) as pool:
        adding = pool.submit(dataset.add, episode_of(0, 1))
        assert told.event.wait(300)
        seen = checked_ids(Dataset(tmp_path))
        os.close(descriptor)
        adding.result()
    assert seen == ["0-0"]
    assert checked_ids(dataset) == ["0-0", "0-1"]


def test_a_file_system_with_no_flock_still_works(tmp_path, monkeypatch):
    def unsupported(descriptor, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    Dataset(tmp_path, "a").add(episode_of(0, 0))
    assert checked_ids(Dataset(tmp_path)) == ["0-0"]


def paying(*rewards):
    steps = len(rewards)
    return SingleAgentEpisode(
        observations=[0] * (steps + 1), actions=[0] * steps, rewards=list(rewards), len_lookback_buffer=0
    )


@pytest.mark.parametrize("grown", [[], [paying(14, 14), paying(16), paying(27)]], ids=["less", "more"])
def test_a_copy_that_grew_apart_is_another_dataset(tmp_path, grown):
    dataset = Dataset(tmp_path / "original", "a")
    dataset.add(paying(0))
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    dataset.add([paying(1), paying(2, 2)])
    Dataset(tmp_path / "copy", "a").add(grown)
    pickled = pickle.dumps(dataset)
    shutil.rmtree(tmp_path / "original")
    (tmp_path / "copy").rename(tmp_path / "original")
    before = files_in(tmp_path / "original")
    for use in (dataset.refresh, lambda: dataset[1], lambda: dataset.add(paying(5)), lambda: pickle.loads(pickled)):
        with pytest.raises(ValueError, match="no longer holds the dataset that was opened there"):
            use()
    assert dataset.returns.tolist() == [0, 1, 4]
    assert files_in(tmp_path / "original") == before


def test_a_copy_that_only_grew_on_is_the_same_dataset(tmp_path):
    dataset = Dataset(tmp_path / "original", "a")
    dataset.add(paying(1))
    Dataset(shutil.copytree(tmp_path / "original", tmp_path / "copy"), "a").add(paying(2))
    shutil.rmtree(tmp_path / "original")
    (tmp_path / "copy").rename(tmp_path / "original")
    dataset.refresh()
    assert dataset.returns.tolist() == [1, 2]


def test_an_index_that_was_deleted_is_not_made_anew(tmp_path):
    dataset = Dataset(tmp_path, "a")
    dataset.add(paying(1))
    (tmp_path / "index.sqlite").unlink()
    for use in (dataset.refresh, lambda: dataset.add(paying(2))):
        with pytest.raises(FileNotFoundError, match=r"index\.sqlite"):
            use()
    assert not (tmp_path / "index.sqlite").exists()


@pytest.mark.parametrize("litter", [".DS_Store", "._demos", "Thumbs.db", "desktop.ini", ".gitkeep", "lost+found"])
def test_what_a_system_leaves_in_a_folder_does_not_count(tmp_path, litter):
    (tmp_path / litter).write_text("left here")
    with pytest.raises(FileNotFoundError, match="holds no dataset"):
        Dataset(tmp_path)
    Dataset(tmp_path, "a").add(paying(1))
    assert lookback.load(tmp_path).returns.tolist() == [1]
    assert (tmp_path / litter).read_text() == "left here"


def test_a_path_that_names_a_host_opens(tmp_path, monkeypatch):
    """As a URI, the path of a Windows share would have a host, which SQLite refuses."""
    monkeypatch.setattr(Path, "as_uri", lambda path: f"file://server{path}")
    folder = f"/{tmp_path}/de?mos#%20"
    Dataset(folder, "a").add(paying(1))
    assert Dataset(folder).returns.tolist() == [1]


def test_a_path_that_is_too_long_for_sqlite_says_so(tmp_path):
    def of_size(size):
        return f"{tmp_path.resolve()}/{'a' * 200}/{'b' * (size - len(str(tmp_path.resolve())) - 202)}"

    Dataset(of_size(491), "a").add(paying(1))
    os.rename(of_size(491), of_size(492))
    os.symlink(of_size(492), tmp_path / "link")
    for use in (
        Dataset,
        lookback.load,
        lookback.verify,
        lambda _: Dataset(tmp_path / "link"),
        lambda p: Dataset(p, "a"),
    ):
        with pytest.raises(OSError, match="too long: expected at most 491 bytes, as SQLite needs, found 492"):
            use(of_size(492))
    with pytest.raises(OSError, match="too long"):
        Dataset(of_size(493), "a")
    assert not os.path.exists(of_size(493))


def test_on_macos_an_add_and_a_save_flush_the_drive(tmp_path, monkeypatch):
    flushed, statements, connect = set(), [], sqlite3.connect

    def traced_connection(*args, **options):
        connection = connect(*args, **options)
        connection.set_trace_callback(statements.append)
        return connection

    dataset = Dataset(tmp_path / "data", "a")
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, call: flushed.add((os.fstat(descriptor).st_ino, call)))
    monkeypatch.setattr(sqlite3, "connect", traced_connection)
    dataset.add(paying(1))
    lookback.save(tmp_path / "saved", np.ones(3))
    paths = [*tmp_path.glob("data/*.npy"), tmp_path / "data", tmp_path / "saved", tmp_path]
    assert flushed == {(path.stat().st_ino, 51) for path in paths}
    assert "PRAGMA fullfsync = ON" in statements
