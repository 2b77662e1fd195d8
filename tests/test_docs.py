"""The manual's code runs, and gives what it shows."""

import doctest
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import lookback
from lookback.cli import main
from tests import local_ray, reference
from tests.plain import plain

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def run_python_blocks(page):
    names = {}
    for language, text in re.findall(r"^```(python|pycon)\n(.*?)^```", page.read_text(), re.S | re.M):
        if language == "python":
            exec(compile(text, page.name, "exec"), names)
            continue
        test = doctest.DocTestParser().get_doctest(text, names, page.name, None, 0)
        assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test, clear_globs=False).failed
        names = test.globs


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "py(?:thon|con)")], ids=lambda page: page.name)
def test_python_blocks(page, tmp_path, monkeypatch):
    for module in re.findall(r"<!-- needs (\S+) -->", page.read_text()):
        pytest.importorskip(module)
    monkeypatch.chdir(tmp_path), monkeypatch.setenv("MINARI_DATASETS_PATH", os.fspath(tmp_path))
    if page.name != "ray.md":
        return run_python_blocks(page)
    script = (
        f"from tests import local_ray, test_docs as t; local_ray.start(); t.run_python_blocks(t.Path({str(page)!r}))"
    )
    assert local_ray.run(["-c", f"import os; os.chdir({str(tmp_path)!r}); {script}"]).returncode == 0


def test_commands(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib"), pytest.importorskip("pyarrow")
    monkeypatch.chdir(tmp_path)
    for command, shown in re.findall(
        r"^\$ lookback (.*)\n((?:[^$].*\n)*)", "".join(blocks(ROOT / "docs/cli.md", "console")), re.M
    ):
        assert main(shlex.split(command)) == 0
        assert not shown or doctest.OutputChecker().check_output(shown, capsys.readouterr().out, doctest.ELLIPSIS), (
            command
        )
        capsys.readouterr()


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-").lower() for t in titles], anchor


def test_the_reference_is_what_the_code_says():
    pytest.importorskip("pettingzoo"), pytest.importorskip("stable_baselines3")
    assert (ROOT / "docs/reference.md").read_text() == reference.page(), "run: python -m tests.reference"


@pytest.mark.parametrize(
    ("name", "needs", "check"),
    [
        ("ppo", "torch", lambda example: example["train"](steps=12_000) > 40),
        ("recurrent_ppo", "torch", lambda example: example["train"](steps=12_300) > 30),  # At random: 22.
        ("sac", "torch", lambda example: example["train"](steps=8_100, episodes=4) > -700),  # At random: -1,230.
        ("imitation", "torch", lambda example: example["train"](updates=250)[0] > 150),  # At random: 22.
        ("hindsight", "torch", lambda example: example["train"](bits=8, steps=20_000) > 0.8),  # At random: 0.03.
        ("grpo", "torch", lambda example: example["train"](updates=40)[0] > 0.12),  # Untrained: 0.05.
        ("self_play", "pettingzoo", lambda example: example["train"](games=1500)[0] > 0.6),
        ("planning", "gymnasium", lambda example: example["run"]() == 500),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_examples_run_briefly(name, needs, check):
    pytest.importorskip(needs)
    assert check(runpy.run_path(str(ROOT / "docs/examples" / f"{name}.py")))


def test_the_dqn_example_is_preempted_and_resumes_bit_for_bit(tmp_path):
    pytest.importorskip("torch")
    script = ROOT / "docs/examples/dqn.py"
    with subprocess.Popen([sys.executable, script], cwd=tmp_path, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"step 2000:")
        process.terminate()
    assert process.returncode == 143 and 2000 <= lookback.load(tmp_path / "dqn-0.npz")["step"] < 4000
    train, names = runpy.run_path(str(script))["train"], ["dqn-0.npz", "whole.npz"]
    assert all(train(steps=4000, path=tmp_path / name) > 30 for name in names)  # At random: 22.
    resumed, whole = (lookback.load(tmp_path / name) for name in names)
    assert resumed["replay"] == whole["replay"] and plain(resumed["q"]) == plain(whole["q"])


def test_the_impala_example_learns():
    pytest.importorskip("torch")
    command = [sys.executable, ROOT / "docs/examples/impala.py", "0", "20000"]
    lines = subprocess.run(command, capture_output=True, check=True, text=True).stdout.splitlines()
    assert max(float(line.split()[-1]) for line in lines) > 35  # At random: 22.


def test_the_mappo_example_runs(capsys):
    """It needs a minute to pull ahead of chance, so this does not check that it does."""
    pytest.importorskip("mpe2"), pytest.importorskip("torch")
    trained, random = runpy.run_path(str(ROOT / "docs/examples/mappo.py"))["train"](steps=2000, trial=500)
    assert -35 < random < -18 and trained != random and capsys.readouterr().out.count("mean return") == 3
