"""Frames kept as video come back at their own step, with the same bytes however they are reached."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium
import numpy as np
import pytest

import lookback
from lookback import Dataset, Episodes
from lookback.cli import main
from lookback.errors import CorruptFileError
from lookback.storage.video import Encoder
from tests.files.dataset.cameras import Camera, assert_in_step, filmed, frame_of, numbers_in
from tests.files.dataset.writers import files_in


@pytest.fixture
def dataset(tmp_path):
    dataset = Dataset(tmp_path / "data", "a", video=True)
    dataset.add([filmed(0, 21, terminated=True), filmed(100, 8), filmed(200, 1), filmed(300, 0)])
    return dataset


@pytest.fixture
def no_encoding(monkeypatch):
    return partial(monkeypatch.setattr, Encoder, "add", lambda *args, **options: pytest.fail("a frame was encoded"))


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("*front*"))


def test_frames_are_at_their_step_at_random_and_in_sequence(dataset):
    batch = dataset.sample(200, offsets={"obs": [-1, 0, 5]}, pad="repeat")
    for obs in (batch["obs"], batch["next_obs"], dataset["obs"], dataset.last_obs, dataset[0].get_observations()):
        assert_in_step(obs)
    assert numbers_in(dataset.last_obs["front"]).tolist() == [21, 108, 201, 300]


def test_a_frame_has_the_same_bytes_however_it_is_reached(dataset, tmp_path):
    whole, order = dataset["obs.front"], np.random.default_rng(0).permutation(30)
    for reader in (dataset, Dataset(tmp_path / "data"), pickle.loads(pickle.dumps(dataset))):
        for ids in (order, range(30), range(29, -1, -1)):
            assert all(np.array_equal(reader.get([at])["obs"]["front"][0], whole[at]) for at in ids)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda at: dataset.get([at])["obs"]["front"][0], order))
    assert np.array_equal(found, whole[order])


def test_it_is_small_and_close(dataset, tmp_path):
    exact = Episodes([filmed(0, 21), filmed(100, 8), filmed(200, 1)])["obs.front"]
    assert size_of(tmp_path / "data") < exact.nbytes / 30
    assert np.abs(dataset["obs.front"].astype(int) - exact).mean() < 3


@pytest.mark.parametrize("shape", [(65, 67), (64, 129), (17, 33), (1, 48)])
def test_odd_sizes(tmp_path, shape):
    dataset = Dataset(tmp_path, "a", video=["obs.front"])
    dataset.add(episode := filmed(0xFF00, 9, shape))
    assert_in_step(dataset["obs"])
    assert np.abs(dataset["obs.front"].astype(int) - episode.get_observations()["front"][:-1])[:, :, -1].max() < 30


def test_a_lower_crf_is_closer_and_the_dataset_remembers_it(tmp_path):
    smooth = np.random.default_rng(0).random((4, 16, 16, 3)).repeat(4, 1).repeat(4, 2).cumsum(2) * 5
    episode = lookback.SingleAgentEpisode(
        observations=smooth.astype(np.uint8), actions=[0] * 3, rewards=[0] * 3, len_lookback_buffer=0
    )
    errors = []
    for crf in (5, 45):
        Dataset(tmp_path / str(crf), "a", video=True, crf=crf).add(episode)
        (later := Dataset(tmp_path / str(crf), "a")).add(episode)
        assert np.array_equal(later[0].get_observations(), later[1].get_observations())
        errors.append(np.abs(later[0].get_observations() - smooth).mean())
    assert errors[0] < errors[1]


def test_a_copy_of_a_trimmed_selection_moves_the_packets(dataset, tmp_path, no_encoding):
    no_encoding()
    chosen = dataset[[1, 0]].trim(3, -2)
    assert_in_step(chosen["obs"]), assert_in_step(chosen.last_obs)
    Dataset(tmp_path / "added", "a", video=True).add(chosen)
    for copy in (lookback.convert(chosen, tmp_path / "copy"), Dataset(tmp_path / "added")):
        assert copy == chosen
        lookback.verify(copy._folder)
    assert size_of(tmp_path / "copy") < size_of(tmp_path / "data")


def test_a_dataset_that_never_asked_for_video_loses_nothing(dataset, tmp_path):
    noisy = filmed(400, 3)
    noisy.set_observations(
        new_data={"front": np.random.default_rng(0).integers(256, size=(64, 80, 3), dtype=np.uint8), "number": 0},
        at_indices=1,
    )
    other = Dataset(tmp_path / "other", "a")
    other.add(dataset), other.add(noisy)
    assert other[:-1] == dataset and other[-1] == noisy
    assert list((tmp_path / "other").glob("*.video.npy"))


def test_video_false_decodes(dataset, tmp_path):
    assert lookback.convert(dataset, tmp_path / "raw", video=False) == dataset
    assert np.array_equal(np.load(tmp_path / "raw/0.obs.front.npy"), dataset["obs.front"])


def test_chunks_join_though_the_seam_has_lost_bits(tmp_path):
    whole, dataset = filmed(0, 30, terminated=True), Dataset(tmp_path, "a", video=True)
    stranger = whole[11:12]
    stranger.set_observations(new_data={"front": frame_of(999), "number": 11}, at_indices=0)
    for chunk in (whole[:11], stranger, whole[11:12], whole[12:]):
        dataset.add(chunk)
    assert dataset.lengths.tolist() == [30, 1]
    assert numbers_in(dataset[0].get_observations()["front"]).tolist() == list(range(31))


@pytest.mark.parametrize("envs", [None, 3, 17])
def test_a_recorder_encodes_as_it_goes(tmp_path, envs):
    makers = [partial(Camera, 35 + env, 1000 * env, (256, 256) if envs != 17 else (64, 80)) for env in range(envs or 1)]
    dataset = Dataset(tmp_path, "a", video=True)
    env = lookback.record(gymnasium.vector.SyncVectorEnv(makers) if envs else makers[0](), into=dataset, lookback=2)
    env.reset()
    for step in range(100):
        if step == 50:
            env.reset()
        if step == 70:
            env.discard(**({"envs": [0], "ended": False} if envs else {}))
        if step % 23 == 22:
            env.get_recording()
        if env.step([0] * envs if envs else 0)[2] is True:
            env.reset()
    env.close()
    lookback.verify(tmp_path)
    assert dataset.num_steps >= 64 * (envs or 1)
    for episode in dataset:
        assert_in_step(obs := episode.get_observations())
        assert obs["number"][1:].tolist() == episode.get_rewards().tolist() and episode.t_started == 0


def test_no_step_of_a_recorder_encodes_more_than_two_frames(tmp_path, monkeypatch):
    counts, add = [], Encoder.add
    monkeypatch.setattr(Encoder, "add", lambda *args, **options: (counts.append(step), add(*args, **options)))
    env = lookback.record(Camera(60, shape=(480, 640)), into=Dataset(tmp_path, "a", video=True))
    env.reset()
    for step in range(60):  # noqa: B007
        env.step(0)
    assert np.bincount(counts).max() == 2 and len(counts) < 70


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_of_a_data_loader(dataset, context):
    torch = pytest.importorskip("torch")
    dataset.sample(4)
    loader = torch.utils.data.DataLoader(dataset.rows(), 7, True, num_workers=2, multiprocessing_context=context)
    batches = list(loader)
    for batch in batches:
        assert_in_step(batch["obs"]), assert_in_step(batch["next_obs"])
    assert sum(len(batch["action"]) for batch in batches) == 30


def test_other_leaves_are_compressed_beside_it_and_a_small_one_decodes_nothing(tmp_path, monkeypatch):
    obs = {"front": np.array([frame_of(0), frame_of(1)]), "depth": np.ones((2, 40, 40), np.float32), "t": [0, 1]}
    dataset = Dataset(tmp_path, "a", compress=True, video=True)
    dataset.add(Episodes.from_columns({"obs": obs, "action": [0, 0]}, last="repeat"))
    assert {path.name.split(".", 2)[2] for path in tmp_path.glob("?.obs.*") if "stops" not in path.name} == {
        *("depth.lz4.npy", "front.frames.npy", "front.table.npy", "front.video.npy", "t.npy")
    }
    monkeypatch.setattr("lookback.storage.video.Video.frames", None)
    assert dataset[:].get([1], keys=["obs.t", "obs.depth"])["obs"]["t"].tolist() == [1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"video": ["obs.number"]},
            ValueError,
            r"obs.number to be of uint8 with shape \(H, W, 3\) and sides of at most 8192, found int64",
        ),
        ({"video": ["obs.wrist"]}, ValueError, r"any of \['obs.front', 'obs.number'\], found 'obs.wrist'"),
        ({"video": True}, ValueError, "sides of 64 or more, found obs="),
        ({"video": ["action"]}, ValueError, "expected paths of observations"),
        ({"video": "obs.front"}, TypeError, "video"),
        ({"video": True, "crf": 52}, ValueError, "crf: expected a finite number from 0 to 51"),
        ({"crf": 20}, ValueError, "crf: expected it only with video="),
    ],
)
def test_what_cannot_be_video_is_refused_and_the_folder_is_as_it_was(tmp_path, options, error, message):
    Dataset(tmp_path, "a")
    before = files_in(tmp_path)
    with pytest.raises(error, match=message):
        Dataset(tmp_path, "a", **options).add(filmed(0, 1, (32, 32)))
    assert files_in(tmp_path) == before
    with pytest.raises(error, match=message):
        lookback.convert([filmed(0, 1, (32, 32))], tmp_path / "copy", **options)
    assert files_in(tmp_path) == before


def test_a_recorder_refuses_it_at_the_first_reset(tmp_path):
    env = lookback.record(Camera(), into=Dataset(tmp_path, "a", video=["obs.number"]))
    with pytest.raises(ValueError, match="to be of uint8"):
        env.reset()


def test_the_first_add_settles_it(dataset, tmp_path):
    with pytest.raises(ValueError, match=r"expected \['obs.front'\] among them"):
        Dataset(tmp_path / "data", "a", video=False)
    Dataset(tmp_path / "raw", "a").add(filmed(0, 1))
    with pytest.warns(UserWarning, match="begun without video"):
        Dataset(tmp_path / "raw", "a", video=True)


def test_a_damaged_packet_is_not_copied_and_a_batch_of_it_is_never_a_crash(dataset, tmp_path):
    (path,) = (tmp_path / "data").glob("*.video.npy")
    data, rng = np.load(path, mmap_mode="r+"), np.random.default_rng(0)
    for at in [0, 5, 8, 9, *rng.integers(len(data), size=30)]:
        data[at] ^= 0x55
        for use in (lookback.verify, lambda folder: lookback.convert(folder, tmp_path / "copy")):
            with pytest.raises(CorruptFileError, match="damaged in 1 episode"):
                use(tmp_path / "data")
        try:
            assert Dataset(tmp_path / "data")["obs.front"].shape == (30, 64, 80, 3)
        except CorruptFileError as error:
            assert "a video is damaged" in str(error)
        data[at] ^= 0x55
    assert os.listdir(tmp_path) == ["data"]


def test_the_command_line(tmp_path, capsys):
    record = ["record", "tests.files.dataset.cameras:Camera-v0", "--episodes", "2", "--out"]
    assert main([*record, f"{tmp_path}/filmed/", "--video", "--crf", "30"]) == main([*record, f"{tmp_path}/raw/"]) == 0
    assert main(["convert", "--video", f"{tmp_path}/raw", f"{tmp_path}/all"]) == 0
    assert main(["convert", f"{tmp_path}/raw", f"{tmp_path}/one", "--camera", "obs.front"]) == 0
    for name in ("filmed", "all", "one"):
        assert size_of(tmp_path / name) < size_of(tmp_path / "raw") / 30
        assert_in_step(Dataset(tmp_path / name)["obs"])
    assert main([*record, f"{tmp_path}/run.npz", "--video"]) == 1
    assert main(["record", "CartPole-v1", "--video", "--out", f"{tmp_path}/none/"]) == 1
    assert "found obs=float32[4]" in capsys.readouterr().err and not (tmp_path / "none").exists()
