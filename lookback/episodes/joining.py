"""Joining a chunk of a single-agent episode to the chunk before it."""

from __future__ import annotations

from typing import Any, NamedTuple

from lookback.buffers import writing
from lookback.buffers.buffer import InfiniteLookbackBuffer, items_from, prepare_store, store_of, traits_of
from lookback.buffers.writing import BufferStore
from lookback.commits import Write, in_turn
from lookback.episodes import fields
from lookback.episodes.access import FieldAccess, prepare_extras
from lookback.episodes.lifecycle import prepare_life_join
from lookback.errors import EpisodeError
from lookback.items.steps import check_same_extras
from lookback.items.values import equal


class Join(NamedTuple):
    write: Write
    rewards: BufferStore  # As they will be.


def prepare_join(episode: FieldAccess, other: FieldAccess, replace_last: bool = False) -> Join:
    """With `replace_last`, the chunk's first observation and info take the place of the episode's last."""
    writes = [prepare_life_join(episode, other, episode.t, other.t_started, len(other))]
    meet = episode.is_reset and other.is_reset
    if meet and not replace_last and not equal(episode.observations[-1], other.observations[0]):
        raise EpisodeError(f"episode {episode.id_}: the chunk's first observation differs from the last one before it")
    extras = _extras_after(episode, other)
    for mine, theirs in ((episode.observations, other.observations), (episode.infos, other.infos)):
        store = _joined(mine, theirs, drop=int(meet and replace_last), skip=int(meet and not replace_last))
        writes.append(prepare_store(mine, store))
    rewards = _joined(episode.rewards, other.rewards)
    writes.append(prepare_store(episode.rewards, rewards))
    writes.append(prepare_store(episode.actions, _joined(episode.actions, other.actions)))
    for key, buffer in extras.items() if len(other) else ():
        writes.append(prepare_store(buffer, _joined(buffer, other.extra_model_outputs[key])))
    t = other.t

    def write() -> None:
        in_turn(writes)
        episode.t = t
        if extras is not episode.extra_model_outputs:
            episode.extra_model_outputs.clear()
            prepare_extras(episode.extra_model_outputs, extras)()
        if episode.observation_space is None:
            episode.observation_space = other.observation_space
        if episode.action_space is None:
            episode.action_space = other.action_space

    return Join(write, rewards)


def _extras_after(episode: FieldAccess, other: FieldAccess) -> dict[Any, InfiniteLookbackBuffer]:
    """The episode's extras or, if no step has fixed them yet, empty ones like the chunk's."""
    extras = episode.extra_model_outputs
    if writing.is_unset(store_of(episode.actions)) and (len(other) or not extras):
        extras = fields.new_extras(other.extra_model_outputs, episode.is_finalized)
    if len(other):
        check_same_extras(extras, other.extra_model_outputs, f"step {episode.t}")
    return extras


def _joined(mine: InfiniteLookbackBuffer, theirs: InfiniteLookbackBuffer, drop: int = 0, skip: int = 0) -> BufferStore:
    """My items less the last `drop`, and then theirs less the first `skip`."""
    store = store_of(mine)
    if drop:
        store = store.part(0, store.size - drop)
    return writing.joined(store, items_from(theirs, skip), traits_of(mine))
