"""Episodes as batches: a row per step, or rows of consecutive steps."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from lookback.batches.read import Read
from lookback.batches.sequences import Sequences
from lookback.batches.source import Batch, Offsets, Pad
from lookback.batches.transitions import Transitions
from lookback.episodes.selection import AnyEpisodes
from lookback.errors import EpisodeError
from lookback.items.columns import FACTS
from lookback.items.layout import layout_of_item
from lookback.items.steps import RESERVED
from lookback.items.values import Array
from lookback.packed.choice import Chosen, chosen_of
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
    named = () if read.offsets is None else read.offsets.by_key
    chosen = _chosen_for(read, episodes, agent_ids, named, read.reach)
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
    chosen = _chosen_for(read, episodes, agent_ids, (), read.burn_in + read.stack - 1)
    steps = chosen.steps
    read.check(steps, 1)  # Before a length that no array can hold is worked with.
    counts = -(-steps.chunks.lengths[chosen.chunks] // read.length)
    rows = ranges(steps.starts[chosen.chunks], counts, read.length)
    check_can_read(read, chosen, rows)
    return read.batch(steps, rows) | _agent_index(chosen, rows)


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


def _chosen_for(read: Read, episodes: Any, agent_ids: Any, named: Iterable[Any], lookback: int) -> Chosen:
    keys = [*(read.keys or ()), *named]
    chosen = chosen_of(episodes, agent_ids, None if read.keys is None else keys, lookback)
    if chosen.steps.size:
        return chosen
    # A drain may give nothing, and then nobody knows which extras there would be.
    unknown = [key for key in keys if key not in chosen.steps.columns and key not in RESERVED and key not in FACTS]
    blank = ArrayStore.zeros(layout_of_item(0.0).as_arrays, 0)
    return chosen._replace(steps=chosen.steps.with_columns(dict.fromkeys(unknown, blank)))


def _agent_index(chosen: Chosen, rows: Array) -> Batch:
    return {} if chosen.agents is None else {"agent_index": chosen.agents[chosen.steps.chunk_of(rows)]}
