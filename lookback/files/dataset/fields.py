"""The fields of a dataset, and the files that hold them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from lookback.files.dataset.arrays import ArrayFile
from lookback.files.dataset.leaves import KINDS, Arrays, LeafSpec, PlainLeaf, VideoLeaf, Wider, ragged_entry
from lookback.files.dataset.options import Options
from lookback.files.encoder import file_name_of
from lookback.files.packets import packet_of, value_of
from lookback.items.accessors import Leaf
from lookback.items.layout import Layout
from lookback.items.precision import as_wide_as_space, widened_to_space
from lookback.items.steps import extra_names
from lookback.items.structure import Path, place
from lookback.packed.contents import Contents
from lookback.packed.state import restored_store, state_of_store
from lookback.storage.arrays import ArrayStore
from lookback.storage.compressed import is_large
from lookback.storage.derived import SideBySide
from lookback.storage.store import Store
from lookback.text import printable

LAST_OBS = "next_obs"  # The key of the last observations, which no extra can have.
_ROWS_LOOKED_AT = 256  # To tell whether a leaf of objects is ragged.


class Field:
    """The files of one field of a dataset.

    Attributes:
        since: The number of the index's first entry after the field was added. Episodes removed before then lack it.
    """

    def __init__(self, key: Any, layout: Layout, specs: list[LeafSpec], since: int = 0) -> None:
        self.key = key
        self.layout = layout
        self.specs = specs
        self.since = since
        label = "last_obs" if key == LAST_OBS else key
        self.name = str(label)
        self.leaves = [
            KINDS[spec.kind](f"{spec.number}.{file_name_of((label, *path))}", leaf, spec, place(self.name, path))
            for leaf, path, spec in zip(layout.leaves, layout.paths, specs, strict=True)
        ]

    @staticmethod
    def like(key: Any, store: Store, layout: Layout, numbers: Iterator[int], since: int = 0) -> Field:
        """A field for the items of a store, in this layout. Its leaves take the next `numbers`."""
        specs, rows = [], np.arange(min(store.size, _ROWS_LOOKED_AT))
        for index, leaf in enumerate(layout.leaves):
            entry = ragged_entry(store.take_leaf(index, rows)) if leaf.dtype.kind == "O" else None
            kind = "plain" if leaf.dtype.kind != "O" else "packets" if entry is None else "ragged"
            specs.append(LeafSpec(next(numbers), kind, entry))
        return Field(key, layout, specs, since)

    def widened(self, index: int, wider: Wider, number: int) -> Field:
        """The same field with one leaf in another form, and in new files."""
        dtypes, specs = list(self.layout.dtypes), list(self.specs)
        dtypes[index], specs[index] = wider.leaf.dtype, LeafSpec(number, wider.kind, wider.entry)
        return Field(self.key, self.layout.with_dtypes(dtypes), specs, self.since)

    def places_in(self, other: Layout) -> list[int]:
        """Where each leaf is among those of another layout. It refuses one with another structure or other shapes."""
        if other is not self.layout and {*other.paths} != {*self.layout.paths}:
            raise ValueError(printable(f"{self.name}: expected items like {self.layout}, found {other}"))
        self.layout.aligned(other, other.allocate(0), self.name)
        places = {path: index for index, path in enumerate(other.paths)}
        return [places[path] for path in self.layout.paths]

    def checksum(self, arrays: Arrays, piece: int, first_row: int, rows: int) -> int:
        """The CRC-32 of what it has of a piece, and of all else that is needed to read that."""
        start, stop = (piece, piece + 1) if self.key == LAST_OBS else (first_row, first_row + rows)
        checksum = 0
        for leaf in self.leaves:
            checksum = leaf.checksum_of_needs(arrays, start, stop, leaf.checksum(arrays, start, stop, checksum))
        return checksum


class Settings(NamedTuple):
    """What a dataset keeps of its `Options`, and the numbers of the two files that belong to no field.

    Attributes:
        checksums: The highest number that any file has. Format 1 has neither file, and so has None for both.
    """

    compress: bool
    crf: float | None = None
    infos: int | None = None
    checksums: int | None = None


class Fields:
    """All fields of a dataset. The last observations are one, with a row per piece.

    Attributes:
        infos: The file with the infos of each piece, as one packet.
        checksums: The file with a row per piece, and in it a checksum for each field.
    """

    def __init__(self, fields: list[Field], settings: Settings) -> None:
        self.by_key = {field.key: field for field in fields}
        self.settings = settings
        self.infos = ArrayFile(f"{settings.infos}.infos.npy", np.dtype(np.uint8), ())
        self.checksums = ArrayFile(f"{settings.checksums}.checksums.npy", np.dtype("<u4"), (len(fields),))
        self.cameras: dict[Path, tuple[VideoLeaf, VideoLeaf]] = {}  # Each with its last observations.
        if fields:
            obs, last_obs = self.by_key["obs"], self.by_key[LAST_OBS]
            for path, leaf, last in zip(obs.layout.paths, obs.leaves, last_obs.leaves, strict=True):
                if isinstance(leaf, VideoLeaf) and isinstance(last, VideoLeaf):
                    last.share_video_of(leaf)
                    self.cameras[path] = leaf, last
        self.files = list({file: None for field in fields for leaf in field.leaves for file in leaf.files})
        self.files += [] if settings.checksums is None else [self.infos, self.checksums]

    @cached_property
    def packet(self) -> bytes:
        def described(field: Field) -> dict[str, Any]:
            leaves = [
                [number, kind, entry and np.zeros((0, *entry.shape), entry.dtype)]
                for number, kind, entry in field.specs
            ]
            return state_of_store(ArrayStore.zeros(field.layout, 0)) | {"leaves": leaves, "since": field.since}

        compress, crf, infos, checksums = self.settings
        fields = {key: described(field) for key, field in self.by_key.items()}
        own = {"compress": compress, "crf": crf, "infos": infos, "checksums": checksums, "fields": fields}
        return packet_of(own, "the fields")

    @property
    def extras(self) -> list[Any]:
        return extra_names([key for key in self.by_key if key != LAST_OBS])

    def new_numbers(self) -> Iterator[int]:
        """Numbers that no file of this dataset has ever had."""
        used = [spec.number for field in self.by_key.values() for spec in field.specs]
        return count(max([self.settings.checksums or -1, *used]) + 1)

    def replaced(self, fields: Mapping[Any, Field | None], numbers: Iterator[int]) -> Fields:
        """These fields with some added, replaced or, for None, dropped. The checksums get a new file."""
        kept = [field for field in {**self.by_key, **fields}.values() if field is not None]
        infos = next(numbers) if self.settings.infos is None else self.settings.infos
        return Fields(kept, self.settings._replace(infos=infos, checksums=next(numbers)))

    def fixed_by(self, contents: Contents, options: Options) -> Fields:
        """The fields for a dataset whose first steps are `contents`.

        Observations stay as they are, if earlier episodes of no steps gave them.
        """
        columns, numbers = contents.steps.columns, self.new_numbers()
        layouts = {key: store.layout.as_arrays for key, store in columns.items()}
        for key, label, widened in (
            ("obs", "observation_space", as_wide_as_space),
            ("action", "action_space", widened_to_space),
        ):
            for space in {id(space): space for space in contents.metadata.values(label)}.values():
                layouts[key] = widened(layouts[key], space)
        if not layouts["reward"].is_array:
            raise TypeError(f"reward: expected numbers that float64 holds, found {layouts['reward']}")
        layouts["reward"] = layouts["reward"].with_dtypes([np.dtype(np.float64)])
        first = self if self.by_key else self._with_observations(contents, layouts["obs"], options, numbers)
        fields = [first.by_key["obs"], first.by_key[LAST_OBS]]
        fields += [Field.like(key, columns[key], layouts[key], numbers) for key in columns if key != "obs"]
        return Fields(fields, first.settings).replaced({}, numbers)

    def check_extras(self, names: list[Any]) -> None:
        if set(names) != set(self.extras):
            lacking = [name for name in self.extras if name not in names]
            hint = f"; give them {lacking[0]!r} too, or drop it with del dataset[{lacking[0]!r}]" if lacking else ""
            raise ValueError(printable(f"expected the dataset's extra fields, {self.extras}; found {names}{hint}"))

    def check_sizes(self, folder: str, sizes: Mapping[str, int]) -> None:
        for file in self.files:
            file.check_size(folder, sizes[file.name])

    def mapped(self, folder: str, sizes: Mapping[str, int]) -> Arrays:
        return {file.name: file.mapped(folder, sizes[file.name]) for file in self.files}

    def checksums_of(self, arrays: Arrays, piece: int, first_row: int, rows: int) -> list[int]:
        """A piece's row in the file of checksums, as its bytes now give it."""
        return [field.checksum(arrays, piece, first_row, rows) for field in self.by_key.values()]

    def stores(self, arrays: Arrays, rows: int, pieces: int) -> dict[Any, Store]:
        """For each field, a store of so many rows of its files, in their own order."""
        videos = {leaf: video for pair in self.cameras.values() for video in [pair[0].video(arrays)] for leaf in pair}
        stores: dict[Any, Store] = {}
        for key, field in self.by_key.items():
            size = pieces if key == LAST_OBS else rows
            if all(type(leaf) is PlainLeaf for leaf in field.leaves):
                plain = [arrays[leaf.files[0].name][:size] for leaf in field.leaves]
                stores[key] = ArrayStore(field.layout, plain, size, shared=True)
                continue
            own = [
                leaf.store(arrays, size, videos[leaf]) if isinstance(leaf, VideoLeaf) else leaf.store(arrays, size)
                for leaf in field.leaves
            ]
            stores[key] = SideBySide(field.layout, own, size)
        return stores

    def _with_observations(
        self, contents: Contents, layout: Layout, options: Options, numbers: Iterator[int]
    ) -> Fields:
        """Fields that have only the observations of a dataset's first episodes."""
        if not any(contents.metadata.values("is_reset")):
            raise ValueError("expected an observation in a dataset's first episodes, which fix its fields; found none")
        store, compress = contents.steps.stores["obs"], self.settings.compress or options.compress
        cameras = options.cameras(layout)
        if options.video is None:  # Frames that come as video stay so.
            none = np.zeros(0, np.int64)
            cameras = [path for index, path in enumerate(layout.paths) if store.video_of(index, none) is not None]

        def stored(spec: LeafSpec, leaf: Leaf, path: Path) -> LeafSpec:
            return spec._replace(
                kind="video" if path in cameras else "lz4" if compress and is_large(leaf) else spec.kind
            )

        fields = []
        for key in ("obs", LAST_OBS):
            specs = Field.like(key, store, layout, numbers).specs
            fields.append(Field(key, layout, list(map(stored, specs, layout.leaves, layout.paths))))
        return Fields(fields, Settings(compress, options.crf_beside(None) if cameras else None))


@lru_cache(maxsize=32)
def fields_in(packet: bytes) -> Fields:
    described = value_of(packet)
    states = described["fields"]
    layouts = {key: restored_store(state, 0, str(key)).layout for key, state in states.items()}
    if "checksums" not in described:
        return _of_format_1(layouts, described["compress"])
    fields = []
    for key, state in states.items():
        specs = [
            LeafSpec(number, kind, None if example is None else Leaf(example.dtype, example.shape[1:]))
            for number, kind, example in state["leaves"]
        ]
        fields.append(Field(key, layouts[key], specs, state["since"]))
    return Fields(fields, Settings(described["compress"], described["crf"], described["infos"], described["checksums"]))


def _of_format_1(layouts: dict[Any, Layout], compress: bool) -> Fields:
    """Format 1 numbers its leaves in turn, and their kinds follow from their dtypes and sizes."""
    fields, numbers = [], count()
    for key in dict.fromkeys(["obs", LAST_OBS, *layouts]) if layouts else ():
        layout, may_compress = layouts["obs" if key == LAST_OBS else key], compress and key in ("obs", LAST_OBS)
        kinds = [
            "packets" if leaf.dtype.kind == "O" else "lz4" if may_compress and is_large(leaf) else "plain"
            for leaf in layout.leaves
        ]
        fields.append(Field(key, layout, [LeafSpec(next(numbers), kind) for kind in kinds]))
    return Fields(fields, Settings(compress))
