"""Any number of episodes, a few megabytes at a time, as `Dataset.add` takes them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from lookback.commits import nothing
from lookback.episodes.episode import new_id
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.selection import episode_list, own_episodes
from lookback.files.dataset.addition import Addition
from lookback.files.dataset.change import Change, change_dataset
from lookback.files.dataset.fields import Fields
from lookback.files.dataset.folders import make_writable
from lookback.files.dataset.locks import lock_of
from lookback.files.dataset.options import Options
from lookback.files.dataset.presence import ADD, Presence
from lookback.files.dataset.snapshots import newest_snapshot
from lookback.items.ragged import bytes_in
from lookback.packed.contents import Contents, contents_of

_BYTES_AT_ONCE = 1 << 23
_LEAST_BYTES_OF_EPISODE = 2000


def lists_in(episodes: Any) -> Iterator[list[Any]]:
    """One episode or many, in lists of a few megabytes.

    The chunks of a multi-agent episode stay together, as an agent may be paid after the chunk with its last step.
    """
    is_many = (
        isinstance(episodes, Iterable) and not isinstance(episodes, (str, Mapping)) and not hasattr(episodes, "id_")
    )
    block: list[Any] = []
    running: set[str] = set()  # The multi-agent episodes that have yet to end.
    size = 0
    for given in episodes if is_many else [episodes]:
        (episode,) = episode_list([given])
        if size >= _BYTES_AT_ONCE and not running:
            yield block
            block, size = [], 0
        block.append(episode)
        size += _bytes_of(episode) if is_many else 0
        if isinstance(episode, MultiAgentEpisode):
            (running.discard if episode.is_done else running.add)(repr(episode.id_))
    yield block


def _bytes_of(episode: Any) -> int:
    """An estimate of an episode's bytes. Of items with no layout, such as infos, the last stands for all."""
    stores = [buffer._store for own in own_episodes([episode]).episodes for buffer in own._buffers()]
    sizes = (own.nbytes if hasattr(own, "nbytes") else own.size * bytes_in(own.entries()[-1:]) for own in stores)
    return max(sum(sizes), _LEAST_BYTES_OF_EPISODE)


def add_from_iterator(
    lists: Iterator[list[Any]],
    add: Callable[[Iterable[Contents]], None],
    folder: str,
    fields: Fields,
    options: Options,
    skipped: list[str],
) -> None:
    """Call `add` once with all that a user's iterator gives, for the dataset in this folder with these fields.

    The iterator may take hours, or use the dataset itself, so it must not run under the folder's lock. If it gives more
    than one block, they are first gathered in a hidden dataset.
    """
    first = [contents_of(next(lists))]
    second = next(lists, None)
    if second is None:
        return add(first)
    first.append(contents_of(second))
    del second
    presence = Presence(folder, ADD, new_id())
    try:
        lock_of(folder).call(presence.claim, writes=True)
        make_writable(presence.scratch, fields.settings.compress)
        for contents in chain((first.pop(0) for _ in range(2)), map(contents_of, lists)):
            _gather(presence.scratch, contents, fields, options, skipped)
        add(_blocks_in(presence.scratch))
    finally:
        presence.release()


def _gather(folder: str, contents: Contents, fields: Fields, options: Options, skipped: list[str]) -> None:
    def work(change: Change) -> None:
        if fields.by_key and not change.fields.by_key:  # So observations are stored just as they will be there.
            change.set_fields(fields, {})
        Addition(change, options, skipped).add(contents)

    change_dataset(folder, None, work, lambda change, identity: nothing)


def _blocks_in(folder: str) -> Iterator[Contents]:
    """The episodes of a dataset, a block at a time."""
    whole = newest_snapshot(folder).contents
    return (whole.selected(part).detached() for part in whole.parts())
