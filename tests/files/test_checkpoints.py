import collections
import json
import os
import subprocess
import sys
import time
import tracemalloc
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import lookback
from lookback import InfiniteLookbackBuffer, ReplayBuffer, SingleAgentEpisode
from tests.envs import Counting
from tests.files import version_1_values as version_1
from tests.plain import plain, steps_of
from tests.strategies import multi_played, multi_trace, played, traces

KEYS = st.none() | st.booleans() | st.integers() | st.text(max_size=3) | st.tuples(st.integers(0, 2))
DTYPES = st.sampled_from(["?", "u1", ">i4", "f2", "c8", "U3", "S2", "M8[s]"])
LEAVES = (
    KEYS | st.floats() | st.complex_numbers() | st.binary(max_size=3) | st.frozensets(st.integers(0, 1), max_size=1)
)
LEAVES |= arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=2)) | DTYPES.map(np.dtype).flatmap(
    arrays.from_dtype
)
DATA = st.recursive(
    LEAVES, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner), max_leaves=12
)


@pytest.fixture(scope="module")
def again(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "value"

    def save_and_load(value, compress=False, mmap=False):
        lookback.save(path, value, compress=compress)
        lookback.verify(path)
        return lookback.load(path, mmap=mmap)

    return save_and_load


@given(value=DATA, compress=st.booleans(), mmap=st.booleans())
def test_plain_data_comes_back_with_its_types(again, value, compress, mmap):
    assert repr(again(value, compress, mmap)) == repr(value)


def test_large_and_ragged_collections(again):
    value = [
        {key: key for key in range(100)},
        tuple(range(100)),
        [{str(key): None} for key in range(300)],
        {1: 0},
        {True: 0},
    ]
    assert repr(again(value)) == repr(value)
    assert again(collections.OrderedDict(a=np.zeros((600, 600))[::2].T))["a"].shape == (600, 300)


@given(
    many=st.lists(traces(), min_size=1, max_size=3),
    start=st.integers(0, 3),
    finalized=st.booleans(),
    mmap=st.booleans(),
)
def test_buffers_and_episodes_of_every_space(again, many, start, finalized, mmap):
    episodes = [played(trace).slice(slice(start, None), len_lookback_buffer=2) for trace in many]
    episodes = [episode.finalize() for episode in episodes] if finalized else episodes
    value = {"episodes": episodes, 3: (episodes[0].observations, episodes[0].infos)}
    found = again(value, mmap=mmap)
    assert found == value
    assert [(steps_of(e), repr(e)) for e in found["episodes"]] == [(steps_of(e), repr(e)) for e in episodes]


@given(seed=st.integers(0, 10**6), cut=st.integers(0, 8), finalized=st.booleans())
def test_a_multi_agent_chunk_goes_on_from_its_open_steps(again, seed, cut, finalized):
    trace = multi_trace(seed)
    cut = min(cut, max(len(trace[1]) - 1, 0))
    chunk = multi_played(trace, steps=cut).cut(1)
    loaded = again(chunk.finalize() if finalized else chunk)
    assert loaded == chunk
    for step in trace[1][cut:]:
        loaded.add_env_step(**step), chunk.add_env_step(**step)
    assert loaded == chunk


@given(trace=traces(), capacity=st.sampled_from([2, 20]), mmap=st.booleans())
def test_replay_buffers_of_every_space(again, trace, capacity, mmap):
    replay, episode = ReplayBuffer(capacity, trace[0], alpha=0.5), played(trace)
    replay.add(episode[:3])
    loaded = again(replay, mmap=mmap)
    for buffer in (replay, loaded):
        buffer.add(episode[3:])
    assert loaded == replay
    assert loaded.episodes() == replay.episodes()


@pytest.mark.parametrize("save_at", [20, 170])
def test_a_resumed_loop_draws_the_same_batches(again, save_at):
    def run(is_interrupted):
        env, replay, batches = gymnasium.make("CartPole-v1"), ReplayBuffer(100, alpha=0.6, seed=1), []
        obs, _ = env.reset(seed=0)
        for t in range(300):
            replay = again({"replay": replay})["replay"] if is_interrupted and t == save_at else replay
            after, reward, terminated, truncated, _ = env.step(t % 2)
            replay.add_step(obs, t % 2, reward, after, terminated, truncated)
            obs = env.reset()[0] if terminated else after
            batch = replay.sample(8, n_step=3, stack=2)
            replay.update_priorities(batch["id"], np.abs(batch["obs"]).sum((1, 2)))
            batches.append(plain(batch))
        return batches

    assert run(True) == run(False)


def test_a_resumed_run_starts_a_new_episode(again):
    replay = ReplayBuffer(99)
    for steps in (3, 7):
        env = lookback.record(Counting([50]), into=replay)
        env.reset()
        for _ in range(steps):
            env.step(0)
        replay = again(replay)
    assert [len(episode) for episode in replay.episodes()] == [3, 7]
    assert plain(replay.get([2, 3], n_step=5, stack=2)["next_obs"]["step"]) == [[2, 3], [4, 5]]


def test_ids_go_on_after_a_load(again):
    replay = ReplayBuffer(4)
    for t in range(7):
        replay = again(replay) if t == 6 else replay
        replay.add_step(t, 0, 0.0, t + 1, False, False)
    assert plain(replay.ids()) == [3, 4, 5, 6]


def test_set_state_replaces():
    replay, other = ReplayBuffer(5000), ReplayBuffer(1)
    replay.add(
        SingleAgentEpisode(
            observations=np.arange(1001), actions=np.zeros(1000), rewards=np.zeros(1000), len_lookback_buffer=0
        )
    )
    other.set_state(replay.get_state()), other.set_state(replay.get_state())
    assert len(other) == 1000


def test_ragged_infos_stay_as_they_were(again):
    episode = SingleAgentEpisode(
        observations=[0, 1], infos=[{}, {"x": 0.5}], actions=[0], rewards=[0], len_lookback_buffer=0
    )
    assert again(episode).get_infos() == [{}, {"x": 0.5}]


def test_an_object_with_no_plain_form_is_named_or_skipped(tmp_path):
    episode = SingleAgentEpisode(observations=[0], infos=[{"sim": object(), "x": 1}], action_space=spaces.Space())
    with pytest.raises(TypeError, match=r"value\['run'\]\[0\]\['infos'\]\[0\]\['sim'\], of type object"):
        lookback.save(tmp_path / "a", {"run": [episode]})
    assert not os.listdir(tmp_path)
    with pytest.warns(UserWarning, match=r"\['sim'\].*2 more"):
        lookback.save(tmp_path / "a", [episode, print, 1], skip_unknown=True)
    loaded, *rest = lookback.load(tmp_path / "a")
    assert (loaded.get_infos(), loaded.action_space, rest) == ([{"x": 1}], None, [None, 1])


def test_tensors_are_saved_as_arrays(again):
    assert plain(again({"w": pytest.importorskip("torch").ones(2, requires_grad=True)})) == {"w": [1, 1]}


def test_the_deepest_item_is_saved_and_a_cycle_is_refused(again):
    item, space, cycle = 0, spaces.Discrete(2), []
    for _ in range(64):
        item, space = (item,), spaces.Tuple([space])
    cycle += [cycle, cycle]
    assert again(InfiniteLookbackBuffer([item], space=space))[0] == item
    with pytest.raises(ValueError, match="64 levels"):
        again(cycle)


def test_plain_numpy_opens_it_and_many_episodes_are_few_aligned_members(tmp_path):
    episodes = [
        SingleAgentEpisode(observations=np.full((3, 2), i, "f4"), actions=[0, 1], rewards=[0.0, 1.0])
        for i in range(500)
    ]
    lookback.save(tmp_path / "a.npz", dict(enumerate(episodes)))
    with np.load(tmp_path / "a.npz") as file:
        assert (len(file.files), json.loads(file["manifest.json"])["version"]) == (7, 3)
        assert file["0.observations.data"].shape == (1500, 2)
    assert lookback.load(tmp_path / "a.npz", mmap=True)[0].observations.data.ctypes.data % 64 == 0


def test_saving_streams_and_mmap_reads_nothing_and_writes_nothing(tmp_path):
    path, value = tmp_path / "a", [InfiniteLookbackBuffer(np.ones((10_000, 500))), np.ones(9)]
    tracemalloc.start()
    lookback.save(path, value)
    buffer, array = lookback.load(path, mmap=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4_000_000
    buffer[0], array[:] = np.zeros(500), 0
    assert lookback.load(path)[0] == value[0] != buffer
    assert lookback.load(path)[1].sum() == 9


def test_a_save_keeps_permissions_and_follows_a_link(tmp_path):
    lookback.save(tmp_path / "real", 1)
    (tmp_path / "real").chmod(0o600), (tmp_path / "link").symlink_to("real")
    lookback.save(str(tmp_path / "link"), 2)
    assert (lookback.load(tmp_path / "real"), (tmp_path / "real").stat().st_mode & 0o777) == (2, 0o600)


@pytest.mark.slow
def test_a_process_killed_during_a_save_leaves_a_whole_file(tmp_path):
    script = """
import itertools, lookback, numpy
for number in itertools.count():
    lookback.save("a", numpy.full(10**6, number))
    print(flush=True)
"""
    rng, kills = np.random.default_rng(0), 0
    while kills < 8 or len(os.listdir(tmp_path)) == 1:  # Until some kill has landed within a save.
        with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE) as process:
            assert process.stdout.readline()
            time.sleep(rng.uniform(0, 0.04))
            process.kill()
        kills += 1
        assert len(np.unique(lookback.load(tmp_path / "a"))) == 1


def test_a_write_that_runs_out_of_space_leaves_the_old_file(tmp_path):
    lookback.save(tmp_path / "a", "old")
    script = "import lookback, resource as r; r.setrlimit(r.RLIMIT_FSIZE, (999, 999)); lookback.save('a', bytes(10**6))"
    result = subprocess.run([sys.executable, "-B", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "OSError" in result.stderr
    assert (lookback.load(tmp_path / "a"), os.listdir(tmp_path)) == ("old", ["a"])


@pytest.mark.parametrize("name", version_1.values())
def test_files_of_format_version_1_still_open(name):
    path, expected = Path(__file__).parent / "version_1" / f"{name}.npz", version_1.values()[name]
    found = lookback.load(path)
    assert json.loads(zipfile.ZipFile(path).read("manifest.json"))["version"] == 1
    assert repr(found) == repr(expected)
    assert name == "plain" or found == expected
    assert name != "replay" or plain(found.sample(9, n_step=2)) == plain(expected.sample(9, n_step=2))
