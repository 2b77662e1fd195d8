"""Recording batched simulators: stand-ins for those that need a GPU, and the real SuperSuit and envpool."""

import gymnasium
import numpy as np
import pytest

import lookback
from lookback.errors import EpisodeError
from lookback.items.trees import all_leaves
from tests.plain import plain

torch = pytest.importorskip("torch")
simulators = pytest.importorskip("tests.simulators")

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def played(env, calls, **settings):
    recorder = lookback.record(env, **settings)
    recorder.reset()
    for _ in range(calls):
        recorder.step(torch.zeros(env.unwrapped.num_envs, 2, device=env.unwrapped.device))
    return recorder


def observed(episodes):
    return [all_leaves(episode.get_observations())[0][:, 0].tolist() for episode in episodes]


@pytest.mark.parametrize("key", ["final_obs", "final_observation"])
def test_a_batch_that_resets_within_the_step(key):
    recorder = played(simulators.Bare(key=key), 3)
    assert isinstance(recorder, gymnasium.Wrapper)
    assert observed(recorder.drain(running=False)) == [[0, 1, 2], [10, 11, 12, 13]]


def test_a_mode_that_a_vector_env_has_left_in_the_shared_metadata_does_not_count(monkeypatch):
    monkeypatch.setitem(gymnasium.Env.metadata, "autoreset_mode", gymnasium.vector.AutoresetMode.NEXT_STEP)
    assert observed(played(simulators.Bare(), 3).drain(running=False)) == [[0, 1, 2], [10, 11, 12, 13]]


def test_a_batch_of_one():
    assert observed(played(simulators.Bare(1), 2).drain()) == [[0, 1, 2]]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["IsaacLab", "ManiSkillVector"])
def test_drains_and_replay_have_the_true_last_observations(kind, device):
    make, replay = getattr(simulators, kind), lookback.ReplayBuffer(99)
    played(make(device=device), 6, into=replay)
    expected = [[0, 1, 2]] * 3 + [[10, 11, 12, 13]] * 2
    assert observed(played(make(device=device), 6).drain()) == sorted(observed(replay.episodes())) == expected


@pytest.mark.parametrize("kind", ["Bare", "ManiSkill", "ManiSkillVector"])
@pytest.mark.parametrize("named", [[0], torch.tensor([0]), torch.tensor([True, False])], ids=repr)
def test_the_other_envs_go_on_after_a_reset_by_env_idx(kind, named):
    recorder = played(getattr(simulators, kind)(), 1)
    recorder.reset(options={"env_idx": named})
    recorder.step(torch.zeros(2, 2))
    episodes = recorder.drain()
    assert observed(episodes) == [[0, 1], [0, 1], [10, 11, 12]]
    assert [episode.is_truncated for episode in episodes] == [True, False, False]


@pytest.mark.parametrize("env_ids", [torch.tensor([0]), slice(1)], ids=repr)
def test_so_they_do_by_env_ids_even_if_their_observations_are_drawn_again(env_ids):
    recorder = played(simulators.IsaacLab(), 1)
    recorder.unwrapped.noise = 0.5
    recorder.reset(env_ids=env_ids)
    assert recorder.t.tolist() == [0, 1]


def test_an_env_that_ignores_the_option_has_reset_all():
    recorder = played(simulators.Mjlab(auto_reset=False), 1)
    with pytest.warns(UserWarning, match="Mjlab ignored env_idx and reset all envs"):
        recorder.reset(options={"env_idx": [0]})
    assert recorder.t.tolist() == [0, 0]


def test_so_has_a_sync_vector_env_that_is_given_env_idx():
    recorder = lookback.record(gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="sync"))
    recorder.reset()
    recorder.step(np.zeros(2, int))
    with pytest.warns(UserWarning, match="ignored env_idx"):
        recorder.reset(options={"env_idx": [0]})
    assert recorder.t.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"env_ids": [2]}, IndexError, "env_ids: expected indices from 0 to 1, found 2"),
        ({"env_ids": [0.5]}, TypeError, "env_ids: expected indices of envs"),
        ({"env_ids": [0], "options": {"env_idx": [1]}}, ValueError, "expected one way to name the envs"),
    ],
)
def test_a_bad_reset_reaches_no_env(arguments, error, message):
    recorder = played(simulators.IsaacLab(), 1)
    with pytest.raises(error, match=message):
        recorder.reset(**arguments)
    recorder.step(torch.zeros(2, 2))
    assert observed(recorder.drain()) == [[0, 1, 2], [10, 11, 12]]


def test_an_info_with_no_row_per_env_belongs_to_each_and_old_finals_to_none():
    recorder = played(simulators.IsaacLab(), 4, info_fields=["log"])
    episode = recorder.drain()[2]  # The first of env 1.
    assert plain(episode.get_infos()) == [
        {"log": {"mean": 0}},
        {"log": {"mean": 1}, "count": 1},
        {"log": {"mean": 2}, "count": 2},
        {"log": {"mean": 2}, "count": 3},
    ]
    assert plain(episode.get_extra_model_outputs("log")) == {"mean": [1, 2, 2]}
    recorder.step(torch.zeros(2, 2))
    assert [list(chunk.get_infos(-1)) for chunk in recorder.drain()] == [["log", "count"]] * 2


@pytest.mark.parametrize("make", [lambda: simulators.IsaacLab(compute_final_obs=False), simulators.Mjlab])
def test_a_simulator_that_shows_no_last_observations(make):
    episodes = played(make(), 3, final_obs=False).drain(running=False, packed=True)
    assert (observed(episodes), episodes.last_obs_unknown.tolist()) == ([[0, 1, 1], [10, 11, 12, 12]], [True, True])
    recorder = played(make(), 1)
    with pytest.raises(ValueError, match=r"final_obs=False to record.*autoreset_mode="):
        recorder.step(torch.zeros(2, 2))
    assert observed(recorder.drain()) == [[0, 1], [10, 11]]


def test_an_end_with_no_final_obs_must_be_followed_by_a_reset():
    recorder = played(simulators.Bare(resets_itself=False), 2)
    recorder.set_recording(state := recorder.get_recording())
    assert state["settings"]["autoreset_mode"] is None
    recorder = played(simulators.Bare(resets_itself=False), 2)
    with pytest.raises(EpisodeError, match=r"envs \[0\] have ended.*final_obs=False to record.*autoreset_mode="):
        recorder.step(torch.zeros(2, 2))
    recorder.reset(options={"env_idx": [0]})
    recorder.step(torch.zeros(2, 2))
    assert observed(recorder.drain()) == [[0, 1, 2], [0, 1], [10, 11, 12, 13]]


def test_a_batch_stays_usable_as_what_it_was():
    env = simulators.Mjlab(auto_reset=False)
    recorder = played(env, 2)
    recorder.reset(env_ids=torch.tensor([0]))
    assert (recorder.unwrapped, recorder.num_envs, recorder.device) == (env, 2, "cpu")
    assert observed(recorder.drain(running=False)) == [[0, 1, 2]]
    recorder.close()
    assert env.is_closed
    wrapped = played(gymnasium.wrappers.OrderEnforcing(simulators.IsaacLab()), 3)
    assert (wrapped.num_envs, wrapped.single_action_space.shape) == (2, (2,))
    assert observed(wrapped.fork().drain()) == observed(wrapped.drain())


def test_a_batch_of_one_takes_an_action_with_or_without_the_env_axis():
    recorder = played(simulators.ManiSkill(1), 1)
    recorder.step(np.ones(2, np.float32))
    assert plain(recorder.drain()[0].get_actions()) == [[0, 0], [1, 1]]


def test_a_wrapper_that_takes_the_env_axis_away_makes_a_single_env():
    recorder = lookback.record(simulators.OnTheCpu(simulators.ManiSkill(1)))
    recorder.reset()
    recorder.step(np.zeros(2, np.float32))
    assert (type(recorder), observed(recorder.drain())) == (lookback.EnvRecorder, [[0, 1]])


def test_a_wrapper_that_leaves_final_obs_unchanged_is_refused():
    env = gymnasium.wrappers.TransformObservation(simulators.Bare(), lambda obs: -obs, None)
    with pytest.raises(ValueError, match="TransformObservation changes the observations, but not the final_obs"):
        played(env, 2)


def test_what_cannot_be_wrapped_is_sent_to_a_collector():
    with pytest.raises(TypeError, match=r"lookback\.Collector"):
        lookback.record(object())


def test_supersuit_gives_what_the_agents_own_episodes_have():
    supersuit, spread = pytest.importorskip("supersuit"), pytest.importorskip("mpe2.simple_spread_v4")
    agents = lookback.record(spread.parallel_env(max_cycles=3))
    recorder = lookback.record(supersuit.pettingzoo_env_to_vec_env_v1(agents))
    recorder.reset(seed=0)
    for call in range(6):
        recorder.step(np.arange(3) + call % 2)
    games = agents.drain(running=False)
    expected = [game.agent_episodes[agent] for agent in agents.possible_agents for game in games]
    found = recorder.drain()
    assert len(found) == len(expected) == 6
    for ours, theirs in zip(found, expected, strict=True):
        assert plain(ours.get_observations()) == plain(theirs.get_observations())
        assert (plain(ours.get_actions()), ours.is_truncated) == (plain(theirs.get_actions()), True)
        np.testing.assert_allclose(ours.get_rewards(), theirs.get_rewards(), rtol=1e-6)


def check_cartpole(episodes):
    """The cart moves by its velocity, so each observation must follow from the one before."""
    batch = lookback.transitions(episodes)
    np.testing.assert_allclose(batch["next_obs"][:, 0], batch["obs"][:, 0] + 0.02 * batch["obs"][:, 1], atol=1e-6)
    assert ((batch["next_obs"][:, 1] > batch["obs"][:, 1]) == batch["action"]).all()
    assert ((np.abs(batch["next_obs"][:, 2]) > 0.2094) == batch["terminated"]).all()
    assert batch["terminated"].sum() > 5


def test_envpool():
    pool = pytest.importorskip("envpool").make("CartPole-v1", env_type="gymnasium", num_envs=4, seed=0)
    recorder, rng = lookback.record(pool), np.random.default_rng(0)
    recorder.reset()
    for call in range(100):
        recorder.step(rng.integers(2, size=4))
        if call % 10 == 9:
            recorder.reset(options={"reset_mask": np.array([False, True, False, True])})
    check_cartpole(recorder.drain())


def test_an_async_envpool_goes_through_a_collector():
    pool = pytest.importorskip("envpool").make("CartPole-v1", env_type="gymnasium", num_envs=6, batch_size=2, seed=0)
    with pytest.raises(TypeError, match=r"lookback\.Collector, with envs="):
        lookback.record(pool)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("IsaacLab", {"env_ids": torch.zeros(0, dtype=int)}),
        ("ManiSkill", {"options": {"env_idx": []}}),
        ("Bare", {"options": {"env_idx": torch.zeros(2, dtype=bool)}}),
    ],
)
def test_a_reset_of_no_env_changes_nothing(kind, arguments):
    recorder = played(getattr(simulators, kind)(), 1)
    recorder.reset(**arguments)
    recorder.step(torch.zeros(2, 2))
    assert observed(recorder.drain()) == [[0, 1, 2], [10, 11, 12]]


@pytest.mark.parametrize("kind", ["IsaacLab", "Mjlab"])
def test_setting_an_attribute_reaches_the_env(kind):
    env = getattr(simulators, kind)()
    recorder = lookback.record(env, final_obs=False)
    recorder.rewards = torch.full((2,), 3.0)
    recorder.reset()
    assert recorder.step(torch.zeros(2, 2))[1].tolist() == env.rewards.tolist() == [3, 3]


def test_envpool_names_envs_by_env_id():
    pool = pytest.importorskip("envpool").make("CartPole-v1", env_type="gymnasium", num_envs=4, seed=0)
    recorder, rng, named = lookback.record(pool), np.random.default_rng(0), np.array([3, 1], np.int32)
    recorder.reset()
    for call in range(200):
        recorder.step(rng.integers(2, size=4))
        if call % 10 == 9:
            obs, _ = recorder.reset(env_id=named) if call % 20 == 9 else recorder.reset(named)
            assert plain(recorder.window(1)[named, 0]) == plain(obs)
    with pytest.raises(ValueError, match=r"env_id: .* lookback\.Collector, with envs="):
        recorder.step(np.zeros(4, int), env_id=np.array([3, 2, 1, 0]))
    check_cartpole(recorder.drain())
