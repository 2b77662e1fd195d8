"""The attributes of an env that change no result, known by their names."""

from __future__ import annotations

import re
from numbers import Number
from typing import Any

import numpy as np

from lookback.items.values import IMMUTABLE

ADD_INFO = "_add_info"  # The method of Gymnasium's vector envs that gathers infos. It is replaced during a call.

_NO_STATE = re.compile(
    rf"(_cached_)?spec|_saved_kwargs|_ezpickle_.*|metadata|env_fns|mujoco_renderer|closed|{ADD_INFO}"
)
_OF_THE_PROCESS = re.compile(r"render|(^|_)(spec|kwargs|args|metadata|random_seed)$")
_LOCATION = re.compile(r"(^|_)(fullpath|path|dir|folder|file)$")


def is_no_state(name: str) -> bool:
    """Whether a snapshot leaves this attribute out, whatever it holds."""
    return _NO_STATE.fullmatch(name) is not None


def is_incidental(name: str, value: Any) -> bool:
    """Whether this attribute may differ between two processes that make the same env, and so is not compared."""
    if _LOCATION.search(name) and not isinstance(value, (Number, np.ndarray)):  # `agent_dir = 2` is a direction.
        return True
    return is_no_state(name) or _OF_THE_PROCESS.search(name) is not None


def incidental_constants(env: Any) -> dict[str, Any]:
    """The incidental attributes of an env or wrapper that are numbers, strings or None."""
    return {name: own for name, own in vars(env).items() if type(own) in IMMUTABLE and is_incidental(name, own)}
