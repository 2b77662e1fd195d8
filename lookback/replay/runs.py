"""Episodes into a ring, and back out. A run is a stretch of one episode whose steps are linked."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lookback.buffers.buffer import assemble
from lookback.buffers.writing import Field
from lookback.episodes import fields
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.selection import episode_list
from lookback.episodes.single import SingleAgentEpisode, assemble_episode
from lookback.errors import EpisodeError
from lookback.items.spaces import Space
from lookback.items.values import Array, equal
from lookback.packed.reads import Pool
from lookback.replay.ring import LOST, START, Ring
from lookback.replay.tables import CORE, Draft
from lookback.storage.arrays import Columns


class Run(NamedTuple):
    """The steps `start` to `stop` of an episode. `late` is what its last step has had of rewards that came later."""

    episode_id: Any
    start: int
    stop: int
    last: int
    is_done: bool
    late: Any = 0.0


class Chunk(NamedTuple):
    """An episode to add. `late` is the reward of an agent that is done, if its last step lies in an earlier chunk."""

    episode: SingleAgentEpisode
    late: Any = None


def chunks_of(episodes: Any) -> list[Chunk]:
    chunks = []
    for episode in episode_list(episodes):
        if not isinstance(episode, MultiAgentEpisode):
            chunks.append(Chunk(episode))
            continue
        for track in episode._tracks.values():
            is_late = track.ended is not None and track.hanging()
            chunks.append(Chunk(track.episode, track.hanging_total() if is_late else None))
    return chunks


class Runs:
    """The runs that came from episodes, and so have an id by which a later chunk finds them."""

    def __init__(self, runs: list[Run]) -> None:
        self.by_last: OrderedDict[int, Run] = OrderedDict()
        self._by_episode: dict[Any, list[Run]] = {}
        self._update({run.episode_id: [] for run in runs}, runs)

    def add(self, ring: Ring, chunks: list[Chunk]) -> None:
        self.prepare(ring, chunks)[1]()

    def prepare(self, ring: Ring, chunks: list[Chunk]) -> tuple[Draft, Callable[[], None]]:
        """Check all chunks. Gives the fields as they will be, and the function that stores the chunks."""
        self.prune(ring)
        pool, draft = Pool([chunk.episode for chunk in chunks], None, 1, "zeros"), ring.draft()
        values, observations = _checked_fields(pool, draft) if pool.episodes else ({}, [])
        plan = _Plan(ring, draft, observations)
        for chunk in chunks:
            id_ = chunk.episode.id_
            plan.add(chunk, plan.runs.setdefault(id_, list(self._by_episode.get(id_, ()))))
        return draft, partial(self._store, ring, pool, draft, values, observations, plan)

    def _store(
        self,
        ring: Ring,
        pool: Pool,
        draft: Draft,
        values: dict[Any, list[Array]],
        observations: list[Array],
        plan: _Plan,
    ) -> None:
        if pool.episodes:
            owner, step = pool.spread(pool.lengths)
            before = np.arange(len(step)) + ring.count - 1
            before[step == 0] = plan.before
            ends = np.array([run.last - ring.count for runs in plan.runs.values() for run in runs], np.int64)
            ends = np.sort(ends[ends >= 0])
            values["obs"] = [leaf.take(np.arange(len(step)) + owner, 0) for leaf in observations]
            lasts = [leaf.take(ends + owner[ends] + 1, 0) for leaf in observations]
            starts = np.array([episode.t_started for episode in pool.episodes])
            ring.append(draft.tables, values, lasts, before, starts[owner] + step, ends)
        plan.amend()
        self._update(plan.runs, [run for runs in plan.runs.values() for run in runs])
        self.prune(ring)

    def prune(self, ring: Ring) -> None:
        while self.by_last and next(iter(self.by_last)) < ring.oldest:
            run = self.by_last.popitem(last=False)[1]
            others = [other for other in self._by_episode.pop(run.episode_id) if other is not run]
            if others:
                self._by_episode[run.episode_id] = others

    def _update(self, episodes: dict[Any, Any], runs: list[Run]) -> None:
        kept = {run.last for run in runs}
        for id_ in episodes:
            for run in self._by_episode.pop(id_, ()):
                if run.last not in kept:
                    del self.by_last[run.last]
        for run in sorted(runs, key=lambda run: run.last):
            self.by_last[run.last] = run
            self._by_episode.setdefault(run.episode_id, []).append(run)


class _Plan:
    """Where each chunk of one call will go."""

    def __init__(self, ring: Ring, draft: Draft, observations: list[Array]) -> None:
        self._ring, self._draft, self._observations = ring, draft, observations
        self.runs: dict[Any, list[Run]] = {}
        self.before: list[int] = []
        self._next_id = ring.count
        self._last_rows: dict[int, int] = {}  # From a new chunk's last step to its last row of the observations.
        self._amendments: list[tuple[int, SingleAgentEpisode, Any, list[Array]]] = []

    def add(self, chunk: Chunk, runs: list[Run]) -> None:
        episode = chunk.episode
        earlier = next((run for run in runs if run.stop == episode.t_started), None)
        if not len(episode):
            if earlier is not None:
                runs[runs.index(earlier)] = self._amended(earlier, chunk)
            return
        for run in runs:
            if (
                episode.t_started < run.stop
                and episode.t > run.start
                and episode.t > (oldest := self._oldest_step(run))
            ):
                raise EpisodeError(
                    f"episode {episode.id_}: steps {episode.t_started} to {episode.t - 1} overlap steps {oldest} to "
                    f"{run.stop - 1}, which are still stored; add each chunk once"
                )
        row = self._next_id - self._ring.count + len(self.before)
        if earlier is not None:
            self._check_meets(earlier, episode, [leaf[row : row + 1] for leaf in self._observations])
            runs.remove(earlier)
        has_past = episode.t_started or episode.actions.lookback
        self.before.append(earlier.last if earlier is not None else LOST if has_past else START)
        self._next_id += len(episode)
        self._last_rows[self._next_id - 1] = row + len(episode)
        start = episode.t_started if earlier is None else earlier.start
        runs.append(Run(episode.id_, start, episode.t, self._next_id - 1, episode.is_done))

    def amend(self) -> None:
        ring = self._ring
        ring.tables = self._draft.tables
        for last, episode, reward, observation in self._amendments:
            if last >= ring.oldest:
                slot = last % ring.capacity
                ring.mark(slot, episode.is_terminated, episode.is_truncated)
                ring.tables["reward"].arrays[0][slot] += reward
                if observation and ring.next[slot] >= ring.capacity:
                    for array, leaf in zip(ring.tables["obs"].arrays, observation, strict=True):
                        array[ring.next[slot]] = leaf[0]

    def _amended(self, earlier: Run, chunk: Chunk) -> Run:
        """A chunk of no steps brings its flags, late rewards and observation to the step before it."""
        episode, late = chunk.episode, earlier.late if chunk.late is None else chunk.late
        observation = self._draft.take("obs", episode.observations[0], None) if episode.is_reset else []
        self._check_meets(earlier, episode, observation)
        self._amendments.append((earlier.last, episode, late - earlier.late, observation))
        return earlier._replace(is_done=earlier.is_done or episode.is_done, late=late)

    def _check_meets(self, earlier: Run, episode: SingleAgentEpisode, first: list[Array]) -> None:
        """`first` holds the chunk's first observation, as one row."""
        if earlier.is_done and len(episode):
            raise EpisodeError(f"episode {episode.id_} ended at step {earlier.stop}, found a chunk that goes on")
        if episode.multi_agent_episode_id is not None:
            return  # An agent's second observation replaces its first.
        ring, stored = self._ring, self._draft.tables["obs"].arrays
        is_new = earlier.last in self._last_rows
        row = self._last_rows[earlier.last] if is_new else ring.next[earlier.last % ring.capacity]
        for leaf, source, array in zip(first, self._observations if is_new else stored, stored, strict=False):
            if not equal(source[row : row + 1].astype(array.dtype), leaf.astype(array.dtype)):
                raise EpisodeError(f"episode {episode.id_}: the chunk's first observation differs from the one stored")

    def _oldest_step(self, run: Run) -> int:
        if run.last >= self._ring.count:
            return run.start
        slot = run.last % self._ring.capacity
        while self._ring.prev[slot] >= 0:
            slot = self._ring.prev[slot]
        return int(self._ring.t[slot])


def _checked_fields(pool: Pool, draft: Draft) -> tuple[dict[Any, list[Array]], list[Array]]:
    def take(name: Any, columns: Columns, count: int) -> list[Array]:
        batch = columns.layout.build([array[:count] for array in columns.arrays])
        return draft.take(name, batch, count, like=columns.layout)

    extras, count = pool.extra_names(), int(pool.lengths.sum())
    draft.check_names(extras)
    values = {name: take(name, pool.field(name), count) for name in ("action", "reward", *extras)}
    for name, flags in (("terminated", pool.terminated), ("truncated", pool.truncated)):
        values[name] = [np.zeros(count, bool)]
        values[name][0][pool.lengths.cumsum() - 1] = flags
    return values, take("obs", pool.obs, count + len(pool.lengths))


def episodes_of(ring: Ring, runs: Runs, prefix: str, spaces: dict[str, Space | None]) -> list[SingleAgentEpisode]:
    """Each run as an episode, in the order of their oldest steps."""
    slots = np.arange(ring.oldest, ring.count) % ring.capacity
    heads = np.where(ring.prev[: ring.size] >= 0, ring.prev[: ring.size], np.arange(ring.size))
    while not np.array_equal(further := heads[heads], heads):
        heads = further
    first_ids = ring.ids[heads[slots]]
    order = np.argsort(first_ids, kind="stable")
    groups = np.split(slots[order], np.flatnonzero(np.diff(first_ids[order])) + 1) if ring.size else []
    extras = [name for name in ring.tables if name not in CORE]

    def field(key: Any, name: str, rows: Array) -> Any:
        table = ring.tables[key]
        store = Columns(table.layout, [array.take(rows, 0) for array in table.arrays], len(rows))
        return assemble(store, 0, Field(name, spaces.get(key), True))

    episodes = []
    for rows in groups:
        first, last = ring.ids[rows[[0, -1]]].tolist()
        buffers = [field("obs", "observations", np.append(rows, ring.next[rows[-1]]))]
        buffers += [assemble(fields.no_infos(len(rows) + 1), 0, fields.INFOS)]
        buffers += [field("action", "actions", rows), field("reward", "rewards", rows)]
        buffers += [field(name, fields.extra_name(name), rows) for name in extras]
        terminated, truncated = (bool(ring.tables[name].arrays[0][rows[-1]]) for name in ("terminated", "truncated"))
        id_ = runs.by_last[last].episode_id if last in runs.by_last else f"{prefix}-{first}"
        episodes.append(assemble_episode(id_, buffers, extras, int(ring.t[rows[0]]), (terminated, truncated), {}))
    return episodes
