"""`tokens`: a language model's batch, from episodes whose observations and actions are the new tokens of each turn."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from lookback.arguments import flag, shown
from lookback.batches.keys import as_rewards, check_keys, key_list, part_in, parted
from lookback.batches.padding import end_to_end
from lookback.batches.source import Batch
from lookback.batches.transitions import Transitions
from lookback.episodes.selection import AnyEpisodes
from lookback.errors import EpisodeError
from lookback.items.paths import WHOLE, dotted
from lookback.items.steps import extra_names
from lookback.items.values import Array, as_numbers, own_objects
from lookback.memory import check_memory
from lookback.packed.choice import Chosen
from lookback.packed.reads import chosen_for
from lookback.packed.steps import PackedSteps, ranges
from lookback.storage.derived import PerEpisode, with_only
from lookback.text import printable

_OWN_KEYS = ("tokens", "valid", "mask")
_PACKED_KEYS = ("position", "offsets")


def tokens(episodes: AnyEpisodes, *, keys: Iterable[str] | None = None, packed: bool = False) -> Batch:
    """A row for each episode: its first observation, its first action, its second observation, up to its last action.

    The batch has the `tokens`, padded on the right with 0; `valid`, which is true on the real ones; and `mask`, which
    is true on those of actions. Each other key has a step's number on each token of its action, or the entries of a
    ragged extra one by one, and 0 elsewhere. Labels have a row per episode.

    Args:
        keys: What to give beside the tokens. By default, `reward` and each extra.
        packed: Lay the rows end to end, with no padding. `position` then counts from 0 within each, and `offsets` has
            their bounds.

    >>> from lookback import SingleAgentEpisode
    >>> episode = SingleAgentEpisode(observations=[[1, 2], [3, 4]], actions=[[9]], rewards=[0.5], len_lookback_buffer=0)
    >>> batch = tokens(episode)
    >>> batch["tokens"].tolist(), batch["mask"].tolist(), batch["reward"].tolist()
    ([[1, 2, 9]], [[False, False, True]], [[0.0, 0.0, 0.5]])
    """
    own_keys = (*_OWN_KEYS, *(_PACKED_KEYS if flag(packed, "packed") else ()))
    names = None if keys is None else [name for name in key_list(keys, "keys") if name not in own_keys]
    chosen = chosen_for(Transitions(keys=None if names is None else ["obs", "action", *names]), episodes, None, 0)
    steps = chosen.steps
    names = _checked_names(steps, names, own_keys)
    _check_starts(chosen)
    turns = Turns(chosen, packed)
    batch: Batch = {"tokens": turns.tokens, "valid": turns.valid, "mask": turns.mask}
    in_parts = parted(steps, names)
    for key in dict.fromkeys(part_in(steps, name).key for name in names):
        whole = steps.stores.get(key)
        if whole is None:
            batch[key] = turns.spread(steps.fact(key, turns.rows), key)
        elif isinstance(whole, PerEpisode):
            batch[key] = chosen.labels_by_episode(in_parts.get(key, WHOLE))
        else:
            store = with_only(whole, in_parts.get(key, WHOLE))
            leaves = [as_rewards(store.gather(turns.rows))] if key == "reward" else store.take(turns.rows)
            names_of_leaves = [dotted(key, path) for path in store.layout.paths]
            batch[key] = store.layout.build(list(map(turns.spread, leaves, names_of_leaves)))
    if packed:
        batch["position"] = ranges(np.zeros_like(turns.totals), turns.totals)
        batch["offsets"] = np.concatenate([[0], turns.totals.cumsum()])
    return batch


def _checked_names(steps: PackedSteps, names: list[Any] | None, own_keys: tuple[str, ...]) -> list[Any]:
    if names is None:
        names = ["reward", *extra_names(steps.columns)]
        for name in (name for name in names if name in own_keys):
            raise ValueError(f"the extra {name!r} has the name of a key of this batch; list the others in keys=")
    check_keys(steps, names, (), "keys")
    for name in (name for name in names if part_in(steps, name).key in ("obs", "action")):
        raise ValueError(f"keys: expected the reward, extras or labels, found {name!r}, which the tokens are made of")
    return names


def _check_starts(chosen: Chosen) -> None:
    """Refuse a chunk from mid-episode, whose actions would lack the context that they were drawn in."""
    t_started = chosen.steps.chunks.t_started
    for chunk in chosen.chunks[t_started[chosen.chunks] > 0][:1].tolist():
        raise EpisodeError(
            f"episode {chosen.id_of(chunk)} starts at step {t_started[chunk]}, so its row would lack the tokens before "
            "that; drain with running=False, or join its chunks with Episodes(...)"
        )


class Turns:
    """Where the tokens of some episodes' turns lie in the arrays of the batch.

    Attributes:
        rows: Those of the steps in the source.
        totals: How many tokens each episode has.
        tokens, valid, mask: As the batch has them.
    """

    def __init__(self, chosen: Chosen, packed: bool) -> None:
        self._chosen = chosen
        self.rows = chosen.rows()
        prompts, prompt_sizes = self._tokens_of("obs")
        answers, self._sizes = self._tokens_of("action")
        lasts = chosen.steps.chunks.lengths[chosen.chunks].cumsum() - 1  # The last step of each episode that has one.
        self.totals = np.zeros(len(chosen.has_steps), np.int64)
        self.totals[chosen.has_steps] = np.diff((prompt_sizes + self._sizes).cumsum()[lasts], prepend=0)
        longest = int(self.totals.max(initial=0))
        self._shape = (int(self.totals.sum()),) if packed else (len(self.totals), longest)
        self._check_memory(np.dtype(np.int64).itemsize)
        self.valid = _runs(True, self.totals, (longest - self.totals) * (not packed)).reshape(self._shape)
        self.mask = np.zeros(self._shape, bool)
        self.mask[self.valid] = _runs(False, prompt_sizes, self._sizes)
        self.tokens = self._on_actions(answers, np.dtype(np.int64))
        self.tokens[self.valid ^ self.mask] = prompts

    def spread(self, leaf: Array, name: str) -> Array:
        """A leaf with a row per step, on the tokens of the steps' actions."""
        items = _as_arrays(leaf) if leaf.dtype.kind == "O" and leaf.ndim == 1 and len(leaf) else None
        if items is not None:
            self._check_sizes(np.fromiter(map(len, items), np.int64, len(items)), name)
            values = end_to_end(items, name)
        elif leaf.ndim > 1 and len(leaf) and (self._sizes == leaf.shape[1]).all():  # All actions have this length.
            values = leaf.reshape(-1, *leaf.shape[2:])
        else:
            values = own_objects([leaf.repeat(self._sizes, 0)])[0]
        return self._on_actions(values, values.dtype)

    def _on_actions(self, values: Array, dtype: np.dtype[Any]) -> Array:
        self._check_memory(math.prod(values.shape[1:]) * dtype.itemsize)
        result = np.zeros((*self._shape, *values.shape[1:]), dtype)
        result[self.mask] = values
        return result

    def _check_memory(self, bytes_per_token: int) -> None:
        cells = math.prod(self._shape)
        check_memory(cells * bytes_per_token, f"a batch of {cells:,} tokens")

    def _tokens_of(self, key: str) -> tuple[Array, Array]:
        """The tokens of one field end to end, and how many each step has. A step's one integer is one token."""
        store, count = self._chosen.steps.columns[key], len(self.rows)
        if not count:
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        found: Any = store.layout
        if store.layout.paths == [()]:
            (leaf,) = store.take(self.rows)
            items = _as_arrays(leaf) if leaf.dtype.kind == "O" else None
            if items is not None:
                values, sizes = end_to_end(items, key), np.fromiter(map(len, items), np.int64, count)
            else:
                values, sizes = leaf.reshape(-1, *leaf.shape[2:]), np.full(count, leaf[:1].size)
            if values.ndim == 1 and (values.dtype.kind in "iu" or not len(values)):
                return values, sizes
            found = shown(leaf[0] if items is None else next((item for item in items if len(item)), None))
        raise TypeError(printable(f"{key}: expected the tokens of a turn, as integers in one axis; found {found}"))

    def _check_sizes(self, sizes: Array, name: str) -> None:
        for step in np.flatnonzero(sizes != self._sizes)[:1].tolist():
            steps, row = self._chosen.steps, self.rows[step : step + 1]
            raise ValueError(
                printable(f"{name}: expected an entry for each of the action's {self._sizes[step]} tokens, found ")
                + printable(f"{sizes[step]} in step {steps.fact('t', row)[0]} of episode ")
                + printable(f"{self._chosen.id_of(int(steps.chunk_of(row)[0]))}; record one entry for each token")
                + ", or leave the extra out with keys="
            )


def _runs(value: bool, counts: Array, other_counts: Array) -> Array:
    """Flags in runs: so many with this value, then so many with the other, and so on in turn."""
    return np.tile([value, not value], len(counts)).repeat(np.stack([counts, other_counts], 1).ravel())


def _as_arrays(leaf: Array) -> list[Array] | None:
    """The items of a leaf of objects, if each is an array or a list of numbers."""
    items = leaf.tolist()
    if set(map(type, items)) != {np.ndarray}:
        items = [as_numbers(list(item) if type(item) is tuple else item) for item in items]
        if any(item is None or not item.ndim for item in items):
            return None
    return items  # type: ignore[no-any-return]
