"""Frames kept as video, through PyAV: the encoder, and the store that decodes them.

There is no container. Each frame is one packet, in the order in which the frames are shown, so a frame is found by its
number and never by a time. Packets come in groups that start with a key frame, and a group decodes by itself.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from fractions import Fraction
from functools import cache
from itertools import zip_longest
from typing import Any

import numpy as np

from lookback.arguments import optional_module
from lookback.errors import CorruptFileError
from lookback.items.accessors import Leaf
from lookback.items.layout import layout_for
from lookback.items.structure import LEAF
from lookback.items.values import Array
from lookback.memory import check_memory
from lookback.signals import raise_if_from_handler
from lookback.storage.derived import ReadOnlyStore
from lookback.storage.store import FrameGroup

DEFAULT_CRF = 21.0
FRAMES_PER_KEY = 4  # With 8, a robot's camera takes a sixth less room, and a tenth more time to sample.
LONGEST_SIDE = 8192
_H264 = b"h264\n"
DECODERS = {
    "h264": "h264",
    "hevc": "hevc",
    "av1": "libdav1d",
    "vp9": "vp9",
}  # A file may name any codec, and only these are run.
_MACROBLOCK = 16
_OPTIONS = {
    "preset": "veryfast",
    "tune": "zerolatency,fastdecode,psnr",  # The first makes each frame's packet come at once, and in order.
    "forced-idr": "1",
    "x264-params": "keyint=infinite:scenecut=0",  # `Encoder` alone says which frames are keys.
}


def pyav() -> Any:
    return optional_module("av", extra="video")


def is_image(leaf: Leaf) -> bool:
    """Whether a leaf can be kept as video."""
    is_rgb = leaf.dtype == np.uint8 and len(leaf.shape) == 3 and leaf.shape[2] == 3
    return is_rgb and all(0 < side <= LONGEST_SIDE for side in leaf.shape)


class Encoder:
    """Encodes the frames of one camera as H.264.

    Args:
        crf: The quality, from 0 for the best to 51. With None, nothing is lost.

    Attributes:
        count: How many frames the present clip has had.
    """

    def __init__(self, shape: tuple[int, ...], crf: float | None) -> None:
        av = pyav()
        self.count = 0
        self._groups: list[list[bytes]] = []
        self._time = 0
        self._padding = [(0, -shape[0] % _MACROBLOCK), (0, -shape[1] % _MACROBLOCK), (0, 0)]
        self._colours = av.video.reformatter.VideoReformatter()
        self._context = context = av.CodecContext.create("libx264rgb" if crf is None else "libx264", "w")
        context.height, context.width = shape[0] + self._padding[0][1], shape[1] + self._padding[1][1]
        context.pix_fmt = "rgb24" if crf is None else "yuv420p"
        context.framerate, context.time_base = 30, Fraction(1, 30)  # x264 ties its quality to a rate.
        context.thread_count = 1  # Threads would cost time in all, and would be gone in a forked process.
        context.options = _OPTIONS | ({"qp": "0"} if crf is None else {"crf": f"{crf:g}"})

    def add(self, image: Array, is_last: bool = False) -> None:
        """Encode the clip's next frame. Its last frame starts no group, for that would serve no other."""
        av, context = pyav(), self._context
        is_key = self.count % FRAMES_PER_KEY == 0 and not (is_last and self._groups)
        if image.shape[:2] != (context.height, context.width):
            image = np.pad(image, self._padding, "edge")
        frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(image), "rgb24")
        frame = self._colours.reformat(frame, format=context.pix_fmt, **_one_thread())
        frame.pts, frame.pict_type = self._time, av.video.frame.PictureType["I" if is_key else "P"]
        packets = context.encode(frame)
        if [packet.is_keyframe for packet in packets] != [is_key]:
            raise RuntimeError(f"expected this build of x264 to give each frame's packet at once, found {packets}")
        if is_key:
            self._groups.append([])
        self._groups[-1].append(bytes(packets[0]))
        self._time += 1
        self.count = 0 if is_last else self.count + 1

    def whole_groups(self) -> list[FrameGroup]:
        """Hand out the groups that no later frame can belong to."""
        count = max(len(self._groups) - (self.count > 0), 0)
        whole, self._groups = self._groups[:count], self._groups[count:]
        return [FrameGroup(_H264, packets, np.arange(len(packets))) for packets in whole]


class Video:
    """The packets of one camera, end to end in `data`.

    Args:
        table: A row for each packet: where its bytes stop, and the number of its group's key frame. The packet before
            a key frame is no frame. It has the `codec` of that group.
    """

    def __init__(self, table: Array, data: Array, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self._table = table
        self._data = data
        self._idle: list[_Decoder] = []  # A read takes one, so that threads never share it.

    def groups(self, numbers: Array) -> Iterator[FrameGroup]:
        """The packets that the frames with these numbers need, in the order of the numbers."""
        for key, own in self._by_group(numbers):
            packets = [bytes(self.packet(number)) for number in range(key, int(own.max()) + 1)]
            yield FrameGroup(bytes(self.packet(key - 1)), packets, own - key)

    def frames(self, numbers: Array) -> Array:
        """The frames with these numbers. Each is decoded once, however often it is named."""
        check_memory(len(numbers) * math.prod(self.shape), f"decoding {len(numbers):,} frames")
        result = np.empty((len(numbers), *self.shape), np.uint8)
        places: dict[int, list[int]] = {}
        for place, number in enumerate(numbers.tolist()):
            places.setdefault(number, []).append(place)
        try:
            decoder = self._idle.pop()
        except IndexError:
            decoder = _Decoder()
        for key, own in self._by_group(np.unique(numbers)):
            for number, image in decoder.images(self, key, own.tolist()):
                for place in places[number]:
                    result[place] = image
        self._idle.append(decoder)
        return result

    def packet(self, number: int) -> memoryview:
        return self._data[self._table[number - 1, 0] if number else 0 : self._table[number, 0]].data

    def _by_group(self, numbers: Array) -> Iterator[tuple[int, Array]]:
        """Runs of the numbers that share a key frame, each with that."""
        if not len(numbers):
            return
        if not 0 < numbers.min() <= numbers.max() < len(self._table):
            raise _damaged("a row names no packet")
        keys = self._table[numbers, 1]
        if ((keys < 1) | (keys > numbers)).any():
            raise _damaged("a frame has no key frame")
        bounds = np.flatnonzero(np.diff(keys)) + 1
        yield from zip(keys[np.append(0, bounds)].tolist(), np.split(numbers, bounds), strict=True)


class _Decoder:
    """Decodes frames of one video. It goes on where it stopped if it can, so reading in order decodes nothing twice."""

    def __init__(self) -> None:
        self._codec = b""
        self._context: Any = None
        self._colours = pyav().video.reformatter.VideoReformatter()
        self._key = self._next = -1

    def images(self, video: Video, key: int, numbers: list[int]) -> Iterator[tuple[int, Array]]:
        """The frames of one group with these ascending numbers, each with its number."""
        if key != self._key or numbers[0] < self._next:
            self._start(bytes(video.packet(key - 1)))
            self._key = self._next = key
        wanted, (height, width, _), own = set(numbers), video.shape, range(self._next, numbers[-1] + 1)
        for number, frame in zip_longest(own, self._frames(video, own)):
            if number is None or frame is None or frame.height < height or frame.width < width:
                raise _damaged("its packets do not give one whole frame each")
            if number in wanted:
                yield number, as_rgb(frame, self._colours)[:height, :width]
        self._next = own.stop

    def _start(self, codec: bytes) -> None:
        if self._context is not None and codec == self._codec:
            return self._context.flush_buffers()  # type: ignore[no-any-return]
        name, _, extradata = codec.partition(b"\n")
        if (decoder := DECODERS.get(name.decode("latin-1"))) is None:
            raise _damaged(f"it names the codec {name[:20]!r}")
        self._codec, self._context = codec, pyav().CodecContext.create(decoder, "r")
        self._context.thread_count = 1
        self._context.extradata = extradata or None

    def _frames(self, video: Video, numbers: range) -> Iterator[Any]:
        """The frames of these packets. Another tool's video may hold some back, and is then drained."""
        av, count = pyav(), 0
        try:
            for number in numbers:
                data = video.packet(number)
                packet = av.Packet(len(data))  # Unlike one made from bytes, it has the padding that decoders read into.
                packet.update(data)
                frames = self._context.decode(packet)
                count += len(frames)
                yield from frames
            if count < len(numbers):
                self._key = -1
                yield from self._context.decode(None)
        except (av.FFmpegError, ValueError) as error:
            raise_if_from_handler(error)
            raise _damaged("a packet cannot be decoded") from error


def as_rgb(frame: Any, colours: Any) -> Array:
    """A frame of PyAV's as an array, by way of a `VideoReformatter`."""
    return colours.reformat(frame, format="rgb24", **_one_thread()).to_ndarray()  # type: ignore[no-any-return]


class VideoStore(ReadOnlyStore):
    """A store of one leaf, whose rows are the frames of a video with these numbers."""

    __slots__ = ("_numbers", "_video")

    def __init__(self, video: Video, numbers: Array) -> None:
        self.layout = layout_for(LEAF, (Leaf(np.dtype(np.uint8), video.shape),))
        self.size = len(numbers)
        self._video = video
        self._numbers = numbers

    def take(self, rows: Array) -> list[Array]:
        video, numbers = self.video_of(0, rows.ravel())
        return [video.frames(numbers).reshape(*rows.shape, *video.shape)]

    def video_of(self, index: int, rows: Array) -> tuple[Video, Array]:
        return self._video, self._numbers.take(rows, mode="clip")


@cache
def _one_thread() -> dict[str, int]:
    """From release 17 on, PyAV converts colours on a thread for each core, unless it is told not to."""
    return {"threads": 1} if int(pyav().__version__.partition(".")[0]) >= 17 else {}


def _damaged(how: str) -> CorruptFileError:
    return CorruptFileError(f"a video is damaged: {how}")
