"""Timing several ways to do one job, interleaved, and printing them as a row.

The tables go to stdout. A row that misses its target is also named on stderr.
"""

import gc
import sys
import threading
import time
from pathlib import Path

import numpy as np

ROUND_SECONDS = 0.03


def race(jobs, per=1, rounds=21):
    """Microseconds per call for each job, divided by `per`.

    The jobs take turns. A shared machine changes its speed between rounds, so each time is the median of its ratio to
    the first job's in the same round, scaled by that job's median.

    A job is a function, or a pair of a set-up function and a function of what that returns, for work that uses up its
    input. The garbage collector stays on, as it is for users.
    """
    seconds, calls = {name: [] for name in jobs}, dict.fromkeys(jobs, 1)
    gc.collect()
    gc.freeze()  # The peers' modules are not ours to scan.
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            seconds[name].append(_run(job, calls[name]) / calls[name])
            calls[name] = 1 if isinstance(job, tuple) else max(1, int(ROUND_SECONDS / seconds[name][-1]))
    gc.unfreeze()
    first = np.array(next(iter(seconds.values()))[1:])  # The first round only warms up.
    return {name: np.median(found[1:] / first) * np.median(first) * 1e6 / per for name, found in seconds.items()}


def _run(job, calls):
    if isinstance(job, tuple):
        prepared = job[0]()
        start = time.perf_counter()
        job[1](prepared)
    else:
        start = time.perf_counter()
        for _ in range(calls):
            job()
    return time.perf_counter() - start


class PrivateMemory:
    """Within it, a thread notes the `peak` of this process's private memory, in megabytes."""

    def __enter__(self):
        self.peak, self._done = 0.0, threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._done.set()

    def _watch(self):
        while not self._done.wait(0.002):
            kilobytes = int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])
            self.peak = max(self.peak, kilobytes / 1000)


def header(title):
    print(f"\n## {title}\n\n| work | fastest peer | peer, µs | ours, µs | ratio |\n|---|---|---|---|---|")


def row(work, times, target=None):
    """Print ours beside the fastest peer. The other peers, and the floor that bare NumPy sets, follow the work."""
    peers = sorted((value, name) for name, value in times.items() if name not in ("ours", "floor"))
    (peer_time, peer), ours = peers[0], times["ours"]
    others = [f"{name} {figure(value)}" for value, name in peers[1:]]
    others += [f"bare NumPy {figure(times['floor'])}"] if "floor" in times else []
    named = f"{work} ({', '.join(others)})" if others else work
    print(f"| {named} | {peer} | {figure(peer_time)} | {figure(ours)} | {peer_time / ours:.2f} |", flush=True)
    if target is not None and peer_time / ours < target:
        print(f"short of {target}: {work}: {peer_time / ours:.2f}", file=sys.stderr)


def limits_header(title):
    print(f"\n## {title}\n\n| measure | found |\n|---|---|")


def limit_row(measure, found, limit=None, unit=""):
    print(f"| {measure} | {figure(found)}{unit} |", flush=True)
    if limit is not None and found > limit:
        print(f"over {limit}{unit}: {measure}: {figure(found)}{unit}", file=sys.stderr)


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
