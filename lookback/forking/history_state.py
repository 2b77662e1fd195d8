"""An env's history as plain data, from which another process brings a new env to the same state."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from lookback.errors import ForkError
from lookback.forking.differences import action_generators_of, fingerprints_of, generators_of, set_generators
from lookback.forking.history import Call, History, repeat_calls
from lookback.forking.layers import layers_of
from lookback.items.values import copy_value


def state_of_history(history: History, env: Any, calls_before: int | None = None) -> dict[str, Any]:
    """The calls of a history, and what a resumed env is then compared with or given, as plain data.

    Args:
        calls_before: If a signal handler has interrupted a call of the env, how many calls came before it. The env may
            be halfway through that call, so of its present state only the generators of its action spaces are kept.
    """
    if calls_before is not None:
        layers = [
            {"name": type(layer).__name__, "attributes": {}, "generators": action_generators_of(layer)}
            for layer in layers_of(env)
        ]
        return {"calls": [_stored(call) for call in history.calls[:calls_before]], "layers": layers}
    layers = [
        {"name": type(layer).__name__, "attributes": fingerprints_of(layer), "generators": generators_of(layer)}
        for layer in layers_of(env)
    ]
    return {"calls": [_stored(call) for call in history.all_calls()], "layers": layers}


def checked_calls(state: Mapping[str, Any], env: Any) -> list[Call]:
    """The calls of a saved history. It raises `ForkError` if this env has other wrappers than the saved one."""
    ours, theirs = [type(layer).__name__ for layer in layers_of(env)], [layer["name"] for layer in state["layers"]]
    if ours != theirs:
        raise ForkError(f"the history is of {' around '.join(theirs)}, and this env is {' around '.join(ours)}")
    return [
        _copied(Call(method=method, args=args, kwargs=kwargs, digest=digest))
        for method, args, kwargs, digest in state["calls"]
    ]


def resumed(history: History, env: Any, calls: list[Call], state: Mapping[str, Any], was_interrupted: bool) -> History:
    """Bring the env of this history to the saved state, or raise `ForkError`. It gives the history from there on.

    If the saved env `was_interrupted` within a call, no replay can leave it just so, and it must be reset anyway.
    """
    try:
        repeat_calls(env, calls)
    finally:
        history.calls = history.all_calls() + calls  # They were made, whatever came of them.
    result = copy.copy(history)
    result.calls = calls
    if was_interrupted:
        result.note_unfinished_call()
    else:
        _check_attributes(result, env, state["layers"])
    for layer, saved in zip(layers_of(env), state["layers"], strict=True):
        set_generators(layer, saved["generators"])
    return result


def _stored(call: Call) -> tuple[Any, ...]:
    """A copy of a call as a recording stores it. The order of the entries is part of that format."""
    own = _copied(call)
    return own.method, own.args, own.kwargs, own.digest


def _copied(call: Call) -> Call:
    arguments = copy.deepcopy(call.args) if call.digest is None else copy_value(call.args, True)  # Maybe a generator.
    return call._replace(args=arguments, kwargs=copy_value(call.kwargs, True))


def _check_attributes(history: History, env: Any, saved: list[Mapping[str, Any]]) -> None:
    """Refuse what the calls did not show: an attribute that was set by hand, or an env that was made another way."""
    again = None
    for place, layer in enumerate(layers_of(env)):
        found = fingerprints_of(layer)
        for name, expected in saved[place]["attributes"].items():
            if not expected or found.get(name) in (expected, b""):
                continue
            if again is None:
                other = history.replayed()
                again = list(map(fingerprints_of, layers_of(other)))
                other.close()
            if again[place].get(name) == found.get(name):  # Else it differs in every run, as the time of day does.
                raise ForkError(
                    f"{type(layer).__name__}.{name} is not what it was in the saved run. Make the env as that run "
                    "did, and change it only through the recorder"
                )
