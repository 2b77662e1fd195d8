"""`lookback convert`."""

from __future__ import annotations

import argparse
import os
import re
import sys
import warnings

from lookback.cli import storage
from lookback.cli.progress import Bar
from lookback.sources.convert import checked_folder, converted
from lookback.sources.source import opened
from lookback.text import counted, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a checkpoint, a dataset, a Minari dataset, or columns in .npz, .h5 or .parquet",
    )
    parser.add_argument("folder", metavar="FOLDER", help="where to make the dataset; it must be new or empty")
    storage.add_arguments(parser)
    columns = parser.add_argument_group("for a file of columns, as in Episodes.from_columns")
    columns.add_argument("--name", type=_pair, action="append", metavar="OURS=THEIRS", help="as in obs=state, or t=")
    columns.add_argument("--extras", type=_listed, metavar="A,B", help="the other columns to keep (default: all)")
    columns.add_argument(
        "--last", choices=["auto", "repeat", "drop"], default="auto", help="what a last row is, with no next_obs"
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    folder, kept_as = checked_folder(options.folder), storage.options_in(options)
    if len(dict(options.name or ())) < len(options.name or ()):
        raise ValueError("--name: expected each of our names once; one column holds all of an observation")
    arguments = {"names": options.name and dict(options.name), "extras": options.extras, "last": options.last}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with opened(options.source, arguments) as source, Bar() as bar:
                dataset = converted(source, folder, kept_as, bar.show)
        except ValueError as error:
            raise ValueError(_with_flags(error)) from error
    notes = [*(_with_flags(warning.message) for warning in caught), *source.notes]
    if options.compress and not any(name.endswith(".lz4.npy") for name in os.listdir(folder)):
        notes.append("nothing was compressed: no leaf of the observations has 1 kB or more")
    for note in notes:
        print(printable(note), file=sys.stderr)
    print(f"{printable(options.folder)}: {counted(len(dataset), 'episode')}, {counted(dataset.num_steps, 'step')}")
    return 0


def _with_flags(message: object) -> str:
    """A message that speaks of flags where it spoke of a function's arguments."""
    text = re.sub(r"names=\{'(\w+)': (?:None|'?(.*?)'?)\}", r"--name \1=\2", str(message))
    text = text.replace("names=, extras= and last=", "--name, --extras and --last").replace("video=True", "--video")
    return re.sub(r"last='(\w+)'", r"--last \1", text)


def _listed(text: str) -> list[str]:
    return text.split(",") if text else []


def _pair(text: str) -> tuple[str, str | None]:
    ours, is_pair, theirs = text.partition("=")
    if not is_pair:
        raise argparse.ArgumentTypeError(f"expected our name and yours, as in obs=state, found {text!r}")
    return ours, theirs or None
