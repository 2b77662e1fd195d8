"""Floats keep their precision, by every way in."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

import lookback
from lookback import InfiniteLookbackBuffer, MultiAgentEpisode, ReplayBuffer, SingleAgentEpisode
from tests.envs import Scripted
from tests.plain import plain

FINE = 123456789.125  # As float32, it is 123456792.


def box(dtype):
    return spaces.Box(-np.inf, np.inf, (1,), dtype)


def appended(values, space):
    buffer = InfiniteLookbackBuffer(space=space)
    for value in values:
        buffer.append(value)
    return np.asarray(buffer)


def extended(values, space):
    buffer = InfiniteLookbackBuffer(values[:1], space=space)
    buffer.finalize()
    for value in values[1:]:
        buffer.extend(value[None] if isinstance(value, np.ndarray) else [value])
    return buffer[:]


def overwritten(values, space):
    buffer = InfiniteLookbackBuffer(values[:1] * len(values), space=space)
    for index, value in enumerate(values):
        buffer[index] = value
    return np.asarray(buffer)


def of_episode(values, space):
    episode = SingleAgentEpisode(observation_space=space)
    episode.add_env_reset(values[0])
    for value in values[1:]:
        episode.add_env_step(value, 0, 0.0)
    return episode.finalize().get_observations()


def of_agent(values, space):
    episode = MultiAgentEpisode(observation_space=space and {"a": space})
    episode.add_env_reset(observations={"a": values[0]})
    for value in values[1:]:
        episode.add_env_step({"a": value}, {"a": 0}, {"a": 0.0})
    return episode.finalize()["a"].get_observations()


def recorded(values, space, into=None):
    env = lookback.record(Scripted(values, space=space or spaces.Space()), into=into)
    env.reset()
    for _ in values[1:]:
        env.step(0)
    return (env.drain() if into is None else into.episodes())[0].get_observations()


def recorded_into_replay(values, space):
    return recorded(values, space, ReplayBuffer(9))


WAYS = [appended, extended, overwritten, of_episode, of_agent, recorded, recorded_into_replay]
CASES = {  # The space's dtype, the first value, a later one, and what comes back.
    "up to the space": (np.float64, np.float32([0]), np.float64([FINE]), np.float64(FINE)),
    "Python's up to the space": (np.float64, np.float32([0]), [FINE], np.float64(FINE)),
    "no further than the space": (np.float32, np.float16([0]), np.float64([FINE]), np.float32(FINE)),
    "the space is reached": (np.float32, np.float32([0]), np.float64([FINE]), np.float32(FINE)),
    "the first is wider than the space": (np.float32, np.float64([0]), np.float64([FINE]), np.float64(FINE)),
    "an overflow is no rounding": (np.float32, np.float32([0]), np.float64([1e300]), np.float64(1e300)),
    "a wider array": (None, np.float16([0]), np.float32([1234.5678]), np.float32(1234.5678)),
    "a wider array that fits": (None, np.float32([0]), np.float64([0.5]), np.float32(0.5)),
    "Python's round": (None, np.float32([0]), [FINE], np.float32(FINE)),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("way", WAYS)
def test_a_leaf_widens_as_far_as_the_rule_says(way, case):
    dtype, first, later, expected = CASES[case]
    found = way([first, first, later, later], dtype and box(dtype))
    assert (found.dtype, found.tolist()) == (expected.dtype, [[0], [0], [expected.item()], [expected.item()]])


@pytest.mark.parametrize("into", [None, ReplayBuffer], ids=["drained", "replay"])
@pytest.mark.parametrize("envs", [None, 2])
def test_an_extra_that_starts_as_float16(envs, into):
    replay = into and into(9)
    env = lookback.record(
        gymnasium.make("CartPole-v1") if envs is None else gymnasium.make_vec("CartPole-v1", envs), into=replay
    )
    env.reset(seed=0)
    for value in (np.float16(1), np.float16(1), np.float32(2), np.float32(1234.5678)):
        env.step(env.action_space.sample(), v=value if envs is None else np.full(envs, value))
    assert (env.drain(packed=True) if into is None else replay)["v"][-1] == np.float32(1234.5678)


def test_add_step_and_update_widen_what_was_not_declared():
    replay = ReplayBuffer(9, box(np.float32))
    replay.add_field("declared")
    for value in (np.float32(0), 0.1, np.float64(FINE)):
        replay.add_step([value], 0, value, [value], True, False, declared=value, free=value, later=np.float32(0))
    replay.update([0], later=[0.1])
    assert replay["later"].dtype == np.float32
    replay.update([1], later=np.float64([FINE]))
    assert replay["free"].tolist() == [0, np.float32(0.1), FINE]
    assert replay["later"].tolist() == [np.float32(0.1), FINE, 0]
    assert {replay[key].dtype for key in ("obs", "reward", "declared")} == {np.dtype(np.float32)}


def test_an_episode_goes_on_where_a_loop_casts_obs_for_its_policy():
    replay, positions = ReplayBuffer(9), np.arange(4.0)[:, None] / 10
    for t in range(3):
        replay.add_step(positions[t].astype(np.float32), 0, 1, positions[t + 1], False, False)
    assert replay["t"].tolist() == [0, 1, 2]


def test_a_wider_tensor_widens():
    torch = pytest.importorskip("torch")
    assert appended([torch.zeros(1), torch.tensor([FINE], dtype=torch.float64)], None).tolist() == [[0], [FINE]]


def test_joining_a_buffer_of_python_floats_rounds_them():
    buffer = InfiniteLookbackBuffer([np.float32(0)])
    assert (buffer + InfiniteLookbackBuffer([0.1])).dtype == (buffer + 0.1).dtype == np.float32
    assert (buffer + InfiniteLookbackBuffer([np.float64(0.1)])).dtype == (buffer + np.float64(0.1)).dtype == np.float64


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2", "float8_e4m3fn"])
def test_the_small_floats_of_jax_become_float32(name, tmp_path):
    jax = pytest.importorskip("jax")
    value = jax.device_get(jax.numpy.array([0.5, -2], name))
    env, replay = lookback.record(gymnasium.make("CartPole-v1")), ReplayBuffer(9)
    env.reset(seed=0)
    env.step(0, v=value, listed=list(value))
    replay.add_step(0, 0, value[0], 1, False, False, v=value)
    lookback.save(tmp_path / "file", [value, value[0]])
    columns = lookback.Episodes.from_columns({"obs": value[None], "action": [0], "done": [True]})
    (episode,), (loaded, number) = env.drain(), lookback.load(tmp_path / "file")
    for found in (
        episode["v"][0],
        episode["listed"][0],
        replay["v"][0],
        appended([value], None)[0],
        columns["obs"][0],
        loaded,
    ):
        assert (found.dtype, found.tolist()) == (np.float32, [0.5, -2])
    assert (type(number), plain(replay["reward"])) == (np.float32, [0.5])


@pytest.mark.parametrize("copy", ["file", "state", "dataset"])
def test_a_dict_space_that_keeps_its_order_still_does_in_a_batch(tmp_path, copy):
    space = spaces.Dict([("b", spaces.Discrete(2)), ("a", spaces.Discrete(3))])
    space.sort_keys = False  # As `sort_keys=False` sets it, from Gymnasium 1.4 on.
    episode = SingleAgentEpisode(observations=[{"b": 0, "a": 0}], observation_space=space)
    lookback.save(tmp_path / "file", episode)
    lookback.Dataset(tmp_path / "dataset", "a").add(episode)
    found = {
        "file": lookback.load(tmp_path / "file"),
        "state": SingleAgentEpisode.from_state(episode.get_state()),
        "dataset": lookback.load(tmp_path / "dataset")[0],
    }[copy].observation_space
    assert (list(found), found.sort_keys) == (["b", "a"], False)
    assert list(batch_space(found, 2)) == list(batch_space(space, 2))
