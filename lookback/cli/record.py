"""`lookback record`."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np

import lookback
from lookback.cli import storage
from lookback.cli.progress import Bar
from lookback.cli.stop_signals import Stopped, on_stop
from lookback.episodes.single import SingleAgentEpisode
from lookback.files.dataset.options import Options
from lookback.items.descriptions import brief
from lookback.items.layout import layout_of_space
from lookback.memory import check_memory
from lookback.text import counted, printable

_ROW = "{:>7}  {:>7}  {:>10}  {}"
_LEAST_BYTES_OF_ENV = 2000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env_id", metavar="ENV_ID", help="a Gymnasium id, such as CartPole-v1 or module:EnvId")
    parser.add_argument("--episodes", type=_at_least(1), default=10, metavar="N", help="how many to play (default: 10)")
    parser.add_argument("--seed", type=_at_least(0), metavar="S", help="seed the envs and the policy")
    parser.add_argument("--envs", type=_at_least(1), default=1, metavar="N", help="how many envs share the episodes")
    parser.add_argument("--out", metavar="FILE", help="save the episodes there, or add them to the dataset FOLDER/")
    storage.add_arguments(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    count = 0
    signals: list[int] = []

    def stop_between_steps(number: int, frame: Any) -> None:
        """A second Ctrl-C stops at once. Other signals may come twice unasked, from a scheduler and its shell."""
        if signals and number == signal.SIGINT:
            raise Stopped(number)
        signals.append(number)

    with (
        contextlib.closing(_make(options.env_id, options.envs)) as env,
        on_stop(stop_between_steps),
        _keeping(options.out, storage.options_in(options), env) as keep,
        Bar() as bar,
    ):
        print(_ROW.format("episode", "steps", "return", "ended"))
        for episode in _play(env, options.episodes, options.seed, lambda: bool(signals)):
            if episode is not None:
                keep(episode)
                bar.clear()
                print(_ROW.format(count, len(episode), _number(episode.get_return()), episode._status()))
                count += 1
            bar.show(count, options.episodes)
    return Stopped(signals[0]).status if signals else 0


@contextlib.contextmanager
def _keeping(out: str | None, kept_as: Options, env: Any) -> Iterator[Callable[[SingleAgentEpisode], None]]:
    """What takes each episode. A dataset gets it at once, and a file gets them all at the end."""
    is_folder = out is not None and (os.path.isdir(out) or out.endswith(("/", os.sep)))
    if kept_as != Options() and not is_folder:
        raise ValueError("--compress, --video, --camera and --crf are for a dataset; name one with --out FOLDER/")
    if out is None:
        yield lambda episode: None
    elif is_folder:
        if kept_as.video:  # An env with no such camera is refused before any folder is made.
            kept_as.cameras(layout_of_space(getattr(env, "single_observation_space", env.observation_space)))
        with lookback.Dataset(out, "a", compress=kept_as.compress, video=kept_as.video, crf=kept_as.crf) as dataset:
            yield dataset.add
            dataset.refresh()
            print(f"{printable(out)} now has {counted(len(dataset), 'episode')}", file=sys.stderr)
    else:
        _check_writable(out)
        kept: list[SingleAgentEpisode] = []
        try:
            yield kept.append
        finally:
            if kept:
                lookback.save(out, kept, skip_unknown=True)
                print(f"saved {counted(len(kept), 'episode')} to {printable(out)}", file=sys.stderr)


def _play(
    env: Any, episodes: int, seed: int | None, is_stopped: Callable[[], bool]
) -> Iterator[SingleAgentEpisode | None]:
    """Each episode as it ends, and None after every step."""
    is_vector = isinstance(env, gymnasium.vector.VectorEnv)
    # Each env plays a fixed share. Taking the first episodes to end would favour short ones.
    envs = env.num_envs if is_vector else 1
    left = [episodes // envs + (index < episodes % envs) for index in range(envs)]
    env.action_space.seed(seed)
    env.reset(seed=seed)
    while any(left):
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        is_last = is_stopped()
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
    check_memory(count * _LEAST_BYTES_OF_ENV, f"--envs {count}")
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
    if not path:
        raise ValueError("--out: expected a file or a folder, found an empty name")
    if not os.path.isdir(folder) or not os.access(folder, os.W_OK):
        raise ValueError(f"--out: the folder {folder} does not exist, or cannot be written to")


def _number(value: Any) -> str:
    return f"{value:.2f}" if isinstance(value, float) else brief(value)


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"expected a whole number of at least {least}, found {text!r}")
        return int(text)

    return parse
