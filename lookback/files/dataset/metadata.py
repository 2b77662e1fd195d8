"""The metadata of episodes as cells of the index, and back; and their infos, which lie in a file."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from functools import partial
from sqlite3 import Connection
from typing import Any

import numpy as np

from lookback.episodes.fields import NO_INFO
from lookback.files.dataset import format_1, index
from lookback.files.dataset.connections import reading
from lookback.files.dataset.index import Entry
from lookback.files.packets import packet_of, packet_of_plain_part, value_of
from lookback.items import spaces
from lookback.items.steps import extra_names
from lookback.items.values import Array, object_array
from lookback.packed.contents import Contents
from lookback.packed.metadata import DEFAULTS, SPACES, LazyMetadata, Metadata, compact, is_default
from lookback.packed.seams import infos_of_whole, metadata_of_whole

_MOST_RECENT_SPACES = 16
_RECENT_SPACES: dict[bytes, bytes] = {}


def cells_of(connection: Connection, contents: Contents, skipped: list[str]) -> list[tuple[Any, ...]]:
    """The cells of each episode. A space that has no plain form is no reason to lose steps, so it is `skipped`."""
    values = {name: contents.metadata.values(name) for name in index.METADATA}
    if not contents.steps.size:  # Episodes with no items need not have the dataset's extras.
        shared = tuple(extra_names(contents.steps.columns))
        values["extras"] = [shared if own is None else own for own in values["extras"]]

    def cell(name: str, value: Any, episode_id: Any) -> Any:
        if name not in SPACES or value is None:
            return cell_of(name, value, episode_id)
        return index.space_number(connection, _space_packet(value, f"episode {episode_id}: {name}", skipped))

    columns = []
    for name, own in values.items():  # Episodes share their spaces, so each is encoded once.
        owners = dict(zip(map(id, own), zip(own, values["id"], strict=True), strict=True))
        known = {key: cell(name, *pair) for key, pair in owners.items()}
        columns.append([known[id(value)] for value in own])
    return list(zip(*columns, strict=True))


def cell_of(name: str, value: Any, episode_id: Any) -> Any:
    """A label as a cell: NULL for the default, the value if SQLite keeps it exactly, and else a packet."""
    if is_default(name, value):
        return None
    is_number = type(value) in (int, float) and -(1 << 63) <= value < 1 << 63
    if is_number or (type(value) is str and value.isprintable()):
        return value
    return packet_of(value, f"episode {episode_id}: {name}")


def value_in(name: str, cell: Any) -> Any:
    """The label in a cell. A space stays its number."""
    return DEFAULTS[name] if cell is None else value_of(cell) if isinstance(cell, bytes) else cell


def cells_of_whole(earlier: Entry, later: Entry) -> dict[str, Any]:
    """The cells that change when a chunk is joined to an episode."""
    pairs = zip(index.METADATA, earlier.cells, later.cells, strict=True)
    differing = {name: [first, second] for name, first, second in pairs if first != second}
    parts = {name: [value_in(name, cell) for cell in differing.get(name, [None])] for name in index.METADATA}
    whole = metadata_of_whole(parts)
    return {name: cell_of(name, whole[name], earlier.cell("id")) for name in whole.keys() & differing.keys()}


def with_labels(entry: Entry, labels: dict[str, Any]) -> Entry:
    """An entry with these among its `custom_data`."""
    if not labels:
        return entry
    custom_data = (value_in("custom_data", entry.cell("custom_data")) or {}) | labels
    return entry.with_cells({"custom_data": cell_of("custom_data", custom_data, entry.cell("id"))})


def _space_packet(space: Any, name: str, skipped: list[str]) -> bytes:
    """A space as a packet, cached: each add brings the same spaces, and encoding would take a fifth of its time."""
    if not all(spaces.has_plain_form(part) for _, part in spaces.parts_of(space)):
        return packet_of_plain_part(space, name, skipped)
    content = pickle.dumps(spaces.to_plain(space))  # A key that is cheap and exact. It is never loaded.
    packet = _RECENT_SPACES.get(content) or packet_of(space, "space")
    if len(_RECENT_SPACES) >= _MOST_RECENT_SPACES:
        _RECENT_SPACES.clear()
    _RECENT_SPACES[content] = packet
    return packet


class StoredMetadata(Metadata):
    """The metadata of a dataset's entries with these numbers. It stays in the index until it is asked for.

    Args:
        check: Raises a `CorruptFileError` if the episode of any of some entries is damaged.
    """

    def __init__(
        self,
        folder: str,
        identity: index.Identity,
        numbers: Array,
        check: Callable[[Array], None],
        read: dict[Any, Any] | None = None,
    ) -> None:
        super().__init__(len(numbers), {})
        self.numbers = numbers
        self._folder = folder
        self._identity = identity
        self._check = check
        self._spaces = {} if read is None else read  # Those that have been read, by number.
        self._read: dict[str, Array | None] = {}

    def column(self, name: str) -> Array | None:
        if name == "infos":
            return self.detached().column(name)
        if name not in self._read:
            self._read[name] = reading(self._folder, partial(self._from_index, (name,))).column(name)
        return self._read[name]

    def chosen(self, indices: Array) -> StoredMetadata:
        return StoredMetadata(self._folder, self._identity, self.numbers[indices], self._check, self._spaces)

    def check_whole(self) -> None:
        self._check(self.numbers)

    def in_memory(self) -> Metadata:
        return self.detached().in_memory()

    def detached(self) -> Metadata:
        self.check_whole()
        return reading(self._folder, partial(self._from_index, (*index.METADATA, "infos")))

    def _from_index(self, names: tuple[str, ...], connection: Connection) -> Metadata:
        summary = index.checked_summary(connection, self._folder, self._identity)
        in_index = [name for name in names if name != "infos"]
        rows = index.rows_at(connection, "entries", ", ".join(in_index), self.numbers.tolist())
        columns = {}
        for name, cells in zip(in_index, zip(*rows, strict=True), strict=False):
            if any(cell is not None for cell in cells):
                columns[name] = self._column(connection, name, cells)
        metadata = Metadata(self.count, columns)
        packets = self._infos_packets(connection, summary) if "infos" in names else []
        if not any(len(packet) for own in packets for packet, _ in own):
            return metadata
        teams = metadata.values("multi_agent_episode_id")
        return LazyMetadata(metadata, lambda at: _infos_in(packets[at], teams[at] is not None), np.arange(self.count))

    def _column(self, connection: Connection, name: str, cells: tuple[Any, ...]) -> Array:
        if name not in SPACES:
            decoded = {cell: value_of(cell) for cell in set(cells) if isinstance(cell, bytes)}
            return compact([decoded[cell] if isinstance(cell, bytes) else value_in(name, cell) for cell in cells])
        for number in set(cells) - self._spaces.keys():
            self._spaces[number] = None if number is None else value_of(index.space_packet(connection, number))
        return object_array([self._spaces[number] for number in cells])

    def _infos_packets(self, connection: Connection, summary: index.Summary) -> list[list[tuple[Any, int]]]:
        """For each episode, the packet of infos and the number of rows of each of its pieces."""
        numbers = self.numbers.tolist()
        if summary.format == 1:
            return [[(packet, 0)] for packet in format_1.infos_packets(connection, numbers)]
        file = summary.fields.infos
        if not summary.sizes.get(file.name):
            return []
        file.check_size(self._folder, summary.sizes[file.name])
        data = file.mapped(self._folder, summary.sizes[file.name])
        chains = index.pieces_of(connection, index.rows_at(connection, "entries", "last_piece, pieces", numbers))
        return [[(data[piece.infos_start : piece.infos_stop], piece.rows) for piece in chain] for chain in chains]


def _infos_in(packets: list[tuple[Any, int]], is_agent: bool) -> list[Any] | None:
    parts = (value_of(bytes(packet)) if len(packet) else [NO_INFO] * (rows + 1) for packet, rows in packets)
    return infos_of_whole(parts, is_agent)
