"""The labels of episodes as cells of the index, and back."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from functools import partial
from sqlite3 import Connection
from typing import Any

from lookback.files.dataset import index
from lookback.files.dataset.connections import reading
from lookback.files.packets import packet_of, value_of
from lookback.items import spaces
from lookback.items.steps import extra_names
from lookback.items.values import Array
from lookback.packed.contents import Contents
from lookback.packed.labels import DEFAULTS, SPACES, Labels, compact, is_default

_MOST_RECENT_SPACES = 16
_RECENT_SPACES: dict[bytes, bytes] = {}


def cells_of(contents: Contents, skip_unknown: bool) -> dict[str, list[Any]]:
    """The index cells of the episodes, by label. A space's cell is its packet, until `numbered` replaces that."""
    labels = contents.labels.in_memory()
    values = {name: labels.values(name) for name in index.LABELS}
    if not contents.steps.size:  # Episodes with no items need not have the dataset's extras.
        shared = tuple(extra_names(contents.steps.columns))
        values["extras"] = [shared if own is None else own for own in values["extras"]]
    cells = {}
    for name, own in values.items():
        # Episodes share their spaces, so each is encoded once. One that has no plain form is no reason to lose steps.
        owners = dict(zip(map(id, own), zip(own, values["id"], strict=True), strict=True))
        known = {key: _cell(name, *pair, skip_unknown or name in SPACES) for key, pair in owners.items()}
        cells[name] = [known[id(value)] for value in own]
    return cells


def numbered(connection: Connection, cells: dict[str, list[Any]]) -> list[tuple[Any, ...]]:
    """The cells as a row for each episode, with each space replaced by its number in the index."""
    packets = dict.fromkeys(packet for name in SPACES for packet in cells[name] if packet is not None)
    numbers = {packet: index.space_number(connection, packet) for packet in packets}
    columns = cells | {name: list(map(numbers.get, cells[name])) for name in SPACES}
    return list(zip(*columns.values(), strict=True))


def _cell(name: str, value: Any, episode_id: Any, skip_unknown: bool) -> Any:
    """A label as a cell: NULL for the default, the value if SQLite keeps it exactly, and else a packet."""
    if is_default(name, value):
        return None
    is_number = type(value) in (int, float) and -(1 << 63) <= value < 1 << 63
    if is_number or (type(value) is str and value.isprintable()):
        return value
    if name in SPACES and all(spaces.has_plain_form(part) for _, part in spaces.parts_of(value)):
        return _space_packet(value)
    return packet_of(value, f"episode {episode_id}: {name}", skip_unknown)


def _space_packet(space: Any) -> bytes:
    """A space as a packet, cached: each add brings the same spaces, and encoding would take a fifth of its time."""
    content = pickle.dumps(spaces.to_plain(space))  # A key that is cheap and exact. It is never loaded.
    packet = _RECENT_SPACES.get(content) or packet_of(space, "space")
    if len(_RECENT_SPACES) >= _MOST_RECENT_SPACES:
        _RECENT_SPACES.clear()
    _RECENT_SPACES[content] = packet
    return packet


class StoredLabels(Labels):
    """The labels of a dataset's episodes with these numbers. They stay in the index until they are asked for.

    Args:
        check: Raises a `CorruptFileError` if any of the episodes with some numbers is damaged.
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
        if name not in self._read:
            self._read[name] = reading(self._folder, partial(self._columns, (name,))).get(name)
        return self._read[name]

    def chosen(self, indices: Array) -> StoredLabels:
        return StoredLabels(self._folder, self._identity, self.numbers[indices], self._check, self._spaces)

    def check_whole(self) -> None:
        self._check(self.numbers)

    def in_memory(self) -> Labels:
        self.check_whole()
        return Labels(self.count, reading(self._folder, partial(self._columns, index.LABELS)))

    def _columns(self, names: tuple[str, ...], connection: Connection) -> dict[str, Array]:
        index.checked_summary(connection, self._folder, self._identity)
        rows = index.rows_at(connection, "labels", ", ".join(names), self.numbers)
        columns = {}
        for name, cells in zip(names, zip(*rows, strict=True), strict=False):
            if any(cell is not None for cell in cells):
                columns[name] = compact([self._value(connection, name, cell) for cell in cells])
        return columns

    def _value(self, connection: Connection, name: str, cell: Any) -> Any:
        if cell is None:
            return DEFAULTS[name]
        if name not in SPACES:
            return value_of(cell) if isinstance(cell, bytes) else cell
        if cell not in self._spaces:
            self._spaces[cell] = value_of(index.space_packet(connection, cell))
        return self._spaces[cell]
