"""Paths, labels, trimming and ragged fields, in any mix with the other options, give what the list model gives."""

import pickle
import tempfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lookback
from lookback import Dataset, Episodes, ReplayBuffer, SingleAgentEpisode
from tests.list_model import STACKS, episode_lists, steps_in
from tests.packed.test_model import as_replay_has
from tests.plain import plain, rows, steps_of

BOUNDS = st.integers(-4, 4)


@st.composite
def rich_lists(draw):
    """Whole episodes with a ragged extra, a nested one and labels, and the bounds to trim each to."""
    episodes = []
    for number, old in enumerate(draw(episode_lists(whole=True))):
        extras = {
            "logp": [np.full(draw(st.integers(0, 3)), t + 0.5) for t in range(len(old))],
            "costs": [{"a": np.float32(t), "b": np.float32(-t)} for t in range(len(old))],
        }
        if len(old):
            episodes.append(like(old, 0, len(old), extras))
            episodes[-1].custom_data = {"n": number} | draw(st.sampled_from([{}, {"task": "pick"}]))
    episodes[0].custom_data["task"] = "place"
    bounds = [draw(st.tuples(BOUNDS, BOUNDS) | st.just((0, 99))) for _ in episodes]
    return episodes, bounds


def like(old, start, stop, extras):
    """An episode made by hand of some steps of another, with these extras for all of that one's."""
    has_end = stop == len(old)
    return SingleAgentEpisode(
        observations=[old.get_observations(t) for t in range(start, stop + 1)],
        observation_space=old.observation_space,
        infos=old.get_infos(slice(start, stop + 1)),
        actions=[old.get_actions(t) for t in range(start, stop)],
        rewards=[old.get_rewards(t) for t in range(start, stop)],
        extra_model_outputs={key: values[start:stop] for key, values in extras.items()},
        terminated=old.is_terminated and has_end,
        truncated=old.is_truncated or not has_end,
        last_obs_unknown=old.last_obs_unknown and has_end,
        len_lookback_buffer=0,
        ragged=["logp"],
    )


def trimmed_by_hand(episodes, bounds):
    kept = []
    for episode, bound in zip(episodes, bounds, strict=True):
        if steps := range(len(episode))[slice(*bound)]:
            extras = {key: list(values) for key, values in episode.extra_model_outputs.items()}
            kept.append(like(episode, steps.start, steps.stop, extras))
            kept[-1].custom_data = episode.custom_data
    return kept


def sources(episodes, bounds, folder):
    """Each has the trimmed episodes."""
    start, stop = np.array(bounds).T
    yield Episodes(episodes).trim(start, stop)
    dataset = Dataset(folder, "a", compress=True)
    dataset.add(episodes)
    yield pickle.loads(pickle.dumps(dataset[::-1].trim(start[::-1], stop[::-1])[::-1].trim()))
    replay = ReplayBuffer(99, compress=True)
    replay.add(dataset.trim(start, stop))
    yield replay


def paths_in(item, path=()):
    """Those of all parts of a blank item."""
    keys = item if isinstance(item, dict) else range(len(item)) if isinstance(item, tuple) else ()
    return [path, *(inner for key in keys for inner in paths_in(item[key], (*path, key)))]


def name_of(path):
    return ".".join(map(str, path))


def picked(paths, value_at):
    """Nested dicts with only the parts at these paths."""
    if () in paths:
        return value_at(())
    keys = dict.fromkeys(path[0] for path in paths)
    return {
        key: picked([path[1:] for path in paths if path[0] == key], lambda rest, key=key: value_at((key, *rest)))
        for key in keys
    }


def at(value, path):
    for key in path:
        value = value[key]
    return value


def with_part(value, path, part):
    if not path:
        return part
    entries = dict(value) if isinstance(value, dict) else list(value)
    entries[path[0]] = with_part(value[path[0]], path[1:], part)
    return entries if isinstance(value, dict) else tuple(entries)


def modelled(episodes, source):
    """The steps of the model; the paths that the source has; and the labels of each model's episode."""
    is_replay = isinstance(source, ReplayBuffer)
    steps = steps_in(as_replay_has(episodes) if is_replay else episodes)
    paths = [("action",), ("reward",), ("logp",), ("costs", "a"), ("costs", "b")]
    paths += [] if not steps else paths_in(steps[0][0].blank, ("obs",))
    labels = [] if is_replay else sorted({key for episode in episodes for key in episode.custom_data})
    for model in dict(steps):
        for key in "ab":
            model.fields[f"costs.{key}"] = {t: own[key] for t, own in model.fields["costs"].items()}
        own = episodes[next(iter(model.fields["episode"].values()))].custom_data
        model.labels = {key: own.get(key) for key in labels}
    return steps, paths + [("labels", key) for key in labels]


WHOLE = ["obs", "action", "reward", "logp", "costs.a", "costs.b"]


def nested(row, model):
    return row | {"costs": {key: row[f"costs.{key}"] for key in "ab"}, "labels": model.labels}


@given(rich_lists(), st.fixed_dictionaries({"n_step": st.integers(1, 3), **STACKS}), st.data())
def test_transitions(given_list, options, data):
    episodes = trimmed_by_hand(*given_list)
    with tempfile.TemporaryDirectory() as folder:
        for source in sources(*given_list, folder):
            steps, paths = modelled(episodes, source)
            if not steps:
                continue
            later = [("next_obs", *path[1:]) for path in paths if path[0] == "obs"]
            keys = data.draw(st.lists(st.sampled_from(paths + later), max_size=4))
            movable = [path for path in paths if path[0] in ("obs", "logp") and (path[1:] or options["stack"] == 1)]
            shifted, offsets = data.draw(st.sampled_from([None, *movable])), [-1, 0, 2]
            whole_keys = [*WHOLE, *(["next_obs"] if any(path[0] == "next_obs" for path in keys) else [])]
            expected = []
            for model, t in steps:
                row = model.transition(t, summed=["costs.a"], keys=whole_keys, **options)
                if row is not None:
                    row, given = nested(row, model), {"id": row["id"], "discount": row["discount"]}
                    if shifted:
                        around = model.transition(t, keys=[], offsets={shifted[0]: offsets}, pad=options["pad"])
                        row = with_part(row, shifted, at(around, shifted))
                        given["valid"] = {name_of(shifted): around["valid"][shifted[0]]}
                    expected.append(picked([*keys, *filter(None, [shifted])], lambda p, row=row: at(row, p)) | given)
            batch = source.get(
                [row["id"] for row in expected],
                gamma=0.5,
                summed=["costs.a"],
                keys=list(map(name_of, keys)),
                offsets=shifted and {name_of(shifted): offsets},
                **options,
            )
            assert rows(batch) == expected


@given(
    rich_lists(), st.fixed_dictionaries({"length": st.integers(1, 3), "burn_in": BOUNDS.map(abs), **STACKS}), st.data()
)
def test_sequences_and_columns(given_list, options, data):
    episodes = trimmed_by_hand(*given_list)
    with tempfile.TemporaryDirectory() as folder:
        for source in [episodes, *sources(*given_list, folder)]:
            steps, paths = modelled(episodes, source)
            if not steps:
                continue
            keys = data.draw(st.lists(st.sampled_from(paths), min_size=1, max_size=4))
            names = list(map(name_of, keys))
            if source is episodes:
                batch = lookback.sequences(source, **options, keys=names)
                drawn = [(model, t) for model, t in steps if t % options["length"] == 0]
            else:
                batch = source.sample_sequences(5, **options, keys=names, rng=0)
                drawn = [steps[id_] for id_ in batch.pop("id")]
                del batch["weight"]
                columns = [nested({key: model.fields[key][t] for key in WHOLE}, model) for model, t in steps]
                assert rows(source[names[0]]) == [at(row, keys[0]) for row in columns]
            found = [nested(model.sequence(t, **options, keys=WHOLE), model) for model, t in drawn]
            keys += [("valid",), ("mask",)]
            assert rows(batch) == [picked(keys, lambda path, row=row: at(row, path)) for row in found]


@given(rich_lists())
def test_trimmed_episodes(given_list):
    expected = trimmed_by_hand(*given_list)
    with tempfile.TemporaryDirectory() as folder:
        in_memory, on_disk, _ = sources(*given_list, folder)
        assert in_memory == on_disk == Episodes(on_disk)
        for ours, theirs in zip(on_disk, expected, strict=True):
            assert (steps_of(ours), ours.custom_data, ours.t_started) == (steps_of(theirs), theirs.custom_data, 0)
            assert ours.last_obs_unknown == theirs.last_obs_unknown
        old_ids = {episode.id_ for episode in given_list[0]}
        starts = [range(len(episode))[slice(*bound)] for episode, bound in zip(*given_list, strict=True)]
        assert [episode.id_ in old_ids for episode in on_disk] == [steps.start == 0 for steps in starts if steps]
        assert plain(on_disk.returns) == pytest.approx([episode.get_return() for episode in expected])
