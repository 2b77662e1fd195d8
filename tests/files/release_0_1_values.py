"""What the files in release_0_1/ hold. Release 0.1.0 (commit bcec525) wrote them, on NumPy 1.24 and Gymnasium 1.1.

Each value was stored in every way that a user could: saved, pickled, and as a pickled state. `draws.npz` holds the
batches that 0.1.0 drew next from each replay buffer. Never write these files again.
"""

import numpy as np
from gymnasium import spaces

from lookback import InfiniteLookbackBuffer, MultiAgentEpisode, ReplayBuffer, SingleAgentEpisode

SPACE = spaces.Dict([("x", spaces.Box(0, 99, (2,), np.float32)), ("n", spaces.Discrete(99))])


def observation(number):
    return {"x": np.full(2, number, np.float32), "n": number}


def single():
    episode = SingleAgentEpisode("single", observation_space=SPACE, action_space=spaces.Discrete(3))
    episode.add_env_reset(observation(0), {"first": True})
    for t in range(4):
        episode.add_env_step(observation(t + 1), t % 3, t / 2, {"t": t}, extra_model_outputs={"v": np.float32(t)})
    return episode.slice(slice(2, None), len_lookback_buffer=1)


def multi():
    episode = MultiAgentEpisode("multi", agent_module_ids={"a": "p"})
    episode.add_env_reset(observations={"a": 0})
    episode.add_env_step({"b": 1}, {"a": 7}, {"a": 1.0})
    episode.add_env_step({"a": 2}, {"b": 8}, {"b": 2.0})
    return episode


def replay(capacity, alpha):
    """Two envs step by step, with an end in each, and then a chunk."""
    buffer = ReplayBuffer(capacity, SPACE, num_envs=2, alpha=alpha, seed=0)
    for t in range(6):
        before, after = ({"x": np.float32([[n, n], [n + 50] * 2]), "n": np.array([n, n + 50])} for n in (t, t + 1))
        buffer.add_step(before, [t % 3, 1], [1.0, t], after, [t == 3, False], [False, t == 1], v=np.float32([t, -t]))
    buffer.add(single())
    buffer.update_priorities([9, 12], [4, 9])
    return buffer


def values():
    return {
        "listed_buffer": InfiniteLookbackBuffer([1, [2, 3], {"a": "text"}], lookback=1),
        "finalized_buffer": InfiniteLookbackBuffer(np.arange(6, dtype=np.uint8).reshape(3, 2), lookback=2),
        "single": single(),
        "finalized_single": single().finalize(),
        "multi": multi(),
        "empty_replay": ReplayBuffer(4, seed=0),
        "filling_replay": replay(40, alpha=0),
        "full_replay": replay(9, alpha=0.5),
    }


def draws(buffer):
    return [buffer.sample(6), buffer.sample(6, n_step=3, stack=2), buffer.sample_sequences(4, 3, burn_in=1)]
