"""`Series`: one field of one agent, and reads of it by env step or by the agent's own steps."""

from __future__ import annotations

from bisect import bisect_left
from typing import Any, NamedTuple

import numpy as np

from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.buffers.indices import Positions, resolve, split_padding
from lookback.buffers.store import BufferStore, appended, read_many, read_one
from lookback.episodes import fields
from lookback.episodes.multi_agent.agents import naming
from lookback.episodes.multi_agent.track import ABSENT, Track


class Query(NamedTuple):
    """The arguments of a getter."""

    indices: Any
    env_steps: bool
    from_lookback: bool
    fill: Any
    one_hot: bool
    return_list: bool
    copy: bool

    def is_newest(self) -> bool:
        """Whether the query asks only for what there is at the last env step."""
        is_last = type(self.indices) is int and self.indices == -1 and not self.from_lookback
        return is_last and self.env_steps and self.fill is None


class Series(NamedTuple):
    """One field of one agent: its buffer, the env time of each item, and the value of the open step if it has one."""

    buffer: InfiniteLookbackBuffer
    times: list[int]
    pending: Any = ABSENT

    def size(self, with_pending: bool = True) -> int:
        """The number of items, lookback included."""
        return self.buffer._store.size + (with_pending and self.pending is not ABSENT)

    def position_at(self, time: int | None) -> int:
        """The position of the item of that env time, or -1."""
        if time is None:
            return -1
        position = bisect_left(self.times, time)
        return position if position < self.size() and self.times[position] == time else -1

    def read(self, positions: int | Positions, query: Query) -> Any:
        """The items at these positions. The position after the buffer's last is the open step."""
        store, spec = self.buffer._store, self.buffer._spec
        if isinstance(positions, int) and 0 <= positions < store.size and query.copy and not query.one_hot:
            return store.item(positions)
        if self.pending is not ABSENT:
            store, positions = self._with_pending(positions)
        if isinstance(positions, int):
            return read_one(store, positions, spec, query.fill, query.one_hot, query.copy)
        return read_many(store, positions, spec, query.fill, query.one_hot, query.copy)

    def _with_pending(self, positions: int | Positions) -> tuple[BufferStore, int | Positions]:
        """A store that ends with the open step, and reaches no further back than the read does."""
        store = self.buffer._store
        wanted = range(positions, positions + 1) if isinstance(positions, int) else positions
        start = int(np.min(split_padding(wanted, store.size)[0], initial=store.size))
        store = appended(store.part(start, store.size), self.pending, self.buffer._spec)
        if isinstance(positions, range):
            return store, range(positions.start - start, positions.stop - start, positions.step)
        return store, positions - start


def observations(track: Track) -> Series:
    """An agent's observations."""
    return Series(track.episode.observations, track.seen)


def infos(track: Track) -> Series:
    """An agent's infos."""
    return Series(track.episode.infos, track.seen)


def actions(track: Track) -> Series:
    """An agent's actions, with that of its open step."""
    return Series(track.episode.actions, track.seen, track.open.action if track.open else ABSENT)


def rewards(track: Track) -> Series:
    """An agent's rewards, with what its open step has earned so far."""
    return Series(track.episode.rewards, track.seen, track.hanging_total() if track.open else ABSENT)


def extra(key: Any, track: Track) -> Series | None:
    """One of an agent's extras, with that of its open step. None if the agent has no such extra."""
    buffer = track.episode.extra_model_outputs.get(key)
    pending = track.open.extras.get(key, ABSENT) if track.open else ABSENT
    if buffer is None and pending is not ABSENT:
        buffer = fields.new_field(fields.extra_name(key), None, None, track.episode.is_finalized)
    return None if buffer is None else Series(buffer, track.seen, pending)


def by_env_steps(by_agent: dict[Any, Series], query: Query, times: range, lookback: int) -> Any:
    """Read series by env step. `times` are the field's env times in this chunk, of which so many are lookback."""

    def time_at(position: int) -> int | None:
        return times[position] if 0 <= position < len(times) else None

    steps = resolve(query.indices, len(times), lookback, query.from_lookback, query.fill is not None)
    if isinstance(steps, int):
        found = _at_time(by_agent, time_at(steps), query)
        return [found] if query.return_list else found
    split_padding(steps, len(times))  # For its limit.
    wanted = [time_at(int(step)) for step in steps]
    if query.return_list:
        return [_at_time(by_agent, time, query) for time in wanted]
    result = {}
    for agent, series in by_agent.items():
        positions = np.array([series.position_at(time) for time in wanted], np.int64)
        if query.fill is None:
            positions = positions[positions >= 0]
        if len(positions):
            result[agent] = series.read(positions, query)
    return result


def by_own_steps(by_agent: dict[Any, Series], query: Query) -> dict[Any, Any]:
    """Read series by each agent's own steps. As in RLlib, an index can reach the open step, but None does not."""
    if query.return_list:
        raise ValueError("return_list=True gives a dict per env step, so it needs env_steps=True")
    result = {}
    is_padded = query.fill is not None
    for agent, series in by_agent.items():
        size = series.size(with_pending=query.indices is not None)
        try:
            positions = resolve(query.indices, size, series.buffer.lookback, query.from_lookback, is_padded)
        except IndexError as error:
            raise naming(agent, error) from None
        if isinstance(positions, int) or len(positions[:1]):
            result[agent] = series.read(positions, query)
    return result


def _at_time(by_agent: dict[Any, Series], time: int | None, query: Query) -> dict[Any, Any]:
    """The item that each agent has at one env time."""
    positions = {agent: series.position_at(time) for agent, series in by_agent.items()}
    return {a: by_agent[a].read(p, query) for a, p in positions.items() if p >= 0 or query.fill is not None}
