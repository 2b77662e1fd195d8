"""Cutting the steps on a tape into episodes."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from lookback.episodes.lifecycle import set_clock
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.spaces import Space
from lookback.items.steps import FLAGS
from lookback.items.values import Array, object_array
from lookback.packed.contents import Contents
from lookback.packed.labels import NEW_ID, Labels, new_ids, shared
from lookback.packed.steps import Chunks, PackedSteps, ranges
from lookback.packed.unpacking import unpacked
from lookback.recording.tape import Tape
from lookback.storage.arrays import ArrayStore
from lookback.storage.store import Store


class Endings(NamedTuple):
    """Some episodes that ended, earliest first, with an entry for each in every array."""

    rows: Array
    envs: Array
    lengths: Array
    terminated: Array
    truncated: Array
    times: Array
    last_obs: list[Array]

    @staticmethod
    def now(tape: Tape, envs: Array, t: Array, truncated: bool) -> Endings:
        """The running episodes of these envs, as if they ended at the newest row."""
        rows = np.full(len(envs), tape.row)
        flags = np.zeros(len(envs), bool), np.full(len(envs), truncated)
        last_obs = tape.fields.stores["obs"].take(tape.places(tape.row).start + envs)
        return Endings(rows, envs, t[envs], *flags, tape.times[rows - tape.origin], last_obs)


class Backlog(NamedTuple):
    """What is yet to be drained. A drain makes a new one, so that it can be undone."""

    endings: list[Endings]
    first_row: int  # The oldest row of the tape that is still needed.
    taken: Array  # Of each env's oldest episode here: how many steps have left the tape,
    ids: Array  # and if any have, its id.
    held: dict[int, list[SingleAgentEpisode]]  # By env, chunks that have left the tape but were not handed out.

    @staticmethod
    def empty(envs: int) -> Backlog:
        return Backlog([], 0, np.zeros(envs, np.int64), np.zeros(envs, NEW_ID), {})

    def state(self) -> dict[str, Any]:
        held = {env: [chunk.get_state() for chunk in chunks] for env, chunks in self.held.items()}
        return self._asdict() | {"endings": [endings._asdict() for endings in self.endings], "held": held}

    @staticmethod
    def restored(state: Mapping[str, Any]) -> Backlog:
        held = {env: list(map(SingleAgentEpisode.from_state, chunks)) for env, chunks in state["held"].items()}
        endings = [Endings(**endings) for endings in state["endings"]]
        return Backlog(endings, state["first_row"], state["taken"], state["ids"], held)

    def renamed(self) -> Backlog:
        """With new ids for the episodes that are running. It is for a new copy, whose held chunks it changes."""
        ids = new_ids(len(self.ids)).copy()
        for endings in self.endings:
            ids[endings.envs] = self.ids[endings.envs]
        for env, chunks in self.held.items():
            for chunk in chunks:
                if self.taken[env] and chunk.id_ == self.ids[env].decode():
                    chunk.id_ = ids[env].decode()
        return self._replace(ids=ids)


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
        taken = backlog.taken.copy()
        for ended in backlog.endings:
            taken[ended.envs] = 0
        going_on = np.flatnonzero(t > taken) if running else np.zeros(0, np.intp)
        parts = [*backlog.endings, Endings.now(tape, going_on, t, truncated=False)]
        columns = [np.concatenate(column) for column in zip(*[part[:-1] for part in parts], strict=True)]
        order = np.argsort(columns[1], kind="stable")
        self.last_rows, self.envs, lengths, terminated, truncated, self._times = [column[order] for column in columns]
        last_obs = tape.fields.stores["obs"].layout.concatenated([part.last_obs for part in parts])
        self.last_obs = [leaf.take(order, 0) for leaf in last_obs]

        t_started = backlog.taken[self.envs]
        # Only an env's oldest episode can have been drained in part.
        t_started[1:][self.envs[1:] == self.envs[:-1]] = 0
        self.chunks = Chunks(lengths - t_started, np.minimum(t_started, lookback), t_started, terminated, truncated)
        self.first_rows = self.last_rows - self.chunks.lengths - self.chunks.lookbacks
        self.ids = np.where(t_started > 0, backlog.ids[self.envs], new_ids(len(order)))

        ids = backlog.ids.copy()
        ids[going_on] = self.ids[order >= len(order) - len(going_on)]
        taken[going_on] = t[going_on]
        first_row = tape.row - int((t - taken).max()) - lookback
        self.rest = Backlog([], max(first_row, backlog.first_row), taken, ids, backlog.held)

    def infos(self) -> list[list[Any]] | None:
        """Each chunk's infos; None if all are empty."""
        if not self._tape.has_infos():
            return None
        chunks = self.chunks
        starts_episode = chunks.lookbacks == chunks.t_started
        columns = self.envs, self.first_rows, self.last_rows, starts_episode, chunks.terminated | chunks.truncated
        return list(map(self._tape.infos_of, *[column.tolist() for column in columns]))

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
        episodes = unpacked(
            self.step_stores(),
            self.last_obs,
            chunks,
            rows=map(slice, starts.data, stops.data, repeat(tape.envs)),
            obs_rows=map(slice, starts.data, (stops + 1).data, repeat(tape.envs)),
            ids=map(bytes.decode, self.ids),
            spaces=spaces,
            infos=self.infos(),
        )
        began = self._began()
        for episode, env, start, stop in zip(episodes, self.envs.data, began.data, self._times.data, strict=True):
            episode.custom_data["env_index"] = env
            set_clock(episode, start, stop)
        return episodes

    def packed(self, spaces: Mapping[Any, Space | None]) -> Contents:
        """The same as `episodes`, with one `take` for each leaf."""
        chunks, count = self.chunks, len(self.envs)
        rows = ranges(self.first_places(), chunks.lookbacks + chunks.lengths, self._tape.envs)
        columns: dict[Any, Store] = {
            name: ArrayStore.taken(store, rows) for name, store in self.step_stores().items() if name not in FLAGS
        }
        labels = {
            "id": self.ids,
            "env_index": self.envs,
            "observation_space": shared(spaces["obs"], count),
            "action_space": shared(spaces["action"], count),
            "start_time": self._began(),
            "last_step_time": self._times,
        }
        if (infos := self.infos()) is not None:
            labels["infos"] = object_array(infos)
        last_obs = ArrayStore(columns["obs"].layout, self.last_obs, count)
        return Contents(PackedSteps(columns, last_obs, chunks), Labels(count, labels))

    def _began(self) -> Array:
        return self._tape.times[self.last_rows - self.chunks.lengths - self._tape.origin]  # type: ignore[no-any-return]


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
