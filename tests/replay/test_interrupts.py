"""A replay buffer stays whole under interrupts and threads."""

import contextlib
import pickle
import sys
import threading
from functools import partial

import numpy as np
import pytest

import lookback
from lookback import ReplayBuffer, SingleAgentEpisode
from tests.envs import Counting, vector
from tests.interrupts import assert_all_or_nothing, interrupted
from tests.plain import plain


def add_step(replay, t, ends=(False, False), **options):
    numbers = np.array([t, 100 + t])
    replay.add_step(numbers, numbers, [1.0, t], numbers + 1, np.array(ends), [False, False], **options)


def chunk(start, stop, id_="id", **options):
    steps = list(range(200 + start, 200 + stop))
    return SingleAgentEpisode(
        id_,
        observations=[*steps, 200 + stop],
        actions=steps,
        rewards=steps,
        t_started=start,
        len_lookback_buffer=0,
        **options,
    )


def filled(capacity=7):
    """With priorities. The next step of the two envs lies across the wrap."""
    replay = ReplayBuffer(capacity, num_envs=2, alpha=1, seed=0)
    for t in range(6):
        if t == 5:
            replay.add(chunk(0, 1))
        add_step(replay, t, ends=(False, t == 3))
    add_step(replay, 6)
    add_step(replay, 7)
    replay.add(chunk(1, 4))
    return replay


def is_free_for_other_threads(replay):
    other = threading.Thread(target=replay.ids, daemon=True)
    other.start()
    other.join(10)
    return not other.is_alive()


WRITES = {
    "step": partial(add_step, t=8),
    "step that starts and ends": partial(add_step, t=50, ends=(True, False)),
    "masked step that widens": partial(add_step, t=8.5, mask=[True, False]),
    "chunks": lambda r: r.add([chunk(4, 6), chunk(0, 2, "other"), chunk(6, 6, truncated=True)]),
    "more than fits": lambda r: r.add(chunk(4, 14)),
    "priorities": lambda r: r.update_priorities([0, 15, 19], [2, 3, 4]),
    "add_field": lambda r: r.add_field("cost"),
    "set_state": lambda r: r.set_state(ReplayBuffer(3, num_envs=2, seed=1).get_state()),
}


@pytest.mark.slow
@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_wholly_in_or_out(write):
    def go_on(replay):
        assert is_free_for_other_threads(replay)
        add_step(replay, 9, **({"cost": [0, 0]} if "cost=" in repr(replay) else {}))
        return plain(replay.sample(9, n_step=3))

    assert_all_or_nothing(filled, WRITES[write], view=lambda r: ReplayBuffer.from_state(r.get_state()), go_on=go_on)


def test_a_step_that_needs_more_room_for_last_observations():
    def make():
        replay = ReplayBuffer(99, num_envs=16, seed=0)
        add(replay)
        return replay

    def add(replay):
        replay.add_step(*[np.arange(16) + len(replay)] * 4, np.ones(16, bool), np.zeros(16, bool))

    assert_all_or_nothing(make, add, view=ReplayBuffer.fork, go_on=add)


def test_an_interrupted_step_is_saved_over_a_good_checkpoint_and_loads(tmp_path):
    def make():
        replay = ReplayBuffer(4)
        for t in range(4):
            replay.add_step(t, t, t, t + 1, False, False)
        return replay

    found = set()
    for replay in interrupted(make, lambda replay: replay.add_step(4, 4, 4, 5, False, False)):
        lookback.save(tmp_path / "run", replay)
        batch = lookback.load(tmp_path / "run").get(replay.ids())
        assert plain(batch["obs"]) == plain(batch["action"]) == plain(batch["reward"]) == plain(batch["next_obs"] - 1)
        found.add(tuple(batch["obs"]))
    assert found == {(0, 1, 2, 3), (1, 2, 3, 4)}


def test_a_sample_that_is_refused_after_the_draw_leaves_the_generator_alone():
    replay = ReplayBuffer(3000, seed=0)
    replay.add([chunk(0, 1, id_) for id_ in range(3000)])
    before = replay.fork()
    with pytest.raises(ValueError, match="at most 1,000,000"):
        replay.sample_sequences(1000, 1100)
    assert replay == before


def test_an_underflow_that_the_user_made_an_error_leaves_it_whole():
    replay = ReplayBuffer(9)
    with np.errstate(all="raise"), contextlib.suppress(FloatingPointError):
        replay.add_step(0, 0, 1e-60, 1, False, False)
    assert plain(replay.fork().get([0])["next_obs"]) == [1]


@contextlib.contextmanager
def recording_in_a_thread(replay):
    env, stop = lookback.record(vector([partial(Counting, [90])] * 2), into=replay), threading.Event()
    env.reset(seed=0)
    env.step([0, 0])

    def act():
        while not stop.is_set():
            env.step([0, 0])

    actor, interval = threading.Thread(target=act), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    actor.start()
    try:
        yield
        assert actor.is_alive()
    finally:
        stop.set()
        actor.join()
        sys.setswitchinterval(interval)


def assert_frames_follow_each_other(replay):
    batch = replay.sample_sequences(64, 8, burn_in=2)
    steps, tags, valid = batch["obs"]["step"], batch["obs"]["tag"], batch["valid"]
    assert (np.diff(steps)[valid] == 1).all()
    assert (np.diff(tags, axis=1)[valid] == 0).all()


def test_one_thread_records_while_another_samples():
    replay = ReplayBuffer(50, alpha=0.5)
    with recording_in_a_thread(replay):
        while replay.ids()[-1] < 3000:
            assert_frames_follow_each_other(replay)
            replay.update_priorities(replay.sample(8)["id"], np.arange(8))


def test_one_thread_records_while_another_saves_pickles_and_forks(tmp_path):
    replay = ReplayBuffer(50)
    with recording_in_a_thread(replay):
        for _ in range(30):
            lookback.save(tmp_path / "run", {"replay": [replay]})
            copies = [lookback.load(tmp_path / "run")["replay"][0], pickle.loads(pickle.dumps(replay)), replay.fork()]
            for copy in copies:
                assert_frames_follow_each_other(copy)
