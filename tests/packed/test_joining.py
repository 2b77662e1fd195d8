"""Chunks that continue each other are one episode in `Episodes`, and in a return to go."""

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lookback
from lookback import Dataset, Episodes, SingleAgentEpisode
from tests.envs import Counting, advance, vector
from tests.plain import joined, plain


def paying(rewards, id_="whole", **options):
    """It observes the number of its step."""
    steps = len(rewards)
    return SingleAgentEpisode(
        id_, observations=np.arange(steps + 1), actions=[0] * steps, rewards=rewards, len_lookback_buffer=0, **options
    )


def two_chunks():
    whole = paying([1, 2, 3, 4, 5, 6, 7, 8], terminated=True)
    return [whole[:4], whole.slice(slice(4, None), len_lookback_buffer=2)]


def in_dataset(chunks, folder):
    dataset = Dataset(folder, "a")
    for chunk in chunks:
        dataset.add(chunk)
    return Episodes(dataset)


WAYS = {
    "list": lambda chunks, _: Episodes(chunks),
    "+ list": lambda chunks, _: Episodes(chunks[:1]) + chunks[1:],
    "+": lambda chunks, _: Episodes(chunks[0]) + Episodes(chunks[1]),
    "dataset": in_dataset,
}


@pytest.mark.parametrize("way", WAYS)
def test_two_chunks_are_one_episode(way, tmp_path):
    episodes = WAYS[way](two_chunks(), tmp_path)
    assert (episodes.returns.tolist(), episodes.terminated.tolist()) == ([36], [True])
    assert episodes.get([3], n_step=2, gamma=1)["reward"].tolist() == [9]
    lookback.add_advantages(episodes, None, gamma=1, lam=1)
    assert episodes["value_target"].tolist() == [36, 35, 33, 30, 26, 21, 15, 8]


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_a_return_to_go_runs_through_the_chunks_of_a_list(order):
    chunks = two_chunks()
    lookback.add_advantages([chunks[order[0]], paying([100], "other"), chunks[order[1]]], None, gamma=1, lam=1)
    assert [chunk["value_target"].tolist() for chunk in chunks] == [[36, 35, 33, 30], [26, 21, 15, 8]]


def test_a_list_is_otherwise_read_chunk_by_chunk():
    chunks = two_chunks()
    lookback.add_advantages(chunks, lambda obs: 0 * obs, gamma=1, lam=1)
    assert chunks[0]["value_target"].tolist() == [10, 9, 7, 4]
    assert lookback.transitions(chunks[::-1], keys=["t"])["t"].tolist() == [4, 5, 6, 7, 0, 1, 2, 3]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda chunks: setattr(chunks[1], "id_", "other"),
        lambda chunks: chunks.__setitem__(1, chunks[1][1:]),
        lambda chunks: chunks[1].set_observations(new_data=99, at_indices=0),
        lambda chunks: setattr(chunks[0], "is_truncated", True),
    ],
    ids=["id", "gap", "seam", "ended"],
)
def test_a_chunk_that_does_not_continue_stays_apart(spoil):
    chunks = two_chunks()
    spoil(chunks)
    assert list(Episodes(chunks)) == chunks
    lookback.add_advantages(chunks, None, gamma=1, lam=1)
    assert chunks[0]["value_target"][0] == 10


def test_a_chunk_joins_only_an_earlier_one_and_only_once():
    first, second = two_chunks()
    assert Episodes([second, first]).lengths.tolist() == [4, 4]
    assert Episodes([first, second, second]).lengths.tolist() == [8, 4]
    assert Episodes([first, first, second, second]).lengths.tolist() == [8, 8]


def test_the_episode_keeps_its_place_and_later_labels_win():
    first, second = two_chunks()
    first.custom_data.update(task="pick", success=False)
    second.custom_data.update(success=True)
    episodes = Episodes([first, paying([100], "other"), second])
    assert episodes["reward"].tolist() == [1, 2, 3, 4, 5, 6, 7, 8, 100]
    assert episodes[0].custom_data == {"task": "pick", "success": True}


def test_a_chunk_of_no_steps_brings_its_flag():
    env = lookback.record(gym.make("CartPole-v1"))
    env.reset(seed=0)
    env.step(0)
    episodes = env.drain(packed=True)
    env.reset()
    episodes += env.drain(packed=True)
    assert (episodes.lengths.tolist(), episodes.truncated.tolist()) == ([1], [True])


def test_ids_need_not_be_hashable():
    assert len(Episodes([paying([1], ["run", 1]), paying([2], ["run", 2])])) == 2


@given(st.lists(st.integers(0, 5), max_size=5), st.integers(0, 3), st.sampled_from(list(gym.vector.AutoresetMode)))
def test_drains_add_up_to_what_concat_episode_gives(calls_by_drain, lookback_, mode):
    env = lookback.record(vector([lambda: Counting([3, 6]), lambda: Counting([7])], mode), lookback=lookback_)
    env.reset(seed=0)
    chunks, total = [], Episodes()
    for calls in calls_by_drain:
        for call in range(calls):
            advance(env, np.array([0, 1]), v=np.array([call, 0.5]))
        drained = env.drain(packed=True)
        chunks += drained
        total += drained
    assert list(total) == list(Episodes(chunks)) == joined(chunks)
    lookback.add_advantages(chunks, None)
    lookback.add_advantages(total, None)
    assert [plain(own["advantage"]) for own in joined(chunks)] == [plain(own["advantage"]) for own in total]
