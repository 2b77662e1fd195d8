"""`Dataset`: the reads of `Episodes` on a folder, and the ways to add to it and to curate it."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

import numpy as np

from lookback.arguments import is_integer, path_name, shown, warn
from lookback.commits import Write, nothing
from lookback.episodes.selection import AnyEpisodes
from lookback.files.dataset.addition import Addition
from lookback.files.dataset.blocks import add_from_iterator, lists_in
from lookback.files.dataset.change import Change, change_dataset
from lookback.files.dataset.edits import Edit, has_changed_since, stale_error, take_back
from lookback.files.dataset.folders import check_exists, make_writable
from lookback.files.dataset.index import Identity
from lookback.files.dataset.options import Options
from lookback.files.dataset.snapshots import Snapshot, newest_snapshot, snapshot_after, snapshot_at, snapshot_of_removed
from lookback.files.kinds import warn_of_skipped
from lookback.items.paths import dotted
from lookback.items.values import Array
from lookback.packed.collection import EpisodeCollection, check_is_no_label, indices_in
from lookback.packed.contents import Contents, contents_of
from lookback.packed.steps import PackedSteps
from lookback.packed.trims import Bounds
from lookback.processes import fork_safe_lock, locked
from lookback.storage.store import Store
from lookback.text import printable

_SNAPSHOTS = fork_safe_lock()  # Held only for the moment in which a dataset takes another snapshot in place of its own.


class Dataset(EpisodeCollection):
    """Episodes in a folder, which may be larger than memory. It reads as `Episodes` does.

    What an add or an edit has returned from is kept, whatever comes next. Any number of threads and processes on one
    machine may write and read at once. A pickle reopens the same episodes, read-only.

    Args:
        mode: "r" reads. "a" also adds and edits, and creates the dataset if need be.
        compress: Whether a new dataset keeps observation leaves of 1 kB or more compressed, losslessly.
        video: The observation leaves that a new dataset keeps as video, which is lossy, such as `["obs.front"]`. True
            means each of uint8 with shape (H, W, 3) and both sides of 64 or more. By default, those that come as video.
        crf: The quality of that video, from 0 for the best to 51. By default it is the dataset's own, or 21.
    """

    __slots__ = (
        *("_bounds", "_chosen", "_contents", "_folder", "_is_removed", "_is_selection", "_is_stale"),
        *("_mode", "_options", "_recorders", "_snapshot", "_written"),
    )

    _snapshot: Snapshot | None  # None once it is closed.
    _is_selection: bool

    def __init__(
        self,
        folder: str | os.PathLike[str],
        mode: Literal["r", "a"] = "r",
        *,
        compress: bool = False,
        video: bool | Iterable[str] | None = None,
        crf: float | None = None,
    ) -> None:
        if not isinstance(mode, str) or mode not in ("r", "a"):
            raise ValueError(f"mode: expected 'r' to read or 'a' to append, found {shown(mode)}")
        folder, options = os.path.abspath(path_name(folder, "folder")), Options.checked(compress, video, crf)
        if options.crf is not None and not options.video and not os.path.exists(folder):
            raise _crf_without_video()
        if mode == "r":
            check_exists(folder)
        else:
            options.check_installed()
            make_writable(folder, options.compress)
        self._open(folder, newest_snapshot(folder), None, False)
        self._mode, self._options = mode, options
        self._check_options()

    def add(self, episodes: AnyEpisodes) -> None:
        """Store one episode or any iterable of them, all or none. Once it returns, they are on the disk.

        A chunk is joined to the running episode that it continues. The first episodes fix the fields and their shapes.
        Actions and extras widen when a value needs it, and observations do not. What `removed` gives is taken back.
        """
        self._check_writable()
        skipped: list[str] = []
        add = partial(self._add_blocks, skipped=skipped)
        if isinstance(episodes, Dataset) and (removed := episodes._removed_entries_of(self)) is not None:
            self._change(lambda change: take_back(change, removed))
        elif isinstance(episodes, EpisodeCollection):
            add([episodes._current().detached()])
        elif isinstance(episodes, (list, tuple)):
            add(map(contents_of, lists_in(episodes)))
        else:
            add_from_iterator(lists_in(episodes), add, self._folder, self._opened().fields, self._options, skipped)
        warn_of_skipped(skipped)

    def remove(self, index: int | np.integer[Any] | slice | Sequence[int] | Sequence[bool] | Array) -> None:
        """Remove the episodes that `dataset[index]` gives. Their steps stay on the disk, and `removed` has them."""
        self._check_writable()
        seen = self._caught_up()
        is_array = getattr(index, "ndim", 0) > 0
        if not (is_integer(index) or isinstance(index, (slice, list, tuple, range)) or is_array):
            raise TypeError(f"expected an index, a slice, a list of indices or a mask; found {shown(index)}")
        check_is_no_label(index, seen.contents)
        indices = indices_in([index] if is_integer(index) else index, seen.listing.count)
        distinct, counts = np.unique(indices, return_counts=True)
        if len(distinct) < len(indices):
            raise ValueError(f"expected distinct indices, found episode {distinct[counts.argmax()]} more than once")
        self._edit(seen, lambda edit: edit.remove(indices))

    @property
    def removed(self) -> Dataset:
        """A read-only selection of the episodes that have been removed, oldest first. `add` takes them back."""
        seen = self._caught_up()
        snapshot = seen if seen.identity is None else snapshot_of_removed(self._folder, seen.identity)
        return object.__new__(type(self))._open(
            self._folder, snapshot, np.arange(len(snapshot.entries)), True, None, True
        )

    def refresh(self) -> None:
        """See what others have added and changed since. A selection stays as it is."""
        earlier = self._caught_up()
        if not self._is_selection:
            locked(_SNAPSHOTS, self._take, newest_snapshot(self._folder, self._known(), earlier))
        self._is_stale = False

    def close(self) -> None:
        """Store the running episodes of the recorders that write through this object, and let go of the files."""
        with ExitStack() as stack:
            stack.callback(locked, _SNAPSHOTS, self._let_go)
            for recorder in reversed(list(self._recorders)):
                stack.callback(recorder.close)

    def __enter__(self) -> Dataset:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return printable(f"Dataset({self._folder!r}, closed)") if self._snapshot is None else super().__repr__()

    def __reduce__(self) -> tuple[Any, ...]:
        seen = self._caught_up()
        name, version, stamp, count = seen.identity or (None, 0, None, 0)
        entries = None if self._chosen is None else seen.entries[self._chosen]
        own = stamp, count, seen.orphans, self._bounds, self._is_removed
        return reopened, (type(self), self._folder, name, version, entries, self._is_selection, *own)

    def _open(
        self,
        folder: str,
        snapshot: Snapshot,
        chosen: Array | None,
        is_selection: bool,
        bounds: Array | None = None,
        is_removed: bool = False,
    ) -> Dataset:
        """Become a reader of the episodes that a snapshot has at the `chosen` indices, or of all.

        Args:
            bounds: If the chosen ones are trimmed, a row for each: the start and the stop of the steps that it keeps.
        """
        self._folder = folder
        self._mode = "r"
        self._options = Options()
        self._recorders: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self._snapshot = snapshot
        self._written: Identity | None = None  # As of its own last write, which is read when it is needed.
        self._is_stale = False  # Whether such a write has brought others' edits into view, which the user may not know.
        self._chosen = chosen
        self._bounds = bounds
        self._contents: Contents | None = None
        if chosen is not None:
            whole = snapshot.contents
            self._contents = whole.selected(chosen) if bounds is None else whole.trimmed(chosen, *bounds.T)
        self._is_selection = is_selection
        self._is_removed = is_removed
        return self

    def _check_options(self) -> None:
        """Refuse options that could never apply, and say so if they come too late."""
        fields, options = self._opened().fields, self._options
        if options.crf is not None and not (options.video or fields.cameras):
            raise _crf_without_video()
        if not fields.by_key:
            return
        if options.compress and not fields.settings.compress:
            warn(f"{self._folder} was begun without compress=True, and stays so; convert can make a compressed copy")
        asked = options.cameras(fields.by_key["obs"].layout)
        if exact := [dotted("obs", path) for path in asked if path not in fields.cameras]:
            warn(f"{self._folder} was begun without video for {exact}, and stays so; convert can make a copy")
        if options.video is not None and (
            lossy := [dotted("obs", path) for path in fields.cameras if path not in asked]
        ):
            raise ValueError(printable(f"video: expected {lossy} among them, as {self._folder} keeps those as video"))

    # Which version it sees.

    def _opened(self) -> Snapshot:
        snapshot = self._snapshot
        if snapshot is None:
            raise ValueError(printable(f"the dataset {self._folder} is closed"))
        return snapshot

    def _let_go(self) -> None:
        self._snapshot = self._contents = None

    def _known(self) -> Identity | None:
        """The newest identity that it knows: that of its snapshot, or of its last write if that is later."""
        snapshot, written = self._opened(), self._written
        return written if written is not None and written.version > snapshot.version else snapshot.identity

    def _caught_up(self) -> Snapshot:
        """The snapshot, brought up to date with what this object has written."""
        snapshot, written = self._opened(), self._written
        if written is not None and written.version > snapshot.version:
            locked(_SNAPSHOTS, self._take, snapshot_after(self._folder, written, snapshot))
        return self._opened()

    def _take(self, snapshot: Snapshot) -> None:
        """Switch to a snapshot, unless another thread has taken a later one or closed the dataset."""
        if self._opened().version <= snapshot.version:
            self._snapshot = snapshot

    def _current(self) -> Contents:
        selected = self._contents
        return self._caught_up().contents if selected is None else selected

    # Writing.

    def _check_writable(self) -> None:
        self._opened()
        if self._mode != "a":
            raise ValueError(
                printable(f"expected a dataset that was opened with mode='a', found a reader of {self._folder}; ")
                + "selections, copies and the result of convert are readers too, so open Dataset(folder, 'a')"
            )

    def _change(
        self, work: Callable[[Change], None], afterwards: Callable[[Change, Identity], Write] | None = None
    ) -> None:
        """Make one write. `afterwards` gives a write that is made if, and only if, that one takes effect."""
        self._check_writable()
        others_edited: list[bool] = []

        def checked_work(change: Change) -> None:
            others_edited.append(has_changed_since(change, self._known()))
            work(change)

        def plan(change: Change, identity: Identity) -> Write:
            own = nothing if afterwards is None else afterwards(change, identity)

            def write() -> None:
                if change.is_seen:  # So a take in progress does not move the indices that the user has in hand.
                    self._written, self._is_stale = identity, self._is_stale or others_edited[-1]
                own()

            return write

        change_dataset(self._folder, self._known(), checked_work, plan)

    def _edit(self, seen: Snapshot, work: Callable[[Edit], None]) -> None:
        if self._is_stale:
            raise stale_error(self._folder)
        self._change(lambda change: work(Edit(change, seen)))

    def _add_blocks(self, blocks: Iterable[Contents], skipped: list[str]) -> None:
        """Add blocks in one write. They are `detached`, and whatever gives them must not wait for this dataset."""

        def work(change: Change) -> None:
            addition = Addition(change, self._options, skipped)
            for contents in blocks:
                addition.add(contents)

        self._change(work)

    def _set_label(self, name: Any, column: Any) -> None:
        self._check_writable()
        seen = self._caught_up()
        values = seen.contents.metadata.values_with(name, column)
        self._edit(seen, lambda edit: edit.set_labels(values))

    def _set_columns(self, steps: PackedSteps, columns: dict[Any, Store]) -> None:
        seen = self._caught_up()
        if steps.chunks is not seen.contents.steps.chunks:  # Another thread has written through this object.
            raise stale_error(self._folder)
        self._edit(seen, lambda edit: edit.set_columns(columns))

    def _drop_extra(self, key: Any) -> None:
        seen = self._caught_up()
        self._edit(seen, lambda edit: edit.drop_extra(key))

    def _removed_entries_of(self, other: Dataset) -> list[int] | None:
        """Its entries, if its episodes are whole and distinct ones that were removed from the other dataset."""
        if not self._is_removed or self._bounds is not None or not os.path.samefile(self._folder, other._folder):
            return None
        entries: list[int] = self._opened().entries[self._chosen].tolist()
        self._current().metadata.check_whole()
        return entries if len(set(entries)) == len(entries) else None

    # Selections.

    def _as_it_is_now(self) -> Dataset:
        return self if self._is_selection else self._selection_of_all()

    def _selection(self, indices: Array) -> Dataset:
        return self._reader(self._in_snapshot(indices), None if self._bounds is None else self._bounds[indices])

    def _selection_of_all(self) -> Dataset:
        return self._reader(self._chosen, self._bounds)

    def _trimmed(self, bounds: Bounds) -> Dataset:
        own = np.stack([bounds.starts, bounds.stops], 1)
        if self._bounds is not None:
            own += self._bounds[bounds.indices, :1]
        return self._reader(self._in_snapshot(bounds.indices), own)

    def _in_snapshot(self, indices: Array) -> Array:
        """Where its snapshot has the episodes that this object has at these indices."""
        return indices if self._chosen is None else self._chosen[indices]

    def _reader(self, chosen: Array | None, bounds: Array | None) -> Dataset:
        return object.__new__(type(self))._open(self._folder, self._caught_up(), chosen, True, bounds, self._is_removed)

    def _named_in_repr(self) -> list[str]:
        return [repr(self._folder)]


def _crf_without_video() -> ValueError:
    return ValueError("crf: expected it only with video=, or for a dataset that has video")


def reopened(
    cls: type[Dataset],
    folder: str,
    name: str | None,
    version: int,
    entries: Array | None,
    is_selection: bool,
    stamp: int | None = None,
    count: int | None = None,
    orphans: Sequence[int] = (),
    bounds: Array | None = None,
    is_removed: bool = False,
) -> Dataset:
    """Open the dataset that a pickle stands for. Pickles name this function, so it stays where it is.

    Those of release 0.2 end with `is_selection`. In their format, a version was a `count` of entries.
    """
    check_exists(folder)
    snapshot = Snapshot.of_nothing()
    if name is not None:  # Else the dataset had yet to be created.
        snapshot = snapshot_at(
            folder, Identity(name, version, stamp, version if count is None else count), entries, orphans
        )
    chosen = None if entries is None else np.arange(len(entries))
    return object.__new__(cls)._open(folder, snapshot, chosen, is_selection, bounds, is_removed)
