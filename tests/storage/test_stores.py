"""Every kind of store keeps the one interface."""

import numpy as np
import pytest

from lookback.items.layout import layout_of_item
from lookback.storage.arrays import ArrayStore
from lookback.storage.compressed import CompressedStore
from lookback.storage.joined import JoinedStore
from tests.plain import plain

LAYOUT = layout_of_item({"x": np.zeros(2, np.uint8), "name": "text", "frame": np.zeros(1000, np.uint8)})
KINDS = {
    "compressed": lambda: CompressedStore.zeros(LAYOUT, 5),
    "arrays": lambda: ArrayStore.zeros(LAYOUT, 5),
    "joined": lambda: JoinedStore(ArrayStore.zeros(LAYOUT, 3), ArrayStore.zeros(LAYOUT, 2)),
}


def leaves(*numbers):
    pairs = np.uint8([[n, n] for n in numbers])
    return [pairs, np.array([str(n) for n in numbers], object), pairs.repeat(500, 1)]


@pytest.fixture(params=KINDS)
def store(request):
    store = KINDS[request.param]()
    store.put(slice(0, 2), leaves(10, 11))
    store.put(np.array([4, 2, 3]), leaves(14, 12, 13))
    return store


def test_it_gives_back_what_was_put(store):
    assert plain(store.take(np.array([4, 0, 4]))) == plain(leaves(14, 10, 14))
    assert plain(store.view(slice(1, 5, 2))) == plain(leaves(11, 13))
    assert [leaf.shape for leaf in store.take(np.zeros((0, 3), int))] == [(0, 3, 2), (0, 3), (0, 3, 1000)]


def test_gathered_items_are_the_callers_and_blanks_are_zero(store):
    rows = np.array([[-1, 3]])
    found = store.gather(rows, np.flatnonzero(rows < 0))
    assert plain(found) == {"x": [[[0, 0], [13, 13]]], "name": [[0, "13"]], "frame": [[[0] * 1000, [13] * 1000]]}
    found["x"][:] = 9
    assert plain(store.view(slice(5))) == plain(leaves(10, 11, 12, 13, 14))


def test_it_grows_and_widens_into_a_new_store(store):
    wide = [np.array([[300, 0]]), np.array(["new"], object), np.full((1, 1000), 0.5)]
    new = store.grown(7).cast(store.layout_for(wide))
    new.put(np.array([6]), wide)
    assert plain(new.view(slice(4, 7))[0]) == [[14, 14], [0, 0], [300, 0]]
    assert plain(new.view(slice(4, 7))[2]) == [[14] * 1000, [0] * 1000, [0.5] * 1000]
    assert (store.size, store.layout, new.size) == (5, LAYOUT, 7)
    assert new.nbytes > store.nbytes > LAYOUT.item_bytes
