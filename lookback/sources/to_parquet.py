"""Writing episodes as a Parquet file with a row per step, and a column for each leaf.

The metadata of each column says which field and which part of it that is. So `read` nests items as they were, and takes
no extra for a column with a meaning.
"""

from __future__ import annotations

import base64
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np

from lookback.arguments import warn
from lookback.batches.columns import blocks_of
from lookback.files.dataset.leaves import ragged_entry
from lookback.files.packets import packet_of, packet_of_plain_part
from lookback.files.replacement import replace_file
from lookback.items.columns import leaf_names
from lookback.items.labels import LABELS
from lookback.items.steps import FLAGS, extra_names
from lookback.items.structure import Structure
from lookback.items.values import Array
from lookback.packed.contents import Contents
from lookback.packed.steps import PackedSteps
from lookback.sources.parquet import METADATA_KEY, pyarrow
from lookback.storage.store import Store

_BYTES_OF_ROW_GROUP = 1 << 25
_OBJECTS_AT_ONCE = 4096


class _Leaf(NamedTuple):
    """One column of the file.

    Attributes:
        key, is_known: The field that it is a part of, and whether that has a meaning to `read`.
        path: For each level, whether it is a dict, and the key there.
        values: Gives its values at some rows of the steps.
    """

    name: str
    key: Any
    is_known: bool
    path: tuple[tuple[bool, Any], ...]
    values: Callable[[Array], Array]


def to_parquet(contents: Contents, path: str) -> None:
    """Write episodes as a Parquet file, whole or not at all. A warning names what it has no place for."""
    contents = contents.detached()
    steps, metadata, pa = contents.steps, contents.metadata, pyarrow()
    if not steps.stored:
        raise ValueError("expected episodes with steps to write, found none")
    leaves = [*_leaves_of_steps(steps), *_leaves_of_labels(contents)]
    encodings = [_encoding_of(leaf, steps) for leaf in leaves]
    names: list[str] = []
    for leaf in leaves:
        names.append(
            next(name for name in (leaf.name + "_" * more for more in range(len(leaves))) if name not in names)
        )
    described = [
        _packed(packet_of([leaf.key, leaf.is_known, encoding.name, leaf.path], leaf.name))
        for leaf, encoding in zip(leaves, encodings, strict=True)
    ]
    spaces = {"obs": metadata.values("observation_space")[0], "action": metadata.values("action_space")[0]}
    fields = [
        pa.field(name, encoding.type, metadata=own)
        for name, encoding, own in zip(names, encodings, described, strict=True)
    ]
    schema = pa.schema(fields, _packed(packet_of_plain_part(spaces, "spaces", [])))

    def write(file: IO[bytes]) -> None:
        sizes, tables = [leaf for store in steps.columns.values() for leaf in store.layout.leaves], []
        with pyarrow("pyarrow.parquet").ParquetWriter(file, schema, compression="zstd") as writer:
            for block in blocks_of(steps.stored, sizes):
                rows = steps.rows_of(np.arange(block.start, block.stop))
                arrays = [encoding.arrow(leaf.values(rows)) for leaf, encoding in zip(leaves, encodings, strict=True)]
                tables.append(pa.table(arrays, schema=schema))
                if block.stop == len(steps.stored) or sum(table.nbytes for table in tables) >= _BYTES_OF_ROW_GROUP:
                    writer.write_table(pa.concat_tables(tables))
                    tables = []

    replace_file(path, write)
    lost = {
        "infos": any(metadata.infos_of(at) for at in range(metadata.count)),
        "lookback": steps.has_lookback,
        "episodes with no steps": not steps.chunks.lengths.all(),
        "which agent an episode is of": any(agent is not None for agent in metadata.values("agent_id")),
    }
    if any(lost.values()):
        warn(f"left out, for lack of a place in a table of steps: {', '.join(name for name in lost if lost[name])}")


def _packed(packet: bytes) -> dict[bytes, bytes]:
    return {METADATA_KEY: base64.b64encode(packet)}


def _leaves_of_steps(steps: PackedSteps) -> Iterator[_Leaf]:
    def of_store(key: Any, store: Store, is_known: bool, rows_in_store: Callable[[Array], Array]) -> Iterator[_Leaf]:
        def values(index: int, rows: Array) -> Array:
            return store.take_leaf(index, rows_in_store(rows))

        structure = store.layout.structure
        for index, (name, path) in enumerate(zip(leaf_names(str(key), structure), _paths(structure), strict=True)):
            yield _Leaf(name, key, is_known, path, partial(values, index))

    for name in ("episode", "t"):
        yield _Leaf(name, name, True, (), partial(steps.fact, name))
    for key in ("obs", "action", "reward", "next_obs", *FLAGS):
        is_next = key == "next_obs"
        yield from of_store(key, steps.stores["obs" if is_next else key], True, steps.after if is_next else np.asarray)
    if (unknown := steps.unknown_ends(terminated_too=True)) is not None:
        yield from of_store("last_obs_unknown", unknown, True, np.asarray)
    for key in extra_names(steps.columns):
        yield from of_store(key, steps.columns[key], False, np.asarray)


def _leaves_of_labels(contents: Contents) -> Iterator[_Leaf]:
    def values(column: Array, rows: Array) -> Array:
        return column[contents.steps.chunk_of(rows)]

    columns = contents.metadata.as_columns
    for name in columns.names:
        yield _Leaf(f"{LABELS}.{name}", f"{LABELS}.{name}", False, (), partial(values, columns.column(name)))


def _paths(structure: Structure) -> Iterator[tuple[tuple[bool, Any], ...]]:
    if structure.kind in (None, object):
        yield ()
    for key, child in zip(structure.keys, structure.children, strict=True):
        yield from (((structure.kind is dict, key), *path) for path in _paths(child))


class _Encoding(NamedTuple):
    """How a leaf is written: its name in the metadata, its Arrow type, and the function that converts its values."""

    name: str
    type: Any
    arrow: Callable[[Array], Any]


def _encoding_of(leaf: _Leaf, steps: PackedSteps) -> _Encoding:
    """The encoding of a leaf. Objects are text or ragged arrays if all of them are, and else packets."""
    pa, first = pyarrow(), leaf.values(steps.rows_of(np.zeros(1, np.int64)))
    if first.dtype.kind in "biuf" and first.size:
        return _Encoding("numbers", _numbers(first).type, _numbers)
    is_text, entries = first.ndim == 1, set()
    for start in range(0, len(steps.stored), _OBJECTS_AT_ONCE):
        values = leaf.values(steps.rows_of(np.arange(start, min(start + _OBJECTS_AT_ONCE, len(steps.stored)))))
        is_text = is_text and all(isinstance(value, str) or (value is None and not leaf.is_known) for value in values)
        entries.add(ragged_entry(values))
    if is_text:
        return _Encoding("text", pa.large_string(), partial(pa.array, type=pa.large_string()))
    if len(entries) == 1 and (entry := entries.pop()) is not None and entry.dtype.kind != "c" and all(entry.shape):

        def ragged(values: Array) -> Any:
            flat = np.concatenate(values.tolist(), dtype=entry.dtype, casting="unsafe")
            return pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, values)]), _numbers(flat))

        return _Encoding("ragged", ragged(first).type, ragged)
    return _Encoding(
        "packet",
        pa.large_binary(),
        lambda values: pa.array([packet_of(own, leaf.name) for own in values], pa.large_binary()),
    )


def _numbers(values: Array) -> Any:
    pa = pyarrow()
    array = pa.array(values.astype(values.dtype.newbyteorder("="), copy=False).reshape(-1))
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array
