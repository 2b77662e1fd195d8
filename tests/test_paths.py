"""A path names a part of a field, and only that part is read."""

import tracemalloc

import numpy as np
import pytest

import lookback
from lookback import Dataset, Episodes, Hindsight, ReplayBuffer, SingleAgentEpisode
from tests.plain import plain


def episode(obs, **extras):
    return SingleAgentEpisode(
        observations=obs, actions=np.arange(3), rewards=np.ones(3), extra_model_outputs=extras, len_lookback_buffer=0
    )


NUMBERS = np.arange(4)
ROBOT = episode({"arm": {"joints": NUMBERS, "grip": -NUMBERS}, "pair": (10 + NUMBERS, 20 + NUMBERS)})


def test_the_batch_has_only_the_parts_that_were_named():
    batch = lookback.transitions(ROBOT, keys=["obs.arm.grip", "obs.pair.1", "next_obs.pair"])
    assert plain(batch) == {
        "obs": {"arm": {"grip": [0, -1, -2]}, "pair": {1: [20, 21, 22]}},
        "next_obs": {"pair": ([11, 12, 13], [21, 22, 23])},
    }


def test_a_part_may_have_offsets_of_its_own():
    batch = Episodes(ROBOT).get([2], offsets={"obs.arm.joints": [-1, 1, 2]})
    assert plain(batch["obs"]) == {"arm": {"joints": [[1, 3, 0]], "grip": [-2]}, "pair": ([12], [22])}
    assert plain(batch["valid"]) == {"obs.arm.joints": [[True, True, False]]}


def test_columns_and_statistics_are_of_the_part_itself():
    (replay := ReplayBuffer(9)).add(ROBOT)
    for source in (ROBOT, Episodes(ROBOT), replay):
        assert plain(source["obs.arm"]) == {"joints": [0, 1, 2], "grip": [0, -1, -2]}
        assert plain(source["next_obs.pair.0"]) == [11, 12, 13]
        assert ("obs.pair.1" in source, "obs.pair.2" in source) == (True, False)
        with pytest.raises(KeyError, match=r"obs\.arm\.joints.*found 'obs\.leg'"):
            source["obs.leg"]
    assert replay.statistics("obs.pair.1")["mean"] == Episodes(ROBOT).statistics("obs.pair.1")["mean"] == 21


def test_a_key_may_have_a_dot_and_a_stored_field_wins():
    dotted = episode({"a.b": NUMBERS, "pos": NUMBERS}, **{"obs.pos": np.full(3, 7), "x.y": {"z": np.full(3, 8)}})
    for source in (dotted, Episodes(dotted)):
        batch = lookback.transitions(source, keys=["obs.a.b", "obs.pos", "x.y.z"])
        assert plain(batch) == {"obs": {"a.b": [0, 1, 2]}, "obs.pos": [7] * 3, "x.y": {"z": [8] * 3}}


@pytest.mark.parametrize("given_as", [list, Episodes])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keys": ["obs.a.b"]}, r"two readings, \['obs', 'a.b'\] and \['obs', 'a', 'b'\]"),
        ({"keys": ["obs.c"]}, r"keys: expected any of \['obs.a.b', 'obs.a.b'\], found 'obs.c'"),
        ({"keys": ["action.0"]}, r"keys: expected any of \['action'\], found 'action.0'"),
        ({"offsets": {"obs": [0], "obs.a": [1]}}, "expected each part of a field once, found both 'obs' and 'obs.a'"),
        ({"offsets": {"next_obs.a": [0]}}, r"offsets: expected any of \['obs', 'action'"),
    ],
)
def test_bad_paths_are_named(given_as, options, message):
    with pytest.raises(ValueError, match=message):
        lookback.transitions(given_as([episode({"a.b": NUMBERS, "a": {"b": NUMBERS}})]), **options)


def test_hindsight_relabels_the_parts_that_are_read():
    walks = Episodes(episode({"achieved_goal": NUMBERS, "desired_goal": np.full(4, 9), "frame": NUMBERS}))
    options = {"hindsight": Hindsight(np.subtract, ratio=1), "rng": 0}
    whole = walks.sample(9, **options)
    parts = walks.sample(9, keys=["obs.desired_goal", "next_obs.frame", "reward"], **options)
    assert plain(parts["obs"]) == {"desired_goal": plain(whole["obs"]["desired_goal"])}
    assert plain(parts["reward"]) == plain(whole["reward"])


@pytest.mark.parametrize("kind", ["list", "packed", "replay", "compressed replay", "dataset", "compressed dataset"])
def test_a_read_of_one_leaf_copies_no_camera(kind, tmp_path):
    """A camera's frames take 3 MB here."""
    camera = np.zeros((4, 1000, 1000), np.uint8)
    source = [episode({"camera": camera, "joints": NUMBERS})]
    if kind != "list":
        stores = {"replay": ReplayBuffer, "dataset": lambda _, **options: Dataset(tmp_path, "a", **options)}
        source = Episodes(source)
        if kind != "packed":
            (holder := stores[kind.split()[-1]](9, compress="compressed" in kind)).add(source)
            source = holder if "replay" in kind else holder[[0]].trim(1)
    keys = {"keys": ["obs.joints", "next_obs.joints"], "stack": 2}
    tracemalloc.start()
    if kind == "list":
        lookback.transitions(source, **keys)
    else:
        source.sample(8, **keys), source.sample_sequences(8, 2, keys=["obs.joints"], across=True)
        source["obs.joints"], source.statistics("obs.joints")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500_000
