"""What a vector env does to infos and last observations before a recorder sees them gives no wrong value."""

import contextlib
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

import lookback
from tests.envs import MODES, Counting, Scripted, advance, vector
from tests.plain import plain

SAME = AutoresetMode.SAME_STEP
BOX = spaces.Box(-99, 99, (1,))
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*fork")


def started(env, **settings):
    env = lookback.record(env, **settings)
    env.reset(seed=0)
    return contextlib.closing(env)


@pytest.mark.parametrize("kind", ["sync", "async"])
@pytest.mark.parametrize("mode", MODES, ids=str)
def test_each_envs_value_arrives_whatever_the_type_of_the_first(kind, mode):
    first = {"cost": 0, "hit": False, "deep": {"speed": np.float32(1), "push": np.zeros(2, int)}}
    second = {"cost": 0.5, "hit": 3, "deep": {"speed": 0.1, "push": np.array([0.5, 1])}}
    makers = [partial(Counting, [2], info) for info in (first, second)]
    with started(vector(makers, mode, kind), info_fields=["cost"]) as env:
        advance(env, np.zeros(2, int)), advance(env, np.zeros(2, int))
        episodes = env.drain()
        assert "_add_info" not in vars(env.unwrapped)
    assert [plain(episode["cost"]) for episode in episodes] == [[0, 0], [0.5, 0.5]]
    assert [plain(episode.get_infos()[1:]) for episode in episodes] == plain([[first] * 2, [second] * 2])


class Reusing(gymnasium.Env):
    """It counts on from episode to episode, in one array and one list. Each episode has two steps."""

    observation_space, action_space = BOX, spaces.Discrete(3)

    def __init__(self):
        self.array, self.path = np.zeros(1, np.float32), []

    def reset(self, *, seed=None, options=None):
        self.array += 10
        self.path.clear()
        return self.array, {}

    def step(self, action):
        self.array += 1
        self.path.append(int(self.array[0]))
        return self.array, 1.0, False, len(self.path) == 2, {"path": self.path}


def test_a_sync_env_that_reuses_its_array_gives_the_true_last_observation():
    with started(vector([Reusing], SAME)) as env:
        env.step([0]), env.step([0])
        (episode,) = env.drain()
    assert plain(episode.get_observations()) == [[10], [11], [12]]
    assert episode.get_infos(-1) == {"path": [11, 12]}


@pytest.mark.parametrize("kind", ["async", "async-shared"])
def test_an_async_env_that_does_so_is_an_error_and_the_earlier_steps_are_kept(kind):
    with started(vector([Reusing], SAME, kind)) as env:
        env.step([0])
        with pytest.raises(ValueError, match=r"env 0: final_obs is the next episode's first .* return a copy"):
            env.step([0])
        assert plain(env.drain()[0].get_observations()) == [[10], [11]]


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_episodes_that_truly_end_where_the_next_starts_are_no_error(kind):
    with started(vector([lambda: Scripted(list(np.float32([[0], [1], [0]])), space=BOX)], SAME, kind)) as env:
        for _ in range(20):
            env.step([0])
        assert [plain(episode.get_observations()) for episode in env.drain()] == [[[0], [1], [0]]] * 10


def test_one_envs_innocent_end_does_not_clear_the_others():
    makers = [lambda: Scripted(list(np.float32([[0], [0]])), space=BOX), Reusing]
    with started(vector(makers, SAME, "async")) as env:
        env.step([0, 0])
        with pytest.raises(ValueError, match="env 1: final_obs is the next episode's first"):
            env.step([0, 0])


class ReusingInfo(Scripted):
    """Its info has the step as a cost, in one dict or in one array. Each episode has two steps."""

    def __init__(self, reused):
        super().__init__([0, 1, 2])
        self.reused, self.info, self.array = reused, {}, np.zeros(1)

    def reset(self, *, seed=None, options=None):
        return super().reset()[0], self.info_at(0)

    def step(self, action):
        obs, *rest, _ = super().step(action)
        return obs, *rest, self.info_at(obs)

    def info_at(self, t):
        self.array[:] = self.info["cost"] = 7 if self.reused == "constant" else t
        return {"cost": self.array} if self.reused == "array" else self.info


@pytest.mark.parametrize("reused", ["dict", "array"])
def test_a_reused_info_is_right_in_a_sync_env_and_an_error_in_an_async_one(reused):
    with started(vector([partial(ReusingInfo, reused)], SAME), info_fields=["cost"]) as env:
        env.step([0]), env.step([0])
        assert plain(env.drain()[0]["cost"].ravel()) == [1, 2]
    with started(vector([partial(ReusingInfo, reused)], SAME, "async"), info_fields=["cost"]) as env:
        env.step([0])
        with pytest.raises(ValueError, match=r"env 0: final_info is the next episode's first .* return a copy"):
            env.step([0])


def test_an_info_that_never_changes_may_be_reused():
    with started(vector([partial(ReusingInfo, "constant")], SAME, "async"), info_fields=["cost"]) as env:
        env.step([0]), env.step([0])
        assert plain(env.drain()[0]["cost"]) == [7, 7]


class Batched(VectorEnv):
    """A vector env of another library, around one `Reusing`. `wrap` makes its `final_obs` of that env's array."""

    def __init__(self, wrap, stack):
        self.num_envs, self.metadata = 1, {"autoreset_mode": SAME}
        self.single_observation_space, self.single_action_space = BOX, Reusing.action_space
        self.inner, self.wrap, self.stack = Reusing(), wrap, stack

    def reset(self, *, seed=None, options=None):
        return self.stack(self.inner.reset()[0]), {}

    def step(self, actions):
        obs, _, _, ended, _ = self.inner.step(0)
        info = {"final_obs": self.wrap(obs)} if ended else {}
        return self.reset()[0] if ended else self.stack(obs), [1.0], [False], [ended], info


@pytest.mark.parametrize(
    ("wrap", "stack", "steps"),
    [(np.atleast_2d, np.atleast_2d, 1), (lambda obs: [obs], lambda obs: np.array([obs]), 15)],
    ids=["in the same memory", "at each of eight ends"],
)
def test_another_librarys_env_is_an_error_once_that_is_certain(wrap, stack, steps):
    with started(Batched(wrap, stack)) as env:
        for _ in range(steps):
            env.step([0])
        with pytest.raises(ValueError, match="return a copy"):
            env.step([0])


class Doubling(VectorWrapper):
    def __init__(self, env, finals_too):
        super().__init__(env)
        self.finals_too = finals_too

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        return 2 * obs, info

    def step(self, actions):
        obs, *others, info = self.env.step(actions)
        if self.finals_too and "final_obs" in info:
            info["final_obs"][0] *= 2
        return 2 * obs, *others, info


@pytest.mark.parametrize("kind", ["sync", "async-shared"])
def test_a_wrapper_that_changes_observations_must_change_the_last_ones(kind):
    def make():
        return Scripted(list(np.float32([[1], [2]])), space=BOX)

    with started(Doubling(vector([make], SAME, kind), True)) as env:
        env.step([0])
        assert plain(env.drain()[0].get_observations()) == [[2], [4]]
    with (
        started(Doubling(vector([make], SAME, kind), False)) as env,
        pytest.raises(ValueError, match=r"changes the observations, but not the final_obs .* next-step"),
    ):
        env.step([0])


def test_ale_in_same_step_mode_has_no_info_fields():
    env = pytest.importorskip("ale_py.vector_env").AtariVectorEnv("pong", 1, autoreset_mode=SAME)
    with pytest.raises(ValueError, match=r"info_fields: in same-step mode, ale-py .* next-step mode"):
        lookback.record(env, info_fields=["lives"])
