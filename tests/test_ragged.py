"""Ragged fields in every place that keeps steps; `pad_ragged`; and `tokens`."""

import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import lookback
from lookback import Collector, Dataset, Episodes, ReplayBuffer, SingleAgentEpisode, pad_ragged, tokens
from lookback.errors import EpisodeError
from lookback.items.values import object_array
from tests.envs import MODES, advance, vector
from tests.plain import plain

TOKENS = spaces.Sequence(spaces.Discrete(99), stack=True)


class Echo(gymnasium.Env):
    """It answers with the action's tokens but the first, each plus 1, and ends after two turns."""

    observation_space = action_space = TOKENS

    def __init__(self):
        self.metadata = {"render_modes": []}

    def reset(self, *, seed=None, options=None):
        self.turns = 0
        return np.array([50, 51]), {}

    def step(self, action):
        self.turns += 1
        return np.asarray(action)[1:] + 1, float(len(action)), self.turns == 2, False, {}


TURNS = [np.array([1, 2]), np.array([3, 4, 5])]
EXPECTED = {"obs": [[50, 51], [3]], "action": [[1, 2], [3, 4, 5]], "logp": [[-1, -2], [-3, -4, -5]]}


def by_hand(finalized):
    episode = SingleAgentEpisode(observation_space=TOKENS, action_space=TOKENS, ragged=["logp"])
    episode = pickle.loads(pickle.dumps(episode.finalize() if finalized else episode))
    episode.add_env_reset((env := Echo()).reset()[0])
    for action in TURNS:
        obs, reward, terminated, *_ = env.step(action)
        extras = {"value": 0.5, "logp": (-1.0 * action).tolist()}
        episode.add_env_step(obs, action, reward, terminated=terminated, extra_model_outputs=extras)
    return episode


def fields_of(source):
    return {key: plain(source[key])[:2] for key in EXPECTED}


@pytest.mark.parametrize("finalized", [False, True])
def test_they_go_through_every_store_and_file(finalized, tmp_path):
    episode, replay, dataset = by_hand(finalized), ReplayBuffer(9), Dataset(tmp_path / "data", "a")
    replay.add(episode), dataset.add(episode)
    lookback.save(tmp_path / "all", [episode, Episodes([episode[:1], episode[1:]]), replay])
    for source in (episode, dataset, dataset[0], *lookback.load(tmp_path / "all")):
        assert fields_of(source) == EXPECTED
        assert (source["logp"].dtype, type(source["logp"][0])) == (object, np.ndarray)


@pytest.mark.parametrize("into", [False, True])
@pytest.mark.parametrize("mode", [None, *MODES], ids=str)
def test_recorders_take_them(mode, into):
    """In the first step all lengths are the same."""
    replay = ReplayBuffer(99) if into else None
    env = lookback.record(
        Echo() if mode is None else vector([Echo] * 2, mode), ragged=["logp"], into=replay, lookback=2
    )
    env.reset()
    for action, other in zip(TURNS, ([7, 7], [7]), strict=True):
        if mode is None:
            env.step(action, logp=-1.0 * action)
        else:
            advance(env, (action, np.array(other)), logp=[-1.0 * action, np.zeros(len(other))])
    episodes = Episodes(replay.episodes() if into else env.drain())
    assert fields_of(episodes) == EXPECTED
    assert plain(episodes.last_obs[0]) == [5, 6]


@pytest.mark.parametrize("way", ["step", "extend"])
def test_so_does_a_collector(way):
    collector = Collector(1, TOKENS, TOKENS, autoreset_mode="NextStep", ragged=["logp"])
    collector.reset([np.array([50, 51])])
    values = [[own] for own in TURNS], [[own[1:] + 1] for own in TURNS], *np.zeros((3, 2, 1))
    logp = [[-1.0 * own] for own in TURNS]
    if way == "extend":
        collector.extend(*values, logp=logp)
    for t in range(2 if way == "step" else 0):
        collector.step(*(own[t] for own in values), logp=logp[t])
    assert fields_of(collector.drain(packed=True)) == EXPECTED


@pytest.mark.parametrize("settings", [{}, {"into": ReplayBuffer}, {"joint": True}], ids=str)
def test_so_do_the_recorders_of_agents(settings):
    settings = {name: value(99) if name == "into" else value for name, value in settings.items()}
    env = lookback.record(pytest.importorskip("tests.zoo_envs").adding("parallel"), ragged=["logp"], **settings)
    env.reset()
    for length in (1, 2):
        env.step(dict.fromkeys(env.agents, 1), logp={agent: np.ones(length) for agent in env.agents})
    episodes = Episodes(settings["into"].episodes() if "into" in settings else env.drain())
    assert plain(episodes["logp.0" if "joint" in settings else "logp"])[:2] == [[1], [1, 1]]


def test_replay_declares_one_with_none_and_counts_its_bytes():
    replay = ReplayBuffer(9)
    replay.add_step(0, 0, 1.0, 1, False, False)
    replay.add_field("boxes", (None, 2), np.int16)
    replay = pickle.loads(pickle.dumps(replay))
    before = replay.nbytes
    replay.add_step(1, 0, 1.0, 2, False, False, boxes=np.ones((1000, 2)))
    assert replay.nbytes == before + 4000
    replay.add_step(2, 0, 1.0, 3, False, False, boxes=[[1, 2]])
    replay.add_step(3, 0, 1.0, 4, False, False, boxes=[])
    replay.update([1], boxes=[[[3, 4], [5, 6]]])
    assert plain(replay["boxes"]) == [[], [[3, 4], [5, 6]], [[1, 2]], []]
    assert {(item.dtype.name, item.shape[1:]) for item in replay["boxes"]} == {("int16", (2,))}
    for boxes, message in (np.ones((3, 3)), r"expected shape \(None, 2\)"), ([[0.5, 1]], "a value that int16 holds"):
        with pytest.raises(ValueError, match=message):
            replay.add_step(4, 0, 1.0, 5, False, False, boxes=boxes)
    assert len(replay) == 4


def test_one_that_was_not_declared_names_the_cure():
    env = lookback.record(Echo())
    env.reset()
    env.step(TURNS[0], logp=np.zeros(2))
    with pytest.raises(ValueError, match=r"expected shape \(2,\), found \(3,\) .* list the extra in ragged="):
        env.step(TURNS[1], logp=np.zeros(3))
    assert (env.unwrapped.turns, len(env.drain()[0])) == (1, 1)
    env = lookback.record(vector([Echo] * 2))
    env.reset()
    with pytest.raises(ValueError, match="list the extra in ragged="):
        env.step(tuple(TURNS), logp=[np.zeros(2), np.zeros(3)])
    collector = Collector()
    collector.reset(np.zeros(2))
    with pytest.raises(ValueError, match="give it a Sequence space with stack=True"):
        collector.step(0, np.zeros(3), 0.0, False, False)


@pytest.mark.parametrize(
    ("ragged", "extras", "error", "message"),
    [
        ("logp", {}, TypeError, "ragged: expected a list of the names of extras"),
        (["action"], {}, ValueError, "ragged: expected the names of extras, found 'action' .* Sequence"),
        (["logp"], {"logq": [1]}, ValueError, "ragged: expected the extra 'logp' in every step"),
        (["logp"], {"logp": 0.5}, ValueError, "expected an array of numbers of any length for each step"),
    ],
)
def test_bad_declarations(ragged, extras, error, message):
    with pytest.raises(error, match=message):
        env = lookback.record(Echo(), ragged=ragged)
        env.reset()
        env.step(TURNS[0], **extras)


def test_pad_ragged_pads_each_leaf_to_its_longest():
    batch = lookback.sequences(by_hand(True), 3, keys=["obs", "logp", "value"])
    padded = pad_ragged(batch, fill=-100)
    assert plain(padded["obs"]) == [[[50, 51], [3, -100], [5, 6], [-100, -100]]]
    assert plain(padded["logp"]) == [[[-1, -2, -100], [-3, -4, -5], [-100] * 3]]
    assert plain(padded["lengths"]) == {"obs": [[2, 1, 2, 0]], "logp": [[2, 3, 0]]}
    assert (padded["obs"].dtype, padded["value"] is batch["value"], batch["obs"].dtype) == (np.int64, True, object)


def test_it_goes_into_nested_leaves_and_items_and_leaves_other_objects_alone():
    units = [{"hp": np.ones(count, np.uint8), "at": np.ones((count, 2))} for count in (1, 2)]
    others = {"text": object_array(["a", "bc"]), "unstacked": object_array([(np.ones(3), np.ones(3))] * 2)}
    padded = pad_ragged({"obs": {"units": object_array(units), **others}}, fill=-1)
    assert plain(padded["obs"]["units"]) == {"hp": [[1, -1], [1, 1]], "at": [[[1, 1], [-1, -1]], [[1, 1], [1, 1]]]}
    assert plain(padded["lengths"]) == {"obs.units": [1, 2]}
    assert all(padded["obs"][key] is leaf for key, leaf in others.items())
    with pytest.raises(ValueError, match="x: expected only the first length to vary"):
        pad_ragged({"x": object_array([np.ones((1, 2)), np.ones((1, 3))])})


TURN = st.tuples(*[st.lists(st.integers(1, 9), max_size=3)] * 2)


def talk(turns, number):
    episode = SingleAgentEpisode(observation_space=TOKENS, action_space=TOKENS, ragged=["logp"])
    episode.add_env_reset(np.array(turns[0][0] if turns else [], np.int32))
    for t, (_, action) in enumerate(turns):
        obs = turns[t + 1][0] if t + 1 < len(turns) else [77]
        extras = {"logp": np.array(action) / 2, "value": t + 0.25}
        episode.add_env_step(np.array(obs, np.int32), action, t + 1.0, extra_model_outputs=extras)
    episode.custom_data["n"] = number
    return episode


@given(st.lists(st.lists(TURN, max_size=3), min_size=1, max_size=4).filter(any))
def test_tokens_equal_lists_that_are_padded_by_hand(talks):
    expected = {key: [[] for _ in talks] for key in ("tokens", "valid", "mask", "reward", "logp", "value")}
    for row, turns in enumerate(talks):
        for t, (obs, action) in enumerate(turns):
            cells = [(token, True, False, 0, 0, 0) for token in obs]
            for cell in cells + [(token, True, True, t + 1, token / 2, t + 0.25) for token in action]:
                for column, value in zip(expected.values(), cell, strict=True):
                    column[row].append(value)
    sizes = list(map(len, expected["tokens"]))
    episodes = list(map(talk, talks, range(len(talks))))
    for source in (episodes, Episodes(episodes)):
        batch = tokens(source)
        assert plain(batch) == {
            key: [row + [0] * (max(sizes) - len(row)) for row in own] for key, own in expected.items()
        }
        assert (batch["tokens"].dtype, batch["mask"].dtype, batch["reward"].dtype) == (np.int64, bool, np.float32)
        assert plain(tokens(source, keys=["logp", "labels.n"], packed=True)) == {
            **{key: [cell for row in expected[key] for cell in row] for key in ("tokens", "valid", "mask", "logp")},
            "labels": {"n": list(range(len(talks)))},
            "position": [place for size in sizes for place in range(size)],
            "offsets": np.cumsum([0, *sizes]).tolist(),
        }


def test_fixed_lengths_and_single_tokens_serve_too():
    steps = {"observations": np.arange(3), "actions": np.array([[5, 6], [7, 8]]), "rewards": np.ones(2)}
    episode = SingleAgentEpisode(**steps, extra_model_outputs={"logp": -steps["actions"]}, len_lookback_buffer=0)
    batch = tokens(episode)
    assert (plain(batch["tokens"]), plain(batch["logp"])) == ([[0, 5, 6, 1, 7, 8]], [[0, -5, -6, 0, -7, -8]])
    assert tokens([], keys=["logp"])["tokens"].shape == (0, 0)


def test_what_tokens_cannot_lay_out_is_named():
    episode = talk([([1], [2, 3]), ([4], [5])], 0)
    with pytest.raises(EpisodeError, match=r"starts at step 1, so its row would lack .* drain with running=False"):
        tokens(episode[1:])
    with pytest.raises(ValueError, match="found 'action', which the tokens are made of"):
        tokens(episode, keys=["action"])
    episode.set_extra_model_outputs(key="logp", new_data=[0.1, 0.2], at_indices=1)
    with pytest.raises(
        ValueError, match="logp: expected an entry for each of the action's 1 tokens, found 2 in step 1"
    ):
        tokens(episode)
    episode.set_actions(new_data=np.array([0.5]), at_indices=1)
    with pytest.raises(TypeError, match="action: expected the tokens of a turn, as integers"):
        tokens(episode, keys=[])


@pytest.mark.parametrize("kind", [list, tuple])
def test_lists_and_tuples_in_a_stacked_sequence_become_arrays(kind):
    one, many = Collector(None, TOKENS, TOKENS), Collector(1, TOKENS, TOKENS, autoreset_mode="NextStep")
    one.reset(kind([1, 2]))
    many.reset([kind([1, 2])])
    for action, obs in [([3], []), ([4, 5], [6])]:
        one.step(kind(action), kind(obs), 0.0, False, False)
        many.step([kind(action)], [kind(obs)], [0.0], [False], [False])
    for collector in (one, many):
        episodes = collector.drain(packed=True)
        assert [(item.dtype, item.tolist()) for item in episodes["obs"]] == [(np.int64, [1, 2]), (np.int64, [])]
        assert pad_ragged(lookback.transitions(episodes))["action"].tolist() == [[3, 0], [4, 5]]


@pytest.mark.parametrize("odd", [5, None, "five"])
def test_pad_ragged_refuses_a_step_that_has_no_array(odd):
    with pytest.raises(ValueError, match="action: expected an array in each step, as others have; found"):
        pad_ragged({"action": object_array([np.array([1, 2]), odd])})


def test_a_number_for_a_ragged_extra_is_refused_by_its_name():
    collector, replay = Collector(ragged=["logp"]), ReplayBuffer(9)
    collector.reset(0)
    with pytest.raises(ValueError, match=r"logp.*expected an array of numbers of any length"):
        collector.step(0, 1, 0.0, False, False, logp=0.5)
    ids = replay.add(by_hand(True))
    with pytest.raises(ValueError, match="logp: expected an array of numbers of any length"):
        replay.update(ids, logp=[0.5, 0.5])
    assert fields_of(replay) == EXPECTED
    replay.update(ids, logp=[[1.0], [2.0, 3.0]])
    assert plain(replay["logp"]) == [[1], [2, 3]]


def test_a_ragged_column_can_be_set(tmp_path):
    episodes = Episodes(by_hand(True))
    episodes["logp"] = 2 * episodes["logp"]
    episodes["reference"] = [[1.0, 2.0], [3.0, 4.0, 5.0]]
    Dataset(tmp_path / "data", "a").add(episodes)
    for source in (episodes, list(episodes), Dataset(tmp_path / "data")):
        batch = tokens(source)
        assert batch["logp"][batch["mask"]].tolist() == [-2, -4, -6, -8, -10]
        assert batch["reference"][batch["mask"]].tolist() == [1, 2, 3, 4, 5]
    episodes["logp"] = [[1.0], [2.0]]
    assert plain(episodes["logp"]) == [[1], [2]]
    with pytest.raises(ValueError, match=r"logp.*expected an array of numbers of any length"):
        episodes["logp"] = [1.0, 2.0]


def test_a_data_loader_pads_each_batch_of_ids():
    data, episodes = pytest.importorskip("torch.utils.data"), Episodes(by_hand(True))
    loader = data.DataLoader(range(episodes.num_steps), 2, collate_fn=lambda ids: pad_ragged(episodes.get(ids)))
    assert [batch["action"].tolist() for batch in loader] == [[[1, 2, 0], [3, 4, 5]]]


def test_python_floats_in_a_stacked_sequence_take_the_precision_of_its_space():
    boxes = spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True)
    episode = SingleAgentEpisode(observation_space=boxes)
    episode.add_env_reset([])
    episode.add_env_step([[0.1, 0.2]], 0, 0.0)
    found = [(item.dtype, item.shape) for item in episode.get_observations()]
    assert found == [(np.float32, (0, 2)), (np.float32, (1, 2))]
