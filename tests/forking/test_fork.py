import contextlib
import copy
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

import lookback
from lookback.errors import ForkError
from tests.envs import MODES, Counting, advance, vector
from tests.plain import plain, steps_of

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
NEEDS = {
    "ale_py:": "ale_py",
    "CarRacing": "Box2D",
    "Hopper": "mujoco",
    "Ant": "mujoco",
    "Humanoid": "mujoco",
    "Reacher": "mujoco",
    "Lunar": "Box2D",
    "Bipedal": "Box2D",
    "ALE": "ale_py",
}


def make(env_id, **options):
    for prefix, module in NEEDS.items():
        if env_id.startswith(prefix):
            pytest.importorskip(module)
    if env_id == "wrapped":
        env = wrappers.RescaleAction(
            wrappers.TimeAwareObservation(gymnasium.make("Pendulum-v1", max_episode_steps=30)), -5, 5
        )
        return wrappers.FrameStackObservation(wrappers.NormalizeReward(wrappers.NormalizeObservation(env)), 3)
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    return gymnasium.make(taxi if env_id == "Taxi" else env_id, max_episode_steps=60, **options)


def run(env, steps, seed=1):
    space, results = copy.deepcopy(env.action_space), []
    space.seed(seed)
    for _ in range(steps):
        is_vector = isinstance(env, gymnasium.vector.VectorEnv)
        results.append(plain((advance(env, space.sample()) if is_vector else env.step(space.sample()))[:4]))
        if not is_vector and any(results[-1][2:]):
            results.append(plain(env.reset()[0]))
    return results


def assert_forks_exactly(env, untouched):
    """The fork runs ahead, so the original shows it if the two share anything."""
    for one in (env, untouched):
        one.reset(seed=0), run(one, 70, seed=0)
    with contextlib.closing(lookback.fork(env)) as twin:
        assert run(twin, 200) == run(env, 200) == run(untouched, 200)


@pytest.mark.parametrize(
    "env_id",
    [
        "CartPole-v1",
        "Pendulum-v1",
        "Acrobot-v1",
        "MountainCar-v0",
        "FrozenLake-v1",
        "Blackjack-v1",
        "Taxi",
        "wrapped",
        "Hopper-v5",
        "Ant-v5",
        "Humanoid-v5",
        "Reacher-v5",
    ],
)
def test_a_fork_follows_its_original_bit_for_bit(env_id):
    assert_forks_exactly(make(env_id), make(env_id))


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Hopper-v5"])
def test_sync_vector_envs(env_id, mode):
    assert_forks_exactly(*(lookback.record(vector([partial(make, env_id)] * 2, mode)) for _ in range(2)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "maker",
    [
        partial(make, "LunarLander-v3"),
        partial(make, "BipedalWalker-v3"),
        partial(make, "ALE/Pong-v5", obs_type="ram", repeat_action_probability=0.25),
        partial(vector, [partial(make, "CartPole-v1")] * 2, kind="async-shared"),
    ],
    ids=["lander", "walker", "pong", "async"],
)
def test_what_cannot_be_copied_is_refused_or_replayed(maker):
    with contextlib.closing(lookback.record(maker(), keep_history=True)) as env, contextlib.closing(maker()) as bare:
        assert_forks_exactly(env, bare)
        with pytest.raises(ForkError, match="record it with keep_history=True, or call register_fork"):
            lookback.fork(bare)


def test_a_history_with_no_seed_is_replayed():
    lander, pong = (lookback.record(make(name), keep_history=True) for name in ("LunarLander-v3", "ALE/Pong-v5"))
    for env in (lander, pong):
        env.reset(), run(env, 59)
    assert run(lander.fork().fork(), 70) == run(lander, 70)
    assert run(pong.fork(), 20) == run(pong, 20)


@pytest.mark.parametrize("name", ["classic.tictactoe_v3", "butterfly.knights_archers_zombies_v11"])
def test_pettingzoo_forks_follow_their_originals(name):
    env = lookback.record(pytest.importorskip(f"pettingzoo.{name}").env(), keep_history=True)
    env.reset(seed=0), env.step(4)
    lookback.check_fork(env, 200 if "tictactoe" in name else 20)
    assert env.drain()


def test_a_move_on_a_fork_leaves_the_original_board_empty():
    env = lookback.record(pytest.importorskip("pettingzoo.classic.tictactoe_v3").env(), keep_history=True)
    env.reset(seed=0)
    twin = env.fork()
    twin.step(4)
    assert [int(one.last()[0]["observation"].sum()) for one in (twin, env)] == [1, 0]
    env.step(0)
    mine, theirs = env.drain()[0], twin.drain()[0]
    assert mine.id_ != theirs.id_ and mine.agent_episode_ids["player_1"] != theirs.agent_episode_ids["player_1"]


def test_a_fork_keeps_the_time_limit():
    env = gymnasium.make("Pendulum-v1", max_episode_steps=10)
    env.reset(seed=0), env.step([0])
    twin = lookback.fork(env)
    assert [twin.step([0])[3] for _ in range(9)] == [False] * 8 + [True]


@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize("into", [False, True])
def test_a_forked_recorder_has_new_ids_and_leaves_the_replay_buffer_alone(is_vector, into):
    replay, action = lookback.ReplayBuffer(99) if into else None, [0] if is_vector else 0
    env = lookback.record(vector([partial(Counting, [9])]) if is_vector else Counting([9]), lookback=1, into=replay)
    env.reset(seed=0), env.step(action)
    earlier = None if into else env.drain()[0]
    twin = env.fork()
    assert plain(twin.window(2)) == plain(env.window(2))
    twin.step(action)
    (chunk,) = twin.drain()
    assert (chunk.t_started, [obs["step"] for obs in steps_of(chunk)["obs"]]) == (1, [1, 2])
    assert len(replay) == 1 if into else (chunk.id_ != earlier.id_ and env.drain() == [])


class Entangled(Counting):
    """A view of an array and a closure, both of which `deepcopy` gets wrong."""

    def __init__(self):
        super().__init__([99])
        self.state = np.zeros(4)
        self.tail, self.read = self.state[2:], lambda: float(self.tail[0])

    def step(self, action):
        self.state += 1
        return super().step(action)[0], self.read(), False, False, {}


def test_views_and_closures_follow_the_copy():
    assert_forks_exactly(Entangled(), Entangled())


def test_strided_views_and_unseeded_spaces_follow_the_copy():
    env = Entangled()
    env.tail = np.lib.stride_tricks.sliding_window_view(env.state, 2)[1]
    env.reset()
    twin = lookback.fork(env)
    assert (twin.step(0)[1], env.state[0]) == (1, 0)
    assert plain(twin.observation_space.sample()) == plain(env.observation_space.sample())


def test_tensors_that_share_memory_are_followed_or_refused():
    torch, env = pytest.importorskip("torch"), Entangled()
    env.reset()
    env.state = torch.zeros(4)
    env.tail = env.state[2:]
    assert (lookback.fork(env).step(0)[1], env.state[0]) == (1, 0)
    env.tail = env.state.numpy()[2:]
    with pytest.raises(ForkError, match="share memory"):
        lookback.fork(env)


def test_a_member_that_copies_what_it_shares_is_refused():
    class Member:
        def __init__(self, log):
            self.log = log

        def __deepcopy__(self, memo):
            return Member(copy.deepcopy(self.log, memo))

    env = Counting()
    env.member = Member([])
    assert lookback.fork(env).member.log is not env.member.log
    env.log = env.member.log
    with pytest.raises(ForkError, match="shares a list"):
        lookback.fork(env)


def test_history_keeps_what_was_set_on_a_wrapper_and_refuses_what_was_set_on_the_env():
    env = lookback.record(wrappers.NormalizeObservation(make("LunarLander-v3")), keep_history=True)
    env.reset(seed=0), run(env, 5)
    env.env.update_running_mean = False
    twin = env.fork()
    env.unwrapped.wind_power = 1.0
    with pytest.raises(ForkError, match="wind_power is not what it was"):
        env.fork()
    assert run(twin, 20) == run(env, 20)


def test_an_env_that_has_rendered_forks():
    pytest.importorskip("pygame")
    env = wrappers.AddRenderObservation(make("CartPole-v1", render_mode="rgb_array"))
    env.reset(seed=0)
    twin, before = lookback.fork(env), env.render()
    frames = [twin.step(1)[0] for _ in range(6)]
    assert not np.array_equal(frames[-1], before)
    assert all(np.array_equal(frame, env.step(1)[0]) for frame in frames)


def test_register_fork_teaches_it_an_env_under_its_wrappers():
    class Locked(Counting):
        def __init__(self):
            super().__init__()
            self.lock = threading.Lock()

    def copy_locked(env):
        return copy.deepcopy(env, {id(env.lock): threading.Lock()})

    with pytest.raises(ForkError, match=r"Locked cannot be copied exactly.*lock"):
        lookback.fork(Locked())
    lookback.register_fork(Locked, copy_locked)
    assert_forks_exactly(*(wrappers.TimeLimit(Locked(), 2) for _ in range(2)))
    lookback.register_fork(Locked, lambda env: env)
    with pytest.raises(ForkError, match="must return a new copy"):
        lookback.fork(Locked())


def test_check_fork_catches_a_global_generator():
    class Noisy(Counting):
        def step(self, action):
            return super().step(action)[0], np.random.rand(), False, False, {}  # noqa: NPY002

    for env in (make("CartPole-v1"), lookback.record(vector([Counting] * 2, MODES[-1]))):
        lookback.check_fork(env)
    noisy = Noisy()
    noisy.reset()
    with pytest.raises(ForkError, match=r"reward differs after 0 steps.*global random generator"):
        lookback.check_fork(noisy)
