"""The recorders of PettingZoo's two kinds of env. This module is imported only for such an env."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from lookback.arguments import flag, mapping, optional_module, shown
from lookback.commits import Write, assigning, together
from lookback.episodes.multi_agent.access import ByAgent
from lookback.episodes.multi_agent.appending import is_done
from lookback.episodes.multi_agent.env_step import EnvStep
from lookback.items.values import copy_value
from lookback.recording.multi_agent.recorder import AgentsRecorder
from lookback.recording.settings import ENDED, INTERRUPTED, PAUSED, Settings, ZooArguments

optional_module("pettingzoo")

from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper  # noqa: E402

if TYPE_CHECKING:
    from typing_extensions import Unpack

StepResult: TypeAlias = tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]


class ParallelRecorder(AgentsRecorder, BaseParallelWrapper):  # type: ignore[misc]
    """Records a PettingZoo `ParallelEnv`. `record` makes one, and describes the settings."""

    def __new__(cls, env: Any = None, *args: Any, **settings: Any) -> ParallelRecorder:
        if cls is ParallelRecorder and flag(settings.get("joint", False), "joint"):
            from lookback.recording.multi_agent.joint import JointRecorder

            return object.__new__(JointRecorder)
        return object.__new__(cls)

    def __init__(self, env: Any, *, joint: bool = False, state: bool = False, **settings: Unpack[ZooArguments]) -> None:
        super().__init__(env)
        self._start(Settings(joint=joint, state=state, **settings))

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[ByAgent, ByAgent]:
        """Reset the env. An episode that was running ends as truncated."""
        if self._blocked == PAUSED:
            return self._call("reset", seed=seed, options=options)  # type: ignore[no-any-return]
        observations, infos = result = self._reset_env(seed, options)
        self._begin({agent: observations[agent] for agent in self.env.agents if agent in observations}, infos)
        return result  # type: ignore[no-any-return]

    def step(self, actions: Mapping[Any, Any], **extras: Mapping[Any, Any]) -> StepResult:
        """Step the env. Each extra is a dict by agent, and becomes a per-step field."""
        if self._blocked == PAUSED:
            return self._call("step", actions)  # type: ignore[no-any-return]
        acting = mapping(actions, "actions")
        by_agent: dict[Any, dict[str, Any]] = {agent: {} for agent in acting}
        for name, values in extras.items():
            if not isinstance(values, Mapping) or any(agent not in values for agent in acting):
                raise ValueError(
                    f"{name}: expected a dict with a value for each of {list(acting)}, found {shown(values)}"
                )
            for agent in acting:
                by_agent[agent][name] = values[agent]
        own_actions, own_extras = self._check(acting, by_agent)
        before = list(self.env.agents)
        observations, rewards, terminations, truncations, infos = result = self._step_env(actions)
        agents = {*before, *self.env.agents, *terminations}  # An env may add other keys, such as "common".
        observations = {agent: value for agent, value in observations.items() if agent in agents}
        step = EnvStep.checked(observations, own_actions, rewards, infos, terminations, truncations, own_extras)
        self._record(step, [agent for agent in self.env.agents if agent not in step.ends])
        return result  # type: ignore[no-any-return]

    def _described_settings(self) -> dict[str, Any]:
        return {"kind": "ParallelEnv"} | super()._described_settings()

    def _is_outside_space(self, action: Any) -> bool:
        return not all(self.env.action_space(agent).contains(own) for agent, own in action.items())


class AECRecorder(AgentsRecorder, BaseWrapper):  # type: ignore[misc]
    """Records a PettingZoo `AECEnv`. `record` makes one, and describes the settings."""

    def __init__(self, env: Any, **settings: Unpack[ZooArguments]) -> None:
        super().__init__(env)
        self._start(Settings(**settings))
        self._views: dict[Any, Any] = {}

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        """Reset the env. An episode that was running ends as truncated."""
        self._views = {}
        if self._blocked == PAUSED:
            return self._call("reset", seed=seed, options=options)  # type: ignore[no-any-return]
        self._reset_env(seed, options)
        self._begin(self._look([self.env.agent_selection]), self.env.infos)

    def observe(self, agent: Any) -> Any:
        """What the agent sees. An env may draw it anew on each call, so the one that was recorded is given again."""
        return copy_value(self._views[agent]) if agent in self._views else self._call("observe", agent)

    def step(self, action: Any, **extras: Any) -> None:
        """Step the selected agent. Each extra becomes a per-step field; those of a finished agent are ignored."""
        if self._blocked == PAUSED:
            self._views = {}
            return self._call("step", action)  # type: ignore[no-any-return]
        env = self.env
        agent = None if self._undrained.newest is None else env.agent_selection
        if agent is not None and agent in env.agents and (env.terminations[agent] or env.truncations[agent]):
            return self._remove(agent, action)
        actions, own_extras = self._check({agent: action}, {agent: extras})
        self._step_env(action)
        self._note(actions, own_extras, env.rewards)

    def _is_outside_space(self, action: Any) -> bool:
        env, agent = self.env, self.env.agent_selection
        if env.terminations.get(agent) or env.truncations.get(agent):
            return action is not None
        return not env.action_space(agent).contains(action)

    def _described_settings(self) -> dict[str, Any]:
        return {"kind": "AECEnv"} | super()._described_settings()

    def _own_state(self) -> dict[str, Any]:
        return super()._own_state() | {"views": self._views}

    def _prepare_own_state(self, state: Mapping[str, Any]) -> Write:
        return together([super()._prepare_own_state(state), assigning(self, _views=state["views"])])

    def _remove(self, agent: Any, action: Any) -> None:
        """The step of a finished agent only takes it out of the game, and pays nothing. The next agent may observe."""
        is_recording = not self._blocked
        if is_recording:
            self._step_env(action)
        else:
            self._call("step", action)
        self._views.pop(agent, None)
        if is_recording:
            self._note({}, {}, {})
        elif self._blocked == ENDED and self._agents_playing():  # The env has reset itself.
            self._blocked, self._views = INTERRUPTED, {}
            self._begin(self._look([self.env.agent_selection]), self.env.infos)

    def _agents_playing(self) -> list[Any]:
        env = self.env
        return [agent for agent in env.agents if not (env.terminations[agent] or env.truncations[agent])]

    def _note(self, actions: dict[Any, Any], extras: dict[Any, Any], rewards: Any) -> None:
        """Record a move. Agents that it finished observe at once; so does the agent whose turn comes."""
        env = self.env
        alive = self._agents_playing()
        done = [agent for agent in env.agents if agent not in alive]
        observers = [agent for agent in done if not is_done(self._running(), agent)]
        if env.agent_selection in alive:
            observers.append(env.agent_selection)
        self._views = {agent: view for agent, view in self._views.items() if agent in done}
        if actions or observers:
            seen = self._look(observers)
            self._record(
                EnvStep.checked(seen, actions, rewards, env.infos, env.terminations, env.truncations, extras), alive
            )
        else:
            self._blocked = None

    def _look(self, agents: list[Any]) -> dict[Any, Any]:
        views = {agent: copy_value(self._call("observe", agent)) for agent in agents}
        self._views |= views
        return views
