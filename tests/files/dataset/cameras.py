"""Frames that carry their own number, which survives lossy video, and an env that shows them."""

import gymnasium
import numpy as np
from gymnasium import spaces

import lookback

BITS = 16


def frame_of(number, shape=(64, 80)):
    """A stripe for each bit."""
    bits = (number >> np.arange(BITS)) & 1
    row = (40 + 170 * bits[np.arange(shape[1]) * BITS // shape[1]]).astype(np.uint8)
    return np.broadcast_to(row[None, :, None], (*shape, 3)).copy()


def numbers_in(frames):
    frames = np.asarray(frames)
    columns = ((np.arange(BITS) + 0.5) * frames.shape[-2] / BITS).astype(int)
    return (frames[..., frames.shape[-3] // 2, columns, 1] > 125) @ (1 << np.arange(BITS))


def filmed(first, steps, shape=(64, 80), **options):
    """An episode whose observations are numbered from `first`."""
    numbers = np.arange(first, first + steps + 1)
    return lookback.SingleAgentEpisode(
        observations={"front": np.array([frame_of(number, shape) for number in numbers]), "number": numbers},
        actions=numbers[:-1],
        rewards=np.ones(steps),
        len_lookback_buffer=0,
        **options,
    ).finalize()


def assert_in_step(obs):
    assert numbers_in(obs["front"]).tolist() == np.asarray(obs["number"]).tolist()


class Camera(gymnasium.Env):
    """Each observation has the next number, and each step pays the number that it leads to."""

    def __init__(self, length=20, first=0, shape=(64, 80)):
        frames = spaces.Box(0, 255, (*shape, 3), np.uint8)
        self.observation_space = spaces.Dict(front=frames, number=spaces.Discrete(1 << BITS))
        self.action_space = spaces.Discrete(2)
        self.length, self.number, self.shape = length, first - 1, shape

    def reset(self, *, seed=None, options=None):
        self.left = self.length
        return self._next(), {}

    def step(self, action):
        self.left -= 1
        return self._next(), float(self.number), not self.left, False, {"number": self.number}

    def _next(self):
        self.number += 1
        return {"front": frame_of(self.number % (1 << BITS), self.shape), "number": self.number % (1 << BITS)}


gymnasium.register("Camera-v0", Camera, disable_env_checker=True)
