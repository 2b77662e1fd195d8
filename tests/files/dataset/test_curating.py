"""Removing, labelling and setting columns: atomic, with no observation rewritten, and safe beside other handles."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import lookback
from lookback import Dataset, Episodes, SingleAgentEpisode, add_advantages
from lookback.errors import CorruptFileError
from tests.envs import Counting
from tests.files.dataset.writers import checked_ids, files_in
from tests.plain import plain


def paying(*rewards, **extras):
    return SingleAgentEpisode(
        observations=np.arange(len(rewards) + 1.0),
        actions=[0] * len(rewards),
        rewards=list(rewards),
        extra_model_outputs=extras,
        terminated=True,
        len_lookback_buffer=0,
    )


@pytest.fixture
def dataset(tmp_path):
    dataset = Dataset(tmp_path, "a")
    dataset.add([paying(1), paying(2, 2), paying(3, 3, 3)])
    return dataset


@pytest.mark.parametrize(
    ("index", "left", "removed"),
    [(1, [1, 9], [4]), (-1, [1, 4], [9]), (slice(2), [9], [1, 4]), ([2, 0], [4], [9, 1]), ([], [1, 4, 9], [])],
)
def test_remove(dataset, tmp_path, index, left, removed):
    dataset.remove(index)
    for reader in (dataset, Dataset(tmp_path)):
        assert (plain(reader.returns), plain(reader.removed.returns)) == (left, removed)


def test_add_takes_removed_episodes_back_and_copies_nothing(dataset, tmp_path):
    dataset.labels["take"] = [0, 1, 2]
    dataset.remove(dataset.returns < 5)
    before = files_in(tmp_path)
    dataset.add(pickle.loads(pickle.dumps(dataset.removed[1:])))
    assert (plain(dataset.labels["take"]), plain(dataset.removed.labels["take"])) == ([2, 1], [0])
    assert {name for name, data in files_in(tmp_path).items() if before[name] != data} == {"index.sqlite"}


def test_removing_all_leaves_a_dataset_that_goes_on(dataset):
    dataset.remove(slice(None))
    assert (len(dataset), dataset["reward"].shape, len(Episodes(dataset))) == (0, (0,), 0)
    dataset.add(paying(7))
    assert plain(dataset.sample(2)["reward"]) == [7, 7]


def test_columns_are_set_and_dropped_and_no_observation_is_rewritten(dataset, tmp_path):
    def of_observations():
        return [(path.name, path.stat().st_mtime_ns) for path in sorted(tmp_path.glob("*obs*"))]

    before = of_observations()
    dataset["reward"] = dataset["reward"] / 2
    dataset["note"] = list("abcdef")
    dataset["pose"] = {"x": np.arange(6), "y": np.ones((6, 2))}
    dataset["logp"] = [np.ones(size, np.float32) for size in range(6)]
    del dataset["note"]
    lookback.verify(tmp_path)
    found = Dataset(tmp_path)
    assert plain(found.returns) == [0.5, 2, 4.5] and "note" not in found and not list(tmp_path.glob("*note*"))
    assert (plain(found["pose.x"]), list(map(len, found["logp"]))) == (list(range(6)), list(range(6)))
    assert of_observations() == before


def test_a_column_leaves_removed_and_unseen_episodes_their_values(dataset, tmp_path):
    dataset["v"] = np.arange(6)
    dataset.remove(1)
    Dataset(tmp_path, "a").add(paying(5, v=[2**40 + 1]))
    dataset["v"] = np.float32([0.5] * 4)
    assert (plain(dataset["v"]), plain(dataset.removed["v"])) == ([0.5] * 4 + [2**40 + 1], [1, 2])


def test_episodes_that_lack_a_new_extra_are_not_given_zeros(dataset):
    dataset.remove(0)
    dataset["v"] = np.ones(5)
    assert "v" not in dataset.removed
    for lacking in (dataset.removed, paying(1)):
        with pytest.raises(ValueError, match=r"drop it with del dataset\['v'\]"):
            dataset.add(lacking)
    del dataset["v"]
    dataset.add(dataset.removed)
    assert plain(dataset.returns) == [4, 9, 1]


def test_labels(dataset, tmp_path):
    dataset.labels["task"] = ["pick", None, "place"]
    dataset.labels["fps"] = 30
    dataset.labels["gone"] = True
    del dataset.labels["gone"]
    assert plain(dict(Dataset(tmp_path).labels)) == {"task": ["pick", None, "place"], "fps": [30] * 3}


@pytest.mark.parametrize("stack", [1, 3])
def test_advantages_are_those_of_memory_and_the_critic_sees_blocks(tmp_path, stack):
    rng, sizes = np.random.default_rng(0), []
    columns = {"obs": rng.random((50, 50_000)), "action": np.zeros(50), "reward": rng.random(50)}
    in_memory = Episodes.from_columns(columns | {"truncated": np.arange(50) % 21 == 20}, last="repeat")
    (dataset := Dataset(tmp_path, "a")).add(in_memory)
    for episodes in (in_memory, dataset):
        add_advantages(
            episodes, lambda obs: sizes.append(len(obs)) or obs.reshape(len(obs), -1)[:, ::7].sum(1), stack=stack
        )
    assert Dataset(tmp_path) == in_memory
    assert sizes[0] == sum(sizes[1:]) == 53 and max(sizes[1:]) <= 21


EDITS = {
    "remove": lambda dataset: dataset.remove(0),
    "label": lambda dataset: dataset.labels.__setitem__("task", "pick"),
    "reward": lambda dataset: dataset.__setitem__("reward", np.zeros(dataset.num_steps)),
    "new extra": lambda dataset: dataset.__setitem__("new", np.zeros(dataset.num_steps)),
    "del": lambda dataset: dataset.__delitem__("v"),
    "advantages": lambda dataset: add_advantages(dataset, None),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_reader_cannot_edit(dataset, tmp_path, edit):
    dataset["v"] = np.ones(6)
    before = files_in(tmp_path)
    for reader in (Dataset(tmp_path), dataset[:], dataset.removed):
        with pytest.raises(ValueError, match="opened with mode='a'"):
            EDITS[edit](reader)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("first", ["remove", "label", "reward"])
@pytest.mark.parametrize("edit", EDITS)
def test_a_stale_handle_cannot_edit_until_it_refreshes(dataset, tmp_path, first, edit):
    dataset["v"] = np.ones(6)
    stale = Dataset(tmp_path, "a")
    EDITS[first](dataset)
    before = files_in(tmp_path)
    with pytest.raises(ValueError, match=r"changed since this handle saw them.*refresh"):
        EDITS[edit](stale)
    assert files_in(tmp_path) == before
    stale.refresh()
    EDITS[edit](stale)


def test_a_refresh_that_fails_leaves_the_handle_stale(dataset, tmp_path):
    Dataset(tmp_path, "a").remove(0)
    dataset.add(paying(7))
    assert plain(dataset.returns) == [4, 9, 7]
    (tmp_path / "index.sqlite").rename(tmp_path / "away")
    with pytest.raises(FileNotFoundError):
        dataset.refresh()
    (tmp_path / "away").rename(tmp_path / "index.sqlite")
    with pytest.raises(ValueError, match="changed since this handle saw them"):
        dataset.remove(0)


def test_indices_are_those_that_the_handle_sees(dataset, tmp_path):
    Dataset(tmp_path, "a").add(paying(7))
    dataset.remove(-1)
    assert plain(dataset.returns) == [1, 4, 7]


@pytest.mark.parametrize("edit", ["new extra", "del", "advantages"])
def test_extras_change_only_when_nobody_else_would_be_left_out(dataset, tmp_path, edit):
    dataset["v"] = np.ones(6)
    env = lookback.record(Counting([3]), into=Dataset(tmp_path, "a"))
    with pytest.raises(ValueError, match="while a recorder writes"):
        EDITS[edit](dataset)
    env.close()
    Dataset(tmp_path, "a").add(paying(1, v=[1]))
    with pytest.raises(ValueError, match="1 episode that this handle has not seen"):
        EDITS[edit](dataset)


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda x: x.remove([0, -3]), ValueError, "found episode 0 more than once"),
        (lambda x: x.remove(3), IndexError, "out of range for 3 episodes"),
        (lambda x: x.remove([True]), IndexError, "each of 3 episodes"),
        (lambda x: x.remove("reward"), TypeError, "expected an index"),
        (lambda x: x.remove(x[:1]), TypeError, "expected an index"),
        (lambda x: x.__setitem__("reward", [1]), ValueError, "expected 6 rows"),
        (lambda x: x.__setitem__("reward", list("abcdef")), TypeError, "expected numbers"),
        (lambda x: x.__setitem__("reward", np.ones((6, 2))), ValueError, "expected shape"),
        (lambda x: x.__setitem__("obs", np.ones(6)), ValueError, "the reward or an extra"),
        (lambda x: x.__setitem__("v", [print] * 6), TypeError, "no plain form"),
        (lambda x: x.__delitem__("reward"), KeyError, "one of the extras"),
        (lambda x: x.__delitem__(0), TypeError, "remove takes episodes away"),
        (lambda x: x.labels.__setitem__("task", [1]), ValueError, "expected 3 rows"),
        (lambda x: x.labels.__setitem__("task", [1, 2, print]), TypeError, "no plain form"),
    ],
)
def test_a_bad_edit_leaves_the_folder_as_it_was(dataset, tmp_path, edit, error, message):
    before = files_in(tmp_path)
    with pytest.raises(error, match=message):
        edit(dataset)
    assert files_in(tmp_path) == before and len(dataset) == 3


def test_readers_and_pickles_outlive_removing_labelling_and_widening(dataset, tmp_path):
    dataset.labels["task"] = "old"
    readers, expected = [Dataset(tmp_path), dataset[[2, 0]]], [Episodes(dataset), Episodes(dataset[[2, 0]])]
    pickles = list(map(pickle.dumps, readers))
    dataset.labels["task"] = "new"
    dataset.remove(0)
    dataset.add(SingleAgentEpisode(observations=[0.0, 1.0], actions=[0.5], rewards=[1], len_lookback_buffer=0))
    assert readers == list(map(pickle.loads, pickles)) == expected


def test_after_a_column_changes_a_reader_has_the_old_data_and_a_pickle_says_so(dataset, tmp_path):
    reader, expected, pickled = Dataset(tmp_path), Episodes(dataset), pickle.dumps(dataset)
    dataset["reward"] = np.zeros(6)
    assert reader == expected and plain(reader[1:].returns) == [4, 9]
    with pytest.raises(ValueError, match=r"a column of the dataset .* has been changed since"):
        pickle.loads(pickled)
    reader.refresh()
    assert plain(reader.returns) == [0, 0, 0]


def test_convert_leaves_out_what_was_removed(dataset, tmp_path_factory):
    dataset.remove(2)
    folder = tmp_path_factory.mktemp("copy")
    copy = lookback.convert(dataset, folder)
    assert (copy == dataset, len(copy.removed), len(np.load(folder / "0.obs.npy"))) == (True, 0, 3)


@pytest.mark.parametrize("edit", ["label", "reward"])
def test_an_edit_does_not_make_a_damaged_episode_pass_and_remove_gets_rid_of_it(dataset, tmp_path, edit):
    np.load(next(tmp_path.glob("*.reward.npy")), mmap_mode="r+")[1] = 9
    EDITS[edit](dataset)
    with pytest.raises(CorruptFileError, match="damaged in 1 episode: 1"):
        Episodes(dataset)
    dataset.remove(1)
    assert len(Episodes(dataset)) == 2


# Format 1.


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "old")


@pytest.mark.parametrize("edit", ["remove", "label", "reward", "new extra"])
def test_the_first_write_upgrades_format_1_and_leaves_its_leaves(old, edit):
    before, reader = files_in(old), Dataset(old, "a")
    pickled = pickle.dumps(reader)
    assert checked_ids(reader) == ["0-0", "0-1"] and files_in(old) == before
    expected = Episodes(reader)
    expected = expected[1:] if edit == "remove" else (EDITS[edit](expected), expected)[1]
    EDITS[edit](Dataset(old, "a"))
    lookback.verify(old)
    assert Dataset(old) == expected and checked_ids(reader) == ["0-0", "0-1"]
    assert all(files_in(old)[name] == data for name, data in before.items() if "obs" in name)
    if edit in ("remove", "label"):
        assert checked_ids(pickle.loads(pickled)) == ["0-0", "0-1"]


def test_a_write_that_fails_does_not_upgrade(old):
    before = files_in(old)
    with pytest.raises(ValueError, match="extra fields"):
        Dataset(old, "a").add(paying(1))
    assert files_in(old) == before


@pytest.mark.parametrize(("place", "count"), [(-1, "1 episode"), (0, "2 episodes")], ids=["a frame", "the key frame"])
def test_what_was_damaged_in_format_1_stays_so(old, place, count):
    np.load(old / "0.obs.frame.lz4.npy", mmap_mode="r+")[place] ^= 1
    for _ in range(2):
        with pytest.raises(CorruptFileError, match=f"damaged in {count}"):
            lookback.verify(old)
        Dataset(old, "a").labels["task"] = "pick"
