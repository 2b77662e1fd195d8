"""The recorders of PettingZoo's envs. This module is imported only for such an env."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, overload

from lookback.arguments import flag, mapping, optional_module, shown
from lookback.episodes.multi_agent.env_step import EnvStep
from lookback.episodes.multi_agent.episode import ByAgent, MultiAgentEpisode
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.values import copy_value
from lookback.packed.episodes import Episodes
from lookback.recording.collector import Collector
from lookback.recording.multi_agent.collector import AgentsCollector
from lookback.recording.multi_agent.team import Team
from lookback.recording.recorder import Recorder
from lookback.recording.settings import ENDED, PAUSED, Settings, ZooArguments, entry_of, needs_reset

optional_module("pettingzoo")

from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper  # noqa: E402

if TYPE_CHECKING:
    from typing_extensions import Unpack

StepResult: TypeAlias = tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]


class ParallelRecorder(Recorder[MultiAgentEpisode, dict[Any, int]], BaseParallelWrapper):  # type: ignore[misc]
    """Records a PettingZoo `ParallelEnv`. `record` makes one, and describes the settings."""

    def __new__(cls, env: Any = None, *args: Any, **settings: Any) -> ParallelRecorder:
        is_joint = cls is ParallelRecorder and flag(settings.get("joint", False), "joint")
        return object.__new__(JointRecorder if is_joint else cls)

    def __init__(self, env: Any, *, joint: bool = False, state: bool = False, **settings: Unpack[ZooArguments]) -> None:
        super().__init__(env)
        checked = Settings(joint=joint, state=state, **settings)
        checked.check_kind(is_zoo=True, is_parallel=isinstance(self, JointRecorder))
        self._start_with(checked)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[ByAgent, ByAgent]:
        """Reset the env. An episode that was running ends as truncated."""
        if self._collector._blocked == PAUSED:
            return self._call("reset", seed=seed, options=options)  # type: ignore[no-any-return]
        return self._collector._guard.write(self._reset, seed, options)  # type: ignore[no-any-return]

    def step(self, actions: Mapping[Any, Any], **extras: Mapping[Any, Any]) -> StepResult:
        """Step the env. Each extra is a dict by agent, and becomes a per-step field."""
        if self._collector._blocked == PAUSED:
            return self._call("step", actions)  # type: ignore[no-any-return]
        return self._collector._guard.write(self._step, actions, extras)  # type: ignore[no-any-return]

    def _start_with(self, settings: Settings) -> None:
        self._start(settings, AgentsCollector(self.env, settings))

    def _reset(self, seed: Any, options: Any) -> Any:
        observations, infos = result = self._reset_env(seed, options)
        self._restart({agent: observations[agent] for agent in self.env.agents if agent in observations}, infos)
        return result

    def _step(self, actions: Any, extras: dict[str, Any]) -> Any:
        acting = mapping(actions, "actions")
        by_agent: dict[Any, dict[str, Any]] = {agent: {} for agent in acting}
        for name, values in extras.items():
            if not isinstance(values, Mapping) or any(agent not in values for agent in acting):
                raise ValueError(
                    f"{name}: expected a dict with a value for each of {list(acting)}, found {shown(values)}"
                )
            for agent in acting:
                by_agent[agent][name] = values[agent]
        own_actions, own_extras = self._collector._checked_decision(acting, by_agent)
        before = list(self.env.agents)
        observations, rewards, terminations, truncations, infos = result = self._step_env(actions)
        agents = {*before, *self.env.agents, *terminations}  # An env may add other keys, such as "common".
        observations = {agent: value for agent, value in observations.items() if agent in agents}
        step = EnvStep.checked(observations, own_actions, rewards, infos, terminations, truncations, own_extras)
        if self._collector._add_outcome(step, [agent for agent in self.env.agents if agent not in step.ends]):
            self._deliver()
        return result

    def _described_settings(self) -> dict[str, Any]:
        return {"kind": "ParallelEnv"} | super()._described_settings()

    def _is_outside_space(self, action: Any) -> bool:
        return not all(self.env.action_space(agent).contains(own) for agent, own in action.items())


class JointRecorder(ParallelRecorder):
    """Records the agents of a `ParallelEnv` as one, the team, with a step for each of the env's.

    `step` takes and returns PettingZoo's dicts. An extra is stacked if it is a dict by agent, and else kept as it is.
    `drain`, `window`, `t` and `stats` are those of a single agent.
    """

    _collector: Collector

    if TYPE_CHECKING:

        @property
        def t(self) -> int: ...  # type: ignore[override]
        def step(self, actions: Mapping[Any, Any], **extras: Any) -> StepResult: ...
        @overload  # type: ignore[override]
        def drain(self, *, running: bool = True, packed: Literal[False] = False) -> list[SingleAgentEpisode]: ...
        @overload
        def drain(self, *, running: bool = True, packed: Literal[True]) -> Episodes: ...
        @overload
        def drain(self, *, running: bool = True, packed: bool) -> list[SingleAgentEpisode] | Episodes: ...
        def drain(self, *, running: bool = True, packed: bool = False) -> Any: ...

    def _start_with(self, settings: Settings) -> None:
        self._team = Team(self.env, settings.state, settings.ragged)
        self._start(settings, Collector._for_recorder(None, self._team.spaces, settings), living=[])

    def _reset(self, seed: Any, options: Any) -> Any:
        observations, infos = result = self._reset_env(seed, options)
        self._notes = {"living": list(self.env.agents)}
        self._restart(self._observation(observations, self._notes["living"], {}), infos)
        return result

    def _step(self, actions: Any, extras: dict[str, Any]) -> Any:
        collector, team, before = self._collector, self._team, self._notes["living"]
        if collector._blocked:
            raise needs_reset(collector._blocked)
        acting = self._acting(mapping(actions, "actions"))
        staged = collector._stage_decision(team.stacked(acting, "action"), self._stacked_extras(extras, acting))
        observations, rewards, terminations, truncations, infos = result = self._step_env(actions)
        present = [*before, *(agent for agent in self.env.agents if agent not in before)]
        living = [agent for agent in self.env.agents if not (terminations.get(agent) or truncations.get(agent))]
        self._notes = {"living": living}
        terminated = not living and all(terminations.get(agent) for agent in present)
        obs, reward = self._observation(observations, present, terminations), team.stacked(rewards, "reward")
        fields = {name: self._info_field(name, infos, acting) for name in self._settings.info_fields}
        if collector._add_outcome(
            staged, (obs, reward, terminated, not living and not terminated, infos), fields=fields
        ):
            self._deliver()
        return result

    def _acting(self, actions: dict[Any, Any]) -> dict[Any, Any]:
        """A policy for the whole team gives actions to agents that have left, too."""
        self._team.check_known(actions, "actions")
        return {agent: actions[agent] for agent in self._notes["living"] if agent in actions}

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

    def _described_settings(self) -> dict[str, Any]:
        return super()._described_settings() | {"agents": self._team.agents}


class AECRecorder(Recorder[MultiAgentEpisode, dict[Any, int]], BaseWrapper):  # type: ignore[misc]
    """Records a PettingZoo `AECEnv`. `record` makes one, and describes the settings.

    Its notes are the "views": by agent, the observation that was recorded, for as long as it is current.
    """

    _collector: AgentsCollector

    def __init__(self, env: Any, **settings: Unpack[ZooArguments]) -> None:
        super().__init__(env)
        checked = Settings(**settings)
        checked.check_kind(is_zoo=True)
        self._start(checked, AgentsCollector(env, checked), views={})

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        """Reset the env. An episode that was running ends as truncated."""
        self._collector._guard.write(self._reset, seed, options)

    def observe(self, agent: Any) -> Any:
        """What the agent sees. An env may draw it anew on each call, so the one that was recorded is given again."""
        views = self._notes["views"]
        return copy_value(views[agent]) if agent in views else self._call("observe", agent)

    def step(self, action: Any, **extras: Any) -> None:
        """Step the selected agent. Each extra becomes a per-step field; those of a finished agent are ignored."""
        self._collector._guard.write(self._step, action, extras)

    def _reset(self, seed: Any, options: Any) -> None:
        if self._collector._blocked == PAUSED:
            self._keep_views(())
            return self._call("reset", seed=seed, options=options)  # type: ignore[no-any-return]
        self._reset_env(seed, options)
        self._begin_game()

    def _step(self, action: Any, extras: dict[str, Any]) -> None:
        env, collector = self.env, self._collector
        if collector._blocked == PAUSED:
            self._keep_views(())
            return self._call("step", action)  # type: ignore[no-any-return]
        agent = None if collector._undrained.newest is None else env.agent_selection
        if agent is not None and agent in env.agents and (env.terminations[agent] or env.truncations[agent]):
            return self._remove(agent, action)
        actions, own_extras = collector._checked_decision({agent: action}, {agent: extras})
        self._step_env(action)
        self._note(actions, own_extras, env.rewards)

    def _is_outside_space(self, action: Any) -> bool:
        env, agent = self.env, self.env.agent_selection
        if env.terminations.get(agent) or env.truncations.get(agent):
            return action is not None
        return not env.action_space(agent).contains(action)

    def _described_settings(self) -> dict[str, Any]:
        return {"kind": "AECEnv"} | super()._described_settings()

    def _begin_game(self) -> None:
        self._keep_views(())
        self._restart(self._look([self.env.agent_selection]), self.env.infos)

    def _remove(self, agent: Any, action: Any) -> None:
        """Take the step of a finished agent, which only leaves the game and is not paid. The next agent may observe."""
        blocked = self._collector._blocked
        self._step_env(action)
        self._keep_views(self._notes["views"].keys() - {agent})
        if not blocked:
            self._note({}, {}, {})
        elif blocked == ENDED and self._agents_playing():  # The env has reset itself.
            self._begin_game()
        else:
            self._collector._blocked = blocked

    def _agents_playing(self) -> list[Any]:
        env = self.env
        return [agent for agent in env.agents if not (env.terminations[agent] or env.truncations[agent])]

    def _note(self, actions: dict[Any, Any], extras: dict[Any, Any], rewards: Any) -> None:
        """Record a move. Agents that it finished observe at once; so does the agent whose turn comes."""
        env, collector = self.env, self._collector
        alive = self._agents_playing()
        done = [agent for agent in env.agents if agent not in alive]
        observers = [agent for agent in done if not collector._newest()._is_agent_done(agent)]
        if env.agent_selection in alive:
            observers.append(env.agent_selection)
        self._keep_views(done)
        if not (actions or observers):
            collector._blocked = None
            return
        seen = self._look(observers)
        step = EnvStep.checked(seen, actions, rewards, env.infos, env.terminations, env.truncations, extras)
        if collector._add_outcome(step, alive):
            self._deliver()

    def _look(self, agents: list[Any]) -> dict[Any, Any]:
        views = {agent: copy_value(self._call("observe", agent)) for agent in agents}
        self._notes = {"views": self._notes["views"] | views}
        return views

    def _keep_views(self, agents: Container[Any]) -> None:
        self._notes = {"views": {agent: view for agent, view in self._notes["views"].items() if agent in agents}}
