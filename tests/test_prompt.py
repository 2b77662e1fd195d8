"""What a NumPy user types at a prompt."""

import copy
import pickle

import numpy as np
import pytest
from gymnasium.spaces import Box
from hypothesis import given

import lookback
from lookback import InfiniteLookbackBuffer as Buffer
from lookback import MultiAgentEpisode, ReplayBuffer, SingleAgentEpisode
from tests.list_model import episode_lists
from tests.plain import plain, rows


@pytest.fixture
def episode(phase):
    steps = {"observations": [[t, -t] for t in range(5)], "actions": [5, 6, 7, 8], "rewards": [9, 0, 1, 2]}
    extras = {"v": [1, 2, 3, 4]}
    return phase(
        SingleAgentEpisode(
            "id", **steps, extra_model_outputs=extras, terminated=True, t_started=1, len_lookback_buffer=1
        )
    )


@given(episode_lists(unknown=False))
def test_columns_and_steps_are_those_of_transitions(episodes):
    episode = episodes[0]
    batch = lookback.transitions(episode)
    assert {key: plain(episode[key]) for key in batch} == plain(batch)
    assert plain(list(episode)) == rows(batch) == plain([episode[t - len(episode)] for t in range(len(episode))])
    assert plain(episode.table()["t"]) == plain(episode["t"]) == list(range(episode.t_started, episode.t))


def with_dtypes(table):
    return [(name, column.dtype, plain(column)) for name, column in table.items()]


@given(episode_lists())
def test_the_tables_of_an_episode_are_those_of_its_packed_copy(episodes):
    episode = episodes[0]
    packed = lookback.Episodes(episode)
    assert with_dtypes(episode.table("step")) == with_dtypes(packed.table("step"))
    assert with_dtypes(episode.table("episode")) == with_dtypes(packed.table("episode"))


def test_a_column_is_a_read_only_copy_that_numpy_can_index(episode):
    assert plain(episode["obs"][episode["reward"] > 0, 0]) == [2, 3]
    rewards = episode["reward"]
    with pytest.raises(ValueError, match="read-only"):
        rewards[0] = 5
    episode.rewards[0] = 5
    assert (plain(rewards), episode["reward"].dtype) == ([0, 1, 2], np.int64)
    assert plain(SingleAgentEpisode()["reward"]) == list(SingleAgentEpisode()) == []


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        (3, IndexError, "for 3 steps"),
        (-4, IndexError, "for 3 steps"),
        ("rewards", KeyError, "'reward', 'v'"),
        (1.0, TypeError, "a key"),
    ],
)
def test_a_wrong_index_of_an_episode(episode, index, error, message):
    with pytest.raises(error, match=message):
        episode[index]


def test_a_table_goes_into_pandas(episode):
    frame = pytest.importorskip("pandas").DataFrame(episode.table())
    assert frame.query("reward > 0")["obs[1]"].tolist() == [-2, -3]


def test_assigning_to_a_field_sets_it_and_keeps_the_lookback(episode):
    episode.rewards = np.sign(episode.rewards) / 2
    episode.rewards += 1
    episode.observations = np.zeros((4, 2))
    episode.infos = [{"n": n} for n in range(4)]
    episode.extra_model_outputs["v"] = [7, 8, 9]
    episode.extra_model_outputs["new"] = np.ones(3)
    found = [buffer.data for buffer in (episode.rewards, episode.observations, *episode.extra_model_outputs.values())]
    assert plain(found) == [[10, 1, 1.5, 1.5], [[0, 0]] * 5, [1, 7, 8, 9], [0, 1, 1, 1]]
    before = copy.deepcopy(episode)
    with pytest.raises(IndexError, match="expected 3 items"):
        episode.actions = [1, 2]
    with pytest.raises(IndexError, match="expected 3 items"):
        episode.extra_model_outputs["other"] = [1]
    assert episode == before == pickle.loads(pickle.dumps(episode)) and episode.get_infos(-1) == {"n": 3}
    assert pickle.loads(pickle.dumps(episode.extra_model_outputs)) == episode.extra_model_outputs


def test_episodes_hash_by_id_and_are_one_object_to_numpy(episode):
    team, replay = MultiAgentEpisode("id"), ReplayBuffer(9)
    replay.add(episode)
    assert len({episode, episode.fork(), team}) == 2 and hash(episode) == hash(episode[1:]) == hash(team)
    for things in ([episode, episode.fork()], [team, team.fork()], [replay, replay.fork()]):
        assert np.array(things).shape == (2,)
        assert sorted(map(id, np.random.default_rng(0).choice(things, 2, replace=False))) == sorted(map(id, things))
    assert list(np.random.default_rng(0).choice(lookback.Episodes([episode] * 3), 2)) == [episode.finalize()] * 2
    with pytest.raises(TypeError, match="ask for a column"):
        np.asarray(episode, float)


def test_an_agent_is_an_index_unless_it_is_an_integer():
    team = MultiAgentEpisode(observations=[{"a": 0, ("b", 1): 1, 2: 2}])
    assert team["a"] is team.agent_episodes["a"] and team["b", 1].agent_id == ("b", 1)
    with pytest.raises(TypeError, match=r"use agent_episodes\[2\]"):
        team[2]
    with pytest.raises(KeyError, match="has no agent 'c'"):
        team["c"]


def test_a_slice_of_replay_is_a_batch():
    replay = ReplayBuffer(5)
    for t in range(8):
        replay.add_step(t, t, 0.0, t + 1, False, False)
    for index in np.s_[-2:, :9:2, ::-1, 4:2]:
        assert plain(replay[index]) == plain(replay.get(replay.ids()[index]))
    with pytest.raises(TypeError, match="call get"):
        replay[[3]]


def test_an_index_of_replay_is_one_step():
    replay = ReplayBuffer(5)
    for t in range(8):
        replay.add_step({"x": [t, t]}, t, 0.5, {"x": [t + 1, t + 1]}, t == 7, False, note=f"n{t}")
    step = plain(replay[-1])
    assert (step["obs"], step["next_obs"], step["action"]) == ({"x": [7, 7]}, {"x": [8, 8]}, 7)
    assert (step["id"], step["terminated"], step["note"]) == (7, True, "n7")
    assert replay[np.int64(0)]["id"] == 3
    with pytest.raises(IndexError, match="index 5 is out of range for 5 steps; for an id, call get"):
        replay[5]


def test_a_buffer_works_in_numpy(phase):
    buffer = phase(Buffer([np.nan, 1.0, np.nan, 3.0], 1))
    assert (buffer.shape, buffer.dtype, np.nansum(buffer), np.sum(phase(Buffer([9, 1, 2], 1)))) == (
        (3,),
        np.float64,
        4,
        3,
    )
    assert plain(buffer[~np.isnan(buffer)]) == plain(buffer[[True, False, True]]) == plain(buffer[[0, 2]]) == [1, 3]
    buffer[np.isnan(buffer)] = [2]
    np.asarray(buffer)[:] = 0
    assert (
        plain(np.square(buffer)) == [1, 4, 9]
        and lookback.gae(buffer, [0] * 4, terminated=True, gamma=1, lam=1)[1][0] == 6
    )
    with pytest.raises(IndexError, match="a mask with an entry for each of 3 items, found 4"):
        buffer[np.ones(4, bool)]


def test_shapes_and_dtypes_nest_as_items_do():
    buffer = Buffer([{"x": np.zeros(2, np.uint8), "pair": (1.0, "text")}] * 3, 1)
    assert buffer.shape == {"x": (2, 2), "pair": ((2,), (2,))}
    assert buffer.dtype == {"x": np.uint8, "pair": (np.float64, object)}
    empty, mixed = Buffer(space=Box(0, 1, (3,))), Buffer([1, {"a": 2}])
    assert [(own.shape, own.dtype) for own in (empty, mixed)] == [((0, 3), np.float32), ((2,), object)]


def test_reprs_show_values(episode):
    assert (
        repr(Buffer(list(range(10)), 2))
        == "InfiniteLookbackBuffer([2, 3, 4, ..., 7, 8, 9], len=8, lookback=2, list, int64)"
    )
    assert repr(Buffer(["\x1b"])).isprintable() and "return=3," in repr(episode)
    ragged = SingleAgentEpisode(observations=[0, 0, 0], actions=[0, 0], rewards=[1, [1, 2]], len_lookback_buffer=0)
    assert "return=?" in repr(ragged)


def test_in_asks_for_a_key(episode):
    replay, episodes = ReplayBuffer(9), lookback.Episodes([episode] * 2)
    replay.add(episode)
    for holder in (episode, episodes, replay):
        assert [key in holder for key in ("v", "next_obs", "terminated", "other")] == [True, True, True, False]
    assert episode.finalize() in episodes and len(episodes[np.where([False, True])]) == 1
    assert "a" in MultiAgentEpisode(observations=[{"a": 0}])
    with pytest.raises(TypeError, match=r"use brackets, as in episode\.observations\[:, 0\]"):
        episode.get_observations((slice(None), 1))


def test_a_data_loader_takes_a_history_of_text():
    torch = pytest.importorskip("torch")
    episodes = lookback.Episodes.from_columns({"obs": ["a", "b", "c"], "action": [0] * 3})
    (batch,) = torch.utils.data.DataLoader(episodes.rows(offsets={"obs": [-1, 0]}), 2)
    assert batch["obs"] == [("", "a"), ("a", "b")]


def test_a_buffer_that_is_assigned_is_copied_and_keeps_the_fields_in_step(episode):
    given = Buffer([10, 11, 12])
    episode.rewards = episode.extra_model_outputs["v"] = episode.extra_model_outputs["new"] = given
    episode.actions = aligned = Buffer([1, 2, 3, 4], 1)
    given[0] = aligned[0] = 99
    assert [plain(episode[key]) for key in ("reward", "v", "new", "action")] == [[10, 11, 12]] * 3 + [[2, 3, 4]]
    episode.extra_model_outputs = {"only": np.ones(3)}
    assert (plain(episode["only"]), "v" in episode, episode.validate()) == ([1, 1, 1], False, None)


@pytest.mark.parametrize("read", [lookback.transitions, lookback.Episodes, ReplayBuffer(9).add])
@pytest.mark.parametrize("name", ["rewards", "observations"])
def test_a_field_that_was_put_out_of_step_is_not_read(episode, name, read):
    getattr(episode, name).extend(getattr(episode, name).get())
    with pytest.raises(lookback.errors.EpisodeError, match=f"{name}: expected"):
        read(episode)


@pytest.mark.parametrize(
    "assign",
    [
        lambda extras, value: extras.update(new=value),
        lambda extras, value: extras.update([("new", value)]),
        lambda extras, value: extras.setdefault("new", value),
        lambda extras, value: extras.__ior__({"new": value}),
    ],
)
def test_every_way_to_put_an_extra_in_is_an_assignment(episode, assign):
    before = episode.fork()
    for wrong in ([1, 2], Buffer([1, 2])):
        with pytest.raises(IndexError, match=r"extra_model_outputs\['new'\]: expected 3 items"):
            assign(episode.extra_model_outputs, wrong)
    assert episode == before
    assign(episode.extra_model_outputs, [1, 2, 3])
    assert plain(lookback.transitions(episode)["new"]) == [1, 2, 3]


def test_an_update_of_several_extras_is_whole_or_absent(episode):
    before = episode.fork()
    with pytest.raises(IndexError):
        episode.extra_model_outputs.update(v=[7, 8, 9], short=[1])
    assert episode.extra_model_outputs.setdefault("v", [7, 8, 9]) is episode.extra_model_outputs["v"]
    assert episode == before


def test_columns_of_pandas_are_values_and_masks(episode):
    series = pytest.importorskip("pandas").Series
    episode.rewards = series([1.0, 2, 3])
    assert episode["reward"].dtype == np.float64
    assert (
        plain(episode.rewards[series([True, False, True])])
        == plain(episode.rewards[Buffer([True, False, True])])
        == [1, 3]
    )
    replay = ReplayBuffer(9)
    replay.add(episode)
    replay.update(series([0, 2]), v=series([7, 8]))
    assert plain(replay["v"]) == [7, 3, 8]


COLUMNS = {
    "floats for integers": ("reward", np.array([0.5, 1.5, 2.5])),
    "a column of shape (N, 1)": ("reward", np.ones((3, 1))),
    "an old extra": ("v", [7, 8, 9]),
    "a new extra": ("new", np.eye(3, dtype=np.float32)),
    "a nested extra": ("new", {"a": np.arange(3), "b": np.ones((3, 2))}),
    "text": ("new", ["a", "b", "c"]),
    "a ragged extra": ("new", [np.ones(2), np.ones(1), np.ones(3)]),
}


@pytest.mark.parametrize(("key", "column"), COLUMNS.values(), ids=COLUMNS)
def test_a_column_is_set_on_an_episode_as_on_packed_ones(episode, key, column):
    packed = lookback.Episodes(episode)
    episode[key] = column
    packed[key] = column
    assert plain(episode[key]) == plain(packed[key])
    assert lookback.Episodes(episode) == packed


def test_setting_the_reward_keeps_the_lookback(episode):
    episode["reward"] = episode["reward"] / 2
    assert plain(episode.rewards.data) == [9, 0, 0.5, 1]


@pytest.mark.parametrize(
    ("key", "column", "error", "message"),
    [
        ("reward", [1, 2], ValueError, "rewards: expected 3 rows, one for each step, found 2"),
        ("new", [], ValueError, "expected 3 rows, one for each step, found 0"),
        ("reward", ["a", "b", "c"], TypeError, "rewards: expected numbers"),
        ("obs", np.zeros((3, 2)), ValueError, "expected the reward or an extra to set, found 'obs'"),
        ("mask", [1, 2, 3], ValueError, "an extra field cannot be named 'mask'"),
        (0, [1, 2, 3], TypeError, "expected the name of a field to set, found int 0"),
    ],
)
def test_a_wrong_column_is_refused_alike(episode, key, column, error, message):
    for holder in (episode, lookback.Episodes(episode)):
        before = copy.deepcopy(holder)
        with pytest.raises(error, match=message):
            holder[key] = column
        assert holder == before


def test_del_drops_an_extra_of_an_episode(episode):
    del episode["v"]
    assert "v" not in episode
    with pytest.raises(KeyError, match=r"expected one of the extras \[\] to drop, found 'reward'"):
        del episode["reward"]


@pytest.fixture
def holders(tmp_path):
    obs = {"arm": {"pos": np.zeros((3, 2))}, "pair": (np.zeros(3), np.zeros(3))}
    steps = {"observations": obs, "actions": [0, 1], "rewards": [0, 1], "extra_model_outputs": {"logp": [0, 0]}}
    episode = SingleAgentEpisode(**steps, len_lookback_buffer=0)
    episode.custom_data["task"] = "pick"
    dataset = lookback.Dataset(tmp_path, "a")
    dataset.add(episode)
    replay = ReplayBuffer(9)
    replay.add(episode)
    return episode, replay, lookback.Episodes(episode), dataset


def test_keys_are_those_of_transitions(holders):
    for holder in holders:
        assert holder.keys() == ["obs", "action", "reward", "next_obs", "terminated", "truncated", "logp"]
        assert plain(dict(holder)["action"]) == [0, 1]
    assert ReplayBuffer(9).keys() == []


def test_ipython_completes_keys_and_paths_that_can_be_read(holders):
    for holder in holders:
        names = holder._ipython_key_completions_()
        assert {"obs.arm", "obs.arm.pos", "next_obs.pair.1", "logp", "t"} <= set(names)
        assert all(holder[name] is not None for name in names)
    assert "labels.task" in names


def test_dir_lists_only_public_names():
    assert set(dir(lookback)) - set(lookback.__all__) <= {"errors", "AECRecorder", "ParallelRecorder"}
    assert all(hasattr(lookback, name) for name in dir(lookback))


def test_a_table_keeps_text_and_leaves_out_ragged_fields():
    extras = {"tool": ["<b>", "007"], "tokens": [np.ones(2), np.ones(1)]}
    steps = {"observations": ["a", "b", "c"], "actions": [0, 1], "rewards": [0, 1], "extra_model_outputs": extras}
    episode = SingleAgentEpisode(**steps, ragged=["tokens"], len_lookback_buffer=0)
    replay = ReplayBuffer(9)
    replay.add(episode)
    for holder in (episode, lookback.Episodes(episode), replay):
        table = holder.table()
        assert (table["obs"].tolist(), table["tool"].tolist(), "tokens" in table) == (["a", "b"], ["<b>", "007"], False)


def test_a_repr_says_what_it_leaves_out():
    extras = {f"extra{number}": [0] for number in range(10)}
    steps = {"observations": [0, 1], "actions": [0], "rewards": [0], "extra_model_outputs": extras}
    episode = SingleAgentEpisode("a-long-name", **steps, len_lookback_buffer=0)
    replay = ReplayBuffer(9)
    replay.add(episode)
    assert repr(episode).endswith("extra3: int64, and 6 more}, id=a-long-n...)")
    assert repr(lookback.Episodes(episode)).endswith("extra4=int64, and 5 more)")
    assert repr(replay).endswith("extra4=int64, and 5 more)")


@pytest.mark.parametrize("key", ["obs.arm", "obs.arm.pos", "next_obs.pair.0", "labels.task"])
def test_a_path_cannot_be_set_as_it_would_only_hide_its_part(holders, key):
    episode, _, episodes, dataset = holders
    for holder in (episode, episodes, dataset):
        with pytest.raises(ValueError, match=f"expected the reward or an extra to set, found '{key}'"):
            holder[key] = np.ones((2, 2))
        assert holder.keys()[6:] == ["logp"]


def test_an_unknown_key_points_to_the_label_or_the_path(holders):
    with pytest.raises(KeyError, match=r"write labels\['task'\]"):
        holders[2]["task"]
    with pytest.raises(KeyError, match=r"write its path, as in 'obs\.arm\.pos'"):
        holders[1]["pos"]


@pytest.fixture
def three(tmp_path):
    """A dataset of three episodes of one step, with the returns 9, 1 and 5."""
    dataset = lookback.Dataset(tmp_path, "a")
    columns = {"obs": [0, 0, 0], "action": [0, 0, 0], "reward": [9, 1, 5], "terminated": [1, 1, 1]}
    dataset.add(lookback.Episodes.from_columns(columns))
    return dataset


@pytest.mark.parametrize(
    "use",
    [
        lambda dataset, column: dataset.remove(column > 8),
        lambda dataset, column: dataset[column > 8],
        lambda dataset, column: dataset.trim(column.astype(int)),
        lambda dataset, column: dataset.__setitem__("reward", column),
        lambda dataset, column: dataset.labels.__setitem__("score", column),
        lambda dataset, column: Buffer([9, 1, 5])[column > 8],
    ],
)
def test_a_sorted_column_of_pandas_is_not_taken_by_position(three, use):
    frame = pytest.importorskip("pandas").DataFrame(three.table("episode")).sort_values("return")
    with pytest.raises(ValueError, match=r"call sort_index\(\)"):
        use(three, frame["return"])
    assert three.returns.tolist() == [9, 1, 5]
    assert three[frame["return"].sort_index() > 8].returns.tolist() == [9]


def test_a_label_of_zeros_and_ones_is_not_taken_for_indices(three):
    three.labels["bad"] = [0, 0, 1]
    for use in (three.remove, three.__getitem__):
        with pytest.raises(TypeError, match=r"write labels\['bad'\] == 1"):
            use(three.labels["bad"])
    assert three[np.array([0, 0, 1])].returns.tolist() == [9, 9, 1]
