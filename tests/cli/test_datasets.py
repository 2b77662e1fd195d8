import json
import os
import pty
import signal
import subprocess
import sys

import numpy as np
import pytest

import lookback
from lookback import Dataset, Episodes
from lookback.cli import main
from tests.files.dataset.writers import checked_ids, episode_of
from tests.plain import plain

COLUMNS = {
    "observations": np.arange(10.0).reshape(5, 2),
    "actions": np.arange(5),
    "terminals": np.array([0, 1, 0, 0, 1]),
}


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (main(arguments), "".join(capsys.readouterr()))


def test_record_adds_to_a_folder_which_show_and_verify_take(run):
    for out in ("data/", "data"):
        assert run("record", "CartPole-v1", "--episodes", "3", "--seed", "0", "--out", out)[0] == 0
    assert plain(Dataset("data").lengths) == [18, 16, 11] * 2
    assert run("verify", "data") == (0, "data: ok\n")
    assert run("show", "data")[1].startswith("data: 6 episodes, 90 steps")
    assert run("show", "data", "--episode", "-1", "--field", "reward", "--index", "0") == (0, "1.0\n")


@pytest.mark.parametrize("name", ["columns.npz", "columns.HDF5", "columns.parquet"])
def test_convert_takes_files_of_columns(run, name):
    if name.endswith("npz"):
        np.savez(name, **COLUMNS)
    elif name.endswith("HDF5"):
        with pytest.importorskip("h5py").File(name, "w") as file:
            file.update(COLUMNS)
    else:
        pytest.importorskip("pyarrow")
        pytest.importorskip("pandas").DataFrame({key: list(own) for key, own in COLUMNS.items()}).to_parquet(name)
    assert run("convert", name, "data") == (
        0,
        "data: 2 episodes, 5 steps\ncolumns: obs=observations, action=actions, terminated=terminals\n"
        "the last observation of 2 episodes is unknown\n",
    )
    assert plain(lookback.transitions(Dataset("data"))) == plain(lookback.transitions(Episodes.from_columns(COLUMNS)))
    options = "--last", "drop", "--name", "reward=terminals", "--name", "terminated="
    lines = run("convert", name, "other", *options, "--extras", "", "--compress")[1].splitlines()
    assert lines[0] == "other: 1 episode, 4 steps"
    assert lines[-1].startswith("nothing was compressed")


def test_convert_takes_checkpoints_and_datasets(run):
    lookback.save("run.npz", {"step": 5, "list": [episode_of(0, 0)], "packed": Episodes(episode_of(0, 1))})
    os.mkdir("data")
    assert run("convert", "run.npz", "data")[0] == run("convert", "data", "small", "--compress")[0] == 0
    assert checked_ids(Dataset("small")) == ["0-0", "0-1"] and any("lz4" in name for name in os.listdir("small"))
    replay = lookback.ReplayBuffer(9)
    replay.add(episode_of(0, 2))
    lookback.save("replay", replay)
    assert run("convert", "replay", "third") == (0, "third: 1 episode, 3 steps\n")


@pytest.mark.filterwarnings("ignore")
def test_a_converted_minari_dataset_keeps_its_seeds_and_infos(run, tmp_path, monkeypatch):
    minari, gymnasium = pytest.importorskip("minari"), pytest.importorskip("gymnasium")
    monkeypatch.setenv("MINARI_DATASETS_PATH", os.fspath(tmp_path / "minari"))
    env = minari.DataCollector(gymnasium.make("FrozenLake-v1"), record_infos=True)
    for seed in (3, 4):
        env.reset(seed=seed)
        while not any(env.step(1)[2:4]):
            pass
    theirs = env.create_dataset("lake-v0")
    for source, folder in (("lake-v0", "by_id"), ("minari/lake-v0", "by_path")):
        assert run("convert", source, folder)[0] == 0
        for seed, ours, own in zip((3, 4), Dataset(folder), theirs.iterate_episodes(), strict=True):
            assert (ours.custom_data["seed"], plain(ours.get_observations())) == (seed, plain(own.observations))
            assert [info["prob"] for info in ours.get_infos()] == plain(own.infos["prob"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.npz", "data"], "does not exist"),
        (["plain", "data"], "expected episodes in plain, found none"),
        (["plain", "."], "expected a new or empty folder"),
        (["plain", "data", "--last", "drop"], "for a file of columns"),
        (["unnamed.npz", "data"], "['arr_0']; say which it is with --name obs=..."),
        (["unnamed.npz", "data", "--name", "obs=x", "--name", "obs=y"], "each of our names once"),
        (["mixed", "data"], "extra fields"),
    ],
)
def test_a_conversion_that_fails_leaves_nothing(run, arguments, message):
    lookback.save("plain", [1]), np.savez("unnamed.npz", np.zeros(3))
    lookback.save("mixed", [episode_of(0, 0), Episodes.from_columns(COLUMNS)])
    status, output = run("convert", *arguments)
    assert (status, output.count("\n")) == (1, 1) and message in output
    assert sorted(os.listdir()) == ["mixed", "plain", "unnamed.npz"]


def test_long_work_shows_a_bar_on_a_terminal(run):
    np.savez("columns.npz", **COLUMNS)
    for arguments in (["convert", "columns.npz", "data"], ["verify", "data"]):
        ours, theirs = pty.openpty()
        subprocess.run([sys.executable, "-m", "lookback", *arguments], stderr=theirs, check=True)
        assert b"/2 episodes" in os.read(ours, 999)
        os.close(ours), os.close(theirs)


@pytest.mark.parametrize("form", ["list", "packed", "dataset"])
def test_show_sums_up_sorts_and_points_out_what_is_not_finite(run, form):
    obs = {"x": np.array([0, 1, 2, np.inf, 4, 5.0]), "n": np.arange(6)}
    episodes = Episodes.from_columns(
        {"obs": obs, "action": [0] * 6, "reward": [9, 1, 1, 1, 1, np.nan], "terminated": [1, 0, 0, 0, 1, 1]}
    )
    Dataset("data", "a").add(episodes) if form == "dataset" else lookback.save(
        "data", list(episodes) if form == "list" else episodes
    )
    lines = run("show", "data", "--sort", "return")[1].splitlines()
    assert lines[-11:-4] == [
        "length: mean 2, median 1, min 1 (episode 0), max 4 (episode 1)",
        "return: mean 6.5, median 6.5, min 4 (episode 1), max 9 (episode 0)",
        "obs.x: min 0 (episode 0, t=0), max 5 (episode 2, t=0)",
        "reward: min 1 (episode 1, t=0), max 9 (episode 0, t=0)",
        "NaN or infinity in 2 episodes: 1, 2",
        "  episode 1: obs.x at t=2",
        "  episode 2: reward at t=0",
    ]
    assert [(line[0], "NaN" in line) for line in lines[-3:]] == [("1", True), ("0", False), ("2", True)]
    listed = json.loads(run("show", "data", "--sort", "length", "--json")[1])["episodes"]
    assert [(own["number"], own["finite"]) for own in listed] == [(0, True), (2, False), (1, False)]
    assert run("show", "data", "--episode", "1")[1].endswith("NaN or infinity: obs.x at t=2\n")
    assert [line[0] for line in run("show", "data", "--episode", "1", "--index", "1:3")[1].splitlines()] == list("t123")


@pytest.mark.parametrize("litter", [[], [".DS_Store"]])
def test_convert_fills_the_empty_folder_that_the_user_is_in(tmp_path, monkeypatch, litter):
    assert main(["record", "CartPole-v1", "--episodes", "2", "--out", str(tmp_path / "run.npz")]) == 0
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    for name in litter:
        open(name, "w").close()
    assert main(["convert", "../run.npz", "."]) == 0
    assert [name for name in os.listdir() if name.startswith(".")] == litter
    lookback.verify(".")
    assert len(lookback.Dataset(".")) == 2


@pytest.mark.parametrize("exists", [False, True])
def test_a_convert_that_is_terminated_leaves_nothing(tmp_path, monkeypatch, exists):
    assert main(["record", "CartPole-v1", "--episodes", "2", "--out", str(tmp_path / "run.npz")]) == 0
    if exists:
        (tmp_path / "demos").mkdir()
    before, handler = sorted(tmp_path.rglob("*")), signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(lookback.Dataset, "_add_blocks", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    assert main(["convert", str(tmp_path / "run.npz"), str(tmp_path / "demos")]) == 143
    assert (sorted(tmp_path.rglob("*")), signal.getsignal(signal.SIGTERM)) == (before, handler)
