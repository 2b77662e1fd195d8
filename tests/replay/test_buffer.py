import contextlib
import copy
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import lookback
from lookback import ReplayBuffer, SingleAgentEpisode
from lookback.errors import EpisodeError
from tests.envs import MODES, Counting, Sampling, advance, vector
from tests.interrupts import traced
from tests.plain import plain, rows, steps_of
from tests.strategies import VARYING, multi_played, multi_trace, played, traces


def episode_of(rewards, first=0, id_=None, **options):
    observations = list(range(first, first + len(rewards) + 1))
    return SingleAgentEpisode(
        id_, observations=observations, actions=[0] * len(rewards), rewards=rewards, len_lookback_buffer=0, **options
    )


def filled(capacity, *episodes, **options):
    replay = ReplayBuffer(capacity, seed=0, **options)
    replay.add(episodes)
    return replay


def assert_drawn_as(ids, expected):
    """A chi-squared test, with Wilson and Hilferty's bound for p = 0.001."""
    assert set(ids) <= set(expected)
    counts = np.bincount(ids, minlength=max(expected) + 1)[list(expected)]
    wanted, freedom = np.array(list(expected.values())) * len(ids) / sum(expected.values()), len(expected) - 1
    assert ((counts - wanted) ** 2 / wanted).sum() < freedom * (
        1 - 2 / (9 * freedom) + 3.09 * (2 / (9 * freedom)) ** 0.5
    ) ** 3


def test_an_n_step_window_stops_at_a_truncation():
    replay = filled(9, episode_of([1, 2], truncated=True), episode_of([100], 20))
    row = rows(replay.get([0], n_step=3, gamma=0.5))[0]
    assert (row["reward"], row["discount"], row["next_obs"], row["truncated"]) == (2, 0.25, 2, True)


def test_an_n_step_window_stops_at_the_newest_step():
    row = rows(filled(4, episode_of([1, 2, 3, 4, 5, 6])).get([4], n_step=3, gamma=0.5))[0]
    assert (row["reward"], row["discount"]) == (8, 0.25)


@pytest.mark.parametrize(("terminated", "target"), [(False, 10), (True, 1)])
def test_the_target_bootstraps_unless_terminated(terminated, target):
    batch = filled(9, episode_of([1], 9, truncated=True, terminated=terminated), episode_of([100])).get(
        [0], n_step=2, gamma=0.9
    )
    assert batch["reward"] + batch["discount"] * batch["next_obs"] == pytest.approx([target])


def test_summed_fields_are_summed_and_others_are_the_first_steps():
    replay = filled(9, episode_of([0, 0, 0], extra_model_outputs={"cost": [4, 4, 4], "logp": [1, 2, 3]}))
    batch = replay.get([0], n_step=3, gamma=0.5, summed=["cost"])
    assert plain((batch["cost"], batch["logp"])) == ([7], [1])


def test_an_infinite_reward_does_not_leak_into_other_windows():
    assert plain(
        filled(9, episode_of([1, np.inf]), episode_of([1, 1, 1])).get([1, 2], n_step=3, gamma=1)["reward"]
    ) == [np.inf, 3]


def test_the_last_step_of_an_episode_leads_to_its_own_last_observation():
    assert plain(filled(9, episode_of([0, 0], 10, truncated=True), episode_of([0], 20)).get([1])["next_obs"]) == [12]


def test_stacking_loses_no_step():
    replay = filled(9, episode_of([0] * 8, terminated=True))
    assert plain(replay.get(replay.ids(), stack=4)["terminated"]) == [False] * 7 + [True]


@given(traces(), st.booleans(), st.booleans())
def test_any_space_comes_back_as_transitions_gives_it(trace, by_step, declared):
    episode, replay = played(trace), ReplayBuffer(9, trace[0] if declared or by_step else None)
    for t, step in enumerate(trace[2] if by_step else ()):
        flags = step.get("terminated", False), step.get("truncated", False)
        replay.add_step(
            episode.get_observations(t),
            step["action"],
            step["reward"],
            step["observation"],
            *flags,
            **step["extra_model_outputs"] or {},
        )
    replay.add([] if by_step else [episode[:2], episode[2:]])
    if len(episode):
        replay = ReplayBuffer.from_state(replay.get_state())
        found, expected = replay.get(replay.ids(), stack=2), lookback.transitions(episode, stack=2)
        assert plain({key: found[key] for key in expected}) == plain(expected)
        assert found["reward"].dtype == found["discount"].dtype == replay.sample(1)["weight"].dtype == np.float32


def test_an_update_for_an_evicted_step_leaves_the_newcomer_alone():
    replay = filled(2, episode_of([0, 0, 0]), alpha=1)
    replay.update_priorities([0], [1e9])
    replay.add(episode_of([0]))
    assert_drawn_as(replay.sample(2000)["id"], {2: 1, 3: 1})


def test_a_new_step_gets_the_highest_priority_with_alpha_applied_once():
    replay = filled(9, episode_of([0]), alpha=0.5)
    replay.update_priorities([0], [16])
    replay.add(episode_of([0]))
    assert_drawn_as(replay.sample(2000)["id"], {0: 1, 1: 1})


@pytest.mark.parametrize("capacity", [2, 100_000])
def test_sums_do_not_drift_and_zero_gets_a_floor(capacity):
    replay = filled(capacity, episode_of([0, 0]), alpha=1)
    replay.update_priorities([0, 1], [1e8, 1]), replay.update_priorities([0], [0])
    assert set(replay.sample(2000)["id"]) == {1}
    replay.update_priorities([1], [0])
    assert set(replay.sample(100)["id"]) == {0, 1}


def test_weights_are_relative_to_the_batchs_largest():
    replay = filled(3, episode_of([0, 0, 0]), alpha=1)
    replay.update_priorities([0, 1, 2], [1, 4, 16])
    batch = next(batch for batch in (replay.sample(2, beta=1) for _ in range(99)) if plain(batch["id"]) == [1, 2])
    assert plain(batch["weight"]) == [1, 0.25]


@pytest.mark.parametrize("alpha", [0, 0.6])
@pytest.mark.parametrize(("capacity", "added"), [(30, 20), (30, 75), (9000, 700), (9000, 20_005)])
def test_draw_frequencies(capacity, added, alpha):
    replay = filled(capacity, *(episode_of([0] * 5) for _ in range(added // 5)), alpha=alpha)
    ids = replay.ids()
    priorities = 1 + ids % 7 + 9 * (ids // 300 % 3)
    replay.update_priorities(ids, priorities)
    masses = dict(zip(ids.tolist(), priorities**alpha, strict=True))
    assert_drawn_as(replay.sample(200_000)["id"], masses)
    assert_drawn_as(
        replay.sample_sequences(50_000, 5, full=True)["id"], {i: m for i, m in masses.items() if i % 5 == 0}
    )


def test_the_one_step_that_can_be_drawn_is_found():
    replay = filled(9000, *(episode_of([0]) for _ in range(3000)), episode_of([0] * 50))
    assert set(replay.sample_sequences(8, 50, full=True)["id"]) == {3000}


def test_the_same_seed_gives_the_same_batches_without_global_state():
    before = np.random.get_state()[1].copy()  # noqa: NPY002
    first, second = (plain(filled(9, episode_of([0] * 9)).sample(20)) for _ in range(2))
    assert first == second
    assert np.array_equal(np.random.get_state()[1], before)  # noqa: NPY002


def test_add_field_reads_as_zeros_for_earlier_steps():
    replay = filled(9, episode_of([0]))
    replay.add_field("cost", 2, np.int8)
    replay.add_step(5, 0, 0, 6, False, False, cost=[1, 2])
    assert (plain(replay.get([0, 1])["cost"]), replay.get([0])["cost"].dtype) == ([[0, 0], [1, 2]], np.int8)


def test_a_dtype_that_nobody_declared_widens():
    replay = ReplayBuffer(9)
    replay.add_step(2**53 + 1, np.uint8(1), 0, 1, False, False)
    replay.add_step(1, 300, 0.5, 0.5, False, False)
    assert [(steps_of(e)["obs"], steps_of(e)["action"]) for e in replay.episodes()] == [([2**53 + 1, 1, 0.5], [1, 300])]


def test_steps_of_several_envs_need_num_envs_from_the_first_on():
    with pytest.raises(ValueError, match=r"terminated: expected shape \(\), found \(1,\).*num_envs="):
        ReplayBuffer(9).add_step(*[np.ones(1)] * 4, np.zeros(1, bool), np.zeros(1, bool))


def test_a_huge_integer_after_many_small_ones_stays_exact():
    replay = ReplayBuffer(9)
    for action in (1, 1, 1, 2**63):
        replay.add_step(0, action, 0.0, 0, False, False)
    assert plain(replay.get([3])["action"]) == [2**63]


@pytest.mark.parametrize("space", VARYING, ids=str)
def test_a_buffer_with_no_spaces_takes_items_of_varying_length_from_a_recorder_also_after_a_fork(space):
    replay = ReplayBuffer(99)
    env = lookback.record(Sampling(copy.deepcopy(space)), into=replay)
    first, after = env.reset(seed=0)[0], env.step(0)[0]
    replay = replay.fork()
    replay.add_step(after, 0, 0.0, first, False, False)
    assert rows(replay.get([0, 1])["obs"]) == plain([first, after])


def test_full_sequences_are_found_without_a_scan(monkeypatch):
    replay = filled(40_000, *(episode_of([0] * 80) for _ in range(500)))
    monkeypatch.delattr("lookback.batches.draws.candidates")
    assert all(replay.sample_sequences(32, 64, full=True)["valid"].all() for _ in range(20))


STEP = {"obs": 2, "action": 0, "reward": 0.0, "next_obs": 3, "terminated": False, "truncated": False, "cost": 0.0}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda r: r.add_step(**STEP | {"obs": [1, 2]}), ValueError, r"^obs: expected shape \(\), found \(2,\)"),
        (
            lambda r: r.add_step(**STEP | {"next_obs": 0.5}),
            ValueError,
            "next_obs: expected a value that int64 holds, found 0.5",
        ),
        (
            lambda r: r.add_step(**STEP | {"action": 0.5, "reward": 1e300}),
            ValueError,
            "reward: expected a value that float32",
        ),
        (lambda r: r.add_step(**STEP | {"terminated": 2}), ValueError, "terminated"),
        (lambda r: r.add_step(**STEP | {"other": 1}), ValueError, "'other' is unknown"),
        (lambda r: r.add_step(**STEP | {"weight": 1}), ValueError, "cannot be named 'weight'"),
        (lambda r: r.add_step(**STEP, first=False), ValueError, "not its previous next_obs"),
        (lambda r: r.add_step(**STEP, mask=[1]), ValueError, "mask: expected a boolean"),
        (lambda r: r.add(episode_of([0])), ValueError, "'cost' is missing"),
        (lambda r: r.add([costly(1, "new"), costly(1, "id", t_started=3)]), EpisodeError, "overlap steps 1 to 3"),
        (lambda r: r.add([costly(1, "new")] * 2), EpisodeError, "overlap"),
        (lambda r: r.add(costly(1, "id", t_started=4)), EpisodeError, "first observation differs"),
        (lambda r: r.add(costly(0, "id", t_started=4, truncated=True)), EpisodeError, "first observation differs"),
        (lambda r: r.sample_sequences(5, 400_000), ValueError, "at most"),
        (lambda r: r.add([1]), TypeError, "expected an episode"),
        (lambda r: r.add_field("cost"), ValueError, "exists already"),
        (lambda r: r.update_priorities([1, 2], [5, np.nan]), ValueError, "found nan"),
        (lambda r: r.update_priorities([1, 2], [5, np.inf]), ValueError, "found inf"),
        (lambda r: r.update_priorities([1, 2], [5, -1]), ValueError, "found -1"),
        (lambda r: r.update_priorities([1, 2], [5]), ValueError, r"expected shape \(2,\)"),
        (lambda r: r.update_priorities([1, 99], [5, 5]), KeyError, "step 99"),
        (lambda r: r.get([0]), KeyError, "step 0 is not stored; steps 1 to 4 are"),
        (lambda r: r.get([1.0]), TypeError, "ids"),
        (lambda r: r.sample(0), ValueError, "batch_size"),
        (lambda r: r.sample(1, summed="cost"), TypeError, "list of field names"),
        (lambda r: r.sample(1, summed=["nope"]), ValueError, "found 'nope'"),
        (lambda r: r.sample_sequences(1, 9, full=True), ValueError, "as full=True asks"),
        (lambda r: r.sample_sequences(1, 10**9), ValueError, "at most"),
        (lambda r: r.set_state({"capacity": 1}), ValueError, "it lacks"),
        (lambda r: ReplayBuffer(1).sample(1), ValueError, "empty"),
    ],
)
def test_bad_input_leaves_the_buffer_as_it_was(call, error, message):
    replay = filled(4, costly(4, "id"), observation_space=spaces.Discrete(99), alpha=1)
    replay.add_step(**STEP | {"next_obs": 9})
    before = replay.fork()
    with pytest.raises(error, match=message):
        call(replay)
    assert replay == before
    assert replay.get([1])["action"].dtype == np.int64


def costly(steps, id_, **options):
    return episode_of([0] * steps, 0, id_, extra_model_outputs={"cost": [0.0] * steps}, **options)


def test_a_chunk_may_come_again_once_its_steps_are_evicted():
    replay = filled(2, costly(4, "id"))
    replay.add(costly(2, "id"))
    assert [(e.id_, e.t_started, len(e)) for e in replay.episodes()] == [("id", 0, 2)]


@pytest.mark.parametrize("seed", range(150))
def test_multi_agent_chunks_add_up_to_the_agents_steps_late_rewards_included(seed):
    trace, replay = multi_trace(seed), ReplayBuffer(99)
    chunk = multi_played(trace, steps=0)
    for step in trace[1]:
        chunk = chunk.cut()
        chunk.add_env_step(**step)
        replay.add(chunk)
    expected = {own.id_: own for own in multi_played(trace).agent_episodes.values() if len(own)}
    found = {own.id_: own for own in replay.episodes()}
    assert found.keys() == expected.keys()
    for id_, own in found.items():
        mine, theirs = steps_of(own), steps_of(expected[id_])
        assert all(mine[key] == theirs[key] for key in ("obs", "action", "reward", "flags"))


@pytest.mark.parametrize("mode", [None, *MODES], ids=str)
def test_recording_into_a_buffer_equals_draining(mode):
    makers, replay = [partial(Counting, lengths) for lengths in ([1, 4, 90], [3, 2])], ReplayBuffer(999)
    direct, drained = (
        lookback.record(vector(makers, mode) if mode else makers[0](), into=into, lookback=2, info_fields=["cost"])
        for into in (replay, None)
    )
    for call in range(200):
        for env in (direct, drained):
            if call in (0, 150):
                env.reset(seed=call)
            if mode:
                advance(env, [call % 3, 1], v=[call, -call])
            elif any(env.step(call % 3, v=call)[2:4]):
                env.reset()
        assert plain(direct.window(3)) == plain(drained.window(3))
    found, expected = (
        sorted(repr(sorted((steps_of(e) | {"info": 0}).items())) for e in es)
        for es in (replay.episodes(), drained.drain())
    )
    assert found == expected
    assert plain(direct.stats()) == plain(drained.stats())
    with pytest.raises(EpisodeError, match="nothing to drain"):
        direct.drain()


def test_a_recorder_checks_the_buffers_fields_before_it_steps_and_outlives_set_state():
    replay = ReplayBuffer(9, action_space=spaces.Discrete(3))
    env, empty = lookback.record(Counting([9]), into=replay), replay.get_state()
    env.reset()
    with pytest.raises(ValueError, match="int64 holds"):
        env.step(0.5)
    env.step(0), env.step(0), replay.set_state(empty), env.step(1)
    assert (env.unwrapped.calls, [(e.t_started, len(e)) for e in replay.episodes()]) == (3, [(2, 1)])


def test_on_pong_sampled_stacks_equal_what_the_agent_saw():
    gymnasium.register_envs(pytest.importorskip("ale_py"))
    make = partial(gymnasium.make, "ALE/Pong-v5", obs_type="grayscale", max_episode_steps=40)
    replay, before, after = ReplayBuffer(150, seed=0), [], []
    with contextlib.closing(lookback.record(vector([make] * 2), into=replay, lookback=3)) as env:
        env.reset(seed=0), env.action_space.seed(0)
        for call in range(130):
            before.append(env.window(4))
            env.step(env.action_space.sample(), row=2 * call + np.arange(2))
            after.append(env.window(4))
    batch = replay.sample(300, stack=4)
    assert np.array_equal(batch["obs"], np.concatenate(before)[batch["row"]])
    assert np.array_equal(batch["next_obs"], np.concatenate(after)[batch["row"]])


def test_an_observation_is_stored_once():
    replay = ReplayBuffer(5000, spaces.Box(0, 255, (84, 84), np.uint8))
    for _ in range(12):
        replay.add(
            SingleAgentEpisode(
                observations=np.zeros((501, 84, 84), np.uint8),
                actions=[0] * 500,
                rewards=[0] * 500,
                len_lookback_buffer=0,
            )
        )
    assert replay.nbytes < 1.02 * 5000 * 84 * 84


@pytest.mark.parametrize("way", ["add_step", "into"])
def test_an_episodes_id_outlasts_eviction_and_a_save(way):
    replay, inner = ReplayBuffer(3), Counting([50])
    env, ids = lookback.record(inner, into=replay), set()
    env.reset()
    for t in range(0, 12, 4):
        for step in range(t, t + 4):
            env.step(0) if way == "into" else replay.add_step(step, 0, 0.0, step + 1, False, False)
        ids |= {episode.id_ for buffer in (replay, replay.fork()) for episode in buffer.episodes()}
    assert len(ids) == 1
    env.reset()
    env.step(0) if way == "into" else replay.add_step(99, 0, 0.0, 99, False, False)
    assert replay.episodes()[-1].id_ not in ids


def test_chunks_with_gaps_take_the_same_work_however_many_there_are():
    def work(count):
        replay = filled(9999, *(episode_of([0], 0, "id", t_started=2 * t) for t in range(count)))
        replay.add(episode_of([0], 0, "id", t_started=2 * count))
        lines, chunk = [], episode_of([0], 0, "id", t_started=2 * count + 2)
        traced(lambda: replay.add(chunk), lines.append)
        return len(lines)

    assert work(100) == work(1000)
