import copy
import os
import pickle
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Space

import lookback
from lookback import Dataset, Episodes, SingleAgentEpisode
from tests.files.dataset.writers import checked_ids, files_in, write
from tests.plain import plain, scramble
from tests.strategies import multi_played, multi_trace


def simple(obs=(0, 1), action=0, reward=1, **options):
    return SingleAgentEpisode(
        observations=list(obs), actions=[action], rewards=[reward], len_lookback_buffer=0, **options
    )


def test_a_reader_sees_what_was_there_until_it_refreshes_or_adds(tmp_path):
    first, second = Dataset(tmp_path, "a"), Dataset(tmp_path, "a")
    reader = Dataset(tmp_path)
    first.add(simple(action=1))
    assert (len(first), len(second), len(reader)) == (1, 0, 0)
    second.add(simple(action=2))
    first.add(simple(action=3))
    assert (plain(second["action"]), plain(first["action"])) == ([1, 2], [1, 2, 3])
    selection, rows, pickled = second[::-1], second.rows(), pickle.dumps(second)
    for dataset in (reader, second, selection):
        dataset.refresh()
    assert (len(reader), len(second), len(rows), len(pickle.loads(pickled))) == (3, 3, 2, 2)
    assert plain(selection.get([0, 1], keys=["action", "episode"])) == {
        **{"action": [2, 1], "episode": [0, 1], "id": [0, 1]},
        "discount": [pytest.approx(0.99)] * 2,
    }


def test_what_comes_out_is_the_callers(tmp_path):
    write(tmp_path, 0, 2)
    dataset = Dataset(tmp_path)
    scramble(
        [dataset.sample(9), dataset.last_obs, dataset[1].get_observations(copy=False), dataset[1].get_infos(copy=False)]
    )
    with pytest.raises(ValueError, match="read-only"):
        dataset["reward"][0] = 5
    in_memory = Episodes(dataset)
    assert len(checked_ids(dataset)) == 4
    shutil.rmtree(tmp_path)
    assert len(checked_ids(in_memory)) == 4


def test_labels_and_infos_of_every_plain_kind_are_kept(tmp_path):
    odd = [None, True, 2**70, -0.0, float("inf"), "a\0b", "\ud800", "'); DROP TABLE labels; --", b"{", (1, "x"), "7", 7]
    episodes = [simple(id_=label, agent_id=label, infos=[{"odd": odd}, {}]).finalize() for label in odd[1:]]
    episodes[0].custom_data.update({"env_index": 2, 5: np.float16([1, np.nan])})
    Dataset(tmp_path, "a").add(episodes)
    lookback.verify(tmp_path)
    found = list(Dataset(tmp_path))
    assert found == episodes
    assert [(type(e.id_), e.get_duration_s()) for e in found] == [(type(e.id_), e.get_duration_s()) for e in episodes]


def test_agents_keep_their_ids(tmp_path):
    episodes = [multi_played(multi_trace(seed)) for seed in (1, 2)]
    dataset = Dataset(tmp_path, "a")
    dataset.add(episodes)
    assert plain(lookback.transitions(dataset, agent_ids=["b", "a"])) == plain(
        lookback.transitions(episodes, agent_ids=["b", "a"])
    )
    assert set(dataset.table("episode")["agent"]) == {agent for e in episodes for agent in e.agent_episodes}


def test_episodes_with_no_steps_do_not_fix_the_extras(tmp_path):
    just_reset = SingleAgentEpisode(observations=[5], len_lookback_buffer=0)
    episodes = [just_reset, simple(extra_model_outputs={"v": [0.5]}), SingleAgentEpisode(), just_reset.fork()]
    episodes[-1].id_ = "another"
    dataset = Dataset(tmp_path, "a")
    with pytest.raises(ValueError, match="expected an observation in a dataset's first episodes"):
        dataset.add(SingleAgentEpisode())
    for episode in (*episodes, []):
        dataset.add(episode)
        lookback.verify(tmp_path)
    assert list(dataset) == [episode.finalize() for episode in episodes]


def test_other_dtypes_are_taken_where_no_value_changes(tmp_path):
    dataset = Dataset(tmp_path, "a")
    dataset.add(simple(np.float32([0, 1]), np.uint8(3)))
    dataset.add(simple([2, 0.5], 4.0, np.float32(0.25)))
    assert [(plain(dataset[key]), dataset[key].dtype) for key in ("next_obs", "action", "reward")] == [
        ([1, 0.5], np.float32),
        ([3, 4], np.uint8),
        ([1, 0.25], np.float64),
    ]


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (simple(extra_model_outputs={"v": [1]}), ValueError, r"extra fields, \[\]; found \['v'\]"),
        (simple(np.zeros((2, 3))), ValueError, r"obs: expected shape \(\), found \(3,\)"),
        (simple([{"a": 1}] * 2), ValueError, r"obs: expected items like float32, found {.a.: int64}"),
        (simple([0, 0.1]), ValueError, "last_obs: expected a value that float32 holds.*found 0.1"),
        (simple(reward=2**53 + 1), ValueError, "reward: expected a value that float64 holds"),
        ("text", TypeError, "expected an episode"),
    ],
)
def test_what_does_not_fit_is_refused_and_the_folder_is_as_it_was(tmp_path, bad, error, message):
    dataset = Dataset(tmp_path, "a")
    dataset.add(simple(np.float32([0, 1]), np.uint8(3)))
    before = files_in(tmp_path)
    with pytest.raises(error, match=message):
        dataset.add(bad)
    assert (files_in(tmp_path), len(dataset)) == (before, 1)


def test_a_large_add_that_fails_late_is_taken_back(tmp_path):
    dataset, frames = Dataset(tmp_path, "a"), np.zeros((2, 1 << 20))
    dataset.add(simple(frames))
    before = files_in(tmp_path)
    with pytest.raises(ValueError, match=r"expected shape"):
        dataset.add([simple(frames), simple(frames, 0.5), simple(frames, [1, 2])])
    assert files_in(tmp_path) == before
    dataset.add(dataset)
    assert plain(dataset.lengths) == [1, 1]


def test_wrong_uses(tmp_path):
    writer = Dataset(tmp_path / "data", "a")
    writer.add(simple())
    for reader in (Dataset(tmp_path / "data"), writer[:], copy.deepcopy(writer)):
        with pytest.raises(ValueError, match="opened with mode='a', found a reader"):
            reader.add(simple())
    with pytest.raises(ValueError, match="mode: expected 'r' to read or 'a' to append"):
        Dataset(tmp_path / "data", "w")
    with pytest.raises(FileNotFoundError, match="holds no dataset"):
        Dataset(tmp_path / "none")
    with pytest.raises(ValueError, match=r"found \['data'\]"):
        Dataset(tmp_path, "a")
    with pytest.raises(NotADirectoryError, match="found a file"):
        Dataset(tmp_path / "data" / "index.sqlite", "a")
    with pytest.warns(UserWarning, match="begun without compress=True"):
        Dataset(tmp_path / "data", "a", compress=True)
    assert os.listdir(tmp_path) == ["data"]
    pickled = pickle.dumps(writer)
    with writer:
        assert repr(writer).endswith("data', 1 episode, 1 step, obs=int64, action=int64, reward=float64)")
    with pytest.raises(ValueError, match="is closed"):
        writer.sample(1)
    shutil.rmtree(tmp_path / "data")
    Dataset(tmp_path / "data", "a").add(simple())
    with pytest.raises(ValueError, match="no longer holds the dataset"):
        pickle.loads(pickled)


def test_a_space_with_no_plain_form_costs_no_steps(tmp_path):
    class Own(Space):
        pass

    dataset = Dataset(tmp_path, "a")
    with pytest.warns(UserWarning, match="not saved.*action_space"):
        dataset.add(simple(action_space=Own((), int)))
    assert (dataset[0].action_space, dataset.num_steps) == (None, 1)


def test_keys_stay_text_in_the_names_of_files(tmp_path):
    episode = simple([{"../x": 0, "X": 1, "x": 2, 3: 3, "é/\n": 4}] * 2, extra_model_outputs={"last_obs": [5]})
    Dataset(tmp_path / "data", "a").add(episode)
    assert (os.listdir(tmp_path), Dataset(tmp_path / "data")[0]) == (["data"], episode.finalize())


def test_compressed_frames_across_keys_and_writers(tmp_path):
    frames = np.tile(np.random.default_rng(0).integers(256, size=2000, dtype=np.uint8), (601, 1))
    frames[:, 0] = np.arange(601) % 251
    for start in range(0, 600, 150):
        columns = {"obs": frames[start : start + 150], "next_obs": frames[start + 1 : start + 151], "action": [0] * 150}
        Dataset(tmp_path, "a", compress=not start).add(Episodes.from_columns(columns))
    dataset = Dataset(tmp_path)
    assert np.array_equal(dataset["obs"], frames[:-1]) and np.array_equal(dataset["next_obs"], frames[1:])
    assert sum(path.stat().st_size for path in tmp_path.glob("*.npy")) < frames.nbytes / 20


def test_memory_and_descriptors_do_not_grow_with_the_data(tmp_path):
    episode = Episodes.from_columns({"obs": np.ones((101, 10_000), np.float32), "action": np.zeros(101)})
    descriptors, dataset = len(os.listdir("/dev/fd")), Dataset(tmp_path, "a")
    tracemalloc.start()
    for _ in range(25):
        dataset.add(episode)
        dataset.sample(4)
    lookback.verify(tmp_path), dataset.statistics("obs"), dataset[::2].table("episode")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 25e6 and len(os.listdir("/dev/fd")) <= descriptors + 4  # Of 100 MB in four leaves.


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_of_a_data_loader_share_the_files(tmp_path, context):
    torch = pytest.importorskip("torch")
    write(tmp_path, 0, 3)
    dataset = Dataset(tmp_path)
    rows = dataset.rows(keys=["obs"], offsets={"action": range(3)})
    batches = list(torch.utils.data.DataLoader(rows, 5, num_workers=1, multiprocessing_context=context))
    assert torch.cat([batch["action"][:, 0] for batch in batches]).tolist() == dataset["action"].tolist()


def test_a_folder_of_format_1_opens(tmp_path):
    shutil.copytree(Path(__file__).parent / "format_1", tmp_path, dirs_exist_ok=True)
    write(tmp_path, 1, 1)
    lookback.verify(tmp_path)
    assert checked_ids(Dataset(tmp_path)) == ["0-0", "0-1", "1-0", "1-1"]


@pytest.mark.parametrize("compress", [False, True])
def test_floats_are_stored_at_the_precision_of_their_space(tmp_path, compress):
    wide, narrow = Box(-1, 1, (200,), np.float64), Box(-1, 1, (200,), np.float32)
    spaces = {"observation_space": Dict(wide=wide, narrow=narrow), "action_space": wide}
    dataset = Dataset(tmp_path, "a", compress=compress)
    for value in (np.full(200, 0.5, np.float32), np.full(200, 0.1)):
        obs = {"wide": value, "narrow": np.zeros(200, np.float32)}
        dataset.add(simple([obs, obs], value, **spaces))
    assert dataset["action"][:, 0].tolist() == [0.5, 0.1]
    assert dataset["obs"]["wide"][:, 0].tolist() == [0.5, 0.1]
    assert dataset.last_obs["wide"][:, 0].tolist() == [0.5, 0.1]
    assert dataset["obs"]["narrow"].dtype == np.float32


def test_an_observation_that_does_not_fit_is_refused_with_cures_that_work(tmp_path):
    narrow = Dataset(tmp_path / "narrow", "a")
    narrow.add(simple(np.float32([0.5, 1])))
    with pytest.raises(ValueError, match="first episode or space has obs as float64; to round it, cast it to float32"):
        narrow.add(simple([0.1, 1]))
    narrow.add(simple(np.float32([0.1, 1])))
    wide = Dataset(tmp_path / "wide", "a")
    wide.add(simple(np.float32([0.5, 1]), observation_space=Box(-1, 1, (), np.float64)))
    wide.add(simple([0.1, 1]))
    assert wide["obs"].tolist() == [0.5, 0.1]
