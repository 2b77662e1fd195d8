"""Cutting the steps on a tape into episodes."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from lookback.episodes.fields import NO_INFO
from lookback.episodes.lifecycle import ID_BYTES, set_clock
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.spaces import Space
from lookback.items.values import Array
from lookback.packed.steps import Chunks
from lookback.packed.unpacking import unpacked
from lookback.recording.tape import Tape
from lookback.recording.vector.infos import VectorInfo
from lookback.storage.arrays import ArrayStore

_ID = np.dtype(f"S{2 * ID_BYTES}")


class Ending(NamedTuple):
    """The episodes that ended at one row, with an entry for each in every array."""

    row: int
    envs: Array
    lengths: Array
    terminated: Array
    truncated: Array
    last_obs: list[Array]
    time: float
    final_info: tuple[VectorInfo | None] | None  # Their last infos, if those on the tape are the next episodes' first.


class Backlog(NamedTuple):
    """What is yet to be drained. A drain makes a new one, so that it can be undone."""

    endings: list[Ending]
    first_row: int  # The oldest row of the tape that is still needed.
    taken: Array  # Of each env's oldest episode here: how many steps have left the tape,
    ids: Array  # and if any have, its id.
    held: dict[int, list[SingleAgentEpisode]]  # By env, chunks that have left the tape but were not handed out.

    @staticmethod
    def empty(envs: int) -> Backlog:
        return Backlog([], 0, np.zeros(envs, np.int64), np.zeros(envs, _ID), {})


class Cut:
    """The chunks that leave a tape, by env and then by time.

    Args:
        t: The steps so far of each env's running episode; 0 if it has none.
        running: Whether running episodes leave too.

    Attributes:
        rest: The backlog without them.
    """

    def __init__(self, tape: Tape, backlog: Backlog, t: Array, lookback: int, running: bool) -> None:
        self._tape = tape
        self._endings = endings = list(backlog.endings)
        taken = backlog.taken.copy()
        for ending in endings if taken.any() else ():
            taken[ending.envs] = 0
        going_on = np.flatnonzero(t > taken) if running else np.zeros(0, np.intp)
        endings.append(self._as_ending(going_on, t))
        self._counts = [len(ending.envs) for ending in endings]
        envs = np.concatenate([ending.envs for ending in endings])
        self._order = np.argsort(envs, kind="stable")
        self.envs = envs[self._order]
        self.last_rows = np.repeat([ending.row for ending in endings], self._counts)[self._order]

        is_oldest = np.ones(len(envs), bool)  # Only an env's oldest episode can have been drained in part.
        is_oldest[1:] = self.envs[1:] != self.envs[:-1]
        t_started = backlog.taken[self.envs] * is_oldest
        lengths = self._column("lengths") - t_started
        flags = self._column("terminated"), self._column("truncated")
        self.chunks = Chunks(lengths, np.minimum(t_started, lookback), t_started, *flags)
        self.first_rows = self.last_rows - lengths - self.chunks.lookbacks
        self.ids = np.where(t_started > 0, backlog.ids[self.envs], new_ids(len(envs)))

        ids = backlog.ids.copy()
        ids[going_on] = self.ids[self._order >= len(envs) - len(going_on)]
        taken[going_on] = t[going_on]
        first_row = tape.row - int((t - taken).max()) - lookback
        self.rest = Backlog([], max(first_row, backlog.first_row), taken, ids, backlog.held)

    def last_obs(self) -> list[Array]:
        """The leaves of each chunk's last observation."""
        by_leaf = zip(*[ending.last_obs for ending in self._endings], strict=True)
        dtypes = self._tape.fields.stores["obs"].layout.dtypes
        return [
            np.concatenate(leaves, dtype=dtype, casting="unsafe").take(self._order, 0)
            for leaves, dtype in zip(by_leaf, dtypes, strict=True)
        ]

    def infos(self) -> list[list[Any]] | None:
        """Each chunk's infos; None if all are empty."""
        tape = self._tape
        if not tape.has_infos() and all(ending.final_info in (None, (None,)) for ending in self._endings):
            return None
        sources = np.repeat(np.arange(len(self._counts)), self._counts)[self._order]
        starts_episode = self.chunks.lookbacks == self.chunks.t_started
        columns = (self.envs, self.first_rows, self.last_rows, starts_episode, sources)
        result = []
        for env, first, last, starts, source in zip(*[column.tolist() for column in columns], strict=True):
            result.append(tape.infos_of(env, first, last, starts))
            if (final := self._endings[source].final_info) is not None:
                result[-1][-1] = NO_INFO if final[0] is None else final[0].of(env)
        return result

    def step_stores(self) -> dict[Any, ArrayStore]:
        """The tape's stores, shifted so that a step lies at the place of the observation that it starts from."""
        tape = self._tape
        stores = {}
        for name, store in tape.fields.stores.items():
            skipped = 0 if name == "obs" else tape.envs
            stores[name] = ArrayStore(store.layout, store.view(slice(skipped, None)), store.size - skipped, True)
        return stores

    def first_places(self) -> Array:
        """Where in those stores each chunk begins, lookback included. Its steps lie `tape.envs` apart."""
        return (self.first_rows - self._tape.origin) * self._tape.envs + self.envs  # type: ignore[no-any-return]

    def episodes(self, spaces: Mapping[Any, Space | None]) -> list[SingleAgentEpisode]:
        tape, chunks = self._tape, self.chunks
        if not len(self.envs):
            return []
        starts = self.first_places()
        stops = starts + (chunks.lookbacks + chunks.lengths) * tape.envs
        rows = [slice(start, stop, tape.envs) for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
        ids = self.ids.astype(str).tolist()
        episodes = unpacked(
            self.step_stores(), self.last_obs(), chunks, rows=rows, ids=ids, spaces=spaces, infos=self.infos()
        )
        began = np.take(tape.times, self.last_rows - chunks.lengths - tape.origin)
        stopped = np.repeat([ending.time for ending in self._endings], self._counts)[self._order]
        for episode, env, start, stop in zip(episodes, self.envs.tolist(), began.tolist(), stopped.tolist()):  # noqa: B905
            episode.custom_data["env_index"] = env
            set_clock(episode, start, stop)
        return episodes

    def _as_ending(self, envs: Array, t: Array) -> Ending:
        """The running episodes of these envs, as if they ended now with neither flag."""
        tape = self._tape
        no_flags = np.zeros(len(envs), bool)
        last_obs = tape.fields.stores["obs"].take(tape.places(tape.row).start + envs)
        return Ending(tape.row, envs, t[envs], no_flags, no_flags, last_obs, tape.times[-1], None)

    def _column(self, name: str) -> Array:
        return np.concatenate([getattr(ending, name) for ending in self._endings])[self._order]


def new_ids(count: int) -> Array:
    """Ids like those of `new_id`, at one system call for all."""
    return np.frombuffer(os.urandom(ID_BYTES * count).hex().encode(), _ID)


def with_held(
    held: dict[int, list[SingleAgentEpisode]], episodes: list[SingleAgentEpisode]
) -> dict[int, list[SingleAgentEpisode]]:
    """By env, the held chunks and then these."""
    by_env = {env: list(chunks) for env, chunks in held.items()}
    for episode in episodes:
        by_env.setdefault(episode.custom_data["env_index"], []).append(episode)
    return by_env


def released(
    held: dict[int, list[SingleAgentEpisode]], running: bool
) -> tuple[list[SingleAgentEpisode], dict[int, list[SingleAgentEpisode]]]:
    """The held chunks joined into episodes, and those that stay because they are running."""
    episodes: list[SingleAgentEpisode] = []
    staying: dict[int, list[SingleAgentEpisode]] = {}
    for env, chunks in sorted(held.items()):
        waits = not running and not chunks[-1].is_done
        for chunk in chunks:
            if waits and chunk.id_ == chunks[-1].id_:
                staying.setdefault(env, []).append(chunk)
            elif episodes and episodes[-1].id_ == chunk.id_:
                episodes[-1].concat_episode(chunk)
            else:
                episodes.append(chunk.fork())  # The held chunk must stay as it is until the drain is through.
    return episodes, staying
