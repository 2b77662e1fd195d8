"""The recorder of a Gymnasium vector env."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from lookback.arguments import shown
from lookback.episodes.fields import check_same_extras
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.values import Array, as_numbers
from lookback.recording.feed import Feed
from lookback.recording.recorder import Recorder
from lookback.recording.reel import Reel, last_row
from lookback.recording.settings import NOT_RESET, Settings, as_action, needs_reset, warn_if_unlike
from lookback.recording.stats import Stats
from lookback.recording.tape import Ending, Tape
from lookback.recording.vector import autoreset
from lookback.recording.vector import infos as vector_infos
from lookback.recording.vector.infos import VectorInfo
from lookback.storage.arrays import Columns


class VectorRecorder(Recorder, VectorWrapper):
    """Records a Gymnasium `VectorEnv`. `record` makes one, and describes the settings."""

    def __init__(self, env: VectorEnv[Any, Any, Any], **settings: Any) -> None:
        VectorWrapper.__init__(self, env)
        checked, count = Settings(**settings), env.num_envs
        self._mode = autoreset.autoreset_mode(env, checked.autoreset_mode)
        self._start(checked)
        spaces = env.single_observation_space, env.single_action_space
        self._tape = Tape(count, *spaces, checked.lookback)
        self._feed = None if checked.into is None else Feed(checked.into, count, *spaces)
        self._t = np.zeros(count, np.int64)
        self._returns: Array = np.zeros(count)
        self._ended = np.zeros(0, np.intp)  # The envs whose episode has ended, and which still have to be reset.
        self._stats = Stats()
        self._info_dtypes: dict[str, Any] = {}
        self._warned: set[str] = set()

    @property
    def t(self) -> Array:
        """The steps so far in each env's running episode: 0 on a first observation."""
        return self._t.copy()

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset all envs, or those in `options["reset_mask"]`. Episodes that were running end as truncated."""
        mask = np.ones(self.num_envs, bool)
        if options is not None and "reset_mask" in options:  # Gymnasium pops it, so it is read first.
            mask = self._flags(options["reset_mask"], "reset_mask").copy()
            if self._blocked and not mask.all():
                raise needs_reset(f"{self._blocked}; it must reset all envs")
        observations, info = result = self._move("reset", seed=seed, options=options)
        tape = self._tape
        still_ended = self._ended[~mask[self._ended]]
        if len(still_ended) < len(self._ended) and autoreset.resets_again(self.env, self._mode):
            still_ended = self._ended
        cut_short = mask & self._is_running() & (self._t > 0)
        if cut_short.any():
            if self._feed is not None:
                self._feed.truncate(cut_short)
            envs = np.flatnonzero(cut_short)
            self._end(envs, np.zeros_like(mask), cut_short, None, None, False)
            self._ended = np.union1d(self._ended, envs)  # In case the new observations are refused.
        tape.restart(mask, tape.obs.staged(observations), self._own(info))
        self._restart(np.flatnonzero(mask))
        self._ended, self._blocked = still_ended, None
        return result  # type: ignore[no-any-return]

    def step(self, actions: Any, **extras: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step all envs. Each extra, such as `value=`, has a row per env, and becomes a per-step field."""
        if self._blocked:
            raise needs_reset(self._blocked)
        if self._mode is AutoresetMode.DISABLED and len(self._ended):
            raise needs_reset(f"envs {self._ended.tolist()} have ended; pass options={{'reset_mask': ...}}")
        tape, reels = self._tape, self._extra_reels(extras)
        action = tape.action.staged(as_action(actions, self.action_space) if type(actions) is tuple else actions)
        if not tape.action.has_layout:
            warn_if_unlike(
                action.layout.unbatched.read([array[0] for array in action.arrays], 0), self.single_action_space
            )
        staged = {name: reels[name].staged(value) for name, value in extras.items()}
        if self._feed is not None:
            self._feed.check(last_row(action), extras, self._settings.info_fields, self._is_running())
        result = self._move("step", actions)
        self._record(action, reels, staged, *result)
        self._blocked = None
        return result  # type: ignore[no-any-return]

    def window(self, k: int, field: str = "obs", *, pad: str = "zeros", one_hot_discrete: bool = False) -> Any:
        """The last `k` values of "obs", "action", "reward" or an extra, with shape `(num_envs, k, ...)`.

        Before an episode's start come zeros or, with `pad="repeat"`, its first value.
        """
        tape = self._tape
        if not tape.obs.has_layout:
            raise needs_reset(NOT_RESET)
        k, repeat = self._settings.check_window(k, field, pad, tape.extras)
        reels = {"obs": tape.obs, "action": tape.action, "reward": tape.reward, **tape.extras}
        reel = reels.get(field) or Reel(field, None, self.num_envs)
        return reel.window(k, self._t + (field == "obs"), repeat, one_hot_discrete)

    def drain(self, *, running: bool = True) -> list[SingleAgentEpisode]:
        """The episodes that ended since the last drain and, if `running`, chunks of the others; by env, then time."""
        self._settings.check_drain()
        return self._tape.drain(self._t, self._is_running(), running)

    def stats(self) -> dict[str, Array]:
        """The `return`, `length` and `env_index` of each episode that ended since the last call."""
        return self._stats.take()

    def _is_running(self) -> Array:
        mask = np.ones(self.num_envs, bool)
        mask[self._ended] = False
        return mask

    def _extra_reels(self, extras: dict[str, Any]) -> dict[str, Reel]:
        tape, later = self._tape, self._settings.info_fields
        if tape.action.has_layout and not later and extras.keys() == tape.extras.keys():
            return tape.extras
        self._settings.check_extras(extras)
        if not tape.action.has_layout:
            return {name: Reel(name, None, self.num_envs) for name in (*extras, *later)}
        check_same_extras(tape.extras, (*extras, *later), "step")
        return tape.extras

    def _record(self, action: Columns, reels: dict[str, Reel], staged: dict[str, Columns], *result: Any) -> None:
        observations, rewards, terminated, truncated, info = result
        tape, final = self._tape, None
        terminated, truncated = self._flags(terminated, "terminated"), self._flags(truncated, "truncated")
        done = terminated | truncated
        if len(self._ended):
            done[self._ended] = False
        envs = done.nonzero()[0]
        obs, reward = tape.obs.staged(observations), tape.reward.staged(rewards)
        if not reward.layout.is_array:
            raise TypeError(f"rewards: expected a number per env, found {shown(rewards)}")
        final_info, same_step = None, self._mode is AutoresetMode.SAME_STEP and len(envs) > 0
        if same_step or self._settings.info_fields:
            packed = vector_infos.packed(info, self.num_envs)
            staged = staged | self._staged_info_fields(reels, packed, done if same_step else None)
            if same_step:
                obs, final = self._final_observations(packed, envs, obs)
                final_info, info = self._own(packed.get("final_info")), vector_infos.without_finals(info)
        own_info = self._own(info)
        if self._feed is not None:
            self._write_into(obs, action, reward, terminated, truncated, staged, envs, final)

        tape.obs.commit(obs)
        tape.action.commit(action)
        tape.reward.commit(reward)
        tape.extras = reels
        for name, columns in staged.items():
            reels[name].commit(columns)
        if own_info is not None:
            tape.infos[tape.row] = own_info
        self._advance(reward.arrays[0][reward.size - 1])
        self._ended = envs[:0] if same_step else envs
        if len(envs):
            self._end(envs, terminated, truncated, final, final_info, same_step)
        if same_step:
            self._restart(envs)
        if self._feed is not None:
            tape.trim()

    def _advance(self, rewards: Array) -> None:
        self._t += 1
        if self._returns.ndim < rewards.ndim:  # The first rewards show that there are several objectives.
            self._returns = np.zeros(rewards.shape)
        self._returns += rewards
        if len(self._ended):  # For these envs the call was a reset, not a step.
            self._restart(self._ended)

    def _restart(self, envs: Array) -> None:
        self._t[envs] = 0
        self._returns[envs] = 0

    def _end(
        self,
        envs: Array,
        terminated: Array,
        truncated: Array,
        final: Columns | None,
        info: VectorInfo | None,
        own: bool,
    ) -> None:
        lengths = self._t[envs]
        self._stats.add(self._returns[envs], lengths, envs)
        if self._feed is None:
            lasts = None if final is None else final.rows()
            flags = list(zip(terminated[envs].tolist(), truncated[envs].tolist(), strict=True))
            self._tape.endings.append(Ending(self._tape.row, envs.tolist(), lengths.tolist(), flags, lasts, info, own))

    def _final_observations(self, info: Any, envs: Array, obs: Columns) -> tuple[Columns, Columns]:
        """The staged observations, widened if the final ones need it, and those."""
        final = autoreset.final_observations(info, envs, obs.layout.unbatched, self._tape.obs.field)
        if "final_obs" not in self._warned and autoreset.warn_if_overwritten(self.env, info, envs, final, obs):
            self._warned.add("final_obs")
        return obs.writable(final.rows(), exact=True), final

    def _staged_info_fields(self, reels: dict[str, Reel], info: Any, finals: Array | None) -> dict[str, Columns]:
        staged, running = {}, self._is_running()
        finals = finals if "final_info" in info else None  # ale-py has none, so its step's own info must do.
        for name in self._settings.info_fields:
            sources = [(info, running)] if finals is None else [(info["final_info"], finals), (info, ~finals)]
            parts = [vector_infos.field_values(source, name, mask) for source, mask in sources if mask.any()]
            for part in parts:
                self._warn_if_retyped(name, getattr(part, "dtype", None))
            if not parts:  # Every env is resetting, so the row is never read.
                layout = reels[name].layout
                parts = [layout.build(layout.allocate(self.num_envs))]
            staged[name] = reels[name].staged(vector_infos.merged(sources[0][1], *parts) if parts[1:] else parts[0])
        return staged

    def _warn_if_retyped(self, name: str, dtype: Any) -> None:
        first = self._info_dtypes.setdefault(name, dtype)
        if first != dtype and name not in self._warned:
            self._warned.add(name)
            warnings.warn(
                f"the dtype of info[{name!r}] changed from {first} to {dtype}. Gymnasium casts every env's value "
                "to the first env's type, so 0 and 0.5 arrive as 0 and 0; make the env always give the same type.",
                stacklevel=5,
            )

    def _write_into(
        self,
        obs: Columns,
        action: Columns,
        reward: Columns,
        terminated: Array,
        truncated: Array,
        extras: dict[str, Columns],
        envs: Array,
        final: Columns | None,
    ) -> None:
        after = [array[obs.size - 1] for array in obs.arrays]
        if final is not None:
            after = [leaf.copy() for leaf in after]
            for leaf, last in zip(after, final.rows(), strict=True):
                leaf[envs] = last
        before = obs.layout.build([array[obs.size - 2] for array in obs.arrays])
        values = {name: last_row(columns) for name, columns in extras.items()}
        mask = self._is_running() if len(self._ended) else None
        step = before, last_row(action), last_row(reward), obs.layout.build(after), terminated, truncated
        self._feed.add(*step, values, mask, self._t == 0)  # type: ignore[union-attr]

    def _flags(self, value: Any, name: str) -> Array:
        flags = value if type(value) is np.ndarray else as_numbers(value)
        if flags is None or flags.shape != self._t.shape:
            raise ValueError(f"{name}: expected {self.num_envs} booleans, one per env, found {shown(value)}")
        return flags.astype(bool, copy=False)

    def _own(self, info: Any) -> VectorInfo | None:
        return VectorInfo(info, self.num_envs) if self._settings.infos and info else None

    def _branch_off(self, was_writing: bool) -> None:
        self._feed = None
        self._tape.branch_off(self._t, self._is_running(), forget=was_writing)
