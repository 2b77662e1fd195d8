"""`lookback convert`."""

from __future__ import annotations

import argparse
import os
import re
import shutil
import sys
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

import lookback
from lookback.arguments import optional_module
from lookback.cli.progress import Bar
from lookback.cli.sources import EPISODES, HOLDERS, as_collection, minari_dataset, parts_of
from lookback.commits import commit
from lookback.files.archive import MANIFEST
from lookback.files.dataset.connections import INDEX
from lookback.files.dataset.index import files_in
from lookback.files.replacement import sync_folder, temporary_beside
from lookback.packed.collection import EpisodeCollection
from lookback.packed.episodes import Episodes
from lookback.packed.flat.names import meanings, names_in
from lookback.packed.flat.values import store_from
from lookback.text import counted, printable

_BYTES_AT_ONCE = 1 << 23
_EPISODES_AT_ONCE = 1024

Parts = tuple[int, Iterator[Any]]  # The number of all episodes, and runs of them that one add should take.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a checkpoint, a dataset, a Minari dataset, or columns in .npz, .h5 or .parquet",
    )
    parser.add_argument("folder", metavar="FOLDER", help="where to make the dataset; it must be new or empty")
    parser.add_argument("--compress", action="store_true", help="keep large observations compressed")
    columns = parser.add_argument_group("for a file of columns, as in Episodes.from_columns")
    columns.add_argument("--name", type=_pair, action="append", metavar="OURS=THEIRS", help="as in obs=state, or t=")
    columns.add_argument("--extras", type=_listed, metavar="A,B", help="the other columns to keep (default: all)")
    columns.add_argument("--last", choices=["auto", "repeat", "drop"], help="what a last row is, with no next_obs")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    """The dataset is made in a hidden folder and then put in its place, so that half of one never passes for all."""
    folder = os.path.realpath(options.folder)
    exists = os.path.exists(folder)
    if exists and files_in(folder):
        raise ValueError(f"expected a new or empty folder, found files in {options.folder}")
    total, parts = _source(options)
    temporary = temporary_beside(os.path.join(folder, "dataset") if exists else folder)
    try:
        with lookback.Dataset(temporary, "a", compress=options.compress) as dataset, Bar() as bar:
            done = 0
            for part in parts:
                bar.show(done, total)
                dataset.add(part)
                done += len(part)
            sizes = f"{counted(len(dataset), 'episode')}, {counted(dataset.num_steps, 'step')}"
        if options.compress and not any(name.endswith(".lz4.npy") for name in os.listdir(temporary)):
            print("nothing was compressed: no leaf of the observations has 1 kB or more", file=sys.stderr)
        if exists:
            _move_files(temporary, folder)
        else:
            os.replace(temporary, folder)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
    sync_folder(folder if exists else os.path.dirname(folder))
    print(f"{printable(options.folder)}: {sizes}")
    return 0


def _move_files(source: str, folder: str) -> None:
    """Fill a folder that stays what it is, as someone may be in it. It holds no dataset until the index has come."""

    def move() -> None:
        for name in sorted(os.listdir(source), key=lambda name: name == INDEX):
            os.replace(os.path.join(source, name), os.path.join(folder, name))

    commit(move)


def _source(options: argparse.Namespace) -> Parts:
    if len(dict(options.name or ())) < len(options.name or ()):
        raise ValueError("--name: expected each of our names once; one column holds all of an observation")
    given = {"names": options.name and dict(options.name), "extras": options.extras, "last": options.last}
    given = {name: value for name, value in given.items() if value is not None}
    columns = _columns(options.source)
    if columns is not None:
        return _in_parts([_from_columns(columns, given)])
    if given:
        raise ValueError(f"--name, --extras and --last are for a file of columns, and {options.source} is none")
    dataset = minari_dataset(options.source)
    if dataset is not None:
        return len(dataset), _of_minari(dataset)
    return _in_parts(_collections_in(lookback.load(options.source), options.source))


def _from_columns(columns: Any, given: dict[str, Any]) -> lookback.Episodes:
    """It says what it took the columns for, and speaks of flags where the function speaks of arguments."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            episodes = lookback.Episodes.from_columns(columns, **given)
        except ValueError as error:
            raise ValueError(_with_flags(error)) from error
        notes = [_with_flags(warning.message) for warning in caught]
        known = meanings(names_in(columns), given.get("names"))
    notes.append("columns: " + ", ".join(f"{ours}={theirs}" for ours, theirs in known.items()))
    if dropped := store_from(columns[known["action"]], None, "action").size - episodes.num_steps:
        notes.append(f"{counted(dropped, 'row')} gave only a last observation, and no action or reward; see --last")
    print(*map(printable, notes), sep="\n", file=sys.stderr)
    return episodes


def _with_flags(message: object) -> str:
    with_names = re.sub(r"names=\{'(\w+)': (?:None|'?(.*?)'?)\}", r"--name \1=\2", str(message))
    return re.sub(r"last='(\w+)'", r"--last \1", with_names)


def _columns(path: str) -> Any:
    """The columns in a file; None if its name is not that of such a file, or if it is a checkpoint."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix in (".h5", ".hdf5"):
        return optional_module("h5py").File(path, "r")
    if suffix == ".parquet":
        return optional_module("pyarrow.parquet", "pyarrow").read_table(path)
    if suffix != ".npz" or not zipfile.is_zipfile(path):
        return None
    columns = np.load(path)
    if MANIFEST not in columns:
        return columns
    columns.close()
    return None


def _collections_in(value: Any, name: str) -> list[EpisodeCollection]:
    parts = [part for _, part in parts_of(value)]
    found = [
        lookback.Episodes([part for part in parts if isinstance(part, EPISODES)]),
        *(as_collection(part) for part in parts if isinstance(part, HOLDERS)),
    ]
    if not any(map(len, found)):
        raise ValueError(f"expected episodes in {name}, found none")
    return found


def _in_parts(collections: list[EpisodeCollection]) -> Parts:
    """The parts copy nothing, so an add takes even one long episode a block at a time."""
    wholes = (collection._current() for collection in collections)
    parts = (
        Episodes._holding(whole.selected(indices)) for whole in wholes for indices in whole.parts(_EPISODES_AT_ONCE)
    )
    return sum(map(len, collections)), parts


def _of_minari(dataset: Any) -> Iterator[Any]:
    from lookback.interop.minari import episodes_in

    part, size = [], 0
    for episode in episodes_in(dataset):
        part.append(episode)
        size += getattr(episode.observations._store, "nbytes", 0)
        if size >= _BYTES_AT_ONCE or len(part) == _EPISODES_AT_ONCE:
            yield part
            part, size = [], 0
    yield part


def _listed(text: str) -> list[str]:
    return text.split(",") if text else []


def _pair(text: str) -> tuple[str, str | None]:
    ours, is_pair, theirs = text.partition("=")
    if not is_pair:
        raise argparse.ArgumentTypeError(f"expected our name and yours, as in obs=state, found {text!r}")
    return ours, theirs or None
