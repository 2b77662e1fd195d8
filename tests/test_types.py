import re
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def test_mypy_passes_right_code_and_flags_each_planted_mistake(tmp_path, monkeypatch):
    api = pytest.importorskip("mypy.api")
    pytest.importorskip("pettingzoo"), pytest.importorskip("torch")
    script = (HERE / "typed_script.txt").read_text()
    (tmp_path / "script.py").write_text(script)
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nstrict = True\nfollow_imports = silent\n[mypy-pettingzoo.*]\nfollow_untyped_imports = True\n"
    )
    monkeypatch.chdir(tmp_path), monkeypatch.setenv("MYPYPATH", str(HERE.parent))
    report = api.run(["script.py"])[0]
    flagged = {int(number) for number in re.findall(r"^script\.py:(\d+): error", report, re.M)}
    assert flagged == {n for n, line in enumerate(script.splitlines(), 1) if line.endswith("  # wrong")}, report
