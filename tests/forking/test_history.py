"""What is done to an env beside its steps is in a fork from history, or the fork is refused."""

import random
import threading
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv

import lookback
from lookback.errors import ForkError
from lookback.forking.outcomes import digest
from tests.envs import Counting, vector
from tests.forking.test_fork import make, run
from tests.plain import plain

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def started(env):
    env = lookback.record(env, keep_history=True)
    env.reset(seed=0), run(env, 5)
    return env


@pytest.mark.parametrize("steps_after", [0, 70])
def test_a_new_generator_is_in_the_fork(steps_after):
    env = started(make("LunarLander-v3"))
    env.np_random = np.random.default_rng(5)
    run(env, steps_after)
    twin = env.fork()
    assert run(twin.fork(), 70) == run(twin, 70) == run(env, 70)


def test_a_draw_from_the_envs_generator_is_in_the_fork():
    env = started(make("LunarLander-v3"))
    env.np_random.random()
    assert run(env.fork(), 70) == run(env, 70)


@pytest.mark.parametrize("seed", [None, 3])
def test_a_fork_samples_the_actions_that_the_original_would(seed):
    env = started(make("LunarLander-v3", continuous=True))
    if seed is not None:
        env.action_space.seed(seed)
    env.action_space.sample()
    assert plain(env.fork().action_space.sample()) == plain(env.action_space.sample())


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["same", "different"])
def test_what_was_sent_to_an_async_envs_workers_is_sent_to_the_forks(mode):
    with closing(started(AsyncVectorEnv([partial(make, "CartPole-v1")] * 2, observation_mode=mode))) as env:
        env.unwrapped.set_attr("force_mag", [1.0, 30.0])
        run(env, 3)
        env.unwrapped.call("set_wrapper_attr", "gravity", 2.0)
        with closing(env.fork()) as twin:
            assert twin.unwrapped.get_attr("force_mag") == (1, 30)
            assert run(twin, 30) == run(env, 30)


@pytest.mark.parametrize(
    ("name", "value"),
    [("gravity", -5.0), ("offset", np.ones(2)), ("_goal", [1, 2]), ("limits", {"x": (0, 1)}), ("wind_dir", np.ones(2))],
)
def test_an_attribute_set_by_hand_is_refused(name, value):
    env = started(make("LunarLander-v3"))
    setattr(env.unwrapped, name, value)
    with pytest.raises(ForkError, match=rf"LunarLander\.{name} is not what it was in the recorded env"):
        env.fork()


class Locking(gymnasium.RewardWrapper, gymnasium.utils.RecordConstructorArgs):
    def __init__(self, env):
        gymnasium.utils.RecordConstructorArgs.__init__(self)
        gymnasium.RewardWrapper.__init__(self, env)
        self.lock, self.scale = threading.Lock(), np.ones(1)

    def reward(self, reward):
        return float(reward * self.scale[0])


def test_an_attribute_set_on_a_wrapper_that_cannot_be_copied_is_in_a_snapshot_or_refused():
    env = started(Locking(make("CartPole-v1")))
    env.env.scale[0] = 2
    assert run(env.fork(), 30) == run(env, 30)
    env = started(Locking(make("LunarLander-v3")))
    assert run(env.fork(), 30) == run(env, 30)
    env.env.scale[0] = 2
    with pytest.raises(ForkError, match=r"Locking\.scale is not what it was"):
        env.fork()


class Peeking(gymnasium.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.inner, self.world = env.unwrapped, None

    def reward(self, reward):
        self.world = self.inner.world
        return self.inner.lander.angle


def test_a_wrapper_that_holds_parts_of_the_env_holds_the_forks():
    env = started(Peeking(make("LunarLander-v3")))
    twin = env.fork()
    assert twin.env.world is twin.unwrapped.world is not env.unwrapped.world
    assert run(twin, 70) == run(env, 70)


@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize("into", [False, True])
def test_check_fork_stores_none_of_its_steps(is_vector, into):
    replay, one = lookback.ReplayBuffer(999) if into else None, [0] if is_vector else 0
    env = lookback.record(vector([partial(Counting, [9])]) if is_vector else Counting([9]), into=replay)
    env.reset(seed=0), env.step(one, value=one)
    lookback.check_fork(env, 30)
    env.step(one, value=one)
    episodes = replay.episodes() if into else env.drain()
    assert [(len(episode), episode.is_truncated) for episode in episodes] == [(1, True), (1, False)]


def restore_an_earlier_frame(env):
    state = env.unwrapped.clone_state()
    run(env, 30)
    env.unwrapped.restore_state(state)


BY_HAND = {
    "restore_state": ("ale_py:ALE/Pong-v5", restore_an_earlier_frame),
    "memory": ("ale_py:ALE/Pong-v5", lambda env: env.unwrapped.ale.setRAM(13, 9)),
    "mass": ("Hopper-v5", lambda env: env.unwrapped.model.body_mass.fill(9.0)),
    "timestep": ("Hopper-v5", lambda env: setattr(env.unwrapped.model.opt, "timestep", 0.001)),
    "joints": ("Hopper-v5", lambda env: env.unwrapped.set_state(env.unwrapped.init_qpos, env.unwrapped.init_qvel)),
}


@pytest.mark.parametrize("change", BY_HAND)
def test_a_change_to_an_emulator_or_to_mujoco_is_kept(change):
    name, make_change = BY_HAND[change]
    env, resumed = started(make(name)), lookback.record(make(name), keep_history=True)
    make_change(env)
    resumed.set_recording(env.get_recording())
    assert run(env.fork(), 20) == run(resumed, 20) == run(env, 20)


def test_a_change_within_box2d_is_refused_before_any_step_shows_it():
    env = started(make("LunarLander-v3"))
    lookback.record(make("LunarLander-v3"), keep_history=True).set_recording(env.get_recording())
    env.unwrapped.lander.position = 5, 9
    with pytest.raises(ForkError, match=r"\.world is not what it was"):
        lookback.record(make("LunarLander-v3"), keep_history=True).set_recording(env.get_recording())


@pytest.mark.parametrize(("name", "action"), [("LunarLander-v3", 2), ("BipedalWalker-v3", np.ones(4, np.float32))])
def test_drawing_a_box2d_env_is_no_change(name, action):
    env = started(make(name, render_mode="rgb_array"))
    for _ in range(12):
        env.step(action), env.render()
    assert run(env.fork(), 20) == run(env, 20)


TO_THE_LANDER = {
    "force": lambda body: body.ApplyForceToCenter((300, 300), True),
    "torque": lambda body: body.ApplyTorque(300, True),
    "mass": lambda body: setattr(body, "mass", 30.0),
    "damping": lambda body: setattr(body, "linearDamping", 3.0),
    "gravity": lambda body: setattr(body, "gravityScale", 3.0),
    "friction": lambda body: setattr(body.fixtures[0], "friction", 0.9),
    "filter": lambda body: setattr(body.fixtures[0].filterData, "maskBits", 0),
    "shape": lambda body: setattr(body.fixtures[0].shape, "radius", 0.5),
    "motor": lambda body: setattr(body.joints[0].joint, "motorSpeed", 9.0),
}


@pytest.mark.parametrize("render_mode", [None, "rgb_array"])
@pytest.mark.parametrize("change", TO_THE_LANDER)
def test_a_change_to_a_box2d_body_or_its_parts_is_refused(change, render_mode):
    env = started(make("LunarLander-v3", render_mode=render_mode))
    TO_THE_LANDER[change](env.unwrapped.lander)
    with pytest.raises(ForkError, match=r"\.world is not what it was"):
        env.fork()


def test_a_car_that_has_left_skid_marks_forks():
    env = lookback.record(make("CarRacing-v3"), keep_history=True)
    env.reset(seed=0)
    full_throttle = np.float32([1, 1, 0])
    for _ in range(25):
        env.step(full_throttle)
    assert env.unwrapped.car.particles
    twin = env.fork()
    assert np.array_equal(twin.step(full_throttle)[0], env.step(full_throttle)[0])


def test_an_async_env_that_had_no_seed_is_refused_when_its_recording_is_taken():
    with closing(lookback.record(AsyncVectorEnv([partial(make, "CartPole-v1")] * 2), keep_history=True)) as env:
        env.reset()
        with pytest.raises(ForkError, match="Seed the first reset"):
            env.get_recording()
        assert env.step(np.zeros(2, int))[1].tolist() == [1, 1]


NESTED_SPACES = {
    "Dict": lambda n: gymnasium.spaces.Dict(goal=gymnasium.spaces.Discrete(n)),
    "Tuple": lambda n: gymnasium.spaces.Tuple([gymnasium.spaces.Text(n)]),
    "MultiBinary": gymnasium.spaces.MultiBinary,
    "in a dict": lambda n: {"scout": [gymnasium.spaces.Discrete(n)]},
}


@pytest.mark.parametrize("kind", NESTED_SPACES)
def test_a_space_that_was_replaced_by_hand_is_refused(kind):
    class WithGoals(type(make("LunarLander-v3").unwrapped)):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.goals = NESTED_SPACES[kind](2)

    env = started(WithGoals())
    env.fork()
    env.unwrapped.goals = NESTED_SPACES[kind](3)
    with pytest.raises(ForkError, match=r"WithGoals\.goals is not what it was"):
        env.fork()


def test_a_recording_whose_digests_leave_out_spaces_resumes():
    class WithGoals(Counting):
        def __init__(self):
            super().__init__()
            self.goals, self.numbers = {"scout": gymnasium.spaces.Discrete(2)}, iter(())

    recording = started(WithGoals()).get_recording()
    recording["history"]["layers"][0]["attributes"]["goals"] = digest({"scout": ...})  # As release 0.2 took it.
    lookback.record(WithGoals(), keep_history=True).set_recording(recording)


@pytest.mark.parametrize("kind", [random.Random, np.random.RandomState])
def test_a_generator_of_another_kind_that_was_seeded_by_hand_is_in_the_fork_and_the_recording(tmp_path, kind):
    class Gusty(type(make("LunarLander-v3").unwrapped)):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.gusts = kind(0)

    env, resumed = started(Gusty()), lookback.record(Gusty(), keep_history=True)
    env.unwrapped.gusts.seed(7)
    lookback.save(tmp_path / "run", env.get_recording())
    resumed.set_recording(lookback.load(tmp_path / "run"))
    assert [one.unwrapped.gusts.random() for one in (env.fork(), resumed, env)] == [kind(7).random()] * 3
