"""Memory does not grow with a run, nor with the frames that pass through."""

import tracemalloc

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from gymnasium.vector import AutoresetMode, VectorEnv

import lookback
from lookback import Dataset, ReplayBuffer, SingleAgentEpisode
from lookback.cli import main

FRAMES = 6000  # Unpacked, they take 98 MB.


def peak_of(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module", params=[1, 30], ids=["one episode", "many"])
def saved(request, tmp_path_factory):
    """A folder with a compressed dataset, and a compressed replay buffer, of the same frames."""
    folder, steps = tmp_path_factory.mktemp("frames"), FRAMES // request.param
    frames = np.zeros((steps + 1, 128, 128), np.uint8)
    frames[:, 0, 0] = np.arange(steps + 1) % 256
    fields = {"observations": frames, "actions": np.arange(steps), "rewards": np.ones(steps)}
    dataset, replay = Dataset(folder / "dataset", "a", compress=True), ReplayBuffer(FRAMES, compress=True)
    for _ in range(request.param):
        episode = SingleAgentEpisode(**fields, len_lookback_buffer=0)
        dataset.add(episode), replay.add(episode)
    lookback.save(folder / "replay.npz", replay)
    return folder


def has_its_frames(source):
    batch = source.sample(99, rng=0)
    return (batch["obs"][:, 0, 0] == batch["action"] % 256).all() and len(source["t"]) > 0


@pytest.mark.parametrize(("capacity", "compress"), [(FRAMES, True), (100, False)])
def test_replay_takes_a_dataset_a_block_at_a_time(saved, capacity, compress):
    replay = ReplayBuffer(capacity, compress=compress)
    assert peak_of(lambda: replay.add(Dataset(saved / "dataset"))) < 15e6
    assert len(replay) == capacity and has_its_frames(replay)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["replay.npz", "dataset"])
def test_so_do_convert_and_show(saved, source, tmp_path, capsys):
    assert peak_of(lambda: main(["convert", str(saved / source), str(tmp_path / "copy"), "--compress"])) < 15e6
    assert Dataset(tmp_path / "copy").num_steps == FRAMES and has_its_frames(Dataset(tmp_path / "copy"))
    assert peak_of(lambda: main(["show", str(saved / source)])) < 15e6
    assert f"first: {Dataset(tmp_path / 'copy')[0]!r}" in capsys.readouterr().out


class Bandits(VectorEnv):
    """Each step of each env is an episode, which pays the number of the call."""

    def __init__(self):
        self.num_envs, self.calls, self.metadata = 4096, 0, {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = self.single_action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(4096, int), {}

    def step(self, actions):
        self.calls += 1
        ended = np.ones(4096, bool)
        return np.zeros(4096, int), np.full(4096, self.calls), ended, ~ended, {"final_obs": np.ones(4096, int)}


def test_stats_keep_the_newest_million_episodes():
    env = lookback.record(Bandits(), into=ReplayBuffer(10_000))
    env.reset()

    def run():
        for _ in range(750):  # Three million episodes would take 74 MB.
            env.step(np.zeros(4096, int))
        held.append(tracemalloc.get_traced_memory()[0])

    held = []
    peak_of(run)
    returns = env.stats()["return"]
    assert (len(returns), returns[0], returns[-1]) == (1_000_000, 506, 750)
    assert held[0] < 55e6
