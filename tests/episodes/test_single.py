import copy
import pickle
import time
from itertools import pairwise

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from hypothesis import given
from hypothesis import strategies as st

from lookback import InfiniteLookbackBuffer, SingleAgentEpisode
from lookback.errors import EpisodeError
from tests.plain import plain, rows, scramble, steps_of
from tests.strategies import played, traces

BOUND = st.none() | st.integers(-9, 9)


def counting(steps=3, **options):
    return SingleAgentEpisode(
        "id",
        observations=[{"x": np.array([t, t + 1])} for t in range(steps + 1)],
        infos=[{"t": [t]} for t in range(steps + 1)],
        actions=list(range(10, 10 + steps)),
        rewards=[1.0] * steps,
        extra_model_outputs={"v": list(range(steps))},
        **{"len_lookback_buffer": 0, **options},
    )


@given(traces(), st.sets(st.integers(0, 7)), st.integers(0, 3), st.booleans())
def test_chunks_join_to_the_uncut_episode_and_read_its_values(trace, cuts, lookback, finalized):
    whole, chunks = played(trace), [played(trace, steps=0)]
    if finalized:
        whole.finalize(), chunks[0].finalize()
    for t, step in enumerate(trace[2]):
        if t in cuts:
            chunks.append(chunks[-1].cut(lookback))
        chunks[-1].add_env_step(**step)
    for chunk in chunks:
        chunk.validate()
        back = min(lookback, chunk.t_started)
        for name in ("observations", "infos", "actions", "rewards"):
            found = getattr(chunk, name).get(slice(-back, None), neg_index_as_lookback=True)
            assert rows(found) == rows(
                getattr(whole, name)[chunk.t_started - back : chunk.t + (name in ("observations", "infos"))]
            )
    for chunk in chunks[1:]:
        chunks[0].concat_episode(chunk)
    assert chunks[0] == whole
    assert steps_of(chunks[0]) == steps_of(whole)


@given(traces(), st.lists(st.integers(0, 8), max_size=3), st.booleans())
def test_slices_join_to_the_whole(trace, points, finalized):
    whole = played(trace).finalize() if finalized else played(trace)
    first, *others = (whole[start:stop] for start, stop in pairwise([0, *sorted(points), None]))
    for piece in others:
        first.concat_episode(piece)
    assert first == whole


@given(traces(), BOUND, BOUND)
def test_slices_follow_pythons_bounds_and_only_the_last_step_keeps_the_flags(trace, start, stop):
    whole = played(trace)
    piece, steps = whole[start:stop], list(range(len(whole)))[start:stop]
    assert piece.get_rewards() == [whole.get_rewards(t) for t in steps]
    assert len(piece.observations) == len(steps) + 1
    assert piece.is_done == (whole.is_done and len(whole) - 1 in steps)


@given(traces(), st.integers(0, 3), st.booleans())
def test_every_copy_is_an_independent_equal(trace, start, finalized):
    episode = played(trace).slice(slice(start, None), len_lookback_buffer=2)
    episode = episode.finalize() if finalized else episode
    before, state, target = steps_of(episode), episode.get_state(), counting()
    target.set_state(state)
    copies = [
        SingleAgentEpisode.from_state(state),
        target,
        episode.fork(),
        copy.deepcopy(episode),
        pickle.loads(pickle.dumps(episode)),
    ]
    scramble(state)
    for other in copies:
        assert other == episode
        other.set_observations(new_data=trace[1], at_indices=-1)
        other.set_rewards(new_data=[9] * len(other))
        other.custom_data["note"].append(2)
    assert (steps_of(episode), episode.custom_data) == (before, {"note": [1]})


@given(traces())
def test_flags_are_kept_as_given(trace):
    episode, last = played(trace), (trace[2] or [{}])[-1]
    assert (episode.is_terminated, episode.is_truncated) == (
        last.get("terminated", False),
        last.get("truncated", False),
    )


def test_an_empty_episode_survives_copying_cutting_and_joining(phase):
    episode = phase(SingleAgentEpisode())
    assert episode == SingleAgentEpisode.from_state(episode.get_state()) == episode.fork() == episode[:]
    chunk = episode.cut()
    chunk.add_env_reset(1)
    chunk.add_env_step(2, 0, 1.0, extra_model_outputs={"v": 1})
    episode.concat_episode(chunk)
    assert episode == chunk


def test_an_env_that_rewrites_its_array_changes_nothing_stored(phase):
    for wrap in (lambda a: a, lambda a: {"x": a}):
        array, episode = np.array([0]), phase(SingleAgentEpisode())
        episode.add_env_reset(wrap(array), {"a": array})
        array[0] = 1
        episode.add_env_step(wrap(array), array, 0.0, {"a": array}, extra_model_outputs={"v": array})
        array[0] = 2
        assert steps_of(episode) == {
            "obs": [wrap([0]), wrap([1])],
            "action": [[1]],
            "reward": [0],
            "info": [{"a": [0]}, {"a": [1]}],
            "flags": (False, False),
            "v": [[1]],
        }


def test_results_slices_and_chunks_are_the_callers(phase):
    episode = phase(counting())
    for result in (
        episode.get_observations(),
        episode.get_observations(-1),
        episode.get_infos(),
        episode.get_data_dict(),
    ):
        scramble(result)
    for piece in (episode[1:], episode.cut(2)):
        piece.set_observations(new_data={"x": np.array([9, 9])}, at_indices=-1)
        piece.infos[-1] = {}
    assert episode == phase(counting())


def test_objects_in_infos_are_kept_by_reference():
    handle, episode = object(), SingleAgentEpisode()
    episode.add_env_reset(0, {"sim": [handle]})
    assert episode.fork().get_infos(0)["sim"][0] is handle
    assert episode.finalize().get_infos([-2, -1], fill="none")[0] == "none"


def test_chunks_that_meet_at_a_dict_observation_join(phase):
    episode = phase(counting(4)[:2])
    episode.concat_episode(counting(4)[2:])
    assert (len(episode), len(episode.observations)) == (4, 5)


def test_a_chunk_of_no_steps_brings_its_flags(phase):
    episode = phase(counting())
    chunk = episode.cut()
    chunk.is_truncated = True
    episode.concat_episode(chunk)
    episode.concat_episode(episode[3:])
    assert (len(episode), episode.is_truncated) == (3, True)


def test_a_chunk_that_was_widened_joins_without_loss(phase):
    episode = phase(
        SingleAgentEpisode(observations=[0, 1], actions=[0], rewards=[np.float32(1)], len_lookback_buffer=0)
    )
    chunk = episode.cut()
    chunk.add_env_step(2, 0, 2**24 + 1)
    episode.concat_episode(chunk)
    assert plain(episode.get_rewards()) == [1, 2**24 + 1]


def test_a_new_extra_covers_every_step_and_its_lookback_reads_as_zeros(phase):
    episode = phase(counting(len_lookback_buffer=1))
    episode.set_extra_model_outputs(key="adv", new_data=np.float32([[1, 2], [3, 4]]))
    assert plain(episode.get_extra_model_outputs("adv", slice(-3, None))) == [[0, 0], [1, 2], [3, 4]]
    episode.validate()


def test_an_extra_first_given_on_step_3_is_refused(phase):
    episode = phase(SingleAgentEpisode(observations=[0, 1, 2], actions=[0, 0], rewards=[0, 0], len_lookback_buffer=0))
    for target in (episode, episode.cut()):
        with pytest.raises(EpisodeError, match="'logp' starts late"):
            target.add_env_step(3, 0, 0, extra_model_outputs={"logp": 0.1})
    assert len(episode) == 2


OBS = {"x": np.array([7, 7])}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda e: e.add_env_reset(OBS), EpisodeError, "already begun"),
        (lambda e: e.add_env_step(OBS, 0.5, 0), EpisodeError, "'v' is missing"),
        (
            lambda e: e.add_env_step(OBS, 0.5, None, extra_model_outputs={"v": 0}),
            TypeError,
            "reward: expected a number",
        ),
        (lambda e: e.add_env_step(OBS, 0, 0.0, terminated="no", extra_model_outputs={"v": 0}), TypeError, "terminated"),
        (lambda e: e.add_env_step(OBS, 0, 0.0, extra_model_outputs=[0]), TypeError, "expected a dict"),
        (lambda e: e.concat_episode(counting()), EpisodeError, "starts at step 3, found step 0"),
        (lambda e: e.concat_episode(SingleAgentEpisode("other")), EpisodeError, "found one of other"),
        (lambda e: e.concat_episode(counting(t_started=3)), EpisodeError, "first observation differs"),
        (lambda e: e.add_env_step(OBS, 0, 0.0, True), TypeError, "go by keyword"),
        (lambda e: e.concat_episode(None), TypeError, "found None"),
        (lambda e: e.set_extra_model_outputs(key="q", new_data=1, at_indices=0), EpisodeError, "no extra 'q'"),
        (lambda e: e.set_extra_model_outputs(key="q", new_data=[1]), IndexError, "expected 3 items"),
        (lambda e: e.set_actions(new_data=[0.5]), IndexError, "actions: expected 3 items"),
        (lambda e: e.get_extra_model_outputs("q"), KeyError, "only ..?v"),
        (lambda e: e[::2], ValueError, "no stride"),
        (lambda e: e.slice(1), TypeError, "expected a slice"),
        (lambda e: e.cut(-1), ValueError, "at least 0"),
    ],
)
def test_a_refused_call_leaves_an_equal_episode(phase, call, error, message):
    episode = phase(counting())
    with pytest.raises(error, match=message):
        call(episode)
    assert episode == phase(counting())
    assert np.asarray(episode.get_actions()).dtype == np.int64


def test_a_wrong_shape_is_named_and_no_field_moves():
    episode = counting().finalize()
    with pytest.raises(ValueError, match=r"observations\['x'\]: expected shape \(2,\), found \(3,\)"):
        episode.add_env_step({"x": np.zeros(3)}, 0.5, 1.0, extra_model_outputs={"v": 1})
    assert episode == counting().finalize()


def test_finalize_is_all_or_nothing():
    episode = counting()
    episode.add_env_step(OBS, 0, 0.0, extra_model_outputs={"v": np.zeros(2)})
    with pytest.raises(ValueError, match=r"extra_model_outputs\['v'\].*in item 3"):
        episode.finalize()
    assert not episode.observations.finalized


def test_steps_need_a_running_episode():
    with pytest.raises(AssertionError, match="call add_env_reset"):
        SingleAgentEpisode().add_env_step(0, 0, 0)
    for call in (lambda e: e.add_env_step(OBS, 0, 0), lambda e: e.cut()):
        with pytest.raises(EpisodeError, match=r"terminated|done"):
            call(counting(terminated=True))


def test_the_constructor_takes_arrays_and_buffers_and_checks_lengths():
    assert SingleAgentEpisode(observations=np.zeros(3), actions=[0, 1], rewards=np.ones(2)).is_finalized
    buffers = {
        name: InfiniteLookbackBuffer([0] * n, 1) for name, n in (("observations", 3), ("actions", 2), ("rewards", 2))
    }
    assert len(SingleAgentEpisode(**buffers)) == 1
    with pytest.raises(EpisodeError, match="rewards: expected 2 items"):
        SingleAgentEpisode(observations=[0, 1, 2], actions=[0, 1], rewards=[0])


@pytest.mark.parametrize(
    "change",
    [
        lambda e: setattr(e, "id_", "other"),
        lambda e: setattr(e, "is_truncated", True),
        lambda e: setattr(e, "action_space", Discrete(3)),
        lambda e: e.custom_data.update(a=1),
        lambda e: e.infos.set({}, at_indices=0),
        lambda e: e.set_extra_model_outputs(key="v", new_data=9, at_indices=0),
        lambda e: e.finalize(),
    ],
)
def test_equality_sees_each_part(change):
    episode = counting()
    change(episode)
    assert episode != counting()


def test_duration_runs_from_the_reset_to_the_last_step():
    episode = SingleAgentEpisode()
    episode.add_env_reset(0)
    time.sleep(0.01)
    assert episode.get_duration_s() == 0
    episode.add_env_step(1, 0, 0)
    assert episode.fork().get_duration_s() == episode.get_duration_s() > 0.009


def test_repr_tells_length_lookback_phase_and_shapes():
    assert repr(counting(len_lookback_buffer=1, t_started=5)) == (
        "SingleAgentEpisode(len=2, return=2, lookback=1, t=5..7, running, list, obs={'x': int64[2]}, "
        "action=int64, extras={v: int64}, id=id)"
    )
