import tracemalloc
from functools import partial

import numpy as np
import pytest

import lookback
from lookback import Episodes, MultiAgentEpisode, ReplayBuffer, SingleAgentEpisode, minibatches, transitions
from tests.envs import MODES, Counting, Scripted, advance, vector
from tests.interrupts import assert_all_or_nothing
from tests.packed.test_reads import numbered
from tests.plain import plain


def two():
    return Episodes([numbered(1, 3, terminated=True), numbered(10, 2)])


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("running", [False, True])
def test_a_packed_drain_has_the_episodes_of_a_plain_one(mode, running):
    env = lookback.record(vector([partial(Counting, lengths) for lengths in ([3, 4], [9], [1])], mode), lookback=2)
    assert len(env.drain(packed=True)) == 0
    env.reset(seed=0)
    for call in range(24):
        advance(env, np.zeros(3, int), value=np.arange(3.0))
        if call == 12:
            env.reset()
        if call % 4 == 3:
            expected, found = env.fork().drain(running=running), list(env.drain(running=running, packed=True))
            for episode, own in zip(expected, found, strict=True):
                episode.id_ = own.id_
            assert found == expected
    assert len(env.drain(running=running, packed=True)) == 0


def test_a_drain_that_cannot_be_packed_loses_nothing():
    env = lookback.record(Scripted([[0], [1]], [[0, 0], [1, 1]]))
    for _ in range(2):
        env.reset(), env.step(0)
    with pytest.raises(ValueError, match=r"expected shape \(1,\), found \(2,\) .*, in episode"):
        env.drain(packed=True)
    assert len(env.drain()) == 2


def test_pettingzoo_recorders_drain_their_agents_episodes():
    env = lookback.record(pytest.importorskip("pettingzoo.classic.tictactoe_v3").env())
    env.reset(seed=0)
    for move in (0, 3, 1, 4, 2):
        env.step(move)
    episodes = env.drain(packed=True)
    assert (episodes.table(per="episode")["agent"].tolist(), episodes.returns.tolist()) == (
        ["player_1", "player_2"],
        [1, -1],
    )
    assert transitions(episodes)["agent_index"].tolist() == [0, 0, 0, 1, 1]
    assert transitions(episodes, agent_ids="player_2")["action"].tolist() == [3, 4]


def test_a_late_reward_goes_to_the_last_step_or_an_error_says_so():
    game = MultiAgentEpisode()
    game.add_env_reset(observations={"a": 0, "b": 0})
    game.add_env_step({"a": 1, "b": 1}, {"a": 0, "b": 0}, {"a": 1, "b": 1}, terminateds={"a": True})
    chunks = [game]
    for _ in range(2):
        chunks.append(chunks[-1].cut())
        chunks[-1].add_env_step({"b": 2}, {"b": 0}, {"a": 2.5})
    assert Episodes(chunks)["reward"].tolist() == transitions(chunks)["reward"].tolist() == [6, 1, 0, 0]
    assert game.get_return() == 2
    for read in (Episodes, transitions):
        with pytest.raises(lookback.errors.EpisodeError, match=r"agent 'a' was paid outside .* running=False"):
            read(chunks[1:])
    assert transitions(chunks[1:], agent_ids=["b"])["reward"].tolist() == [0, 0]


def test_the_pay_of_an_agent_that_never_acted_is_left_out_with_a_warning():
    game = MultiAgentEpisode()
    game.add_env_reset(observations={"a": 0})
    game.add_env_step({"a": 1, "b": 1}, {"a": 0}, {"a": -1, "b": 1}, terminateds={"__all__": True})
    with pytest.warns(UserWarning, match="agent 'b' was paid, but ended before it ever acted"):
        assert Episodes(game).returns.tolist() == [-1, 0]


def test_episodes_with_no_observation_or_other_extras_stay_as_they_are():
    started = SingleAgentEpisode(observations=[5], len_lookback_buffer=0)
    episodes = [SingleAgentEpisode(7), started, numbered(1, 2, extra_model_outputs={"v": [1, 2]})]
    assert list(Episodes(episodes)) == list(Episodes(episodes[:2]) + episodes[2:]) == [e.finalize() for e in episodes]


def test_offsets_give_an_action_chunk_and_its_mask():
    batch = transitions(two(), keys=["t"], offsets={"obs": [-1, 0, 2], "action": range(2)}, pad="repeat")
    assert batch["obs"].tolist() == [[1, 1, 3], [1, 2, 4], [2, 3, 4], [10, 10, 12], [10, 11, 12]]
    assert batch["action"].tolist() == [[1, 2], [2, 3], [3, 3], [10, 11], [11, 11]]
    assert (batch["valid"]["action"].sum(), list(batch)) == (8, ["t", "obs", "action", "valid"])


def test_a_stored_field_wins_over_a_fact():
    episode = numbered(1, 2, extra_model_outputs={"t": [7, 9]})
    assert [transitions(given, keys=["t"])["t"].tolist() for given in (episode, Episodes(episode))] == [[7, 9]] * 2


def test_columns_are_read_only_and_set_as_a_whole():
    episodes = Episodes([numbered(1, 4).slice(slice(2, 4), len_lookback_buffer=1)])
    before = episodes["reward"]
    with pytest.raises(ValueError, match="read-only"):
        before[0] = 1
    values = np.array([[0.5], [1.5]])
    episodes["reward"], episodes["goal"] = values, {"x": values, "name": ["a", "b"]}
    values[:] = 0
    assert (before.tolist(), episodes[0].rewards.data.tolist()) == ([3, 4], [2, 0.5, 1.5])
    assert plain(episodes[0].extra_model_outputs["goal"].data) == {"x": [[0], [0.5], [1.5]], "name": [0, "a", "b"]}


def test_with_no_critic_the_target_is_the_return_to_go():
    lookback.add_advantages(episodes := two(), None, gamma=1, lam=1)
    assert episodes["value_target"].tolist() == [6, 5, 3, 21, 11]


def test_statistics_keep_a_small_spread_around_a_large_mean(monkeypatch):
    monkeypatch.setattr("lookback.batches.columns._BLOCK_NUMBERS", 40)
    x = 1e9 + np.random.default_rng(0).random((101, 2))
    columns = {"obs": {"x": x, "on": x[:, 0] > 1e9 + 0.5, "name": ["a"] * 101}, "action": np.zeros(101)}
    found = Episodes.from_columns(columns, last="repeat").statistics("obs", quantiles=[0.1, 0.5])
    assert found["std"]["x"] == pytest.approx((x - 1e9).std(0), rel=1e-9)
    assert (found["mean"]["on"], found["mean"]["name"]) == (pytest.approx(columns["obs"]["on"].mean()), None)
    assert plain([found[name]["x"] for name in ("min", "max", "quantiles")]) == plain(
        [x.min(0), x.max(0), np.quantile(x, [0.1, 0.5], 0)]
    )


def test_tables_name_each_number_and_find_what_is_not_finite():
    obs = {"pos": np.zeros((3, 2)), "pair": (np.zeros(3), np.zeros((3, 1, 1))), "image": np.zeros((3, 257))}
    after = obs | {"pos": np.array([[0, 0], [0, np.nan], [0, 0]])}
    columns = {"obs": obs, "next_obs": after, "action": [0] * 3, "reward": [np.inf, 0, 0], "done": [1] * 3}
    episodes = Episodes.from_columns(columns, split=True)
    assert list(episodes.table())[:7] == [
        *("episode", "t", "obs.pos[0]", "obs.pos[1]", "obs.pair[0]", "obs.pair[1][0,0]", "action")
    ]
    assert episodes.table(per="episode")["finite"].tolist() == [False, False, True]
    assert pytest.importorskip("pandas").DataFrame(episodes.table()).shape == (3, 10)


def test_rows_serve_a_data_loader():
    steps = two().rows(offsets={"action": [0, 1]}, keys=["obs"])
    assert (len(steps), len(list(steps)), plain(steps[-1]["action"]), steps[3]["obs"]) == (5, 5, [11, 0], 10)
    loader = pytest.importorskip("torch").utils.data.DataLoader(steps, batch_size=3)
    assert [batch["valid"]["action"].sum().item() for batch in loader] == [5, 3]


@pytest.mark.parametrize(("size", "drop_last", "sizes"), [(4, False, [4, 3, 3]), (4, True, [4, 4]), (99, False, [10])])
def test_minibatches_have_each_row_once_per_epoch(size, drop_last, sizes):
    batch = {
        "a": np.arange(10),
        "b": (np.arange(20).reshape(10, 2), {1: np.array([[n] for n in range(9)] + [[]], object)}),
    }
    parts = list(minibatches(batch, size, epochs=2, drop_last=drop_last, rng=0))
    first, second = np.split(np.concatenate([part["a"] for part in parts]), 2)
    assert ([len(part["a"]) for part in parts], len(set(first)), len(set(second))) == (
        sizes * 2,
        sum(sizes),
        sum(sizes),
    )
    assert first.tolist() != second.tolist()
    assert all(part["b"][0][:, 0].tolist() == (2 * part["a"]).tolist() for part in parts)
    assert plain(next(minibatches(batch, size, drop_last=drop_last, rng=0))) == plain(parts[0])


def test_minibatches_keep_tensors_and_their_devices():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    batch = {"a": torch.arange(4.0, requires_grad=True), "b": torch.zeros(4, device="meta"), "c": jax.numpy.arange(4)}
    part = next(minibatches(batch, 2))
    assert (part["a"].requires_grad, part["b"].device.type, part["a"].tolist()) == (True, "meta", part["c"].tolist())


def test_a_generator_that_is_given_leaves_the_buffers_own_alone():
    replay = ReplayBuffer(9, seed=0)
    replay.add(two())
    twin = replay.fork()
    assert plain(replay.sample(9, rng=1)) == plain(two().sample(9, rng=np.random.default_rng(1)))
    assert replay == twin
    assert plain(two().sample(99)) != plain(two().sample(99))


def test_many_short_episodes_take_no_object_each():
    columns = {
        "obs": np.zeros(300_000, np.float32),
        "action": np.zeros(300_000, np.int8),
        "done": np.arange(300_000) % 3 == 2,
    }
    tracemalloc.start()
    episodes = Episodes.from_columns(columns)
    joined = episodes[::2] + episodes[1::2]
    blocks = sum(entry.count for entry in tracemalloc.take_snapshot().statistics("filename"))
    tracemalloc.stop()
    assert (len(joined), blocks < 2000) == (100_000, True)


@pytest.mark.parametrize(
    "call",
    [lambda e: e.__setitem__("reward", np.zeros(5)), lambda e: lookback.add_advantages(e, None)],
    ids=["set", "advantages"],
)
def test_an_interrupted_write_is_whole_or_absent(call):
    assert_all_or_nothing(two, call, lambda episodes: plain(transitions(episodes)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda e: e["rewards"], KeyError, r"expected any of \['obs', .*found 'rewards'"),
        (lambda e: e[2], IndexError, "index 2 is out of range for 2 episodes"),
        (lambda e: e[[0.5]], TypeError, "expected a key, an index"),
        (lambda e: e[e["reward"] > 0], IndexError, "an entry for each of 2 episodes, found 5"),
        (lambda e: e.get([5]), KeyError, "steps 0 to 4 are"),
        (lambda e: e.sample(1, keys="obs"), TypeError, "keys: expected a list"),
        (lambda e: e.sample(1, keys=["x"]), ValueError, "keys: expected any of .*found 'x'"),
        (lambda e: transitions(list(e), keys=["x"]), ValueError, "keys: expected any of .*'action'.*found 'x'"),
        (lambda e: e.sample_sequences(1, 2, keys=["next_obs"]), ValueError, "found 'next_obs'"),
        (lambda e: e.sample(1, offsets={"x": [0]}), ValueError, "offsets: expected any of"),
        (lambda e: e.sample(1, offsets={"next_obs": [0]}), ValueError, "'obs' at the offset 1"),
        (lambda e: e.sample(1, offsets={"obs": [0]}, stack=2), ValueError, "stack=2"),
        (lambda e: e.sample(1, offsets={"truncated": [0]}, n_step=2), ValueError, "n_step=2"),
        (lambda e: e.sample(1, offsets={"obs": 3}), TypeError, r"offsets\['obs'\]: expected a list of integers"),
        (lambda e: e.sample(1, offsets={"obs": range(10**12)}), ValueError, "may pad at most"),
        (lambda e: e.sample(999, offsets={"obs": range(9999)}), ValueError, "may pad at most"),
        (lambda e: e.sample(1, rng="a"), TypeError, "rng: expected"),
        (lambda e: e[:0].sample(1), ValueError, "found none in Episodes"),
        (lambda e: e.rows(stack=0), ValueError, "stack"),
        (lambda e: e.table(per="row"), ValueError, "'step' or 'episode'"),
        (lambda e: e.statistics("obs", quantiles=[50]), ValueError, "from 0 to 1"),
        (lambda e: e.__setitem__("v", [1, 2]), ValueError, "expected 5 rows, one for each step, found 2"),
        (lambda e: e.__setitem__("obs", [0] * 5), ValueError, "an extra to set, found 'obs'"),
        (lambda e: e.__setitem__("reward", ["a"] * 5), TypeError, "expected numbers"),
        (lambda e: e.__setitem__("reward", np.zeros((5, 2))), ValueError, r"expected shape \(\), found \(2,\)"),
        (lambda e: e.__setitem__(0, e[1]), TypeError, "only whole columns can be set"),
        (lambda e: e + [numbered(0, 1, id_="odd", extra_model_outputs={"v": [1]})], ValueError, "episode odd: .*'v'"),  # noqa: RUF005
        (lambda e: Episodes([*e, numbered(0, 1, id_="odd", extra_model_outputs={"v": [1]})]), ValueError, "odd"),
        (lambda e: lookback.add_advantages(e, "value"), KeyError, "no extra 'value'"),
        (lambda e: minibatches(e, 2), TypeError, "expected a batch"),
        (lambda e: minibatches({"a": e["obs"], "b": e.lengths}, 2), ValueError, r"batch\['b'\]: expected 5 rows"),
    ],
)
def test_bad_input_changes_nothing(call, error, message):
    episodes = two()
    before = episodes[:]
    with pytest.raises(error, match=message):
        call(episodes)
    assert episodes == before
