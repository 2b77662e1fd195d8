"""`Source`: the episodes of whatever a user names. `read` takes them all at once, and `convert` a block at a time."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from lookback.arguments import path_name
from lookback.errors import CorruptFileError
from lookback.files.checkpoints import is_dataset, load
from lookback.files.dataset.blocks import lists_in
from lookback.files.dataset.dataset import Dataset
from lookback.items.paths import dotted
from lookback.packed.collection import EpisodeCollection
from lookback.packed.contents import Contents, concatenated, contents_of
from lookback.packed.episodes import Episodes
from lookback.packed.flat.arguments import Arguments, Last, Names
from lookback.packed.flat.plan import Plan
from lookback.sources import containers
from lookback.sources.lerobot import LeRobotFolder, is_lerobot
from lookback.sources.saved import EPISODES, HOLDERS, as_collection, is_minari_folder, minari_dataset, parts_of
from lookback.text import printable

_EPISODES_AT_ONCE = 1024
_ARCHIVES = (".gz", ".tar", ".tgz", ".bz2", ".xz", ".zst")
_ARGUMENTS = "names=, extras=, last=, split= and shifted="
_PICKLES = (".pkl", ".pickle", ".pt", ".pth")


class Source(NamedTuple):
    """Episodes that have yet to be read.

    Attributes:
        count: How many there are, if that is known.
        blocks: Gives them a few megabytes at a time, ready to be added to a dataset.
        whole: Gives them all in memory, if there is a better way than to join the blocks.
        notes: What each column was taken for.
        cameras, crf: The leaves that are video, and its quality if that is known.
        encoded_again: The videos whose packets a dataset cannot keep.
    """

    count: int | None  # type: ignore[assignment]
    blocks: Callable[[], Iterator[Contents]]
    whole: Callable[[], Contents] | None = None
    notes: tuple[str, ...] = ()
    cameras: tuple[str, ...] = ()
    crf: float | None = None
    encoded_again: tuple[str, ...] = ()


def read(
    source: Any,
    *,
    names: Names | None = None,
    extras: Iterable[str] | None = None,
    last: Last = "auto",
    split: bool | None = None,
    shifted: bool | None = None,
) -> Episodes:
    """The episodes of a file or a folder, in memory. What is ambiguous is an error that names the argument to pass.

    Args:
        source: A checkpoint, a dataset or a Minari dataset; a LeRobot folder; HDF5 with a group per episode; a folder
            with a file per episode; or columns in `.npz`, HDF5, Parquet, CSV, JSON Lines or zarr. Nothing is unpickled.
        names: Your names for ours, as in `{"obs": "state"}`. None says that no column has that meaning. For "obs" and
            "action", a list of names is put side by side, and a dict of them nests.
        extras: The other columns to keep. By default, all that have a row per step or per observation.
        last: What an episode's last row is, if its successor is not stored. With "auto" it is a step, and the last
            observation is unknown. "unknown" is the same, even if all rewards lie on such steps. "terminal" also takes
            an end with no flag as terminated. "repeat" repeats the observation, and "drop" makes the row no step.
        split: Whether a flag ends an episode even though its rows seem to go on.
        shifted: Whether a row has the action and the reward that led to its observation, as Dreamer and DrQ store them.
    """
    with opened(source, Arguments.checked(names, extras, last, split, shifted)) as found:
        if found.whole is not None:
            return Episodes._holding(found.whole())
        parts = [own.in_memory() for own in found.blocks()]
        return Episodes._holding(concatenated(parts or [contents_of([])]).with_chunks_joined())


def has_columns(path: str) -> bool:
    """Whether a path is of another tool's file or folder, which is read by the rules for columns."""
    if os.path.isdir(path):
        return not (is_dataset(path) or is_minari_folder(path))
    return os.path.exists(path) and containers.opener_of(path) is not None


@contextmanager
def opened(source: Any, given: Arguments) -> Iterator[Source]:
    """The episodes of a path or of an object. Its files stay open within this."""
    path = path_name(source, "source") if isinstance(source, (str, os.PathLike)) else None
    if path is not None and has_columns(path):
        with _of_columns(path, given) as found:
            if not found.count:
                raise ValueError(printable(f"expected steps in {path}, found none"))
            yield found
    elif not given.are_defaults:
        raise ValueError(printable(f"{_ARGUMENTS} are for a file of columns, and {path or 'this source'} is none"))
    elif isinstance(source, HOLDERS):
        yield _of_collections([as_collection(source)])
    elif path is None:
        yield Source(None, lambda: map(contents_of, lists_in(source)))
    elif (minari := minari_dataset(path)) is not None:
        from lookback.interop.minari import episodes_in

        yield Source(len(minari), lambda: map(contents_of, lists_in(episodes_in(minari))))
    else:
        yield _of_collections(_collections_in(path))


@contextmanager
def _of_columns(path: str, given: Arguments) -> Iterator[Source]:
    seed = f"{os.path.realpath(path)} {os.stat(path).st_mtime_ns}"  # So `read` and `convert` give the same ids.

    def source_of(plan: Plan) -> Source:
        return Source(plan.count, plan.blocks, plan.contents, tuple(plan.notes))

    if is_lerobot(path):
        folder = LeRobotFolder(path)
        found = source_of(Plan(folder.tables, given, seed))
        yield found._replace(
            cameras=() if "obs" in given.names else folder.cameras, encoded_again=tuple(folder.encoded_again)
        )
    elif (opener := containers.opener_of(path)) is not None:
        with containers.tables_of_file(path, opener, given.names) as (tables, unused):
            yield source_of(Plan(tables, given, seed, unused))
    else:
        outside: list[str] = []
        yield source_of(Plan(containers.tables_of_folder(path, given.names, outside), given, seed, outside))


def loaded(path: str) -> Any:
    """What `load` gives. If the file is not ours, the error says what else a source may be."""
    try:
        return load(path)
    except CorruptFileError as error:
        if path.lower().endswith(_ARCHIVES):
            raise ValueError(printable(f"expected a file of data, found the archive {path}; unpack it first")) from None
        if path.lower().endswith(_PICKLES):
            raise ValueError(
                printable(f"{path} is pickled, and pickles are never loaded; save its arrays as .npz")
            ) from None
        if os.path.isdir(path) or zipfile.is_zipfile(path):
            raise
        raise CorruptFileError(f"{error}. Files of columns are known by their endings: {containers.ENDINGS}") from error


def _collections_in(path: str) -> list[EpisodeCollection]:
    value = loaded(path)
    parts = [part for _, part in parts_of(value)]
    found = [
        Episodes([part for part in parts if isinstance(part, EPISODES)]),
        *(as_collection(part) for part in parts if isinstance(part, HOLDERS)),
    ]
    if not any(map(len, found)) and not isinstance(value, Dataset):
        raise ValueError(printable(f"expected episodes in {path}, found none"))
    return found


def _of_collections(collections: list[EpisodeCollection]) -> Source:
    """The source of packed episodes. Its blocks copy nothing, so even one long episode is added a part at a time."""
    wholes = [collection._current() for collection in collections]

    def blocks() -> Iterator[Contents]:
        return (whole.selected(part).detached() for whole in wholes for part in whole.parts(_EPISODES_AT_ONCE))

    def copy() -> Contents:
        return concatenated([whole.in_memory() for whole in wholes]).with_chunks_joined()

    source = Source(sum(whole.metadata.count for whole in wholes), blocks, copy)
    for dataset in (own for own in collections if isinstance(own, Dataset)):
        fields = dataset._caught_up().fields
        if fields.settings.crf is not None:
            cameras = tuple(dotted("obs", path) for path in fields.cameras)
            source = source._replace(cameras=cameras, crf=fields.settings.crf)
    return source
