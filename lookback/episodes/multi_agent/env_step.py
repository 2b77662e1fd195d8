"""`EnvStep`: what one env step holds for all agents, as the caller gave it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lookback.arguments import flag, mapping, shown
from lookback.episodes.episode import Flags
from lookback.errors import EpisodeError

ALL = "__all__"


@dataclass(slots=True)  # Its attributes are read for each agent, in less time than a named tuple's.
class EnvStep:
    """One env step, as dicts by agent. `ends` has the flags of the done ones, `ends_all` those of "__all__"."""

    observations: dict[Any, Any]
    actions: dict[Any, Any]
    rewards: dict[Any, Any]
    infos: dict[Any, Any]
    extras: dict[Any, Any]
    ends: dict[Any, Flags]
    ends_all: Flags | None
    later: tuple[Any, ...] = ()  # Extras that a recorder takes from the info that closes a step.
    closing: Callable[[Any], dict[Any, Any]] | None = None  # Their values for an agent.
    ragged: Mapping[Any, Any] = field(default_factory=dict)  # The spaces of the extras that a recorder declares so.
    goes_on: bool = False  # A recorder knows of living agents that have not observed yet.

    @staticmethod
    def checked(
        observations: Any = None,
        actions: Any = None,
        rewards: Any = None,
        infos: Any = None,
        terminateds: Any = None,
        truncateds: Any = None,
        extras: Any = None,
    ) -> EnvStep:
        """The step with these dicts by agent, each of which may be None."""
        ends = {} if terminateds is truncateds is None else _ends(terminateds, truncateds)
        ends_all = ends.pop(ALL, None)
        if ends_all:
            ends = {agent: (own[0] or ends_all[0], own[1] or ends_all[1]) for agent, own in ends.items()}
        return EnvStep(
            mapping(observations, "observations"),
            mapping(actions, "actions"),
            mapping(rewards, "rewards"),
            mapping(infos, "infos"),
            mapping(extras, "extra_model_outputs"),
            ends,
            ends_all,
        )

    def agents(self, known: Iterable[Any]) -> Iterable[Any]:
        """The agents that this step concerns. An info that comes with no observation concerns nobody."""
        agents = {**self.observations, **self.actions, **self.rewards, **self.ends}
        if self.extras:
            agents |= {agent: None for agent, extras in self.extras.items() if extras}
        return agents | dict.fromkeys(known) if self.ends_all else agents


def env_steps_of(observations: Any, infos: Any, actions: Any, rewards: Any, extras: Any) -> Iterator[EnvStep]:
    """The reset and the steps in a constructor's lists."""
    observations = _column(observations, "observations", None)
    steps = max(len(observations) - 1, 0)
    infos = _column(infos, "infos", len(observations))
    named = {"actions": actions, "rewards": rewards, "extra_model_outputs": extras}
    actions, rewards, extras = ([None, *_column(given, name, steps)] for name, given in named.items())
    for t, by_agent in enumerate(observations):
        yield EnvStep.checked(by_agent, actions[t], rewards[t], infos[t], extras=extras[t])


def final_flags(terminateds: Any, truncateds: Any) -> EnvStep:
    """A step that only ends agents. A plain True stands for "__all__"."""
    return EnvStep.checked(
        terminateds=_by_agent(terminateds, "terminateds"), truncateds=_by_agent(truncateds, "truncateds")
    )


def _by_agent(given: Any, name: str) -> Mapping[Any, Any]:
    if isinstance(given, Mapping):
        return given
    return {ALL: True} if given is not None and flag(given, name) else {}


def _ends(terminateds: Any, truncateds: Any) -> dict[Any, Flags]:
    """The flags of the agents that are done."""
    terminateds = mapping(terminateds, "terminateds")
    truncateds = mapping(truncateds, "truncateds")
    ends = {}
    for agent in terminateds | truncateds:
        terminated, truncated = terminateds.get(agent, False), truncateds.get(agent, False)
        if terminated is not False or truncated is not False:
            flags = flag(terminated, f"terminateds[{agent!r}]"), flag(truncated, f"truncateds[{agent!r}]")
            if any(flags):
                ends[agent] = flags
    return ends


def _column(given: Any, name: str, length: int | None) -> Sequence[Any]:
    if given is not None and not isinstance(given, (list, tuple)):
        raise TypeError(f"{name}: expected a list with a dict by agent for each env step, found {shown(given)}")
    if not given:
        return [None] * (length or 0)
    if length is not None and len(given) != length:
        raise EpisodeError(f"{name}: expected {length} entries to go with the observations, found {len(given)}")
    return given
