"""A signal handler may read and save in the middle of any write. It gets the state before that write, or after it."""

import pickle
import signal
from functools import partial
from itertools import count

import numpy as np
import pytest

import lookback
from tests.envs import MODES, vector
from tests.interrupts import moments, traced
from tests.plain import joined, plain
from tests.recording.test_interrupts import KINDS, STEPS_BEFORE_AN_END, Adding, Run, rows_of


def with_handler(make, call, handle):
    """For the lines that `call` runs: a new subject, and what `handle` gave when it ran just before that line."""
    call(make())  # Fills the caches, so that every run takes the same lines.
    for moment in moments(partial(call, make())):
        subject, turns, found = make(), count(), []

        def before_line(frame, subject=subject, turns=turns, found=found, moment=moment):
            if next(turns) == moment:
                found.append(handle(subject))

        traced(partial(call, subject), before_line)
        yield subject, found[0]


def contents(replay):
    return len(replay), plain(replay.get(replay.ids(), n_step=2))


def filled():
    replay = lookback.ReplayBuffer(6, alpha=1, seed=0)
    for t in range(5):
        replay.add_step(t, 0, 1.0, t + 1, t == 2, False, v=0.0)
    return replay


def episode():
    values = {"observations": [7, 8, 9], "actions": [1, 1], "rewards": [1.0, 1.0], "extra_model_outputs": {"v": [1, 2]}}
    return lookback.SingleAgentEpisode("a", **values, len_lookback_buffer=0)


WRITES = {
    "add_step": lambda replay: replay.add_step(5, 0, 1.0, 6, False, False, v=0.0),
    "add": lambda replay: replay.add(episode()),
    "update": lambda replay: replay.update([0, 4], v=[1.0, 2.0]),
    "update_priorities": lambda replay: replay.update_priorities([0, 4], [5.0, 0.5]),
    "add_field": lambda replay: replay.add_field("w"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITES)
def test_a_saved_replay_buffer_is_that_before_the_write_or_after_it(name, tmp_path):
    def view(replay):
        return contents(replay), plain(replay.sample(5))

    def handle(replay):
        if name != "add_step":  # A file for each line of every write would take a minute.
            return contents(replay), pickle.loads(pickle.dumps(replay))
        lookback.save(tmp_path / "replay.npz", replay)
        return contents(replay), lookback.load(tmp_path / "replay.npz")

    after = filled()
    WRITES[name](after)
    allowed, found = [view(filled()), view(after)], set()
    for replay, (read, saved) in with_handler(filled, WRITES[name], handle):
        assert read == contents(saved)
        found.add(allowed.index(view(saved)))
        assert view(replay) == allowed[1]
    assert found == ({0} if name == "add_field" else {0, 1})  # The last line of `add_field` is its whole write.


class KeptRun(Run):
    """A run whose recorder keeps the history, so that it resumes exactly."""

    def __init__(self, kind, into, steps):
        super().__init__(kind, into, steps, keep_history=True)

    def saved(self):
        return pickle.dumps((self.env.get_recording(), self.replay))

    def resumed(self, saved):
        recording, replay = pickle.loads(saved)
        other = KeptRun(self.kind, False if replay is None else replay, None)
        other.env.set_recording(recording)
        return other

    def outcome(self):
        """Its transitions after some more steps."""
        self.calls = 0
        self.play(2)
        return rows_of(self.transitions(), self.kind == "turns"), plain(self.env.stats())


def one_step(run):
    """A step with no reset after it."""
    env = run.env
    if run.kind == "parallel":
        env.step(dict.fromkeys(env.agents, 7), v=dict.fromkeys(env.agents, 7))
    else:
        action = 7 if run.kind in ("single", "turns") else [7, 7]
        env.step(action, v=action)


@pytest.mark.slow
@pytest.mark.parametrize("into", [False, True], ids=["drain", "into"])
@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("call", [one_step, lambda run: run.env.reset()], ids=["step", "reset"])
def test_a_saved_recording_resumes_from_before_the_call_or_after_it(call, kind, into):
    make = partial(KeptRun, kind, into, STEPS_BEFORE_AN_END.get(kind, 2))
    before, after = make(), make()
    call(after)
    allowed = [before.outcome(), after.outcome()]
    assert allowed[0] != allowed[1]
    # A handler that changes nothing can run before every line of one call.
    run, saves = make(), []
    traced(partial(call, run), lambda frame: saves.append(run.saved()))
    assert run.outcome() == allowed[1]
    assert {allowed.index(run.resumed(saved).outcome()) for saved in dict.fromkeys(saves)} == {0, 1}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["single", MODES[0], "parallel"], ids=str)
def test_a_recording_that_is_saved_within_a_drain_has_all_of_its_steps_or_none(kind):
    run, saves = KeptRun(kind, False, 7), []
    expected = plain(KeptRun(kind, False, 7).transitions())
    traced(lambda: saves.append(run.env.drain()), lambda frame: saves.append(run.saved()))
    assert plain(lookback.transitions(joined(saves.pop()))) == expected
    for saved in dict.fromkeys(saves):
        left = run.resumed(saved).env.drain()
        assert not left or plain(lookback.transitions(joined(left))) == expected


@pytest.mark.parametrize("kind", ["single", MODES[1], "parallel"], ids=str)
def test_a_handler_that_writes_within_a_write_is_refused(kind):
    run, refusals = Run(kind, True, 1), []
    collector, replay = run.env._collector, run.replay

    def write(frame):
        for guard, call in ((collector._guard, run.env.reset), (replay._guard, partial(replay.add_field, "w"))):
            if guard.is_in_use():
                with pytest.raises(RuntimeError, match="cannot be changed in the middle of another call") as refusal:
                    call()
                refusals.append(str(refusal.value).split(" cannot")[0])

    traced(partial(one_step, run), write)
    untouched = Run(kind, True, 1)
    one_step(untouched)
    assert set(refusals) == {"a recorder", "a replay buffer"}
    assert plain(replay[:]) == plain(untouched.replay[:])


def test_a_handler_may_close_a_recorder_that_has_no_dataset():
    run, closed = Run("single", True, 1), []
    run.env.unwrapped.close = lambda: closed.append(True)
    traced(partial(one_step, run), lambda frame: run.env.close())
    assert closed
    assert len(run.replay) == 2


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
def test_real_signals():
    run, saves, rng = Run(MODES[0], lookback.ReplayBuffer(50), 1), [], np.random.default_rng(0)

    def handle(number, frame):
        saves.append(pickle.dumps((run.env.get_recording(), run.replay, len(run.replay))))

    previous = signal.signal(signal.SIGALRM, handle)
    try:
        for wanted in range(1, 41):
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 1e-3))
            while len(saves) < wanted:
                run.step()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    rows_of(run.replay[:])
    for recording, replay, length in map(pickle.loads, saves):
        assert len(rows_of(replay[:])) <= len(replay) == length
        env = lookback.record(vector([partial(Adding, 3), partial(Adding, 5)]), into=replay, lookback=1)
        env.set_recording(recording)
