"""What `add` gives back, the priorities that it takes, and rewriting rewards."""

import numpy as np
import pytest

from lookback import Episodes, MultiAgentEpisode, ReplayBuffer, SingleAgentEpisode, transitions
from lookback.errors import EpisodeError
from tests.plain import plain


def counting(start, steps, **options):
    numbers = np.arange(start, start + steps + 1)
    return SingleAgentEpisode(
        observations=numbers, actions=numbers[1:], rewards=numbers[1:], len_lookback_buffer=0, **options
    )


@pytest.mark.parametrize("given_as", [list, Episodes])
def test_ids_come_in_the_order_of_the_steps(given_as):
    replay, episodes = ReplayBuffer(9), [counting(0, 2), counting(5, 0), counting(10, 3)]
    replay.add(counting(50, 1))
    ids = replay.add(given_as(episodes))
    assert (ids.tolist(), ids.dtype) == ([1, 2, 3, 4, 5], np.int64)
    assert plain(replay.get(ids)["obs"]) == [0, 1, 10, 11, 12]
    assert replay.add(given_as([])).tolist() == []


def test_those_of_agents_come_in_the_order_of_transitions():
    episode = MultiAgentEpisode()
    episode.add_env_reset(observations={"b": 10, "a": 0})
    for t in (1, 2):
        episode.add_env_step({"a": t, "b": 10 + t}, {"a": 0, "b": 0}, {"a": 1.0, "b": 1.0})
    replay = ReplayBuffer(9)
    assert plain(replay.get(replay.add(episode))["obs"]) == plain(transitions(episode)["obs"]) == [10, 11, 0, 1]


def test_steps_that_the_same_call_evicts_have_no_id():
    replay = ReplayBuffer(2, alpha=1)
    assert replay.add(counting(0, 4), priorities=[9, 9, 1, 3]).tolist() == [-1, -1, 2, 3]
    assert (replay.sample(4000, rng=0)["id"] == 3).mean() == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize("filled", [0, 5], ids=["in a row", "across the wrap"])
def test_priorities_equal_an_update_after_the_add(filled):
    episodes = [counting(0, 2, truncated=True, last_obs_unknown=True), counting(10, 2)]
    first, second = ReplayBuffer(6, alpha=0.5, seed=0), ReplayBuffer(6, alpha=0.5, seed=0)
    for replay in (first, second):
        replay.add(counting(50, filled, id_="old"))
    first.add(episodes, priorities=np.array([4.0, 99.0, 0.25, 16.0]))
    second.update_priorities(second.add(episodes), [4.0, 99.0, 0.25, 16.0])
    assert first == second
    first.add(counting(20, 1))
    assert first._ring.priorities.masses[(filled + 3) % 6] == 4  # The highest of the steps that were stored.


@pytest.mark.parametrize(
    ("priorities", "error", "message"),
    [
        ([1, 1], ValueError, r"expected shape \(3,\), one for each step, even for the 1 that have no next obs"),
        ([1, np.nan, 1], ValueError, "priorities: expected finite numbers"),
        ([1, -1, 1], ValueError, "priorities: expected finite numbers"),
        ("high", TypeError, "priorities: expected numbers"),
    ],
)
def test_bad_priorities_change_nothing(priorities, error, message):
    replay = ReplayBuffer(9, alpha=1)
    replay.add(counting(50, 2))
    before = replay.fork()
    with pytest.raises(error, match=message):
        replay.add(counting(0, 3, last_obs_unknown=True), priorities=priorities)
    assert replay == before


@pytest.mark.parametrize("given_as", [list, Episodes])
def test_the_chunk_that_does_not_meet_its_episode_is_named(given_as):
    replay, episodes = ReplayBuffer(99), [counting(10 * n, 4, id_=f"e{n}") for n in range(3)]
    replay.add([episode[:2] for episode in episodes])
    later = [episode[2:] for episode in episodes]
    later[1].set_observations(new_data=77, at_indices=0)
    with pytest.raises(EpisodeError, match="episode e1: the chunk's first observation differs"):
        replay.add(given_as(later))
    assert len(replay) == 6


def test_new_rewards_reach_n_step_returns():
    replay = ReplayBuffer(9)
    ids = replay.add(counting(0, 3))
    replay.update(ids[1:], reward=[0.5, 4])
    assert plain(replay["reward"]) == [1, 0.5, 4]
    assert plain(replay.get([0], n_step=3, gamma=0.5)["reward"]) == [2.25]
    assert replay["reward"].dtype == np.float32
    with pytest.raises(ValueError, match="reward: expected a value that float32 holds"):
        replay.update(ids[:1], reward=[1e300])


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
def test_the_flags_of_add_step_may_be_zeros_and_ones(dtype):
    replay, obs, no = ReplayBuffer(9, num_envs=3), np.zeros(3), np.zeros(3, dtype)
    replay.add_step(obs, obs, obs + 1, obs, np.array([0, 0, 1], dtype), no)
    replay.add_step(obs, obs, obs + 1, obs, no, no)
    assert plain(replay["t"]) == [0, 0, 0, 1, 1, 0]
    assert plain(replay["terminated"]) == [False, False, True, False, False, False]
