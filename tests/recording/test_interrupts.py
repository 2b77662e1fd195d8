"""Whichever line of a recorder is interrupted, every row is a real transition, and each step is handed out once."""

import contextlib
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import lookback
from lookback.errors import EpisodeError
from tests.envs import MODES, advance, vector
from tests.interrupts import interrupted
from tests.plain import joined, plain


class Adding(gymnasium.Env):
    """The next observation is this one plus the action, which is also the reward. Each reset jumps ahead."""

    def __init__(self, length=3):
        self.observation_space, self.action_space = spaces.Discrete(10**6), spaces.Discrete(9)
        self.metadata = {"render_modes": []}
        self.length, self.total = length, 0

    def reset(self, *, seed=None, options=None):
        self.total, self.left = self.total + 1000, self.length
        return self.total, {}

    def step(self, action):
        self.total, self.left = self.total + int(action), self.left - 1
        return self.total, float(action), not self.left, False, {"total": self.total}


class Run:
    """A recorder of any kind, and the user's loop around it."""

    def __init__(self, kind, into, steps, **settings):
        self.kind, self.calls = kind, 0
        self.replay = lookback.ReplayBuffer(99) if into is True else None if into is False else into
        if kind in ("parallel", "turns"):
            env = pytest.importorskip("tests.zoo_envs").adding(kind)
        else:
            env = Adding() if kind == "single" else vector([partial(Adding, 3), partial(Adding, 5)], kind)
        self.env = lookback.record(env, into=self.replay, lookback=1, **settings)
        if steps is not None:
            self.env.reset(seed=0)
            self.play(steps)

    def step(self):
        self.calls += 1
        env, action = self.env, 1 + self.calls % 8
        if self.kind == "turns":
            env.step(None if any(env.last(observe=False)[2:4]) else action, v=action)
        elif self.kind == "parallel":
            env.step(dict.fromkeys(env.agents, action), v=dict.fromkeys(env.agents, action))
        elif self.kind != "single":
            advance(env, [action] * 2, v=[action] * 2)
        elif env.step(action, v=action)[2]:
            env.reset()
        if self.kind in ("parallel", "turns") and not env.agents:
            env.reset()

    def play(self, steps):
        """It resets only if it is asked to."""
        for _ in range(steps):
            if not getattr(self.env, "agents", True):
                self.env.reset()
            try:
                self.step()
            except EpisodeError as error:
                assert "expected a call to reset" in str(error)
                self.env.reset()

    def transitions(self, earlier=()):
        if self.replay is not None:
            return lookback.transitions(self.replay.fork().episodes())
        return lookback.transitions(joined([*earlier, *self.env.drain()]))


def rows_of(batch, in_turns=False):
    moves = batch["next_obs"] - batch["obs"]
    if in_turns:  # A step that a reset closes repeats its observation.
        moves = np.where(batch["truncated"] & (moves == 0), batch["action"], moves)
    assert plain(moves) == plain(batch["action"]) == plain(batch["reward"])
    assert plain(batch.get("v", [])) == plain(batch["action"])
    agents = batch.get("agent_index", np.zeros(len(batch["obs"]), int))
    return set(zip(plain(agents), plain(batch["obs"]), plain(batch["action"]), strict=True))


KINDS = ["single", *MODES, "parallel", "turns"]
STEPS_BEFORE_AN_END = {"turns": 5}


@pytest.mark.slow
@pytest.mark.parametrize("into", [False, True], ids=["drain", "into"])
@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("call", [Run.step, lambda run: run.env.reset()], ids=["step", "reset"])
def test_every_row_is_real_and_earlier_steps_are_kept(call, kind, into):
    make = partial(Run, kind, into, STEPS_BEFORE_AN_END.get(kind, 2))
    earlier = rows_of(make().transitions())
    for run in interrupted(make, call):
        run.play(2)
        assert rows_of(run.transitions(), kind == "turns") >= earlier


@pytest.mark.parametrize("into", [False, True], ids=["drain", "into"])
def test_so_it_is_for_a_vec_env(into):
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")

    def play(env, steps):
        for _ in range(steps):
            try:
                env.step(np.array([2, 3]), v=[2, 3])
            except EpisodeError:
                env.reset()

    def make():
        replay = lookback.ReplayBuffer(99) if into else None
        env = lookback.record(vec_env.DummyVecEnv([Adding, partial(Adding, 5)]), into=replay)
        play(env, 3)  # A reset, and two steps.
        return env, replay

    for env, replay in interrupted(make, lambda run: run[0].step(np.array([1, 1]), v=[1, 1])):
        play(env, 2)
        assert len(rows_of(lookback.transitions(replay.episodes() if into else env.drain()))) >= 5
        assert type(env.venv.envs[0]) is Adding


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["single", MODES[0]], ids=str)
def test_the_first_step_and_one_that_makes_room(kind):
    def after_a_drain():
        run = Run(kind, False, 30)
        run.earlier = run.env.drain()
        return run

    for make in (partial(Run, kind, False, 0), after_a_drain):
        for run in interrupted(make, Run.step):
            run.play(2)
            assert len(rows_of(run.transitions(getattr(run, "earlier", ())))) >= 1


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"running": False}, {"packed": True}], ids=str)
@pytest.mark.parametrize("kind", ["single", MODES[0], "parallel"], ids=str)
def test_a_drain_that_is_interrupted_hands_out_everything_next_time(kind, options):
    make = partial(Run, kind, False, 7)
    expected = plain(make().transitions())
    for run in interrupted(make, lambda run: run.env.drain(**options)):
        assert plain(run.transitions()) == expected


@pytest.mark.parametrize("kind", ["single", "parallel"])
def test_so_do_the_stats(kind):
    make = partial(Run, kind, False, 7)
    for run in interrupted(make, lambda run: run.env.stats()):
        assert plain(run.env.stats()["length"]) == [3, 3]


def test_a_drain_of_steps_that_have_left_the_rollout():
    def make():
        env = lookback.record(Adding(999))
        env.reset(), env.step(1)
        env.unwrapped.total = 0.5  # Another dtype, which moves the earlier episode out of the rollout.
        env.reset(), env.step(1)
        return env

    for env in interrupted(make, lambda env: env.drain()):
        assert [plain(episode.get_observations()) for episode in env.drain()] == [[1000, 1001], [1000.5, 1001.5]]


def test_a_step_that_was_not_recorded_asks_for_a_reset():
    asked = 0
    for run in interrupted(partial(Run, "single", False, 1), Run.step):
        has_moved = run.env.unwrapped.left == 1
        if has_moved and run.env.t == 1:
            asked += 1
            with pytest.raises(EpisodeError, match="the last call failed"):
                run.env.step(1, v=1)
        with contextlib.suppress(EpisodeError):
            run.env.step(1, v=1)
        rows_of(run.transitions())
    assert asked > 10
