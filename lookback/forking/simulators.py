"""Reading the state of the simulators within an env, to find a change that was made to one by hand."""

from __future__ import annotations

import ctypes
import struct
import sys
from functools import cache
from typing import Any

from lookback.forking import ale

_FORCE = struct.Struct("3f")  # The force along x and y, and then the torque.
_SEARCHED_BYTES = 96  # Every body is larger than this, and has its force within this many bytes of its start.


def simulator_states(env: Any) -> dict[str, Any]:
    """The state of each ALE, MuJoCo or Box2D simulator of an env or wrapper, as plain data, by its attribute."""
    states = {name: _state_of(value, env) for name, value in vars(env).items()}
    return {name: state for name, state in states.items() if state is not None}


def _state_of(value: Any, env: Any) -> Any:
    kind = type(value).__module__.partition(".")[0], type(value).__name__
    if ale.is_emulator(value) or type(value) is ale.LoggedALE:
        return ale.serialized(value)
    if kind == ("mujoco", "MjData"):
        return [value.qpos.copy(), value.qvel.copy(), value.act.copy()]
    if kind == ("Box2D", "b2World"):
        return world_state(value, env)
    return None


def world_state(world: Any, env: Any) -> list[Any]:
    """The settings, bodies and joints of an env's world.

    Drawing adds and removes bodies, such as sparks. So if the env renders, only bodies that are its attributes count.
    """
    bodies = world.bodies
    settings = _properties(world)
    if getattr(env, "render_mode", None) is not None:
        named = {int(value.this) for value in vars(env).values() if isinstance(value, sys.modules["Box2D"].b2Body)}
        bodies = [body for body in bodies if int(body.this) in named]
        settings = {name: value for name, value in settings.items() if not name.endswith("Count")}
    return [settings, [_body_state(body) for body in bodies], [_properties(joint) for joint in world.joints]]


def _body_state(body: Any) -> list[Any]:
    properties = _properties(body)
    if body.type == sys.modules["Box2D"].b2_staticBody:
        del properties["awake"]  # Whatever touches a static body wakes it, to no effect.
    fixtures = [[_properties(part) for part in (own, own.filterData, own.shape)] for own in body.fixtures]
    return [properties, _pending_force(body), fixtures]


def _properties(part: Any) -> dict[str, Any]:
    """Every readable property of a Box2D object that is a number, a vector or a list of vertices."""
    found = {}
    for name in _readable_names(part.__class__):
        value = getattr(part, name)
        if isinstance(value, sys.modules["Box2D"].b2Vec2):
            found[name] = (value.x, value.y)
        elif isinstance(value, (int, float, tuple)) or name == "vertices":
            found[name] = value
    return found


@cache
def _readable_names(cls: Any) -> list[str]:
    readable = [name for name in dir(cls) if isinstance(own := getattr(cls, name), property) and own.fget is not None]
    return [name for name in readable if name != "thisown"]  # That one describes the Python proxy.


def _pending_force(body: Any) -> tuple[float, ...]:
    """The force and torque that were applied since the last step. Box2D has no getter, so they are read from memory."""
    offset = _force_offset()
    return () if offset is None else _FORCE.unpack(ctypes.string_at(int(body.this) + offset, _FORCE.size))


@cache
def _force_offset() -> int | None:
    """Where a body keeps its force in this build of Box2D, found by applying a known force to a spare body."""
    world = sys.modules["Box2D"].b2World()
    body = world.CreateDynamicBody()
    body.ApplyForceToCenter((3.0, 5.0), True)
    body.ApplyTorque(7.0, True)
    offset = ctypes.string_at(int(body.this), _SEARCHED_BYTES).find(_FORCE.pack(3.0, 5.0, 7.0))
    return offset if offset >= 0 else None
