"""What a wrapper keeps of MuJoCo's memory follows the fork, or the fork is refused."""

import gymnasium
import numpy as np
import pytest

import lookback
from lookback.errors import ForkError
from tests.forking.test_fork import assert_forks_exactly, make, run

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class Keeping(gymnasium.RewardWrapper):
    """Pays what it reads through a view that it took once."""

    def __init__(self, env, take, read=np.sum):
        super().__init__(env)
        self.kept, self.read = take(env.unwrapped), read

    def reward(self, reward):
        return float(self.read(self.kept))


VIEWS = {
    "array": (lambda env: env.data.qpos, np.sum),
    "slice": (lambda env: env.data.qvel[1::2], np.sum),
    "named": (lambda env: env.data.body("torso").xpos, np.sum),
    "in a dict": (lambda env: {"q": [env.data.qpos[::-1]]}, lambda kept: kept["q"][0][0]),
    "contacts": (lambda env: env.data.contact, lambda contacts: contacts.dist.sum()),
    "data": (lambda env: env.data, lambda data: data.qpos[1]),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_kept_view_of_the_state_moves_with_the_fork(name):
    env, untouched = (Keeping(make("Hopper-v5"), *VIEWS[name]) for _ in range(2))
    assert_forks_exactly(env, untouched)


@pytest.mark.parametrize("take", [lambda env: env.model.opt, lambda env: env.model.opt.gravity], ids=["opt", "array"])
def test_a_kept_part_of_the_model_changes_the_forks_model_alone(take):
    env = Keeping(make("Hopper-v5"), take)
    env.reset(seed=0)
    twin = lookback.fork(env)
    getattr(twin.kept, "gravity", twin.kept)[2] = -1
    assert [one.unwrapped.model.opt.gravity[2] for one in (twin, env)] == [-1, -9.81]


def test_options_that_stand_alone_are_copied():
    env = Keeping(make("Hopper-v5"), lambda env: pytest.importorskip("mujoco").MjOption())
    lookback.fork(env).kept.timestep = 1
    assert env.kept.timestep == 0.002


@pytest.mark.parametrize("kind", ["moving", "tensor", "named"])
def test_a_view_that_cannot_be_followed_is_refused(kind):
    env = make("Hopper-v5")
    env.reset(seed=0), run(env, 12)
    take = {
        "moving": lambda env: env.data.efc_force,
        "tensor": lambda env: pytest.importorskip("torch").from_numpy(env.data.qpos),
        "named": lambda env: env.data.body("torso"),
    }[kind]
    with pytest.raises(ForkError, match="view of MuJoCo's memory"):
        lookback.fork(Keeping(env, take))


@pytest.mark.parametrize("take", [lambda env: env.model.body("torso"), lambda env: [env.model.body("torso")]])
def test_the_refusal_of_a_view_names_its_attribute(take):
    with pytest.raises(ForkError, match=r"cannot follow, in Keeping\.kept;"):
        lookback.fork(Keeping(make("Hopper-v5"), take))
