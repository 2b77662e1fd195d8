"""Runs of every kind of env. As a script, it resumes those that are saved in a folder, and saves what they gave."""

import importlib
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

import lookback
from tests.envs import MODES, advance, vector
from tests.plain import plain


def zoo(module, function, **options):
    return lambda: getattr(importlib.import_module(module), function)(**options)


def normalised():
    return wrappers.RecordEpisodeStatistics(wrappers.NormalizeObservation(gym.make("CartPole-v1")))


CARTPOLES = [partial(gym.make, "CartPole-v1", max_episode_steps=14)] * 3
ENVS = {  # What each needs, how to make it, and further settings.
    "classic": ("gymnasium", normalised, {}),
    "lake": ("gymnasium", partial(gym.make, "FrozenLake-v1"), {"info_fields": ["prob"]}),
    "native-vector": ("gymnasium", partial(gym.make_vec, "CartPole-v1", 3), {}),
    **{f"vector-{mode.value}": ("gymnasium", partial(vector, CARTPOLES, mode), {}) for mode in MODES},
    "async": ("gymnasium", partial(vector, CARTPOLES[:2], kind="async"), {}),
    "mujoco": ("mujoco", partial(gym.make, "Hopper-v5"), {}),
    "box2d": ("Box2D", partial(gym.make, "LunarLander-v3", max_episode_steps=20), {}),
    "ale": ("ale_py", partial(gym.make, "ale_py:ALE/Pong-v5", obs_type="ram", max_episode_steps=20), {}),
    "turns": ("mpe2", zoo("mpe2.simple_spread_v4", "env", max_cycles=4), {}),
    "parallel": ("pettingzoo", zoo("tests.zoo_envs", "Restless"), {"info_fields": ["cost"]}),
    "joint": ("mpe2", zoo("mpe2.simple_spread_v4", "parallel_env", max_cycles=9), {"joint": True, "state": True}),
}


def recorder(name, replay, **settings):
    return lookback.record(
        ENVS[name][1](), into=replay, lookback=2, **{"keep_history": True} | ENVS[name][2] | settings
    )


def begun(name, into, **settings):
    replay = lookback.ReplayBuffer(40, alpha=0.5, seed=0) if into else None
    env = recorder(name, replay, **settings)
    env.reset(seed=0)
    for space in map(env.action_space, env.possible_agents) if hasattr(env, "agents") else [env.action_space]:
        space.seed(0)
    return env, replay, np.random.default_rng(0)


def step(env, rng):
    if hasattr(env, "agent_iter"):
        is_done = any(env.last()[2:4])
        env.step(None if is_done else env.action_space(env.agent_selection).sample(), v=rng.random())
    elif hasattr(env, "agents"):
        env.step({a: env.action_space(a).sample() for a in env.agents}, v={a: rng.random() for a in env.agents})
    elif hasattr(env, "num_envs"):
        advance(env, env.action_space.sample(), v=rng.random(env.num_envs))
    elif any(env.step(env.action_space.sample(), v=rng.random())[2:4]):
        env.reset()
    if not getattr(env, "agents", True):
        env.reset()


def play(env, replay, rng, steps):
    """All that a user sees of them."""
    seen = []
    for count in range(1, steps + 1):
        seen.append([env.t, env.window(3), env.window(2, "action")])
        step(env, rng)
        if count % 9 == 0 and replay is None:
            episodes = env.drain(packed=True, running=count % 2 == 1)
            infos = [[sorted(map(str, info)) for info in episode.get_infos()] for episode in episodes]
            seen.append([lookback.transitions(episodes, stack=3), episodes["t"], infos, env.stats()])
        elif count % 9 == 0:
            seen.append([replay.sample(9, n_step=3, stack=2), replay["episode"], replay["t"], env.stats()])
    return plain(seen)


if __name__ == "__main__":
    for path in Path(sys.argv[1]).glob("*.saved"):
        run = lookback.load(path)
        env = recorder(run["name"], run["replay"])
        env.set_recording(run["env"])
        lookback.save(path.with_suffix(".seen"), play(env, run["replay"], run["rng"], 27))
        env.close()
