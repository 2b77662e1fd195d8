"""What can be seen of the simulators within an env, to find a change that was made to one by hand."""

from __future__ import annotations

from typing import Any


def simulator_states(env: Any) -> dict[str, Any]:
    """By attribute of an env or wrapper, the state of each simulator that is known here, as plain data."""
    states = {name: _state_of(value, env) for name, value in vars(env).items()}
    return {name: state for name, state in states.items() if state is not None}


def _state_of(value: Any, env: Any) -> Any:
    kind = type(value).__module__.partition(".")[0], type(value).__name__
    if kind == ("ale_py", "ALEInterface"):
        return value.cloneState(include_rng=True).serialize()
    if kind == ("mujoco", "MjData"):
        return [value.qpos.copy(), value.qvel.copy(), value.act.copy()]
    if kind == ("Box2D", "b2World") and getattr(env, "render_mode", None) is None:  # Drawing adds and removes bodies.
        bodies = [(*body.position, body.angle, *body.linearVelocity, body.angularVelocity) for body in value.bodies]
        return [tuple(value.gravity), *bodies]
    return None
