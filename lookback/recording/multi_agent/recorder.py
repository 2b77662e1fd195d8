"""Recording several agents, whether they act together or in turns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lookback.buffers import writing
from lookback.buffers.buffer import assemble
from lookback.episodes import fields
from lookback.episodes.lifecycle import new_id
from lookback.episodes.multi_agent.access import NAMED_ERRORS, naming
from lookback.episodes.multi_agent.env_step import EnvStep, final_flags
from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.multi_agent.track import Track
from lookback.items.values import copy_value
from lookback.recording import windows
from lookback.recording.feed import Feed
from lookback.recording.recorder import Recorder
from lookback.recording.settings import ENDED, INTERRUPTED, NOT_RESET, Settings, needs_reset


class AgentsRecorder(Recorder):
    """What the two PettingZoo recorders share."""

    def _start(self, settings: Settings) -> None:
        if settings.autoreset_mode is not None:
            raise ValueError("autoreset_mode: only Gymnasium envs have one, found a PettingZoo env")
        super()._start(settings)
        self._episode: MultiAgentEpisode | None = None
        self._finished: list[MultiAgentEpisode] = []
        self._returns: dict[Any, Any] = {}
        self._last_fields: dict[Any, dict[str, Any]] = {}
        self._last_extras: dict[Any, dict[str, Any]] = {}  # They give an extra's window its shape in a new episode.
        self._ended: list[tuple[dict[Any, Any], int]] = []

    @property
    def t(self) -> dict[Any, int]:
        """The actions so far of each agent in the running episode: 0 on a first observation."""
        return {agent: _actions_taken(track) for agent, track in self._observed().items()}

    def window(
        self, k: int, field: str = "obs", *, pad: str = "zeros", one_hot_discrete: bool = False
    ) -> dict[Any, Any]:
        """The last `k` of each agent's own values of "obs", "action", "reward" or an extra, padded before its first."""
        if self._episode is None:
            raise needs_reset(NOT_RESET)
        extras = {name for given in self._last_extras.values() for name in given}
        k, repeat = self._settings.check_window(k, field, pad, extras)
        return {
            agent: windows.window(self._recent(agent, track, field, k), k, repeat, one_hot_discrete)
            for agent, track in self._observed().items()
        }

    def drain(self, *, running: bool = True) -> list[MultiAgentEpisode]:
        """The episodes that ended since the last drain and, if `running`, a chunk with the running one's new steps."""
        self._settings.check_drain()
        episodes, self._finished = self._finished, []
        if running and self._episode is not None and len(self._episode):
            episodes.append(self._episode)
            self._episode = self._episode.cut(self._settings.lookback)
        return episodes

    def stats(self) -> dict[str, Any]:
        """The `return` by agent, the `length` in env steps and the `env_index` of the episodes that ended.

        An agent that took no part in an episode has a return of 0 there.
        """
        ended, self._ended = self._ended, []
        known = {agent: total for returns, _ in ended for agent, total in returns.items()}
        by_agent = {
            a: np.array([r.get(a, np.zeros_like(total)) for r, _ in ended], float) for a, total in known.items()
        }
        lengths = np.array([length for _, length in ended], np.int64)
        return {"return": by_agent, "length": lengths, "env_index": np.zeros_like(lengths)}

    def _observed(self) -> dict[Any, Track]:
        return {} if self._episode is None else {a: self._episode._tracks[a] for a in self._episode.agent_episodes}

    def _recent(self, agent: Any, track: Track, field: str, k: int) -> Any:
        """The end of an agent's field, with its open step."""
        buffer = windows.buffer_of(track.episode, field)
        store = buffer._store.part(max(buffer._store.size - k, 0), buffer._store.size)
        example = self._last_extras.get(agent) or next(iter(self._last_extras.values()), {})
        if field in example and field not in track.episode.extra_model_outputs:
            store = fields.new_field(field, [example[field]], None, True)._store.part(0, 0)
        if track.open is not None and field != "obs":
            values = {"action": track.open.action, "reward": track.hanging_total(), **track.open.extras}
            store = writing.appended(store, values[field], buffer._field) if field in values else store
        return assemble(store, 0, buffer._field)

    def _begin(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> None:
        previous = self._episode
        if previous is not None and previous.env_t and not previous.is_done:
            self._apply(previous, final_flags(False, True), previous.env_t)
            self._blocked = INTERRUPTED
        episode = MultiAgentEpisode().finalize()
        episode.custom_data["env_index"] = 0
        self._learn_spaces(episode, [*self.env.agents, *observations])
        episode.add_env_reset(observations=observations, infos=infos if self._settings.infos else None)
        self._episode, self._blocked = episode, None
        self._returns, self._last_fields = dict.fromkeys(self.env.agents, 0.0), {}

    def _check(self, actions: Any, extras: dict[Any, dict[str, Any]]) -> tuple[Any, Any]:
        """Check an env step's arguments, and give copies of them that the env cannot change."""
        if self._blocked or self._episode is None:
            raise needs_reset(self._blocked or NOT_RESET)
        settings, step = self._settings, EnvStep.checked(None, actions, None, None, None, None, extras)
        for given in extras.values():
            settings.check_extras(given)
        self._episode._stage(step._replace(later=settings.info_fields), self._episode.env_t + 1)
        if settings.into is not None:
            for agent, action in step.actions.items():
                feed = Feed(settings.into, None, self.env.observation_space(agent), self.env.action_space(agent))
                try:
                    feed.check(action, extras.get(agent, {}), settings.info_fields)
                except NAMED_ERRORS as error:
                    raise naming(agent, error) from None
        return copy_value(step.actions), copy_value(extras)

    def _record(self, step: EnvStep, alive: Iterable[Any]) -> None:
        """Store an env step. `alive` are the agents that the env still runs."""
        episode = self._episode
        if episode is None:
            raise needs_reset(NOT_RESET)
        alive = set(alive)
        # Rewards for an agent that is done still count, but it observes no more. One that vanished was cut short.
        done = {agent for agent, track in episode._tracks.items() if track.ended is not None}
        vanished = {agent: (False, True) for agent in episode._tracks if agent not in alive and agent not in done}
        observations = {agent: value for agent, value in step.observations.items() if agent not in done}
        step = step._replace(observations=observations, ends=vanished | step.ends, goes_on=bool(alive - done))
        self._learn_spaces(episode, step.agents(()))
        self._apply(episode, step, episode.env_t + 1)

    def _apply(self, episode: MultiAgentEpisode, step: EnvStep, now: int) -> None:
        settings, infos = self._settings, step.infos

        def closing(agent: Any) -> dict[str, Any]:
            if agent in infos or not step.ends.get(agent, step.ends_all):
                self._last_fields[agent] = copy_value(settings.fields_of(infos.get(agent)))
                return self._last_fields[agent]
            # The env said nothing of a step that an end closed, so it has zeros, as its reward is.
            known = self._last_fields.get(agent) or next(iter(self._last_fields.values()), {})
            return {name: np.zeros_like(known.get(name, 0.0)) for name in settings.info_fields}

        if settings.info_fields:
            step = step._replace(later=settings.info_fields, closing=closing)
        if settings.into is not None:
            episode = episode.fork()  # The replay buffer may still refuse the step.
        episode._apply(step if settings.infos else step._replace(infos={}), now)
        if settings.into is not None:
            settings.into.add(episode)
        for agent, reward in step.rewards.items():
            self._returns[agent] = self._returns.get(agent, 0.0) + fields.summand(reward)
        self._last_extras.update({agent: given for agent, given in step.extras.items() if given})
        if settings.into is not None or episode.is_done:
            # What is handed out is the caller's, so windows read from a copy of the end.
            self._episode = episode._sibling(
                episode._tracks_between(now, now, settings.lookback), now, now, 0, episode.is_done
            )
        if episode.is_done:
            self._ended.append((self._returns, now))
            self._finished += [episode] if settings.into is None else []
        self._blocked = ENDED if episode.is_done else None

    def _learn_spaces(self, episode: MultiAgentEpisode, agents: Iterable[Any]) -> None:
        for agent in agents:
            if agent not in episode.observation_space:
                episode.observation_space[agent] = self.env.observation_space(agent)
                episode.action_space[agent] = self.env.action_space(agent)

    def _branch_off(self, was_writing: bool) -> None:
        if self._episode is not None:
            self._episode._rename(new_id())


def _actions_taken(track: Track) -> int:
    return track.episode.t + (track.open is not None)
