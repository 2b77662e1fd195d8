"""`unroll` lays steps out by time and env."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lookback
from lookback import Collector, MultiAgentEpisode, SingleAgentEpisode
from tests.plain import plain

GAMMA, LAM = 0.9, 0.8


def plain_advantages(rewards, values, next_values, terminated, ended, is_step):
    """The recurrence over [T, N] arrays of calls, as a hand-written PPO has it. A reset counts as no step."""
    advantages, ahead = np.zeros_like(rewards), np.zeros(rewards.shape[1])
    for t in reversed(range(len(rewards))):
        error = rewards[t] + GAMMA * next_values[t] * ~terminated[t] - values[t]
        advantages[t] = ahead = np.where(is_step[t], error + GAMMA * LAM * ~ended[t] * ahead, 0)
    return advantages


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@given(seed=st.integers(0, 999), calls=st.integers(2, 12), envs=st.integers(1, 4))
def test_advantages_equal_a_plain_recurrence(mode, packed, seed, calls, envs):
    """An observation is its own value. The second rollout starts in mid-episode."""
    rng, collector = np.random.default_rng(seed), Collector(envs, autoreset_mode=mode)
    newest, is_waiting = rng.normal(size=envs), np.zeros(envs, bool)
    collector.reset(newest)
    for _ in range(2):
        obs, final_obs, rewards = rng.normal(size=(3, calls, envs))
        terminated, truncated = rng.random((2, calls, envs)) < 0.2
        is_step = np.ones((calls, envs), bool)
        for t in range(calls if mode == "NextStep" else 0):
            is_step[t] = ~is_waiting
            is_waiting = is_step[t] & (terminated[t] | truncated[t])
        ended, options = terminated | truncated, {"final_obs": final_obs} if mode == "SameStep" else {}
        collector.extend(rewards, obs, rewards, terminated, truncated, **options)
        next_values = np.where(ended, final_obs, obs) if options else obs
        expected = plain_advantages(rewards, np.vstack([newest, obs[:-1]]), next_values, terminated, ended, is_step)
        newest, episodes = obs[-1], collector.drain(packed=packed)
        lookback.add_advantages(episodes, lambda values: values, gamma=GAMMA, lam=LAM)
        batch = lookback.unroll(episodes)
        assert batch["valid"].shape == (is_step.sum(0).max(), envs)
        for env in range(envs):
            found = batch["advantage"][batch["valid"][:, env], env]
            np.testing.assert_allclose(found, expected[is_step[:, env], env], atol=1e-5)


def counting(start, steps, env):
    numbers = np.arange(start, start + steps + 1)
    episode = SingleAgentEpisode(observations=numbers, actions=numbers[1:], rewards=numbers[1:], len_lookback_buffer=0)
    episode.custom_data["env_index"] = env
    return episode


def test_only_a_chunk_that_goes_on_from_the_one_above_it_is_not_first():
    whole, other = counting(0, 6, 0), counting(10, 3, 0)
    batch = lookback.unroll([whole[1:2], whole[2:3], whole[4:5], other[1:2], other[:1]], keys=["obs", "first"])
    assert list(batch) == ["obs", "valid", "first"]
    assert plain(batch["obs"][:, 0]) == [1, 2, 4, 11, 10]
    assert plain(batch["first"][:, 0]) == [False, False, True, True, True]


def test_nothing_gives_an_empty_batch():
    batch = lookback.unroll(Collector(2, autoreset_mode="NextStep").drain(packed=True), keys=["obs", "logp"])
    assert {values.shape for values in batch.values()} == {(0, 0)}


@pytest.mark.parametrize(
    ("env", "error", "message"),
    [
        (-1, ValueError, "env_index: expected at least 0, found -1"),
        ("left", TypeError, "env_index: expected an integer, found str 'left'"),
        (10**14, MemoryError, "for 100,000,000,000,001 envs"),
    ],
)
@pytest.mark.parametrize("given_as", [list, lookback.Episodes])
def test_an_env_index_that_names_no_column_is_refused(given_as, env, error, message):
    with pytest.raises(error, match=message):
        lookback.unroll(given_as([counting(0, 1, env)]))


def test_agents_have_no_columns():
    episode = MultiAgentEpisode()
    episode.add_env_reset(observations={"a": 0})
    with pytest.raises(TypeError, match="found multi-agent ones; record with joint=True"):
        lookback.unroll(episode)
