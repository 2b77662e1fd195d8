"""A `Collector` takes the steps of a loop that has no env to wrap."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from hypothesis import given
from hypothesis import strategies as st

import lookback
from lookback import Collector
from lookback.errors import EpisodeError
from lookback.items.trees import map_leaves
from tests.envs import MODES, Counting, vector
from tests.interrupts import assert_all_or_nothing
from tests.plain import joined, plain, scramble, steps_of

LENGTHS = st.lists(st.lists(st.integers(1, 6), min_size=1, max_size=3), min_size=1, max_size=3)
NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED


def chunk_of(episode):
    """All that a chunk holds, but its id and its clock."""
    everything = slice(-episode.actions.lookback, None)
    with_lookback = {
        name: plain(getattr(episode, name).get(everything, neg_index_as_lookback=True))
        for name in ("observations", "actions", "infos")
    }
    return steps_of(episode), with_lookback, episode.t_started, episode.custom_data, episode.last_obs_unknown


def stored(replay):
    """The episodes in a replay buffer, in an order that does not depend on that of the calls."""
    return sorted(repr(steps_of(episode)) for episode in replay.episodes())


def seen(holder, replay):
    """All that a user can get from a recorder or a collector. It drains it."""
    held = plain(replay[:]) if replay else [] if replay is not None else list(map(chunk_of, holder.drain()))
    return held, plain(holder.t), plain(holder.window(2)), plain(holder.window(1, "action")), plain(holder.stats())


@pytest.mark.parametrize("into", [False, True], ids=["drain", "into"])
@pytest.mark.parametrize("mode", MODES, ids=str)
@given(lengths=LENGTHS, calls=st.lists(st.sampled_from(["step"] * 6 + ["look", "reset"]), max_size=25))
def test_it_equals_a_recorder_of_the_env_whose_results_it_is_fed(mode, into, lengths, calls):
    env = vector([partial(Counting, own) for own in lengths], mode)
    replays = [lookback.ReplayBuffer(20) if into else None for _ in range(2)]
    settings = {"lookback": 2, "info_fields": ["cost"]}
    recorder = lookback.record(copy.deepcopy(env), into=replays[0], **settings)
    own_spaces = env.single_observation_space, env.single_action_space
    collector = Collector(env.num_envs, *own_spaces, autoreset_mode=mode, into=replays[1], **settings)

    def reset(mask):
        recorder.reset(options={"reset_mask": mask.copy()})
        obs, info = env.reset(options={"reset_mask": mask.copy()})
        rows_of = partial(map_leaves, lambda leaf: leaf[mask])
        collector.reset(rows_of(obs), rows_of(info), envs=mask.nonzero()[0])

    recorder.reset(seed=0)
    collector.reset(*env.reset(seed=0))
    for number, call in enumerate(["step", *calls, "look"]):
        if call == "step":
            actions = (np.arange(env.num_envs) + number) % 3
            recorder.step(actions, value=actions / 2)
            result = env.step(actions)
            collector.step(actions, *result, value=actions / 2)
            if mode is DISABLED and (result[2] | result[3]).any():
                reset(result[2] | result[3])
        elif call == "reset":
            reset(np.arange(env.num_envs) == number % env.num_envs)
        else:
            assert seen(collector, replays[1]) == seen(recorder, replays[0])


@pytest.mark.parametrize("into", [False, True], ids=["drain", "into"])
def test_so_does_that_of_one_env(into):
    env, replays = Counting([3, 2]), [lookback.ReplayBuffer(20) if into else None for _ in range(2)]
    recorder = lookback.record(Counting([3, 2]), into=replays[0], lookback=1)
    collector = Collector(into=replays[1], lookback=1)
    recorder.reset(seed=0)
    collector.reset(*env.reset(seed=0))
    for action in [0, 1, 2] * 3:
        collector.step(action, *env.step(action))
        if any(recorder.step(action)[2:4]):
            recorder.reset()
            collector.reset(*env.reset())
    assert seen(collector, replays[1]) == seen(recorder, replays[0])


class Script:
    """Made-up results of some envs, with time as the first axis."""

    def __init__(self, seed, calls, envs, mode):
        rng = np.random.default_rng(seed)
        self.mode, self.envs = mode, envs
        self.first = rng.random((envs, 2), np.float32)
        self.values = {
            "action": rng.integers(9, size=(calls, envs)),
            "obs": rng.random((calls, envs, 2), np.float32),
            "reward": rng.normal(size=(calls, envs)),
            "terminated": rng.random((calls, envs)) < 0.2,
            "truncated": rng.random((calls, envs)) < 0.1,
            "logp": rng.normal(size=(calls, envs)),
        }
        if mode is SAME:
            self.values["final_obs"] = rng.random((calls, envs, 2), np.float32)

    def collector(self, capacity):
        replay = lookback.ReplayBuffer(capacity) if capacity else None
        collector = Collector(self.envs, autoreset_mode=self.mode, lookback=2, into=replay)
        collector.reset(self.first)
        return collector, replay

    def at(self, *index):
        return {name: values[index] for name, values in self.values.items()}


@pytest.mark.parametrize("capacity", [None, 7, 999])
@pytest.mark.parametrize("mode", [NEXT, SAME], ids=str)
@given(seed=st.integers(0, 999), envs=st.integers(1, 3), sizes=st.lists(st.integers(1, 40), min_size=1, max_size=4))
def test_extend_equals_plain_steps(mode, capacity, seed, envs, sizes):
    script, start = Script(seed, sum(sizes), envs, mode), 0
    (at_once, first_replay), (singly, second_replay) = script.collector(capacity), script.collector(capacity)
    for size in sizes:
        at_once.extend(**script.at(slice(start, start + size)))
        for call in range(start, start + size):
            singly.step(**script.at(call))
        start += size
        assert seen(at_once, first_replay) == seen(singly, second_replay)


@pytest.mark.parametrize("capacity", [None, 999])
@pytest.mark.parametrize("mode", [NEXT, SAME], ids=str)
@given(seed=st.integers(0, 999), envs=st.integers(1, 4), calls=st.sampled_from([1, 5, 90]))
def test_steps_in_any_subsets_equal_plain_steps(mode, capacity, seed, envs, calls):
    script, rng = Script(seed, calls + 3, envs, mode), np.random.default_rng(seed)
    script.values["info"] = script.values["logp"]
    (in_subsets, first_replay), (together, second_replay) = script.collector(capacity), script.collector(capacity)

    def step(collector, times, chosen):
        values = script.at(times, chosen)
        collector.step(**values | {"info": {"x": values["info"]}}, envs=chosen)

    for call in range(calls):
        step(together, call, np.arange(envs))
    done, chunks = np.zeros(envs, int), []
    while len(behind := rng.permutation(np.flatnonzero(done < calls))):
        chosen = behind[: rng.integers(len(behind)) + 1]
        step(in_subsets, done[chosen], chosen)
        done[chosen] += 1
        if not capacity and rng.random() < 0.1:
            chunks += in_subsets.drain(running=bool(rng.integers(2)), packed=bool(rng.integers(2)))
        if rng.random() < 0.05:
            in_subsets.set_recording(in_subsets.get_recording())
    del script.values["info"]
    for collector in (in_subsets, together):
        collector.extend(**script.at(slice(calls, None)))

    assert plain(in_subsets.window(3, pad="repeat")) == plain(together.window(3, pad="repeat"))
    assert plain(in_subsets.window(2, "logp")) == plain(together.window(2, "logp"))
    assert sorted(plain(in_subsets.stats()["return"])) == sorted(plain(together.stats()["return"]))
    if capacity:
        assert stored(first_replay) == stored(second_replay)
    else:
        whole = sorted(joined([*chunks, *in_subsets.drain()]), key=lambda episode: episode.custom_data["env_index"])
        assert list(map(chunk_of, whole)) == list(map(chunk_of, together.drain()))


def test_an_env_that_stands_still_keeps_no_rows_of_the_others_alive():
    collector = Collector(2, autoreset_mode=NEXT, lookback=1)
    collector.reset([0, 100])
    collector.step([7], [101], [1.0], [False], [False], envs=[1])
    for t in range(1, 2000):
        collector.step([0], [t], [0.0], [t % 10 == 0], [False], {"t": np.array([t])}, envs=[0])
        collector.drain(running=False)
    assert len(collector._rollout.times) < 300
    assert plain(collector.drain()[-1].get_observations()) == [100, 101]


def test_the_envs_of_an_async_pool_may_start_one_by_one():
    collector = Collector(3, autoreset_mode=NEXT)
    collector.reset([20], envs=[2])
    collector.step([1], [21], [1.0], [False], [False], envs=[2])
    with pytest.raises(EpisodeError, match=r"envs \[0\] have had none yet"):
        collector.step([1, 1], [22, 1], [1.0, 1.0], [False] * 2, [False] * 2, envs=[2, 0])
    collector.reset([10, 0], envs=[1, 0])
    collector.step([1] * 3, [1, 11, 22], [1.0] * 3, [False] * 3, [False] * 3)
    assert [plain(episode.get_observations()) for episode in collector.drain()] == [[0, 1], [10, 11], [20, 21, 22]]


def test_one_env_extends_with_time_as_the_only_axis():
    collector = Collector()
    collector.reset({"x": 0})
    collector.extend([5, 6], {"x": [1, 2]}, [0.5, 1.5], [False, True], [False, False], value=[3.0, 4.0])
    with pytest.raises(EpisodeError, match="the episode has ended"):
        collector.step(7, {"x": 3}, 0.0, False, False, value=0.0)
    collector.reset({"x": 9})
    collector.step(7, {"x": 10}, 0.0, False, False, value=0.0)
    first, second = collector.drain()
    assert plain(first.get_observations()) == {"x": [0, 1, 2]}
    assert plain(first.get_extra_model_outputs("value")) == [3, 4]
    assert plain(second.get_observations()) == {"x": [9, 10]}


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_values_may_be_tensors(library):
    convert = pytest.importorskip(library).asarray
    script = Script(0, 6, 3, SAME)
    script.values = {name: own.astype(np.float32) if own.dtype == float else own for name, own in script.values.items()}
    (with_tensors, _), (with_arrays, _) = script.collector(None), script.collector(None)
    with_arrays.extend(**script.values)
    with_tensors.extend(**{name: convert(own) for name, own in script.at(slice(4)).items()})
    with_tensors.step(**{name: convert(own) for name, own in script.at(4).items()})
    with_tensors.step(
        **{name: convert(own[::-1].copy()) for name, own in script.at(5).items()}, envs=convert([2, 1, 0])
    )
    assert list(map(chunk_of, with_tensors.drain())) == list(map(chunk_of, with_arrays.drain()))


@pytest.mark.parametrize(
    "info",
    [
        {"x": [5, 6], "_x": [False, True], "final_info": {"a": np.array([1, 0]), "_a": np.array([True, False])}},
        {"x": np.array([5, 6]), "_x": np.array([False, True]), "final_info": np.array([{"a": 1}, None])},
        [{"final_info": {"a": 1}}, {"x": 6, "final_info": None}],
    ],
    ids=["packed", "with a final info for each env", "a list"],
)
def test_the_forms_of_infos_give_the_same(info):
    collector = Collector(2, autoreset_mode=SAME)
    collector.reset([0, 10])
    collector.step([0, 0], [100, 11], [0.0, 0.0], [True, False], [False, False], info, final_obs=[1, 0])
    assert [episode.get_infos(-1) for episode in collector.drain()] == [{"a": 1}, {"x": 6}]


@pytest.mark.parametrize("last", [np.array([{"cost": 1}, None]), {"cost": np.array([1, 0])}], ids=["by env", "packed"])
def test_an_info_field_of_a_last_step_comes_from_the_final_info(last):
    collector, info = Collector(2, autoreset_mode=SAME, info_fields=["cost"]), {"cost": [0, 2], "final_info": last}
    collector.reset([0, 10])
    collector.step([0, 0], [100, 11], [0.0, 0.0], [True, False], [False, False], info, final_obs=[1, 0])
    assert plain(collector.drain(packed=True)["cost"]) == [1, 2]


def test_a_list_of_infos_is_stored_as_given():
    collector, last = Collector(1, autoreset_mode=SAME), {0: 1, "_a": 3, "a": None}
    collector.reset([0])
    collector.step([0], [100], [0.0], [True], [False], [{"final_obs": 1, "final_info": last}])
    assert collector.drain()[0].get_infos(-1) == last


def test_it_owns_its_data():
    collector, info = Collector(1, autoreset_mode=NEXT), {"x": np.ones(1), "deep": {"y": np.ones((1, 2))}}
    values = [np.ones(1, int), np.ones((1, 2)), np.ones(1), np.zeros(1, bool), np.zeros(1, bool), info]
    collector.reset(np.zeros((1, 2)))
    collector.step(*values)
    packed = collector.drain(packed=True)
    scramble(values)
    for _ in range(200):
        collector.step([0], [[0.0, 0.0]], [0.0], [False], [False], {"x": np.zeros(1)})
        collector.drain()
    expected = {"obs": [[0, 0], [1, 1]], "action": [1], "reward": [1], "flags": (False, False)}
    assert steps_of(packed[0]) == expected | {"info": [{}, {"x": 1, "deep": {"y": [1, 1]}}]}


def running(mode=DISABLED, **settings):
    """Three envs, of which the last has just ended."""
    collector = Collector(3, spaces.Box(0, 9, (2,)), spaces.Discrete(3), autoreset_mode=mode, **settings)
    collector.reset(np.zeros((3, 2), np.float32))
    final_obs = {"final_obs": np.ones((3, 2), np.float32)} if mode is SAME else {}
    collector.step(**arguments(3, terminated=[False, False, True]), **final_obs)
    return collector


def arguments(rows, **changes):
    values = {"action": [1] * rows, "obs": np.ones((rows, 2), np.float32), "reward": [0.5] * rows}
    return values | {"terminated": [False] * rows, "truncated": [False] * rows, "v": [1.0] * rows} | changes


def timed(calls, values):
    return {name: np.array([value] * calls) for name, value in values.items()}


ONES = np.ones((3, 2), np.float32)
PARTLY_FINAL = {"final_obs": ONES * 2, "_final_obs": np.array([True, True, False])}
BAD_CALLS = [
    (DISABLED, "step", arguments(2, envs=[1, 1]), ValueError, "envs: expected distinct indices, found env 1"),
    (DISABLED, "step", arguments(1, envs=[3]), IndexError, "envs: expected indices from 0 to 2, found 3"),
    (DISABLED, "step", arguments(1, envs=[-1]), IndexError, "found -1"),
    (DISABLED, "step", arguments(1, envs=np.array([True, False, False])), TypeError, "envs: expected indices, found a"),
    (DISABLED, "step", arguments(3), EpisodeError, r"envs \[2\] have ended"),
    (DISABLED, "step", arguments(2, envs=[2, 0]), EpisodeError, r"envs \[2\] have ended"),
    (DISABLED, "step", arguments(3, envs=[0, 1]), ValueError, "actions: expected 2 rows, one per env, found 3"),
    (DISABLED, "reset", {"obs": np.ones((2, 3)), "envs": [0, 1]}, ValueError, r"expected .*shape"),
    (DISABLED, "reset", {"obs": np.ones((3, 2)), "envs": [0, 1]}, ValueError, "expected 2 rows"),
    (DISABLED, "reset", {"obs": np.ones((3, 2)), "info": 5}, TypeError, "info: expected a dict"),
    (NEXT, "step", arguments(3, obs=np.ones((3, 3))), ValueError, r"observations: expected .*shape"),
    (NEXT, "step", arguments(3, reward=1.0), (TypeError, ValueError), "rewards"),
    (NEXT, "step", arguments(3, terminated=False), ValueError, "terminated: expected 3 booleans"),
    (NEXT, "step", arguments(3, w=[1] * 3), EpisodeError, "'w' starts late"),
    (NEXT, "step", arguments(3, info=[{}]), TypeError, "a list of 3 dicts"),
    (NEXT, "step", arguments(3, final_obs=np.ones((3, 2))), ValueError, "final_obs: expected it only with"),
    (NEXT, "extend", arguments(3), ValueError, r"whose shape starts with \(3, 3\), for time and envs"),
    (NEXT, "extend", timed(2, arguments(3)) | {"v": np.ones((3, 3))}, ValueError, r"v: expected .* \(2, 3\)"),
    (SAME, "step", arguments(3, truncated=[True] * 3), ValueError, "expected 'final_obs' as an argument or in"),
    (SAME, "step", arguments(3, truncated=[True] * 3, final_obs=np.ones((2, 2))), ValueError, "final_obs: expected 3"),
    (SAME, "step", arguments(3, truncated=[True] * 3, final_obs=[None] * 3), ValueError, "found None"),
    (SAME, "step", arguments(3, truncated=[True] * 3, info=[{"final_obs": ONES[0]}, {}, {}]), ValueError, "in row 1"),
    (SAME, "step", arguments(3, truncated=[True] * 3, info=PARTLY_FINAL), ValueError, "in row 2, which has ended"),
    (SAME, "step", arguments(3, truncated=[True] * 3, final_obs=ONES, info={"final_info": 5}), TypeError, "3 dicts"),
    (NEXT, "step", arguments(2, info={"x": np.arange(3)}, envs=[2, 0]), ValueError, "expected 2 rows in 'x'"),
    (NEXT, "step", arguments(3, info={"a": {"x": [1], "_x": [True]}}), ValueError, "expected 3 rows in '_x'"),
    (
        SAME,
        "extend",
        timed(2, arguments(3, truncated=[True] * 3)),
        ValueError,
        "expected 'final_obs' as an argument when",
    ),
]


@pytest.mark.parametrize(("mode", "method", "values", "error", "message"), BAD_CALLS)
def test_bad_input_is_refused_and_changes_nothing(mode, method, values, error, message):
    collector, untouched = running(mode, lookback=1), running(mode, lookback=1)
    with pytest.raises(error, match=message):
        getattr(collector, method)(**values)
    for own in (collector, untouched):
        own.step(**arguments(2), envs=[0, 1])
    assert seen(collector, None) == seen(untouched, None)


def test_extend_without_autoreset_refuses_steps_after_an_end():
    collector = running()
    collector.reset(np.zeros((3, 2), np.float32))
    with pytest.raises(EpisodeError, match="env 1 ends its episode in step 0 of the 2"):
        collector.extend(**timed(2, arguments(3, terminated=[False, True, False])))
    assert plain(collector.t) == [0, 0, 0]


def test_what_the_replay_buffer_refuses_changes_nothing():
    replay = lookback.ReplayBuffer(9)
    collector = running(NEXT, into=replay)
    with pytest.raises(ValueError, match="reward: expected a value that float32 holds"):
        collector.step(**arguments(3, reward=[1e300] * 3))
    assert (len(replay), plain(collector.t)) == (3, [1, 1, 1])


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Collector(2), ValueError, "autoreset_mode: with num_envs, expected one of"),
        (lambda: Collector(0, autoreset_mode=NEXT), ValueError, "num_envs"),
        (lambda: Collector(10**12, autoreset_mode=NEXT), MemoryError, "num_envs"),
        (lambda: Collector(autoreset_mode=SAME), ValueError, "pass num_envs=1"),
        (lambda: Collector().reset(0, envs=[0]), ValueError, "without num_envs"),
        (lambda: Collector().step(0, 0, 0.0, False, False), EpisodeError, "expected a call to reset"),
        (lambda: running().window(2), ValueError, r"needs Collector\(..., lookback=1\)"),
    ],
)
def test_bad_settings_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_dataset_gets_each_episode_as_it_ends_and_the_others_at_the_close(tmp_path):
    dataset = lookback.Dataset(tmp_path / "data", "a")
    collector = running(NEXT, into=dataset)
    assert len(dataset) == 1
    collector.close()
    assert plain(dataset.table("episode")["length"]) == [1, 1, 1]


@pytest.mark.parametrize("envs", [None, [1, 0]], ids=["all", "some"])
def test_a_saved_recording_and_a_pickle_go_on_as_the_collector_does(tmp_path, envs):
    collector = running(NEXT, lookback=1)
    collector.step(**arguments(2 if envs else 3), info={"x": np.arange(2 if envs else 3)}, envs=envs)
    lookback.save(tmp_path / "run.npz", collector.get_recording())
    resumed = Collector(3, spaces.Box(0, 9, (2,)), spaces.Discrete(3), autoreset_mode=NEXT, lookback=1)
    resumed.set_recording(lookback.load(tmp_path / "run.npz"))
    buffers = []
    dumped = pickle.dumps(collector, 5, buffer_callback=buffers.append)
    all_three = [collector, resumed, pickle.loads(dumped, buffers=[bytes(buffer) for buffer in buffers])]
    for own in all_three:
        own.step(**arguments(1), envs=[2])
    first, second, third = (seen(own, None) for own in all_three)
    assert first == second == third


@pytest.mark.slow
@pytest.mark.parametrize("into", [False, True], ids=["drain", "into"])
@pytest.mark.parametrize(
    "call",
    [
        lambda own: own.step(**arguments(3, truncated=[True, False, False])),
        lambda own: own.step(**arguments(2, truncated=[True, False]), envs=[1, 2]),
        lambda own: own.extend(**timed(70, arguments(3))),
        lambda own: own.reset(np.zeros((2, 2), np.float32), envs=[1, 2]),
    ],
    ids=["step", "subset", "extend", "reset"],
)
def test_an_interrupted_call_is_whole_or_not_at_all(call, into):
    def make():
        replay = lookback.ReplayBuffer(9) if into else None
        return running(NEXT, lookback=1, into=replay), replay

    def view(pair):
        collector, replay = pair
        return seen(pickle.loads(pickle.dumps(collector)), replay)

    assert_all_or_nothing(make, lambda pair: call(pair[0]), view, lambda pair: pair[0].step(**arguments(3)))


@pytest.mark.parametrize("number", [-0.37, 0.5, np.nan, -1])
def test_a_reward_in_the_place_of_a_flag_is_refused(number):
    one, many = Collector(), Collector(1, autoreset_mode=NEXT)
    one.reset(10)
    many.reset([10])
    for _ in range(3):  # So the fast path is taken too.
        one.step(0, 11, 1.0, False, False)
        many.step(np.zeros(1, int), np.ones(1, int), np.ones(1), np.zeros(1, bool), np.zeros(1, bool))
    message = "terminated: expected booleans, or 0 and 1, found"
    with pytest.raises(ValueError, match=message):
        one.step(0, 11, 0.0, number, False)
    with pytest.raises(ValueError, match=message):
        many.step(np.zeros(1, int), np.ones(1, int), np.ones(1), np.array([number]), np.zeros(1, bool))
    with pytest.raises(ValueError, match=message):
        many.extend([[0]], [[1]], [[0.0]], [[number]], [[False]])
    assert (one.t, many.t.tolist()) == (3, [3])


def test_a_mask_of_envs_is_refused_with_the_way_out():
    with pytest.raises(TypeError, match="flatnonzero"):
        Collector(2, autoreset_mode=NEXT).reset([0, 0], envs=np.array([True, False]))
