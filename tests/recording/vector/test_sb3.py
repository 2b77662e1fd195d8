"""Recording a `VecEnv` of Stable-Baselines3, under its own training loops."""

from functools import partial

import gymnasium
import numpy as np
import pytest

import lookback
from lookback.errors import EpisodeError, ForkError
from tests.envs import Counting
from tests.plain import plain, steps_of

sb3 = pytest.importorskip("stable_baselines3")
vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
evaluation = pytest.importorskip("stable_baselines3.common.evaluation")


def small():
    return {"policy_kwargs": {"net_arch": [8]}, "seed": 0, "device": "cpu"}


def normalised_subprocesses(name):
    make = partial(gymnasium.make, name, max_episode_steps=15)
    return vec_env.VecNormalize(vec_env.SubprocVecEnv([make] * 2, start_method="fork"))


def weights(model):
    return [plain(values.numpy()) for values in model.policy.state_dict().values()]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_ppo_trains_to_the_same_weights_and_has_our_steps_in_its_buffer():
    envs = normalised_subprocesses("CartPole-v1"), lookback.record(normalised_subprocesses("CartPole-v1"))
    bare, recorded = (sb3.PPO("MlpPolicy", env, n_steps=64, n_epochs=2, **small()).learn(256) for env in envs)
    assert weights(recorded) == weights(bare)
    batch, theirs = lookback.unroll(envs[1].drain()), recorded.rollout_buffer
    assert batch["valid"].shape == (128, 2) and batch["valid"].all()
    ours = {key: values[64:] for key, values in batch.items()}
    assert plain(ours["obs"].swapaxes(0, 1).reshape(128, 4)) == plain(theirs.observations)
    assert plain(ours["action"].T.ravel()) == plain(theirs.actions[:, 0])
    assert plain(ours["first"]) == plain(theirs.episode_starts)
    assert ours["truncated"].any() and ours["terminated"].any()
    is_paid_alike = ~ours["truncated"]  # There they add the value of the last observation.
    np.testing.assert_allclose(ours["reward"][is_paid_alike], theirs.rewards[is_paid_alike], rtol=1e-6)
    for env in envs:
        env.close()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_so_does_sac_and_the_last_observations_are_the_true_ones():
    replay = lookback.ReplayBuffer(999)
    inner = normalised_subprocesses("Pendulum-v1")
    inner.venv = lookback.record(inner.venv, into=replay)  # Their buffer has the values before normalisation too.
    envs = normalised_subprocesses("Pendulum-v1"), lookback.record(inner)
    options = {"learning_starts": 60, "batch_size": 16, "buffer_size": 999}
    bare, recorded = (sb3.SAC("MlpPolicy", env, **options, **small()).learn(100) for env in envs)
    assert weights(recorded) == weights(bare)
    ours, theirs = {key: values.reshape(50, 2, -1) for key, values in replay[:].items()}, recorded.replay_buffer
    assert plain(ours["obs"]) == plain(theirs.observations[:50])
    np.testing.assert_allclose(ours["next_obs"], theirs.next_observations[:50], atol=1e-5)
    np.testing.assert_allclose(ours["action"], 2 * theirs.actions[:50], atol=1e-6)
    assert plain(ours["reward"][..., 0]) == plain(theirs.rewards[:50])
    assert plain(ours["truncated"][..., 0]) == plain(theirs.timeouts[:50])
    angles = [np.arctan2(obs[..., 1], obs[..., 0]) for obs in (ours["obs"], ours["next_obs"])]
    np.testing.assert_allclose(np.sin(angles[1] - angles[0]), np.sin(0.05 * ours["next_obs"][..., 2]), atol=1e-5)
    assert envs[1].stats()["length"].tolist() == [15] * 6
    for env in envs:
        env.close()


@pytest.mark.filterwarnings("ignore:Evaluation environment")
def test_evaluate_policy_reports_what_is_recorded():
    env = lookback.record(vec_env.DummyVecEnv([partial(gymnasium.make, "CartPole-v1")]))
    model = sb3.PPO("MlpPolicy", env, **small())
    returns, lengths = evaluation.evaluate_policy(model, env, 3, return_episode_rewards=True)
    episodes = env.drain(packed=True)
    assert isinstance(env, vec_env.VecEnvWrapper)
    assert (episodes.returns.tolist(), episodes.lengths.tolist()) == (returns, lengths)


def test_it_equals_a_recorder_of_the_single_env():
    env = lookback.record(vec_env.VecCheckNan(vec_env.DummyVecEnv([partial(Counting, [2, 3])])), info_fields=["cost"])
    single = lookback.record(Counting([2, 3]), info_fields=["cost"])
    env.seed(0)
    env.reset()
    single.reset(seed=0)
    for action in [0, 1, 2, 0, 1, 2]:
        env.step(np.array([action]), value=[0.5])
        if any(single.step(action, value=0.5)[2:4]):
            single.reset()
    assert list(map(steps_of, env.drain())) == list(map(steps_of, single.drain()))


class Reusing(gymnasium.Env):
    """It counts to 2 in one array, and in one info."""

    observation_space, action_space = gymnasium.spaces.Box(0, 9, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self):
        self.obs, self.info = np.zeros(1, np.float32), {}

    def reset(self, *, seed=None, options=None):
        self.obs[:] = self.info["n"] = 0
        return self.obs, self.info

    def step(self, action):
        self.obs[:] = self.info["n"] = self.info["n"] + 1
        return self.obs, 1.0, self.info["n"] == 2, False, self.info


def test_an_env_that_reuses_its_array_keeps_its_last_observation():
    inner = vec_env.DummyVecEnv([Reusing])
    env = lookback.record(inner)
    env.reset()
    for _ in range(2):
        env.step(np.zeros(1, int))
    (episode,) = env.drain()
    assert (plain(episode.get_observations()), episode.get_infos(-1)) == ([[0], [1], [2]], {"n": 2})
    assert type(inner.envs[0]) is Reusing


@pytest.mark.filterwarnings("ignore:The `render_mode`")
def test_the_truncations_that_supersuit_hides_are_kept():
    supersuit, spread = pytest.importorskip("supersuit"), pytest.importorskip("mpe2.simple_spread_v4")
    agents = supersuit.pettingzoo_env_to_vec_env_v1(spread.parallel_env(max_cycles=2))
    env = lookback.record(supersuit.concat_vec_envs_v1(agents, 2, base_class="stable_baselines3"))
    env.reset()
    for _ in range(2):
        infos = env.step(np.ones(6, int))[3]
    episodes = env.drain(packed=True)
    assert (episodes.truncated.tolist(), episodes.terminated.any()) == ([True] * 6, False)
    assert plain(episodes.last_obs) == [plain(info["terminal_observation"]) for info in infos]


def test_bad_input_reaches_no_env():
    env = lookback.record(vec_env.DummyVecEnv([Counting]))
    with pytest.raises(EpisodeError, match="expected a call to reset"):
        env.step(np.zeros(1, int))
    env.reset()
    with pytest.raises(ValueError, match="actions: expected 1 rows"):
        env.step(np.zeros(2, int))
    with pytest.raises(EpisodeError, match="step_async before step_wait"):
        env.step_wait()
    env.step(np.zeros(1, int))
    assert env.get_attr("calls") == [1]
    with pytest.raises(ForkError, match="cannot be forked"):
        env.fork()
    for settings, message in ({"keep_history": True}, "keep_history"), ({"autoreset_mode": "NextStep"}, "within the"):
        with pytest.raises(ValueError, match=message):
            lookback.record(env.venv, **settings)


def test_setting_an_attribute_reaches_the_wrapper_within():
    inner = vec_env.VecNormalize(vec_env.DummyVecEnv([partial(gymnasium.make, "CartPole-v1")]))
    recorder = lookback.record(inner)
    recorder.training = recorder.norm_reward = False
    recorder.reset()
    assert recorder.step(np.zeros(1, int))[1].tolist() == [1]
    assert (inner.training, recorder.training, inner.obs_rms.mean.tolist()) == (False, False, [0, 0, 0, 0])


def test_after_a_reset_through_env_method_the_recorder_needs_its_own():
    recorder = lookback.record(vec_env.DummyVecEnv([partial(gymnasium.make, "CartPole-v1")]))
    recorder.reset()
    recorder.step(np.zeros(1, int))
    recorder.env_method("reset", indices=[0])
    with pytest.raises(EpisodeError, match=r"env_method\('reset'\) has moved the envs"):
        recorder.step(np.zeros(1, int))
    recorder.reset()
    recorder.step(np.zeros(1, int))
    assert [(len(episode), episode.is_truncated) for episode in recorder.drain()] == [(1, True), (1, False)]
