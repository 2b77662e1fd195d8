"""An episode whose last observation is unknown keeps all its steps, and shows no learner a false successor."""

import contextlib
import pickle
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest

import lookback
from lookback import Dataset, Episodes, Hindsight, ReplayBuffer, SingleAgentEpisode
from lookback.errors import CorruptFileError, EpisodeError
from tests.plain import plain


def episode(seen=(0, 1, 2), id_=None, t_started=0, **flags):
    """It has a step from each observation that was seen, and each pays 1."""
    return SingleAgentEpisode(
        id_,
        observations=np.array([*seen, seen[-1]]),
        actions=np.array(seen),
        rewards=np.ones(len(seen)),
        t_started=t_started,
        len_lookback_buffer=0,
        last_obs_unknown=True,
        **flags,
    )


def test_the_flag_goes_with_the_end(tmp_path):
    whole = episode(truncated=True)
    assert [part.last_obs_unknown for part in (whole[:2], whole[2:], whole.fork())] == [False, True, True]
    head = whole[:2]
    head.concat_episode(whole[2:])
    assert head == whole == pickle.loads(pickle.dumps(whole)) == Episodes([whole[:2], whole[2:]])[0]
    lookback.save(tmp_path / "a", whole)
    assert lookback.load(tmp_path / "a").last_obs_unknown
    head.last_obs_unknown = False
    assert head != whole
    assert "truncated with last obs unknown" in repr(whole)


def test_nothing_follows_it_even_without_a_flag():
    stopped, later = episode(id_="a"), episode((2, 3), "a", t_started=3)
    for call in (lambda: stopped.add_env_step(3, 0, 1.0), stopped.cut, lambda: stopped.concat_episode(later)):
        with pytest.raises(EpisodeError, match="unknown last observation, so no step can follow"):
            call()
    assert Episodes([stopped, later]).lengths.tolist() == [3, 2]


def test_columns_and_returns_have_every_step():
    episodes = Episodes(episode(truncated=True))
    assert (episodes.returns.tolist(), plain(episodes["next_obs"]), plain(episodes.last_obs)) == ([3], [1, 2, 2], [2])
    assert plain(lookback.transitions(episodes, keys=["obs", "action"])["obs"]) == [0, 1, 2]


def test_reads_that_need_a_successor_leave_the_last_step_out():
    episodes = Episodes(episode(truncated=True))
    assert plain(lookback.transitions(episodes)["next_obs"]) == [1, 2]
    assert set(episodes.sample(99, rng=0)["id"]) == {0, 1}
    batch = episodes.get([0, 1], n_step=5, gamma=0.5)
    found = [plain(batch[key]) for key in ("reward", "discount", "next_obs", "truncated")]
    assert found == [[1.5, 1], [0.25, 0.5], [2, 2], [False, False]]
    with pytest.raises(ValueError, match="step 2 lacks a true next observation"):
        episodes.get([2])
    with pytest.raises(ValueError, match="none of the 1 stored steps can be drawn: a step needs a true next"):
        Episodes(episode((7,))).sample(1)


def test_a_termination_changes_no_read():
    episodes = Episodes(episode(terminated=True))
    assert plain(episodes.get([2])["discount"]) == [0]
    assert plain(lookback.sequences(episodes, 3)["mask"]) == [[True] * 3]


def test_advantages_bootstrap_from_the_repeat():
    episodes = Episodes(episode(truncated=True))
    lookback.add_advantages(episodes, lambda obs: 10.0 * obs, gamma=1, lam=1)
    assert plain(episodes["value_target"]) == [23, 22, 21]


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("terminated", [False, True])
@pytest.mark.parametrize("holder", ["episodes", "replay", "loaded replay"])
def test_hindsight_never_takes_the_repeat_for_what_was_achieved(holder, terminated, n_step):
    obs = {"achieved_goal": np.array([0.0, 1, 2, 99]), "desired_goal": np.full(4, 7.0)}  # 99 would show.
    steps = {"observations": obs, "actions": np.zeros(3), "rewards": np.zeros(3), "len_lookback_buffer": 0}
    source = Episodes(SingleAgentEpisode(**steps, terminated=terminated, last_obs_unknown=True))
    if holder != "episodes":
        (replay := ReplayBuffer(9)).add(source)
        source = replay if holder == "replay" else pickle.loads(pickle.dumps(replay))
    batch = source.sample(200, n_step=n_step, hindsight=Hindsight(np.subtract, ratio=1), rng=0)
    assert set(batch["id"]) == {0, 1}
    assert set(batch["next_obs"]["desired_goal"]) == {1, 2}
    assert batch["next_obs"]["achieved_goal"].max() == 2


@pytest.mark.parametrize("given_as", [list, Episodes])
def test_replay_stores_it_less_its_last_step_unless_that_terminated(given_as):
    replay = ReplayBuffer(9)
    ids = replay.add(given_as([episode(truncated=True), episode((5,)), episode((7, 8), terminated=True)]))
    assert ids.tolist() == [0, 1, -1, -1, 2, 3]
    assert [plain(replay[key]) for key in ("obs", "next_obs")] == [[0, 1, 7, 8], [1, 2, 8, 8]]
    assert (replay["truncated"].any(), plain(replay["terminated"])) == (False, [False, False, False, True])
    assert [own.last_obs_unknown for own in replay.episodes()] == [False, True]


def test_a_slot_loses_the_flag_with_its_step():
    replay = ReplayBuffer(2)
    replay.add(episode((7, 8), terminated=True))
    replay.add_step(0, 0, 1.0, 1, False, False)
    replay.add_step(1, 0, 1.0, 2, True, False)
    assert not replay.episodes()[0].last_obs_unknown


def test_in_replay_no_chunk_follows_it_either():
    replay, whole = ReplayBuffer(9), episode(id_="a")
    assert [replay.add(part).tolist() for part in (whole[:2], whole[2:])] == [[0, 1], [-1]]
    with pytest.raises(EpisodeError, match="ended at step 2"):
        replay.add(episode((2, 3), "a", t_started=2))


def test_a_dataset_keeps_the_flag_under_its_checksum(tmp_path):
    Dataset(tmp_path, "a").add([episode(), episode()[:2]])
    assert Dataset(tmp_path).last_obs_unknown.tolist() == [True, False]
    with contextlib.closing(sqlite3.connect(tmp_path / "index.sqlite")) as connection, connection:
        connection.execute("UPDATE entries SET last_obs_unknown = 0")
    with pytest.raises(CorruptFileError, match="damaged in 1 episode"):
        lookback.verify(tmp_path)


def test_a_dataset_of_format_1_takes_it_and_keeps_its_own_episodes(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "files/release_0_2/dataset", tmp_path / "dataset")
    reader = Dataset(folder)
    before, added = list(reader), reader[int(reader.lengths.argmax())]
    added.id_, added.last_obs_unknown = "new", True
    Dataset(folder, "a").add(added)
    lookback.verify(folder)
    assert list(Dataset(folder)) == [*before, added]
    assert list(reader) == before


def test_rllib_gets_only_episodes_that_it_cannot_misread():
    rllib = pytest.importorskip("ray.rllib") and pytest.importorskip("lookback.interop.rllib")
    with pytest.raises(EpisodeError, match=r"RLlib would take for a true one; pass episode\[:-1\]"):
        rllib.to_rllib(episode(truncated=True))
    ended = episode(terminated=True)
    assert rllib.from_rllib(rllib.to_rllib(ended)) == ended


def test_so_does_minari():
    minari = pytest.importorskip("minari") and pytest.importorskip("lookback.interop.minari")
    with pytest.raises(EpisodeError, match="Minari would take for a true one"):
        minari.to_minari(episode(truncated=True), "unknown/ends-v0")
