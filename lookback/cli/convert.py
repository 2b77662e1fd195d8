"""`lookback convert`."""

from __future__ import annotations

import argparse
import os
import sys

from lookback.cli import reading, storage
from lookback.cli.progress import Bar
from lookback.files.replacement import check_new_folder
from lookback.sources.convert import converted
from lookback.sources.source import opened
from lookback.text import counted, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=reading.SOURCE_HELP)
    parser.add_argument("folder", metavar="FOLDER", help="where to make the dataset; it must be new or empty")
    storage.add_arguments(parser)
    reading.add_arguments(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    check_new_folder(options.folder)
    kept_as = storage.options_in(options)
    with reading.in_words_of_flags(), opened(options.source, reading.arguments_in(options)) as source, Bar() as bar:
        for note in source.notes:
            print(printable(note), file=sys.stderr)
        dataset = converted(source, options.folder, kept_as, bar.show)
    if options.compress and not any(name.endswith(".lz4.npy") for name in os.listdir(options.folder)):
        print("nothing was compressed: no leaf of the observations has 1 kB or more", file=sys.stderr)
    print(f"{printable(options.folder)}: {counted(len(dataset), 'episode')}, {counted(dataset.num_steps, 'step')}")
    return 0
