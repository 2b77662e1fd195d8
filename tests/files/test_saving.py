"""A save that succeeds loads, and one that does not leaves the old file whole."""

import gc
import os

import numpy as np
import pytest
from gymnasium import spaces

import lookback
from lookback import InfiniteLookbackBuffer, MultiAgentEpisode, ReplayBuffer, SingleAgentEpisode
from tests.interrupts import interrupted
from tests.replay.test_interrupts import is_free_for_other_threads


class Frozen(dict):
    def __hash__(self):
        return 0


def add_a_reward(episode):
    episode.rewards.append(1.0)


def inverted_box():
    space = spaces.Box(0, 1, (1,))
    space.low = np.float32([2])
    return space


SPOILERS = {
    "one more reward": add_a_reward,
    "a list as an extra": lambda e: dict.update(e.extra_model_outputs, v=[1.0]),
    "rewards as infos": lambda e: setattr(e, "infos", InfiniteLookbackBuffer([0, 0])),
    "another lookback": lambda e: setattr(e.actions, "lookback", 1),
    "a time": lambda e: setattr(e, "t", 5),
    "text as a flag": lambda e: setattr(e, "is_terminated", "no"),
    "a list as custom data": lambda e: setattr(e, "custom_data", [1]),
    "a dict as a key": lambda e: e.custom_data.update({Frozen(): 1}),
    "a dict in a set": lambda e: e.custom_data.update(seen={(1, Frozen())}),
    "a space that cannot be built": lambda e: setattr(e, "observation_space", inverted_box()),
}


@pytest.mark.parametrize("within_multi", [False, True])
@pytest.mark.parametrize("spoil", SPOILERS)
def test_what_would_not_load_is_refused_and_the_old_file_is_whole(tmp_path, spoil, within_multi):
    value = MultiAgentEpisode(observations=[{"a": 0}, {"a": 1}], actions=[{"a": 0}], len_lookback_buffer=0)
    episode = value.agent_episodes["a"]
    lookback.save(tmp_path / "run", "old")
    SPOILERS[spoil](episode)
    with pytest.raises((TypeError, ValueError), match="expected"):
        lookback.save(tmp_path / "run", [value if within_multi else episode])
    assert (lookback.load(tmp_path / "run"), os.listdir(tmp_path)) == ("old", ["run"])


def test_a_space_that_was_set_after_the_items_does_not_keep_them_from_loading(tmp_path):
    buffer = InfiniteLookbackBuffer([(1, 2)])
    buffer.space = spaces.Sequence(spaces.Discrete(3))
    lookback.save(tmp_path / "run", buffer)
    assert lookback.load(tmp_path / "run") == buffer


def test_a_save_that_is_interrupted_leaves_the_old_file_or_the_new(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # Only to keep it quick.
    path, replay = tmp_path / "run", ReplayBuffer(1)
    replay.add(SingleAgentEpisode(observations=[0, 1], actions=[0], rewards=[0], len_lookback_buffer=0))
    lookback.save(path, "old")
    old, found = path.read_bytes(), set()
    for _ in interrupted(lambda: path.write_bytes(old), lambda _: lookback.save(path, replay)):
        found.add(path.read_bytes() == old)
        assert path.read_bytes() == old or lookback.load(path) == replay
        assert (os.listdir(tmp_path), gc.isenabled()) == (["run"], True)
    assert found == {True, False}
    assert is_free_for_other_threads(replay)
