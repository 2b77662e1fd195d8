"""Tests that need a running Ray. test_ray.py runs them in a process of their own."""

import os
import runpy
import time
import zlib

import numpy as np
import pytest
import ray

from lookback import Dataset, Episodes, Hindsight, ReplayBuffer, SingleAgentEpisode
from lookback.errors import CorruptFileError, EpisodeError
from lookback.interop._shard import Shard
from lookback.interop.ray import ShardedReplay
from tests import local_ray
from tests.files.dataset.writers import checked_ids, write
from tests.plain import plain, rows
from tests.replay.test_buffer import assert_drawn_as

IDS = [[id_ for id_ in map(str, range(99)) if zlib.crc32(id_.encode()) % 2 == shard] for shard in range(2)]


@pytest.fixture(scope="module", autouse=True)
def running_ray():
    local_ray.start()
    yield
    ray.shutdown()


def numbered(id_, first, steps, **options):
    numbers = np.arange(first, first + steps + 1)
    return SingleAgentEpisode(
        id_, observations={"n": numbers}, actions=numbers[:-1], rewards=numbers[:-1], len_lookback_buffer=0, **options
    )


def unequally_filled(**options):
    """Steps 0 to 5 lie in one shard and 6 to 35 in the other. Each episode comes in two chunks."""
    sharded, single = ShardedReplay(100, shards=2, seed=0, **options), ReplayBuffer(100)
    episodes = [numbered(IDS[0][0], 0, 6, terminated=True)] + [numbered(IDS[1][i], 6 + 3 * i, 3) for i in range(10)]
    for replay in (sharded, single):
        replay.add([episode[:2] for episode in episodes]), replay.add([episode[2:] for episode in episodes])
    return sharded, single


def test_uniform_draws_windows_and_stacks_are_those_of_one_buffer():
    sharded, single = unequally_filled()
    assert len(sharded) == 36
    assert_drawn_as(sharded.sample(30_000)["action"], dict.fromkeys(range(36), 1))
    assert_drawn_as(
        sharded.sample_sequences(10_000, 3, full=True)["action"][:, 0], dict.fromkeys([0, 1, 2, 3, *range(6, 36, 3)], 1)
    )
    assert set(sharded.sample_sequences(50, 6, full=True)["action"][:, 0]) == {0}
    options = {"n_step": 3, "stack": 3, "gamma": 0.5}
    expected = {row["action"]: row for row in rows(single.get(single.ids(), **options))}
    for row in rows(sharded.sample(300, **options)):
        assert row == expected[row["action"]] | {"id": row["id"], "weight": 1}


def test_priorities_weights_and_checkpoints(tmp_path):
    sharded, _ = unequally_filled(alpha=0.5)
    batch = sharded.sample(2000)
    sharded.update_priorities(batch["id"], (1 + batch["action"]) ** 2)
    sharded.add(numbered(IDS[0][1], 36, 1))  # It gets the highest priority, which the other shard saw.
    batch = sharded.sample(50_000, beta=1)
    assert_drawn_as(batch["action"], {step: min(step + 1, 36) for step in range(37)})
    assert batch["weight"] == pytest.approx(1 / np.minimum(batch["action"] + 1, 36))
    sharded.save(tmp_path), sharded.save(tmp_path)
    expected = plain(sharded.sample(20))
    assert len(os.listdir(tmp_path)) == 3
    assert plain(ShardedReplay.load(tmp_path).sample(20)) == plain(sharded.load(tmp_path).sample(20)) == expected
    sharded.add(numbered(IDS[0][2], 40, 1))
    next(tmp_path.glob("shard-1*")).write_bytes(b"PK")
    with pytest.raises(CorruptFileError):
        sharded.load(tmp_path)
    assert len(sharded) == 38


def test_add_gives_ids_and_takes_priorities():
    sharded = ShardedReplay(100, shards=2, alpha=1, seed=0)
    episodes = [numbered(IDS[1][0], 0, 2), numbered(IDS[0][0], 2, 2, last_obs_unknown=True), numbered(IDS[1][1], 4, 1)]
    with pytest.raises(ValueError, match=r"priorities: expected shape \(5,\), one for each step"):
        sharded.add(episodes, priorities=[1, 2])
    ids = sharded.add(episodes, priorities=[1, 2, 3, 99, 4])
    assert ids.tolist() == [1, 3, 0, -1, 5]
    sharded.add(numbered(IDS[0][1], 5, 1))  # It gets the highest priority that was stored, which the other shard has.
    assert_drawn_as(sharded.sample(20_000)["action"], {0: 1, 1: 2, 2: 3, 4: 4, 5: 4})
    sharded.update(ids, reward=[10, 11, 12, 13, 14])
    sharded.update_priorities(ids, np.ones(5))
    batch = sharded.sample(200)
    assert plain(batch["reward"]) == plain(np.where(batch["action"] < 5, batch["action"] + 10, 5))


def test_bad_input_changes_no_shard_and_a_dead_shard_is_an_error():
    sharded = ShardedReplay(100, shards=2)
    with pytest.raises(ValueError, match="empty"):
        sharded.sample(1)
    sharded.add(numbered(IDS[0][0], 0, 2))
    with pytest.raises(EpisodeError, match="overlap"):
        sharded.add([numbered(IDS[1][0], 0, 2), numbered(IDS[0][0], 0, 2)])
    with pytest.raises(ValueError, match="same fields"):
        sharded.add(numbered(IDS[1][0], 0, 1, extra_model_outputs={"v": [1]}))
    with pytest.raises(ValueError, match="can be drawn"):
        sharded.sample_sequences(1, 5, full=True)
    assert len(sharded) == 2
    ray.kill(sharded._shards[1])
    with pytest.raises(RuntimeError, match="shard 1 of 2 has died"):
        for _ in range(100):
            sharded.sample(1)


def test_copies_of_a_handle_draw_from_both_shards():
    sharded = ShardedReplay(100, shards=2, seed=0)
    sharded.add([numbered(IDS[0][0], 0, 2), numbered(IDS[1][0], 2, 2)])
    handle = ray.cloudpickle.dumps(sharded)
    assert {ray.cloudpickle.loads(handle).sample(1)["id"][0] % 2 for _ in range(40)} == {0, 1}


def test_a_shard_that_is_away_for_a_moment_is_not_called_dead(tmp_path):
    class SlowToRestart(Shard):
        def __init__(self):
            while ray.get_runtime_context().was_current_actor_reconstructed and not (tmp_path / "go on").exists():
                time.sleep(0.05)
            super().__init__(9)

    sharded = ShardedReplay(9, shards=1)
    sharded._shards = [ray.remote(num_cpus=0, max_restarts=1)(SlowToRestart).remote()]
    assert len(sharded) == 0
    ray.kill(sharded._shards[0], no_restart=False)
    with pytest.raises(RuntimeError, match="shard 0 of 1 cannot be reached just now"):
        while True:
            len(sharded)
    (tmp_path / "go on").touch()


def test_episodes_cross_the_object_store_without_a_copy():
    episode = SingleAgentEpisode(
        observations=np.ones((101, 10_000)), actions=[0] * 100, rewards=[0] * 100, len_lookback_buffer=0
    )
    reference = ray.put(episode)
    first, second = ray.get(reference), ray.get(reference)
    assert np.shares_memory(first.observations.data, second.observations.data)
    first.set_observations(new_data=np.zeros(10_000), at_indices=0)
    assert second == episode != first


def count_trips(sharded):
    trips, call = [], sharded._call
    sharded._call = lambda method, arguments: trips.append(method) or call(method, arguments)
    return trips


def test_the_usual_draw_is_one_round_trip_and_old_odds_change_no_batch():
    sharded, _ = unequally_filled(alpha=0.5)
    trips = count_trips(sharded)
    batches = [plain(sharded.sample(256, stack=stack, rng=0)) for stack in (1, 1, 1, 2)]
    assert trips == ["draw"] * 4 and batches[0] == batches[1]
    sharded._odds = np.array([0.0, 1.0])
    assert plain(sharded.sample(256, rng=0)) == batches[0] and len(trips) == 6
    drawn = []
    for odds in [0.0, 0.1, 1.0] * 40:
        sharded._odds = np.array([odds, 1 - odds])
        drawn += plain(sharded.sample(50)["action"])
    assert_drawn_as(np.array(drawn), dict.fromkeys(range(36), 1))


def test_the_new_reads_and_update():
    sharded = ShardedReplay(100, shards=2, seed=0, compress=True)
    for shard in range(2):
        numbers = np.arange(5) + 10 * shard
        columns = {"obs": {"n": numbers, "goal": -numbers, "wide": np.ones((5, 200))}, "action": numbers, "v": [0] * 5}
        (episode,) = Episodes.from_columns(columns)
        episode.id_ = IDS[shard][0]
        sharded.add(episode)
    batch = sharded.sample_sequences(50, 6, across=True, keys=["action", "step_id", "episode"])
    assert plain(batch["step_id"][:, 0]) == plain(batch["id"]) and (batch["step_id"][~batch["valid"]] == -1).all()
    assert len(set(batch["episode"][:, 0])) == 2 and batch["first"].any(1).all()
    sharded.update(batch["step_id"], v=batch["action"] + 0.5)
    with pytest.raises(KeyError, match="not stored"):
        sharded.update([0, 999], v=[1, 1])
    with pytest.raises(ValueError, match="extra fields"):
        sharded.update([0, 1], action=[1, 1])
    batch = sharded.sample(50, keys=["v"], offsets={"action": [0, 9]})
    assert plain(batch["v"]) == plain(batch["action"][:, 0] + 0.5) and plain(batch["valid"]["action"][0]) == [
        True,
        False,
    ]
    hindsight = Hindsight(lambda n, goal: goal - n, ratio=1, strategy="final", goal="goal", achieved="n")
    batch = sharded.sample(50, hindsight=hindsight)
    assert plain(batch["reward"]) == plain(3 - batch["action"] % 10)
    before = sharded._generator.bit_generator.state
    with pytest.raises(ValueError, match="the result of reward"):
        sharded.sample(9, hindsight=Hindsight(lambda n, goal: 0.0, ratio=1, goal="goal", achieved="n"))
    assert sharded._generator.bit_generator.state == before


def test_tasks_add_to_one_dataset_and_read_from_it(tmp_path):
    ray.get([ray.remote(write).remote(tmp_path, writer, 5) for writer in range(4)])
    dataset, read = Dataset(tmp_path), ray.remote(lambda part: checked_ids(part))
    halves = ray.get([read.remote(dataset[:20]), read.remote(dataset[20:])])
    assert sorted(halves[0] + halves[1]) == [f"{writer}-{number}" for writer in range(4) for number in range(10)]


def test_the_distributed_example():
    example = runpy.run_path(str(local_ray.ROOT / "docs/examples/distributed.py"))
    replay, losses = example["train"](rounds=3)
    assert len(replay) > 1000 and np.isfinite(losses).all() and len(losses) > 1
