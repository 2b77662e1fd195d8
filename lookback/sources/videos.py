"""The frames of a video file, as a column. Where they can, they stay packets, which a dataset need not encode."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from lookback.errors import CorruptFileError
from lookback.items.values import Array
from lookback.memory import check_memory
from lookback.packed.flat.columns import Column, reading_file
from lookback.storage.store import Store
from lookback.storage.video import DECODERS, Video, VideoStore, as_rgb, pyav
from lookback.text import printable


class VideoFile:
    """One video file. Its frames are numbered in the order in which they are shown.

    Attributes:
        times: When each is shown, in seconds.
        shape: That of a frame.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        with reading_file(path), self._opened() as container:
            stream = container.streams.video[0]
            context, self._time_base = stream.codec_context, stream.time_base
            self.shape = context.height, context.width, 3
            self._codec, self._extradata = context.codec.canonical_name, context.extradata or b""
            packets = [(own.pts, own.pos, own.size, own.is_keyframe) for own in container.demux(stream) if own.size]
            self._packets = np.array(packets, np.int64).reshape(-1, 4)
        self._pts = np.sort(self._packets[:, 0])
        self.times = self._pts * float(self._time_base)

    @cached_property
    def packets(self) -> tuple[Video, Array] | None:
        """Its packets as a `Video`, and the number of each frame's; None if a dataset could not keep them."""
        pts, _, _, is_key = self._packets.T
        if self._codec not in DECODERS or not len(pts) or not is_key[0] or (np.diff(pts) <= 0).any():
            return None
        numbers = np.arange(len(pts)) + is_key.cumsum()
        video = _InFile(self, numbers, f"{self._codec}\n".encode() + self._extradata)
        try:  # The file may say something about colours that its packets do not.
            return (
                (video, numbers) if np.array_equal(video.frames(numbers[:1]), self.decoded(np.zeros(1, int))) else None
            )
        except CorruptFileError:
            return None

    def decoded(self, frames: Array) -> Array:
        """The frames with these ascending numbers."""
        check_memory(len(frames) * int(np.prod(self.shape)), f"decoding {len(frames):,} frames")
        result, wanted, at = np.empty((len(frames), *self.shape), np.uint8), self._pts[frames].tolist(), 0
        with reading_file(self.path), self._opened() as container:
            stream, colours = container.streams.video[0], pyav().video.reformatter.VideoReformatter()
            container.seek(wanted[0], stream=stream)
            for frame in container.decode(stream):
                while at < len(wanted) and wanted[at] == frame.pts:
                    result[at], at = as_rgb(frame, colours), at + 1
                if at == len(wanted):
                    return result
        raise CorruptFileError(printable(f"cannot read {self.path}: it lacks its frame {frames[at]}"))

    def _opened(self) -> Any:
        return pyav().open(self.path, format="mp4")  # Left to guess, FFmpeg would follow a playlist to any address.


class _InFile(Video):
    """The packets of a video file, which are read when they are needed."""

    def __init__(self, file: VideoFile, numbers: Array, codec: bytes) -> None:
        is_key = file._packets[:, 3].astype(bool)
        table = np.zeros((int(numbers[-1]) + 1, 2), np.int64)
        table[numbers, 1] = np.maximum.accumulate(np.where(is_key, numbers, 0))
        super().__init__(table, np.zeros(0, np.uint8), file.shape)
        self._places = np.zeros_like(table)  # Of each packet, its position and its size.
        self._places[numbers] = file._packets[:, 1:3]
        self._path, self._codec = file.path, codec

    def packet(self, number: int) -> memoryview:
        position, size = self._places[number].tolist()
        if not size:
            return memoryview(self._codec)
        with open(self._path, "rb") as file:
            file.seek(position)
            if len(data := file.read(size)) < size:
                raise CorruptFileError(printable(f"cannot read {self._path}: it is cut off"))
        return memoryview(data)


class VideoColumn(Column):
    """So many frames of a file, from a time on and at a rate."""

    is_typed, may_be_text = True, False

    def __init__(self, file: VideoFile, start: float, size: int, fps: float) -> None:
        self.size = size
        self._file = file
        wanted = start + np.arange(size) / fps
        self._frames = ((file.times[1:] + file.times[:-1]) / 2).searchsorted(wanted)
        if not len(file.times) or (np.abs(file.times[self._frames] - wanted) > 0.75 / fps).any():
            raise CorruptFileError(
                printable(f"cannot read {file.path}: expected {size} frames from {start:g} seconds on, at {fps:g} a ")
                + f"second; found {len(file.times)} in all"
            )

    def rows(self, start: int, stop: int) -> Store | Array:
        frames, packets = self._frames[start:stop], self._file.packets
        return self._file.decoded(frames) if packets is None else VideoStore(packets[0], packets[1][frames])
