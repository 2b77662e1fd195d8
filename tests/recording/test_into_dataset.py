"""Every recorder adds each episode to a dataset as it ends, once."""

import os
import tempfile
from itertools import count

import pytest

import lookback
from lookback import Dataset, Episodes
from lookback.errors import EpisodeError
from tests.interrupts import interrupted
from tests.plain import plain
from tests.recording.test_interrupts import KINDS, Adding, Run, rows_of


def steps_by_episode(episodes):
    return sorted(
        (plain(e.get_observations()), plain(e.get_rewards()), e.is_terminated, e.is_truncated) for e in episodes
    )


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_it_gets_what_a_drain_would_give(tmp_path, kind):
    dataset = Dataset(tmp_path, "a")
    into, drained = Run(kind, dataset, 0), Run(kind, False, 0)
    expected = Episodes()
    for step in range(17):
        for run in (into, drained):
            run.env.reset() if step == 11 else run.step()
        expected += drained.env.drain(running=False)
        assert steps_by_episode(dataset) == steps_by_episode(expected)
    with pytest.raises(EpisodeError, match="adds its episodes to a dataset"):
        into.env.drain()
    fork = into.env.fork()
    fork.close(), into.env.close(), into.env.close()
    running = drained.env.drain(packed=True)
    assert len(running) and steps_by_episode(fork.drain(packed=True)) == steps_by_episode(running)
    assert steps_by_episode(Dataset(tmp_path)) == steps_by_episode(expected + running)


def test_episodes_that_are_refused_stay_with_the_recorder(tmp_path):
    dataset = Dataset(tmp_path, "a")
    Run("single", dataset, 3)
    env = lookback.record(Adding(1), into=dataset)
    env.reset()
    with pytest.raises(ValueError, match="extra fields"):
        env.step(4, other=1)
    assert (len(dataset), [plain(episode.get_actions()) for episode in env.drain()]) == (1, [[4]])
    env.reset()
    dataset.close()
    with pytest.raises(ValueError, match="is closed"):
        env.step(4, other=1)
    assert env.unwrapped.left == 1
    with pytest.raises(ValueError, match="found a reader"):
        lookback.record(Adding(), into=Dataset(tmp_path))


@pytest.mark.slow
def test_an_interrupt_neither_loses_nor_doubles_an_episode():
    def make():
        return Run("single", Dataset(os.path.join(folder, str(next(names))), "a"), 2)

    names = count()
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as folder:
        for run in interrupted(make, lambda run: run.env.step(1, v=1)):
            run.env.reset()
            assert len(run.replay) == 1 and len(rows_of(lookback.transitions(run.replay))) in (2, 3)
