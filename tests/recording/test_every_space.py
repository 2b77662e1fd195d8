"""Any space works for actions as it does for observations, in every recorder and every store."""

import copy
import pickle
import tempfile
import warnings

import gymnasium
from hypothesis import given
from hypothesis import strategies as st

import lookback
from tests.plain import plain, rows
from tests.strategies import FIXED, VARYING, nested_spaces


class Echo(gymnasium.Env):
    """It observes its action."""

    def __init__(self, space):
        self.observation_space, self.action_space = copy.deepcopy(space), copy.deepcopy(space)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return action, 0.0, False, False, {}


@given(nested_spaces(), st.sampled_from(["drain", "replay", "dataset"]))
def test_a_single_env(space, way):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        into = {"replay": lookback.ReplayBuffer(9, space, space), "dataset": lookback.Dataset(folder, "a")}.get(way)
        env, actions = lookback.record(Echo(space), into=into), [space.sample() for _ in range(3)]
        env.reset()
        for action in actions:
            env.step(action)
        env.close()
        stored = pickle.loads(pickle.dumps(env.drain(packed=True) if into is None else into))
        assert rows(stored["action"]) == rows(stored["next_obs"]) == plain(actions)
        assert way != "replay" or stored.action_space == space


@given(st.sampled_from([*FIXED, *VARYING]))
def test_a_vector_env(space):
    env = lookback.record(gymnasium.vector.SyncVectorEnv([lambda: Echo(space)] * 2))
    env.reset()
    for _ in range(2):
        env.step(env.action_space.sample())
    episodes = env.drain(packed=True)
    assert episodes.num_steps == 4 and rows(episodes["action"]) == rows(episodes["next_obs"])


def test_a_space_in_custom_data_stays_one():
    episode = lookback.SingleAgentEpisode()
    episode.custom_data["space"] = gymnasium.spaces.Dict(a=gymnasium.spaces.Discrete(2))
    assert isinstance(episode.fork().custom_data["space"], gymnasium.spaces.Dict)
