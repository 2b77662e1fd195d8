import fcntl
import json
import os
import pty
import signal
import struct
import subprocess
import sys
import termios
from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Discrete

import lookback
from lookback.cli import main
from tests.strategies import multi_played, multi_trace

COMMAND = [sys.executable, "-m", "lookback"]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    episode = lookback.SingleAgentEpisode(
        observations=[0.5, 1.5, 2.5, np.nan],
        infos=[{}, {}, {"note": "\x1b[2J<b>"}, {}],
        actions=[0, 1, 2],
        action_space=Discrete(3),
        rewards=[1, 2, 4],
        extra_model_outputs={"\x1b[31mv": [7, 8, 9]},
        terminated=True,
        len_lookback_buffer=1,
    )
    replay = lookback.ReplayBuffer(9)
    replay.add(episode)
    (
        lookback.save("one", episode),
        lookback.save("all", {"step": 5, "runs": [episode, multi_played(multi_trace(5))], "replay": replay}),
    )

    def run(*arguments):
        try:
            status = main(arguments)
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("envs", ["1", "3", "9"])
def test_record_prints_a_row_per_episode_and_saves_them(run, envs):
    arguments = ["record", "gymnasium:CartPole-v1", "--episodes", "5", "--seed", "1", "--envs", envs]
    status, out, _ = run(*arguments, "--out", "run")
    expected = [[str(n), str(len(e)), f"{len(e)}.00", "terminated"] for n, e in enumerate(lookback.load("run"))]
    assert (status, len(expected)) == (0, 5)
    assert [line.split() for line in out.splitlines()] == [["episode", "steps", "return", "ended"], *expected]
    assert run(*arguments) == (0, out, "")
    assert run("verify", "run") == (0, "run: ok\n", "")


@pytest.mark.parametrize("size", [(24, 80), (0, 0)], ids=["known size", "unknown size"])
def test_a_terminal_gets_a_progress_bar(size):
    reader, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))
    subprocess.run(
        [*COMMAND, "record", "CartPole-v1", "--episodes", "2"], stderr=terminal, stdout=subprocess.DEVNULL, check=True
    )
    os.write(terminal, b".")  # So that the read returns even if nothing was drawn.
    assert b"1/2 episodes" in os.read(reader, 10_000)
    os.close(reader), os.close(terminal)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_saves_what_there_is(tmp_path, number):
    arguments = [
        sys.executable,
        "-um",
        "lookback",
        "record",
        "Pendulum-v1",
        "--episodes",
        "1000000000",
        "--out",
        tmp_path / "run",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    heed = partial(signal.signal, number, signal.SIG_DFL)  # A shell's background job inherits an ignored SIGINT.
    with subprocess.Popen(arguments, preexec_fn=heed, **pipes) as process:
        process.stdout.readline(), process.stdout.readline()
        process.send_signal(number)
        _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors.split()[0]) == (128 + number, "saved")
    assert len(lookback.load(tmp_path / "run")[0]) == 200


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("record CartPol-v1", "Did you mean"),
        ("record nowhere:CartPole-v1", "nowhere"),
        ("record CartPole-v1 --episodes 0", "at least 1"),
        ("record CartPole-v1 --seed x", "whole number"),
        ("record CartPole-v1 --nope", "--nope"),
        ("record CartPole-v1 --out no/such/file", "does not exist"),
        ("", "required"),
        ("verify missing", "does not exist"),
        ("verify .", "is a folder"),
        ("show all --field obs", "choose one with --episode"),
        ("show all --episode 9", "expected 0 to 2"),
        ("show one --field nope", "no extra 'nope'"),
        ("show one --field obs --index 9", "out of range"),
        ("show one --field obs --index a:b", "slice such as"),
        ("show one --field obs --one-hot", "needs a space"),
        ("show one --index 0", "--field"),
    ],
)
def test_a_mistake_gets_one_line(run, arguments, message):
    status, out, errors = run(*arguments.split())
    assert (status != 0, out, errors.count("\n")) == (True, "", 1)
    assert message in errors


def test_show_sums_up_a_checkpoint(run):
    lines = run("show", "all")[1].splitlines()
    assert lines[0].startswith("all: 3 episodes") and lines[1] == "['step']: 5"
    assert lines[2].startswith("['replay']: ReplayBuffer(len=2, capacity=9")
    assert lines[8:10] == ["NaN or infinity in 2 episodes: 0, 2", "  episode 0: obs at t=2"]
    assert lines[12].split()[:5] == ["0", "2", "1", "6", "terminated"]
    summary = json.loads(run("show", "all", "--json")[1])
    assert (summary["episodes"][0]["return"], summary["episodes"][1]["agents"][0]) == (6, "a")


def test_show_prints_steps_with_control_characters_escaped(run):
    out = run("show", "one", "--episode", "0")[1]
    assert "\x1b" not in out
    assert [line.split() for line in out.splitlines()[1:4]] == [
        ["t", "obs", "action", "reward", "\\x1b[31mv", "info"],
        ["-1", "0.5", "0", "1", "7", "(lookback)"],
        ["0", "1.5", "1", "2", "8"],
    ]
    assert "env_t" in run("show", "all", "--episode", "1")[1]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--field action --index=-4: --fill 0 --one-hot", [[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]]),
        ("--field reward --index 1,5 --fill -1", [4, -1]),
        ("--field obs", [1.5, 2.5, "nan"]),
        ("--field info --index -1", {}),
    ],
)
def test_show_reads_a_field_by_the_index_rules(run, arguments, expected):
    assert json.loads(run("show", "one", *arguments.split(), "--json")[1]) == expected


def test_show_draws_a_picture(run, tmp_path):
    pytest.importorskip("matplotlib")
    assert run("show", "all", "--plot", "out.png")[0] == 0
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
