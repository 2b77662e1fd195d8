"""`Collector`: the one engine that takes the steps of single agents in."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import compress
from time import time
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np
from gymnasium.vector import AutoresetMode

from lookback.arguments import integer, integer_array, shown
from lookback.batches.source import Ids, Pad
from lookback.buffers.store import FieldSpec
from lookback.commits import Write, commit, finish_interrupted_writes, hand_over
from lookback.episodes.fields import NO_INFO, field_name
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.labels import values_in
from lookback.items.ragged import bytes_in
from lookback.items.spaces import Space, check_space, varies
from lookback.items.steps import FLAGS, Leaves, Steps, extra_names
from lookback.items.trees import map_together
from lookback.items.values import Array, as_numbers, object_array
from lookback.memory import check_memory
from lookback.packed.episodes import Episodes
from lookback.processes import locked
from lookback.recording import infos as vector_infos
from lookback.recording.drain import DrainPlan, Endings, Undrained, released, with_held
from lookback.recording.engine import Drain, Engine, Shipment
from lookback.recording.finals import Finals, OverwriteCheck, final_observations
from lookback.recording.infos import InfoLog
from lookback.recording.notes import names_of
from lookback.recording.progress import Advance, Progress, Stats, advanced
from lookback.recording.replay_writer import ReplayWriter
from lookback.recording.rollout import Rollout
from lookback.recording.settings import ENDED, NOT_RESET, UNDECLARED, ModeName, Settings, needs_reset
from lookback.recording.stager import Stager
from lookback.recording.state import checked_recording, reading_state, recording_of, upgraded
from lookback.recording.windows import WindowShape, last_values
from lookback.replay.buffer import ReplayBuffer
from lookback.storage.fields import FieldStores

if TYPE_CHECKING:
    from lookback.files.dataset.dataset import Dataset
    from lookback.files.dataset.takes import TakeWriter
    from lookback.recording.delivery import Delivery

T = TypeVar("T")

_BYTES_PER_ENV = 256


Call: TypeAlias = tuple[float, int, Finals | None]  # What a call has beside its rows: its time, info id and ends.


class Collector(Engine[SingleAgentEpisode]):
    """Builds episodes from what your own loop gets from its envs. It is `record` for a loop that has no env to wrap.

    A call that raises at its arguments changes nothing. Values may be NumPy, torch or JAX arrays, and are copied.

    Args:
        num_envs: With it, each value has a leading env axis. Without it there is one env, and no such axis.
        observation_space, action_space: Those of one env. They are optional.
        autoreset_mode: How the envs start their next episodes. It is required with `num_envs`.
        final_obs: False says that the envs never show an episode's last observation. It then repeats the one before,
            and the episode has the flag `last_obs_unknown`.
        lookback: The steps of history that a chunk starts with, and that `window` can reach.
        infos: Whether to store infos.
        info_fields: Entries of each step's info to store as per-step fields.
        into: A replay buffer that gets each step at once, or a dataset that gets the steps as they come.
        ragged: The extras whose first length varies from step to step.

    >>> collector = Collector(2, autoreset_mode="SameStep")
    >>> collector.reset([0, 10])
    >>> collector.step([1, 1], [1, 20], [0.5, 1.0], [False, True], [False, False], final_obs=[0, 11])
    >>> [episode.get_observations().tolist() for episode in collector.drain()]
    [[0, 1], [10, 11]]
    """

    # Every call is staged in the rollout's spare rows, and then accepted. Accepting it works out which episodes it has
    # ended. That costs the same for one call as for fifty, so calls that move all envs stay `_pending` until someone
    # asks, unless they go into a replay buffer.

    def __init__(
        self,
        num_envs: int | None = None,
        observation_space: Space | None = None,
        action_space: Space | None = None,
        *,
        autoreset_mode: AutoresetMode | ModeName | None = None,
        final_obs: bool = True,
        lookback: int = 0,
        infos: bool = True,
        info_fields: Iterable[str] = (),
        into: ReplayBuffer | Dataset | None = None,
        ragged: Iterable[str] = (),
    ) -> None:
        settings = Settings(
            lookback, infos, info_fields, into, autoreset_mode, final_obs=final_obs, ragged=ragged, owner="collector"
        )
        settings.check_kind(is_single=num_envs is None)
        settings.check_mode(settings.autoreset_mode)
        if num_envs is not None:
            num_envs = integer(num_envs, "num_envs", 1)
            check_memory(num_envs * _BYTES_PER_ENV, f"num_envs={num_envs:,}")
            if autoreset_mode is None:
                known = [mode.value for mode in AutoresetMode]
                raise ValueError(f"autoreset_mode: with num_envs, expected one of {known}, found None")
        spaces = {
            "obs": check_space(observation_space, "observation_space"),
            "action": check_space(action_space, "action_space"),
        }
        self._start(num_envs, spaces, settings, settings.autoreset_mode)
        self._attach(num_envs or 1)

    @staticmethod
    def _for_recorder(
        num_envs: int | None, spaces: dict[str, Any], settings: Settings, mode: AutoresetMode | None = None
    ) -> Collector:
        collector = object.__new__(Collector)
        collector._start(num_envs, spaces, settings, mode)
        return collector

    def _start(
        self, num_envs: int | None, spaces: dict[str, Any], settings: Settings, mode: AutoresetMode | None
    ) -> None:
        """Set a new collector up.

        With no `mode`, several envs have reset themselves if an end comes with `final_obs`, and else await a reset.
        """
        Engine.__init__(self, settings)
        self._spaces = spaces
        self._mode = mode or AutoresetMode.DISABLED
        self._resets_in_step = mode is AutoresetMode.SAME_STEP
        self._infers_mode = mode is None and num_envs is not None
        self._may_reset_in_step = self._resets_in_step or self._infers_mode
        self._waits_for_resets = self._mode is AutoresetMode.DISABLED and num_envs is not None
        self._keeps_infos = settings.infos and settings.into is None
        self._rollout = rollout = Rollout(num_envs)
        self._stager = Stager(rollout, settings.ragged | spaces, settings, rollout.has_env_axis)
        self._bulk_stager = Stager(rollout, settings.ragged | spaces, settings, True)
        self._infos = InfoLog(num_envs)
        self._pending: list[Call] = []
        self._progress = Progress.at_start(rollout.num_envs)
        self._unstarted: Array | None = None  # A mask of the envs that have had no reset, if others have.
        self._undrained: Undrained = Undrained.empty(rollout.num_envs)
        self._stats = Stats()
        self._windows: dict[Any, tuple[WindowShape, FieldSpec]] = {}  # By the arguments that have passed the check.
        self._overwrites: OverwriteCheck | None = OverwriteCheck()  # None if last observations are known to be true.
        self._replay_writer = (
            None if settings.into is None else ReplayWriter(settings.into, rollout.num_envs, settings.info_fields)
        )

    def __copy__(self) -> Collector:
        """This very collector, as a shallow copy would write to the same arrays."""
        return self

    def __repr__(self) -> str:
        return f"Collector(num_envs={self.num_envs}, autoreset_mode={self._mode.value!r})"

    @property
    def num_envs(self) -> int | None:
        """The number of envs; None if there is one, and values have no env axis."""
        return self._rollout.num_envs if self._rollout.has_env_axis else None

    @property
    def t(self) -> Any:
        """The steps so far in the running episode, or in each env's: 0 on a first observation."""
        return self._read(Collector._t)

    def reset(self, obs: Any, info: Any = None, *, envs: Ids | None = None) -> None:
        """Take the first observations of new episodes. Episodes that were running in those envs end as truncated.

        Args:
            envs: Distinct indices of the envs that were reset, which the values then have a row for. By default, all.
        """
        self._guard.write(self._reset, obs, info, envs)

    def step(
        self,
        action: Any,
        obs: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Any = None,
        *,
        final_obs: Any = None,
        envs: Ids | None = None,
        **extras: Any,
    ) -> None:
        """Take an action and then what the env's `step` returned. Each extra, such as `value=`, becomes a field.

        Args:
            final_obs: In same-step mode, a row per env, which has its last observation if its episode has ended. By
                default these come from `info["final_obs"]`.
            envs: Distinct indices of the envs that moved, which the values then have a row for. By default, all.
        """
        self._guard.write(self._step, action, extras, (obs, reward, terminated, truncated, info), final_obs, envs)

    def extend(
        self,
        action: Any,
        obs: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        *,
        final_obs: Any = None,
        **extras: Any,
    ) -> None:
        """Take many calls of `step` at once. Each value has time as its first axis, as a scan's output has.

        There are no infos, so any `info_fields` are passed as extras are.
        """
        values = {"action": action, "obs": obs, "reward": reward, "terminated": terminated, "truncated": truncated}
        self._guard.write(self._extend, values, final_obs, extras)

    def window(self, k: int, field: str = "obs", *, pad: Pad = "zeros", one_hot_discrete: bool = False) -> Any:
        """The last `k` values of "obs", "action", "reward" or an extra; with `num_envs`, those of each env.

        Before an episode's start come zeros or, with `pad="repeat"`, its first value.
        """
        return self._read(Collector._window, k, field, pad, one_hot_discrete)

    def stats(self) -> dict[str, Array]:
        """The `return`, `length` and `env_index` of each episode that ended since the last call, up to a million."""
        return self._guard.write(self._take_stats)

    def get_recording(self) -> dict[str, Any]:
        """All that `set_recording` needs to go on from here, as plain data that `save` takes.

        That is the steps not yet drained, the windows, the stats and the running episodes' links into replay. Save it
        together with the replay buffer.
        """
        return self._read_whole(lambda _: recording_of(self, self._described_settings(), self._blocked, {}))

    def set_recording(self, state: Mapping[str, Any], *, rollback: bool | None = None) -> None:
        """Go on from what `get_recording` gave. If your envs are not where they were then, call `reset` next.

        Args:
            rollback: Pass True if you have restored the envs, and record into a dataset. That takes it back to where
                this collector had it at the save, so that no step is stored twice. What goes is in its `removed`.
        """
        self._guard.write(self._set_recording, state, rollback)

    # The calls that take steps in.

    def _reset(self, obs: Any, info: Any, envs: Any) -> None:
        self._settings.check_dataset()
        chosen = self._chosen(envs)
        if chosen is None or len(chosen):
            self._restart(obs, info, chosen)
            self._deliver()

    def _step(self, action: Any, extras: dict[str, Any], result: tuple[Any, ...], final_obs: Any, envs: Any) -> None:
        if envs is not None:
            envs = self._chosen(envs)
            if envs is not None and not len(envs):
                return
        if final_obs is not None:
            self._check_takes_final_obs()
        if self._blocked == ENDED and self._mode is AutoresetMode.NEXT_STEP:
            return self._reset(result[0], result[4], None)
        if self._add_outcome(self._stage_decision(action, extras, envs), result, envs, final_obs):
            self._deliver()

    def _stage_decision(self, action: Any, extras: dict[str, Any], envs: Array | None = None) -> FieldStores:
        """The first half of a step, before the envs move: check and copy what they are given. It changes nothing."""
        rollout, writer = self._rollout, self._replay_writer
        rows = rollout.num_envs if envs is None else len(envs)
        if self._blocked or self._waits_for_resets or self._unstarted is not None or self._settings.dataset is not None:
            self._check_can_step(envs)
        if envs is not None:
            self._settle()
            rollout.link()
        if rollout.end + rows > rollout.full_at:
            self._make_room(rows)
        if rollout.links is not None:
            rollout.stage_links(rollout.all_envs if envs is None else envs, 1)
        staged = self._stager.decision(rows, action, extras)
        if writer is not None:
            lockstep, guard = writer.lockstep_for(staged), writer.replay._guard
            if lockstep is None or lockstep.checks_decision or guard.is_in_use():
                where = slice(rollout.end, rollout.end + rows)
                guard.write(writer.check_decision, staged, where, self._progress_of(envs))
        return staged

    def _add_outcome(
        self, staged: FieldStores, result: Any, envs: Array | None = None, final_obs: Any = None, fields: Any = None
    ) -> bool:
        """The second half: take what the envs returned. It says whether `_deliver` now has work to do.

        Args:
            fields: The values of `info_fields`, if they are not simply entries of the info.
        """
        obs, reward, terminated, truncated, info = result
        rollout, settings = self._rollout, self._settings
        rows = rollout.num_envs if envs is None else len(envs)
        if fields is None:
            fields = self._info_fields(staged, result, envs) if settings.info_fields else {}
        staged = self._stager.outcome(staged, rows, obs, reward, terminated, truncated, fields)
        blocked = finals = None
        if not rollout.has_env_axis:
            blocked = ENDED if terminated or truncated else None
        elif self._may_reset_in_step:
            if len(ended := self._stager.ends(staged, rows)):
                staged, finals, info = self._finals(staged, ended, rows, obs, info, final_obs)
            else:
                info = vector_infos.without_finals(info)
        call = time(), self._infos.add(info, rows) if self._keeps_infos else 0, finals
        has_work = self._delivery is not None and self._note_steps(self._delivery, staged, rows, info)
        writer = self._replay_writer
        if rollout.links is not None:
            self._accept(staged, [call], envs, blocked)
        elif writer is None:
            self._pending[(rollout.end - rollout.size) // rows :] = [call]  # It counts once `end` has moved on.
            # One statement that calls nothing cannot be interrupted, and so needs no `commit`.
            rollout.fields, rollout.end, self._blocked = staged, rollout.end + rows, blocked
        else:
            # `_stage_decision` has seen that no call of the buffer is interrupted.
            lock = writer.replay._guard.lock
            with lock: is_added = self._accept_in_lockstep(writer, staged, call, blocked)  # fmt: skip  # noqa: E701
            if not is_added:
                self._accept(staged, [call], None, blocked)
        return has_work

    def _note_steps(self, delivery: Delivery, staged: FieldStores, rows: int, info: Any) -> bool:
        """Tell the delivery of the staged rows, and say whether it then has work to do."""
        nbytes = bytes_in(info) if self._keeps_infos else 0
        for store in staged.stores.values():
            nbytes += rows * store.layout.item_bytes
            if store.layout.has_objects:
                nbytes += bytes_in(store.view(slice(self._rollout.end, self._rollout.end + rows)))
        delivery.note_steps(rows, nbytes)
        if staged is not self._rollout.fields and delivery.would_refuse(extra_names(staged.stores)):
            delivery.hurry()
        return delivery.is_due or delivery.encodes_ahead or len(self._stager.ends(staged, rows)) > 0

    def _extend(self, values: dict[str, Any], final_obs: Any, extras: dict[str, Any]) -> None:
        rollout, stager = self._rollout, self._bulk_stager
        if final_obs is not None:
            self._check_takes_final_obs()
        flags = as_numbers(values["terminated"])
        if flags is None or not flags.ndim:
            raise ValueError(f"terminated: expected time as the first axis, found {shown(values['terminated'])}")
        calls, rows = len(flags), len(flags) * rollout.num_envs
        axes = (calls, rollout.num_envs) if rollout.has_env_axis else (calls,)
        spaces = self._settings.ragged | self._spaces
        values = {name: _as_rows(value, axes, name, spaces.get(name)) for name, value in values.items()}
        extras = {name: _as_rows(value, axes, name, spaces.get(name)) for name, value in extras.items()}
        if not calls:
            return
        for name in self._settings.info_fields:
            if name not in extras:
                raise ValueError(f"info_fields: extend takes no infos, so expected {name}= among the extras")
        fields = {name: extras.pop(name) for name in self._settings.info_fields}
        if self._blocked != ENDED or self._mode is not AutoresetMode.NEXT_STEP:
            self._check_can_step(None)
        self._make_room(rows)
        rollout.stage_links(rollout.all_envs, calls)
        staged = stager.decision(rows, values.pop("action"), extras)
        staged = stager.outcome(staged, rows, info_fields=fields, **values)

        ended, finals = stager.ends(staged, rows), None
        if len(ended) and self._mode is AutoresetMode.DISABLED and ended[0] < rows - rollout.num_envs:
            call, env = divmod(int(ended[0]), rollout.num_envs)
            raise needs_reset(f"env {env} ends its episode in step {call} of the {calls} that extend was given")
        if len(ended) and self._resets_in_step:
            last_obs: list[Array] = []
            if final_obs is not None:
                final_obs = _as_rows(final_obs, axes, "final_obs", spaces["obs"])
                staged, last_obs = self._last_rows(staged, final_obs, ended, rows)
            elif self._settings.final_obs:
                raise self._missing_final_obs("as an argument", None)
            finals = Finals(last_obs, 0)
        if self._delivery is not None:
            self._delivery.note_steps(rows, rows * sum(store.layout.item_bytes for store in staged.stores.values()))
        self._accept(staged, [(time(), 0, finals)], None, None, calls)
        self._deliver()

    def _restart(
        self,
        obs: Any,
        info: Any,
        envs: Array | None = None,
        has_all_rows: bool = False,
        still_waiting: Array | None = None,
    ) -> None:
        """Take a reset of these envs.

        Args:
            has_all_rows: Whether the values have a row for every env, and not only for these.
            still_waiting: A mask of the envs that will spend their next call on another reset all the same.
        """
        self._settle()
        rollout, fields = self._rollout, self._rollout.fields
        envs = rollout.all_envs if envs is None else envs
        if not len(envs):  # A recorder has called its env, which has reset none.
            self._blocked = None
            return
        count, places = (rollout.num_envs, envs) if has_all_rows else (len(envs), np.arange(len(envs)))
        first = self._stager.observations(obs, count)
        first = first if count == len(envs) else first.chosen(envs)
        layout = first.schema[0][1]
        if not fields.stores:
            rollout.begin(layout)
        cut_short, undrained, stats = self._truncation(envs)
        if not rollout.has_env_axis and fields.layout_of("obs") not in (None, layout):
            undrained = self._with_all_held(undrained)
            fields = FieldStores({name: store for name, store in fields.stores.items() if name != "obs"})
        fields, leaves = rollout.fitted(fields, first)
        info = vector_infos.without_finals(info) if self._may_reset_in_step else info
        info_id = self._infos.add(info, count) if self._keeps_infos else 0
        rows, now = rollout.newest_rows(envs), time()
        progress = Progress.at_start(len(envs), self._progress.returns.shape[1:])
        if still_waiting is not None:
            progress.is_waiting = still_waiting[envs]
        unstarted = self._unstarted_without(envs)
        undrained = self._with_notes_moved(undrained, envs[~progress.is_waiting])

        def write() -> None:
            fields.stores["obs"].put(rows, leaves["obs"])
            if self._may_reset_in_step and "terminated" in fields.stores:  # `_have_just_ended` reads these.
                fields.put(rows, {name: [np.zeros((), bool)] for name in FLAGS})
            rollout.fields = fields
            rollout.times[rows] = now
            rollout.info_ids[rows] = info_id + places if info_id else 0
            self._progress.put(envs, progress)
            self._undrained, self._stats, self._unstarted, self._blocked = undrained, stats, unstarted, None

        self._commit_truncation(cut_short, write)

    def _truncate(self, envs: Array | None = None) -> None:
        """End these envs' running episodes where they are, as when they were reset to observations that are refused."""
        self._settle()
        cut_short, undrained, stats = self._truncation(self._rollout.all_envs if envs is None else envs)

        def write() -> None:
            self._progress.is_waiting[cut_short] = True
            self._undrained, self._stats = undrained, stats

        self._commit_truncation(cut_short, write)

    def _go_on(self, envs: Array) -> None:
        """Start the next episodes of these waiting envs where their last ones ended, with no reset."""
        if len(envs):
            progress = Progress.at_start(len(envs), self._progress.returns.shape[1:])
            undrained = self._with_notes_moved(self._undrained, envs)
            commit(partial(self._progress.put, envs, progress), partial(setattr, self, "_undrained", undrained))

    # Labels, and discarding.

    def _label(self, envs: Any, ended: bool | None, labels: dict[str, Any]) -> None:
        envs, starts, is_ended = self._episodes_meant("label", envs, ended)
        if self.num_envs is None:
            rows = [labels]
        else:
            columns = {name: values_in(own, len(envs), name, "env") for name, own in labels.items()}
            rows = [{name: column[row] for name, column in columns.items()} for row in range(len(envs))]
        rows, is_here = list(map(self._own_labels, rows)), (starts >= 0) | (not is_ended)
        notes = self._undrained.notes.with_labels(
            names_of(envs[is_here], starts[is_here]), list(compress(rows, is_here))
        )
        gone = dict(compress(zip(envs.tolist(), rows, strict=True), ~is_here))
        self._label_stored(gone, partial(setattr, self, "_undrained", self._undrained._replace(notes=notes)))

    def _discard(self, envs: Any, ended: bool | None) -> None:
        envs, starts, is_ended = self._episodes_meant("discard", envs, ended)
        undrained = self._undrained
        is_new = undrained.notes.are_kept(envs, starts)
        envs, starts = envs[is_new], starts[is_new]
        last_starts, is_begun = undrained.last_ended(envs)
        if not is_ended:  # Only an env's oldest episode can be drained in part.
            is_begun = (last_starts < 0) & (undrained.taken[envs] > 0)
        is_here = (last_starts >= 0) | (not is_ended)
        stored = self._stored_ends("discard", envs[~is_here].tolist())
        stats = self._stats.without_last_of(np.array([*envs[is_here], *stored])) if is_ended else self._stats
        notes = undrained.notes.with_discarded(names_of(envs[is_here], starts[is_here]))

        def write() -> None:
            self._undrained, self._stats = undrained._replace(notes=notes), stats

        self._discard_stored(stored, envs[is_begun].tolist(), write)

    def _has_envs(self) -> bool:
        return self._rollout.has_env_axis

    def _episodes_meant(self, method: str, envs: Any, ended: bool | None) -> tuple[Array, Array, bool]:
        """The envs that these arguments name; the first call of an episode of each; and whether those have ended."""
        if self.num_envs is None:
            self._check_one_env(envs, ended)
            if self._blocked == NOT_RESET:
                raise needs_reset(NOT_RESET)
        chosen = self._chosen(envs)
        chosen = self._rollout.all_envs if chosen is None else chosen
        progress = self._progress_of(chosen)
        if self.num_envs is None:
            ended = bool(progress.is_waiting[0])
        elif ended is None and len(unclear := chosen[self._have_just_ended(chosen, progress)]):
            raise ValueError(
                f"{method}: the last step has ended the episodes of envs {unclear.tolist()}; pass ended=True for those "
                "episodes, or ended=False for the next ones"
            )
        if ended:
            return chosen, self._undrained.last_ended(chosen)[0], True
        is_upcoming = progress.is_waiting | (not self._rollout.fields.stores)
        if self._unstarted is not None:
            is_upcoming |= self._unstarted[chosen]
        return chosen, self._rollout.newest_calls(chosen) + np.where(is_upcoming, 1, -progress.t), False

    def _have_just_ended(self, envs: Array, progress: Progress) -> Array:
        stores = self._rollout.fields.stores
        if not self._may_reset_in_step or "terminated" not in stores:
            return progress.is_waiting
        rows = self._rollout.newest_rows(envs)
        return stores["terminated"].gather(rows) | stores["truncated"].gather(rows)  # type: ignore[no-any-return]

    def _with_notes_moved(self, undrained: Undrained, envs: Array) -> Undrained:
        """What is undrained, once these envs start new episodes at their newest calls."""
        if undrained.notes.is_empty:
            return undrained
        return undrained._replace(notes=undrained.notes.after_reset(envs, self._rollout.newest_calls(envs)))

    def _stats_with(self, returns: Array, lengths: Array, envs: Array, later: Array | int) -> Stats:
        """The stats with the episodes that end so many calls after these envs' newest, less those discarded."""
        notes = self._undrained.notes
        if notes.discarded:
            is_kept = notes.are_kept(envs, self._rollout.newest_calls(envs) + later - lengths)
            returns, lengths, envs = returns[is_kept], lengths[is_kept], envs[is_kept]
        return self._stats.with_episodes(returns, lengths, envs)

    # Accepting staged calls.

    def _settle(self) -> None:
        """Accept the pending calls."""
        rollout = self._rollout
        if rollout.end > rollout.size:
            calls = self._pending[: (rollout.end - rollout.size) // rollout.num_envs]
            self._accept(rollout.fields, calls, None, self._blocked)

    def _accept_in_lockstep(self, writer: ReplayWriter, staged: FieldStores, call: Call, blocked: str | None) -> bool:
        """`_accept` for one call of all envs into replay. It says False if the fast path does not take the call."""
        rollout, lockstep = self._rollout, writer.lockstep_for(staged)
        if lockstep is None:
            return False
        now, _, finals = call
        start, stop, stats = rollout.size, rollout.size + rollout.num_envs, self._stats
        advance = lockstep.advance(start, self._progress, finals is not None)
        if advance.returns is not None and not self._settings.final_obs:
            return False
        add = lockstep.plan(start, self._progress.t, advance, finals and finals.last_obs)
        if add is None:
            return False
        if advance.returns is not None:
            stats = stats.with_episodes(advance.returns, advance.lengths[advance.ends], advance.ends)
        rollout.times[start:stop] = now

        def write() -> None:
            rollout.size = rollout.end = stop
            self._progress, self._stats, self._blocked = advance.progress, stats, blocked

        commit(add, write)
        return True

    def _accept(
        self, staged: FieldStores, calls: list[Call], envs: Array | None, blocked: str | None, repeats: int = 1
    ) -> None:
        """Account for the calls of these envs in the rows after the rollout's `size`, and write them into replay.

        Args:
            repeats: How many calls each entry of `calls` stands for.
        """
        rollout, writer = self._rollout, self._replay_writer
        moved = rollout.all_envs if envs is None else envs
        count = len(calls) * repeats
        start, stop = rollout.size, rollout.size + count * len(moved)
        leaves = staged.view(slice(start, stop))
        rewards = leaves["reward"][0]
        progress = self._progress
        if progress.returns.ndim != rewards.ndim:  # The first rewards show that there are several objectives.
            progress = Progress(progress.t, np.zeros((rollout.num_envs, *rewards.shape[1:])), progress.is_waiting)
        is_done = leaves["terminated"][0] | leaves["truncated"][0]
        resets_in_step = self._resets_in_step or calls[0][2] is not None
        advance = advanced(progress if envs is None else progress.of(envs), is_done, rewards, resets_in_step)
        self._stage_times_and_infos(calls, start, stop, len(moved))
        links, stats = rollout.links, self._stats
        if links is not None:
            newest, numbers = np.arange(stop - len(moved), stop), links.calls[moved] + count
        endings, new_endings, next_obs = self._undrained.endings, [], leaves["obs"]
        place = len(endings)
        if advance.returns is not None:
            ends = advance.ends
            later, places = np.divmod(ends, len(moved))
            stats = self._stats_with(advance.returns, advance.lengths[ends], moved[places], later + 1)
            last_obs = None  # Unless they are in the rows of the ends.
            if not self._settings.final_obs:
                last_obs = [leaf.take(ends, 0) for leaf in rollout.observations_before(staged, start, stop)]
            elif resets_in_step:
                last_obs = _last_observations(calls, next_obs)
            if writer is None:
                new_endings = [self._endings_in(advance, leaves, calls if resets_in_step else None, last_obs, moved)]
            elif last_obs is not None:
                next_obs = _with_rows(next_obs, ends, last_obs)
        if not rollout.has_env_axis and blocked is None and advance.progress.is_waiting[0]:
            blocked = ENDED

        def write() -> None:
            rollout.fields = staged
            rollout.size = rollout.end = stop
            if links is not None:
                links.newest[moved], links.calls[moved] = newest, numbers
            if envs is not None:
                progress.put(envs, advance.progress)
            self._progress = advance.progress if envs is None else progress
            endings[place:] = new_endings
            self._pending, self._stats, self._blocked = [], stats, blocked

        if writer is None:
            return commit(write)
        leaves["obs"], leaves["next_obs"] = rollout.observations_before(staged, start, stop), next_obs
        writer.replay._guard.write(writer.add, staged, leaves, advance, envs, self._settings.final_obs, write)

    def _stage_times_and_infos(self, calls: list[Call], start: int, stop: int, width: int) -> None:
        """Write the times and the info ids of the calls in these rows, which each moved `width` envs."""
        rollout = self._rollout
        if len(calls) == 1:
            rollout.times[start:stop], first, _ = calls[0]
            if self._keeps_infos:
                rollout.info_ids[start:stop] = np.arange(first, first + width) if first else 0
            return
        times, info_ids, _ = zip(*calls, strict=True)
        rollout.times[start:stop].reshape(-1, width)[:] = np.array(times)[:, None]
        firsts = np.array(info_ids)[:, None]
        rollout.info_ids[start:stop].reshape(-1, width)[:] = np.where(firsts, firsts + rollout.all_envs, 0)

    def _endings_in(
        self, advance: Advance, leaves: Leaves, calls: list[Call] | None, last_obs: list[Array] | None, envs: Array
    ) -> Endings:
        """The episodes that ended in the rows after the rollout's `size`, which have these leaves.

        Args:
            calls, last_obs: Where their last infos are, and their last observations, unless those rows have them.
        """
        rollout, ends = self._rollout, advance.ends
        later, places = np.divmod(ends, len(envs))
        rows, ended = rollout.size + ends, envs[places]
        if calls is None:
            info_ids = rollout.info_ids[rows]
        else:
            firsts = np.array([0 if own is None else own.info_id for _, _, own in calls]).take(later, mode="clip")
            info_ids = np.where(firsts, firsts + places, 0)
        return Endings(
            envs=ended,
            calls=rollout.newest_calls(ended) + later + 1,
            lengths=advance.lengths[ends],
            terminated=leaves["terminated"][0][ends],
            truncated=leaves["truncated"][0][ends],
            last_obs_unknown=np.full(len(ends), not self._settings.final_obs),
            times=rollout.times[rows],
            info_ids=info_ids,
            last_obs=[leaf.take(ends, 0) for leaf in leaves["obs"]] if last_obs is None else last_obs,
        )

    def _truncation(self, envs: Array) -> tuple[Array, Undrained, Stats]:
        """The envs among these whose episodes a reset would cut short, and then the undrained and the stats."""
        progress, undrained = self._progress.of(envs), self._undrained
        cut_short = np.sort(envs[progress.running_t() > 0])
        if not len(cut_short):
            return cut_short, undrained, self._stats
        progress = self._progress.of(cut_short)
        if self._replay_writer is None:
            ended = Endings.now(self._rollout, cut_short, progress.t, truncated=True)
            undrained = undrained._replace(endings=[*undrained.endings, ended])
        return cut_short, undrained, self._stats_with(progress.returns, progress.t, cut_short, 0)

    def _commit_truncation(self, envs: Array, write: Write) -> None:
        if self._replay_writer is not None and len(envs):
            self._replay_writer.truncate(envs, write)
        else:
            commit(write)

    def _make_room(self, rows: int) -> None:
        self._settle()
        rollout, writer = self._rollout, self._replay_writer
        if writer is not None:  # `_read_whole` may hold only the replay buffer's lock.
            locked(writer.replay._guard.lock, rollout.make_room, rows, self._needed_since())
        elif rollout.make_room(rows, self._needed_since()) and self._infos:
            needed = [rollout.info_ids[: rollout.size], *(ended.info_ids for ended in self._undrained.endings)]
            self._infos = self._infos.only(np.concatenate(needed))

    def _needed_since(self) -> Array:
        """For each env, the number of its oldest call that a window or a drain may need."""
        if self._replay_writer is None:
            return self._undrained.since
        return self._rollout.newest_calls(self._rollout.all_envs) - self._settings.lookback

    # Checking arguments.

    def _chosen(self, envs: Any) -> Array | None:
        """The checked indices of some envs; None for all, in their order."""
        if envs is None:
            return None
        count = self.num_envs
        if count is None:
            raise ValueError("envs: a collector without num_envs has one env, so leave it out")
        if "bool" in str(getattr(envs, "dtype", "")):
            raise TypeError("envs: expected indices, found a mask; pass np.flatnonzero(mask), and only those rows")
        chosen = np.array(integer_array(envs if isinstance(envs, (list, tuple, range)) else _host(envs), "envs"))
        ordered = np.sort(chosen)
        if len(chosen) and not 0 <= ordered[0] <= ordered[-1] < count:
            found = ordered[0] if ordered[0] < 0 else ordered[-1]
            raise IndexError(f"envs: expected indices from 0 to {count - 1}, found {found}")
        if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
            raise ValueError(f"envs: expected distinct indices, found env {repeated[0]} more than once")
        return None if len(chosen) == count and (chosen == ordered).all() else chosen

    def _check_can_step(self, envs: Array | None) -> None:
        if self._blocked:
            raise needs_reset(self._blocked)
        self._settings.check_dataset()
        envs = self._rollout.all_envs if envs is None else envs
        if self._unstarted is not None and len(unstarted := envs[self._unstarted[envs]]):
            raise needs_reset(f"envs {unstarted.tolist()} have had none yet")
        if self._waits_for_resets:
            self._settle()
            if len(ended := envs[self._progress.is_waiting[envs]]):
                if self._infers_mode:
                    raise needs_reset(
                        f"envs {ended.tolist()} have ended, and no final_obs came with that. {UNDECLARED}"
                    )
                how = "envs=" if self._settings.owner == "collector" else "options={'reset_mask': ...}"
                raise needs_reset(f"envs {ended.tolist()} have ended; pass {how}")

    def _check_takes_final_obs(self) -> None:
        if not self._settings.final_obs:
            raise ValueError("final_obs: expected none, as this collector was made with final_obs=False; found some")
        if not self._resets_in_step:
            raise ValueError(
                "final_obs: expected it only with autoreset_mode='SameStep'; in any other, obs has the last observation"
            )

    def _unstarted_without(self, envs: Array) -> Array | None:
        if self._rollout.fields.stores and self._unstarted is None:
            return None
        unstarted = np.ones(self._rollout.num_envs, bool) if self._unstarted is None else self._unstarted.copy()
        unstarted[envs] = False
        return unstarted if unstarted.any() else None

    # Infos, and the last observations of same-step mode.

    def _info_fields(self, staged: FieldStores, result: Any, envs: Array | None) -> dict[str, Any]:
        _, _, terminated, truncated, info = result
        if not self._rollout.has_env_axis:
            return self._settings.fields_of(info)
        self._settle()
        is_running = ~self._progress_of(envs).is_waiting
        rows, is_final = len(is_running), None
        if self._may_reset_in_step:
            flags = self._stager.flags
            is_done = np.asarray(flags(terminated, "terminated", rows) | flags(truncated, "truncated", rows))
            is_final = is_done if is_done.any() else None
        packed = vector_infos.packed(vector_infos.checked(info, rows))
        return vector_infos.info_fields(self._settings.info_fields, packed, is_running, is_final, staged)

    def _finals(
        self, staged: FieldStores, ended: Array, rows: int, obs: Any, info: Any, final_obs: Any
    ) -> tuple[FieldStores, Finals | None, Any]:
        """The fields that can hold the ends of the staged rows that `ended`; those ends; and the rest of the info.

        The ends are None if the envs turn out not to have reset themselves.
        """
        if type(info) is not dict:
            info = vector_infos.checked(info, rows)
        key = None
        last_obs: list[Array] = []
        if final_obs is not None:
            staged, last_obs = self._last_rows(staged, final_obs, ended, rows)
        elif not self._settings.final_obs:
            pass
        elif (key := vector_infos.final_obs_key(info)) is not None:
            given = vector_infos.final_obs_in(info, key, ended)
            staged, last_obs = self._last_rows(staged, given, ended, rows)
            if self._overwrites is not None and not self._overwrites.is_cleared:
                self._check_not_overwritten(self._overwrites, staged, ended, last_obs, given, obs)
        elif self._infers_mode:
            return staged, None, info
        else:
            where = "in the info" if self._settings.owner == "recorder" else "as an argument or in the info"
            raise self._missing_final_obs(where, list(vector_infos.packed(info)))
        if not self._keeps_infos:
            return staged, Finals(last_obs, 0), None
        # Beside its own name for last observations, Gymnasium has the next episode's info.
        info, last_infos = vector_infos.without_ends(info, rows, is_of_step=key != "final_obs")
        return staged, Finals(last_obs, self._infos.add(last_infos, rows)), info

    def _missing_final_obs(self, where: str, found: Any) -> ValueError:
        maker = "record" if self._settings.owner == "recorder" else "Collector"
        return ValueError(
            f"expected 'final_obs' {where} when an episode ends in same-step mode, found {found or 'none'}. If the "
            f"envs never show it, pass final_obs=False to {maker}. If they reset in another way, set autoreset_mode= "
            "to that"
        )

    def _last_rows(self, staged: FieldStores, given: Any, ended: Array, rows: int) -> tuple[FieldStores, list[Array]]:
        """The fields that can hold the last observations in these rows of `given`, and copies of those."""
        layout = staged.stores["obs"].layout
        own, last_obs = final_observations(given, ended, rows, layout, self._spaces["obs"])
        if own is layout:
            return staged, last_obs
        staged, leaves = self._rollout.fitted(staged, Steps((("obs", own),), {"obs": last_obs}))
        return staged, leaves["obs"]

    def _check_not_overwritten(
        self, check: OverwriteCheck, staged: FieldStores, ended: Array, last_obs: list[Array], given: Any, obs: Any
    ) -> None:
        rollout, store = self._rollout, staged.stores["obs"]
        rows = rollout.end + ended
        before = store.take(rows - rollout.num_envs if rollout.links is None else rollout.links.previous[rows])
        check.check(store.layout, ended, before, last_obs, store.take(rows), given, obs)

    # Reading.

    def _read(self, method: Callable[..., T], *args: Any) -> T:
        """Call a method that needs the pending calls accepted. In a signal handler it gets a copy to do that on."""
        guard = self._guard
        if guard.is_in_use():
            finish_interrupted_writes()
            return method(self._settled_copy(), *args)
        with guard.lock: return method(self, *args)  # fmt: skip  # noqa: E701

    def _settled_copy(self) -> Collector:
        """An equal to read from, with no pending calls. It shares the arrays, and leaves this collector as it is."""
        if self._rollout.end == self._rollout.size:
            return self
        result = object.__new__(Collector)
        vars(result).update(vars(self))
        result._rollout = copy.copy(self._rollout)
        result._undrained = self._undrained._replace(endings=list(self._undrained.endings))
        result._settle()
        return result

    def _progress_of(self, envs: Array | None) -> Progress:
        self._settle()
        return self._progress if envs is None else self._progress.of(envs)

    def _t(self) -> Any:
        t = self._progress_of(None).t
        return t.copy() if self._rollout.has_env_axis else t.item()

    def _window(self, k: int, field: str, pad: str, one_hot: bool) -> Any:
        rollout, stores = self._rollout, self._rollout.fields.stores
        if not stores:
            raise needs_reset(NOT_RESET)
        arguments = k, field, pad, one_hot
        is_usual = type(k) is int and type(field) is type(pad) is str and type(one_hot) is bool
        window = self._windows.get(arguments) if is_usual else None
        if window is None:
            shape = self._settings.check_window(k, field, pad, one_hot, stores)
            window = shape, FieldSpec(field_name(field), self._spaces.get(field), True)
            if is_usual:
                self._windows[arguments] = window
        t = self._progress_of(None).t
        return last_values(stores.get(field), rollout.recent_rows, t, field == "obs", *window, rollout.has_env_axis)

    def _take_stats(self) -> dict[str, Array]:
        reward_shape = self._progress_of(None).returns.shape[1:]
        return hand_over(self._stats.columns(reward_shape), self, "_stats", Stats())

    def _is_ready(self) -> bool:
        return not self._blocked and not self._progress_of(None).is_waiting.any()

    # Draining.

    def _plan_drain(self, running: bool, packed: bool, copy: bool = True) -> Drain:
        self._settle()
        undrained = self._undrained
        if "action" not in self._rollout.fields.stores or not (running or undrained.endings or undrained.held):
            return Drain(Episodes() if packed else [], undrained)
        plan = self._drain_plan(undrained, self._progress.running_t(), running)
        self._rollout.full_at = 0  # The next step drops the rows that are no longer needed.
        if not undrained.held:
            found = Episodes._holding(plan.packed(self._spaces, copy)) if packed else plan.episodes(self._spaces)
            return Drain(found, plan.rest, plan.first_calls)
        episodes, held = released(with_held(undrained.held, plan.episodes(self._spaces)), running)
        return Drain(Episodes(episodes) if packed else episodes, plan.rest._replace(held=held))

    def _drain_plan(self, undrained: Undrained, t: Array, running: bool) -> DrainPlan:
        return DrainPlan(self._rollout, self._infos, undrained, t, self._settings.lookback, running)

    def _with_all_held(self, undrained: Undrained) -> Undrained:
        """What is undrained, once the episodes, which have all ended, have left the rollout."""
        if not undrained.endings:
            return undrained
        plan = self._drain_plan(undrained, np.zeros_like(self._progress.t), True)
        return plan.rest._replace(held=with_held(undrained.held, plan.episodes(self._spaces)))

    # Writing to a dataset.

    def _plan_shipment(self, delivery: Delivery, running: bool, is_closing: bool) -> Shipment:
        self._settle()
        undrained, mark = self._undrained, delivery.mark
        if not (running or undrained.endings or undrained.held):
            return Shipment(None, undrained)
        drain = self._plan_drain(running, True, copy=False)
        contents = drain.episodes._current()
        discarded = self._ended_but_discarded()
        if not (contents.metadata.count or discarded or (is_closing and (mark.has_takes or mark.shown))):
            return Shipment(None, drain.rest)
        are_takes = ~np.logical_or.reduce(contents.steps.chunks.flags)
        begun, take_back = delivery.lend_encoders(drain.first_calls())

        def work(writer: TakeWriter) -> None:
            writer.go_on()
            entries, envs = writer.add(contents, are_takes, begun), contents.metadata.values("env_index")
            for at in np.flatnonzero(~are_takes).tolist():
                writer.note_ended(envs[at], [entries[at].number] if at in entries else [])
            for env in discarded:
                writer.note_ended(env, [])
            if is_closing:
                writer.shown = writer.show(self._labels_of_running())

        def afterwards() -> None:
            take_back()
            if not self._rollout.has_env_axis:  # Nothing else of its one env is waiting.
                delivery.start_block()

        return Shipment(work, drain.rest, afterwards)

    def _ended_but_discarded(self) -> list[int]:
        """The envs whose last ended episode is undrained, and discarded."""
        undrained, envs = self._undrained, self._rollout.all_envs
        if not undrained.notes.discarded:
            return []
        return envs[~undrained.notes.are_kept(envs, undrained.last_ended(envs)[0])].tolist()  # type: ignore[no-any-return]

    def _labels_of_running(self) -> dict[int, dict[str, Any]]:
        envs, labels = self._rollout.all_envs, self._undrained.notes.labels
        names = names_of(envs, self._rollout.newest_calls(envs) - self._progress.t)
        return {name[0]: labels[name] for name in names if name in labels}

    def _work_ahead(self, delivery: Delivery) -> None:
        """Encode the frames that steps have started from. The newest is left, as a reset may yet replace it."""
        rollout, store = self._rollout, self._rollout.fields.stores.get("obs")
        if store is None:
            return
        delivery.watch(store.layout)
        if not delivery.encodes_ahead:
            return
        index, newest, t = rollout.index(), rollout.newest_calls(rollout.all_envs), self._progress.running_t()
        is_kept = self._undrained.notes.are_kept(rollout.all_envs, newest - t)

        def frame_of(env: int, leaf: int, call: int) -> Array:
            row = int(index.rows(index.positions(np.array(env), np.array(call))))
            return store.view(slice(row, row + 1))[leaf][0]  # type: ignore[no-any-return]

        for env in np.flatnonzero(is_kept & (t > self._undrained.taken)).tolist():
            calls = range(newest[env] - t[env] + self._undrained.taken[env], newest[env])
            for path in delivery.cameras:
                delivery.encode_ahead(env, calls, path, partial(frame_of, env, store.layout.paths.index(path)))

    # Forks and saved states.

    def _left_out_of_forks(self) -> list[Any]:
        return [] if self._replay_writer is None else [self._replay_writer]

    def _branch_off(self, had_replay: bool) -> None:
        self._settle()
        self._keeps_infos = self._settings.infos
        if had_replay:
            since = self._rollout.newest_calls(self._rollout.all_envs) - self._settings.lookback
            self._undrained = self._undrained._replace(since=since, taken=self._progress.running_t())
        self._undrained = self._undrained.renamed()

    def _described_settings(self) -> dict[str, Any]:
        own = {"kind": "Collector", "num_envs": self.num_envs, "autoreset_mode": self._mode.value}
        return own | self._settings.described()

    def _described_spaces(self) -> dict[Any, Any]:
        return {key: self._spaces[key] for key in ("obs", "action")}

    def _set_recording(self, state: Mapping[str, Any], rollback: bool | None) -> None:
        saved = checked_recording(self, self._described_settings(), state)
        with reading_state():
            mark = self._mark_to_resume(state, rollback, is_restored=False)

        def write() -> None:
            saved.write()
            self._blocked = saved.blocked

        self._resume(mark, write)

    def _state(self) -> dict[str, Any]:
        settled = self._settled_copy()
        rollout, info_ids = settled._rollout.state(settled._needed_since())
        progress = settled._progress
        return {
            "rollout": rollout | {"infos": self._infos.infos(info_ids) if self._infos else None},
            "progress": {"t": progress.t, "returns": progress.returns, "is_waiting": progress.is_waiting},
            "unstarted": self._unstarted,
            "undrained": settled._undrained.state(self._infos),
            "stats": settled._stats.columns(progress.returns.shape[1:]),
            "links": None if self._replay_writer is None else self._replay_writer.state(),
        }

    def _plan_restore(self, state: Mapping[str, Any]) -> Write:
        state, mode = upgraded(state), None if self._infers_mode else self._mode
        other = Collector._for_recorder(self.num_envs, self._spaces, self._settings, mode)
        rows, stats, progress = state["rollout"], state["stats"], state["progress"]
        other._rollout.restore(rows, other._infos.add_each(rows["infos"] or [NO_INFO] * len(rows["times"])))
        other._progress = Progress(progress["t"], progress["returns"], progress["is_waiting"])
        other._unstarted = state["unstarted"]
        other._undrained = Undrained.restored(state["undrained"], other._infos)
        if len(stats["length"]):
            other._stats = Stats().with_episodes(stats["return"], stats["length"], stats["env_index"])
        other._delivery = self._delivery
        other._guard, other._overwrites, other._blocked = self._guard, self._overwrites, self._blocked
        writer = other._replay_writer
        if writer is not None:
            writer.replay._guard.write(writer.restore, state["links"])

        def write() -> None:
            if writer is not None:
                locked(writer.replay._guard.lock, writer.claim)
            vars(self).update(vars(other))

        return write


def _host(value: Any) -> Any:
    """An array in place of a tensor, which may be on a GPU."""
    numbers = as_numbers(value)
    return value if numbers is None else numbers


def _as_rows(value: Any, axes: tuple[int, ...], name: str, space: Space | None) -> Any:
    """A value of `extend`, with its axes of time and envs made one."""
    if varies(space) and isinstance(value, (list, tuple)):  # A sequence for each call, of an item for each env.
        is_whole = len(value) == axes[0] and all(len(own) == axes[1] for own in value if axes[1:])
        if is_whole:
            return object_array([item for own in value for item in own] if axes[1:] else value)

    def merged(leaves: tuple[Any, ...]) -> Array:
        array = leaves[0] if isinstance(leaves[0], np.ndarray) else as_numbers(leaves[0])
        if array is None or array.shape[: len(axes)] != axes:
            meaning = "time and envs" if len(axes) == 2 else "time"
            raise ValueError(
                f"{name}: expected arrays whose shape starts with {axes}, for {meaning}; found {shown(leaves[0])}"
            )
        return array.reshape(int(np.prod(axes)), *array.shape[len(axes) :])

    return map_together(merged, [value])


def _last_observations(calls: list[Call], like: list[Array]) -> list[Array]:
    """The leaves of the last observations that came with some calls in same-step mode, in the dtypes of `like`."""
    by_leaf = zip(*[finals.last_obs for _, _, finals in calls if finals is not None], strict=True)
    return [
        np.concatenate(parts, dtype=leaf.dtype, casting="unsafe") for parts, leaf in zip(by_leaf, like, strict=True)
    ]


def _with_rows(leaves: list[Array], rows: Array, others: list[Array]) -> list[Array]:
    """Copies of the leaves, with others in some rows."""
    result = [np.array(leaf) for leaf in leaves]
    for leaf, values in zip(result, others, strict=True):
        leaf[rows] = values
    return result
