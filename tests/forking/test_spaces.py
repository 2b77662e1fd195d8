"""A fork's spaces draw what the original's do, wherever the env keeps them."""

from functools import cache, lru_cache

import gymnasium
import pytest
from gymnasium.spaces import Dict, Discrete

import lookback
from lookback.errors import ForkError


def draws(space):
    return [space.sample() for _ in range(5)]


def zoo_env(action_space):
    pytest.importorskip("pettingzoo")
    from tests.zoo_envs import Adding

    return type("Cached", (Adding,), {"action_space": action_space})()


@pytest.mark.parametrize("seed", [0, None])
@pytest.mark.parametrize("wrap", [lambda env: env, lookback.record])
def test_a_space_under_lru_cache(seed, wrap):
    env = wrap(zoo_env(lru_cache(maxsize=None)(lambda self, agent: Dict(move=Discrete(999)))))
    if seed is not None:
        env.action_space("a").seed(seed)
    twin = lookback.fork(env)
    assert draws(twin.action_space("a")) == draws(env.action_space("a"))


@pytest.mark.parametrize("cached", [cache, lru_cache])
def test_a_cached_space_that_is_asked_for_by_keyword(cached):
    env = zoo_env(cached(lambda self, player: Discrete(999)))
    env.action_space(player="a").seed(1)
    env.action_space("a").seed(2)
    twin = lookback.fork(env)
    assert draws(twin.action_space(player="a")) == draws(Discrete(999, seed=1))
    assert draws(twin.action_space("a")) == draws(Discrete(999, seed=2))
    assert draws(env.action_space(player="a")) == draws(Discrete(999, seed=1))


def test_a_space_that_all_instances_share_is_refused_once_it_has_a_state():
    env = zoo_env(staticmethod(cache(lambda agent: Discrete(999))))
    lookback.fork(env)
    env.action_space("a").seed(0)
    with pytest.raises(ForkError, match="all its instances draw from one Discrete; give each its own spaces"):
        lookback.fork(env)


def test_a_space_that_is_an_attribute_of_the_class():
    class Plain(gymnasium.Env):
        observation_space, action_space = Discrete(2), Discrete(999, seed=0)

    env = Plain()
    twin = lookback.fork(env)
    assert draws(twin.action_space) == draws(env.action_space)
