"""Draining: cutting the rows of a rollout into episodes, and keeping track of what has yet to be handed out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from lookback.episodes.single import SingleAgentEpisode
from lookback.items.spaces import Space
from lookback.items.steps import FLAGS
from lookback.items.values import Array, copy_value, object_array
from lookback.packed.contents import Contents
from lookback.packed.conversion import unpacked
from lookback.packed.metadata import NEW_ID, LazyMetadata, Metadata, new_ids, shared
from lookback.packed.steps import Chunks, PackedSteps, ranges
from lookback.recording.infos import InfoLog, LazyInfos
from lookback.recording.notes import Notes, names_of
from lookback.recording.rollout import Rollout
from lookback.storage.arrays import ArrayStore
from lookback.storage.derived import Picked
from lookback.storage.store import Store

Held = dict[int, list[SingleAgentEpisode]]


class Endings(NamedTuple):
    """Some episodes that have ended, earliest first, with an entry for each in every array.

    They have their own last observations, infos and times, because a reset overwrites those in the rollout.

    Attributes:
        calls: The number of the call that ended the episode.
        lengths: All its steps, including those that have been drained.
    """

    envs: Array
    calls: Array
    lengths: Array
    terminated: Array
    truncated: Array
    last_obs_unknown: Array
    times: Array
    info_ids: Array
    last_obs: list[Array]

    @staticmethod
    def now(rollout: Rollout, envs: Array, lengths: Array, truncated: bool) -> Endings:
        """The running episodes of these envs, as if they ended at their newest rows."""
        rows = rollout.newest_rows(envs)
        return Endings(
            envs=envs,
            calls=rollout.newest_calls(envs),
            lengths=lengths,
            terminated=np.zeros(len(envs), bool),
            truncated=np.full(len(envs), truncated),
            last_obs_unknown=np.zeros(len(envs), bool),
            times=rollout.times[rows],
            info_ids=rollout.info_ids[rows],
            last_obs=rollout.fields.stores["obs"].take(rows),
        )

    def chosen(self, places: Array) -> Endings:
        *columns, last_obs = self
        return Endings._make([*(np.take(own, places) for own in columns), [leaf[places] for leaf in last_obs]])

    def state(self, infos: InfoLog) -> dict[str, Any]:
        return {
            "envs": self.envs,
            "calls": self.calls,
            "lengths": self.lengths,
            "terminated": self.terminated,
            "truncated": self.truncated,
            "last_obs_unknown": self.last_obs_unknown,
            "times": self.times,
            "infos": infos.infos(self.info_ids),
            "last_obs": self.last_obs,
        }

    @staticmethod
    def restored(state: Mapping[str, Any], infos: InfoLog) -> Endings:
        return Endings(
            envs=state["envs"],
            calls=state["calls"],
            lengths=state["lengths"],
            terminated=state["terminated"],
            truncated=state["truncated"],
            last_obs_unknown=state.get("last_obs_unknown", np.zeros_like(state["truncated"])),
            times=state["times"],
            info_ids=infos.add_each(state["infos"]),
            last_obs=state["last_obs"],
        )


class Undrained(NamedTuple):
    """What a collector has yet to hand out. A drain makes a new one, so that it can be undone.

    Attributes:
        endings: The episodes that have ended since the last drain.
        since: For each env, the number of its oldest call that is still needed.
        taken: For each env, how many steps of its oldest episode here were drained before.
        ids: If any were, the id of that episode.
        held: By env, chunks that have left the rollout but were not handed out. They leave when a single env's
            observations change their shape.
        notes: The labels of the episodes here, and which are discarded.
    """

    endings: list[Endings]
    since: Array
    taken: Array
    ids: Array
    held: Held
    notes: Notes

    @staticmethod
    def empty(num_envs: int) -> Undrained:
        since, taken = np.zeros((2, num_envs), np.int64)
        return Undrained([], since, taken, np.zeros(num_envs, NEW_ID), {}, Notes.none())

    def last_ended(self, envs: Array) -> tuple[Array, Array]:
        """For each env, the first call of the last of its episodes here that has ended, or -1 if none has.

        The second array says whether some of that episode was drained before.
        """
        starts, counts = np.full(len(self.taken), -1), np.zeros(len(self.taken), np.int64)
        for ended in reversed(self.endings):
            np.maximum.at(starts, ended.envs, ended.calls - ended.lengths)
            np.add.at(counts, ended.envs, 1)
            if (counts[envs] > (self.taken[envs] > 0)).all():  # No earlier episode would change the answer.
                break
        return starts[envs], (counts[envs] == 1) & (self.taken[envs] > 0)

    def state(self, infos: InfoLog) -> dict[str, Any]:
        return {
            "endings": [endings.state(infos) for endings in self.endings],
            "since": self.since,
            "taken": self.taken,
            "ids": self.ids,
            "held": {env: [chunk.get_state() for chunk in chunks] for env, chunks in self.held.items()},
            "notes": self.notes.state(),
        }

    @staticmethod
    def restored(state: Mapping[str, Any], infos: InfoLog) -> Undrained:
        return Undrained(
            endings=[Endings.restored(endings, infos) for endings in state["endings"]],
            since=state["since"],
            taken=state["taken"],
            ids=state["ids"],
            held={env: list(map(SingleAgentEpisode.from_state, chunks)) for env, chunks in state["held"].items()},
            notes=Notes.restored(state.get("notes")),
        )

    def renamed(self) -> Undrained:
        """What is undrained in a new fork, whose running episodes get new ids. It changes the held chunks."""
        ids = new_ids(len(self.ids)).copy()
        for endings in self.endings:
            ids[endings.envs] = self.ids[endings.envs]
        for env, chunks in self.held.items():
            for chunk in chunks:
                if self.taken[env] and chunk.id_ == self.ids[env].decode():
                    chunk.id_ = ids[env].decode()
        return self._replace(ids=ids)


class DrainPlan:
    """The chunks that a drain takes from a rollout, by env and then by time. Making the plan changes nothing.

    Args:
        t: The steps so far of each env's running episode; 0 if it has none.
        running: Whether the new steps of running episodes are taken too.

    Attributes:
        rest: What is undrained once they are gone.
    """

    def __init__(
        self, rollout: Rollout, infos: InfoLog, undrained: Undrained, t: Array, lookback: int, running: bool
    ) -> None:
        self._rollout = rollout
        self._infos = infos
        self._index = rollout.index()
        parts = undrained.endings
        taken = undrained.taken.copy()
        if parts:
            taken[np.concatenate([part.envs for part in parts])] = 0
        going_on = np.flatnonzero(t > taken) if running else np.zeros(0, np.intp)
        parts = [*parts, Endings.now(rollout, going_on, t[going_on], truncated=False)]
        *columns, all_last_obs = zip(*parts, strict=True)
        order = np.argsort(np.concatenate(columns[0]), kind="stable")
        last_obs = [leaf.take(order, 0) for leaf in rollout.fields.stores["obs"].layout.concatenated(all_last_obs)]
        self._ends = ends = Endings._make([*(np.concatenate(column)[order] for column in columns), last_obs])

        t_started = undrained.taken[ends.envs]
        t_started[1:][ends.envs[1:] == ends.envs[:-1]] = 0  # Only an env's oldest episode can be drained in part.
        lengths, lookbacks = ends.lengths - t_started, np.minimum(t_started, lookback)
        self._chunks = Chunks(lengths, lookbacks, t_started, ends.terminated, ends.truncated, ends.last_obs_unknown)
        self._sizes = lookbacks + lengths
        self._starts = self._index.positions(ends.envs, ends.calls - self._sizes)  # Of each one's first observation.
        self._began = rollout.times[self._index.rows(self._index.positions(ends.envs, ends.calls - lengths))]
        self._ids = np.where(t_started > 0, undrained.ids[ends.envs], new_ids(len(order)))

        ids = undrained.ids.copy()
        ids[going_on] = self._ids[order >= len(order) - len(going_on)]
        taken[going_on] = t[going_on]
        since = rollout.newest_calls(rollout.all_envs) - (t - taken) - lookback
        notes = undrained.notes
        self._labels: list[dict[str, Any] | None] = []  # Of each chunk, if any may have some.
        if not notes.is_empty:
            self._take_notes(notes)
            notes = notes.from_calls(rollout.newest_calls(rollout.all_envs) - t)
        self.rest = Undrained([], np.maximum(since, undrained.since), taken, ids, undrained.held, notes)

    def _take_notes(self, notes: Notes) -> None:
        """Leave out the chunks of discarded episodes, and look up the labels of the others."""
        ends = self._ends
        kept = notes.are_kept(ends.envs, ends.calls - ends.lengths).nonzero()[0]
        self._ends = ends = ends.chosen(kept)
        self._chunks, self._sizes, self._starts = self._chunks.chosen(kept), self._sizes[kept], self._starts[kept]
        self._began, self._ids = self._began[kept], self._ids[kept]
        self._labels = [notes.labels.get(name) for name in names_of(ends.envs, ends.calls - ends.lengths)]

    def first_calls(self) -> list[tuple[int, int]]:
        """For each chunk, its env and the number of the call with its first observation."""
        return names_of(self._ends.envs, self._ends.calls - self._chunks.lengths)

    def episodes(self, spaces: Mapping[Any, Space | None]) -> list[SingleAgentEpisode]:
        """The chunks as a list."""
        index, ends = self._index, self._ends
        if not len(ends.envs):
            return []
        infos = self._chunk_infos()
        episodes = unpacked(
            self._rollout.fields.stores,
            ends.last_obs,
            self._chunks,
            rows=index.stretches(self._starts + index.stride, self._sizes),
            obs_rows=index.stretches(self._starts, self._sizes + 1),
            ids=map(bytes.decode, self._ids),
            spaces=spaces,
            infos=infos and [LazyInfos(infos.log, infos.ids_of(chunk)) for chunk in range(len(ends.envs))],
        )
        for episode, env, start, stop in zip(episodes, ends.envs.data, self._began.data, ends.times.data, strict=True):
            episode.custom_data["env_index"] = env
            episode._start_time, episode._last_step_time = start, stop
        for episode, labels in zip(episodes, self._labels, strict=False):
            episode.custom_data.update(copy_value(labels or {}))
        return episodes

    def packed(self, spaces: Mapping[Any, Space | None], copy: bool) -> Contents:
        """The chunks as packed episodes. Without `copy` they read the rollout, and last only until its next call."""
        index, ends, count = self._index, self._ends, len(self._ends.envs)
        positions = ranges(self._starts, self._sizes, index.stride)
        obs_rows, rows = index.rows(positions), index.rows(positions + index.stride)
        columns: dict[Any, Store] = {
            name: (ArrayStore.taken if copy else Picked)(store, obs_rows if name == "obs" else rows)
            for name, store in self._rollout.fields.stores.items()
            if name not in FLAGS
        }
        own = {
            "id": self._ids,
            "env_index": ends.envs,
            "observation_space": shared(spaces["obs"], count),
            "action_space": shared(spaces["action"], count),
            "start_time": self._began,
            "last_step_time": ends.times,
        }
        metadata = Metadata(count, own | {"custom_data": object_array(self._labels)} if any(self._labels) else own)
        if infos := self._chunk_infos(obs_rows):
            metadata = LazyMetadata(metadata, infos.of, np.arange(count))
        last_obs = ArrayStore(columns["obs"].layout, ends.last_obs, count)
        return Contents(PackedSteps(columns, last_obs, self._chunks), metadata)

    def _chunk_infos(self, obs_rows: Array | None = None) -> _ChunkInfos | None:
        """The infos of the chunks; None if all are empty. A caller that has worked out `_obs_rows` passes them."""
        if not self._infos:
            return None
        ids = self._rollout.info_ids.take(self._obs_rows() if obs_rows is None else obs_rows)
        last_ids = self._ends.info_ids
        has_any = np.count_nonzero(last_ids) or np.count_nonzero(ids)
        return _ChunkInfos(self._infos.copy(), ids, self._sizes.cumsum(), last_ids) if has_any else None

    def _obs_rows(self) -> Array:
        """The rows with the observations that the chunks' steps start from."""
        return self._index.rows(ranges(self._starts, self._sizes, self._index.stride))


class _ChunkInfos(NamedTuple):
    """The ids of the infos of some chunks, and the log that has them.

    Attributes:
        ids, stops: Those beside the observations that steps start from, end to end, and where each chunk's stop.
        last_ids: Those beside the last observations.
    """

    log: InfoLog
    ids: Array
    stops: Array
    last_ids: Array

    def ids_of(self, chunk: int) -> Array:
        start = self.stops[chunk - 1] if chunk else 0
        return np.concatenate([self.ids[start : self.stops[chunk]], self.last_ids[chunk : chunk + 1]])

    def of(self, chunk: int) -> list[Any]:
        return self.log.infos(self.ids_of(chunk))


def with_held(held: Held, episodes: list[SingleAgentEpisode]) -> Held:
    """By env, the held chunks and then these episodes."""
    by_env = {env: list(chunks) for env, chunks in held.items()}
    for episode in episodes:
        by_env.setdefault(episode.custom_data["env_index"], []).append(episode)
    return by_env


def released(held: Held, running: bool) -> tuple[list[SingleAgentEpisode], Held]:
    """The held chunks joined into episodes, and the chunks that stay because their episodes are running."""
    episodes: list[SingleAgentEpisode] = []
    staying: Held = {}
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
