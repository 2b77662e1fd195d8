"""Labels as columns, and `trim`."""

from unittest import mock

import numpy as np
import pytest

import lookback
from lookback import Dataset, Episodes, MultiAgentEpisode, ReplayBuffer, SingleAgentEpisode
from lookback.files.dataset.fields import Fields
from tests.plain import plain


def labelled(steps=2, **labels):
    numbers = np.arange(steps + 1)
    episode = SingleAgentEpisode(observations=numbers, actions=numbers[1:], rewards=numbers[1:], len_lookback_buffer=0)
    episode.custom_data = labels
    return episode


@pytest.fixture(params=["memory", "disk"])
def episodes(request, tmp_path):
    given = [
        labelled(2, task="pick", success=True, goal=np.array([1.0, 2.0]), env_index=1),
        labelled(1, task="place", success=False, goal=np.array([3.0, 4.0]), score=0.5),
    ]
    if request.param == "memory":
        return Episodes(given)
    Dataset(tmp_path, "a").add(given)
    return Dataset(tmp_path)


def test_a_label_is_a_column_with_a_row_per_episode(episodes):
    with mock.patch.object(Fields, "checksums_of", side_effect=AssertionError("it read steps")):
        found = {name: (column.dtype.kind, plain(column)) for name, column in episodes.labels.items()}
    assert found == {
        "env_index": ("O", [1, None]),
        "task": ("O", ["pick", "place"]),
        "success": ("b", [True, False]),
        "goal": ("f", [[1, 2], [3, 4]]),
        "score": ("O", [None, 0.5]),
    }
    assert episodes[episodes.labels["success"] == 1].lengths.tolist() == [2]
    with pytest.raises(ValueError, match="read-only"):
        episodes.labels["success"][0] = False
    with pytest.raises(KeyError, match=r"expected any of the labels \['env_index', 'task'.*found 'tusk'"):
        episodes.labels["tusk"]


def test_a_batch_has_a_label_for_each_row(episodes):
    assert plain(episodes.get([2, 0], keys=["labels.task"])["labels"]) == {"task": ["place", "pick"]}
    assert plain(lookback.transitions(list(episodes), keys=["labels.goal"])["labels"]["goal"]) == [
        [1, 2],
        [1, 2],
        [3, 4],
    ]
    assert plain(lookback.sequences(episodes, 2, keys=["labels.success"])["labels"]) == {"success": [True, False]}
    across = episodes.sample_sequences(1, 5, keys=["labels.success"], across=True, rng=0)
    assert across["labels"]["success"].sum() == 2
    assert list(episodes.rows(keys=["labels"])[0]["labels"]) == list(episodes.labels)
    assert "labels" not in episodes.sample(1)
    with pytest.raises(ValueError, match=r"expected any of \['labels.env_index', 'labels.task'"):
        episodes.sample(1, keys=["labels.tusk"])


def test_those_that_are_numbers_or_text_are_in_the_table(episodes):
    table = {name: plain(column) for name, column in episodes.table("episode").items() if "." in name}
    assert table == {
        "labels.env_index": [1, None],
        "labels.task": ["pick", "place"],
        "labels.success": [True, False],
        "labels.score": [None, 0.5],
    }


def test_setting_one_changes_no_other_object():
    episodes = Episodes([labelled(task="pick"), labelled(task="place")])
    before, column = Episodes(episodes), np.array([0.5, 1.5], np.float32)
    episodes.sample(1, keys=["labels.task"])
    episodes.labels["score"], episodes.labels["task"] = column, [None, "drop"]
    episodes.labels["split"] = "train"
    column[:] = 0
    assert [episode.custom_data for episode in episodes] == [
        {"score": 0.5, "split": "train"},
        {"task": "drop", "score": 1.5, "split": "train"},
    ]
    assert episodes.labels["score"].dtype == np.float32
    assert plain(episodes.get([3], keys=["labels.task"])["labels"]) == {"task": ["drop"]}
    del episodes.labels["score"]
    assert (list(episodes.labels), list(before.labels)) == (["split", "task"], ["task"])
    with pytest.raises(ValueError, match=r"labels\['x'\]: expected 2 rows, one for each episode, found 4"):
        episodes.labels["x"] = episodes["reward"]


def test_an_extra_of_that_name_wins():
    episodes = Episodes(labelled(task="pick"))
    episodes["labels"] = [5, 6]
    assert plain(episodes.get([1], keys=["labels"])["labels"]) == [6]


def test_agents_take_on_their_teams_labels():
    team = MultiAgentEpisode()
    team.add_env_reset(observations={"a": 0, "b": 0})
    team.add_env_step({"a": 1, "b": 1}, {"a": 0, "b": 0}, {})
    team.custom_data.update(map="cave", role="any")
    team.agent_episodes["b"].custom_data["role"] = "scout"
    assert plain(dict(Episodes(team).labels)) == {"map": ["cave", "cave"], "role": ["any", "scout"]}
    assert plain(lookback.transitions(team, agent_ids="b", keys=["labels.role"])["labels"]) == {"role": ["scout"]}


def test_replay_says_that_it_keeps_none():
    (replay := ReplayBuffer(9)).add(labelled(task="pick"))
    with pytest.raises(ValueError, match="a replay buffer keeps no labels"):
        replay.sample(1, keys=["labels.task"])


def test_trim_keeps_the_lookback_of_a_chunk_that_keeps_its_start():
    whole = labelled(5)
    episodes = Episodes(whole.slice(slice(2, None), len_lookback_buffer=2))
    (head,), (tail,) = episodes.trim(stop=-1), episodes.trim(1)
    assert (head.id_, head.t_started, head.is_truncated, head.get_actions(-4)) == (whole.id_, 2, True, 1)
    assert (tail.id_ != whole.id_, tail.t_started, tail.is_done, tail.actions.lookback) == (True, 0, False, 0)


def test_trims_add_up_and_may_leave_nothing(episodes):
    assert plain(episodes.trim(1).trim(0, 1)["action"]) == [2]
    assert plain(episodes.trim(1).labels["task"]) == ["pick"]
    assert len(episodes.trim(5)) == len(Episodes(episodes.trim(5))) == len(episodes.trim(5).trim([], [])) == 0


@pytest.mark.parametrize(
    ("start", "error", "message"),
    [
        (0.5, TypeError, "start: expected an integer, or one for each episode"),
        ([1.0, 2.0], TypeError, "start: expected an integer, or one for each episode"),
        ([1], ValueError, r"start: expected shape \(2,\), a row for each episode, found \(1,\)"),
    ],
)
def test_bad_bounds(episodes, start, error, message):
    with pytest.raises(error, match=message):
        episodes.trim(start)
