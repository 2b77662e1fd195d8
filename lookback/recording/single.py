"""The recorder of one Gymnasium env."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from lookback.arguments import flag
from lookback.buffers.writing import is_unset
from lookback.episodes import fields
from lookback.episodes.lifecycle import new_id
from lookback.episodes.single import Change, SingleAgentEpisode
from lookback.items.values import Array
from lookback.recording import windows
from lookback.recording.feed import Feed
from lookback.recording.recorder import Recorder
from lookback.recording.settings import (
    ENDED,
    INTERRUPTED,
    NOT_RESET,
    Settings,
    as_action,
    check_result,
    needs_reset,
    warn_if_unlike,
)
from lookback.recording.stats import Stats

_TRIM_STEPS = 64  # With `into`, how many steps gather before those that no window needs are dropped.


class EnvRecorder(Recorder, gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """Records a Gymnasium `Env`. `record` makes one, and describes the settings."""

    def __init__(self, env: gymnasium.Env[Any, Any], **settings: Any) -> None:
        checked = Settings(**settings)
        remade = {name: getattr(checked, name) for name in ("lookback", "infos", "info_fields", "keep_history")}
        gymnasium.utils.RecordConstructorArgs.__init__(self, **remade)
        gymnasium.Wrapper.__init__(self, env)
        self._start(checked)
        if checked.autoreset_mode is AutoresetMode.SAME_STEP:
            raise ValueError("autoreset_mode: a single env resets on the next step or not at all, found SameStep")
        self._autoresets = checked.autoreset_mode is AutoresetMode.NEXT_STEP or _has_autoreset(env)
        self._feed = None if checked.into is None else Feed(checked.into, None, env.observation_space, env.action_space)
        self._episode: SingleAgentEpisode | None = None
        self._finished: list[SingleAgentEpisode] = []
        self._return: Any = 0.0
        self._stats = Stats()

    @property
    def t(self) -> int:
        """The steps so far in the running episode: 0 on a first observation."""
        return 0 if self._episode is None else self._episode.t

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset the env. An episode that was running ends as truncated."""
        result = self._move("reset", seed=seed, options=options)
        self._begin(*check_result(result, "reset"))
        return result  # type: ignore[no-any-return]

    def step(self, action: Any, **extras: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """Step the env. Each extra, such as `value=`, becomes a per-step field."""
        episode, settings = self._episode, self._settings
        if self._blocked == ENDED and self._autoresets:
            result = self._move("step", action)
            self._begin(result[0], result[4])
            return result  # type: ignore[no-any-return]
        if self._blocked is not None or episode is None:
            raise needs_reset(self._blocked or NOT_RESET)
        settings.check_extras(extras)
        stored = as_action(action, self.action_space) if type(action) is tuple else action
        if is_unset(episode.actions._store):
            warn_if_unlike(stored, self.action_space)
        change = episode._stage_action(stored, extras, settings.info_fields)
        if self._feed is not None:
            self._feed.check(stored, extras, settings.info_fields)
        result = self._move("step", action)
        self._record(episode, change, *check_result(result, "step"))
        return result  # type: ignore[no-any-return]

    def window(self, k: int, field: str = "obs", *, pad: str = "zeros", one_hot_discrete: bool = False) -> Any:
        """The last `k` values of "obs", "action", "reward" or an extra, padded before the episode's start.

        `pad` is "zeros", or "repeat" for the episode's first value.
        """
        if self._episode is None:
            raise needs_reset(NOT_RESET)
        k, repeat = self._settings.check_window(k, field, pad, self._episode.extra_model_outputs)
        return windows.window(windows.buffer_of(self._episode, field), k, repeat, one_hot_discrete)

    def drain(self, *, running: bool = True) -> list[SingleAgentEpisode]:
        """The episodes that ended since the last drain and, if `running`, a chunk with the running one's new steps."""
        self._settings.check_drain()
        episodes, self._finished = self._finished, []
        if running and self._episode is not None and len(self._episode):
            episodes.append(self._episode)
            self._episode = self._episode.cut(self._settings.lookback)
        return episodes

    def stats(self) -> dict[str, Array]:
        """The `return`, `length` and `env_index` of each episode that ended since the last call."""
        return self._stats.take()

    def _is_outside_space(self, action: Any) -> bool:
        return not self.action_space.contains(action)

    def _begin(self, observation: Any, info: Any) -> None:
        previous = self._episode
        if previous is not None and previous.t and not previous.is_done:
            previous.is_truncated = True
            if self._feed is not None:
                self._feed.truncate(np.ones(1, bool))
            self._finish(previous)
            self._blocked = INTERRUPTED
        episode = SingleAgentEpisode(
            observation_space=self.observation_space, action_space=self.action_space
        ).finalize()
        episode.custom_data["env_index"] = 0
        if previous is not None:  # Every episode has the same fields, so windows have their shapes from the start.
            blank = previous._part(0, 0, 0, False)
            episode.actions, episode.rewards = blank.actions, blank.rewards
            episode.extra_model_outputs = blank.extra_model_outputs
        episode.add_env_reset(observation, info if self._settings.infos else None)
        self._episode, self._return, self._blocked = episode, 0.0, None

    def _record(
        self,
        episode: SingleAgentEpisode,
        change: Change,
        obs: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Any,
    ) -> None:
        stores, extras = change
        terminated, truncated = flag(terminated, "terminated"), flag(truncated, "truncated")
        stores += [extras[name]._appended(value) for name, value in self._settings.fields_of(info).items()]
        stores += [episode.observations._appended(obs), episode.rewards._appended(reward)]
        own_info = fields.own_info(info if self._settings.infos else None)
        total = self._return + fields.summand(reward)
        if self._feed is not None:
            new = {id(buffer): store.item(store.size - 1) for buffer, store in stores}
            values = {name: new[id(buffer)] for name, buffer in extras.items()}
            last, action = episode.get_observations(-1), new[id(episode.actions)]
            self._feed.add(last, action, reward, obs, terminated, truncated, values, None, episode.t == 0)
        episode._commit_step(change, own_info)
        episode.is_terminated, episode.is_truncated = terminated, truncated
        self._return, self._blocked = total, None
        if episode.is_done:
            self._finish(episode)
        elif self._feed is not None and len(episode) >= _TRIM_STEPS + self._settings.lookback:
            self._episode = episode.cut(self._settings.lookback)

    def _finish(self, episode: SingleAgentEpisode) -> None:
        self._stats.add(np.array([self._return], np.float64), np.array([episode.t], np.int64), np.zeros(1, np.intp))
        if self._feed is None:
            self._finished.append(episode)
        # What is handed out is the caller's, so windows read from a copy of the end.
        self._episode = episode._part(len(episode), len(episode), self._settings.lookback, True)
        self._blocked = ENDED

    def _branch_off(self, was_writing: bool) -> None:
        self._feed = None
        if self._episode is not None:
            if was_writing and len(self._episode):
                self._episode = self._episode.cut(self._settings.lookback)
            self._episode.id_ = new_id()


def _has_autoreset(env: Any) -> bool:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.Autoreset):
            return True
        env = env.env
    return False
