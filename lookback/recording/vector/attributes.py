"""`PassesAttributesOn`: a recorder whose public attributes are those of its env."""

from __future__ import annotations

from typing import Any

import gymnasium


class PassesAttributesOn:
    """Reads and sets the env's public attributes, so that `recorder.training = False` does what it did without it."""

    env: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("env", "venv"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self.env.get_wrapper_attr(name) if isinstance(self.env, gymnasium.Env) else getattr(self.env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        own = vars(self)
        if name.startswith("_") or name in own or hasattr(type(self), name) or "_collector" not in own:
            object.__setattr__(self, name, value)
        elif isinstance(self.env, gymnasium.Env):
            self.env.set_wrapper_attr(name, value)
        else:
            setattr(self.env, name, value)
