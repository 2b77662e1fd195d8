"""What a recorder knows of its envs' steps: the running episodes, and all that has not been handed out."""

from __future__ import annotations

from time import time
from typing import Any, NamedTuple

import numpy as np

from lookback.arguments import shown
from lookback.buffers.writing import Traits
from lookback.commits import Write, assigning, commit, ending_with, hand_over
from lookback.episodes.fields import field_name
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.spaces import Space
from lookback.items.steps import StepCheck, Steps, check_same_extras, extras_of
from lookback.items.values import Array
from lookback.recording.draining import Backlog, Cut, Ending, new_ids, released, with_held
from lookback.recording.feed import Feed
from lookback.recording.settings import NOT_RESET, Settings, needs_reset, warn_if_unlike
from lookback.recording.stats import Stats
from lookback.recording.tape import Tape
from lookback.recording.vector.infos import VectorInfo
from lookback.recording.windows import Recent, last_values
from lookback.storage.fields import FieldStores

_MOST_WAITING_ROWS = 256  # Beyond these, episodes that wait for their end leave the tape, so that it stays short.
_NO_ENVS = np.zeros(0, np.intp)


class Finals(NamedTuple):
    """The last observations and infos of envs that have reset themselves within a step."""

    obs: Steps
    info: VectorInfo | None


class Outcome(NamedTuple):
    """What the envs returned for a step, beside the fields that are staged on the tape."""

    terminated: Array
    truncated: Array
    ended: Array  # The envs whose episode it ends.
    info: VectorInfo | None
    finals: Finals | None = None


class Recording:
    """Of `num_envs` envs or, for None, of one whose values have no env axis.

    A step comes in three calls: `stage_decision` before the envs move, then `stage_outcome` and `add_step`. Only the
    last changes anything.

    Attributes:
        t: The steps so far in each env's episode.
        waiting: The envs whose episode has ended, and which have yet to be reset.
    """

    def __init__(self, num_envs: int | None, observation_space: Space, action_space: Space, settings: Settings) -> None:
        envs = num_envs or 1
        self.tape = Tape(envs)
        self.feed = None if settings.into is None else Feed(settings.into, envs)
        self.t: Array = np.zeros(envs, np.int64)
        self.waiting: Array = _NO_ENVS
        self._num_envs = num_envs
        self._settings = settings
        self._spaces = {"obs": observation_space, "action": action_space}
        self._resets, self._decisions, self._outcomes = (
            StepCheck(num_envs, self._spaces, field_name) for _ in range(3)
        )
        self._extras: frozenset[str] | None = None  # The names that every `step` is given, once one has been.
        self._returns: Array = np.zeros(envs)
        self._backlog = Backlog.empty(envs)
        self._stats = Stats()

    def is_running(self) -> Array:
        mask = np.ones(self.tape.envs, bool)
        mask[self.waiting] = False
        return mask

    def restart(self, mask: Array, observations: Any, info: VectorInfo | None, waiting: Array, done: Write) -> None:
        """Take the reset of the envs in the mask, after which those are `waiting`. `done` is part of the commit."""
        self._truncate(np.flatnonzero(mask & self.is_running() & (self.t > 0)))  # Even if the reset is refused.
        fields = self.tape.fields
        if self._num_envs is not None:
            obs = self._resets.checked({"obs": observations}, fields.layout_of)
        else:  # A single env may have other shapes and dtypes in each episode.
            obs = self._resets.checked({"obs": observations}, lambda name: None)
            if fields.layout_of("obs") not in (None, obs.form[0][1]):
                self._hold_all()
                fields = FieldStores({name: store for name, store in fields.stores.items() if name != "obs"})
        returns = self._returns.copy()
        returns[mask] = 0
        restart = assigning(self, t=np.where(mask, 0, self.t), _returns=returns, waiting=waiting)
        commit(self.tape.prepare_restart(fields, obs, mask, info), restart, done)

    def stage_decision(self, action: Any, extras: dict[str, Any]) -> FieldStores:
        """Check and copy what is given to the envs."""
        tape, settings = self.tape, self._settings
        if extras.keys() != self._extras:
            self._check_extras(extras)
        tape.make_room(self._backlog.first_row if self.feed is None else tape.row - settings.lookback)
        decision = self._decisions.checked({"action": action, **extras}, tape.fields.layout_of)
        staged = tape.staged(tape.fields, decision)
        if self._extras is None:
            first = staged.stores["action"].gather(np.array(tape.places(tape.row + 1).start))
            warn_if_unlike(first, self._spaces["action"])
        if self.feed is not None:
            self.feed.check(decision, self._stepping(), settings.info_fields)
        return staged

    def stage_outcome(self, staged: FieldStores, values: dict[str, Any]) -> FieldStores:
        """Check and copy the observations, rewards and info fields that the envs returned."""
        staged = self.tape.staged(staged, self._outcomes.checked(values, staged.layout_of))
        if not staged.stores["reward"].layout.is_array:
            raise TypeError(f"rewards: expected a number for each env, found {shown(values['reward'])}")
        return staged

    def add_step(self, staged: FieldStores, outcome: Outcome, done: Write) -> None:
        """Record the staged step. `done` is part of the commit."""
        tape = self.tape
        row = tape.row + 1
        ended, finals = outcome.ended, outcome.finals
        if finals is not None:
            staged = tape.fitted(staged, finals.obs)[0]
        t, returns = self._advanced(staged.stores["reward"].view(tape.places(row))[0])
        writes = [done]
        if len(ended):
            writes += self._prepare_ending(staged, row, outcome, t[ended], returns[ended], time())
        if finals is not None:
            t[ended] = returns[ended] = 0
        extras = frozenset(extras_of(staged.stores)) - {*self._settings.info_fields} if self._extras is None else None

        def write() -> None:
            tape.advance(row, staged, outcome.info)
            self.t = t
            self._returns = returns
            self.waiting = ended if finals is None else _NO_ENVS
            if extras is not None:
                self._extras = extras

        if self.feed is None:
            commit(write, *writes)
        else:
            self.feed.add(self._fed_steps(self.feed, staged, outcome), self._stepping(), [write, *writes])

    def window(self, k: int, field: str, pad: str, one_hot: bool) -> Any:
        tape, stores = self.tape, self.tape.fields.stores
        if "obs" not in stores:
            raise needs_reset(NOT_RESET)
        shape = self._settings.check_window(k, field, pad, one_hot, extras_of(stores))
        places = tape.places(tape.row)
        recent = Recent(self.t + 1 if field == "obs" else self.t, tape.envs)
        traits = Traits(field_name(field), self._spaces.get(field), True)
        newest = np.arange(places.start, places.stop)
        return last_values(stores.get(field), newest, recent, shape, traits, env_axis=self._num_envs is not None)

    def drain(self, running: bool) -> list[SingleAgentEpisode]:
        self._settings.check_drain()
        backlog = self._backlog
        is_long = self.tape.row - backlog.first_row > self._settings.lookback + _MOST_WAITING_ROWS
        if self._extras is None or not (running or is_long or backlog.endings or backlog.held):
            return []
        cut = self._cut(running or is_long)
        episodes, rest = cut.episodes(self._spaces), cut.rest
        if backlog.held or (is_long and not running):
            episodes, held = released(with_held(backlog.held, episodes), running)
            rest = rest._replace(held=held)
        return hand_over(episodes, self, "_backlog", rest)

    def stats(self) -> dict[str, Array]:
        return hand_over(self._stats.columns(self._returns.shape[1:]), self, "_stats", Stats())

    def branch_off(self, was_fed: bool) -> None:
        """Give a new copy's running episodes their own ids. Steps that went into a replay buffer count as drained."""
        backlog = self._backlog
        if was_fed:
            first_row = max(self.tape.row - self._settings.lookback, self.tape.origin)
            backlog = backlog._replace(first_row=first_row, taken=self.t * self.is_running())
        is_oldest_running = np.ones(self.tape.envs, bool)
        for ending in backlog.endings:
            is_oldest_running[ending.envs] = False
        ids = np.where(is_oldest_running, new_ids(self.tape.envs), backlog.ids)
        for env, chunks in backlog.held.items():
            for chunk in chunks:
                if backlog.taken[env] and chunk.id_ == backlog.ids[env].decode():
                    chunk.id_ = ids[env].decode()
        self._backlog = backlog._replace(ids=ids)

    def _stepping(self) -> Array | None:
        """The envs for which the next call is a step, and not a reset; None if that is all."""
        return self.is_running().nonzero()[0] if len(self.waiting) else None

    def _check_extras(self, extras: dict[str, Any]) -> None:
        self._settings.check_extras(extras)
        if self._extras is not None:
            check_same_extras(sorted(self._extras), extras, "step")

    def _advanced(self, rewards: Array) -> tuple[Array, Array]:
        """Each env's time and return after a call that paid these rewards."""
        t = self.t + 1
        has_shape = self._returns.ndim == rewards.ndim  # The first rewards may show that there are several objectives.
        returns = self._returns + rewards if has_shape else rewards.astype(np.float64)
        if len(self.waiting):
            t[self.waiting] = returns[self.waiting] = 0
        return t, returns

    def _prepare_ending(
        self, fields: FieldStores, row: int, outcome: Outcome, lengths: Array, returns: Array, now: float
    ) -> list[Write]:
        """End some episodes with the observations of this row, or with the outcome's final ones."""
        envs, finals = outcome.ended, outcome.finals
        writes = [self._stats.prepare_add(returns, lengths, envs)]
        if self.feed is not None:
            return writes
        if finals is None:
            last_obs = [leaf.take(envs, 0) for leaf in fields.stores["obs"].view(self.tape.places(row))]
        else:
            last_obs = finals.obs.leaves["obs"]
        final_info = None if finals is None else (finals.info,)
        ending = Ending(
            row, envs, lengths, outcome.terminated[envs], outcome.truncated[envs], last_obs, now, final_info
        )
        return [*writes, ending_with(self._backlog.endings, len(self._backlog.endings), [ending])]

    def _fed_steps(self, feed: Feed, staged: FieldStores, outcome: Outcome) -> Steps:
        steps = feed.steps_of(self.tape, staged, outcome.terminated, outcome.truncated)
        if outcome.finals is not None:
            steps.leaves["next_obs"] = [leaf.copy() for leaf in steps.leaves["next_obs"]]
            for leaf, finals in zip(steps.leaves["next_obs"], outcome.finals.obs.leaves["obs"], strict=True):
                leaf[outcome.ended] = finals
        return steps

    def _truncate(self, envs: Array) -> None:
        """End the running episodes of these envs where they are."""
        if not len(envs):
            return
        tape = self.tape
        outcome = Outcome(np.zeros(tape.envs, bool), np.ones(tape.envs, bool), envs, None)
        writes = self._prepare_ending(tape.fields, tape.row, outcome, self.t[envs], self._returns[envs], tape.times[-1])
        writes.append(assigning(self, waiting=np.union1d(self.waiting, envs)))
        if self.feed is None:
            commit(*writes)
        else:
            self.feed.truncate(envs, writes)

    def _cut(self, running: bool) -> Cut:
        return Cut(self.tape, self._backlog, self.t * self.is_running(), self._settings.lookback, running)

    def _hold_all(self) -> None:
        """Move all steps off the tape, where they wait for the next drain."""
        if self._backlog.endings:
            cut = self._cut(running=True)
            self._backlog = cut.rest._replace(held=with_held(self._backlog.held, cut.episodes(self._spaces)))
