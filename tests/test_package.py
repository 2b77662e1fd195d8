"""Promises about the package as a whole."""

import ast
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import lookback

PACKAGE = Path(lookback.__file__).parent
ROOT = Path(__file__).parent.parent
LAYERS = [
    "text errors memory arguments commits processes signals states views",
    "items",
    "storage",
    "buffers",
    "episodes",
    "batches",
    "packed",
    "replay",
    "files",
    "forking",
    "recording",
    "facts",
    "plots",
    "interop",
    "sources",
    "cli moved __init__ __main__",
]
PUBLIC = {
    "lookback": "InfiniteLookbackBuffer SingleAgentEpisode MultiAgentEpisode Episodes Dataset Hindsight "
    "ReplayBuffer record Collector "
    "transitions sequences unroll tokens pad_ragged minibatches gae add_advantages "
    "save load verify read convert fork check_fork register_fork plot "
    "EnvRecorder VectorRecorder __version__",
    "lookback.errors": "EpisodeError ForkError CorruptFileError",
    "lookback.interop.torch": "to_torch",
    "lookback.interop.omnisafe": "VectorOffPolicyBuffer",
    "lookback.interop.rllib": "to_rllib from_rllib",
    "lookback.interop.minari": "to_minari from_minari",
    "lookback.interop.lerobot": "to_lerobot",
    "lookback.interop.ray": "ShardedReplay",
}
EXTRAS = ["torch", "ray", "minari", "matplotlib", "pettingzoo", "jax", "mujoco", "stable_baselines3", "lz4", "h5py"]


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=ROOT)


def modules():
    """The path within the package and the syntax tree of each."""
    return [(path.relative_to(PACKAGE), ast.parse(path.read_text())) for path in sorted(PACKAGE.rglob("*.py"))]


def test_imports_point_down_the_layers_and_nothing_validates_with_assert():
    layer = {name: number for number, names in enumerate(LAYERS) for name in names.split()}
    for path, tree in modules():
        own = layer[path.parts[0].removesuffix(".py")]
        for node in ast.walk(tree):
            assert not isinstance(node, ast.Assert), path
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                names = [
                    f"{getattr(node, 'module', '')}.{alias.name}.__init__".strip(".").split(".") for alias in node.names
                ]
                assert all(layer[name[1]] <= own for name in names if name[0] == "lookback"), (path, names)


@pytest.mark.parametrize("module", PUBLIC)
def test_the_public_names_are_these_and_each_has_a_docstring(module):
    found = importlib.import_module(module)
    assert sorted(found.__all__) == sorted(PUBLIC[module].split())
    for value in (getattr(found, name) for name in found.__all__ if name != "__version__"):
        assert value.__doc__
        for cls in (cls for cls in getattr(value, "__mro__", ()) if cls.__module__.startswith("lookback")):
            for name, member in vars(cls).items():
                if name[0] != "_" and (inspect.isfunction(member) or isinstance(member, (property, classmethod))):
                    assert getattr(value, name).__doc__, (value, name)


def test_importing_it_imports_no_extra():
    script = f"import sys, {', '.join(PUBLIC)}, lookback.cli; print([name for name in {EXTRAS} if name in sys.modules])"
    assert python("-c", script).stdout == "[]\n"


@pytest.mark.parametrize(
    ("call", "package"),
    [
        ("lookback.interop.torch.to_torch({})", "torch"),
        ("lookback.interop.omnisafe.VectorOffPolicyBuffer(None, None, 1, 1, 1)", "torch"),
        ("lookback.interop.rllib.to_rllib([])", "ray[rllib]"),
        ("lookback.interop.minari.from_minari('a-v0')", "minari[hdf5]"),
        ("lookback.interop.ray.ShardedReplay(2, shards=2)", "ray"),
        ("import lookback.interop.sb3", "stable-baselines3"),
        ("lookback.ReplayBuffer(9, compress=True)", "lz4"),
        ("lookback.plot([])", "matplotlib"),
        ("lookback.AECRecorder", "pettingzoo"),
    ],
)
def test_a_missing_extra_is_named(call, package):
    script = f"import sys; sys.modules.update(dict.fromkeys({EXTRAS})); import {', '.join(PUBLIC)}; {call}"
    assert python("-c", script).stderr.endswith(f"run: pip install '{package}'\n")


@pytest.mark.slow
def test_the_checks_hold_with_optimisations_on():
    files = ["tests/buffers/test_indexing.py", "tests/buffers/test_buffer.py", "tests/episodes/test_single.py"]
    result = python("-O", "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "refuse or bad or not_indices", *files)
    assert result.returncode == 0, result.stdout
