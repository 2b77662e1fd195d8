"""Damaged and foreign files give the right data or a `CorruptFileError`, in little memory."""

import io
import json
import pickle
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

import lookback
from lookback.errors import CorruptFileError
from tests.plain import plain

FILES = sorted((Path(__file__).parent / "version_1").glob("*.npz"))
ABSURD = [-1, 0, 10**9, 10**18, 10**30, 1.5, None, "x", "|O", [], [[10**12]], {}]


@pytest.fixture
def attempt(tmp_path):
    """Loads some bytes, and gives None if they are refused."""

    def load(data, **options):
        (tmp_path / "file").write_bytes(data)
        try:
            return lookback.load(tmp_path / "file", **options)
        except CorruptFileError as error:
            assert not isinstance(error.__cause__, MemoryError)

    tracemalloc.start()
    yield load
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000_000


def is_same(found, expected):
    """By value. A repr shows no items of an episode, but it does show types and dtypes, which `==` passes over."""
    return plain(found) == plain(expected) and repr(found) == repr(expected)


def rewritten(path, name, change):
    """The file with one member changed, and its checksums right."""
    out = io.BytesIO()
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(out, "w") as new:
        for member in old.namelist():
            new.writestr(member, change(old.read(member)) if member == name else old.read(member))
    return out.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_cuts_and_flipped_bytes(path, attempt):
    data, expected, rng = path.read_bytes(), lookback.load(path), np.random.default_rng(0)
    for length in [0, 1, len(data) - 1, *rng.integers(len(data), size=100)]:
        assert attempt(data[:length]) is None
    refused = 0
    for at in rng.integers(len(data), size=300):
        found = attempt(data[:at] + bytes([data[at] ^ int(rng.integers(1, 256))]) + data[at + 1 :])
        refused += found is None
        assert found is None or is_same(found, expected)
    assert refused > 100


@pytest.mark.slow
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_manifests_with_absurd_entries(path, attempt):
    rng = np.random.default_rng(0)

    def change(text):
        manifest = json.loads(text)
        node = manifest[rng.choice(["members", "columns"])]
        while isinstance(node[at := rng.integers(len(node))], list) and node[at] and rng.random() < 0.9:
            node = node[at]
        node[at] = ABSURD[rng.integers(len(ABSURD))]
        return json.dumps(manifest)

    expected = lookback.load(path)
    for trial in range(100):
        found = attempt(rewritten(path, "manifest.json", change), mmap=trial % 2)
        assert found is None or is_same(found, expected)


@pytest.mark.parametrize("path", [f for f in FILES if f.stem in ("buffer", "single")], ids=lambda path: path.stem)
def test_absurd_lengths_and_shapes_are_never_allocated(path, attempt):
    count = len(np.load(path)["ints"])
    loads = [
        attempt(
            rewritten(
                path, "ints.npy", lambda d, at=at: d[: len(d) - at] + np.int64(10**9).tobytes() + d[len(d) - at + 8 :]
            )
        )
        for at in range(8, 8 * count + 1, 8)
    ]
    assert sum(found is None for found in loads) > count // 2


@pytest.mark.parametrize("columns", ["[" * 100_000, json.dumps([[["row", 1]]] * 100_000)], ids=["json", "columns"])
def test_absurd_depths(tmp_path, columns):
    lookback.save(tmp_path / "a", bytes(200_000))
    (tmp_path / "b").write_bytes(
        rewritten(
            tmp_path / "a", "manifest.json", lambda t: t.decode().split('"columns"')[0] + f'"columns":{columns}}}'
        )
    )
    with pytest.raises(CorruptFileError, match=r"too deeply|damaged"):
        lookback.load(tmp_path / "b")


def test_mmap_skips_the_checksums_that_verify_checks(tmp_path):
    path = tmp_path / "a"
    lookback.save(path, np.full(100_000, 7, np.uint8))
    data = bytearray(path.read_bytes())
    data[50_000] = 8
    path.write_bytes(data)
    assert lookback.load(path, mmap=True).max() == 8
    for read in (lookback.load, lookback.verify):
        with pytest.raises(CorruptFileError, match="CRC"):
            read(path)


def test_each_kind_of_wrong_file_is_called_what_it_is(tmp_path):
    np.savez(tmp_path / "other.npz", a=1)
    (tmp_path / "pickle").write_bytes(pickle.dumps([1]))
    (tmp_path / "text").write_text("steps,return")
    (tmp_path / "newer").write_bytes(
        rewritten(FILES[0], "manifest.json", lambda t: t.replace(b'"version":1', b'"version":4'))
    )
    cases = {
        "missing": (FileNotFoundError, "does not exist"),
        "": (IsADirectoryError, "is a folder"),
        "pickle": (CorruptFileError, "is a pickle"),
        "other.npz": (CorruptFileError, "someone else's .npz"),
        "text": (CorruptFileError, "not a lookback file"),
        "newer": (CorruptFileError, "version 4.*upgrade"),
    }
    for name, (error, message) in cases.items():
        with pytest.raises(error, match=message):
            lookback.load(tmp_path / name)
