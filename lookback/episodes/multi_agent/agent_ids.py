"""Agents' ids in arguments and in errors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from lookback.errors import EpisodeError

NAMED_ERRORS = (IndexError, TypeError, ValueError)


def naming(agent: Any, error: Exception) -> Exception:
    """The same error, with the agent that it is about."""
    kind = next(kind for kind in (EpisodeError, *NAMED_ERRORS) if isinstance(error, kind))
    return kind(f"agent {agent!r}: {error}").with_traceback(error.__traceback__)


def agent_list(agent_ids: Any, known: Iterable[Any]) -> list[Any]:
    """One id or several as a list. A tuple is one id if an agent has it."""
    if isinstance(agent_ids, (str, bytes)) or not isinstance(agent_ids, Iterable):
        return [agent_ids]
    return [agent_ids] if isinstance(agent_ids, tuple) and agent_ids in known else list(agent_ids)
