"""Adds of any size and kind: chunks that join, leaves that widen, iterators, and many files."""

import os
import pickle
import tracemalloc

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import lookback
from lookback import Dataset, Episodes, ReplayBuffer, SingleAgentEpisode
from tests.files.dataset.writers import files_in, finished, start
from tests.plain import plain


def with_values(*values, name="v", **options):
    steps = {"observations": np.zeros(len(values) + 1), "rewards": [0] * len(values), "len_lookback_buffer": 0}
    if name == "action":
        return SingleAgentEpisode(actions=list(values), **steps, **options)
    return SingleAgentEpisode(actions=[0] * len(values), extra_model_outputs={name: list(values)}, **steps, **options)


def test_chunks_that_are_added_one_by_one_make_one_episode(tmp_path):
    env, whole = (lookback.record(gymnasium.make_vec("Pendulum-v1", 2), lookback=3) for _ in range(2))
    dataset = Dataset(tmp_path, "a")
    env.reset(seed=0), whole.reset(seed=0)
    for step in range(1, 201):
        env.step(np.full((2, 1), step / 200)), whole.step(np.full((2, 1), step / 200))
        if step % 50 == 0:
            env.label(so_far=step, **({"early": True} if step == 50 else {}), ended=step == 200)
            dataset.add(env.drain())
            assert plain(dataset.lengths) == [step, step]
    options = {"offsets": {"action": range(16)}, "stack": 2}
    assert plain(lookback.transitions(dataset, **options)) == plain(lookback.transitions(whole.drain(), **options))
    assert dataset[1].custom_data == {"env_index": 1, "so_far": 200, "early": True}


def test_a_chunk_joins_only_what_it_continues(tmp_path):
    whole = SingleAgentEpisode("a", observations=[0, 1, 2, 3], actions=[0] * 3, rewards=[1] * 3, len_lookback_buffer=0)
    other = SingleAgentEpisode("a", observations=[9, 2], actions=[0], rewards=[1], t_started=1, len_lookback_buffer=0)
    dataset = Dataset(tmp_path, "a")
    for chunk in (whole[:1], other, whole[2:]):
        dataset.add(chunk)
    assert plain(dataset.lengths) == [1, 2]
    dataset.remove(0)
    dataset.add(whole[1:2])
    assert plain(dataset.lengths) == [2, 1]


@pytest.mark.parametrize("name", ["action", "v"])
@pytest.mark.parametrize(
    ("first", "later", "dtype"),
    [
        (0, 0.5, np.float64),
        (np.uint8(3), -300, np.int64),
        (np.float32(0.5), np.float64(0.1), np.float64),
        (True, 2, np.int64),
        (2**53 + 1, 0.5, object),
        (0, "none", object),
    ],
)
def test_an_action_or_an_extra_widens(tmp_path, name, first, later, dtype):
    dataset = Dataset(tmp_path, "a")
    dataset.add(with_values(first, name=name))
    dataset.add(with_values(later, name=name))
    lookback.verify(tmp_path)
    assert (dataset[name].tolist(), dataset[name].dtype) == ([first, later], dtype)


def test_observations_are_as_wide_as_their_space_from_the_start(tmp_path):
    space = spaces.Dict(x=spaces.Box(-1, 1), n=spaces.Discrete(999), mask=spaces.MultiBinary(1))
    dataset = Dataset(tmp_path, "a")
    for x, n in ([0], np.uint8(1)), (np.float32([0.5]), 900):
        obs = [{"x": np.array(x), "n": n, "mask": np.array([True])}] * 2
        dataset.add(
            SingleAgentEpisode(
                observations=obs, observation_space=space, actions=[0], rewards=[0], len_lookback_buffer=0
            )
        )
    assert plain(dataset["obs"]) == {"x": [[0], [0.5]], "n": [1, 900], "mask": [[True], [True]]}
    assert (dataset["obs.x"].dtype, dataset["obs.mask"].dtype) == (np.float32, bool)


def test_ragged_items_lie_end_to_end_and_take_any_later_item(tmp_path):
    dataset, items = Dataset(tmp_path, "a"), [np.int32([1, 2]), np.zeros(0), np.int32([3])]
    dataset.add(with_values(*items, ragged=["v"]))
    assert np.load(next(tmp_path.glob("*.v.ragged.npy"))).tolist() == [1, 2, 3]
    for later in (np.array([0.5]), np.ones((2, 2))):
        dataset.add(with_values(later, ragged=["v"]))
        items.append(later)
        assert plain(dataset["v"]) == plain(items)
        assert plain(dataset.get([2, 0, 2], keys=["v"])["v"]) == [[3], [1, 2], [3]]
    lookback.verify(tmp_path)


def test_an_info_that_is_no_plain_data_costs_no_step(tmp_path):
    dataset = Dataset(tmp_path, "a")
    with pytest.warns(UserWarning, match=r"infos\[1\]\['f'\].*and 1 more") as caught:
        dataset.add([with_values(1, infos=[{}, {"f": print, "n": 1}]) for _ in range(2)])
    assert (len(caught), dataset[1].get_infos()) == (1, [{}, {"n": 1}])


def test_infos_lie_outside_the_index_which_limits_their_size(tmp_path):
    episode = with_values(1, 2, infos=[{"depth": np.full(1 << 20, t, np.uint8)} for t in range(3)]).finalize()
    Dataset(tmp_path, "a").add(episode)
    assert Dataset(tmp_path)[0] == episode and (tmp_path / "index.sqlite").stat().st_size < 100_000


def large(count, then=lambda: None):
    for number in range(count):
        frames = np.full((11, 100_000), number, np.uint8)
        yield SingleAgentEpisode(observations=frames, actions=[number] * 10, rewards=[0] * 10, len_lookback_buffer=0)
    then()


def test_an_iterator_is_added_in_flat_memory_and_holds_no_lock(tmp_path):
    def meanwhile():
        assert finished(start("print(len(lookback.Dataset(sys.argv[1], 'a')))", tmp_path)) == "0\n"
        dataset.add(large(1))

    dataset = Dataset(tmp_path, "a")
    tracemalloc.start()
    dataset.add(large(150, meanwhile))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 70e6  # Of 165 MB.
    assert dataset["action"][::10].tolist() == dataset.last_obs[:, 0].tolist() == [0, *range(150)]
    assert not [name for name in os.listdir(tmp_path) if name.startswith(".")]


def test_an_iterator_that_fails_late_adds_nothing(tmp_path):
    dataset = Dataset(tmp_path, "a")
    before = files_in(tmp_path)
    with pytest.raises(ZeroDivisionError):
        dataset.add(large(30, lambda: 1 / 0))
    assert files_in(tmp_path) == before


def test_what_a_killed_add_has_gathered_is_cleared_away(tmp_path):
    code = (
        "from tests.files.dataset.test_growing import *\nDataset(sys.argv[1], 'a').add(large(30, lambda: os._exit(0)))"
    )
    finished(start(code, tmp_path))
    assert len(os.listdir(tmp_path)) == 3
    assert len(Dataset(tmp_path, "a")) == 0 and os.listdir(tmp_path) == ["index.sqlite"]


def test_an_add_and_a_sample_or_a_small_pickle_take_no_memory_for_the_other_episodes(tmp_path):
    def rows(count):
        return Episodes.from_columns({"obs": np.zeros(count), "action": np.zeros(count), "terminated": np.ones(count)})

    def job():
        dataset.add(rows(1))
        dataset.sample(8, offsets={"action": range(2)})
        pickle.loads(pickled).sample(8)

    dataset = Dataset(tmp_path, "a")
    dataset.add(rows(40_000))
    pickled = pickle.dumps(dataset[500:510])
    job()
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 40_000  # Half of one number for each.


def test_many_leaves_and_many_selections_need_no_descriptors(tmp_path):
    code = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
for name, leaves, adds in ("wide", 300, 2), ("long", 2, 254):
    episode = lookback.Episodes.from_columns({"obs": {str(n): [n] for n in range(leaves)}, "action": [0], "done": [1]})
    dataset, selections = lookback.Dataset(f"{sys.argv[1]}/{name}", "a"), []
    for _ in range(adds):
        dataset.add(episode)
        selections.append(dataset[-1:])
    print(sum(own["obs.1"].sum() for own in selections))
"""
    assert finished(start(code, tmp_path)).split() == ["2", "254"]


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="it needs Linux")
def test_an_add_needs_little_address_space(tmp_path):
    code = """
import resource
from tests.files.dataset.test_growing import *
Dataset(sys.argv[1], "a").add(list(large(154)))
more = list(large(11))
used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 300_000_000, -1))
dataset = Dataset(sys.argv[1], "a")
dataset.add(more)
print(len(dataset), dataset.sample(1)["obs"].shape[1])
"""
    assert finished(start(code, tmp_path)) == "165 100000\n"


@pytest.mark.parametrize("side", [104, 105, 147, 148, 480])
def test_compression_gains_from_similar_frames_at_any_size(tmp_path, side):
    frames = np.tile(np.random.default_rng(0).integers(256, size=(side, side, 3), dtype=np.uint8), (101, 1, 1, 1))
    for t, frame in enumerate(frames):
        frame[t : t + 10, t : t + 10] = 255
    episode = SingleAgentEpisode(observations=frames, actions=[0] * 100, rewards=[0] * 100, len_lookback_buffer=0)
    dataset, replay = Dataset(tmp_path / "data", "a", compress=True), ReplayBuffer(100, compress=True)
    dataset.add(episode), replay.add(episode)
    lookback.save(tmp_path / "replay", replay)
    for found in (dataset[0], lookback.load(tmp_path / "replay").episodes()[0]):
        assert np.array_equal(found.get_observations(), frames)
    assert max(replay.nbytes, sum(map(len, files_in(tmp_path / "data").values()))) < frames.nbytes / 7


def test_a_large_frame_that_was_stored_as_one_block_still_reads(tmp_path, monkeypatch):
    frames = np.arange(3, dtype=np.uint8).repeat(100_000).reshape(3, -1)
    with monkeypatch.context() as patch:
        patch.setattr("lookback.storage.compressed._SLICE_BYTES", 1 << 30)  # As in release 0.2.
        episode = SingleAgentEpisode(observations=frames, actions=[0, 0], rewards=[0, 0], len_lookback_buffer=0)
        Dataset(tmp_path, "a", compress=True).add(episode)
    assert np.array_equal(Dataset(tmp_path)[0].get_observations(), frames)
