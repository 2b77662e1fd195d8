"""A loop around `add_step` that stores resets, or breaks every episode, is told so."""

import pickle

import gymnasium as gym
import numpy as np
import pytest

from lookback import ReplayBuffer


def run_loop(replay, calls, **options):
    """The loop of a user who knows nothing of autoresets. Each episode has three steps, and its reset one call."""
    env = gym.make_vec("CartPole-v1", 2, "sync", max_episode_steps=3)
    obs, _ = env.reset(seed=0)
    for _ in range(calls):
        next_obs, reward, terminated, truncated, _ = env.step(np.zeros(2, int))
        replay.add_step(obs, [0, 0], reward, next_obs, terminated, truncated, **options)
        obs = next_obs


def test_resets_that_are_stored_as_steps_are_an_error_at_the_eighth():
    replay = ReplayBuffer(999, num_envs=2)
    with pytest.raises(ValueError, match=r"first 8 ends of env 0 .* mask=.* first="):
        run_loop(replay, 99)
    assert len(replay) == 2 * 31


def test_a_caller_who_has_given_a_mask_is_believed():
    replay = ReplayBuffer(999, num_envs=2)
    run_loop(replay, 1, mask=True)
    run_loop(replay, 99)
    assert len(replay) == 200


def end_and_go_on(replay, reward=0, obs=1, **options):
    replay.add_step(0, 0, 1, 1, True, False)
    replay.add_step(obs, 0, reward, 0, False, False, **options)


@pytest.mark.parametrize("other", [{"reward": 1}, {"obs": 2}, {"first": True}], ids=str)
def test_one_end_that_is_followed_otherwise_clears_the_env_for_good(other):
    replay = ReplayBuffer(99)
    for _ in range(7):
        end_and_go_on(replay)
    end_and_go_on(replay, **other)
    replay = pickle.loads(pickle.dumps(replay))
    for _ in range(20):
        end_and_go_on(replay)
    assert len(replay) == 56


def test_the_count_outlasts_a_save_and_the_error_changes_nothing():
    replay = ReplayBuffer(99)
    for _ in range(7):
        end_and_go_on(replay)
    replay = ReplayBuffer.from_state(replay.get_state())
    replay.add_step(0, 0, 1, 1, True, False)
    before = replay.fork()
    for _ in range(2):
        with pytest.raises(ValueError, match="first 8 ends"):
            replay.add_step(1, 0, 0, 0, False, False)
    assert replay == before


def test_observations_that_never_follow_on_are_an_error_even_while_some_envs_end():
    replay = ReplayBuffer(999, num_envs=2)
    with pytest.raises(ValueError, match=r"100 steps in a row each started an episode.* first=True"):
        for t in range(101):
            replay.add_step([t, t], [0, 0], [1, 1], [t + 0.5] * 2, [t % 5 == 0, False], [False, False])
    assert len(replay) == 200


def test_loose_transitions_are_taken_with_first():
    replay = ReplayBuffer(999)
    for t in range(200):
        replay.add_step(t, 0, 0.0, t + 0.5, False, False, first=True)
    assert len(replay) == 200
