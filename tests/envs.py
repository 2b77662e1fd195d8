"""Small envs whose right values can be worked out by eye."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

MODES = list(AutoresetMode)


class Counting(gymnasium.Env):
    """Observes its step and a tag drawn at each reset. Episodes take the given lengths in turn; even ones truncate."""

    def __init__(self, lengths=(3,), info=None):
        self.observation_space = spaces.Dict(step=spaces.Discrete(99), tag=spaces.Box(0, 1, (2,), np.float32))
        self.action_space = spaces.Discrete(3)
        self.metadata = {"render_modes": []}
        self.lengths, self.info, self.episode, self.calls = lengths, info, -1, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.step_, self.tag = self.episode + 1, 0, self.np_random.random(2, np.float32)
        return self.observation(), {"episode_number": self.episode} if self.info is None else {}

    def step(self, action):
        self.step_, self.calls = self.step_ + 1, self.calls + 1
        length = self.lengths[self.episode % len(self.lengths)]
        info = {"cost": self.step_ / 2, "deep": {"action": int(action)}} if self.info is None else dict(self.info)
        if self.info is None and self.step_ == 2:
            info["rare"] = np.arange(2)
        done = self.step_ == length
        return self.observation(), 1.0, done and length % 2 == 1, done and length % 2 == 0, info

    def observation(self):
        return {"step": self.step_, "tag": self.tag.copy()}


class Scripted(gymnasium.Env):
    """Gives the listed observations, an episode per list."""

    def __init__(self, *episodes, space=None):
        self.observation_space, self.action_space = space or spaces.Discrete(99), spaces.Discrete(3)
        self.metadata = {"render_modes": []}
        self.episodes = list(episodes)

    def reset(self, *, seed=None, options=None):
        self.left = list(self.episodes[0])
        self.episodes.append(self.episodes.pop(0))
        return self.left.pop(0), {}

    def step(self, action):
        return self.left.pop(0), 1.0, not self.left, False, {}


class Sampling(gymnasium.Env):
    """Observes samples of any space."""

    def __init__(self, space):
        self.observation_space, self.action_space = space, spaces.Discrete(2)
        self.metadata = {"render_modes": []}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.5, bool(self.np_random.random() < 0.3), False, {}


def vector(makers, mode=AutoresetMode.NEXT_STEP, kind="sync"):
    cls, options = {
        "sync": (SyncVectorEnv, {}),
        "sync-no-copy": (SyncVectorEnv, {"copy": False}),
        "async": (AsyncVectorEnv, {"shared_memory": False}),
        "async-shared": (AsyncVectorEnv, {}),
        "async-shared-no-copy": (AsyncVectorEnv, {"copy": False}),
    }[kind]
    return cls(makers, autoreset_mode=mode, **options)


def advance(env, actions, **extras):
    """One call to `step` of a vector env, and the reset that it needs if it has no autoreset."""
    result = env.step(actions, **extras)
    done = result[2] | result[3]
    if done.any() and getattr(env.unwrapped, "autoreset_mode", None) is AutoresetMode.DISABLED:
        env.reset(options={"reset_mask": done})
    return result
