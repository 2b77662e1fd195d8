"""`convert`: a new dataset from any source, a block at a time."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from lookback.arguments import warn
from lookback.files.dataset.connections import INDEX
from lookback.files.dataset.dataset import Dataset
from lookback.files.dataset.options import Options
from lookback.files.kinds import warn_of_skipped
from lookback.files.replacement import check_new_folder, new_folder
from lookback.packed.contents import Contents
from lookback.packed.flat.arguments import Arguments, Last, Names
from lookback.sources.source import Source, opened
from lookback.text import counted

_CHUNKS_PER_ADD = 20_000


def convert(
    source: Any,
    folder: str | os.PathLike[str],
    *,
    compress: bool = False,
    video: bool | Iterable[str] | None = None,
    crf: float | None = None,
    names: Names | None = None,
    extras: Iterable[str] | None = None,
    last: Last = "auto",
    split: bool | None = None,
    shifted: bool | None = None,
) -> Dataset:
    """Copy episodes into a new dataset, whole or not at all, and give that, open for reading.

    A copy of a dataset or of a selection is compact: it has nothing that was removed or trimmed. Video stays video, and
    is not encoded again; `video=False` decodes it.

    Args:
        source: Any path that `read` takes; or a dataset, a selection, `Episodes`, a replay buffer, or any iterable of
            episodes. It need not fit in memory.
        folder: It must be new or empty.
        compress, video, crf: As in `Dataset`.
        names, extras, last, split, shifted: As in `read`.
    """
    options = Options.checked(compress, video, crf)
    check_new_folder(folder)
    with opened(source, Arguments.checked(names, extras, last, split, shifted)) as found:
        return converted(found, folder, options)


def converted(
    source: Source,
    folder: str | os.PathLike[str],
    options: Options,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Dataset:
    video = source.cameras or None if options.video is None else options.video
    crf = source.crf if video and options.crf is None else options.crf
    skipped: list[str] = []
    with (
        new_folder(folder, comes_last=INDEX) as temporary,
        Dataset(temporary, "a", compress=options.compress, video=video, crf=crf) as dataset,
    ):
        for blocks in _in_adds(source, on_progress):
            dataset._add_blocks(blocks, skipped)
    warn_of_skipped(skipped)
    if video and source.encoded_again:
        warn(
            f"encoded {counted(len(source.encoded_again), 'video')} again, such as {source.encoded_again[0]}, as the "
            "packets are out of display order or need their file; that loses a little, and video=False loses nothing"
        )
    return Dataset(folder)


def _in_adds(source: Source, on_progress: Callable[[int, int], None]) -> Iterator[Iterator[Contents]]:
    """The blocks, in runs that one add takes. Each add waits for the disk, and holds its index entries in memory."""
    blocks, done, last_id = source.blocks(), 0, [None]

    def run(first: Contents) -> Iterator[Contents]:
        nonlocal done, last_id
        count = 0
        for block in chain([first], blocks):
            on_progress(min(done, source.count or done), source.count or 0)
            yield block
            ids = block.metadata.values("id")
            done, last_id = done + len(ids) - (ids[:1] == last_id), ids[-1:]  # A long episode comes in chunks.
            if (count := count + block.metadata.count) >= _CHUNKS_PER_ADD:
                return

    return map(run, blocks)
