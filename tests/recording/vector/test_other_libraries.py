"""Vector envs and wrappers that do not behave as `SyncVectorEnv` does."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics

import lookback
from tests.envs import Counting, vector


def test_an_env_that_ignores_the_reset_mask_ends_all_episodes():
    env = lookback.record(gymnasium.make_vec("CartPole-v1", 2))
    env.reset(seed=0), env.step(np.ones(2, int))
    with pytest.warns(UserWarning, match="CartPoleVectorEnv ignored reset_mask"):
        firsts, _ = env.reset(options={"reset_mask": np.array([True, False])})
    env.step(np.ones(2, int))
    episodes = env.drain()
    assert [(len(episode), episode.is_truncated) for episode in episodes] == [(1, True), (1, False)] * 2
    assert episodes[3].get_observations(0).tolist() == firsts[1].tolist()


class ResetsAtOnce(VectorWrapper):
    def __init__(self, env, says_so=True):
        super().__init__(env)
        if says_so:
            self.metadata = {**env.metadata, "autoreset_mode": AutoresetMode.SAME_STEP}

    def step(self, actions):
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        if (done := terminated | truncated).any():
            info = {"final_obs": obs, "_final_obs": done}
            obs = self.env.reset(options={"reset_mask": done})[0]
        return obs, rewards, terminated, truncated, info


def steps_seen(env, **settings):
    env = lookback.record(env, **settings)
    env.reset(seed=0)
    for _ in range(4):
        env.step(np.zeros(1, int))
    return [episode.get_observations()["step"].tolist() for episode in env.drain()]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("inner", [AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED], ids=str)
def test_a_wrappers_own_mode_beats_the_envs_and_the_argument_beats_both(inner):
    def make(says_so):
        return ResetsAtOnce(vector([partial(Counting, [2])], inner), says_so)

    assert steps_seen(make(True)) == [[0, 1, 2]] * 2
    assert steps_seen(make(False), autoreset_mode="SameStep") == [[0, 1, 2]] * 2


def test_a_wrapper_that_resets_at_once_and_does_not_say_so_is_an_error():
    with pytest.raises(ValueError, match=r"its info has 'final_obs'.*pass autoreset_mode="):
        steps_seen(ResetsAtOnce(vector([partial(Counting, [2])]), says_so=False))


@pytest.mark.parametrize("as_list", [False, True])
def test_statistics_land_in_the_last_info_of_their_episode(as_list):
    if as_list:
        pytest.importorskip("gymnasium", "1.2")  # Before that, its two wrappers fail together.
    env = RecordEpisodeStatistics(vector([partial(Counting, [n]) for n in (2, 3)], AutoresetMode.SAME_STEP))
    env = lookback.record(DictInfoToList(env) if as_list else env)
    env.reset(seed=0)
    for _ in range(3):
        env.step(np.zeros(2, int))
    lengths = [[info.get("episode", {}).get("l") for info in episode.get_infos()] for episode in env.drain()]
    assert lengths == [[None, None, 2], [None, None], [None, None, None, 3]]


@pytest.fixture
def atari():
    """It writes its mode into the metadata of the base class, which is put right afterwards."""
    before = dict(VectorEnv.metadata)
    yield pytest.importorskip("ale_py.vector_env").AtariVectorEnv
    VectorEnv.metadata.clear()
    VectorEnv.metadata.update(before)


def test_ataris_mode_is_not_taken_for_that_of_another_env(atari):
    class Silent(VectorEnv):
        num_envs = 1

    lookback.record(atari("pong", 1)).close()
    with pytest.raises(ValueError, match="Silent does not say how it resets"):
        lookback.record(Silent())


@pytest.mark.parametrize("option", ["life_loss_info", "episodic_life"])
def test_no_step_of_atari_is_lost_with_a_life_and_none_is_made_up(atari, option):
    env = lookback.record(atari("breakout", 1, stack_num=1, **{option: True}))
    env.reset(seed=0)
    frames = [env.step(np.ones(1, int))[4]["episode_frame_number"][0] for _ in range(200)]
    episodes = env.drain()
    assert sum(episode.is_terminated for episode in episodes) >= 6
    resets = int((np.diff(frames) < 0).sum())
    assert (resets == 1, sum(map(len, episodes))) == (option == "life_loss_info", 200 - resets)
    assert all((np.diff([info["episode_frame_number"] for info in e.get_infos()]) > 0).all() for e in episodes)
