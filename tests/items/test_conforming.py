"""Where a space is known and an item has its shape, the space decides the structure."""

import collections
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

import lookback
from lookback import InfiniteLookbackBuffer, MultiAgentEpisode, ReplayBuffer, SingleAgentEpisode
from tests.envs import MODES, Scripted, advance, vector
from tests.plain import plain

BOX, PAIR = spaces.Box(0, 0.1, (2,)), spaces.Tuple([spaces.Discrete(2), spaces.Discrete(9)])
Point = collections.namedtuple("Point", "x y")
# A space, two items as an env might write them, and those as one batch.
CASES = {
    "tuples in a Box, beyond its bounds": (BOX, [(0, 0.5), (1, 0.5)], [[0, 0.5], [1, 0.5]]),
    "an array and a named tuple": (BOX, [np.array([0, 0.5]), Point(1, 0.5)], [[0, 0.5], [1, 0.5]]),
    "nested tuples": (spaces.MultiBinary((1, 2)), [((0, 1),), ((1, 1),)], [[[0, 1]], [[1, 1]]]),
    "an array, then a tuple": (PAIR, [np.array([0, 5]), (1, 5)], ([0, 1], [5, 5])),
    "a tuple, then a list": (PAIR, [(0, 5), [1, 5]], ([0, 1], [5, 5])),
    "within a Dict": (
        spaces.Dict(a=BOX, b=spaces.Tuple([spaces.Discrete(2), BOX])),
        [{"a": (0, 1), "b": [0, (2, 3)]}, {"a": [4, 5], "b": (1, (6, 7))}],
        {"a": [[0, 1], [4, 5]], "b": ([0, 1], [[2, 3], [6, 7]])},
    ),
}
cases = pytest.mark.parametrize(("space", "items", "expected"), CASES.values(), ids=CASES)


@cases
def test_buffers(phase, space, items, expected):
    buffer = phase(InfiniteLookbackBuffer(space=space))
    buffer.append(items[0]), buffer.extend(items)
    buffer[2] = items[0]
    buffer[1] = items[1]
    buffer.finalize()
    assert plain(buffer[:2]) == plain(buffer.get([0, 9], fill=items[1])) == expected


@cases
def test_episodes(space, items, expected):
    single = SingleAgentEpisode(observations=items, observation_space=space, actions=[0], rewards=[0])
    multi = MultiAgentEpisode(observation_space=space if space is BOX else {"a": space}, action_space={"a": space})
    multi.add_env_reset(observations={"a": items[0]})
    multi.add_env_step({"a": items[1]}, {"a": items[0]}, {})
    multi.add_env_step({}, {"a": items[1]}, {})
    assert plain(single.finalize().observations.data) == expected
    assert plain(multi.finalize().get_observations()["a"]) == plain(multi.get_actions()["a"]) == expected


@cases
@pytest.mark.parametrize("into", [False, True])
@pytest.mark.parametrize("mode", [None, *MODES], ids=str)
def test_recorders(space, items, expected, mode, into):
    def make():
        env = Scripted(items, space=space)
        env.action_space = space
        return env

    replay = ReplayBuffer(9) if into else None
    env = lookback.record(vector([make], mode) if mode else make(), into=replay)
    env.reset()
    advance(env, env.action_space.sample()) if mode else env.step(items[0])
    (episode,) = replay.episodes() if into else env.drain()
    assert plain(episode.get_observations()) == expected
    assert mode or plain(episode.get_actions(0)) == plain(episode.get_observations(0))


@cases
def test_add_step(space, items, expected):
    one, two = ReplayBuffer(9, space), ReplayBuffer(9, space, num_envs=2)
    one.add_step(items[0], 0, 0, items[1], False, False)
    assert plain(one.episodes()[0].get_observations()) == expected
    if not isinstance(space, spaces.Dict):
        two.add_step(tuple(items) if space.shape else items, [0, 0], [0, 0], expected, [0, 0], [0, 0])
        assert plain(two.get([0, 1])["obs"]) == expected


def test_a_vector_env_has_a_tuples_entries_first():
    class Own(VectorEnv):
        num_envs, single_observation_space, single_action_space = 2, PAIR, PAIR
        observation_space = action_space = batch_space(PAIR, 2)

        def reset(self, *, seed=None, options=None):
            return np.array([[0, 1], [5, 6]]), {}

        def step(self, actions):
            return [[1, 0], [7, 8]], np.zeros(2), np.zeros(2, bool), np.zeros(2, bool), {}

    env = lookback.record(Own(), autoreset_mode="NextStep")
    env.reset(), env.step(np.array([[0, 1], [3, 4]]))
    first = env.drain()[0]
    assert plain((first.get_observations(), first.get_actions())) == (([0, 1], [5, 7]), ([0], [3]))


@pytest.mark.parametrize("kind", ["parallel", "turns"])
def test_pettingzoo_stores_a_tuple_as_a_box_action(kind):
    mpe = pytest.importorskip("mpe2.simple_v3")
    env = lookback.record((mpe.parallel_env if kind == "parallel" else mpe.env)(continuous_actions=True))
    env.reset(seed=0)
    action = (0.0, 0.5, 0.0, 0.0, 1.0)
    with pytest.MonkeyPatch.context() as patch:  # The env itself wants an array.
        step = env.env.step
        patch.setattr(
            env.env, "step", lambda a: step(np.float32(a) if kind == "turns" else {"agent_0": np.float32(action)})
        )
        env.step(action if kind == "turns" else {"agent_0": action})
    assert plain(env.drain()[0].get_actions()["agent_0"]) == [list(action)]


def test_what_lacks_the_shape_of_its_space_stays_as_it_came():
    assert InfiniteLookbackBuffer([(1, 2, 3)], space=BOX)[0] == (1, 2, 3)
    assert plain(InfiniteLookbackBuffer([[1, 2]], space=spaces.Tuple([BOX, BOX]))[0]) == [1, 2]


@pytest.mark.parametrize("again", [lambda buffer: buffer, lambda buffer: pickle.loads(pickle.dumps(buffer))])
def test_data_that_is_already_stored_keeps_its_structure(again):
    buffer = InfiniteLookbackBuffer([(0, 0.5)])
    buffer.finalize()
    buffer.space = BOX
    buffer = again(buffer)
    buffer.append((1.5, 0.5)), buffer.extend(([2, 3], [4, 5]))
    assert plain(buffer[:]) == ([0, 1.5, 2, 3], [0.5, 0.5, 4, 5])
