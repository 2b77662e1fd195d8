"""The writer of `add_step` as plain data, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from lookback.arguments import integer, integer_array, shown
from lookback.batches.source import START
from lookback.items.layout import Layout
from lookback.items.spaces import Space
from lookback.replay.mistakes import Suspicions
from lookback.replay.ring import Ring
from lookback.replay.writers import StepWriter
from lookback.storage.arrays import ArrayStore


def state_of_writer(writer: StepWriter) -> dict[str, Any]:
    expected = writer.expected
    next_obs = None if expected is None else expected.layout.build(expected.leaves())
    suspicions = writer.suspicions and {"resets": writer.suspicions.resets, "restarts": writer.suspicions.restarts}
    state = {"last": writer.last, "t": writer.t, "episodes": writer.episodes, "next_obs": next_obs}
    return state | {"suspicions": suspicions}


def restored_writer(
    state: Mapping[str, Any], num_envs: Any, count: int, obs: Layout | None, spaces: Mapping[str, Space | None]
) -> StepWriter:
    """For a ring that has had `count` steps, with observations in this layout."""
    num_envs = None if num_envs is None else integer(num_envs, "num_envs", 1)
    envs = num_envs or 1
    last, t = (np.array(integer_array(state[name], name)) for name in ("last", "t"))
    episodes = np.array(integer_array(state.get("episodes", last), "episodes"))
    if not len(last) == len(t) == len(episodes) == envs or ((last < START) | (last >= count)).any():
        raise ValueError(f"expected the newest step of each of {envs} envs, found {shown(last)}")
    writer = StepWriter(num_envs, spaces)
    writer.last = last
    writer.t = t
    writer.episodes = episodes
    if "suspicions" in state:
        writer.suspicions = state["suspicions"] and _restored_suspicions(state["suspicions"], envs)
    elif count:  # An earlier release did not look at the first ends.
        writer.suspicions = Suspicions(None)
    if state["next_obs"] is not None:
        if obs is None:
            raise KeyError("obs")
        leaves = obs.split_batch(state["next_obs"], "next_obs")
        if any(len(leaf) != envs for leaf in leaves):
            raise ValueError(f"next_obs: expected {envs} rows, one per env, found {len(leaves[0])}")
        writer.expected = ArrayStore.zeros(obs, envs)
        writer.expected.put(slice(envs), leaves)
    return writer


def _restored_suspicions(state: Mapping[str, Any], envs: int) -> Suspicions:
    resets = None if state["resets"] is None else np.array(integer_array(state["resets"], "resets")).reshape(envs)
    return Suspicions(resets, integer(state["restarts"], "restarts"))


def number_episodes(writer: StepWriter, ring: Ring) -> None:
    """Release 0.1 did not number the running episodes, so they take the numbers of their newest steps."""
    is_stored = writer.last >= ring.oldest
    writer.episodes[is_stored] = ring.episodes[writer.last[is_stored] % ring.capacity]
