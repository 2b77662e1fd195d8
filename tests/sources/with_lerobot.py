"""Both directions against the real LeRobot, which needs Python 3.12. CI runs this file in a stage of its own."""

import os

os.environ["HF_HUB_OFFLINE"] = "1"

import numpy as np
import pytest
from lerobot.datasets.lerobot_dataset import LeRobotDataset

import lookback
from lookback.cli import main
from lookback.interop.lerobot import to_lerobot
from tests.files.dataset.cameras import filmed, frame_of, numbers_in
from tests.plain import plain
from tests.sources.both_ways import read


@pytest.mark.parametrize("dtype", ["video", "image"])
def test_we_read_what_it_writes(tmp_path, dtype):
    features = {
        "observation.images.top": {"dtype": dtype, "shape": (64, 80, 3), "names": ["height", "width", "channels"]},
        "observation.state": {"dtype": "float32", "shape": (2,), "names": None},
        "observation.grid": {"dtype": "float32", "shape": (2, 3), "names": None},
        "action": {"dtype": "float32", "shape": (1,), "names": None},
    }
    theirs, number = LeRobotDataset.create("local/test", 10, features, root=tmp_path / "theirs"), 0
    for task, steps in ("pick", 5), ("place", 8), ("pick", 3):
        for number in range(number, number + steps):  # noqa: B020
            values = {"observation.state": np.float32([number, 1]), "observation.grid": np.ones((2, 3), np.float32)}
            theirs.add_frame(
                {"observation.images.top": frame_of(number), "action": np.float32([2]), "task": task} | values
            )
        number += 1
        theirs.save_episode()
    theirs.finalize()
    assert len(list((tmp_path / "theirs").rglob("*.mp4"))) == (dtype == "video")

    episodes = read(tmp_path / "theirs")
    assert (plain(episodes.lengths), plain(episodes.labels["task"])) == ([5, 8, 3], ["pick", "place", "pick"])
    assert plain(numbers_in(episodes["obs.images.top"])) == plain(episodes["obs.state"][:, 0]) == list(range(16))
    assert (episodes["obs.grid"].shape, episodes["action"].shape) == ((16, 2, 3), (16, 1))
    theirs = LeRobotDataset("local/test", root=tmp_path / "theirs", video_backend="pyav", return_uint8=True)
    frames = np.array([theirs[at]["observation.images.top"].permute(1, 2, 0) for at in range(16)])
    assert np.array_equal(episodes["obs.images.top"], frames if frames.dtype == np.uint8 else (frames * 255).round())


def test_it_reads_what_we_export(tmp_path):
    episodes = lookback.Episodes([filmed(0, 7, terminated=True), filmed(100, 4, truncated=True), filmed(200, 5)])
    episodes.labels["task"], episodes.labels["fps"], episodes["value"] = ["pick", "place", "pick"], 20, np.arange(16.0)
    lookback.convert(episodes, tmp_path / "ours", video=True)
    assert main(["export", str(tmp_path / "ours"), str(tmp_path / "theirs"), "--format", "lerobot"]) == 0

    theirs = LeRobotDataset("local/episodes", root=tmp_path / "theirs", return_uint8=True)
    rows = [theirs[at] for at in range(len(theirs))]
    numbers = plain(episodes["obs.number"])
    assert (theirs.fps, theirs.num_episodes, len(list((tmp_path / "theirs").rglob("*.mp4")))) == (20, 3, 1)
    assert [int(numbers_in(row["observation.front"].permute(1, 2, 0))) for row in rows] == numbers
    assert [int(row["observation.number"]) for row in rows] == [int(row["action"]) for row in rows] == numbers
    assert [row["task"] for row in rows] == ["pick"] * 7 + ["place"] * 4 + ["pick"] * 5

    back = read(tmp_path / "theirs")
    assert plain([back.terminated, back.truncated, back["value"]]) == plain(
        [episodes.terminated, episodes.truncated, episodes["value"]]
    )


def test_a_flat_observation_and_what_has_no_place(tmp_path):
    episodes = lookback.Episodes.from_columns({"obs": np.ones((3, 2)), "action": [0, 1], "success": True})
    with pytest.warns(UserWarning, match="no place for it: the label 'success', last observations"):
        to_lerobot(episodes, tmp_path, fps=5, task="wait")
    assert LeRobotDataset("local/episodes", root=tmp_path)[1]["observation.state"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "wait"}, "fps: expected it as an argument"),
        ({"fps": 5}, "task: expected text"),
        ({"fps": 0, "task": ""}, "fps"),
    ],
)
def test_bad_arguments_leave_no_folder(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        to_lerobot(filmed(0, 2), tmp_path / "out", **options)
    assert not os.listdir(tmp_path)


def test_both_flags_and_a_task_that_changes_come_back(tmp_path):
    columns = {"obs": np.ones((2, 2)), "action": [0, 1], "terminated": [0, 1], "truncated": [0, 1]}
    episodes = lookback.Episodes.from_columns(columns | {"task": ["reach", "lift"], "timestamp": [0.0, 7.0]})
    with pytest.warns(UserWarning, match="the extra 'timestamp'"):
        to_lerobot(episodes, tmp_path / "out", fps=10)
    (episode,) = lookback.read(tmp_path / "out")
    assert episode.is_terminated and episode.is_truncated
    assert list(episode["task"]) == ["reach", "lift"]
