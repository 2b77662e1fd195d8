"""Damage does not spread: whatever copies whole episodes out of a dataset checks their checksums."""

import os
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from gymnasium.spaces import Discrete

from lookback import Dataset, Episodes, ReplayBuffer
from lookback.cli import main
from lookback.errors import CorruptFileError
from tests.files.dataset.writers import episode_of, files_in


def made(folder, compress=False):
    episodes = [episode_of(0, number) for number in range(3)]  # Of 1, 2 and 3 steps.
    for episode in episodes:
        episode.action_space = Discrete(9)
    Dataset(folder, "a", compress=compress).add(episodes)
    return episodes


def flip(folder, pattern, place):
    (path,) = folder.glob(pattern)
    np.load(path, mmap_mode="r+").reshape(-1).view(np.uint8)[place] ^= 1


def execute(folder, statement):
    with closing(sqlite3.connect(folder / "index.sqlite")) as connection, connection:
        connection.execute(statement)


DAMAGE = {  # Each hits episode 1 alone.
    "action": lambda folder: flip(folder, "*.action.npy", 8),
    "last observation": lambda folder: flip(folder, "*.last_obs.t.npy", 8),
    "flag": lambda folder: execute(folder, "UPDATE entries SET terminated = 0 WHERE number = 1"),
    "label": lambda folder: execute(folder, "UPDATE entries SET env_index = 5 WHERE number = 1"),
}
COPIES = {
    "index": lambda dataset: dataset[1],
    "loop": list,
    "selection": lambda dataset: dataset[[2, 1]][1],
    "Episodes": Episodes,
    "+": lambda dataset: Episodes() + dataset,
}


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_episode_is_not_copied_and_the_others_are(tmp_path, damage, copy):
    episodes = made(tmp_path)
    DAMAGE[damage](tmp_path)
    with pytest.raises(CorruptFileError, match=r"damaged in 1 episode: 1 \(id '0-1'\)$"):
        COPIES[copy](Dataset(tmp_path))
    assert list(Dataset(tmp_path)[[0, 2]]) == [episodes[0], episodes[2]]


def test_nor_is_it_added_anywhere(tmp_path):
    made(tmp_path / "source")
    DAMAGE["action"](tmp_path / "source")
    replay, target = ReplayBuffer(9), Dataset(tmp_path / "target", "a")
    before = files_in(tmp_path / "target")
    for destination in (replay, target):
        with pytest.raises(CorruptFileError, match="damaged in 1 episode"):
            destination.add(Dataset(tmp_path / "source"))
        assert len(destination) == 0
    assert files_in(tmp_path / "target") == before


def test_nor_is_it_converted(tmp_path, capsys):
    made(tmp_path / "source")
    DAMAGE["action"](tmp_path / "source")
    assert main(["convert", str(tmp_path / "source"), str(tmp_path / "copy")]) == 1
    assert "damaged in 1 episode" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["source"]


@pytest.mark.parametrize("file", ["*[0-9].obs.frame.lz4.npy", "*.last_obs.frame.lz4.npy"])
def test_a_damaged_key_frame_does_not_reach_the_episodes_that_are_compressed_against_it(tmp_path, file):
    made(tmp_path, compress=True)
    flip(tmp_path, file, 5)
    with pytest.raises(CorruptFileError, match=r"damaged in 1 episode: 2 \(id '0-2'\)"):
        Dataset(tmp_path)[2]


def test_a_damaged_space_is_not_copied(tmp_path):
    made(tmp_path)
    execute(tmp_path, "UPDATE spaces SET checksum = checksum + 1")
    with pytest.raises(CorruptFileError, match=r"spaces in its index\.sqlite are damaged"):
        Dataset(tmp_path)[0]
