import importlib
from collections import Counter

import numpy as np
import pytest
from gymnasium import spaces

import lookback
from lookback.errors import EpisodeError
from tests.plain import joined, plain, steps_of

zoo_tests = pytest.importorskip("pettingzoo.test")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

ENVS = {
    "tictactoe": ("classic.tictactoe_v3", "env", {}),
    "rps": ("classic.rps_v2", "parallel_env", {"max_cycles": 5}),
    "zombies-turns": ("butterfly.knights_archers_zombies_v11", "env", {"max_cycles": 30, "spawn_delay": 2}),
    "zombies-parallel": (
        "butterfly.knights_archers_zombies_v11",
        "parallel_env",
        {"max_cycles": 160, "spawn_delay": 2},
    ),
    "generated-turns": ("test.example_envs.generated_agents_env_v0", "env", {}),
    "generated-parallel": ("test.example_envs.generated_agents_parallel_v0", "parallel_env", {}),
}


def make(name):
    module, function, options = ENVS[name]
    return getattr(importlib.import_module(f"pettingzoo.{module}"), function)(**options)


def play(env, seed, after_step, limit=400):
    """One episode, as a user plays it. Gives each agent's rewards, and the observation and action of each move."""
    rng, paid, moves = np.random.default_rng(seed), Counter(), {}

    def choose(agent, obs):
        mask = obs["action_mask"] if isinstance(obs, dict) else np.ones(env.action_space(agent).n)
        moves.setdefault(agent, []).append((plain(obs), int(rng.choice(np.flatnonzero(mask)))))
        return moves[agent][-1][1]

    first = env.reset(seed=seed)
    if hasattr(env, "agent_iter"):
        for agent in env.agent_iter(limit):
            obs, _, terminated, truncated, _ = env.last()
            env.step(None if terminated or truncated else choose(agent, obs), v=0.5)
            paid.update({} if terminated or truncated else env.rewards)
            after_step()
    else:
        observations = first[0]
        for _ in range(limit):
            actions = {agent: choose(agent, observations[agent]) for agent in env.agents if agent in observations}
            observations, rewards, *_ = env.step(actions, v=dict.fromkeys(actions, 0.5))
            paid.update(rewards)
            after_step()
            if not env.agents:
                break
    return paid, moves


@pytest.mark.parametrize("rate", [0, 0.3, 1])
@pytest.mark.parametrize("name", ENVS)
def test_wherever_drain_cuts_each_agent_has_its_moves_and_its_rewards(name, rate):
    env, rng, chunks = lookback.record(make(name), lookback=2), np.random.default_rng(0), []
    played = [play(env, seed, lambda: chunks.extend(env.drain() if rng.random() < rate else [])) for seed in range(2)]
    env.reset()
    episodes, stats = joined(chunks + env.drain()), env.stats()
    assert plain(stats["length"]) == list(map(len, episodes))
    for number, (episode, (paid, moves)) in enumerate(zip(episodes, played, strict=True)):
        assert episode.is_done
        assert episode.get_return(include_hanging_rewards=True) == pytest.approx(sum(paid.values()))
        for agent, made in moves.items():
            own = steps_of(episode.agent_episodes[agent])
            assert list(zip(own["obs"], own["action"], strict=False)) == made
            assert sum(own["reward"]) == pytest.approx(paid[agent]) == stats["return"][agent][number]
            assert own["v"] == [0.5] * len(made)


@pytest.mark.parametrize("name", ["tictactoe", "generated-turns", "zombies-parallel"])
def test_into_a_replay_buffer_gives_the_same_steps(name):
    replay = lookback.ReplayBuffer(10_000)
    direct, drained = lookback.record(make(name), into=replay), lookback.record(make(name))
    if name == "generated-turns":  # Its agents have observations of several shapes, which one buffer refuses.
        with pytest.raises(ValueError, match="expected shape"):
            play(direct, 0, lambda: None)
        return
    for env in (direct, drained):
        play(env, 0, lambda: None), play(env, 1, lambda: None, limit=3), env.reset()
    expected = [own for episode in drained.drain() for own in episode.agent_episodes.values() if len(own)]
    found, expected = (
        sorted(repr(steps_of(e) | {"info": 0, "reward": plain(np.float32(e.get_rewards()))}) for e in es)
        for es in (replay.episodes(), expected)
    )
    assert found == expected


@pytest.mark.parametrize("name", ENVS)
def test_pettingzoos_own_checks_pass(name):
    env = lookback.record(make(name))
    assert isinstance(env, (lookback.AECRecorder, lookback.ParallelRecorder))
    (zoo_tests.api_test if isinstance(env, lookback.AECRecorder) else zoo_tests.parallel_api_test)(env, num_cycles=40)


def test_windows_and_t_are_by_agent_and_survive_drains():
    env = lookback.record(make("tictactoe"), lookback=2)
    env.reset(seed=0)
    for move in (0, 3, 1, 4):
        env.step(move, v=move / 2), env.drain()
    assert env.t == {"player_1": 2, "player_2": 2}
    assert plain(env.window(2, "action")) == {"player_1": [0, 1], "player_2": [3, 4]}
    assert plain(env.window(2, "v")) == {"player_1": [0, 0.5], "player_2": [1.5, 2]}
    assert {agent: plain(w["observation"].sum((1, 2, 3))) for agent, w in env.window(3).items()} == {
        "player_1": [0, 2, 4],
        "player_2": [0, 1, 3],
    }
    env.step(2, v=0.0)
    assert plain(env.window(1, "reward")) == {"player_1": [1], "player_2": [-1]}
    assert plain(env.stats()) == {"return": {"player_1": [1], "player_2": [-1]}, "length": [5], "env_index": [0]}


@pytest.mark.parametrize("name", ["tictactoe", "rps"])
def test_info_fields_come_from_the_info_that_closes_a_step(name):
    inner = make(name)
    step, count = inner.step, iter(range(1, 99))

    def step_with_cost(action):
        result, cost = step(action), float(next(count))
        for info in (result[4] if result else inner.infos).values():
            info["cost"] = cost
        return result

    inner.step = step_with_cost
    env = lookback.record(inner, info_fields=["cost"], infos=False)
    play(env, 0, lambda: None, limit=3)
    env.reset()
    own = steps_of(next(iter(env.drain()[0].agent_episodes.values())))
    assert (own["cost"], own["info"][1]) == ([2, 0] if name == "tictactoe" else [1, 2, 3], {})


def test_a_step_that_the_replay_buffer_refuses_leaves_the_earlier_ones_to_be_truncated():
    replay = lookback.ReplayBuffer(9, spaces.Discrete(4))
    env = lookback.record(make("rps"), into=replay)
    env.reset(seed=0), env.step(dict.fromkeys(env.agents, 0))
    env.unwrapped.observe = lambda agent: 0.5
    with pytest.raises(ValueError, match="int64 holds"):
        env.step(dict.fromkeys(env.agents, 0))
    env.reset()
    assert plain((replay.get(replay.ids())["truncated"], env.stats()["length"])) == ([True, True], [1])


def test_bad_arguments_are_refused_before_the_env_is_stepped():
    env = lookback.record(make("rps"))
    env.reset(seed=0)
    actions = dict.fromkeys(env.agents, 0)
    with pytest.raises(EpisodeError, match="agent 'nobody'"):
        env.step(actions | {"nobody": 0})
    with pytest.raises(ValueError, match="v: expected a dict with a value for each"):
        env.step(actions, v=1.0)
    assert (env.unwrapped.num_moves, env.drain()) == (0, [])


@pytest.mark.parametrize("into", [False, True])
def test_an_env_that_resets_itself_gives_each_of_its_episodes(into):
    from pettingzoo.classic import tictactoe_v3
    from pettingzoo.utils.wrappers import MultiEpisodeEnv

    replay = lookback.ReplayBuffer(99) if into else None
    env = lookback.record(MultiEpisodeEnv(tictactoe_v3.env(), 3), into=replay)
    env.reset(seed=0)
    for _ in env.agent_iter():
        obs, _, terminated, truncated, _ = env.last()
        env.step(None if terminated or truncated else int(obs["action_mask"].argmax()))
    assert plain(env.stats()) == {
        "return": {"player_1": [1] * 3, "player_2": [-1] * 3},
        "length": [7] * 3,
        "env_index": [0] * 3,
    }
    episodes = replay.episodes() if into else env.drain(packed=True)
    assert [plain(episode["action"]) for episode in episodes] == [[0, 2, 4, 6], [1, 3, 5]] * 3
    assert not episodes[2]["obs"]["observation"][0].any()


def test_stats_keep_the_newest_episodes(monkeypatch):
    from tests.zoo_envs import Adding

    monkeypatch.setattr("lookback.recording.progress.MOST_EPISODES", 3)
    env = lookback.record(Adding(1), into=lookback.ReplayBuffer(9))
    for action in range(9):
        env.reset()
        env.step({"a": action, "b": 0})
    assert len(env.get_recording()["own"]["ended"]) < 6
    assert plain(env.stats()["return"]["a"]) == [6, 7, 8]
