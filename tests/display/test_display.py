from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings

import lookback
from lookback import InfiniteLookbackBuffer, MultiAgentEpisode, SingleAgentEpisode
from tests.plain import plain
from tests.strategies import played, traces


def table(value):
    return [
        (row.get("class"), [cell.text or "" for cell in row])
        for row in ElementTree.fromstring(value._repr_html_()).iter("tr")
    ]


def test_html_sets_the_lookback_apart():
    assert table(InfiniteLookbackBuffer([5, 6], 1))[1:] == [
        ("lookback", ["-1", "5", "lookback"]),
        (None, ["0", "6", ""]),
    ]


def test_html_stays_short_for_a_million_items():
    found = table(InfiniteLookbackBuffer(np.arange(10**6), 1000))
    assert len(found) < 30 and found[-1][1][:2] == ["998999", "999999"]


def test_users_text_is_escaped():
    text = "<script>&"
    single = SingleAgentEpisode(
        text,
        observations=[text] * 2,
        infos=[{text: text}] * 2,
        actions=[{text: 0}],
        rewards=[0],
        extra_model_outputs={text: [0]},
    )
    multi = MultiAgentEpisode(text, observations=[{text: 0}, {}], actions=[{text: text}], len_lookback_buffer=0)
    for value in (single, multi, single.actions):
        assert "<script>" not in value._repr_html_()
    assert table(multi)[1][1][:5] == ["0", text, "0", f"{text!r} (open)", "0 so far"]


def test_plot_draws_rewards_actions_and_observations_with_a_gap_between_episodes():
    pytest.importorskip("matplotlib")
    episode = SingleAgentEpisode(
        observations=[0.5, 1.5, 2.5], actions=[1, 0], rewards=[3.0, 4.0], len_lookback_buffer=0
    )
    axes = lookback.plot([episode, episode]).axes
    assert [axis.get_ylabel() for axis in axes] == ["reward", "action", "obs"]
    assert str(plain(axes[0].lines[0].get_xydata()[:4])) == "[[0.0, 3.0], [1.0, 4.0], [nan, nan], [3.0, 3.0]]"
    vectors = SingleAgentEpisode(observations=np.eye(2), actions=[0], rewards=[0], len_lookback_buffer=0)
    assert [text.get_text() for text in lookback.plot(vectors).axes[2].get_legend().texts] == ["0", "1"]
    with pytest.raises(ValueError, match="expected an episode"):
        lookback.plot([])


def test_plot_draws_a_strip_of_frames_and_a_lane_per_agent():
    pytest.importorskip("matplotlib")
    frames = [{"$\\a$": np.full((4, 9, 9), t, np.uint8), "b": np.zeros(30)} for t in range(3)]
    figure = lookback.plot(
        MultiAgentEpisode(observations=frames, actions=[dict.fromkeys(frames[0], 0)] * 2, len_lookback_buffer=0)
    )
    figure.draw_without_rendering()
    assert len(figure.axes[0].get_yticklabels()) == 2
    assert [inset.images[0].get_array()[0, 0] for inset in figure.axes[3].child_axes] == [0, 1, 2]


@settings(max_examples=15)
@given(traces())
def test_any_space_can_be_shown(trace):
    pytest.importorskip("matplotlib")
    episode = played(trace)
    assert len(table(episode)) == len(episode) + 2
    assert not len(episode) or len(lookback.plot(episode).axes) >= 2


def test_many_episodes_and_replay_show_as_short_tables_in_which_ids_and_keys_stay_text(tmp_path):
    def episode(number):
        steps = {"observations": [0, number], "actions": [1], "rewards": [number], "len_lookback_buffer": 0}
        return SingleAgentEpisode(f"<b>{number}", **steps, extra_model_outputs={"<i>": ["&"]}, truncated=True)

    episodes, replay = lookback.Episodes(map(episode, range(99))), lookback.ReplayBuffer(50)
    lookback.Dataset(tmp_path, "a").add(episodes), replay.add(episodes)
    for found in map(table, (episodes, lookback.Dataset(tmp_path))):
        assert len(found) == 18 and found[-1][1] == ["98", "1", "98", "truncated", "0..1", "'<b>98'", ""]
    assert [cells for _, cells in table(replay)[:2]] == [
        ["id", "episode", "t", "obs", "action", "reward", "terminated", "truncated", "<i>", ""],
        ["49", "49", "0", "0", "1", "49", "False", "True", "'&'", ""],
    ]
    assert len(table(lookback.Episodes())) == len(table(lookback.ReplayBuffer(9))) == 1
