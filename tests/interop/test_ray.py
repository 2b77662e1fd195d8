import pytest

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
