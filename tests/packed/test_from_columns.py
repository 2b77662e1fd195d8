import base64
import io
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given

from lookback import Episodes, SingleAgentEpisode, transitions
from tests.list_model import episode_lists
from tests.plain import plain


def outline(columns, **options):
    """Each episode's observations, and a letter for how it ended."""
    columns = {"obs": np.arange(len(next(iter(columns.values())))), **columns}
    episodes = Episodes.from_columns({"action": np.zeros(len(columns["obs"])), **columns}, **options)
    return [(plain(e.get_observations()), "T" * e.is_terminated + "t" * e.is_truncated) for e in episodes]


def fields(columns, *keys, **options):
    """Some fields of each episode."""
    size = len(next(iter(columns.values())))
    episodes = Episodes.from_columns({"obs": np.arange(size), "action": np.zeros(size)} | columns, **options)
    return [[plain(episode[key]) for key in keys] for episode in episodes]


@given(episode_lists(unknown=False))
def test_a_batch_of_transitions_gives_its_episodes(episodes):
    episodes = Episodes(episode for episode in episodes if len(episode))
    batch = transitions(episodes)
    columns = batch | {"episode": episodes["episode"], "t": episodes["t"]}
    found = Episodes.from_columns(columns, observation_space=episodes[0].observation_space)
    assert (plain(transitions(found)), plain(found["t"])) == (plain(batch), plain(episodes["t"]))
    assert found.lengths.tolist() == episodes.lengths.tolist()


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        ("repeat", [([0, 1, 1], "T"), ([2, 3, 3], "t"), ([4, 5, 5], "")]),
        ("drop", [([0, 1], "t"), ([2, 3], "t"), ([4, 5], "")]),
        ("auto", [([0, 1, 1], "T"), ([2, 3, 3], "t"), ([4, 5, 5], "")]),
        ("terminal", [([0, 1, 1], "T"), ([2, 3, 3], "t"), ([4, 5, 5], "T")]),
    ],
)
def test_the_last_row_without_next_obs(last, expected):
    assert outline({"terminals": [0, 1, 0, 0, 0, 0], "timeouts": np.eye(6)[3][:, None]}, last=last) == expected


@pytest.mark.parametrize(
    "columns",
    [
        {"eps_id": ["a", "a", "b", "b"]},
        {"episode_index": [5, 5, 4, 4]},
        {"episode_starts": [1.0, 0, 1, 0]},
        {"t": [3, 4, 0, 1]},
        {"frame_index": [0, 1, 7, 8]},
        {" Episode_ID ": [0, 0, 1, 1]},
        {"is_first": [1, 0, 1, 0]},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_other_signs_of_an_end_set_no_flag(columns):
    assert outline(columns, shifted=False) == [([0, 1, 1], ""), ([2, 3, 3], "")]


def test_an_episode_ends_where_next_obs_does_not_lead_on():
    found = outline({"obs": [0, np.nan, 2, 5], "new_obs": [np.nan, 2, 3, 6.5]})
    assert str(found) == "[([0.0, nan, 2.0, 3.0], ''), ([5.0, 6.5], '')]"
    assert len(outline({"obs": np.array([0.1, 0.2], np.float32), "next_obs": [0.2, 0.3]})) == 1


def test_a_done_row_is_truncated_if_a_column_says_so():
    def ends(**columns):
        return [end for _, end in outline({"dones": [1, 1, 1, 0], "next_obs": [1, 2, 3, 4], **columns}, split=True)]

    assert ends() == ["T", "T", "T", ""]
    assert ends(truncated=[0, 1, 0, 0]) == ends(terminated=[1, 0, 1, 0]) == ["T", "t", "T", ""]
    assert ends(terminated=[1, 0, 1, 0], truncated=[1, 0, 0, 0]) == ["Tt", "t", "T", ""]
    with pytest.raises(ValueError, match=r"'terminated' says that an episode ends in row 3, and 'dones' .* names="):
        ends(terminated=[1, 0, 1, 1])


def test_an_episode_with_no_step_is_dropped_only_if_that_is_asked_for():
    assert outline({"truncated": [0, 1, 1]}) == [([0, 1, 1], "t"), ([2, 2], "t")]
    with pytest.warns(UserWarning, match="dropped 1 episode of one row, from row 2"):
        assert outline({"truncated": [0, 1, 1]}, last="drop") == [([0, 1], "t")]


def test_names_extras_and_ownership():
    state, reward = np.zeros((2, 3), ">f4"), np.ones((2, 1))
    columns = {"state": state, "action": [1, 2], "next.reward": reward, "task": ["a", "b"], "id": [1, 2], "size": 3}
    episodes = Episodes.from_columns(columns, last="repeat")
    state[:], reward[:] = 7, 7
    assert (list(episodes[0].extra_model_outputs), episodes["reward"].tolist(), episodes["obs"].max()) == (
        ["task", "source_id"],
        [1, 1],
        0,
    )
    assert not Episodes.from_columns(columns, names={"obs": "state"}, extras=[])[0].extra_model_outputs
    assert len(Episodes.from_columns({"obs": [], "action": []})) == 0


def test_the_space_decides_the_structure():
    def first(space, obs):
        return Episodes.from_columns({"obs": obs, "action": [0, 0]}, observation_space=space, last="repeat")["obs"]

    assert plain(first(spaces.Box(0, 9, (2,)), [(0, 1), (2, 3)])) == [[0, 1], [2, 3]]
    assert plain(first(spaces.Tuple([spaces.Discrete(9)] * 2), np.array([[0, 1], [2, 3]]))) == ([0, 2], [1, 3])


def rllib_rows():
    """In the layout of RLlib's offline files: episodes of 3 and 2 steps, the second running."""
    return [
        {
            "eps_id": 70 + (row > 2),
            "t": row % 3,
            "obs": [row / 2, 1.0],
            "new_obs": [(row + 1) / 2, 1.0],
            "actions": [0.5],
            "rewards": 1.0,
            "dones": row == 2,
            "infos": {},
            "agent_index": 0,
            "grid": [[row, 0], [0, 0]],
            "goal": {"name": "é", "at": [row]},
        }
        for row in range(5)
    ]


@pytest.mark.parametrize("form", ["dict", "pandas", "pyarrow", "pandas from pyarrow"])
def test_every_kind_of_table_gives_the_same(form):
    table = {key: [row[key] for row in rllib_rows()] for key in rllib_rows()[0]}
    if "pyarrow" in form:
        arrow = pytest.importorskip("pyarrow")
        table = arrow.concat_tables([arrow.table(table).slice(0, 2), arrow.table(table).slice(2)])
    if "pandas" in form:
        pandas = pytest.importorskip("pandas")
        table = table.to_pandas() if "pyarrow" in form else pandas.DataFrame(table, index=[9, 8, 7, 6, 5])
    episodes = Episodes.from_columns(table)
    assert (episodes.lengths.tolist(), episodes.terminated.tolist()) == ([3, 2], [True, False])
    assert plain(transitions(episodes[1:], keys=["next_obs", "action", *episodes[1].extra_model_outputs])) == {
        "source_agent_index": [0, 0],
        "next_obs": [[2, 1], [2.5, 1]],
        "action": [[0.5], [0.5]],
        "grid": [[[3, 0], [0, 0]], [[4, 0], [0, 0]]],
        "goal": {"name": ["é", "é"], "at": [[3], [4]]},
    }


@pytest.mark.parametrize("suffix", ["hdf5", "npz"])
def test_the_layout_of_d4rl(suffix, tmp_path):
    data = {
        "observations": np.arange(12, dtype=np.float32).reshape(6, 2),
        "actions": np.ones((6, 1), np.float32),
        "rewards": np.arange(6, dtype=np.float32),
        "terminals": np.arange(6) == 1,
        "timeouts": np.arange(6) == 4,
        "infos/qpos": np.zeros((6, 3)),
        "task": np.array([b"walk"] * 6),
        "metadata/algorithm": "SAC",
        "metadata/policy/weight": np.zeros((256, 2)),
    }
    if suffix == "npz":
        np.savez(tmp_path / "data.npz", **data)
        opened = np.load(tmp_path / "data.npz")
    else:
        opened = pytest.importorskip("h5py").File(tmp_path / "data.hdf5", "w")
        opened.update(data | {"task": ["walk"] * 6})
    with opened, pytest.warns(UserWarning, match=r"left out \['metadata.policy.weight'\]"):
        episodes = Episodes.from_columns(opened)
    assert (episodes.lengths.tolist(), episodes.returns.tolist(), episodes.truncated.tolist()) == (
        [2, 3, 1],
        [1, 9, 5],
        [False, True, False],
    )
    assert set(episodes[0].extra_model_outputs) == {"task", "infos" if suffix == "hdf5" else "infos/qpos"}
    assert episodes["task"].tolist() == ["walk"] * 6
    assert [plain(column) for column in episodes.labels.values()] == [["SAC"] * 3]


@pytest.mark.parametrize(
    ("change", "options", "error", "message"),
    [
        ({"obs": [1]}, {}, ValueError, "found 2 actions and 1 of 'obs'"),
        ({"v": [1]}, {"extras": ["v"]}, ValueError, "1 of 'v'"),
        ({"action": None, "a": [1, 2]}, {}, ValueError, r"a column for 'action'.*found \['obs', 'a'\]"),
        ({"actions": [1, 2]}, {}, ValueError, r"one column for 'action', found \['action', 'actions'\]"),
        ({}, {"names": {"obs": "state"}}, ValueError, "expected a column 'state'"),
        ({}, {"names": {"state": "obs"}}, ValueError, "names: expected keys among"),
        ({}, {"extras": ["v"]}, ValueError, "extras: expected names of columns"),
        ({}, {"last": "keep"}, ValueError, "last: expected"),
        ({"done": [0, 0.5]}, {}, ValueError, "done: expected flags, 0 or 1, found 0.5 in row 1"),
        ({"done": [0, np.nan]}, {}, ValueError, "found nan in row 1"),
        ({"done": ["on", "off"]}, {}, ValueError, "done: expected flags, found 'on' in row 0"),
        ({"reward": ["a", "b"]}, {}, TypeError, "reward: expected numbers"),
        ({"obs": ["1", "#DIV/0!"]}, {}, ValueError, "obs: expected numbers, found '#DIV/0!' in row 1"),
        ({"obs": [1.5, "#DIV/0!"]}, {}, ValueError, "found '#DIV/0!' in row 1"),
        ({"obs": ["1,5", "2,5"]}, {}, ValueError, "found '1,5' in row 0; write it with a decimal point"),
        ({"obs": ["[1. 2. ... 9.]"] * 2}, {}, ValueError, "obs: expected numbers"),
        ({"obs": ["[1, 2]", "[3]"]}, {}, ValueError, r"expected shape \(2,\), found \(1,\) in row 1"),
        ({"obs": ["1", " "]}, {}, ValueError, "found none in row 1"),
        (
            {"v": [None, 1]},
            {},
            ValueError,
            "v: .* found none in row 0; to leave that column out, list the others in extras=",
        ),
        (
            {"obs": [base64.b64encode(pickle.dumps(np.ones(3))).decode()] * 2},
            {},
            ValueError,
            "pickles, which are never",
        ),
        ({"obs": [pickle.dumps(np.ones(3))] * 2}, {}, ValueError, "pickles, which are never"),
        ({"t": [0, 4]}, {}, ValueError, "numbers that rise by 4.*names={'t': None}"),
        ({"done": np.zeros((2, 3))}, {}, ValueError, "Collector.extend"),
        ({"episode_ends": [1]}, {}, ValueError, "rising to 2; found 1 to 1"),
        ({"next_obs": [1, 2]}, {"shifted": True}, ValueError, "expected one observation in each row"),
        ({}, {"split": "no"}, TypeError, "split"),
        ({"t": [0, 0.02]}, {}, ValueError, "pass names={'t': None}"),
        ({"obs": [1, None]}, {}, ValueError, "found none in row 1"),
        ({"obs": [[1], [1, 2]]}, {}, ValueError, r"obs: expected shape \(1,\), found \(2,\) .*, in item 1"),
        ({"next_obs": [[1], [2]]}, {}, ValueError, r"next_obs: expected shape \(\)"),
    ],
)
def test_bad_columns(change, options, error, message):
    columns = {key: value for key, value in ({"obs": [0, 1], "action": [0, 1]} | change).items() if value is not None}
    with pytest.raises(error, match=message):
        Episodes.from_columns(columns, **options)


@pytest.mark.parametrize(("name", "ours"), [("traj_id", "episode"), ("was_terminal", "terminated"), ("r", "reward")])
def test_a_column_that_was_likely_meant_to_count_is_not_passed_over(name, ours, recwarn):
    columns = {"obs": [0, 1, 2, 3], "action": [0] * 4, name: [0, 0, 1, 1]}
    Episodes.from_columns(columns, names={ours: None})
    assert not recwarn.list
    with pytest.raises(ValueError, match=f"give it one with names={{'{ours}': '{name}'}}"):
        Episodes.from_columns(columns)


# No step is dropped.


def test_last_rows_are_steps_whose_successor_is_never_drawn():
    columns = {"obs": range(6), "action": range(6), "reward": [1] * 6, "episode_index": [0, 0, 0, 1, 1, 1]}
    episodes = Episodes.from_columns(columns)
    assert (plain(episodes.returns), plain(episodes.last_obs_unknown)) == ([3, 3], [True, True])
    assert set(episodes.sample(200)["action"]) == {0, 1, 3, 4}


def test_rewards_that_a_learner_would_never_see_are_refused():
    columns = {"reward": [0, 0, 1, 0, 0, 1], "episode_index": [0, 0, 0, 1, 1, 1]}
    with pytest.raises(ValueError, match=r"last='terminal'.*last='unknown'.*last='repeat'"):
        fields(columns)
    assert fields(columns, "reward", "terminated", last="terminal") == [[[0, 0, 1], [False, False, True]]] * 2
    assert fields(columns, "reward", "terminated", last="unknown") == [[[0, 0, 1], [False] * 3]] * 2


def test_a_row_that_is_only_an_observation():
    rlds = {"action": [7, 8, 0], "is_last": [0, 0, 1], "is_terminal": [0, 0, 1], "is_first": [1, 0, 0]}
    assert fields(rlds, "action", "next_obs", "terminated") == [[[7, 8], [1, 2], [False, True]]]
    assert outline(rlds | {"is_terminal": [0, 0, 0]}) == [([0, 1, 2], "t")]
    assert outline({"terminals": [0, 1, 1] * 2, "valids": [1, 1, 0] * 2}) == [([0, 1, 2], "T"), ([3, 4, 5], "T")]
    with pytest.raises(ValueError, match="reward in row 2, which 'is_last' marks as only an observation; pass names="):
        fields(rlds | {"reward": [0, 0, 1]})
    assert fields(rlds | {"reward": [0, 0, 1]}, "reward", last="repeat") == [[[0, 0, 1]]]


def test_one_more_observation_is_used():
    two = {"action": [7, 8, 9], "obs": [0, 1, 2, 10, 11], "pose": [0, 1, 2, 10, 11]}
    for bounds in ({"episode": [0, 0, 1]}, {"indices": [2]}, {"episode_ends": [2, 3]}, {"done": [0, 1, 1]}):
        assert fields(two | bounds, "obs", "next_obs", "pose") == [[[0, 1], [1, 2], [0, 1]], [[10], [11], [10]]]
    rollout = Episodes.from_columns({"action": [7, 8, 9], "obs": [0, 1, 10, 11], "truncated": [0, 1, 0]})
    assert (plain(rollout.last_obs), plain(rollout.last_obs_unknown)) == ([1, 11], [True, False])


def test_shifted_rows():
    drq = {"action": [0, 7, 8], "reward": [[0], [1], [5]], "discount": [1, 1, 0], "physics": [10, 11, 12]}
    with pytest.raises(ValueError, match=r"pass shifted=True .* or else shifted=False"):
        fields(drq)
    keys = "obs", "action", "reward", "next_obs", "terminated", "source_discount", "physics"
    assert fields(drq, *keys, shifted=True) == [[[0, 1], [7, 8], [1, 5], [1, 2], [False, True], [1, 0], [10, 11]]]
    assert fields(drq, "action", shifted=False) == [[[0, 7, 8]]]
    with pytest.raises(ValueError, match="a reward in row 0, which is an episode's first"):
        fields(drq | {"reward": [1, 1, 1]}, shifted=True)


# Flags within an episode.


def test_flags_that_run_on_to_the_end_of_a_listed_episode_do_not_split_it():
    columns = {"episode_index": [0] * 4 + [1] * 4, "next.done": [0, 0, 1, 1] * 2}
    assert fields(columns, "terminated", "next.done") == [[[False, False, False, True], [0, 0, 1, 1]]] * 2
    assert len(fields(columns, split=True)) == 4


def test_other_flags_within_it_are_ambiguous_unless_the_next_observation_leads_on():
    columns = {"episode": [0] * 4, "terminated": [0, 1, 0, 0]}
    with pytest.raises(ValueError, match=r"'terminated' has a flag in row 1, within .* split=True .* split=False"):
        outline(columns)
    assert outline(columns, split=True) == [([0, 1, 1], "T"), ([2, 3, 3], "")]
    assert fields(columns, "source_terminated", split=False) == [[[0, 1, 0, 0]]]
    assert outline(columns | {"next_obs": [1, 2, 3, 4]}) == [([0, 1, 2, 3, 4], "")]


def test_with_no_bounds_a_run_of_flags_that_leads_on_is_ambiguous():
    columns = {"dones": [0, 0, 1, 1, 1], "next_obs": [1, 2, 3, 4, 5]}
    with pytest.raises(ValueError, match=r"'dones' has a flag in row 2, and in the next.*split="):
        outline(columns)
    assert (len(outline(columns, split=True)), outline(columns, split=False)) == (3, [([0, 1, 2, 3, 4, 5], "T")])


def test_an_id_that_comes_back_is_refused():
    with pytest.raises(ValueError, match=r"found 0 again in row 2.*names="):
        outline({"episode": [0, 1, 0, 1]})


# Names, and what the other columns become.


@pytest.mark.parametrize(
    ("columns", "ends"),
    [
        ({"next.done": [0, 1], "next.truncated": [0, 1]}, ["t"]),
        ({"done": [0, 1], "TimeLimit.truncated": [0, 1]}, ["t"]),
        ({"episode": [0, 1], "terminal": [1, 0], "timeout": [0, 1]}, ["T", "t"]),
        ({"done ": ["TRUE", " False"]}, ["T", ""]),
        ({"Dones": ["yes", "No"]}, ["T", ""]),
        ({"terminals": [1, 0], "Terminal": [0, 0]}, ["T", ""]),
    ],
)
def test_the_names_of_flags(columns, ends):
    assert [end for _, end in outline(columns)] == ends


def test_names_match_loosely_but_t_and_valids_only_exactly():
    episodes = Episodes.from_columns({"States": [1, 2], " ACTS": [3, 4], "Rew": [5, 6], "T": [9, 3], "valid": [0, 0]})
    assert [plain(episodes[key]) for key in ("obs", "action", "reward", "T", "source_valid")] == [
        *([1, 2], [3, 4], [5, 6], [9, 3], [0, 0])
    ]


@pytest.mark.parametrize(
    "text", ["[1.0, 2.0]", "[1. 2.]", " [ 1\n 2.0 ] ", "(1, 2.0)", "array([1., 2.], dtype=float32)"]
)
def test_arrays_that_are_written_as_text(text):
    assert fields({"obs": [text]}, "obs") == [[[[1, 2]]]]


def test_text_stays_text():
    assert fields(
        {"obs": ["go north", "[INFO] 1"], "day": ["2024-01-02", "a_1"], "note": ["a", None]}, "obs", "note"
    ) == [[["go north", "[INFO] 1"], ["a", None]]]
    assert fields({"obs": ["7", "a"]}, "obs", observation_space=spaces.Text(3)) == [[["7", "a"]]]


def test_a_table_gives_its_episodes_again():
    obs = {"pos": np.arange(16.0).reshape(4, 2, 2), "pair": (np.arange(4), np.ones((4, 2)))}
    episode = SingleAgentEpisode(
        observations=obs,
        actions=np.ones((3, 2)),
        rewards=[1, 2, 3],
        extra_model_outputs={"v": np.ones((3, 2))},
        truncated=True,
        len_lookback_buffer=0,
    )
    episodes = Episodes(episode[1:])
    found, keys = Episodes.from_columns(episodes.table()), ["obs", "action", "reward", "truncated", "t", "v"]
    assert plain(transitions(found, keys=keys)) == plain(transitions(episodes, keys=keys))


def test_several_columns_form_one_observation():
    columns = {"action": [0], "obs_0": [1], "obs_1": [2.5], "x": [3], "y": [4]}
    assert plain(Episodes.from_columns(columns)["obs"]) == [[1, 2.5]]
    assert plain(Episodes.from_columns(columns, names={"obs": ["y", "x"]})["obs"]) == [[4, 3]]
    assert plain(Episodes.from_columns(columns, names={"obs": {"at": ["x", "y"], "v": "obs_1"}})["obs"]) == {
        **{"at": [[3, 4]], "v": [2.5]}
    }


def test_nothing_is_left_out_in_silence():
    pillow, png = pytest.importorskip("PIL.Image"), io.BytesIO()
    pillow.fromarray(frame := np.arange(24, dtype=np.uint8).reshape(2, 4, 3)).save(png, "PNG")
    columns = {"obs": range(3), "action": range(3), "episode": [0, 0, 1], "weight": [1, 2, 3], "success": True}
    columns |= {
        "camera": [png.getvalue()] * 3,
        "level": [5, 6],
        "labels.task": ["a", "a", "b"],
        "words": [[1], [], [2, 3]],
    }
    with pytest.warns(UserWarning, match=r"left out \['table', 'objects', 'function'\]") as caught:
        episodes = Episodes.from_columns(columns | {"table": np.ones(9), "objects": [print] * 3, "function": print})
    assert len(caught) == 1
    assert plain([episodes[key] for key in ("source_weight", "camera", "words")]) == [
        *([1, 2, 3], plain([frame] * 3), [[1], [], [2, 3]])
    ]
    assert plain(dict(episodes.labels)) == {"task": ["a", "b"], "success": [True, True], "level": [5, 6]}


def test_a_label_that_changes_within_an_episode_is_an_extra_too():
    episodes = Episodes.from_columns({"obs": [0, 1], "action": [0, 0], "labels.task": ["reach", "lift"]})
    assert (plain(episodes.labels["task"]), plain(episodes["task"])) == (["reach"], ["reach", "lift"])


def test_what_is_particular_to_pandas():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"episode": [0, 0, 1], "obs": [0, 1, 2], "action": pandas.array([1, 1, 1], "Int64")})
    episodes = Episodes.from_columns(frame.set_index("episode"))
    assert (plain(episodes.lengths), episodes["action"].dtype) == ([2, 1], np.int64)
    frame.loc[1, "action"] = pandas.NA
    with pytest.raises(ValueError, match="action: expected a value in each row, found none in row 1"):
        Episodes.from_columns(frame)
