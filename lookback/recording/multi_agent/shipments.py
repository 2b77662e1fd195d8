"""Storing the chunks of a multi-agent episode in a dataset. Each agent's own episode is a take until the team ends."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from lookback.episodes.multi_agent.episode import MultiAgentEpisode
from lookback.episodes.selection import LateReward, own_episodes
from lookback.items.layout import layout_of_arrays
from lookback.items.structure import LEAF
from lookback.packed.assignment import with_values
from lookback.packed.contents import Contents, contents_of_own
from lookback.storage.arrays import ArrayStore

if TYPE_CHECKING:
    from lookback.files.dataset.takes import TakeWriter
    from lookback.recording.delivery import Delivery


def work_for(
    delivery: Delivery, chunks: list[MultiAgentEpisode], closing: MultiAgentEpisode | None
) -> Callable[[TakeWriter], None]:
    """What stores these chunks. If the recorder is `closing` with a newest chunk, it then shows that one's agents."""
    last = [chunk for chunk in chunks if chunk.is_done] + ([] if closing is None or closing.is_done else [closing])
    late = [reward for chunk in last[:1] for reward in _owed_to_earlier_chunks(chunk)]
    amended = _with_late_rewards(delivery, late)
    contents = [_contents_of(chunk, any(chunk is own for own in last)) for chunk in chunks]

    def work(writer: TakeWriter) -> None:
        writer.go_on()
        for id_, own in amended.items():
            writer.drop(partial(lambda id_, take: take.cell("id") == id_, id_))
            writer.add(own, np.ones(1, bool))
        writer.paid = writer.paid | {reward.episode_id: reward.total for reward in late}
        for chunk, own in zip(chunks, contents, strict=True):
            is_whole = chunk.is_done and not chunk.env_t_started
            entries = writer.add(own, np.full(own.metadata.count, not is_whole))
            if chunk.is_done:
                numbers = [entry.number for entry in entries.values()] if is_whole else writer.show(_labels_of(chunk))
                writer.note_ended(0, numbers)
                writer.paid = {}
        if closing is not None:
            writer.shown = writer.show(_labels_of(closing))

    return work


def _labels_of(chunk: MultiAgentEpisode) -> dict[int, dict[str, Any]]:
    return {0: {name: value for name, value in chunk.custom_data.items() if name != "env_index"}}


def _contents_of(chunk: MultiAgentEpisode, is_last: bool) -> Contents:
    """The agents' own chunks. Until the last, it leaves out those that have nothing new to say."""
    own = own_episodes([chunk])
    elsewhere = {reward.episode_id for reward in _owed_to_earlier_chunks(chunk)}
    late = [reward for reward in own.late if reward.episode_id not in elsewhere and (reward.t or is_last)]
    contents = contents_of_own(own._replace(late=late))
    if is_last:
        return contents
    has_news = [len(e) > 0 or (e.is_reset and (e.is_done or not e.t_started)) for e in own.episodes]
    return contents.selected(np.flatnonzero(has_news))


def _owed_to_earlier_chunks(chunk: MultiAgentEpisode) -> list[LateReward]:
    """What agents were paid after they were done, if their last step is not in this chunk. Each is a total so far."""
    own = own_episodes([chunk])
    here = {episode.id_ for episode in own.episodes if len(episode)}
    return [reward for reward in own.late if reward.t and reward.episode_id not in here]


def _with_late_rewards(delivery: Delivery, late: list[LateReward]) -> dict[Any, Contents]:
    """By id, the stored takes that are still owed a reward, with that added to their last step."""
    owed = {reward.episode_id: reward.total - delivery.mark.paid.get(reward.episode_id, 0.0) for reward in late}
    owed = {id_: amount for id_, amount in owed.items() if np.any(amount)}
    if not owed:
        return {}
    amended, takes = {}, delivery.takes()
    for at, id_ in enumerate(takes.metadata.values("id")):
        if id_ in owed:
            take = takes.selected(np.array([at])).detached()
            row = np.array([take.steps.size - 1])
            reward = [take.steps.columns["reward"].take_leaf(0, row) + owed[id_]]
            column = with_values(take.steps, "reward", ArrayStore(layout_of_arrays(LEAF, reward), reward, 1), row)
            amended[id_] = take.with_columns({"reward": column})
    return amended
