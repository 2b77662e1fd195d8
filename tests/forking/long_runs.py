"""Runs that are saved at random moments, and resumed in a new process.

`python -m tests.forking.long_runs FOLDER` does that for every MuJoCo env, twelve Atari games, and the small envs.
"""

import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

import lookback
from lookback.forking.outcomes import digest

MUJOCO = [name for name in gym.registry if "mujoco" in str(gym.spec(name).entry_point) and name.endswith("v5")]
SMALL = [
    "CartPole-v1",
    "Acrobot-v1",
    "Pendulum-v1",
    "MountainCar-v0",
    "MountainCarContinuous-v0",
    "FrozenLake-v1",
    "Blackjack-v1",
]
SMALL += [f"{name}-v{gym.envs.registration.find_highest_version(None, name)}" for name in ("Taxi", "CliffWalking")]
GAMES = [
    "Qbert",
    "Pong",
    "Breakout",
    "Seaquest",
    "MsPacman",
    "SpaceInvaders",
    "BeamRider",
    "Enduro",
    "Asterix",
    "Boxing",
    "Freeway",
    "Frostbite",
]
STEPS_AFTER = 120


def single(name, skip=None):
    """An Atari game has sticky actions. With a `skip` of 1, Gymnasium's wrapper skips frames, which needs OpenCV."""
    if skip is not None:
        env = gym.make(f"ale_py:ALE/{name}-v5", frameskip=skip, max_num_frames_per_episode=1500)
        env = wrappers.AtariPreprocessing(env, terminal_on_life_loss=True) if skip == 1 else env
    else:
        env = gym.make(name, max_episode_steps=90)
        env = wrappers.NormalizeObservation(env) if isinstance(env.observation_space, gym.spaces.Box) else env
    return wrappers.RecordEpisodeStatistics(wrappers.NormalizeReward(wrappers.FrameStackObservation(env, 3)))


def recorder(name, skip, is_vector):
    env = gym.vector.SyncVectorEnv([partial(single, name, skip)] * 2) if is_vector else single(name, skip)
    if is_vector and skip is None and isinstance(env.single_observation_space, gym.spaces.Box):
        env = wrappers.vector.NormalizeReward(wrappers.vector.NormalizeObservation(env))
    env = wrappers.vector.RecordEpisodeStatistics(env, stats_key="all") if is_vector else env
    return lookback.record(env, keep_history=True)


def play(env, steps):
    """A digest of all that each step gives, but for the seconds that an episode took."""
    seen = []
    for _ in range(steps):
        *result, info = env.step(env.action_space.sample())
        for stats in "episode", "all":
            info.get(stats, {}).pop("t", None)
        seen.append(digest([result, info]))
        if not hasattr(env, "num_envs") and any(result[2:]):
            env.reset()
    env.drain()
    return seen


def save_runs(folder, cases, moments, most_steps):
    rng = np.random.default_rng(0)
    for number, case in enumerate(cases):
        env = recorder(*case)
        env.reset(seed=number), env.action_space.seed(number)
        for moment in range(moments):
            play(env, rng.integers(most_steps))
            run = {"case": case, "env": env.get_recording(), "seen": play(env, STEPS_AFTER)}
            if run["env"]["history"]["end"] is None:
                raise RuntimeError(f"{case} has no snapshot")
            lookback.save(Path(folder, f"{number}-{moment}.run"), run)


def resume_runs(folder):
    """Prints a line for each run."""
    for path in sorted(Path(folder).glob("*.run")):
        run = lookback.load(path)
        env = recorder(*run["case"])
        env.set_recording(run["env"])
        print("same" if play(env, STEPS_AFTER) == run["seen"] else "OTHER", run["case"], path.stat().st_size)


def resumed_elsewhere(folder):
    command = [sys.executable, "-m", "tests.forking.long_runs", folder, "resume"]
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[2:]:
        resume_runs(sys.argv[1])
    else:
        envs = [(name, None) for name in MUJOCO + SMALL] + [(name, skip) for name in GAMES for skip in (1, 4)]
        save_runs(sys.argv[1], [(*own, is_vector) for own in envs for is_vector in (False, True)], 2, 300)
        print(*resumed_elsewhere(sys.argv[1]), sep="\n")
