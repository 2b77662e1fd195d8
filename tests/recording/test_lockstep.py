"""The fast path into a replay buffer leaves the same ring as the general way."""

from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import lookback
from lookback.recording.lockstep import Lockstep
from tests.plain import plain


def filled(seed, envs, capacity, mode):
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
        flags = rng.random((2, envs)) < 0.02
        value = np.full(envs, 0.5 if call == 90 else call)  # It widens the field.
        collector.step(rng.random(envs), observations(), rng.random(envs), *flags, final_obs=final_obs, value=value)
        if len(replay) and call % 7 == 0:
            replay.update_priorities(replay.ids()[-1:], [call + 1.0])
    ring = replay._ring
    links = [ring.next, ring.prev, ring.t, ring.episodes, ring.priorities.masses, list(ring.free)]
    return plain([replay[:], links, [[own.t, own.window(2), own.stats()] for own in collectors]])


@given(st.integers(0, 999), st.integers(1, 3), st.sampled_from([1, 3, 7, 40, 999]), st.booleans())
def test_it_equals_the_general_way(seed, envs, capacity, resets_in_step):
    arguments = seed, envs, capacity, "SameStep" if resets_in_step else "NextStep"
    with mock.patch.object(Lockstep, "can_serve", return_value=False):
        expected = filled(*arguments)
    assert filled(*arguments) == expected


def test_that_comparison_has_many_calls_on_the_fast_path():
    taken, plan = [], Lockstep.plan

    def counting(*arguments):
        taken.append(write := plan(*arguments))
        return write

    with mock.patch.object(Lockstep, "plan", counting):
        filled(0, 2, 40, "NextStep")
    assert sum(write is not None for write in taken) > 40
