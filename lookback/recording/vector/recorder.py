"""The recorder of a Gymnasium vector env."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from lookback.arguments import warn
from lookback.batches.source import Pad
from lookback.commits import Write, assigning, together
from lookback.items.values import Array, copy_value, equal
from lookback.recording.recording import Recording
from lookback.recording.settings import PAUSED, RESUMED, GymnasiumArguments, Settings, needs_reset
from lookback.recording.tape import Finals
from lookback.recording.tape_recorder import TapeRecorder
from lookback.recording.vector import autoreset, finals, infos
from lookback.recording.vector.gathering import Gathering
from lookback.recording.vector.info_fields import info_fields
from lookback.recording.vector.infos import VectorInfo
from lookback.storage.fields import FieldStores

if TYPE_CHECKING:
    from typing_extensions import Unpack

_DISABLED = AutoresetMode.DISABLED  # A member of an enum is slow to look up.


class VectorRecorder(TapeRecorder, VectorWrapper):
    """Records a Gymnasium `VectorEnv`. `record` makes one, and describes the settings."""

    def __init__(self, env: VectorEnv[Any, Any, Any], **settings: Unpack[GymnasiumArguments]) -> None:
        VectorWrapper.__init__(self, env)
        checked = Settings(**settings)
        checked.check_kind()
        self._mode = autoreset.autoreset_mode(env, checked.autoreset_mode)
        if autoreset.is_ale(env) and self._mode is AutoresetMode.SAME_STEP and checked.info_fields:
            raise ValueError(
                "info_fields: in same-step mode, ale-py gives the new episode's info in place of that of an episode's "
                "last step; make the env in next-step mode"
            )
        self._start(checked)
        spaces = {"obs": env.single_observation_space, "action": env.single_action_space}
        resets_in_step = self._mode is AutoresetMode.SAME_STEP
        self._recording = Recording(env.num_envs, spaces, checked, resets_in_step)
        self._is_ale = autoreset.is_ale(env)
        self._game_starts = np.zeros(env.num_envs)  # Of ale-py's envs, as of the last call.
        self._needs_infos = resets_in_step or self._is_ale or bool(checked.info_fields)
        self._statistics = autoreset.keys_of_statistics(env) if resets_in_step else ()
        self._gathering = Gathering.of(env) if checked.infos or self._needs_infos else None
        # ale-py copies its last observations, and `Gathering` those of a `SyncVectorEnv`.
        is_copied = self._is_ale or isinstance(env.unwrapped, SyncVectorEnv)
        self._overwrites = None if is_copied else finals.OverwriteCheck()

    @property
    def t(self) -> Array:
        """The steps so far in each env's running episode: 0 on a first observation."""
        return self._recording.progress().t.copy()

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all envs, or those in `options["reset_mask"]`. Episodes that were running end as truncated."""
        if self._blocked == PAUSED:
            return self._call("reset", seed=seed, options=options)  # type: ignore[no-any-return]
        mask = np.ones(self.num_envs, bool)
        if options is not None and "reset_mask" in options:  # Gymnasium pops it, so it is read first.
            mask = self._flags(options["reset_mask"], "reset_mask").copy()
            if self._blocked and not mask.all():
                raise needs_reset(f"{self._blocked}; it must reset all envs")
        is_new = self._blocked == RESUMED  # Then no env is due for a reset of its own.
        observations, info = result = self._reset_env(seed, options)
        if not mask.all() and not autoreset.has_taken_mask(self.env, options or {}):
            mask = self._really_reset(mask, observations)
        waiting = self._recording.progress().waiting
        if mask[waiting].any() and (is_new or not autoreset.resets_again(self.env, self._mode)):
            waiting = waiting[~mask[waiting]]
        self._recording.restart(mask, observations, self._own(info), waiting)
        self._deliver()
        self._blocked = None
        return result  # type: ignore[no-any-return]

    def step(self, actions: Any, **extras: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step all envs. Each extra, such as `value=`, has a row per env, and becomes a per-step field."""
        recording = self._recording
        if self._blocked == PAUSED:
            return self._call("step", actions)  # type: ignore[no-any-return]
        if self._blocked:
            raise needs_reset(self._blocked)
        if self._mode is _DISABLED and len(waiting := recording.progress().waiting):
            raise needs_reset(f"envs {waiting.tolist()} have ended; pass options={{'reset_mask': ...}}")
        staged = recording.stage_decision(actions, extras)
        obs, rewards, terminated, truncated, info = result = self._step_env(actions)
        if self._needs_infos:
            self._record_with_infos(staged, *result)
        else:
            staged = recording.staging.outcome(staged, obs, rewards, terminated, truncated, {})
            recording.add_step(staged, self._own(self._without_finals(info)) if info else None)
        if self._settings.delivery is not None and (np.any(terminated) or np.any(truncated)):
            self._deliver()
        self._blocked = None
        return result  # type: ignore[no-any-return]

    def window(self, k: int, field: str = "obs", *, pad: Pad = "zeros", one_hot_discrete: bool = False) -> Any:
        """The last `k` values of "obs", "action", "reward" or an extra, with shape `(num_envs, k, ...)`.

        Before an episode's start come zeros or, with `pad="repeat"`, its first value.
        """
        return self._recording.window(k, field, pad, one_hot_discrete)

    def __del__(self) -> None:
        """Some versions of Gymnasium would close the env here, though a copy of this recorder may still be using it."""

    def _reset_env(self, seed: Any, options: Any) -> Any:
        if self._gathering is None:
            return super()._reset_env(seed, options)
        return self._gathering.during(self.env.unwrapped, super()._reset_env, seed, options)

    def _step_env(self, action: Any) -> Any:
        if self._gathering is None:
            return super()._step_env(action)
        return self._gathering.during(self.env.unwrapped, super()._step_env, action)

    def _described_settings(self) -> dict[str, Any]:
        own = {"kind": "VectorEnv", "num_envs": int(self.num_envs), "autoreset_mode": self._mode.value}
        return own | super()._described_settings()

    def _own_state(self) -> dict[str, Any]:
        return super()._own_state() | {"game_starts": self._game_starts}

    def _prepare_own_state(self, state: Mapping[str, Any]) -> Write:
        return together([super()._prepare_own_state(state), assigning(self, _game_starts=state["game_starts"])])

    def _record_with_infos(
        self, staged: FieldStores, obs: Any, rewards: Any, terminated: Any, truncated: Any, info: Any
    ) -> None:
        """Record a step whose infos hold fields, or the last observations of episodes."""
        recording = self._recording
        is_final = None
        if self._mode is AutoresetMode.SAME_STEP:
            is_done = self._flags(terminated, "terminated") | self._flags(truncated, "truncated")
            is_final = is_done if is_done.any() else None
        packed, fields = infos.packed(info), {}
        if self._is_ale and self._mode is AutoresetMode.NEXT_STEP:
            self._follow_games(packed)
        if self._settings.info_fields:
            fields = info_fields(
                self._settings.info_fields, packed, recording.progress().is_running(), is_final, staged
            )
        staged = recording.staging.outcome(staged, obs, rewards, terminated, truncated, fields)
        if is_final is None:
            recording.add_step(staged, self._own(self._without_finals(info)))
        else:
            lasts = self._finals(staged, obs, packed, is_final.nonzero()[0])
            recording.add_step(staged, self._own(infos.without(info, (*infos.FINAL_KEYS, *self._statistics))), lasts)

    def _really_reset(self, mask: Array, observations: Any) -> Array:
        """The mask or, if the other envs' observations show that it was ignored, all envs."""
        tape = self._recording.tape
        store = tape.fields.stores["obs"]
        given = self._recording.staging.first_observations(observations)
        leaves = store.layout.aligned(given.form[0][1], given.leaves["obs"], "observations")
        for new, old in zip(leaves, store.view(tape.places(tape.row)), strict=True):
            if not equal(new[~mask].astype(old.dtype), old[~mask]):
                warn(f"{type(self.unwrapped).__name__} ignored reset_mask and reset all envs, so all episodes end here")
                return np.ones(self.num_envs, bool)
        return mask

    def _follow_games(self, info: Any) -> None:
        """With `life_loss_info`, ale-py plays on after `terminated`, so the call after it is a step and no reset."""
        if "episode_frame_number" not in info:
            return
        starts, waiting = autoreset.frames_at_start(info), self._recording.progress().waiting
        self._recording.go_on(waiting[starts[waiting] == self._game_starts[waiting]])
        self._game_starts = starts

    def _finals(self, staged: FieldStores, returned: Any, info: Any, ended: Array) -> Finals:
        tape, store = self._recording.tape, staged.stores["obs"]
        obs = finals.final_observations(info, ended, store.layout, self.single_observation_space)
        if self._gathering is not None:
            finals.check_wrapped_too(self.env, self._gathering, info, ended, returned)
        if self._overwrites is not None:
            before, first = (store.take(tape.places(row).start + ended) for row in (tape.row, tape.row + 1))
            self._overwrites.check(self.env.unwrapped, info["final_obs"], returned, ended, obs, before, first)
        statistics = {key: info[key] for key in self._statistics if key in info}
        return Finals(ended, obs, self._own({**info.get("final_info", {}), **statistics}))

    def _without_finals(self, info: Any) -> Any:
        """An info in which no last observations are expected."""
        if "final_obs" in info and self._mode is AutoresetMode.NEXT_STEP and self._settings.autoreset_mode is None:
            raise ValueError(
                "the env says that it resets on the next step, but its info has 'final_obs', as if it had just done "
                "so; pass autoreset_mode= to record"
            )
        return info

    def _flags(self, value: Any, name: str) -> Array:
        return np.asarray(self._recording.staging.flags(value, name))

    def _own(self, info: Any) -> VectorInfo | None:
        if not (info and self._settings.infos):
            return None
        return VectorInfo(copy_value(info, keep_objects=True), self.num_envs)
