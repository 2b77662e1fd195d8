"""A lack of memory, descriptors or permission is the system's own error, and good files need little of any."""

import json
import os
import subprocess
import sys
import tempfile
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import lookback
from lookback import InfiniteLookbackBuffer, MultiAgentEpisode, ReplayBuffer, SingleAgentEpisode

LIMIT_MEMORY = """
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 20_000_000,) * 2)
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def last_words(script, folder):
    script = f"import os, resource, lookback, numpy.random, encodings.cp437\n{script}"
    result = subprocess.run([sys.executable, "-B", "-c", script], cwd=folder, capture_output=True, text=True)
    return (result.stdout + result.stderr).strip().splitlines()[-1]


def peak_of(call):
    tracemalloc.start()
    result = call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return result, peak


def frames(steps, size=4000):
    blank = np.zeros(steps, np.float32)
    observations = np.zeros((steps + 1, size), np.uint8)
    return SingleAgentEpisode(observations=observations, actions=blank, rewards=blank, len_lookback_buffer=0)


@on_linux
def test_too_few_descriptors_are_not_damage(tmp_path):
    lookback.save(tmp_path / "a", np.ones(3))
    script = "resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)); [lookback.load('a', mmap=True) for _ in range(99)]"
    assert last_words(script, tmp_path) == "OSError: [Errno 24] Too many open files: 'a'"


@on_linux
def test_too_little_memory_is_not_damage_and_verify_needs_little(tmp_path):
    full, roomy = ReplayBuffer(6000), ReplayBuffer(500_000)
    full.add(frames(6000)), roomy.add(frames(100))
    lookback.save(tmp_path / "a", [frames(6000), np.zeros(24_000_000, bool), full, roomy])
    assert last_words(f"{LIMIT_MEMORY}lookback.verify('a'); print('whole')", tmp_path) == "whole"
    assert "MemoryError" in last_words(f"{LIMIT_MEMORY}lookback.load('a')", tmp_path)
    assert "Cannot allocate memory: 'a'" in last_words(f"{LIMIT_MEMORY}lookback.load('a', mmap=True)", tmp_path)


@pytest.mark.parametrize(
    ("length", "size", "at_once"), [(200, 4000, False), (200, 4000, True), (1, 4000, False), (20, 16, False)]
)
def test_a_replay_buffer_fills_within_a_fifth_more_than_its_size(length, size, at_once):
    capacity = 4000 if size > 16 else 100_000
    episodes = [frames(length, size) for _ in range(29)]

    def fill():
        replay = ReplayBuffer(capacity, num_envs=50)
        if length == 200:
            for part in [episodes] if at_once else episodes:
                replay.add(part)
            return replay
        obs, flags = np.zeros((50, size), np.uint8), np.zeros(50, bool)
        for t in range(capacity // 50 + 9):
            replay.add_step(obs, flags, flags, obs, flags | (t % length == 0), flags)
        return replay

    replay, peak = peak_of(fill)
    assert len(replay) == capacity
    assert peak < 1.2 * replay.nbytes


@pytest.mark.parametrize("options", [{}, {"compress": True}])
@pytest.mark.parametrize(("steps", "size"), [(3900, 4000), (4100, 4000), (199_000, 16)])
def test_and_loads_within_that(tmp_path, steps, size, options):
    replay = ReplayBuffer(4000 if size > 16 else 200_000, alpha=1)
    replay.add([frames(100, size) for _ in range(steps // 100)])
    lookback.save(tmp_path / "a", replay, **options)
    loaded, peak = peak_of(lambda: lookback.load(tmp_path / "a"))
    assert loaded == replay
    assert peak < 1.2 * replay.nbytes


@pytest.mark.parametrize("mmap", [False, True])
def test_several_replay_buffers_share_the_members_of_a_file(tmp_path, mmap):
    replays = [ReplayBuffer(capacity, alpha=1) for capacity in (9, 3, 9, 2, 5)]
    for number, replay in enumerate(replays[:-1]):
        for t in range(4):
            replay.add_step(
                {"x": t + number, "y": [t, t]}, t, t, {"x": t + number + 1, "y": [t + 1] * 2}, t == 1, False
            )
    lookback.save(tmp_path / "a", replays)
    lookback.verify(tmp_path / "a")
    assert lookback.load(tmp_path / "a", mmap=mmap) == replays


def test_a_read_only_file_is_not_replaced(tmp_path):
    lookback.save(tmp_path / "a", "old")
    (tmp_path / "a").chmod(0o444)
    with pytest.raises(PermissionError, match="read-only") as caught:
        lookback.save(tmp_path / "a", "new")
    assert (caught.value.filename, lookback.load(tmp_path / "a")) == (str(tmp_path / "a"), "old")


@pytest.mark.parametrize("name", ["ckpt/", "ckpt/.", ""])
def test_a_path_that_names_a_folder_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(IsADirectoryError, match=repr(name)):
        lookback.save(name, 1)
    assert not os.listdir()


@pytest.mark.parametrize("call", ["load('shut/a')", "verify('shut/a')", "save('shut/a', 1)"])
def test_a_folder_that_may_not_be_entered(call):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755), Path(folder, "shut").mkdir()
        lookback.save(Path(folder, "shut/a"), 1)
        Path(folder, "shut").chmod(0)
        found = last_words(f"os.geteuid() or os.seteuid(65534)\nlookback.{call}", folder)
        Path(folder, "shut").chmod(0o700)
    assert found == "PermissionError: [Errno 13] Permission denied: 'shut/a'"


def test_on_windows_the_error_says_what_to_do_about_a_mapped_file(tmp_path, monkeypatch):
    def refuse(source, target):
        raise PermissionError(13, "Access is denied", source, None, target)

    with monkeypatch.context() as patch, pytest.raises(PermissionError, match="mmap=True, drop all that came from it"):
        patch.setattr(os, "replace", refuse), patch.setattr(sys, "platform", "win32")
        lookback.save(tmp_path / "a", 1)


def version_of(path):
    return json.loads(zipfile.ZipFile(path).read("manifest.json"))["version"]


@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (0, np.inf), (0, 5)])
def test_an_integer_box_keeps_whether_it_is_bounded(tmp_path, bounds):
    box = spaces.Box(*bounds, (2,), np.int64)
    lookback.save(tmp_path / "a", spaces.Dict(a=box))
    by_state = InfiniteLookbackBuffer.from_state(InfiniteLookbackBuffer(space=box).get_state()).space
    for found in (lookback.load(tmp_path / "a")["a"], by_state):
        assert [found.is_bounded(side) for side in ("below", "above")] == list(np.isfinite(bounds))
    assert version_of(tmp_path / "a") == 3


def test_only_the_part_of_a_space_that_has_no_plain_form_is_named_and_left_out(tmp_path):
    class Own(spaces.Space):
        pass

    two = spaces.Discrete(2)
    space = spaces.Dict(a=two, own=Own(), pair=spaces.Tuple([Own(), two]))
    buffer = InfiniteLookbackBuffer([{"a": 1, "own": "x", "pair": ("y", 0)}], space=space)
    with pytest.raises(TypeError, match=r"value\['space'\]\['own'\], of type Own"):
        lookback.save(tmp_path / "a", buffer)
    with pytest.warns(UserWarning, match="1 more"):
        lookback.save(tmp_path / "a", buffer, skip_unknown=True)
    loaded = lookback.load(tmp_path / "a")
    assert (list(loaded), list(loaded.space), loaded.space["a"], loaded.space["pair"][1]) == (
        list(buffer),
        ["a", "pair"],
        two,
        two,
    )
    assert version_of(tmp_path / "a") == 3


def test_every_file_has_the_newest_version(tmp_path):
    replay = ReplayBuffer(3)
    replay.add(frames(5))
    common = MultiAgentEpisode(observations=[{"a": 0}], infos=[{"__common__": {"x": 1}}])
    for value in (replay, MultiAgentEpisode(observations=[{"a": 0}]), [1, common]):
        lookback.save(tmp_path / "a", value)
        assert version_of(tmp_path / "a") == 3
