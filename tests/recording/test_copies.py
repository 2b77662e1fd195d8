"""A pickle or deep copy of a recorder, with its replay buffer, goes on as the original would."""

import copy
import gc
import pickle

import gymnasium
import pytest

import lookback
from lookback.errors import EpisodeError
from tests.envs import Counting, vector
from tests.plain import plain
from tests.recording.test_interrupts import KINDS, Run


def through_read_only_buffers(value):
    """As Ray hands it to a task."""
    buffers = []
    data = pickle.dumps(value, 5, buffer_callback=buffers.append)
    return pickle.loads(data, buffers=[buffer.raw().tobytes() for buffer in buffers])


COPIES = pytest.mark.parametrize("copied", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])


@pytest.mark.parametrize("copied", [*COPIES.args[1], through_read_only_buffers])
@pytest.mark.parametrize("replay_first", [False, True])
def test_the_running_episode_is_not_cut(copied, replay_first):
    replay = lookback.ReplayBuffer(99)
    env = lookback.record(Counting([9]), into=replay)
    env.reset(seed=0), env.step(0), env.step(0)
    pair = copied([replay, env])[::-1] if replay_first else copied([env, replay])
    for recorder, buffer in (pair, (env, replay)):
        recorder.step(0)
        assert (len(buffer), buffer.get([1], n_step=2)["reward"].item()) == (3, pytest.approx(1.99))


@COPIES
@pytest.mark.parametrize("into", [False, True], ids=["drain", "into"])
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_every_recorder(copied, kind, into):
    original = Run(kind, into, 4)
    twin, found = copied(original), []
    for run in (twin, original):
        run.play(5)
        found.append(plain((run.transitions(), run.env.window(2), run.env.stats())))
    assert found[0] == found[1]
    assert not into or len(twin.replay.episodes()) == len(original.replay.episodes())


@COPIES
def test_a_copy_whose_env_is_made_anew_keeps_its_steps_and_asks_for_a_reset(copied):
    pytest.importorskip("Box2D")
    env = lookback.record(gymnasium.make("LunarLander-v3"))
    env.reset(seed=0), env.step(0)
    twin = copied(env)
    with pytest.raises(EpisodeError, match="made anew"):
        twin.step(0)
    twin.reset(), twin.step(0), env.step(0)
    assert [(len(episode), episode.is_truncated) for episode in twin.drain()] == [(1, True), (1, False)]


def test_discarding_a_shallow_copy_leaves_the_original_recording(tmp_path):
    dataset = lookback.Dataset(tmp_path, "a")
    env = lookback.record(vector([lambda: Counting([1])] * 2, gymnasium.vector.AutoresetMode.SAME_STEP), into=dataset)
    env.reset(seed=0)
    copy.copy(env)
    gc.collect()
    for _ in range(5):
        env.step([0, 0])
    assert (len(dataset), env.unwrapped.closed) == (10, False)


def test_a_shallow_copy_and_its_original_are_one_recorder():
    env = lookback.record(Counting([2]))
    twin = copy.copy(env)
    twin.reset(seed=0)
    env.step(1)
    twin.step(2)
    with pytest.raises(EpisodeError, match="the episode has ended"):
        env.step(0)
    assert ([plain(episode["action"]) for episode in env.drain()], twin.drain()) == ([[1, 2]], [])
