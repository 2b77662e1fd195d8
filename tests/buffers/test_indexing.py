"""Worked values for the index rules, in both phases."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from lookback import InfiniteLookbackBuffer as Buffer
from tests.plain import plain

# The indices, then what they give: plain, with fill=0, with neg_index_as_lookback, and with both.
READS = [
    (None, [12, 13, 14], [12, 13, 14], [12, 13, 14], [12, 13, 14]),
    (0, 12, 12, 12, 12),
    (2, 14, 14, 14, 14),
    (3, IndexError, 0, IndexError, 0),
    (-1, 14, 14, 11, 11),
    (-3, 12, 12, IndexError, 0),
    (-5, 10, 10, IndexError, 0),
    (-6, IndexError, 0, IndexError, 0),
    ([1, 0, -2], [13, 12, 13], [13, 12, 13], [13, 12, 10], [13, 12, 10]),
    ([-6, 0], IndexError, [0, 12], IndexError, [0, 12]),
    ([], [], [], [], []),
    (np.s_[:2], [12, 13], [12, 13], [12, 13], [12, 13]),
    (np.s_[1:9], [13, 14], [13, 14, 0, 0, 0, 0, 0, 0], [13, 14], [13, 14, 0, 0, 0, 0, 0, 0]),
    (np.s_[-4:], [11, 12, 13, 14], [11, 12, 13, 14], [10, 11, 12, 13, 14], [0, 0, 10, 11, 12, 13, 14]),
    (np.s_[-7:-2], [10, 11, 12], [0, 0, 10, 11, 12], [], [0, 0, 0, 0, 0]),
    (np.s_[-2:0], [], [], [10, 11], [10, 11]),
    (np.s_[-1:2], [], [], [11, 12, 13], [11, 12, 13]),
    (
        np.s_[-7:5],
        [10, 11, 12, 13, 14],
        [0, 0, 10, 11, 12, 13, 14, 0, 0],
        [10, 11, 12, 13, 14],
        [0, 0, 0, 0, 0, 10, 11, 12, 13, 14, 0, 0],
    ),
    (np.s_[5:7], [], [0, 0], [], [0, 0]),
    (np.s_[-9:-7], [], [0, 0], [], [0, 0]),
    (np.s_[::-1], [14, 13, 12], [14, 13, 12], [14, 13, 12], [14, 13, 12]),
    (np.s_[::2], [12, 14], [12, 14], [12, 14], [12, 14]),
    (np.s_[-7:4:2], [10, 12, 14], [0, 10, 12, 14], [10, 12, 14], [0, 0, 0, 11, 13, 0]),
    (np.s_[2:-6:-1], [14, 13, 12, 11, 10], [14, 13, 12, 11, 10], [14, 13, 12, 11, 10], [14, 13, 12, 11, 10, 0, 0, 0]),
    (np.s_[2:1], [], [], [], []),
    (np.s_[-8:-10], [], [0, 0], [], [0, 0]),
    (np.s_[9:7], [], [0, 0], [], [0, 0]),
]
NESTED = Dict(a=Discrete(4), b=Box(-1, 1, (2, 3)), c=Tuple([MultiDiscrete([4, 4]), Box(-1, 1, (1,))]), seed=0)


@pytest.mark.parametrize("case", READS, ids=lambda case: str(case[0]))
def test_reads(phase, case):
    buffer = phase(Buffer([10, 11, 12, 13, 14], lookback=2))
    for expected, (fill, neg) in zip(case[1:], [(None, False), (0, False), (None, True), (0, True)], strict=True):
        if expected is IndexError:
            with pytest.raises(IndexError, match="out of range for 3 items and 2 of lookback; pass fill="):
                buffer.get(case[0], fill=fill, neg_index_as_lookback=neg)
        else:
            found = buffer.get(case[0], fill=fill, neg_index_as_lookback=neg)
            assert plain(found) == expected
            assert isinstance(found, np.ndarray) == (phase.finalized and isinstance(expected, list))


@pytest.mark.parametrize("indices", [(1, 0), range(1, -1, -1), np.array([1, 0], np.uint8), [np.int32(1), np.array(0)]])
def test_any_sequence_of_integers_is_a_list_of_indices(phase, indices):
    assert plain(phase(Buffer([10, 11, 12], lookback=1)).get(indices)) == [12, 11]


@pytest.mark.parametrize(
    "indices",
    [
        1.0,
        True,
        np.True_,
        "0",
        [0, True],
        [0.0],
        np.array([0.0]),
        (True, False),
        np.array([[True, False]]),
        np.zeros((1, 1), int),
        np.s_[0.0:],
        {0},
    ],
    ids=str,
)
def test_floats_and_booleans_are_not_indices(phase, indices):
    with pytest.raises(TypeError, match="expected"):
        phase(Buffer([10, 11])).get(indices)


def test_huge_indices_never_wrap(phase):
    buffer = phase(Buffer([10, 11], lookback=1))
    for indices in (2**64, [2**64], [2**63 - 1], [-(2**63)], np.array([2**64 - 1], np.uint64)):
        assert plain(buffer.get(indices, fill=7)) in (7, [7])
        with pytest.raises(IndexError):
            buffer.get(indices)
    assert plain(buffer[-(10**30) : 10**30]) == [10, 11]


@pytest.mark.parametrize("indices", [np.s_[-(10**30) :], np.s_[:1_000_003], range(10**12), np.s_[10**9 : 5]], ids=str)
def test_padding_of_over_a_million_items_is_refused(phase, indices):
    with pytest.raises(ValueError, match="at most 1,000,000 items"):
        phase(Buffer([10, 11])).get(indices, fill=0)


@pytest.mark.parametrize("indices", [np.s_[-2000:], np.s_[:2000]], ids=str)
def test_padding_of_over_a_gibibyte_is_refused(phase, indices):
    with pytest.raises(ValueError, match="1 GiB"):
        phase(Buffer([np.zeros(1 << 20, np.uint8)])).get(indices, fill=0)


def test_padding_is_zero_hot(phase):
    buffer = phase(Buffer([0, 1], space=Discrete(2)))
    assert plain(buffer.get(2, fill=0, one_hot_discrete=True)) == [0, 0]
    assert plain(buffer.get([-3, -1], fill=0, one_hot_discrete=True)) == [[0, 0], [0, 1]]
    assert plain(buffer.get([-3], fill=-1, one_hot_discrete=True)) == [[-1, -1]]
    assert plain(buffer.get(slice(1, 3), fill=-14)) == [1, -14]


def test_one_hot_counts_from_start(phase):
    found = phase(Buffer([2, 4], space=Discrete(3, start=2))).get(-1, one_hot_discrete=True)
    assert (plain(found), found.dtype) == ([0, 0, 1], np.float32)


def test_one_hot_of_a_multi_discrete_is_flat(phase):
    found = phase(Buffer([[[1, 2], [3, 4]]], space=MultiDiscrete([[2, 3], [4, 5]]))).get(0, one_hot_discrete=True)
    assert (found.shape, found.nonzero()[0].tolist()) == ((14,), [1, 4, 8, 13])


@pytest.mark.parametrize("value", [2, -1, 0.5, np.nan, "a"])
def test_one_hot_refuses_a_value_outside_the_space(phase, value):
    with pytest.raises(ValueError, match=r"expected a value of Discrete\(2\)"):
        phase(Buffer([1.0, value], space=Discrete(2))).get(one_hot_discrete=True)


def test_one_hot_needs_a_space(phase):
    with pytest.raises(ValueError, match="needs a space"):
        phase(Buffer([0])).get(0, one_hot_discrete=True)


def test_nested_fill(phase):
    buffer = phase(Buffer([NESTED.sample()], space=NESTED))
    assert plain(buffer.get(5, fill=0.0)) == {"a": 0, "b": [[0] * 3] * 2, "c": ([0, 0], [0])}
    found = buffer.get(5, fill=0.0, one_hot_discrete=True)
    assert plain(found) == {"a": [0] * 4, "b": [[0] * 3] * 2, "c": ([0] * 8, [0])}


def test_a_fill_may_be_a_whole_item(phase):
    buffer = phase(Buffer([{"a": 1, "b": [1.0, 2.0]}]))
    assert plain(buffer.get(3, fill={"b": [7, 8], "a": 9})) == {"a": 9, "b": [7, 8]}
    with pytest.raises(ValueError, match=r"\['b'\]: expected a single value or shape \(2,\), found \(1,\)"):
        buffer.get(3, fill={"a": 0, "b": [7]})


@pytest.mark.parametrize(
    ("dtype", "fill", "result"),
    [
        ("f4", 0, "f4"),
        ("f4", 0.1, "f4"),
        ("u1", 0, "u1"),
        ("u1", -1, "i2"),
        ("u1", 0.5, "f8"),
        ("?", 1, "?"),
        ("i8", "x", "O"),
    ],
)
def test_a_fill_widens_only_if_the_dtype_cannot_hold_it(phase, dtype, fill, result):
    padding, item = phase(Buffer([np.ones(3, dtype)])).get([-9, -1], fill=fill)
    assert (padding.dtype, item.dtype) == (result, result)
    assert (plain(padding), plain(item)) == (plain(np.full(3, fill, result)), [1, 1, 1])


def test_an_empty_buffer_takes_its_shapes_from_the_space():
    buffer = Buffer(space=Box(-1, 1, (3,)))
    buffer.finalize()
    assert buffer.get().shape == (0, 3)
    assert plain(buffer.get(slice(-2, None), fill=0)) == [[0] * 3] * 2


@pytest.mark.parametrize(
    ("write", "data"),
    [
        (lambda b: b.__setitem__(slice(0, 2), [20, 30]), [0, 1, 20, 30, 4, 5]),
        (lambda b: b.__setitem__(-5, 10), [0, 10, 2, 3, 4, 5]),
        (lambda b: b.set([20, 30, 40, 50]), [0, 1, 20, 30, 40, 50]),
        (lambda b: b.set([10, 20], at_indices=slice(-1, 1), neg_index_as_lookback=True), [0, 10, 20, 3, 4, 5]),
        (lambda b: b.set([50, 40], at_indices=slice(3, 1, -1)), [0, 1, 2, 3, 40, 50]),
        (lambda b: b.__setitem__(0, 0.5), [0, 1, 0.5, 3, 4, 5]),
        (lambda b: b.append(b.pop(0) * 10), [0, 1, 3, 4, 5, 20]),
    ],
)
def test_writes(phase, write, data):
    buffer = phase(Buffer([0, 1, 2, 3, 4, 5], lookback=2))
    write(buffer)
    assert plain(buffer.data) == data


@pytest.mark.parametrize(
    "write",
    [
        lambda b: b.__setitem__(4, 9),
        lambda b: b.__setitem__(-7, 9),
        lambda b: b.__setitem__(slice(0, 1), [8, 9]),
        lambda b: b.set([8, 9], at_indices=[0, 9]),
        lambda b: b.pop(-5),
    ],
)
def test_refused_writes_change_nothing(phase, write):
    buffer = phase(Buffer([0, 1, 2, 3, 4, 5], lookback=2))
    with pytest.raises(IndexError):
        write(buffer)
    assert plain(buffer.data) == [0, 1, 2, 3, 4, 5]
