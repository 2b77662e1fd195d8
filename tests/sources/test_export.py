"""What `lookback export` writes as Parquet comes back with equal steps, flags and labels."""

import os
import tempfile
import warnings

import numpy as np
import pytest
from hypothesis import given, settings

import lookback
from lookback import Episodes, SingleAgentEpisode
from lookback.cli import main
from lookback.sources.to_parquet import to_parquet
from tests.list_model import episode_lists
from tests.plain import plain
from tests.sources.both_ways import read

pq = pytest.importorskip("pyarrow.parquet")


def seen(episodes):
    keys = ["obs", "action", "reward", "next_obs", "t", *episodes[0].extra_model_outputs]
    flags = episodes.lengths, episodes.terminated, episodes.truncated, episodes.last_obs_unknown
    return plain([{key: episodes[key] for key in keys}, flags, {str(k): v for k, v in episodes.labels.items()}])


@settings(max_examples=30)
@given(episode_lists())
def test_any_episodes(episodes):
    episodes = Episodes(episode for episode in episodes if len(episode))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if len(episodes):
            to_parquet(episodes._current(), f"{folder}/out.parquet")
            assert seen(lookback.read(f"{folder}/out.parquet")) == seen(episodes)


def odd(**labels):
    obs = [{"a.b": np.full((2, 2), t, np.float16), 3: (t, "7"), "flag": True} for t in range(3)]
    extras = {"t": [5, 5], "done": [1, 1], "state": ["1", "x"], "logp": [np.ones(2), np.ones(0)], "set": [{1}, {2}]}
    episode = SingleAgentEpisode(
        observations=obs,
        actions=[0, 0],
        rewards=[[0, 0], [1, 2]],
        extra_model_outputs=extras,
        ragged=["logp"],
        len_lookback_buffer=0,
    )
    episode.custom_data.update(labels)
    return episode


def test_odd_names_values_and_labels_stay_what_they_are(tmp_path, capsys):
    episodes = Episodes(
        [odd(task="<b>=1+1</b>", goal=np.ones(2), n=7, info={"a": 1}), odd(task="007", goal=np.zeros(2))]
    )
    lookback.save(tmp_path / "run", episodes)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out.parquet")]) == 0
    assert seen(read(tmp_path / "out.parquet")) == seen(episodes)
    assert pq.read_table(tmp_path / "out.parquet")["labels.task"].to_pylist() == ["<b>=1+1</b>"] * 2 + ["007"] * 2
    assert capsys.readouterr().err == ""


def test_it_says_what_a_table_has_no_place_for_and_overwrites_nothing(tmp_path, capsys):
    episode = SingleAgentEpisode(
        observations=[0, 1], infos=[{}, {"a": 1}], actions=[0], rewards=[0], len_lookback_buffer=0
    )
    lookback.Dataset(tmp_path / "data", "a").add(episode)
    arguments = ["export", str(tmp_path / "data"), str(tmp_path / "out"), "--format", "parquet"]
    assert (main(arguments), capsys.readouterr().err) == (
        0,
        "left out, for lack of a place in a table of steps: infos\n",
    )
    assert main(arguments) == main(arguments[:3]) == 1
    assert sorted(os.listdir(tmp_path)) == ["data", "out"]


@pytest.mark.filterwarnings("ignore")
def test_to_minari(tmp_path, monkeypatch):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    assert main(["record", "CartPole-v1", "--episodes", "2", "--out", f"{tmp_path}/data/"]) == 0
    assert main(["export", f"{tmp_path}/data", "cartpole/random-v0", "--format", "minari"]) == 0
    assert plain(lookback.read("cartpole/random-v0")["obs"]) == plain(lookback.Dataset(tmp_path / "data")["obs"])


def test_labels_with_markup_stay_text_in_parquet(tmp_path):
    pytest.importorskip("pyarrow")
    labels = {"<b>task</b>": "=1+1 <script>\x1b[2J", "code": "007", "flag": "True", "list": "[1, 2]", "../a.b": ""}
    episode = lookback.SingleAgentEpisode(observations=[0, 1], actions=[0], rewards=[1], len_lookback_buffer=0)
    episode.custom_data.update(labels)
    lookback.save(tmp_path / "run.npz", episode)
    assert main(["export", str(tmp_path / "run.npz"), str(tmp_path / "run.parquet")]) == 0
    assert lookback.read(tmp_path / "run.parquet")[0].custom_data == labels
