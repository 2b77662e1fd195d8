"""`lookback export`."""

from __future__ import annotations

import argparse
import os
from contextlib import nullcontext
from typing import Any

import numpy as np

from lookback.cli import reading
from lookback.files.checkpoints import is_dataset
from lookback.files.dataset.dataset import Dataset
from lookback.files.replacement import check_new_folder
from lookback.interop.lerobot import to_lerobot
from lookback.interop.minari import to_minari, widest_space
from lookback.sources.to_parquet import to_parquet
from lookback.text import counted, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=reading.SOURCE_HELP)
    parser.add_argument("out", metavar="OUT", help="a new Parquet file, a new folder for LeRobot, or a Minari id")
    parser.add_argument("--format", choices=["parquet", "minari", "lerobot"], help="it may be left out for OUT.parquet")
    flags = parser.add_argument_group("for LeRobot")
    flags.add_argument("--fps", type=int, metavar="N", help="the steps per second (default: the label fps)")
    flags.add_argument("--task", metavar="TEXT", help="what the episodes are to do (default: the label task)")
    reading.add_arguments(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    kind, given = _checked_format(options), reading.arguments_in(options)
    is_ready = is_dataset(options.source) and given.are_defaults
    opening = (
        nullcontext(Dataset(options.source)) if is_ready else reading.as_dataset(options.source, given, is_exact=True)
    )
    with opening as dataset, reading.in_words_of_flags():
        if kind == "parquet":
            to_parquet(dataset._current(), options.out)
        elif kind == "minari":
            to_minari(dataset, options.out, **_spaces_for_minari(dataset))
        else:
            to_lerobot(dataset, options.out, fps=options.fps, task=options.task)
        print(f"{printable(options.out)}: {counted(len(dataset), 'episode')}, {counted(dataset.num_steps, 'step')}")
    return 0


def _checked_format(options: argparse.Namespace) -> str:
    """It refuses what would fail, or would overwrite something, before the source is read."""
    kind: str | None = options.format or ("parquet" if options.out.lower().endswith(".parquet") else None)
    if kind is None:
        raise ValueError("--format: expected parquet, minari or lerobot, found none")
    if kind != "lerobot" and (options.fps is not None or options.task is not None):
        raise ValueError("--fps and --task are for --format lerobot")
    if kind == "lerobot":
        check_new_folder(options.out)
    if kind == "parquet" and os.path.lexists(options.out):
        raise ValueError(f"expected the name of a new file, found {options.out} there already")
    return kind


def _spaces_for_minari(dataset: Dataset) -> dict[str, Any]:
    """Most tools' files have no spaces, so those that are missing admit all that the dtypes and shapes do."""
    if count := np.count_nonzero(dataset.last_obs_unknown & ~dataset.terminated):
        raise ValueError(
            f"Minari needs true last observations, and those of {counted(int(count), 'episode')} are unknown; "
            "read the columns with --last drop, --last terminal or --last repeat"
        )
    first, columns = dataset[:1].trim(0, 1)[0], dataset._current().steps.columns
    keys = {"observation_space": "obs", "action_space": "action"}
    return {name: widest_space(columns[key].layout) for name, key in keys.items() if getattr(first, name) is None}
