"""Requests past a limit are refused before anything is filled, and work grows with the result."""

import subprocess
import sys
from itertools import count

import numpy as np
import pytest

from lookback import Dataset, Episodes, ReplayBuffer, SingleAgentEpisode, memory, minibatches
from tests.interrupts import traced

SETUP = """
import resource, sys, tempfile, numpy as np, lookback
from lookback.cli import main
steps = {"obs": np.zeros((3000, 64), np.float32), "action": np.zeros(3000, int), "v": np.zeros(3000)}
episodes = lookback.Episodes.from_columns(steps | {"terminated": np.arange(3000) % 500 == 499})
replay = lookback.ReplayBuffer(4000, alpha=0.5)
replay.add(episodes)
folder = tempfile.TemporaryDirectory()
dataset = lookback.Dataset(folder.name, "a")
dataset.add(episodes)
buffer = episodes[0].observations
goals = lookback.ReplayBuffer(4000)
steps["obs"] = {"achieved_goal": np.zeros(3000), "desired_goal": np.zeros(3000)}
goals.add(lookback.Episodes.from_columns(steps | {"terminated": np.arange(3000) % 10 == 9}))
if sys.argv[1] == "capped":
    resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for request in sys.argv[2:]:
    try:
        print(eval(request))
    except Exception as error:
        print(type(error).__name__, error)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
TOO_LARGE = "which this process cannot have"
REQUESTS = {
    **{
        f"{source}.{call}": message
        for source in ("replay", "episodes", "dataset")
        for call, message in {
            "get(range(10**9))": "KeyError 'step 999999999 is not stored",
            "get(range(10**30, 0, -1))": "is not stored",
            "sample_sequences(10**7, 400, across=True)": "MemoryError a batch of 10,000,000 rows needs about 1,",
            "sample_sequences(10**8, 400)": TOO_LARGE,
            "sample(10**10)": TOO_LARGE,
            "sample(10**10, keys=[])": TOO_LARGE,
            "sample(2 * 10**8, keys=[])": TOO_LARGE,
            "sample(10**6, n_step=400)": TOO_LARGE,
            "sample(10**6, n_step=400, keys=['action'])": TOO_LARGE,
            "sample(10**8, stack=100)": TOO_LARGE,
            "sample(10**8, offsets={'obs': range(100)})": TOO_LARGE,
            "statistics('reward', quantiles=range(10**11))": TOO_LARGE,
        }.items()
    },
    "goals.sample(3 * 10**7, hindsight=lookback.Hindsight(np.subtract), n_step=5)": TOO_LARGE,
    "len(goals.sample(2000, n_step=10**9)['reward'])": "2000",
    "episodes[range(10**9)]": "IndexError index 999999999 is out of range for 6 episodes",
    "dataset[range(-(10**9), 0)]": "IndexError index -1000000000 is out of range",
    "replay.update_priorities(range(10**9), [1])": "KeyError 'step 999999999",
    "replay.update(range(10**9), v=[1])": "KeyError 'step 999999999",
    "buffer.get(range(10**9))": "IndexError",
    "buffer.get(slice(10**9), fill=0)": "ValueError one read may pad at most",
    "lookback.sequences(episodes, 10**9)": "ValueError one read may pad at most",
    "lookback.ReplayBuffer(9, num_envs=10**11)": TOO_LARGE,
    "main(['record', 'CartPole-v1', '--envs', '10000000000']) == 1": "True",
}


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak of memory as Linux counts it")
def test_requests_past_the_limits_are_refused_with_no_memory_filled():
    done = subprocess.run([sys.executable, "-c", SETUP, "capped", *REQUESTS], capture_output=True, text=True)
    *answers, kilobytes = done.stdout.splitlines()
    for (request, expected), answer in zip(REQUESTS.items(), answers, strict=True):
        assert expected in answer, request
    assert int(kilobytes) < 20_000


def test_the_memory_of_a_container_counts(tmp_path, monkeypatch):
    episodes = Episodes.from_columns({"obs": np.zeros((9, 1000)), "action": np.zeros(9)})
    monkeypatch.setattr(memory, "_CONTAINER_LIMITS", [tmp_path / "limit"])
    (tmp_path / "limit").write_text("max\n")
    assert len(episodes.sample(5000)["obs"]) == 5000
    (tmp_path / "limit").write_text("70000000\n")
    with pytest.raises(MemoryError, match=r"a batch of 5,000 rows needs about 0\.1 GB"):
        episodes.sample(5000)
    assert len(episodes.sample(5000, keys=["obs"])["obs"]) == 5000


def test_a_refused_sample_does_not_advance_the_generator():
    replay = ReplayBuffer(9, seed=0)
    replay.add_step(0, 0, 0, 1, False, False)
    untouched = replay.fork()
    with pytest.raises(MemoryError):
        replay.sample(10**14)
    assert replay == untouched


def lines_run(call):
    lines = count()
    traced(call, lambda frame: next(lines))
    return next(lines)


@pytest.mark.parametrize("read", [lambda x: x.table(), lambda x: x.statistics("obs")], ids=["table", "statistics"])
@pytest.mark.parametrize("kind", ["packed", "selection", "compressed"])
def test_ten_times_the_leaves_take_ten_times_the_work(read, kind, tmp_path):
    def source(leaves):
        obs = {f"leaf{index}": np.arange(4.0) for index in range(leaves)} | {"frame": np.zeros((4, 300))}
        episodes = Episodes.from_columns({"obs": obs, "action": np.zeros(4)})
        if kind == "packed":
            return episodes
        dataset = Dataset(tmp_path / str(leaves), "a", compress=kind == "compressed")
        dataset.add(episodes)
        return dataset[:]

    few, many = source(20), source(200)
    assert lines_run(lambda: read(many)) < 11 * lines_run(lambda: read(few))


def in_dicts(value):
    return {"inner": value}


def in_objects(value):
    array = np.empty(1, object)
    array[0] = value
    return array


@pytest.mark.parametrize("wrap", [in_dicts, lambda value: (value,), lambda value: [value], in_objects])
@pytest.mark.parametrize(
    "use",
    [
        lambda deep: Episodes.from_columns({"obs": deep, "action": [1, 2]}),
        lambda deep: Episodes.from_columns({"obs": [1, 2], "action": [1, 2], "more": deep}, extras=["more"]),
        lambda deep: Episodes.from_columns({"obs": [1, 2], "action": [1, 2]}).__setitem__("more", deep),
        lambda deep: SingleAgentEpisode().add_env_reset(deep),
        lambda deep: SingleAgentEpisode().add_env_reset(0, {"more": deep}),
        lambda deep: ReplayBuffer(9).add_step(deep, 0, 0, deep, False, False),
    ],
)
def test_values_that_nest_too_deeply_are_refused(wrap, use):
    deep = np.zeros(2)
    for _ in range(2000):
        deep = wrap(deep)
    with pytest.raises(ValueError, match="nesting of at most 64 levels"):
        use(deep)


def test_columns_nested_5000_deep_are_refused():
    deep = np.zeros(2)
    for _ in range(5000):
        deep = in_dicts(deep)
    with pytest.raises(ValueError, match="nesting of at most 64 levels"):
        Episodes.from_columns({"obs": deep, "action": [1, 2]})
    with pytest.warns(UserWarning, match=r"left out \['more\.inner"):
        Episodes.from_columns({"obs": [1, 2], "action": [1, 2], "more": deep})
    with pytest.raises(ValueError, match="nesting of at most 64 levels"):
        minibatches({"obs": deep}, 1)
