import io
import pickle
import tracemalloc

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box

import lookback
from lookback import ReplayBuffer
from tests.interrupts import assert_all_or_nothing
from tests.plain import plain


def frame(number):
    picture = np.tile(np.arange(50, dtype=np.uint8), (50, 1))
    picture[number % 50, :3] = number % 251
    return picture


def filled(capacity, steps, length=40, **options):
    replay = ReplayBuffer(capacity, seed=0, **options)
    for t in range(steps):
        replay.add_step(frame(t), t, 1.0, frame(t + 1), t % length == length - 1, False)
    return replay


@pytest.mark.parametrize("steps", [0, 300, 1500])
@pytest.mark.parametrize("length", [2, 40])
def test_it_reads_the_same_and_saves_small(tmp_path, steps, length):
    usual, small = filled(700, steps, length), filled(700, steps, length, compress=True)
    lookback.save(tmp_path / "small", [small, small]), lookback.verify(tmp_path / "small")
    copies = [*lookback.load(tmp_path / "small"), lookback.load(tmp_path / "small", mmap=True)[1], small.fork()]
    for other in [*copies, pickle.loads(pickle.dumps(small)), ReplayBuffer.from_state(small.get_state())]:
        assert other == small and other.compress
        other.add_step(frame(steps), 0, 0.0, frame(7), False, False)
        assert other != small and np.array_equal(other.get(other.ids()[-1:])["next_obs"][0], frame(7))
    if steps:
        assert plain(small.sample(9, stack=3, n_step=2)) == plain(usual.sample(9, stack=3, n_step=2))
        assert np.array_equal(copies[0]["next_obs"][-200:-1], usual["next_obs"][-199:])
        assert (tmp_path / "small").stat().st_size / 2 < small.nbytes < usual.nbytes / 8


@pytest.mark.slow
def test_nbytes_tells_the_truth_while_it_fills_and_loads(tmp_path):
    filled(9, 9, compress=True)
    tracemalloc.start()
    replay = filled(8000, 9000, compress=True)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 0.9 * replay.nbytes < held <= peak < 1.2 * replay.nbytes
    lookback.save(tmp_path / "replay", replay)
    tracemalloc.start()
    lookback.load(tmp_path / "replay")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * replay.nbytes + io.DEFAULT_BUFFER_SIZE


def test_a_write_is_wholly_in_or_out():
    assert_all_or_nothing(
        lambda: filled(2, 3, compress=True),
        lambda replay: replay.add_step(frame(3), 0, 0.0, frame(9), True, False),
        lambda replay: [replay[key].tobytes() for key in ("obs", "next_obs", "action")],
    )


@pytest.mark.parametrize(("capacity", "size"), [(10**6, "1,0[0-9,.]+ GB for obs"), (10**30, "for its links")])
def test_a_capacity_that_cannot_be_allocated(capacity, size):
    space = Box(0, 0, (), np.uint8)
    replay = None
    with pytest.raises(MemoryError, match=f"{size}.*stack=.*compress=True"):
        replay = ReplayBuffer(capacity, action_space=space)
        huge = np.broadcast_to(np.uint8(0), (10**9,))
        replay.add_step(huge, 0, 0.0, huge, False, False)
    assert replay is None or not len(replay)


def test_real_frames_take_a_tenth():
    gymnasium.register_envs(pytest.importorskip("ale_py"))
    replay = ReplayBuffer(600, compress=True)
    env = lookback.record(gymnasium.make("ALE/Seaquest-v5", obs_type="grayscale"), into=replay)
    frames = [env.reset(seed=0)[0]]
    frames += [env.step(step % 18)[0] for step in range(300)]
    assert np.array_equal(replay["next_obs"], frames[1:])
    assert replay.nbytes < np.array(frames).nbytes / 10
