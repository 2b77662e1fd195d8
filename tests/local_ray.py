"""Running Python in a process where Ray can be started without reaching beyond this machine.

A default start reports usage and probes cloud metadata addresses, even with reporting off. It does neither if it
finds a bootstrap file in the home folder, and it binds to loopback if told that this is no cluster.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parent.parent
_LOOPBACK_ONLY = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def run(arguments, timeout=400, **options):
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_ENABLE_AUTO_CONNECT": "0",
        }
        environment = (
            os.environ
            | settings
            | {"HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": str(ROOT), "LOOKBACK_LOCAL_RAY": "1"}
        )
        command = [*(_LOOPBACK_ONLY if _has_namespaces() else []), sys.executable, *arguments]
        return subprocess.run(command, env=environment, cwd=ROOT, timeout=timeout, text=True, **options)


def start():
    """Start Ray, in a process that `run` made."""
    if os.environ.get("LOOKBACK_LOCAL_RAY") != "1":
        raise RuntimeError("start Ray only in a process made by tests.local_ray.run")
    import ray

    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", num_cpus=2, object_store_memory=300_000_000)


@cache
def _has_namespaces():
    return (
        bool(shutil.which("unshare")) and not subprocess.run([*_LOOPBACK_ONLY, "true"], capture_output=True).returncode
    )
