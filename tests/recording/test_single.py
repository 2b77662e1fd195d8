import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import Autoreset, FrameStackObservation

import lookback
from lookback.errors import EpisodeError
from tests.envs import Counting, Scripted
from tests.plain import joined, plain, scramble, steps_of


def started(env, **settings):
    env = lookback.record(env, **settings)
    env.reset(seed=0)
    return env


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1"])
def test_it_stores_what_the_env_gave_and_passes_it_on_untouched(env_id):
    env, bare = lookback.record(gymnasium.make(env_id), lookback=2), gymnasium.make(env_id)
    bare.action_space.seed(0)
    expected, chunks, done = [], [], True
    for t in range(300):
        if done:
            first = bare.reset(seed=t)
            assert plain(env.reset(seed=t)) == plain(first)
            expected.append({"obs": [plain(first[0])], "action": [], "reward": [], "info": [first[1]], "t": []})
        action = bare.action_space.sample()
        obs, reward, *flags, info = result = bare.step(action)
        assert plain(env.step(action, t=t)) == plain(result)
        for key, value in {"obs": obs, "action": action, "reward": reward, "info": info, "t": t}.items():
            expected[-1][key].append(plain(value))
        expected[-1]["flags"], done = tuple(flags), any(flags)
        chunks += env.drain(running=t % 2 == 0) if t % 7 == 0 else []
    assert list(map(steps_of, joined(chunks + env.drain()))) == expected


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_gymnasiums_own_check_passes():
    env = lookback.record(gymnasium.make("CartPole-v1"), lookback=3)
    check_env(env, skip_render_check=True)
    assert isinstance(gymnasium.make(env.spec), lookback.EnvRecorder)


@pytest.mark.parametrize(("pad", "theirs"), [("zeros", "zero"), ("repeat", "reset")])
def test_windows_equal_frame_stack_observation(pad, theirs):
    env = lookback.record(gymnasium.make("CartPole-v1"), lookback=3)
    stacker, chunks, seen, done = (
        FrameStackObservation(gymnasium.make("CartPole-v1"), 4, padding_type=theirs),
        [],
        [],
        True,
    )
    for t in range(80):
        if done:
            env.reset(seed=t)
            assert plain(env.window(4, pad=pad)) == plain(stacker.reset(seed=t)[0])
        seen.append(plain(env.window(4, pad=pad)))
        env.step(1)
        expected, _, done, _, _ = stacker.step(1)
        chunks += env.drain() if t % 3 == 0 else []
        assert plain(env.window(4, pad=pad)) == plain(expected)
    assert plain(lookback.transitions(chunks + env.drain(), stack=4, pad=pad)["obs"]) == seen


def test_windows_never_cross_an_episodes_start():
    env = started(Scripted([1, 2, 3], [7, 8, 9]), lookback=3)
    env.step(1, h=[5, 5]), env.step(2, h=[6, 6])
    scramble(env.drain()[0].observations._store.leaves())
    assert plain((env.window(3), env.window(3, "action"), env.t)) == ([1, 2, 3], [0, 1, 2], 2)
    env.reset()
    assert plain((env.window(3), env.window(1, "h"), env.window(2, "reward"), env.t)) == (
        [0, 0, 7],
        [[0, 0]],
        [0, 0],
        0,
    )
    env.step(2, h=[1, 1])
    assert plain(env.window(3)) == [0, 7, 8]
    assert plain(env.window(2, "action", one_hot_discrete=True)) == [[0, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((4,), "lookback=3"), ((3, "action"), "lookback=3"), ((0,), "at least 1"), ((1, "nope"), "found 'nope'")],
)
def test_a_window_that_cannot_be_given_names_the_setting(arguments, message):
    with pytest.raises(ValueError, match=message):
        started(Counting(), lookback=2).window(*arguments)


def test_stats_span_drains_and_come_once():
    env = started(Counting([6]))
    for _ in range(6):
        env.step(0), env.drain()
    assert plain(env.stats()) == {"return": [6], "length": [6], "env_index": [0]}
    assert plain(env.stats()) == {"return": [], "length": [], "env_index": []}


def test_a_reset_after_a_drain_truncates_and_an_episode_with_no_step_is_dropped():
    env = started(Counting())
    env.step(0)
    chunks = env.drain()
    env.reset(), env.reset()
    chunks += env.drain()
    assert [len(chunk) for chunk in chunks] == [1, 0]
    assert [episode.is_truncated for episode in joined(chunks)] == [True]


def test_info_fields_become_fields_and_infos_can_be_left_out():
    env = started(Counting(), info_fields=["cost"], infos=False)
    env.step(0), env.step(0)
    found = steps_of(env.drain()[0])
    assert (found["cost"], found["info"]) == ([0.5, 1.0], [{}, {}, {}])


@pytest.mark.parametrize("extras", [{}, {"v": [1, 2]}, {"v": 1, "w": 1}, {"v": 1, "reward": 1}, {"v": 1, "cost": 1}])
def test_bad_extras_are_refused_before_the_env_is_stepped(extras):
    env = started(Counting(), info_fields=["cost"])
    env.step(0, v=1)
    with pytest.raises(ValueError, match=r"'(v|w|reward|cost)'"):
        env.step(0, **extras)
    env.step(0, v=2)
    assert (env.unwrapped.calls, steps_of(env.drain()[0])["v"]) == (2, [1, 2])


def test_a_result_that_cannot_be_recorded_keeps_the_earlier_steps():
    env = started(Scripted([1, 2, [3, 3], 4], [7, 8]))
    env.step(0)
    with pytest.raises(ValueError, match="observations: expected shape"):
        env.step(0)
    with pytest.raises(EpisodeError, match="expected a call to reset"):
        env.step(0)
    env.reset(), env.step(0)
    assert [(steps_of(e)["obs"], e.is_truncated) for e in env.drain()] == [([1, 2], True), ([7, 8], False)]


def test_an_env_that_changes_its_action_in_place_changes_nothing_stored():
    class Zeroing(gymnasium.ActionWrapper):
        def action(self, action):
            action[:] = 0
            return action

    env = started(Zeroing(gymnasium.make("Pendulum-v1")))
    env.step(np.ones(1, np.float32))
    assert steps_of(env.drain()[0])["action"] == [[1]]


def test_a_tuple_of_numbers_is_an_array_and_an_odd_first_action_warns():
    env = started(gymnasium.make("Pendulum-v1"))
    env.step((0.5,))
    assert env.drain()[0].get_actions().shape == (1, 1)
    with pytest.warns(UserWarning, match=r"first action does not fit.*found \(3,\)"):
        started(gymnasium.make("Pendulum-v1")).step(np.zeros(3))


def test_an_env_with_the_older_gym_interface_is_told_so():
    env = Counting()
    env.reset = lambda **options: np.zeros(2)
    with pytest.raises(TypeError, match=r"reset to return \(obs, info\)"):
        started(env)


def test_an_env_that_raises_blocks_recording_unless_it_refused_an_impossible_action():
    env = started(gymnasium.make("CartPole-v1"))
    with pytest.raises(AssertionError):
        env.step(7)
    env.step(0)
    env.unwrapped.state = None
    with pytest.raises(AssertionError):
        env.step(0)
    with pytest.raises(EpisodeError, match="the last call failed"):
        env.step(0)


def test_a_step_needs_a_running_episode_unless_the_env_resets_itself():
    with pytest.raises(EpisodeError, match="has not seen one"):
        lookback.record(Counting()).step(0)
    env, auto = started(Counting([1])), started(Autoreset(Counting([1])))
    env.step(0)
    with pytest.raises(EpisodeError, match="has ended"):
        env.step(0)
    for _ in range(3):
        auto.step(0)
    assert [len(episode) for episode in auto.drain()] == [1, 1]


@pytest.mark.parametrize(
    ("env", "settings", "error"),
    [
        ("CartPole-v1", {}, TypeError),
        (Counting(), {"lookback": -1}, ValueError),
        (Counting(), {"info_fields": "cost"}, TypeError),
        (Counting(), {"info_fields": ["mask"]}, ValueError),
        (Counting(), {"into": []}, TypeError),
        (Counting(), {"autoreset_mode": "sometimes"}, ValueError),
    ],
)
def test_bad_settings_are_refused(env, settings, error):
    with pytest.raises(error, match=r"expected|cannot be named"):
        lookback.record(env, **settings)
