"""`label` and `discard`, on every recorder and on a collector."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lookback
from lookback import Collector
from lookback.errors import EpisodeError
from tests.envs import Counting
from tests.interrupts import assert_all_or_nothing
from tests.plain import joined, plain


class Take:
    """An episode in the model. Its steps are numbered through the whole run."""

    def __init__(self, env):
        self.env, self.steps, self.labels = env, [], {}
        self.is_discarded = self.is_gone = self.is_counted = False
        self.drained = 0


class Model:
    """What a collector of some envs should hand out."""

    def __init__(self, envs, mode):
        self.mode, self.takes, self.count = mode, [], 0
        self.current, self.ended = [Take(env) for env in range(envs)], [None] * envs
        self.is_waiting, self.just_ended = [False] * envs, [False] * envs

    def step(self, env, ends):
        self.count += 1
        self.just_ended[env] = ends and not self.is_waiting[env]
        if self.is_waiting[env]:
            self.is_waiting[env] = False
            return 0
        self.current[env].steps.append(self.count)
        if ends:
            self.end(env)
            self.is_waiting[env] = self.mode != "SameStep"
        return self.count

    def end(self, env):
        self.takes.append(self.current[env])
        self.ended[env], self.current[env] = self.current[env], Take(env)

    def reset(self, env):
        if self.current[env].steps:
            self.end(env)
        elif not self.is_waiting[env]:
            self.current[env] = Take(env)
        self.is_waiting[env] = self.just_ended[env] = False

    def drain(self, running):
        for take in [*self.takes, *(self.current if running else ())]:
            take.drained, take.is_gone = len(take.steps), take in self.takes

    def stats(self):
        found = sorted(
            (take.env, len(take.steps)) for take in self.takes if not take.is_counted and not take.is_discarded
        )
        for take in self.takes:
            take.is_counted = True
        return found


CALLS = ["step"] * 6 + ["reset", "label", "label", "discard", "drain", "stats", "resume"]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@given(seed=st.integers(0, 9999), envs=st.integers(1, 3))
def test_they_equal_a_plain_model(mode, seed, envs):
    rng, model, chunks = np.random.default_rng(seed), Model(envs, mode), []
    collector = Collector(envs, autoreset_mode=mode)
    collector.reset(np.zeros(envs))
    for number, call in enumerate(rng.choice(CALLS, 60)):
        env, ended = int(rng.integers(envs)), [None, True, False][rng.integers(3)]
        take = model.ended[env] if ended else model.current[env]
        if call == "step":
            moved = [env] if seed % 2 else list(range(envs))
            for waiting in [own for own in moved if model.is_waiting[own] and mode == "Disabled"]:
                collector.reset([0.0], envs=[waiting]), model.reset(waiting)
            ends, zeros = rng.random(len(moved)) < 0.3, np.zeros(len(moved))
            actions = list(map(model.step, moved, ends))
            collector.step(
                actions, zeros, zeros, ends, zeros, final_obs=zeros if mode == "SameStep" else None, envs=moved
            )
        elif call == "reset":
            collector.reset([0.0], envs=[env]), model.reset(env)
        elif call == "drain":
            chunks += collector.drain(running=bool(ended), packed=number % 2 == 0)
            model.drain(bool(ended))
        elif call == "stats":
            stats = collector.stats()
            assert sorted(zip(stats["env_index"], stats["length"], strict=True)) == model.stats()
        elif call == "resume":
            state, collector = collector.get_recording(), Collector(envs, autoreset_mode=mode)
            collector.set_recording(state)
        else:
            labels = {f"k{number % 2}": number} if call == "label" else {}
            is_late = take is None or take.is_gone or (not labels and take.drained and not take.is_discarded)
            error = ValueError if ended is None and model.just_ended[env] else EpisodeError if is_late else None
            if error:
                with pytest.raises(error, match="pass ended=True" if error is ValueError else "has been drained"):
                    getattr(collector, call)(envs=[env], ended=ended, **labels)
                continue
            getattr(collector, call)(envs=[env], ended=ended, **labels)
            take.labels |= labels
            take.is_discarded |= not labels
    for env in range(envs):
        collector.reset([0.0], envs=[env]), model.reset(env)
    found = {tuple(own.get_actions()): own.custom_data for own in joined([*chunks, *collector.drain()])}
    assert found == {
        tuple(take.steps): {"env_index": take.env, **take.labels} for take in model.takes if not take.is_discarded
    }


def single(**settings):
    env = lookback.record(Counting([2]), **settings)
    return env, lambda: env.step(0)


def agents(kind, **settings):
    env = lookback.record(pytest.importorskip("tests.zoo_envs").adding(kind), **settings)
    if kind == "parallel":
        return env, lambda: env.step(dict.fromkeys(env.agents, 1))
    return env, lambda: env.step(None if any(env.last(observe=False)[2:4]) else 1)


MAKERS = {
    "single": single,
    "parallel": lambda **settings: agents("parallel", **settings),
    "turns": lambda **settings: agents("turns", **settings),
    "joint": lambda **settings: agents("parallel", joint=True, **settings),
}


def play_out(env, step):
    while env.agents if hasattr(env, "agents") else env.t < 2:
        step()


@pytest.mark.parametrize("kind", MAKERS)
def test_with_one_env_they_act_on_the_running_episode_or_the_one_that_has_just_ended(kind):
    env, step = MAKERS[kind](lookback=1)
    with pytest.raises(EpisodeError, match="expected a call to reset"):
        env.label(take=0)
    for take in range(4):
        env.reset()
        step()
        env.label(take=take)
        if take == 1:
            env.discard()
            assert env.drain(running=False)[0].custom_data == {"env_index": 0, "take": 0, "success": True}
            assert not env.drain()
        play_out(env, step)
        env.window(2)
        env.label(success=np.bool_(take != 3))
        if take == 2:
            env.discard(), env.discard()
    assert len(env.stats()["length"]) == 2
    labels = env.fork().drain(packed=True).labels
    assert (set(labels["take"]), set(labels["success"])) == ({3}, {False})
    env.drain()
    for call in (env.discard, lambda: env.label(take=9)):
        with pytest.raises(EpisodeError, match="has been drained"):
            call()
    with pytest.raises(ValueError, match="only with several envs"):
        env.discard(ended=True)


@pytest.mark.parametrize("kind", MAKERS)
def test_an_episode_that_was_drained_in_part_takes_labels_but_stays(kind):
    env, step = MAKERS[kind]()
    env.reset()
    step()
    chunks = env.drain()
    with pytest.raises(EpisodeError, match="discard: some of"):
        env.discard()
    env.label(task="pick")
    play_out(env, step)
    assert set(lookback.Episodes(chunks + env.drain()).labels["task"]) == {"pick"}


@pytest.mark.parametrize("kind", MAKERS)
def test_a_dataset_gets_the_labels_and_no_discarded_take(kind, tmp_path):
    env, step = MAKERS[kind](into=lookback.Dataset(tmp_path, "a"))
    for take in range(3):
        env.reset()
        step()
        env.label(take=take)
        if take:
            env.discard()
        with pytest.raises(TypeError, match="labels"):
            env.label(handle=object())
        if take < 2:
            play_out(env, step)
    env.close()
    assert set(lookback.Dataset(tmp_path).labels["take"]) == {0}


@pytest.mark.parametrize("kind", MAKERS)
def test_replay_refuses_both(kind):
    env, _ = MAKERS[kind](into=lookback.ReplayBuffer(9))
    env.reset()
    for call in (env.discard, lambda: env.label(task="pick")):
        with pytest.raises(ValueError, match="keeps no labels and forgets no steps"):
            call()


def three_envs():
    collector = Collector(3, autoreset_mode="NextStep")
    collector.label(envs=[1], early=True)  # Before the first reset, it is for the first episode.
    collector.reset(np.zeros(3))
    collector.step(np.zeros(3), np.zeros(3), np.zeros(3), [True, False, False], [False] * 3)
    return collector


def test_values_have_a_row_for_each_named_env():
    collector = three_envs()
    collector.label(envs=[2, 1], task="pick", group=np.array([7, 8]), goal=[[1, 2], [3, 4]])
    assert plain([episode.custom_data for episode in collector.drain()]) == [
        {"env_index": 0},
        {"env_index": 1, "early": True, "task": "pick", "group": 8, "goal": [3, 4]},
        {"env_index": 2, "task": "pick", "group": 7, "goal": [1, 2]},
    ]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: c.discard(), ValueError, r"ended the episodes of envs \[0\]; pass ended=True for those episodes"),
        (lambda c: c.discard(envs=[0, 1], ended=True), EpisodeError, "of env 1, if there is one, has been drained"),
        (lambda c: c.label(envs=[1, 2], a=1, b=[1]), ValueError, "b: expected 2 rows, one for each env, found 1"),
        (lambda c: c.label(envs=[1], a={"x": 1}), TypeError, "a: expected a number, a string or a row for each env"),
        (lambda c: c.label(envs=[3], a=1), IndexError, "envs: expected indices from 0 to 2"),
        (lambda c: c.label(envs=[1], env_index=5), ValueError, "cannot be named 'env_index'"),
    ],
)
def test_bad_input_changes_nothing(call, error, message):
    collector = three_envs()
    with pytest.raises(error, match=message):
        call(collector)
    assert view(collector) == view(three_envs())


def view(collector):
    copy = Collector(3, autoreset_mode="NextStep")
    copy.set_recording(collector.get_recording())
    return [episode.custom_data for episode in copy.drain()], plain(copy.stats())


@pytest.mark.parametrize("call", [lambda c: c.label(envs=[1, 2], a=1), lambda c: c.discard(envs=[0], ended=True)])
def test_an_interrupted_call_is_whole_or_not_at_all(call):
    assert_all_or_nothing(three_envs, call, view)
