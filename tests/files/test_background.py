"""`save(..., background=True)`."""

import errno
import os
import random
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import Future
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

import lookback
from lookback import Collector, ReplayBuffer
from lookback.files import archive
from lookback.replay import frozen
from tests.plain import plain
from tests.profile import IS_DEEP


@pytest.fixture
def small_blocks(monkeypatch):
    for name, size in ("_BLOCK_BYTES", 64), ("_READ_BYTES", 256), ("_LEAST_BYTES", 1):
        monkeypatch.setattr(frozen, name, size)


@pytest.fixture
def gate(monkeypatch):
    """Saves in the background wait until it is set."""
    event, write = threading.Event(), archive.write

    def waiting(*arguments):
        if threading.current_thread() is not threading.main_thread():
            event.wait(60)
        write(*arguments)

    monkeypatch.setattr(archive, "write", waiting)
    yield event
    event.set()


@pytest.fixture
def full_disk(monkeypatch):
    """For saves in the background."""
    write = archive.write

    def failing(*arguments):
        if threading.current_thread() is not threading.main_thread():
            raise OSError(errno.ENOSPC, "No space left on device")
        write(*arguments)

    monkeypatch.setattr(archive, "write", failing)


class Actor:
    """It writes to a replay buffer in every way that there is."""

    def __init__(self, seed, envs, compress):
        self.rng, self.envs = np.random.default_rng(seed), envs
        self.replay = ReplayBuffer(50, alpha=0.5, seed=0, compress=compress)
        self.direct, self.drained = [
            Collector(envs, autoreset_mode="Disabled", into=own) for own in (self.replay, None)
        ]
        for collector in self.direct, self.drained:
            collector.reset(self.obs())

    def obs(self):
        return {"frame": self.rng.integers(256, size=(self.envs, 1100), dtype=np.uint8), "x": self.numbers()}

    def numbers(self):
        return self.rng.random(self.envs, np.float32)

    def act(self):
        rng, replay = self.rng, self.replay
        for collector in self.direct, self.drained:
            ended = rng.random(self.envs) < 0.2
            collector.step(self.numbers(), self.obs(), self.numbers(), ended, ended & False, v=self.numbers())
            if ended.any() or rng.random() < 0.1:
                collector.reset(self.obs())
        if rng.random() < 0.2:
            replay.add(self.drained.drain())
        ids = replay.sample(3)["id"]
        replay.update(ids, v=rng.random(3, np.float32), reward=rng.random(3, np.float32))
        replay.update_priorities(ids, rng.random(3))


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize("before", [3, 60])
def test_the_file_has_the_buffer_as_it_was_at_the_call(tmp_path, small_blocks, gate, compress, envs, before):
    actor, saves = Actor(before, envs, compress), []
    for name in "ab":
        for _ in range(before):
            actor.act()
        saves.append((name, actor.replay.fork(), lookback.save(tmp_path / name, actor.replay, background=True)))
    for _ in range(70):
        actor.act()
    gate.set()
    for name, expected, future in saves:
        assert future.result() is None
        assert lookback.load(tmp_path / name) == expected
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]


@pytest.mark.parametrize("envs", [1, 4])
def test_a_recorder_that_takes_the_fast_path_sets_rows_aside(tmp_path, small_blocks, gate, envs):
    replay = ReplayBuffer(400, seed=0)
    env = lookback.record(gym.make_vec("CartPole-v1", envs), into=replay)
    env.reset(seed=0)
    env.action_space.seed(0)
    for step in range(900):
        env.step(env.action_space.sample())
        if step == 450:
            expected, future = replay.fork(), lookback.save(tmp_path / "a", replay, background=True)
    gate.set()
    future.result()
    assert lookback.load(tmp_path / "a") == expected


def test_a_writer_ahead_of_a_save_pauses_once_per_switch_interval(tmp_path, small_blocks, gate, monkeypatch):
    pauses = []
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, sleep=pauses.append)
    monkeypatch.setattr(frozen, "time", clock)
    actor = Actor(0, 3, False)
    for _ in range(60):
        actor.act()
    future = lookback.save(tmp_path / "a", actor.replay, background=True)
    actor.act()
    actor.act()
    assert len(pauses) == 1
    clock.now += sys.getswitchinterval()
    actor.act()
    assert len(pauses) == 2
    gate.set()
    future.result()
    clock.now += 1
    actor.act()
    assert len(pauses) == 2


@pytest.mark.parametrize("compress", [False, True])
def test_a_save_equals_a_fork_while_another_thread_writes(tmp_path, small_blocks, compress):
    actor, stop = Actor(0, 3, compress), threading.Event()
    actor.act()

    def act():
        while not stop.is_set():
            actor.act()

    thread, interval = threading.Thread(target=act), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    thread.start()
    try:
        for _ in range(10):
            with actor.replay._guard.lock:
                expected, future = actor.replay.fork(), lookback.save(tmp_path / "a", actor.replay, background=True)
            future.result()
            assert lookback.load(tmp_path / "a") == expected
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert actor.replay["step_id"][0] > 0


def test_other_values_are_as_they_were_at_the_call(tmp_path, gate):
    episode = lookback.SingleAgentEpisode(observations=[0, 1], actions=[0], rewards=[1], len_lookback_buffer=0)
    value = {"array": np.zeros(2), "list": [{"a": {1}}], "rng": np.random.default_rng(0), "episode": episode}
    future = lookback.save(tmp_path / "a", value, background=True)
    assert isinstance(future, Future) and not future.done() and not future.cancel()
    value["array"] += 1
    value["list"][0]["a"].add(2)
    episode.add_env_step(2, 0, 1)
    draw = value["rng"].random()
    gate.set()
    future.result()
    found = lookback.load(tmp_path / "a")
    assert plain([found["array"], len(found["episode"])]) == [[0, 0], 1]
    assert (found["list"], found["rng"].random()) == ([{"a": {1}}], draw)


def test_weights_are_as_they_were_at_the_call(tmp_path, gate):
    weight = pytest.importorskip("torch").zeros(2)
    future = lookback.save(tmp_path / "a", {"weight": weight}, background=True)
    weight += 1
    gate.set()
    future.result()
    assert lookback.load(tmp_path / "a")["weight"].tolist() == [0, 0]


def test_saves_to_one_path_land_in_order(tmp_path, gate):
    futures = [lookback.save(tmp_path / "a", number, background=True) for number in range(5)]
    threading.Timer(0.05, gate.set).start()
    lookback.save(tmp_path / "a", "last")
    assert all(future.done() for future in futures)
    assert lookback.load(tmp_path / "a") == "last"
    futures = [lookback.save(tmp_path / "a", np.zeros(size), background=True) for size in (3_000_000, 1)]
    assert [future.result() for future in futures] == [None, None]
    assert len(lookback.load(tmp_path / "a")) == 1


def test_a_relative_path_is_that_of_the_call(tmp_path, gate, monkeypatch):
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path)
    future = lookback.save("a", 1, background=True)
    monkeypatch.chdir("other")
    gate.set()
    future.result()
    assert lookback.load(tmp_path / "a") == 1


def test_what_has_no_plain_form_is_refused_at_the_call(tmp_path):
    with pytest.raises(TypeError, match=r"value\['x'\], of type object, has no plain form"):
        lookback.save(tmp_path / "a", {"x": object()}, background=True)
    with pytest.raises(TypeError, match=r"value\[0\], of type object, has no plain form"):
        lookback.save(tmp_path / "a", {object()}, background=True)
    with pytest.raises(TypeError, match="background"):
        lookback.save(tmp_path / "a", 1, background="yes")
    assert not os.listdir(tmp_path)


def test_the_warning_of_what_is_left_out_points_at_the_call(tmp_path):
    with pytest.warns(UserWarning, match=r"not saved.*value\['x'\]") as caught:
        line = sys._getframe().f_lineno + 1
        future = lookback.save(tmp_path / "a", {"x": object(), "y": 1}, skip_unknown=True, background=True)
        future.result()
    assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, line)]
    assert lookback.load(tmp_path / "a") == {"y": 1}


def test_a_full_disk_leaves_the_last_good_file_and_an_error_that_was_seen_does_not_come_again(tmp_path, full_disk):
    lookback.save(tmp_path / "a", "good")
    with pytest.raises(OSError, match="No space left on device"):
        lookback.save(tmp_path / "a", "new", background=True).result()
    assert lookback.load(tmp_path / "a") == "good"
    lookback.save(tmp_path / "a", "later")
    assert os.listdir(tmp_path) == ["a"]


@pytest.mark.parametrize("background", [False, True])
def test_an_error_that_nobody_saw_is_raised_by_the_next_save_after_its_write(tmp_path, full_disk, background):
    lookback.save(tmp_path / "a", 1, background=True).thread.join()
    with pytest.raises(OSError, match=r"No space left on device: .*/a'"):
        lookback.save(tmp_path / "b", 2, background=background)
    assert lookback.load(tmp_path / "b") == 2
    lookback.save(tmp_path / "b", 3)


def test_an_exit_waits_for_saves_and_prints_their_errors(tmp_path):
    script = (
        "import lookback, numpy as np, sys; lookback.save('a', np.ones(5_000_000), background=True); "
        "lookback.save('missing/b', 1, background=True); sys.exit(0)"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "could not save" in result.stderr and "does not exist" in result.stderr
    assert lookback.load(tmp_path / "a").sum() == 5_000_000


def test_rows_that_are_set_aside_go_to_the_disk(tmp_path, gate, monkeypatch):
    monkeypatch.setattr(frozen, "_READ_BYTES", 1 << 20)
    replay, obs = ReplayBuffer(1000), np.zeros(40_000, np.uint8)

    def add(count):
        for _ in range(count):
            replay.add_step(obs, 0, 0, obs, False, False)

    add(1000)
    first = lookback.save(tmp_path / "a", 0, background=True)
    second, expected = lookback.save(tmp_path / "a", replay, background=True), replay.fork()
    (rows,) = replay._ring.saves
    tracemalloc.start()
    for _ in range(20):
        add(50)
        while rows().in_memory:
            time.sleep(0.005)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    gate.set()
    first.result()
    second.result()
    assert peak < 12e6  # Of 40 MB.
    assert lookback.load(tmp_path / "a") == expected


SAVING_FOREVER = """
import numpy as np, lookback
replay, step = lookback.ReplayBuffer(500), 0
def add():
    global step
    replay.add_step(np.full(5000, step), 0, 0, np.full(5000, step + 1), False, False)
    step += 1
for _ in range(500):
    add()
lookback.save("a", {"replay": replay, "step": step})
print(flush=True)
while True:
    future = lookback.save("a", {"replay": replay, "step": step}, background=True)
    while not future.done():
        add()
"""


@pytest.mark.parametrize("seed", range(30 if IS_DEEP else 2))
def test_a_kill_leaves_a_whole_file(tmp_path, seed):
    with subprocess.Popen([sys.executable, "-c", SAVING_FOREVER], cwd=tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        time.sleep(random.Random(seed).random() * 0.6)
        process.send_signal(signal.SIGKILL)
    run = lookback.load(tmp_path / "a")
    assert (run["replay"]["obs"] == np.arange(run["step"] - 500, run["step"])[:, None]).all()
