"""Our buffer beside Stable-Baselines3's own, each filled by their loop."""

import runpy

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation

sb3 = pytest.importorskip("stable_baselines3")

from stable_baselines3.common.evaluation import evaluate_policy  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize  # noqa: E402

from lookback.interop.sb3 import ReplayBuffer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


def make(name, as_dict=False):
    env = gymnasium.make(name, max_episode_steps=12)
    if not as_dict:
        return env
    space = spaces.Dict(flat=env.observation_space, side=spaces.Discrete(2), wide=spaces.Box(-9, 9, (300,)))
    return TransformObservation(env, lambda o: {"flat": o, "side": int(o[0] > 0), "wide": np.resize(o, 300)}, space)


def filled(algorithm, name, as_dict=False, normalised=False, **options):
    env = DummyVecEnv([lambda: make(name, as_dict)] * 2)
    if normalised:
        env = VecNormalize(env, clip_reward=0.3, norm_obs_keys=["flat"] if as_dict else None)
    policy = "MultiInputPolicy" if as_dict else "MlpPolicy"
    return algorithm(policy, env, buffer_size=61, learning_starts=999, seed=0, **options).learn(96)


def samples_of(model):
    """The dtypes and shapes, and the distinct rows in order."""
    found = model.replay_buffer.sample(3000, model.get_vec_normalize_env())._asdict()
    leaves = {
        (name, key): leaf
        for name, value in found.items()
        for key, leaf in (value.items() if isinstance(value, dict) else [("", value)])
        if leaf is not None
    }
    rows = np.concatenate([leaves[key].numpy().reshape(3000, -1) for key in sorted(leaves)], 1)
    return {key: (leaf.dtype, leaf.shape) for key, leaf in leaves.items()}, np.unique(rows, axis=0)


@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize(("as_dict", "n_steps"), [(False, 1), (True, 1), (False, 3)])
@pytest.mark.parametrize(
    ("algorithm", "name"), [("DQN", "CartPole-v1"), ("DQN", "FrozenLake-v1"), ("TD3", "Pendulum-v1")]
)
def test_the_same_steps_give_the_same_samples(algorithm, name, as_dict, n_steps, normalised):
    if name == "FrozenLake-v1":  # Its observations are discrete, which VecNormalize refuses.
        as_dict = normalised = False
    arguments = getattr(sb3, algorithm), name, as_dict, normalised
    options = {"n_steps": n_steps, "gamma": 0.9, "compress": as_dict}
    theirs = filled(*arguments, n_steps=n_steps, gamma=0.9)
    ours = filled(*arguments, replay_buffer_class=ReplayBuffer, replay_buffer_kwargs=options)
    (their_form, their_rows), (our_form, our_rows) = samples_of(theirs), samples_of(ours)
    assert our_form == their_form and our_rows == pytest.approx(their_rows, rel=1e-5, abs=1e-6)
    assert [getattr(ours.replay_buffer, name) for name in ("pos", "full", "buffer_size")] == [18, True, 30]
    replay = ours.replay_buffer.replay
    assert len(replay) == 60 and (replay["truncated"].any() or name == "FrozenLake-v1")


def seeded_draw(model, seed):
    model.set_random_seed(seed)
    return model.replay_buffer.sample(9).actions.tolist()


def test_each_seed_draws_its_own_batches_from_a_loaded_buffer(tmp_path):
    filled(sb3.SAC, "Pendulum-v1", replay_buffer_class=ReplayBuffer).save_replay_buffer(tmp_path / "buffer")
    draws = []
    for seed in (1, 2, 3, 1):
        model = sb3.SAC("MlpPolicy", DummyVecEnv([lambda: make("Pendulum-v1")] * 2), buffer_size=61, seed=seed)
        model.load_replay_buffer(tmp_path / "buffer")
        draws.append(str(model.replay_buffer.sample(9).actions.tolist()))
    assert (len(set(draws)), draws[0]) == (3, draws[3])


def test_a_version_that_ignores_n_steps_in_silence_is_refused(monkeypatch):
    with pytest.warns(UserWarning, match="`n_steps=3` is ignored"):
        sb3.DQN("MlpPolicy", "CartPole-v1", n_steps=3, replay_buffer_class=ReplayBuffer, buffer_size=9)
    monkeypatch.setattr(sb3, "__version__", "2.9.0")
    with pytest.raises(ImportError, match=r"needs Stable-Baselines3 2\.9\.2 or later, found 2\.9\.0"):
        runpy.run_module("lookback.interop.sb3")


def test_steps_that_look_like_resets_are_taken_from_their_loop():
    buffer, same = ReplayBuffer(99, spaces.Discrete(2), spaces.Discrete(2)), np.zeros(1, int)
    for _ in range(20):
        buffer.add(same, same, same, np.zeros(1), np.ones(1), [{}])
    assert buffer.size() == 20


def test_seeds_saves_resets_and_further_learning(tmp_path):
    first, second = (filled(sb3.SAC, "Pendulum-v1", replay_buffer_class=ReplayBuffer) for _ in range(2))
    first.save_replay_buffer(tmp_path / "buffer"), first.save(tmp_path / "model")
    loaded = sb3.SAC.load(tmp_path / "model", first.env)
    loaded.load_replay_buffer(tmp_path / "buffer")
    actions = [seeded_draw(model, 0) for model in (first, second, loaded)]
    assert actions[0] == actions[1] == actions[2] and np.abs(first.replay_buffer.replay["action"]).max() <= 1
    assert loaded.replay_buffer._get_samples(np.array([0, 29])).rewards.shape == (2, 1)
    loaded.replay_buffer.reset()
    assert loaded.learn(10).replay_buffer.size() == 5
    lean = filled(sb3.DQN, "CartPole-v1", replay_buffer_class=ReplayBuffer, optimize_memory_usage=True)
    assert lean.learn(10).replay_buffer.size() == 30
    with pytest.raises(ValueError, match="gamma: expected the algorithm's own"):
        filled(sb3.DQN, "CartPole-v1", replay_buffer_class=ReplayBuffer, replay_buffer_kwargs={"n_steps": 3})


def test_a_buffer_of_dicts_is_saved_and_loaded(tmp_path):
    model = filled(sb3.DQN, "CartPole-v1", as_dict=True, replay_buffer_class=ReplayBuffer)
    before = model.replay_buffer.replay
    model.save_replay_buffer(tmp_path / "buffer"), model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer.replay == before and model.replay_buffer.replay is not before


def test_their_dqn_learns_on_it():
    options = {"learning_rate": 2e-3, "target_update_interval": 100, "exploration_fraction": 0.3, "train_freq": 2}
    buffer = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"n_steps": 3, "gamma": 0.99}}
    model = sb3.DQN("MlpPolicy", "CartPole-v1", seed=0, **buffer, **options).learn(5000)
    assert evaluate_policy(model, model.env, 5)[0] > 100  # At random: 22.


def test_their_sac_learns_on_it():
    pytest.importorskip("mujoco")
    options = {"learning_rate": 3e-3, "batch_size": 64, "policy_kwargs": {"net_arch": [32, 32]}, "tau": 0.05}
    model = sb3.SAC("MlpPolicy", "InvertedPendulum-v5", seed=0, replay_buffer_class=ReplayBuffer, **options).learn(1500)
    assert evaluate_policy(model, model.env, 5)[0] > 40  # At random: 5. With no force: 26.
