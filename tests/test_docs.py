"""The manual's code runs, and gives what it shows."""

import doctest
import os
import re
import shlex
from pathlib import Path

import pytest

from lookback.cli import main
from tests import local_ray, reference

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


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
        r"^\$ lookback (.*)\n((?:[^$].*\n)*)", "".join(blocks(ROOT / "docs/look-at-data/cli.md", "console")), re.M
    ):
        assert main(shlex.split(command)) == 0
        assert not shown or doctest.OutputChecker().check_output(shown, capsys.readouterr().out, doctest.ELLIPSIS), (
            command
        )
        capsys.readouterr()


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-").lower() for t in titles], anchor


def test_the_reference_is_what_the_code_says():
    pytest.importorskip("pettingzoo"), pytest.importorskip("stable_baselines3")
    assert (ROOT / "docs/reference.md").read_text() == reference.page(), "run: python -m tests.reference"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_the_commands_that_export_are_valid(tmp_path, monkeypatch):
    """The one for LeRobot runs beside LeRobot, in tests/sources/with_lerobot.py."""
    pytest.importorskip("minari")
    pytest.importorskip("pyarrow")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", os.fspath(tmp_path))
    assert main(["record", "CartPole-v1", "--out", "demos/"]) == 0
    (block,) = blocks(ROOT / "docs/keep-data/exporting.md", "sh")
    assert [main(shlex.split(line)[1:]) for line in block.splitlines() if "lerobot" not in line] == [0, 0]
