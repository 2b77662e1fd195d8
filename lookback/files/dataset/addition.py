"""Appending episodes to a dataset. Each chunk becomes a piece, of a new episode or of the one that it continues."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lookback.files.dataset import index
from lookback.files.dataset.change import Change
from lookback.files.dataset.columns import blocks_for, can_widen, not_held_error, widen
from lookback.files.dataset.fields import LAST_OBS
from lookback.files.dataset.index import KEPT, RECORDING, Entry, Piece
from lookback.files.dataset.leaves import VideoLeaf
from lookback.files.dataset.metadata import cells_of, cells_of_whole
from lookback.files.dataset.options import Options
from lookback.files.packets import packet_of_plain_part
from lookback.items import dtypes
from lookback.items.steps import extra_names
from lookback.items.structure import Path
from lookback.items.values import Array, equal
from lookback.packed.contents import Contents
from lookback.packed.metadata import infos_if_any
from lookback.packed.seams import has_repeated_ids
from lookback.packed.steps import PackedSteps, ranges
from lookback.storage.arrays import ArrayStore
from lookback.storage.store import FrameGroup, Store
from lookback.storage.video import Encoder

_EPISODES_AT_ONCE = 4096

Encoders = Mapping[tuple[int, Path], Encoder]  # By a chunk's index and a camera, one that has had its first frames.


class Addition:
    """Appends episodes within one change. Their metadata must be `detached`.

    Args:
        skipped: What is left out of infos and spaces, for lack of a plain form, is added to this.
    """

    def __init__(self, change: Change, options: Options, skipped: list[str]) -> None:
        self._change = change
        self._options = options
        self._skipped = skipped
        self._encoders: dict[Path, Encoder] = {}

    def add(self, contents: Contents, are_takes: Array | None = None, begun: Encoders | None = None) -> list[Entry]:
        """Append some chunks, and give the entry that each one's episode then has.

        Args:
            are_takes: A mask of the chunks whose episodes are still being recorded, and so are hidden.
        """
        change, steps, entries = self._change, contents.steps, []
        if contents.metadata.count and (not change.fields.by_key or (steps.size and not change.rows)):
            change.set_fields(change.fields.fixed_by(contents, self._options), {})
        if steps.size:
            change.fields.check_extras(extra_names(steps.columns))
        for whole in contents.parts(_EPISODES_AT_ONCE):
            is_all = len(whole) == contents.metadata.count
            own_metadata = contents.metadata if is_all else contents.metadata.chosen(whole)
            # A chunk can continue only what is in the index, so those of one episode go in one at a time.
            for part in np.split(whole, len(whole)) if has_repeated_ids(own_metadata.values("id")) else [whole]:
                first = int(part[0])
                own = contents if len(part) == contents.metadata.count else contents.selected(part)
                states = [RECORDING if are_takes is not None and are_takes[at] else KEPT for at in part]
                encoders = {(chunk - first, path): encoder for (chunk, path), encoder in (begun or {}).items()}
                entries += self._add_part(own, states, encoders)
        return entries

    def _add_part(self, contents: Contents, states: list[str], begun: Encoders) -> list[Entry]:
        change, steps = self._change, contents.steps
        facts = zip(*[column.astype(np.int64).tolist() for column in steps.chunks], strict=True)
        cells = cells_of(change.connection, contents, self._skipped)
        chunks = [
            Entry._make((-1, None, state, -1, None, change.pieces + at, 1, *own, None, cells[at], True, None))
            for at, (own, state) in enumerate(zip(facts, states, strict=True))
        ]
        earlier = self._continued(steps, chunks)
        lookbacks = np.where([entry is None for entry in earlier], steps.chunks.lookbacks, 0)
        self._append_rows(contents, lookbacks, begun)
        pieces = self._pieces(contents, chunks, earlier, lookbacks)
        arrays = change.arrays()
        checksums = [change.fields.checksums_of(arrays, piece.number, piece.first_row, piece.rows) for piece in pieces]
        change.files.append(change.fields.checksums, np.array(checksums))
        for piece in pieces:
            change.add_piece(piece)
        return list(map(self._enter, chunks, earlier))

    # Joining.

    def _continued(self, steps: PackedSteps, chunks: list[Entry]) -> list[Entry | None]:
        """For each chunk, the episode that it continues: with the same id, the next t, and the same observation."""
        connection = self._change.connection
        if not connection.execute(
            "SELECT 1 FROM entries WHERE seam IS NOT NULL AND replaced_by IS NULL LIMIT 1"
        ).fetchall():
            return [None] * len(chunks)
        found = []
        for at, chunk in enumerate(chunks):
            candidates = index.entries_where(connection, "seam = ?", index.seam_of(chunk.cell("id"), chunk.t_started))
            candidates.sort(key=lambda entry: (entry.state == RECORDING, entry.number), reverse=True)
            found.append(next((entry for entry in candidates if self._continues(steps, at, chunk, entry)), None))
        return found

    def _continues(self, steps: PackedSteps, at: int, chunk: Entry, entry: Entry) -> bool:
        is_own_take = entry.state == RECORDING and entry.recorder == self._change.recorder
        if not (is_own_take or entry.state == KEPT) or not entry.is_whole or chunk.cell("is_reset") is not None:
            return False
        if (entry.cell("id"), entry.t_started + entry.length) != (chunk.cell("id"), chunk.t_started):
            return False
        if entry.is_done:
            return chunk.is_agent and chunk.is_done and not chunk.length
        row = steps.starts[at] if chunk.length else steps.size + at
        return is_own_take or chunk.is_agent or self._is_last_observation(entry, steps.stores["obs"], np.array([row]))

    def _is_last_observation(self, entry: Entry, store: Store, row: Array) -> bool:
        """Whether a store's row equals an episode's last observation.

        Video is lossy, so frames are compared by the checksum that they had before they were encoded.
        """
        change, field = self._change, self._change.fields.by_key[LAST_OBS]
        arrays, last = change.arrays(), np.array([entry.last_piece])
        for leaf, place in zip(field.leaves, field.places_in(store.layout), strict=True):
            if not isinstance(leaf, VideoLeaf):
                stored = leaf.store(arrays, change.pieces).take_leaf(0, last)
                if not equal(stored, store.take_leaf(place, row)):
                    return False
        ((piece,),) = index.pieces_of(change.connection, [(entry.last_piece, 1)])
        return piece.last_frames is None or self._checksum_of_frames(store, row) in (None, piece.last_frames)

    def _checksum_of_frames(self, store: Store, row: Array) -> int | None:
        """The CRC-32 of one observation's frames; None if it has none, or if they come as video."""
        checksum = None
        for path in self._change.fields.cameras:
            place = store.layout.paths.index(path)
            if store.video_of(place, row) is not None:
                return None
            checksum = zlib.crc32(store.take_leaf(place, row).astype(np.uint8, copy=False).data, checksum or 0)
        return checksum

    def _enter(self, chunk: Entry, earlier: Entry | None) -> Entry:
        if earlier is None:
            return self._change.enter(chunk.with_seam(), None, chunk.state)
        return self._change.enter(
            joined(earlier, chunk), earlier, None if chunk.state == earlier.state else chunk.state
        )

    # The files.

    def _append_rows(self, contents: Contents, lookbacks: Array, begun: Encoders) -> None:
        """Append the chunks' steps, with so much of their lookback, and their last observations."""
        steps, fields = contents.steps, self._change.fields
        firsts, last_obs = steps.starts - lookbacks, contents.last_obs
        if not steps.size and not any(contents.metadata.values("is_reset")):
            last_obs = ArrayStore.zeros(fields.by_key[LAST_OBS].layout, last_obs.size)
        given = {
            key: (store, ranges(firsts, steps.stops - firsts)) for key, store in steps.columns.items() if steps.size
        }
        given[LAST_OBS] = last_obs, np.arange(last_obs.size)
        for key, (store, rows) in given.items():
            self._make_wide_enough(key, store, rows)
        for key, (store, rows) in given.items():
            field = self._change.fields.by_key[key]
            for leaf, place in zip(field.leaves, field.places_in(store.layout), strict=True):
                for block in () if isinstance(leaf, VideoLeaf) else blocks_for(leaf.leaf, rows):
                    leaf.append(self._change.files, store.take_leaf(place, block))
        obs = steps.stores["obs"] if last_obs is contents.last_obs else last_obs
        for path, (leaf, last) in fields.cameras.items():
            for at, (first, stop) in enumerate(zip(firsts.tolist(), steps.stops.tolist(), strict=True)):
                rows = np.append(np.arange(first, stop), steps.size + at)
                groups = self._groups(obs, path, rows, None if lookbacks[at] else begun.get((at, path)))
                numbers = np.concatenate([leaf.append_group(self._change.files, group) for group in groups])
                leaf.append(self._change.files, numbers[:-1])
                last.append(self._change.files, numbers[-1:])

    def _make_wide_enough(self, key: Any, store: Store, rows: Array) -> None:
        """Widen the leaves of a field that do not hold these rows of a store, or refuse the rows."""
        for at, place in enumerate(self._change.fields.by_key[key].places_in(store.layout)):
            leaf, given = self._change.fields.by_key[key].leaves[at], store.layout.leaves[place]
            if leaf.spec.kind != "ragged" and leaf.leaf.dtype in (given.dtype, dtypes.OBJECT):
                continue
            blocks = blocks_for(given, rows)
            while (block := next(blocks, None)) is not None:
                if (wider := leaf.wider_for(values := store.take_leaf(place, block))) is not None:
                    if not can_widen(self._change.fields.by_key[key], leaf):
                        raise not_held_error(leaf, values)
                    widen(self._change, key, at, wider)
                    leaf, blocks = self._change.fields.by_key[key].leaves[at], blocks_for(given, rows)

    def _groups(self, store: Store, path: Path, rows: Array, encoder: Encoder | None) -> Iterator[FrameGroup]:
        """The frames of one camera in these rows, as packets. Those that are video already are not encoded again."""
        place = store.layout.paths.index(path)
        if (found := store.video_of(place, rows)) is not None:
            yield from found[0].groups(found[1])
            return
        if encoder is None and path not in self._encoders:
            crf = self._options.crf_beside(self._change.fields.settings.crf)
            self._encoders[path] = Encoder(store.layout.leaves[place].shape, crf)
        encoder = encoder or self._encoders[path]
        left = len(rows) - encoder.count
        for block in blocks_for(store.layout.leaves[place], rows[encoder.count :]):
            for image in store.take_leaf(place, block).astype(np.uint8, copy=False):
                left -= 1
                encoder.add(image, is_last=not left)
            yield from encoder.whole_groups()

    def _pieces(
        self, contents: Contents, chunks: list[Entry], earlier: list[Entry | None], lookbacks: Array
    ) -> list[Piece]:
        """The pieces of chunks whose rows are in the files. It appends their infos."""
        change, pieces = self._change, []
        file, first_row = change.fields.infos, change.rows
        for at, (chunk, entry, lookback) in enumerate(zip(chunks, earlier, lookbacks.tolist(), strict=True)):
            start, packet = change.files.sizes[file.name], self._infos_packet(contents, at, chunk, lookback)
            if packet:
                change.files.append(file, np.frombuffer(packet, np.uint8))
            may_go_on = not chunk.is_done and chunk.cell("is_reset") is None and bool(change.fields.cameras)
            frames = self._checksum_of_frames(contents.last_obs, np.array([at])) if may_go_on else None
            rows, infos = lookback + chunk.length, (start, start + len(packet), zlib.crc32(packet))
            pieces.append(Piece(chunk.last_piece, entry and entry.last_piece, first_row, rows, *infos, frames))
            first_row += rows
        return pieces

    def _infos_packet(self, contents: Contents, at: int, chunk: Entry, lookback: int) -> bytes:
        """The infos of one chunk with so much of its lookback. Those of other chunks are not read for it."""
        infos = contents.metadata.infos_of(at)
        infos = infos and infos_if_any(infos[chunk.lookback - lookback :])
        return packet_of_plain_part(infos, f"episode {chunk.cell('id')}: infos", self._skipped) if infos else b""


def joined(earlier: Entry, later: Entry) -> Entry:
    """The entry of an episode once it has the pieces of a later chunk too."""
    whole = earlier.with_cells(cells_of_whole(earlier, later))._replace(
        last_piece=later.last_piece,
        pieces=earlier.pieces + later.pieces,
        length=earlier.length + later.length,
        terminated=earlier.terminated | later.terminated,
        truncated=earlier.truncated | later.truncated,
        last_obs_unknown=earlier.last_obs_unknown | later.last_obs_unknown,
    )
    return whole.with_seam()
