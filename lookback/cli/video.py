"""An episode's cameras side by side in an MP4 file, for `lookback show --video`."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from typing import IO

import numpy as np

from lookback.files.replacement import replace_file
from lookback.items.cameras import Camera, as_picture
from lookback.items.values import Array
from lookback.storage.video import pyav

_LEAST_HEIGHT = 240  # Smaller pictures are enlarged, as players blur them.
_FRAMES_AT_ONCE = 16


def write_video(path: str, cameras: list[Camera], times: Array, fps: float) -> None:
    """Write a frame for each of these steps, whole or not at all. A camera with none there shows its newest."""
    replace_file(path, partial(_encode, pictures=_pictures(cameras, times), fps=fps))


def _encode(file: IO[bytes], pictures: Iterator[Array], fps: float) -> None:
    av = pyav()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options={"preset": "veryfast"})
        for number, picture in enumerate(pictures):
            if not number:
                stream.codec_context.height, stream.codec_context.width = picture.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        container.mux(stream.encode())


def _pictures(cameras: list[Camera], times: Array) -> Iterator[Array]:
    for start in range(0, len(times), _FRAMES_AT_ONCE):
        own = times[start : start + _FRAMES_AT_ONCE]
        frames = [camera.read((camera.times.searchsorted(own, "right") - 1).clip(0)) for camera in cameras]
        for together in zip(*frames, strict=True):
            yield _side_by_side(list(map(as_picture, together)))


def _side_by_side(pictures: list[Array]) -> Array:
    """Pictures on one black ground, each enlarged by a whole factor. H.264 needs sides of even length."""
    wanted = max(_LEAST_HEIGHT, *map(len, pictures))
    factors = [max(wanted // max(len(picture), picture.shape[1] // 4), 1) for picture in pictures]
    pictures = [picture.repeat(factor, 0).repeat(factor, 1) for picture, factor in zip(pictures, factors, strict=True)]
    height = max(map(len, pictures))
    joined = np.hstack([np.pad(picture, [(0, height - len(picture)), (0, 0), (0, 0)]) for picture in pictures])
    return np.pad(joined, [(0, height % 2), (0, joined.shape[1] % 2), (0, 0)])
