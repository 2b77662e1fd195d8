"""The generated functions give what the general way gives, or give up."""

import collections

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lookback.items import accessors
from lookback.items.layout import layout_of_plain, split_item
from lookback.items.structure import flatten
from lookback.recording.infos import InfoLog, unpacked
from lookback.storage.arrays import ArrayStore, joint_stager, row_writer
from lookback.storage.objects import ObjectList
from tests.plain import plain, scramble
from tests.strategies import nested_spaces

Pair = collections.namedtuple("Pair", "a b")
NUMBERS = st.sampled_from([0, 2**63, 0.5, True, np.int64(3), np.float32(1.5), np.uint8(7), np.array(4), 1j])
ARRAYS = st.sampled_from([np.arange(2), np.ones(2, np.float32), np.ones((1, 2)), np.arange(2, dtype=">i8"), [1, 2]])
ITEMS = st.recursive(
    NUMBERS | ARRAYS | st.sampled_from(["text", None]),
    lambda inner: (
        st.tuples(inner) | st.builds(Pair, inner, inner) | st.dictionaries(st.sampled_from(["a", 1]), inner, max_size=2)
    ),
    max_leaves=2,
)
PAIRS = ITEMS.flatmap(lambda item: st.tuples(st.just(item), st.just(item) | ITEMS))


def in_general(layout, item):
    """The values and dtypes of the item's leaves as the general way stores them, or None if that refuses it."""
    try:
        stored = ArrayStore.zeros(layout, 0).extended(layout.split_item(item, "item"), 1)
        return [(plain(leaf), leaf.dtype) for leaf in stored.leaves()]
    except ValueError:
        return None


@given(nested_spaces())
def test_an_item_is_built_and_read_back_as_it_was(space):
    item = space.sample()
    layout, leaves = split_item(item, space, "item")
    assert flatten(layout.structure, layout.build(range(len(leaves))), "item") == list(range(len(leaves)))
    scramble(layout.read(leaves, 0))
    assert plain(layout.read(leaves, 0)) == plain(item)


@given(PAIRS)
def test_each_writer_stores_what_the_general_way_would_or_gives_up(pair):
    layout, item = split_item(pair[0], None, "item")[0], pair[1]
    alone, first, second = (ArrayStore.zeros(layout, 1).resized(0) for _ in range(3))
    is_written = alone.stage(item)
    stage = joint_stager([first, second], infos := ObjectList([], 0))
    # An item of no leaves has no spare rows to write to.
    assert stage(first, second, infos, item, item, {}) == (is_written if layout.leaves else None)
    assert stage(second, first, infos, item, item, {}) is None
    if is_written:
        for store in (alone, first, second):
            assert [(plain(leaf), leaf.dtype) for leaf in store.view(slice(1))] == in_general(layout, item)


@given(PAIRS)
def test_the_splitter_gives_the_leaves_that_the_general_way_would_or_gives_up(pair):
    layout, item = split_item(pair[0], None, "item")[0], pair[1]
    shapes = {"x": (layout.structure, layout.leaves)}
    found = accessors.splitter(shapes, False)({"x": item}, None)
    if found is not None:
        assert [(plain(leaf), leaf.dtype) for leaf in found["x"]] == in_general(layout, item)
        assert plain(accessors.splitter(shapes, True)({"x": layout.build(found["x"])}, 1)) == plain(found)
        assert accessors.splitter(shapes, False)({"x": item, "y": 0}, None) is None
        assert not layout.leaves or accessors.splitter(shapes, True)({"x": layout.build(found["x"])}, 2) is None
    assert found is not None or item is not pair[0] or layout.has_objects or ">i8" in repr(item)


def test_a_usual_item_takes_the_fast_way():
    item = {"x": np.zeros(3, np.float32), "n": 1}
    assert ArrayStore.zeros(split_item(item, None, "item")[0], 1).resized(0).stage(item)


def test_keys_reach_the_generated_code_as_values():
    item = {"'] + 1 / 0 #\n": 1}
    layout, leaves = split_item(item, None, "item")
    assert layout.read(leaves, 0) == item


@given(PAIRS, st.sampled_from([None, 1]))
def test_the_row_writer_stores_what_the_general_way_would_or_gives_up(pair, rows):
    layout, item = split_item(pair[0], None, "item")[0], pair[1]
    expected, stores = in_general(layout, item), [ArrayStore.zeros(layout, 2) for _ in range(2)]
    value = layout.build(layout.split_item(item, "item")) if rows and expected is not None else item
    write = row_writer(stores[:1], {"x": stores[1]}, rows is not None)
    if write(slice(1, 2) if rows else 1, rows, value, {"x": value}) and (expected or not rows):
        for store in stores:
            assert [(plain(leaf), leaf.dtype) for leaf in store.view(slice(1, 2))] == expected


@given(PAIRS)
def test_the_layout_of_a_plain_item_is_what_the_general_way_gives(pair):
    assert all(layout_of_plain(item, None) in (None, split_item(item, None, "item")[0]) for item in pair)


COLUMNS = st.sampled_from(
    [
        *(np.arange(2).astype(dtype) for dtype in ("?", "u1", "i4", "l", "q", "f4", "f8", ">f8", "M8[s]", "O")),
        *(np.arange(4.0)[::2], np.arange(2.0)[::-1], np.arange(3.0), np.ones((2, 1)), np.array(1.0), [0.0, 1.0]),
        *(b"ab", None, 1.0),
    ]
)


@given(st.sampled_from(["?", "i4", "i8", "f4", "f8"]), COLUMNS)
def test_the_row_writer_takes_only_a_column_of_the_stored_dtype_and_length(dtype, column):
    store = ArrayStore.zeros(split_item(np.zeros((), dtype), None, "item")[0], 4)
    is_written = row_writer([store], {}, True)(slice(1, 3), 2, column, {})
    if is_written:
        assert (np.asarray(column).dtype, np.shape(column)) == (dtype, (2,))
    assert store.leaves()[0].tolist() == [0, *(column if is_written else [0, 0]), 0]
    assert row_writer([store], {}, True)(slice(1, 3), 2, np.ones(2, dtype), {})


@given(st.lists(st.tuples(COLUMNS, COLUMNS, st.integers(1, 4)), max_size=4))
def test_infos_that_are_kept_as_bytes_read_back_as_copies_do(runs):
    log = InfoLog(2)
    calls = [{"a": first, "b": second} for first, second, repeats in runs for _ in range(repeats)]
    for info, first_id in [(info, log.add(info, 2)) for info in calls]:
        assert repr(log.infos(first_id + np.arange(2))) == repr(unpacked(info, 2))
