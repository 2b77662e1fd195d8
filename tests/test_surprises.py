"""Results that would be quietly wrong or misleading."""

import traceback

import numpy as np
import pytest

import lookback
from lookback import InfiniteLookbackBuffer, MultiAgentEpisode, ReplayBuffer, SingleAgentEpisode, gae
from tests.envs import Counting
from tests.plain import plain
from tests.replay.test_array_rewards import episode_of

USES = {
    "packed": lookback.Episodes,
    "replay": lambda episode: ReplayBuffer(9).add(episode),
    "transitions": lookback.transitions,
    "sequences": lambda episode: lookback.sequences([episode], 2),
    "advantages": lambda episode: lookback.add_advantages(episode, lambda obs: obs),
}


@pytest.mark.parametrize("use", USES)
def test_an_episode_that_is_all_lookback_is_refused(use, recwarn):
    USES[use](episode_of([1, 1]).cut(2))
    assert not recwarn
    single = SingleAgentEpisode(observations=[0, 1], actions=[0], rewards=[1])
    for episode in (single, MultiAgentEpisode(observations=[{"a": 0}, {"a": 1}], actions=[{"a": 0}])):
        with pytest.raises(ValueError, match="pass len_lookback_buffer=0"):
            USES[use](episode)


def test_nor_does_it_go_into_a_dataset(tmp_path):
    dataset = lookback.Dataset(tmp_path, "a")
    with pytest.raises(ValueError, match="pass len_lookback_buffer=0"):
        dataset.add([episode_of([1]), SingleAgentEpisode(observations=[0, 1, 2], actions=[0, 1], rewards=[1, 1])])
    assert len(dataset) == 0


def test_a_warning_points_at_the_users_line(tmp_path):
    with pytest.warns(UserWarning, match="not saved") as caught:
        lookback.save(tmp_path / "file", [object()], skip_unknown=True)
    assert caught[0].filename == __file__


def test_a_sum_of_float16_does_not_overflow():
    replay = ReplayBuffer(9)
    replay.add(episode_of([0] * 3, extra_model_outputs={"cost": np.full(3, 30_000, np.float16)}))
    assert plain(replay.get([0], n_step=3, gamma=1, summed=["cost"])["cost"]) == [90_000]
    assert episode_of(np.full(3, 30_000, np.float16)).get_return() == 90_000


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("gamma", "lam"), [(0, 1), (1, 0), (0, 0)])
def test_a_factor_of_zero_leaves_an_infinite_reward_out(gamma, lam):
    assert plain(gae([1, -np.inf], [0, 0, 0], terminated=True, gamma=gamma, lam=lam)[0]) == [1, -np.inf]


@pytest.mark.filterwarnings("error")
def test_nor_does_it_reach_another_episode_or_an_n_step_return_or_come_from_a_value():
    episodes, replay = [episode_of([1]), episode_of([1, -np.inf])], ReplayBuffer(9)
    lookback.add_advantages(episodes, lambda obs: 0 * obs)
    replay.add(episodes[1])
    assert [e.get_extra_model_outputs("advantage") for e in episodes] == [[1], [-np.inf] * 2]
    assert plain(replay.get([0], n_step=2, gamma=0)["reward"]) == [1]
    assert plain(gae([1], [0, np.inf], terminated=False, gamma=0, lam=1)[0]) == [1]


@pytest.mark.parametrize(
    "write",
    [
        lambda e: e.set_rewards(new_data="x", at_indices=0),
        lambda e: e.set_rewards(new_data=np.array(["1", "2"])),
        lambda e: e.set_rewards(new_data=[1, None]),
        lambda e: e.rewards.append("x"),
        lambda e: e.rewards.extend(InfiniteLookbackBuffer(["x"])),
        lambda e: episode_of(["x"]),
    ],
)
def test_a_reward_is_never_text(phase, write):
    episode = phase(episode_of([1, 2]))
    with pytest.raises(TypeError, match="rewards: expected numbers"):
        write(episode)
    assert plain(episode.get_rewards()) == [1, 2]


def test_ids_and_field_names_stay_text():
    name, replay = "\x1b[2J", ReplayBuffer(9)
    episode = episode_of([1], id_=name, extra_model_outputs={name: [1]}, terminated=True)
    replay.add(episode)
    texts = [repr(value) for value in (episode, replay, MultiAgentEpisode(name, observations=[{name: {name: 0}}]))]
    for call in (
        episode.cut,
        lambda: replay.add_step(0, 0, 0, 1, False, False, **{name: [1, 2]}),
        lambda: lookback.transitions(episode_of([1], id_=name, t_started=5), stack=2),
    ):
        with pytest.raises(ValueError) as caught:
            call()
        texts.append(str(caught.value))
    assert all("\x1b" not in text and "\\x1b" in text for text in texts)


def test_a_wrong_shape_is_a_plain_value_error():
    with pytest.raises(ValueError) as caught:
        InfiniteLookbackBuffer(np.zeros((1, 2))).append([1, 2, 3])
    assert traceback.format_exception_only(caught.value) == ["ValueError: item: expected shape (2,), found (3,)\n"]


def test_an_action_reaches_the_env_untouched():
    torch, inner, given = pytest.importorskip("torch"), Counting(), []
    step, inner.step = inner.step, lambda action: given.append(action) or step(action)
    env, action = lookback.record(inner), torch.tensor(2)
    env.reset(), env.step(action)
    assert given[0] is action
    assert plain(env.drain()[0].get_actions()) == [2]


@pytest.mark.parametrize("rewards", [[1, 2], [0.5, 0]], ids=["integers", "mixed"])
def test_integer_rewards_take_the_way_that_floats_take(rewards, monkeypatch):
    inner, replay = Counting([99]), ReplayBuffer(99)
    inner.step = lambda action: (inner.observation(), rewards[action], False, False, {})
    env = lookback.record(inner, into=replay)
    env.reset()
    for _ in range(4):
        env.step(0)
    monkeypatch.delattr("lookback.items.steps.StepCheck.checked")
    monkeypatch.delattr("lookback.storage.fields.FieldStores.fitted")
    env.step(1)
    assert plain(replay.get([3, 4])["reward"]) == rewards
