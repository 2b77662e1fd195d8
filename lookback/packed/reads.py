"""Episodes as batches: a row per step, or rows of consecutive steps."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from lookback.batches.read import Read
from lookback.batches.sequences import Sequences
from lookback.batches.source import Batch
from lookback.batches.transitions import Transitions
from lookback.episodes.selection import agent_episodes
from lookback.episodes.single import SingleAgentEpisode
from lookback.errors import EpisodeError
from lookback.items.values import Array
from lookback.packed.packing import packed
from lookback.packed.steps import PackedSteps, ranges


def transitions(episodes: Any, *, stack: int = 1, pad: str = "zeros", agent_ids: Any = None) -> Batch:
    """One row per step: `obs`, `action`, `reward`, `next_obs`, `terminated`, `truncated` and each extra field.

    Args:
        stack: If above 1, each observation is the `window(stack)` that the actor saw.
        pad: What comes before an episode's first observation: "zeros", or "repeat" for that one.
        agent_ids: Which agents of multi-agent episodes to take. Their batches also have `agent_index`.

    >>> episode = SingleAgentEpisode(observations=[1, 2, 3], actions=[0, 1], rewards=[0, 1], len_lookback_buffer=0)
    >>> transitions(episode, stack=2)["next_obs"].tolist()
    [[1, 2], [2, 3]]
    """
    read = Transitions(1, 1.0, (), stack, pad)
    found, agents = agent_episodes(episodes, agent_ids)
    steps = packed_for(read, found, None, read.stack - 1)
    batch = _batch(read, steps, steps.own_rows(), found, agents)
    del batch["discount"]
    return batch


def sequences(
    episodes: Any, length: int, *, burn_in: int = 0, stack: int = 1, pad: str = "zeros", agent_ids: Any = None
) -> Batch:
    """Rows of `burn_in + length` consecutive steps of one episode, for recurrent models.

    There is no `next_obs`: `obs` is one step longer than the other keys. `valid` is true on real steps and false on
    padding, which is zero. `mask` is true on the steps to train on, so on each step in just one row. The other
    arguments are those of `transitions`.

    >>> steps = {"observations": [1, 2, 3, 4], "actions": [5, 6, 7], "rewards": [0, 0, 0]}
    >>> episode = SingleAgentEpisode(**steps, len_lookback_buffer=0)
    >>> batch = sequences(episode, 2, burn_in=1)
    >>> batch["action"].tolist(), batch["mask"].astype(int).tolist()
    ([[0, 5, 6], [6, 7, 0]], [[0, 1, 1], [0, 1, 0]])
    """
    read = Sequences(length, burn_in, False, stack, pad)
    found, agents = agent_episodes(episodes, agent_ids)
    steps = packed_for(read, found, None, read.burn_in + read.stack - 1)
    read.check(steps, 1)  # Before a length that no array can hold is worked with.
    counts = -(-steps.chunks.lengths // read.length)
    return _batch(read, steps, ranges(steps.starts, counts, read.length), found, agents)


def packed_for(read: Read, found: list[SingleAgentEpisode], keys: Iterable[Any] | None, lookback: int) -> PackedSteps:
    """Those of these episodes that have steps, if each has the lookback that a stack needs."""
    episodes = [episode for episode in found if len(episode)]
    steps = packed(episodes, keys, lookback, like=found[0] if found else None)
    if read.stack > 1:
        Read.check(read, steps, int(steps.chunks.lengths.sum()))
        allowed = Read.allowed(read, steps, steps.starts)
        if allowed is not None and not allowed.all():
            short = episodes[int(allowed.argmin())]
            raise EpisodeError(
                f"stack={read.stack} needs a lookback of {read.stack - 1}, found {short.actions.lookback} in the chunk "
                f"of episode {short.id_} from step {short.t_started}; record or cut with lookback={read.stack - 1}"
            )
    return steps


def _batch(
    read: Read, steps: PackedSteps, rows: Array, found: list[SingleAgentEpisode], agents: list[int] | None
) -> Batch:
    read.check(steps, len(rows))
    batch = read.batch(steps, rows)
    if agents is not None:
        by_chunk = [agent for agent, episode in zip(agents, found, strict=True) if len(episode)]
        batch["agent_index"] = np.array(by_chunk, np.int64)[steps.chunk_of(rows)]
    return batch
