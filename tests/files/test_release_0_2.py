"""What users stored with release 0.2.0 opens, whole, and goes on as it would have."""

import io
import json
import pickle
import shutil
import zipfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import lookback
from tests.files import release_0_2_values as release
from tests.plain import plain, steps_of

pytestmark = pytest.mark.filterwarnings("ignore:numpy.core:DeprecationWarning")  # The pickles are NumPy 1.24's.

FOLDER = Path(__file__).parent / "release_0_2"


def from_files():
    values = lookback.load(FOLDER / "format_1.npz") | lookback.load(FOLDER / "format_2.npz")
    del values["rng"]
    return values


def from_states():
    states = pickle.loads((FOLDER / "states.pickle").read_bytes())
    return {name: type(value).from_state(states[name]) for name, value in release.values().items()}


WAYS = {
    "file": from_files,
    "pickle": lambda: pickle.loads((FOLDER / "values.pickle").read_bytes()),
    "state": from_states,
}


@pytest.fixture(params=WAYS)
def stored(request):
    return WAYS[request.param]()


@pytest.fixture
def dataset_folder(tmp_path):
    return shutil.copytree(FOLDER / "dataset", tmp_path / "demos")


@pytest.mark.parametrize("version", [1, 2])
def test_the_checkpoints_are_of_both_formats_and_whole(version):
    with zipfile.ZipFile(FOLDER / f"format_{version}.npz") as archive:
        assert json.loads(archive.read("manifest.json"))["version"] == version
    lookback.verify(FOLDER / f"format_{version}.npz")


def test_each_value_loads_as_an_equal(stored):
    assert stored == release.values()
    assert stored["packed"]["reward"].tolist() == [0, 0.25, 0, 0.25, 0.5, 0.5, 0.75, 1]
    assert stored["packed"][1].custom_data == {"task": "pick", "env_index": 1}
    assert stored["departed"].get_infos(-1)["__common__"] == {"round": 2}


def test_a_generator_goes_on():
    assert lookback.load(FOLDER / "format_2.npz")["rng"].random() == np.random.default_rng(5).random()


@pytest.mark.parametrize("name", ["packed", "compressed_replay"])
def test_the_draws_are_those_that_it_would_have_made(stored, name):
    assert plain(release.draws(stored[name])) == plain(lookback.load(FOLDER / "draws.npz")[name])


def test_the_dataset_opens_as_an_equal(dataset_folder):
    lookback.verify(dataset_folder)
    dataset = lookback.Dataset(dataset_folder)
    assert list(dataset) == release.takes()
    assert steps_of(dataset[3])["logp"] == [-1, -1.5, -2]
    assert plain(release.draws(dataset)) == plain(lookback.load(FOLDER / "draws.npz")["dataset"])


def test_the_dataset_grows(dataset_folder):
    lookback.Dataset(dataset_folder, "a").add(release.filmed(7, 2))
    lookback.verify(dataset_folder)
    assert list(lookback.Dataset(dataset_folder)) == [*release.takes(), release.filmed(7, 2)]


@pytest.mark.parametrize(("name", "numbers"), [("early", [0, 1, 2]), ("whole", [0, 1, 2, 3]), ("selection", [3, 0])])
def test_a_pickle_of_the_dataset_opens_the_same_episodes(dataset_folder, name, numbers):
    class Moved(pickle.Unpickler):
        """It hands the function that the pickle names the folder's place of today."""

        def find_class(self, module, name):
            found = super().find_class(module, name)
            if name != "reopened":
                return found
            return lambda cls, folder, *others: found(cls, str(dataset_folder), *others)

    dataset = Moved(io.BytesIO(lookback.load(FOLDER / "dataset_pickles.npz")[name])).load()
    assert list(dataset) == [release.takes()[number] for number in numbers]


@cache
def saved_runs():
    return lookback.load(FOLDER / "recordings.npz")


@pytest.mark.parametrize("way", release.WAYS)
@pytest.mark.parametrize("kind", release.RECORDERS)
def test_a_recording_goes_on_as_it_would_have(kind, way, tmp_path):
    pytest.importorskip(release.RECORDERS[kind][0])
    saved = saved_runs()[f"{kind} {way}"]
    assert release.resumed(kind, way, saved, tmp_path) == saved["seen"]
