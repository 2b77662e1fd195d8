"""Asking for less changes no value: `keys` only selects, in every read and from every source."""

import tempfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lookback
from lookback import Dataset, Episodes, Hindsight, ReplayBuffer, SingleAgentEpisode
from tests.plain import plain

FIELDS = ["obs", "action", "reward", "terminated", "truncated", "cost"]
FACTS = ["t", "episode", "step_id"]
STACKS = {"stack": st.integers(1, 3), "pad": st.sampled_from(["zeros", "repeat"])}
SPANS = {"n_step": st.integers(1, 4), "gamma": st.just(0.5), "summed": st.sampled_from([(), ["cost"]])}
OFFSETS = st.dictionaries(st.sampled_from(["action", "t"]), st.lists(st.integers(-3, 3), min_size=1), min_size=1)
HINDSIGHTS = st.builds(
    Hindsight,
    st.just(lambda achieved, goal: (achieved == goal) - 1.0),
    terminated=st.sampled_from([None, np.equal]),
    ratio=st.sampled_from([0.5, 1.0]),
    strategy=st.sampled_from(["future", "final"]),
)
ROWS = {"length": st.integers(1, 4), "burn_in": st.integers(0, 2), **STACKS}


def options(required=None, **optional):
    return st.fixed_dictionaries(required or {}, optional=optional)


READS = {  # How to call each, and its options.
    "transitions": (lookback.transitions, options(offsets=OFFSETS, **STACKS)),
    "sequences": (lookback.sequences, options(ROWS)),
    "get": (lambda x, **o: x.get(range(len(x["t"])), **o), options(offsets=OFFSETS, **SPANS, **STACKS)),
    "rows": (lambda x, **o: x.rows(**o)[-1], options(offsets=OFFSETS, **SPANS, **STACKS)),
    "sample": (lambda x, **o: x.sample(12, rng=0, **o), options(offsets=OFFSETS, **SPANS, **STACKS)),
    "hindsight": (lambda x, **o: x.sample(12, rng=0, **o), options({"hindsight": HINDSIGHTS}, **SPANS, **STACKS)),
    "sample_sequences": (lambda x, **o: x.sample_sequences(6, rng=0, **o), options(ROWS, across=st.booleans())),
}
LACKING = {"list": set(READS) - {"transitions", "sequences"}, "replay": {"transitions", "sequences", "rows"}}


def walk(seed, steps, ending):
    rng = np.random.default_rng(seed)
    obs = {
        "achieved_goal": rng.integers(4, size=steps + 1).astype(float),
        "desired_goal": np.full(steps + 1, 9.0),
        "frame": rng.integers(3, size=(steps + 1, 125)),  # It is compressed, where that is asked for.
    }
    return SingleAgentEpisode(
        observations=obs,
        actions=rng.integers(9, size=steps),
        rewards=rng.random(steps),
        extra_model_outputs={"cost": rng.random(steps)},
        len_lookback_buffer=0,
        **dict.fromkeys(ending, True),
    )


WALKS = st.lists(
    st.builds(walk, st.integers(0, 99), st.integers(1, 6), st.sets(st.sampled_from(["terminated", "truncated"]))),
    min_size=1,
    max_size=4,
)


def sources(episodes, folder):
    """Each holds these very steps."""
    yield "list", episodes
    yield "packed", Episodes(episodes)
    yield "packed", Episodes([walk(100, 2, ()), *episodes])[1:]
    for compress in (False, True):
        dataset = Dataset(f"{folder}/{compress}", "a", compress=compress)
        dataset.add(episodes)
        yield "dataset", dataset
        dataset.add(walk(100, 2, ()))
        yield "dataset", dataset[:-1]
        replay = ReplayBuffer(99, compress=compress)
        replay.add(episodes)
        yield "replay", replay


@pytest.mark.parametrize("name", READS)
@given(episodes=WALKS, data=st.data())
def test_a_key_has_the_same_values_whatever_else_is_read_and_from_wherever(name, episodes, data):
    read, strategy = READS[name]
    chosen = data.draw(strategy)
    every = [*FIELDS, *([] if "sequences" in name else ["next_obs"]), *FACTS]
    keys = data.draw(st.lists(st.sampled_from(every), unique=True))
    left_out = set(every) - {*keys, *chosen.get("offsets", ())}
    wholes = []
    with tempfile.TemporaryDirectory() as folder:
        for kind, source in sources(episodes, folder):
            if name in LACKING.get(kind, ()):
                continue
            whole = plain(read(source, keys=every, **chosen))
            assert plain(read(source, keys=keys, **chosen)) == {k: v for k, v in whole.items() if k not in left_out}
            assert plain(read(source, **chosen)).items() <= whole.items()
            wholes.append(whole | {"episode": None})  # Replay numbers its episodes in its own way.
    assert wholes == [wholes[0]] * len(wholes)


def test_hindsight_rewards_do_not_need_next_obs_among_the_keys():
    obs = {"achieved_goal": np.arange(6.0), "desired_goal": np.full(6, 99.0)}
    walks = Episodes.from_columns({"obs": obs, "action": np.ones(6)}, last="drop")
    hindsight = Hindsight(lambda achieved, goal: (achieved == goal) - 1.0, terminated=np.equal, ratio=1)
    batch = walks.sample(3, hindsight=hindsight, rng=1, keys=["obs", "reward", "terminated"])
    assert batch["reward"].tolist() == [0, 0, -1]
    assert batch["terminated"].tolist() == [True, True, False]


@pytest.mark.parametrize("keys", [{"obs": ["frame"]}, [{"obs": ["frame"]}], [["obs"]], "obs"], ids=str)
@pytest.mark.parametrize("name", ["transitions", "get", "rows", "sample"])
def test_keys_are_a_list_of_names(name, keys):
    with pytest.raises(TypeError, match="keys: expected a list of field names"):
        READS[name][0](Episodes(walk(0, 3, ())), keys=keys)


def test_other_lists_of_names_are_no_dicts_either():
    with pytest.raises(TypeError, match="summed: expected a list"):
        Episodes(walk(0, 3, ())).sample(1, summed={"cost": 0.5})
    with pytest.raises(TypeError, match="extras: expected a list"):
        Episodes.from_columns({"obs": [1, 2], "action": [1, 2], "a": [1, 2]}, extras={"a": "renamed"})
