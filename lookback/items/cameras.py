"""Leaves that hold images, and their frames in a form that people can look at."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lookback.items.accessors import Leaf
from lookback.items.values import Array

_SHORTEST_SIDE = 8


class Camera(NamedTuple):
    """One leaf of an episode's observations that holds images.

    Attributes:
        times: The step of each frame.
        read: Gives the frames at some places of `times`, as they are stored. Only those are decoded.
    """

    name: str
    times: Array
    read: Callable[[Array], Array]

    def spread(self, count: int) -> list[tuple[int, Array]]:
        """Up to so many pictures from the first to the last, each with its step."""
        places = spread_over(len(self.times), count)
        return list(zip(self.times[places].tolist(), map(as_picture, self.read(places)), strict=True))


def spread_over(total: int, count: int) -> Array:
    """Up to `count` distinct indices of so many items, evenly apart."""
    return np.unique(np.linspace(0, total - 1, min(count, total)).round().astype(int))


def is_camera(leaf: Leaf) -> bool:
    """Whether a leaf looks like images: grey, in colour with the channels first or last, or a stack."""
    return leaf.dtype.kind in "biuf" and len(leaf.shape) in (2, 3) and sorted(leaf.shape)[-2] >= _SHORTEST_SIDE


def as_picture(frame: Array) -> Array:
    """A camera's frame as uint8 of shape (H, W, 3). Of a stack of grey frames, it is the newest."""
    if frame.ndim == 3 and frame.shape[-1] != 3:
        if frame.shape[-1] < frame.shape[0]:
            frame = np.moveaxis(frame, -1, 0)
        frame = np.moveaxis(frame, 0, -1) if len(frame) == 3 else frame[-1]
    if frame.dtype != np.uint8:
        frame = np.nan_to_num(frame.astype(float), posinf=0, neginf=0)
        least, most = min(frame.min(), 0), max(frame.max(), 1)
        frame = ((frame - least) / (most - least) * 255).round().astype(np.uint8)
    return frame if frame.ndim == 3 else np.stack([frame] * 3, -1)
