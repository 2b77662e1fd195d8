"""`lookback record`."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np

import lookback
from lookback.display.tables import cell
from lookback.episodes.lifecycle import status_of
from lookback.episodes.single import SingleAgentEpisode
from lookback.text import counted, printable

_ROW = "{:>7}  {:>7}  {:>10}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env_id", metavar="ENV_ID", help="a Gymnasium id, such as CartPole-v1 or module:EnvId")
    parser.add_argument("--episodes", type=_at_least(1), default=10, metavar="N", help="how many to play (default: 10)")
    parser.add_argument("--seed", type=_at_least(0), metavar="S", help="seed the envs and the policy")
    parser.add_argument("--envs", type=_at_least(1), default=1, metavar="N", help="how many envs share the episodes")
    parser.add_argument("--out", metavar="FILE", help="save the episodes there; on Ctrl-C, those played so far")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    if options.out is not None:
        _check_writable(options.out)
    kept: list[SingleAgentEpisode] = []
    count = 0
    bar = _Bar(options.episodes)
    with contextlib.closing(_make(options.env_id, options.envs)) as env, _catching_interrupt() as interrupted:
        print(_ROW.format("episode", "steps", "return", "ended"))
        try:
            for episode in _play(env, options.episodes, options.seed, interrupted):
                if episode is not None:
                    bar.clear()
                    print(_ROW.format(count, len(episode), _number(episode.get_return()), status_of(episode)))
                    if options.out is not None:
                        kept.append(episode)
                    count += 1
                bar.show(count)
        finally:
            bar.clear()
            if options.out is not None and kept:
                lookback.save(options.out, kept, skip_unknown=True)
                print(f"saved {counted(len(kept), 'episode')} to {printable(options.out)}", file=sys.stderr)
    return 130 if interrupted.is_set() else 0


def _play(
    env: Any, episodes: int, seed: int | None, interrupted: threading.Event
) -> Iterator[SingleAgentEpisode | None]:
    """Each episode as it ends, and None after every step."""
    is_vector = isinstance(env, gymnasium.vector.VectorEnv)
    # Each env plays a fixed share. Taking the first episodes to end would favour short ones.
    envs = env.num_envs if is_vector else 1
    left = np.bincount(np.arange(episodes) % envs, minlength=envs)
    env.action_space.seed(seed)
    env.reset(seed=seed)
    while left.any():
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        is_last = interrupted.is_set()
        if is_last or np.any(terminated) or np.any(truncated):
            for episode in env.drain(running=is_last):
                if left[episode.custom_data["env_index"]]:
                    left[episode.custom_data["env_index"]] -= 1
                    yield episode
            if is_last:
                return
            if not is_vector:
                env.reset()
        yield None


def _make(env_id: str, count: int) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # The error that follows says the same.
            if count == 1:
                return lookback.record(gymnasium.make(env_id))
            return lookback.record(gymnasium.vector.SyncVectorEnv([lambda: gymnasium.make(env_id)] * count))
    except Exception as error:
        hint = f" If a package registers it, name that: ale_py:{env_id}" if env_id.startswith("ALE/") else ""
        raise ValueError(f"cannot make {env_id!r}: {error}{hint}") from error


def _check_writable(path: str) -> None:
    """Before the run, so that none is played in vain."""
    folder = os.path.dirname(os.path.realpath(path))
    if os.path.isdir(path) or not path:
        raise ValueError(f"--out: expected a file, found the folder {path!r}")
    if not os.path.isdir(folder) or not os.access(folder, os.W_OK):
        raise ValueError(f"--out: the folder {folder} does not exist, or cannot be written to")


@contextlib.contextmanager
def _catching_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C sets an event, so that the run stops between steps. A second one interrupts as usual."""
    event = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield event
        return

    def on_interrupt(*_: Any) -> None:
        event.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    previous = signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, previous)


class _Bar:
    """A progress bar on the last line of a terminal, and nothing anywhere else."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._is_on = sys.stderr.isatty()
        self._due = 0.0
        self._is_drawn = False

    def show(self, done: int) -> None:
        if self._is_on and (not self._is_drawn or time.monotonic() >= self._due):
            self._due = time.monotonic() + 0.1
            self._is_drawn = True
            bar = "#" * (30 * done // self._total)
            print(f"\r[{bar:<30}] {done}/{self._total} episodes", end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._is_drawn:
            self._is_drawn = False
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _number(value: Any) -> str:
    return f"{value:.2f}" if isinstance(value, float) else cell(value)


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"expected a whole number of at least {least}, found {text!r}")
        return int(text)

    return parse
