import base64
import io
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings

import lookback
from lookback import InfiniteLookbackBuffer, MultiAgentEpisode, SingleAgentEpisode
from lookback.items.descriptions import cell
from tests.plain import plain
from tests.strategies import played, traces


def table(value):
    return [
        (row.get("class"), ["".join(cell.itertext()) for cell in row])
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
    assert [inset.images[0].get_array()[0, 0, 0] for inset in figure.axes[3].child_axes] == [0, 1, 2]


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


def episode_of(observations, **labels):
    steps = len(observations) - 1
    episode = SingleAgentEpisode(
        observations=observations, actions=[0] * steps, rewards=[1.0] * steps, len_lookback_buffer=0
    )
    episode.custom_data.update(labels)
    return episode


def test_a_cell_spells_out_small_vectors_and_never_hides_a_nan():
    vector, large = np.arange(11.0) / 3, np.zeros((8, 9), np.float32)
    vector[4], large[2, 5], large[7, 0] = np.nan, np.inf, np.nan
    assert cell(vector) == "[0, 0.333, 0.667, 1, nan, 1.67, 2, 2.33, 2.67, 3, 3.33]"
    assert cell(large) == "float32[8, 9] with inf at [2, 5] and 1 more"
    assert cell([0.0] * 40 + [np.nan]).endswith("0, ...] with NaN or infinity")
    assert cell({"information": [0.0] * 40 + [np.nan]}).endswith("with NaN or infinity")


def test_the_row_with_the_first_nan_is_shown_even_in_the_middle():
    observations = np.zeros((200, 2))
    observations[117, 1] = np.nan
    single = episode_of(observations)
    by_agent = {"observations": [{"a": obs} for obs in observations], "actions": [{"a": 0}] * 199}
    for value in (single, single.observations, MultiAgentEpisode(**by_agent, len_lookback_buffer=0)):
        assert [cells[0] for _, cells in table(value) if "[0, nan]" in cells] == ["117"]


def test_an_episode_shows_its_labels_as_text_and_some_frames():
    image = pytest.importorskip("PIL.Image")
    frames = np.arange(0, 110, 10, dtype=np.uint8)[:, None, None, None] * np.ones((8, 12, 3), np.uint8)
    episode = episode_of([{"<i>": frame} for frame in frames], task="<img src=x> $a$")
    page = ElementTree.fromstring(episode._repr_html_())
    lines = ["".join(code.itertext()) for code in page.iter("code")]
    assert lines[1:] == ["labels: task='<img src=x> $a$'", "obs.<i>"]
    assert "$a$" not in episode._repr_html_()
    files = [io.BytesIO(base64.b64decode(own.get("src").partition(",")[2])) for own in page.iter("img")]
    assert [np.array(image.open(file))[0, 0, 0] for file in files] == [0, 20, 40, 60, 80, 100]
    assert table(lookback.Episodes(episode))[1][1][-2] == "task='<img src=x> $a$'"


@pytest.mark.parametrize("pack", [list, lookback.Episodes])
def test_a_plot_of_many_episodes_has_a_point_for_each_and_names_the_odd_ones(pack):
    pytest.importorskip("matplotlib")
    episodes = [episode_of(np.zeros(4 + number % 3)) for number in range(60)]
    episodes[17].rewards[0] = -50
    episodes[41].observations[2] = np.nan
    episodes[52].observations[-1] = -1e6
    returns, lengths, sizes = lookback.plot(pack(episodes)).axes
    assert [(text.get_text(), text.xy[1]) for text in sizes.texts] == [("52", 1e6)]
    assert plain(returns.lines[0].get_xydata()[16:18]) == [[16, 4], [17, -46]]
    assert [text.get_text() for text in returns.texts] == ["17"]
    assert returns.get_title() == "NaN or infinity in 1 episode: 41"
    assert len(lengths.lines[0].get_xydata()) == 60


def test_a_plot_marks_a_nan_and_says_what_it_leaves_out():
    pytest.importorskip("matplotlib")
    episode = episode_of([dict.fromkeys("abcdef", value) for value in (0.0, np.nan, 1.0)])
    figure = lookback.plot(episode)
    assert figure.get_suptitle() == "1 episode, 2 steps; 2 more panels left out"
    assert figure.axes[2].get_title("left") == "red lines: NaN or infinity"
    assert figure.axes[2].collections[0].get_segments()[0][0, 0] == 1
