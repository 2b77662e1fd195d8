"""A recorder writes to its dataset as it goes, and no way of ending loses a step or stores one twice."""

import copy
import gc
import os
import shutil
import tracemalloc
import warnings

import gymnasium
import gymnasium as gym
import pytest

import lookback
from lookback import Dataset, Episodes
from lookback.errors import EpisodeError
from lookback.recording import delivery
from tests.files.dataset.cameras import Camera
from tests.files.dataset.writers import files_in, finished, start
from tests.plain import plain
from tests.recording.test_interrupts import KINDS, Adding, Run


@pytest.fixture
def each_step(monkeypatch):
    """Every step is stored at once, as if it took seconds."""
    monkeypatch.setattr(delivery, "_SECONDS", 0)


def recorder(folder, length=5, **settings):
    env = lookback.record(Adding(length), into=Dataset(folder, "a"), **settings)
    env.reset(seed=0)
    return env


def play(env, *actions):
    for action in actions:
        env.step(action)
    return env


def rewards_in(episodes):
    return [plain(episode.get_rewards()) for episode in episodes]


def described(episodes):
    fields = ("observations", "actions", "rewards", "infos")
    return sorted(
        repr([e.agent_id, e.t_started, e._status(), e.custom_data, *(plain(list(getattr(e, name))) for name in fields)])
        for e in episodes
    )


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_it_stores_what_a_drain_gives_however_small_its_pieces(tmp_path, kind, each_step):
    into, drained = Run(kind, Dataset(tmp_path, "a"), 0), Run(kind, False, 0)
    ended = Episodes()
    for step in range(25):
        for run in (into, drained):
            run.env.reset() if step == 11 else run.step()
            if step % 7 == 1:
                run.env.label(step=step, **({} if isinstance(kind, str) else {"ended": False}))
        ended += drained.env.drain(running=False)
        assert described(Dataset(tmp_path)) == described(ended)
    into.env.close()
    lookback.verify(tmp_path)
    assert described(Dataset(tmp_path)) == described(ended + drained.env.drain())


@pytest.mark.parametrize("way", ["recorder first", "dataset first", "dropped", "dropped in a cycle"])
@pytest.mark.parametrize("seconds", [0, 2])
def test_closing_in_any_way_loses_nothing(tmp_path, way, seconds, monkeypatch):
    monkeypatch.setattr(delivery, "_SECONDS", seconds)
    dataset = Dataset(tmp_path, "a")
    env = lookback.record(Adding(9), into=dataset)
    env.reset()
    play(env, *range(7)).label(task="pick")
    assert len(Dataset(tmp_path)) == 0
    if way.startswith("dropped"):
        env.itself = env if "cycle" in way else None
        del env
        gc.collect()
    else:
        for closable in (env, dataset) if way == "recorder first" else (dataset, env):
            closable.close()
    assert (rewards_in(Dataset(tmp_path)), plain(Dataset(tmp_path).labels["task"])) == ([list(range(7))], ["pick"])
    assert not [name for name in os.listdir(tmp_path) if name.startswith(".")]


def test_a_recorder_that_is_collected_within_a_write_is_closed_after_it(tmp_path, monkeypatch):
    envs = [play(recorder(tmp_path), 1, 2)]
    monkeypatch.setattr(os, "fsync", lambda descriptor: envs.clear())
    play(recorder(tmp_path, 1), 3)
    for thread in delivery.threading.enumerate():
        thread.join(10) if "_close_unasked" in thread.name else None
    assert rewards_in(Dataset(tmp_path)) == [[3], [1, 2]]


@pytest.mark.parametrize("call", ["run()", "multiprocessing.get_context('fork').Process(target=run).start()"])
def test_a_normal_exit_loses_nothing(tmp_path, call):
    code = """
import gymnasium, multiprocessing
def run():
    global env
    env = lookback.record(gymnasium.make_vec("Pendulum-v1", 4), into=lookback.Dataset(sys.argv[1], "a"))
    env.reset(seed=0)
    for _ in range(399):
        env.step(np.zeros((4, 1)))
"""
    finished(start(code + call, tmp_path))
    assert Dataset(tmp_path).num_steps == 1592


def test_the_take_of_a_dead_recorder_shows_though_its_child_lives_and_the_child_stores_nothing(tmp_path):
    code = """
from tests.recording.test_streaming import *
env = play(recorder(sys.argv[1]), 1, 2)
env.get_recording()
play(env, 3)
if not os.fork():
    print("forked", flush=True)
    sys.stdin.read()
    sys.exit()
time.sleep(99)
"""
    process = start(code, tmp_path)
    process.stdout.readline()
    reader = Dataset(tmp_path)
    assert len(reader) == 0
    process.kill(), process.wait()
    reader.refresh()
    assert rewards_in(reader) == rewards_in(copy.deepcopy(reader)) == [[1, 2]]
    process.stdin.close(), process.stdout.read(), process.stdout.close()
    curator = Dataset(tmp_path, "a")
    play(recorder(tmp_path, 1), 7)
    curator.remove(0)
    assert (rewards_in(curator), rewards_in(curator.removed), rewards_in(reader)) == ([[7]], [[1, 2]], [[1, 2]])


def test_a_closed_recorder_that_goes_on_continues_its_episode(tmp_path, each_step):
    env = play(recorder(tmp_path), 1, 2)
    env.close()
    play(env, 3)
    assert len(Dataset(tmp_path)) == 0
    play(env, 4, 5)
    assert rewards_in(Dataset(tmp_path)) == [[1, 2, 3, 4, 5]]


def test_memory_is_flat_however_long_the_episode(tmp_path):
    env = lookback.record(Camera(1000, shape=(256, 256)), into=Dataset(tmp_path, "a"))
    env.reset()
    tracemalloc.start()
    play(env, *[0] * 1000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6 and plain(Dataset(tmp_path).lengths) == [1000]  # Of 197 MB.


@pytest.mark.parametrize("kind", ["single", "parallel", "turns"])
@pytest.mark.parametrize("seconds", [0, 2])
def test_label_and_discard_reach_what_is_in_the_dataset(tmp_path, kind, seconds, monkeypatch):
    def until_ended():
        count = len(dataset) + len(dataset.removed)
        with monkeypatch.context() as patch:
            patch.setattr(type(run.env), "reset", lambda env: None)
            while len(dataset) + len(dataset.removed) == count:
                run.step()
        return len(dataset)

    monkeypatch.setattr(delivery, "_SECONDS", seconds)
    run = Run(kind, dataset := Dataset(tmp_path, "a"), 0)
    agents = until_ended()
    run.env.label(success=True)
    run.env.reset()
    until_ended()
    run.env.discard(), run.env.discard(), run.env.label(success=False)
    run.env.reset(), run.step(), run.step(), run.env.discard(), run.step(), run.env.reset(), run.env.close()
    assert (plain(dataset.labels["success"]), len(dataset.removed)) == ([True] * agents, agents)
    assert len(run.env.stats()["length"]) == 1


def test_a_label_of_a_discarded_episode_does_not_land_on_the_one_before(tmp_path):
    env = play(recorder(tmp_path, 1), 1)
    env.reset(), env.discard(), env.step(2), env.label(success=True), env.discard()
    assert [episode.custom_data for episode in Dataset(tmp_path)] == [{"env_index": 0}]


def test_a_vector_recorder_names_ended_episodes_by_env(tmp_path, each_step):
    run = Run(gymnasium.vector.AutoresetMode.SAME_STEP, dataset := Dataset(tmp_path, "a"), 3)
    with pytest.raises(EpisodeError, match="last ended episode of env 1, if there is one"):
        run.env.label(ended=True, good=True)
    run.play(3)
    run.env.label(ended=True, good=[True, False])
    run.env.discard(envs=[1], ended=True)
    assert (plain(dataset.labels["good"]), plain(dataset.removed.labels["good"])) == ([None, True], [False])


class Costly(Adding):
    def step(self, action):
        return *super().step(action)[:4], {"cost": 0.5 if action else 0, "simulator": self}


def test_a_cost_widens_and_an_object_in_an_info_is_one_warning(tmp_path):
    env = lookback.record(Costly(1), into=Dataset(tmp_path, "a"), info_fields=["cost"])
    with pytest.warns(UserWarning, match="simulator") as caught:
        for action in (0, 1, 0):
            env.reset(), env.step(action)
    assert (len(caught), plain(Dataset(tmp_path)["cost"])) == (1, [0, 0.5, 0])


def test_a_reward_for_an_agent_whose_steps_are_stored_already(tmp_path, each_step):
    pettingzoo = pytest.importorskip("pettingzoo")

    class PaysTheFallen(pettingzoo.ParallelEnv):
        possible_agents, metadata = ("a", "b"), {}
        observation_space = action_space = lambda self, agent: gymnasium.spaces.Discrete(9)

        def reset(self, seed=None, options=None):
            self.agents, self.t = ["a", "b"], 0
            return {"a": 0, "b": 0}, {"a": {}, "b": {}}

        def step(self, actions):
            self.t += 1
            ended = {agent: self.t == {"a": 2, "b": 6}[agent] for agent in self.agents}
            self.agents = [agent for agent in self.agents if not ended[agent]]
            return dict.fromkeys(ended, self.t), {"a": 1, "b": 1}, ended, dict.fromkeys(ended, False), {}

    env = lookback.record(PaysTheFallen(), into=(dataset := Dataset(tmp_path, "a")))
    env.reset()
    while env.agents:
        env.step(dict.fromkeys(env.agents, 0))
        if env.unwrapped.t == 4:
            env.close()
            assert sorted(rewards_in(dataset)) == [[1, 1, 1, 1], [1, 3]]
    assert sorted(rewards_in(dataset)) == [[1] * 6, [1, 5]] and not len(dataset.removed)


# Resuming.


def resumed(folder, state, rollback=None, **settings):
    env = lookback.record(Adding(5), into=Dataset(folder, "a"), **settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        env.set_recording(state, rollback=rollback)
    return env, [str(warning.message).partition(" out of")[0] for warning in caught]


@pytest.mark.parametrize("later", [[], [4], [4, 5]], ids=["closed", "ran on", "ended"])
def test_a_resumed_run_stores_each_step_once(tmp_path, later):
    old = play(recorder(tmp_path / "data", keep_history=True), 1, 2, 3)
    lookback.save(tmp_path / "run", old.get_recording())
    play(old, *later).close()
    for times in (1, 2):
        env, told = resumed(tmp_path / "data", lookback.load(tmp_path / "run"), keep_history=True)
        assert len(Dataset(tmp_path / "data")) == 0
        play(env, 4, 5).close()
        assert rewards_in(Dataset(tmp_path / "data")) == [[1, 2, 3, 4, 5]]
        assert len(told) == (times == 2 or bool(later))
    assert told == ["resuming took 2 steps of 1 episode"]
    assert rewards_in(Dataset(tmp_path / "data").removed) == [later] * bool(later) + [[4, 5]]
    lookback.verify(tmp_path / "data")


def test_it_undoes_its_own_labels_and_discards_and_leaves_other_writers_and_curators(tmp_path):
    old = play(recorder(tmp_path, keep_history=True), 1, 1, 1, 1, 1)
    old.reset(), play(old, 2, 2, 2, 2, 2)
    state = old.get_recording()
    old.label(late=True), old.discard(), old.reset(), play(old, 3, 3, 3, 3, 3).close()
    play(recorder(tmp_path, 1), 8)
    Dataset(tmp_path, "a").remove(0)
    env, told = resumed(tmp_path, state, keep_history=True)
    env.label(again=True)
    dataset = Dataset(tmp_path)
    assert (plain(dataset.returns), plain(dataset.removed.returns)) == ([10, 8], [5, 15])
    assert (list(dataset.labels), told) == (["env_index", "again"], ["resuming took 5 steps of 1 episode"])


@pytest.mark.parametrize(
    ("history", "rollback", "expected"),
    [(False, None, [[1, 2, 3]]), (False, True, [[1, 2]]), (True, False, [[1, 2, 3]]), (True, None, [[1, 2]])],
)
def test_nothing_goes_unless_the_env_is_restored_or_it_is_asked_for(tmp_path, history, rollback, expected):
    old = play(recorder(tmp_path, keep_history=history), 1, 2)
    state = old.get_recording()
    play(old, 3).close()
    resumed(tmp_path, state, rollback, keep_history=history)[0].reset()
    assert rewards_in(Dataset(tmp_path)) == expected


def test_a_collector_rolls_back_when_it_is_asked_to(tmp_path):
    collector = lookback.Collector(into=Dataset(tmp_path, "a"))
    collector.reset(0), collector.step(0, 1, 1, False, False)
    state = collector.get_recording()
    collector.step(0, 2, 2, True, False)
    with pytest.warns(UserWarning, match="took 1 step"):
        collector.set_recording(state, rollback=True)
    collector.step(0, 2, 3, True, False)
    assert rewards_in(Dataset(tmp_path)) == [[1, 3]]


def test_a_resume_that_is_refused_changes_nothing(tmp_path):
    old = play(recorder(tmp_path / "data", keep_history=True), 1)
    shutil.copytree(tmp_path / "data", tmp_path / "older")
    state = old.get_recording()
    for folder, rollback, message in [
        ("data", None, "a recorder that is still writing"),
        ("older", None, "found an older copy"),
        ("other", True, "made with another dataset"),
    ]:
        env = lookback.record(Adding(5), into=Dataset(tmp_path / folder, "a"), keep_history=True)
        before = files_in(tmp_path / folder)
        with pytest.raises(ValueError, match=message):
            env.set_recording(state, rollback=rollback)
        assert files_in(tmp_path / folder) == before and env.unwrapped.total == 0
    with pytest.raises(ValueError, match="is of release 0"):
        env.set_recording(state | {"dataset": None}, rollback=True)
    play(old, 2, 3, 4, 5)
    assert rewards_in(Dataset(tmp_path / "data")) == [[1, 2, 3, 4, 5]]


def test_a_compact_copy_is_another_dataset_and_so_is_not_resumed_into_unasked(tmp_path):
    old = play(recorder(tmp_path / "data", keep_history=True), 1, 2, 3)
    state = old.get_recording()
    play(old, 4, 5).close()
    lookback.convert(tmp_path / "data", tmp_path / "copy")
    with pytest.raises(ValueError, match=r"another dataset.*rollback=False"):
        resumed(tmp_path / "copy", state, keep_history=True)


@pytest.mark.parametrize("is_saved_after_closing", [False, True])
def test_a_running_episode_that_was_removed_runs_on_whole(tmp_path, is_saved_after_closing):
    old = play(recorder(tmp_path, keep_history=True), 1, 2, 3)
    states = old.get_recording(), old.close(), old.get_recording()
    Dataset(tmp_path, "a").remove(0)
    play(resumed(tmp_path, states[2 * is_saved_after_closing], keep_history=True)[0], 4, 5)
    assert rewards_in(Dataset(tmp_path)) == [[1, 2, 3, 4, 5]]


def test_what_a_rollback_removed_joins_its_episode_again(tmp_path):
    old = play(recorder(tmp_path, keep_history=True), 1, 2, 3)
    state = old.get_recording()
    play(old, 4, 5).close()
    resumed(tmp_path, state, keep_history=True)[0].close()
    (dataset := Dataset(tmp_path, "a")).add(dataset.removed)
    assert (rewards_in(dataset), len(dataset.removed), plain(dataset.terminated)) == ([[1, 2, 3, 4, 5]], 0, [True])


def test_a_discarded_episode_can_be_told_why(tmp_path):
    env = play(recorder(tmp_path, 1), 1)
    env.discard(), env.label(why="dropped it")
    assert plain(Dataset(tmp_path).removed.labels["why"]) == ["dropped it"]


def test_an_edit_is_refused_if_a_recorder_has_brought_another_handles_removal_into_view(tmp_path):
    env = lookback.record(Adding(1), into=(dataset := Dataset(tmp_path, "a")))
    for action in (1, 2, 3):
        env.reset(), env.step(action)
    is_bad = dataset.returns == 2
    Dataset(tmp_path, "a").remove(0)
    env.reset(), env.step(4)
    with pytest.raises(ValueError, match="call refresh"):
        dataset.remove(is_bad)
    dataset.refresh()
    dataset.remove(dataset.returns == 2)
    assert plain(dataset.returns) == [3, 4]


def test_steps_that_lack_an_extra_are_refused_at_once_and_the_error_shows_the_way_out(tmp_path):
    play(recorder(tmp_path, 1), 1).close()
    lookback.add_advantages(dataset := Dataset(tmp_path, "a"), None)
    env = recorder(tmp_path, 99)
    with pytest.raises(ValueError, match=r"del dataset\['advantage'\].*until drain\(\) takes them"):
        env.step(1)
    assert rewards_in(env.drain()) == [[1]]
    env.close()
    del dataset["advantage"]


def test_a_run_is_not_resumed_into_a_new_folder_that_lacks_its_steps(tmp_path):
    def recorder(name):
        return lookback.record(gym.make("CartPole-v1"), into=lookback.Dataset(tmp_path / name, "a"), keep_history=True)

    with recorder("demos") as env:
        env.reset(seed=0)
        env.step(0)
        recording = env.get_recording()
    with recorder("typo") as env, pytest.raises(ValueError, match="was made with another dataset"):
        env.set_recording(recording)
