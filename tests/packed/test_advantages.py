import gymnasium
import numpy as np
import pytest

import lookback
from lookback import SingleAgentEpisode, add_advantages, gae
from tests.plain import plain
from tests.strategies import multi_played, multi_trace


def episode_of(observations, rewards, **options):
    return SingleAgentEpisode(
        observations=observations, actions=[0] * len(rewards), rewards=rewards, len_lookback_buffer=0, **options
    )


def test_gae_matches_numbers_worked_out_on_paper():
    # The errors are 1 + 2 - 2 = 1, 2 + 3 - 4 = 1 and 3 + 4 - 6 = 1; each passes a quarter of itself back.
    advantages, targets = gae([1, 2, 3], [2, 4, 6, 8], terminated=False, gamma=0.5, lam=0.5)
    assert plain((advantages, targets)) == ([1.3125, 1.25, 1], [3.3125, 5.25, 7])
    assert advantages.dtype == targets.dtype == np.float32
    assert plain(gae([1, 2, 3], [2, 4, 6, np.nan], terminated=True, gamma=0.5, lam=0.5)[0]) == [1.0625, 0.25, -3]


@pytest.mark.parametrize(
    ("terminated", "truncated", "target"), [(False, True, 10), (False, False, 10), (True, True, 1)]
)
def test_only_a_terminated_episode_does_not_bootstrap(phase, terminated, truncated, target):
    episodes = [
        phase(episode_of([0, 10], [1], terminated=terminated, truncated=truncated)),
        episode_of([50, 50], [100]),
    ]
    calls = []
    add_advantages(episodes, lambda obs: calls.append(1) or obs[:, None], gamma=0.9)
    assert (plain(episodes[0].get_extra_model_outputs("value_target")), calls) == ([target], [1])


def test_recorded_values_need_a_last_value_unless_terminated():
    episodes = [
        episode_of([0], []),
        *(episode_of([0, 0], [1], extra_model_outputs={"v": [2]}, terminated=end) for end in (True, False)),
    ]
    with pytest.raises(ValueError, match="pass last_values="):
        add_advantages(episodes, "v")
    with pytest.raises(ValueError, match=r"one for each episode .*last_obs.*: expected shape \(3,\)"):
        add_advantages(episodes, "v", last_values=[1])
    assert "advantage" not in episodes[1].extra_model_outputs
    add_advantages(episodes, "v", last_values=[0, 99, 4], gamma=0.5)
    assert [episode.get_extra_model_outputs("advantage") for episode in episodes] == [[], [-1], [1]]


def test_values_see_stacks_and_a_second_call_overwrites():
    episode = episode_of([1, 2, 3, 4], [0, 0, 0]).slice(slice(1, None), len_lookback_buffer=1)
    add_advantages(episode, lambda obs: obs * 0)
    add_advantages(episode, lambda obs: obs.sum(1), stack=2, gamma=1, lam=0)
    assert episode.get_extra_model_outputs("value_target", slice(-3, None)) == [0, 5, 7]


def test_each_agent_gets_its_own_advantages():
    episode = multi_played(multi_trace(5))
    add_advantages(episode, lambda obs: obs / 2, gamma=0.9, lam=0.8)
    assert episode.agent_steps() > 1
    for own in episode.agent_episodes.values():
        expected = gae(
            own.get_rewards(), np.divide(own.get_observations(), 2), terminated=own.is_terminated, gamma=0.9, lam=0.8
        )
        assert plain(own.get_extra_model_outputs("advantage")) == plain(expected[0])


def test_chunks_with_advantages_join_though_an_agent_had_no_step_yet():
    first = lookback.MultiAgentEpisode(observations=[{"a": 0}], len_lookback_buffer=0)
    second = first.cut()
    second.add_env_step({"a": 1}, {"a": 0}, {"a": 1}, extra_model_outputs={"a": {"logp": 0.0}})
    add_advantages([first, second], lambda obs: 0 * obs)
    first.concat_episode(second)
    assert first.get_extra_model_outputs("advantage") == {"a": [1]}


def test_advantages_match_stable_baselines3_on_the_same_rollout():
    sb3, torch = pytest.importorskip("stable_baselines3"), pytest.importorskip("torch")
    recorders = [lookback.record(gymnasium.make("CartPole-v1", max_episode_steps=20)) for _ in range(2)]
    envs = sb3.common.vec_env.DummyVecEnv([lambda env=env: env for env in recorders])
    model = sb3.PPO("MlpPolicy", envs, n_steps=128, seed=0, device="cpu")
    model.collect_rollouts(envs, model._setup_learn(256)[1], model.rollout_buffer, 128)
    for index, env in enumerate(recorders):
        episodes = env.drain()
        add_advantages(episodes, lambda obs: model.policy.predict_values(torch.as_tensor(obs)))
        batch = lookback.transitions(episodes)
        assert batch["terminated"].any() and batch["truncated"].any()
        assert batch["advantage"] == pytest.approx(model.rollout_buffer.advantages[:, index], abs=1e-4)
        assert batch["value_target"] == pytest.approx(model.rollout_buffer.returns[:, index], abs=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gae([1], [1], terminated=False, gamma=1, lam=1), r"values: expected shape \(2,\)"),
        (lambda: gae([1], [1, 1], terminated=False, gamma=2, lam=1), "gamma"),
        (lambda: add_advantages(episode_of([0, 1], [1]), lambda obs: np.zeros((2, 2))), "the result of values"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
