"""A reward may be an array of any fixed shape, in replay and in advantages."""

from functools import partial

import numpy as np
import pytest

import lookback
from lookback import ReplayBuffer, SingleAgentEpisode, add_advantages, gae
from tests.envs import Counting
from tests.plain import plain


class TwoObjectives(Counting):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, np.array([self.step_, -1]), *rest


def episode_of(rewards, **options):
    steps = len(rewards)
    return SingleAgentEpisode(
        observations=list(range(steps + 1)), actions=[0] * steps, rewards=rewards, len_lookback_buffer=0, **options
    )


def test_recorded_into_replay():
    replay = ReplayBuffer(9)
    env = lookback.record(TwoObjectives([2]), into=replay)
    env.reset(), env.step(0), env.step(0)
    assert plain(replay.get([0, 1])["reward"]) == [[1, -1], [2, -1]]
    batch = replay.fork().get([0], n_step=2, gamma=0.5)
    assert plain([batch[key] for key in ("reward", "discount", "truncated")]) == [[[2, -1.5]], [0.25], [True]]
    assert replay.sample_sequences(3, 4)["reward"].shape == (3, 4, 2)
    assert plain(env.stats()["return"]) == [[3, -2]]


def test_shape_one_stays_in_replay_and_no_other_shape_joins_it():
    replay = ReplayBuffer(9)
    replay.add(episode_of([[1], [2]]))
    assert replay.get([0, 1])["reward"].shape == (2, 1)
    with pytest.raises(ValueError, match=r"reward: expected shape \(1,\), found \(\)"):
        replay.add_step(0, 0, 1.0, 1, False, False)
    with pytest.raises(TypeError, match="reward: expected a number"):
        ReplayBuffer(9).add_step(0, 0, "x", 1, False, False)


def test_a_late_reward_of_an_agent():
    replay, game = ReplayBuffer(9), lookback.MultiAgentEpisode(observations=[{"a": 0, "b": 0}])
    game.add_env_step({"a": 1}, {"a": 0}, {"a": [1, 2]}, terminateds={"a": True})
    rest = game.cut()
    rest.add_env_step({}, {}, {"a": [10, 20]})
    replay.add([game, rest])
    assert plain(replay.get([0])["reward"]) == [[11, 22]]


def test_each_objective_has_the_advantages_that_it_would_have_alone():
    rng = np.random.default_rng(0)
    rewards, values = rng.normal(size=(5, 2, 3)), rng.normal(size=(6, 2, 3))
    estimate = partial(gae, terminated=False, gamma=0.9, lam=0.8)
    together = estimate(rewards, values)[0]
    assert plain(together[:, 1, 2]) == plain(estimate(rewards[:, 1, 2], values[:, 1, 2])[0])
    by_critic, recorded = episode_of(rewards), episode_of(rewards, extra_model_outputs={"v": values[:-1]})
    add_advantages(by_critic, lambda obs: values[obs], gamma=0.9, lam=0.8)
    add_advantages(recorded, "v", last_values=values[-1:], gamma=0.9, lam=0.8)
    for episode in (by_critic, recorded):
        assert plain(episode.get_extra_model_outputs("advantage")) == plain(together)


def test_in_advantages_shape_one_is_a_number_and_values_are_never_broadcast():
    assert gae([[1], [1]], [0, 0, 0], terminated=True, gamma=1, lam=1)[0].tolist() == [2, 1]
    with pytest.raises(ValueError, match=r"values: expected shape \(3, 2\), found \(3,\)"):
        gae([[1, 2], [1, 2]], [0, 0, 0], terminated=True, gamma=1, lam=1)
