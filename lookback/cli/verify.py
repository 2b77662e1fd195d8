"""`lookback verify`: check that a saved file or a dataset is whole."""

from __future__ import annotations

import argparse
import os

import lookback
from lookback.cli.progress import Bar
from lookback.files.checkpoints import is_dataset
from lookback.files.dataset.verify import verify_dataset
from lookback.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a saved file, or the folder of a dataset")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    if is_dataset(options.file):
        with Bar() as bar:
            verify_dataset(os.path.abspath(options.file), bar.show)
    else:
        lookback.verify(options.file)
    print(f"{printable(options.file)}: ok")
    return 0
