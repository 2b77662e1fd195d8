"""What users stored with release 0.1.0 opens, whole, and goes on as it would have."""

import pickle
from pathlib import Path

import gymnasium
import pytest
from gymnasium.envs.registration import EnvSpec

import lookback
from tests.files import release_0_1_values as release
from tests.plain import plain, steps_of

pytestmark = pytest.mark.filterwarnings("ignore:numpy.core:DeprecationWarning")  # The pickles are NumPy 1.24's.
FOLDER = Path(__file__).parent / "release_0_1"


def from_states():
    states = pickle.loads((FOLDER / "states.pickle").read_bytes())
    return {name: type(value).from_state(states[name]) for name, value in release.values().items()}


WAYS = {
    "file": lambda: lookback.load(FOLDER / "values.npz"),
    "pickle": lambda: pickle.loads((FOLDER / "values.pickle").read_bytes()),
    "state": from_states,
}


@pytest.fixture(params=WAYS)
def stored(request):
    return WAYS[request.param]()


def test_each_value_loads_as_an_equal(stored):
    assert stored == release.values()
    assert plain(list(stored["listed_buffer"])) == [[2, 3], {"a": "text"}]
    assert steps_of(stored["single"])["reward"] == [1, 1.5]


@pytest.mark.parametrize("name", ["filling_replay", "full_replay"])
def test_a_replay_buffer_draws_the_batches_that_it_would_have(stored, name):
    assert plain(release.draws(stored[name])) == plain(lookback.load(FOLDER / "draws.npz")[name])


def test_running_episodes_go_on(stored):
    stored["multi"].add_env_step({"b": 3}, {"a": 9}, {"b": 0.5})
    assert stored["multi"].agent_episodes["b"].get_rewards() == [2.5]
    chunk = stored["single"].cut()
    chunk.add_env_step(release.observation(5), 0, 8.0, extra_model_outputs={"v": 0.0})
    stored["full_replay"].add(chunk)
    assert plain(stored["full_replay"].get([13], n_step=2, gamma=1)["reward"]) == [9.5]


def test_a_recorders_spec_makes_a_recorder():
    env = gymnasium.make(EnvSpec.from_json((FOLDER / "spec.json").read_text()))
    env.reset(seed=0)
    assert (type(env), env.window(4).shape) == (lookback.EnvRecorder, (4, 4))
