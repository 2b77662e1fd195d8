"""Changing a field of a dataset: setting its values, widening a leaf, or dropping it.

The leaves that change are written to new files, so readers that have mapped the old ones go on undisturbed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from lookback.batches.columns import blocks_of
from lookback.files.dataset.change import Change
from lookback.files.dataset.fields import LAST_OBS, Field
from lookback.files.dataset.leaves import PlainLeaf, Wider
from lookback.items import dtypes
from lookback.items.accessors import Leaf
from lookback.items.values import Array
from lookback.storage.store import Store

_OBJECTS_AT_ONCE = 256  # Each may be of any size.

# For a leaf's index, that leaf and some rows of the files: pairs of a mask of those rows and their values.
Values = Callable[[int, PlainLeaf, Array], list[tuple[Any, Array]]]


def blocks_for(leaf: Leaf, rows: Array) -> Iterator[Array]:
    """These rows, a few megabytes of a leaf at a time."""
    if leaf.dtype.kind == "O":
        return (rows[start : start + _OBJECTS_AT_ONCE] for start in range(0, len(rows), _OBJECTS_AT_ONCE))
    return (rows[block.start : block.stop] for block in blocks_of(range(len(rows)), [leaf]))


def can_widen(field: Field, leaf: PlainLeaf) -> bool:
    """Whether a leaf may be written anew. Observations could take hours, and rewards are as wide as they get."""
    return leaf.spec.kind == "ragged" or field.key not in ("obs", LAST_OBS, "reward")


def not_held_error(leaf: PlainLeaf, values: Array) -> ValueError:
    name, dtype = leaf.name, leaf.leaf.dtype
    found = f"{name}: expected a value that {dtype} holds"
    if name == "reward":
        return ValueError(f"{found}, found {dtypes.first_not_held(dtype, values, exact=True)}")
    field = name.removeprefix("last_")
    cure = f"To keep it, begin a new dataset whose first episode or space has {field} as {values.dtype}"
    if dtype.kind == "f" and dtypes.holds(dtype, values):
        cure += f"; to round it, cast it to {dtype} yourself"
    return ValueError(
        f"{found}, as the dataset's first episodes fixed it; "
        f"found {dtypes.first_not_held(dtype, values, exact=True)}. {cure}"
    )


def widen(change: Change, key: Any, index: int, wider: Wider) -> None:
    """Bring one leaf to a wider form, with the same values."""
    numbers, old = change.fields.new_numbers(), change.fields.by_key[key]
    stored = old.leaves[index].store(change.arrays(), _size(change, old))
    field = old.widened(index, wider, next(numbers))
    _rewrite(change, field, [index], lambda _, leaf, rows: [(slice(None), stored.take_leaf(0, rows))], numbers)


def set_column(change: Change, key: Any, store: Store, rows: Array) -> None:
    """Give these rows of the files the rows of a store. Other rows keep their values, or are blank in a new field."""
    numbers, old = change.fields.new_numbers(), change.fields.by_key.get(key)
    layout = store.layout.as_arrays
    if key == "reward":
        layout = layout.with_dtypes([np.dtype(np.float64)])
    field = Field.like(key, store, layout, numbers, change.entries if old is None else old.since)
    stored = None if old is None else change.fields.stores(change.arrays(), change.rows, change.pieces)[key]
    places = [] if old is None else field.places_in(old.layout)
    sources = np.full(change.rows, -1)
    sources[rows] = np.arange(len(rows))

    def values(index: int, leaf: PlainLeaf, block: Array) -> list[tuple[Any, Array]]:
        is_given = sources[block] >= 0
        others = block[~is_given]
        kept = leaf.blanks(len(others)) if stored is None else stored.take_leaf(places[index], others)
        return [(is_given, store.take_leaf(index, sources[block[is_given]])), (~is_given, kept)]

    _rewrite(change, field, list(range(len(field.leaves))), values, numbers)
    change.note_edit()


def drop_column(change: Change, key: Any) -> None:
    change.set_fields(change.fields.replaced({key: None}, change.fields.new_numbers()), {})
    change.note_edit()


def _rewrite(change: Change, field: Field, indices: list[int], values: Values, numbers: Iterator[int]) -> None:
    """Write these leaves of a field, which have new files, and put the field in place."""
    for index in indices:
        while (wider := _write_leaf(change, field, field.leaves[index], partial(values, index))) is not None:
            field = field.widened(index, wider, next(numbers))
    checksums = _checksums(change, field)
    change.set_fields(change.fields.replaced({field.key: field}, numbers), {field.key: checksums})


def _write_leaf(
    change: Change, field: Field, leaf: PlainLeaf, values: Callable[[PlainLeaf, Array], list[tuple[Any, Array]]]
) -> Wider | None:
    """Write all rows of a leaf. If it does not hold some, it gives up, and says which form to try next."""
    for file in leaf.files:
        change.files.create(file)
    for rows in blocks_for(leaf.leaf, np.arange(_size(change, field))):
        block = np.zeros((len(rows), *leaf.leaf.shape), leaf.leaf.dtype)
        for where, own in values(leaf, rows):
            if (wider := leaf.wider_for(own)) is not None:
                if not can_widen(field, leaf):
                    raise not_held_error(leaf, own)
                return wider
            block[where] = own
        leaf.append(change.files, block)
    return None


def _checksums(change: Change, field: Field) -> Array:
    """The checksum of each piece in a field's new files. One that was wrong in the old files stays wrong."""
    old, arrays = change.fields.by_key.get(field.key), change.arrays()
    arrays = {**arrays, **{file.name: change.files.mapped(file) for leaf in field.leaves for file in leaf.files}}
    pieces = change.connection.execute("SELECT number, first_row, rows FROM pieces ORDER BY number").fetchall()
    checksums = np.array([field.checksum(arrays, *piece) for piece in pieces], np.uint32)
    if old is not None:
        checksums ^= arrays[change.fields.checksums.name][:, list(change.fields.by_key).index(field.key)]
        checksums ^= np.array([old.checksum(arrays, *piece) for piece in pieces], np.uint32)
    return checksums


def _size(change: Change, field: Field) -> int:
    return change.pieces if field.key == LAST_OBS else change.rows
