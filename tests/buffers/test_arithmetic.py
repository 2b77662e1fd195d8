"""A buffer of numbers computes, and takes a tuple in brackets, as the array of its items does."""

import operator

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from lookback import InfiniteLookbackBuffer as Buffer
from lookback import SingleAgentEpisode
from tests.plain import plain

NAMES = "eq ne lt le gt ge sub mul truediv floordiv mod pow and_ or_ xor lshift rshift"
OPERATORS = [getattr(operator, name) for name in NAMES.split()]


def five_steps():
    return SingleAgentEpisode(
        observations=[np.float32([t, 10 + t]) for t in range(7)],
        actions=[0, 1, 1, 1, 1, 1],
        rewards=[9.0, 1.0, 2.0, 3.0, 4.0, 5.0],
        len_lookback_buffer=1,
    )


@pytest.mark.parametrize("other", [2, np.int64(2), np.array([3, 2, 1]), [3, 2, 1]], ids=repr)
@pytest.mark.parametrize("function", [*OPERATORS, divmod])
def test_operators_are_elementwise_on_either_side(phase, function, other):
    buffer, array = phase(Buffer([7, 1, 2, 3], lookback=1)), np.array([1, 2, 3])
    assert plain(function(buffer, other)) == plain(function(array, other))
    assert plain(function(other, buffer)) == plain(function(other, array))


def test_the_other_operators(phase):
    buffer = phase(Buffer([1, -2]))
    assert plain([-buffer, +buffer, abs(buffer), ~buffer]) == [[-1, 2], [1, -2], [1, 2], [-2, 1]]
    assert buffer @ np.array([10, 1]) == np.array([10, 1]) @ buffer == 8
    assert plain([buffer - Buffer([1, 1]), buffer < Buffer([2, -9])]) == [[0, -3], [True, False]]


def test_counting_the_actions_of_one_kind(phase):
    assert np.sum(phase(five_steps()).actions == 1) == 5


def test_adding_a_bonus_to_the_rewards(phase):
    episode, bonus = phase(five_steps()), np.arange(5) / 2
    episode.rewards = episode.rewards + bonus
    assert plain(episode.rewards.data) == [9, 1, 2.5, 4, 5.5, 7]
    episode.rewards += bonus
    episode.rewards = bonus + episode.rewards
    assert plain(episode.rewards.data) == [9, 1, 3.5, 6, 8.5, 11]


def test_an_operator_in_place_sets_the_items(phase):
    episode = phase(five_steps())
    rewards, total = episode.rewards, np.zeros(5)
    rewards *= 2
    rewards -= 0.5
    same = total
    total += rewards
    assert plain(episode.rewards.data) == [9, 1.5, 3.5, 5.5, 7.5, 9.5]
    assert plain(same) == [1.5, 3.5, 5.5, 7.5, 9.5]


def test_what_rllib_does_stays(phase):
    buffer = phase(Buffer([1, 2]))
    assert (buffer == phase(Buffer([1, 2])), buffer != phase(Buffer([1, 3]))) == (True, True)
    assert buffer + Buffer([3]) == buffer + [3] == phase(Buffer([1, 2, 3]))  # noqa: RUF005
    assert buffer + 1 == 1 + buffer == buffer + np.int64(1) == phase(Buffer([2, 3]))
    assert (buffer == None, buffer != object()) == (False, True)  # noqa: E711
    with pytest.raises(TypeError):
        [3] + buffer  # noqa: RUF005


def test_a_list_of_bonuses_does_not_become_more_rewards(phase):
    episode = phase(five_steps())
    with pytest.raises(IndexError, match=r"rewards: expected 5 items, found 10; .* use an array"):
        episode.rewards += [1.0] * 5
    assert plain(episode.rewards.data) == [9, 1, 2, 3, 4, 5]


def test_tensors_and_columns_are_arrays_too(phase):
    torch, pandas = pytest.importorskip("torch"), pytest.importorskip("pandas")
    buffer = phase(Buffer([1, 2]))
    assert plain(buffer + torch.tensor([10, 20])) == plain(list(buffer + pandas.Series([10, 20]))) == [11, 22]
    assert plain(buffer == torch.tensor(2)) == [False, True]


def test_text_is_compared_item_by_item_and_dicts_are_refused(phase):
    assert plain(phase(Buffer(["up", "down"])) == "up") == [True, False]
    with pytest.raises(TypeError, match=r"expected a buffer of numbers.*choose a leaf first"):
        _ = phase(Buffer([{"x": 1}])) == 1


def test_the_first_number_of_the_last_observation(phase):
    observations = phase(five_steps()).observations
    assert observations[-1, 0] == 6
    assert np.ndim(observations[-1, 0]) == 0
    assert plain(observations[-7, 1]) == 10  # It is in the lookback.
    assert plain(observations.get((-1, 0))) == [[6, 16], [1, 11]]


TIMES = st.sampled_from(
    [2, -1, slice(None), slice(1, 3), slice(None, None, -2), [3, 0], [1, 1], [True, False] * 2, ...]
)
AXES = st.lists(st.sampled_from([0, -1, slice(None), slice(1, None), [1, 0], None]), max_size=2)


@given(TIMES, AXES, st.booleans(), st.sampled_from([7, 0.5]))
def test_a_tuple_reads_and_sets_what_it_does_in_numpy(time, axes, is_finalized, value):
    array, index = np.arange(24).reshape(4, 2, 3), (time, *axes)
    buffer = Buffer(array if is_finalized else list(array))
    assert plain(buffer[index]) == plain(array[index])
    buffer[index] = value
    array = array.astype(type(value))
    array[index] = value
    assert plain(np.asarray(buffer)) == plain(array)


def test_keys_come_between_time_and_the_axes(phase):
    buffer = phase(Buffer([{"pos": [t, -t], "pair": (t, "word")} for t in range(3)]))
    assert plain([buffer[-1, "pos"], buffer[:, "pos", 1], buffer[1, "pair", 0]]) == [[2, -2], [0, -1, -2], 1]
    buffer[1:, "pos", 0] = [0.5, 1.5]
    assert plain(buffer[:, "pos"]) == [[0, 0], [0.5, -1], [1.5, -2]]
    with pytest.raises(IndexError, match=r"expected one of the items' keys, \['pos', 'pair'\].*found int 0"):
        buffer[-1, 0]


def test_infos_and_items_that_vary_in_length_are_indexed_one_by_one(phase):
    episode = phase(
        SingleAgentEpisode(
            observations=[0, 1], infos=[{"cost": 1}, {"cost": 2}], actions=[0], rewards=[0], len_lookback_buffer=0
        )
    )
    assert (episode.infos[-1, "cost"], episode.infos[:, "cost"]) == (2, [1, 2])
    ragged = phase(Buffer([np.array([1]), np.array([2, 3])], space=spaces.Sequence(spaces.Discrete(9), stack=True)))
    assert plain([ragged[1, 0], ragged[:, -1]]) == [2, [1, 3]]


def test_a_tuple_that_was_meant_as_a_list_is_an_error_and_changes_nothing(phase):
    buffer = phase(Buffer([1, 2, 3]))
    with pytest.raises(IndexError, match=r"indexes time and then the item .*for several items, use a list"):
        buffer[0, 2]
    with pytest.raises(IndexError, match="use a list"):
        buffer[0, 2] = [8, 9]
    assert buffer == phase(Buffer([1, 2, 3]))


def test_setting_entries_leaves_a_fork_alone(phase):
    buffer = phase(Buffer([np.zeros(2, np.float32)]))
    fork = buffer.fork()
    buffer[0, 1] = 0.1
    assert (buffer.dtype, plain(buffer[0]), plain(fork[0])) == (np.float32, [0, np.float32(0.1)], [0, 0])
