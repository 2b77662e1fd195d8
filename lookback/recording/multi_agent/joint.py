"""The recorder of a PettingZoo parallel env as one agent. This module is imported only for such an env."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lookback.arguments import mapping
from lookback.commits import Write, assigning, together
from lookback.episodes.multi_agent.access import ByAgent
from lookback.recording.multi_agent.pettingzoo import ParallelRecorder, StepResult
from lookback.recording.multi_agent.recorder import AgentsRecorder
from lookback.recording.multi_agent.team import Team
from lookback.recording.one_agent import OneAgentRecorder
from lookback.recording.recording import Recording
from lookback.recording.settings import PAUSED, Settings, entry_of, needs_reset


class JointRecorder(OneAgentRecorder, ParallelRecorder):  # type: ignore[misc]
    """Records the agents of a `ParallelEnv` as one, the team, with a step for each of the env's.

    `step` takes and returns PettingZoo's dicts. `drain`, `window`, `t` and `stats` are those of a single agent.
    """

    def _start(self, settings: Settings) -> None:
        settings.check_kind(is_zoo=True, is_parallel=True)
        self._team = Team(self.env, settings.state)
        super(AgentsRecorder, self)._start(settings)  # It keeps no episodes by agent.
        self._recording = Recording(None, self._team.spaces, settings)
        self._living: list[Any] = []

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[ByAgent, ByAgent]:
        """Reset the env. An episode that was running ends as truncated."""
        if self._blocked == PAUSED:
            return self._call("reset", seed=seed, options=options)  # type: ignore[no-any-return]
        observations, infos = result = self._reset_env(seed, options)
        self._living = list(self.env.agents)
        self._begin_with(self._observation(observations, self._living, {}), infos)
        return result  # type: ignore[no-any-return]

    def step(self, actions: Mapping[Any, Any], **extras: Any) -> StepResult:
        """Step the env. Each extra becomes a per-step field: stacked if it is a dict by agent, and else as it is."""
        if self._blocked == PAUSED:
            return self._call("step", actions)  # type: ignore[no-any-return]
        if self._blocked:
            raise needs_reset(self._blocked)
        team, before = self._team, self._living
        acting = self._acting(mapping(actions, "actions"))
        staged = self._recording.stage_decision(team.stacked(acting, "action"), self._stacked_extras(extras, acting))
        observations, rewards, terminations, truncations, infos = result = self._step_env(actions)
        present = [*before, *(agent for agent in self.env.agents if agent not in before)]
        self._living = [a for a in self.env.agents if not (terminations.get(a) or truncations.get(a))]
        terminated = not self._living and all(terminations.get(agent) for agent in present)
        truncated = not self._living and not terminated
        obs, reward = self._observation(observations, present, terminations), team.stacked(rewards, "reward")
        fields = {name: self._info_field(name, infos, acting) for name in self._settings.info_fields}
        self._add_step(
            self._recording.staging.outcome(staged, obs, reward, terminated, truncated, fields), infos, not self._living
        )
        return result  # type: ignore[no-any-return]

    def _acting(self, actions: dict[Any, Any]) -> dict[Any, Any]:
        """A policy for the whole team gives actions to agents that have left, too."""
        self._team.check_known(actions, "actions")
        return {agent: actions[agent] for agent in self._living if agent in actions}

    def _stacked_extras(self, extras: dict[str, Any], acting: dict[Any, Any]) -> dict[str, Any]:
        team = self._team
        if "acted" in extras or "acted" in self._settings.info_fields:
            raise ValueError("an extra field cannot be named 'acted': with joint=True, that says which agents did")
        stacked = {"acted": team.mask(acting)}
        for name, value in extras.items():
            if team.is_by_agent(value) and not value.keys() >= acting.keys():
                raise ValueError(f"{name}: expected a value for each of {list(acting)}, found ones for {list(value)}")
            stacked[name] = team.stacked(value, name) if team.is_by_agent(value) else value
        return stacked

    def _observation(self, observations: Mapping[Any, Any], present: list[Any], terminations: Mapping[Any, Any]) -> Any:
        team = self._team
        team.check_known(present, "the env's agents")
        own = {agent: observations[agent] for agent in present if agent in observations}
        obs = {"agents": team.stacked(own, "obs"), "alive": team.mask({a for a in own if not terminations.get(a)})}
        if self._settings.state:
            try:
                obs["state"] = self.env.state()
            except NotImplementedError:
                raise ValueError("state=True: expected an env that has a state(); record this one without") from None
        return obs

    def _info_field(self, name: str, infos: Mapping[Any, Any], acting: dict[Any, Any]) -> Any:
        agents = [agent for agent in self._team.agents if agent in acting or name in infos.get(agent, ())]
        return self._team.stacked({agent: entry_of(infos.get(agent), name) for agent in agents}, name)

    def _own_state(self) -> dict[str, Any]:
        return super()._own_state() | {"living": self._living}

    def _prepare_own_state(self, state: Mapping[str, Any]) -> Write:
        return together([super()._prepare_own_state(state), assigning(self, _living=list(state["living"]))])

    def _described_settings(self) -> dict[str, Any]:
        return super()._described_settings() | {"agents": self._team.agents}
