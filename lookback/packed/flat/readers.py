"""`Reader`: a column whose layout is settled, and whose rows can be read a block at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from lookback.errors import CorruptFileError
from lookback.items.accessors import Leaf
from lookback.items.layout import Layout, layout_for, layout_of_arrays, split_batch
from lookback.items.paths import dotted
from lookback.items.ragged import ragged_item
from lookback.items.spaces import Ragged, Space, space_at, subspace, varies
from lookback.items.structure import LEAF, branch
from lookback.items.values import Array, object_array
from lookback.packed.flat import cells
from lookback.packed.flat.columns import Column, Group, Single, Stacked, Unreadable
from lookback.packed.flat.values import CellError, NoValues, missing, quoted, rows_from, store_from
from lookback.signals import raise_if_from_handler
from lookback.storage.arrays import ArrayStore
from lookback.storage.derived import SideBySide, part_of
from lookback.storage.store import Store
from lookback.text import printable

BLOCK_BYTES = 1 << 23
_MOST_ROWS = 1 << 16  # As text, a number takes ten times its bytes.

# What a column is for. Each row of a "field" must have a value. An "extra" may be ragged, and may lack some text. The
# text of a "name" stays text, even if it spells a number.
Use = Literal["field", "extra", "name"]


class Reader(NamedTuple):
    """A column with this many rows. `read(start, stop)` gives a store of some, in this layout."""

    name: str
    size: int
    layout: Layout
    read: Callable[[int, int], Store]

    def leaves(self, start: int, stop: int) -> list[Array]:
        return self.read(start, stop).view(slice(stop - start))

    def blocks(self) -> Iterator[tuple[int, int]]:
        """The bounds of its rows, a few megabytes at a time."""
        return blocks_of_rows(self.size, self.layout.item_bytes)


def reader_of(column: Column, name: str, space: Space | None = None, use: Use = "field") -> Reader:
    if isinstance(column, Unreadable):
        raise ValueError(printable(f"{name} {column.why}"))
    if isinstance(column, Single):
        raise ValueError(printable(f"{name}: expected a row per step, found the one value {quoted(column.value())}"))
    if not isinstance(column, (Group, Stacked)):
        return _of_rows(column, name, space or column.space, use)
    if isinstance(column, Stacked):
        reader = _stacked(name, [reader_of(part, str(key), None, use) for key, part in column.parts.items()], column)
    else:
        parts = {key: part for key, part in column.parts.items() if not isinstance(part, Single)}
        readers = {key: reader_of(part, dotted(name, (key,)), subspace(space, key), use) for key, part in parts.items()}
        reader = nested(name, readers, column.kind)
    return reader if space is None else _in_space(reader, space)


def reader_if_usable(column: Column, name: Any, use: Use) -> Reader | None:
    """The reader of a column that is only looked at for a hint; None if it has a fault, which others report."""
    try:
        return reader_of(column, str(name), None, use)
    except (TypeError, ValueError) as error:
        raise_if_from_handler(error)
        return None


def nested(name: str, parts: dict[Any, Reader], kind: type = dict) -> Reader:
    """Readers as the parts of one item."""
    size = _common_size(name, list(parts.values()))
    structure = branch(kind, {key: part.layout.structure for key, part in parts.items()})
    in_order = [parts[key] for key in structure.keys]
    layout = layout_for(structure, tuple(leaf for part in in_order for leaf in part.layout.leaves))

    def read(start: int, stop: int) -> Store:
        stores = [part.read(start, stop) for part in in_order]
        if all(type(store) is ArrayStore for store in stores):
            return ArrayStore(
                layout, [leaf for store in stores for leaf in store.view(slice(stop - start))], stop - start, True
            )
        return SideBySide(
            layout, [part_of(store, path) for store in stores for path in store.layout.paths], stop - start
        )

    return Reader(name, size, layout, read)


def _common_size(name: str, parts: list[Reader]) -> int:
    if not parts:
        raise NoValues(printable(f"{name}: expected a column with a value for each step, found nothing in it"))
    for part in (part for part in parts if part.size != parts[0].size):
        raise ValueError(
            printable(f"{part.name}: expected {parts[0].size} rows like {parts[0].name}, found {part.size}")
        )
    return parts[0].size


def _stacked(name: str, parts: list[Reader], column: Stacked) -> Reader:
    size = _common_size(name, parts)
    for part in (part for part in parts if not part.layout.is_array):
        found = quoted(part.leaves(0, 1)[0][0]) if part.layout.has_objects else part.layout
        raise CellError(f"{part.name}: expected numbers, as an entry of {name}; found {found} in {{row}}", 0)
    shapes = [part.layout.leaves[0].shape for part in parts]
    is_joined = column.joins_vectors and all(len(shape) <= 1 for shape in shapes)
    if not is_joined and len(set(shapes)) > 1:
        raise ValueError(
            printable(f"{name}: expected columns of one shape, found {shapes}; nest them, with a dict in names=")
        )
    shape = (sum(map(math.prod, shapes)),) if is_joined else column.shape + shapes[0]
    leaf = Leaf(np.result_type(*{part.layout.dtypes[0] for part in parts}), shape)
    layout = layout_for(LEAF, (leaf,))

    def read(start: int, stop: int) -> Store:
        rows = stop - start
        flat = [
            part.leaves(start, stop)[0].reshape(rows, math.prod(own)) for part, own in zip(parts, shapes, strict=True)
        ]
        return ArrayStore(layout, [np.concatenate(flat, 1, dtype=leaf.dtype).reshape(rows, *shape)], rows)

    return Reader(name, size, layout, read)


def _in_space(reader: Reader, space: Space) -> Reader:
    """The reader with its items in the structure of a space."""

    def read(start: int, stop: int) -> Store:
        layout, leaves = split_batch(reader.layout.build(reader.leaves(start, stop)), space, reader.name)
        return ArrayStore(layout, leaves, stop - start, shared=True)

    return reader._replace(layout=read(0, min(reader.size, 1)).layout, read=read)


def _of_rows(column: Column, name: str, space: Space | None, use: Use) -> Reader:
    """The reader of a plain column. It looks at all rows if the first does not tell the layout, as in a text file."""
    size = column.size or 0
    block = partial(_block, column, name, space, use)
    try:
        first = block(0, size if column.is_in_memory and not column.is_typed else min(size, 1))
        layout = first.layout
        has_images = first.size < size and column.may_be_text and layout.item_bytes > 8 and _starts_with_image(column)
        if first.size < size and not has_images and (column.may_be_text or (use == "extra" and not column.is_typed)):
            layout = _surveyed(block, size, layout, name)
    except (CellError, CorruptFileError, NoValues, cells.Pickled):
        raise
    except ValueError:
        if use != "extra" or space is not None:
            raise
        return _of_rows(column, name, Ragged(), use)
    if first.size == size:
        _check_has_values(first, name, use)
        return Reader(
            name,
            size,
            layout,
            lambda start, stop: ArrayStore(layout, first.view(slice(start, stop)), stop - start, True),
        )

    def read(start: int, stop: int) -> Store:
        store = block(start, stop)
        if store.layout is layout:
            return store
        leaves = layout.aligned(store.layout, store.view(slice(stop - start)), f"{name}, from row {start}")
        _check_kinds(layout, leaves, name, start)
        return ArrayStore(layout, layout.concatenated([leaves]), stop - start)

    return Reader(name, size, layout, read)


def _starts_with_image(column: Column) -> bool:
    return any(cells.is_image(leaf.flat[0]) for leaf in store_from(column.rows(0, 1), None, "").leaves() if leaf.size)


def _surveyed(block: Callable[[int, int], Store], size: int, first: Layout, name: str) -> Layout:
    """The layout that holds all rows."""
    layout = None
    for start, stop in blocks_of_rows(size, first.item_bytes):
        store = block(start, stop)
        layout = layout or store.layout
        leaves = layout.aligned(store.layout, store.view(slice(stop - start)), name)
        _check_kinds(layout, leaves, name, start)
        layout = layout.with_dtypes(
            [np.promote_types(own, leaf.dtype) for own, leaf in zip(layout.dtypes, leaves, strict=True)]
        )
    return layout or first


def _check_kinds(layout: Layout, leaves: list[Array], name: str, start: int) -> None:
    """Refuse a block of text among blocks of numbers, or the other way round."""
    for dtype, leaf in zip(layout.dtypes, leaves, strict=True):
        if leaf.size and (dtype.kind == "O") != (leaf.dtype.kind == "O"):
            if cells.is_blank(leaf.flat[0]):
                raise missing(name, start)
            expected = "text" if dtype.kind == "O" else "numbers"
            raise CellError(
                f"{name}: expected {expected}, as in the rows before, found {quoted(leaf[0])} in {{row}}", start
            )


def _check_has_values(store: Store, name: str, use: Use) -> None:
    for leaf, is_opaque in zip(store.view(slice(store.size)), store.layout.opaque, strict=True):
        if use == "extra" and not is_opaque:
            cells.check_not_all_blank(leaf, name)


def _block(column: Column, name: str, space: Space | None, use: Use, start: int, stop: int) -> Store:
    rows = column.rows(start, stop)
    if isinstance(rows, Store):
        return rows
    with rows_from(start):
        store = store_from(rows, space, name)
        if not store.layout.has_objects:
            return store
        leaves = []
        for leaf, path, is_opaque in zip(store.leaves(), store.layout.paths, store.layout.opaque, strict=True):
            own, own_name = space_at(space, path), dotted(name, path)
            if isinstance(own, Ragged):
                leaf = object_array(ragged_item(item, own_name) for item in leaf)
            elif not (is_opaque or varies(own)):
                leaf = cells.interpreted(leaf, own_name, use == "name" or column.is_text)
                if use == "field" and leaf.dtype.kind == "O":
                    for place in (place for place, cell in enumerate(leaf.flat) if cell is None):
                        raise missing(own_name, place * len(leaf) // leaf.size)
                    if not column.is_text:
                        cells.check_no_printed_dicts(leaf, own_name)
            leaves.append(leaf)
        return ArrayStore(layout_of_arrays(store.layout.structure, leaves), leaves, store.size, shared=True)


def blocks_of_rows(size: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    rows = rows_per_block(row_bytes)
    return ((start, min(start + rows, size)) for start in range(0, size, rows))


def rows_per_block(row_bytes: int) -> int:
    return min(max(BLOCK_BYTES // max(row_bytes, 1), 1), _MOST_ROWS)
