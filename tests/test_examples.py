"""The examples learn: a little in a short run, and up to their goals in the deep profile."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import lookback
from tests.plain import plain

EXAMPLES = Path(__file__).parent.parent / "docs/examples"

pytestmark = pytest.mark.slow


def train(name, **settings):
    pytest.importorskip("torch")
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["train"](**settings)


def impala_returns(*arguments):
    """The mean returns that the example prints. Its actors need it to be a program of its own."""
    pytest.importorskip("torch")
    command = [sys.executable, EXAMPLES / "impala.py", *arguments]
    lines = subprocess.run(command, capture_output=True, check=True, text=True).stdout.splitlines()
    return [float(line.split()[-1]) for line in lines]


@pytest.mark.parametrize(
    ("name", "settings", "least"),
    [
        ("ppo", {"steps": 12_000}, 40),  # At random: 22.
        ("recurrent_ppo", {"steps": 12_300}, 30),  # At random: 22.
        ("sac", {"steps": 8_100, "episodes": 4}, -700),  # At random: -1,230.
        ("hindsight", {"bits": 8, "steps": 20_000}, 0.8),  # At random: 0.03.
    ],
)
def test_a_short_run_beats_chance(name, settings, least):
    assert train(name, **settings) > least


def test_a_short_run_of_imitation_beats_chance():
    learned, _ = train("imitation", updates=250)
    assert learned > 150  # At random: 22.


def test_a_short_run_of_grpo_beats_the_untrained_model():
    trained, _ = train("grpo", updates=40)
    assert trained > 0.12  # Untrained: 0.05.


def test_a_short_run_of_impala_beats_chance():
    assert max(impala_returns("0", "20000")) > 35  # At random: 22.


def test_a_short_run_of_self_play_beats_a_random_player():
    pytest.importorskip("pettingzoo")
    won, _ = runpy.run_path(str(EXAMPLES / "self_play.py"))["train"](games=1500)
    assert won > 0.6


def test_mappo_beats_a_random_team_on_the_same_episodes():
    pytest.importorskip("mpe2")
    trained, random = train("mappo", steps=30_000)
    assert -30 < random < -23
    assert trained > random + 2.5  # An untrained team is within 1 of it.


def test_planning_balances_the_pole():
    assert runpy.run_path(str(EXAMPLES / "planning.py"))["run"]() == 500


def test_the_dqn_example_is_preempted_and_resumes_bit_for_bit(tmp_path):
    pytest.importorskip("torch")
    script = EXAMPLES / "dqn.py"
    with subprocess.Popen([sys.executable, script], cwd=tmp_path, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"step 2000:")
        process.terminate()
    assert process.returncode == 143 and 2000 <= lookback.load(tmp_path / "dqn-0.npz")["step"] < 4000
    names = ["dqn-0.npz", "whole.npz"]
    assert all(train("dqn", steps=4000, path=tmp_path / name) > 30 for name in names)  # At random: 22.
    resumed, whole = (lookback.load(tmp_path / name) for name in names)
    assert resumed["replay"] == whole["replay"] and plain(resumed["q"]) == plain(whole["q"])


@pytest.mark.deep
@pytest.mark.parametrize(
    ("name", "goal"), [("ppo", 475), ("recurrent_ppo", 475), ("dqn", 475), ("sac", -200), ("hindsight", 0.95)]
)
def test_a_whole_run_reaches_its_goal(name, goal):
    assert train(name) >= goal


@pytest.mark.deep
def test_impala_reaches_its_goal():
    assert impala_returns("0")[-1] >= 475


@pytest.mark.deep
def test_imitation_reaches_its_goal():
    learned, expert = train("imitation")
    assert learned >= 0.9 * expert == 450


@pytest.mark.deep
def test_mappo_reaches_its_goal():
    pytest.importorskip("mpe2")
    trained, random = train("mappo")
    assert trained > random + 4


@pytest.mark.deep
def test_grpo_reaches_its_goal():
    trained, untrained = train("grpo")
    assert untrained < 0.1 < 0.7 < trained


@pytest.mark.deep
def test_self_play_reaches_its_goal():
    pytest.importorskip("pettingzoo")
    won, lost = runpy.run_path(str(EXAMPLES / "self_play.py"))["train"]()
    assert won > 0.8
    assert lost <= 0.1
