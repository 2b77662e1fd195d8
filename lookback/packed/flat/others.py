"""The columns that have no known meaning. Each becomes an extra or a label, or is named in a warning."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from lookback.errors import CorruptFileError
from lookback.items.labels import LABELS, own_value
from lookback.items.paths import dotted
from lookback.items.steps import RESERVED
from lookback.items.structure import Path
from lookback.items.values import Array, as_numbers
from lookback.packed.flat.boundaries import Boundaries
from lookback.packed.flat.columns import Column, Group, Single, cells_in
from lookback.packed.flat.marks import runs_of
from lookback.packed.flat.readers import Reader, nested, reader_of
from lookback.packed.flat.values import CellError, NoValues
from lookback.signals import is_interrupt

Kind: TypeAlias = Literal["step", "observation", "episode"]  # What a column has a row for.
KINDS: tuple[Kind, ...] = ("step", "observation", "episode")


class Fit(NamedTuple):
    """What one column could be, by its number of rows.

    Attributes:
        kinds: Empty if it cannot be used at all.
        shapes: Of its leaves, which must be the same in all tables for an extra.
    """

    kinds: frozenset[Kind]
    shapes: Any = None

    def beside(self, other: Fit) -> Fit:
        """What it could be, given that it must be the same in another table."""
        kinds = self.kinds & other.kinds
        return Fit(kinds if self.shapes == other.shapes else kinds & {"episode"}, self.shapes)


ABSENT = Fit(frozenset(["episode"]))  # Some episodes may lack a label, but none an extra.
_UNUSABLE = Fit(frozenset())


def leaves_in(column: Column, path: Path) -> Iterator[tuple[Path, Column]]:
    """The columns within one that nests in dicts, each with its path."""
    if isinstance(column, Group) and column.kind is dict:
        for key, part in column.parts.items():
            yield from leaves_in(part, (*path, key))
    else:
        yield path, column


def name_at(path: Path) -> Any:
    return dotted(path[0], path[1:]) if path[1:] else path[0]


def label_named(name: Any) -> str | None:
    """The label that a column such as `labels.task` stands for."""
    head, dot, rest = str(name).strip().partition(".")
    return rest if dot and head.lower() == LABELS else None


def fit_of(column: Column, path: Path, steps: int, observations: int, found: Boundaries) -> Fit | None:
    """What a column could be; None if it has nothing in it. One whose number of rows fits nothing is never read."""
    if isinstance(column, Single):
        return ABSENT if _value_of(column) is not None else _UNUSABLE
    sizes = {steps}, {observations}, {len(found.firsts), int(found.groups[-1]) + 1}
    kinds = frozenset(kind for kind, own in zip(KINDS, sizes, strict=True) if column.size in own)
    if not kinds:
        return _UNUSABLE
    try:
        layout = reader_of(column, str(name_at(path)), None, "extra").layout
    except NoValues:  # Only the first row may have been looked at.
        return _UNUSABLE if any(isinstance(cell, dict) and cell for cell in cells_in(column)) else None
    except CellError as error:
        raise CellError(f"{error.template}; to leave that column out, list the others in extras=", error.row) from None
    except CorruptFileError:
        raise
    except (TypeError, ValueError):
        return _UNUSABLE
    return Fit(
        kinds, dict(zip(layout.paths, [(leaf.shape, leaf.dtype.kind == "O") for leaf in layout.leaves], strict=True))
    )


def extra_reader(column: Column, path: Path, kept: list[Path]) -> Reader:
    """The reader of an extra, with only the columns at these paths within it."""
    if path in kept or not isinstance(column, Group):
        return reader_of(column, str(name_at(path)), None, "extra")
    keys = dict.fromkeys(own[len(path)] for own in kept if own[: len(path)] == path)
    return nested(str(name_at(path)), {key: extra_reader(column.parts[key], (*path, key), kept) for key in keys})


def extra_name(name: Any, taken: Any) -> Any:
    """The name of a column as an extra. One that batches use for something else gets a prefix."""
    name = label_named(name) or name
    while name in RESERVED or name in taken:
        name = f"source_{name}"
    return name


def values_by_episode(column: Column, path: Path, found: Boundaries) -> list[Any]:
    """A label's value for each episode, from one value or from a row per episode."""
    if isinstance(column, Single):
        return [_value_of(column)] * len(found.firsts)
    reader = reader_of(column, str(name_at(path)), None, "extra")
    leaves = reader.leaves(0, reader.size)
    rows = range(reader.size) if reader.size == len(found.firsts) else found.groups.tolist()
    return [own_value(reader.layout.read(leaves, row)) for row in rows]


def values_at_firsts(reader: Reader, firsts: Array) -> tuple[list[Any], bool]:
    """A label's value in the first row of each episode, and whether it changes within any."""
    rows, values = zip(*runs_of(reader), strict=True)
    return [values[at] for at in np.searchsorted(rows, firsts, "right") - 1], not np.isin(rows, firsts).all()


def _value_of(column: Single) -> Any:
    """The value as a label; None if it is no number, text or array of those."""
    try:
        value = column.value()
        value = value.decode() if isinstance(value, bytes) else value
    except Exception as error:  # Each library has its own for a value that it cannot read.
        if is_interrupt(error):
            raise
        return None
    if isinstance(value, np.ndarray) and value.dtype.kind in "SUO" and value.ndim:
        value = [own.decode(errors="replace") if isinstance(own, bytes) else own for own in value.tolist()]
    is_text = isinstance(value, str) or (isinstance(value, list) and all(isinstance(own, str) for own in value))
    return own_value(value) if is_text or as_numbers(value) is not None else None
