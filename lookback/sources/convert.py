"""`convert`: a new dataset from any source, a block at a time."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from lookback.arguments import path_name
from lookback.commits import commit
from lookback.files.dataset.connections import INDEX
from lookback.files.dataset.dataset import Dataset
from lookback.files.dataset.index import files_in
from lookback.files.dataset.options import Options
from lookback.files.replacement import sync_folder, temporary_beside
from lookback.sources.source import Source, opened
from lookback.text import printable


def convert(
    source: Any,
    folder: str | os.PathLike[str],
    *,
    compress: bool = False,
    video: bool | Iterable[str] | None = None,
    crf: float | None = None,
    names: Mapping[str, str | None] | None = None,
    extras: Iterable[str] | None = None,
    last: Literal["auto", "repeat", "drop"] = "auto",
) -> Dataset:
    """Copy episodes into a new dataset, whole or not at all, and give that, open for reading.

    A copy of a dataset or of a selection is compact: it has nothing that was removed or trimmed. Video stays video, and
    is not encoded again; `video=False` decodes it.

    Args:
        source: A dataset, a selection, `Episodes`, a replay buffer or any iterable of episodes; or the path of a
            checkpoint, a dataset, a Minari dataset or a file of columns.
        folder: It must be new or empty.
        compress, video, crf: As in `Dataset`.
        names, extras, last: For columns, as in `Episodes.from_columns`.
    """
    options = Options.checked(compress, video, crf)
    folder = checked_folder(folder)
    with opened(source, {"names": names, "extras": extras, "last": last}) as found:
        return converted(found, folder, options)


def checked_folder(folder: str | os.PathLike[str]) -> str:
    name = path_name(folder, "folder")
    if os.path.exists(name) and files_in(name):
        raise ValueError(printable(f"expected a new or empty folder, found files in {name}"))
    return os.path.realpath(name)


def converted(
    source: Source, folder: str, options: Options, on_progress: Callable[[int, int], None] = lambda done, total: None
) -> Dataset:
    """The dataset is made in a hidden folder and then put in its place, so that half of one never passes for all."""
    exists = os.path.exists(folder)
    temporary = temporary_beside(os.path.join(folder, "dataset") if exists else folder)
    video = source.cameras or None if options.video is None else options.video
    crf = source.crf if video and options.crf is None else options.crf
    try:
        with Dataset(temporary, "a", compress=options.compress, video=video, crf=crf) as dataset:
            done = 0
            for block in source.blocks:
                on_progress(done, source.count or 0)
                dataset.add(block)
                done += len(block)
        if exists:
            _move_files(temporary, folder)
        else:
            os.replace(temporary, folder)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
    sync_folder(folder if exists else os.path.dirname(folder))
    return Dataset(folder)


def _move_files(source: str, folder: str) -> None:
    """Fill a folder that stays what it is, as someone may be in it. It holds no dataset until the index has come."""

    def move() -> None:
        for name in sorted(os.listdir(source), key=lambda name: name == INDEX):
            os.replace(os.path.join(source, name), os.path.join(folder, name))

    commit(move)
