import collections
import pickle
import tracemalloc

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text
from hypothesis import given
from hypothesis import strategies as st

from lookback import InfiniteLookbackBuffer as Buffer
from tests.plain import plain, rows
from tests.strategies import nested_spaces

NUMBERS = st.sampled_from(
    [
        True,
        0,
        -1,
        300,
        2**24 + 1,
        2**53 + 1,
        2**63,
        2**70,
        0.5,
        1e300,
        np.uint8(7),
        np.int8(-7),
        np.float32(0.25),
        np.float16(2),
    ]
)


@given(st.lists(NUMBERS, min_size=1, max_size=5), st.integers(0, 5))
def test_numbers_keep_their_values_and_a_dtype_that_does_not_depend_on_the_phase(numbers, split):
    early, late = Buffer(numbers[:split]), Buffer(numbers)
    early.finalize()
    for number in numbers[split:]:
        early.append(number)
    assert plain(late.data) == plain(numbers)
    late.finalize()
    assert plain(early.data) == plain(numbers)
    assert early.data.dtype == late.data.dtype


def test_integer_rewards_widen_for_a_later_float(phase):
    buffer = phase(Buffer([0, 0]))
    buffer.append(0.5)
    assert plain(buffer.get()) == [0, 0, 0.5]


def test_the_first_float_sets_the_precision(phase):
    buffer = phase(Buffer([1, np.float32(0.5)]))
    buffer.append(0.1)
    assert (buffer[-1].dtype, buffer[-1]) == (np.float32, np.float32(0.1))


@pytest.mark.parametrize("fill", [0.0, 0.5])
def test_big_integers_stay_exact_beside_a_float_fill(phase, fill):
    assert plain(phase(Buffer([16777217, 2**53 + 1])).get([0, 1, 2], fill=fill)) == [16777217, 2**53 + 1, fill]


def test_a_big_integer_stays_exact_in_a_list_with_a_float(phase):
    assert plain(phase(Buffer([[2**53 + 1, 0.5]]))[0]) == [2**53 + 1, 0.5]


@pytest.mark.parametrize("space", [None, Text(5)])
def test_text_is_not_clipped(phase, space):
    buffer = phase(Buffer(["a"], space=space))
    buffer.append("hello")
    buffer.extend(np.array(["hi"]))
    assert plain(buffer.get()) == ["a", "hello", "hi"]


def test_dict_leaves_are_matched_by_key(phase):
    buffer = phase(Buffer([{"b": 1, "a": 2}], space=Dict([("b", Discrete(99)), ("a", Discrete(3))])))
    buffer.append({"a": 0, "b": 50})
    buffer.extend({"a": np.array([1]), "b": np.array([60])})
    assert rows(buffer[1:]) == [{"b": 50, "a": 0}, {"b": 60, "a": 1}]
    assert buffer.get(1, one_hot_discrete=True)["b"].argmax() == 50


def test_python_numbers_and_named_tuples_come_back_as_such():
    point = collections.namedtuple("point", "x y")
    item = Buffer([point(1, np.float32(2))])[0]
    assert (type(item), type(item.x), type(item.y)) == (point, int, np.float32)


def test_items_may_differ_until_finalize_names_the_odd_one():
    buffer = Buffer([{"x": np.zeros(2)}, {"x": np.zeros(2)}, {"x": np.ones(3)}])
    assert plain(buffer.get([-9, -1], fill=0)) == [{"x": [0, 0]}, {"x": [1, 1, 1]}]
    with pytest.raises(ValueError, match=r"item\['x'\]: expected shape \(2,\), found \(3,\), in item 2"):
        buffer.finalize()
    assert not buffer.finalized
    buffer[2] = {"x": np.ones(2)}
    buffer.finalize()
    assert buffer.data["x"].shape == (3, 2)


@pytest.mark.parametrize(
    "item",
    [{"x": 1.0}, {"x": np.ones(1)}, {"x": np.ones((1, 2))}, {"y": np.ones(2)}, {"x": np.ones(2), "y": 0}, (1, 2), None],
)
def test_a_finalized_buffer_refuses_another_shape_or_structure(item):
    buffer = Buffer({"x": np.zeros((1, 2), np.uint8)})
    before, good = buffer.fork(), {"x": np.full(2, 0.5)}
    for write in (lambda: buffer.append(item), lambda: buffer.extend([good, item]), lambda: buffer.set([item])):
        with pytest.raises(ValueError, match=r"item.*: expected .*, found"):
            write()
    assert (buffer, buffer.data["x"].dtype) == (before, np.uint8)


def test_leaves_of_a_batch_must_be_of_one_length():
    with pytest.raises(ValueError, match=r"\['b'\]: expected 2 rows"):
        Buffer({"a": np.zeros(2), "b": np.zeros(3)})


def test_deep_nesting_and_cycles_are_refused():
    deep, as_dict, as_list = 0, {}, []
    for _ in range(64):
        deep = {"x": deep}
    as_dict["x"] = as_dict
    as_list += [as_list, as_list]
    assert Buffer([deep])[0] == deep
    for item in ({"x": deep}, as_dict, as_list):
        with pytest.raises(ValueError, match="at most 64 levels"):
            Buffer([item])


def test_other_objects_are_deep_copied(phase):
    class Thing:
        def __init__(self):
            self.parts = [1]

    thing = Thing()
    buffer = phase(Buffer([thing]))
    thing.parts.append(2)
    buffer[0].parts.append(3)
    buffer.get()[0].parts.append(4)
    assert buffer[0].parts == [1]
    assert Buffer.from_state(buffer.get_state()) == buffer


def test_views_are_read_only(phase):
    buffer = phase(Buffer([np.zeros(2)]))
    for view in (buffer.data[0], buffer.get(0, copy=False), buffer.get(copy=False)[0]):
        assert np.shares_memory(view, buffer.data[0])
        with pytest.raises(ValueError, match="read-only"):
            view[0] = 1


def test_torch_and_jax_arrays_are_stored_as_numpy(phase):
    torch, jnp = pytest.importorskip("torch"), pytest.importorskip("jax.numpy")
    tensor = torch.ones(2, requires_grad=True)
    buffer = phase(Buffer([{"t": tensor, "h": tensor.bfloat16(), "j": jnp.ones(2, jnp.bfloat16), "l": [tensor[0]]}]))
    tensor.data[0] = 5
    assert {key: (type(leaf), leaf.dtype, leaf[0]) for key, leaf in buffer[0].items()} == dict.fromkeys(
        "thjl", (np.ndarray, "f4", 1)
    )


def test_equality_compares_values_lookback_phase_and_space():
    buffer = Buffer([1.0, np.nan])
    assert buffer == Buffer([np.float32(1), np.nan])
    others = [
        Buffer([1.0, 2.0]),
        Buffer([1.0, np.nan], 1),
        Buffer(np.array([1.0, np.nan])),
        Buffer([1.0, np.nan], 0, Discrete(2)),
    ]
    assert all(buffer != other for other in others)
    assert Buffer([2**53 + 1]) != Buffer([2.0**53])


def test_plus_joins_or_adds(phase):
    buffer = phase(Buffer([np.uint8(1), np.uint8(250)], lookback=1))
    assert plain((buffer + 10).data) == [11, 260]
    assert plain((buffer + 0.5).data) == [1.5, 250.5]
    assert plain((buffer + Buffer([7, 8], lookback=1)).data) == [1, 250, 8]
    assert plain((phase(Buffer([np.float16(60_000)])) + 10_000).data) == [70_000]
    assert ((buffer + 1).lookback, plain(buffer.data)) == (1, [1, 250])


@given(nested_spaces())
def test_a_state_is_builtins_and_arrays(space):
    def is_plain(value):
        if isinstance(value, (dict, list, tuple)):
            return all(map(is_plain, value.values() if isinstance(value, dict) else value))
        return value is None or isinstance(value, (int, float, str, np.ndarray))

    state = Buffer([space.sample()], space=space).get_state()
    assert is_plain(state)
    assert Buffer.from_state(state).space == space


@pytest.mark.parametrize("change", [{"length": 5}, {"lookback": 9}, {"data": 3}, {"finalized": "yes"}, {"space": 1}])
def test_a_bad_state_changes_nothing(change):
    buffer = Buffer([1])
    with pytest.raises((ValueError, TypeError), match="expected"):
        buffer.set_state(Buffer([7, 8]).get_state() | change)
    with pytest.raises(ValueError, match="lacks 'space'"):
        buffer.set_state({})
    assert buffer == Buffer([1])


def test_arrays_pickle_out_of_band_and_neither_side_sees_the_others_writes():
    buffer, arrays = Buffer(np.zeros((1000, 100))), []
    stream = pickle.dumps(buffer, 5, buffer_callback=arrays.append)
    other = pickle.loads(stream, buffers=arrays)
    assert len(stream) < 1000
    buffer[0], other[1] = np.ones(100), np.ones(100)
    assert (buffer[:2].sum(1).tolist(), other[:2].sum(1).tolist()) == ([100, 0], [0, 100])


def test_reads_and_forks_do_not_copy_what_is_stored():
    buffer = Buffer(np.zeros((1_000_000, 4), np.float32), 2, Box(0, 1, (4,)))
    buffer.append(np.zeros(4))
    tracemalloc.start()
    (
        buffer.get(slice(-4, 2), neg_index_as_lookback=True, fill=-1),
        buffer[[5, -5]],
        buffer.fork(),
        buffer.append(np.ones(4)),
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000
    assert repr(buffer).endswith("0], [1, 1, 1, 1]], len=1000000, lookback=2, finalized, float32[4])")
