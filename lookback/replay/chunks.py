"""Adding episodes and their chunks to a ring, each chunk linked to the one before it."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from heapq import merge
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from lookback.batches.columns import blocks_of
from lookback.batches.source import LOST, START
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.selection import episode_list
from lookback.episodes.single import SingleAgentEpisode
from lookback.errors import EpisodeError
from lookback.items.layout import layout_of_arrays
from lookback.items.steps import FLAGS, Leaves, Schema, Steps
from lookback.items.values import Array, equal
from lookback.packed.collection import EpisodeCollection
from lookback.packed.contents import Contents
from lookback.packed.conversion import packed, shared_extras
from lookback.packed.steps import Chunks, PackedSteps, ranges
from lookback.replay.append import PackedAppend
from lookback.replay.priorities import checked_masses
from lookback.replay.ring import Ring
from lookback.replay.segments import Segment, Segments
from lookback.storage.arrays import ArrayStore
from lookback.storage.store import Rows, Store


class Chunk(NamedTuple):
    """An episode to add, as far as it is stored.

    Attributes:
        is_shortened: Whether its last step is left out, for want of a successor. `length` and the flags are without it.
        late: The reward of an agent that is done, if its last step lies in an earlier chunk.
    """

    id_: Any
    length: int
    lookback: int
    t_started: int
    terminated: bool
    truncated: bool
    last_obs_unknown: bool
    is_shortened: bool
    is_agent: bool
    is_reset: bool
    late: Any = None

    @property
    def t(self) -> int:
        return self.t_started + self.length

    @property
    def is_done(self) -> bool:
        """Whether no chunk may follow it."""
        return self.terminated or self.truncated or self.is_shortened


class Block(NamedTuple):
    """Some observations, which stay in their store until they are needed: all of them might not fit in memory."""

    store: Store
    rows: Rows
    size: int

    @property
    def schema(self) -> Schema:
        return (("obs", self.store.layout),)

    def last(self, count: int) -> Block:
        """A block of only the last so many observations."""
        rows = self.rows
        return Block(
            self.store, slice(rows.stop - count, rows.stop) if isinstance(rows, slice) else rows[-count:], count
        )

    def chosen(self, places: Array) -> Block:
        """A block of only the observations at these places."""
        rows = self.rows
        return Block(self.store, rows.start + places if isinstance(rows, slice) else rows[places], len(places))

    def read(self) -> list[Array]:
        """Their leaves, to read and not to change."""
        return self.store.view(self.rows) if isinstance(self.rows, slice) else self.store.take(self.rows)


class Arrivals(NamedTuple):
    """Chunks to add."""

    chunks: list[Chunk]
    steps: PackedSteps  # Of those that have steps, with no lookback and no observations.
    observations: list[Block]  # Those of the steps,
    last_obs: list[Block]  # and the last of each chunk that has steps.
    first_obs: Callable[[int], Any]  # That of the chunk with this index.


def arrivals_of(episodes: Any, agents: Container[Any] | None) -> Arrivals:
    if isinstance(episodes, EpisodeCollection):
        return _of_contents(episodes._current())
    given = list(_with_late_rewards(episodes, agents))
    kept = [episode[:-1] if _lacks_successor(episode) else episode for episode, _ in given]
    filled = [episode for episode in kept if len(episode)]
    stores = [(episode._arrays_at("obs"), episode.actions.lookback) for episode in filled]
    return Arrivals(
        [_chunk_of(own, own is not whole, late) for own, (whole, late) in zip(kept, given, strict=True)],
        packed(filled, ["action", "reward", *shared_extras(filled)], 0),
        [Block(store, slice(lookback, store.size - 1), store.size - 1 - lookback) for store, lookback in stores],
        [Block(store, slice(store.size - 1, store.size), 1) for store, _ in stores],
        lambda index: kept[index].observations[0],
    )


def masses_of(arrivals: Arrivals, priorities: Any, alpha: float) -> Array:
    """The argument `priorities` of `add`, checked and to the power alpha."""
    shortened = sum(chunk.is_shortened for chunk in arrivals.chunks)
    each = "step"
    if shortened:
        each += f", even for the {shortened} that have no next observation, which transitions leaves out"
    return checked_masses(priorities, arrivals.steps.size + shortened, alpha, each)


def _lacks_successor(episode: SingleAgentEpisode) -> bool:
    return episode.last_obs_unknown and not episode.is_terminated and len(episode) > 0


def _with_late_rewards(episodes: Any, agents: Container[Any] | None) -> Iterator[tuple[SingleAgentEpisode, Any]]:
    for episode in episode_list(episodes):
        if not isinstance(episode, MultiAgentEpisode):
            yield episode, None
            continue
        for agent, track in episode._tracks.items():
            if agents is not None and agent not in agents:
                continue
            is_late = track.ended is not None and track.hanging()
            yield track.episode, track.hanging_total() if is_late else None


def _chunk_of(e: SingleAgentEpisode, is_shortened: bool, late: Any) -> Chunk:
    flags = e.is_terminated, e.is_truncated, e.last_obs_unknown, is_shortened
    is_agent = e.multi_agent_episode_id is not None
    return Chunk(e.id_, len(e), e.actions.lookback, e.t_started, *flags, is_agent, e.is_reset, late)


def _of_contents(contents: Contents) -> Arrivals:
    steps, metadata = contents.steps, contents.metadata
    metadata.check_whole()
    is_shortened = steps.chunks.without_successor()
    stored = steps.chunks._replace(
        lengths=steps.chunks.lengths - is_shortened,
        truncated=steps.chunks.truncated & ~is_shortened,
        last_obs_unknown=steps.chunks.last_obs_unknown & ~is_shortened,
    )
    is_agent = [team is not None for team in metadata.values("multi_agent_episode_id")]
    facts = [column.tolist() for column in (*stored, is_shortened)]
    chunks = list(map(Chunk, metadata.values("id"), *facts, is_agent, metadata.values("is_reset")))

    filled, size = stored.lengths.nonzero()[0], int(stored.lengths.sum())
    rows = None if size == steps.size else ranges(steps.starts, stored.lengths)
    own: dict[Any, Store] = {
        key: ArrayStore(store.layout, store.view(slice(size)) if rows is None else store.take(rows), size, True)
        for key, store in steps.columns.items()
        if key != "obs"
    }
    obs = steps.columns["obs"]
    parts = [slice(part.start, part.stop) for part in blocks_of(range(size), obs.layout.leaves)]
    blocks = [Block(obs, part if rows is None else rows[part], part.stop - part.start) for part in parts]
    last_obs = Block(contents.last_obs, filled, len(filled))
    if np.count_nonzero(is_shortened):
        last_rows = np.where(is_shortened[filled], steps.stops[filled] - 1, steps.size + filled)
        last_obs = Block(steps.stores["obs"], last_rows, len(filled))
    kept: Chunks = stored.chosen(filled)._replace(lookbacks=np.zeros_like(filled))
    return Arrivals(chunks, PackedSteps(own, None, kept), blocks, [last_obs], steps.first_observation)


class Seam(NamedTuple):
    """Where a chunk goes on from a step: the chunk, the row of its first step, and the id of the step before that."""

    chunk: Chunk
    row: int
    before: int


class AddChunks:
    """The plan of one call of `add`. Making it changes nothing; `write` carries it out.

    Args:
        masses: The priorities, to the power alpha, of all steps that were given. By default, the highest so far.

    Attributes:
        fields: The ring's fields as they will be.
        ids: Of all steps that were given, with -1 for those that are not stored.
    """

    def __init__(self, ring: Ring, segments: Segments, arrivals: Arrivals, masses: Array | None = None) -> None:
        segments.prune(ring.oldest)
        self._ring = ring
        self._segments = segments
        self._steps = arrivals.steps
        self._first_obs = arrivals.first_obs
        self.fields = ring.fields
        self._leaves: Leaves = {}
        self._observations = arrivals.observations
        if self._steps.size:
            self._fit(arrivals)
        self._new = Segments()  # The segments that this call makes or changes,
        self._replaced: dict[int, Segment] = {}  # and the stored ones that they take the place of.
        self._before: list[int] = []  # For each chunk with steps, the id of the step before its first.
        self._episodes: list[int] = []  # Likewise, the number of its episode.
        self._numbers: dict[int, int] = {}  # From the id of such a chunk's last step to the chunk's number.
        self._amended: dict[int, Leaves] = {}  # By id, the new values of a step that a chunk of no steps changes.
        self._seams: list[Seam] = []
        for index, chunk in enumerate(arrivals.chunks):
            if chunk.length:
                self._place(chunk)
            else:
                self._amend(chunk, index)
        self._check_seams()

        is_kept = _kept_among(arrivals.chunks)
        self.ids = np.full(len(is_kept), -1)
        self._append = append = self._planned_append() if self._steps.size else None
        self._blocks = [] if append is None else self._placed_blocks(append)
        if append is not None:
            self.ids[is_kept.nonzero()[0][append.skipped :]] = append.ids[append.skipped :]
            if masses is not None:
                append.set_masses(masses[is_kept])

    def write(self) -> None:
        self._ring.fields = self.fields
        if self._append is not None:
            self._append.write()
        for block, slots, compressed in self._blocks:
            self._ring.put("obs", slots, compressed or self._leaves_of(block))
        self._write_amendments()
        for segment in self._replaced.values():
            if segment.last not in self._new.by_last:
                self._segments.remove(segment)
        for segment in self._new.by_last.values():
            self._segments.put(segment)

    def _fit(self, arrivals: Arrivals) -> None:
        stores, ring = self._steps.stores, self._ring
        blocks = arrivals.observations + arrivals.last_obs
        schema = tuple((name, store.layout) for name, store in stores.items())
        leaves = {name: store.view(slice(self._steps.size)) for name, store in stores.items()}
        fields, leaves = ring.fitted(Steps((*blocks[0].schema, *schema), {"obs": blocks[0].read()} | leaves))
        for _ in range(2):  # A later chunk may widen the store, which must then hold the earlier ones too.
            before = fields
            for block in blocks:
                if fields.casts_of(block.schema) != []:  # Else it is known to fit, whatever its values are.
                    fields = fields.fitted(Steps(block.schema, {"obs": block.read()}), ring.new_store)[0]
            if fields is before:
                break
        del leaves["obs"]
        self.fields = fields
        last_obs = list(map(self._leaves_of, arrivals.last_obs))
        self._leaves = leaves | {"next_obs": fields.stores["obs"].layout.concatenated(last_obs)}

    def _leaves_of(self, block: Block) -> list[Array]:
        """Some observations, with their leaves in the order of the ring's."""
        return self.fields.stores["obs"].layout.aligned(block.store.layout, block.read(), "obs")

    def _nearby(self, chunk: Chunk) -> tuple[Segment | None, Segment | None]:
        """The segment that stops where this chunk starts, and the next one after that."""
        stored = self._segments.reaching(chunk.id_, chunk.t_started)
        current = (segment for segment in stored if segment.last not in self._replaced)
        both = merge(current, self._new.reaching(chunk.id_, chunk.t_started), key=lambda segment: segment.stop)
        first, second = [*islice(both, 2), None, None][:2]
        return (first, second) if first is not None and first.stop == chunk.t_started else (None, first)

    def _place(self, chunk: Chunk) -> None:
        earlier, later = self._nearby(chunk)
        if later is not None and chunk.t > later.start and chunk.t > (oldest := self._oldest_step(later)):
            raise EpisodeError(
                f"episode {chunk.id_}: steps {chunk.t_started} to {chunk.t - 1} overlap steps {oldest} to "
                f"{later.stop - 1}, which are still stored; add each chunk once"
            )
        number = len(self._before)
        row = int(self._steps.starts[number])
        if earlier is None:
            has_past = chunk.t_started or chunk.lookback
            self._before.append(LOST if has_past else START)
        else:
            if earlier.is_done:
                raise EpisodeError(f"episode {chunk.id_} ended at step {earlier.stop}, found a chunk that goes on")
            if not chunk.is_agent:  # An agent's second observation replaces its first.
                self._seams.append(Seam(chunk, row, earlier.last))
            self._before.append(earlier.last)
            self._supersede(earlier)
            self._new.remove(earlier)
        last = self._ring.count + row + chunk.length - 1
        self._numbers[last] = number
        known = earlier or self._any_segment(chunk)
        self._episodes.append(self._ring.count + row if known is None else self._episode_number(known))
        start = chunk.t_started if earlier is None else earlier.start
        self._new.put(Segment(chunk.id_, start, chunk.t, last, chunk.is_done))

    def _amend(self, chunk: Chunk, index: int) -> None:
        """A chunk of no steps brings its flags, late rewards and observation to the step before it."""
        earlier = self._nearby(chunk)[0]
        if earlier is None:
            return
        if chunk.last_obs_unknown:
            raise EpisodeError(
                f"episode {chunk.id_}: expected last_obs_unknown on the chunk that has the last step, found it on a "
                "later chunk with no steps"
            )
        late = earlier.late if chunk.late is None else chunk.late
        values = {
            "terminated": [self._value("terminated", earlier.last)[0] | chunk.terminated],
            "truncated": [self._value("truncated", earlier.last)[0] | chunk.truncated],
            "reward": [self._value("reward", earlier.last)[0] + (late - earlier.late)],
        }
        if chunk.is_reset:
            values["next_obs"] = self._first_observation(index)
            if not chunk.is_agent:
                self._check_meet([chunk], self._value("next_obs", earlier.last), values["next_obs"])
        self._amended[earlier.last] = self._amended.get(earlier.last, {}) | values
        self._supersede(earlier)
        self._new.put(earlier._replace(is_done=earlier.is_done or chunk.is_done, late=late))

    def _any_segment(self, chunk: Chunk) -> Segment | None:
        return next(chain(self._new.reaching(chunk.id_, 0), self._segments.reaching(chunk.id_, 0)), None)

    def _episode_number(self, segment: Segment) -> int:
        ring = self._ring
        if segment.last >= ring.count:
            return self._episodes[self._numbers[segment.last]]
        return int(ring.episodes[segment.last % ring.capacity])

    def _supersede(self, segment: Segment) -> None:
        if segment.last < self._ring.count:
            self._replaced[segment.last] = segment

    def _first_observation(self, index: int) -> list[Array]:
        stored = self.fields.stores["obs"].layout
        leaves = stored.split_item(self._first_obs(index), "obs")
        steps = Steps((("obs", layout_of_arrays(stored.structure, leaves)),), {"obs": leaves})
        self.fields = self.fields.fitted(steps, self._ring.new_store)[0]
        return leaves

    def _value(self, name: str, id_: int) -> list[Array]:
        """A field of the last step of a segment, as one row, as the chunks so far leave it."""
        ring = self._ring
        if name in self._amended.get(id_, ()):
            return self._amended[id_][name]
        if id_ >= ring.count:
            row = self._numbers[id_] if name == "next_obs" else id_ - ring.count
            return [leaf[row : row + 1] for leaf in self._leaves[name]]
        slot = np.array([id_ % ring.capacity])
        return ring.stores["obs"].take(ring.after(slot)) if name == "next_obs" else ring.stores[name].take(slot)

    def _check_seams(self) -> None:
        """Refuse chunks whose first observations are not those that the steps before them lead to."""
        ring = self._ring
        stored = [seam for seam in self._seams if seam.before < ring.count]
        if stored:
            chunks, rows, ids = zip(*stored, strict=True)
            last_obs = ring.stores["obs"].take(ring.after(ring.rows_of(np.array(ids))))
            self._check_meet(chunks, last_obs, self._observations_at(np.array(rows)))
        if len(stored) < len(self._seams):
            chunks, rows, ids = zip(*[seam for seam in self._seams if seam.before >= ring.count], strict=True)
            last_obs = [leaf[[self._numbers[id_] for id_ in ids]] for leaf in self._leaves["next_obs"]]
            self._check_meet(chunks, last_obs, self._observations_at(np.array(rows)))

    def _observations_at(self, rows: Array) -> list[Array]:
        """Those of the steps in these ascending rows."""
        parts, start = [], 0
        for block in self._observations:
            first, stop = rows.searchsorted([start, start + block.size])
            if first < stop:
                parts.append(self._leaves_of(block.chosen(rows[first:stop] - start)))
            start += block.size
        return self.fields.stores["obs"].layout.concatenated(parts)

    def _check_meet(self, chunks: Sequence[Chunk], last_obs: list[Array], first_obs: list[Array]) -> None:
        """The two observations have a row for each chunk."""
        for *both, dtype in zip(last_obs, first_obs, self.fields.stores["obs"].layout.dtypes, strict=True):
            last, first = (leaf.astype(dtype, copy=False) for leaf in both)
            if not equal(last, first):
                id_ = next(chunk.id_ for row, chunk in enumerate(chunks) if not equal(last[[row]], first[[row]]))
                raise EpisodeError(f"episode {id_}: the chunk's first observation differs from the one stored")

    def _oldest_step(self, segment: Segment) -> int:
        """The time of the first step of a segment that is still stored."""
        ring = self._ring
        if segment.last >= ring.count:
            return segment.start
        slot = segment.last % ring.capacity
        while ring.prev[slot] >= 0:
            slot = ring.prev[slot]
        return int(ring.t[slot])

    def _planned_append(self) -> PackedAppend:
        """The append of the steps. It leaves out their observations, which are written block by block."""
        ring, steps = self._ring, self._steps
        before = np.arange(ring.count - 1, ring.count - 1 + steps.size)
        before[steps.starts] = self._before
        ending = np.array([self._numbers[last] for last in self._new.by_last if last >= ring.count])
        leaves = self._leaves | {"next_obs": [leaf.take(ending, 0) for leaf in self._leaves["next_obs"]]}
        t = ranges(steps.chunks.t_started, steps.chunks.lengths)
        episodes = np.repeat(self._episodes, steps.chunks.lengths)
        append = PackedAppend(ring, self.fields, leaves, before, t, episodes, steps.stops[ending] - 1)
        append.mark_unknown(steps.stops[steps.chunks.last_obs_unknown] - 1)
        return append

    def _placed_blocks(self, append: PackedAppend) -> list[tuple[Block, Rows, list[Array] | None]]:
        """The observations that stay, with their slots. Unless they are compressed, the write reads them."""
        store, placed, stop = self.fields.stores["obs"], [], 0
        for block in self._observations:
            start, stop = max(stop, append.skipped), stop + block.size
            if start < stop:
                kept = block.last(stop - start)
                compressed = store.prepared(self._leaves_of(kept)) if self._ring.compress else None
                placed.append((kept, append.slots_of(slice(start, stop)), compressed))
        return placed

    def _write_amendments(self) -> None:
        ring = self._ring
        for id_, values in self._amended.items():
            if id_ < ring.oldest:
                continue
            slot = np.array([id_ % ring.capacity])
            for name in ("reward", *FLAGS):
                ring.put(name, slot, values[name])
            is_still_last = ring.after(slot)[0] >= ring.capacity
            if "next_obs" in values and is_still_last:
                ring.put("obs", ring.after(slot), values["next_obs"])


def _kept_among(chunks: list[Chunk]) -> Array:
    """For each step that was given, whether it is among those to store."""
    counts = [count for chunk in chunks for count in (chunk.length, chunk.is_shortened)]
    return np.resize([True, False], len(counts)).repeat(np.array(counts, np.int64))
