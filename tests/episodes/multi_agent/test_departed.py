"""Cost follows the agents that live, and infos for no one agent are kept."""

import pickle

import pytest
from gymnasium import spaces

import lookback
from lookback import MultiAgentEpisode, ReplayBuffer
from lookback.errors import EpisodeError
from tests.interrupts import traced
from tests.plain import joined, plain


def relay_step(episode):
    """Agent n joins at env step n, and lives for two steps."""
    t = episode.env_t
    acting = [agent for agent in (t - 1, t) if agent >= 0]
    observations = dict.fromkeys([*acting, t + 1], t + 1)
    ends = {t - 1: True} if t else {}
    episode.add_env_step(observations, dict.fromkeys(acting, 0), dict.fromkeys(acting, 1.0), terminateds=ends)


def relay(steps, cut_every=None):
    chunks = [MultiAgentEpisode("id", observations=[{0: 0}], agent_to_module_mapping_fn=lambda agent, _: f"m{agent}")]
    for t in range(steps):
        if cut_every and t and t % cut_every == 0:
            chunks.append(chunks[-1].cut())
        relay_step(chunks[-1])
    return chunks


def lines_run(call):
    lines = []
    traced(call, lines.append)
    return len(lines)


def test_a_chunk_holds_the_agents_that_live_in_it_and_the_chunks_join_to_the_whole():
    chunks = relay(100, cut_every=20)
    assert sorted(chunks[-1].agent_ids) == list(range(78, 101))
    assert sorted(chunks[-1].cut(3).agent_ids) == list(range(95, 101))
    assert chunks[-1] == relay(100)[0][80:]
    assert joined(chunks) == relay(100)


@pytest.mark.parametrize("cut_every", [None, 5])
def test_a_step_and_an_actors_reads_take_the_same_work_however_many_have_left(cut_every):
    def act(episode):
        episode = episode.cut() if cut_every else episode
        relay_step(episode)
        episode.get_observations(-1), episode.get_actions(-1), episode.get_agents_to_act()
        return episode

    early, late = (act(relay(steps, cut_every)[-1]) for steps in (22, 202))
    assert lines_run(lambda: act(late)) == lines_run(lambda: act(early))


@pytest.mark.parametrize("again", [lambda chunk: chunk, lambda chunk: pickle.loads(pickle.dumps(chunk))])
def test_an_agent_that_has_left_is_still_done_and_is_still_paid(again):
    chunks, replay = relay(12, cut_every=5), ReplayBuffer(99)
    last = chunks[-1] = again(chunks[-1])
    with pytest.raises(EpisodeError, match="agent 0: it is done"):
        last.add_env_step({0: 1}, {}, {})
    last.add_env_step({}, {}, {0: 10.0, 1: 0.0})
    assert (last.module_for(0), last.get_return(True) - last.get_return()) == ("m0", 10)
    chunks.append(last.cut())
    replay.add(chunks)
    assert joined(chunks)[0].agent_episodes[0].get_rewards() == plain(replay.episodes()[0].get_rewards()) == [1, 11]


def test_the_fill_stands_for_an_agent_that_has_left_or_was_asked_for_and_has_not_joined(phase):
    space = {"late": spaces.Box(0, 1, (3,))}
    episode = phase(MultiAgentEpisode(observations=[{"a": [1, 2], "b": [3, 4]}], observation_space=space))
    episode.add_env_step({}, {}, {}, terminateds={"a": True})
    episode.add_env_step({"b": [5, 6]}, {}, {})
    chunk = pickle.loads(pickle.dumps(episode.cut()))
    assert plain(chunk.get_observations(-1, fill=0)) == {"a": [0, 0], "b": [5, 6]}
    found = chunk.get_observations([-1], ["late", "other"], fill=7)
    assert plain(found) == {"late": [[7, 7, 7]], "other": [[7, 7]]}
    assert chunk.get_observations(-1, ["a", "late"]) == {}


def test_the_flags_of_the_end_count_those_that_have_left():
    last = relay(12, cut_every=5)[-1].cut()
    last.add_env_step({}, {}, {})
    last = last.cut()
    last.add_env_step({}, {}, {}, truncateds={11: True, 12: True})
    assert (last.is_terminated, last.is_truncated) == (True, False)


def test_two_forks_do_not_learn_of_each_others_departures():
    first = relay(6, cut_every=3)[-1].cut()
    second = first.fork()
    first.add_env_step({"x": 0}, {}, {}, terminateds={"x": True})
    for _ in range(2):
        relay_step(second), first.add_env_step({}, {}, {})
        first, second = first.cut(), second.cut()
    second.add_env_step({"x": 0}, {}, {})
    assert "x" in second.agent_ids - first.agent_ids


@pytest.mark.parametrize("into", [False, True])
def test_a_recorders_step_takes_the_same_work_however_many_have_left(into):
    env = lookback.record(pytest.importorskip("tests.zoo_envs").Relay(), into=ReplayBuffer(999) if into else None)
    env.reset()
    work = [lines_run(lambda: (env.step(dict.fromkeys(env.agents, 0)), into or env.drain())) for _ in range(100)]
    assert min(work[-10:]) == min(work[20:30])
    assert (env.t[3], plain(env.window(1)[3])) == (2, [5])


def test_common_infos_are_read_with_the_agents_and_survive_cuts_and_files(tmp_path):
    episode = MultiAgentEpisode()
    episode.add_env_reset(observations={"a": 0}, infos={"__common__": {"t": 0}})
    episode.add_env_step({"a": 1}, {"a": 0}, {}, {"a": {"own": 1}})
    episode.add_env_step({"a": 2}, {"a": 0}, {}, {"__common__": {"t": 2}})
    chunk = episode.cut(1)
    chunk.add_env_step({"a": 3}, {"a": 0}, {}, {"__common__": {"t": 3}})
    assert chunk.get_infos(-1) == {"a": {}, "__common__": {"t": 3}}
    assert chunk.get_infos(agent_ids="a") == {"a": [{}, {}]}
    episode.concat_episode(chunk)
    lookback.save(tmp_path / "a", episode)
    loaded = lookback.load(tmp_path / "a")
    assert loaded.get_infos(fill="-")["__common__"] == [{"t": 0}, "-", {"t": 2}, {"t": 3}]
    assert (loaded.agent_ids, loaded, loaded.slice(slice(2, None), len_lookback_buffer=1)) == ({"a"}, episode, chunk)
