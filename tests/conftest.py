import os

import pytest
from hypothesis import HealthCheck, settings

from tests.profile import PROFILE

os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # Else Ray starts itself, with its defaults, on a first remote call.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ["SDL_NO_SIGNAL_HANDLERS"] = "1"  # Else a child that is forked after pygame has started ignores SIGTERM.
os.environ.setdefault("OMP_NUM_THREADS", "1")

collect_ignore = ["benchmarks", "interop/on_ray.py", "simulators.py", "sources/with_lerobot.py", "zoo_envs.py"]

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=15, derandomize=True, **_COMMON)
settings.register_profile("full", max_examples=80, derandomize=True, **_COMMON)
settings.register_profile("deep", max_examples=1500, **_COMMON)
settings.load_profile(PROFILE)
_MARKS_LEFT_OUT = {"quick": {"slow", "deep"}, "full": {"deep"}, "deep": set()}[PROFILE]


def pytest_collection_modifyitems(config, items):
    """Leave out the tests that take too long for the profile, unless a test was asked for by its name."""
    if any("::" in argument for argument in config.args):
        return
    left_out = {item for item in items if any(mark.name in _MARKS_LEFT_OUT for mark in item.iter_markers())}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail if a test is skipped, as for a missing peer")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips", False) and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\n--no-skips: some tests were skipped", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(params=[False, True], ids=["list", "finalized"])
def phase(request):
    """A function that brings a buffer or episode into the phase under test."""

    def enter(value):
        if request.param:
            value.finalize()
        return value

    enter.finalized = request.param
    return enter
