"""A collector works out what its calls mean when someone asks. When and how often that is makes no difference."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lookback
from lookback.recording.progress import Progress, advanced
from tests.envs import MODES, Counting, advance, vector
from tests.plain import plain, steps_of


@given(st.integers(0, 999), st.integers(2, 9), st.booleans(), st.sampled_from([(), (2,)]))
def test_many_calls_at_once_equal_one_call_at_a_time(seed, calls, resets_in_step, objectives):
    rng = np.random.default_rng(seed)
    is_done, rewards = rng.random((calls + 1, 3)) < 0.4, rng.normal(size=(calls + 1, 3, *objectives)).astype("f4")
    start = Progress(np.arange(3), np.zeros((3, *objectives)), np.zeros(3, bool))
    singly = [advanced(start, is_done[0].copy(), rewards[0], resets_in_step)]
    at_once = advanced(singly[0].progress, is_done[1:].flatten(), np.concatenate(rewards[1:]), resets_in_step)
    for call in range(1, calls + 1):
        singly.append(advanced(singly[-1].progress, is_done[call].copy(), rewards[call], resets_in_step))
    for name in ("t", "returns", "is_waiting"):
        assert plain(getattr(at_once.progress, name)) == plain(getattr(singly[-1].progress, name))
    assert plain(at_once.lengths) == [length for one in singly[1:] for length in plain(one.lengths)]
    assert plain(at_once.ends) == [3 * call + env for call, one in enumerate(singly[1:]) for env in plain(one.ends)]
    assert (plain(at_once.returns) or []) == [total for one in singly[1:] for total in plain(one.returns) or []]


@pytest.mark.parametrize("capacity", [1, 30, 999])
@pytest.mark.parametrize("mode", [None, *MODES], ids=str)
def test_a_replay_buffer_is_the_same_whether_or_not_it_is_looked_at(mode, capacity):
    def run(is_watched):
        makers = [partial(Counting, lengths) for lengths in ([1, 4, 90], [3, 2])]
        replay = lookback.ReplayBuffer(capacity, alpha=1, seed=0)
        envs = [lookback.record(vector(makers, mode) if mode else makers[0](), into=replay) for _ in range(2)]
        for call in range(300):
            env = envs[call // 100 % 2]
            if call % 130 in (0, 100):
                env.reset(seed=call)
            if mode:
                advance(env, [call % 3, 1], v=[call, 0.5 if call > 50 else 0])
            elif any(env.step(call % 3, v=call)[2:4]):
                env.reset()
            assert not is_watched or len(replay)
        return replay, plain([env.stats() for env in envs])

    (watched, stats), (unwatched, same_stats) = run(True), run(False)
    assert list(map(steps_of, watched.episodes())) == list(map(steps_of, unwatched.episodes()))
    assert (watched, stats) == (unwatched, same_stats)


def test_a_value_that_the_buffer_cannot_hold_is_refused_in_the_step_that_gives_it():
    replay, inner = lookback.ReplayBuffer(99), Counting([50])
    env = lookback.record(inner, into=replay)
    env.reset()
    for _ in range(5):
        env.step(0)
    inner.step = lambda action: (inner.observation(), 1e300, False, False, {})
    with pytest.raises(ValueError, match="reward: expected a value that float32 holds"):
        env.step(0)
    assert plain(replay.get(replay.ids())["reward"]) == [1] * 5


def test_one_env_may_have_other_shapes_in_each_episode():
    inner = Counting([2])
    env = lookback.record(inner)
    for size in (2, 3, 3):
        inner.observation = lambda size=size: np.full(size, inner.step_)
        env.reset(), env.step(0)
    assert [plain(e.get_observations()) for e in env.drain(running=False)] == [[[0, 0], [1, 1]], [[0] * 3, [1] * 3]]
    assert [len(e) for e in env.drain()] == [1]


def test_an_episode_knows_how_long_it_took(monkeypatch):
    clock = iter(range(100, 200))
    monkeypatch.setattr("lookback.recording.collector.time", lambda: next(clock))
    env = lookback.record(Counting([3]))
    env.reset(), env.step(0), env.step(0), env.step(0), env.reset(), env.step(0)
    assert [episode.get_duration_s() for episode in env.drain()] == [3, 1]


@pytest.mark.parametrize("mode", [*MODES, None], ids=str)
@pytest.mark.parametrize("capacity", [50, 5000])
def test_a_sample_is_the_same_whether_or_not_the_newest_steps_were_linked_in(mode, capacity):
    def run(between):
        replay, batches = lookback.ReplayBuffer(capacity, seed=0), []
        makers = [partial(Counting, lengths) for lengths in ([40, 3], [17], [60, 1])]
        env = lookback.record(vector(makers, mode) if mode else makers[0](), into=replay)
        env.reset(seed=0)
        for call in range(300):
            value = 0.5 if call == 200 else call  # It widens the field.
            if mode:
                advance(env, np.zeros(3, int), value=np.full(3, value))
            elif any(env.step(0, value=value)[2:4]):
                env.reset()
            between(replay)
            batch = replay.sample(1)
            batches.append((plain(batch), batch["value"].dtype))
        return batches, replay

    assert run(len) == run(lambda replay: None)


def test_many_envs_settle_in_bulk_as_they_do_call_by_call():
    found = []
    for is_asked in (False, True):
        env, rng = lookback.record(gymnasium.make_vec("CartPole-v1", 300)), np.random.default_rng(0)
        env.reset(seed=0)
        for _ in range(40):
            env.step(rng.integers(2, size=300))
            assert not is_asked or env.t.max() <= 40
        found.append(plain([env.t, env.stats(), lookback.transitions(env.drain(packed=True), keys=["t", "next_obs"])]))
    assert found[0] == found[1]
