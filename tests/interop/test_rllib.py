import subprocess
import sys

import pytest
from gymnasium.spaces import Box
from hypothesis import example, given
from hypothesis import strategies as st

from lookback import InfiniteLookbackBuffer, MultiAgentEpisode, SingleAgentEpisode
from lookback.interop.rllib import from_rllib, to_rllib
from tests.plain import plain, steps_of
from tests.strategies import FIXED, multi_played, multi_trace, played, traces

ray = pytest.importorskip("ray")
PPOConfig = pytest.importorskip("ray.rllib.algorithms.ppo").PPOConfig
torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")


@given(traces(), st.integers(0, 4), st.booleans())
def test_buffers_and_single_agent_episodes_go_there_and_back(trace, start, finalized):
    episode = played(trace).slice(slice(start, None), len_lookback_buffer=2)
    episode = episode.finalize() if finalized else episode
    theirs = to_rllib(episode)
    theirs.validate() if not finalized else None
    assert (len(theirs), theirs.is_numpy, plain(theirs.get_actions())) == (
        len(episode),
        finalized,
        plain(episode.get_actions()),
    )
    assert from_rllib(theirs) == episode
    assert from_rllib(to_rllib(episode.observations)) == episode.observations


@example(1085, 0, 0, False)  # An agent is paid before it has observed.
@given(st.integers(0, 10**6), st.integers(0, 6), st.integers(0, 2), st.booleans())
def test_multi_agent_episodes_go_there_and_back(seed, start, lookback, finalized):
    episode = multi_played(multi_trace(seed)).slice(slice(start, start + 3), len_lookback_buffer=lookback)
    episode = episode.finalize() if finalized else episode
    theirs = to_rllib(episode)
    assert theirs.get_return(include_hanging_rewards=True) == episode.get_return(include_hanging_rewards=True)
    found = from_rllib(theirs)
    assert found.agent_episodes == episode.agent_episodes
    assert found.get_return(True) == episode.get_return(True)
    # RLlib has no place for an agent that has not observed, unless a reward hangs for it.
    assert found == episode or any(
        not t.seen and (t.ended is not None or not t.hanging_total()) for t in episode._tracks.values()
    )


@pytest.mark.parametrize("seed", range(30))
def test_either_side_goes_on_from_the_others_open_steps(seed):
    trace = multi_trace(seed, tame=True)
    half, expected = len(trace[1]) // 2, multi_played(trace)
    theirs = to_rllib(multi_played(trace, steps=half))
    ours = from_rllib(multi_played(trace, type(theirs), half))
    for step in trace[1][half:]:
        ours.add_env_step(**step), theirs.add_env_step(**step)
    for agent, own in expected.agent_episodes.items():
        for found in (ours, from_rllib(theirs)) if len(own) else ():
            assert all(
                steps_of(found.agent_episodes[agent])[key] == steps_of(own)[key]
                for key in ("obs", "action", "reward", "v")
            )


@pytest.mark.parametrize("is_multi", [False, True])
def test_episodes_from_an_env_runner_give_ppo_the_same_loss(is_multi):
    from ray.rllib.env.multi_agent_env import make_multi_agent
    from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
    from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0).debugging(seed=0)
    if is_multi:
        config = config.environment(make_multi_agent("CartPole-v1"), env_config={"num_agents": 2})
        config = config.multi_agent(policies={"p"}, policy_mapping_fn=lambda *args, **kwargs: "p")
    runner = (MultiAgentEnvRunner if is_multi else SingleAgentEnvRunner)(config=config)
    theirs = runner.sample(num_timesteps=70) + runner.sample(num_timesteps=70)[1:]
    theirs += [] if is_multi else runner.sample(num_timesteps=30)[:1]
    ours = from_rllib(theirs)
    assert from_rllib(to_rllib(ours)) == ours
    for mine, other in zip(ours, theirs, strict=True):
        for name in ("get_observations", "get_actions", "get_rewards", "get_return", "__len__"):
            assert plain(getattr(mine, name)()) == plain(getattr(other, name)())

    def loss(episodes):
        torch.manual_seed(0)
        learner = config.build_learner(spaces=runner.get_spaces())
        learner.module.set_state(
            runner.get_state()["rl_module"] if is_multi else {"default_policy": runner.module.get_state()}
        )
        results = learner.update(episodes=episodes, timesteps={"num_env_steps_sampled_lifetime": 0})
        return float(results["p" if is_multi else "default_policy"]["total_loss"].peek())

    assert loss(to_rllib(ours)) == loss(theirs) != 0
    assert not ray.is_initialized()


def test_other_types_are_refused():
    for convert in (to_rllib, from_rllib):
        with pytest.raises(TypeError, match="found int 1"):
            convert(1)


@pytest.mark.parametrize("name", ["MultiAgentEpisodeReplayBuffer", "MultiAgentPrioritizedEpisodeReplayBuffer"])
def test_rllibs_multi_agent_replay_buffers_take_our_episodes(name):
    replay = getattr(pytest.importorskip("ray.rllib.utils.replay_buffers"), name)(capacity=30)
    for _ in range(4):
        episode = MultiAgentEpisode(agent_to_module_mapping_fn=lambda agent, _: f"module_{agent}")
        episode.add_env_reset(observations={"a": 0, "b": 0})
        for t in range(6):
            both = [dict.fromkeys("ab", value) for value in (t + 1, t, 1.0)]
            episode.add_env_step(*both, terminateds={"__all__": t == 5})
        replay.add([episode.finalize()])
    sampled = replay.sample(batch_size_B=8, n_step=1)
    assert {episode.module_id for episode in sampled} == {"module_a", "module_b"}
    assert all(episode.get_observations(1) == episode.get_actions(0) + 1 for episode in sampled)


@given(traces(FIXED), st.integers(0, 4), st.booleans())
def test_from_state_reads_their_states(trace, start, finalized):
    episode = played(trace).slice(slice(start, None), len_lookback_buffer=2)
    theirs = to_rllib(episode.finalize() if finalized else episode)
    found = SingleAgentEpisode.from_state(theirs.get_state())
    assert InfiniteLookbackBuffer.from_state(theirs.observations.get_state()) == found.observations
    if "start=" in repr(episode.observation_space) and "MultiDiscrete" in repr(episode.observation_space):
        found.observation_space = episode.observation_space  # Their state has no place for that start.
    assert found == episode


@given(st.integers(0, 10**6), st.integers(0, 6))
def test_from_state_reads_their_multi_agent_states(seed, steps):
    theirs = multi_played(multi_trace(seed, tame=True), type(to_rllib(MultiAgentEpisode())), steps)
    assert MultiAgentEpisode.from_state(theirs.get_state()) == from_rllib(theirs)


def test_their_state_is_read_without_ray():
    episode = SingleAgentEpisode(observations=[0.5], observation_space=Box(0, 1, ()), len_lookback_buffer=0)
    state = to_rllib(episode).get_state()
    script = f"import sys, lookback; episode = lookback.SingleAgentEpisode.from_state({state})"
    script += "; print(episode.observation_space, 'ray' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "Box(0.0, 1.0, (), float32) False\n"
    del state["actions"]
    with pytest.raises(ValueError, match="a whole state of RLlib's"):
        SingleAgentEpisode.from_state(state)
