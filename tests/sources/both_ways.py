"""Reading a source both whole and in small blocks."""

import tempfile
import warnings
from unittest import mock

import lookback


def read(path, **options):
    """What `read` gives, having checked that `convert` gives the same, however small its blocks are."""
    episodes = lookback.read(path, **options)
    for rows in (2, 1 << 16):
        with (
            tempfile.TemporaryDirectory() as folder,
            warnings.catch_warnings(),
            mock.patch("lookback.packed.flat.readers._MOST_ROWS", rows),
            mock.patch("lookback.sources.parquet._MOST_ROWS", rows),
            mock.patch("lookback.sources.text._CELLS_AT_ONCE", rows * 4),
        ):
            warnings.simplefilter("ignore")
            assert lookback.convert(path, folder, **options) == episodes == lookback.read(path, **options)
    return episodes
