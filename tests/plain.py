"""Results as builtins, so that tests compare them without the code under test."""

import numpy as np
from gymnasium.spaces import GraphInstance


def plain(value):
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: plain(entry) for key, entry in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    return value


def rows(batch):
    """A list of items, or a structure of arrays with time first, as a list of plain items."""
    if isinstance(batch, dict):
        return [dict(zip(batch, row, strict=True)) for row in zip(*map(rows, batch.values()), strict=True)]
    if isinstance(batch, tuple):
        return list(zip(*map(rows, batch), strict=True))
    return plain(batch)


def scramble(value):
    """Change in place all that can be changed in a value."""
    if isinstance(value, np.ndarray) and value.dtype != object:
        if value.flags.writeable and value.dtype.kind in "biuf":
            value[...] = value == 0
    elif isinstance(value, (dict, list, tuple, np.ndarray, GraphInstance)):
        for entry in value.values() if isinstance(value, dict) else value.flat if hasattr(value, "flat") else value:
            scramble(entry)
        if isinstance(value, (dict, list)):
            value.clear()


def steps_of(episode):
    """What a single-agent episode holds, outside its lookback."""
    return {
        "obs": rows(episode.get_observations()),
        "action": rows(episode.get_actions()),
        "reward": rows(episode.get_rewards()),
        "info": plain(episode.get_infos()),
        "flags": (episode.is_terminated, episode.is_truncated),
        **{key: rows(episode.get_extra_model_outputs(key)) for key in episode.extra_model_outputs},
    }


def joined(chunks):
    """Whole episodes from drained chunks, in the order of their first chunks."""
    whole = {}
    for chunk in chunks:
        if chunk.id_ in whole:
            whole[chunk.id_].concat_episode(chunk)
        else:
            whole[chunk.id_] = chunk.fork()
    return list(whole.values())
