"""`Dataset`: the reads of `Episodes`, on a folder that only grows."""

from __future__ import annotations

import os
from functools import partial
from typing import Any, Literal, NoReturn

import numpy as np

from lookback.arguments import flag, path_name, shown, warn
from lookback.commits import Write, nothing
from lookback.episodes.selection import AnyEpisodes
from lookback.files.dataset.addition import Addition
from lookback.files.dataset.folders import check_exists, make_writable
from lookback.files.dataset.index import Identity
from lookback.files.dataset.snapshots import Snapshot, snapshot_of
from lookback.items.values import Array
from lookback.packed.collection import EpisodeCollection
from lookback.packed.contents import Contents, contents_of
from lookback.packed.trims import Bounds
from lookback.processes import fork_safe_lock, locked
from lookback.storage.compressed import lz4_block
from lookback.text import printable

_SNAPSHOTS = fork_safe_lock()  # Held only for the moment in which a dataset takes another snapshot in place of its own.


class Dataset(EpisodeCollection):
    """Episodes in a folder, which may be larger than memory. It reads as `Episodes` does.

    What `add` has returned from is kept, whatever comes next. Any number of threads and processes on one machine may
    add and read at once. A pickle reopens the same episodes, read-only.

    Args:
        mode: "r" reads. "a" also appends, and creates the dataset if need be.
        compress: Whether a new dataset keeps observation leaves of 1 kB or more compressed, losslessly.
    """

    __slots__ = (
        *("_added", "_bounds", "_chosen", "_compress", "_contents"),
        *("_folder", "_is_selection", "_mode", "_snapshot"),
    )

    _snapshot: Snapshot | None  # None once it is closed.

    def __init__(
        self, folder: str | os.PathLike[str], mode: Literal["r", "a"] = "r", *, compress: bool = False
    ) -> None:
        if not isinstance(mode, str) or mode not in ("r", "a"):
            raise ValueError(f"mode: expected 'r' to read or 'a' to append, found {shown(mode)}")
        folder, compress = os.path.abspath(path_name(folder, "folder")), flag(compress, "compress")
        if mode == "r":
            check_exists(folder)
        else:
            if compress:
                lz4_block()
            make_writable(folder, compress)
        snapshot = snapshot_of(folder)
        if compress and snapshot.episodes and not snapshot.compress:
            warn(f"{folder} was begun without compress=True, and stays so; lookback convert --compress makes a copy")
        self._open(folder, snapshot, None, False)
        self._mode = mode
        self._compress = compress

    def add(self, episodes: AnyEpisodes) -> None:
        """Store one episode or many, all or none. Once it returns, they are on the disk.

        The first ones fix the fields, shapes and dtypes. Rewards are float64, and other floats are at least as precise
        as their space.
        """
        self._add(episodes)

    def refresh(self) -> None:
        """See the episodes that others have added since. A selection stays as it is."""
        self._current()
        if not self._is_selection:
            self._catch_up(up_to_date=True)

    def close(self) -> None:
        """Let go of the files. No data depends on it."""
        locked(_SNAPSHOTS, self._let_go)

    def __enter__(self) -> Dataset:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __setitem__(self, key: Any, column: Any) -> NoReturn:
        raise TypeError("the steps of a dataset never change; bring them into memory with Episodes(dataset)")

    def __repr__(self) -> str:
        return printable(f"Dataset({self._folder!r}, closed)") if self._snapshot is None else super().__repr__()

    def __reduce__(self) -> tuple[Any, ...]:
        known = self._caught_up().identity
        name, count, checksum = (None, 0, None) if known is None else (known.name, known.episodes, known.checksum)
        chosen = self._chosen, self._is_selection
        return reopened, (type(self), self._folder, name, count, *chosen, checksum, self._bounds)

    def _open(
        self, folder: str, snapshot: Snapshot, chosen: Array | None, is_selection: bool, bounds: Array | None = None
    ) -> Dataset:
        """Become a reader of the episodes with the `chosen` numbers, or of all.

        Args:
            bounds: If the chosen ones are trimmed, a row for each: the start and the stop of the steps that it keeps.
        """
        self._folder = folder
        self._mode = "r"
        self._compress = False
        self._snapshot = snapshot
        self._added: Identity | None = None  # As of its own last add, whose episodes are read when they are needed.
        self._chosen = chosen
        self._bounds = bounds
        self._contents: Contents | None = None
        if chosen is not None:
            whole = snapshot.contents
            self._contents = whole.selected(chosen) if bounds is None else whole.trimmed(chosen, *bounds.T)
        self._is_selection = is_selection
        return self

    def _opened(self) -> Snapshot:
        snapshot = self._snapshot
        if snapshot is None:
            raise ValueError(printable(f"the dataset {self._folder} is closed"))
        return snapshot

    def _let_go(self) -> None:
        self._snapshot = self._contents = None

    def _check_writable(self) -> None:
        self._opened()
        if self._mode != "a":
            raise ValueError(
                printable(f"expected a dataset that was opened with mode='a', found a reader of {self._folder}; ")
                + "selections and copies are readers too"
            )

    def _add(self, episodes: Any, afterwards: Write = nothing, skip_unknown: bool = False) -> None:
        """`add`, with a write that is made if, and only if, the episodes are in."""
        self._check_writable()
        contents = episodes._current() if isinstance(episodes, EpisodeCollection) else contents_of(episodes)
        if not contents.labels.count:
            return afterwards()

        def write(identity: Identity) -> None:
            self._added = identity
            afterwards()

        addition = Addition(self._folder, self._known(), contents, skip_unknown)
        addition.run(self._compress, lambda identity: partial(write, identity))

    def _known(self) -> Identity | None:
        """The dataset's newest known identity: that of the snapshot, or of this object's last add if that is later."""
        snapshot, added = self._opened(), self._added
        return added if added is not None and added.episodes > snapshot.episodes else snapshot.identity

    def _caught_up(self) -> Snapshot:
        """The snapshot, brought up to date with the episodes that this object has added."""
        if self._added is not None and self._opened().episodes < self._added.episodes:
            self._catch_up(up_to_date=False)
        return self._opened()

    def _catch_up(self, up_to_date: bool) -> None:
        earlier = self._opened()
        locked(_SNAPSHOTS, self._take, snapshot_of(self._folder, self._known(), earlier, up_to_date))

    def _take(self, snapshot: Snapshot) -> None:
        """Switch to a snapshot, unless another thread has taken a later one or closed the dataset."""
        if self._opened().episodes <= snapshot.episodes:
            self._snapshot = snapshot

    def _current(self) -> Contents:
        selected = self._contents
        return self._caught_up().contents if selected is None else selected

    def _selection(self, indices: Array) -> Dataset:
        return self._reader(self._numbers_at(indices), None if self._bounds is None else self._bounds[indices])

    def _selection_of_all(self) -> Dataset:
        return self._reader(self._chosen, self._bounds)

    def _trimmed(self, bounds: Bounds) -> Dataset:
        own = np.stack([bounds.starts, bounds.stops], 1)
        if self._bounds is not None:
            own += self._bounds[bounds.indices, :1]
        return self._reader(self._numbers_at(bounds.indices), own)

    def _set_label(self, name: Any, column: Any) -> NoReturn:
        raise TypeError("the labels of a dataset never change; bring its episodes into memory with Episodes(dataset)")

    def _numbers_at(self, indices: Array) -> Array:
        """The numbers in the folder of the episodes that this object has at these indices."""
        return indices if self._chosen is None else self._chosen[indices]

    def _reader(self, chosen: Array | None, bounds: Array | None) -> Dataset:
        return object.__new__(type(self))._open(self._folder, self._caught_up(), chosen, True, bounds)

    def _named_in_repr(self) -> list[str]:
        return [repr(self._folder)]


def reopened(
    cls: type[Dataset],
    folder: str,
    name: str | None,
    count: int,
    chosen: Array | None,
    is_selection: bool,
    checksum: int | None = None,
    bounds: Array | None = None,
) -> Dataset:
    """Open the dataset that a pickle stands for. Pickles name this function, so it stays where it is."""
    check_exists(folder)
    if name is None:  # The dataset had yet to be created.
        snapshot = Snapshot(None, False, contents_of([]))
    else:
        snapshot = snapshot_of(folder, Identity(name=name, episodes=count, checksum=checksum), up_to_date=False)
    return object.__new__(cls)._open(folder, snapshot, chosen, is_selection, bounds)
