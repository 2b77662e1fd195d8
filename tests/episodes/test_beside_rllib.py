"""The same random episodes, here and in RLlib. docs/build-episodes/rllib.md lists where they differ."""

import inspect

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lookback
from tests.plain import plain, rows
from tests.strategies import FIXED, multi_played, multi_trace, played, traces

RllibSingle = pytest.importorskip("ray.rllib.env.single_agent_episode").SingleAgentEpisode
RllibMulti = pytest.importorskip("ray.rllib.env.multi_agent_episode").MultiAgentEpisode
OURS = {"copy", "last_obs_unknown", "ragged"}  # Arguments that RLlib lacks.
LEFT_OUT = {"get_sample_batch", "print", "add_temporary_timestep_data", "get_temporary_timestep_data"}


@pytest.mark.parametrize("theirs", [RllibSingle, RllibMulti])
def test_every_public_name_and_default_is_there(theirs):
    ours = getattr(lookback, theirs.__name__)
    for name in {"__init__", *(name for name in dir(theirs) if name[0] != "_")} - LEFT_OUT:
        assert hasattr(ours(), name), name
        if inspect.isfunction(getattr(theirs, name)):
            signatures = [inspect.signature(getattr(cls, name)).parameters.values() for cls in (theirs, ours)]
            expected, found = ([(p.name, p.kind, p.default) for p in ps if p.name not in OURS] for ps in signatures)
            assert found == expected, name


def queries(length, lookback):
    """Indices that lie within the data, and windows that reach beyond it with a fill."""
    yield None, {}
    for index in range(-length - lookback, length):
        yield index, {}
        yield [index, -1], {}
        yield slice(index, None), {}
    for back in range(1, lookback + 1):
        yield -back, {"neg_index_as_lookback": True}
        yield slice(-back, min(1, length)), {"neg_index_as_lookback": True}
    yield slice(-length - lookback - 2, None), {"fill": 0}
    yield slice(0, length + 2), {"fill": 1}
    yield length + 3, {"fill": 0}


@given(traces(FIXED), st.integers(0, 6), st.integers(0, 3), st.booleans(), st.booleans())
def test_single_agent_episodes_agree(trace, start, lookback_, finalized, by_slicing):
    if start >= len(trace[2]):
        return
    pair = []
    for cls in (lookback.SingleAgentEpisode, RllibSingle):
        if by_slicing:
            episode = played(trace, cls).slice(slice(start, None), len_lookback_buffer=lookback_)
        else:
            episode = played(trace, cls, start).cut(lookback_)
            for step in trace[2][start:]:
                episode.add_env_step(**step)
        pair.append(episode.to_numpy() if finalized else episode)
    ours, theirs = pair
    for name in ("t_started", "t", "is_terminated", "is_truncated", "is_numpy", "is_reset", "id_"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert (len(ours), ours.get_return()) == (len(theirs), theirs.get_return())
    assert plain(ours.get_data_dict()) == plain(theirs.get_data_dict())
    for indices, options in queries(len(ours), ours.actions.lookback):
        read = plain if isinstance(indices, int) else rows
        for name in ("get_observations", "get_infos", "get_actions", "get_rewards"):
            assert read(getattr(ours, name)(indices, **options)) == read(getattr(theirs, name)(indices, **options))
        if not options.get("fill"):
            found, expected = (e.get_actions(indices, one_hot_discrete=True, **options) for e in pair)
            assert "fill" in options or read(found) == read(expected)


def compare_multi(ours, theirs, back, names):
    assert (len(ours), ours.env_t, ours.is_done) == (len(theirs), theirs.env_t, theirs.is_done)
    assert ours.get_agents_to_act() == theirs.get_agents_to_act()
    assert ours.get_agents_that_stepped() == theirs.get_agents_that_stepped()
    for indices, options in queries(len(ours), back):
        for name in names:
            for more in ({}, {"fill": 7}, {"agent_ids": "a"}):
                found, expected = (getattr(e, name)(indices, **options | more) for e in (ours, theirs))
                assert plain(found) == plain(expected), (name, indices, options | more)


@pytest.mark.parametrize("seed", range(60))
def test_multi_agent_getters_agree_by_env_step(seed):
    trace = multi_trace(seed, tame=True)
    for steps in range(1, len(trace[1]) + 1):
        if set(trace[1][steps - 1]["terminateds"]) - {"__all__", *trace[1][steps - 1]["observations"]}:
            break  # For an agent that ends with no observation, RLlib counts one env step twice.
        ours, theirs = multi_played(trace, steps=steps), multi_played(trace, RllibMulti, steps)
        compare_multi(ours, theirs, 0, ("get_observations", "get_infos", "get_actions", "get_rewards"))
        for name in ("get_terminateds", "get_truncateds", "get_return", "agent_steps"):
            assert getattr(ours, name)() == getattr(theirs, name)()
        assert ours.get_return(True) == theirs.get_return(True)
        for options in ({"return_list": True}, {"env_steps": False}, {"one_hot_discrete": True}):
            for name in ("get_observations", "get_actions"):
                assert plain(getattr(ours, name)(**options)) == plain(getattr(theirs, name)(**options))
        for agent, own in ours.agent_episodes.items():
            for indices in (None, -1, [0]) if len(own) else ():
                found, expected = (e.get_extra_model_outputs("v", indices, agent) for e in (ours, theirs))
                assert plain(found) == plain(expected)
            for name in ("get_observations", "get_actions", "get_rewards") if len(own) else ():
                for index in (0, -1):
                    found, expected = (getattr(e, name)(index, agent, env_steps=False) for e in (ours, theirs))
                    assert plain(found) == plain(expected)


@pytest.mark.parametrize("seed", range(60))
def test_multi_agent_getters_agree_on_data_in_the_lookback(seed):
    first, steps = multi_trace(seed, tame=True)
    steps = steps[: next((t for t, s in enumerate(steps) if s["terminateds"]), None)]
    lists = {key: [step[key] for step in steps] for key in ("actions", "rewards")}
    for back in range(1, len(steps) + 1):
        ours, theirs = (
            cls(observations=[first] + [step["observations"] for step in steps], **lists, len_lookback_buffer=back)
            for cls in (lookback.MultiAgentEpisode, RllibMulti)
        )
        compare_multi(ours, theirs, back, ("get_observations", "get_actions"))
