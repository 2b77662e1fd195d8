"""A team as one agent, and a replay buffer for each agent."""

import copy
from unittest import mock

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import lookback
from lookback import Episodes, ReplayBuffer
from lookback.errors import EpisodeError
from tests.plain import joined, plain, rows, steps_of
from tests.strategies import FIXED, nested_spaces

zoo = pytest.importorskip("tests.zoo_envs")


def play(env, seed, steps=99, after_step=lambda: None):
    env.reset(seed=seed)
    for t in range(steps):
        if env.agents:
            actions = {agent: 1 + (t + int(agent[-1])) % 3 for agent in env.agents}
            env.step(actions, v={agent: action / 2 for agent, action in actions.items()})
            after_step()
    return env


@given(nested_spaces(FIXED), st.integers(0, 999), st.sampled_from([2, 9, 999]), st.sampled_from([2, 256]))
def test_steps_go_into_replay_as_they_would_in_chunks(space, seed, capacity, most_kept):
    def filled():
        replay = ReplayBuffer(capacity, alpha=1)
        env = lookback.record(zoo.Restless(space), into=replay, info_fields=["cost"], lookback=1)
        for number in range(3):
            play(env, seed + number, 4 + 9 * number)
        lengths = replay.table("episode")["length"]
        return plain([replay.get(replay.ids(), n_step=3, stack=1), lengths, env.t, env.window(2), env.stats()])

    with mock.patch("lookback.recording.multi_agent.replay_writer.AgentsWriter.plan", return_value=None):
        expected = filled()
    with mock.patch("lookback.recording.multi_agent.collector._MOST_KEPT_STEPS", most_kept):
        assert filled() == expected


@given(nested_spaces(FIXED), st.integers(0, 999), st.integers(1, 4))
def test_each_agents_column_is_its_own_episode(space, seed, every):
    team, chunks = lookback.record(zoo.Restless(space), joint=True, state=True, info_fields=["cost"], lookback=1), []
    play(team, seed, after_step=lambda: chunks.extend(team.drain() if team.t % every == 0 else []))
    (whole,) = joined(chunks + team.drain())
    (apart,) = play(lookback.record(zoo.Restless(space), info_fields=["cost"]), seed).drain()
    found = steps_of(whole)
    for index, agent in enumerate(team.possible_agents):
        times = [t for t, acted in enumerate(found["acted"]) if acted[index]]
        if agent not in apart.agent_episodes:
            assert not times and not any(obs["alive"][index] for obs in found["obs"])
            continue
        own, seen = steps_of(apart.agent_episodes[agent]), [*times, times[-1] + 1]
        assert [rows(found["obs"][t]["agents"])[index] for t in seen] == own["obs"]
        assert all([found[key][t][index] for t in times] == own[key] for key in ("action", "reward", "v", "cost"))
        assert [t for t, obs in enumerate(found["obs"]) if obs["alive"][index]] == (times if own["flags"][0] else seen)
        assert all(
            found["action"][t][index] == 1 for t in range(len(whole)) if t not in times
        )  # The start of its space.
    last = [own for agent, own in apart.agent_episodes.items() if found["acted"][-1][int(agent[-1])]]
    assert found["flags"] == ((True, False) if all(own.is_terminated for own in last) else (False, True))
    assert [obs["state"] for obs in found["obs"]] == [[t] for t in range(len(whole) + 1)]
    assert plain(team.stats()["return"]) == [plain(np.sum(found["reward"], 0))]


@given(st.integers(0, 999), st.integers(1, 12), st.sampled_from([list, Episodes]), st.booleans())
def test_each_agents_advantages_are_its_own(seed, steps, kind, has_critic):
    team = play(lookback.record(zoo.Restless(), joint=True), seed, steps)
    together, (apart,) = (
        kind(team.drain() + play(team, seed + 1).drain()),
        play(lookback.record(zoo.Restless()), seed, steps).drain(),
    )
    lookback.add_advantages(
        together, (lambda obs: obs["agents"].sum(-1) + 1) if has_critic else None, gamma=0.9, lam=0.7
    )
    lookback.add_advantages(apart, (lambda obs: obs.sum(-1) + 1) if has_critic else None, gamma=0.9, lam=0.7)
    batch = lookback.transitions(together[0])
    for agent, own in apart.agent_episodes.items():
        for key in ("advantage", "value_target") if len(own) else ():
            column = batch[key][:, int(agent[-1])]
            assert column[batch["acted"][:, int(agent[-1])]] == pytest.approx(
                own.get_extra_model_outputs(key), abs=1e-5
            )
    assert not batch["advantage"][~batch["acted"]].any()


def paid_out_of_turn(joint, cuts=()):
    """The chunks of an episode of `OutOfTurn`, which is drained after these steps and at its end."""
    env, chunks = lookback.record(zoo.OutOfTurn(), joint=joint), []
    env.reset()
    for t, acting in enumerate(zoo.OutOfTurn.ACTING, 1):
        env.step(dict.fromkeys(acting, 0))
        chunks += env.drain() if t in cuts else []
    return chunks + env.drain()


def test_a_sum_runs_on_over_a_step_at_which_an_agent_has_no_observation():
    inner = zoo.OutOfTurn()
    step = inner.step

    def step_that_hides(actions):
        """Only the agents that act next observe, until the end."""
        observations, *rest = step(actions)
        shown = next(upcoming, observations)
        return {agent: observations[agent] for agent in shown}, *rest

    inner.step, upcoming = step_that_hides, iter(zoo.OutOfTurn.ACTING[1:])
    env = lookback.record(inner, joint=True)
    env.reset()
    for acting in zoo.OutOfTurn.ACTING:
        env.step(dict.fromkeys(acting, 0))
    (team,) = env.drain()
    lookback.add_advantages(team, None, gamma=1, lam=1)
    assert team["value_target"][:, 2].tolist() == [15, 0, 12, 8]


def test_a_reward_goes_to_an_agents_own_step():
    (team,) = paid_out_of_turn(joint=True)
    lookback.add_advantages(team, None, gamma=0.5, lam=1)
    assert team["reward"].T.tolist() == [[1, 2, 4, 8]] * 3
    assert team["value_target"].T.tolist() == [[15, 0, 0, 0], [0, 0, 11, 8], [1 + 10 / 2, 0, 6 + 8 / 2, 8]]


@pytest.mark.parametrize("cuts", [(), (1,), (2, 3)])
@pytest.mark.parametrize("critic", [False, True])
def test_that_is_the_step_that_the_plain_recorder_gives_it_to(cuts, critic):
    together, (apart,) = Episodes(paid_out_of_turn(True, cuts)), paid_out_of_turn(False)
    lookback.add_advantages(together, (lambda obs: obs["agents"] * 10.0) if critic else None, gamma=0.9, lam=0.7)
    lookback.add_advantages(apart, (lambda obs: obs * 10.0) if critic else None, gamma=0.9, lam=0.7)
    for index, agent in enumerate(["early", "late", "idle"]):
        own = together["advantage"][together["acted"][:, index], index]
        assert own == pytest.approx(apart[agent]["advantage"])


def test_it_finds_that_step_in_another_chunk_of_a_list_or_says_that_it_cannot():
    chunks = paid_out_of_turn(True, cuts=[1])
    lookback.add_advantages(chunks, lambda obs: 0.0 * obs["agents"], gamma=1, lam=1)
    assert chunks[0]["value_target"].tolist() == [[15, 0, 1]]
    assert chunks[1]["value_target"][:, 1].tolist() == [0, 15, 8]
    for chunk, agent in zip(paid_out_of_turn(True, cuts=[1]), [1, 0], strict=True):
        with pytest.raises(ValueError, match=rf"agent {agent} of episode .* was paid outside .* running=False"):
            lookback.add_advantages(chunk, None)
        assert "advantage" not in chunk


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_a_central_critic_gets_the_summed_reward(shape):
    (episode,) = play(lookback.record(zoo.Restless(), joint=True, state=True), 0).drain()
    lookback.add_advantages(episode, lambda obs: obs["state"].reshape(shape), gamma=0.9, lam=0.7)
    values, options = np.arange(len(episode) + 1), {"terminated": episode.is_terminated, "gamma": 0.9, "lam": 0.7}
    expected = lookback.gae(episode.get_rewards().sum(1), values, **options)[0]
    assert plain(episode.get_extra_model_outputs("advantage")) == plain(expected)


def test_recorded_values_that_leave_out_a_truncated_agent_are_refused():
    env = lookback.record(zoo.Restless(), joint=True)
    episodes = Episodes([episode for seed in range(5) for episode in play(env, seed).drain()])
    with pytest.raises(ValueError, match=r"'v' is 0 at the last observation .* every agent that is alive"):
        lookback.add_advantages(episodes, "v", last_values=np.zeros((5, 4)))


@pytest.mark.parametrize("store", ["replay", "dataset"])
def test_stores_give_batches_of_teams(store, tmp_path):
    into = ReplayBuffer(99) if store == "replay" else lookback.Dataset(tmp_path, "a")
    space = spaces.Dict(said=spaces.Text(3), n=spaces.Discrete(3, start=5))
    env = play(lookback.record(zoo.Restless(space), joint=True, state=True, into=into, lookback=1), 0)
    batch = into.sample_sequences(5, 3)
    assert [batch[key].shape for key in ("action", "reward", "acted", "terminated")] == [(5, 3, 4)] * 3 + [(5, 3)]
    assert batch["obs"]["state"].shape == (5, 4, 1) and into["obs"]["agents"]["n"].min() == 5
    assert len(batch["obs"]["agents"]["said"]) == 4 and env.window(2)["alive"].shape == (2, 4)


def test_it_is_a_parallel_recorder_that_forks_and_takes_any_extra():
    from pettingzoo.test import parallel_api_test

    parallel_api_test(lookback.record(pytest.importorskip("mpe2.simple_spread_v4").parallel_env(), joint=True), 30)
    env = lookback.ParallelRecorder(zoo.Restless(), joint=True)
    assert isinstance(env, lookback.ParallelRecorder)
    env.reset(seed=0)
    twins = [env, env.fork(), copy.deepcopy(env)]
    for twin in twins:
        living = twin.agents[:]
        twin.step(
            dict.fromkeys(env.possible_agents, 2), once=[1, 2], plan={"depth": 3}, own=dict.fromkeys(living, (1, 0.5))
        )
    first, *others = (steps_of(twin.drain()[0]) for twin in twins)
    acted = [agent in living for agent in env.possible_agents]
    assert others == [first, first] and (first["once"], first["plan"], first["acted"]) == (
        [[1, 2]],
        [{"depth": 3}],
        [acted],
    )
    assert first["own"] == [(acted, [0.5 * own for own in acted])] and first["action"] == [[1 + own for own in acted]]
    lookback.check_fork(env, 20)


def test_a_bad_step_is_refused_before_the_env_moves():
    env = play(lookback.record(zoo.Restless(), joint=True), 0, 1)
    actions = dict.fromkeys(env.agents, 1)
    cases = [
        ({"nobody": 1}, {"v": actions}, "expected possible_agents"),
        (actions | {env.agents[-1]: np.ones(2, int)}, {"v": actions}, r"agent '.*': action: expected shape"),
        (actions, {"v": {env.agents[0]: 1}}, "v: expected a value for each of"),
        (actions, {"v": actions, "acted": 1}, "cannot be named 'acted'"),
    ]
    for given_actions, extras, message in cases:
        with pytest.raises(ValueError, match=message):
            env.step(given_actions, **extras)
    assert env.t == env.unwrapped.t == 1


def test_bad_settings_name_the_remedy():
    unequal, stateless = zoo.Restless(), zoo.Adding()
    unequal.action_space = lambda agent: spaces.Discrete(1 + int(agent[-1]))
    cases = [
        (unequal, {"joint": True}, r"one action_space.*Discrete\(1\) for 'agent_0' and Discrete\(2\).*pad them"),
        (zoo.AddingInTurns(), {"joint": True}, "use its parallel_env"),
        (gymnasium.make("CartPole-v1"), {"joint": True}, "leave joint out"),
        (gymnasium.make_vec("CartPole-v1"), {"joint": True}, "leave joint out"),
        (stateless, {"state": True}, "pass joint=True too"),
        (stateless, {"joint": True, "state": True}, "record this one without"),
        (stateless, {"joint": True, "into": {"a": ReplayBuffer(9)}}, "one replay buffer or dataset"),
        (stateless, {"into": {"c": ReplayBuffer(9)}}, r"\['a', 'b'\]; found 'c'"),
    ]
    for env, settings, message in cases:
        with pytest.raises(ValueError, match=message):
            lookback.record(env, **settings).reset()


@given(st.integers(0, 999))
def test_agents_have_their_own_buffers_or_shared_ones(seed):
    own, shared = ReplayBuffer(999), ReplayBuffer(999)
    env = play(lookback.record(zoo.Restless(), into={"agent_0": own, "agent_1": shared, "agent_3": shared}), seed)
    (episode,) = play(lookback.record(zoo.Restless()), seed).drain()
    for replay, agents in ((own, ["agent_0"]), (shared, ["agent_1", "agent_3"])):
        expected = [steps for agent, steps in episode.agent_episodes.items() if agent in agents]
        found, expected = (sorted(repr(steps_of(e) | {"info": 0}) for e in es) for es in (replay.episodes(), expected))
        assert found == expected
    with pytest.raises(EpisodeError, match="nothing to drain"):
        env.drain()


def test_all_buffers_take_a_step_or_none_does():
    roomy, narrow = ReplayBuffer(9), ReplayBuffer(9, spaces.Box(0, 1, (), np.uint8))
    env = lookback.record(zoo.Adding(), into={"a": roomy, "b": narrow})
    env.reset()
    with pytest.raises(ValueError, match="uint8 holds"):
        env.step({"a": 1, "b": 1})
    assert (len(roomy), len(narrow)) == (0, 0)


def test_a_reward_of_shape_one_counts_as_a_number_for_each_agent():
    (episode,) = play(lookback.record(zoo.Restless(), joint=True), 0).drain()
    episodes = [
        Episodes(episode),
        Episodes.from_columns(lookback.transitions(episode) | {"reward": episode["reward"][..., None]}),
    ]
    for own in episodes:
        lookback.add_advantages(own, lambda obs: obs["agents"].sum(-1))
    assert plain(episodes[0]["advantage"]) == plain(episodes[1]["advantage"])


def test_a_dataset_refuses_agents_of_several_shapes_at_once(tmp_path):
    env = zoo.Restless()
    env.observation_space = lambda agent: spaces.Box(0, 1, (1 + int(agent[-1]),))
    with pytest.raises(ValueError, match=r"float32\[2\] for 'agent_1'.*a dataset of its own"):
        lookback.record(env, into=lookback.Dataset(tmp_path, "a"))
