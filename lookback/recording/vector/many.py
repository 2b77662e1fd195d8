"""`ManyEnvsRecorder`: what the recorders of a Gymnasium vector env and of a simulator's batch do alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from lookback.arguments import warn
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.values import Array, equal
from lookback.recording.collector import Collector
from lookback.recording.recorder import Recorder
from lookback.recording.settings import PAUSED, RESUMED, needs_reset
from lookback.recording.vector import autoreset
from lookback.recording.vector.resets import Request, steps_in


class ManyEnvsRecorder(Recorder[SingleAgentEpisode, Array]):
    """Records an env that steps many at once, with Gymnasium's `reset` and `step`. A subclass writes `_step`.

    Attributes:
        _mode: How the env resets itself; None if each end shows that.
    """

    _collector: Collector
    _mode: AutoresetMode | None

    def reset(
        self,
        env_ids: Any = None,
        *,
        env_id: Any = None,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all envs, or some. Episodes that were running end as truncated.

        Name some as the env expects it: in `options["reset_mask"]`, in `options["env_idx"]`, or in `env_ids`, which
        envpool calls `env_id`.
        """
        if env_id is not None and env_ids is not None:
            raise ValueError("expected one way to name the envs to reset, found env_ids and env_id")
        env_ids = env_ids if env_id is None else env_id
        return self._collector._guard.write(self._reset, env_ids, seed, options)  # type: ignore[no-any-return]

    def step(self, actions: Any, **extras: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step all envs. Each extra, such as `value=`, has a row per env, and becomes a per-step field."""
        guard = self._collector._guard  # This is `guard.write`, written out for speed.
        if guard.is_in_use():
            raise guard.refusal()
        with guard.lock: return self._step(actions, extras)  # type: ignore[no-any-return]  # fmt: skip  # noqa: E701

    def _step(self, actions: Any, extras: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _gathered(self, call: Callable[..., Any], *args: Any) -> Any:
        """Make a call that steps or resets the env."""
        return call(*args)

    def _reset(self, env_ids: Any, seed: Any, options: dict[str, Any] | None) -> Any:
        collector, blocked = self._collector, self._collector._blocked
        is_envpool = autoreset.is_envpool(self.env)
        more = {} if env_ids is None else {"env_id" if is_envpool else "env_ids": env_ids}
        if blocked == PAUSED:
            return self._call("reset", seed=seed, options=options, **more)
        request = Request.of(collector._rollout.num_envs, options, env_ids)
        mask, is_partial = request.mask, not request.mask.all()
        if blocked and is_partial:
            raise needs_reset(f"{blocked}; it must reset all envs")
        steps_before = steps_in(self) if is_partial else None
        obs, info = result = self._gathered(lambda: self._reset_env(seed, options, **more))
        if is_partial and not is_envpool and not self._has_taken(request, options, steps_before, obs):
            name = type(getattr(self.env, "unwrapped", self.env)).__name__
            warn(f"{name} ignored {request.name} and reset all envs, so all episodes end here")
            mask = np.ones_like(mask)
        is_waiting = collector._progress_of(None).is_waiting
        # The env of a resumed recording is new, so none of it is due for a reset of its own.
        resets_again = (mask & is_waiting).any() and blocked != RESUMED and autoreset.resets_again(self.env, self._mode)
        still_waiting = is_waiting if resets_again else None
        # envpool gives rows only for the envs that it has reset, in the order in which they were named.
        envs = np.array(info["env_id"], np.int64) if "env_id" in more else mask.nonzero()[0]
        self._restart(obs, info, envs, has_all_rows=not is_envpool, still_waiting=still_waiting)
        return result

    def _has_taken(self, request: Request, options: Any, steps_before: Array | None, obs: Any) -> bool:
        """Whether a reset has left the envs alone that it did not name. At worst, their observations must tell."""
        if request.name == "reset_mask" and autoreset.has_taken_mask(self.env, options):
            return True
        if (is_taken := request.is_taken_by(self, steps_before)) is not None:
            return is_taken
        collector, others = self._collector, (~request.mask).nonzero()[0]
        store = collector._rollout.fields.stores["obs"]
        given = collector._stager.observations(obs, len(request.mask))
        leaves = store.layout.aligned(given.schema[0][1], given.leaves["obs"], "observations")
        collector._settle()
        stored = store.take(collector._rollout.newest_rows(others))
        return all(equal(new[others].astype(old.dtype), old) for new, old in zip(leaves, stored, strict=True))

    def _described_settings(self) -> dict[str, Any]:
        mode = None if self._mode is None else self._mode.value
        own = {"kind": "VectorEnv", "num_envs": self._collector.num_envs, "autoreset_mode": mode}
        return own | super()._described_settings()
