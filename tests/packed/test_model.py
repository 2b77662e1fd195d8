"""A list, its `Episodes` and a replay buffer give what the plain list model gives."""

import copy
import pickle
import tempfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lookback
from lookback import Dataset, Episodes, ReplayBuffer
from lookback.errors import EpisodeError
from lookback.items.trees import map_leaves
from tests.list_model import GONE, KEYS, SEQUENCES, episode_lists, stacked, steps_in, transition_options
from tests.plain import plain, rows, scramble
from tests.strategies import FIXED, multi_played, multi_trace


def sources(episodes, whole):
    """With how each numbers the episodes, if that is not by their places."""
    yield Episodes(episodes), None
    with tempfile.TemporaryDirectory() as folder, Dataset(folder, "a", compress=True) as dataset:
        dataset.add(episodes[:1]), dataset.add(Episodes(episodes))
        yield dataset[1:], None
    for given_as in (list, Episodes) if whole else ():
        replay = ReplayBuffer(99, compress=given_as is list)
        replay.add(given_as(episodes))
        yield replay, np.cumsum([0, *map(len, as_replay_has(episodes))]).tolist()


def as_replay_has(episodes):
    return [e[:-1] if e.last_obs_unknown and not e.is_terminated else e for e in episodes]


def expected_steps(episodes, numbers):
    steps = steps_in(as_replay_has(episodes) if numbers else episodes)
    for model in {model for model, _ in steps} if numbers else ():
        model.fields["episode"] = {t: numbers[number] for t, number in model.fields["episode"].items()}
    return steps


LISTS = st.booleans().flatmap(lambda whole: st.tuples(episode_lists(whole), st.just(whole)))


@given(LISTS, transition_options())
def test_get_and_sample(given_list, options):
    for source, numbers in sources(*given_list):
        expected = [model.transition(t, **options) for model, t in expected_steps(given_list[0], numbers)]
        readable = [row for row in expected if row]
        batch = source.get([row["id"] for row in readable], **options)
        assert rows(batch) == readable
        scramble(batch)
        for id_ in (id_ for id_, row in enumerate(expected) if not row):
            with pytest.raises(ValueError, match=f"step {id_} lacks"):
                source.get([id_], **options)
        if readable:
            batch = source.sample(9, rng=0, **options)
            assert rows(batch) == [expected[id_] | {"weight": 1} for id_ in batch["id"]]


@given(LISTS, SEQUENCES, st.booleans())
def test_sample_sequences(given_list, options, full):
    for source, numbers in sources(*given_list):
        expected = [model.sequence(t, **options) for model, t in expected_steps(given_list[0], numbers)]
        expected = {row["id"]: row | {"weight": 1} for row in expected if row and (row["valid"][-1] or not full)}
        if not expected:
            with pytest.raises(ValueError, match="can be drawn"):
                source.sample_sequences(9, **options, full=full)
            continue
        batch = source.sample_sequences(9, **options, full=full, rng=0)
        assert rows(batch) == [expected[id_] for id_ in batch["id"]]


@given(LISTS, SEQUENCES)
def test_rows_across_episodes(given_list, options):
    back, stack, pad = options.get("burn_in", 0), options.get("stack", 1), options.get("pad", "zeros")
    for source, numbers in sources(*given_list):
        steps = expected_steps(given_list[0], numbers)
        if all(model.frames(t, stack, pad) is GONE for model, t in steps):
            continue
        circle = [(model, t) for model in dict(steps) for t in range(model.start, model.stop + 1)]
        for row in rows(source.sample_sequences(5, **options | {"keys": KEYS}, across=True, rng=0)):
            drawn = circle.index(steps[row["id"]])
            positions = [circle[(drawn + k) % len(circle)] for k in range(-back, options["length"] + 1)]
            frames, blank = [model.frames(t, stack, pad) for model, t in positions], steps[0][0].blank
            nothing = blank if stack == 1 else stacked([blank] * stack, blank)
            assert row["obs"] == stacked([nothing if own is GONE else own for own in frames], blank)
            assert row["first"] == [t == model.start for model, t in positions]
            assert row["valid"] == [
                t < m.stop and own is not GONE for (m, t), own in zip(positions, frames[:-1], strict=False)
            ]
            triples = zip(positions, row["valid"], range(-back, options["length"]), strict=False)
            assert row["mask"] == [is_real and k >= 0 and t != model.blind for (model, t), is_real, k in triples]
            for key in KEYS[1:]:
                pairs = zip(positions, row["valid"], strict=False)
                assert row[key] == [
                    model.fields[key][t] if is_real else model.zero(key) for (model, t), is_real in pairs
                ]


@given(episode_lists(), transition_options(one_step=True), SEQUENCES)
def test_the_batch_functions(episodes, options, sequence_options):
    steps, length = steps_in(episodes), sequence_options["length"]
    starts = [(model, t) for model, t in steps if (t - model.start) % length == 0]
    kept = [(model, t) for model, t in steps if t != model.blind or "next_obs" not in options.get("keys", ["next_obs"])]
    cases = [
        (lookback.transitions, options, [model.transition(t, **options) for model, t in kept]),
        (lookback.sequences, sequence_options, [model.sequence(t, **sequence_options) for model, t in starts]),
    ]
    for function, arguments, expected in cases:
        for source in (episodes, Episodes(episodes)):
            if not all(expected):
                with pytest.raises(EpisodeError, match="needs a lookback of"):
                    function(source, **arguments)
                continue
            less_ids = [{key: row[key] for key in row if key not in ("id", "discount")} for row in expected]
            assert rows(function(source, **arguments)) == less_ids


@given(episode_lists(), transition_options(one_step=True), st.data())
def test_unroll(episodes, options, data):
    options.pop("offsets", None)
    for episode in episodes:
        episode.custom_data = data.draw(st.sampled_from([{}, {"env_index": 1}, {"env_index": np.int64(2)}]))
    names = options.get("keys", [*KEYS[:6], "next_obs"])
    columns = [[] for _ in range(max(episode.custom_data.get("env_index", 0) for episode in episodes) + 1)]
    for model, t in steps_in(episodes):
        row = model.transition(t, **options)
        is_valid = row is not None
        if t == model.blind and not is_valid:
            row = model.transition(t, **options | {"keys": KEYS})
            row = row and row | {"next_obs": model.nothing(options.get("stack", 1))}
        column = columns[episodes[model.fields["episode"][t]].custom_data.get("env_index", 0)]
        is_first = t == 0 or (t == model.start and bool(column))
        column.append(row and {key: row[key] for key in names} | {"valid": is_valid, "first": is_first})
    zeros = {key: model.nothing(options.get("stack", 1)) if "obs" in key else model.zero(key) for key in names}
    height, padding = max(map(len, columns)), zeros | {"valid": False, "first": False}
    for source in (episodes, Episodes(episodes)):
        if not all(row for column in columns for row in column):
            with pytest.raises(EpisodeError, match="needs a lookback of"):
                lookback.unroll(source, **options)
            continue
        batch = lookback.unroll(source, **options)
        assert batch["valid"].shape == (height, len(columns))
        for env, column in enumerate(columns):
            found = rows(map_leaves(lambda leaf, env=env: leaf[:, env], batch))
            assert found == column + [padding] * (height - len(column))


@given(LISTS)
def test_columns_and_tables(given_list):
    for source, numbers in sources(*given_list):
        steps = expected_steps(given_list[0], numbers)
        for key in KEYS:
            assert rows(source[key]) == [model.fields[key][t] for model, t in steps]
        assert rows(source["next_obs"]) == [model.fields["obs"][t + 1] for model, t in steps]
        table = source.table()
        assert all(plain(table[key]) == plain(source[key]) for key in KEYS[1:-1])
        episodes = [episode for episode in as_replay_has(given_list[0]) if len(episode)] if numbers else given_list[0]
        facts = [(e.id_, len(e), e.get_return(), e.is_terminated, e.is_truncated, True) for e in episodes]
        assert rows(tuple(source.table(per="episode").values())[1:7]) == facts


@given(episode_lists(), st.data())
def test_episodes_come_back_as_they_went_in(episodes, data):
    packed, expected = Episodes(iter(episodes)), [episode.fork().finalize() for episode in episodes]
    for episode in (*episodes, *packed):
        scramble([episode.custom_data, episode.get_infos(copy=False) and None])
        episode.set_rewards(new_data=[9] * len(episode))
    assert list(packed) == expected == [packed[index - len(packed)] for index in range(len(packed))]
    indices, split = data.draw(st.lists(st.integers(0, len(packed) - 1))), data.draw(st.integers(0, 4))
    assert list(packed[indices]) == [expected[index] for index in indices]
    assert list(packed[packed.lengths > 2]) == [episode for episode in expected if len(episode) > 2]
    assert packed[:split] + packed[split:] == packed[:split] + expected[split:] == packed != packed + packed
    assert list(packed[:split] + packed[split:]) == expected
    assert packed.last_obs_unknown.tolist() == [episode.last_obs_unknown for episode in expected]
    assert rows(packed.last_obs) == [plain(episode.get_observations(-1)) for episode in expected]
    for other in (pickle.loads(pickle.dumps(packed)), copy.deepcopy(packed), Episodes.from_state(packed.get_state())):
        assert list(other) == expected


@given(episode_lists())
def test_a_save_loads(tmp_path_factory, episodes):
    path = tmp_path_factory.mktemp("saves") / "episodes.npz"
    lookback.save(path, {"all": Episodes(episodes), "none": Episodes()})
    lookback.verify(path)
    for loaded in (lookback.load(path), lookback.load(path, mmap=True)):
        assert (list(loaded["all"]), len(loaded["none"])) == ([episode.finalize() for episode in episodes], 0)


@given(episode_lists(), st.booleans())
def test_a_dataset_gives_back_what_was_added(tmp_path_factory, episodes, compress):
    folder = tmp_path_factory.mktemp("dataset")
    writer = Dataset(folder, "a", compress=compress)
    for episode in episodes:
        writer.add(episode)
    lookback.verify(folder)
    expected = [episode.finalize() for episode in episodes]
    for dataset in (writer, lookback.load(folder), pickle.loads(pickle.dumps(writer[::-1]))[::-1]):
        assert list(dataset) == expected == list(Episodes(dataset))
        assert dataset == Episodes(episodes)
        assert plain(lookback.sequences(dataset, 3, burn_in=1)) == plain(lookback.sequences(episodes, 3, burn_in=1))


@given(episode_lists(leaves=FIXED[:1]), st.sampled_from([None, "cost", "critic"]))
def test_advantages(episodes, values):
    packed, options = Episodes(episodes), {"last_values": np.arange(len(episodes))} if values == "cost" else {}
    if values == "critic":
        values = lambda obs: np.array([len(repr(item)) % 7 for item in rows(obs)])  # noqa: E731
    for source in (episodes, packed) * 2:
        lookback.add_advantages(source, values, **options)
    assert list(packed) == [episode.finalize() for episode in episodes]


@pytest.mark.filterwarnings("ignore:agent")
@given(st.integers(0, 999), st.integers(0, 9), st.sampled_from([None, "a", ["c", "a"]]))
def test_multi_agent_episodes(seed, split, agent_ids):
    first, steps = multi_trace(seed)
    chunks = [multi_played((first, steps), steps=split)]
    if not chunks[0].is_done:
        chunks.append(chunks[0].cut())
        for step in steps[split:]:
            if not chunks[1].is_done:
                chunks[1].add_env_step(**step)
    whole = chunks[0].fork() if len(chunks) == 1 else multi_played((first, steps), steps=chunks[1].env_t)
    packed, keys = Episodes(chunks), ["action", "reward", "obs", "t", "advantage"]
    for source in (chunks, packed, whole):
        lookback.add_advantages(source, None, agent_ids=agent_ids)
    chosen = agent_ids or list(whole.agent_episodes)
    found = [rows(lookback.transitions(source, agent_ids=chosen, keys=keys)) for source in (chunks, packed, whole)]
    assert sorted(found[0], key=repr) == sorted(found[1], key=repr) == sorted(found[2], key=repr)
    assert packed.returns.sum() == whole.get_return()
    assert {e.agent_id: (e.multi_agent_episode_id, len(e), e.is_done) for e in packed} == {
        agent: ("id", len(own), own.is_done) for agent, own in whole.agent_episodes.items()
    }
    assert len(packed) == len(whole.agent_episodes)
