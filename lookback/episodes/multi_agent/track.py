"""One agent within a multi-agent episode: its closed steps, its open step, and the env times of both."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lookback.arguments import integer
from lookback.buffers.indexing import integer_array
from lookback.episodes import fields
from lookback.episodes.lifecycle import mapping
from lookback.episodes.multi_agent.env_step import EnvStep, Flags
from lookback.episodes.single import Change, SingleAgentEpisode
from lookback.errors import EpisodeError
from lookback.items.values import copy_value, equal
from lookback.states import restored
from lookback.storage.arrays import Columns

Commit: TypeAlias = Callable[[], None]

ABSENT: Any = object()  # None may be an observation or an action.
_TIME = itemgetter(0)


class OpenStep(NamedTuple):
    """An action that waits for its agent's next observation."""

    action: Any
    extras: dict[Any, Any]


class Replaced(NamedTuple):
    """An observation from time `seen`, which a second one took the place of at `time`."""

    time: int
    seen: int
    observation: Any
    info: Any


class Track:
    """All that is known of one agent, with enough times to rebuild it as it was at any env step.

    A cut is then a slice at the end. Times count env steps from the start of the whole episode, and the lists cover
    the lookback too.

    Attributes:
        arrived: When each observation came, and so closed the step before it.
        seen: When each was last replaced by a second one; else the same.
        acted: The env step of each action, the open one included.
        waited: (time, reward) for each reward that did not come with the observation that closed its step.
        replaced: The observations that were replaced within this chunk.
        ended: When the agent was done, or None.
    """

    __slots__ = ("acted", "arrived", "ended", "episode", "open", "replaced", "seen", "waited")

    def __init__(self, episode: SingleAgentEpisode) -> None:
        self.episode = episode
        self.arrived: list[int] = []
        self.seen: list[int] = []
        self.acted: list[int] = []
        self.waited: list[tuple[int, Any]] = []
        self.replaced: list[Replaced] = []
        self.open: OpenStep | None = None
        self.ended: int | None = None

    def hanging(self) -> list[Any]:
        """The rewards that no closed step has taken."""
        return [reward for _, reward in self.waited[self._first_hanging() :]]

    def hanging_total(self) -> Any:
        rewards = self.hanging()
        if rewards:
            return sum(rewards[1:], copy_value(rewards[0]))
        store = self.episode.rewards._store  # A zero of the rewards' own type leaves their dtype alone.
        return store.layout.read(store.layout.allocate(1), 0) if isinstance(store, Columns) else 0.0

    def is_known_at(self, time: int) -> bool:
        times = [*self.arrived[:1], *map(_TIME, self.waited[:1]), self.ended]
        return any(t is not None and t <= time for t in times)

    def stage(self, agent: Any, step: EnvStep, time: int) -> Commit:
        """Check what the env step that ends at `time` holds for this agent."""
        observation, action = step.observations.get(agent, ABSENT), step.actions.get(agent, ABSENT)
        reward, extras = step.rewards.get(agent, ABSENT), step.extras.get(agent)
        flags = step.ends.get(agent, step.ends_all) if self.ended is None else None
        if self.ended is not None and (observation is not ABSENT or action is not ABSENT):
            raise EpisodeError(f"it is done, so it cannot {'observe' if action is ABSENT else 'act'}")
        if action is not ABSENT:
            if self.open is not None or not self.arrived:
                raise EpisodeError(
                    f"it cannot act: it has not observed {'since its last action' if self.open else 'yet'}"
                )
        elif extras:
            raise EpisodeError(f"it has the extra outputs {list(extras)}, but no action")
        elif self.open is not None:
            action, extras = self.open
        if action is ABSENT or (observation is ABSENT and not flags):
            opened = None
            if action is not ABSENT and self.open is None:
                self.episode._stage_action(action, extras, step.later)
                opened = OpenStep(copy_value(action), copy_value(mapping(extras, "extra_model_outputs")))
            return self._stage_wait(time, observation, opened, reward, step.infos.get(agent), flags)
        if observation is ABSENT:
            observation = self.episode.observations[-1]
        if reward is ABSENT or self.waited:
            reward = self._with_hanging(reward)
        if step.closing:
            extras = {**(extras or {}), **step.closing(agent)}
        change = self.episode._stage_step(observation, action, reward, extras)
        return partial(self._close, time, change, fields.own_info(step.infos.get(agent)), flags)

    def _with_hanging(self, reward: Any) -> Any:
        if reward is ABSENT:
            return self.hanging_total()
        return self.hanging_total() + self._summand(reward) if self._first_hanging() < len(self.waited) else reward

    def _summand(self, reward: Any) -> Any:
        """A reward that has the shape of those that it may be added to."""
        reward, store = fields.summand(reward), self.episode.rewards._store
        last = self.waited[-1][1] if self.waited else store.item(store.size - 1) if store.size else reward
        if getattr(reward, "shape", ()) != getattr(last, "shape", ()):
            raise ValueError(f"reward: expected shape {np.shape(last)}, found {np.shape(reward)}")
        return reward

    def _close(self, time: int, change: Change | None, info: Any, flags: Flags | None) -> None:
        self.episode._commit_step(change, info)
        if self.open is None:
            self.acted.append(time - 1)
        self.open = None
        self.arrived.append(time)
        self.seen.append(time)
        if flags:
            self._end(time, flags)

    def _stage_wait(
        self, time: int, observation: Any, opened: OpenStep | None, reward: Any, info: Any, flags: Flags | None
    ) -> Commit:
        """An env step in which no step of this agent closes."""
        episode = self.episode
        reward = 0 if reward is ABSENT else self._summand(reward)
        writes: list[Commit] = []
        if observation is not ABSENT and self.arrived:
            writes = [episode.observations._prepare_set(observation, -1, False)]
            writes.append(episode.infos._prepare_set(fields.own_info(info), -1, False))
        elif observation is not ABSENT:
            writes = [partial(episode._commit, episode._stage_observation(observation, info))]

        def commit() -> None:
            if writes and self.arrived:
                self.replaced.append(Replaced(time, self.seen[-1], episode.observations[-1], episode.infos[-1]))
            for write in writes:
                write()
            if writes:
                self.arrived = self.arrived or [time]
                self.seen[-1:] = [time]
            if opened is not None:
                self.open = opened
                self.acted.append(time - 1)
            if isinstance(reward, np.ndarray) or reward:
                self.waited.append((time, reward))
            if flags and self.ended is None:
                self._end(time, flags)
            self._settle()

        return commit

    def _end(self, time: int, flags: Flags) -> None:
        self.ended = time
        self.episode.is_terminated, self.episode.is_truncated = flags

    def _settle(self) -> None:
        """An agent that is done takes no next step, so what hangs goes to its last, if this chunk has that."""
        if self.ended is not None and len(self.episode):
            for reward in self.hanging():
                self.episode.rewards[-1] = fields.summand(self.episode.rewards[-1]) + reward
            del self.waited[self._first_hanging() :]

    def _first_hanging(self) -> int:
        return self._first_waited(len(self.arrived) - 1)

    def _first_waited(self, position: int) -> int:
        """The first waited reward of the step from this observation. The earliest step has all before it too."""
        return bisect_right(self.waited, self.arrived[position], key=_TIME) if position > 0 else 0

    def part(self, start: int, stop: int, lookback: int) -> Track:
        """The steps that close after `start` and by `stop`, as they stood at `stop`."""
        episode, offset = self.episode, self.episode.actions._lookback
        first = max(bisect_right(self.arrived, start) - 1, offset)
        last = bisect_right(self.arrived, stop) - 1
        has_ended = self.ended is not None and self.ended <= stop
        result = Track(episode._part(first - offset, max(last, first) - offset, lookback, has_ended))
        result.ended = self.ended if has_ended else None
        first -= result.episode.actions._lookback
        result.waited = self.waited[self._first_waited(first) : bisect_right(self.waited, stop, key=_TIME)]
        if last < 0:
            for buffer in (result.episode.observations, result.episode.infos):
                buffer._store = buffer._store.part(0, 0)
            return result
        result.arrived, result.seen = self.arrived[first : last + 1], self.seen[first : last + 1]
        later = bisect_right(self.replaced, stop, key=_TIME)
        result.replaced = self.replaced[bisect_right(self.replaced, start, key=_TIME) : later]
        if result.seen[-1] > stop:
            _, result.seen[-1], result.episode.observations[-1], result.episode.infos[-1] = self.replaced[later]
        result.acted = self.acted[first : bisect_left(self.acted, stop)]
        if len(result.acted) == len(result.arrived):
            result.open = self.open if last == len(self.arrived) - 1 else self._step_at(last)
        return result

    def _step_at(self, position: int) -> OpenStep:
        extras = {key: buffer._store.item(position) for key, buffer in self.episode.extra_model_outputs.items()}
        return OpenStep(self.episode.actions._store.item(position), extras)

    def stage_join(self, other: Track, time: int) -> Commit:
        """Check that `other` goes on from here, at this env time."""
        offset = other.episode.actions._lookback
        replaced = bool(self.seen and other.seen and other.seen[offset] > time)
        change = self.episode._stage_join(other.episode, replaced)
        custom_data = copy_value(other.episode.custom_data)

        def commit() -> None:
            self.episode._commit_join(change, other.episode, custom_data)
            if other.arrived:
                self.acted[max(len(self.arrived) - 1, 0) :] = other.acted[offset:]
                self.seen[-1:] = other.seen[offset:]
                self.arrived += other.arrived[offset + bool(self.arrived) :]
                self.replaced += other.replaced
                self.open = other.open
            self.waited += other.waited[bisect_right(other.waited, time, key=_TIME) :]
            self.ended = other.ended if self.ended is None else self.ended
            self._settle()

        return commit

    def shift(self, steps: int) -> None:
        """Move every env time."""
        self.arrived, self.seen, self.acted = ([t + steps for t in ts] for ts in (self.arrived, self.seen, self.acted))
        self.waited = [(t + steps, reward) for t, reward in self.waited]
        self.replaced = [r._replace(time=r.time + steps, seen=r.seen + steps) for r in self.replaced]
        self.ended = None if self.ended is None else self.ended + steps

    def fork(self) -> Track:
        result = Track(self.episode.fork())
        result.arrived, result.seen, result.acted = self.arrived[:], self.seen[:], self.acted[:]
        result.waited, result.open, result.ended = self.waited[:], self.open, self.ended
        result.replaced = self.replaced[:]
        return result

    def equals(self, other: Track, origin: int) -> bool:
        """What cannot be read does not count: times before `origin`, and the episode of an agent yet to observe."""
        mine, theirs = (
            (t.episode, t.seen[bisect_left(t.seen, origin) :]) if t.seen else t.episode.is_done for t in (self, other)
        )
        return mine == theirs and equal((self.open, self.hanging_total()), (other.open, other.hanging_total()))

    def state(self, copy: bool) -> dict[str, Any]:
        return {
            "episode": self.episode._state(copy),
            **{name: np.array(getattr(self, name), np.int64) for name in ("arrived", "seen", "acted")},
            "waited_times": np.array([t for t, _ in self.waited], np.int64),
            "waited_rewards": copy_value([reward for _, reward in self.waited]),
            "replaced": [(r.time, r.seen, copy_value(r.observation), copy_value(r.info, True)) for r in self.replaced],
            "open": None if self.open is None else copy_value(self.open._asdict()),
            "ended": self.ended,
        }

    @classmethod
    def restored(cls, state: Mapping[str, Any], copy: bool) -> Track:
        track = cls(restored(SingleAgentEpisode, state["episode"], copy))
        track.arrived, track.seen, track.acted, times = (
            integer_array(state[name], name).tolist() for name in ("arrived", "seen", "acted", "waited_times")
        )
        track.waited = list(zip(times, map(fields.summand, state["waited_rewards"]), strict=True))
        track.replaced = [
            Replaced(t, s, copy_value(obs), copy_value(info, True)) for t, s, obs, info in state["replaced"]
        ]
        track.open = None if state["open"] is None else OpenStep(**copy_value(state["open"]))
        track.ended = None if state["ended"] is None else integer(state["ended"], "ended", None)
        return track

    def validate(self) -> None:
        self.episode.validate()
        observations, actions = self.episode.observations._store.size, self.episode.actions._store.size
        found = (len(self.arrived), len(self.seen), len(self.acted) - (self.open is not None))
        if found != (observations, observations, actions):
            raise EpisodeError(
                f"expected env times for {observations} observations and {actions} actions, found {found}"
            )
