import copy
import pickle
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lookback import MultiAgentEpisode
from lookback.errors import EpisodeError
from tests.plain import plain, scramble, steps_of
from tests.strategies import multi_played, multi_trace

TRACES = st.integers(0, 10**6).map(multi_trace)


def event_log(trace):
    """Each agent's observations, actions, rewards, flags and hanging reward, from a walk through the events."""
    log = defaultdict(
        lambda: {"obs": [], "action": [], "reward": [], "flags": (False, False), "open": None, "hanging": 0}
    )
    for agent, observation in trace[0].items():
        log[agent]["obs"].append(observation)
    for step in trace[1]:
        for agent in "abcd":
            own, observation = log[agent], step["observations"].get(agent)
            own["open"] = step["actions"].get(agent, own["open"])
            own["hanging"] += step["rewards"].get(agent, 0)
            if not any(own["flags"]):
                own["flags"] = tuple(
                    bool({agent, "__all__"} & set(step[kind])) for kind in ("terminateds", "truncateds")
                )
            if own["open"] is not None and (observation is not None or any(own["flags"])):
                own["obs"].append(observation or own["obs"][-1])
                own["action"].append(own["open"])
                own["reward"].append(own["hanging"])
                own["open"], own["hanging"] = None, 0
            elif observation is not None:
                own["obs"][-1:] = [observation]
            if any(own["flags"]) and own["reward"]:
                own["reward"][-1] += own["hanging"]
                own["hanging"] = 0
    return log


def paid(trace, steps=None):
    return sum(sum(step["rewards"].values()) for step in trace[1][:steps])


def total(pieces):
    return sum(piece.get_return() for piece in pieces[:-1]) + pieces[-1].get_return(include_hanging_rewards=True)


def cut_at(trace, cuts, lookback, finalized=False):
    chunks = [multi_played(trace, steps=0)]
    chunks[0] = chunks[0].finalize() if finalized else chunks[0]
    for t, step in enumerate(trace[1]):
        if t in cuts:
            chunks.append(MultiAgentEpisode.from_state(chunks[-1].cut(lookback).get_state()))
        chunks[-1].add_env_step(**step)
    return chunks


def join(pieces, from_the_right):
    pieces = [piece.fork() for piece in pieces]
    while len(pieces) > 1:
        at = len(pieces) - 2 if from_the_right else 0
        pieces[at].concat_episode(pieces.pop(at + 1))
    pieces[0].validate()
    return pieces[0]


@given(TRACES)
def test_agents_steps_are_those_of_the_event_log(trace):
    episode, log = multi_played(trace), event_log(trace)
    assert episode.agent_ids == {agent for agent, own in log.items() if own["obs"]}
    for agent, own in episode.agent_episodes.items():
        found = steps_of(own)
        assert all(found[key] == log[agent][key] for key in ("obs", "action", "reward", "flags"))
        assert found.get("v", []) == [action + 0.5 for action in found["action"]]
    assert episode.get_return(include_hanging_rewards=True) == paid(trace)


@given(TRACES, st.sets(st.integers(0, 9)), st.integers(0, 3), st.booleans(), st.booleans())
def test_cuts_lose_no_reward_and_join_to_the_uncut_episode(trace, cuts, lookback, finalized, from_the_right):
    whole, chunks = multi_played(trace), cut_at(trace, cuts, lookback, finalized)
    whole = whole.finalize() if finalized else whole
    assert total(chunks) == paid(trace)
    assert sum(chunk.agent_steps() for chunk in chunks) == whole.agent_steps()
    joined = join(chunks, from_the_right)
    assert joined == whole
    assert all(joined[:t] == whole[:t] for t in range(len(whole)))


@given(TRACES, st.lists(st.integers(0, 10), max_size=4), st.integers(0, 3), st.booleans())
def test_slices_lose_no_reward_and_join_to_the_whole(trace, points, lookback, from_the_right):
    whole = multi_played(trace)
    pieces = [
        whole.slice(slice(*bounds), len_lookback_buffer=lookback) for bounds in pairwise([0, *sorted(points), None])
    ]
    assert total(pieces) == paid(trace)
    assert join(pieces, from_the_right) == whole
    assert [piece.is_done for piece in pieces if len(piece)][:-1].count(True) == 0


@given(st.integers(0, 10**6), st.integers(0, 9), st.integers(0, 9), st.integers(0, 3))
def test_a_slice_is_the_chunk_that_a_cut_would_have_given(seed, start, length, lookback):
    trace = multi_trace(seed)
    for step in trace[1]:
        step["terminateds"] = step["truncateds"] = {}  # An end hands hanging rewards to steps before it.
        del step["extra_model_outputs"]  # A slice knows the names of extras before their first step does.
    if start < len(trace[1]):
        chunk = multi_played(trace, steps=start).cut(lookback)
        for step in trace[1][start : start + length]:
            chunk.add_env_step(**step)
        assert multi_played(trace).slice(slice(start, start + length), len_lookback_buffer=lookback) == chunk


@given(st.integers(0, 10**6), st.integers(0, 9), st.integers(0, 3), st.sampled_from([None, -1]))
def test_a_chunk_reads_the_uncut_values_through_its_lookback(seed, start, lookback, fill):
    trace = multi_trace(seed)
    whole, chunk = multi_played(trace), cut_at(trace, {start}, lookback)[-1]
    back = min(lookback, chunk.env_t_started)
    for name in ("get_observations", "get_infos", "get_actions"):
        found = getattr(chunk, name)(slice(-back, None), neg_index_as_lookback=True, fill=fill)
        assert found == getattr(whole, name)(slice(chunk.env_t_started - back, None), fill=fill)


@given(TRACES, st.integers(0, 9), st.booleans())
def test_every_copy_is_an_independent_equal(trace, start, finalized):
    episode = cut_at(trace, {start}, 1, finalized)[-1]
    state = episode.get_state()
    copies = [
        MultiAgentEpisode.from_state(state),
        episode.fork(),
        copy.deepcopy(episode),
        pickle.loads(pickle.dumps(episode)),
    ]
    scramble(state)
    for other in copies:
        assert other == episode
        other.set_observations(new_data=dict.fromkeys(other.agent_ids, 98), at_indices=-1)
        assert other != episode
    assert episode == cut_at(trace, {start}, 1, finalized)[-1]


@given(st.integers(0, 10**6), st.integers(0, 9))
def test_the_constructor_gives_what_stepping_gives(seed, lookback):
    first, steps = multi_trace(seed)
    steps = [{**step, "terminateds": {}, "truncateds": {}} for step in steps]
    stepped = multi_played((first, steps)).slice(slice(lookback, None), len_lookback_buffer=lookback)
    built = MultiAgentEpisode(
        "id",
        observations=[first] + [step["observations"] for step in steps],
        infos=[{}] + [step["infos"] for step in steps],
        **{key: [step[key] for step in steps] for key in ("actions", "rewards", "extra_model_outputs")},
        observation_space=stepped.observation_space,
        action_space=stepped.action_space,
        len_lookback_buffer=lookback,
        env_t_started=stepped.env_t_started,
        agent_t_started=stepped.agent_t_started,
    )
    assert built == stepped


@given(st.integers(0, 10**6), st.integers(0, 9), st.integers(0, 9))
def test_the_start_of_a_later_chunk_joins(seed, cut, length):
    first, *rest = cut_at(multi_trace(seed), {cut}, 0)
    for chunk in rest:
        first.concat_episode(chunk[:length]), first.concat_episode(chunk[length:])
    assert first == multi_played(multi_trace(seed))


def started(**observations):
    episode = MultiAgentEpisode("id")
    episode.add_env_reset(observations=observations)
    return episode


def test_a_reward_paid_on_anothers_move_belongs_to_the_open_step(phase):
    episode = phase(started(a=0))
    episode.add_env_step({"b": 0}, {"a": 0}, {})
    episode.add_env_step({"a": 1}, {"b": 0}, {"a": 1})
    assert plain(episode.agent_episodes["a"].get_rewards()) == [1]


def test_a_step_spans_a_cut(phase):
    episode = phase(started(a=0))
    episode.add_env_step({}, {"a": 7}, {"a": 1})
    chunk = episode.cut()
    chunk.add_env_step({"a": 5}, {}, {"a": 2})
    found = steps_of(chunk.agent_episodes["a"])
    assert (found["obs"], found["action"], found["reward"]) == ([0, 5], [7], [3])
    assert (episode.agent_steps(), episode.get_actions(-1), episode.get_rewards(-1)) == (0, {"a": 7}, {"a": 1})


def test_an_agent_that_ends_at_a_cut_is_not_to_act(phase):
    episode = phase(started(a=0, b=0))
    episode.add_env_step({"a": 1, "b": 1}, {"a": 0, "b": 0}, {}, terminateds={"a": True})
    chunk = episode.cut()
    assert (chunk.get_agents_to_act(), chunk.get_agents_that_stepped()) == ({"b"}, {"a", "b"})
    chunk.add_env_step({"b": 2}, {"b": 0}, {"b": 1})
    assert chunk.get_return() == 1


def test_an_agent_that_never_acts_has_no_steps(phase):
    episode = phase(started(a=0))
    for t in (1, 2, 3):
        episode.add_env_step({"a": t} | ({"b": 0} if t == 3 else {}), {"a": 0}, {"a": 1}, terminateds={"b": t == 3})
    assert {agent: len(own) for agent, own in episode.agent_episodes.items()} == {"a": 3, "b": 0}
    assert not episode.is_done


def test_all_ends_the_running_agents_and_one_that_ended_earlier_keeps_its_flag():
    episode = started(a=0, b=0)
    episode.add_env_step({}, {"a": 0, "b": 0}, {}, terminateds={"a": True})
    episode.add_env_step({}, {}, {}, truncateds={"__all__": True})
    assert episode.get_terminateds() == {"a": True, "b": False, "__all__": False}
    assert episode.get_truncateds() == {"a": False, "b": True, "__all__": True}
    assert episode.agent_episodes["b"].get_observations() == [0, 0]


def test_the_episode_ends_when_all_its_agents_have():
    episode = started(a=0, b=0)
    episode.add_env_step({}, {"a": 0, "b": 0}, {}, terminateds={"a": True}, truncateds={"b": True})
    assert episode.get_terminateds() == {"a": True, "b": False, "__all__": True}
    with pytest.raises(EpisodeError, match="no more steps"):
        episode.add_env_step({}, {}, {})


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (({"a": 2}, {"a": 0, "done": 0}, {}), EpisodeError, "agent 'done': it is done"),
        (({"a": 2}, {"a": 0, "new": 0}, {}), EpisodeError, "agent 'new': .*not observed yet"),
        (({"a": 2}, {"a": 0, "busy": 0}, {}), EpisodeError, "agent 'busy': .*since its last action"),
        (({"a": 2, "done": 2}, {"a": 0}, {}), EpisodeError, "agent 'done': .*cannot observe"),
        (({"a": 2, "busy": [1, 2]}, {"a": 0}, {}), ValueError, "agent 'busy': observations: expected shape"),
        (({"a": 2}, {"a": 0}, {"a": 1, "busy": "x"}), TypeError, "agent 'busy': reward"),
        (([2], {}, {}), TypeError, "observations: expected a dict"),
    ],
)
def test_a_refused_step_names_the_agent_and_changes_nobodys_data(step, error, message):
    episode = started(a=0, busy=0, done=0).finalize()
    episode.add_env_step({"a": 1}, {"a": 0, "busy": 0, "done": 0}, {}, terminateds={"done": True})
    before = episode.fork()
    with pytest.raises(error, match=message):
        episode.add_env_step(*step)
    assert episode == before


def test_rewards_of_several_objectives_add_up_and_are_never_broadcast(phase):
    episode = phase(started(a=0, b=0))
    episode.add_env_step({}, {"a": 0, "b": 0}, {"a": np.zeros(2), "b": np.ones(2)}, terminateds={"b": True})
    before = episode.fork()
    for rewards in ({"a": 1.0}, {"b": np.ones(3)}):
        with pytest.raises(ValueError, match=r"reward: expected shape \(2,\)"):
            episode.add_env_step({"a": 1}, {}, rewards)
    assert episode == before
    episode.add_env_step({"a": 1}, {}, {"b": [1, 2]})
    assert plain(episode.get_rewards()) == {"a": [[0, 0]], "b": [[2, 3]]}


def test_setters_write_all_agents_or_none(phase):
    episode = phase(started(a=0, b=0))
    episode.add_env_step({"a": 1, "b": 1}, {"a": 0, "b": 0}, {})
    with pytest.raises(IndexError, match="agent 'b'"):
        episode.set_rewards(new_data={"a": [5], "b": [5, 6]})
    with pytest.raises(KeyError, match="no agent 'z'"):
        episode.set_actions(new_data={"a": [5], "z": [5]})
    episode.set_extra_model_outputs(key="v", new_data={"b": [3]})
    assert plain((episode.get_rewards(), episode.get_actions(0))) == ({"a": [0], "b": [0]}, {"a": 0, "b": 0})
    assert plain(episode.get_extra_model_outputs(None, 0, return_list=True)) == [{"b": {"v": 3}}]


def test_an_open_step_is_a_copy_and_reads_like_any_other(phase):
    action, episode = np.array([1, 2]), phase(started(a=0))
    episode.add_env_step({}, {"a": action}, {}, extra_model_outputs={"a": {"h": action}})
    scramble([action, episode.get_actions(-1), episode.get_extra_model_outputs("h", -1)])
    assert plain(episode.get_actions(slice(-2, None), env_steps=False, fill=0)) == {"a": [[0, 0], [1, 2]]}
    assert plain(episode.get_extra_model_outputs("h")) == {"a": [[1, 2]]}


def module_by_initial(agent, episode):
    return agent[0]


def test_module_for_asks_once_and_its_results_outlive_the_function():
    calls = []
    episode = MultiAgentEpisode(agent_to_module_mapping_fn=lambda agent, _: calls.append(agent) or len(calls))
    episode.add_env_reset(observations={"a": 0, "b": 0})
    restored = pickle.loads(pickle.dumps(episode.cut()))
    assert (episode.module_for("b"), restored.module_for("b"), restored.agent_episodes["b"].module_id) == (2, 2, 2)
    assert (calls, restored.module_for("c")) == (["a", "b"], "default_policy")
    assert (
        pickle.loads(pickle.dumps(MultiAgentEpisode(agent_to_module_mapping_fn=module_by_initial))).module_for("xy")
        == "x"
    )


def test_repr_stays_short():
    assert len(repr(started(**{f"agent_{i}": 0 for i in range(100)}))) < 200
