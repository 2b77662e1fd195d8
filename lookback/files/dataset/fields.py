"""The fields of a dataset, which its first episodes fix, and the files that hold them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from lookback.files.dataset.arrays import ArrayFile
from lookback.files.dataset.leaves import CompressedLeaf, LeafStore, ObjectLeaf, PlainLeaf
from lookback.files.encoder import label_of
from lookback.files.packets import packet_of, value_of
from lookback.items import dtypes
from lookback.items.dtypes import DType
from lookback.items.layout import Layout
from lookback.items.precision import widened_to_space
from lookback.items.steps import extra_names
from lookback.items.structure import place
from lookback.items.values import Array
from lookback.packed.contents import Contents
from lookback.packed.state import restored_store, state_of_store
from lookback.storage.arrays import ArrayStore
from lookback.storage.compressed import CompressedStore, inner_layout, is_large
from lookback.storage.store import Store

Arrays = Mapping[str, Array]  # By the name of a file, its rows.


class Field:
    """The files of one field of a dataset. Its leaves are numbered from `first` in the names of those files."""

    def __init__(self, label: Any, layout: Layout, first: int, compress: bool) -> None:
        self.layout = layout
        self.leaves: list[PlainLeaf] = []
        for number, (leaf, path) in enumerate(zip(layout.leaves, layout.paths, strict=True), first):
            stem = f"{number}.{label_of((label, *path))}"
            if leaf.dtype.kind == "O":
                self.leaves.append(ObjectLeaf(stem, leaf))
            elif compress and is_large(leaf):
                self.leaves.append(CompressedLeaf(stem, leaf))
            else:
                self.leaves.append(PlainLeaf(stem, leaf))
        self._label = str(label)

    def store(self, arrays: Arrays, size: int) -> Store:
        """A store that reads the field's first `size` rows from the mapped `arrays`."""
        if all(type(leaf) is PlainLeaf for leaf in self.leaves):
            return ArrayStore(self.layout, [_own(leaf, arrays)[0][:size] for leaf in self.leaves], size, shared=True)
        readers = [leaf.reader(_own(leaf, arrays)) for leaf in self.leaves]
        if any(isinstance(leaf, CompressedLeaf) for leaf in self.leaves):
            return CompressedStore(self.layout, LeafStore(inner_layout(self.layout), readers, size))
        return LeafStore(self.layout, readers, size)

    def appended(self, mapped: Callable[[ArrayFile], Array], store: Store, rows: slice) -> dict[ArrayFile, Array]:
        """The values to append to each file for these rows of a store. `mapped` gives what a file has so far."""
        result: dict[ArrayFile, Array] = {}
        given = self.layout.aligned(store.layout, store.view(rows), self._label)
        for leaf, values, dtype, path in zip(self.leaves, given, self.layout.dtypes, self.layout.paths, strict=True):
            name = place(self._label, path)
            if not dtypes.holds(dtype, values, exact=True):
                raise _not_held(name, dtype, values)
            more = leaf.appended(mapped, values.astype(dtype, copy=False), name)
            result |= dict(zip(leaf.files, more, strict=True))
        return result


class Fields:
    """All fields of a dataset: one for each of `layouts`, and the last observations, with a row per episode.

    Attributes:
        by_key: With the last observations under "next_obs", which no extra can be called.
    """

    def __init__(self, layouts: dict[Any, Layout], compress: bool) -> None:
        self.layouts = layouts
        self.compress = compress
        self.by_key: dict[Any, Field] = {}
        first = 0
        for key in dict.fromkeys(["obs", "next_obs", *layouts]) if layouts else ():
            layout, label = (layouts["obs"], "last_obs") if key == "next_obs" else (layouts[key], key)
            self.by_key[key] = Field(label, layout, first, compress and key in ("obs", "next_obs"))
            first += len(layout.leaves)
        self.files = [file for field in self.by_key.values() for leaf in field.leaves for file in leaf.files]

    @cached_property
    def packet(self) -> bytes:
        states = {key: state_of_store(ArrayStore.zeros(layout, 0)) for key, layout in self.layouts.items()}
        return packet_of({"compress": self.compress, "fields": states}, "the fields")

    @property
    def has_compressed_leaves(self) -> bool:
        return any(isinstance(leaf, CompressedLeaf) for field in self.by_key.values() for leaf in field.leaves)

    def fixed_by(self, contents: Contents, compress: bool) -> Fields:
        """The fields for a dataset whose first episodes are `contents`.

        Stored floats cannot widen later, so they get the precision of their space now. Observations stay as they are,
        if earlier episodes of no steps gave them.
        """
        layouts = {key: store.layout for key, store in contents.steps.columns.items()}
        for key, label in (("obs", "observation_space"), ("action", "action_space")):
            distinct = {id(space): space for space in contents.labels.values(label)}
            for space in distinct.values():
                layouts[key] = widened_to_space(layouts[key], space)
        if not layouts["reward"].is_array:
            raise TypeError(f"reward: expected numbers that float64 holds, found {layouts['reward']}")
        layouts["reward"] = layouts["reward"].with_dtypes([np.dtype(np.float64)])
        if self.layouts:
            return Fields(layouts | {"obs": self.layouts["obs"]}, self.compress)
        if not any(contents.labels.values("is_reset")):
            raise ValueError("expected an observation in a dataset's first episodes, which fix its fields; found none")
        return Fields(layouts, self.compress or compress)

    def check_extras(self, names: list[Any]) -> None:
        if set(names) != set(extra_names(self.layouts)):
            raise ValueError(f"expected the dataset's extra fields, {extra_names(self.layouts)}; found {names}")

    def check_sizes(self, folder: str, sizes: Mapping[str, int]) -> None:
        for file in self.files:
            file.check_size(folder, sizes.get(file.name, 0))

    def mapped(self, folder: str, sizes: Mapping[str, int]) -> dict[str, Array]:
        return {file.name: file.mapped(folder, sizes[file.name]) for file in self.files}

    def checksum(self, arrays: Arrays, number: int, start: int, stop: int, before: int) -> int:
        """The CRC-32 of the episode with this number and these rows, going on from that of what came `before`."""
        for key, field in self.by_key.items():
            rows = (number, number + 1) if key == "next_obs" else (start, stop)
            for leaf in field.leaves:
                before = leaf.checksum(_own(leaf, arrays), *rows, before)
        return before


@lru_cache(maxsize=32)
def fields_in(packet: bytes) -> Fields:
    described = value_of(packet)
    layouts = {key: restored_store(state, 0, str(key)).layout for key, state in described["fields"].items()}
    return Fields(layouts, described["compress"])


def _not_held(name: str, dtype: DType, values: Array) -> ValueError:
    cure = f"To keep it, begin a new dataset whose first episode has {name} as {values.dtype}"
    if dtype.kind == "f" and dtypes.holds(dtype, values):
        cure += f"; to round it, cast it to {dtype} yourself"
    return ValueError(
        f"{name}: expected a value that {dtype} holds, as the dataset's first episodes fixed it; "
        f"found {dtypes.first_not_held(dtype, values, exact=True)}. {cure}"
    )


def _own(leaf: PlainLeaf, arrays: Arrays) -> list[Array]:
    return [arrays[file.name] for file in leaf.files]
