"""The memory and the time that `convert` takes for other tools' files, at 200 MB and at 2 GB."""

import multiprocessing
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import lookback
from tests.benchmarks.timing import PrivateMemory, figure, limit_row, limits_header

STEPS, WIDTH = 500, 500  # An episode has 1 MB of observations.
RNG = np.random.default_rng(0)


def episode():
    return {
        "obs": RNG.random((STEPS, WIDTH), np.float32),
        "actions": RNG.random((STEPS, 7), np.float32),
        "rewards": RNG.random(STEPS),
        "dones": np.arange(STEPS) == STEPS - 1,
    }


def write_hdf5(path, episodes):
    import h5py

    with h5py.File(path, "w") as file:
        for number in range(episodes):
            file.create_group(f"data/demo_{number}").update(episode())


def write_parquet(path, episodes):
    """With pyarrow's defaults, so that one row group has all rows."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def column(values):
        return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1]) if values.ndim > 1 else values

    tables = [pa.table({name: column(own) for name, own in episode().items()}) for _ in range(episodes)]
    pq.write_table(pa.concat_tables(tables), path)


def convert(path, episodes):
    """The seconds, and the megabytes of private memory."""
    start, folder = time.perf_counter(), path.with_name("converted")
    with PrivateMemory() as memory:
        steps = lookback.convert(path, folder).num_steps
    seconds = time.perf_counter() - start
    shutil.rmtree(folder)
    if steps != episodes * STEPS:
        raise RuntimeError(f"the dataset has {steps} steps")
    return seconds, memory.peak


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    limits_header("Converting other tools' files")
    for kind, name, write in ("HDF5 groups", "data.hdf5", write_hdf5), ("Parquet", "data.parquet", write_parquet):
        found = []
        for episodes in 200, 2000:
            with tempfile.TemporaryDirectory() as folder:
                in_new_process(write, Path(folder, name), episodes)
                found.append(in_new_process(convert, Path(folder, name), episodes))
        (small, _), (large, peak) = found
        limit_row(f"private memory for 2 GB of {kind}", peak, 300, " MB")
        limit_row(f"its time ({figure(large)} s) over that for 200 MB", large / small)
