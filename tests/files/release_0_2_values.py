"""What the files in release_0_2/ hold. Release 0.2.0 (commit acd384b) wrote them, on NumPy 1.24 and Gymnasium 1.1.

It ran `write`, at the end of this file. Never write these files again, and keep what these functions make as it is.
"""

import importlib
import pickle
import shutil
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import lookback
from lookback import Episodes, MultiAgentEpisode, ReplayBuffer, SingleAgentEpisode
from tests.files import release_0_1_values as earlier
from tests.plain import plain

DATASET_FOLDER = "/demos"  # Where the dataset lay when it was pickled.
FRAMES = spaces.Dict([("frame", spaces.Box(0, 255, (32, 32), np.uint8)), ("word", spaces.Text(9))])


def filmed(number, steps):
    """An episode with a leaf that is large enough to compress, text, infos, an extra and custom data."""
    episode = SingleAgentEpisode(f"filmed-{number}", observation_space=FRAMES, action_space=spaces.Discrete(9))
    seen = [{"frame": np.full((32, 32), 10 * number + t, np.uint8), "word": f"w{t}"} for t in range(steps + 1)]
    episode.add_env_reset(seen[0], {"seed": number})
    for t in range(steps):
        ended = t == steps - 1 and number < 2
        episode.add_env_step(seen[t + 1], t, t / 4, {"t": t}, terminated=ended, extra_model_outputs={"logp": -t / 2})
    episode.custom_data.update(task="pick", env_index=number)
    return episode.finalize()


def takes():
    """Two whole episodes, and two chunks of a third that follow each other."""
    return [filmed(0, 2), filmed(1, 3), filmed(2, 5)[:2], filmed(2, 5).slice(slice(2, 5), len_lookback_buffer=1)]


def packed():
    return Episodes([takes()[0], takes()[1], takes()[3]])


def with_departed_agent():
    episode = MultiAgentEpisode("departed")
    episode.add_env_reset(observations={"a": 0, "b": 10}, infos={"__common__": {"round": 0}})
    episode.add_env_step({"a": 1, "b": 11}, {"a": 1, "b": 2}, {"a": 1.0, "b": 2.0}, terminateds={"a": True})
    episode.add_env_step({"b": 12}, {"b": 3}, {"b": 4.0}, {"__common__": {"round": 2}})
    return episode.cut()


def compressed_replay():
    replay = ReplayBuffer(8, FRAMES, alpha=0.5, seed=0, compress=True)
    replay.add(takes())
    replay.update_priorities([5, 7], [3, 9])
    return replay


def values_of_format_1():
    return earlier.values()


def values_of_format_2():
    return {"packed": packed(), "departed": with_departed_agent(), "compressed_replay": compressed_replay()}


def values():
    return values_of_format_1() | values_of_format_2()


def draws(source):
    rng = None if isinstance(source, ReplayBuffer) else 0
    return [source.sample(6, n_step=2, rng=rng), source.sample_sequences(3, 3, across=True, rng=rng)]


class Walk(gymnasium.Env):
    """It observes the sum of its actions and of random strides. Its episodes take 3, 4, 5, 3, ... steps."""

    def __init__(self):
        self.observation_space = spaces.Box(-99, 99, (1,), np.float32)
        self.action_space = spaces.Discrete(9)
        self.metadata = {"render_modes": []}
        self.episodes = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.left = 0, 3 + self.episodes % 3
        self.episodes += 1
        return np.float32([0]), {"episode": self.episodes}

    def step(self, action):
        self.position += int(action) + int(self.np_random.integers(2))
        self.left -= 1
        return np.float32([self.position]), float(action), not self.left, False, {"cost": self.left / 2}


def zoo(name):
    return getattr(importlib.import_module("tests.zoo_envs"), name)()


RECORDERS = {  # What each needs, its env, and its settings.
    "single": ("gymnasium", Walk, {"info_fields": ["cost"]}),
    **{
        f"vector-{mode.value}": ("gymnasium", partial(SyncVectorEnv, [Walk] * 2, autoreset_mode=mode), {})
        for mode in AutoresetMode
    },
    "turns": ("pettingzoo", partial(zoo, "AddingInTurns"), {}),
    "parallel": ("pettingzoo", partial(zoo, "Adding"), {}),
    "joint": ("pettingzoo", partial(zoo, "Adding"), {"joint": True}),
}
WAYS = ("drained", "drained-history", "replay", "replay-history", "dataset")


def recorder(kind, way, into):
    _, make, settings = RECORDERS[kind]
    return lookback.record(make(), into=into, lookback=2, keep_history=way.endswith("history"), **settings)


def play(env, steps):
    for count in range(steps):
        action = count % 5
        if hasattr(env, "agent_iter"):
            env.step(None if any(env.last()[2:4]) else action, v=count / 2)
        elif hasattr(env, "agents"):
            env.step(dict.fromkeys(env.agents, action), v=dict.fromkeys(env.agents, count / 2))
        elif hasattr(env, "num_envs"):
            ended = env.step(np.array([action, 1]), v=np.full(2, count / 2))[2]
            if ended.any() and env.unwrapped.autoreset_mode is AutoresetMode.DISABLED:
                env.reset(options={"reset_mask": ended})
        elif env.step(action, v=count / 2)[2]:
            env.reset()
        if not getattr(env, "agents", True):
            env.reset()


def resumed(kind, way, saved, folder):
    """All that a user sees when a saved run goes on for a while."""
    into = lookback.Dataset(folder, "a") if way == "dataset" else saved["replay"]
    env = recorder(kind, way, into)
    env.set_recording(saved["recording"])
    seen = [env.t, env.window(3)]
    if not way.endswith("history"):
        env.reset(seed=1)
    play(env, 6)
    seen += [env.t, env.window(2, "action"), env.stats()]
    if way.startswith("replay"):
        return plain([*seen, into.get(into.ids(), n_step=3), into["t"]])
    if way == "dataset":
        env.close()
    episodes = into if way == "dataset" else env.drain(packed=True)
    infos = [episode.get_infos() for episode in episodes]
    return plain([*seen, lookback.transitions(episodes), episodes["t"], infos])


def write(folder):
    folder = Path(folder)
    folder.mkdir()
    lookback.save(folder / "format_1.npz", values_of_format_1())
    lookback.save(folder / "format_2.npz", values_of_format_2() | {"rng": np.random.default_rng(5)}, compress=True)
    (folder / "values.pickle").write_bytes(pickle.dumps(values()))
    (folder / "states.pickle").write_bytes(pickle.dumps({name: v.get_state() for name, v in values().items()}))

    dataset = lookback.Dataset(DATASET_FOLDER, "a", compress=True)
    dataset.add(takes()[:3])
    early = pickle.dumps(dataset)
    dataset.add(takes()[3])
    handles = {"early": early, "whole": pickle.dumps(dataset), "selection": pickle.dumps(dataset[[3, 0]])}
    lookback.save(folder / "dataset_pickles.npz", handles)
    sources = {"dataset": dataset, "packed": packed(), "compressed_replay": compressed_replay()}
    lookback.save(folder / "draws.npz", {name: draws(source) for name, source in sources.items()}, compress=True)
    shutil.move(DATASET_FOLDER, folder / "dataset")

    runs = {}
    for kind in RECORDERS:
        for way in WAYS:
            replay = ReplayBuffer(64, seed=0) if way.startswith("replay") else None
            env = recorder(kind, way, lookback.Dataset(folder / "scratch", "a") if way == "dataset" else replay)
            env.reset(seed=0)
            play(env, 10)
            if way.startswith("drained"):
                env.drain()
            play(env, 4)
            lookback.save(folder / "run.npz", {"recording": env.get_recording(), "replay": replay})
            shutil.rmtree(folder / "scratch", ignore_errors=True)
            seen = resumed(kind, way, lookback.load(folder / "run.npz"), folder / "scratch")
            shutil.rmtree(folder / "scratch", ignore_errors=True)
            runs[f"{kind} {way}"] = lookback.load(folder / "run.npz") | {"seen": seen}
    (folder / "run.npz").unlink()
    lookback.save(folder / "recordings.npz", runs, compress=True)
