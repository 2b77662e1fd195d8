"""Reading and overwriting the fields of a multi-agent episode, by env step or by each agent's own steps."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from lookback.buffers import reading, writing
from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.buffers.indexing import Positions, resolve, split_padding
from lookback.episodes import fields
from lookback.episodes.lifecycle import Episode, mapping
from lookback.episodes.multi_agent.track import ABSENT, Track
from lookback.episodes.single import SingleAgentEpisode
from lookback.errors import EpisodeError


class _Query(NamedTuple):
    indices: Any
    env_steps: bool
    from_lookback: bool
    fill: Any
    one_hot: bool
    return_list: bool
    copy: bool


class _Series(NamedTuple):
    """One field of one agent: its buffer, the env time of each item, and the value of the open step if it has one."""

    buffer: InfiniteLookbackBuffer
    times: list[int]
    pending: Any = ABSENT

    def position_at(self, time: int) -> int:
        """The position of the item of that env time, or -1."""
        position = bisect_left(self.times, time)
        known = position < self.buffer._store.size + (self.pending is not ABSENT)
        return position if known and self.times[position] == time else -1

    def read(self, positions: int | Positions, query: _Query) -> Any:
        store, field = self.buffer._store, self.buffer._field
        if isinstance(positions, int) and 0 <= positions < store.size and query.copy and not query.one_hot:
            return store.item(positions)
        if self.pending is not ABSENT:
            store, positions = self._with_pending(positions)
        if isinstance(positions, int):
            return reading.read_one(store, positions, field, query.fill, query.one_hot, query.copy)
        return reading.read(store, positions, field, query.fill, query.one_hot, query.copy)

    def _with_pending(self, positions: int | Positions) -> tuple[writing.Store, int | Positions]:
        """A store that ends with the open step, and reaches no further back than the read does."""
        store = self.buffer._store
        wanted = range(positions, positions + 1) if isinstance(positions, int) else positions
        start = int(np.min(split_padding(wanted, store.size)[0], initial=store.size))
        store = writing.appended(store.part(start, store.size), self.pending, self.buffer._field)
        if isinstance(positions, range):
            return store, range(positions.start - start, positions.stop - start, positions.step)
        return store, positions - start


def _observations(track: Track) -> _Series:
    return _Series(track.episode.observations, track.seen)


def _infos(track: Track) -> _Series:
    return _Series(track.episode.infos, track.seen)


def _actions(track: Track) -> _Series:
    return _Series(track.episode.actions, track.seen, track.open.action if track.open else ABSENT)


def _rewards(track: Track) -> _Series:
    return _Series(track.episode.rewards, track.seen, track.hanging_total() if track.open else ABSENT)


def extra_series(key: Any, track: Track) -> _Series | None:
    buffer = track.episode.extra_model_outputs.get(key)
    pending = track.open.extras.get(key, ABSENT) if track.open else ABSENT
    if buffer is None and pending is not ABSENT:
        buffer = fields.new_field(fields.extra_name(key), None, None, track.episode.is_finalized)
    return None if buffer is None else _Series(buffer, track.seen, pending)


class AgentAccess(Episode):
    """The getters and setters of `MultiAgentEpisode`.

    A getter gives a dict by agent, for all agents or those in `agent_ids`. Indices count env steps, and an agent with
    nothing at a step is left out of it, or gets the `fill`. With `env_steps=False` they count each agent's own steps.
    With `return_list=True` the result is a list with one such dict per env step. Other arguments are the buffer's.
    """

    __slots__ = ("_lookback", "_tracks", "agent_episodes", "env_t", "env_t_started")

    agent_episodes: dict[Any, SingleAgentEpisode]
    env_t: int
    env_t_started: int
    _lookback: int
    _tracks: dict[Any, Track]

    def get_observations(
        self,
        indices: Any = None,
        agent_ids: Any = None,
        *,
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        one_hot_discrete: bool = False,
        return_list: bool = False,
        copy: bool = True,
    ) -> Any:
        """Observations by agent. Env step 0 holds those of the reset."""
        query = _Query(indices, env_steps, neg_index_as_lookback, fill, one_hot_discrete, return_list, copy)
        if type(indices) is int and agent_ids is None and fill is None and query == _LATEST:
            now = self.env_t  # Actors ask for this on every step.
            return {
                agent: track.episode.observations._store.item(len(track.seen) - 1)
                for agent, track in self._tracks.items()
                if track.seen and track.seen[-1] == now
            }
        return self._get(self._series(_observations, agent_ids), 1, query)

    def get_infos(
        self,
        indices: Any = None,
        agent_ids: Any = None,
        *,
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        return_list: bool = False,
        copy: bool = True,
    ) -> Any:
        """Infos by agent, one for each observation."""
        query = _Query(indices, env_steps, neg_index_as_lookback, fill, False, return_list, copy)
        return self._get(self._series(_infos, agent_ids), 1, query)

    def get_actions(
        self,
        indices: Any = None,
        agent_ids: Any = None,
        *,
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        one_hot_discrete: bool = False,
        return_list: bool = False,
        copy: bool = True,
    ) -> Any:
        """Actions by agent, each at the env step of the observation that it answers. Open steps are included."""
        query = _Query(indices, env_steps, neg_index_as_lookback, fill, one_hot_discrete, return_list, copy)
        return self._get(self._series(_actions, agent_ids), 0, query)

    def get_rewards(
        self,
        indices: Any = None,
        agent_ids: Any = None,
        *,
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        return_list: bool = False,
        copy: bool = True,
    ) -> Any:
        """The reward of each step, at the env step of its observation. An open step shows what it has earned so far."""
        query = _Query(indices, env_steps, neg_index_as_lookback, fill, False, return_list, copy)
        return self._get(self._series(_rewards, agent_ids), 0, query)

    def get_extra_model_outputs(
        self,
        key: Any = None,
        indices: Any = None,
        agent_ids: Any = None,
        *,
        env_steps: bool = True,
        neg_index_as_lookback: bool = False,
        fill: Any = None,
        return_list: bool = False,
        copy: bool = True,
    ) -> Any:
        """The extra field `key` of the agents that have it; with no key, a dict of all of each agent's."""
        query = _Query(indices, env_steps, neg_index_as_lookback, fill, False, return_list, copy)
        keys: dict[Any, Any] = {}
        for track in self._tracks.values():
            keys.update(track.episode.extra_model_outputs)
            keys.update(track.open.extras if track.open else {})

        def of(key: Any) -> Any:
            return self._get(self._series(lambda track: extra_series(key, track), agent_ids), 0, query)

        if key is not None:
            if key not in keys and any(track.acted for track in self._tracks.values()):
                raise KeyError(f"no agent of episode {self.id_} has the extra output {key!r}, only {list(keys)}")
            return of(key)
        result = self._get({}, 0, query)
        for name in keys:
            found = of(name)
            for merged, by_agent in zip(result, found, strict=True) if return_list else [(result, found)]:
                for agent, value in by_agent.items():
                    merged.setdefault(agent, {})[name] = value
        return result

    def set_observations(self, *, new_data: Any, at_indices: Any = None, neg_index_as_lookback: bool = False) -> None:
        """Overwrite observations from a dict by agent. Indices count each agent's own closed steps, in every setter."""
        self._set(new_data, lambda e, data: e.observations._prepare_set(data, at_indices, neg_index_as_lookback))

    def set_actions(self, *, new_data: Any, at_indices: Any = None, neg_index_as_lookback: bool = False) -> None:
        """Overwrite actions from a dict by agent."""
        self._set(new_data, lambda e, data: e.actions._prepare_set(data, at_indices, neg_index_as_lookback))

    def set_rewards(self, *, new_data: Any, at_indices: Any = None, neg_index_as_lookback: bool = False) -> None:
        """Overwrite rewards from a dict by agent."""
        self._set(new_data, lambda e, data: e.rewards._prepare_set(data, at_indices, neg_index_as_lookback))

    def set_extra_model_outputs(
        self, *, key: Any, new_data: Any, at_indices: Any = None, neg_index_as_lookback: bool = False
    ) -> None:
        """Overwrite or add an extra field from a dict by agent."""
        self._set(new_data, lambda e, data: e._prepare_set_extra(key, data, at_indices, neg_index_as_lookback))

    def _set(self, new_data: Any, prepare: Callable[[SingleAgentEpisode, Any], Callable[[], None]]) -> None:
        writes = []
        for agent, data in mapping(new_data, "new_data").items():
            if agent not in self.agent_episodes:
                raise KeyError(f"episode {self.id_} has no agent {agent!r}, only {list(self.agent_episodes)}")
            try:
                writes.append(prepare(self.agent_episodes[agent], data))
            except NAMED_ERRORS as error:
                raise naming(agent, error) from None
        for write in writes:
            write()

    def _series(self, of: Callable[[Track], _Series | None], agent_ids: Any) -> dict[Any, _Series]:
        agents = self.agent_episodes if agent_ids is None else agent_list(agent_ids, self._tracks)
        found = ((agent, of(self._tracks[agent])) for agent in agents if agent in self.agent_episodes)
        return {agent: series for agent, series in found if series is not None}

    def _get(self, by_agent: dict[Any, _Series], more: int, query: _Query) -> Any:
        """`more` is 1 for the fields that have one more item than there are steps."""
        if not query.env_steps:
            if query.return_list:
                raise ValueError("return_list=True gives a dict per env step, so it needs env_steps=True")
            return _by_own_steps(by_agent, query)
        if not self.agent_episodes:
            return [] if query.return_list else {}
        origin = self.env_t_started - self._lookback
        size = self.env_t - origin + more
        steps = resolve(query.indices, size, self._lookback, query.from_lookback, query.fill is not None)
        if isinstance(steps, int):
            found = _at_time(by_agent, origin + steps if 0 <= steps < size else None, query)
            return [found] if query.return_list else found
        split_padding(steps, size)  # For its limit.
        times = [origin + int(step) if 0 <= step < size else None for step in steps]
        if query.return_list:
            return [_at_time(by_agent, time, query) for time in times]
        result = {}
        for agent, series in by_agent.items():
            positions = np.array([-1 if time is None else series.position_at(time) for time in times], np.int64)
            positions = positions if query.fill is not None else positions[positions >= 0]
            if len(positions):
                result[agent] = series.read(positions, query)
        return result


_LATEST = _Query(-1, True, False, None, False, False, True)
NAMED_ERRORS = (IndexError, TypeError, ValueError)


def naming(agent: Any, error: Exception) -> Exception:
    """The same error, with the agent that it is about."""
    kind = next(kind for kind in (EpisodeError, *NAMED_ERRORS) if isinstance(error, kind))
    return kind(f"agent {agent!r}: {error}").with_traceback(error.__traceback__)


def agent_list(agent_ids: Any, known: Iterable[Any]) -> list[Any]:
    """One id or several as a list. A tuple is one id if an agent has it."""
    if isinstance(agent_ids, (str, bytes)) or not isinstance(agent_ids, Iterable):
        return [agent_ids]
    return [agent_ids] if isinstance(agent_ids, tuple) and agent_ids in known else list(agent_ids)


def _at_time(by_agent: dict[Any, _Series], time: int | None, query: _Query) -> dict[Any, Any]:
    positions = {agent: -1 if time is None else series.position_at(time) for agent, series in by_agent.items()}
    return {a: by_agent[a].read(p, query) for a, p in positions.items() if p >= 0 or query.fill is not None}


def _by_own_steps(by_agent: dict[Any, _Series], query: _Query) -> dict[Any, Any]:
    result = {}
    for agent, series in by_agent.items():
        # As in RLlib, an index can reach the open step, but a read of everything gives the closed ones.
        size = series.buffer._store.size + (series.pending is not ABSENT and query.indices is not None)
        try:
            positions = resolve(
                query.indices, size, series.buffer._lookback, query.from_lookback, query.fill is not None
            )
        except IndexError as error:
            raise naming(agent, error) from None
        if isinstance(positions, int) or (bool(positions) if isinstance(positions, range) else len(positions)):
            result[agent] = series.read(positions, query)
    return result
