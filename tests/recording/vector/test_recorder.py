import contextlib
import copy
import gc
import tracemalloc
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate
from gymnasium.wrappers import FrameStackObservation
from gymnasium.wrappers import vector as wrappers

import lookback
from lookback.errors import EpisodeError
from lookback.recording.vector.autoreset import resets_again
from tests.envs import MODES, Counting, Sampling, Scripted, advance, vector
from tests.plain import joined, plain, rows, steps_of
from tests.strategies import VARYING

NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
MAKERS = {
    "counting": [partial(Counting, lengths) for lengths in ([1, 4, 1], [3, 2], [7])],
    **{
        name: [partial(gymnasium.make, name, max_episode_steps=14)] * 3
        for name in ("CartPole-v1", "Pendulum-v1", "FrozenLake-v1")
    },
    "Blackjack-v1": [partial(gymnasium.make, "Blackjack-v1")] * 3,
}


def started(env, **settings):
    env = lookback.record(env, **settings)
    env.reset(seed=0)
    return env


def single_env_episodes(make, seed, actions, mode, resets, resets_twice):
    """What one env gives for these calls, with no recorder. `resets` are the calls that a reset comes before."""
    env, episodes = make(), []

    def reset(**options):
        obs, info = env.reset(**options)
        episodes.append(
            {
                "obs": [plain(obs)],
                "action": [],
                "reward": [],
                "info": [plain(info)],
                "flags": (False, False),
                "call": [],
            }
        )

    reset(seed=seed)
    for call, action in enumerate(actions):
        has_ended = any(episodes[-1]["flags"])
        if call in resets:
            episodes[-1]["flags"] = episodes[-1]["flags"] if has_ended else (False, True)
            reset()
        if has_ended and (call not in resets or resets_twice):
            reset()
            continue
        obs, reward, *flags, info = env.step(action)
        for key, value in {"obs": obs, "action": action, "reward": reward, "info": info, "call": call}.items():
            episodes[-1][key].append(plain(value))
        episodes[-1]["flags"] = tuple(flags)
        if any(flags) and mode is not NEXT:
            reset()
    return [episode for episode in episodes if episode["action"]]


def check_against_single_envs(makers, mode, kind="sync", calls=60, drain=0.2, ignore=(), **settings):
    rng, actions, chunks, resets = np.random.default_rng(0), [], [], [set() for _ in makers]
    with contextlib.closing(started(vector(makers, mode, kind), lookback=2, **settings)) as env:
        env.action_space.seed(0)
        for call in range(calls):
            if call % 17 == 16:
                mask = np.arange(len(makers)) != call % 4
                env.reset(options={"reset_mask": mask})
                for index in np.flatnonzero(mask):
                    resets[index].add(call)
            action = env.action_space.sample()
            actions.append(list(iterate(env.action_space, action)))
            advance(env, action, call=np.full(len(makers), call))
            if rng.random() < drain:
                drained = env.drain(running=rng.random() < 0.5)
                assert [e.custom_data["env_index"] for e in drained] == sorted(
                    e.custom_data["env_index"] for e in drained
                )
                chunks += drained
        chunks += env.drain()
        stats, episodes = env.stats(), joined(chunks)
    for index, make in enumerate(makers):
        expected = single_env_episodes(
            make, index, [action[index] for action in actions], mode, resets[index], resets_again(env, mode)
        )
        found = [steps_of(episode) for episode in episodes if episode.custom_data["env_index"] == index]
        for episode in found + expected:
            episode.update(dict.fromkeys(ignore))
        assert found == expected
        ended = [episode["reward"] for episode in expected if any(episode["flags"])]
        assert plain(stats["length"][stats["env_index"] == index]) == list(map(len, ended))
        assert plain(stats["return"][stats["env_index"] == index]) == pytest.approx(list(map(sum, ended)))
    whole = {episode.id_: episode for episode in episodes}
    for chunk in chunks:
        expected = whole[chunk.id_].slice(slice(chunk.t_started, chunk.t), len_lookback_buffer=2)
        assert chunk._buffers() == expected._buffers()
    return episodes


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sync", "sync-no-copy", "async", "async-shared", "async-shared-no-copy"])
@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("name", MAKERS)
def test_drained_chunks_join_to_what_single_envs_give(name, mode, kind):
    # Gymnasium casts every env's info to the first one's type, and FrozenLake's `prob` is 1 at a reset, else 1/3.
    check_against_single_envs(MAKERS[name], mode, kind, ignore=["info"] * (name == "FrozenLake-v1"))


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("space", [*VARYING[:2], VARYING[4], spaces.Dict(a=VARYING[0], b=spaces.Discrete(3))], ids=str)
def test_observations_that_vary_in_length(space, mode):
    check_against_single_envs([lambda: Sampling(copy.deepcopy(space))] * 2, mode)


def test_a_long_episode_does_not_keep_the_rows_of_the_other_envs_until_its_end():
    long = partial(Scripted, [{"step": 1, "tag": np.zeros(2, "f4")}] * 701, space=Counting().observation_space)
    env = started(vector([long, *[partial(Counting, [5])] * 7]))
    episodes = []
    for _ in range(700):
        env.step([0] * 8)
        episodes += env.drain(running=False)
    assert [len(e) for e in episodes if e.custom_data["env_index"] == 0] == [700]
    assert len(env._collector._rollout.times) < 300 * 8


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_pong_in_a_sync_vector_env(mode):
    gymnasium.register_envs(pytest.importorskip("ale_py"))
    make = partial(gymnasium.make, "ALE/Pong-v5", obs_type="ram", max_episode_steps=9)
    check_against_single_envs([make] * 2, mode, calls=25, ignore=["info"])


@pytest.mark.parametrize("mode", [NEXT, SAME], ids=str)
def test_ales_own_vector_env_equals_one_env_at_a_time(mode):
    make = partial(
        pytest.importorskip("ale_py.vector_env").AtariVectorEnv,
        "pong",
        max_num_frames_per_episode=60,
        img_height=20,
        img_width=20,
    )
    env = started(make(2, autoreset_mode=mode), info_fields=["lives"] if mode is NEXT else [])
    for _ in range(40):
        env.step(np.array([2, 3]))
    episodes = env.drain(running=False)
    for index in range(2):
        alone = make(1, autoreset_mode=NEXT)
        obs, own = alone.reset(seed=index)[0], [e for e in episodes if e.custom_data["env_index"] == index]
        assert len(own) >= 2
        for episode in own:
            frames = [obs[0]] + [alone.step(np.array([2 + index]))[0][0] for _ in range(len(episode))]
            assert np.array_equal(episode.get_observations(), frames)
            assert (episode.is_truncated, episode.get_infos(1)["env_id"]) == (True, index)
            obs = alone.step(np.array([0]))[0]


def test_gymnasiums_own_vectorized_cartpole_has_no_fake_transitions():
    env = started(gymnasium.make_vec("CartPole-v1", 8))
    for _ in range(100):
        env.step(np.ones(8, int))
    batch = lookback.transitions(env.drain())
    assert batch["next_obs"][:, 0] == pytest.approx(batch["obs"][:, 0] + 0.02 * batch["obs"][:, 1], abs=1e-6)
    assert batch["terminated"].sum() > 50


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_under_wrappers_it_stores_what_the_policy_sees(mode):
    inner = wrappers.ClipReward(vector(MAKERS["counting"], mode), 0, 0.25)
    env, plainly = (
        started(wrappers.DictInfoToList(inner), info_fields=["cost"]),
        started(vector(MAKERS["counting"], mode), info_fields=["cost"]),
    )
    for _ in range(12):
        advance(env, [0, 1, 2]), advance(plainly, [0, 1, 2])
    for found, expected in zip(env.drain(), plainly.drain(), strict=True):
        assert steps_of(found) == steps_of(expected) | {"reward": [0.25] * len(found)}


def test_under_normalisation_and_episode_statistics():
    env = lookback.record(
        wrappers.RecordEpisodeStatistics(wrappers.NormalizeObservation(vector(MAKERS["CartPole-v1"])))
    )
    seen = [env.reset(seed=0)[0][0]] + [env.step([1, 1, 1])[0][0] for _ in range(14)]
    first = env.drain()[0]
    assert plain(first.get_observations()) == plain(seen[: len(first) + 1])
    assert [info["episode"]["l"] for info in first.get_infos() if info] == [len(first)]


@pytest.mark.parametrize(("pad", "theirs"), [("zeros", "zero"), ("repeat", "reset")])
@pytest.mark.parametrize("mode", MODES, ids=str)
def test_windows_equal_frame_stack_observation_and_batches_give_them_back(mode, pad, theirs):
    env = lookback.record(vector(MAKERS["counting"], mode), lookback=3)
    stacker = vector(
        [lambda make=make: FrameStackObservation(make(), 4, padding_type=theirs) for make in MAKERS["counting"]], mode
    )
    env.reset(seed=0)
    expected, chunks, seen = stacker.reset(seed=0)[0], [], {}
    for call in range(40):
        assert plain(env.window(4, pad=pad)) == plain(expected)
        seen |= {3 * call + index: window for index, window in enumerate(rows(expected))}
        env.step([0, 1, 2], row=3 * call + np.arange(3))
        expected, _, terminated, truncated, _ = stacker.step([0, 1, 2])
        if mode is DISABLED and (terminated | truncated).any():
            assert plain(env.window(4, pad=pad)) == plain(expected)
            expected = stacker.reset(options={"reset_mask": terminated | truncated})[0]
            env.reset(options={"reset_mask": terminated | truncated})
        chunks += env.drain() if call % 5 == 0 else []
    batch = lookback.transitions(chunks, stack=4, pad=pad)
    assert rows(batch["obs"]) == [seen[row] for row in batch["row"]]


def test_windows_of_actions_are_zero_hot_before_the_start():
    env = started(vector([partial(Scripted, [1, 2, 3], [7, 8, 9]), partial(Scripted, range(9))], SAME), lookback=2)
    assert plain(env.window(1, "action", one_hot_discrete=True)) == [[[0, 0, 0]]] * 2
    for _ in range(3):
        env.step((2, 1))
    assert plain((env.t, env.window(3))) == ([1, 3], [[0, 7, 8], [1, 2, 3]])
    assert plain(env.window(2, "action", one_hot_discrete=True)) == [[[0, 0, 0], [0, 0, 1]], [[0, 1, 0]] * 2]


@pytest.mark.parametrize("kind", ["sync", "async-shared-no-copy"])
def test_shared_memory_does_not_make_obs_equal_next_obs(kind):
    with contextlib.closing(started(vector([Counting] * 2, kind=kind))) as env:
        for _ in range(3):
            env.step([0, 0])
        batch = lookback.transitions(env.drain())
    assert plain((batch["obs"]["step"], batch["next_obs"]["step"])) == ([0, 1, 2] * 2, [1, 2, 3] * 2)


def test_two_envs_of_different_modes_are_each_recorded_in_their_own():
    make = partial(gymnasium.make, "CartPole-v1", max_episode_steps=3)
    bare = {7: vector([make], NEXT), 6: vector([make], SAME)}
    for calls, env in {calls: started(env) for calls, env in bare.items()}.items():
        for _ in range(calls):
            env.step([0])
        assert [len(episode) for episode in env.drain()] == [3, 3]


@pytest.mark.parametrize(("mode", "calls"), [(NEXT, 7), (SAME, 6)], ids=str)
def test_episodes_end_on_their_true_last_observation(mode, calls):
    env = started(vector([Counting], mode))
    for _ in range(calls):
        env.step([0])
    assert [(plain(e.get_observations()["step"]), e.get_return()) for e in env.drain()] == [([0, 1, 2, 3], 3)] * 2


def test_an_info_stays_with_the_env_that_gave_it():
    env = started(vector([partial(Counting, info={}), partial(Counting, info={"x": 1, "_own": 2})]))
    env.step([0, 0])
    assert [episode.get_infos(-1) for episode in env.drain()] == [{}, {"x": 1, "_own": 2}]


def test_step_drain_reset_drain_gives_a_truncated_episode():
    env = started(vector([Counting]))
    env.step([0])
    chunks = env.drain()
    env.reset()
    assert [(len(episode), episode.is_truncated) for episode in joined(chunks + env.drain())] == [(1, True)]


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_info_fields_come_from_the_steps_own_info(mode):
    for episode in check_against_single_envs(
        MAKERS["counting"], mode, ignore=["cost", "deep"], info_fields=["cost", "deep"]
    ):
        found = steps_of(episode)
        assert found["cost"] == [t / 2 for t in range(1, len(episode) + 1)]
        assert found["deep"] == [{"action": action} for action in found["action"]]


def test_an_info_field_may_change_its_dtype_and_a_missing_one_is_an_error():
    env = started(
        vector([partial(Counting, [9], {"cost": 0}), partial(Counting, [9], {"cost": 0.5})]), info_fields=["cost"]
    )
    env.step([0, 0])
    env.unwrapped.envs[0].info = {"cost": 0.5}
    env.step([0, 0])
    env.unwrapped.envs[1].info = {}
    with pytest.raises(ValueError, match="found none in env 1"):
        env.step([0, 0])
    with pytest.raises(EpisodeError, match="must reset all envs"):
        env.reset(options={"reset_mask": np.array([True, False])})
    env.reset()
    found = [(plain(episode["cost"]), episode.is_truncated) for episode in env.drain()]
    assert found == [([0, 0.5], True), ([0.5, 0.5], True)]


@pytest.mark.parametrize(
    ("actions", "extras"),
    [
        ([0, 0], {}),
        ([0, 0], {"v": 1.0}),
        ([0, 0], {"v": np.ones(3)}),
        ([0, 0], {"v": np.ones((2, 1))}),
        ([0, 0], {"v": [1, 2], "w": [1, 2]}),
        ([0], {"v": [1, 2]}),
    ],
)
def test_bad_arguments_are_refused_before_the_env_is_stepped(actions, extras):
    env = started(vector([Counting] * 2))
    env.step([0, 0], v=[1, 2])
    with pytest.raises((ValueError, TypeError), match=r"\b(v|w|actions)\b"):
        env.step(actions, **extras)
    env.step([0, 0], v=[3, 4.5])
    assert env.unwrapped.envs[0].calls == 2
    assert [steps_of(episode)["v"] for episode in env.drain()] == [[1, 3], [2, 4.5]]


def test_a_reset_that_fails_halfway_blocks_recording():
    env = started(vector([Counting] * 2))
    with pytest.raises(gymnasium.error.Error):
        env.reset(seed=[0, -1])
    with pytest.raises(EpisodeError, match="the last call failed"):
        env.step([0, 0])


def test_the_mode_is_never_guessed():
    env = gymnasium.make_vec("CartPole-v1", 2)
    env.metadata = {}
    vars(env).pop("autoreset_mode", None)
    with pytest.raises(ValueError, match="pass autoreset_mode="):
        lookback.record(env)
    assert lookback.record(env, autoreset_mode="NextStep").num_envs == 2
    with pytest.raises(ValueError, match="expected SameStep, which is how this SyncVectorEnv resets, found NextStep"):
        lookback.record(vector([Counting], SAME), autoreset_mode=NEXT)


def test_with_no_autoreset_an_ended_env_must_be_reset():
    env = started(vector([partial(Counting, [1]), Counting], DISABLED))
    env.step([0, 0])
    with pytest.raises(EpisodeError, match=r"envs \[0\] have ended"):
        env.step([0, 0])


@pytest.mark.slow
@pytest.mark.parametrize("into", [False, True])
def test_memory_stays_flat(into):
    env, sizes = started(vector(MAKERS["counting"]), lookback=4, into=lookback.ReplayBuffer(50) if into else None), []
    tracemalloc.start()
    for _ in range(6):
        gc.collect()
        sizes.append(0)
        for call in range(650):
            env.step([0, 0, 0])
            if call % 65 == 0:
                env.stats(), into or env.drain()
            sizes[-1] = max(sizes[-1], tracemalloc.get_traced_memory()[0])  # It rises and falls as the rollout fills.
    tracemalloc.stop()
    # A leak grows in every round. Other threads, such as pytest-xdist's, are traced too and can add to any one round.
    assert np.median(np.diff(sizes)) < 10_000
