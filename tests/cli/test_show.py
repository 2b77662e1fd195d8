"""`lookback show` on episodes that have labels and cameras."""

import contextlib
import io
import json
import os

import numpy as np
import pytest
from hypothesis import given

import lookback
from lookback.cli import main
from lookback.storage.video import Video
from tests.list_model import episode_lists

av = pytest.importorskip("av")


def take(number):
    """An episode of 12 steps. A frame's brightness tells its step."""
    shades = np.arange(0, 130, 10, dtype=np.uint8)[:, None, None, None]
    obs = {
        "front": shades * np.ones((64, 80, 3), np.uint8),
        "wrist": 250 - shades * np.ones((3, 33, 33), np.uint8),
        "joints": np.zeros((13, 11)),
    }
    episode = lookback.SingleAgentEpisode(observations=obs, actions=range(12), rewards=[1] * 12, len_lookback_buffer=0)
    episode.custom_data.update(task="pick" if number else "\x1b[2J<b>", fps=15, score=number / 2)
    return episode


@pytest.fixture(params=["demos", "list.npz"])
def show(request, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    takes = [take(number) for number in range(8)]
    takes[3].observations[7, "joints", 2] = np.nan
    takes[5].observations[12, "joints", 4] = 1e6
    lookback.Dataset("demos", "a", video=True).add(takes)
    lookback.save("list.npz", takes)

    def show(*arguments):
        return main(["show", request.param, *arguments]), *capsys.readouterr()

    return show


def test_the_summary_lists_labels_as_text(show):
    _, out, _ = show()
    assert "labels.task: 'pick' (7 episodes), '\\x1b[2J<b>' (1 episode)\n" in out
    assert "labels.score: mean 1.75, median 1.75, min 0 (episode 0), max 3.5 (episode 7)\n" in out
    assert "  episode 3: obs.joints[2] at t=7\n" in out
    assert "\x1b" not in out
    assert json.loads(show("--json")[1])["episodes"][1]["labels"] == {"task": "pick", "fps": 15, "score": 0.5}


def test_an_episodes_table_shows_the_nan_and_decodes_no_frame(show, monkeypatch):
    monkeypatch.delattr(Video, "frames")
    lines = show("--episode", "3")[1].splitlines()
    assert "'front': uint8[64, 80, 3]" in lines[0]
    assert lines[1] == "labels: task='pick', fps=15, score=1.5"
    assert lines[10].startswith("7 ") and "joints: [0, 0, nan, 0, 0, 0, 0, 0, 0, 0, 0]" in lines[10]


@pytest.mark.parametrize(("index", "steps"), [([], range(13)), (["--index", "4:7"], range(4, 8))])
def test_a_video_has_the_cameras_side_by_side(show, index, steps):
    _, out, _ = show("--episode", "3", "--video", "out.mp4", *index)
    assert out == f"out.mp4: t={steps[0]}..{steps[-1]} at 15 frames a second; from the left: obs.front, obs.wrist\n"
    with av.open("out.mp4") as file:
        assert file.streams.video[0].average_rate == 15
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
    assert frames.shape == (len(steps), 232, 472, 3)
    assert (frames[:, 90, 100, 1] / 10).round().tolist() == list(steps)
    assert (frames[:, 90, 350, 1] / 10).round().tolist() == [25 - step for step in steps]


def test_a_video_of_several_agents_holds_each_one_s_newest_frame(tmp_path):
    frame = np.ones((16, 16), np.uint8)
    observations = [{"a": frame * 0, "b": frame * 0}, {"a": frame * 100}, {"b": frame * 200}]
    actions = [{"a": 0, "b": 0}, {"a": 0}]
    game = lookback.MultiAgentEpisode(observations=observations, actions=actions, len_lookback_buffer=0)
    lookback.save(tmp_path / "game", game)
    assert main(["show", str(tmp_path / "game"), "--video", str(tmp_path / "game.mp4")]) == 0
    with av.open(tmp_path / "game.mp4") as file:
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
    assert (frames[:, 100, [100, 400], 0] / 100).round().tolist() == [[0, 0], [1, 0], [1, 2]]


def test_an_index_applies_to_a_plot(show, monkeypatch):
    figure = pytest.importorskip("matplotlib.figure")
    saved = []
    monkeypatch.setattr(figure.Figure, "savefig", lambda self, *_, **__: saved.append(self))
    assert show("--episode", "3", "--index", "4:7", "--plot", "out.png")[0] == 0
    assert saved[0].axes[0].lines[0].get_xdata()[:-1].tolist() == [4, 5, 6]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--video out.mp4", "there are 8 episodes; choose one with --episode"),
        ("--episode 0 --video out.gif", "--video: expected the name of an .mp4 file, found 'out.gif'"),
        ("--episode 0 --video out.mp4 --index 3", "--index: expected a slice"),
        ("--episode 0 --video out.mp4 --fps 0", "--fps: expected a finite number from 0.1 to 1000, found 0.0"),
        ("--episode 0 --video nowhere/out.mp4", "does not exist"),
    ],
)
def test_a_wrong_request_for_a_video_leaves_no_file(show, arguments, message):
    status, _, error = show(*arguments.split())
    assert (status, message in error) == (1, True)
    assert sorted(os.listdir()) == ["demos", "list.npz"]


def test_an_episode_with_no_camera_has_no_video(tmp_path, capsys):
    lookback.save(tmp_path / "run", lookback.Episodes.from_columns({"obs": [1, 2], "action": [0, 0]}))
    assert main(["show", str(tmp_path / "run"), "--video", str(tmp_path / "out.mp4")]) == 1
    assert "--video: expected observations that have images, found SingleAgentEpisode(" in capsys.readouterr().err


def test_an_archive_is_to_be_unpacked_first(tmp_path, capsys):
    (tmp_path / "demos.tar.gz").write_bytes(b"\x1f\x8b")
    assert main(["show", str(tmp_path / "demos.tar.gz")]) == 1
    assert capsys.readouterr().err.endswith("unpack it first\n")


def test_the_summary_names_the_step_of_a_spike_even_in_a_last_observation(show):
    assert "obs.joints: min 0 (episode 0, t=0), max 1e+06 (episode 5, t=12)\n" in show()[1]


def test_a_field_may_be_a_path(show):
    _, out, _ = show("--episode", "5", "--field", "obs.joints", "--index", "12", "--json")
    assert json.loads(out) == [0, 0, 0, 0, 1e6, 0, 0, 0, 0, 0, 0]


def test_a_nan_is_placed_by_the_index_that_reaches_it(tmp_path, capsys):
    observations = [{"a": 0.0}, {"b": 0.0}, {"a": 0.0}, {"b": np.nan}]
    game = lookback.MultiAgentEpisode(
        observations=observations, actions=[{"a": 0}, {"b": 0}, {"a": 0}], len_lookback_buffer=0
    )
    chunk = take(0)[10:]
    chunk.observations[2, "joints", 1] = np.nan
    lookback.save(tmp_path / "run", [game, chunk])
    assert main(["show", str(tmp_path / "run")]) == 0
    assert (
        "  episode 0: obs at env_t=3 of agent 'b'\n  episode 1: obs.joints[1] at t=12 (index 2)\n"
        in capsys.readouterr().out
    )


def summary_of(value, path):
    lookback.save(path, value)
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(["show", str(path), "--episode", "0"]) == 0
        out.seek(0)
        out.truncate()
        assert main(["show", str(path)]) == 0
    return [line for line in out.getvalue().splitlines() if " min " in line or "NaN" in line]


@given(episode_lists())
def test_packed_episodes_of_any_space_are_summed_up_as_their_list_is(tmp_path_factory, episodes):
    path, packed = tmp_path_factory.mktemp("show") / "run", lookback.Episodes(episodes)
    assert sorted(summary_of(packed, path)) == sorted(summary_of(list(packed), path))


def test_an_episode_that_was_never_reset_has_no_least_observation(tmp_path):
    episodes = lookback.Episodes(
        [lookback.SingleAgentEpisode(), *lookback.Episodes.from_columns({"obs": [5.0], "action": [0]})]
    )
    assert "obs: min 5 (episode 1, t=0), max 5 (episode 1, t=0)" in summary_of(episodes, tmp_path / "run")
