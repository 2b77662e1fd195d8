import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from lookback import SingleAgentEpisode, sequences, transitions
from tests.plain import plain, rows, scramble, steps_of
from tests.strategies import multi_played, multi_trace, played, traces


def numbered(first, steps, **options):
    """Observation, action and reward of a step are all its number."""
    numbers = list(range(first, first + steps))
    return SingleAgentEpisode(
        observations=[*numbers, first + steps], actions=numbers, rewards=numbers, len_lookback_buffer=0, **options
    )


@given(traces(), st.integers(0, 7), st.booleans())
def test_transitions_are_the_episodes_steps(trace, split, finalized):
    episode = played(trace).finalize() if finalized else played(trace)
    expected, batch = (
        steps_of(episode),
        transitions([episode[:split], episode.slice(slice(split, None), len_lookback_buffer=2)]),
    )
    assert (rows(batch["obs"]), rows(batch["next_obs"])) == (expected["obs"][:-1], expected["obs"][1:])
    assert all(rows(batch[key]) == expected[key] for key in ("action", "reward", *episode.extra_model_outputs))
    assert plain((batch["terminated"].sum(), batch["truncated"][-1:].sum())) == expected["flags"]
    assert batch["reward"].dtype == np.float32
    scramble(batch)
    assert steps_of(episode) == expected


@given(
    st.integers(1, 9),
    st.integers(0, 8),
    st.integers(1, 4),
    st.integers(0, 3),
    st.integers(1, 3),
    st.integers(0, 3),
    st.booleans(),
)
def test_sequences_equal_a_plain_loop(steps, split, length, burn_in, stack, spare, repeat):
    whole, split, back = numbered(1, steps, truncated=True), min(split, steps), stack - 1 + spare
    chunks = [whole[:split], whole.slice(slice(split, None), len_lookback_buffer=back)]
    batch, expected = sequences(chunks, length, burn_in=burn_in, stack=stack, pad="repeat" if repeat else "zeros"), []
    for chunk in chunks:
        earliest = 0 if chunk.t_started <= back else chunk.t_started - spare
        for start in range(chunk.t_started, chunk.t, length):
            times = range(start - burn_in, start + length + 1)
            valid = [earliest <= t < chunk.t for t in times[:-1]]
            frames = [
                [max(t + 1 - age, int(repeat)) * (earliest <= t <= chunk.t) for age in range(stack)][::-1]
                for t in times
            ]
            numbers = [(t + 1) * real for t, real in zip(times, valid, strict=False)]
            expected.append(
                {
                    "obs": frames if stack > 1 else [frame for (frame,) in frames],
                    "action": numbers,
                    "reward": numbers,
                    "terminated": [False] * len(valid),
                    "truncated": [number == steps for number in numbers],
                    "valid": valid,
                    "mask": [real and t >= start for t, real in zip(times, valid, strict=False)],
                }
            )
    assert rows(batch) == expected
    assert batch["action"][batch["mask"]].tolist() == list(range(1, steps + 1))


def test_a_stack_needs_lookback_unless_the_episode_is_younger():
    whole = numbered(1, 6)
    assert plain(transitions(whole.slice(slice(1, 2), len_lookback_buffer=1), stack=4)["obs"]) == [[0, 0, 1, 2]]
    with pytest.raises(ValueError, match="stack=4 needs a lookback of 3, found 2"):
        transitions(whole.slice(slice(4, 6), len_lookback_buffer=2), stack=4)


def test_no_steps_give_an_empty_batch_with_the_spaces_shapes():
    assert transitions(SingleAgentEpisode(observation_space=spaces.Box(0, 1, (3,))), stack=2)["obs"].shape == (0, 2, 3)
    assert sequences([], 4)["mask"].shape == (0, 4)


def test_multi_agent_batches_have_the_agent_index():
    episode = next(
        e
        for e in map(multi_played, map(multi_trace, range(99)))
        if sum(len(o) > 1 for o in e.agent_episodes.values()) > 2
    )
    order = list(episode.agent_episodes)
    for agent_ids in (None, order[::-1][:2], order[0]):
        batch = transitions([episode], agent_ids=agent_ids)
        for index, agent in enumerate(agent_ids or order):
            assert plain(batch["action"][batch["agent_index"] == index]) == episode.agent_episodes[agent].get_actions()
    with pytest.warns(UserWarning, match="none of"):
        transitions(episode, agent_ids=["z"])
    assert sequences(episode, 99)["agent_index"].tolist() == [
        i for i, own in enumerate(episode.agent_episodes.values()) if len(own)
    ]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: transitions(numbered(0, 1, extra_model_outputs={"mask": [1]})), ValueError, "cannot be named 'mask'"),
        (lambda: transitions([numbered(0, 1), numbered(0, 1, extra_model_outputs={"v": [1]})]), ValueError, "'v'"),
        (
            lambda: transitions(
                [
                    numbered(0, 1),
                    SingleAgentEpisode(observations=[[0], [1]], actions=[0], rewards=[0], len_lookback_buffer=0),
                ]
            ),
            ValueError,
            "expected shape",
        ),
        (lambda: transitions(numbered(0, 1), pad="edge"), ValueError, "'zeros' or 'repeat'"),
        (lambda: transitions(numbered(0, 1), stack=10**9), ValueError, "at most"),
        (lambda: sequences(numbered(0, 1), 10**9), ValueError, "at most"),
        (lambda: sequences([numbered(0, 1)] * 5, 900_000), ValueError, "at most"),
        (
            lambda: transitions(
                SingleAgentEpisode(observations=[0, 1], actions=[0], rewards=[None], len_lookback_buffer=0)
            ),
            TypeError,
            "rewards",
        ),
        (lambda: sequences(numbered(0, 1), 0), ValueError, "length"),
        (lambda: transitions({"obs": 1}), TypeError, "expected an episode"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
