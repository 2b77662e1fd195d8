"""What the commands that take any source share: the flags for columns, and messages that speak of flags."""

from __future__ import annotations

import argparse
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lookback.cli.progress import Bar
from lookback.errors import CorruptFileError
from lookback.files.dataset.dataset import Dataset
from lookback.files.dataset.options import Options
from lookback.packed.flat.arguments import LASTS, Arguments
from lookback.sources.convert import converted
from lookback.sources.source import opened
from lookback.text import printable

SOURCE_HELP = "a checkpoint, a dataset, a Minari dataset, a LeRobot folder, or a file or a folder of columns"
_AS_FLAGS = {
    r"names=\{'(\w+)': \['(.*?)', '(.*?)'\]\}": r"--name \1=\2,\3",
    r"names=\{'(\w+)': (?:None|'?(.*?)'?)\}": r"--name \1=\2",
    r"last='(\w+)'": r"--last \1",
    r"(split|shifted|video)=True": r"--\1",
    r"(split|shifted|video)=False": r"--no-\1",
    r"names=": "--name",
    r"\b(extras|last|split|shifted)=(?=[,\s]|$)": r"--\1",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags, either = (
        parser.add_argument_group("for other tools' files, as in lookback.read"),
        argparse.BooleanOptionalAction,
    )
    flags.add_argument(
        "--name", type=_pair, action="append", metavar="OURS=THEIRS", help="as in obs=state, obs=x,y or t="
    )
    flags.add_argument("--extras", type=_listed, metavar="A,B", help="the other columns to keep (default: all)")
    flags.add_argument(
        "--last", choices=LASTS, default="auto", help="what a last row is, if its successor is not stored"
    )
    flags.add_argument("--split", action=either, help="whether a flag ends an episode whose rows seem to go on")
    flags.add_argument("--shifted", action=either, help="whether a row has the action and reward that led to it")


def arguments_in(options: argparse.Namespace) -> Arguments:
    names = dict(options.name or ())
    if len(names) < len(options.name or ()):
        raise ValueError("--name: expected each of our names once; for several columns, write obs=x,y")
    return Arguments.checked(names, options.extras, options.last, options.split, options.shifted)


@contextmanager
def in_words_of_flags() -> Iterator[None]:
    """Within it, errors and warnings speak of flags where they would speak of a function's arguments."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            yield
        except CorruptFileError:
            raise
        except ValueError as error:
            raise ValueError(_with_flags(error)) from error
    for warning in caught:
        print(printable(_with_flags(warning.message)), file=sys.stderr)


@contextmanager
def as_dataset(name: str, given: Arguments, is_exact: bool) -> Iterator[Dataset]:
    """The episodes of any source, in a temporary dataset, since they need not fit in memory.

    Args:
        is_exact: Whether video that would have to be encoded again is decoded instead, whatever room that takes.
    """
    with tempfile.TemporaryDirectory() as folder:
        with in_words_of_flags(), opened(name, given) as source, Bar() as bar:
            options = Options(video=False if is_exact and source.encoded_again else None)
            dataset = converted(source._replace(encoded_again=()), folder, options, bar.show)
        with dataset:
            yield dataset


def _with_flags(message: object) -> str:
    text = str(message)
    for pattern, flag in _AS_FLAGS.items():
        text = re.sub(pattern, flag, text)
    return text


def _listed(text: str) -> list[str]:
    """Commas within brackets, as in obs[0,1], separate nothing."""
    return re.split(r",(?![^\[]*\])", text) if text else []


def _pair(text: str) -> tuple[str, Any]:
    ours, is_pair, theirs = text.partition("=")
    if not is_pair:
        raise argparse.ArgumentTypeError(f"expected our name and yours, as in obs=state, found {text!r}")
    return ours, _listed(theirs) if _listed(theirs)[1:] else theirs or None
