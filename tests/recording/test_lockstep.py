"""The fast path into a replay buffer leaves the same ring as the general way."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lookback
from lookback.recording.lockstep import Lockstep
from tests.plain import plain


def filled(seed, envs, capacity, mode, chance=0.02):
    """A buffer that two collectors have shared, and what they know."""
    rng, replay = np.random.default_rng(seed), lookback.ReplayBuffer(capacity, alpha=1, seed=0)
    collectors = [lookback.Collector(envs, autoreset_mode=mode, lookback=1, into=replay) for _ in range(2)]

    def observations():
        return {"x": rng.random((envs, 2), np.float32), "n": rng.integers(9, size=envs)}

    for collector in collectors:
        collector.reset(observations())
    for call in range(120):
        collector = collectors[call // 25 % 2]
        if rng.random() < 0.03:
            collector.reset(observations())
        final_obs = observations() if mode == "SameStep" else None
        flags = rng.random((2, envs)) < chance
        value = np.full(envs, 0.5 if call == 90 else call)  # It widens the field.
        collector.step(rng.random(envs), observations(), rng.random(envs), *flags, final_obs=final_obs, value=value)
        if len(replay) and call % 7 == 0:
            replay.update_priorities(replay.ids()[-1:], [call + 1.0])
    ring = replay._ring
    links = [ring.next, ring.prev, ring.t, ring.episodes, ring.priorities.masses, list(ring.free)]
    return plain([replay[:], links, [[own.t, own.window(2), own.stats()] for own in collectors]])


@given(
    st.integers(0, 999),
    st.sampled_from([1, 2, 3, 40]),
    st.sampled_from([1, 3, 7, 40, 999]),
    st.sampled_from(["SameStep", "NextStep"]),
    st.sampled_from([0.02, 0.2, 0.8]),
)
def test_it_equals_the_general_way(seed, envs, capacity, mode, chance):
    arguments = seed, envs, capacity, mode, chance
    with mock.patch.object(Lockstep, "can_serve", return_value=False):
        expected = filled(*arguments)
    assert filled(*arguments) == expected


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
@pytest.mark.parametrize("envs", [1, 3])
def test_that_comparison_has_most_calls_on_the_fast_path_even_with_many_ends(envs, mode):
    taken, plan = [], Lockstep.plan

    def counting(*arguments):
        taken.append(write := plan(*arguments))
        return write

    with mock.patch.object(Lockstep, "plan", counting):
        filled(0, envs, 999, mode, 0.1)
    assert sum(write is not None for write in taken) > 80
