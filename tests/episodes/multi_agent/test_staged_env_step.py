"""An env step that is checked and not yet written tells what it will do to each agent."""

import pytest

from lookback import MultiAgentEpisode
from lookback.episodes.multi_agent.env_step import EnvStep
from lookback.episodes.multi_agent.track import ClosedStep, TrackChange


def after_steps(count):
    episode = MultiAgentEpisode("id")
    episode.add_env_reset(observations={"a": 0, "b": 0})
    for t in range(count):
        episode.add_env_step({"a": t + 1}, {"a": 7}, {"a": 1.0}, extra_model_outputs={"a": {"v": 0.5}})
    return episode


def staged(episode, **by_agent):
    return episode._stage_env_step(EnvStep.checked(**by_agent), episode.env_t + 1)


@pytest.mark.parametrize("steps", [0, 1, 2, 31, 32, 33])
def test_a_closed_step_can_be_read_before_it_is_written(steps):
    episode = after_steps(steps)
    given = {"observations": {"a": 99}, "actions": {"a": 8}, "rewards": {"a": 2.0}, "extras": {"a": {"v": 0.25}}}
    env_step = staged(episode, **given, truncateds={"a": True})
    assert type(env_step.changes["a"]) is ClosedStep
    step = env_step.changes["a"].step
    places = [step.observation, step.action, step.reward, step.extras["v"]]
    assert [store.item(row) for store, row in places] == [99, 8, 2.0, 0.25]
    store, row = step.observation
    assert store.item(row - 1) == steps
    assert step.episode is episode["a"]
    assert step.flags == (False, True)
    assert episode == after_steps(steps)
    env_step.write()
    assert len(episode["a"]) == steps + 1


@pytest.mark.parametrize(
    ("given", "agent", "expected"),
    [
        ({"rewards": {"a": 1.0}}, "a", False),
        ({"actions": {"b": 1}}, "b", False),
        ({"observations": {"c": 1}}, "c", False),
        ({"observations": {"a": 5}}, "a", True),
        ({"observations": {"b": 5}}, "b", False),
        ({"terminateds": {"a": True}}, "a", True),
        ({"terminateds": {"b": True}}, "b", False),
    ],
)
def test_a_change_says_whether_it_reaches_the_last_closed_step(given, agent, expected):
    change = staged(after_steps(1), **given).changes[agent]
    assert type(change) is TrackChange
    assert change.changes_last_step is expected


@pytest.mark.parametrize("is_cut", [False, True])
def test_each_late_reward_is_told_once(is_cut):
    episode = after_steps(1).cut() if is_cut else after_steps(1)
    episode.add_env_step({}, {}, {"a": 2.0})
    end = staged(episode, rewards={"a": 4.0}, terminateds={"a": True})
    assert end.changes["a"].late_rewards == (2.0, 4.0)
    end.write()
    late = staged(episode, rewards={"a": 8.0}).changes["a"]
    assert late.late_rewards == (8.0,)
    assert late.changes_last_step
    assert not staged(episode, rewards={"a": 0.0}).changes["a"].changes_last_step
