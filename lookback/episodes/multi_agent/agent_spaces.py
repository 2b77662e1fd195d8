"""The spaces of a multi-agent episode: a dict by agent, a Dict space by agent, or one space for all."""

from __future__ import annotations

from typing import Any

from gymnasium.spaces import Dict

from lookback.items import spaces


def checked(given: Any) -> Any:
    """The same spaces, in a new dict if they came in one."""
    if given is None or isinstance(given, dict):
        return {agent: spaces.check_space(space, f"the space of {agent!r}") for agent, space in (given or {}).items()}
    return spaces.check_space(given)


def copied(given: Any) -> Any:
    return given.copy() if isinstance(given, dict) else given


def of_agent(agent: Any, given: Any) -> spaces.Space | None:
    by_agent = given.spaces if isinstance(given, Dict) else given
    return spaces.check_space(by_agent.get(agent) if isinstance(by_agent, dict) else given)


def to_state(given: Any, copy: bool) -> dict[str, Any]:
    if isinstance(given, dict):
        return {"by_agent": {agent: spaces.to_plain(space) if copy else space for agent, space in given.items()}}
    return {"space": spaces.to_plain(given) if copy else given}


def from_state(state: dict[str, Any]) -> Any:
    if "by_agent" in state:
        return {agent: spaces.from_plain(space) for agent, space in state["by_agent"].items()}
    return spaces.from_plain(state["space"])
