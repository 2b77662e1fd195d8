"""The recorder of a Gymnasium vector env."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from lookback.arguments import warn
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.values import Array, equal
from lookback.recording import infos
from lookback.recording.collector import Collector
from lookback.recording.finals import OverwriteCheck
from lookback.recording.recorder import Recorder
from lookback.recording.settings import PAUSED, RESUMED, GymnasiumArguments, Settings, needs_reset
from lookback.recording.vector import autoreset
from lookback.recording.vector.gatherer import Gatherer

if TYPE_CHECKING:
    from typing_extensions import Unpack


class VectorRecorder(Recorder[SingleAgentEpisode, Array], VectorWrapper):
    """Records a Gymnasium `VectorEnv`. `record` makes one, and describes the settings."""

    _collector: Collector

    def __init__(self, env: VectorEnv[Any, Any, Any], **settings: Unpack[GymnasiumArguments]) -> None:
        VectorWrapper.__init__(self, env)
        checked = Settings(**settings)
        checked.check_kind()
        self._mode = mode = autoreset.autoreset_mode(env, checked.autoreset_mode)
        is_ale, resets_in_step = autoreset.is_ale(env), mode is AutoresetMode.SAME_STEP
        if is_ale and resets_in_step and checked.info_fields:
            raise ValueError(
                "info_fields: in same-step mode, ale-py gives the new episode's info in place of that of an episode's "
                "last step; make the env in next-step mode"
            )
        spaces = {"obs": env.single_observation_space, "action": env.single_action_space}
        collector = Collector._for_recorder(int(env.num_envs), spaces, checked, mode)
        self._start(checked, collector, game_starts=np.zeros(env.num_envs))  # Of ale-py's envs, as of the last call.
        self._follows_games = is_ale and mode is AutoresetMode.NEXT_STEP
        self._doubts_mode = mode is AutoresetMode.NEXT_STEP and checked.autoreset_mode is None
        uses_infos = collector._keeps_infos or bool(checked.info_fields)
        self._gatherer = Gatherer.of(env, uses_infos) if uses_infos or resets_in_step else None
        if is_ale or isinstance(env.unwrapped, SyncVectorEnv):  # ale-py, or the gatherer, copies last observations.
            collector._overwrites = None
        elif isinstance(env.unwrapped, AsyncVectorEnv):
            collector._overwrites = OverwriteCheck(env.unwrapped.env_fns)

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all envs, or those in `options["reset_mask"]`. Episodes that were running end as truncated."""
        return self._collector._guard.write(self._reset, seed, options)  # type: ignore[no-any-return]

    def step(self, actions: Any, **extras: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step all envs. Each extra, such as `value=`, has a row per env, and becomes a per-step field."""
        guard = self._collector._guard  # This is `guard.write`, written out for speed.
        if guard.is_in_use():
            raise guard.refusal()
        with guard.lock: return self._step(actions, extras)  # type: ignore[no-any-return]  # fmt: skip  # noqa: E701

    def __del__(self) -> None:
        """Some versions of Gymnasium would close the env here, though a copy of this recorder may still be using it."""

    def _reset(self, seed: Any, options: dict[str, Any] | None) -> Any:
        collector, blocked = self._collector, self._collector._blocked
        if blocked == PAUSED:
            return self._call("reset", seed=seed, options=options)
        mask = np.ones(self.num_envs, bool)
        if options is not None and "reset_mask" in options:  # Gymnasium pops it, so it is read first.
            mask = np.array(collector._stager.flags(options["reset_mask"], "reset_mask", self.num_envs))
            if blocked and not mask.all():
                raise needs_reset(f"{blocked}; it must reset all envs")
        obs, info = result = self._gathered(self._reset_env, seed, options)
        if not mask.all() and not autoreset.has_taken_mask(self.env, options or {}):
            mask = self._really_reset(mask, obs)
        is_waiting = collector._progress_of(None).is_waiting
        # The env of a resumed recording is new, so none of it is due for a reset of its own.
        resets_again = (mask & is_waiting).any() and blocked != RESUMED and autoreset.resets_again(self.env, self._mode)
        still_waiting = is_waiting if resets_again else None
        self._restart(obs, info, mask.nonzero()[0], has_all_rows=True, still_waiting=still_waiting)
        return result

    def _step(self, actions: Any, extras: dict[str, Any]) -> Any:
        collector, gatherer = self._collector, self._gatherer
        if collector._blocked == PAUSED:
            return self._call("step", actions)
        staged = collector._stage_decision(actions, extras)
        result = self._step_env(actions) if gatherer is None else self._gathered(self._step_env, actions)
        obs, _, _, _, info = result
        if gatherer is not None and gatherer.finals and not self._doubts_mode:
            gatherer.check_finals(self.env, obs, infos.packed(info))
        if self._doubts_mode and info and "final_obs" in info:
            raise ValueError(
                "the env says that it resets on the next step, but its info has 'final_obs', as if it had just done "
                "so; pass autoreset_mode= to record"
            )
        if self._follows_games:
            self._follow_games(infos.packed(info))
        if collector._add_outcome(staged, result):
            self._deliver()
        return result

    def _gathered(self, call: Callable[..., Any], *args: Any) -> Any:
        return call(*args) if self._gatherer is None else self._gatherer.during(self.env.unwrapped, call, *args)

    def _described_settings(self) -> dict[str, Any]:
        own = {"kind": "VectorEnv", "num_envs": int(self.num_envs), "autoreset_mode": self._mode.value}
        return own | super()._described_settings()

    def _really_reset(self, mask: Array, obs: Any) -> Array:
        """The mask or, if the other envs' observations show that it was ignored, all envs."""
        rollout = self._collector._rollout
        store = rollout.fields.stores["obs"]
        given = self._collector._stager.observations(obs, self.num_envs)
        leaves = store.layout.aligned(given.schema[0][1], given.leaves["obs"], "observations")
        self._collector._settle()
        for new, old in zip(leaves, store.take(rollout.newest_rows((~mask).nonzero()[0])), strict=True):
            if not equal(new[~mask].astype(old.dtype), old):
                warn(f"{type(self.unwrapped).__name__} ignored reset_mask and reset all envs, so all episodes end here")
                return np.ones(self.num_envs, bool)
        return mask

    def _follow_games(self, info: Any) -> None:
        """With `life_loss_info`, ale-py plays on after `terminated`, so the call after it is a step and no reset."""
        if "episode_frame_number" in info:
            starts, is_waiting = autoreset.frames_at_start(info), self._collector._progress_of(None).is_waiting
            self._collector._go_on(np.flatnonzero(is_waiting & (starts == self._notes["game_starts"])))
            self._notes = {"game_starts": starts}
