"""What copies of buffers and episodes take along."""

import copy
import gc
import pickle
import tracemalloc

import numpy as np
import pytest

import lookback
from lookback import InfiniteLookbackBuffer, MultiAgentEpisode, ReplayBuffer, SingleAgentEpisode


class Single(SingleAgentEpisode):
    pass


class Slotted(SingleAgentEpisode):
    __slots__ = ("notes",)


class Multi(MultiAgentEpisode):
    pass


class Buffer(InfiniteLookbackBuffer):
    pass


class Replay(ReplayBuffer):
    pass


@pytest.mark.parametrize("make", [Single, Slotted, Multi, Buffer, lambda: Replay(1)])
def test_a_copy_or_fork_has_a_subclasss_attributes(make):
    value = make()
    value.notes = [1]
    assert copy.copy(value).notes is value.notes
    for twin in (value.fork(), copy.deepcopy(value), pickle.loads(pickle.dumps(value))):
        assert (type(twin), twin.notes, twin.notes is value.notes) == (type(value), [1], False)
    value.notes = [value]
    twin = value.fork()
    assert twin.notes[0] is twin


def test_a_cut_has_none_as_in_rllib():
    class Theirs(pytest.importorskip("ray.rllib.env.single_agent_episode").SingleAgentEpisode):
        pass

    for episode in (Single(), Theirs()):
        episode.add_env_reset(0)
        episode.notes = [1]
        assert not hasattr(episode.cut(), "notes") and not hasattr(episode[:], "notes")


@pytest.mark.parametrize("is_multi", [False, True])
def test_a_deep_copy_of_a_loaded_episode_holds_only_its_own_arrays(tmp_path, is_multi):
    frames = np.zeros((2, 20_000), np.uint8)
    episode = SingleAgentEpisode(observations=frames, actions=[0], rewards=[0], len_lookback_buffer=0)
    if is_multi:
        episode = MultiAgentEpisode(observations=[{"a": frame} for frame in frames], actions=[{"a": 0}])
    lookback.save(tmp_path / "many", [episode] * 200)
    tracemalloc.start()
    kept = copy.deepcopy(lookback.load(tmp_path / "many")[7])
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept == episode
    assert held < 10 * frames.nbytes
