"""`Options`: how a dataset is asked to store its observations."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from lookback.arguments import flag, number
from lookback.batches.keys import key_list
from lookback.items.layout import Layout
from lookback.items.paths import Part, dotted, part_named
from lookback.items.structure import Path
from lookback.storage.compressed import lz4_block
from lookback.storage.video import DEFAULT_CRF, LONGEST_SIDE, is_image, pyav
from lookback.text import printable

_LEAST_SIDE = 64  # Smaller images are more often grids of symbols than views of a camera, and must stay exact.


class Options(NamedTuple):
    """The checked arguments `compress`, `video` and `crf` of `Dataset`."""

    compress: bool = False
    video: bool | tuple[str, ...] | None = None
    crf: float | None = None

    @staticmethod
    def checked(compress: Any, video: Any, crf: Any) -> Options:
        if isinstance(video, str):
            raise TypeError(printable(f"video: expected True or a list of paths, such as [{video!r}]; found a string"))
        if video is not None:
            video = bool(video) if isinstance(video, (bool, np.bool_)) else tuple(key_list(video, "video"))
        for name in video if isinstance(video, tuple) else ():
            if not isinstance(name, str) or name.partition(".")[0] != "obs":
                raise ValueError(printable(f"video: expected paths of observations, as in 'obs.front'; found {name!r}"))
        return Options(flag(compress, "compress"), video, None if crf is None else number(crf, "crf", 0, 51))

    def check_installed(self) -> None:
        if self.compress:
            lz4_block()
        if self.video:
            pyav()

    def cameras(self, obs: Layout) -> list[Path]:
        """The leaves of these observations that `video` asks for."""
        leaves = dict(zip(obs.paths, obs.leaves, strict=True))
        if self.video is True:
            found = [path for path, leaf in leaves.items() if is_image(leaf) and min(leaf.shape[:2]) >= _LEAST_SIDE]
            if not found:
                raise ValueError(
                    f"video=True: expected an observation of uint8 with shape (H, W, 3) and sides of {_LEAST_SIDE} or "
                    f"more, found obs={obs}"
                )
            return found
        found = []
        for name in self.video or ():
            part = part_named(name, {"obs": obs}.get)
            own = [path for path in leaves if part.covers(Part("obs", path))]
            if not own:
                known = [dotted("obs", path) for path in leaves]
                raise ValueError(printable(f"video: expected any of {known}, found {name!r}"))
            for path in own:
                if not is_image(leaves[path]):
                    raise ValueError(
                        printable(f"video: expected {dotted('obs', path)} to be of uint8 with shape (H, W, 3) ")
                        + f"and sides of at most {LONGEST_SIDE}, "
                        + f"found {leaves[path].dtype} with shape {leaves[path].shape}"
                    )
            found += own
        return found

    def crf_beside(self, stored: float | None) -> float | None:
        """The quality of new frames, given the dataset's `stored` one. None, for no loss, if nobody asked for video."""
        if self.crf is not None:
            return self.crf
        return DEFAULT_CRF if stored is None and self.video else stored
