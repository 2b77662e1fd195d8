"""`Source`: the episodes of whatever a user names, a block at a time."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from lookback.arguments import optional_module
from lookback.files.archive import MANIFEST
from lookback.files.checkpoints import load
from lookback.files.dataset.blocks import lists_in
from lookback.files.dataset.dataset import Dataset
from lookback.items.paths import dotted
from lookback.packed.collection import EpisodeCollection
from lookback.packed.episodes import Episodes
from lookback.packed.flat.names import meanings, names_in
from lookback.packed.flat.values import store_from
from lookback.sources.saved import EPISODES, HOLDERS, as_collection, minari_dataset, parts_of
from lookback.text import counted

_EPISODES_AT_ONCE = 1024
_DEFAULTS = {"names": None, "extras": None, "last": "auto"}


class Source(NamedTuple):
    """Episodes that have yet to be read.

    Attributes:
        count: How many there are, if that is known.
        blocks: Runs of them that one add should take.
        notes: What there is to tell of how they were found.
        cameras, crf: The leaves that are kept as video, and its quality.
    """

    count: int | None  # type: ignore[assignment]
    blocks: Iterator[Any]
    notes: tuple[str, ...] = ()
    cameras: tuple[str, ...] = ()
    crf: float | None = None


@contextmanager
def opened(source: Any, arguments: dict[str, Any]) -> Iterator[Source]:
    """The episodes of an object or a path. `arguments` are those of `from_columns`."""
    is_path = isinstance(source, (str, os.PathLike))
    columns = _columns(os.fspath(source)) if is_path else None
    if columns is not None:
        yield _of_columns(columns, arguments)
        return
    if any(value is not _DEFAULTS[name] and value != _DEFAULTS[name] for name, value in arguments.items()):
        name = os.fspath(source) if is_path else "this source"
        raise ValueError(f"names=, extras= and last= are for a file of columns, and {name} is none")
    if isinstance(source, HOLDERS):
        yield _in_blocks([as_collection(source)])
    elif not is_path:
        yield Source(None, lists_in(source))
    elif (minari := minari_dataset(os.fspath(source))) is not None:
        from lookback.interop.minari import episodes_in

        yield Source(len(minari), lists_in(episodes_in(minari)))
    else:
        yield _in_blocks(_collections_in(load(source), os.fspath(source)))


def _of_columns(columns: Any, arguments: dict[str, Any]) -> Source:
    episodes = Episodes.from_columns(columns, **arguments)
    known = meanings(names_in(columns), arguments["names"])
    notes = ["columns: " + ", ".join(f"{ours}={theirs}" for ours, theirs in known.items())]
    if dropped := store_from(columns[known["action"]], None, "action").size - episodes.num_steps:
        notes.append(f"{counted(dropped, 'row')} gave only a last observation, and no action or reward; see --last")
    return _in_blocks([episodes])._replace(notes=tuple(notes))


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
        Episodes([part for part in parts if isinstance(part, EPISODES)]),
        *(as_collection(part) for part in parts if isinstance(part, HOLDERS)),
    ]
    if not any(map(len, found)):
        raise ValueError(f"expected episodes in {name}, found none")
    return found


def _in_blocks(collections: list[EpisodeCollection]) -> Source:
    """The blocks copy nothing, so an add takes even one long episode a few megabytes at a time."""
    wholes = [collection._current() for collection in collections]
    blocks = (Episodes._holding(whole.selected(part)) for whole in wholes for part in whole.parts(_EPISODES_AT_ONCE))
    source = Source(sum(whole.labels.count for whole in wholes), blocks)
    for dataset in (own for own in collections if isinstance(own, Dataset)):
        fields = dataset._caught_up().fields
        if fields.settings.crf is not None:
            cameras = tuple(dotted("obs", path) for path in fields.cameras)
            source = source._replace(cameras=cameras, crf=fields.settings.crf)
    return source
