"""Hindsight, rows across episodes and `update`: their odds, their cost, and what they refuse."""

import numpy as np
import pytest

from lookback import Dataset, Episodes, Hindsight, ReplayBuffer
from tests.interrupts import assert_all_or_nothing, interrupted, traced
from tests.plain import plain
from tests.replay.test_buffer import assert_drawn_as


def episodes_of(*lengths, **extras):
    """Step i has the action i, and achieves i + 1."""
    steps = np.arange(sum(lengths))
    obs, after = ({"achieved_goal": own, "desired_goal": np.full(len(steps), -1)} for own in (steps, steps + 1))
    ends = np.isin(steps + 1, np.cumsum(lengths))
    return Episodes.from_columns({"obs": obs, "next_obs": after, "action": steps, "terminated": ends, **extras})


def replay_of(episodes, **options):
    replay = ReplayBuffer(episodes.num_steps, seed=0, **options)
    replay.add(episodes)
    return replay


@pytest.fixture(params=["Episodes", "Dataset", "replay"])
def source_of(request, tmp_path):
    def make(episodes):
        if request.param == "Dataset":
            Dataset(tmp_path, "a").add(episodes)
            return Dataset(tmp_path)
        return replay_of(episodes) if request.param == "replay" else episodes

    return make


def test_goals_are_drawn_evenly_from_this_step_to_the_newest(source_of):
    batch = source_of(episodes_of(4, 2)).sample(60_000, hindsight=Hindsight(np.equal, ratio=0.75), rng=0)
    odds = {10 * step: 0.25 for step in range(6)}
    for step, stop in enumerate([4, 4, 4, 4, 6, 6]):
        odds |= {10 * step + goal: 0.75 / (stop - step) for goal in range(step + 1, stop + 1)}
    assert_drawn_as(10 * batch["action"] + batch["obs"]["desired_goal"].clip(0), odds)
    assert plain(batch["reward"]) == plain(batch["obs"]["desired_goal"] == batch["action"] + 1)


def test_a_window_stops_at_its_new_goal_and_a_denied_end_is_a_truncation(source_of):
    source = source_of(episodes_of(3))
    options = {"n_step": 2, "gamma": 0.5, "rng": 0}
    hindsight = Hindsight(lambda a, g: -1.0 * (a != g)[:, None], terminated=lambda a, g: 1.0 * (a == g), ratio=1)
    batch = source.sample(99, hindsight=hindsight, **options)
    columns = (
        batch["action"],
        batch["obs"]["desired_goal"],
        batch["next_obs"]["achieved_goal"],
        batch["reward"],
        batch["discount"],
    )
    assert {row for row in zip(*plain(columns), strict=True) if not row[0]} == {
        (0, 1, 1, 0, 0),
        (0, 2, 2, -1, 0),
        (0, 3, 2, -1.5, 0.25),
    }
    batch = source.sample(99, hindsight=Hindsight(np.equal, terminated=lambda a, g: a < 0, ratio=1), **options)
    assert not batch["terminated"].any() and plain(batch["truncated"]) == plain(batch["action"] > 0)
    assert plain(source["obs"]["desired_goal"]) == [-1] * 3


def test_nested_goals_and_rewards_that_are_arrays():
    place = {"x": np.arange(4.0), "name": np.array(list("abcd"), object)}
    obs = {"at": place, "to": {"name": np.array(["z"] * 4, object), "x": np.zeros(4, np.float32)}}
    episodes = Episodes.from_columns({"obs": obs, "action": [0] * 4, "reward": np.zeros((4, 2))})
    hindsight = Hindsight(
        lambda a, g: np.stack([a["x"], g["x"]], 1), ratio=1, strategy="final", goal="to", achieved="at"
    )
    batch = episodes.sample(9, hindsight=hindsight, keys=["next_obs", "reward"], rng=0)
    assert plain(batch["next_obs"]["to"]) == {"name": ["d"] * 9, "x": [3] * 9}
    assert plain(batch["reward"]) == [[id_ + 1, 3] for id_ in batch["id"]]


def test_priorities_choose_the_rows_that_get_goals():
    replay = replay_of(episodes_of(3), alpha=1)
    replay.update_priorities([0, 1, 2], [1, 2, 5])
    batch = replay.sample(20_000, hindsight=Hindsight(np.equal), beta=1)
    assert_drawn_as(batch["id"], {0: 1, 1: 2, 2: 5})
    assert batch["weight"] == pytest.approx(1 / np.array([1, 2, 5])[batch["id"]])


def test_rows_across_episodes_train_on_every_step_alike_and_hide_no_terminal(source_of):
    source = source_of(episodes_of(*np.random.default_rng(0).integers(10, 30, 40)))
    batch = source.sample_sequences(8000, 16, burn_in=4, across=True, keys=["action", "terminated"], rng=0)
    steps = len(source["action"])
    assert_drawn_as(batch["id"], dict.fromkeys(range(steps), 1))
    assert batch["valid"].mean() > 0.94 and batch["terminated"][batch["mask"]].mean() == pytest.approx(
        40 / steps, rel=0.04
    )
    assert np.bincount(batch["action"][batch["mask"]]) == pytest.approx(batch["mask"].sum() / steps, rel=0.35)
    assert source.sample_sequences(8000, 16, full=True, rng=0)["terminated"].mean() < 40 / steps / 3


def test_the_lineup_follows_a_long_run_of_interleaved_envs():
    rng, replay = np.random.default_rng(0), ReplayBuffer(150, num_envs=5, seed=0)
    now, final = np.arange(5) * 10**6, Hindsight(np.equal, ratio=1, strategy="final")
    for call in range(1500):
        obs, after = ({"achieved_goal": own, "desired_goal": own * 0} for own in (now, now + 1))
        mask = rng.random(5) < [1, 1, 1, 0.5, 0.03]
        replay.add_step(obs, now, now, after, rng.random(5) < [0.9, 0.3, 0.002, 0.05, 0], np.zeros(5, bool), mask=mask)
        now = now + mask
        batch = replay.sample(20, hindsight=final)
        if call % 25 == 0:
            circle = np.concatenate([e.get_observations()["achieved_goal"] for e in replay.episodes()]).tolist()
            lasts = {a: e.get_observations(-1)["achieved_goal"] for e in replay.episodes() for a in e.get_actions()}
            assert plain(batch["obs"]["desired_goal"]) == [lasts[action] for action in batch["action"]]
            for row in plain(replay.sample_sequences(3, 200, burn_in=200, across=True)["obs"]["achieved_goal"]):
                assert str(row)[1:-1] in str(circle * (2 + 401 // len(circle)))


@pytest.mark.parametrize("read", ["hindsight", "across"])
def test_the_work_does_not_grow_with_an_episode_or_the_store(read):
    def work(length):
        replay, lines = replay_of(episodes_of(length, length)), []
        call = {
            "hindsight": lambda: replay.sample(9, hindsight=Hindsight(np.equal, ratio=1, strategy="final")),
            "across": lambda: replay.sample_sequences(1, 1, across=True, rng=1),
        }[read]
        call()
        traced(call, lines.append)
        return len(lines)

    assert work(100) == work(100_000)


def test_a_read_that_is_interrupted_spoils_no_later_one():
    def make():
        replay = replay_of(episodes_of(3, 4))
        read(replay)
        replay.add(episodes_of(2))
        return replay

    def read(replay):
        return plain(replay.sample_sequences(5, 9, across=True, rng=0))

    expected = read(make())
    assert all(read(replay) == expected for replay in interrupted(make, read))


def test_update_takes_nested_fields_text_and_any_shape_of_ids():
    state = {"h": np.zeros((4, 2), np.float32), "c": np.zeros(4, int)}
    replay = replay_of(episodes_of(4, state=state, said=list("abcd"), ids=[0] * 4))
    given = {"c": [[1, np.nan], [2, 3]], "h": np.arange(8.0).reshape(2, 2, 2)}
    replay.update([[3, -1], [0, 3]], state=given, said=[["x", "y"], ["z", "w"]])
    replay.update(1, ids=7), replay.update([], ids=[])
    given["h"][:] = 0
    assert plain(replay["state"]) == {"h": [[4, 5], [0, 0], [0, 0], [6, 7]], "c": [2, 0, 0, 3]}
    assert (plain(replay["said"]), plain(replay["ids"])) == (list("zbcw"), [0, 7, 0, 0])


def test_an_update_is_wholly_in_or_out():
    assert_all_or_nothing(
        lambda: replay_of(episodes_of(3, a=[0] * 3, b=[0] * 3)),
        lambda replay: replay.update([0, 2], a=[1, 2], b=[0.5, 4]),
        lambda replay: plain([replay["a"], replay["b"]]),
    )


def sampling(*functions, **options):
    return lambda replay: replay.sample(9, hindsight=Hindsight(*functions, **options))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (sampling(np.equal, goal="aim"), ValueError, "the keys 'aim' and 'achieved_goal', found {'achieved_goal'"),
        (
            sampling(lambda a, g: np.zeros(1), ratio=1),
            ValueError,
            r"result of reward: expected shape \(9,\), found \(1,\)",
        ),
        (sampling(lambda a, g: None), TypeError, "result of reward: expected numbers, found None"),
        (sampling(np.equal, terminated=lambda a, g: a + 0.5), ValueError, "result of terminated: expected booleans"),
        (sampling(lambda a, g: 1 / 0), ZeroDivisionError, "division"),
        (sampling(np.equal, strategy="episode"), ValueError, "expected 'future' or 'final'"),
        (sampling(np.equal, ratio=4), ValueError, "ratio: expected a finite number from 0 to 1"),
        (sampling(None), TypeError, "reward: expected a function"),
        (lambda r: r.sample(9, hindsight=np.equal), TypeError, "expected a Hindsight"),
        (lambda r: r.sample(9, hindsight=Hindsight(np.equal), offsets={"t": [0]}), ValueError, "one of the two"),
        (lambda r: r.sample_sequences(9, 2, across=True, full=True), ValueError, "full: expected False"),
        (lambda r: r.sample_sequences(9, 10**9, across=True), ValueError, "may pad at most"),
        (lambda r: r.update([0], v=[1], action=[1]), ValueError, r"there are \['v', 'small'\]; found 'action'"),
        (lambda r: r.update([0, 3], v=[1, 1]), KeyError, "step 3 is not stored"),
        (lambda r: r.update([-2], v=[1]), KeyError, "step -2 is not stored"),
        (lambda r: r.update([0.0], v=[1]), TypeError, "ids: expected integers"),
        (lambda r: r.update([0, 1], v=1), ValueError, r"v: expected shape \(2,\), that of ids.*found \(\)"),
        (lambda r: r.update([0, 1], v=[np.zeros(2), np.zeros(1)]), ValueError, "v: expected numbers of shape"),
        (lambda r: r.update([0], v=["1"]), ValueError, "v: expected numbers of shape"),
        (lambda r: r.update([0], v=[1], small=[300]), ValueError, "small: expected a value that uint8 holds"),
    ],
)
def test_bad_input_leaves_the_buffer_and_its_generator_as_they_were(call, error, message):
    replay = replay_of(episodes_of(3, v=[0] * 3))
    replay.add_field("small", dtype=np.uint8)
    before = replay.fork()
    with pytest.raises(error, match=message):
        call(replay)
    assert replay == before and plain(replay.sample(9)) == plain(before.sample(9))
