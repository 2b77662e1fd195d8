"""Opening one file of columns by the ending of its name, or a folder with such a file for each episode."""

from __future__ import annotations

import os
import posixpath
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np

from lookback.arguments import optional_module
from lookback.files.archive import MANIFEST
from lookback.files.paths import files_in
from lookback.packed.flat.columns import Table, columns_in, reading_file
from lookback.packed.flat.groups import Tables, natural_order, tables_in
from lookback.sources import parquet, shards, text
from lookback.text import printable

Names = Mapping[str, Any]
Opener = Callable[[str, Names], AbstractContextManager[Table]]

_ZARR_MARKS = (".zgroup", "zarr.json")


@contextmanager
def _npz(path: str, names: Names) -> Iterator[Table]:
    with reading_file(path):
        archive = np.load(path, allow_pickle=False)
    with archive:
        yield Table(columns_in(archive, path))


@contextmanager
def _hdf5(path: str, names: Names) -> Iterator[Table]:
    h5py = optional_module("h5py", extra="hdf5")
    with reading_file(path):
        file = h5py.File(path, "r")
    with file:
        yield Table(columns_in(file, path))


@contextmanager
def _zarr(path: str, names: Names) -> Iterator[Table]:
    zarr = optional_module("zarr", extra="zarr")
    with reading_file(path):
        if os.path.isdir(path):
            group = zarr.open_group(path, mode="r")
        else:
            group = zarr.open_group(zarr.storage.ZipStore(path, mode="r"), mode="r", path=_top_of_zarr(path))
    yield Table(columns_in(group, path))


def _top_of_zarr(path: str) -> str:
    """The folder of the top group in an archive. `zip -r` stores the folder itself, and zarr only what is in it."""
    with zipfile.ZipFile(path) as archive:
        places = map(posixpath.split, archive.namelist())
    return min((folder for folder, name in places if name in _ZARR_MARKS), key=len, default="")


_OPENERS: dict[str, Opener] = {
    ".npz": _npz,
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), _hdf5),
    **dict.fromkeys((".parquet", ".pq"), parquet.opened),
    **dict.fromkeys((".csv", ".tsv"), text.opened_csv),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), text.opened_json_lines),
    **dict.fromkeys((".zarr", ".zarr.zip"), _zarr),
}
ENDINGS = list(_OPENERS)


def opener_of(path: str) -> Opener | None:
    """The function that opens a file of columns; None for anything else, such as a checkpoint named `.npz`."""
    if os.path.isdir(path):
        return _zarr if any(os.path.exists(os.path.join(path, mark)) for mark in _ZARR_MARKS) else None
    opener = next((own for ending, own in _OPENERS.items() if path.lower().endswith(ending)), None)
    if opener is not None and opener is not _zarr and zipfile.is_zipfile(path):
        with reading_file(path), zipfile.ZipFile(path) as archive:
            return None if {MANIFEST, f"{MANIFEST}.npy"} & set(archive.namelist()) else opener
    return opener


@contextmanager
def tables_of_file(
    path: str, opener: Opener, names: Names, is_episode: bool = False
) -> Iterator[tuple[Tables, list[str]]]:
    """The tables of a file, and the names of what lies outside them."""
    with opener(path, names) as whole:
        if whole.names or whole.line_of is not None:
            yield lambda: iter([whole._replace(name=path, is_episode=is_episode)]), []
        else:
            yield tables_in(whole.columns, path, names, is_episode)


def tables_of_folder(folder: str, names: Names, unused: list[str]) -> Tables:
    """The tables of a folder's files, in natural order. What lies outside them is added to `unused` on the way."""
    paths = [os.path.join(folder, name) for name in sorted(files_in(folder), key=natural_order)]
    found = {path: opener for path in paths if (opener := opener_of(path)) is not None}
    # Beside the data there may be a file that describes it, as ManiSkill's `.json` does.
    found = {path: opener for path, opener in found.items() if not path.lower().endswith(".json")} or found
    if len(set(found.values())) != 1:
        what = "several kinds" if found else "none"
        raise ValueError(
            printable(f"expected {folder} to be a dataset, a LeRobot folder, or a folder of one kind of {ENDINGS}; ")
            + printable(f"found {what} among {[os.path.basename(path) for path in [*(found or paths)][:10]]}")
        )
    if parquet.opened in found.values() and shards.cut_episodes(list(found), names):
        return partial(shards.as_one_table, list(found), folder)

    def tables() -> Iterator[Table]:
        for path, opener in found.items():
            with tables_of_file(path, opener, names, is_episode=True) as (own, outside):
                unused.extend(name for name in outside if name not in unused)
                yield from own()

    return tables
