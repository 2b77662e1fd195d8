"""A recording that is taken after Ctrl-C resumes, with all earlier steps."""

import gymnasium as gym
import pytest

import lookback
from lookback.errors import EpisodeError
from tests.envs import vector
from tests.interrupts import interrupted
from tests.plain import plain


class Noisy(gym.Env):
    """Each step draws twice. `trouble` is raised between the two draws."""

    def __init__(self):
        self.observation_space, self.action_space = gym.spaces.Discrete(999), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = int(self.np_random.integers(99))
        return self.position, {}

    def step(self, action):
        self.position += int(self.np_random.integers(9))
        if TROUBLE:
            raise TROUBLE.pop()
        self.position += int(self.np_random.integers(9))
        return self.position, 1.0, False, False, {}


TROUBLE = []
KINDS = {"single": (Noisy, 0), "vector": (lambda: vector([Noisy] * 2), [0, 0])}


def begun(kind, into):
    replay = lookback.ReplayBuffer(99) if into else None
    env = lookback.record(KINDS[kind][0](), into=replay, keep_history=True)
    env.reset(seed=0)
    for _ in range(3):
        env.step(KINDS[kind][1])
    return env, replay


def resumed(env, replay, kind, path):
    lookback.save(path, [env.get_recording(), replay])
    recording, replay = lookback.load(path)
    env = lookback.record(KINDS[kind][0](), into=replay, keep_history=True)
    env.set_recording(recording)
    return env, replay


def observations(env, replay):
    return [plain(episode.get_observations()) for episode in (env.drain() if replay is None else replay.episodes())]


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError, RuntimeError])
@pytest.mark.parametrize("into", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_it_asks_for_a_reset_and_then_goes_on_as_the_original_does(tmp_path, kind, into, error):
    runs, action = [begun(kind, into)], KINDS[kind][1]
    TROUBLE.append(error())
    with pytest.raises(error):
        runs[0][0].step(action)
    runs.append(resumed(*runs[0], kind, tmp_path / "run"))
    with pytest.raises(EpisodeError, match="expected a call to reset, because the last call failed"):
        runs[1][0].step(action)
    for env, _ in runs:
        env.reset()
        env.step(action)
    runs += [resumed(*run, kind, tmp_path / "run") for run in runs]  # Their histories hold from there on, too.
    for env, _ in runs:
        env.step(action)
    first, *others = [observations(*run) for run in runs]
    assert others == [first] * 3
    assert sorted(set(map(len, first))) == [3, 4]


@pytest.mark.slow
@pytest.mark.parametrize("call", ["step", "reset"])
def test_an_interrupt_at_any_line_leaves_a_recording_that_resumes(call):
    for env, _ in interrupted(
        lambda: begun("single", False), lambda run: run[0].step(0) if call == "step" else run[0].reset()
    ):
        for _ in range(2):
            again = lookback.record(Noisy(), keep_history=True)
            again.set_recording(env.get_recording())
            assert again.reset() == env.reset()
        assert observations(again, None) == observations(env, None) != []


def test_such_a_recording_of_release_0_2_resumes_too():
    """It has the unfinished call in its history, with no digest, and nothing after that."""
    env, _ = begun("single", False)
    recording = env.get_recording() | {"recording_version": 1, "blocked": "interrupted"}
    recording["history"]["calls"].append(("step", (0,), {}, None))
    again = lookback.record(Noisy(), keep_history=True)
    again.set_recording(recording)
    assert again.reset() == env.reset()
    assert observations(again, None) == observations(env, None)
    lookback.record(Noisy(), keep_history=True).set_recording(again.get_recording())
