"""Episodes as batches: a row per step, rows of consecutive steps, or a column per env."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from lookback.batches.keys import key_list, part_in
from lookback.batches.read import Read
from lookback.batches.sequences import Sequences
from lookback.batches.source import Batch, Offsets, Pad
from lookback.batches.transitions import Transitions
from lookback.episodes.selection import AnyEpisodes
from lookback.errors import EpisodeError
from lookback.items.columns import FACTS
from lookback.items.layout import layout_of_item
from lookback.items.steps import RESERVED
from lookback.items.trees import map_leaves
from lookback.items.values import Array
from lookback.packed.choice import Chosen, chosen_of
from lookback.packed.grid import Grid
from lookback.packed.steps import ranges
from lookback.storage.arrays import ArrayStore


def transitions(
    episodes: AnyEpisodes,
    *,
    stack: int = 1,
    pad: Pad = "zeros",
    agent_ids: Any = None,
    keys: Iterable[str] | None = None,
    offsets: Mapping[str, Offsets] | None = None,
) -> Batch:
    """One row per step: `obs`, `action`, `reward`, `next_obs`, `terminated`, `truncated` and each extra field.

    A step whose next observation is unknown is left out, unless it terminated or `keys` omits `next_obs`.

    Args:
        stack: If above 1, each observation is the `window(stack)` that the actor saw.
        pad: What comes before an episode's first observation: "zeros", or "repeat" for that one.
        agent_ids: Which agents of multi-agent episodes to take. Their batches also have `agent_index`.
        keys: The data to read, which may include `t`, `episode` and `step_id`. By default, all fields.
        offsets: As in `{"action": range(16)}`, keys to give at t + k for each k. `batch["valid"]` says which are real.

    >>> from lookback import SingleAgentEpisode
    >>> episode = SingleAgentEpisode(observations=[1, 2, 3], actions=[0, 1], rewards=[0, 1], len_lookback_buffer=0)
    >>> transitions(episode, stack=2)["next_obs"].tolist()
    [[1, 2], [2, 3]]
    """
    read = Transitions(stack=stack, pad=pad, keys=keys, offsets=offsets)
    chosen = chosen_for(read, episodes, agent_ids, read.reach)
    rows = chosen.rows()
    if (has_successor := read.has_successor(chosen.steps, rows)) is not None:
        rows = rows[has_successor]
    check_can_read(read, chosen, rows)
    return read.data(chosen.steps, rows) | _agent_index(chosen, rows)


def sequences(
    episodes: AnyEpisodes,
    length: int,
    *,
    burn_in: int = 0,
    stack: int = 1,
    pad: Pad = "zeros",
    agent_ids: Any = None,
    keys: Iterable[str] | None = None,
) -> Batch:
    """Rows of `burn_in + length` consecutive steps of one episode, for recurrent models.

    There is no `next_obs`: `obs` is one step longer than the other keys. `valid` is true on real steps and false on
    padding, which is zero. `mask` is true on the steps to train on, so on each step in just one row. The other
    arguments are those of `transitions`.

    >>> from lookback import SingleAgentEpisode
    >>> steps = {"observations": [1, 2, 3, 4], "actions": [5, 6, 7], "rewards": [0, 0, 0]}
    >>> episode = SingleAgentEpisode(**steps, len_lookback_buffer=0)
    >>> batch = sequences(episode, 2, burn_in=1)
    >>> batch["action"].tolist(), batch["mask"].astype(int).tolist()
    ([[0, 5, 6], [6, 7, 0]], [[0, 1, 1], [0, 1, 0]])
    """
    read = Sequences(length, burn_in, False, stack, pad, keys)
    chosen = chosen_for(read, episodes, agent_ids, read.burn_in + read.stack - 1)
    steps = chosen.steps
    read.check(steps, 1)  # Before a length that no array can hold is worked with.
    counts = -(-steps.chunks.lengths[chosen.chunks] // read.length)
    rows = ranges(steps.starts[chosen.chunks], counts, read.length)
    check_can_read(read, chosen, rows)
    return read.batch(steps, rows) | _agent_index(chosen, rows)


def unroll(episodes: AnyEpisodes, *, keys: Iterable[str] | None = None, stack: int = 1, pad: Pad = "zeros") -> Batch:
    """The keys of `transitions` with leading axes [T, N], for V-trace and for recurrent PPO.

    Column i has the steps of the episodes whose `env_index` is i, in their order and with no gaps; an episode with none
    counts as env 0. T is the most steps that any env has, and shorter columns end in zeros.

    `valid` is false there, and on a step whose `next_obs` is asked for and is unknown. `first` is true on an episode's
    first step: where a recurrent state starts afresh, and where nothing flows back to the row before.

    >>> from lookback import Collector
    >>> collector = Collector(2, autoreset_mode="NextStep")
    >>> collector.reset([0, 10])
    >>> for obs, ended in ([1, 11], [True, False]), ([0, 12], [False, False]), ([1, 13], [False, False]):
    ...     collector.step([0, 0], obs, [1.0, 1.0], ended, [False, False])
    >>> batch = unroll(collector.drain())
    >>> batch["obs"].T.tolist(), batch["first"].T.astype(int).tolist()
    ([[0, 0, 0], [10, 11, 12]], [[1, 1, 0], [1, 0, 0]])
    >>> batch["valid"][:, 0].tolist()
    [True, True, False]
    """
    read = Transitions(stack=stack, pad=pad, keys=None if keys is None else _less_own_keys(keys))
    chosen = chosen_for(read, episodes, None, read.reach)
    if chosen.agents is not None:
        raise TypeError("unroll: expected single-agent episodes, found multi-agent ones; record with joint=True")
    steps, rows = chosen.steps, chosen.rows()
    has_successor = read.has_successor(steps, rows)
    check_can_read(Transitions(stack=stack, keys=()), chosen, rows)  # Only their frames could be lacking.
    grid = Grid.of(chosen)
    read.check(steps, grid.size)
    data = read.data(steps, rows)
    if has_successor is not None:
        data["next_obs"] = map_leaves(partial(_zero_unless, has_successor), data["next_obs"])
    batch = {key: grid.laid_out(values, -1 if key == "step_id" else 0) for key, values in data.items()}
    valid = np.ones(len(rows), bool) if has_successor is None else has_successor
    return batch | {"valid": grid.laid_out(valid, 0), "first": grid.first}


def _less_own_keys(keys: Any) -> list[Any]:
    return [key for key in key_list(keys, "keys") if key not in ("valid", "first")]


def _zero_unless(is_kept: Array, leaf: Array) -> Array:
    leaf[~is_kept] = 0
    return leaf


def check_can_read(read: Read, chosen: Chosen, rows: Array) -> None:
    """Refuse a read of these steps, as when a chunk lacks the lookback that it needs."""
    steps = chosen.steps
    read.check(steps, len(rows))
    allowed = read.allowed(steps, rows)
    if allowed is not None and not allowed.all():
        chunk = int(steps.chunk_of(rows[allowed.argmin()]))
        name, needed = f"stack={read.stack}", read.stack - 1
        if isinstance(read, Transitions) and read.offsets is not None and read.offsets.reach > needed:
            name, needed = "offsets=", read.offsets.reach
        raise EpisodeError(
            f"{name} needs a lookback of {needed}, found {steps.chunks.lookbacks[chunk]} in the chunk of episode "
            f"{chosen.id_of(chunk)} from step {steps.chunks.t_started[chunk]}; record or cut with lookback={needed}"
        )


def chosen_for(read: Read, episodes: Any, agent_ids: Any, lookback: int) -> Chosen:
    """The steps that a read of these episodes works on."""
    chosen = chosen_of(episodes, agent_ids, read.names, lookback, all_fields=read.keys is None)
    steps = chosen.steps
    if steps.size:
        return chosen
    # A drain may give nothing, and then nobody knows which extras or labels there would be.
    keys = [part_in(steps, name).key for name in read.names]
    unknown = [key for key in keys if key not in steps.columns and key not in RESERVED and key not in FACTS]
    blank = ArrayStore.zeros(layout_of_item(0.0).as_arrays, 0)
    return chosen._replace(steps=steps.with_columns(dict.fromkeys(unknown, blank)))


def _agent_index(chosen: Chosen, rows: Array) -> Batch:
    return {} if chosen.agents is None else {"agent_index": chosen.agents[chosen.steps.chunk_of(rows)]}
