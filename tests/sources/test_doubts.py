"""Tables that are easy to misread: each is read rightly, or refused with the way out."""

import shutil

import numpy as np
import pytest

import lookback
from lookback import Episodes
from lookback.cli import main
from tests.plain import plain
from tests.sources.both_ways import read


@pytest.fixture
def log(tmp_path):
    def reading(text, name="log.csv", **options):
        (tmp_path / name).write_text(text)
        return read(tmp_path / name, **options)

    return reading


def ends(episodes):
    return [(len(own), "T" * own.is_terminated + "t" * own.is_truncated) for own in episodes]


@pytest.mark.parametrize("name", ["env_id", "agent_id", "Env"])
def test_the_rows_of_several_envs_are_not_mixed(log, name):
    header, rows = f"episode,{name},obs,action,done\n", ["0,0,0,0,0\n", "0,1,10,0,0\n", "0,0,1,0,1\n", "0,1,11,0,1\n"]
    with pytest.raises(ValueError, match=rf"'{name}' changes within an episode, in row 1 .*\['{name}', 'episode'\]"):
        log(header + "".join(rows))
    assert ends(log(header + "".join(rows), names={"env": None})) == [(4, "T")]
    episodes = log(header + "".join(sorted(rows)), names={"episode": [name, "episode"]})
    assert [plain(own["obs"]) for own in episodes] == [[0, 1], [10, 11]]


def test_an_env_that_changes_between_episodes_is_an_extra(log):
    assert log("env_id,obs,action,done\n0,0,0,1\n1,0,0,0\n1,0,0,1\n")["env_id"].tolist() == [0, 1, 1]


@pytest.mark.filterwarnings("ignore:left out")
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "obs,action,done,info.TimeLimit.truncated\n0,0,1,0\n0,0,1,1\n"),
        ("a.csv", "obs,action,done,infos\n0,0,1,{}\n0,0,1,{'TimeLimit.truncated': True}\n"),
        ("a.csv", "obs,action,done,trunc\n0,0,1,0\n0,0,1,1\n"),
        ("a.csv", "obs,action,terminated,is_truncated\n0,0,1,0\n0,0,0,1\n"),
        ("a.csv", "obs,action,term,trunc\n0,0,1,0\n0,0,0,1\n"),
        ("a.csv", "obs,action,done,not_done\n0,0,1,0.0\n0,0,1,1.0\n"),
        (
            "a.jsonl",
            '{"obs":0,"action":0,"done":true,"info":{}}\n'
            '{"obs":0,"action":0,"done":true,"info":{"TimeLimit.truncated":true}}\n',
        ),
    ],
)
def test_a_time_limit_is_no_termination(log, name, text):
    assert ends(log(text, name)) == [(1, "T"), (1, "t")]


def test_a_time_limit_within_a_group_of_infos():
    columns = {"obs": [0, 0], "action": [0, 0], "done": [1, 1], "infos": {"TimeLimit.truncated": [0, 1]}}
    assert ends(Episodes.from_columns(columns)) == [(1, "T"), (1, "t")]


def test_infos_that_are_empty_at_first_are_not_left_out_in_silence(log):
    with pytest.warns(UserWarning, match=r"left out \['info'\]"):
        log('{"obs":0,"action":0,"info":{}}\n{"obs":0,"action":0,"info":{"a":1}}\n', "a.jsonl")


def test_masks_beside_dones_must_be_explained(log):
    text = "obs,action,dones,masks\n0,0,1,0\n0,0,1,1\n"
    with pytest.raises(ValueError, match=r"names={'not_terminated': 'masks'}"):
        log(text)
    assert ends(log(text, names={"not_terminated": "masks"})) == [(1, "T"), (1, "t")]
    assert ends(log(text, names={"not_terminated": None})) == [(1, "T"), (1, "T")]


def test_a_step_number_that_restarts_must_be_explained(log):
    text = "step,obs,action\n0,0,0\n1,0,0\n0,0,0\n1,0,0\n"
    with pytest.raises(ValueError, match=r"'step' falls in row 2 .*names={'t': 'step'}"):
        log(text)
    assert log(text, names={"t": "step"}).lengths.tolist() == [2, 2]
    assert log("step,obs,action,done\n0,0,0,1\n0,0,0,0\n5,0,0,0\n")["step"].tolist() == [0, 0, 5]


def test_a_clock_is_no_step_number(log):
    with pytest.raises(ValueError, match=r"rise by 20 or more.*names={'t': None}"):
        log("episode,t,obs,action\n0,0,1,0\n0,20,2,0\n0,41,3,0\n")


def test_lengths_that_add_up_are_bounds():
    episodes = Episodes.from_columns({"obs": range(5), "action": range(5), "traj_lengths": [2, 3]})
    assert episodes.lengths.tolist() == [2, 3]


@pytest.mark.parametrize("observations", [5, 6])
def test_a_row_per_episode_is_refused(observations):
    columns = {"obs": np.ones((3, observations, 4)), "actions": np.ones((3, 5, 2)), "rewards": np.ones((3, 5))}
    with pytest.raises(ValueError, match="found 5 rewards and 5 actions in each row"):
        Episodes.from_columns(columns)
    assert Episodes.from_columns(columns, names={"reward": "rewards"})["reward"].shape == (3, 5)


def test_named_vectors_go_side_by_side_and_next_obs_follows():
    columns = {"qpos": [[1, 2]], "qvel": [[3, 4, 5]], "grip": [6], "action": [0]}
    columns |= {f"next_{name}": np.add(columns[name], 10) for name in ("qpos", "qvel", "grip")}
    episodes = Episodes.from_columns(columns, names={"obs": ["qpos", "qvel", "grip"]})
    assert plain(episodes[0].get_observations()) == [[1, 2, 3, 4, 5, 6], [11, 12, 13, 14, 15, 16]]


def test_the_parts_of_an_observation_that_are_not_chosen_are_left_out():
    columns = {"obs": {"a": [1], "b": [2]}, "next_obs": {"a": [3], "b": [4]}, "actions": [0]}
    with pytest.warns(UserWarning, match=r"left out \['obs', 'next_obs'\]"):
        (episode,) = Episodes.from_columns(columns, names={"obs": "obs/a"})
    assert plain(episode.get_observations()) == [1, 3]
    assert not episode.extra_model_outputs


def test_an_empty_group_of_observations_says_so():
    with pytest.raises(ValueError, match="'obs' is empty; say which of"):
        Episodes.from_columns({"obs": {}, "env_states": [1], "actions": [0]})


@pytest.mark.parametrize(
    "cell", ["[np.float32(1.0), np.float32(2.5)]", "tensor([1.0, 2.5], device='cuda:0')", "[array(1.), array(2.5)]"]
)
def test_printed_numbers_are_numbers(log, cell):
    assert log(f'obs,action\n"{cell}",0\n')["obs"].tolist() == [[1.0, 2.5]]


def test_a_printed_dict_of_arrays_is_no_text(log):
    with pytest.raises(ValueError, match="found the printed dict"):
        log("obs,action\n\"{'a': array([0., 1.])}\",0\n")


def test_an_episode_goes_on_in_the_next_parquet_shard(tmp_path):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table = pa.table({"episode": [0, 0, 0, 1, 1, 1, 1], "obs": [[own] for own in range(7)], "action": list("abcdefg")})
    for number, (start, stop) in enumerate([(0, 4), (4, 4), (4, 5), (5, 7)]):
        parquet.write_table(table[start:stop], tmp_path / f"part-{number}.parquet")
    assert [own["obs"].ravel().tolist() for own in read(tmp_path)] == [[0, 1, 2], [3, 4, 5, 6]]


def test_parquet_files_that_all_have_one_id_are_an_episode_each(tmp_path):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    for name in "ab":
        parquet.write_table(
            pa.table({"episode": [0, 0], "obs": [1, 2], "action": [0, 0]}), tmp_path / f"{name}.parquet"
        )
    assert read(tmp_path).lengths.tolist() == [2, 2]


def test_the_nan_that_pandas_writes_as_null_is_a_value(tmp_path):
    pandas, _ = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    pandas.DataFrame({"obs": np.float32([1, np.nan]), "action": [0, 1]}).to_parquet(tmp_path / "a.parquet")
    obs = read(tmp_path / "a.parquet")["obs"]
    assert obs.dtype == np.float32
    assert np.isnan(obs).tolist() == [False, True]


def test_a_zarr_folder_that_was_zipped_by_hand(tmp_path):
    group = pytest.importorskip("zarr").open_group(tmp_path / "a.zarr", mode="w")
    group["obs"], group["action"] = np.arange(3), np.arange(3)
    assert read(shutil.make_archive(tmp_path / "a.zarr", "zip", tmp_path, "a.zarr"))["obs"].tolist() == [0, 1, 2]


@pytest.mark.filterwarnings("ignore")
def test_columns_with_no_spaces_are_exported_to_minari(tmp_path, monkeypatch, capsys):
    pytest.importorskip("minari")
    monkeypatch.chdir(tmp_path), monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    (tmp_path / "log.csv").write_text("obs.x,obs.on,action,reward\n0.5,true,1,1\n1.5,false,2,1\n2.5,true,3,1\n")
    command = ["export", "log.csv", "mine/log-v0", "--format", "minari"]
    assert main(command) == 1
    assert "--last drop" in capsys.readouterr().err
    assert main([*command, "--last", "drop"]) == 0
    (episode,) = lookback.read("mine/log-v0")
    assert plain(episode.get_observations()) == {"x": [0.5, 1.5, 2.5], "on": [True, False, True]}
    assert plain(episode.get_actions()) == [1, 2]


@pytest.mark.filterwarnings("ignore:left out")
def test_odd_columns_with_suggestive_names_do_no_harm():
    dates = np.array(["2020-01-02", "2020-01-01"], "datetime64[s]")
    columns = {"obs": [0, 1], "action": [0, 1], "done": [0, 1], "timestep": dates, "env": dates, "length": ["a"]}
    assert ends(Episodes.from_columns(columns | {"info[0]": [1, 2], "info[1]": [3, 4]})) == [(2, "T")]


def test_numbered_columns_of_a_state_have_their_next_state(log):
    episodes = log("state_0,state_1,action,next_state_0,next_state_1\n0,0,1,1,1\n1,1,1,2,2\n5,5,1,6,6\n")
    assert episodes.lengths.tolist() == [2, 1]
    assert episodes["next_obs"].tolist() == [[1, 1], [2, 2], [6, 6]]


@pytest.mark.parametrize(("first", "second"), [("obs.a", "observation.a"), ("obs_0", "observation_0")])
def test_two_columns_for_one_part_are_refused(log, first, second):
    text = f"{first},{second},action\n1,2,0\n"
    with pytest.raises(ValueError, match=f"found both '{first}' and '{second}'.*names="):
        log(text)
    episodes = log(text, names={"obs": [first]})
    assert episodes["obs"].tolist() == [[1]]
    assert episodes[second].tolist() == [2]


def test_labels_in_csv_are_numbers_and_flags_where_they_spell_them(log):
    episodes = log("episode,obs,action,labels.success,labels.score,labels.task\n0,0,0,True,1.5,7\n1,0,0,False,,pick\n")
    assert plain(dict(episodes.labels)) == {"success": [True, False], "score": [1.5, None], "task": ["7", "pick"]}


def test_a_label_that_json_gives_as_text_stays_text(log):
    assert plain(log('{"obs":0,"action":0,"labels.task":"007"}\n', "a.jsonl").labels["task"]) == ["007"]


@pytest.mark.parametrize(("name", "cells", "end"), [("labels.task", "abb", ""), ("done", "011", "T")])
def test_flags_and_labels_that_only_some_files_have_are_no_extras(tmp_path, name, cells, end):
    (tmp_path / "1.csv").write_text(f"obs,action,{name}\n" + "".join(f"0,0,{cell}\n" for cell in cells))
    (tmp_path / "2.csv").write_text("obs,action\n0,0\n")
    with pytest.warns(UserWarning, match=rf"left out \['{name}'\]"):
        assert ends(read(tmp_path)) == [(3, end), (1, "")]


def test_a_cell_that_is_too_long_for_python_names_the_way_out(log):
    with pytest.raises(ValueError, match=r"found a longer one; .*csv\.field_size_limit"):
        log(f'obs,action\n"{[0.125] * 20_000}",0\n')


def test_a_label_with_leading_zeros_stays_text_in_csv(log):
    episodes = log("episode,obs,action,labels.operator\n0,0,0,007\n1,0,0,7\n")
    assert plain(episodes.labels["operator"]) == ["007", "7"]
