from unittest import mock

import numpy as np
import pytest

import lookback
from lookback.interop.ray import ShardedReplay
from tests import local_ray

ray = pytest.importorskip("ray")


def test_the_library_never_starts_ray():
    with pytest.raises(RuntimeError, match="never starts it"):
        ShardedReplay(10, shards=2)
    assert not ray.is_initialized()


def test_on_a_local_ray():
    result = local_ray.run(
        ["-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/interop/on_ray.py"], capture_output=True
    )
    assert result.returncode == 0, result.stdout[-6000:]


@pytest.mark.parametrize("has_landed", [False, True])
def test_a_failed_save_leaves_the_files_that_its_index_names(tmp_path, has_landed):
    def fail(path, value):
        if has_landed:
            lookback.save(path, value)
        raise KeyboardInterrupt

    replay = object.__new__(ShardedReplay)  # Its shards are stand-ins, so no Ray runs.
    vars(replay).update(_shards=[None], _capacity=10, _alpha=0.0, _generator=np.random.default_rng(0))
    replay._call = lambda method, arguments: [lookback.save(path, 0) for (path,) in arguments]
    replay.save(tmp_path)
    with mock.patch("lookback.interop.ray.save", fail), pytest.raises(KeyboardInterrupt):
        replay.save(tmp_path)
    assert [path.name for path in tmp_path.glob("shard-*")] == lookback.load(tmp_path / "index.npz")["files"]
