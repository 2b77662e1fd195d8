import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given

from lookback import Episodes, transitions
from tests.list_model import episode_lists
from tests.plain import plain


def outline(columns, **options):
    """Each episode's observations, and a letter for how it ended."""
    columns = {"obs": np.arange(len(next(iter(columns.values())))), **columns}
    episodes = Episodes.from_columns({"action": np.zeros(len(columns["obs"])), **columns}, **options)
    return [(plain(e.get_observations()), "T" * e.is_terminated + "t" * e.is_truncated) for e in episodes]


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
        ("auto", [([0, 1, 1], "T"), ([2, 3], "t"), ([4, 5], "")]),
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
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_other_signs_of_an_end_leave_the_episode_running(columns):
    assert outline(columns) == [([0, 1], ""), ([2, 3], "")]


def test_an_episode_ends_where_next_obs_does_not_lead_on():
    found = outline({"obs": [0, np.nan, 2, 5], "new_obs": [np.nan, 2, 3, 6.5]})
    assert str(found) == "[([0.0, nan, 2.0, 3.0], ''), ([5.0, 6.5], '')]"
    assert len(outline({"obs": np.array([0.1, 0.2], np.float32), "next_obs": [0.2, 0.3]})) == 1


def test_a_done_row_is_truncated_if_a_column_says_so():
    def ends(**columns):
        return [end for _, end in outline({"dones": [1, 1, 1, 0], "next_obs": [1, 2, 3, 4], **columns})]

    assert ends() == ["T", "T", "T", ""]
    assert ends(truncated=[0, 1, 0, 0]) == ends(terminated=[1, 0, 1, 0]) == ["T", "t", "T", ""]
    assert ends(terminated=[1, 0, 1, 0], truncated=[1, 0, 0, 0]) == ["Tt", "t", "T", ""]
    with pytest.raises(ValueError, match=r"'terminated' says that an episode ends in row 3, and 'dones' .* names="):
        ends(terminated=[1, 0, 1, 1])


def test_an_episode_with_no_step_is_dropped_only_if_that_is_asked_for():
    with pytest.raises(ValueError, match=r"found 1 episode of one row, from row 2.*last='repeat'.*last='drop'"):
        outline({"truncated": [0, 1, 1]})
    with pytest.warns(UserWarning, match="dropped 1 episode of one row, from row 2"):
        assert outline({"truncated": [0, 1, 1]}, last="drop") == [([0, 1], "t")]


def test_names_extras_and_ownership():
    state, reward = np.zeros((2, 3), ">f4"), np.ones((2, 1))
    columns = {"state": state, "action": [1, 2], "next.reward": reward, "task": ["a", "b"], "id": [1, 2], "size": 3}
    episodes = Episodes.from_columns(columns | {"odd": [None, 1]}, names={"obs": "state"}, last="repeat")
    state[:], reward[:] = 7, 7
    assert (list(episodes[0].extra_model_outputs), episodes["reward"].tolist(), episodes["obs"].max()) == (
        ["task"],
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
    with opened:
        with pytest.raises(ValueError, match="found 1 episode of one row, from row 5"):
            Episodes.from_columns(opened)
        episodes = Episodes.from_columns(opened, last="repeat")
    assert (episodes.lengths.tolist(), episodes.returns.tolist(), episodes.truncated.tolist()) == (
        [2, 3, 1],
        [1, 9, 5],
        [False, True, False],
    )
    assert set(episodes[0].extra_model_outputs) == {"task", "infos" if suffix == "hdf5" else "infos/qpos"}
    assert episodes["task"].tolist() == ["walk"] * 6


@pytest.mark.parametrize(
    ("change", "options", "error", "message"),
    [
        ({"action": [1]}, {}, ValueError, "found 2 observations and 1 of 'action'"),
        ({"v": [1]}, {"extras": ["v"]}, ValueError, "1 of 'v'"),
        ({"action": None, "act": [1, 2]}, {}, ValueError, r"a column for 'action'.*found \['obs', 'act'\]"),
        ({"actions": [1, 2]}, {}, ValueError, r"one column for 'action', found \['action', 'actions'\]"),
        ({}, {"names": {"obs": "state"}}, ValueError, "expected a column 'state'"),
        ({}, {"names": {"state": "obs"}}, ValueError, "names: expected keys among"),
        ({}, {"extras": ["v"]}, ValueError, "extras: expected names of columns"),
        ({}, {"last": "keep"}, ValueError, "last: expected"),
        ({"done": [0, 0.5]}, {}, ValueError, "done: expected flags, 0 or 1, found 0.5 in row 1"),
        ({"done": [0, np.nan]}, {}, ValueError, "found nan in row 1"),
        ({"done": ["False", "True"]}, {}, ValueError, "done: expected flags.*'False'"),
        ({"reward": ["1", "2"]}, {}, TypeError, "reward: expected numbers"),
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


@pytest.mark.parametrize(("name", "ours"), [("episode_id", "episode"), ("terminal", "terminated"), ("rew", "reward")])
def test_a_column_that_was_likely_meant_to_count_is_not_passed_over(name, ours, recwarn):
    columns = {"obs": [0, 1, 2, 3], "action": [0] * 4, name: [0, 0, 1, 1]}
    Episodes.from_columns(columns, names={ours: None})
    assert not recwarn.list
    with pytest.raises(ValueError, match=f"give it one with names={{'{ours}': '{name}'}}"):
        Episodes.from_columns(columns)
