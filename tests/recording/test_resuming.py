import copy
import importlib.util
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import lookback
from lookback.errors import EpisodeError, ForkError
from tests.envs import Counting
from tests.plain import joined, plain, scramble
from tests.recording.resumed_runs import ENVS, begun, play, recorder, step

pytestmark = pytest.mark.filterwarnings("ignore")
PRESENT = [name for name, (needs, *_) in ENVS.items() if importlib.util.find_spec(needs)]


@pytest.mark.slow
def test_a_run_that_resumes_in_a_new_process_gives_what_one_that_never_stopped_does(tmp_path):
    expected = {}
    for name in PRESENT:
        for into in (False, True):
            env, replay, rng = begun(name, into)
            play(env, replay, rng, 25)
            lookback.save(
                path := tmp_path / f"{name}-{into}.saved",
                {"name": name, "env": env.get_recording(), "replay": replay, "rng": rng},
            )
            expected[path] = play(env, replay, rng, 27)
            env.close()
    subprocess.run(
        [sys.executable, "-m", "tests.recording.resumed_runs", tmp_path], cwd=Path(__file__).parents[2], check=True
    )
    assert [path.name for path, seen in expected.items() if lookback.load(path.with_suffix(".seen")) != seen] == []


@pytest.mark.parametrize("name", [name for name in PRESENT if name in ("lake", "vector-SameStep", "turns", "parallel")])
def test_it_resumes_at_every_step_and_again_from_there(name):
    (whole, _, rng), (env, _, own_rng) = begun(name, False), begun(name, False)
    for _ in range(24):
        state, env = env.get_recording(), recorder(name, None)
        env.set_recording(state)
        scramble(state)
        step(whole, rng), step(env, own_rng)
    assert play(env, None, own_rng, 18) == play(whole, None, rng, 18)


@pytest.mark.parametrize("into", [False, True])
@pytest.mark.parametrize("name", [name for name in PRESENT if name in ("classic", "async", "parallel", "joint")])
def test_without_history_a_reset_ends_the_running_episodes(name, into):
    old, replay, rng = begun(name, into, keep_history=False)
    for _ in range(14):
        step(old, rng)
    other = copy.deepcopy(replay)
    env = recorder(name, other, keep_history=False)
    env.set_recording(old.get_recording())
    with pytest.raises(EpisodeError, match=r"expected a call to reset.*keep_history=True"):
        env.step({}) if name in ("parallel", "joint") else step(env, rng)
    old.reset(seed=1), env.reset(seed=1)
    found, expected = (other.episodes(), replay.episodes()) if into else (env.drain(), old.drain())
    assert all(episode.is_done for episode in found) and plain(env.stats()) == plain(old.stats())
    assert plain(lookback.transitions(found)) == plain(lookback.transitions(expected))
    step(env, rng)
    assert name == "parallel" or np.all(env.t == 1)
    old.close(), env.close()


def test_ids_held_chunks_and_a_recorder_that_was_never_reset(tmp_path):
    make = partial(lookback.record, keep_history=True)
    old, env = make(Counting([900])), make(Counting([900]))
    env.set_recording(old.get_recording())
    old.reset(seed=0), old.step(0)
    first = old.drain()
    for _ in range(300):
        old.step(0), old.drain(running=False)
    lookback.save(tmp_path / "run", old.get_recording())
    env.set_recording(lookback.load(tmp_path / "run"))
    env.step(0), old.step(0)
    assert joined(first + env.drain()) == joined(first + old.drain())


def test_a_dataset_gets_the_resumed_episode_whole(tmp_path):
    old, env = (
        lookback.record(Counting([3]), into=lookback.Dataset(tmp_path, "a"), keep_history=True) for _ in range(2)
    )
    old.reset(seed=0), old.step(0)
    state = old.get_recording()
    old.close()
    env.set_recording(state)
    env.step(1), env.step(0)
    assert plain(lookback.Dataset(tmp_path)["action"]) == [0, 1, 0]


def test_buffers_by_agent_resume():
    zoo = pytest.importorskip("tests.zoo_envs")
    into = {"a": lookback.ReplayBuffer(9), "b": lookback.ReplayBuffer(9)}
    old = lookback.record(zoo.Adding(), into=into, keep_history=True)
    old.reset(seed=0), old.step({"a": 1, "b": 2})
    other = dict(reversed(copy.deepcopy(into).items()))
    env = lookback.record(zoo.Adding(), into=other, keep_history=True)
    env.set_recording(old.get_recording())
    old.step({"a": 3, "b": 4}), env.step({"a": 3, "b": 4})
    assert other == into and plain(other["b"]["t"]) == [0, 1]


def saved_run(change=lambda env: None, seed=0):
    replay = lookback.ReplayBuffer(99)
    env = lookback.record(gym.make("CartPole-v1"), into=replay, keep_history=True)
    env.reset(seed=seed), env.step(0), env.step(1)
    change(env)
    return env, env.get_recording(), replay


@pytest.mark.parametrize(
    ("make", "settings", "error", "message"),
    [
        (partial(gym.make, "Acrobot-v1"), {}, ValueError, "expected a recording of an env with Box"),
        (partial(gym.make_vec, "CartPole-v1"), {}, ValueError, "kind='VectorEnv', found kind='Env'"),
        (partial(gym.make, "CartPole-v1"), {"lookback": 2}, ValueError, "lookback=2, found lookback=0"),
        (partial(gym.make, "CartPole-v1"), {"into": None}, ValueError, "into=None, found into='a replay buffer'"),
        (partial(gym.make, "CartPole-v1"), {"into": lookback.ReplayBuffer(99)}, ValueError, "found another"),
        (partial(gym.make, "CartPole-v1", sutton_barto_reward=True), {}, ForkError, "_sutton_barto_reward is not what"),
        (partial(gym.make, "CartPole-v1", max_episode_steps=9), {}, ForkError, "_max_episode_steps is not what it was"),
        (
            partial(gym.make, "CartPole-v1", disable_env_checker=True),
            {},
            ForkError,
            "the history is of TimeLimit around",
        ),
    ],
)
def test_a_state_of_something_else_is_refused(make, settings, error, message):
    _, state, replay = saved_run()
    before = replay.fork()
    env = lookback.record(make(), **{"into": replay, "keep_history": True} | settings)
    with pytest.raises(error, match=message):
        env.set_recording(state)
    assert replay == before
    with pytest.raises(EpisodeError, match="expected a call to reset"):
        env.step(env.action_space.sample())
    env.reset(seed=0)
    assert replay == before


def test_a_replay_buffer_that_has_moved_on_and_a_state_that_is_not_whole():
    def resume(state, replay, **options):
        env = lookback.record(gym.make("CartPole-v1", **options), into=replay, keep_history=True)
        env.set_recording(state)
        return env

    for call, message in (
        (lambda env: env.step(0), "2 steps then, and has had 3"),
        (lambda env: env.reset(), "has ended since"),
    ):
        env, state, replay = saved_run()
        call(env)
        with pytest.raises(ValueError, match=f"moved on.*{message}"):
            resume(state, replay)
    resume(*saved_run()[1:], render_mode="rgb_array")
    assert resume(*saved_run(lambda env: setattr(env.unwrapped, "gravity", 1), None)[1:]).unwrapped.gravity == 1
    _, state, replay = saved_run()
    with pytest.raises(TypeError, match="what get_recording gave"):
        resume({"env": state}, replay)
    with pytest.raises(ValueError, match="not whole"):
        resume(state | {"own": {}}, replay)


@pytest.mark.parametrize("bits", ["PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"])
def test_a_generator_is_saved_with_its_seed_sequence(tmp_path, bits):
    rng = np.random.Generator(getattr(np.random, bits)(np.random.SeedSequence([1, 2]).spawn(2)[1]))
    rng.random(3, np.float32), rng.bit_generator._seed_seq.spawn(1)
    lookback.save(tmp_path / "rng", {"rng": rng}), lookback.verify(tmp_path / "rng")
    draws = [
        plain([own.random(700, np.float32), own.bit_generator._seed_seq.spawn(1)[0].generate_state(2)])
        for own in (lookback.load(tmp_path / "rng", mmap=True)["rng"], rng)
    ]
    assert draws[0] == draws[1]


def test_a_recording_of_version_1_resumes():
    run = lookback.load(Path(__file__).parent / "recording_1.npz")
    env = lookback.record(Counting([3, 5]), lookback=1)
    env.set_recording(run)
    env.reset()
    assert [(plain(episode.get_actions()), episode.is_truncated) for episode in env.drain()] == [
        ([0, 1, 0], False),
        ([1], True),
    ]


def test_only_the_recorder_that_took_a_recording_last_goes_on_from_its_steps():
    old, state, replay = saved_run()
    first, second = (lookback.record(gym.make("CartPole-v1"), into=replay, keep_history=True) for _ in range(2))
    first.set_recording(state), second.set_recording(state)
    seen = [env.step(action)[0] for env, action in ((old, 0), (first, 1), (second, 0))]
    assert [(episode.t_started, len(episode)) for episode in replay.episodes()] == [(0, 3), (2, 1), (2, 1)]
    assert plain(replay[-3:]["next_obs"]) == plain(seen)


def test_a_text_space_may_list_its_characters_in_another_order():
    def collector(charset):
        return lookback.Collector(observation_space=gym.spaces.Dict(said=gym.spaces.Text(3, charset=charset)))

    saved, resumed = collector("abc"), collector("cab")
    saved.reset({"said": "ab"})
    resumed.set_recording(saved.get_recording())
    assert resumed.window(1)["said"].tolist() == ["ab"]
    with pytest.raises(ValueError, match="charset=abd"):
        collector("abd").set_recording(saved.get_recording())
