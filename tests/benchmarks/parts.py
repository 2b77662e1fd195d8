"""Tokens for a language model, and reads of one small leaf beside cameras."""

import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
from gymnasium import spaces

import lookback
from tests.benchmarks.timing import header, limit_row, limits_header, race, row

RNG = np.random.default_rng(0)
TOKENS = spaces.Sequence(spaces.Discrete(50_000), stack=True)


def talks():
    """512 episodes of 4 turns, each turn a prompt, an answer, its log-probabilities and a reward."""

    def turn():
        prompt, answer = (RNG.integers(50_000, size=RNG.integers(10, 100)) for _ in range(2))
        return prompt, answer, -RNG.random(len(answer), np.float32), RNG.random()

    return [[turn() for _ in range(4)] for _ in range(512)]


def as_episode(turns):
    prompts, answers, logps, rewards = map(list, zip(*turns, strict=True))
    return lookback.SingleAgentEpisode(
        observations=[*prompts, prompts[0][:0]],
        observation_space=TOKENS,
        actions=answers,
        action_space=TOKENS,
        rewards=rewards,
        extra_model_outputs={"logp": logps},
        ragged=["logp"],
        len_lookback_buffer=0,
    )


def padded_by_hand(lists):
    longest = max(sum(len(prompt) + len(answer) for prompt, answer, _, _ in turns) for turns in lists)
    dtypes = {"tokens": np.int64, "valid": bool, "mask": bool, "reward": np.float32, "logp": np.float32}
    batch = {key: np.zeros((len(lists), longest), dtype) for key, dtype in dtypes.items()}
    for number, turns in enumerate(lists):
        stop = 0
        for prompt, answer, logp, reward in turns:
            start, middle = stop, stop + len(prompt)
            stop = middle + len(answer)
            batch["tokens"][number, start:middle], batch["tokens"][number, middle:stop] = prompt, answer
            batch["mask"][number, middle:stop] = True
            batch["reward"][number, middle:stop], batch["logp"][number, middle:stop] = reward, logp
        batch["valid"][number, :stop] = True
    return batch


def tokens(folder):
    lists = talks()
    episodes = lookback.Episodes(map(as_episode, lists))
    expected, found = padded_by_hand(lists), lookback.tokens(episodes)
    if any(not np.array_equal(found[key], values) for key, values in expected.items()):
        raise RuntimeError("the two ways give different batches")
    jobs = {"ours": lambda: lookback.tokens(episodes), "lists, padded by hand": lambda: padded_by_hand(lists)}
    row("`tokens` of 512 episodes of 4 turns, from `Episodes`", race(jobs), 1.5)
    (dataset := lookback.Dataset(folder / "talks", "a")).add(episodes)
    row("the same, from a dataset", race(jobs | {"ours": lambda: lookback.tokens(dataset)}), 1)


def robot_dataset(folder, has_cameras, compress):
    """100 episodes of 100 steps: 14 joint angles, and perhaps two cameras of 96 by 96."""
    dataset, frame = lookback.Dataset(folder, "a", compress=compress), RNG.integers(9, size=(96, 96, 3), dtype=np.uint8)
    cameras = dict.fromkeys(["front", "wrist"] * has_cameras, np.broadcast_to(frame, (101, *frame.shape)))
    for _ in range(100):
        obs = {"joints": RNG.random((101, 14), np.float32), **cameras}
        steps = {"observations": obs, "actions": np.zeros((100, 14)), "rewards": np.zeros(100)}
        dataset.add(lookback.SingleAgentEpisode(**steps, len_lookback_buffer=0))
    return lookback.Dataset(folder)


def one_leaf(folder):
    """For each dataset with cameras, the peak memory of the read over that with none."""
    is_training, peaks = np.arange(100) % 5 > 0, {}

    def reading(dataset):
        def read():
            split = dataset[is_training]
            return split["obs.joints"], split.statistics("obs.joints"), split.sample(256, keys=["obs.joints"])

        return read

    def peak_of(read):
        tracemalloc.start()
        read()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    without = reading(robot_dataset(folder / "none", False, False))
    for kind, compress in (("raw", False), ("compressed", True)):
        ours = reading(robot_dataset(folder / kind, True, compress))
        work = f"one small leaf of a split, beside {kind} cameras: its column, statistics and a sample"
        row(work, race({"ours": ours, "the same with no cameras": without}), 0.5)
        peaks[kind] = peak_of(ours) / peak_of(without)
    return peaks


def main():
    header("Tokens, and parts of fields")
    with tempfile.TemporaryDirectory() as folder:
        tokens(Path(folder))
        peaks = one_leaf(Path(folder))
    limits_header("Memory for one leaf")
    for kind, ratio in peaks.items():
        limit_row(f"the peak of that read beside {kind} cameras, over that with none", ratio, 2)
