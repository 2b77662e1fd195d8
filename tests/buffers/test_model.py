"""Every buffer operation, against a plain list."""

import copy
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from lookback import InfiniteLookbackBuffer as Buffer
from tests.plain import plain, rows, scramble
from tests.strategies import INDEX, INDICES, nested_spaces


def positions(indices, size, lookback, neg, padded):
    def place(index):
        return index + (lookback if index >= 0 or neg else size)

    if isinstance(indices, (int, list)):
        found = [place(index) for index in np.atleast_1d(indices).astype(int).tolist()]
        if not padded and not all(0 <= position < size for position in found):
            raise IndexError
        return found
    indices = indices or slice(None)
    step = indices.step or 1
    start, stop = (lookback, size) if step > 0 else (size - 1, lookback - 1)
    start, stop = (
        edge if bound is None else place(bound) for edge, bound in ((start, indices.start), (stop, indices.stop))
    )
    if (
        padded
        and indices.step is None
        and None not in (indices.start, indices.stop)
        and (start < 0 or stop >= size)
        and start > stop
    ):
        return [-1] * (start - stop)
    if not padded:
        low, high = (0, size) if step > 0 else (-1, size - 1)
        start, stop = min(max(start, low), high), min(max(stop, low), high)
    return list(range(start, stop, step))


def expected_item(space, item, fill, one_hot):
    """`item` is None for padding."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        keys = list(space.spaces) if isinstance(space, spaces.Dict) else range(len(space))
        parts = {key: expected_item(space[key], None if item is None else item[key], fill, one_hot) for key in keys}
        return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
    if one_hot and isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        return [fill] * spaces.flatdim(space) if item is None else plain(spaces.flatten(space, item))
    return plain(np.full(space.shape or (), fill) if item is None else item)


class BufferMachine(RuleBasedStateMachine):
    @initialize(space=nested_spaces(), count=st.integers(0, 5), lookback=st.integers(0, 6))
    def start(self, space, count, lookback):
        self.space, self.items, self.lookback, self.finalized = space, [], min(lookback, count), False
        self.buffer = Buffer(self.new(count, self.items), lookback, space)
        self.left_behind = []

    def new(self, count, into):
        items = [self.space.sample() for _ in range(count)]
        into += copy.deepcopy(items)
        return items

    def as_batch(self, items):
        batch = Buffer(items, space=self.space)
        batch.finalize()
        return batch.get()

    @rule()
    def finalize(self):
        self.buffer.finalize()
        self.finalized = True

    @rule()
    def append(self):
        (item,) = self.new(1, self.items)
        self.buffer.append(item)
        scramble(item)

    @rule(count=st.integers(0, 3), form=st.sampled_from(["list", "batch", "buffer", "plus"]))
    def extend(self, count, form):
        items = self.new(count, self.items)
        given = self.as_batch(items) if form == "batch" else items
        if form == "buffer":
            self.buffer.concat(Buffer([self.space.sample(), *items], 1, self.space))
        elif form == "plus":
            self.buffer = self.buffer + given
        else:
            self.buffer.extend(given)
        scramble(given)

    @rule(index=INDEX)
    def pop(self, index):
        position = index + (self.lookback if index >= 0 else len(self.items))
        if self.lookback <= position < len(self.items):
            assert plain(self.buffer.pop(index)) == plain(self.items.pop(position))
        else:
            with pytest.raises(IndexError):
                self.buffer.pop(index)

    @rule(
        indices=INDICES,
        neg=st.booleans(),
        fill=st.sampled_from([None, 0, -1, 0.5]),
        one_hot=st.booleans(),
        own=st.booleans(),
    )
    def get(self, indices, neg, fill, one_hot, own):
        options = {"neg_index_as_lookback": neg, "fill": fill, "one_hot_discrete": one_hot, "copy": own}
        try:
            places = positions(indices, len(self.items), self.lookback, neg, fill is not None)
        except IndexError:
            with pytest.raises(IndexError):
                self.buffer.get(indices, **options)
            return
        items = [self.items[p] if 0 <= p < len(self.items) else None for p in places]
        found = self.buffer.get(indices, **options)
        expected = [expected_item(self.space, item, fill, one_hot) for item in items]
        assert ([plain(found)] if isinstance(indices, int) else rows(found)) == expected
        assert isinstance(indices, int) or isinstance(found, list) != self.finalized
        scramble(found)

    @rule(indices=INDICES, neg=st.booleans(), batched=st.booleans(), surplus=st.sampled_from([0, 0, 1]))
    def set(self, indices, neg, batched, surplus):
        try:
            places = positions(indices, len(self.items), self.lookback, neg, False)
        except IndexError:
            places, surplus = [], 1
        else:
            surplus = 0 if isinstance(indices, int) else surplus
        kept = []
        items = self.new(len(places) + surplus, kept)
        given = items[0] if isinstance(indices, int) else self.as_batch(items) if batched else items
        if surplus:
            with pytest.raises(IndexError):
                self.buffer.set(given, at_indices=indices, neg_index_as_lookback=neg)
            return
        self.buffer.set(given, at_indices=indices, neg_index_as_lookback=neg)
        scramble(given)
        for position, item in zip(places, kept, strict=True):
            self.items[position] = item

    @rule(how=st.sampled_from(["state", "set_state", "fork", "pickle", "deepcopy"]), go_on_with_copy=st.booleans())
    def duplicate(self, how, go_on_with_copy):
        state, other = self.buffer.get_state(), Buffer([1, 2])
        other.set_state(state)
        other = {
            "state": lambda: Buffer.from_state(state),
            "set_state": lambda: other,
            "fork": self.buffer.fork,
            "pickle": lambda: pickle.loads(pickle.dumps(self.buffer)),
            "deepcopy": lambda: copy.deepcopy(self.buffer),
        }[how]()
        scramble(state)
        assert other == self.buffer
        if go_on_with_copy:
            self.buffer, other = other, self.buffer
        self.left_behind.append((other, plain(self.items)))

    @invariant()
    def holds_the_list(self):
        assert rows(self.buffer.data) == plain(self.items)
        assert plain(list(self.buffer)) == plain(self.items[self.lookback :])
        assert (self.buffer.lookback, self.buffer.finalized) == (self.lookback, self.finalized)
        assert (len(self.buffer), self.buffer.len_incl_lookback()) == (len(self.items) - self.lookback, len(self.items))
        for other, items in self.left_behind[-2:]:
            assert rows(other.data) == items


TestBuffer = BufferMachine.TestCase
