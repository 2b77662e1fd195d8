import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import lookback
from lookback.cli import main
from lookback.interop.minari import from_minari, to_minari
from tests.envs import Counting, Sampling
from tests.plain import joined, plain, steps_of
from tests.strategies import VARYING, multi_played, multi_trace

minari = pytest.importorskip("minari")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


def recorded(env, steps=12):
    env, chunks = lookback.record(env), []
    env.reset(seed=0)
    for t in range(steps):
        if any(env.step(t % 2, v=t / 2, h={"c": np.full(2, t, np.uint8)})[2:4]):
            env.reset()
        chunks += env.drain()
    return chunks


def test_a_dataset_that_minari_collected_loads_and_fills_a_replay_buffer(capsys):
    collector = minari.DataCollector(gymnasium.make("CartPole-v1", max_episode_steps=9), record_infos=True)
    env = lookback.record(collector)
    for seed in range(3):
        env.reset(seed=seed)
        while not any(env.step(seed % 2)[2:4]):
            pass
    collector.create_dataset("tests/cartpole-v0")
    episodes, replay = from_minari("tests/cartpole-v0"), lookback.ReplayBuffer(99)
    replay.add(episodes)
    assert list(map(steps_of, episodes)) == list(map(steps_of, env.drain()))
    assert main(["show", "tests/cartpole-v0"]) == 0
    assert f"3 episodes, {len(replay)} steps" in capsys.readouterr().out


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 255, (40, 40, 3), np.uint8),
        spaces.Box(0, 255, (40, 40), np.uint8),
        spaces.Box(0, 255, (5,), np.uint8),
        spaces.Dict(
            pixels=spaces.Box(0, 255, (32, 32), np.uint8), more=spaces.Tuple([spaces.Discrete(3), spaces.Text(4)])
        ),
        spaces.Text(4),
    ],
    ids=["colour", "grey", "vector", "dict", "text"],
)
def test_observations_come_back_exactly(space):
    chunks = recorded(Sampling(space))
    to_minari(chunks, "tests/exact-v0")
    found, expected = from_minari(minari.load_dataset("tests/exact-v0")), joined(chunks)
    assert list(map(steps_of, found)) == list(map(steps_of, expected))
    assert found[0].observations._summary() in (
        expected[0].observations._summary(),
        "{'more': (int64, object), 'pixels': uint8[32, 32]}",
    )
    assert plain(minari.load_dataset("tests/exact-v0")[0].observations) == plain(expected[0].get_observations())


def test_ragged_infos_extras_and_an_unfinished_episode_survive():
    chunks = recorded(Counting([3, 4]), steps=9)
    found = from_minari(to_minari(chunks, "tests/ragged-v0"))
    assert list(map(steps_of, found)) == list(map(steps_of, joined(chunks)))
    assert [episode.is_done for episode in found] == [True, True, False]


def test_what_minari_cannot_hold_is_named_in_a_warning():
    with pytest.warns(UserWarning, match=r"left out: infos\['sim'\], the step at which a chunk starts"):
        to_minari(recorded(Counting([5], {"sim": object(), "x": 1}), steps=3)[1:], "tests/lossy-v0")
    assert from_minari("tests/lossy-v0")[0].get_infos(-1) == {"x": 1}


@pytest.mark.parametrize("space", VARYING[1:], ids=str)
def test_spaces_that_minari_lacks_are_refused_before_anything_is_written(space, tmp_path):
    with pytest.raises(ValueError, match=f"Minari has no {type(space).__name__} spaces"):
        to_minari(recorded(Sampling(space)), "tests/odd-v0")
    assert not list(tmp_path.iterdir())


def test_multi_agent_episodes_are_refused():
    with pytest.raises(TypeError, match="agent_episodes"):
        to_minari(multi_played(multi_trace(0)), "tests/multi-v0")


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("info", [None, {"text": "é", "level": {"name": "a/b", "n": 3}}], ids=["ragged", "text"])
def test_infos_and_extras_come_back_from_every_format(data_format, info):
    chunks = recorded(Counting([3, 4], info), steps=9)
    to_minari(chunks, "tests/infos-v0", data_format=data_format)
    assert list(map(steps_of, from_minari("tests/infos-v0"))) == list(map(steps_of, joined(chunks)))


def test_a_slash_in_a_key_is_refused_or_named(tmp_path):
    with pytest.raises(ValueError, match="cannot read back the key 'a/b'"):
        to_minari(recorded(Sampling(spaces.Dict({"a/b": spaces.Discrete(2)}))), "tests/slash-v0")
    assert not list(tmp_path.iterdir())
    with pytest.warns(UserWarning, match=r"left out: infos\['a/b'\]"):
        to_minari(recorded(Counting([3], {"a/b": 1, "c": 2})), "tests/slash-v0")
    assert from_minari("tests/slash-v0")[0].get_infos(-1) == {"c": 2}


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_the_seed_and_options_of_a_reset_are_kept(data_format):
    collector = minari.DataCollector(gymnasium.make("CartPole-v1", max_episode_steps=3), data_format=data_format)
    collector.reset(seed=7, options={"low": -0.25, "high": 0.25})
    for _ in range(3):
        collector.step(0)
    episodes = from_minari(collector.create_dataset("tests/seeded-v0"))
    again = from_minari(to_minari(episodes, "tests/again-v0", data_format=data_format))
    assert episodes[0].custom_data == again[0].custom_data == {"seed": 7, "options": {"low": -0.25, "high": 0.25}}
