"""The steps of a vector env, stored whole, and made into episodes only when they are drained.

Row r of `obs` is what the env returned r steps after row 0. Row r of every other reel is the step from there to row
r + 1. A row is not always a step for every env (next-step autoreset), so each episode is found from its end, by its
length. Rows are numbered from the first reset; the reels hold those from `origin` on.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from lookback.buffers.buffer import assemble
from lookback.episodes.fields import INFOS, NO_INFO
from lookback.episodes.lifecycle import new_id, new_ids
from lookback.episodes.single import SingleAgentEpisode, assemble_episode
from lookback.items.spaces import Space
from lookback.items.values import Array
from lookback.recording.reel import Reel
from lookback.recording.vector.infos import VectorInfo
from lookback.storage.arrays import Columns
from lookback.storage.objects import Objects

_SPARE_ROWS = 64  # Dropping rows costs a move, so that many gather first.


class Ending(NamedTuple):
    """The episodes that ended at one row. `observations` are their last ones, if the reel's are not."""

    row: int
    envs: list[int]
    lengths: list[int]
    flags: list[tuple[bool, bool]]
    observations: list[Array] | None
    info: VectorInfo | None
    has_own_info: bool


class Tape:
    def __init__(self, num_envs: int, observation_space: Space, action_space: Space, lookback: int) -> None:
        self.num_envs, self.lookback = num_envs, lookback
        self.obs = Reel("observations", observation_space, num_envs)
        self.action = Reel("actions", action_space, num_envs)
        self.reward = Reel("rewards", None, num_envs)
        self.extras: dict[str, Reel] = {}
        self.endings: list[Ending] = []
        self.origin = 0
        self.infos: dict[int, VectorInfo] = {}
        self.reset_infos: dict[int, list[tuple[Array, VectorInfo | None]]] = {}
        # Of each env's oldest episode that is not fully drained: its id, and how many steps have left the tape.
        self._ids: list[str | None] = [None] * num_envs
        self._taken = [0] * num_envs
        self._held: dict[int, SingleAgentEpisode] = {}  # Steps that left the tape, but wait for their episode's end.

    @property
    def row(self) -> int:
        """The newest row."""
        return self.origin + self.obs.columns.size - 1

    def restart(self, mask: Array, staged: Columns, info: VectorInfo | None) -> None:
        """Put the observations of a reset, which are the staged row, in place of the newest."""
        for index in reversed(range(len(self.endings))):
            ending = self.endings[index]
            if ending.row < self.row:
                break
            if ending.observations is None:
                lasts = [array[staged.size - 2, ending.envs] for array in staged.arrays]
                self.endings[index] = ending._replace(observations=lasts)
        if staged.size > 1:
            staged.size -= 1
            for array in staged.arrays:
                array[staged.size - 1, mask] = array[staged.size, mask]
        self.obs.commit(staged)
        earlier = [] if mask.all() else self.reset_infos.get(self.row, [])
        self.reset_infos[self.row] = [(mask, info), *earlier]

    def drain(self, t: Array, is_running: Array, running: bool) -> list[SingleAgentEpisode]:
        """`t` holds the steps so far of each env's current episode, which has ended unless `is_running`."""
        by_env: list[list[SingleAgentEpisode]] = [[] for _ in range(self.num_envs)]
        ids = new_ids()
        for ending in self.endings:
            for index, env in enumerate(ending.envs):
                self._ids[env] = self._ids[env] or next(ids)
                by_env[env].append(self._finished(ending, index))
        self.endings = []
        if running or self.obs.columns.size > self.lookback + 4 * _SPARE_ROWS:
            row = self.row
            for env, steps in enumerate((t * is_running).tolist()):
                if steps > self._taken[env]:
                    self._ids[env] = self._ids[env] or next(ids)
                    self._held[env] = self._joined(env, self._chunk(env, row, steps, (False, False)))
                    self._taken[env] = steps
            self.trim(0)
        if running:
            for env, chunk in self._held.items():
                by_env[env].append(chunk)
            self._held = {}
        return [episode for episodes in by_env for episode in episodes]

    def trim(self, spare: int = _SPARE_ROWS) -> None:
        """Drop the rows that lookback and windows do not need."""
        dropped = self.action.columns.size - self.lookback
        if dropped > max(spare, self.lookback):
            self.origin += dropped
            self.obs.columns.keep_last(self.lookback + 1)
            for reel in (self.action, self.reward, *self.extras.values()):
                reel.columns.keep_last(self.lookback)
            self.infos = {row: info for row, info in self.infos.items() if row >= self.origin}
            self.reset_infos = {row: infos for row, infos in self.reset_infos.items() if row >= self.origin}

    def branch_off(self, t: Array, is_running: Array, forget: bool) -> None:
        """Give the running episodes new ids; with `forget`, take their steps as drained."""
        ended = {env for ending in self.endings for env in ending.envs}
        for env in set(range(self.num_envs)) - ended:
            self._ids[env] = new_id()
            if env in self._held:
                self._held[env].id_ = self._ids[env]
        if forget:
            self._taken = (t * is_running).tolist()

    def _finished(self, ending: Ending, index: int) -> SingleAgentEpisode:
        env = ending.envs[index]
        episode = self._chunk(env, ending.row, ending.lengths[index], ending.flags[index])
        if ending.observations is not None:
            for array, last in zip(episode.observations._store.arrays, ending.observations, strict=True):
                array[-1] = last[index]
        if ending.has_own_info:
            infos: list[Any] = episode.infos._store.arrays
            infos[-1] = NO_INFO if ending.info is None else ending.info.of(env)
        self._ids[env], self._taken[env] = None, 0
        return self._joined(env, episode) if self._held else episode

    def _joined(self, env: int, chunk: SingleAgentEpisode) -> SingleAgentEpisode:
        earlier = self._held.pop(env, None)
        if earlier is None:
            return chunk
        earlier.concat_episode(chunk)
        return earlier

    def _chunk(self, env: int, row: int, steps: int, flags: tuple[bool, bool]) -> SingleAgentEpisode:
        """What is left of the episode that has had `steps` steps at this row."""
        taken = self._taken[env]
        lookback = taken and min(self.lookback, taken)
        first = row - (steps - taken) - lookback
        start, stop = first - self.origin, row - self.origin
        infos = self._infos(env, first, row, lookback == taken)
        buffers = [
            self.obs.lane(env, start, stop + 1, lookback),
            assemble(Objects(infos, len(infos), True), lookback, INFOS),
            self.action.lane(env, start, stop, lookback),
            self.reward.lane(env, start, stop, lookback),
        ]
        for reel in self.extras.values():
            buffers.append(reel.lane(env, start, stop, lookback))
        return assemble_episode(self._ids[env], buffers, self.extras, taken, flags, {"env_index": env})

    def _infos(self, env: int, first: int, last: int, starts: bool) -> list[Any]:
        if self.infos:
            infos = [self.infos[row].of(env) if row in self.infos else NO_INFO for row in range(first, last + 1)]
        else:
            infos = [NO_INFO] * (last - first + 1)
        if starts and first in self.reset_infos:
            for mask, info in self.reset_infos[first]:
                if mask[env]:
                    infos[0] = NO_INFO if info is None else info.of(env)
                    break
        return infos
