"""The flags that say how a new dataset keeps its observations. `convert` and `record` share them."""

from __future__ import annotations

import argparse

from lookback.files.dataset.options import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_argument_group("how a new dataset keeps its observations")
    flags.add_argument("--compress", action="store_true", help="compress the large ones, losslessly")
    flags.add_argument(
        "--video", action=argparse.BooleanOptionalAction, help="keep all cameras as video, which is lossy"
    )
    flags.add_argument("--camera", action="append", metavar="PATH", help="keep this one as video, as in obs.front")
    flags.add_argument(
        "--crf", type=float, metavar="X", help="the video's quality, from 0, the best, to 51 (default: 21)"
    )


def options_in(given: argparse.Namespace) -> Options:
    return Options.checked(given.compress, given.camera or given.video, given.crf)
