"""Episodes as batches: a row per step, or rows of consecutive steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lookback.arguments import integer, repeats, shown
from lookback.batches.keys import STEP_KEYS, Batch, blanks, check_extra_names, check_reach, gather, sequence_masks
from lookback.buffers import writing
from lookback.buffers.buffer import InfiniteLookbackBuffer
from lookback.episodes.fields import check_same_extras
from lookback.episodes.selection import agent_episodes
from lookback.episodes.single import SingleAgentEpisode
from lookback.items.layout import layout_before_items
from lookback.items.values import Array, as_numbers
from lookback.storage.arrays import Columns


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
    pool = Pool(*agent_episodes(episodes, agent_ids), stack, pad)
    owner, step = pool.spread(pool.lengths)
    batch = pool.steps(owner, step, None)
    batch["obs"], batch["next_obs"] = pool.observations(owner, step, None), pool.observations(owner, step + 1, None)
    return _ordered(batch, pool, owner)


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
    length, burn_in = integer(length, "length", 1), integer(burn_in, "burn_in")
    pool = Pool(*agent_episodes(episodes, agent_ids), stack, pad, burn_in)
    owner, row = pool.spread(-(-pool.lengths // length))
    check_reach(pool.obs.layout, len(owner) * pool.stack, burn_in + length, pool.longest)
    column, step = owner[:, None], (row * length)[:, None] + np.arange(-burn_in, length + 1)
    valid = (step[:, :-1] >= pool.earliest[column]) & (step[:, :-1] < pool.lengths[column])
    mask, seen = sequence_masks(valid, burn_in)
    batch = pool.steps(column, step[:, :-1], valid)
    batch.update(obs=pool.observations(column, step, seen), valid=valid, mask=mask)
    return _ordered(batch, pool, owner)


class Pool:
    """The fields of many episodes, each end to end in one set of arrays, with the lookback that a batch reaches.

    A place is an `owner`, which is an episode's number here, and a `step` counted from that episode's index 0.
    """

    def __init__(
        self, episodes: list[SingleAgentEpisode], agents: list[int] | None, stack: int, pad: str, burn_in: int = 0
    ) -> None:
        self.stack, self.repeat = integer(stack, "stack", 1), repeats(pad)
        self.chosen = [index for index, episode in enumerate(episodes) if len(episode)]
        self.agents = None if agents is None else np.array(agents, np.int64)[self.chosen]
        self._examples, self.episodes = episodes[:1], [episodes[index] for index in self.chosen]
        facts = [(len(e), e.actions._lookback, e.t_started, e.is_terminated, e.is_truncated) for e in self.episodes]
        self.lengths, lookbacks, starts, *flags = np.array(facts, np.int64).reshape(-1, 5).T
        self.terminated, self.truncated = (flag.astype(bool) for flag in flags)
        self._kept = np.minimum(lookbacks, min(burn_in + self.stack - 1, 1 << 62))
        self.obs = self._joined([e.observations for e in self.episodes or self._examples], "observations")
        self.longest = int((self._kept + self.lengths).max(initial=0))
        check_reach(self.obs.layout, int(self.lengths.sum()), self.stack, self.longest + 1)
        # The first step whose stack is whole. Frames before the episode's start are padding, and so not missing.
        self.earliest = np.where(self._kept >= starts, 0, self.stack - 1) - self._kept
        if (self.earliest > 0).any():
            short = self.episodes[int(self.earliest.argmax())]
            raise ValueError(
                f"stack={stack} needs a lookback of {stack - 1}, found {short.actions.lookback} in the chunk of "
                f"episode {short.id_} from step {short.t_started}; record or cut with lookback={stack - 1}"
            )
        self._origins = np.cumsum(self._kept + self.lengths) - self.lengths

    def spread(self, counts: Array) -> tuple[Array, Array]:
        """The owner and the number of each entry, if each episode has that many."""
        owner = np.repeat(np.arange(len(counts)), counts)
        return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]

    def observations(self, owner: Array, step: Array, real: Array | None) -> Any:
        origin = self._origins[owner] + owner  # Each episode has one more observation than steps.
        if self.stack == 1:
            return gather(self.obs.layout, self.obs.arrays, origin + step, None if real is None else blanks(~real))
        frames, first = step[..., None] + np.arange(1 - self.stack, 1), -self._kept[owner][..., None]
        blank = np.zeros(frames.shape, bool) if self.repeat else frames < first
        if real is not None:
            blank |= ~real[..., None]
        return gather(self.obs.layout, self.obs.arrays, origin[..., None] + np.maximum(frames, first), blanks(blank))

    def field(self, name: Any) -> Columns:
        """The action, the reward or an extra of every step."""
        episodes = self.episodes or self._examples
        if name in ("action", "reward"):
            return self._joined([getattr(episode, f"{name}s") for episode in episodes], f"{name}s")
        return self._joined([episode.extra_model_outputs[name] for episode in episodes], str(name))

    def extra_names(self) -> list[Any]:
        """The extra fields, which all episodes must share."""
        extras = next((episode.extra_model_outputs for episode in self.episodes or self._examples), {})
        check_extra_names(extras)
        for episode in self.episodes:
            if episode.extra_model_outputs.keys() != extras.keys():
                check_same_extras(extras, episode.extra_model_outputs, f"episode {episode.id_}")
        return list(extras)

    def rows(self, owner: Array, step: Array) -> Array:
        return np.asarray(self._origins[owner] + step)

    def steps(self, owner: Array, step: Array, real: Array | None) -> Batch:
        """Every key but the observations."""
        rows, blank, batch = self.rows(owner, step), None if real is None else blanks(~real), {}
        for name in ("action", "reward", *self.extra_names()):
            columns = self.field(name)
            batch[name] = gather(columns.layout, columns.arrays, rows, blank)
        is_last = step == self.lengths[owner] - 1
        if (rewards := as_numbers(batch["reward"])) is None and len(rows):
            raise TypeError(f"rewards: expected numbers, found {shown(batch['reward'])}")
        batch["reward"] = np.asarray(batch["reward"] if rewards is None else rewards, np.float32)
        return batch | {"terminated": is_last & self.terminated[owner], "truncated": is_last & self.truncated[owner]}

    def _joined(self, buffers: Sequence[InfiniteLookbackBuffer], name: str) -> Columns:
        if not self.episodes:
            return _no_items(buffers[0] if buffers else InfiniteLookbackBuffer())
        stores: list[Any] = [b._store if type(b._store) is Columns else b._as_finalized()[0] for b in buffers]
        skips = [buffer._lookback - kept for buffer, kept in zip(buffers, self._kept.tolist(), strict=True)]
        layout = stores[0].layout
        if all(store.layout is layout for store in stores):
            arrays = [
                np.concatenate(
                    [store.arrays[leaf][skip : store.size] for store, skip in zip(stores, skips, strict=True)]
                )
                for leaf in range(len(layout.leaves))
            ]
            return Columns(layout, arrays, 0)
        result, field = stores[0].part(0, 0), writing.Field(name, None, True)
        for episode, store, skip in zip(self.episodes, stores, skips, strict=True):
            try:
                result = writing.joined(result, store.part(skip, store.size), field, exact=True)
            except ValueError as error:
                hint = "" if self.agents is None else "; choose agents of one kind with agent_ids="
                raise ValueError(f"{error}, in episode {episode.id_}{hint}") from None
        return result  # type: ignore[no-any-return]


def _no_items(example: InfiniteLookbackBuffer) -> Columns:
    if isinstance(example._store, Columns):
        return example._store.part(0, 0)
    return Columns.empty(layout_before_items(example.space))


def _ordered(batch: Batch, pool: Pool, owner: Array) -> Batch:
    first = {key: batch[key] for key in STEP_KEYS if key in batch}
    return first | batch | ({} if pool.agents is None else {"agent_index": pool.agents[owner]})
