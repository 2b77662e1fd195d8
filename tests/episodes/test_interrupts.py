"""A write to a buffer or an episode that is interrupted at any line is wholly in or wholly out."""

from itertools import count

import numpy as np
import pytest

import lookback
from lookback import InfiniteLookbackBuffer, MultiAgentEpisode, SingleAgentEpisode
from tests.interrupts import assert_all_or_nothing, traced


def obs(number):
    return {"x": np.full(2, number, np.float32), "n": number}


def checked_copy(episode):
    episode.validate()
    return type(episode).from_state(episode.get_state())


BUFFER_WRITES = {
    "append": lambda buffer: buffer.append(obs(7)),
    "widen": lambda buffer: buffer.append(obs(0.5)),
    "extend": lambda buffer: buffer.extend([obs(7), obs(8)]),
    "set": lambda buffer: buffer.set([obs(7), obs(8.5)], at_indices=[0, 2]),
    "pop": lambda buffer: buffer.pop(0),
    "set_state": lambda buffer: buffer.set_state(InfiniteLookbackBuffer([obs(9)]).get_state()),
}


@pytest.mark.parametrize("write", BUFFER_WRITES)
def test_buffers(phase, write):
    assert_all_or_nothing(
        lambda: phase(InfiniteLookbackBuffer([obs(n) for n in range(4)], lookback=1)),
        BUFFER_WRITES[write],
        view=lambda buffer: InfiniteLookbackBuffer.from_state(buffer.get_state()),
        go_on=lambda buffer: buffer.append(obs(9)),
    )


def single(steps, extras=None):
    episode = SingleAgentEpisode("id")
    episode.add_env_reset(obs(0))
    for t in range(steps):
        episode.add_env_step(obs(t + 1), t, 1.0, extra_model_outputs=extras)
    return episode


def following(episode):
    chunk = episode.cut()
    chunk.add_env_step(obs(8), 1, 2.0, {"a": 1}, truncated=True)
    chunk.custom_data["note"] = 1
    return chunk


SINGLE_WRITES = {
    "reset": (lambda: SingleAgentEpisode("id"), lambda e: e.add_env_reset(obs(0), {"a": 1})),
    "first step": (lambda: single(0), lambda e: e.add_env_step(obs(1), 0, 1.0, extra_model_outputs={"v": 1})),
    "usual step": (lambda: single(3), lambda e: e.add_env_step(obs(4), 0, 1.0, {"a": 1})),
    "widening step": (lambda: single(3), lambda e: e.add_env_step(obs(0.5), 0.5, 1)),
    "last step": (
        lambda: single(3, {"v": 1}),
        lambda e: e.add_env_step(obs(4), 0, 1.0, terminated=True, extra_model_outputs={"v": 2}),
    ),
    "join": (lambda: single(2), lambda e: e.concat_episode(following(e))),
    "finalize": (lambda: single(2), lambda e: e.finalize()),
    "set": (lambda: single(2), lambda e: e.set_observations(new_data=[obs(5), obs(6), obs(7.5)])),
    "advantages": (lambda: single(2), lambda e: lookback.add_advantages(e, lambda obs: obs["n"])),
    "set_state": (lambda: single(2), lambda e: e.set_state(single(1).get_state())),
}


@pytest.mark.slow
@pytest.mark.parametrize("write", SINGLE_WRITES)
def test_single_agent_episodes(write):
    def go_on(episode):
        if episode.is_reset and not episode.is_done:
            episode.add_env_step(obs(9), 2, 3.0, extra_model_outputs=dict.fromkeys(episode.extra_model_outputs, 0))

    assert_all_or_nothing(*SINGLE_WRITES[write], view=checked_copy, go_on=go_on)


def multi():
    """Agent "a" is about to act, "b" has an open step and a hanging reward, and "c" is done."""
    episode = MultiAgentEpisode("id")
    episode.add_env_reset(observations={"a": 0, "b": 0, "c": 0})
    episode.add_env_step({"a": 1, "c": 1}, {"a": 0, "b": 0, "c": 0}, {"b": 1.0, "c": 1.0}, terminateds={"c": True})
    return episode


def busy_step(episode):
    episode.add_env_step({"a": 2, "b": 2, "d": 2}, {"a": 1}, {"a": 1.0, "b": 2.0, "c": 4.0, "e": 8.0})


def multi_following(episode):
    chunk = episode.cut()
    busy_step(chunk)
    return chunk


MULTI_WRITES = {
    "reset": (lambda: MultiAgentEpisode("id"), lambda e: e.add_env_reset(observations={"a": 0, "b": 0})),
    "close, join and pay late": (multi, busy_step),
    "open a step": (multi, lambda e: e.add_env_step({}, {"a": 1}, {"a": 1.0})),
    "replace an observation": (multi, lambda e: e.add_env_step({"a": 5}, {}, {}, {"a": {"x": 1}})),
    "end": (multi, lambda e: e.add_env_step({}, {}, {"a": 1.0}, truncateds={"__all__": True})),
    "join": (multi, lambda e, chunk=multi_following(multi()): e.concat_episode(chunk)),  # noqa: B008
    "finalize": (multi, lambda e: e.finalize()),
    "set": (multi, lambda e: e.set_rewards(new_data={"a": [5.0], "c": [6.0]})),
}


@pytest.mark.slow
@pytest.mark.parametrize("write", MULTI_WRITES)
def test_multi_agent_episodes(write):
    def go_on(episode):
        if episode.is_reset and not episode.is_done:
            episode.add_env_step({}, {}, {}, terminateds={"__all__": True})

    assert_all_or_nothing(*MULTI_WRITES[write], view=checked_copy, go_on=go_on)


def repeating_commit(moment, repeats):
    """A `commit` that makes all its writes once more, before the line at that moment, as a signal handler may."""
    turns = count()

    def commit(*writes):
        def write_all():
            for write in writes:
                write()

        def repeat_in_time(frame):
            if next(turns) == moment:
                write_all()
                repeats.append(moment)

        traced(write_all, repeat_in_time)

    return commit


ALL_WRITES = {
    **{
        f"buffer: {name}": (lambda: InfiniteLookbackBuffer([obs(n) for n in range(4)], lookback=1), write)
        for name, write in BUFFER_WRITES.items()
    },
    **{f"single: {name}": case for name, case in SINGLE_WRITES.items()},
    **{f"multi: {name}": case for name, case in MULTI_WRITES.items()},
    "multi: common info": (multi, lambda e: e.add_env_step({}, {}, {}, {"__common__": {"x": 1}})),
}
COMMITTING = ["states", "buffers.buffer", "episodes.single", "episodes.multi_agent.episode", "packed.advantages"]


@pytest.mark.parametrize("write", ALL_WRITES)
def test_a_write_may_be_repeated_in_full_between_any_two_of_its_lines(write, monkeypatch):
    make, call = ALL_WRITES[write]
    expected = make()
    call(expected)
    for moment in count():
        subject, repeats = make(), []
        commit = repeating_commit(moment, repeats)
        with monkeypatch.context() as patch:
            for module in COMMITTING:
                patch.setattr(f"lookback.{module}.commit", commit)
            call(subject)
        assert type(subject).from_state(subject.get_state()) == expected
        if not repeats:
            break
