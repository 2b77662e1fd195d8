"""Agents in arguments and in errors: their ids, and their spaces.

The spaces of a multi-agent episode are a dict by agent, a Dict space by agent, or one space for all.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gymnasium.spaces import Dict

from lookback.errors import EpisodeError
from lookback.items import spaces

NAMED_ERRORS = (IndexError, TypeError, ValueError)


def naming(agent: Any, error: Exception) -> Exception:
    """An error of the same kind, whose message names the agent that it is about."""
    kind = next(kind for kind in (EpisodeError, *NAMED_ERRORS) if isinstance(error, kind))
    return kind(f"agent {agent!r}: {error}").with_traceback(error.__traceback__)


def agent_list(agent_ids: Any, known: Iterable[Any]) -> list[Any]:
    """The argument `agent_ids`, which is one id or several, as a list. A tuple is one id if an agent has it."""
    if isinstance(agent_ids, (str, bytes)) or not isinstance(agent_ids, Iterable):
        return [agent_ids]
    return [agent_ids] if isinstance(agent_ids, tuple) and agent_ids in known else list(agent_ids)


def checked_spaces(given: Any) -> Any:
    """An episode's spaces, checked. If they came in a dict, they are now in a new one."""
    if given is None or isinstance(given, dict):
        return {agent: spaces.check_space(space, f"the space of {agent!r}") for agent, space in (given or {}).items()}
    return spaces.check_space(given)


def copied_spaces(given: Any) -> Any:
    """An episode's spaces for another chunk. A dict is copied, and the spaces themselves are shared."""
    return given.copy() if isinstance(given, dict) else given


def space_of_agent(agent: Any, given: Any) -> spaces.Space | None:
    """One agent's space among an episode's spaces, or None."""
    by_agent = given.spaces if isinstance(given, Dict) else given
    return spaces.check_space(by_agent.get(agent) if isinstance(by_agent, dict) else given)


def spaces_to_state(given: Any, copy: bool) -> dict[str, Any]:
    """An episode's spaces as its state holds them."""
    if isinstance(given, dict):
        return {"by_agent": {agent: spaces.to_plain(space) if copy else space for agent, space in given.items()}}
    return {"space": spaces.to_plain(given) if copy else given}


def spaces_from_state(state: dict[str, Any]) -> Any:
    """The spaces that `spaces_to_state` was given."""
    if "by_agent" in state:
        return {agent: spaces.from_plain(space) for agent, space in state["by_agent"].items()}
    return spaces.from_plain(state["space"])
