"""Reading the state of the simulators within an env, to find a change that was made to one by hand."""

from __future__ import annotations

from typing import Any

from lookback.forking.box2d import world_state


def simulator_states(env: Any) -> dict[str, Any]:
    """The state of each ALE, MuJoCo or Box2D simulator of an env or wrapper, as plain data, by its attribute."""
    states = {name: _state_of(value, env) for name, value in vars(env).items()}
    return {name: state for name, state in states.items() if state is not None}


def _state_of(value: Any, env: Any) -> Any:
    kind = type(value).__module__.partition(".")[0], type(value).__name__
    if kind == ("ale_py", "ALEInterface"):
        return value.cloneState(include_rng=True).serialize()
    if kind == ("mujoco", "MjData"):
        return [value.qpos.copy(), value.qvel.copy(), value.act.copy()]
    if kind == ("Box2D", "b2World"):
        return world_state(value, env)
    return None
