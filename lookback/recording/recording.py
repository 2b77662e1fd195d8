"""What a recorder knows of its envs' steps: the running episodes, and all that has not been handed out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lookback.buffers.writing import Traits
from lookback.commits import Write, assigning, commit, ending_with, hand_over, locked
from lookback.episodes.fields import field_name
from lookback.items.steps import FLAGS, extras_of
from lookback.items.values import Array
from lookback.packed.episodes import Episodes, holding
from lookback.recording.delivery import Drain
from lookback.recording.draining import Backlog, Cut, Endings, released, with_held
from lookback.recording.feed import Feed
from lookback.recording.progress import NO_ENVS, Advance, Progress, advanced, count_steps
from lookback.recording.settings import NOT_RESET, Settings, needs_reset
from lookback.recording.staging import Staging
from lookback.recording.stats import Stats
from lookback.recording.tape import Finals, Note, Tape
from lookback.recording.vector.infos import VectorInfo
from lookback.recording.windows import Recent, last_values
from lookback.replay.buffer import atomically, defer
from lookback.storage.fields import FieldStores

_MOST_WAITING_ROWS = 256  # Beyond these, episodes that wait for their end leave the tape, so that it stays short.


class Recording:
    """Of `num_envs` envs or, for None, of one whose values have no env axis.

    A step only goes onto the tape: `stage_decision` before the envs move, then `staging.outcome` and `add_step`. What
    follows from the steps is worked out by `settle`, for all new rows at once, when someone asks for it.
    """

    def __init__(
        self, num_envs: int | None, spaces: dict[str, Any], settings: Settings, resets_in_step: bool = False
    ) -> None:
        self.tape = tape = Tape(num_envs)
        self.staging = Staging(tape, spaces, settings)
        self.feed = None if settings.into is None else Feed(settings.into, tape)
        self._settings = settings
        self.spaces = spaces
        self._resets_in_step = resets_in_step
        self._settled = 0  # The newest row that all of the following knows of.
        self._unusual = 0  # The newest row that may change the replay buffer's fields.
        self._progress = Progress(np.zeros(tape.envs, np.int64), np.zeros(tape.envs), NO_ENVS)
        self._backlog = Backlog.empty(tape.envs)
        self._stats = Stats()

    def __getstate__(self) -> dict[str, Any]:
        self.settle()  # Else the replay buffer would do so when it is copied, halfway through this copy.
        return vars(self)

    def progress(self) -> Progress:
        self.settle()
        return self._progress

    def restart(self, mask: Array, observations: Any, info: VectorInfo | None, waiting: Array) -> None:
        """Take the reset of the envs in the mask, after which those are `waiting`."""
        progress = self.progress()
        cut_short = np.flatnonzero(mask & progress.is_running() & (progress.t > 0))
        if len(cut_short):  # Even if the new observations are refused.
            self._exclusively(self._truncate, cut_short)
        fields = self.tape.fields
        obs = self.staging.first_observations(observations)
        if not self.tape.has_env_axis and fields.layout_of("obs") not in (None, obs.form[0][1]):
            self._hold_all()
            fields = FieldStores({name: store for name, store in fields.stores.items() if name != "obs"})
        t, returns = progress.t.copy(), progress.returns.copy()
        t[mask] = returns[mask] = 0
        commit(
            self.tape.prepare_restart(fields, obs, mask, info), assigning(self, _progress=Progress(t, returns, waiting))
        )

    def go_on(self, envs: Array) -> None:
        """Start the next episodes of these waiting envs where their last ones ended, with no reset."""
        if len(envs):
            t, returns, waiting = (column.copy() for column in self.progress())
            t[envs] = returns[envs] = 0
            self._progress = Progress(t, returns, np.setdiff1d(waiting, envs))

    def stage_decision(self, action: Any, extras: dict[str, Any]) -> FieldStores:
        """Check and copy what is given to the envs."""
        tape, feed = self.tape, self.feed
        if tape.row >= tape.tidy_at:
            self._make_room()
        staged = self.staging.decision(action, extras)
        if feed is not None and not feed.fits(staged, None, ("action", *extras)):
            atomically(feed.replay, self._check_fit, feed, staged, None, ("action", *extras))
        return staged

    def add_step(self, staged: FieldStores, info: VectorInfo | None, finals: Finals | None = None) -> None:
        """Record the step that is staged."""
        if finals is not None:
            staged = self.tape.fitted(staged, finals.obs)[0]
        note = None if info is None and finals is None else Note(info, finals)
        if self.feed is None:
            self.tape.advance(staged, note)
        else:
            locked(self.feed.lock, self._add_for_replay, self.feed, staged, note, finals)

    def settle(self) -> None:
        """Work out what the new rows mean. A replay buffer calls this too, from any thread."""
        if self._settled != self.tape.row:
            self._exclusively(self._settle)

    def waiting(self, exactly: bool) -> int | None:
        """For a replay buffer, the steps in the new rows. See `Deferred`."""
        tape, calls = self.tape, self.tape.row - self._settled
        if self._unusual > self._settled:
            return None
        if not exactly or self._resets_in_step or not tape.has_env_axis:
            return calls * tape.envs
        places, stores = tape.places(self._settled + 1, calls), tape.fields.stores
        return count_steps(self._progress, stores["terminated"].view(places)[0] | stores["truncated"].view(places)[0])

    def window(self, k: int, field: str, pad: str, one_hot: bool) -> Any:
        tape, stores = self.tape, self.tape.fields.stores
        if "obs" not in stores:
            raise needs_reset(NOT_RESET)
        shape = self._settings.check_window(k, field, pad, one_hot, extras_of(stores))
        t, places = self.progress().t, tape.places(tape.row)
        recent = Recent(t + 1 if field == "obs" else t, tape.envs)
        traits = Traits(field_name(field), self.spaces.get(field), True)
        newest = np.arange(places.start, places.stop)
        return last_values(stores.get(field), newest, recent, shape, traits, tape.has_env_axis)

    def prepare_drain(self, running: bool, packed: bool) -> Drain:
        self.settle()
        backlog = self._backlog
        is_long = self.tape.row - backlog.first_row > self._settings.lookback + _MOST_WAITING_ROWS
        if not self.tape.row or not (running or is_long or backlog.endings or backlog.held):
            return Drain(Episodes() if packed else [], self, "_backlog", backlog)
        cut = self._cut(running or is_long)
        rest = cut.rest
        result: Any
        if backlog.held or (is_long and not running):
            episodes, held = released(with_held(backlog.held, cut.episodes(self.spaces)), running)
            result, rest = Episodes(episodes) if packed else episodes, rest._replace(held=held)
        else:
            result = holding(cut.packed(self.spaces)) if packed else cut.episodes(self.spaces)
        self.tape.tidy_at = 0
        return Drain(result, self, "_backlog", rest)

    def stats(self) -> dict[str, Array]:
        reward_shape = self.progress().returns.shape[1:]
        return hand_over(self._stats.columns(reward_shape), self, "_stats", Stats())

    def branch_off(self, was_fed: bool) -> None:
        """Give a new copy's running episodes their own ids. Steps that went into a replay buffer count as drained."""
        if was_fed:
            first_row = max(self.tape.row - self._settings.lookback, self.tape.origin)
            self._backlog = self._backlog._replace(first_row=first_row, taken=self._running_t())
        self._backlog = self._backlog.renamed()

    def state(self) -> dict[str, Any]:
        """Plain data, which shares its memory."""
        progress = self.progress()
        first = self._backlog.first_row if self.feed is None else self.tape.row - self._settings.lookback
        return {
            "tape": self.tape.state(first),
            "progress": progress._asdict(),
            "backlog": self._backlog.state(),
            "stats": self._stats.columns(progress.returns.shape[1:]),
            "links": None if self.feed is None else self.feed.state(),
        }

    def restored(self, state: Mapping[str, Any]) -> Recording:
        """A recording like this one, with that state, whose memory it keeps."""
        tape = self.tape
        result = Recording(tape.envs if tape.has_env_axis else None, self.spaces, self._settings, self._resets_in_step)
        result.tape.restore(state["tape"])
        result._settled = result.tape.row
        result._progress = Progress(**state["progress"])
        result._backlog = Backlog.restored(state["backlog"])
        if len(state["stats"]["length"]):
            commit(result._stats.prepare_add(*(state["stats"][name] for name in ("return", "length", "env_index"))))
        if result.feed is not None:
            atomically(result.feed.replay, result.feed.restore, state["links"])
        return result

    def _exclusively(self, function: Callable[..., None], *args: Any) -> None:
        """Call something that may write to the replay buffer."""
        if self.feed is None:
            function(*args)
        else:
            locked(self.feed.lock, function, *args)

    def _make_room(self) -> None:
        if self.feed is None:
            self.tape.make_room(self._backlog.first_row)
        else:
            self.settle()
            self.tape.make_room(self.tape.row - self._settings.lookback)

    def _check_fit(self, feed: Feed, staged: FieldStores, finals: Finals | None, names: Any) -> None:
        later = () if names is None else self._settings.info_fields
        feed.check(staged, finals, names, self.progress().is_running().nonzero()[0], later)

    def _add_for_replay(self, feed: Feed, staged: FieldStores, note: Note | None, finals: Finals | None) -> None:
        defer(feed.replay, self)
        if staged is not self.tape.fields or not feed.fits(staged, finals):
            self._check_fit(feed, staged, finals, None)
            self._unusual = self.tape.row + 1
        self.tape.advance(staged, note)

    def _settle(self) -> None:
        tape, first = self.tape, self._settled + 1
        calls = tape.row - self._settled
        if not calls:  # Another thread was quicker.
            return
        places, stores = tape.places(first, calls), tape.fields.stores
        terminated, truncated, rewards = (stores[name].view(places)[0] for name in (*FLAGS, "reward"))
        is_done = (terminated | truncated).reshape(calls, tape.envs)
        rewards = rewards.reshape(calls, tape.envs, *rewards.shape[1:])
        advance = advanced(self._progress, is_done, rewards, self._resets_in_step)
        writes = [assigning(self, _progress=advance.progress, _settled=tape.row)]
        last_obs = []
        if len(advance.envs):
            endings = self._endings_of(advance, first, terminated, truncated)
            last_obs = endings.last_obs
            writes += self._prepare_endings(endings, advance.returns)
        if self.feed is not None:
            writes.append(self.feed.prepare_rows(first, advance, last_obs))
        commit(*writes)

    def _endings_of(self, advance: Advance, first: int, terminated: Array, truncated: Array) -> Endings:
        tape, obs = self.tape, self.tape.fields.stores["obs"]
        rows = first + advance.calls
        ends = advance.calls * tape.envs + advance.envs
        if self._resets_in_step:
            notes: list[Any] = [tape.note(row) for row in np.unique(rows).tolist()]
            last_obs = obs.layout.concatenated([note.finals.obs.leaves["obs"] for note in notes])
        else:
            last_obs = obs.take(tape.places(first).start + ends)
        times = tape.times[rows - tape.origin]
        return Endings(
            rows, advance.envs, advance.lengths.take(ends), terminated[ends], truncated[ends], times, last_obs
        )

    def _prepare_endings(self, endings: Endings, returns: Array) -> list[Write]:
        writes = [self._stats.prepare_add(returns, endings.lengths, endings.envs)]
        if self.feed is None:
            writes.append(ending_with(self._backlog.endings, len(self._backlog.endings), [endings]))
        return writes

    def _truncate(self, envs: Array) -> None:
        """End the running episodes of these envs where they are."""
        progress = self._progress
        writes = self._prepare_endings(Endings.now(self.tape, envs, progress.t, truncated=True), progress.returns[envs])
        if self.feed is not None:
            defer(self.feed.replay, self)
            writes.append(self.feed.prepare_truncation(envs))
        commit(*writes, assigning(self, _progress=progress._replace(waiting=np.union1d(progress.waiting, envs))))

    def _running_t(self) -> Array:
        progress = self.progress()
        return np.where(progress.is_running(), progress.t, 0)

    def _cut(self, running: bool) -> Cut:
        return Cut(self.tape, self._backlog, self._running_t(), self._settings.lookback, running)

    def _hold_all(self) -> None:
        """Move all steps off the tape, to wait for the next drain."""
        if self._backlog.endings:
            cut = self._cut(running=True)
            self._backlog = cut.rest._replace(held=with_held(self._backlog.held, cut.episodes(self.spaces)))
