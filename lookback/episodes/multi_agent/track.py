"""`Track`: one agent within a multi-agent episode, with its closed steps, its open step, and their env times."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from lookback.arguments import integer, integer_array, mapping
from lookback.buffers.buffer import BufferChange
from lookback.buffers.store import BufferStore, plan_overwrite
from lookback.episodes import fields
from lookback.episodes.episode import Flags
from lookback.episodes.multi_agent.departed import Departure
from lookback.episodes.multi_agent.env_step import EnvStep
from lookback.episodes.single import Join, SingleAgentEpisode, StagedStep
from lookback.errors import EpisodeError
from lookback.items.values import copy_value, equal
from lookback.states import restored
from lookback.storage.arrays import ArrayStore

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
        """The sum of the rewards that no closed step has taken."""
        rewards = self.hanging()
        if rewards:
            return sum(rewards[1:], copy_value(rewards[0]))
        store = self.episode.rewards._store  # A zero of the rewards' own type leaves their dtype alone.
        return ArrayStore.zeros(store.layout, 1).item(0) if isinstance(store, ArrayStore) else 0.0

    def is_known_at(self, time: int) -> bool:
        """Whether the agent had observed, been paid or ended by then."""
        times = [*self.arrived[:1], *map(_TIME, self.waited[:1]), self.ended]
        return any(t is not None and t <= time for t in times)

    def is_present_at(self, time: int) -> bool:
        """Whether the agent was not done before this env time."""
        return self.ended is None or self.ended >= time

    def departure(self, before: int, stop: int) -> Departure | None:
        """The agent's `Departure`, if it was done before that time and no reward hangs for it at `stop`."""
        if self.ended is None or self.ended >= before:
            return None
        first_hanging = self._first_hanging()
        if first_hanging < len(self.waited) and self.waited[first_hanging][0] <= stop:
            return None
        own = self.episode
        blank = own._blank()
        return Departure(self.ended, own.t, own.is_terminated, own.is_truncated, own.id_, own.module_id, blank)

    def stage(self, agent: Any, step: EnvStep, time: int) -> ClosedStep | TrackChange:
        """Check what the env step that ends at `time` holds for this agent. Nobody sees a change yet."""
        observation = step.observations.get(agent, ABSENT)
        action = step.actions.get(agent, ABSENT)
        reward = step.rewards.get(agent, ABSENT)
        extras = step.extras.get(agent)
        flags = step.ends.get(agent, step.ends_all) if self.ended is None else None
        if action is ABSENT or self.ended is not None or self.open is not None or not self.arrived:
            self._check_turn(observation is not ABSENT, action is not ABSENT, extras)
        acted = time - 1
        if self.open is not None:
            action, extras = self.open
            acted = self.acted[-1]
        if action is ABSENT or (observation is ABSENT and not flags):
            change = TrackChange(self, self.open, time if flags else self.ended, flags)
            if action is not ABSENT and self.open is None:
                self._plan_open_step(change, acted, action, extras, step.later)
            if observation is not ABSENT:
                self._plan_observation(change, time, observation, step.infos.get(agent))
            self._plan_reward(change, time, reward)
            return change
        if observation is ABSENT:
            observation = self.episode.observations[-1]
        if reward is ABSENT or self.waited:
            reward = self._with_hanging(reward)
        if step.closing:
            extras = {**(extras or {}), **step.closing(agent)}
        info = fields.own_info(step.infos.get(agent)) if step.infos else fields.NO_INFO
        staged = self.episode._stage_step(observation, action, reward, info, extras, flags)
        return ClosedStep(self, staged, len(self.arrived), acted, time)

    def _check_turn(self, observes: bool, acts: bool, extras: Any) -> None:
        """Refuse an observation, an action or extras that come out of turn."""
        if self.ended is not None and (observes or acts):
            raise EpisodeError(f"it is done, so it cannot {'act' if acts else 'observe'}")
        if acts and (self.open is not None or not self.arrived):
            raise EpisodeError(f"it cannot act: it has not observed {'since its last action' if self.open else 'yet'}")
        if extras and not acts:
            raise EpisodeError(f"it has the extras {list(extras)}, but no action")

    def _plan_open_step(
        self, change: TrackChange, acted: int, action: Any, extras: Any, later: tuple[Any, ...]
    ) -> None:
        """Put into `change` an action that has no next observation yet."""
        self.episode._stage_action(action, extras, later)  # Only to check it, while the caller can still be told.
        change.open = OpenStep(copy_value(action), copy_value(mapping(extras, "extra_model_outputs")))
        change.acted = Tail(len(self.acted), [acted])

    def _plan_observation(self, change: TrackChange, time: int, observation: Any, info: Any) -> None:
        """Put into `change` an observation that closes no step: the agent's first, or one in place of its last."""
        episode = self.episode
        if not self.arrived:
            change.buffers += episode._plan_first_observation(observation, info)
            change.arrived = change.seen = Tail(0, [time])
            return
        replaced = Replaced(time, self.seen[-1], episode.observations[-1], episode.infos[-1])
        change.buffers += (
            episode.observations._plan_set(observation, -1, False),
            episode.infos._plan_set(fields.own_info(info), -1, False),
        )
        change.replaced = Tail(len(self.replaced), [replaced])
        change.seen = Tail(len(self.seen) - 1, [time])

    def _plan_reward(self, change: TrackChange, time: int, reward: Any) -> None:
        """Put into `change` a reward that closes no step. It waits for the agent's next step, if there can be one."""
        reward = 0 if reward is ABSENT else self._summand(reward)
        waits = [(time, reward)] if isinstance(reward, np.ndarray) or reward else []
        if change.ended is not None:
            change.late_rewards = (*(self.hanging() if change.flags else ()), *(reward for _, reward in waits))
        if change.ended is not None and len(self.episode):
            self._plan_settling(change, waits, self.arrived[-1], self.episode.rewards._store)
        elif waits:
            change.waited = Tail(len(self.waited), waits)

    def _plan_settling(
        self, change: TrackChange, waits: list[tuple[int, Any]], arrived: int, rewards: BufferStore
    ) -> None:
        """Put into `change` the rewards of an agent that is done. All since its last step `arrived` go to that step."""
        start = bisect_right(self.waited, arrived, key=_TIME)
        waits = self.waited[start:] + waits
        first_late = bisect_right(waits, arrived, key=_TIME)
        change.waited = Tail(start, waits[:first_late])
        if waits[first_late:]:
            total = sum((reward for _, reward in waits[first_late:]), fields.summand(rewards.newest()))
            last, buffer = range(rewards.size - 1, rewards.size), self.episode.rewards
            change.buffers += (BufferChange(buffer, *plan_overwrite(rewards, last, [total], buffer._spec)),)

    def _with_hanging(self, reward: Any) -> Any:
        """The reward of a step that closes: this one, and those that waited for it."""
        if reward is ABSENT:
            return self.hanging_total()
        return self.hanging_total() + self._summand(reward) if self._first_hanging() < len(self.waited) else reward

    def _summand(self, reward: Any) -> Any:
        """A copy of a reward, checked to have the shape of those that it may be added to."""
        reward = earlier = fields.summand(reward)
        if self.waited:
            earlier = self.waited[-1][1]
        elif (store := self.episode.rewards._store).size:
            earlier = store.newest()
        if getattr(reward, "shape", ()) != getattr(earlier, "shape", ()):
            raise ValueError(f"reward: expected shape {np.shape(earlier)}, found {np.shape(reward)}")
        return reward

    def _first_hanging(self) -> int:
        """The index in `waited` of the first reward that no closed step has taken."""
        return self._first_waited(len(self.arrived) - 1)

    def _first_waited(self, position: int) -> int:
        """The index in `waited` at which the step from this observation starts. The earliest step starts at 0."""
        return bisect_right(self.waited, self.arrived[position], key=_TIME) if position > 0 else 0

    def part(self, start: int, stop: int, lookback: int) -> Track:
        """A track with the steps that close after `start` and by `stop`, as they stood at `stop`."""
        offset = self.episode.actions.lookback
        first = max(bisect_right(self.arrived, start) - 1, offset)
        last = bisect_right(self.arrived, stop) - 1
        has_ended = self.ended is not None and self.ended <= stop
        episode = self.episode._steps_between(first - offset, max(last, first) - offset, lookback, has_ended)
        result = Track(episode)
        result.ended = self.ended if has_ended else None
        first -= episode.actions.lookback
        result.waited = self.waited[self._first_waited(first) : bisect_right(self.waited, stop, key=_TIME)]
        if last < 0:  # It had yet to observe.
            episode._drop_observations()
            return result
        result.arrived = self.arrived[first : last + 1]
        result.seen = self.seen[first : last + 1]
        later = bisect_right(self.replaced, stop, key=_TIME)
        result.replaced = self.replaced[bisect_right(self.replaced, start, key=_TIME) : later]
        if result.seen[-1] > stop:  # Its last observation had yet to be replaced.
            original = self.replaced[later]
            result.seen[-1] = original.seen
            episode.observations[-1] = original.observation
            episode.infos[-1] = original.info
        result.acted = self.acted[first : bisect_left(self.acted, stop)]
        if len(result.acted) == len(result.arrived):
            result.open = self.open if last == len(self.arrived) - 1 else self._step_at(last)
        return result

    def _step_at(self, position: int) -> OpenStep:
        """A closed step as it was while it was open."""
        extras = {key: buffer._store.item(position) for key, buffer in self.episode.extra_model_outputs.items()}
        return OpenStep(self.episode.actions._store.item(position), extras)

    def plan_join(self, other: Track, time: int) -> tuple[Join, TrackChange]:
        """Check a track that goes on from this one at this env time. The results are to be written in their order."""
        offset = other.episode.actions.lookback
        was_replaced = bool(self.seen and other.seen and other.seen[offset] > time)
        join = self.episode._plan_join(other.episode, was_replaced)
        change = TrackChange(self, self.open, other.ended if self.ended is None else self.ended)
        arrivals = other.arrived[offset + 1 :] if self.arrived else other.arrived[offset:]
        if other.arrived:
            shared = max(len(self.arrived) - 1, 0)  # The position of the observation that both have.
            change.acted = Tail(shared, other.acted[offset:])
            change.seen = Tail(shared, other.seen[offset:])
            change.arrived = Tail(len(self.arrived), arrivals)
            change.replaced = Tail(len(self.replaced), other.replaced[:])
            change.open = other.open
        waits = other.waited[bisect_right(other.waited, time, key=_TIME) :]
        if change.ended is not None and len(self.episode) + len(other.episode):
            self._plan_settling(change, waits, (arrivals or self.arrived)[-1], join.rewards)
        else:
            change.waited = Tail(len(self.waited), waits)
        return join, change

    def shift(self, steps: int) -> None:
        """Move every env time by so many steps."""
        for times in (self.arrived, self.seen, self.acted):
            times[:] = [t + steps for t in times]
        self.waited = [(t + steps, reward) for t, reward in self.waited]
        self.replaced = [r._replace(time=r.time + steps, seen=r.seen + steps) for r in self.replaced]
        self.ended = None if self.ended is None else self.ended + steps

    def fork(self, share: bool) -> Track:
        """An independent copy of the track."""
        result = Track(self.episode._fork_with_attributes(share=share))
        result.arrived = self.arrived[:]
        result.seen = self.seen[:]
        result.acted = self.acted[:]
        result.waited = self.waited[:]
        result.replaced = self.replaced[:]
        result.open = self.open
        result.ended = self.ended
        return result

    def equals(self, other: Track, origin: int) -> bool:
        """Whether two tracks read alike. Times before `origin` and episodes yet to observe do not count."""
        mine, theirs = (
            (t.episode, t.seen[bisect_left(t.seen, origin) :]) if t.seen else t.episode.is_done for t in (self, other)
        )
        return mine == theirs and equal((self.open, self.hanging_total()), (other.open, other.hanging_total()))

    def state(self, copy: bool) -> dict[str, Any]:
        """The track as a state. Its keys are part of the saved format."""
        return {
            "episode": self.episode._state(copy),
            "arrived": np.array(self.arrived, np.int64),
            "seen": np.array(self.seen, np.int64),
            "acted": np.array(self.acted, np.int64),
            "waited_times": np.array([t for t, _ in self.waited], np.int64),
            "waited_rewards": copy_value([reward for _, reward in self.waited]),
            "replaced": [(r.time, r.seen, copy_value(r.observation), copy_value(r.info, True)) for r in self.replaced],
            "open": None if self.open is None else copy_value({"action": self.open.action, "extras": self.open.extras}),
            "ended": self.ended,
        }

    @classmethod
    def restored(cls, state: Mapping[str, Any], copy: bool) -> Track:
        """The track in a state."""
        track = cls(restored(SingleAgentEpisode, state["episode"], copy))
        track.arrived, track.seen, track.acted, times = (
            integer_array(state[name], name).tolist() for name in ("arrived", "seen", "acted", "waited_times")
        )
        track.waited = list(zip(times, map(fields.summand, state["waited_rewards"]), strict=True))
        track.replaced = [
            Replaced(t, s, copy_value(obs), copy_value(info, True)) for t, s, obs, info in state["replaced"]
        ]
        if (opened := copy_value(state["open"])) is not None:
            track.open = OpenStep(action=opened["action"], extras=opened["extras"])
        track.ended = None if state["ended"] is None else integer(state["ended"], "ended", None)
        return track

    def validate(self) -> None:
        """Raise an `EpisodeError` unless the episode's fields and the env times are in step."""
        self.episode.validate()
        observations = self.episode.observations.len_incl_lookback()
        actions = self.episode.actions.len_incl_lookback()
        found = (len(self.arrived), len(self.seen), len(self.acted) - (self.open is not None))
        if found != (observations, observations, actions):
            raise EpisodeError(
                f"expected env times for {observations} observations and {actions} actions, found {found}"
            )


@dataclass(slots=True)
class ClosedStep:
    """A checked step of one agent that an env step closes.

    Attributes:
        step: The step itself: its episode, its flags, and where its values are staged.
        position: The position of the closing observation in the track.
        acted: The env step of the action.
        time: The env time of the closing observation.
    """

    track: Track
    step: StagedStep
    position: int
    acted: int
    time: int

    def write(self) -> None:
        """Add the step to the track. Safe to repeat after an interrupt."""
        track, position = self.track, self.position
        self.step.write()
        track.acted[position - 1 :] = (self.acted,)
        track.arrived[position:] = track.seen[position:] = (self.time,)
        track.open = None
        if self.step.flags:
            track.ended = self.time


class Tail(NamedTuple):
    """The entries that one of a track's lists is to have from the index `start` on."""

    start: int
    entries: list[Any]


@dataclass(slots=True)
class TrackChange:
    """A checked change to a track, other than a step that closes.

    Attributes:
        open, ended: The values that the track will have.
        flags: The agent's flags, if this change ends it.
        late_rewards: The rewards that this env step finds to have no next step, since the agent is done. They belong to
            its last step, which may lie in an earlier chunk.
        buffers: The changes to the buffers of the agent's episode.
        arrived, seen, acted, waited, replaced: The new end of each list that changes.
    """

    track: Track
    open: OpenStep | None
    ended: int | None
    flags: Flags | None = None
    late_rewards: tuple[Any, ...] = ()
    buffers: tuple[BufferChange, ...] = ()
    arrived: Tail | None = None
    seen: Tail | None = None
    acted: Tail | None = None
    waited: Tail | None = None
    replaced: Tail | None = None

    @property
    def changes_last_step(self) -> bool:
        """Whether an env step changes the reward, flags or next observation of a step that the agent closed before."""
        return self.track.episode.t > 0 and bool(self.late_rewards or self.flags or self.replaced)

    def write(self) -> None:
        """Make the change. Safe to repeat after an interrupt."""
        track = self.track
        for change in self.buffers:
            change.write()
        if self.arrived:
            track.arrived[self.arrived.start :] = self.arrived.entries
        if self.seen:
            track.seen[self.seen.start :] = self.seen.entries
        if self.acted:
            track.acted[self.acted.start :] = self.acted.entries
        if self.waited:
            track.waited[self.waited.start :] = self.waited.entries
        if self.replaced:
            track.replaced[self.replaced.start :] = self.replaced.entries
        track.open = self.open
        track.ended = self.ended
        if self.flags:
            track.episode.is_terminated, track.episode.is_truncated = self.flags
