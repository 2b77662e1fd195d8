"""What a signal handler raises during a load or a save comes out as itself."""

import signal
import sys
from itertools import count, cycle, product

import numpy as np
import pytest

import lookback
from lookback.errors import CorruptFileError
from tests.files import release_0_2_values as release
from tests.interrupts import moments, traced
from tests.profile import IS_DEEP


class Preempted(Exception):
    pass


def signalled_at_each_line(call, *kinds):
    """What reaches the caller when a real handler raises, at each line of the call in turn.

    The kinds of error take turns. The deep profile raises each at each line.
    """
    raised = []

    def handler(*_):
        raised.append(kind("from the handler"))
        raise raised[-1]

    call()
    previous = signal.signal(signal.SIGTERM, handler)
    try:
        chosen = moments(call)
        for moment, kind in product(chosen, kinds) if IS_DEEP else zip(chosen, cycle(kinds)):
            turns = count()
            with pytest.raises(kind) as caught:
                traced(call, lambda frame: next(turns) == moment and signal.raise_signal(signal.SIGTERM))  # noqa: B023
            yield caught.value, raised[-1]
    finally:
        signal.signal(signal.SIGTERM, previous)


@pytest.mark.slow
@pytest.mark.parametrize("call", [lookback.load, lookback.verify])
def test_an_interrupt_of_a_load_is_not_taken_for_damage(tmp_path, call):
    lookback.save(tmp_path / "good", [release.filmed(0, 2), np.ones(3)])
    outcomes = signalled_at_each_line(lambda: call(tmp_path / "good"), TimeoutError, Preempted, ValueError)
    assert all(found is raised for found, raised in outcomes)


@pytest.mark.parametrize("kind", [RuntimeError, ValueError, Preempted])
@pytest.mark.parametrize("call", [lookback.load, lookback.verify])
def test_an_interrupt_while_zipfile_decodes_a_name_comes_out_as_itself(tmp_path, call, kind):
    lookback.save(tmp_path / "good", np.ones(3))
    mine = kind("from the handler")

    def handler(*_):
        raise mine

    def signal_in_codec(frame, event, _):
        if frame.f_code.co_name == "decode" and frame.f_globals["__name__"] == "encodings.cp437":
            signal.raise_signal(signal.SIGTERM)

    previous, tracer = signal.signal(signal.SIGTERM, handler), sys.gettrace()
    sys.settrace(signal_in_codec)
    try:
        with pytest.raises(kind) as caught:
            call(tmp_path / "good")
    finally:
        sys.settrace(tracer)
        signal.signal(signal.SIGTERM, previous)
    assert caught.value is mine


@pytest.mark.parametrize("name, turn", [("seek", 0), ("seek", 1), ("seek", 2), ("stat", 0), ("stat", 1)])
def test_a_timeout_during_a_system_call_comes_out_as_itself(tmp_path, name, turn):
    lookback.save(tmp_path / "good", np.ones(3))
    mine, calls = TimeoutError("from the handler"), count()

    def time_out(frame, event, function):
        if event == "c_return" and function.__name__ == name and next(calls) == turn:
            raise mine

    sys.setprofile(time_out)
    try:
        with pytest.raises(TimeoutError) as caught:
            lookback.load(tmp_path / "good")
    finally:
        sys.setprofile(None)
    assert caught.value is mine


def test_an_interrupt_of_a_save_is_not_taken_for_an_error_of_the_disk(tmp_path):
    outcomes = signalled_at_each_line(lambda: lookback.save(tmp_path / "file", np.ones(3)), TimeoutError)
    assert all(found is raised for found, raised in outcomes)


@pytest.mark.slow
def test_an_interrupt_of_reading_a_dataset_is_not_taken_for_damage(tmp_path):
    lookback.Dataset(tmp_path, "a").add(release.filmed(0, 2))
    outcomes = signalled_at_each_line(lambda: lookback.load(tmp_path)[0], TimeoutError, Preempted)
    assert all(found is raised for found, raised in outcomes)


def test_damage_is_still_damage_while_a_handlers_error_is_being_handled(tmp_path):
    (tmp_path / "cut").write_bytes(b"PK\x03\x04")
    try:
        raise TimeoutError
    except TimeoutError:
        with pytest.raises(CorruptFileError, match="damaged or cut off"):
            lookback.load(tmp_path / "cut")
