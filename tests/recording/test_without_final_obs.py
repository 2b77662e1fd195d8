"""`final_obs=False`, and the other names that last observations come under."""

import pickle

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lookback
from lookback import Collector, ReplayBuffer
from tests.envs import Scripted
from tests.plain import joined, plain, steps_of

NO, YES = [False, False], [True, False]


def test_the_last_observation_repeats_the_one_before():
    collector = Collector(2, autoreset_mode="SameStep", final_obs=False)
    collector.reset([0, 10])
    collector.step([1, 1], [1, 11], [1.0, 1.0], NO, NO)
    collector.step([1, 1], [5, 12], [1.0, 1.0], NO, YES, {"x": np.array([3, 4]), "final_obs": np.array([99, 99])})
    collector.reset([20], envs=[1])
    ended, cut_short = pickle.loads(pickle.dumps(collector)).drain()
    assert (plain(ended.get_observations()), ended.is_truncated, ended.last_obs_unknown) == ([0, 1, 1], True, True)
    assert ended.get_infos(-1) == {"x": 3}
    assert (plain(cut_short.get_observations()), cut_short.last_obs_unknown) == ([10, 11, 12], False)
    assert plain(collector.window(1)) == [[5], [20]]


def contents(episodes):
    return sorted(repr((steps_of(episode), episode.last_obs_unknown)) for episode in episodes)


@pytest.mark.parametrize("mode", ["SameStep", "Disabled"])
@given(seed=st.integers(0, 999), envs=st.integers(1, 3), ways=st.lists(st.sampled_from("saex"), max_size=25))
def test_steps_into_replay_equal_an_add_of_the_drained_episodes(mode, seed, envs, ways):
    """A call is a step of all envs or of some, an `extend`, or follows a save and a restore."""
    rng, direct, added = np.random.default_rng(seed), ReplayBuffer(999), ReplayBuffer(999)
    collectors = [Collector(envs, autoreset_mode=mode, final_obs=False, into=into) for into in (direct, None)]
    first, chunks = rng.random(envs), []
    for collector in collectors:
        collector.reset(first)
    for way in ["a", *ways]:
        moved = rng.permutation(envs)[: rng.integers(1, envs + 1)] if way == "s" else np.arange(envs)
        calls = 4 if way == "e" and mode == "SameStep" else 1
        values = [*rng.random((3, calls, len(moved))), *(rng.random((2, calls, len(moved))) < 0.2)]
        ended, restarts = moved[(values[3] | values[4])[-1]], rng.random(envs)
        for collector in collectors:
            if way == "x":
                collector.set_recording(collector.get_recording())
            if way == "e":
                collector.extend(*values)
            else:
                collector.step(*(own[0] for own in values), envs=moved)
            if mode == "Disabled":
                collector.reset(restarts[ended], envs=ended)
        if rng.random() < 0.3:
            chunks += collectors[1].drain()
    chunks += collectors[1].drain()
    added.add(chunks)
    assert contents(direct.episodes()) == contents(added.episodes())
    assert plain(collectors[0].stats()) == plain(collectors[1].stats())
    for episode in joined(chunks):
        assert episode.last_obs_unknown == episode.is_done
        assert (episode.observations[-1] == episode.observations[-2]) == episode.is_done


def test_a_single_env_and_a_dataset(tmp_path):
    env = lookback.record(Scripted([0, 1, 9]), final_obs=False, into=lookback.Dataset(tmp_path, "a"))
    env.reset()
    env.step(0)
    assert env.step(0)[0] == 9
    dataset = lookback.Dataset(tmp_path)
    assert (plain(dataset["next_obs"]), dataset.last_obs_unknown.tolist()) == ([1, 1], [True])


@pytest.mark.parametrize(
    "info",
    [
        {"final_observation": np.array([1, 0]), "_final_observation": np.array(YES)},
        [{"terminal_observation": 1}, {}],
    ],
)
def test_other_libraries_names_count_as_final_obs(info):
    collector = Collector(2, autoreset_mode="SameStep")
    collector.reset([0, 10])
    collector.step([1, 1], [5, 11], [1.0, 1.0], YES, NO, info)
    assert [steps_of(episode)["obs"] for episode in collector.drain(running=False)] == [[0, 1]]
    collector.step([1, 1], [6, 12], [1.0, 1.0], NO, NO)
    assert [episode.get_infos(0) for episode in collector.drain()] == [{}, {}]


@pytest.mark.parametrize("call", ["step", "extend"])
def test_a_missing_one_names_the_cure_and_keeps_the_earlier_steps(call):
    collector = Collector(2, autoreset_mode="SameStep")
    collector.reset([0, 10])
    collector.step([1, 1], [1, 11], [1.0, 1.0], NO, NO)
    values = np.array([1, 1]), np.array([5, 12]), np.ones(2), np.array(YES), np.array(NO)
    with pytest.raises(ValueError, match="If the envs never show it, pass final_obs=False to Collector"):
        getattr(collector, call)(*(own[None] if call == "extend" else own for own in values))
    assert [plain(episode.get_observations()) for episode in collector.drain()] == [[0, 1], [10, 11]]


def test_it_is_refused_where_last_observations_do_come():
    with pytest.raises(ValueError, match="final_obs=False: an env that resets on the next step shows"):
        Collector(2, autoreset_mode="NextStep", final_obs=False)
    for env in (gymnasium.make_vec("CartPole-v1", 2), gymnasium.wrappers.Autoreset(Scripted([0, 1]))):
        with pytest.raises(ValueError, match="final_obs=False: an env that resets on the next step shows"):
            lookback.record(env, final_obs=False)
    collector = Collector(2, autoreset_mode="SameStep", final_obs=False)
    collector.reset([0, 10])
    with pytest.raises(ValueError, match="this collector was made with final_obs=False"):
        collector.step([1, 1], [1, 11], [1.0, 1.0], NO, NO, final_obs=[0, 0])


def test_a_recording_must_agree_on_it():
    state = Collector(2, autoreset_mode="SameStep").get_recording()
    with pytest.raises(ValueError, match="made with final_obs=False, found final_obs=True"):
        Collector(2, autoreset_mode="SameStep", final_obs=False).set_recording(state)
