"""A replay buffer just works in a child process."""

import multiprocessing
import operator
import os
import pickle
import signal
import threading

import numpy as np
import pytest

from lookback import Episodes, Hindsight, ReplayBuffer, verify
from tests.files.dataset.writers import finished, start

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks"),
    pytest.mark.filterwarnings("error::UserWarning", "ignore:.*fork"),
]


def filled(seed=0):
    replay = ReplayBuffer(1000, seed=seed)
    obs = {"achieved_goal": np.arange(1000.0), "desired_goal": np.zeros(1000)}
    replay.add(Episodes.from_columns({"obs": obs, "action": np.zeros(1000)}))
    return replay


def in_child(function):
    """What a function gives in a forked process."""
    receiving, sending = multiprocessing.Pipe(duplex=False)
    if not (child := os.fork()):
        try:
            signal.alarm(300)
            sending.send(function())
        finally:
            os._exit(0)
    sending.close()
    result = receiving.recv()
    os.waitpid(child, 0)
    return result


def draw(replay):
    return tuple(replay.sample(8)["id"].tolist())


def draws_of_a_family(replay):
    children = [in_child(lambda: (in_child(lambda: draw(replay)), draw(replay))) for _ in range(2)]
    return [*children[0], *children[1], draw(replay)]


def test_each_child_and_grandchild_draws_its_own_batches():
    assert len(set(draws_of_a_family(filled()))) == 5


def test_a_seed_makes_the_childrens_draws_repeat_and_they_leave_the_parents_alone():
    first = draws_of_a_family(filled())
    assert draws_of_a_family(filled()) == first
    assert not set(draws_of_a_family(filled(seed=1))) & set(first)
    assert first[-1] == draw(filled())


def test_a_copy_that_a_child_makes_draws_what_the_child_does():
    replay = filled()
    of_copy, own = in_child(lambda: (draw(replay.fork()), draw(replay)))
    assert of_copy == own != draw(replay)


def test_spawned_children_draw_their_own_batches_too():
    context, replay = multiprocessing.get_context("spawn"), filled()
    code = "pipe.send(tuple(replay.sample(8)['id'].tolist()))"
    pipes = [context.Pipe() for _ in range(2)]
    children = [context.Process(target=exec, args=(code, {"replay": replay, "pipe": pipe})) for _, pipe in pipes]
    for child in children:
        child.start()
    draws = {receiving.recv() for receiving, _ in pipes}
    for child in children:
        child.join()
    assert len(draws | {draw(replay)}) == 3


def test_a_child_samples_though_a_thread_held_the_lock_when_the_fork_was_asked_for():
    replay, is_inside = filled(), threading.Event()

    def slow_reward(achieved, goal):
        is_inside.set()
        threading.Event().wait(0.2)
        return achieved

    thread = threading.Thread(target=replay.sample, args=(4,), kwargs={"hindsight": Hindsight(slow_reward, ratio=1)})
    thread.start()
    is_inside.wait()
    assert len(in_child(lambda: draw(replay))) == 8
    thread.join()


@pytest.mark.slow
def test_children_find_whole_buffers_beside_threads_that_write_to_them(tmp_path):
    code = """
import itertools, signal, threading
signal.alarm(250)
replay, other = lookback.ReplayBuffer(64, alpha=0.5), lookback.ReplayBuffer(64)
dataset = lookback.Dataset(sys.argv[1], "a")
replay.add_step(0, 0, 0.0, 1, False, False)

def act():
    for t in count(1):
        replay.add_step(t, 0, float(t), t + 1, False, False)

def copy():  # It takes the dataset's lock while it holds a replay buffer's.
    for number in count():
        dataset.add(episode_of(0, number))
        other.add(dataset[-1:])

sys.setswitchinterval(1e-4)
for work in (act, copy):
    threading.Thread(target=work, daemon=True).start()
for _ in range(30):
    if not os.fork():
        signal.alarm(200)
        batch = replay.get(replay.ids())
        is_whole = (batch["next_obs"] == batch["obs"] + 1).all() and (batch["reward"] == batch["id"]).all()
        other.get_state(), dataset.refresh()
        os._exit(0 if is_whole else 1)
    assert os.wait()[1] == 0
os._exit(0)
"""
    finished(start(code, tmp_path))
    verify(tmp_path)


def test_omnisafes_buffer_draws_its_own_batches_in_each_child():
    torch = pytest.importorskip("torch")
    from gymnasium.spaces import Box

    from lookback.interop.omnisafe import VectorOffPolicyBuffer

    buffer = VectorOffPolicyBuffer(Box(0, 99, (1,)), Box(0, 1, (1,)), size=99, batch_size=8, num_envs=1)
    for t in range(99):
        buffer.store(reward=torch.tensor([float(t)]))
    assert len({in_child(lambda: tuple(buffer.sample_batch()["reward"].tolist())) for _ in range(2)}) == 2


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_each_task_of_a_pool_draws_its_own_batches_and_a_seed_repeats_them(method):
    def draws_of_a_pool():
        replay = filled()
        with multiprocessing.get_context(method).Pool(2) as pool:
            batches = pool.map(operator.methodcaller("sample", 8), [replay] * 4, 1)
            pool.close()
            pool.join()
        return batches

    first, second = ([tuple(batch["id"]) for batch in draws_of_a_pool()] for _ in range(2))
    assert len(set(first)) == 4
    assert first == second


def test_a_plain_pickle_continues_the_stream():
    replay = filled()
    assert draw(pickle.loads(pickle.dumps(replay))) == draw(replay)
